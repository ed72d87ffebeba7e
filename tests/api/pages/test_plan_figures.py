"""What a plan's page and report say to a reader who did not make it, from saved plans."""

import re
from dataclasses import replace
from html import unescape
from pathlib import Path
from random import Random

import pytest
from rich.console import Console
from simulated_fleets import fleet_of, limits, place, split

from mixfleet.api.pages.comparison import columns_of
from mixfleet.api.pages.plan import page_of, plan_page
from mixfleet.api.pages.replica_groups import flows_of, groups_of
from mixfleet.api.reports.efficiency import predicted_efficiency
from mixfleet.api.reports.joint import any_plan_report
from mixfleet.api.reports.plan import likely_shortfall
from mixfleet.planner.explain.what_if import verdict_on_capacity
from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.schema import (
    Baseline,
    Bursts,
    LikelyRange,
    Price,
    SolverSummary,
    WhatIf,
)

TESTS = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cheap():
    """A plan for cost on one of two cards: 5 requests/s for $0.40, where 4 were asked for."""
    saved = load_plan(TESTS / "format_1/cost-plan.json")
    figures = {"requests_per_s": 5, "output_tokens_per_s": 100, "tokens_per_gpu_s": 50, "mfu": 0.1}
    baselines = {
        "current": Baseline(160, 8, price_per_hour=0.8),
        "obvious": Baseline(60, 3),
        "per_type": Baseline(0, 0, reason="it is too large"),
    }
    predicted = replace(saved.predicted, **figures)
    return replace(saved, rate=4, predicted=predicted, price=Price(0.4, 1), baselines=baselines)


def words(html):
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", html.partition("</style>")[2])).split())


def on_page(plan):
    return words(plan_page(plan, [plan.predicted]))


def printed(plan):
    with (console := Console(width=400)).capture() as terminal:
        console.print(any_plan_report(plan, "fleet.yaml"))
    return terminal.get()


def test_a_plan_for_cost_is_compared_by_its_price(cheap):
    page = on_page(cheap)
    assert "Price an hour The plan costs This plan 5 $0.40 " in page
    assert "Today's deployment 8 $0.80 50% less " in page
    assert "It cannot hold the 4 requests/s asked for" in page.partition("obvious deployment 3")[2]
    assert "Plan's gain" not in page
    assert "costs 50% less than current" in printed(cheap)
    assert "\N{MULTIPLICATION SIGN} current" not in printed(cheap)


@pytest.mark.parametrize(("todays", "said"), [(0.32, "25% more"), (0.4, "the same"), (0, "more")])
def test_a_plan_that_saves_nothing_says_so(cheap, todays, said):
    plan = replace(cheap, baselines={"current": Baseline(20, 1, price_per_hour=todays)})
    assert columns_of(plan)[-1].baselines == {"current": said}


def test_without_prices_it_is_compared_by_its_cards(cheap):
    (pin,) = load_plan(TESTS / "format_2/plan.json").fleet.current[:1]
    fleet = replace(cheap.fleet, current=(pin,) * 4)
    plan = replace(cheap, fleet=fleet, price=None, baselines={"current": Baseline(160, 8)})
    _, cards, saving = columns_of(plan)
    todays = 4 * len(pin.cards)
    assert (cards.heading, cards.plans, cards.baselines["current"]) == ("Cards", "1", str(todays))
    assert saving.baselines["current"] == f"{1 - 1 / todays:.0%} less"


def test_each_of_several_models_is_compared_by_price_and_warned_of(monkeypatch):
    monkeypatch.setattr("mixfleet.api.pages.plan.curve_of", lambda plan: [plan.predicted])
    plan = replace(load_plan(TESTS / "format_2/plan.json"), objective="cost")
    page = words(page_of(plan))
    assert page.count("Price an hour The plan costs") == 2 and "Plan's gain" not in page
    assert "may fall short for chat: " in page  # 4.53 of 5, while the other has room
    assert "\N{MULTIPLICATION SIGN} current" not in printed(plan)


