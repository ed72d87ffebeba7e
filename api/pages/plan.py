"""A plan as one page to send to a colleague. It has no script, so it reads the same anywhere."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import log10
from pathlib import Path

from mixfleet.api.pages.chart import chart
from mixfleet.api.pages.comparison import columns_of
from mixfleet.api.pages.rendering import colours_of, render
from mixfleet.api.pages.replica_groups import flows_of, groups_of, holdings_of, place_of
from mixfleet.api.reports.advice import ANY_FLEET, VALIDATE, cost_of, entry_keys, plan_command
from mixfleet.api.reports.efficiency import predicted_efficiency
from mixfleet.api.reports.formatting import card_counts
from mixfleet.api.reports.headline import headline_in_joint_plan, headline_of, joint_headline_of
from mixfleet.api.reports.joint import models_with_objective, shortfalls
from mixfleet.api.reports.plan import (
    bursts_summary,
    idle_by_reason,
    likely_shortfall,
    loss_summary,
    reuse_summary,
    transition_summary,
)
from mixfleet.api.reports.replicas import kv_senders, runs_of
from mixfleet.common.outputs import OutputKind
from mixfleet.common.processes import in_parallel
from mixfleet.hardware_profiles.fleet import Host, Link
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.purchases import purchase_words
from mixfleet.planner.plan.schema import AnyPlan, Plan, Predicted
from mixfleet.planner.search.curve import curve_of

# Each baseline's title, and what it is.
_BASELINES = {
    "current": ("Today's deployment", "What runs now, by the fleet file"),
    "obvious": ("The obvious deployment", "Each replica on like cards inside one host"),
    "per_type": ("One type of card a replica", "Layers divided evenly, also across hosts"),
    "by_memory": ("Layers split by memory", "Any cards in a row, with more layers on the larger"),
    "by_host": ("Whole hosts for each model", "No two models share a host"),
}
_MOST_RUNS = 32  # of replicas that are named together
_MOST_NAMED_HOSTS = 16  # a larger fleet's tiles say only which cards are in use


def page_of(plan: AnyPlan, fleet_file: str = ANY_FLEET) -> str:
    """The page of a plan for one model or for several. Its curves are simulated now."""
    if isinstance(plan, Plan):
        return plan_page(plan, curve_of(plan), fleet_file)
    curves = in_parallel([partial(curve_of, each) for each in plan.models])
    colours = colours_of(plan.fleet)  # each model's own fleet has only some of the types
    sections = [
        _section(each, curve, colours, f"-{index}", fleet_file)
        for index, (each, curve) in enumerate(zip(models_with_objective(plan), curves, strict=True))
    ]
    return render(
        "joint.html",
        plan=plan,
        sections=sections,
        shortfalls=shortfalls(plan),
        at_risk=[each.served_name for each in plan.models if likely_shortfall(each)],
        headline=joint_headline_of(plan),
        baselines=_BASELINES,
        purchase_words=purchase_words,
        card_counts=card_counts,
        colours=colours,
        zones=_zones(plan),
        thickness_px=_thickness_px,
        idle=idle_by_reason(plan),
        id_suffix="",
    )


def plan_page(plan: Plan, curve: Sequence[Predicted], fleet_file: str = ANY_FLEET) -> str:
    """The page's HTML. `curve` is the plan's own, and baselines are drawn if they have theirs."""
    section = _section(plan, curve, colours_of(plan.fleet), "", fleet_file)
    return render(
        "plan.html", plan=plan, model_name=_short_name(plan.model.source), section=section
    )


def _section(
    plan: Plan,
    curve: Sequence[Predicted],
    colours: Mapping[str, str],
    id_suffix: str,
    fleet_file: str,
) -> str:
    """All that a page says of one model. Where it has several, each has an `id_suffix`."""
    curves = {name: each.curve for name, each in plan.baselines.items() if each.curve}
    lines, predicted, targets = {**curves, "plan": curve}, plan.predicted, plan.targets
    # The curves are of the 99th percentile, which a target for another does not bound.
    tpot_s, ttft_s = (targets.tpot_s, targets.ttft_s) if targets.percentile == 99 else (None, None)
    charts = [chart("Time to first token", "ttft_ms_p99", lines, predicted, ttft_s)]
    if not plan.workload.has_one_token_answers:
        charts.insert(0, chart("Time per output token", "tpot_ms_p99", lines, predicted, tpot_s))
    return render(
        "model.html",
        id_suffix=id_suffix,
        headline=headline_in_joint_plan(plan) if id_suffix else headline_of(plan),
        efficiency=predicted_efficiency(plan),
        likely_shortfall=likely_shortfall(plan),
        columns=columns_of(plan),
        loss=loss_summary(plan),
        moves=transition_summary(plan),
        plan=plan,
        model_name=_short_name(plan.model.source),
        bursts=bursts_summary(plan),
        reuse=reuse_summary(plan),
        refusal=capabilities_of(plan.engine).plan_refusal(plan),
        colours=colours,
        zones=_zones(plan),
        thickness_px=_thickness_px,
        holdings=holdings_of,
        groups=groups_of(plan),
        flows=flows_of(plan),
        senders=kv_senders(plan),
        runs=partial(runs_of, plan, most=_MOST_RUNS),
        place_of=place_of,
        idle=idle_by_reason(plan),
        baselines=_BASELINES,
        charts=charts,
        cost_of=cost_of,
        entry_keys=entry_keys,
        plan_command=partial(plan_command, fleet_file=fleet_file),
        validate=VALIDATE,
    )


def _short_name(source: str) -> str:
    """A model's name without its folder, which means nothing to the page's reader."""
    path = Path(source)
    if not path.is_absolute():
        return source
    return path.parent.name if path.name == "config.json" else path.name


def _is_plan_page(text: str) -> bool:
    return text.startswith("<!doctype html>") and '<p class="brand">mixfleet plan</p>' in text


PLAN_PAGE = OutputKind("a plan's page", _is_plan_page)


# The topology section: zones of hosts, with like hosts on one tile.


@dataclass(frozen=True)
class _HostTile:
    hosts: Sequence[Host]
    users: Sequence[str | None]  # of each card: its replica, "" if not named, or None if idle


@dataclass(frozen=True)
class _Zone:
    name: str
    tiles: Sequence[_HostTile]

    @property
    def hosts(self) -> int:
        return sum(len(tile.hosts) for tile in self.tiles)

    @property
    def cards(self) -> int:
        return sum(len(tile.hosts) * len(tile.users) for tile in self.tiles)


def _zones(plan: AnyPlan) -> list[_Zone]:
    fleet = plan.fleet
    named = len(fleet.hosts) <= _MOST_NAMED_HOSTS
    user_of = {
        rank.id: replica.name if named else ""
        for replica in plan.replicas
        for rank in replica.ranks
    }
    zones: dict[str, dict[Hashable, list[Host]]] = defaultdict(lambda: defaultdict(list))
    for host in fleet.hosts:
        zones[host.zone][host.name if named else _host_key(host, user_of)].append(host)
    return [
        _Zone(name, [_HostTile(hosts, _users(hosts[0], user_of)) for hosts in alike.values()])
        for name, alike in zones.items()
    ]


def _thickness_px(link: Link) -> float:
    """A link's line width: 1.5 at 1 Gbit/s, and 2 more for each factor of ten."""
    return round(min(max(1.5 + 2 * log10(link.bandwidth_bytes_s / 125e6), 1), 7), 1)


def _users(host: Host, user_of: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(user_of.get(card.id) for card in host.cards)


def _host_key(host: Host, user_of: Mapping[str, str]) -> Hashable:
    types = tuple(card.type.name for card in host.cards)
    return types, _users(host, user_of), host.link, host.nic, host.topology
