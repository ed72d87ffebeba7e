"""One simulated replica: the real scheduler, in front of stages and links that take time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import NamedTuple, Protocol

from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.scheduling.drafting import DraftPolicy
from mixfleet.planner.scheduling.scheduler import Request, Scheduler, Step, Work, runs_ahead
from mixfleet.planner.simulator.events import Clock, RequestRecord, Wire
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.topology import NetworkChannel

TOKEN = (0,)  # the only one that a simulated model says, or drafts


class SimulatedRequest(Request):
    __slots__ = ("job", "times_s")
    _ids = count()

    def __init__(
        self, job: RequestRecord, prompt: Sequence[int], max_tokens: int, salt: int | str | None
    ) -> None:
        super().__init__(next(self._ids), prompt, max_tokens, salt=salt)
        self.job, self.times_s = job, job.token_times_s


class Listener(Protocol):
    def reserved(self, request: SimulatedRequest) -> None: ...
    def chunk_issued(self, request: SimulatedRequest) -> None: ...
    def chunk_done(self, request: SimulatedRequest, end: int) -> None: ...
    def ended(self, job: RequestRecord) -> None: ...


class SimulatedReplica:
    """Each stage works on one step at a time, in order, and sends while it starts the next."""

    def __init__(
        self,
        replica: Replica,
        layout: FleetSample,
        clock: Clock,
        shared_wires: Mapping[NetworkChannel, Wire],
        listener: Listener,
        rng: Random,
    ) -> None:
        self.replica = replica
        self.kind = layout.kind_of[replica.name]
        self.routes = layout.routes[replica.name][:-1]
        self.scheduler = Scheduler(
            replica.limits,
            ahead=capabilities_of(layout.engine).runs_ahead and runs_ahead(replica, layout.fleet),
        )
        self.steps: list[tuple[float, ...]] = []  # when issued, then the Batch
        self.wasted: list[tuple[float, ...]] = []  # likewise: recomputation, and rejected drafts
        self._clock, self._listener, self._rng = clock, listener, rng
        self._free_s = [0.0] * len(replica.stages)
        self._hops = [
            (
                [shared_wires[c] for c in route.channels] or [Wire(route.bandwidth_bytes_s)],
                hop.wire_bytes_per_token,
                route.latency_s,
                any(layout.sharers[channel] > 1 for channel in route.channels),
            )
            for route, hop in zip(self.routes, self.kind.cost.hops, strict=True)
        ]
        self._policy, self._depth = None, 0
        if speculation := replica.speculation:
            self._policy = DraftPolicy(speculation, self.kind.cost.decode_s)
            self._acceptance = speculation.acceptance
            self._said = [TOKEN * count for count in range(speculation.tokens + 2)]

    def wake(self) -> None:
        """After the other events of this instant, so that arrivals can share a step."""
        self._clock.at(self._clock.now_s, self._issue)

    def preload(self, prefix: Sequence[int]) -> None:
        """Put tokens in the prefix cache of an idle replica, in no time."""
        self.scheduler.add(Request(-1, prefix, max_tokens=1))
        while step := self.scheduler.next_step():
            self.scheduler.finish_step(step, [TOKEN] * len(step.sampled))

    def _issue(self) -> None:
        now_s = self._clock.now_s
        if self.replica.role == "decode":
            for request in self.scheduler.reservations():
                self._listener.reserved(request)  # type: ignore[arg-type]
        while step := self.scheduler.next_step():
            batch = self._batch(step)
            self.steps.append((now_s, *batch))
            self._compute(step, batch.tokens, self.kind.stages_s(batch, self._depth), 0, now_s)

    def _batch(self, step: Step) -> StepSize:
        decodes = len(step.decodes)
        context, tokens, pairs = sum(step.positions) + decodes, 0, 0.0
        for chunk in step.chunks:
            end = chunk.start + len(chunk.tokens)
            if chunk.start >= chunk.request.prompt_tokens and end == chunk.start + chunk.sample:
                decodes, context = decodes + 1, context + end  # its cache has just been received
            else:
                tokens += len(chunk.tokens)
                pairs += _pairs(chunk.start, end)
                self._count_chunk(chunk, end)
        drafts = sum(map(len, step.drafts.values())) if step.drafts else 0
        return StepSize(decodes, context, tokens, pairs, len(step.sampled) + drafts, drafts)

    def _count_chunk(self, chunk: Work, end: int) -> None:
        request = chunk.request
        assert isinstance(request, SimulatedRequest)
        job = request.job
        done = min(end, len(request.tokens) - 1 if request.output_tokens else job.prefilled)
        if done > chunk.start:
            undone = StepSize(0, 0, done - chunk.start, _pairs(chunk.start, done), 0)
            self.wasted.append((self._clock.now_s, *undone))
        job.prefilled = max(job.prefilled, end)
        if chunk.fresh and request.hand_off:
            self._listener.chunk_issued(request)

    def _compute(
        self, step: Step, tokens: int, stages_s: list[float], first: int, ready_s: float
    ) -> None:
        """Take a step as far as a link that others use too. That needs an event."""
        free_s, hops = self._free_s, self._hops
        for stage in range(first, len(hops)):
            if ready_s < free_s[stage]:
                ready_s = free_s[stage]
            ready_s = free_s[stage] = ready_s + stages_s[stage]
            if hops[stage][3]:
                self._clock.at(ready_s, self._cross_network, step, tokens, stages_s, stage)
                return
            ready_s = self._send(tokens, stage, ready_s)
        free_s[-1] = max(ready_s, free_s[-1]) + stages_s[-1]
        self._clock.at(free_s[-1] + self.kind.cost.return_s, self._finish, step)

    def _cross_network(self, step: Step, tokens: int, stages_s: list[float], stage: int) -> None:
        arrival_s = self._send(tokens, stage, self._clock.now_s)
        self._compute(step, tokens, stages_s, stage + 1, arrival_s)

    def _send(self, tokens: int, stage: int, now_s: float) -> float:
        """Bytes stream through every link of a route at once, so the slowest sets the arrival."""
        wires, bytes_per_token, latency_s, _ = self._hops[stage]
        sent_s = now_s
        for wire in wires:
            if (left_s := wire.send_step(now_s, tokens * bytes_per_token)) > sent_s:
                sent_s = left_s
        return sent_s + latency_s

    def _finish(self, step: Step) -> None:
        now_s, scheduler = self._clock.now_s, self.scheduler
        outputs = self._verify(step) if step.drafts else [TOKEN] * len(step.sampled)
        gained: list[tuple[SimulatedRequest, Sequence[int]]] = scheduler.finish_step(step, outputs)  # type: ignore[assignment]
        if self._policy:
            self._policy.record(step, outputs)
            self._depth = self._policy.depth(scheduler.decodes_per_step)
            drafts = self._said[self._depth]
            for request, tokens in gained:
                request.times_s += (now_s,) * (len(tokens) - 1)
                scheduler.propose(request, drafts)
        for request, _ in gained:
            request.times_s.append(now_s)
            if request.finish_reason:
                self._listener.ended(request.job)
        for chunk in step.chunks:
            self._listener.chunk_done(chunk.request, chunk.start + len(chunk.tokens))  # type: ignore[arg-type]
        self._issue()

    def _verify(self, step: Step) -> list[tuple[int, ...]]:
        """Each draft is accepted by chance, if those before it were."""
        outputs, rejected = [], 0
        chance, acceptance, drafts_of = self._rng.random, self._acceptance, step.drafts.get
        for request in step.sampled:
            drafts, accepted = len(drafts_of(request, ())), 0
            while accepted < drafts and chance() < acceptance:
                accepted += 1
            rejected += drafts - accepted
            outputs.append(self._said[accepted + 1])
        self.wasted.append((self._clock.now_s, *StepSize(0, 0, 0, 0, rejected, rejected)))
        return outputs


def _pairs(start: int, end: int) -> float:
    return (end - start) * (start + end + 1) / 2


# KV caches on their way from prefill replicas to decode replicas.


class _Leg(NamedTuple):
    """The layers that one source stage and one target stage have in common."""

    wires: list[Wire]
    latency_s: float
    token_bytes: float
    sequence_bytes: float


@dataclass(slots=True, eq=False)
class _Transfer:
    source: SimulatedReplica
    target: SimulatedReplica
    sent: SimulatedRequest
    received: (
        SimulatedRequest | None
    )  # None if the target only stands for one that is not simulated
    next_token: int | None  # the first still to send, once the target has pages
    ready_tokens: int = 0
    arrival_s: float = 0.0


class SimulatedKvTransfers:
    """Each chunk's cache leaves when its step has finished and the target has reserved pages."""

    def __init__(
        self,
        layout: FleetSample,
        clock: Clock,
        wires: Mapping[NetworkChannel, Wire],
        on_gone: Callable[[RequestRecord], None],
        *,
        sampled: bool,
    ) -> None:
        self._layout, self._clock, self._wires = layout, clock, wires
        self._on_gone, self._sampled = on_gone, sampled
        self._transfers: dict[RequestRecord, _Transfer] = {}
        self._legs: dict[tuple[SimulatedReplica, SimulatedReplica, bool], list[_Leg]] = {}

    def begin(
        self, source: SimulatedReplica, sent: SimulatedRequest, target: SimulatedReplica
    ) -> None:
        job, received = sent.job, None
        if job.decoder:
            received = SimulatedRequest(job, sent.tokens, job.output_tokens, sent.salt)
            target.scheduler.expect(received)
            target.wake()
        self._transfers[job] = _Transfer(source, target, sent, received, None if received else 0)

    def reserved(self, received: SimulatedRequest) -> None:
        transfer = self._transfers[received.job]
        transfer.next_token = received.cached_tokens
        self._stream(transfer)

    def computed(self, sent: SimulatedRequest, tokens: int) -> None:
        if transfer := self._transfers.get(sent.job):
            transfer.ready_tokens = tokens
            self._stream(transfer)

    def _stream(self, transfer: _Transfer) -> None:
        if transfer.next_token is None or transfer.ready_tokens <= transfer.next_token:
            return
        now_s, tokens = self._clock.now_s, transfer.ready_tokens - transfer.next_token
        transfer.next_token = transfer.ready_tokens
        last = transfer.ready_tokens == transfer.sent.prompt_tokens
        for leg in self._legs_of(transfer):
            wire_bytes = tokens * leg.token_bytes + last * leg.sequence_bytes
            sent_s = max(wire.send_cache(now_s, wire_bytes) for wire in leg.wires)
            transfer.arrival_s = max(transfer.arrival_s, sent_s + leg.latency_s)
        if last:
            self._clock.at(transfer.arrival_s, self._arrive, transfer)

    def _arrive(self, transfer: _Transfer) -> None:
        del self._transfers[transfer.sent.job]
        transfer.source.scheduler.abort(transfer.sent.id)
        transfer.source.wake()
        if transfer.received:
            transfer.target.scheduler.resume(transfer.received.id, TOKEN)
            transfer.target.wake()
        else:
            self._on_gone(transfer.sent.job)

    def _legs_of(self, transfer: _Transfer) -> list[_Leg]:
        source, target, stays = key = transfer.source, transfer.target, bool(transfer.received)
        if key not in self._legs:
            self._legs[key] = [
                _Leg(
                    [self._wires[channel] for channel in route.channels[: None if stays else -1]]
                    or [Wire(route.bandwidth_bytes_s)],
                    route.latency_s,
                    *wire_bytes,
                )
                for route, *wire_bytes in self._layout.hand_off(
                    source.replica, target.replica, apart=self._sampled
                )
            ]
        return self._legs[key]
