"""vLLM's rules as users meet them. `make conformance` asks vLLM whether they are right."""

import pytest
from vllm_plans import pin, vllm_plan

from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sources import load_model

VLLM = capabilities_of(load_engine("vllm"))


def layers_of(name):
    return len(load_model(name).architecture.layers)


def refusal(name, card, **formats):
    plan = vllm_plan(name, {"a": card}, pin(("a/0", layers_of(name)), **formats))
    return VLLM.plan_refusal(plan)


@pytest.mark.parametrize(
    ("name", "formats", "too_old", "new_enough", "cause"),
    [
        ("Qwen3-8B", {"kv": "fp8"}, "T4", "A10", "fp8 KV needs compute capability 8.9"),
        ("gemma-3-27b-it", {}, "T4", "A10", "in fp16, and T4 has no bf16"),
        ("gpt-oss-20b", {"weights": "int4"}, "T4", "A10", "MXFP4"),
        ("gpt-oss-20b", {"weights": "int4", "kv": "fp8"}, "A10", "L4", "fp8 KV needs"),
        ("GLM-4.7-Flash", {}, "T4", "A10", "latent attention needs compute capability 8.0"),
        ("GLM-4.7-Flash", {"kv": "fp8"}, "A10", "L4", "fp8 KV needs"),
        ("GLM-5", {}, "L40S", "H200", "sparse attention needs compute capability 9.0"),
    ],
)
def test_the_oldest_card_for_a_model(name, formats, too_old, new_enough, cause):
    assert cause in refusal(name, too_old, **formats)
    assert refusal(name, new_enough, **formats) is None


@pytest.mark.parametrize(
    ("kv", "prefill", "accepted"),
    [("bf16", "L40S", True), ("fp8", "H200", True), ("fp8", "L40S", False)],
)
def test_a_transfer_needs_one_attention_back_end(kv, prefill, accepted):
    ends = (pin(("a/0", 36), role="prefill", kv=kv), pin(("b/0", 36), role="decode", kv=kv))
    reason = VLLM.plan_refusal(vllm_plan("Qwen3-8B", {"a": prefill, "b": "H100-SXM"}, *ends))
    assert reason is None if accepted else "FLASHINFER and FLASH_ATTN" in reason


@pytest.mark.parametrize(
    ("name", "first_cuts"),
    [
        ("Qwen3-8B", [1, 2, 3]),
        ("GLM-4.5", [4, 5, 6]),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", [2, 4, 7]),
    ],
)
def test_every_stage_of_some_families_holds_experts(name, first_cuts):
    model = load_model(name).architecture
    allowed = [cut for cut in range(1, len(model.layers)) if not VLLM.cut_refusal(model, cut)]
    assert allowed[:3] == first_cuts


def test_gpt_oss_takes_up_to_eight_cards_though_its_groups_do_not_divide():
    model = load_model("gpt-oss-120b").architecture
    assert [tp for tp in range(1, 33) if not VLLM.tp_refusal(model, tp)] == [1, 2, 4, 8]


@pytest.mark.parametrize(("cards", "accepted"), [(["A10", "L4"], True), (["H200", "L4"], False)])
def test_hopper_shares_a_stage_only_with_hopper(cards, accepted):
    reason = VLLM.plan_refusal(vllm_plan("Qwen3-8B", {"a": cards}, pin(("a/0,a/1", 36))))
    assert reason is None if accepted else "capability 9.0 and others" in reason
