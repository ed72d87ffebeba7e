"""Plans again for the traffic that a server has seen, and weighs the gain against the reloading."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from mixfleet.common.errors import InfeasibleError
from mixfleet.planner.entry import AnyOptions, for_serving, solve
from mixfleet.planner.joint.options import JointOptions, fleet_of
from mixfleet.planner.options import Disaggregate, PlanOptions
from mixfleet.planner.plan.diff import ModelDiff, diff
from mixfleet.planner.plan.schema import AnyPlan, JointPlan, Plan
from mixfleet.planner.replanning import options_of
from mixfleet.planner.search.evaluate import search_on
from mixfleet.planner.workload.from_trace import with_arrivals, workload_of
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import Workload

SPARE = 1.25  # times the rate that was seen must be held, so that cards move before queues grow
WORTH_MOVING = 1.1  # times the present headroom
_LEAST_RATE = 1e-3  # requests a second: a model with no traffic still keeps a replica
_FEWEST_LENGTHS = 10  # finished requests; with fewer, the plan's lengths stand


@dataclass(frozen=True)
class Seen:
    """One model's recent traffic."""

    requests_per_s: float  # that arrived, refused ones too
    finished: Sequence[TraceRequest] = ()
    slowdown: float = 1.0  # measured over predicted step time

    @property
    def wanted_per_s(self) -> float:
        """The rate to hold, by the cost model's speeds."""
        return max(self.requests_per_s, _LEAST_RATE) * self.slowdown * SPARE


@dataclass(frozen=True)
class Proposal:
    """A plan for the traffic that was seen. All its figures are simulated."""

    plan: AnyPlan
    headrooms: Mapping[str, float]  # by model
    payback_s: float  # until its gain has made up for what is lost while replicas reload


def headrooms_under(plan: AnyPlan, seen: Mapping[str, Seen]) -> dict[str, float]:
    """What each model's replicas hold of its recent traffic, over what they should."""
    headrooms = {}
    for each in plan.models:
        traffic = seen[each.served_name]
        options = replace(options_of(each, each.fleet), workload=_workload(each, traffic))
        held = search_on(options, each.replicas, each.predicted.requests_per_s).estimate
        if each.survive and each.worst_loss:
            held *= each.worst_loss.requests_per_s / each.worst_loss.intact_requests_per_s
        headrooms[each.served_name] = held / traffic.wanted_per_s
    return headrooms


def propose(
    plan: AnyPlan,
    seen: Mapping[str, Seen],
    present: Mapping[str, float],
    reload_s: float,
    disaggregate: Disaggregate | None = None,
) -> Proposal:
    """Plans for the recent traffic. `present` is its `headrooms_under` the plan in force."""
    options = for_serving(_options(plan, seen, disaggregate), plan)
    new = None
    if plan.objective == "cost" and isinstance(options, PlanOptions):
        with suppress(InfeasibleError):
            new = solve(replace(options, objective="cost"))
    new = new or solve(options)
    headrooms = {
        each.served_name: each.predicted.requests_per_s / seen[each.served_name].wanted_per_s
        for each in new.models
    }
    gain = sum(min(headrooms[name], 1) - min(before, 1) for name, before in present.items())
    loss = sum(
        min(present[each.name], 1) - min(present[each.name] * _share_kept(each), 1)
        for each in diff(plan, new).models
    )
    return Proposal(new, headrooms, reload_s * (1 + loss / gain) if gain > 0 else inf)


def _share_kept(change: ModelDiff) -> float:
    return max(1 - sum(replica.share for replica in change.stop), 0.0)


def _options(
    plan: AnyPlan, seen: Mapping[str, Seen], disaggregate: Disaggregate | None
) -> AnyOptions:
    def asked(each: Plan) -> PlanOptions:
        fleet = fleet_of(plan.fleet, each.name) if isinstance(plan, JointPlan) else each.fleet
        roles = disaggregate or fleet.defaults.get("disaggregate", "auto")
        return replace(
            options_of(each, replace(fleet, current=())),
            workload=_workload(each, seen[each.served_name]),
            rate=seen[each.served_name].wanted_per_s,
            survive=each.survive,
            disaggregate="never" if each.survive else roles,  # type: ignore[arg-type]
        )

    if isinstance(plan, Plan):
        return asked(plan)
    models = {each.served_name: asked(each) for each in plan.models}
    return JointOptions(replace(plan.fleet, current=()), models, plan.objective, compare=False)


def _workload(plan: Plan, seen: Seen) -> Workload:
    """The recent lengths, and their arrivals and prefixes if the plan was made for such."""
    planned, room = plan.workload, max(r.limits.max_context for r in plan.replicas)
    rows = [row for row in seen.finished if row.input_tokens + row.output_tokens <= room]
    if len(rows) < _FEWEST_LENGTHS:
        return planned
    rows.sort(key=lambda row: row.arrival_s)
    from_zero = tuple(replace(row, arrival_s=row.arrival_s - rows[0].arrival_s) for row in rows)
    workload = workload_of(trace := Trace("the recent traffic", from_zero, timed=True))
    if planned.traffic or planned.sessions:
        return with_arrivals(workload, trace, None if planned.has_bursts else "poisson")
    return replace(workload, prefix_hit_rate=planned.prefix_hit_rate)
