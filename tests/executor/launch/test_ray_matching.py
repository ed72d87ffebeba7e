"""All of serving on a cluster that needs no Ray: matching hosts, interfaces and start files."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from deployments import ONE_CARD, plan_for

from mixfleet.api.export.ray import ray_files
from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.launch import ray as cluster
from mixfleet.executor.launch.devices import Device
from mixfleet.executor.launch.ray import interfaces, matching
from mixfleet.executor.launch.ray.matching import Matcher, RayNode, host_among
from mixfleet.executor.tools.validate.sample import stand_ins
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

NODES = [
    RayNode("named", "10.0.0.1", "gpu01", "big"),
    RayNode("plain", "10.0.0.2", "GPU02.example.com", None),
    RayNode("twin", "10.0.0.3", "twins", None),
    RayNode("other twin", "10.0.0.4", "twins", None),
]
DNS = {"alias.example.com": {"10.0.0.2"}, "storage": {"10.1.0.2"}, "myself": {"127.0.0.1"}}


@pytest.fixture(autouse=True)
def no_real_dns(monkeypatch):
    for module in (matching, interfaces):
        monkeypatch.setattr(module, "resolve", lambda name: DNS.get(name, set()))


def fleet(*hosts):
    return fleet_from_document({"hosts": [{"name": "h", "cards": "L4"} | host for host in hosts]})


@pytest.mark.parametrize(
    ("host", "node"),
    [
        ({"name": "big", "address": "10.0.0.2"}, "named"),
        ({"address": "10.0.0.2"}, "plain"),
        ({"address": "alias.example.com"}, "plain"),
        ({"name": "gpu02"}, "plain"),
    ],
)
def test_a_host_finds_its_node(host, node):
    (found,) = Matcher(NODES).match(fleet(host).hosts).values()
    assert found.id == node


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([{"name": "lost"}], 'Host lost is not in .* big at 10.0.0.1.*"mixfleet-host:lost": 1'),
        ([{"address": "10.0.0.1"}], r"Host h \(10.0.0.1\) is not in"),  # that node is another host
        ([{"name": "gpu02", "address": "10.9.9.9"}], "is not in"),
        ([{"name": "twins"}], "any of these Ray nodes: twins at 10.0.0.3, twins at 10.0.0.4"),
        ([{"name": "gpu02"}, {"address": "10.0.0.2"}], "gpu02 and h are the same Ray node"),
    ],
)
def test_a_host_without_a_node_of_its_own(hosts, message):
    with pytest.raises(InputError, match=message):
        Matcher(NODES).match(fleet(*hosts).hosts)


@pytest.fixture
def interface_of(monkeypatch):
    present = {"lo": "127.0.0.1", "eth0": "10.0.0.2", "ib0": "10.1.0.2"}
    listed = {n: [SimpleNamespace(family=socket.AF_INET, address=ip)] for n, ip in present.items()}
    monkeypatch.setattr(interfaces.psutil, "net_if_addrs", lambda: listed)
    return lambda **host: interfaces.choose_interface(fleet(host).hosts[0], "10.0.0.2").name


def test_the_interface_is_the_one_named_or_addressed_or_else_rays(interface_of):
    assert interface_of() == interface_of(address="myself") == "eth0"
    assert interface_of(address="storage") == interface_of(interface="ib0") == "ib0"
    assert interface_of(address="storage", interface="eth0") == "eth0"
    with pytest.raises(InputError, match=r"no interface eth9.* ib0 \(10.1.0.2\)"):
        interface_of(interface="eth9")


def test_without_ray_only_a_cluster_is_refused(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    assert type(cluster.launcher_for(None)).__name__ == "LocalLauncher"
    with pytest.raises(MixfleetError, match=r'pip install "\.\[ray\]"'):
        cluster.launcher_for("auto")


def test_a_clusters_cards_have_the_likest_devices_here_as_stand_ins(tiny):
    plan = plan_for(tiny()[0], [(2, [1, 1]), (2, [1])], card="L4")
    big, full, *alike = (
        Device("cuda", index, f"NVIDIA {name}", 2**36, free_bytes)
        for index, (name, free_bytes) in enumerate([("L40S", 9), ("L4", 0), ("L4", 2), ("L4", 3)])
    )
    for present, expected, name in (
        ([big, full, *alike], ["cuda:3", "cuda:2", "cuda:3"], "NVIDIA L4"),
        ([big, full], ["cuda:0"] * 3, "NVIDIA L40S"),
        ([], ["cpu"] * 3, "the CPU"),
    ):
        devices, note = stand_ins(plan, present)
        assert [*devices.values()] == expected and note.endswith(f": {name} for L4.")


AWKWARD = ["a b", "A b", "it's $(touch x) `y` %h \\ \" ; é", "..", "-n"]
HEAD = "head $HOME %h ' \""


@pytest.fixture
def start_files(tiny, tmp_path):
    others = [{"name": name} for name in AWKWARD[1:]] + [{"name": "ip", "address": "10.0.0.7"}]
    hosts = fleet({"name": AWKWARD[0]}, *others)
    hosts = replace(hosts, hosts=(replace(hosts.hosts[0], address=HEAD), *hosts.hosts[1:]))
    files = ray_files(replace(plan_for(tiny()[0], ONE_CARD), fleet=hosts))
    assert len({name.lower() for name in files}) == 2 * len(hosts.hosts)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return [tmp_path / name for name in files]


def test_each_script_starts_its_own_host_whatever_the_name(start_files, tmp_path):
    (ray := tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    ray.chmod(0o755)
    environment, started = {"PATH": f"{tmp_path}:{os.defpath}"}, {}
    for script in (path for path in start_files if path.suffix == ".sh"):
        said = subprocess.check_output(
            ["/bin/sh", script], env=environment, cwd=tmp_path, text=True
        )
        flags = dict(line.partition("=")[::2] for line in said.splitlines())
        started[host_among(json.loads(flags["--resources"]))] = flags
    head, *others = started.values()
    assert list(started) == [*AWKWARD, "ip"]
    assert "--head" in head
    assert {flags["--address"] for flags in others} == {f"{HEAD}:{head['--port']}"}
    assert started["ip"]["--node-ip-address"] == "10.0.0.7"
    assert not (tmp_path / "x").exists()


def test_systemd_reads_each_unit_as_it_was_meant(start_files):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    units = [path for path in start_files if path.suffix == ".service"]
    command = ["systemd-analyze", "verify", "--man=no", *units]
    verified = subprocess.run(command, capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
    assert '''"--address=head $$HOME %%h ' \\":6379"''' in units[1].read_text()
