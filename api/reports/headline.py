"""A plan in a few plain sentences: its objective, its result, and its gain over a simpler way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from mixfleet.api.reports.formatting import counted, format_figure, format_ms
from mixfleet.planner.explain.purchases import format_price
from mixfleet.planner.plan.schema import Baseline, JointBaseline, JointPlan, Plan
from mixfleet.planner.solver.baselines import CANNOT_RUN

_IN_A_SENTENCE = {
    "current": "today's deployment",
    "obvious": "the obvious deployment",
    "per_type": "a deployment with one type of card in each replica",
    "by_memory": "a deployment with layers split by memory",
    "by_host": "a deployment that gives each model whole hosts",
}
_NO_HOST_SERVES = "no host has enough cards of one type to serve the model"
AnyBaseline = TypeVar("AnyBaseline", Baseline, JointBaseline)


@dataclass(frozen=True)
class Headline:
    goal: str
    result: str
    comparisons: tuple[str, ...]


@dataclass(frozen=True)
class Costs:
    """What a plan and today's deployment cost: prices an hour, or else numbers of cards."""

    plans: float
    todays: float
    priced: bool


def cost_against_today(plan: Plan) -> Costs:
    today = plan.baselines.get("current")
    todays_price = today.price_per_hour if today else 0.0
    if plan.price and todays_price is not None:
        return Costs(plan.price.per_hour, todays_price, priced=True)
    todays_cards = sum(len(pin.cards) for pin in plan.fleet.current)
    return Costs(len(plan.cards_in_use), todays_cards, priced=False)


def headline_of(plan: Plan) -> Headline:
    rate = format_figure(plan.predicted.requests_per_s)
    if plan.objective == "latency":
        answer_ms = plan.predicted.answer_ms(plan.workload.output_tokens)
        return Headline(
            "the fastest answers" + (f" at {rate} requests/s" if plan.rate else ""),
            f"At {rate} requests/s, a typical answer takes {format_ms(answer_ms)}.",
            tuple(_latency_comparisons(plan)),
        )
    if plan.objective == "cost":
        goal = "the lowest price" if plan.price else "the fewest cards"
        cost = _cost_words(plan.price.per_hour if plan.price else None, len(plan.cards_in_use))
        return Headline(
            f"{goal} for {plan.rate:g} requests/s",
            f"Up to {rate} requests/s, on {cost}.",
            tuple(_cost_comparisons(plan)),
        )
    within = " within the latency targets" if plan.targets.given else ""
    return _throughput_headline(plan, f"the most requests{within}")


def headline_in_joint_plan(plan: Plan) -> Headline:
    """Of one of several models, whose own objective is only to hold its rate."""
    goal = f"hold {plan.rate:g} requests/s"
    if plan.objective == "cost":
        return replace(headline_of(plan), goal=goal)
    return _throughput_headline(plan, goal)


def joint_headline_of(plan: JointPlan) -> Headline:
    headroom = format_figure(plan.headroom)
    holds = f"Every model can serve at least {headroom} times its rate"
    if plan.headroom < 1:
        holds = f"The models can serve only {100 * plan.headroom:.3g}% of their rates together"
    price = plan.price_per_hour

    def compare(name: str, other: JointBaseline) -> str:
        theirs = f"{format_figure(other.headroom)} times the rates"
        if plan.objective != "cost" or price is None or not other.price_per_hour:
            return f"The plan holds {against(plan.headroom, other.headroom)} {name} ({theirs})."
        return (
            f"The plan costs {against(price, other.price_per_hour)} {name} "
            f"({format_price(other.price_per_hour)} an hour, for {theirs})."
        )

    comparisons = tuple(_comparisons(plan.baselines, compare, lambda each: each.headroom))
    if plan.objective == "cost":
        goal = "the fewest cards" if price is None else "the lowest price"
        result = f"{holds}, on {_cost_words(price, len(plan.cards_in_use))}."
        return Headline(f"{goal} for every model's rate", result, comparisons)
    return Headline("every model's rate, with the most room to grow", f"{holds}.", comparisons)


