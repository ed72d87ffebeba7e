"""For a fleet with no Ray cluster: each host's start script and systemd unit. Needs no Ray."""

import json
import shlex
from ipaddress import IPv4Address
from urllib.parse import quote

from mixfleet.api.export.files import Export
from mixfleet.api.export.hosts import unreachable_hosts
from mixfleet.api.export.names import file_stem
from mixfleet.api.export.systemd import systemd_join
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.launch.ray.matching import resource_of
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.planner.plan.schema import AnyPlan

HEAD_PORT = 6379
SCRIPT = """\
#!/bin/sh
# {title}
# {then}
exec {command} "$@"
"""
UNIT = """\
# {then}
[Unit]
Description={title}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User=mixfleet
# Set PATH there so that it finds ray, and perhaps HF_HOME, RAY_AUTH_MODE and MIXFLEET_LOG_DIR.
EnvironmentFile=-/etc/mixfleet/ray.env
ExecStart=/usr/bin/env {command}
Restart=always
RestartSec=5
LimitNOFILE=65536
LimitMEMLOCK=infinity

[Install]
WantedBy=multi-user.target
"""


def export_ray(plan: AnyPlan) -> Export:
    head, *others = plan.fleet.hosts
    return Export(ray_files(plan), unreachable_hosts([head] if others else []))


def ray_files(plan: AnyPlan) -> dict[str, str]:
    """Each file's text, by name. The first host is the head, and idle hosts join as spares."""
    head, files = plan.fleet.hosts[0], {}
    for host in plan.fleet.hosts:
        command, stem = _start_command(host, head), f"mixfleet-ray-{file_stem(host.name)}"
        title = f"Ray {'head' if host is head else 'node'} for mixfleet on {quote(host.name)}"
        then = (
            "Start it first. Once every host has joined, run here: mixfleet serve PLAN --ray auto"
            if host is head
            else f"Start it after the head, {quote(head.name)}."
        )
        files[f"{stem}.sh"] = SCRIPT.format(title=title, then=then, command=shlex.join(command))
        files[f"{stem}.service"] = UNIT.format(
            title=title.replace("%", "%%"), then=then, command=systemd_join(command)
        )
    return {name: with_checksum(text) for name, text in files.items()}


def _start_command(host: Host, head: Host) -> list[str]:
    command = ["ray", "start", "--block", "--disable-usage-stats"]
    if host is head:
        command += ["--head", f"--port={HEAD_PORT}", "--include-dashboard=false"]
    else:
        command.append(f"--address={head.address or head.name}:{HEAD_PORT}")
    if _is_ip(host.address):
        command.append(f"--node-ip-address={host.address}")
    return [*command, f"--resources={json.dumps({resource_of(host.name): 1})}"]


def _is_ip(address: str | None) -> bool:
    try:
        IPv4Address(address)
    except ValueError:
        return False
    return True
