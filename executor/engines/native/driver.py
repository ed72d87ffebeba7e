"""One replica's driver: it feeds the scheduler's steps to the workers, and their tokens back."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count

from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.native import messages
from mixfleet.executor.engines.native.meter import Meter
from mixfleet.executor.engines.native.scheduled import ScheduledRequest, Shipment
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.native.speculation.proposer import proposer_for
from mixfleet.executor.engines.native.worker_group import Outcome, WorkerGroup
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.types import NOT_FINITE, ReplicaStatus
from mixfleet.planner.cost.offload import HostCopyCost
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.host_tier import KvCopy
from mixfleet.planner.scheduling.kv_pages import pages_for
from mixfleet.planner.scheduling.request import Request, Step, Work
from mixfleet.planner.scheduling.scheduler import Scheduler


class Driver:
    """Runs one replica's scheduler, and either end of its KV transfers."""

    def __init__(
        self, plan: Plan, replica: Replica, workers: WorkerGroup, corpus: Corpus | None
    ) -> None:
        self.replica, self.workers = replica, workers
        self.error: str | None = None
        self.architecture = plan.model.architecture
        draft = plan.draft_model.architecture if plan.draft_model else None
        cost = ReplicaCost(plan.fleet, self.architecture, plan.engine, replica, draft)
        self._scheduler = Scheduler(
            replica.limits,
            ahead=workers.ahead,
            side=SidePools.of_replica(self.architecture, replica),
            host_tokens=replica.host_kv_tokens,
            worth_loading=HostCopyCost(plan.fleet, plan.engine, replica, cost).beats_computing
            if replica.host_kv_tokens
            else None,
        )
        self.meter = Meter(cost)
        self._proposer = replica.speculation and proposer_for(
            replica.speculation, self._scheduler, cost, plan.workload, corpus
        )
        self._in_flight: deque[tuple[Step, int]] = deque()  # each with its depth of drafts
        self._scheduled: dict[int, ScheduledRequest] = {}  # by request
        self._hand_offs: dict[int, ScheduledRequest] = {}  # by number
        self._copies: dict[int, KvCopy] = {}  # that the workers are making
        self._ids = count()
        self._cache_epoch = 0

    @property
    def ready(self) -> asyncio.Event:
        return self.workers.ready

    @property
    def up(self) -> bool:
        return self.workers.ready.is_set() and self.error is None

    def status(self) -> ReplicaStatus:
        scheduler, busy_s = self._scheduler, dict(self.workers.busy_s)
        return ReplicaStatus(
            name=self.replica.name,
            state="ready" if self.up else "failed" if self.error else "loading",
            running=scheduler.running,
            waiting=scheduler.waiting,
            kv_tokens_in_use=scheduler.kv_tokens_in_use,
            preemptions=scheduler.preemptions,
            host_hit_tokens=scheduler.host_hit_tokens,
            workers=self.workers.workers,
            error=self.error,
            busy_s=busy_s,
            measured_step_s=sum(busy_s[stage.cards[0].id] for stage in self.replica.stages),
            **vars(self.meter.read()),
        )

    async def run(self, on_loaded: OnLoaded) -> str:
        suspects: set[int] = set()
        try:
            self.error = await self.workers.run(on_loaded, self._hear)
            suspects = {work.request.id for step, _ in self._in_flight for work in step.work}
            return self.error
        finally:
            self.error = self.error or "it was stopped"
            for scheduled in list(self._scheduled.values()):
                scheduled.suspect = scheduled.request.id in suspects
                if scheduled.on_change:  # the KV transfer has two ends to settle
                    scheduled.changed()
                else:
                    scheduled.inflight.interrupt(self.error, scheduled.suspect)
                self.close(scheduled)

    async def reap(self) -> None:
        await self.workers.reap()

    def start(self, inflight: InflightRequest) -> None:
        self._open(inflight, self._scheduler.add)

    def prefill(self, inflight: InflightRequest, on_change: Callable[[], None]) -> ScheduledRequest:
        """Run a request up to its first token, and then keep its pages until `close`."""
        return self._open(inflight, partial(self._scheduler.add, hand_off=True), on_change)

    def ship(self, scheduled: ScheduledRequest, hand_off: int, shipment: Shipment) -> None:
        """Send the KV that has been computed so far, and the rest as it comes."""
        scheduled.hand_off, scheduled.shipment = hand_off, shipment
        self._hand_offs[hand_off] = scheduled
        self._ship_what_is_new(scheduled, shipment)

    def reserve(self, inflight: InflightRequest, on_change: Callable[[], None]) -> ScheduledRequest:
        """Queue for pages to hold a prompt that another replica computes."""
        return self._open(inflight, self._scheduler.expect, on_change)

    def expect(self, scheduled: ScheduledRequest, hand_off: int) -> None:
        """Let a KV transfer write to the reserved pages, past those of the prefix cache."""
        scheduled.hand_off, request = hand_off, scheduled.request
        self._hand_offs[hand_off] = scheduled
        extent = self._extent(request, request.cached_tokens, request.prompt_tokens)
        self.workers.tell(messages.Expect(hand_off, extent))

    def resume(
        self, scheduled: ScheduledRequest, output: Sequence[int], *, kv_arrived: bool
    ) -> None:
        """Go on from the `output` that has been streamed. If no KV came, it is recomputed."""
        self._leave_hand_off(scheduled)
        self._scheduler.resume(scheduled.request.id, output, kv_arrived=kv_arrived)
        self._issue_steps()

    def close(self, scheduled: ScheduledRequest) -> None:
        """Free whatever it still holds. Calling it again changes nothing."""
        if self._scheduled.pop(scheduled.request.id, None):
            self._leave_hand_off(scheduled)
            self._scheduler.abort(scheduled.request.id)
            self._issue_steps()

    def _open(
        self,
        inflight: InflightRequest,
        queue: Callable[[Request], None],
        on_change: Callable[[], None] | None = None,
    ) -> ScheduledRequest:
        # What another replica generated is computed here as more of the prompt.
        known, salt = inflight.prompt + inflight.output, self._cache_salt(inflight)
        request = Request(
            next(self._ids), known, inflight.remaining, inflight.generation.stop_token_ids, salt
        )
        queue(request)
        scheduled = self._scheduled[request.id] = ScheduledRequest(
            inflight, request, on_change=on_change
        )
        inflight.holdings.callback(self.close, scheduled)
        self._issue_steps()
        return scheduled

    def _cache_salt(self, inflight: InflightRequest) -> str:
        """The salt of a request's cached pages: only requests with the same one share any."""
        scaling = self.architecture.rope.scaling
        # LongRoPE rotates all of a long prompt differently, its first tokens too.
        long = (
            scaling.get("rope_type") == "longrope"
            and len(inflight.prompt) > scaling["original_max_position_embeddings"]
        )
        return f"{self._cache_epoch} {long} {inflight.generation.cache_salt}"

    def _issue_steps(self) -> None:
        if not self.up:
            return
        while step := self._scheduler.next_step():
            depth = self._proposer.worker_depth() if self._proposer else 0
            self._in_flight.append((step, depth))
            chunks = [*_decodes(step), *map(self._chunk, step.chunks)]
            if step.side:
                requests = chain(step.decodes, (work.request for work in step.chunks))
                for request, each in zip(requests, chunks, strict=True):
                    each.side = step.side.get(request)
            self.workers.send(messages.StepMessage(step.id, step.forget, chunks, depth))
            for chunk in step.chunks:
                scheduled = self._scheduled[chunk.request.id]
                scheduled.last_step = step.id
                scheduled.changed()
                if scheduled.shipment:
                    self._ship_what_is_new(scheduled, scheduled.shipment)
            self._issue_copies()
        self._issue_copies()
        for request in self._scheduler.reservations():
            self._scheduled[request.id].reserved = True
            self._scheduled[request.id].changed()

    def _issue_copies(self) -> None:
        for copy in self._scheduler.next_copies():
            self._copies[copy.id] = copy
            self.workers.copy(
                messages.Copy(copy.id, copy.direction, copy.table, copy.pages, copy.host_pages)
            )

    def _chunk(self, work: Work) -> messages.Chunk:
        request, admission = work.request, None
        if work.fresh:
            earlier = request.tokens[: work.start] if self.replica.uses_draft_model else []
            inflight = self._scheduled[request.id].inflight
            known = request.tokens if inflight.sampling.logits_options else []
            admission = messages.Admission(len(inflight.prompt), inflight.sampling, earlier, known)
        chunk = messages.Chunk(
            request.id, work.start, work.tokens, int(work.sample), work.new_pages, admission
        )
        if not work.sample:
            chunk.following = request.tokens[work.start + len(work.tokens)]
        return chunk

    def _extent(self, request: Request, start: int, end: int) -> messages.Extent:
        pages = request.pages[start // PAGE_TOKENS : pages_for(end)]
        side = self._scheduler.side_entries(request) if end == request.prompt_tokens else []
        return messages.Extent((start, end), pages, side)

    def _ship_what_is_new(self, scheduled: ScheduledRequest, shipment: Shipment) -> None:
        number, step, computed = (
            scheduled.hand_off,
            scheduled.last_step,
            scheduled.request.num_computed_tokens,
        )
        assert number is not None and step is not None
        if computed > shipment.shipped:
            extent = self._extent(scheduled.request, shipment.shipped, computed)
            shipment.shipped = computed
            self.workers.tell(
                messages.Ship(number, step, extent, shipment.transfers, shipment.addresses)
            )

    def _leave_hand_off(self, scheduled: ScheduledRequest) -> None:
        """End its KV transfer. The workers hear so before any step that could reuse the pages."""
        if scheduled.hand_off is not None:
            del self._hand_offs[scheduled.hand_off]
            self.workers.tell(messages.Drop(scheduled.hand_off))
        scheduled.hand_off = scheduled.shipment = scheduled.on_change = None

    def _hear(self, card: str, outcome: Outcome) -> None:
        if isinstance(outcome, messages.Sampled):
            self._finish_step(outcome)
        elif isinstance(outcome, messages.Copied):
            self._scheduler.finish_copy(self._copies.pop(outcome.id))
            self._issue_steps()
        elif scheduled := self._hand_offs.get(outcome.hand_off):
            if isinstance(outcome, messages.Received):
                scheduled.received.add(card)
            else:
                scheduled.lost = f"{card} {outcome.reason}"
            scheduled.changed()

    def _finish_step(self, sampled: messages.Sampled) -> None:
        step, depth = self._in_flight.popleft()
        assert step.id == sampled.step
        if NOT_FINITE in chain.from_iterable(sampled.tokens):
            # A NaN spreads to earlier tokens of its chunk, whose pages others may now share.
            self._cache_epoch += 1
            for request, tokens in zip(step.sampled, sampled.tokens, strict=True):
                if NOT_FINITE in tokens:
                    self._fail(request.id, self._not_finite())
        for id, reason in sampled.failures.items():
            self._fail(id, reason, bad_input=True)  # its own grammar is at fault
        self.meter.note(step, sampled.tokens, depth, self._scheduled)
        gained = self._scheduler.finish_step(step, sampled.tokens)
        if self._proposer:
            self._proposer.propose(step, sampled, (r for r, _ in gained if not r.finish_reason))
        self._issue_steps()
        scheduled_by_id, scored = self._scheduled, sampled.logprobs
        for request, ids in gained:
            scheduled, ending = scheduled_by_id[request.id], request.finish_reason
            assert ending != "abort"
            logprobs = scored.get(request.id, ())[: len(ids)] if scored else ()
            scheduled.inflight.gain(ids, ending, request.cached_tokens, logprobs)
            if scheduled.on_change:
                scheduled.changed()

    def _fail(self, request_id: int, reason: str, *, bad_input: bool = False) -> None:
        self._scheduler.abort(request_id)
        if scheduled := self._scheduled.get(request_id):
            scheduled.inflight.fail(reason, bad_input=bad_input)

    def _not_finite(self) -> str:
        message = f"Replica {self.replica.name} computed logits that are not finite."
        if any("fp16" in (stage.dtype, stage.kv) for stage in self.replica.stages):
            return f"{message} The model may overflow fp16: plan it in bf16 or fp32."
        return message


def _decodes(step: Step) -> list[messages.Chunk]:
    """The step's decodes as chunks. Reading its columns costs a third of reading its `work`."""
    pages = step.new_pages
    chunks = [
        messages.Chunk(request.id, at, [token], 1, pages.get(request, ()))
        for request, at, token in zip(step.decodes, step.positions, step.tokens, strict=True)
    ]
    if step.drafts:
        for request, chunk in zip(step.decodes, chunks, strict=True):
            chunk.tokens += step.drafts.get(request, ())
            chunk.outputs = len(chunk.tokens)
    return chunks
