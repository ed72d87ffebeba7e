from dataclasses import replace

import pytest
from rich.console import Console

import mixfleet
from mixfleet.api.reports.formatting import format_figure
from mixfleet.api.reports.plan import plan_report
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import (
    CardCorrection,
    ErrorSpread,
    Evidence,
    engine_to_yaml,
    load_engine,
)
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.calibration.evidence import likely_factor
from mixfleet.planner.plan.file import plan_from_document, plan_to_document

EVIDENCE = Evidence(
    provenance="From a test.",
    cards=("H200",),
    features=("experts",),
    in_sample=ErrorSpread(0.05, 0.2),
    held_out=ErrorSpread(0.1, 0.3),
)
ENGINE = replace(load_engine("vllm"), gpu_evidence=EVIDENCE)


@pytest.mark.parametrize(
    ("card", "features", "factor", "unmeasured"),
    [
        ("H200", {"experts"}, 1.3, set()),
        ("L4", set(), 1.449, {"L4"}),
        (
            "L4",
            {"experts", "TP over PCIe", "int4 weights"},
            1.69,
            {"L4", "TP over PCIe", "int4 weights"},
        ),
    ],
)
def test_each_gap_in_the_evidence_widens_the_range(card, features, factor, unmeasured):
    found = likely_factor(ENGINE, [card_type(card)], features)
    assert found == (pytest.approx(factor, abs=0.001), unmeasured)


def test_calibrating_a_card_narrows_its_range_but_not_to_nothing():
    own = Evidence(provenance="Ours.", features=("TP over PCIe",), held_out=ErrorSpread(0, 0.01))
    engine = replace(ENGINE, corrections={"L4": CardCorrection(factors={}, evidence=own)})
    assert likely_factor(engine, [card_type("L4")], {"TP over PCIe"}) == (pytest.approx(1.2), set())


def test_borrowed_constants_are_no_evidence_for_the_native_engine():
    assert likely_factor(load_engine("native"), [card_type("H200")], set())[1] == {
        "the native engine"
    }


def test_a_plan_shows_and_saves_its_range(tmp_path):
    (profile := tmp_path / "ours.yaml").write_text(engine_to_yaml(ENGINE))
    fleet = parse_fleet(
        "{hosts: [{name: a, cards: 2x RTX 4090}], pin: [{stages: [{cards: [a/0, a/1]}]}]}"
    )
    plan = mixfleet.plan(
        fleet, model="Qwen/Qwen3-8B", engine=profile, input_tokens=200, output_tokens=8
    )
    likely, predicted = plan.likely_range, plan.predicted.output_tokens_per_s
    assert likely.unmeasured == ("RTX-4090", "TP over PCIe without p2p")
    assert (predicted / likely.low, likely.high / predicted) == pytest.approx(
        [1.575] * 2, abs=0.001
    )
    assert plan_from_document(plan_to_document(plan)).likely_range == likely
    console = Console(record=True, width=200)
    console.print(plan_report(plan))
    assert f"{format_figure(likely.low)} to {format_figure(likely.high)}" in console.export_text()
