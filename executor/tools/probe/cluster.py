"""Probes every node of a Ray cluster, and the network between them."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mixfleet.executor.launch.local import free_port
from mixfleet.executor.launch.ray.matching import RayNode
from mixfleet.executor.launch.ray.nodes import RayCluster
from mixfleet.executor.tools.probe.findings import Found, HostFindings, LinkTimes
from mixfleet.executor.tools.probe.links import dial, listen, rounds, with_nics
from mixfleet.executor.tools.probe.measure import probe_machine

MOST_ROUNDS = 7  # every pair of up to eight hosts, and a sample of partners for more
_PATIENCE_S = 60.0


def probe_cluster(
    address: str,
    cpus: Sequence[Found],
    seconds: float,
    vet: Callable[[str], object],
    say: Callable[[str], None],
) -> list[HostFindings]:
    """Probe each node. `vet` sees each host's name before anything is measured, and may raise."""
    with RayCluster(address) as cluster:

        def probe_all(nodes: Mapping[str, RayNode], seconds: float) -> list[HostFindings]:
            calls = [
                cluster.call(n, _probe_node, name, n, cpus, seconds) for name, n in nodes.items()
            ]
            return [call.result() for call in calls]

        nodes = _named(cluster.nodes())
        hosts = probe_all(nodes, 0)
        if any(host.cards[0].device != "cpu" for host in hosts):
            for idle in (host for host in hosts if host.cards[0].device == "cpu"):
                say(f"{idle.name} has no accelerator, and is left out.")
                del nodes[idle.name]
        for name in nodes:
            vet(name)
        if not seconds:
            return [host for host in hosts if host.name in nodes]
        noun = "hosts" if len(nodes) > 1 else "host"
        say(f"Measuring the cards of {len(nodes):,} {noun}, then the network.")
        hosts = probe_all(nodes, seconds)
        return with_nics(hosts, _time_network(cluster, list(nodes.values())))


def _named(nodes: Sequence[RayNode]) -> dict[str, RayNode]:
    """Name the nodes. If some carry a fleet's host names, the others are left out."""
    if named := {node.host: node for node in nodes if node.host}:
        return dict(sorted(named.items()))
    machines = {node.address: node for node in nodes}.values()
    short = {node: node.hostname.partition(".")[0] for node in machines}
    uses = Counter(short.values())
    return dict(
        sorted({n if uses[n] == 1 else node.address: node for node, n in short.items()}.items())
    )


def _probe_node(name: str, node: RayNode, cpus: Sequence[Found], seconds: float) -> HostFindings:
    host = probe_machine(name, cpus, seconds)
    return replace(host, address=node.address)


def _time_network(
    cluster: RayCluster, nodes: Sequence[RayNode]
) -> dict[tuple[int, int], LinkTimes | str]:
    """Time pairs of hosts. None is in two tests at once, so each has its NIC to itself."""
    secret = secrets.token_bytes(32)
    outcomes: dict[tuple[int, int], LinkTimes | str] = {}
    for pairs in rounds(len(nodes))[:MOST_ROUNDS]:
        ports = {far: cluster.call(nodes[far], free_port, nodes[far].address) for _, far in pairs}
        dials, listens = {}, []
        for near, far in pairs:
            arguments = ((nodes[far].address, ports[far].result()), secret, _PATIENCE_S)
            listens.append(cluster.call(nodes[far], listen, *arguments))
            dials[near, far] = cluster.call(nodes[near], dial, *arguments)
        outcomes |= {pair: call.result() for pair, call in dials.items()}
        for call in listens:
            call.result()
    return outcomes
