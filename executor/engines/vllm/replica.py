"""One life of a replica that vLLM runs, whoever started its server."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from functools import partial
from typing import Never, Protocol, Self

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.forwarding import ForwardedRequest
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.engines.vllm.client import (
    COMPLETIONS_ROUTE,
    BrokenError,
    Gauges,
    InvalidRequestError,
    KvTransferParams,
    OverloadedError,
    RefusedError,
    RequestFailedError,
    UnreachableError,
    VllmClient,
)
from mixfleet.executor.engines.vllm.forwarded import CHAT_ROUTE, chat_body, outputs_of
from mixfleet.executor.engines.vllm.requests import body_of, starts_over
from mixfleet.executor.engines.watchdog import SILENCE_S, step_deadline_s
from mixfleet.executor.types import Logprobs, ReplicaStatus, WorkerStatus
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.plan.placement import Replica

log = logging.getLogger(__name__)

POLL_S = 0.5
PROBE_AFTER_S = 10.0  # with no sign of a step, before vLLM is asked to show one
_TOO_LONG = re.compile("maximum (context|model) length")
_SILENT = f"vLLM has not answered for {SILENCE_S:.0f} s"


class VllmServer(Protocol):
    """What stands behind a replica's URL: our own processes, or someone else's."""

    @property
    def workers(self) -> tuple[WorkerStatus, ...]: ...

    async def start(self) -> VllmClient:
        """Start whatever is ours to start, and give a client for it."""

    async def until_ready(self, client: VllmClient, on_delay: Callable[[str], None]) -> None:
        """Wait until it can serve, and say what is amiss meanwhile. BrokenError gives up."""

    async def watch(self) -> str:
        """Wait for a failure that does not show over HTTP, and describe it."""

    async def explain(self, failure: str) -> str:
        """Add to the description of a failure what is known from this side."""

    def kill(self) -> None: ...

    async def reap(self) -> None:
        """Wait until what `kill` ended has gone."""


class VllmReplica:
    """vLLM's `ReplicaHandle`: passes requests to its server, and watches that.

    The server has failed if it breaks a connection, is silent for seconds, or ends no step for a
    minute or more. A queue is no failure: a step counts even if it was for another client.
    """

    def __init__(self, fleet: Fleet, replica: Replica, server: VllmServer) -> None:
        self.ready = asyncio.Event()
        self._replica, self._server = replica, server
        self._step_deadline_s = step_deadline_s(replica, fleet)
        self._client: VllmClient
        self._started = False
        self._failure: asyncio.Future[str] = asyncio.Future()
        self._delay: str | None = None  # why it is not ready yet
        self._tasks: dict[InflightRequest, asyncio.Task[None]] = {}
        self._unsent: set[InflightRequest] = set()  # so far, they cannot have harmed the server
        self._unanswered: set[InflightRequest] = set()
        self._gauges = self._first_gauges = Gauges()
        self._others_running = self._others_waiting = 0
        self._silent_s = self._stalled_s = 0.0
        self._transfers: set[InflightRequest] = set()  # whose KV may still be read from here
        self._hand_offs = self._hand_off_failures = 0
        self._hand_off_s = 0.0
        self._hand_off_error: str | None = None

    @property
    def up(self) -> bool:
        return self.ready.is_set() and not self._failure.done()

    async def run(self, on_loaded: OnLoaded) -> str:
        suspect = False
        try:
            self._client, self._started = await self._server.start(), True
            self._fail(await first_of(self._server.watch(), self._serve(on_loaded)))
            suspect = True
            return await self._server.explain(self._failure.result())
        finally:
            self._fail("it was stopped")
            self._server.kill()
            reason = self._failure.result()
            for request in list(self._tasks):
                request.interrupt(reason, suspect and request not in self._unsent)
            for request in list(self._transfers):
                self._give_up_transfer(request, f"its prefill replica failed: {reason}")

    async def reap(self) -> None:
        await self._server.reap()
        if self._started:
            await self._client.close()

    def start(self, request: InflightRequest) -> None:
        self._take(request, self._generate(request, None))

    def hand_off(self, request: InflightRequest, choose: Callable[[], Self | None]) -> None:
        self._take(request, self._prefill(request, choose))

    async def score(self, tokens: Sequence[int], alternatives: int) -> Sequence[Logprobs]:
        try:
            return await self._client.score(tokens, alternatives)
        except (RefusedError, OverloadedError, BrokenError) as error:
            raise MixfleetError(
                f"Replica {self._replica.name} could not score a text: {error}."
            ) from error

    def status(self) -> ReplicaStatus:
        """Its state now. vLLM's gauges are up to a poll old, so our own count bounds them."""
        now, first, requests = self._gauges, self._first_gauges, len(self._tasks)
        waiting = min(int(now.waiting) - self._others_waiting, requests)
        busy = requests or self._others_running
        connector_hits = int(now.connector_hit_tokens - first.connector_hit_tokens)
        return ReplicaStatus(
            name=self._replica.name,
            state="ready" if self.up else "failed" if self._failure.done() else "loading",
            running=requests - waiting,
            waiting=waiting,
            kv_tokens_in_use=round(now.kv_share * self._replica.limits.kv_tokens) if busy else 0,
            steps=int(now.steps - first.steps),
            preemptions=int(now.preemptions - first.preemptions),
            workers=self._server.workers,
            error=self._delay,
            others_running=self._others_running,
            others_waiting=self._others_waiting,
            hand_off_error=self._hand_off_error,
            drafted_tokens=int(now.drafted_tokens - first.drafted_tokens),
            accepted_tokens=int(now.accepted_tokens - first.accepted_tokens),
            host_hit_tokens=connector_hits if self._replica.host_kv_tokens else 0,
            hand_offs=self._hand_offs,
            hand_off_s=self._hand_off_s,
            hand_off_failures=self._hand_off_failures,
        )

    # Requests

    def _take(self, request: InflightRequest, work: Coroutine[None, None, None]) -> None:
        def settle(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if isinstance(error, InvalidRequestError) and isinstance(request, ForwardedRequest):
                _refuse(request, f"{str(error).rstrip('.')}.")
            elif isinstance(error, RefusedError):
                request.fail(str(error))
            elif isinstance(error, OverloadedError):  # it stays until then, and counts as load
                retry = task.get_loop().call_later(POLL_S, request.interrupt, str(error), False)
                request.holdings.callback(retry.cancel)
                return
            elif error:  # the request stays, for `run` to interrupt
                self._fail(str(error) if isinstance(error, BrokenError) else repr(error))
                return
            forget()

        def forget() -> None:
            if self._tasks.get(request) is task:  # and not a later visit of the same request
                del self._tasks[request]
                self._unsent.discard(request)
                self._unanswered.discard(request)
                task.cancel()

        task = self._tasks[request] = asyncio.create_task(work)
        self._unsent.add(request)
        self._unanswered.add(request)
        task.add_done_callback(settle)
        request.holdings.callback(forget)

    async def _generate(self, request: InflightRequest, transfer: KvTransferParams | None) -> None:
        if isinstance(request, ForwardedRequest):
            await self._forward(request, transfer)
            return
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
        # Otherwise vLLM's count of cached tokens is of more than the prompt's prefix hits.
        fresh = not request.output and (not transfer or "remote_prefill_cached_tokens" in transfer)
        body = body_of(request, known) | {"kv_transfer_params": transfer}
        position, on_sent = len(known), partial(self._unsent.discard, request)
        outputs = self._client.generate(body, request.sampling.logprobs or 0, on_sent)
        async with aclosing(outputs):
            async for output in outputs:
                self._silent_s = self._stalled_s = 0
                self._unanswered.discard(request)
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

    async def _forward(self, request: ForwardedRequest, transfer: KvTransferParams | None) -> None:
        on_sent = partial(self._unsent.discard, request)
        async with aclosing(outputs_of(self._client, request, transfer, on_sent)) as outputs:
            async for output in outputs:
                self._silent_s = self._stalled_s = 0
                self._unanswered.discard(request)
                request.add(output)

    # KV transfers. They are counted on the prefill replica.

    async def _prefill(self, request: InflightRequest, choose: Callable[[], Self | None]) -> None:
        on_sent = partial(self._unsent.discard, request)
        if isinstance(request, ForwardedRequest):
            route, body = CHAT_ROUTE, chat_body(request)
        else:
            route, body = COMPLETIONS_ROUTE, body_of(request, _known(request))
        transfer = await self._client.prefill(route, body, on_sent)
        self._silent_s = self._stalled_s = 0
        prefilled_s = time.monotonic()

        def arrived() -> None:
            self._transfers.remove(request)
            self._hand_offs += 1
            self._hand_off_s += time.monotonic() - prefilled_s
            self._hand_off_error = None

        def left() -> None:
            if not request.ended:
                self._count_failure(request, "its decode replica failed, or was full")
            self._transfers.discard(request)

        self._transfers.add(request)
        request.on_output.append(arrived)
        request.holdings.callback(left)
        if not transfer:
            self._give_up_transfer(request, "vLLM kept no KV cache, as if it had no KV connector")
        elif decoder := choose():
            decoder._take(request, decoder._decode(request, transfer, self))
        else:  # vLLM frees the KV when its lease runs out
            self._give_up_transfer(request, "no decode replica is up")

    async def _decode(
        self, request: InflightRequest, transfer: KvTransferParams, source: "VllmReplica"
    ) -> None:
        """Go on from a prefill replica's KV cache.

        A first token proves that it arrived, because under `kv_load_failure_policy=fail` vLLM ends
        the request with an error otherwise. Under `recompute`, no reply tells the two apart.
        """
        try:
            await self._generate(request, transfer)
        except RequestFailedError:
            if request not in source._transfers:
                raise
            cause = f"{self._replica.name} could not load the KV cache. Its vLLM's log says why"
            source._give_up_transfer(request, cause)

    def _give_up_transfer(self, request: InflightRequest, cause: str) -> None:
        """Have one replica run both phases."""
        self._count_failure(request, cause)
        request.unsplit = True
        request.interrupt(cause, suspect=False)

    def _count_failure(self, request: InflightRequest, cause: str) -> None:
        if request in self._transfers:
            self._transfers.remove(request)
            if not self._hand_off_failures:
                log.warning("A KV transfer from replica %s failed: %s.", self._replica.name, cause)
            self._hand_off_failures += 1
            self._hand_off_error = cause

    # The server's health

    async def _serve(self, on_loaded: OnLoaded) -> str:
        """Wait until it is ready, and then until it fails."""
        try:
            await self._server.until_ready(self._client, self._note_delay)
            async with asyncio.timeout(SILENCE_S):
                # Its counters may hold what it did before, and we would add that up twice.
                self._gauges = self._first_gauges = await self._client.gauges()
            for rank in self._replica.ranks:
                on_loaded(rank.id, 1.0)
            self._delay = None
            self.ready.set()
            return await first_of(self._failed(), self._poll(), self._probe(), self._time_out())
        except TimeoutError:
            return _SILENT
        except BrokenError as error:
            return str(error)

    def _note_delay(self, delay: str) -> None:
        if delay != self._delay:
            log.warning("%s", delay)
        self._delay = delay

    async def _failed(self) -> str:
        return await asyncio.shield(self._failure)

    async def _poll(self) -> Never:
        while True:
            try:
                await self._client.check_health()
                self._silent_s = 0
                await self._read_gauges()
            except UnreachableError:
                if not self._tasks:  # else their connections tell whether it was a passing fault
                    raise
            await asyncio.sleep(POLL_S)

    async def _read_gauges(self) -> None:
        before, ours, unanswered = self._gauges, len(self._tasks), len(self._unanswered)
        self._gauges = now = await self._client.gauges()
        if (before.steps, before.kv_share) != (now.steps, now.kv_share):
            self._stalled_s = 0  # a long prompt gives no token for many steps, but takes pages
        # What came or went while we asked is taken for ours.
        others = max(int(now.running + now.waiting) - max(ours, len(self._tasks)), 0)
        waiting = int(now.waiting) - max(unanswered, len(self._unanswered))
        self._others_waiting = min(max(waiting, 0), others)
        self._others_running = others - self._others_waiting

    async def _probe(self) -> Never:
        while True:
            await asyncio.sleep(POLL_S)
            if self._stalled_s >= PROBE_AFTER_S:
                await self._client.check_step(self._step_deadline_s)
                self._stalled_s = 0

    async def _time_out(self) -> str:
        """Wait for a deadline to pass.

        Counting ticks keeps our own pauses from looking like vLLM's.
        """
        while True:
            await asyncio.sleep(POLL_S)
            self._silent_s += POLL_S
            self._stalled_s += POLL_S
            if self._silent_s > SILENCE_S:
                return _SILENT
            if self._stalled_s > self._step_deadline_s:
                return f"vLLM has finished no step for {self._step_deadline_s:.0f} s"

    def _fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)


async def first_of(*causes: Coroutine[None, None, str]) -> str:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [*map(asyncio.create_task, causes)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()


def _refuse(request: ForwardedRequest, reason: str) -> None:
    if _TOO_LONG.search(reason):
        request.find_too_long(reason)
    else:
        request.fail(reason, bad_input=True)


def _known(request: InflightRequest) -> Sequence[int]:
    return () if starts_over(request) else request.output
