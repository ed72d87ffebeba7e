"""The `vllm serve` processes that `mixfleet serve` starts for one replica."""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Never

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.checkpoints import Checkpoints
from mixfleet.executor.engines.vllm import KEY_VARIABLE
from mixfleet.executor.engines.vllm.client import BrokenError, VllmClient
from mixfleet.executor.engines.vllm.commands import (
    PROGRAM_VARIABLE,
    Ports,
    Site,
    VllmNode,
    command_for,
    nodes_of,
    url_of,
)
from mixfleet.executor.engines.vllm.replica import POLL_S, first_of
from mixfleet.executor.engines.watchdog import SILENCE_S
from mixfleet.executor.launch.base import Launcher, Program
from mixfleet.executor.types import WorkerStatus
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan

FLAGS_VARIABLE = "MIXFLEET_VLLM_FLAGS"
LOADING_DEADLINE_S = 3600.0  # it tells nothing of its progress, and compiling takes minutes
_EXCEPTION = re.compile(r"\b(?:[\w.]*(?:Error|Exception)|error): \S.*")


def users_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))
    except ValueError as error:
        raise InputError(f"{FLAGS_VARIABLE} is not a list of shell words: {error}.") from None


class VllmProcesses:
    """A `VllmServer` of our own processes. `devices` are by card, and `checkpoints` by host."""

    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        launcher: Launcher,
        devices: Mapping[str, str],
        checkpoints: Mapping[str, Checkpoints],
        parser_flags: Sequence[str],
    ) -> None:
        self._plan, self._launcher, self._parser_flags = plan, launcher, parser_flags
        self._devices, self._checkpoints = devices, checkpoints
        self._nodes = nodes_of(plan.fleet, replica)
        self._started: list[tuple[VllmNode, Program]] = []
        self._unwell_s = 0.0
        self._ailment = ""  # what the last look at the processes found, or is waiting for

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """For each card, the process that leads its node."""
        return tuple(
            WorkerStatus(card.id, process.pid, process.log)
            for node, process in self._started
            for card in node.cards
        )

    async def start(self) -> VllmClient:
        head, ports = self._nodes[0].host.name, set[int]()
        while len(ports) < 3:
            ports.add(await self._launcher.free_port(head))
        address, chosen = self._launcher.address(head), Ports(*ports)
        key = secrets.token_urlsafe(32)
        for node in self._nodes:
            self._started.append((node, await self._start(node, address, chosen, key)))
        return VllmClient(url_of(address, chosen.http), key)

    async def until_ready(self, client: VllmClient, on_delay: Callable[[str], None]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(LOADING_DEADLINE_S):
                while True:
                    with suppress(BrokenError):
                        return await client.check_health()
                    await asyncio.sleep(POLL_S)
        raise BrokenError(f"vLLM has not answered for {LOADING_DEADLINE_S:.0f} s")

    async def watch(self) -> str:
        """Wait for an exit, a frozen worker or a silent host, of which /health says nothing."""
        return await first_of(self._first_exit(), self._look(), self._time_ailment())

    async def explain(self, failure: str) -> str:
        """An exit that follows at once says more than the broken connection before it."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._first_exit(), POLL_S)
        return failure

    def kill(self) -> None:
        for _, process in self._started:
            process.kill()

    async def reap(self) -> None:
        await asyncio.gather(*(process.wait() for _, process in self._started))

    async def _first_exit(self) -> str:
        return await first_of(*(_exit(node.host.name, program) for node, program in self._started))

    async def _look(self) -> Never:
        while True:
            for node, program in self._started:
                self._ailment = f"host {node.host.name} does not answer"
                while pid := await program.frozen():
                    self._ailment = f"process {pid} of vLLM on {node.host.name} is frozen"
                    await asyncio.sleep(POLL_S)
                self._unwell_s = 0
            await asyncio.sleep(POLL_S)

    async def _time_ailment(self) -> str:
        while self._unwell_s <= SILENCE_S:
            await asyncio.sleep(POLL_S)
            self._unwell_s += POLL_S
        return self._ailment

    async def _start(self, node: VllmNode, head: str, ports: Ports, key: str) -> Program:
        host, files = node.host.name, self._checkpoints[node.host.name]
        devices = [] if node.on_cpu else [self._devices[card.id] for card in node.cards]
        site = Site(
            listen=head,
            head=head,
            ports=ports,
            devices=devices,
            model=files.model,
            draft=files.draft,
            parser_flags=self._parser_flags,
        )
        command = command_for(self._plan, node, site)
        own = dict.fromkeys(command.own_address, self._launcher.address(host))
        environment = {**command.environment, **own, KEY_VARIABLE: key}
        program = os.environ.get(PROGRAM_VARIABLE) or "vllm"
        words = [program, *command.words, *users_flags()]
        try:
            return await self._launcher.run(host, f"vllm-{node.cards[0].id}", words, environment)
        except MixfleetError as error:
            raise MixfleetError(
                f"{str(error).rstrip('.')}. Each host needs vLLM on its PATH, "
                f"or at the path in {PROGRAM_VARIABLE}."
            ) from error


async def _exit(host: str, program: Program) -> str:
    how = await program.wait()
    said = f" ({cause})" if (cause := _first_exception(program.last_words)) else ""
    return f"vLLM on {host} {how}{said}. Its log is {program.log}"


def _first_exception(text: str) -> str | None:
    """The first exception in a log. Later ones only say that the process before has failed."""
    found = (_EXCEPTION.search(line) for line in text.splitlines() if " WARNING " not in line)
    return next((match[0][:400] for match in found if match), None)
