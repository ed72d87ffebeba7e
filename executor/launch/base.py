"""Where workers run. Drivers and the deployment know no more of it than this."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

from mixfleet.executor.checkpoints import Checkpoints
from mixfleet.executor.launch.auth_socket import FRAME_LENGTH
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan


class Process(Protocol):
    """A launched process. It ends with all that it started, at the latest when the front does."""

    @property
    def pid(self) -> int:
        """The process's id on its own host."""

    @property
    def log(self) -> str:
        """The file on its host that takes all that it prints."""

    def kill(self) -> None: ...

    async def wait(self) -> str:
        """Wait for it to end, or its host to go, and say how: "exited with status 1"."""


class Program(Process, Protocol):
    """A process that sends us no heartbeat, such as vLLM."""

    @property
    def last_words(self) -> str:
        """After `wait`, the end of what it printed. Nothing, if that was lost with its host."""

    async def frozen(self) -> int | None:
        """The pid of a stopped process among its own. It waits while the host is silent."""


class Worker(Process, Protocol):
    """A process of the native engine, with a socket to its driver."""

    def send(self, framed: bytes) -> None:
        """Queue a message. It never blocks, even if the worker has stopped reading."""

    async def receive(self) -> bytes | None:
        """Wait for the next message. None once the worker has gone."""


class Launcher(Protocol):
    """Starts processes on a fleet's hosts.

    Use it from one event loop at a time. Hosts and cards go by their names in the fleet.

    Those that a method takes must have been in a plan given to `find_cards`. If a host has gone
    since, the method raises MixfleetError, and `find_cards` takes it back once it has returned.
    """

    async def alive_hosts(self, fleet: Fleet) -> set[str]:
        """The hosts on which a process could start now."""

    async def find_cards(self, plan: Plan) -> Mapping[str, str]:
        """The torch device of each card in use. Raises InputError if any is absent or too full.

        The plan may hold only some replicas, while others run. Its own cards must be idle.
        """

    def selector(self, card: str) -> str:
        """What picks this card in CUDA_VISIBLE_DEVICES. It must be no CPU."""

    async def fetch(self, plan: Plan) -> Mapping[str, Checkpoints]:
        """Bring each host in use the files that it needs for this plan, and say where they are."""

    def address(self, host: str) -> str:
        """The IP address at which the front and the other hosts reach it."""

    async def free_port(self, host: str) -> int: ...

    async def meeting_place(self, replica: Replica) -> str:
        """A new place for its ranks to meet, as a torch.distributed URL."""

    async def start(self, card: str) -> Worker: ...

    async def run(
        self, host: str, name: str, command: Sequence[str], environment: Mapping[str, str]
    ) -> Program:
        """Start any program, with these variables on top of the host's. `name` names its log."""

    async def close(self) -> None:
        """End every process that it started."""


class ConnectedWorker:
    """A `Worker` made of any process and a socket to it."""

    def __init__(
        self, process: Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self.pid, self.log = process.pid, process.log

    @classmethod
    async def over(cls, connection: socket.socket, process: Process) -> Self:
        return cls(process, *await asyncio.open_connection(sock=connection))

    def send(self, framed: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed)

    async def receive(self) -> bytes | None:
        try:
            header = await self._reader.readexactly(FRAME_LENGTH.size)
            return await self._reader.readexactly(*FRAME_LENGTH.unpack(header))
        except (asyncio.IncompleteReadError, OSError):
            return None

    def kill(self) -> None:
        self._process.kill()
        self._writer.transport.abort()

    async def wait(self) -> str:
        return await self._process.wait()


def network_environment(interface: str) -> dict[str, str]:
    """Keeps a process's links to this interface. Without the "=", eth1 would also mean eth10."""
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
