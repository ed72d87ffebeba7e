"""What planning says when it finds no placement, or simulation disagrees with the solver."""

import pytest
from small_fleets import LENGTHS, write_model

from mixfleet import InfeasibleError
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.explain.notes import plan_notes
from mixfleet.planner.options import make_options
from mixfleet.planner.search.objectives import optimize
from mixfleet.planner.solver.packing import master

HOSTS = "hosts: [{name: a, cards: [{type: L4, price: 1}, {type: L4, price: 1}]}]"


class Sceptic:
    """Agrees with the solver only about placements of so many cards."""

    def __init__(self, cards):
        self.cards = cards

    def held_rate(self, placement):
        return placement.rate if len(placement.cards) >= self.cards else 0

    confirmed_rate = held_rate

    def expect(self, placements):
        pass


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
    monkeypatch.setattr("mixfleet.planner.explain.targets.least", lambda *_: None)
    fleet = parse_fleet(HOSTS + "\ndefaults: {rate: 0.1}")
    with pytest.raises(InfeasibleError, match=r"No placement on fleet meets --tpot 1s\."):
        optimize(make_options(fleet, flags | {"objective": objective}), Sceptic(cards=3))


def test_a_search_that_stopped_at_its_limit_is_not_called_a_misfit(flags, monkeypatch):
    monkeypatch.setattr(master, "_SCIP_SETTINGS", "limits/totalnodes = 0\npresolving/maxrounds = 0")
    with pytest.raises(InfeasibleError, match=r"stopped at its limit .* may still exist"):
        optimize(make_options(parse_fleet(HOSTS), flags), Sceptic(cards=1))


def test_a_search_that_ran_to_its_end_says_what_is_infeasible(flags):
    options = make_options(parse_fleet("hosts: [{cards: L4}]"), flags | {"disaggregate": "always"})
    with pytest.raises(InfeasibleError, match=r"^Split phases need room for two replicas"):
        optimize(options, Sceptic(cards=1))


def test_a_cost_plan_says_that_the_search_for_cheaper_cards_stopped(flags, monkeypatch):
    def pack(self, *args, real=master.MasterProblem.pack, **keywords):
        stopped = master.Packing(master.Status.NODE_LIMIT, {})
        return (
            stopped if self._demand.rate or self._demand.budget else real(self, *args, **keywords)
        )

    monkeypatch.setattr(master.MasterProblem, "pack", pack)
    options = make_options(parse_fleet(HOSTS), flags | {"objective": "cost", "rate": 0.1})
    notes = plan_notes(optimize(options, Sceptic(cards=1)), Sceptic(cards=1))
    assert any("the search for the cheapest stopped at its node limit" in note for note in notes)
