"""The fleet's network as a graph, and the routes that activations take through it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, starmap
from typing import NamedTuple

import networkx as nx

from mixfleet.hardware_profiles.fleet import Fleet, Host, Link

Node = tuple[str, str]  # ("host", name) or ("zone", name)


class NetworkChannel(NamedTuple):
    """One direction of a NIC or of a zone link. All traffic through it shares its bandwidth."""

    source: Node
    target: Node
    bandwidth_bytes_s: float


@dataclass(frozen=True)
class NetworkPath:
    """The way from one card to another, and the shared channels that it crosses."""

    bandwidth_bytes_s: float  # of its narrowest part
    latency_s: float
    channels: tuple[NetworkChannel, ...] = ()  # none inside a host


class Topology:
    """The network: each host is joined to its zone by its NIC, and every two zones directly."""

    def __init__(self, fleet: Fleet, hosts: Iterable[Host] | None = None) -> None:
        hosts = fleet.hosts if hosts is None else tuple(hosts)
        self._graph: nx.Graph[Node] = nx.Graph()
        for host in hosts:
            self._graph.add_edge(("host", host.name), ("zone", host.zone), link=host.nic)
        for one, other in combinations(sorted({host.zone for host in hosts}), 2):
            self._graph.add_edge(("zone", one), ("zone", other), link=fleet.zone_link(one, other))
        self._paths: dict[tuple[str, str], NetworkPath] = {}

    def between(self, source: Host, target: Host) -> NetworkPath:
        """The path out through one host's NIC, and in through the other's."""
        if (key := (source.name, target.name)) not in self._paths:
            self._paths[key] = self._path(source, target)
        return self._paths[key]

    def _path(self, source: Host, target: Host) -> NetworkPath:
        path = [("host", source.name), ("zone", source.zone)]
        if target.zone != source.zone:
            path.append(("zone", target.zone))
        path.append(("host", target.name))
        channels = tuple(filter(None, starmap(self.channel, pairwise(path))))
        return NetworkPath(
            min(channel.bandwidth_bytes_s for channel in channels),
            # Every latency in a fleet file is already host to host.
            max(self._graph.edges[c.source, c.target]["link"].latency_s for c in channels),
            channels,
        )

    def channel(self, source: Node, target: Node) -> NetworkChannel | None:
        """The channel from one node to the next, or None where nothing limits the traffic."""
        link: Link | None = self._graph.get_edge_data(source, target, {}).get("link")
        return NetworkChannel(source, target, link.bandwidth_bytes_s) if link else None

    def nic(self, host: Host, *, outward: bool) -> NetworkChannel:
        ends = [("host", host.name), ("zone", host.zone)]
        source, target = ends if outward else ends[::-1]
        return NetworkChannel(source, target, host.nic.bandwidth_bytes_s)


def inside(host: Host, card_indices: Sequence[int]) -> NetworkPath:
    """The path among these cards of one host."""
    link = host.link_among(card_indices)
    return NetworkPath(link.bandwidth_bytes_s, link.latency_s)
