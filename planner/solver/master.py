"""The packing problem: how many replicas of each template, within the cards and the channels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
from ortools.linear_solver import pywraplp

from mixfleet.common.errors import MixfleetError
from mixfleet.planner.solver.columns import Column, DemandClass, Piece
from mixfleet.planner.solver.problem import MAX_STAGES, HostClass, Inventory, SlotKey
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.workload import Workload

# Constraints that make counts by class real: each piece of a replica lands on a single host.
#
# A class's hosts flow through a graph whose nodes are the cards that a host has left, and whose
# edges cut one piece from them. Any whole flow is then a way to cut up real hosts.

Counts = tuple[int, ...]


class HostPacking:
    def __init__(self, solver: Any, users: Mapping[Piece, Sequence[tuple[Any, int]]]) -> None:
        """`users` has, for each piece, the replica counts that need it and how many times."""
        self._users = users
        by_class: dict[HostClass, list[Counts]] = defaultdict(list)
        for host, counts in users:
            by_class[host].append(counts)
        # For a lone host, the master's rows for cards already say it all.
        self._lone = [host for host in by_class if len(host.hosts) == 1]
        self._graphs = {
            host: self._flow(solver, host, pieces)
            for host, pieces in by_class.items()
            if len(host.hosts) > 1
        }

    def _flow(self, solver: Any, host: HostClass, pieces: list[Counts]) -> "nx.DiGraph[Counts]":
        graph: nx.DiGraph[Counts] = nx.DiGraph()
        graph.add_node(host.counts)
        supply: dict[Counts, list[Any]] = defaultdict(list)
        unvisited = [host.counts]
        while unvisited:
            left = unvisited.pop()
            for piece in pieces:
                after = tuple(have - cut for have, cut in zip(left, piece, strict=True))
                if min(after) >= 0:
                    unvisited += [after] * (after not in graph)
                    supply[piece].append(solver.IntVar(0, len(host.hosts), ""))
                    graph.add_edge(left, after, piece=piece, hosts=supply[piece][-1])
        for node in graph:
            arriving = solver.Sum(edge["hosts"] for edge in graph.pred[node].values())
            leaving = solver.Sum(edge["hosts"] for edge in graph.succ[node].values())
            solver.Add(leaving <= arriving + len(host.hosts) * (node == host.counts))
        for piece in pieces:
            needed = solver.Sum(count * times for count, times in self._users[host, piece])
            solver.Add(needed <= solver.Sum(supply[piece]))
        return graph

    def solution(self) -> list[list[Piece]]:
        """The pieces of each host that is cut."""
        hosts = [
            [
                piece
                for piece, users in self._users.items()
                if piece[0] is host
                for _ in range(sum(round(count.solution_value()) * times for count, times in users))
            ]
            for host in self._lone
        ]
        for host, graph in self._graphs.items():
            flow = {
                ends: round(edge["hosts"].solution_value()) for ends, edge in graph.edges.items()
            }
            while path := _path(flow, graph, host.counts):
                alike = min(flow[edge] for edge in path)
                for edge in path:
                    flow[edge] -= alike
                hosts += [[(host, graph.edges[edge]["piece"]) for edge in path]] * alike
        return [pieces for pieces in hosts if pieces]


def _path(
    flow: Mapping[tuple[Counts, Counts], int], graph: "nx.DiGraph[Counts]", node: Counts
) -> list[tuple[Counts, Counts]]:
    """Edges that still have flow, from `node` as far as they go."""
    path = []
    while after := next((after for after in graph[node] if flow[node, after]), None):
        path.append((node, after))
        node = after
    return path


# Each card costs this share of its part of the objective, so that one which adds nothing is idle.
_THRIFT = 1e-4
_MOST_NODES = 300
_LIGHT_LOAD = 0.12
_GAP = 3e-3


@dataclass(frozen=True)
class Demand:
    """The most requests a second, or if `rate` is given, the cheapest cards that serve it."""

    shares: Mapping[Workload, float]
    rate: float | None = None
    pinned: Sequence[Column] = ()
    most_stages: int = MAX_STAGES
    nic_share: float = 1.0  # of a class's NICs, that its hosts are trusted to use together


@dataclass(frozen=True)
class Prices:
    """The linear program's duals."""

    requests: Mapping[DemandClass, float]
    cards: Mapping[SlotKey, float]
    channel_bytes: Mapping[NetworkChannel, float]

    def cost(self, column: Column) -> float:
        cards = sum(self.cards[slot] * count for slot, count in column.cards.items())
        return cards + sum(
            self.channel_bytes.get(nic, 0.0) * nic.bandwidth_bytes_s * share
            for nic, share in column.stranded.items()
        )

    def revenue(self, column: Column) -> float:
        tolls = sum(self.channel_bytes.get(c, 0.0) * sent for c, sent in column.traffic.items())
        return column.rate * max(self.requests.get(column.demand_class, 0.0) - tolls, 0.0)

    def gain(self, column: Column) -> float:
        """Above 1, it would improve the program."""
        return self.revenue(column) / self.cost(column)


