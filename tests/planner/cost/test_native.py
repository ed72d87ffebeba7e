"""What native plans are charged, where the native engine differs from vLLM."""

import pytest

from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK
from mixfleet.planner.cost.memory import ModelShard, RankMemory
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats, Limits

NATIVE, VLLM = load_engine("native"), load_engine("vllm")
LIMITS = Limits(
    max_context=1024, max_sequences=8, max_batch_tokens=512, kv_tokens=4096, microbatches=1
)
MIB = 2**20


def layer_s(name, card, batch, engine=NATIVE, weights="fp16"):
    model, formats = (
        load_model(name).architecture,
        Formats(dtype="fp16", weights=weights, kv="fp16"),
    )
    shards = split_stage(model, [1])
    return StageCost(model, engine, [card_type(card)], shards, formats, DEFAULT_NETWORK).layer_s(
        0, batch
    )


def workspace_bytes(layers, card="L40S", engine=NATIVE, tp=1, rank=0):
    model, held = load_model("Llama-3.1-8B").architecture, card_type(card)
    part = ModelShard(
        model, split_stage(model, [1] * tp)[rank], Formats(dtype="bf16", weights="bf16", kv="bf16")
    )
    return (
        RankMemory(part, engine, held, held.memory_bytes).account(layers, LIMITS, 0).workspace_bytes
    )


@pytest.mark.parametrize(
    "batch",
    [StepSize(1, 1, 17, 153, 1), StepSize(513, 513, 0, 0, 513)],
    ids=["a short chunk", "more decodes than a graph holds"],
)
def test_a_step_outside_the_graphs_waits_for_the_host_to_launch_each_kernel(batch):
    launch_s = (NATIVE.gpu.launch_s + NATIVE.gpu.prefill_launch_s) / 10
    assert layer_s("Llama-3.2-1B", "H100-SXM", batch) == pytest.approx(11 * launch_s, rel=0.02)
    assert layer_s("Llama-3.2-1B", "H100-SXM", StepSize(18, 18, 0, 0, 18)) < 3 * launch_s


def test_experts_on_a_t4_are_priced_without_tensor_cores():
    prompts, name = StepSize(0, 0, 4096, 4096, 1), "Qwen3-30B-A3B"
    flops = 2 * 8 * 3 * 2048 * 768 * 4096
    assert layer_s(name, "T4", prompts) > flops / 8.1e12  # its datasheet's float32 rate
    assert layer_s(name, "T4", prompts, VLLM) < layer_s(name, "T4", prompts)


def test_a_card_without_triton_gains_no_speed_from_quantized_weights():
    decodes = StepSize(8, 8, 0, 0, 8)
    narrow_s, wide_s = (
        layer_s("Llama-3.1-70B", "MI300X", decodes, weights=w) for w in ("fp8", "fp16")
    )
    assert narrow_s >= wide_s


def test_a_stages_leader_is_charged_for_each_link():
    first, middle = (0, 8), (8, 16)
    assert workspace_bytes(middle) - workspace_bytes(first) == NATIVE.memory.link_bytes > 0
    leader, other = (workspace_bytes(middle, tp=2, rank=rank) for rank in (0, 1))
    assert leader - other == 2 * NATIVE.memory.link_bytes
    assert workspace_bytes(middle, engine=VLLM) == workspace_bytes(first, engine=VLLM)


@pytest.mark.parametrize(("layers", "mib"), [(8, 448), (32, 640)])
def test_graphs_are_charged_on_the_cards_that_record_them(layers, mib):
    assert workspace_bytes((0, layers)) - workspace_bytes((0, layers), "MI300X") == mib * MIB
