"""Quantized checkpoints, against transformers on the floats that they stand for."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import greedy
from decoding import PROMPT_TOKENS, allocated_bytes, load, logits_of
from deployments import UNEVEN, ThreadLauncher, complete, plan_for, prompts, run
from published import PACKINGS, publish
from transformers import AutoModelForCausalLM

from mixfleet.common.errors import InputError
from mixfleet.executor.deployment import Deployment
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model

pytestmark = pytest.mark.slow

# Heads of 16 make the ranks cut through groups and blocks of 32.
SHAPE = {"hidden_size": 96, "intermediate_size": 160}
WIDER = {
    "llama-biased": SHAPE,
    "glm4": SHAPE,
    "mixtral": SHAPE,
    "deepseek_v3": SHAPE | {"moe_intermediate_size": 64, "q_lora_rank": 32},
}
EXACT = [name for name in PACKINGS if "w8a8" not in name]
(PROMPT,) = prompts(PROMPT_TOKENS)


@pytest.fixture
def published(tiny, tmp_path):
    def build(packing, variant="llama-biased", **shape):
        source, _ = tiny(variant, **WIDER[variant] | shape)
        publish(Path(source.source), packing, tmp_path / "packed", tmp_path / "twin")
        twin = AutoModelForCausalLM.from_pretrained(tmp_path / "twin", dtype=torch.float32)
        return load_model(str(tmp_path / "packed")), twin

    return build


def as_published(model, layout):
    formats = {"weights": model.architecture.quantization}
    return plan_for(model, [(*stage, "fp32", formats) for stage in layout])


@pytest.mark.parametrize(
    ("packing", "variant"),
    [
        *((packing, "llama-biased") for packing in EXACT),
        ("fp8 by block", "deepseek_v3"),
        ("gptq act-order", "deepseek_v3"),
        ("awq", "mixtral"),
        ("awq", "glm4"),
    ],
)
def test_logits_on_one_rank_and_tokens_on_many(published, packing, variant):
    model, twin = published(packing, variant)
    logits = logits_of(model, PROMPT, weights=model.architecture.quantization)
    torch.testing.assert_close(logits, twin(torch.tensor([PROMPT])).logits[0], atol=3e-3, rtol=0)

    async def session():
        async with Deployment(as_published(model, UNEVEN), ThreadLauncher()) as backend:
            return await complete(backend, [PROMPT[:30]], 6)

    assert run(session()) == [greedy(twin, PROMPT[:30], 6)]


def test_w8a8_differs_only_by_its_rounded_activations(published):
    model, twin = published("compressed w8a8", num_hidden_layers=1)

    def rounded(module, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True) / 127
        return (inputs[0] / scales).round() * scales

    def error(expected):
        return (logits_of(model, PROMPT, weights="w8a8") - expected.logits[0]).abs().median()

    unrounded = twin(torch.tensor([PROMPT]))
    for name, module in twin.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    assert error(twin(torch.tensor([PROMPT]))) < 1e-4 < 1e-2 < error(unrounded)


def test_a_plan_may_widen_a_checkpoint(published):
    model, twin = published("awq")
    expected = twin(torch.tensor([PROMPT])).logits[0]
    torch.testing.assert_close(
        logits_of(model, PROMPT, weights="fp32"), expected, atol=3e-3, rtol=0
    )


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_rank_holds_the_bytes_that_its_plan_says(published, packing):
    shape = {"hidden_size": 192, "intermediate_size": 576, "head_dim": 64, "num_hidden_layers": 2}
    model, _ = published(packing, **shape)
    (stage,) = as_published(model, [(2, [2, 1])]).replicas[0].stages
    for rank in stage.cards:
        held_bytes = allocated_bytes(load(model, rank, stage.layers, weights=stage.weights))
        assert held_bytes == pytest.approx(rank.memory.weights_bytes, rel=0.05)


def test_codes_are_never_taken_for_floats_nor_floats_for_codes(tiny, published):
    (packed, _), (floats, _) = published("fp8 by tensor"), tiny("llama-biased", **SHAPE)
    (whole,) = split_stage(floats.architecture, [1])
    with pytest.raises(InputError, match=r"q_proj.weight is stored as torch.float8_e4m3fn"):
        load(floats, whole, (0, 1), packed.source)
    with pytest.raises(InputError, match=r"has no tensor .*q_proj.weight_scale"):
        load(packed, whole, (0, 1), floats.source, weights="fp8")


def test_a_layout_that_cannot_be_read_is_refused_by_name(published):
    model, _ = published("gptq")
    assert "gptq marlin" in native_refusal(replace(model.architecture, packing="gptq marlin"))