@dataclass(frozen=True)
class Packing:
    rate: float
    value: float  # of the objective: the rate, or minus the price
    counts: Mapping[Column, float]
    hosts: Sequence[Sequence[Piece]] = field(default=())  # what each host in use is cut into


class MasterProblem:
    def __init__(
        self, inventory: Inventory, demand: Demand, columns: Sequence[Column], *, whole: bool
    ) -> None:
        self._inventory, self._demand, self._whole = inventory, demand, whole
        self._solver = solver = pywraplp.Solver.CreateSolver("SCIP" if whole else "GLOP")
        self._objective = solver.Objective()
        self._objective.SetMaximization()
        # In units of the best rate for one card, since fleets differ by orders of magnitude.
        usable = [*columns, *demand.pinned]
        self._unit = max((c.rate / sum(c.cards.values()) for c in usable), default=0) or 1.0
        self._rate = solver.NumVar((demand.rate or 0) / self._unit, solver.infinity(), "")
        self._objective.SetCoefficient(self._rate, 1 if demand.rate is None else 0)
        self._cards = {slot: self._at_most(count) for slot, count in inventory.stock.items()}
        self._channels: dict[NetworkChannel, Any] = {}
        self._demand_classes = self._demand_class_rows()
        self._counts = {column: self._add(column) for column in columns}
        for column in demand.pinned:
            self._serve(column, solver.NumVar(1, 1, ""))

    def _at_most(self, limit: float) -> Any:
        return self._solver.Constraint(-self._solver.infinity(), limit)

    def _demand_class_rows(self) -> dict[DemandClass, Any]:
        """Each row says: what is asked of a demand class, less what its replicas serve, is at most 0."""
        rows = {}
        pinned_zones = (column.demand_class.zone for column in self._demand.pinned)
        zones = dict.fromkeys([*self._inventory.zones, *filter(None, pinned_zones)])
        for workload, share in self._demand.shares.items():
            rows[DemandClass("both", workload, None)] = whole = self._at_most(0)
            whole.SetCoefficient(self._rate, share)
            for zone in zones:
                split = self._solver.NumVar(0, self._solver.infinity(), "")
                whole.SetCoefficient(split, -1)
                for demand_class in (
                    DemandClass("prefill", workload, zone),
                    DemandClass("decode", workload, zone),
                ):
                    rows[demand_class] = self._at_most(0)
                    rows[demand_class].SetCoefficient(split, 1)
        return rows

    def _card_cost(self, slot: SlotKey) -> float:
        if self._demand.rate is None:
            return _THRIFT
        price = slot[0].slots[slot[1]].price_per_hour
        return 1.0 if price is None else price + _THRIFT

    def _add(self, column: Column) -> Any:
        count = self._solver.Var(0, self._solver.infinity(), self._whole, "")
        for slot, cards in column.cards.items():
            self._cards[slot].SetCoefficient(count, cards)
        cost = sum(self._card_cost(slot) * cards for slot, cards in column.cards.items())
        self._objective.SetCoefficient(count, -cost)
        self._serve(column, count)
        return count

    def _serve(self, column: Column, count: Any) -> None:
        busy = count
        loads = {c: column.rate * sent / c.bandwidth_bytes_s for c, sent in column.traffic.items()}
        # It may have to run below its rate, to share a channel.
        if column.demand_class.zone or max(loads.values(), default=0) > _LIGHT_LOAD:
            busy = self._solver.NumVar(0, self._solver.infinity(), "")
            self._solver.Add(busy <= count)
        self._demand_classes[column.demand_class].SetCoefficient(busy, -column.rate / self._unit)
        for channel, load in loads.items():
            pooled = self._inventory.capacity_bytes_s(channel) > channel.bandwidth_bytes_s
            caution = self._demand.nic_share if pooled and column.demand_class.zone else 1.0
            self._channel_row(channel).SetCoefficient(busy, load / caution)
        for channel, share in column.stranded.items():
            self._channel_row(channel).SetCoefficient(count, share)

    def _channel_row(self, channel: NetworkChannel) -> Any:
        """In units of one such channel."""
        if channel not in self._channels:
            hosts = self._inventory.capacity_bytes_s(channel) / channel.bandwidth_bytes_s
            self._channels[channel] = self._at_most(hosts)
        return self._channels[channel]

    def relax(self) -> tuple[Packing, Prices] | None:
        """The linear program, with GLOP. None if the demanded rate is out of reach."""
        # Prices only steer the search, and the bound holds for any, so a slight error is harmless.
        self._solver.SetSolverSpecificParametersAsString("change_status_to_imprecise: false")
        if (status := self._solver.Solve()) != pywraplp.Solver.OPTIMAL:
            if self._demand.rate is None:
                raise MixfleetError(f"The linear program failed, with GLOP's status {status}.")
            return None
        scale = self._value_scale
        prices = Prices(
            {
                demand_class: row.dual_value() * scale / self._unit
                for demand_class, row in self._demand_classes.items()
            },
            {s: (row.dual_value() + self._card_cost(s)) * scale for s, row in self._cards.items()},
            {
                c: row.dual_value() * scale / c.bandwidth_bytes_s
                for c, row in self._channels.items()
            },
        )
        return self._packing(), prices

    def pack(self, hint: Packing | None = None, *, exactly: bool) -> tuple[Packing, float] | None:
        """Whole replicas on whole hosts, and a bound on the value that these columns can reach."""
        users: dict[Piece, list[tuple[Any, int]]] = defaultdict(list)
        for column, count in self._counts.items():
            for piece, times in column.pieces.items():
                users[piece].append((count, times))
        hosts = HostPacking(self._solver, users)
        pinned = {column.demand_class for column in self._demand.pinned}
        for demand_class in dict.fromkeys(
            column.demand_class.other_side for column in self._demand.pinned
        ):
            if demand_class not in pinned:  # a replica pinned to one phase needs one for the other
                partners = [
                    n for column, n in self._counts.items() if column.demand_class == demand_class
                ]
                self._solver.Add(self._solver.Sum(partners) + self._solver.IntVar(0, 0, "") >= 1)
        if hint:
            known = [hint.counts.get(column, 0) for column in self._counts]
            self._solver.SetHint(list(self._counts.values()), known)
        # Limits in nodes, not seconds, keep the result the same on every machine.
        self._solver.SetSolverSpecificParametersAsString(
            f"limits/totalnodes = {_MOST_NODES}\npresolving/maxrestarts = 0\n"
            "separating/maxroundsroot = 1\nseparating/maxrounds = 0\n"
            "branching/pscost/priority = 100000\n"  # as good as strong branching, in half the time
            "misc/catchctrlc = FALSE"
        )
        parameters = pywraplp.MPSolverParameters()
        parameters.SetDoubleParam(parameters.RELATIVE_MIP_GAP, 1e-5 if exactly else _GAP)
        if self._solver.Solve(parameters) not in (
            pywraplp.Solver.OPTIMAL,
            pywraplp.Solver.FEASIBLE,
        ):
            return None
        return self._packing(hosts.solution()), self._objective.BestBound() * self._value_scale

    @property
    def _value_scale(self) -> float:
        return self._unit if self._demand.rate is None else 1.0

    def _packing(self, hosts: Sequence[Sequence[Piece]] = ()) -> Packing:
        counts = {column: count.solution_value() for column, count in self._counts.items()}
        return Packing(
            self._rate.solution_value() * self._unit,
            self._objective.Value() * self._value_scale,
            {c: round(n) if self._whole else n for c, n in counts.items() if n > 1e-4},
            hosts,
        )

    def thrift(self) -> float:
        """The most by which the objective's value can fall short of its rate."""
        return _THRIFT * self._unit * sum(self._inventory.stock.values())
