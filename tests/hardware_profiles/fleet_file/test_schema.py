import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from mixfleet import InputError, load_fleet
from mixfleet.hardware_profiles.fleet_file.document import fleet_to_document
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.hardware_profiles.fleet_file.schema import fleet_schema

ROOT = Path(__file__).parents[3]
VALIDATOR = Draft7Validator(fleet_schema())


def test_the_published_file_is_current():
    """To renew it: mixfleet schema > docs/fleet.schema.json"""
    Draft7Validator.check_schema(fleet_schema())
    assert json.loads((ROOT / "docs/fleet.schema.json").read_text()) == fleet_schema()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_it_takes_every_example(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


def test_it_takes_the_fleet_in_a_saved_plan():
    fleet = load_fleet(ROOT / "examples/everything.yaml")
    VALIDATOR.validate(json.loads(json.dumps(fleet_to_document(fleet))))


@pytest.mark.parametrize(
    "text",
    [
        "hosts: [{cardz: L4}]",
        "hosts: [{name: a}]",
        "{format: 2, hosts: [{cards: L4}]}",
        "hosts: [{cards: L4, nic: 10}]",
        "hosts: [{cards: L4, count: 0}]",
        "hosts: [{cards: [{type: L4, memory: 24}]}]",
        "{hosts: [{cards: L4}], defaults: {objective: speed}}",
        "{hosts: [{cards: L4}], defaults: {weights: [fp9]}}",
    ],
)
def test_it_refuses_what_the_reader_refuses(text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
    with pytest.raises(InputError):
        parse_fleet(text)
