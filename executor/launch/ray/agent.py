"""Our one Ray actor on each host. It does for a launcher what that would do on its own machine."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from importlib.metadata import version

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import unblocked
from mixfleet.executor.checkpoints import Checkpoints, HostFiles, fetch_host_files
from mixfleet.executor.launch import auth_socket
from mixfleet.executor.launch.auth_socket import Address, AuthenticatedListener, enter
from mixfleet.executor.launch.local import Machine, free_port
from mixfleet.executor.launch.process import Child
from mixfleet.executor.launch.ray.interfaces import choose_interface
from mixfleet.hardware_profiles.fleet import Card, Host
from mixfleet.planner.plan.placement import Rank

Started = tuple[int, str]  # a process's pid and log


class Agent:
    """Starts processes on its host. They die with it, and Ray ends it when the front goes."""

    def __init__(self, node_address: str, secret: bytes) -> None:
        self._node_address, self._secret = node_address, secret
        self._doors: dict[int, tuple[AuthenticatedListener, Future[socket.socket]]] = {}
        self._children: dict[int, Child] = {}

    async def open(self, host: Host, front_version: str) -> Address:
        """Set up, before any other call. Gives a port on the host's interface for others to try."""
        if (own_version := version("mixfleet")) != front_version:
            raise InputError(f"It has mixfleet {own_version}, and the front has {front_version}.")
        self._interface = choose_interface(host, self._node_address)
        self._machine = Machine(self._interface.name)
        return AuthenticatedListener(self._interface.address, self._secret, lambda _: None).address

    async def reach(self, name: str, address: Address) -> None:
        try:
            (await unblocked(lambda: enter(address, self._secret))).close()
        except OSError as error:
            raise MixfleetError(
                f"It cannot reach host {name} at {address[0]}, port {address[1]}: {error}. "
                "Check the firewall, and each host's 'interface' in the fleet file."
            ) from error

    async def find_cards(self, ranks: Mapping[Card, Rank], fleet: set[str]) -> dict[str, str]:
        return await self._machine.find_cards(ranks, fleet)

    async def selectors(self) -> dict[str, str]:
        return {card: device.selector for card, device in self._machine.devices.items()}

    async def fetch(self, share: HostFiles) -> Checkpoints:
        return await unblocked(lambda: fetch_host_files(share))

    async def free_port(self) -> int:
        return free_port(self._interface.address)

    async def open_door(self) -> Address:
        """Open a port for the front to connect to once, on Ray's network, which the front is in."""
        entered: Future[socket.socket] = Future()
        door = AuthenticatedListener(
            self._node_address, self._secret, lambda c: entered.set_result(_taken(c))
        )
        self._doors[door.address[1]] = door, entered
        asyncio.get_running_loop().call_later(2 * auth_socket.PATIENCE_S, door.close)
        return door.address

    async def start_worker(self, card: str, port: int) -> Started:
        """Start a worker on the connection that came to this port, so that it needs none itself."""
        door, entered = self._doors.pop(port)
        try:
            with await asyncio.wait_for(
                asyncio.wrap_future(entered), auth_socket.PATIENCE_S
            ) as theirs:
                return self._keep(self._machine.start_worker(card, theirs, tethered=True))
        finally:
            door.close()

    async def run(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> Started:
        return self._keep(self._machine.run(name, command, variables))

    async def kill(self, pid: int) -> None:
        if child := self._children.get(pid):
            child.kill()

    async def wait(self, pid: int) -> tuple[str, str]:
        """Wait for a process, once. Gives how it ended, and the end of its log."""
        child = self._children[pid]
        try:
            return await child.wait(), child.last_words
        finally:
            del self._children[pid]

    async def frozen(self, pid: int) -> int | None:
        return await child.frozen() if (child := self._children.get(pid)) else None

    async def close(self) -> None:
        await self._machine.close()

    def _keep(self, child: Child) -> Started:
        self._children[child.pid] = child
        return child.pid, child.log


def _taken(connection: socket.socket) -> socket.socket:
    """The same connection, which its listener can no longer close."""
    return socket.socket(fileno=connection.detach())
