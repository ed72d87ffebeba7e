"""One life of a replica that vLLM runs."""

import asyncio
import os
import re
import secrets
import shlex
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing
from typing import Never, Self

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.checkpoints import Checkpoints
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.engines.vllm.client import (
    FLAGS,
    BrokenError,
    Gauges,
    KvTransferParams,
    RefusedError,
    VllmClient,
)
from mixfleet.executor.engines.vllm.commands import (
    PROGRAM_VARIABLE,
    Ports,
    Site,
    VllmNode,
    command_for,
    nodes_of,
    url_of,
)
from mixfleet.executor.engines.vllm.requests import body_of, starts_over
from mixfleet.executor.engines.watchdog import SILENCE_S, step_deadline_s
from mixfleet.executor.launch.base import Launcher, Program
from mixfleet.executor.types import ReplicaStatus, WorkerStatus
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import Plan

FLAGS_VARIABLE = "MIXFLEET_VLLM_FLAGS"
_EXCEPTION = re.compile(r"\b(?:[\w.]*(?:Error|Exception)|error): \S.*")


def users_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))
    except ValueError as error:
        raise InputError(f"{FLAGS_VARIABLE} is not a list of shell words: {error}.") from None


class VllmProcesses:
    """One replica's `vllm serve` processes. `devices` are by card, and `checkpoints` by host."""

    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        launcher: Launcher,
        devices: Mapping[str, str],
        checkpoints: Mapping[str, Checkpoints],
    ) -> None:
        self._plan, self._launcher = plan, launcher
        self._devices, self._checkpoints = devices, checkpoints
        self._nodes = nodes_of(plan.fleet, replica)
        self._started: list[tuple[VllmNode, Program]] = []

    @property
    def workers(self) -> tuple[WorkerStatus, ...]:
        """For each card, the process that leads its node."""
        return tuple(
            WorkerStatus(card.id, process.pid, process.log)
            for node, process in self._started
            for card in node.cards
        )

    @property
    def programs(self) -> list[tuple[str, Program]]:
        """The processes, each with the name of its host."""
        return [(node.host.name, program) for node, program in self._started]

    async def start(self, key: str) -> str:
        """Start every node, and give the URL at which the replica will answer to this key."""
        head, ports = self._nodes[0].host.name, set[int]()
        while len(ports) < 3:
            ports.add(await self._launcher.free_port(head))
        address, chosen = self._launcher.address(head), Ports(*ports)
        for node in self._nodes:
            self._started.append((node, await self._start(node, address, chosen, key)))
        return url_of(address, chosen.http)

    async def first_exit(self) -> str:
        exits = [asyncio.create_task(_exit(*each)) for each in self.programs]
        try:
            return await next(asyncio.as_completed(exits))
        finally:
            for task in exits:
                task.cancel()

    def kill(self) -> None:
        for _, process in self._started:
            process.kill()

    async def reap(self) -> None:
        await asyncio.gather(*(process.wait() for _, process in self._started))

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
        )
        command = command_for(self._plan, node, site)
        own = dict.fromkeys(command.own_address, self._launcher.address(host))
        environment = {**command.environment, **own, "VLLM_API_KEY": key}
        program = os.environ.get(PROGRAM_VARIABLE) or "vllm"
        words = [program, *command.words, *FLAGS, *users_flags()]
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


POLL_S = 0.5
LOADING_DEADLINE_S = 3600.0  # it tells nothing of its progress, and compiling takes minutes


