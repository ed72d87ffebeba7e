"""A real Ray cluster for tests, which can contact nothing but loopback.

Left alone, Ray asks a cloud's metadata service, finds its own address by way of a public resolver,
and reports that its statistics are off. An `@isolated` test runs with all three switched off, and
in a network namespace that has only loopback. Run as a program, this file makes that namespace:

    python tests/support/ray_cluster.py COMMAND...
"""

import ctypes
import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

INSIDE = "MIXFLEET_TEST_ISOLATED"
SECOND_INTERFACE, SECOND_ADDRESS = "lo:1", "127.0.0.2"
NOT_ALLOWED = 77
CLONE_NEWNET, CLONE_NEWUSER = 0x40000000, 0x10000000
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1


def isolated(test):
    """Run this test again, alone, in the namespace. Its fixtures had best be cheap."""
    if os.environ.get(INSIDE):
        return test

    def outside(request):
        if sys.platform != "linux":
            pytest.skip("Ray runs only in a network namespace, which needs Linux")
        pytest.importorskip("ray")
        again = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", request.node.nodeid]
        done = subprocess.run(
            [sys.executable, __file__, *again],
            cwd=request.config.rootpath,
            env=os.environ | {"PYTEST_ADDOPTS": ""},  # which could silence the line looked for
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode == NOT_ALLOWED:
            pytest.skip(f"Ray runs only in a network namespace: {done.stdout.strip()}")
        if done.returncode or "1 passed" not in done.stdout:
            pytest.fail(done.stdout, pytrace=False)

    functools.update_wrapper(outside, test)
    del outside.__wrapped__  # or pytest would set up the test's own fixtures out here too
    return outside


class Nodes:
    """A head that is no host, and a node for each name, which it has as a custom resource."""

    def __init__(self):
        assert os.environ.get(INSIDE), "mark the test @isolated"
        from ray.cluster_utils import Cluster

        # Ray's own defaults would take a quarter of a minute to notice that a node has gone.
        soon = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        self._cluster, self._nodes = Cluster(), {}
        self._cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=soon)
        self.address = self._cluster.address

    def revive(self, name):
        from mixfleet.executor.launch.ray.matching import resource_of

        self._nodes[name] = self._cluster.add_node(num_cpus=0, resources={resource_of(name): 1})

    def kill(self, name):
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=False)

    def node_of(self, process):
        """The name of the node whose raylet this psutil process descends from."""
        ancestors = {parent.pid for parent in process.parents()}
        raylets = {name: node.all_processes["raylet"][0] for name, node in self._nodes.items()}
        return next(name for name, raylet in raylets.items() if raylet.process.pid in ancestors)

    def close(self):
        import ray

        ray.shutdown()
        self._cluster.shutdown()


@contextmanager
def two_nodes(*names):
    """`mixfleet ... --ray {address}` finds it, from this process or from a child."""
    nodes = Nodes()
    try:
        for name in names:
            nodes.revive(name)
        yield nodes
    finally:
        nodes.close()


class _Reports(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def _enter_namespace():
    """Root may make one outright, and others inside a user namespace."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    if libc.unshare(CLONE_NEWNET):
        if libc.unshare(CLONE_NEWNET | CLONE_NEWUSER):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        second = (SECOND_INTERFACE.encode(), socket.AF_INET, socket.inet_aton(SECOND_ADDRESS))
        fcntl.ioctl(control, SIOCSIFADDR, struct.pack("16sH2x4s16x", *second))


def _run_isolated(command):
    try:
        _enter_namespace()
    except OSError as error:
        print(f"this machine allows none ({error})")
        return NOT_ALLOWED
    with (
        tempfile.TemporaryDirectory(prefix="ray") as home,  # short: Ray's sockets go under it
        HTTPServer(("127.0.0.1", 0), _Reports) as reports,
    ):
        threading.Thread(target=reports.serve_forever, daemon=True).start()
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            INSIDE: "1",
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{reports.server_port}",
            "HF_HUB_OFFLINE": "1",
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "MIXFLEET_LOG_DIR": f"{home}/logs",
        }
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        return subprocess.run(command, env=inherited | environment).returncode


if __name__ == "__main__":
    sys.exit(_run_isolated(sys.argv[1:]))
