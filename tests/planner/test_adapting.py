"""The decisions of `serve --adapt`, on simulated cards."""

from math import inf

import pytest

import mixfleet
from mixfleet.api.http.adapting import FIRST_PATIENCE, QUIET_WINDOWS, Patience
from mixfleet.planner.adapting import Seen, headrooms_under, propose
from mixfleet.planner.workload.traces import TraceRequest

pytestmark = pytest.mark.simulation_effort(0.2)

MODEL = {"model": "Qwen/Qwen3-1.7B", "input_tokens": 400, "output_tokens": 20}


@pytest.fixture(scope="module")
def plan():
    models = [MODEL | {"name": "day", "rate": 30}, MODEL | {"name": "night", "rate": 10}]
    return mixfleet.plan({"hosts": [{"cards": "4x L4"}], "models": models}, disaggregate="never")


def test_a_shift_of_load_moves_cards_and_keeps_the_rest(plan):
    assert [len(each.cards_in_use) for each in plan.models] == [3, 1]
    one_card = plan["night"].predicted.requests_per_s
    seen = {"day": Seen(0.5 * one_card), "night": Seen(2 * one_card)}
    present = headrooms_under(plan, seen)
    assert present["night"] == pytest.approx(0.4, rel=0.1) and present["day"] > 4
    proposal = propose(plan, seen, present, reload_s=60, disaggregate="never")
    assert [len(each.cards_in_use) for each in proposal.plan.models] == [1, 3]
    assert min(proposal.headrooms.values()) > 1 and proposal.payback_s == 60
    assert [len(each.keep) for each in mixfleet.diff(plan, proposal.plan).models] == [1, 1]
    assert min(headrooms_under(proposal.plan, seen).values()) > 1  # so it would not move back


def test_a_move_that_gains_nothing_never_repays_its_reloading(plan):
    seen = {each.name: Seen(0.1 * each.rate) for each in plan.models}
    assert propose(plan, seen, headrooms_under(plan, seen), reload_s=60).payback_s == inf


def test_longer_requests_and_slower_steps_count_as_more_load(plan):
    def headroom(**seen):
        return headrooms_under(plan, {"day": Seen(1), "night": Seen(1, **seen)})["night"]

    usual = headroom()
    assert headroom(slowdown=2) == pytest.approx(usual / 2)
    assert headroom(finished=[TraceRequest(1600, 20, at) for at in range(50)]) < usual / 2


def test_a_load_that_swings_causes_ever_fewer_moves():
    patience, moves = Patience(), []
    for window in range(300):
        if patience.observe(short=window % 10 < 5):
            patience.acted()
            moves.append(window)
    assert moves == [1, 13]
    for _ in range(2 * QUIET_WINDOWS):
        patience.observe(short=False)
    assert patience.windows == FIRST_PATIENCE