def test_figures_for_a_card_leave_idle_cards_out(cheap):
    used, idle = (card.type.bf16_flops for card in cheap.fleet.cards.values())
    assert cheap.cards_in_use == {"amd/0"}
    efficiency = predicted_efficiency(cheap)
    assert efficiency.tokens_per_gpu_s == 100
    assert efficiency.mfu == pytest.approx(0.1 * (used + idle) / used)
    assert "100 tokens/s for each card in use" in on_page(cheap)
    assert f"(MFU) {efficiency.mfu:.0%} " in on_page(cheap)
    assert f"100 a card in use · MFU {efficiency.mfu:.0%}" in printed(cheap)


def test_a_likely_range_that_reaches_below_the_rate_is_flagged(cheap):
    risky = replace(cheap, likely_range=LikelyRange(50, 200))
    for text in (on_page(risky), printed(risky)):
        assert "goes down to 2.5 requests/s, below the 4 asked for" in text
        assert "plan for about 8 requests/s" in text
    assert not likely_shortfall(replace(cheap, likely_range=LikelyRange(80, 125)))
    most = replace(risky, objective="throughput", rate=None)
    assert not likely_shortfall(most)
    traced = replace(most, bursts=Bursts(3, True, 5, 5 / 3, 5, 0))
    assert "below the 3 of the trace" in likely_shortfall(traced)


def test_a_plan_for_latency_has_one_capacity_and_its_advice_leads_with_a_move(cheap):
    what_ifs = [WhatIf("8-bit weights", "tuning", 0.61, costs_quality=True)]
    verdict = verdict_on_capacity(what_ifs, "latency")
    assert verdict.startswith("Try 8-bit weights first: the whole fleet could serve 61% more, at")
    assert verdict_on_capacity([], "latency").startswith("No single move")
    solver = SolverSummary(13.7, 27.4, 0, "All packings")
    advice = replace(cheap.advice, what_ifs=tuple(what_ifs), verdict=verdict)
    plan = replace(cheap, solver=solver, advice=advice, baselines={}, notes=())
    assert "reaches 50% of an upper limit" in on_page(plan) and "packings" not in on_page(plan)
    page = on_page(replace(plan, objective="latency", max_requests_per_s=12.4))
    assert "This plan 12.4 " in page
    assert set(re.findall(r"([\d.]+) requests/s", page)) == {"5"}


def test_requests_go_to_unlike_replicas_in_rows_of_their_own(cheap):
    fleet = fleet_of(2)
    first, second, decoder, _ = (place(fleet, [card], limits()) for card in fleet.cards)
    first, second, decoder = split([first, second], [decoder])
    replicas = (replace(first, share=0.3), replace(second, share=0.7), decoder)
    plan = replace(cheap, fleet=fleet, replicas=replicas, idle=(), bottlenecks=())
    assert [group.share for group in groups_of(plan)] == [0.7, 0.3, 1]
    rows = [(flow.share, flow.starters.names, flow.decoders[0].names) for flow in flows_of(plan)]
    assert rows == [(0.7, ["h-0/1"], ["h-1/0"]), (0.3, ["h-0/0"], ["h-1/0"])]


def test_each_request_is_in_one_flow(cheap):
    fleet, rng = fleet_of(10), Random(0)
    placed = [place(fleet, [card], limits()) for card in fleet.cards]
    for _ in range(20):
        targets = [rng.choice([(), (placed[0].name,), (placed[1].name,)]) for _ in placed[2:]]
        replicas = [replace(each, role="decode") for each in placed[:2]] + [
            replace(each, role="prefill" if to else "both", hands_off_to=to, share=rng.random())
            for each, to in zip(placed[2:], targets, strict=True)
        ]
        flows = flows_of(replace(cheap, fleet=fleet, replicas=tuple(replicas)))
        started = sorted(name for flow in flows for name in flow.starters.names)
        assert started == sorted(each.name for each in replicas[2:])
        assert sum(f.share for f in flows) == pytest.approx(sum(r.share for r in replicas[2:]))
