"""One life of a replica that vLLM runs."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Never, Self

from mixfleet.executor.instance import OnLoaded
from mixfleet.executor.interface import ReplicaStatus
from mixfleet.executor.jobs import Job
from mixfleet.executor.vllm.client import BrokenError, Client, Gauges, RefusedError, Transfer
from mixfleet.executor.vllm.requests import body_of, starts_over
from mixfleet.executor.vllm.servers import Servers
from mixfleet.executor.watchdog import SILENCE_S, step_deadline_s
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.placement import Replica

POLL_S = 0.5
LOADING_DEADLINE_S = 3600.0  # it tells nothing of its progress, and compiling takes minutes


class VllmInstance:
    def __init__(self, fleet: Fleet, replica: Replica, servers: Servers) -> None:
        self.ready = asyncio.Event()
        self._replica, self._servers = replica, servers
        self._step_deadline_s = step_deadline_s(replica, fleet)
        self._client: Client
        self._failure: asyncio.Future[str] = asyncio.Future()
        self._tasks: dict[asyncio.Task[None], Job] = {}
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
            self._client = Client(await self._servers.start(key), key)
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
            for task, job in list(self._tasks.items()):
                task.cancel()
                job.interrupt(self._failure.result(), suspect)
            self._tasks.clear()

    async def reap(self) -> None:
        await self._servers.reap()
        if self.ready.is_set():  # before that, it holds no connection
            await self._client.close()

    def start(self, job: Job, transfer: Transfer | None = None) -> None:
        self._take(job, self._generate(job, transfer))

    def hand_off(self, job: Job, choose: Callable[[], Self | None]) -> None:
        self._take(job, self._prefill(job, choose))

    def status(self) -> ReplicaStatus:
        """vLLM's gauges are up to a poll old, so our own count of requests bounds them."""
        gauges, jobs = self._gauges, len(self._tasks)
        waiting = min(int(gauges.waiting), jobs)
        return ReplicaStatus(
            name=self._replica.name,
            state="ready" if self.up else "failed" if self._failure.done() else "loading",
            running=jobs - waiting,
            waiting=waiting,
            kv_tokens_in_use=round(gauges.kv_share * self._replica.limits.kv_tokens) * bool(jobs),
            steps=int(gauges.steps),
            preemptions=int(gauges.preemptions),
            workers=self._servers.workers,
            drafted_tokens=int(gauges.drafted_tokens),
            accepted_tokens=int(gauges.accepted_tokens),
            hand_offs=self._hand_offs,
            hand_off_s=self._hand_off_s,
            hand_off_failures=self._hand_off_failures,
        )

    def _take(self, job: Job, work: Coroutine[None, None, None]) -> None:
        def settle(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if isinstance(error, RefusedError):
                job.fail(str(error))
            elif error:  # the job stays, for `run` to interrupt
                self._fail(str(error) if isinstance(error, BrokenError) else repr(error))
                return
            self._tasks.pop(task, None)

        def abort() -> None:
            task.cancel()
            self._tasks.pop(task, None)

        task = asyncio.create_task(work)
        self._tasks[task] = job
        task.add_done_callback(settle)
        job.holdings.callback(abort)

    async def _generate(self, job: Job, transfer: Transfer | None) -> None:
        if await self._write(job, _known(job), transfer):
            return
        if job.resumable:
            await self._write(job, job.output, None)  # its penalties count from here
        elif job.outgrew:
            job.gain([], "length", None)  # it ends at the context limit that it had reached
        else:
            raise RefusedError(
                "This request lost its replica, and vLLM cannot go on from the middle of a grammar."
            )

    async def _write(self, job: Job, known: Sequence[int], transfer: Transfer | None) -> bool:
        """What follows `known`. False if that departs from the output that the job has already."""
        fresh = not transfer and not job.output  # else vLLM counts more than the prompt's hits
        body = body_of(job, known) | {"kv_transfer_params": transfer}
        position = len(known)
        async with aclosing(self._client.generate(body, job.sampling.logprobs or 0)) as outputs:
            async for output in outputs:
                self._stalled_s = 0
                ids, reason = output.ids, output.finish_reason
                old = job.output[position : position + len(ids)]
                position += len(ids)
                if old != ids[: len(old)]:
                    return False
                if reason or len(ids) > len(old):
                    cached_tokens = output.cached_tokens if fresh else None
                    job.gain(ids[len(old) :], reason, cached_tokens, output.logprobs[len(old) :])
        return True

    async def _prefill(self, job: Job, choose: Callable[[], Self | None]) -> None:
        transfer = await self._client.prefill(body_of(job, _known(job)))
        self._stalled_s, prefilled_s = 0, time.monotonic()

        def count() -> None:
            self._hand_offs += 1
            self._hand_off_s += time.monotonic() - prefilled_s

        if decoder := choose():
            job.on_output.append(count)
            decoder.start(job, transfer)
        else:  # vLLM frees the KV when its lease runs out
            self._hand_off_failures += 1
            job.unsplit = True
            job.interrupt("no decode replica is up", suspect=False)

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
        """`/health` says nothing of a frozen worker, or of another host that has fallen silent."""
        while True:
            for host, program in self._servers.programs:
                self._ailment = f"host {host} does not answer"
                while pid := await program.frozen():
                    self._ailment = f"process {pid} of vLLM on {host} is frozen"
                    await asyncio.sleep(POLL_S)
                self._unwell_s = 0
            await asyncio.sleep(POLL_S)

    async def _watch(self) -> str:
        """It counts its ticks, so that a pause of this process is not taken for vLLM's."""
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


def _known(job: Job) -> Sequence[int]:
    return () if starts_over(job) else job.output
