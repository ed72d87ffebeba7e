"""A fleet as the plan's page draws it: zones of hosts, with like hosts on one tile."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import log10

from mixfleet.hardware_profiles.fleet import Host, Link
from mixfleet.planner.plan.schema import Plan

_MOST_NAMED_HOSTS = 16  # a larger fleet's tiles say only which cards are in use


@dataclass(frozen=True)
class HostTile:
    hosts: Sequence[Host]
    users: Sequence[str | None]  # of each card: its replica, "" if not named, or None if idle


@dataclass(frozen=True)
class Zone:
    name: str
    tiles: Sequence[HostTile]

    @property
    def hosts(self) -> int:
        return sum(len(tile.hosts) for tile in self.tiles)

    @property
    def cards(self) -> int:
        return sum(len(tile.hosts) * len(tile.users) for tile in self.tiles)


def zones_of(plan: Plan) -> list[Zone]:
    fleet = plan.fleet
    named = len(fleet.hosts) <= _MOST_NAMED_HOSTS
    user_of = {
        rank.id: replica.name if named else ""
        for replica in plan.replicas
        for rank in replica.ranks
    }
    zones: dict[str, dict[Hashable, list[Host]]] = defaultdict(lambda: defaultdict(list))
    for host in fleet.hosts:
        zones[host.zone][host.name if named else _look(host, user_of)].append(host)
    return [
        Zone(name, [HostTile(hosts, _users(hosts[0], user_of)) for hosts in alike.values()])
        for name, alike in zones.items()
    ]


def thickness_px(link: Link) -> float:
    """1.5 at 1 Gbit/s, and 2 more for each factor of ten."""
    return round(min(max(1.5 + 2 * log10(link.bandwidth_bytes_s / 125e6), 1), 7), 1)


def _users(host: Host, user_of: Mapping[str, str]) -> tuple[str | None, ...]:
    return tuple(user_of.get(card.id) for card in host.cards)


def _look(host: Host, user_of: Mapping[str, str]) -> Hashable:
    types = tuple(card.type.name for card in host.cards)
    return types, _users(host, user_of), host.link, host.nic, host.topology
