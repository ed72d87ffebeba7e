"""A vLLM plan as shell scripts: one for each `vllm serve`, to run on its host."""

from collections import Counter
from collections.abc import Iterator
from shlex import join, quote

from mixfleet.api.export.files import ROUTES, file_stem, routes_text, safe_name
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import (
    PROGRAM_VARIABLE,
    VERSION,
    Ports,
    Site,
    VllmCommand,
    VllmNode,
    command_for,
    nodes_of,
    stated_devices,
    url_of,
)
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.planner.plan.schema import Plan

FIRST_PORTS = (8100, 29600, 5600)  # in the order of `Ports`; each further replica of a host adds 1
_RESOLVE = "import socket, sys; print(socket.gethostbyname(sys.argv[1]))"


def vllm_scripts(plan: Plan) -> dict[str, str]:
    files = {}
    for node, site, address in _sites(plan):
        lines = _script(node, command_for(plan, node, site), address)
        files[_file_name(node)] = with_checksum("".join(f"{line}\n" for line in lines))
    return files | {ROUTES: with_checksum(routes_text(plan, server_urls(plan)), is_json=True)}


def server_urls(plan: Plan) -> dict[str, str]:
    """Where the scripts serve each replica, by its name."""
    return {node.replica.name: url_of(site.head, site.ports.http) for node, site, _ in _sites(plan)}


def _sites(plan: Plan) -> Iterator[tuple[VllmNode, Site, str]]:
    layouts = [nodes_of(plan.fleet, replica) for replica in plan.replicas]
    one_host = len({node.host.name for nodes in layouts for node in nodes}) == 1

    def address(host: Host) -> str:
        return host.address or ("127.0.0.1" if one_host else host.name)

    headed = Counter[str]()
    for nodes in layouts:
        head = nodes[0].host
        ports = Ports(*(first + headed[head.name] for first in FIRST_PORTS))
        headed[head.name] += 1
        for node in nodes:
            devices = stated_devices(node)
            site = Site(listen=address(head), head=address(head), ports=ports, devices=devices)
            yield node, site, address(node.host)


def _file_name(node: VllmNode) -> str:
    parts = (node.replica.name, node.rank) if node.count > 1 else (node.replica.name,)
    return f"{file_stem(node.host.name)}.{safe_name(*parts)}.sh"


def _script(node: VllmNode, command: VllmCommand, address: str) -> Iterator[str]:
    """A script's lines. Comments hold names as Python literals, in which nothing ends a line."""
    part = f", node {node.rank + 1} of {node.count}" if node.count > 1 else ""
    yield "#!/bin/sh"
    yield f"# Replica {node.replica.name!r}{part}. Run it on {node.host.name!r}."
    yield f"# Written by mixfleet for vLLM {VERSION}. Arguments are passed on to vLLM."
    yield "set -eu"
    environment = dict(command.environment)
    if interface := "lo" if node.count == 1 else node.host.interface:
        environment |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    for name, value in environment.items():
        yield f"export {name}={quote(value)}"
    if command.own_address:  # vLLM binds to it, which takes a number and not a name
        yield f"address=${{MIXFLEET_HOST_IP:-$({join(['python3', '-c', _RESOLVE, address])})}}"
        yield from (f'export {name}="$address"' for name in command.own_address)
    options = [*map(join, command.arguments)]
    if node.rank == 0:  # the last --host wins
        options.append('${MIXFLEET_HOST_IP:+--host "$MIXFLEET_HOST_IP"}')
    options.append('"$@"')
    yield f'exec "${{{PROGRAM_VARIABLE}:-vllm}}" ' + " \\\n  ".join(options)
