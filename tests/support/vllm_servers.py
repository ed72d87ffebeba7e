"""Stand-ins for vLLM servers that something other than mixfleet runs."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import fake_vllm
import httpx
from serving import wait_for

from mixfleet.api.http.parsers import parsers_for
from mixfleet.executor.engines.vllm.commands import Ports, Site, command_for, nodes_of

KEY = "key-of-the-servers"
NOT_INSTALLED = ("torch", "triton", "ray", "pynvml")


def without_torch(folder):
    """The environment in which Python, and every Python that it starts, lacks those packages."""
    (site := folder / "site").mkdir()
    blocking = f"import sys; sys.modules.update(dict.fromkeys({NOT_INSTALLED}))"
    (site / "sitecustomize.py").write_text(blocking)
    return {"PYTHONPATH": ":".join([str(site), *filter(None, sys.path)])}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class VllmServers:
    """One for each replica of a plan, on loopback. `scripts` are exported ones, by replica."""

    def __init__(self, plan, folder, scripts=None):
        self.environment = fake_vllm.install(folder) | {"VLLM_API_KEY": KEY}
        self._plan, self._scripts = plan, scripts
        self._ports = {replica.name: free_port() for replica in plan.replicas}
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in self._ports.items()}
        self._processes, self._all = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self, name, *flags, **environment):
        command = [*self._command(name), "--port", str(self._ports[name]), *flags]
        env = os.environ | self.environment | environment
        process = self._processes[name] = subprocess.Popen(command, env=env, process_group=0)
        self._all.append(process)

        def answers():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.urls[name]}/health", trust_env=False).is_success

        wait_for(answers)

    def start_all(self, *flags, **environment):
        for name in self.urls:
            self.start(name, *flags, **environment)

    def send_signal(self, name, number):
        self._processes[name].send_signal(number)

    def kill(self, name):
        self._processes[name].kill()
        self._processes[name].wait()

    def _command(self, name):
        if self._scripts:
            return [self._scripts[name]]
        (replica,) = (each for each in self._plan.replicas if each.name == name)
        (node,) = nodes_of(self._plan.fleet, replica)
        (plan,) = (each for each in self._plan.models if replica in each.replicas)
        flags = parsers_for(plan.model, Path(plan.model.source))
        site = Site(listen="127.0.0.1", head="127.0.0.1", ports=Ports(0, 0, 0), parser_flags=flags)
        return [self.environment["MIXFLEET_VLLM"], *command_for(plan, node, site).words]
