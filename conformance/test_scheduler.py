"""A plan holds under vLLM's own scheduler, given our stage times and our command line."""

from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from reference import scheduling
from reference.comparison import OVERLOAD, compare

import mixfleet
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

EXAMPLES = Path(__file__).parent.parent / "examples"
TOLERANCE = 0.07
TARGETS = {"ttft": "5s", "tpot": "100ms"}
SHORT = {"model": "Qwen/Qwen3-0.6B", "input_tokens": 200, "output_tokens": 12, "max_context": 1024}
FEW = 250  # requests


def pinned_plan(*pins, **flags):
    """A pin's stages are card numbers. Each card has a host of its own, and none is left over."""
    cards = sum(len(pin["stages"]) for pin in pins)
    fleet = {
        "network": {"bandwidth": "10 Gbit/s", "latency": "1 ms"},
        "hosts": [{"name": "h", "count": cards, "cards": "L4"}],
        "pin": [pin | {"stages": [{"cards": [f"h-{n}/0"]} for n in pin["stages"]]} for pin in pins],
    }
    return mixfleet.plan(fleet_from_document(fleet), engine="vllm", **SHORT | flags)


def assert_holds(plan, **size):
    planned = compare(plan, **size)
    served = planned.vllm.output_tokens_per_s
    assert served == approx(plan.predicted.output_tokens_per_s, rel=TOLERANCE)
    assert planned.vllm.stable
    assert planned.vllm.targets_met is not False
    assert planned.vllm.tpot_ms_p50 == approx(planned.ours.tpot_ms_p50, rel=TOLERANCE)
    full = compare(plan, OVERLOAD, **size)
    assert full.vllm.output_tokens_per_s == approx(full.ours.output_tokens_per_s, rel=TOLERANCE)


@pytest.fixture(scope="module")
def pipeline():
    """Its steps hold fewer tokens than it has sequences, which only one of vLLM's flags allows."""
    limits = {"max_sequences": 96, "max_batch_tokens": 32}
    pin = {"stages": range(4), "limits": limits}
    return pinned_plan(pin, input_tokens=32, output_tokens=32, ttft="2s")


def test_a_pipeline_holds(pipeline):
    assert_holds(pipeline, fewest=FEW)


def test_the_check_notices_a_step_limit_that_does_not_reach_vllm(pipeline, monkeypatch):
    def without_the_limit(plan, replica, exported=scheduling.commands_of):
        first = exported(plan, replica)[0]
        kept = [each for each in first.arguments if each[0] != "--max-num-scheduled-tokens"]
        return [replace(first, arguments=kept)]

    monkeypatch.setattr(scheduling, "commands_of", without_the_limit)
    full = compare(pipeline, OVERLOAD, fewest=FEW)
    assert full.vllm.output_tokens_per_s != approx(full.ours.output_tokens_per_s, rel=TOLERANCE)


def test_split_phases_hold():
    limits = {"max_sequences": 16, "max_batch_tokens": 256}
    prefill = {"stages": [0], "role": "prefill", "limits": limits}
    decode = {"stages": [1], "role": "decode", "limits": limits}
    assert_holds(pinned_plan(prefill, decode, ttft="1s"), fewest=FEW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "draft"),
    [("Qwen/Qwen3-8B", "ngram"), ("Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B"), ("Qwen/Qwen3.5-27B", "mtp")],
)
def test_a_pipeline_with_drafts_holds(model, draft):
    """The last model is a hybrid, whose prompts are longer than its blocks of recurrent state."""
    pin = {"stages": range(4), "speculation": {"draft": draft, "tokens": 2}}
    lengths = {"input_tokens": 1000, "output_tokens": 100, "max_context": 2048}
    assert_holds(pinned_plan(pin, model=model, **lengths), fewest=FEW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fleet", "flags"),
    [
        ("odd-lot", {"tpot": "none"}),
        ("helix-24", {"tpot": "none"}),
        ("support-desk", TARGETS),
        ("three-sites", TARGETS),
    ],
)
def test_a_benchmark_fleet_holds(fleet, flags):
    assert_holds(mixfleet.plan(EXAMPLES / f"{fleet}.yaml", engine="vllm", **flags))
