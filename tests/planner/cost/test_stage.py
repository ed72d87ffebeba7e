from dataclasses import replace

import numpy as np
import pytest

from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.links import link_profile
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

DENSE, EXPERTS, LATENT = "Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B", "zai-org/GLM-5"
VLLM = load_engine("vllm")


def cost_of(model, *cards, weights="bf16", link="pcie4", engine=VLLM):
    architecture, types = load_model(model).architecture, list(map(card_type, cards))
    shards = split_stage(architecture, [1] * len(cards))
    formats = Formats(dtype="bf16", weights=weights, kv="bf16")
    return StageCost(architecture, engine, types, shards, formats, link_profile(link, types))


def decodes(count, context=1000):
    return StepSize(count, count * context, 0, 0, count)


def prefill(tokens):
    return StepSize(0, 0, tokens, tokens**2 / 2, 1)


@pytest.mark.parametrize("model", [DENSE, EXPERTS, LATENT, "hybrid", "mistralai/Mistral-7B-v0.1"])
@pytest.mark.parametrize("engine", ["native", "vllm-eager"])
def test_floats_and_arrays_agree_and_time_rises_with_every_part_of_a_batch(model, engine, hybrid):
    model = hybrid if model == "hybrid" else model
    cost = cost_of(model, "L40S", "RTX-3090", weights="fp8", engine=load_engine(engine))
    rng = np.random.default_rng(0)
    tops = np.array([[500], [2e6], [8000], [3e7], [500], [500]])
    columns = tops * rng.random((6, 200)) ** 4 * (rng.random((6, 200)) > 0.2)
    columns[5] = 0

    def step_s(batch):
        layers_s = sum(cost.layer_s(kind, batch) for kind in range(len(cost.kinds)))
        return layers_s + cost.fixed_s(batch, last=True)

    seconds = step_s(StepSize(*columns))
    assert [step_s(StepSize(*row)) for row in columns.T.tolist()] == pytest.approx(seconds)
    for more in np.eye(6)[:, :, None] * tops / 100:
        assert (step_s(StepSize(*columns + more)) >= seconds * (1 - 1e-12)).all()


@pytest.mark.parametrize("name", ["A10", "A100-SXM-40GB", "L40S", "RTX-4090", "H200"])
def test_a_layer_takes_between_one_and_two_times_its_datasheet_bound(name):
    card, cost = card_type(name), cost_of(DENSE, name)
    parameters = sum(tensor.parameters for tensor in cost.kinds[0].tensors)
    assert 1 < cost.layer_s(0, decodes(1)) / (2 * parameters / card.bandwidth_bytes_s) < 2
    assert 1 < cost.layer_s(0, prefill(2048)) / (2 * parameters * 2048 / card.bf16_flops) < 2


def test_a_small_batch_reads_only_the_experts_that_it_picks():
    cost = cost_of(EXPERTS, "L40S")
    one, some, many = (cost.layer_s(0, decodes(count, context=1)) for count in (1, 64, 128))
    assert some > 5 * one  # 8 experts of 128, and then nearly all
    assert many < 1.1 * some


def test_a_format_saves_time_only_where_it_has_a_fused_kernel():
    def saving(card, weights, batch, engine=VLLM):
        plain_s = cost_of(DENSE, card, engine=engine).layer_s(0, batch)
        return 1 - cost_of(DENSE, card, weights=weights, engine=engine).layer_s(0, batch) / plain_s

    assert saving("A10", "int4", decodes(1)) > 0.6
    assert saving("A10", "int4", decodes(1), replace(VLLM, fused_weights={})) == pytest.approx(0)
    assert saving("A10", "fp8", prefill(2048)) < 0  # it has no fp8 arithmetic
    assert saving("L40S", "fp8", prefill(2048)) > 0.3


def test_prefill_gains_from_eight_cards_over_nvlink_and_loses_over_pcie():
    def layer_s(cards, link):
        return cost_of(DENSE, *["A100-SXM-40GB"] * cards, link=link).layer_s(0, prefill(4096))

    assert layer_s(8, "nvlink") < layer_s(2, "nvlink") / 2
    assert layer_s(8, "pcie4") > layer_s(2, "pcie4")


def test_without_graphs_the_host_sets_the_pace_of_small_layers():
    def gain_from_tp(engine):
        one, four = (
            cost_of("Qwen/Qwen3-8B", *["H200"] * tp, link="nvlink", engine=load_engine(engine))
            for tp in (1, 4)
        )
        return one.layer_s(0, decodes(1)) / four.layer_s(0, decodes(1))

    assert gain_from_tp("vllm-eager") < 1.02
    assert gain_from_tp("vllm") > 1.4


def test_equal_shards_run_at_the_slower_cards_pace():
    mixed, slow = cost_of(DENSE, "H200", "A10"), cost_of(DENSE, "A10", "A10")
    assert mixed.layer_s(0, decodes(8)) == pytest.approx(slow.layer_s(0, decodes(8)))


def test_vllm_sends_the_residual_to_the_next_stage_too():
    hidden_bytes = 2 * load_model(DENSE).architecture.hidden
    assert cost_of(DENSE, "L40S", engine=load_engine("native")).output_bytes(3) == 3 * hidden_bytes
    assert cost_of(DENSE, "L40S").output_bytes(3) == 6 * hidden_bytes


def test_without_graphs_a_small_model_is_slower_on_two_cards_than_on_one():
    eager = load_engine("vllm-eager")
    one, two = (cost_of("Qwen/Qwen3-0.6B", *["A10"] * tp, engine=eager) for tp in (1, 2))
    assert two.layer_s(0, decodes(1)) > 1.2 * one.layer_s(0, decodes(1))
