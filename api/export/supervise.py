"""Runs one `vllm serve`, and exits when any part of its replica fails.

systemd and Docker restart a process that exits, but they know only their own host, and vLLM's
headless nodes do not rejoin a restarted head. So each node of a replica runs under this program,
and holds a connection to the head's. All start vLLM together once every node has joined. When one
vLLM exits, a host goes silent, or the head can no longer run a step, all stop vLLM and exit.

Exports carry this file as it is. It needs Linux and Python 3.9, and nothing else.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

LOADING_S = 3600  # a download included
PROBE_PERIOD_S = 10
PROBE_FAILURES = 2  # in a row
STOP_S = 20  # from SIGTERM to SIGKILL
SILENCE_S = 30  # after which a host counts as lost
HANDSHAKE_S = 5
RETRY_S = 0.5
START = b"!"
SIOCGIFADDR = 0x8915


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run one vLLM node of a replica.")
    add = parser.add_argument
    add("--address", help="the name or address at which other hosts reach this one")
    add("--peer", help="another host, for finding that address if the name leads to loopback")
    add("--address-variable", action="append", default=[], help="set this to that address")
    add("--group", help="what the nodes of this replica, and of no other, call it")
    add("--head", help="the host of the replica's first node")
    add("--group-port", type=int, help="where that node waits for the others")
    add("--rank", type=int, default=0)
    add("--nodes", type=int, default=1)
    add("--probe", metavar="HOST:PORT", help="where this node answers HTTP, if it is the first")
    add("--step-deadline", type=float, default=60, help="seconds that no healthy step takes")
    add("--probe-period", type=float, default=PROBE_PERIOD_S)
    add("--ready-file", type=Path, help="create it once the replica answers")
    add("command", nargs="+")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    if options.probe and not os.environ.get("VLLM_API_KEY", "").strip():
        log("VLLM_API_KEY is not set, so anyone could use this server. Set it, and start again.")
        sys.exit(os.EX_CONFIG)
    try:
        log(f"Stopped, because {run(options)}.")
    except OSError as error:
        log(f"Cannot start: {error}.")
    sys.exit(1)


def run(options: argparse.Namespace) -> str:
    """Run vLLM until something fails, and say what did."""
    environment = {**network_variables(options), **os.environ}
    program, *arguments = options.command
    more = shlex.split(os.environ.get("MIXFLEET_VLLM_FLAGS", ""))
    command = [os.environ.get("MIXFLEET_VLLM", program), *arguments, *more]
    peers = join_head(options) if options.rank else gather_nodes(options)
    failures: SimpleQueue[str] = SimpleQueue()

    def watch(wait: Callable[..., str], *subjects: object) -> None:
        Thread(target=lambda: failures.put(wait(*subjects)), daemon=True).start()

    vllm = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        watch(lambda: f"vLLM exited with status {vllm.wait()}")
        for rank, connection in peers.items():
            watch(wait_for_loss, rank, connection)
        if options.probe:
            watch(wait_for_bad_health, options)
        return failures.get()
    finally:
        for connection in peers.values():  # first, so that the nodes stop side by side
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        stop(vllm)


def stop(vllm: subprocess.Popen[bytes]) -> None:
    """End vLLM and its workers, which would otherwise keep their cards."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    vllm.terminate()
    with suppress(subprocess.TimeoutExpired):
        vllm.wait(STOP_S)
    with suppress(ProcessLookupError):
        os.killpg(vllm.pid, signal.SIGKILL)


def gather_nodes(options: argparse.Namespace) -> dict[int, socket.socket]:
    """As the head, wait for every other node, and tell them to start. Returns them by rank."""
    if options.nodes == 1:
        return {}
    ranks = {greeting(options.group, rank): rank for rank in range(1, options.nodes)}
    joined: dict[int, socket.socket] = {}
    address = own_address(options)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    # The name may lead to loopback here, and to this address elsewhere.
    listen = address if address == options.head else ""
    with socket.create_server((listen, options.group_port), family=family) as listener:
        while missing := sorted(set(ranks.values()) - set(joined)):
            log(f"Waiting on port {options.group_port} for the nodes of rank {missing}.")
            connection, (caller, *_) = listener.accept()
            if rank := ranks.get(read_greeting(connection)):
                joined[rank] = connection
            else:
                log(f"Refused {caller}, which runs no node of this replica and this plan.")
                connection.close()
    for connection in joined.values():
        keep_alive(connection)
        with suppress(OSError):  # if it has left again, that shows as a loss
            connection.sendall(START)
    return joined


