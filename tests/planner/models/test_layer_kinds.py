"""What the cost model and the planner make of each kind of layer."""

import pytest
from family_configs import (
    CASES,
    GEMMA4,
    GEMMA4_MOE,
    GLM_MOE,
    KV_SHARING,
    LOCAL_EXPERTS,
    M3_SPARSE,
    NEMOTRON,
    NGRAMS,
    QWEN_SHARED,
    SHAPE,
    V4,
    read,
)
from small_fleets import write_model

import mixfleet
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.work import StepSize, layer_work
from mixfleet.planner.models import sizes
from mixfleet.planner.models.formats import FormatChoice, stage_formats
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats
from mixfleet.planner.plan.verify import faults

CONTEXT = 2**16
ONE_DECODE = StepSize(1, CONTEXT, 0, 0, 1)


def shard_of(model, tp=1):
    return ModelShard(
        model, split_stage(model, [1] * tp)[-1], Formats(dtype="bf16", weights="bf16", kv="bf16")
    )


def bytes_read(model, index, tp=1):
    return layer_work(shard_of(model, tp), model.layers[index]).attention.decode_bytes(ONE_DECODE)


def test_compressed_attention_reads_its_window_and_the_summaries_that_it_picks():
    model = read("deepseek_v4", **V4, compress_ratios=[0, 128, 4, 0, 0, 0, 0])
    vector, indexer_key = 32 * 2, 128 * 2
    assert [bytes_read(model, index) for index in range(3)] == [
        128 * vector,
        (128 + CONTEXT / 128) * vector,
        (128 + 512) * vector + CONTEXT / 4 * indexer_key,
    ]


def test_sparse_gqa_scans_the_indexers_keys_and_reads_the_picked_blocks():
    model = read("minimax_m3_vl_text", **LOCAL_EXPERTS, **M3_SPARSE)
    token = 2 * 4 * 128 * 2
    assert bytes_read(model, 0) == CONTEXT * token
    assert bytes_read(model, 1) == 16 * 128 * token + CONTEXT * 16 * 2


def test_a_layer_that_shares_kv_reads_it_and_keeps_none():
    model = read("gemma4_text", **KV_SHARING)
    assert bytes_read(model, 6) == bytes_read(model, 1) == CONTEXT * 2 * 4 * 512 * 2
    assert model.layers[6].cache_spec().bytes_per_token("bf16") == 0


def test_a_rank_holds_a_whole_kv_head_of_a_layer_that_has_fewer_than_ranks():
    model = read(
        "gemma4_text", **GEMMA4, **GEMMA4_MOE, attention_k_eq_v=True, num_global_key_value_heads=2
    )
    assert bytes_read(model, 5, tp=4) == CONTEXT * 2 * 512 * 2
    narrow_values = read("mimo_v2_flash", **GLM_MOE)
    assert bytes_read(narrow_values, 0, tp=8) == CONTEXT * (192 + 128) * 2


def test_a_layer_of_one_block_does_only_that_blocks_work():
    model = read("nemotron_h", **NEMOTRON, moe_latent_size=48)
    mamba, experts, attention, mlp = (
        layer_work(shard_of(model), each) for each in model.layers[:4]
    )
    assert {layer.blocks for layer in model.layers} == {1}
    assert (mamba.mlp, attention.mlp, experts.projections, mlp.projections) == ((),) * 4
    assert bytes_read(model, 0) == 2 * model.layers[0].cache_spec().state_bytes
    assert bytes_read(model, 3) == 0
    assert attention.kernel_ratio + mlp.kernel_ratio == pytest.approx(1)
    whole = 256 * (8 + 2 * 40 + 2 * 48)  # the router, the shared expert and the latent projections
    assert sum(each.flops(1) for each in experts.mlp) == 2 * (whole + 2 * (2 * 48 * 24))


@pytest.mark.parametrize(
    ("family", "keys"), [("gemma4_text", KV_SHARING), ("qwen4_moe_text", QWEN_SHARED | NGRAMS)]
)
def test_one_card_holds_every_table_once_but_for_those_on_the_host(family, keys):
    model = read(family, **keys)
    part = shard_of(model)
    held = part.ends_bytes(first=True, last=True) + sum(
        part.weights_bytes(a.tensors) for a in model.layers
    )
    assert held == sizes.weight_bytes(model) - 2 * sum(t.parameters for t in model.host_tensors)


def test_a_float32_checkpoint_runs_in_bf16_where_the_cards_have_it():
    dtypes = [
        stage_formats(FormatChoice(), "fp32", [card_type(name)]).dtype for name in ("L4", "T4")
    ]
    assert dtypes == ["bf16", "fp16"]


UNUSUAL = (
    "deepseek_v4",
    "gemma4_text",
    "llama4_text",
    "mimo_v2_flash",
    "nemotron_h",
    "qwen4_moe_text",
)


@pytest.mark.slow
@pytest.mark.parametrize("family", UNUSUAL)
def test_a_plan_on_unlike_cards_passes_the_checker_and_survives_its_file(tmp_path, family):
    model = write_model(tmp_path, {"model_type": family, **SHAPE, **dict(CASES)[family]})
    fleet = fleet_from_document({"hosts": [{"name": "a", "cards": ["H100", "H200"]}]})
    made = mixfleet.plan(
        fleet, model=model, engine="sglang", input_tokens=64, output_tokens=8, max_context=256
    )
    assert (faults(made), bool(made.replicas)) == ([], True)
    mixfleet.save_plan(made, tmp_path / "plan.json")
    assert mixfleet.load_plan(tmp_path / "plan.json").model == made.model
