"""Which replicas go down when hosts are lost, and what the others then do."""

from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import NamedTuple

from mixfleet.planner.plan.placement import Replica

_MOST_COMBINATIONS = 2000


class Loss(NamedTuple):
    """Some hosts, and the indices of the replicas that have a card on any of them."""

    hosts: tuple[str, ...]
    replicas: frozenset[int]


def worst_losses(hosts: Sequence[Set[str]], weights: Sequence[float], count: int) -> list[Loss]:
    """The ways to lose `count` hosts, from the one that takes the most weight of replicas.

    `hosts` and `weights` are by replica. Where the ways are too many to list, these are the ways
    among the busiest hosts, and the one that takes the worst further host each time.
    """
    users: dict[str, set[int]] = defaultdict(set)
    for replica, own in enumerate(hosts):
        for host in sorted(own):
            users[host].add(replica)

    def weight(loss: Loss) -> float:
        return round(sum(weights[replica] for replica in loss.replicas), 9)

    def joined(*losses: Loss) -> Loss:
        names = tuple(host for loss in losses for host in loss.hosts)
        return Loss(names, frozenset().union(*(loss.replicas for loss in losses)))

    alike = {frozenset(own): host for host, own in reversed(users.items())}
    singles = [Loss((host,), own) for own, host in reversed(alike.items())]
    singles.sort(key=weight, reverse=True)
    if (count := min(count, len(singles))) == 1:
        return singles
    greedy, busiest = joined(), count
    for _ in range(count):
        others = (joined(greedy, each) for each in singles if each.hosts[0] not in greedy.hosts)
        greedy = max(others, key=weight)
    while busiest < len(singles) and comb(busiest + 1, count) <= _MOST_COMBINATIONS:
        busiest += 1
    listed = (joined(*some) for some in combinations(singles[:busiest], count))
    return sorted([*listed, greedy], key=weight, reverse=True)


def survivors(replicas: Sequence[Replica], lost: Collection[str]) -> list[Replica]:
    """The replicas with no card on a lost host, as the router then uses them.

    If no prefill replica is left with a decode replica to feed, they all serve both phases.
    """
    left = [replica for replica in replicas if replica.hosts.isdisjoint(lost)]
    names = {replica.name for replica in left}
    left = [replace(r, hands_off_to=tuple(n for n in r.hands_off_to if n in names)) for r in left]
    if any(replica.role == "both" or replica.hands_off_to for replica in left):
        return left
    return [replace(replica, role="both") for replica in left]
