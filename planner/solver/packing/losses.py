"""The losses of hosts that a placement must survive, as the solver counts them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

from mixfleet.planner.solver.columns import Column
from mixfleet.planner.solver.problem import HostClass

MOST_HOSTS_APART = 12  # up to so many, each host is a class of its own, so that losses are exact
_MOST_LOSSES = 300  # each is a row of the master problem


@dataclass(frozen=True, eq=False)
class HostLoss:
    """So many hosts are lost from each of some sets of like hosts."""

    counts: Sequence[tuple[frozenset[str], int]]

    def survival(self, column: Column) -> float:
        """The share of a column's replicas that is left, on average over which hosts are lost."""
        left = 1.0
        for hosts, lost in self.counts:
            used = sum(times for (host, _), times in column.pieces.items() if host.name in hosts)
            left *= comb(max(len(hosts) - used, 0), lost) / comb(len(hosts), lost)
        return left


def host_losses(
    classes: Sequence[HostClass], pinned: Sequence[Column], lost: int
) -> list[HostLoss]:
    """Every way to lose so many hosts. If those are too many, only of the largest hosts."""
    if not lost:
        return []
    sizes = {frozenset(host.name for host in each.hosts): _memory_bytes(each) for each in classes}
    for host, _ in (piece for column in pinned for piece in column.pieces):
        if not any(host.name in hosts for hosts in sizes):
            sizes[frozenset([host.name])] = _memory_bytes(host)
    sets = sorted(sizes, key=sizes.__getitem__, reverse=True)
    lost = min(lost, sum(map(len, sets)))
    while comb(len(sets) + lost - 1, lost) > _MOST_LOSSES and sum(map(len, sets[:-1])) >= lost:
        sets.pop()
    return [HostLoss(counts) for counts in _draws(sets, lost)]


def _draws(sets: Sequence[frozenset[str]], lost: int) -> list[list[tuple[frozenset[str], int]]]:
    if sum(map(len, sets)) == lost:
        return [[(hosts, len(hosts)) for hosts in sets]]
    if len(sets) == 1:
        return [[(sets[0], lost)]]
    first, rest = sets[0], sets[1:]
    fewest = max(lost - sum(map(len, rest)), 0)
    return [
        [(first, taken), *others] if taken else others
        for taken in range(fewest, min(len(first), lost) + 1)
        for others in (_draws(rest, lost - taken) if taken < lost else [[]])
    ]


def _memory_bytes(host: HostClass) -> int:
    return sum(card.free_bytes for card in host.hosts[0].cards)
