"""Files that a release wrote or read, which must open whole for good. Never regenerate them."""

import json
from pathlib import Path

import pytest
import yaml

import mixfleet
from mixfleet.hardware_profiles.engines import engine_to_document, load_engine
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.planner.plan.file import plan_to_document

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format_{number}") for number in (1, 2))


def leaves(document, path=()):
    if isinstance(document, dict | list):
        for key, value in document.items() if isinstance(document, dict) else enumerate(document):
            yield from leaves(value, (*path, key))
    else:
        yield path, document


def lost(saved, opened):
    """A later release may add keys, but must keep every value."""
    return set(leaves(saved)) - set(leaves(opened))


@pytest.mark.parametrize("name", ["plan.json", "split-plan.json", "cost-plan.json"])
def test_a_saved_plan_opens_whole_and_simulates(name):
    plan = mixfleet.load_plan(FORMAT_1 / name)
    assert not lost(json.loads((FORMAT_1 / name).read_text()), plan_to_document(plan))
    assert mixfleet.simulate(plan, requests=20).output_tokens_per_s > 0


def test_a_fleet_file_means_what_it_meant():
    meant = json.loads((FORMAT_1 / "plan.json").read_text())["fleet"]
    del meant["card_types"]  # which hold the built-in profiles, and those may be corrected
    fleet = mixfleet.load_fleet(FORMAT_1 / "fleet.yaml")
    assert not lost(meant, fleet_to_document(fleet))


def test_a_calibrated_profile_opens_whole():
    saved = yaml.safe_load((FORMAT_1 / "engine.yaml").read_text())
    assert not lost(saved, engine_to_document(load_engine(FORMAT_1 / "engine.yaml")))


def test_a_saved_plan_for_several_models_opens_whole_and_simulates():
    plan = mixfleet.load_plan(FORMAT_2 / "plan.json")
    assert not lost(json.loads((FORMAT_2 / "plan.json").read_text()), plan_to_document(plan))
    for each in plan.models:
        assert mixfleet.simulate(plan, model=each.name, requests=20).output_tokens_per_s > 0


def test_a_fleet_file_with_several_models_means_what_it_meant():
    meant = json.loads((FORMAT_2 / "plan.json").read_text())["fleet"]
    del meant["card_types"]
    assert not lost(meant, fleet_to_document(mixfleet.load_fleet(FORMAT_2 / "fleet.yaml")))
