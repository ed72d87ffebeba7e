"""Our rules for KV transfers against the handshake of vLLM's NIXL connector."""

from dataclasses import replace

import pytest
from reference.checkpoints import commands_of
from reference.nixl import shake_hands
from specimens import specimen
from verdicts import UNSEEN, judged, laid_out

from mixfleet.planner.models.architecture import LinearAttention
from mixfleet.planner.plan.placement import MTP, NGRAM

QUICK = ("qwen3_moe", "qwen3_next")
SLOW = ("gemma3_text", "gpt_oss", "gemma4_text", "nemotron_h")
SLOW += ("deepseek_v3", "glm_moe_dsa", "deepseek_v4")
PAIRS = [
    ({}, {}),
    ({"tp": 2}, {}),
    ({}, {"tp": 2}),
    ({"tp": 8}, {"tp": 2}),
    ({"tp": 2}, {"tp": 8}),
    ({"cut": 1}, {}),
    ({}, {"cut": 1}),
    ({"kv": "fp8"}, {"kv": "fp8"}),
    ({"kv": "fp8"}, {}),
    ({"weights": "fp8"}, {}),
    ({}, {"draft": NGRAM}),
    ({}, {"draft": MTP}),
    ({"draft": MTP}, {"draft": MTP}),
]


def transfer(model, card, prefill, decode):
    """A plan, and the commands of its two ends."""
    plan = laid_out(model, card, prefill | {"role": "prefill"}, decode | {"role": "decode"})
    return plan, *(commands_of(plan, replica)[0] for replica in plan.replicas)


@pytest.mark.parametrize(("prefill", "decode"), PAIRS, ids=str)
@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW)]
)
def test_the_handshake_succeeds_where_we_allow_a_transfer(
    card, record_property, family, prefill, decode
):
    model = specimen(family)
    if decode.get("draft") == MTP and not model.architecture.mtp_layers:
        pytest.skip("it has no MTP head")
    if "weights" in prefill and model.architecture.quantization:
        pytest.skip("a quantized checkpoint is served as it is stored")
    plan, *commands = transfer(model, card, prefill, decode)
    # Where KV heads are copied, vLLM's two block sizes may happen to divide one another.
    unseen = "from TP8 to TP2" if model.architecture.has(LinearAttention) else UNSEEN
    with judged(plan, record_property, unseen):
        shake_hands(*commands)


def test_the_handshake_fails_between_attention_back_ends(card):
    """With fp8 KV, an L40S takes FlashInfer and an H100 FlashAttention."""
    _, prefill, decode = transfer(specimen("qwen3"), card, {"kv": "fp8"}, {"kv": "fp8"})
    as_on_ada = [*prefill.arguments, ("--attention-backend", "FLASHINFER")]
    with pytest.raises(RuntimeError, match="hash mismatch"):
        shake_hands(replace(prefill, arguments=as_on_ada), decode)


def test_the_handshake_fails_between_two_paths_to_one_model(card, tmp_path):
    model = specimen("qwen3")
    _, prefill, decode = transfer(model, card, {}, {})
    (tmp_path / "link").symlink_to(model.source)
    elsewhere = [("serve", str(tmp_path / "link")), *decode.arguments[1:]]
    with pytest.raises(RuntimeError, match="hash mismatch"):
        shake_hands(prefill, replace(decode, arguments=elsewhere))
