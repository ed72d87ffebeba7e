"""The table that sets a plan beside its baselines, by what the plan was made for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mixfleet.api.reports.formatting import format_figure, format_ms
from mixfleet.api.reports.headline import against, cost_against_today
from mixfleet.planner.explain.purchases import format_price
from mixfleet.planner.plan.schema import Baseline, Plan

_NONE = "\N{EN DASH}"


@dataclass(frozen=True)
class Column:
    heading: str
    plans: str  # the plan's own cell
    baselines: Mapping[str, str]


def columns_of(plan: Plan) -> Sequence[Column]:
    # A plan for latency is predicted below its capacity.
    most = plan.max_requests_per_s if plan.objective == "latency" else plan.predicted.requests_per_s
    capacity = _column(
        plan,
        "Most requests/s",
        format_figure(most) if most else _NONE,
        lambda other: format_figure(other.requests_per_s),
    )
    if plan.objective == "latency":
        return capacity, _answer_time(plan)
    if plan.objective == "cost":
        return capacity, *_cost_and_saving(plan)
    return capacity, _gain(plan)


def _column(plan: Plan, heading: str, plans: str, cell: Callable[[Baseline], str]) -> Column:
    """`cell` is asked only about the baselines that can run."""
    cells = {name: cell(b) if b.requests_per_s else _NONE for name, b in plan.baselines.items()}
    return Column(heading, plans, cells)


def _gain(plan: Plan) -> Column:
    def gain(other: Baseline) -> str:
        return f"{plan.predicted.requests_per_s / other.requests_per_s:.2f}\N{MULTIPLICATION SIGN}"

    return _column(plan, "Plan's gain", "", gain)


def _answer_time(plan: Plan) -> Column:
    ours, tokens = plan.predicted, plan.workload.output_tokens

    def time(other: Baseline) -> str:
        return format_ms(other.at_same_rate.answer_ms(tokens)) if other.at_same_rate else _NONE

    rate = f"{format_figure(ours.requests_per_s)}\N{NO-BREAK SPACE}requests/s"
    return _column(plan, f"A typical answer at {rate}", format_ms(ours.answer_ms(tokens)), time)


def _cost_and_saving(plan: Plan) -> tuple[Column, Column]:
    """Today's deployment has cards of its own. The other baselines are given the plan's."""
    cost, today = cost_against_today(plan), plan.baselines.get("current")
    shown: Callable[[float], str] = format_price if cost.priced else "{:,.0f}".format

    def paid(other: Baseline) -> str:
        return shown(cost.todays) if other is today else "same cards"

    def saving(other: Baseline) -> str:
        words = against(cost.plans, cost.todays if other is today else cost.plans)
        return words.removesuffix(" than").removesuffix(" as")

    return (
        _column(plan, "Price an hour" if cost.priced else "Cards", shown(cost.plans), paid),
        _column(plan, "The plan costs", "", saving),
    )
