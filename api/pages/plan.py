"""A plan as one page to send to a colleague. It has no script, so it reads the same anywhere."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mixfleet.api.pages.chart import chart
from mixfleet.api.pages.groups import groups_of
from mixfleet.api.pages.rendering import colours_of, render
from mixfleet.api.pages.topology import thickness_px, zones_of
from mixfleet.common.outputs import OutputKind
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import Plan, Predicted

_BASELINES = {
    "obvious": "Replicas of like cards inside one host, by tensor parallelism",
    "per_type": "Even pipelines, each of one type of card",
    "by_memory": "Pipelines of any cards, with layers in proportion to memory",
}


def plan_page(plan: Plan, curve: Sequence[Predicted]) -> str:
    """`curve` is the plan's own. Its baselines are drawn if they have theirs."""
    curves = {name: each.curve for name, each in plan.baselines.items() if each.curve}
    lines, predicted, targets = {**curves, "plan": curve}, plan.predicted, plan.targets
    # The curves are of the 99th percentile, which a target for another does not bound.
    tpot_s, ttft_s = (targets.tpot_s, targets.ttft_s) if targets.percentile == 99 else (None, None)
    idle: dict[str, list[str]] = defaultdict(list)
    for card in plan.idle:
        idle[card.reason].append(card.id)
    return render(
        "plan.html",
        plan=plan,
        model_name=_short_name(plan.model.source),
        refusal=capabilities_of(plan.engine).plan_refusal(plan),
        colours=colours_of(plan.fleet),
        zones=zones_of(plan),
        thickness_px=thickness_px,
        groups=groups_of(plan),
        idle=idle,
        baselines=_BASELINES,
        charts=[
            chart("Time per output token", "tpot_ms_p99", lines, predicted, tpot_s),
            chart("Time to first token", "ttft_ms_p99", lines, predicted, ttft_s),
        ],
    )


def _short_name(source: str) -> str:
    """A folder on the planner's machine means nothing to the page's reader."""
    path = Path(source)
    if not path.is_absolute():
        return source
    return path.parent.name if path.name == "config.json" else path.name


def _is_plan_page(text: str) -> bool:
    return text.startswith("<!doctype html>") and '<p class="brand">mixfleet plan</p>' in text


PLAN_PAGE = OutputKind("a plan's page", _is_plan_page)
