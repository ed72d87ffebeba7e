"""`validate` and `tune-draft` suggest speculation only where it can pay."""

from dataclasses import replace

import pytest
from deployments import plan_for
from rich.console import Console

from mixfleet.api.reports.validation import advice, tuning_report
from mixfleet.executor.tools.tune_draft.tune import Tuning
from mixfleet.executor.tools.validate.metrics import Acceptance
from mixfleet.planner.cost.speculation import best_speedup
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import NGRAM, Speculation

NGRAMS = Acceptance(NGRAM, 0.3, 4, 1.4, 1000, predicted_speedup=1.3)


@pytest.fixture(scope="module")
def plan():
    return plan_for(load_model("Llama-3.1-8B"), [(32, [1], "bf16")], card="A100-SXM-40GB")


def said(*drafts):
    console = Console(width=300)
    with console.capture() as capture:
        console.print(advice(drafts))
    return capture.get()


@pytest.mark.parametrize(("acceptance", "speedup"), [(0.02, 1.02), (0.5, 1.94)])
def test_a_lookup_gains_its_accepted_tokens_where_steps_wait_on_memory(plan, acceptance, speedup):
    found = best_speedup(plan, Speculation(NGRAM, 4, acceptance), None)
    assert 0.95 * speedup < found < speedup


def test_a_draft_model_is_charged_for_its_own_steps(plan):
    def speedup(name):
        return best_speedup(plan, Speculation(name, 4, 0.8), load_model(name).architecture)

    assert speedup("Llama-3.1-8B") == pytest.approx(1.8 / 2, abs=0.02)
    assert speedup("Llama-3.2-1B") > 1.3


def test_the_fastest_draft_is_suggested_and_not_the_most_accepted():
    slow = replace(NGRAMS, draft="big", acceptance=0.9, predicted_speedup=1.1)
    assert "Plan with: --speculate ngram --acceptance 0.30" in said(slow, NGRAMS)


def test_a_draft_that_cannot_pay_is_not_suggested():
    text = said(replace(NGRAMS, acceptance=0.02, predicted_speedup=1.02))
    assert "Do not speculate" in text and "--speculate" not in text


def test_no_step_gains_more_than_was_measured(plan):
    assert 1.4 < best_speedup(plan, Speculation(NGRAM, 4, 0.9), None, most_tokens=1.5) <= 1.5


def test_a_draft_without_room_is_not_suggested():
    model = load_model("Llama-3.1-8B")  # 15 GiB
    plan = plan_for(model, [(32, [1], "bf16")], card="L4")
    assert best_speedup(plan, Speculation("same", 4, 0.9), model.architecture) is None
    assert "room" in said(replace(NGRAMS, predicted_speedup=None))
    assert "ngram" in said(replace(NGRAMS, draft="big", predicted_speedup=None), NGRAMS)


def test_a_few_drafts_are_no_evidence():
    assert "Too few" in said(replace(NGRAMS, judged_tokens=7))


@pytest.mark.parametrize(("speedup", "verdict"), [(1.3, "did not help"), (0.7, "Do not speculate")])
def test_tuning_in_vain_keeps_the_original_only_if_that_pays(speedup, verdict):
    same = replace(NGRAMS, predicted_speedup=speedup)
    counts = dict.fromkeys(["training_prompts", "training_tokens", "held_out_prompts"], 9)
    tuning = Tuning(model="m", folder="f", before=same, after=same, notes=(), **counts)
    assert verdict in str(tuning_report(tuning).renderables[-1])
