"""The master problem's constraints that make counts by class real: each piece lands on one host."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from operator import sub
from typing import Any

from mixfleet.planner.solver.columns import NIC_PARTS, Column
from mixfleet.planner.solver.problem import Counts, HostClass, Piece

_AMPLE_PARTS = 1000
_Edge = tuple[Counts, Counts, Counts]  # what a host has left, a piece, and what it then has left


class HostPacking:
    """Cuts hosts into the pieces that replicas need, within their cards and their own NICs.

    A class's hosts flow through a graph whose nodes are what a host has left, and whose edges cut
    one piece from that. Any whole flow is then a way to cut up real hosts. A host begins with its
    cards, and `NIC_PARTS` parts of its NIC in each direction.
    """

    def __init__(
        self,
        solver: Any,
        counts: Mapping[Column, Any],
        *,
        pooled_nics: bool,
        owned: Mapping[HostClass, Any] | None = None,
    ) -> None:
        """`owned` has a variable for the hosts of each class that it may cut, if not all."""
        self._owned = owned
        self._solver, self._nic = solver, (_AMPLE_PARTS if pooled_nics else NIC_PARTS,) * 2
        # For each class and piece: the replica counts that need it, and how many times.
        self._users: dict[HostClass, dict[Counts, list[tuple[Any, int]]]] = defaultdict(dict)
        for column, count in counts.items():
            for (host, piece), times in Counter(column.host_pieces).items():
                self._users[host].setdefault(piece, []).append((count, times))
        self._edges: dict[HostClass, dict[_Edge, Any]] = {}
        for host in self._users:
            if len(host.hosts) > 1:  # for a lone host, the pooled rows already say it all
                self._add_variables(host)
                self._hosts_conserved(host)
                self._pieces_supplied(host)

    def _add_variables(self, host: HostClass) -> None:
        """Builds a class's graph, with a variable on each edge for the hosts that take it.

        Pieces are cut in one order, the largest first, so that few paths lead to the same cut.
        """
        edges = self._edges[host] = {}
        nodes = {(*host.counts, *self._nic): None}
        for piece in sorted(self._users[host], reverse=True):
            for left in list(nodes):
                while min(after := tuple(map(sub, left, piece))) >= 0:
                    if (left, piece, after) not in edges:
                        name = f"hosts[{host.name},{left},{piece}]"
                        edges[left, piece, after] = self._solver.IntVar(0, len(host.hosts), name)
                    nodes[left := after] = None

    def _hosts_conserved(self, host: HostClass) -> None:
        """No more hosts leave a node than reach it. They all start whole."""
        solver, rows = self._solver, {}
        for left in dict.fromkeys(left for left, _, _ in self._edges[host]):
            is_whole = left == (*host.counts, *self._nic)
            starting = len(host.hosts) if is_whole and not self._owned else 0
            name = f"hosts_conserved[{host.name},{left}]"
            rows[left] = solver.Constraint(-solver.infinity(), starting, name)
            if is_whole and self._owned:
                rows[left].SetCoefficient(self._owned[host], -1)
        for (left, _, after), hosts in self._edges[host].items():
            rows[left].SetCoefficient(hosts, 1)
            if after in rows:
                rows[after].SetCoefficient(hosts, -1)

    def _pieces_supplied(self, host: HostClass) -> None:
        """Each piece is cut from hosts at least as often as the replicas need it."""
        solver, rows = self._solver, {}
        for piece, users in self._users[host].items():
            name = f"pieces_supplied[{host.name},{piece}]"
            rows[piece] = solver.Constraint(-solver.infinity(), 0, name)
            for count, times in users:
                rows[piece].SetCoefficient(count, times)
        for (_, piece, _), hosts in self._edges[host].items():
            rows[piece].SetCoefficient(hosts, -1)

    def solution(self) -> list[list[Piece]]:
        """The pieces of each host that is cut."""
        hosts = []
        for host, pieces in self._users.items():
            if host not in self._edges:
                needed = {
                    (host, piece): sum(round(n.solution_value()) * times for n, times in users)
                    for piece, users in pieces.items()
                }
                hosts.append(list(Counter(needed).elements()))
        for host, edges in self._edges.items():
            flow = Counter({edge: round(n.solution_value()) for edge, n in edges.items()})
            while path := _path(flow := +flow, (*host.counts, *self._nic)):
                alike = min(flow[edge] for edge in path)
                flow.subtract(dict.fromkeys(path, alike))
                hosts += [[(host, piece) for _, piece, _ in path]] * alike
        return [pieces for pieces in hosts if pieces]


def _path(flow: Mapping[_Edge, int], node: Counts) -> list[_Edge]:
    """Follows edges that still have flow, from `node` as far as they go."""
    path = []
    while edge := next((edge for edge in flow if edge[0] == node), None):
        path.append(edge)
        node = edge[2]
    return path
