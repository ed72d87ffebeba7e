"""The default launcher: every host's cards are taken to be on this machine, as child processes.

A driver reaches each worker by a socket pair and ranks meet in a file, so the only ports are
those of gloo, NCCL and KV transfers, which are kept to loopback.
"""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from urllib.parse import quote

import psutil

from mixfleet.common.errors import InputError
from mixfleet.common.threads import unblocked
from mixfleet.executor.checkpoints import Checkpoints, fetch_host_files, files_by_host
from mixfleet.executor.launch.base import ConnectedWorker, Program, Worker, network_environment
from mixfleet.executor.launch.devices import (
    Device,
    list_devices,
    match_cards,
    physical_cores,
    require_host_memory,
    require_memory,
)
from mixfleet.executor.launch.process import Child
from mixfleet.hardware_profiles.fleet import Card, Fleet
from mixfleet.hardware_profiles.instruction_sets import instruction_environment
from mixfleet.planner.plan.placement import Rank, Replica
from mixfleet.planner.plan.schema import Plan

LOG_VARIABLE = "MIXFLEET_LOG_DIR"
WORKER = (sys.executable, "-P", "-m", "mixfleet.executor.engines.native.worker")
# How long a thread spins for another before it sleeps, in each of a step's hundreds of waits. On
# cores of its own it had best stay awake. On shared ones the other may be waiting for its core.
OWN_CORE_SPINS, SHARED_CORE_SPINS = 100_000, 5_000


def card_environment(card: Card, cards_on_machine: int) -> dict[str, str]:
    """The variables for a process that computes as this card.

    By default, the cards get equal shares of the cores.
    """
    threads = card.threads or len(card.cores) or max(physical_cores() // cards_on_machine, 1)
    pools = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    if card.type.device != "cpu":
        return pools
    defaults = {
        "GOMP_SPINCOUNT": str(OWN_CORE_SPINS if card.cores else SHARED_CORE_SPINS),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # weights are read faster from huge pages
    }
    tuning = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {**pools, **tuning, **instruction_environment(card.instructions)}


class Machine:
    """The cards of the machine that this process runs on, and the processes started on them."""

    def __init__(self, interface: str) -> None:
        """Prepare to start processes that send their tensors by this network `interface`."""
        self._networking = network_environment(interface)
        self._cards: dict[str, Card] = {}
        self.devices: dict[str, Device] = {}
        self._children: list[Child] = []
        self._matching = asyncio.Lock()

    async def find_cards(self, ranks: Mapping[Card, Rank], fleet: set[str]) -> dict[str, str]:
        """The torch device of each card. The `fleet`'s other cards keep those they were given."""
        on_cpu = [rank for card, rank in ranks.items() if card.type.device == "cpu"]
        ids = [card.id for card in ranks]
        async with self._matching:
            others = {id: held for id, held in self.devices.items() if id in fleet - set(ids)}
            taken = [device.index for device in others.values()]
            present = await list_devices(taken) if len(on_cpu) < len(ranks) else []
            devices = match_cards(list(ranks), present)
            self.devices = others | devices
        for card, rank in ranks.items():
            if card.id in devices:
                require_memory([rank], devices[card.id].free_bytes)
        free_bytes = psutil.virtual_memory().available
        require_memory(on_cpu, free_bytes)
        free_bytes -= sum(rank.memory.used_bytes for rank in on_cpu)
        require_host_memory(list(ranks.values()), free_bytes)
        self._cards |= {card.id: card for card in ranks}
        return {id: devices[id].torch_name if id in devices else "cpu" for id in ids}

    def start_worker(self, card_id: str, connection: socket.socket, *, tethered: bool) -> Child:
        """Start a worker that takes its orders from the connection, and ends when that does."""
        card, descriptor = self._cards[card_id], connection.fileno()
        environment = card_environment(card, len(self._cards)) | self._networking
        command = [*WORKER, *map(str, (descriptor, *card.cores))]
        return self._keep(
            Child(command, environment, self._log(card_id), [descriptor], tethered=tethered)
        )

    def run(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> Child:
        return self._keep(Child(command, {**self._networking, **environment}, self._log(name)))

    async def close(self) -> None:
        for child in self._children:
            child.kill()
        await asyncio.gather(*(child.wait() for child in self._children))

    @cached_property
    def logs(self) -> Path:
        """A new folder for each run, which outlasts it. A restarted rank adds to its old log."""
        parent = os.environ.get(LOG_VARIABLE) or None
        try:
            if parent:
                Path(parent).mkdir(parents=True, exist_ok=True)
            return Path(mkdtemp(prefix=time.strftime("mixfleet-%Y%m%d-%H%M%S-"), dir=parent))
        except OSError as error:
            raise InputError(
                f"Cannot make a folder for logs: {error}. Set {LOG_VARIABLE}."
            ) from error

    def _log(self, name: str) -> Path:
        return self.logs / f"{quote(name).replace('/', '.')}.log"

    def _keep(self, child: Child) -> Child:
        self._children = [*(other for other in self._children if not other.ended), child]
        return child


def free_port(address: str) -> int:
    """Find a free port. It is left in TIME_WAIT, so for a minute nothing gets it by chance."""
    with socket.create_server((address, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((address, port)):
            listener.accept()[0].close()
    return port


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class LocalLauncher:
    """The `Launcher` for one machine."""

    def __init__(self) -> None:
        self._machine = Machine(LOOPBACK)
        self._folder = TemporaryDirectory(prefix="mixfleet-")
        self._meetings = count()
        self._known: set[str] = set()  # the cards of all the models that share the machine

    async def alive_hosts(self, fleet: Fleet) -> set[str]:
        return set(fleet.hosts_by_name)

    async def find_cards(self, plan: Plan) -> Mapping[str, str]:
        cards = plan.fleet.cards
        ranks = {cards[rank.id]: rank for replica in plan.replicas for rank in replica.ranks}
        self._known |= cards.keys() if plan.name else set()
        return await self._machine.find_cards(ranks, self._known | cards.keys())

    def selector(self, card: str) -> str:
        return self._machine.devices[card].selector

    async def fetch(self, plan: Plan) -> Mapping[str, Checkpoints]:
        shares = files_by_host(plan)
        return await unblocked(lambda: {host: fetch_host_files(shares[host]) for host in shares})

    def address(self, host: str) -> str:
        return "127.0.0.1"

    async def free_port(self, host: str) -> int:
        return free_port(self.address(host))

    async def meeting_place(self, replica: Replica) -> str:
        return f"file://{Path(self._folder.name, str(next(self._meetings)))}"

    async def start(self, card: str) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            child = self._machine.start_worker(card, theirs, tethered=False)
        return await ConnectedWorker.over(ours, child)

    async def run(
        self, host: str, name: str, command: Sequence[str], environment: Mapping[str, str]
    ) -> Program:
        return self._machine.run(name, command, environment)

    async def close(self) -> None:
        try:
            await self._machine.close()
        finally:
            self._folder.cleanup()
