"""Whatever is measured or named can be written into a fleet file, in each of its styles."""

import json

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet_file.edit import Commented, FleetText

BLOCK, JSON = "hosts:\n  - cards: L4\n", '{"hosts": [{"cards": "L4"}]}'
# Rounded as the probe rounds them, since a figure of one digit has the most spellings.
FIGURES = st.builds("{}e{}".format, st.integers(0, 20), st.integers(-12, 20)).map(float)
NAMES = st.text("a0 :#-'\"\\,[é\u00a0美🍮", min_size=1, max_size=8)


@pytest.mark.parametrize(("before", "load"), [(BLOCK, yaml.safe_load), (JSON, json.loads)])
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(NAMES, FIGURES)
@example("box", 5e-05)
@example("🍮", 1.0)
def test_what_is_added_or_replaced_reads_back(before, load, name, figure):
    fleet, entry = FleetText(before, "fleet"), {"name": name, "measured": {"launch_s": figure}}
    fleet.add("hosts", [entry])
    fleet.replace_host(0, entry)
    fleet.add("card_types", {"Z9": entry})
    assert load(fleet.text) == {"hosts": [entry, entry], "card_types": {"Z9": entry}}


@pytest.mark.parametrize(
    "written",
    ["[{name: b, launch_s: 5.0e-06}]", "[{name: c, launch_s: 5.0e-05}]", "[{name: b}]", "[]"],
)
def test_an_edit_that_would_say_something_else_is_refused(written, monkeypatch):
    monkeypatch.setattr(
        "mixfleet.hardware_profiles.fleet_file.edit._edited", lambda *_: f"hosts: {written}"
    )
    fleet = FleetText("hosts: []\n", "fleet")
    with pytest.raises(InputError, match="left alone"):
        fleet.add("hosts", [{"name": "b", "launch_s": 5e-05}])
    assert fleet.text == "hosts: []\n"


def test_comments_order_and_spellings_survive():
    before = (
        "# Ours.\n---\nhosts:\n  - {name: 007, cards: L4}\n  # Rack 2.\n"
        "  - {cards: T4, zone: }  # old\n%s\n# Flags.\ndefaults: {advise: True, rate: 1.10}\n"
    )
    fleet = FleetText(before % "", "fleet")
    fleet.add("hosts", [Commented({"cards": "A10"}, ["New."])])
    assert fleet.text.split() == (before % "# New. - {cards: A10}").split()
    fleet.replace_host(0, {"cards": "L40"})
    assert "- {cards: L40} # Rack 2. - {cards: T4" in " ".join(fleet.text.split())


def test_a_comment_between_two_aliases_survives():
    text = "x-a: &a {cards: L4}\nhosts:\n  - <<: *a  # ours\n  - *a\n"
    (fleet := FleetText(text, "fleet")).add("hosts", [{"cards": "A10"}])
    assert fleet.text == text + "  - {cards: A10}\n"
