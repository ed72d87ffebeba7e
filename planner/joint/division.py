"""Divides a fleet's cards among several models, by one master problem for them all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from math import floor

from mixfleet.hardware_profiles.fleet import Fleet, Link
from mixfleet.planner.joint.options import JointOptions, naming
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.solver.column_generation import ColumnGeneration, Effort
from mixfleet.planner.solver.columns import channel_traffic
from mixfleet.planner.solver.packing.master import Demand, Packing
from mixfleet.planner.solver.placing.assignment import Placed, bind
from mixfleet.planner.solver.placing.flows import Flows
from mixfleet.planner.solver.problem import HostClass
from mixfleet.planner.solver.solver import ROLES, SharedStock, Solver, free_classes

# What a model gets of a shared link is in proportion to its load there, plus this.
_LEAST_LOAD = 0.05
SharedLink = frozenset[str] | str  # the two zones of a link, or the host of a NIC


@dataclass(frozen=True)
class Division:
    """The cards that each model gets. It is false if the models do not all fit."""

    cards: Mapping[str, frozenset[str]]
    loads: Mapping[tuple[str, SharedLink], float] = field(default_factory=dict)  # by model
    headroom: float = 0.0  # by the solver, over the rates that it was given
    bound: float = 0.0  # on that of any division
    packing: Packing | None = None
    rates: Mapping[str, float] = field(default_factory=dict)  # by the solver, where it knows them

    def __bool__(self) -> bool:
        return self.headroom > 0

    def options_of(self, joint: JointOptions) -> dict[str, PlanOptions]:
        """Each model's options on its own cards, with its share of each link that others use."""
        parts = {name: own.fleet.only(self.cards[name]) for name, own in joint.models.items()}
        weights: dict[SharedLink, dict[str, float]] = defaultdict(dict)
        for name, part in parts.items():
            zones = (frozenset(link.between) for link in part.zone_links)
            links: list[SharedLink] = [*part.hosts_by_name, *zones]
            for shared in links:
                weights[shared][name] = self.loads.get((name, shared), 0.0) + _LEAST_LOAD
        return {
            name: replace(joint.models[name], fleet=_with_shares(part, name, weights), running=())
            for name, part in parts.items()
        }


def _with_shares(
    part: Fleet, name: str, weights: Mapping[SharedLink, Mapping[str, float]]
) -> Fleet:
    def share_of(link: Link, shared: SharedLink) -> Link:
        percent = floor(round(100 * weights[shared][name] / sum(weights[shared].values()), 6))
        return replace(link, bandwidth_bytes_s=link.bandwidth_bytes_s * max(percent, 0.1) / 100)

    return replace(
        part,
        hosts=tuple(replace(host, nic=share_of(host.nic, host.name)) for host in part.hosts),
        zone_links=tuple(
            replace(each, link=share_of(each.link, frozenset(each.between)))
            for each in part.zone_links
        ),
    )


class JointSolver:
    """Searches for all the models' replicas at once. Each prices its own at the same duals."""

    def __init__(self, options: JointOptions) -> None:
        self._options = options
        survives = any(own.survive for own in options.models.values())
        classes = free_classes(options.fleet, None, survives=survives)
        stock = SharedStock(classes, 1 / len(options.models))
        self._solvers = {}
        for name, own in options.models.items():
            paced = replace(own, replay_rate=own.rate if own.workload.has_bursts else None)
            with naming(name):
                self._solvers[name] = Solver(paced, session_rate=own.rate, shared=stock)

    def divide(
        self,
        rates: Mapping[str, float],
        effort: Effort,
        *,
        cheapest: bool = False,
        whole_hosts: bool = False,
        starts: Iterable[Division] = (),
    ) -> Division:
        """The division with the most headroom over these rates, or the cheapest that has any."""
        total = sum(rates.values())
        own = [s.demand({s.options.workload: rates[n] / total}) for n, s in self._solvers.items()]
        demand = Demand(
            {wanted: share for each in own for wanted, share in each.shares.items()},
            rate=total if cheapest else None,
            pinned=[column for each in own for column in each.pinned],
            transfer_pools=max(each.transfer_pools for each in own),
            losses={name: solver.losses for name, solver in self._solvers.items()},
            whole_hosts=whole_hosts,
        )
        tables = {
            solver.pool: solver.tables_for(ROLES[solver.options.disaggregate])
            for solver in self._solvers.values()
        }
        # A packing's value was for other rates, so it serves only as a hint.
        hints = [replace(start.packing, value=-1e30) for start in starts if start.packing]
        solution = ColumnGeneration(tables, demand).solve(effort, hints)
        packing = solution.packing
        placed = [each for solver in self._solvers.values() for each in solver.pinned]
        if whole_hosts:
            division = Division(self._on_own_hosts(packing, in_use_only=cheapest))
        else:
            placed += bind(packing)
            division = Division(self._cards_of(placed), self._loads_of(placed))
        if not all(division.cards.values()):
            return division
        served = {} if whole_hosts else {name: self._rate_of(name, placed) for name in rates}
        headroom, bound = packing.rate / total, solution.bound / total
        return replace(division, headroom=headroom, bound=bound, packing=packing, rates=served)

    def _rate_of(self, name: str, placed: Sequence[Placed]) -> float:
        solver, own = (
            self._solvers[name],
            [p for p in placed if p.column.demand_class.model == name],
        )
        return Flows(
            solver.problem, own, {solver.options.workload: 1.0}, solver.options.survive
        ).rate

    def _cards_of(self, placed: Sequence[Placed]) -> dict[str, frozenset[str]]:
        cards: dict[str, set[str]] = {name: set() for name in self._solvers}
        for each in placed:
            cards[each.column.demand_class.model].update(c.id for s in each.stages for c in s)
        return {name: frozenset(own) for name, own in cards.items()}

    def _on_own_hosts(self, packing: Packing, *, in_use_only: bool) -> dict[str, frozenset[str]]:
        cards: dict[str, set[str]] = {name: set() for name in self._solvers}
        given: Counter[HostClass] = Counter()
        for owner, pieces in zip(packing.owners, packing.hosts, strict=True):
            host = pieces[0][0]
            for slot, alike in enumerate(host.cards[given[host]]):
                in_use = sum(counts[slot] for _, counts in pieces)
                cards[owner].update(c.id for c in islice(alike, in_use if in_use_only else None))
            given[host] += 1
        return {name: frozenset(own) for name, own in cards.items()}

    def _loads_of(self, placed: Sequence[Placed]) -> dict[tuple[str, SharedLink], float]:
        """The share of each link that each model takes, in the busier direction."""
        fleet, loads = self._options.fleet, defaultdict[tuple[str, SharedLink], float](float)
        by_channel = defaultdict[tuple[str, object], float](float)
        for each in placed:
            column, name = each.column, each.column.demand_class.model
            firsts = accumulate(map(len, column.template[:-1]), initial=0)
            hosts = [fleet.host_of(each.stages[stage][0].id) for stage in firsts]
            topology = self._solvers[name].problem.topology
            traffic = channel_traffic(fleet, topology, column.demand_class, hosts, column.sends)
            for channel, sent in traffic.items():
                by_channel[name, channel] += column.rate * sent / channel.bandwidth_bytes_s
                ends = dict([channel.source, channel.target])
                shared = ends.get("host") or frozenset([channel.source[1], channel.target[1]])
                loads[name, shared] = max(loads[name, shared], min(by_channel[name, channel], 1))
        return dict(loads)
