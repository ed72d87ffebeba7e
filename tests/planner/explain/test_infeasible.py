"""What planning says when simulation disagrees with the solver."""

import pytest
from small_fleets import LENGTHS, write_model

from mixfleet import InfeasibleError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.options import make_options
from mixfleet.planner.search.objectives import optimize

HOSTS = "hosts: [{name: a, cards: [{type: L4, price: 1}, {type: L4, price: 1}]}]"


class Sceptic:
    """Agrees with the solver only about placements of so many cards."""

    def __init__(self, cards):
        self.cards = cards

    def held_rate(self, placement):
        return placement.rate * (len(placement.cards) >= self.cards)


@pytest.fixture
def flags(tmp_path):
    return LENGTHS | {"model": write_model(tmp_path), "disaggregate": "never", "tpot": 1}


def test_more_cards_are_tried_when_the_cheapest_miss_the_targets(flags):
    options = make_options(parse_fleet(HOSTS), flags | {"objective": "cost", "rate": 0.1})
    assert optimize(options, Sceptic(cards=2)).chosen.cards == {"a/0", "a/1"}


@pytest.mark.parametrize("objective", ["throughput", "cost"])
def test_missed_targets_are_not_blamed_on_a_rate_that_is_within_reach(
    flags, objective, monkeypatch
):
    monkeypatch.setattr(
        "mixfleet.planner.explain.infeasible.least", lambda *_: None
    )  # of nearer targets
    fleet = parse_fleet(HOSTS + "\ndefaults: {rate: 0.1}")
    with pytest.raises(InfeasibleError, match=r"No placement on fleet meets --tpot 1s\."):
        optimize(make_options(fleet, flags | {"objective": objective}), Sceptic(cards=3))
