"""Figures called measured are those of the sources that docs/accuracy.md credits."""

from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.estimate.estimate import estimate
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

DENSE, EXPERTS = "Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B"
VLLM = load_engine("vllm")
RELEASED = load_engine(Path(__file__).parents[2] / "format_1/engine.yaml")
ONE_DECODE = StepSize(1, 1, 0, 0, 1)
SHORT_PROMPTS = StepSize(0, 0, 4096, 4096, 1)  # so many that only the matmuls count

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CHANNEL_FP8 = {"quant_method": "fbgemm_fp8"}
WEIGHT_ONLY_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        }
    },
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def layer_s(model, card, batch, engine=VLLM):
    architecture = load_model(model).architecture
    card = card_type(card) if isinstance(card, str) else card
    formats = Formats(dtype="fp16", weights=architecture.quantization or "fp16", kv="fp16")
    shards = split_stage(architecture, [1])
    cost = StageCost(architecture, engine, [card], shards, formats, DEFAULT_NETWORK)
    return cost.layer_s(len(cost.kinds) - 1, batch)


def prompt(tokens):
    return StepSize(0, 0, tokens, tokens * (tokens + 1) / 2, 1)


@pytest.mark.parametrize(("card", "measured_ms"), [("L4", 72), ("T4", 128)])
def test_a_low_power_card_prefills_a_70b_layer_as_helix_measured(card, measured_ms):
    seconds = layer_s("meta-llama/Llama-3.1-70B", card, prompt(2000), load_engine("vllm-2024"))
    assert 1e3 * seconds == pytest.approx(measured_ms, rel=0.15)


@pytest.mark.parametrize("name", ["L4", "RTX-3090", "RTX-4090", "H100-SXM"])
def test_less_power_always_slows_prefill_and_hardly_slows_decode(name):
    card, rng = card_type(name), Random(0)
    shares = sorted((rng.uniform(0.05, 1) for _ in range(20)), reverse=True)
    capped = [replace(card, power_limit_w=share * card.rated_power_w) for share in shares]
    times = [layer_s(DENSE, each, prompt(2048)) for each in (card, *capped)]
    assert times == sorted(set(times))
    usual = replace(card, power_limit_w=0.7 * card.rated_power_w)
    assert layer_s(DENSE, usual, ONE_DECODE) < 1.02 * layer_s(DENSE, card, ONE_DECODE)


@pytest.mark.parametrize("name", ["A100-SXM-80GB", "L40S", "RTX-4090", "H100-SXM"])
def test_a_card_of_unknown_power_is_priced_like_a_usual_one(name):
    card = card_type(name)
    unknown_s = layer_s(DENSE, replace(card, rated_power_w=None), prompt(2048))
    assert unknown_s == pytest.approx(layer_s(DENSE, card, prompt(2048)), rel=0.1)


@pytest.mark.parametrize(("tokens", "measured_ms"), [(512, 201), (2048, 1339)])
def test_a_t4_without_flash_attention_takes_its_measured_time(variant, tokens, measured_ms):
    shape = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16}
    model = variant("Qwen/Qwen3-8B", num_key_value_heads=2, **shape)  # as Qwen2.5-3B
    flags = {"card": "T4", "engine": "vllm-eager", "concurrency": 1, "input_tokens": tokens}
    assert estimate(model=model, **flags).ttft_ms == pytest.approx(measured_ms, rel=0.2)


def test_a_released_profile_keeps_its_h100_and_gains_the_new_physics():
    # The release predicted 3.49 ms for the H100.
    assert layer_s(DENSE, "H100-SXM", prompt(2048), RELEASED) == pytest.approx(3.49e-3, rel=0.01)
    for card in ("L4", "T4"):
        old_s, new_s = (layer_s(DENSE, card, prompt(2048), each) for each in (RELEASED, VLLM))
        assert old_s == pytest.approx(new_s, rel=0.3)


def test_block_fp8_multiplies_slower_than_channel_fp8_but_not_in_experts(variant):
    def slowdown(model, card, engine=VLLM):
        block, channel = (
            layer_s(variant(model, quantization_config=each), card, SHORT_PROMPTS, engine)
            for each in (BLOCK_FP8, CHANNEL_FP8)
        )
        return block / channel

    with_block_kernel = slowdown(DENSE, "L40S", load_engine("trtllm"))
    assert 1.05 < slowdown(DENSE, "H100-SXM") < with_block_kernel < 1.5
    assert slowdown(DENSE, "L40S") > 1.7  # vLLM gives block scales to Marlin there
    assert slowdown(EXPERTS, "L40S", load_engine("trtllm")) < with_block_kernel - 0.1
    assert slowdown(DENSE, "A100-SXM-80GB") == pytest.approx(1, abs=0.01)  # Marlin runs both


@pytest.mark.parametrize(
    ("quantization", "card", "decode", "prefill"),
    [
        (NVFP4, "RTX-5090", (0.25, 0.4), (0.15, 0.4)),
        (NVFP4, "RTX-4090", (0.25, 0.4), (1, 1.2)),
        (AWQ, "RTX-5090", (0.25, 0.4), (1, 1.2)),
        (CHANNEL_FP8, "L40S", (0.5, 0.6), (0.5, 0.7)),
        (WEIGHT_ONLY_FP8, "L40S", (0.5, 0.7), (1, 1.2)),
        (BITSANDBYTES, "RTX-4090", (0.95, 1.05), (0.95, 1.05)),
    ],
)
def test_a_scheme_is_priced_by_the_kernel_on_that_card(
    variant, quantization, card, decode, prefill
):
    model = variant(DENSE, quantization_config=quantization)
    for batch, (least, most) in ((ONE_DECODE, decode), (SHORT_PROMPTS, prefill)):
        assert least < layer_s(model, card, batch) / layer_s(DENSE, card, batch) < most


def test_one_user_of_experts_on_two_3090s_gets_the_measured_latency(variant):
    model = variant(EXPERTS, quantization_config=AWQ)
    flags = {"card": "RTX-3090", "tp": 2, "link": "nvlink", "kv": "fp8", "concurrency": 1}
    assert estimate(model=model, engine="sglang", **flags).itl_ms == pytest.approx(5.01, rel=0.12)


def test_latent_decode_on_an_a100_takes_its_measured_time(variant):
    model = variant("zai-org/GLM-4.7-Flash", num_attention_heads=128)  # DeepSeek V3's latent

    def decodes_s(card, context):
        return layer_s(model, card, StepSize(64, 64 * context, 0, 0, 64))

    def attention_s(card):
        return decodes_s(card, 32768) - decodes_s(card, 0)

    assert attention_s("A100-SXM-80GB") == pytest.approx(18.3e-3, rel=0.25)
    assert attention_s("H100-SXM") < attention_s("A100-SXM-80GB") / 8  # it has FlashMLA
