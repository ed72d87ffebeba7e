"""Which node of a cluster each of a fleet's hosts is."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet import Host

RESOURCE_PREFIX = "mixfleet-host:"
NODES_NAMED = 12


@dataclass(frozen=True)
class RayNode:
    id: str  # Ray's, which is new each time that the node joins
    address: str
    hostname: str
    host: str | None  # its name in the fleet, if a custom resource gives it

    def __str__(self) -> str:
        return f"{self.host or self.hostname} at {self.address}"


def resource_of(host_name: str) -> str:
    return RESOURCE_PREFIX + quote(host_name, safe="")


def host_among(resources: Iterable[str]) -> str | None:
    ours = (name for name in resources if name.startswith(RESOURCE_PREFIX))
    return next((unquote(name.removeprefix(RESOURCE_PREFIX)) for name in ours), None)


def resolve(name: str) -> set[str]:
    """The IPv4 addresses of a host name or address. It may ask DNS."""
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None, socket.AF_INET)}
    except (OSError, UnicodeError):
        return set()


class Matcher:
    """Finds hosts among Ray's nodes. A node that has our resource is that host and no other."""

    def __init__(self, nodes: Sequence[RayNode]) -> None:
        self._nodes = nodes
        self._named: defaultdict[str, set[RayNode]] = defaultdict(set)
        self._others: defaultdict[str, set[RayNode]] = defaultdict(set)
        for node in nodes:
            if node.host is not None:
                self._named[node.host].add(node)
                continue
            for alias in (node.address, node.hostname, node.hostname.partition(".")[0]):
                self._others[alias.lower()].add(node)

    def candidates(self, host: Host) -> set[RayNode]:
        alias = (host.address or host.name).lower()
        if found := self._named.get(host.name) or self._others.get(alias):
            return found
        addresses = resolve(host.address) if host.address and self._others else ()
        return {node for address in addresses for node in self._others.get(address, ())}

    def match(self, hosts: Iterable[Host]) -> dict[str, RayNode]:
        """A node of its own for each, by the host's name. Raises InputError for any without."""
        names: dict[RayNode, str] = {}
        for host in hosts:
            node = self._only_node(host)
            if names.setdefault(node, host.name) != host.name:
                raise InputError(
                    f"Hosts {names[node]} and {host.name} are the same Ray node, {node}."
                )
        return {name: node for node, name in names.items()}

    def _only_node(self, host: Host) -> RayNode:
        if len(found := self.candidates(host)) == 1:
            return next(iter(found))
        resource = f"""--resources='{{"{resource_of(host.name)}": 1}}'"""
        if found:
            raise InputError(
                f"Host {host.name} could be any of these Ray nodes: {_listed(found)}. "
                f"Start just one of them with {resource}."
            )
        raise InputError(
            f"Host {host.name}{f' ({host.address})' if host.address else ''} is not in the Ray "
            f"cluster, whose live nodes are: {_listed(self._nodes)}. Start its node with "
            f"{resource}, or give the node's IP address as the host's 'address' in the fleet file."
        )


def _listed(nodes: Iterable[RayNode]) -> str:
    names = sorted(map(str, nodes))
    more = f" and {len(names) - NODES_NAMED:,} more" if len(names) > NODES_NAMED else ""
    return ", ".join(names[:NODES_NAMED]) + more
