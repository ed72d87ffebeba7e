"""A vLLM plan as systemd units: one for each node and for the gateway, and a target a host."""

import json
import shlex
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from mixfleet.api.export import gateway
from mixfleet.api.export.files import FOLDER, Export, header, text_of
from mixfleet.api.export.hosts import (
    WEIGHT_CACHE,
    HostLayout,
    node_label,
    supervised,
    supervisor_text,
    unreserved_gpus,
)
from mixfleet.api.export.names import file_stem
from mixfleet.api.export.supervise import STOP_S
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import VllmNode
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.planner.plan.schema import AnyPlan

SERVICE = """\
[Unit]
Description={title}
Wants=network-online.target
After=network-online.target
PartOf={targets}
StartLimitIntervalSec=0

[Service]
User=mixfleet
# The keys, and a PATH that finds vllm and mixfleet. The second file is for this deployment alone.
EnvironmentFile={folder}/mixfleet.env
EnvironmentFile=-{folder}/{name}.env
CacheDirectory=mixfleet
NoNewPrivileges=yes
LimitNOFILE=65536
Restart=always
RestartSec=5
# SIGTERM goes to the main process alone, which ends its children in good order.
KillMode=mixed"""


def export_systemd(plan: AnyPlan, name: str, port: int | None = None) -> Export:
    layout, units = HostLayout(plan, name, port), {}
    for host in layout.hosts:
        units[_target_name(layout, host)] = _target(layout, host)
        for node in layout.nodes_by_host[host.name]:
            units[_server_name(layout, node)] = _server(layout, node)
    units[_gateway_name(layout)] = _gateway(layout)
    files = {unit: with_checksum(text_of([header(name), *lines])) for unit, lines in units.items()}
    files |= {layout.supervisor_file: supervisor_text(), **layout.gateway_files()}
    warnings = [*layout.warnings(), *unreserved_gpus(layout, "systemd")]
    return Export(files, warnings, layout.gateway_urls)


def _target_name(layout: HostLayout, host: Host) -> str:
    return layout.file_name(f"{file_stem(host.name)}.target")


def _server_name(layout: HostLayout, node: VllmNode) -> str:
    return layout.file_name(f"{file_stem(node.host.name)}.{node_label(node)}.service")


def _gateway_name(layout: HostLayout) -> str:
    return layout.file_name("gateway.service")


def _target(layout: HostLayout, host: Host) -> Iterator[str]:
    yield "[Unit]"
    yield f"Description={layout.name} on {quote(host.name).replace('%', '%%')}"
    for node in layout.nodes_by_host[host.name]:
        yield f"Wants={_server_name(layout, node)}"
    if host in layout.gateway_hosts:
        yield f"Wants={_gateway_name(layout)}"
    yield from ("", "[Install]", "WantedBy=multi-user.target")


def _server(layout: HostLayout, node: VllmNode) -> Iterator[str]:
    command = supervised(layout, node)
    yield _service(layout, f"vLLM {node_label(node)}", [node.host])
    yield f"TimeoutStopSec={STOP_S + 10}"
    yield "LimitMEMLOCK=infinity"
    yield f"UnsetEnvironment={gateway.CLIENT_KEY}"
    for name, value in command.environment.items():
        yield f"Environment={_quote(f'{name}={value}')}"
    program = ["/usr/bin/env", "python3", f"{FOLDER}/{layout.supervisor_file}"]
    yield "ExecStart=" + " \\\n  ".join(map(systemd_join, [program, *command.arguments]))


def _gateway(layout: HostLayout) -> Iterator[str]:
    yield _service(layout, "Gateway", layout.gateway_hosts)
    yield f"TimeoutStopSec={gateway.STOP_TIMEOUT_S}"
    yield f"Environment=HF_HOME={WEIGHT_CACHE}"
    yield f"ExecStart={systemd_join(['/usr/bin/env', 'mixfleet', *layout.gateway_arguments])}"
    yield "ExecReload=/bin/sh -c 'kill -HUP $MAINPID'"
    yield from ("", "[Install]", "WantedBy=multi-user.target")


def _service(layout: HostLayout, title: str, hosts: Sequence[Host]) -> str:
    targets = " ".join(_target_name(layout, host) for host in hosts)
    title = f"{title} of {layout.name}"
    return SERVICE.format(title=title, targets=targets, folder=FOLDER, name=layout.name)


def systemd_join(command: Sequence[str]) -> str:
    """Quote a command line, in which systemd expands $ even between quotes."""
    return " ".join(map(_quote, command)).replace("$", "$$")


def _quote(word: str) -> str:
    """Quote a word for systemd, which reads JSON's escapes and expands % even between quotes."""
    quoted = word if word == shlex.quote(word) else json.dumps(word, ensure_ascii=False)
    return quoted.replace("%", "%%")