def join_head(options: argparse.Namespace) -> dict[int, socket.socket]:
    """As a headless node, call the head until it says to start."""
    log(f"Waiting for the head, at {options.head} port {options.group_port}.")
    while True:
        with suppress(OSError):
            connection = socket.create_connection((options.head, options.group_port), HANDSHAKE_S)
            keep_alive(connection)
            connection.sendall(greeting(options.group, options.rank))
            if connection.recv(1) == START:
                return {0: connection}
            connection.close()
        time.sleep(RETRY_S)


def greeting(group: str, rank: int) -> bytes:
    return f"{group} {rank}\n".encode()


def read_greeting(connection: socket.socket) -> bytes:
    connection.settimeout(HANDSHAKE_S)
    with suppress(OSError), connection.makefile("rb") as stream:
        return stream.readline(256)
    return b""


def keep_alive(connection: socket.socket) -> None:
    """Let reads wait for ever, but fail once the other host has been silent for too long."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_S * 1000)


def wait_for_loss(rank: int, connection: socket.socket) -> str:
    with suppress(OSError):
        connection.recv(1)
    return f"the node of rank {rank} has stopped, or its host is silent"


def wait_for_bad_health(options: argparse.Namespace) -> str:
    """Wait until the server has loaded, and then until it fails its probes.

    /health only reads a flag. /health_generate is answered between two steps, however many
    requests wait, and makes an idle replica run a step on every worker.
    """
    deadline = time.monotonic() + LOADING_S
    while status_of(options.probe, "/health", HANDSHAKE_S) != HTTPStatus.OK:
        if time.monotonic() > deadline:
            return f"vLLM did not load in {LOADING_S} s"
        time.sleep(RETRY_S)
    log("The replica is ready.")
    if options.ready_file:
        options.ready_file.touch()
    path, failures = f"/health_generate?timeout_s={options.step_deadline}", 0
    while failures < PROBE_FAILURES:
        time.sleep(options.probe_period)
        status = status_of(options.probe, path, options.step_deadline + HANDSHAKE_S)
        if status == HTTPStatus.NOT_FOUND and path != "/health":
            log("This vLLM has no /health_generate, so a worker that hangs will go unnoticed.")
            path = "/health"
        else:
            failures = 0 if status == HTTPStatus.OK else failures + 1
    return f"{path} failed {PROBE_FAILURES} times, last with {status or 'no answer'}"


def status_of(server: str, path: str, timeout_s: float) -> int | None:
    with (
        suppress(OSError, HTTPException),
        closing(HTTPConnection(server, timeout=timeout_s)) as connection,
    ):
        connection.request("GET", path)
        return connection.getresponse().status
    return None


def network_variables(options: argparse.Namespace) -> dict[str, str]:
    """This host's address, and for several nodes its interface: Gloo would guess loopback."""
    if not options.address_variable:
        return {}
    address = own_address(options)
    variables = dict.fromkeys(options.address_variable, address)
    if options.nodes > 1 and (interface := interface_with(address)):
        variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return variables


def own_address(options: argparse.Namespace) -> str:
    """The IP address at which other hosts reach this one."""
    if given := os.environ.get("MIXFLEET_HOST_IP"):
        return given
    address = resolve(options.address)
    if options.peer and address != options.address and ip_address(address).is_loopback:
        # Debian gives a machine's own name to 127.0.1.1. Ask which address leads to the peer.
        peer = resolve(options.peer)
        family = socket.AF_INET6 if ":" in peer else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((peer, 1))  # sends nothing
            address = route.getsockname()[0]
    return address


def resolve(name: str) -> str:
    try:
        found = socket.getaddrinfo(name, None)
    except socket.gaierror:
        raise OSError(
            f"the host name {name!r} does not resolve. Give that host an 'address' in the fleet "
            "file, then plan and export again"
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def interface_with(address: str) -> str | None:
    """The network interface that has this IPv4 address."""
    if ip_address(address).is_loopback:
        return "lo"
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                packed = socket.inet_aton(address)
                request = struct.pack("16sH2x4s16x", name.encode(), socket.AF_INET, packed)
                if fcntl.ioctl(any_socket, SIOCGIFADDR, request)[20:24] == packed:
                    return name
    return None


def log(message: str) -> None:
    print(f"mixfleet: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
