"""The supervisor, started by the exported units' command lines, over stand-ins for vLLM."""

import signal
import socket
import subprocess
from argparse import Namespace
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import fake_vllm
import psutil
import pytest
from exports import KEYS, install_vllm, systemd_processes
from serving import wait_for
from vllm_plans import pin, vllm_plan

from mixfleet.api.export import supervise

HOSTS = {name: {"cards": "L4", "address": f"127.0.7.{n}"} for n, name in enumerate("abc", 1)}


class Units:
    """Starts the services of exports, and ends them afterwards. Nothing restarts by itself."""

    def __init__(self, folder, export):
        self._folder, self._export, self._started = folder, export, []
        self.environment = install_vllm(folder) | KEYS

    def exported(self, model, layers):
        """The processes of one replica that has these numbers of layers on a, b and c."""
        plan = vllm_plan(model, HOSTS, pin(*zip(("a/0", "b/0", "c/0"), layers, strict=True)))
        self._export(plan, "--to", "systemd", "-o", out := self._folder / str(layers))
        return [each for name, each in systemd_processes(out).items() if name != "gateway"]

    def start(self, process):
        self._started.append(process.start(self.environment, stderr=subprocess.PIPE, text=True))
        return self._started[-1]

    def end(self):
        for process in self._started:
            process.terminate()
        for process in self._started:
            process.communicate()


@pytest.fixture
def units(tmp_path, export):
    yield (units := Units(tmp_path, export))
    units.end()


def read_until(supervisor, words):
    assert any(words in line for line in supervisor.stderr), f"it ended before saying '{words}'"


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_replica_stops_and_starts_as_a_group(units, model):
    """Whichever vLLM is killed, or unit stopped, no process of the replica is left."""
    processes = units.exported(model, (2, 2, 2))
    for rank, stop_the_unit in [(0, False), (2, False), (1, True)]:
        supervisors = [units.start(each) for each in reversed(processes)][::-1]
        read_until(supervisors[0], "The replica is ready.")
        children = [psutil.Process(each.pid).children(recursive=True) for each in supervisors]
        assert [len(each) for each in children] == [2, 2, 2]  # vLLM and its worker
        if stop_the_unit:
            supervisors[rank].send_signal(signal.SIGTERM)
        else:
            children[rank][0].kill()
        statuses = [each.wait() for each in supervisors]
        assert statuses == ([1, 0, 1] if stop_the_unit else [1, 1, 1])
        wait_for(lambda left=children: not any(is_running(p) for each in left for p in each))
    assert len(fake_vllm.records(units.environment)) == 9


def test_only_nodes_of_the_same_plan_join(units, model):
    head, second, third = units.exported(model, (2, 2, 2))
    *_, outdated = units.exported(model, (3, 2, 1))
    supervisor = units.start(head)
    units.start(second)
    stranger = units.start(outdated)
    read_until(supervisor, "Refused 127.")
    assert fake_vllm.records(units.environment) == []
    stranger.terminate()
    units.start(third)
    read_until(supervisor, "The replica is ready.")


def probed(answers):
    """Probe a server that gives these statuses in turn. Returns the verdict and the paths asked."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            if status := answers[len(paths) - 1]:
                self.send_response(status)
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = Namespace(
            probe=f"127.0.0.1:{server.server_port}",
            step_deadline=70,
            probe_period=0,
            ready_file=None,
        )
        verdict = supervise.wait_for_bad_health(options)
        server.shutdown()
    return verdict, paths


def test_loading_and_single_failures_are_borne(monkeypatch):
    monkeypatch.setattr(supervise, "RETRY_S", 0)
    verdict, paths = probed([None, 503, 503, 200, 503, 200, None, 200, None, 503])
    assert paths == ["/health"] * 4 + ["/health_generate?timeout_s=70"] * 6
    assert verdict.endswith("failed 2 times, last with 503")


def test_an_older_vllm_is_not_killed_for_lacking_the_route():
    _, paths = probed([200, 404, 200, 200, 503, 503])
    assert paths[2:] == ["/health"] * 4


def test_a_server_that_never_loads_is_given_up(monkeypatch):
    monkeypatch.setattr(supervise, "LOADING_S", 0)
    assert "did not load" in probed([503])[0]


def test_each_address_is_found_on_its_interface():
    for interface, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family == socket.AF_INET:
                assert supervise.interface_with(each.address) == interface.partition(":")[0]
    assert supervise.interface_with("203.0.113.99") is None


def test_a_name_that_leads_to_loopback_gives_way_to_the_route_to_a_peer(monkeypatch):
    names = {"gpu01": "127.0.1.1", "gpu02": "127.0.0.1"}
    monkeypatch.setattr(supervise, "resolve", lambda name: names.get(name, name))
    monkeypatch.delenv("MIXFLEET_HOST_IP", raising=False)
    assert supervise.own_address(Namespace(address="gpu01", peer="gpu02")) == "127.0.0.1"
    assert supervise.own_address(Namespace(address="127.0.1.1", peer="gpu02")) == "127.0.1.1"
