"""One replica's driver: it feeds the scheduler's steps to the workers, and their tokens back."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count
from typing import Self

from mixfleet.executor.control.request import InflightRequest, Shipment, Ticket
from mixfleet.executor.engines.base import OnLoaded
from mixfleet.executor.engines.native import messages
from mixfleet.executor.engines.native.kv_transfer.coordinator import KvTransfer
from mixfleet.executor.engines.native.meter import Meter
from mixfleet.executor.engines.native.speculation.ngrams import Corpus
from mixfleet.executor.engines.native.speculation.proposer import DraftProposer
from mixfleet.executor.engines.native.worker_group import Outcome, WorkerGroup
from mixfleet.executor.types import NOT_FINITE, ReplicaStatus
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.scheduling.kv_pages import pages_for
from mixfleet.planner.scheduling.request import Request, Step, Work
from mixfleet.planner.scheduling.scheduler import Scheduler


class Driver:
    """An `Instance` of the native engine."""

    def __init__(
        self, plan: Plan, replica: Replica, crew: WorkerGroup, corpus: Corpus | None
    ) -> None:
        self.replica, self.crew = replica, crew
        self.error: str | None = None
        self._architecture = plan.model.architecture
        self._scheduler = Scheduler(replica.limits, ahead=crew.ahead)
        draft = plan.draft_model.architecture if plan.draft_model else None
        cost = ReplicaCost(plan.fleet, self._architecture, plan.engine, replica, draft)
        self.meter = Meter(cost)
        self._speculator = replica.speculation and DraftProposer(
            replica.speculation, self._scheduler, cost, plan.workload, corpus
        )
        self._in_flight: deque[tuple[Step, int]] = deque()  # each with its draft model's depth
        self._tickets: dict[int, Ticket] = {}  # by request
        self._hand_offs: dict[int, Ticket] = {}  # by number
        self._ids = count()
        self._cache_epoch = 0

    @property
    def ready(self) -> asyncio.Event:
        return self.crew.ready

    @property
    def up(self) -> bool:
        return self.crew.ready.is_set() and self.error is None

    def status(self) -> ReplicaStatus:
        scheduler, busy_s = self._scheduler, dict(self.crew.busy_s)
        return ReplicaStatus(
            name=self.replica.name,
            state="ready" if self.up else "failed" if self.error else "loading",
            running=scheduler.running,
            waiting=scheduler.waiting,
            kv_tokens_in_use=scheduler.kv_tokens_in_use,
            preemptions=scheduler.preemptions,
            workers=self.crew.workers,
            error=self.error,
            busy_s=busy_s,
            measured_step_s=sum(busy_s[stage.cards[0].id] for stage in self.replica.stages),
            **vars(self.meter.read()),
        )

    async def run(self, on_loaded: OnLoaded) -> str:
        suspects: set[int] = set()
        try:
            self.error = await self.crew.run(on_loaded, self._hear)
            suspects = {work.request.id for step, _ in self._in_flight for work in step.work}
            return self.error
        finally:
            self.error = self.error or "it was stopped"
            for ticket in list(self._tickets.values()):
                ticket.suspect = ticket.request.id in suspects
                if ticket.on_change:  # the hand-off has two ends to settle
                    ticket.changed()
                else:
                    ticket.job.interrupt(self.error, ticket.suspect)
                self.close(ticket)

    async def reap(self) -> None:
        await self.crew.reap()

    def start(self, job: InflightRequest) -> None:
        self._open(job, self._scheduler.add)

    def hand_off(self, job: InflightRequest, choose: Callable[[], Self | None]) -> None:
        KvTransfer(job, self, choose)

    def prefill(self, job: InflightRequest, on_change: Callable[[], None]) -> Ticket:
        """Run a job up to its first token, and then keep its pages until `close`."""
        return self._open(job, partial(self._scheduler.add, hand_off=True), on_change)

    def ship(self, ticket: Ticket, hand_off: int, shipment: Shipment) -> None:
        """Send the KV that has been computed so far, and the rest as it comes."""
        ticket.hand_off, ticket.shipment = hand_off, shipment
        self._hand_offs[hand_off] = ticket
        self._ship_what_is_new(ticket, shipment)

    def reserve(self, job: InflightRequest, on_change: Callable[[], None]) -> Ticket:
        """Queue for pages to hold a prompt that another replica computes."""
        return self._open(job, self._scheduler.expect, on_change)

    def expect(self, ticket: Ticket, hand_off: int) -> None:
        """Let a hand-off write to the reserved pages, past those of the prefix cache."""
        ticket.hand_off, request = hand_off, ticket.request
        self._hand_offs[hand_off] = ticket
        extent = _extent(request, request.cached_tokens, request.prompt_tokens)
        self.crew.tell(messages.Expect(hand_off, extent))

    def resume(self, ticket: Ticket, output: Sequence[int], *, kv_arrived: bool) -> None:
        """Go on from the `output` that has been streamed. If no KV came, it is recomputed."""
        self._leave_hand_off(ticket)
        self._scheduler.resume(ticket.request.id, output, kv_arrived=kv_arrived)
        self._issue_steps()

    def close(self, ticket: Ticket) -> None:
        """Free whatever it still holds. Calling it again changes nothing."""
        if self._tickets.pop(ticket.request.id, None):
            self._leave_hand_off(ticket)
            self._scheduler.abort(ticket.request.id)
            if self._speculator:
                self._speculator.forget(ticket.request)
            self._issue_steps()

    def _open(
        self,
        job: InflightRequest,
        queue: Callable[[Request], None],
        on_change: Callable[[], None] | None = None,
    ) -> Ticket:
        # What another replica generated is computed here as more of the prompt.
        known, salt = job.prompt + job.output, self._cache_salt(job)
        request = Request(
            next(self._ids), known, job.remaining, job.generation.stop_token_ids, salt
        )
        queue(request)
        ticket = self._tickets[request.id] = Ticket(job, request, on_change=on_change)
        job.holdings.callback(self.close, ticket)
        self._issue_steps()
        return ticket

    def _cache_salt(self, job: InflightRequest) -> str:
        """Requests share cached pages only if this is equal."""
        scaling = self._architecture.rope.scaling
        # LongRoPE rotates all of a long prompt differently, its first tokens too.
        long = (
            scaling.get("rope_type") == "longrope"
            and len(job.prompt) > scaling["original_max_position_embeddings"]
        )
        return f"{self._cache_epoch} {long} {job.generation.cache_salt}"

    def _issue_steps(self) -> None:
        if not self.up:
            return
        while step := self._scheduler.next_step():
            depth = self._speculator.model_depth() if self._speculator else 0
            self._in_flight.append((step, depth))
            chunks = [*_decodes(step), *map(self._chunk, step.chunks)]
            self.crew.send(messages.StepMessage(step.id, step.forget, chunks, depth))
            for chunk in step.chunks:
                ticket = self._tickets[chunk.request.id]
                ticket.last_step = step.id
                ticket.changed()
                if ticket.shipment:
                    self._ship_what_is_new(ticket, ticket.shipment)
        for request in self._scheduler.reservations():
            self._tickets[request.id].reserved = True
            self._tickets[request.id].changed()

    def _chunk(self, work: Work) -> messages.Chunk:
        request, admission = work.request, None
        if work.fresh:
            earlier = request.tokens[: work.start] if self.replica.uses_draft_model else []
            job = self._tickets[request.id].job
            known = request.tokens if job.sampling.steering else []
            admission = messages.Admission(len(job.prompt), job.sampling, earlier, known)
        return messages.Chunk(
            request.id, work.start, work.tokens, int(work.sample), work.new_pages, admission
        )

    def _ship_what_is_new(self, ticket: Ticket, shipment: Shipment) -> None:
        number, step, computed = ticket.hand_off, ticket.last_step, ticket.request.computed
        assert number is not None and step is not None
        if computed > shipment.shipped:
            extent = _extent(ticket.request, shipment.shipped, computed)
            shipment.shipped = computed
            self.crew.tell(
                messages.Ship(number, step, extent, shipment.transfers, shipment.addresses)
            )

    def _leave_hand_off(self, ticket: Ticket) -> None:
        """The workers hear of it before any step that could reuse the pages."""
        if ticket.hand_off is not None:
            del self._hand_offs[ticket.hand_off]
            self.crew.tell(messages.Drop(ticket.hand_off))
        ticket.hand_off = ticket.shipment = ticket.on_change = None

    def _hear(self, card: str, outcome: Outcome) -> None:
        if isinstance(outcome, messages.Sampled):
            self._finish_step(outcome)
        elif ticket := self._hand_offs.get(outcome.hand_off):
            if isinstance(outcome, messages.Received):
                ticket.received.add(card)
            else:
                ticket.lost = f"{card} {outcome.reason}"
            ticket.changed()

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
        self.meter.note(step, sampled.tokens, depth, self._tickets)
        gained = self._scheduler.finish_step(step, sampled.tokens)
        if self._speculator:
            self._speculator.propose(step, sampled, (r for r, _ in gained if not r.finish_reason))
        self._issue_steps()
        tickets, scored = self._tickets, sampled.logprobs
        for request, ids in gained:
            ticket, ending = tickets[request.id], request.finish_reason
            assert ending != "abort"
            logprobs = scored.get(request.id, ())[: len(ids)] if scored else ()
            ticket.job.gain(ids, ending, request.cached_tokens, logprobs)
            if ticket.on_change:
                ticket.changed()

    def _fail(self, request_id: int, reason: str, *, bad_input: bool = False) -> None:
        self._scheduler.abort(request_id)
        if ticket := self._tickets.get(request_id):
            ticket.job.fail(reason, bad_input=bad_input)

    def _not_finite(self) -> str:
        message = f"Replica {self.replica.name} computed logits that are not finite."
        if any("fp16" in (stage.dtype, stage.kv) for stage in self.replica.stages):
            return f"{message} The model may overflow fp16: plan it in bf16 or fp32."
        return message


def _decodes(step: Step) -> list[messages.Chunk]:
    """Straight from the step's columns, at a third of the cost of its `work`."""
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


def _extent(request: Request, start: int, end: int) -> messages.Extent:
    return messages.Extent((start, end), request.pages[start // PAGE_TOKENS : pages_for(end)])