class VllmReplica:
    """vLLM's `ReplicaHandle`: passes requests to its server, and watches that."""

    def __init__(self, fleet: Fleet, replica: Replica, servers: VllmProcesses) -> None:
        self.ready = asyncio.Event()
        self._replica, self._servers = replica, servers
        self._step_deadline_s = step_deadline_s(replica, fleet)
        self._client: VllmClient
        self._failure: asyncio.Future[str] = asyncio.Future()
        self._tasks: dict[asyncio.Task[None], InflightRequest] = {}
        self._gauges = Gauges()
        self._silent_s = self._stalled_s = self._unwell_s = 0.0
        self._ailment = ""  # what the last look at its processes found, or is waiting for
        self._hand_offs = self._hand_off_failures = 0
        self._hand_off_s = 0.0

    @property
    def up(self) -> bool:
        return self.ready.is_set() and not self._failure.done()

    async def run(self, on_loaded: OnLoaded) -> str:
        key = secrets.token_urlsafe(32)
        watchers: list[asyncio.Future[str]] = []
        suspect = False
        try:
            self._client = VllmClient(await self._servers.start(key), key)
            causes = (
                self._servers.first_exit(),
                self._poll(on_loaded),
                self._look(),
                self._watch(),
            )
            watchers += map(asyncio.create_task, causes)
            await asyncio.wait([self._failure, *watchers], return_when=asyncio.FIRST_COMPLETED)
            self._fail(next(each for each in (self._failure, *watchers) if each.done()).result())
            suspect, exit = True, watchers[0]
            await asyncio.wait([exit], timeout=POLL_S)  # it says more than what came just before
            return (exit if exit.done() else self._failure).result()
        finally:
            self._fail("it was stopped")
            self._servers.kill()
            for watcher in watchers:
                watcher.cancel()
            for task, request in list(self._tasks.items()):
                task.cancel()
                request.interrupt(self._failure.result(), suspect)
            self._tasks.clear()

    async def reap(self) -> None:
        await self._servers.reap()
        if self.ready.is_set():  # before that, it holds no connection
            await self._client.close()

    def start(self, request: InflightRequest, transfer: KvTransferParams | None = None) -> None:
        self._take(request, self._generate(request, transfer))

    def hand_off(self, request: InflightRequest, choose: Callable[[], Self | None]) -> None:
        self._take(request, self._prefill(request, choose))

    def status(self) -> ReplicaStatus:
        """Its state now. vLLM's gauges are up to a poll old, so our own count bounds them."""
        gauges, requests = self._gauges, len(self._tasks)
        waiting = min(int(gauges.waiting), requests)
        return ReplicaStatus(
            name=self._replica.name,
            state="ready" if self.up else "failed" if self._failure.done() else "loading",
            running=requests - waiting,
            waiting=waiting,
            kv_tokens_in_use=round(gauges.kv_share * self._replica.limits.kv_tokens)
            if requests
            else 0,
            steps=int(gauges.steps),
            preemptions=int(gauges.preemptions),
            workers=self._servers.workers,
            drafted_tokens=int(gauges.drafted_tokens),
            accepted_tokens=int(gauges.accepted_tokens),
            hand_offs=self._hand_offs,
            hand_off_s=self._hand_off_s,
            hand_off_failures=self._hand_off_failures,
        )

    def _take(self, request: InflightRequest, work: Coroutine[None, None, None]) -> None:
        def settle(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if isinstance(error, RefusedError):
                request.fail(str(error))
            elif error:  # the request stays, for `run` to interrupt
                self._fail(str(error) if isinstance(error, BrokenError) else repr(error))
                return
            self._tasks.pop(task, None)

        def abort() -> None:
            task.cancel()
            self._tasks.pop(task, None)

        task = asyncio.create_task(work)
        self._tasks[task] = request
        task.add_done_callback(settle)
        request.holdings.callback(abort)

    async def _generate(self, request: InflightRequest, transfer: KvTransferParams | None) -> None:
        if await self._write(request, _known(request), transfer):
            return
        if request.resumable:
            await self._write(request, request.output, None)  # its penalties count from here
        elif request.outgrew:
            request.gain([], "length", None)  # it ends at the context limit that it had reached
        else:
            raise RefusedError(
                "This request lost its replica, and vLLM cannot go on from the middle of a grammar."
            )

    async def _write(
        self, request: InflightRequest, known: Sequence[int], transfer: KvTransferParams | None
    ) -> bool:
        """Generate what follows `known`. False if that departs from the output so far."""
        fresh = not transfer and not request.output  # else vLLM counts more than the prompt's hits
        body = body_of(request, known) | {"kv_transfer_params": transfer}
        position = len(known)
        async with aclosing(self._client.generate(body, request.sampling.logprobs or 0)) as outputs:
            async for output in outputs:
                self._stalled_s = 0
                ids, reason = output.ids, output.finish_reason
                old = request.output[position : position + len(ids)]
                position += len(ids)
                if old != ids[: len(old)]:
                    return False
                if reason or len(ids) > len(old):
                    cached_tokens = output.cached_tokens if fresh else None
                    request.gain(
                        ids[len(old) :], reason, cached_tokens, output.logprobs[len(old) :]
                    )
        return True

    async def _prefill(self, request: InflightRequest, choose: Callable[[], Self | None]) -> None:
        transfer = await self._client.prefill(body_of(request, _known(request)))
        self._stalled_s, prefilled_s = 0, time.monotonic()

        def count() -> None:
            self._hand_offs += 1
            self._hand_off_s += time.monotonic() - prefilled_s

        if decoder := choose():
            request.on_output.append(count)
            decoder.start(request, transfer)
        else:  # vLLM frees the KV when its lease runs out
            self._hand_off_failures += 1
            request.unsplit = True
            request.interrupt("no decode replica is up", suspect=False)

    async def _poll(self, on_loaded: OnLoaded) -> str:
        while not await self._client.healthy():
            await asyncio.sleep(POLL_S)
        for rank in self._replica.ranks:
            on_loaded(rank.id, 1.0)
        self._silent_s = 0
        self.ready.set()
        while await self._client.healthy():
            self._silent_s = 0
            before, self._gauges = self._gauges, await self._client.gauges() or self._gauges
            if (before.steps, before.kv_share) != (self._gauges.steps, self._gauges.kv_share):
                self._stalled_s = 0  # a long prompt takes many steps to give a token
            await asyncio.sleep(POLL_S)
        return "vLLM is no longer healthy"

    async def _look(self) -> Never:
        """Keep looking for a frozen worker or a silent host, of which `/health` says nothing."""
        while True:
            for host, program in self._servers.programs:
                self._ailment = f"host {host} does not answer"
                while pid := await program.frozen():
                    self._ailment = f"process {pid} of vLLM on {host} is frozen"
                    await asyncio.sleep(POLL_S)
                self._unwell_s = 0
            await asyncio.sleep(POLL_S)

    async def _watch(self) -> str:
        """Wait for a deadline to pass.

        Counting ticks keeps our own pauses from looking like vLLM's.
        """
        while True:
            await asyncio.sleep(POLL_S)
            self._unwell_s += POLL_S
            self._silent_s += POLL_S
            self._stalled_s = self._stalled_s + POLL_S if self._tasks else 0
            limit_s = SILENCE_S if self.ready.is_set() else LOADING_DEADLINE_S
            if self._unwell_s > SILENCE_S:
                return self._ailment
            if self._silent_s > limit_s:
                return f"vLLM has not answered for {limit_s:.0f} s"
            if self._stalled_s > self._step_deadline_s:
                return f"vLLM has finished no step for {self._step_deadline_s:.0f} s"

    def _fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)


def _known(request: InflightRequest) -> Sequence[int]:
    return () if starts_over(request) else request.output
