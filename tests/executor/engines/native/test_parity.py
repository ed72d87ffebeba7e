"""Greedy tokens against transformers', through the driver, the wire and gloo."""

import pytest
from checkpoints import VARIANTS, greedy
from deployments import ONE_CARD, UNEVEN, ThreadLauncher, complete, plan_for, prompts, run

from mixfleet.executor.deployment import Deployment

pytestmark = pytest.mark.slow


def serve(plan, *waves, tokens=12):
    """Each wave's prompts at once, and one wave after another."""

    async def session():
        async with Deployment(plan, ThreadLauncher()) as backend:
            outputs = [await complete(backend, wave, tokens) for wave in waves]
            return outputs, backend.status()

    return run(session())


@pytest.mark.parametrize("layout", [ONE_CARD, UNEVEN], ids=["one card", "uneven"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_and_scaling(tiny, variant, layout):
    model, reference = tiny(variant)
    asked = prompts(1, 16, 27, 70)
    (answers,), _ = serve(plan_for(model, layout), asked)
    assert answers == [greedy(reference, prompt, 12) for prompt in asked]


@pytest.mark.parametrize(
    "layout",
    [[(4, [1, 1])], [(4, [1] * 6)], [(3, [2, 1]), (1, [1])], [(1, [1])] * 4],
    ids=["TP2", "a head each", "TP2 then TP1", "a layer each"],
)
def test_tied_and_biased_weights_in_many_files(tiny, layout):
    options = {"tie_word_embeddings": True, "num_key_value_heads": 3, "files": "many"}
    model, reference = tiny("llama-biased", **options)
    asked = prompts(5, 40)
    (answers,), _ = serve(plan_for(model, layout), asked)
    assert answers == [greedy(reference, prompt, 12) for prompt in asked]


@pytest.mark.parametrize("variant", ["mistral", "llama-longrope"])
def test_preemption_changes_no_token(tiny, variant):
    model, reference = tiny(variant)
    asked = prompts(20, 9, 31, 14, 40)
    plan = plan_for(model, [(1, [1]), (3, [1])], kv_tokens=128, max_context=128)
    (answers,), (status,) = serve(plan, asked, tokens=50)
    assert status.preemptions > 0
    assert status.kv_tokens_in_use == 0
    assert answers == [greedy(reference, prompt, 50) for prompt in asked]


def test_longrope_shares_no_pages_between_short_and_long_prompts(tiny):
    model, reference = tiny("llama-longrope")
    (long,) = prompts(60)
    (first, second), _ = serve(plan_for(model, ONE_CARD), [long[:20]], [long])
    assert first + second == [greedy(reference, prompt, 12) for prompt in (long[:20], long)]


def test_stages_may_differ_in_format(tiny):
    model, reference = tiny()
    asked = prompts(*range(5, 45))
    layout = [(1, [1, 1], "bf16"), (1, [1], "fp32"), (2, [2, 1], "fp16")]
    (answers,), _ = serve(plan_for(model, layout), asked, tokens=1)
    agreed = [answer == greedy(reference, p, 1) for p, answer in zip(asked, answers, strict=True)]
    assert sum(agreed) >= 0.8 * len(asked)  # rounding decides near ties; chance is 1 in 211