def _throughput_headline(plan: Plan, goal: str) -> Headline:
    rate = plan.predicted.requests_per_s

    def compare(name: str, other: Baseline) -> str:
        theirs = format_figure(other.requests_per_s)
        gain = against(rate, other.requests_per_s)
        return f"The plan serves {gain} {name} ({theirs} requests/s)."

    result = f"{format_figure(rate)} requests a second."
    return Headline(goal, result, tuple(_comparisons(plan.baselines, compare, _rate_of)))


def _latency_comparisons(plan: Plan) -> Iterator[str]:
    tokens, most = plan.workload.output_tokens, plan.max_requests_per_s

    def compare(name: str, other: Baseline) -> str:
        if not (same := other.at_same_rate):
            theirs = format_figure(other.requests_per_s)
            return f"{_capital(name)} cannot take that load: it holds {theirs} requests/s."
        ours_ms, theirs_ms = plan.predicted.answer_ms(tokens), same.answer_ms(tokens)
        return (
            f"At the same load, the plan takes {against(ours_ms, theirs_ms, ' time')} {name} "
            f"({format_ms(theirs_ms)}). It holds up to {format_figure(most or 0)} requests/s, "
            f"against {format_figure(other.requests_per_s)}."
        )

    def speed(other: Baseline) -> float:
        return 1 / other.at_same_rate.answer_ms(tokens) if other.at_same_rate else 0.0

    if most:  # a plan from an earlier release has no baseline at its own rate
        yield from _comparisons(plan.baselines, compare, speed)


def _cost_comparisons(plan: Plan) -> Iterator[str]:
    """Today's deployment has cards of its own. The other baselines are on the plan's."""
    rate, cost = plan.predicted.requests_per_s, cost_against_today(plan)

    def compare(name: str, other: Baseline) -> str:
        theirs = f"{format_figure(other.requests_per_s)} requests/s"
        if other.requests_per_s < (plan.rate or 0):
            theirs += ", which is too few"
        if other is not plan.baselines.get("current"):
            gain = against(rate, other.requests_per_s)
            return f"On the same cards, the plan serves {gain} {name} ({theirs})."
        saving = against(cost.plans, cost.todays)
        if not cost.priced:
            cards = counted(int(cost.todays), "card")
            return f"The plan needs {saving} {name} ({cards}, for {theirs})."
        paid = format_price(cost.todays)
        return f"The plan costs {saving} {name} ({paid} an hour, for {theirs})."

    return _comparisons(plan.baselines, compare, _rate_of)


def _comparisons(
    baselines: Mapping[str, AnyBaseline],
    compare: Callable[[str, AnyBaseline], str],
    merit: Callable[[AnyBaseline], float],
) -> Iterator[str]:
    """Compares with today's deployment, or else the obvious one, or else the best of the others.

    It says so of each that it passes over.
    """
    usual: list[str] = [name for name in ("current", "obvious", "by_host") if name in baselines]
    others = [name for name in baselines if name not in usual]
    best: str | None = max(others, key=lambda name: merit(baselines[name]), default=None)
    for name in (*usual, *filter(None, [best])):
        words, other = _IN_A_SENTENCE.get(name, name), baselines[name]
        if name == best and not merit(other):
            yield "Nor can any other simple deployment that was tried."
        elif other.reason:
            reason = other.reason.replace(CANNOT_RUN["obvious"], _NO_HOST_SERVES)
            yield f"{_capital(words)} cannot run: {reason}."
        else:
            yield compare(words, other)
            if merit(other):
                return


def _rate_of(baseline: Baseline) -> float:
    return baseline.requests_per_s


def against(ours: float, theirs: float, of: str = "") -> str:
    """Such as "55% more than", "2.3 times as much as" or "the same as"."""
    if not theirs:
        return f"more{of} than" if ours else f"the same{of} as"
    ratio = ours / theirs
    if abs(ratio - 1) < 0.005:
        return f"the same{of} as"
    if ratio >= 2:
        return f"{format_figure(ratio)} times as much{of} as"
    return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'}{of} than"


def _cost_words(price_per_hour: float | None, cards: int) -> str:
    price = "" if price_per_hour is None else f" for {format_price(price_per_hour)} an hour"
    return counted(cards, "card") + price


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
