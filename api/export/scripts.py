"""A vLLM plan as shell scripts: one for each `vllm serve`, and one for the gateway."""

from collections.abc import Iterator
from shlex import join, quote

from mixfleet.api.export.files import Export, header, text_of
from mixfleet.api.export.gateway import SERVER_KEY
from mixfleet.api.export.hosts import HostLayout, node_label, node_title
from mixfleet.api.export.names import file_stem
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import PROGRAM_VARIABLE, VllmNode
from mixfleet.planner.plan.schema import AnyPlan

_RESOLVE = "import socket, sys; print(socket.gethostbyname(sys.argv[1]))"
# Left to itself, Gloo takes the interface of the machine's own name, which is often loopback.
_FIND_INTERFACE = """\
case $address in
  127.*) interface=lo ;;
  *) interface=$(PATH=$PATH:/sbin ip -o address show to "$address" | awk '{print $2; exit}') ;;
esac
if [ -n "$interface" ]; then
  export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-$interface}"
  export NCCL_SOCKET_IFNAME="${NCCL_SOCKET_IFNAME:-=$interface}"
fi"""
# vLLM also takes a key as an argument.
_REQUIRE_KEY = f"""\
case "$listen $*" in
  127.* | "::1 "* | *--api-key*) ;;
  *) [ -n "${{{SERVER_KEY}:-}}${{MIXFLEET_NO_AUTH:-}}" ] || {{
    echo "error: anyone could use this server. Set {SERVER_KEY}, or MIXFLEET_NO_AUTH=1." >&2
    exit 2
  }} ;;
esac"""


def export_scripts(plan: AnyPlan, name: str | None = None, port: int | None = None) -> Export:
    layout, scripts = HostLayout(plan, name, port), {}
    for nodes in layout.replicas.values():
        for node in nodes:
            scripts[f"{file_stem(node.host.name)}.{node_label(node)}.sh"] = _server(layout, node)
    scripts["gateway.sh"] = _gateway(layout)
    files = {layout.file_name(n): with_checksum(text_of(lines)) for n, lines in scripts.items()}
    return Export(files | layout.gateway_files(), layout.warnings())


def server_urls(plan: AnyPlan) -> dict[str, str]:
    """Where scripts with no name serve each replica, by the replica's name."""
    return HostLayout(plan).server_urls


def _server(layout: HostLayout, node: VllmNode) -> Iterator[str]:
    command = layout.command(node)
    yield "#!/bin/sh"
    yield f"# {node_title(node)}. Run it on {node.host.name!r}. Arguments are passed on to vLLM."
    yield header(layout.name)
    yield "set -eu"
    for name, value in command.environment.items():
        yield f"export {name}={quote(value)}"
    if command.own_address:  # vLLM binds to it, which takes a number and not a name
        resolve = join(["python3", "-c", _RESOLVE, layout.address(node.host)])
        yield f"address=${{MIXFLEET_HOST_IP:-$({resolve})}}"
        yield from (f'export {name}="$address"' for name in command.own_address)
    if node.count > 1 and not node.host.interface:
        yield _FIND_INTERFACE
    options = [*map(join, command.arguments)]
    if node.rank == 0:
        yield f"listen=${{MIXFLEET_HOST_IP:-{quote(layout.head_address(node))}}}"
        yield _REQUIRE_KEY
        options.append('${MIXFLEET_HOST_IP:+--host "$MIXFLEET_HOST_IP"}')  # the last --host wins
    options.append('"$@"')
    yield f'exec "${{{PROGRAM_VARIABLE}:-vllm}}" ' + " \\\n  ".join(options)


def _gateway(layout: HostLayout) -> Iterator[str]:
    port = f" --port {layout.first_port}" if layout.name else ""
    yield "#!/bin/sh"
    yield "# The gateway. Run it wherever it reaches the servers. Arguments are passed on to it."
    yield header(layout.name)
    yield "set -eu"
    yield 'folder=$(dirname -- "$0")'
    yield f'exec "${{MIXFLEET_PROGRAM:-mixfleet}}" gateway "$folder/{layout.plan_file}" \\'
    yield f'  --routes "$folder/{layout.routes_file}"{port} "$@"'
