"""Simulated replicas, which run the real scheduler."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from math import inf
from random import Random
from typing import Protocol

from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.scheduling.drafting import DraftPolicy
from mixfleet.planner.scheduling.host_tier import KvCopy
from mixfleet.planner.scheduling.request import Request, Step, Work
from mixfleet.planner.scheduling.scheduler import Scheduler, runs_ahead
from mixfleet.planner.simulator.events import Clock, RequestRecord, Wire
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.topology import NetworkChannel

TOKEN = (0,)  # the only one that a simulated model says, or drafts
_FEWEST_SKIPPED, _MOST_SKIPPED = 3, 1024  # rounds


class SimulatedRequest(Request):
    """A scheduler's request, with the record in which its tokens are timed."""

    __slots__ = ("record", "times_s")
    _ids = count()

    def __init__(
        self, record: RequestRecord, prompt: Sequence[int], max_tokens: int, salt: int | str | None
    ) -> None:
        super().__init__(next(self._ids), prompt, max_tokens, salt=salt)
        self.record, self.times_s = record, record.token_times_s


class ReplicaListener(Protocol):
    """What a replica tells its cluster of its requests."""

    def reserved(self, request: SimulatedRequest) -> None: ...
    def chunk_issued(self, request: SimulatedRequest) -> None: ...
    def chunk_done(self, request: SimulatedRequest, end: int) -> None: ...
    def ended(self, record: RequestRecord) -> None: ...

    @property
    def quiet_until_s(self) -> float:
        """A time before which no request will arrive. Steps up to then may be skipped."""


class SimulatedReplica:
    """The real scheduler, in front of stages and links that take simulated time.

    Each stage works on one step at a time, in order, and sends while it starts the next.
    """

    def __init__(
        self,
        replica: Replica,
        sample: FleetSample,
        clock: Clock,
        shared_wires: Mapping[NetworkChannel, Wire],
        listener: ReplicaListener,
        rng: Random,
        page_tokens: int = PAGE_TOKENS,
    ) -> None:
        self.replica = replica
        self.replica_class = sample.class_of[replica.name]
        self.routes = sample.routes[replica.name][:-1]
        engine = capabilities_of(sample.engine)
        ahead = engine.runs_ahead and runs_ahead(replica, sample.fleet)
        rule = engine.batching_rule_of(replica, sample.fleet)
        if pool := self.replica_class.pool:
            rule = replace(rule, state_block_tokens=pool.layout.state_block_tokens)
        copies = self.replica_class.host_copies
        self.scheduler = Scheduler(
            replica.limits,
            rule,
            ahead=ahead,
            hybrid=pool,
            side=None if pool else SidePools.of_replica(sample.architecture, replica),
            host_tokens=replica.host_kv_tokens,
            worth_loading=copies.beats_computing if copies and rule.weighs_loads else None,
            page_tokens=page_tokens,
        )
        self.steps: list[tuple[float, ...]] = []  # when issued, then the StepSize
        self.wasted: list[tuple[float, ...]] = []  # likewise: recomputation, and rejected drafts
        self.skipped: list[tuple[float, ...]] = []  # from when, until when, how often, the StepSize
        self._clock, self._listener, self._rng = clock, listener, rng
        self._free_s = [0.0] * len(replica.stages)
        # When each stage's link to host memory is free, in each direction.
        self._copies_free_s = {"store": self._free_s.copy(), "load": self._free_s.copy()}
        # For each hop: its wires, bytes a token, latency, and whether others use it too.
        self._hops = [
            (
                [shared_wires[c] for c in route.channels] or [Wire(route.bandwidth_bytes_s)],
                hop.wire_bytes_per_token,
                route.latency_s,
                any(sample.sharers[channel] > 1 for channel in route.channels),
            )
            for route, hop in zip(self.routes, self.replica_class.cost.hops, strict=True)
        ]
        self._may_skip = replica.role == "both" and not replica.speculation
        # When the latest steps finished, since a request last came, started or ended.
        self._steady_s: deque[float] = deque()
        self._skipped_s = 0.0  # in all, by which the steps that were then in flight end later
        self._policy, self._depth = None, 0
        if speculation := replica.speculation:
            if rule.adapts_drafts:
                self._policy = DraftPolicy(speculation, self.replica_class.cost.decode_s)
            else:
                self._depth = speculation.tokens
            self._acceptance = speculation.acceptance
            self._outputs = [TOKEN * count for count in range(speculation.tokens + 2)]

    def wake(self) -> None:
        """Issue steps after this instant's other events, so that arrivals can share a step."""
        self._steady_s.clear()
        self._clock.at(self._clock.now_s, self._issue)

    def preload(self, prefix: Sequence[int], page_hashes: Sequence[bytes] = ()) -> None:
        """Put tokens in the prefix cache of an idle replica, in no time."""
        self.scheduler.add(Request(-1, prefix, max_tokens=1, page_hashes=list(page_hashes)))
        while True:
            step, copies = self.scheduler.next_step(), self.scheduler.next_copies()
            for copy in copies:
                self.scheduler.finish_copy(copy)
            if step:
                self.scheduler.finish_step(step, [TOKEN] * len(step.sampled))
            elif not copies:
                return

    def resume_under_way(self, request_ids: Sequence[int]) -> None:
        """Start decoding reserved requests, spread evenly over the steps in flight."""
        scheduler = self.scheduler
        # A rule that does not even out its steps would leave all the requests in the first few.
        lanes = 1 if scheduler.rule.even_decodes else scheduler.limits.microbatches
        for lane in range(min(lanes, len(request_ids))):
            for id in request_ids[lane::lanes]:
                scheduler.resume(id, TOKEN)
            if lane < lanes - 1 and (step := scheduler.next_step()):
                self._start(step)
        self.wake()

    def _issue(self) -> None:
        if self.replica.role == "decode":
            for request in self.scheduler.reservations():
                self._listener.reserved(request)  # type: ignore[arg-type]
        while step := self.scheduler.next_step():
            self._start(step)
            self._start_copies()
        self._start_copies()

    def _start_copies(self) -> None:
        """Each stage copies its part once it has run the steps issued so far, beside later ones."""
        if not (cost := self.replica_class.host_copies):
            return
        for copy in self.scheduler.next_copies():
            free_s = self._copies_free_s[copy.direction]
            # A token's time includes its share of the windows and states that are copied with it.
            tokens = len(copy.pages) * self.scheduler.page_tokens if copy.table == "pages" else 0
            for stage, token_s in enumerate(cost.stage_token_s):
                start_s = max(self._clock.now_s, self._free_s[stage], free_s[stage])
                free_s[stage] = start_s + tokens * token_s
            self._clock.at(max(free_s), self._finish_copy, copy)

    def _finish_copy(self, copy: KvCopy) -> None:
        self.scheduler.finish_copy(copy)
        if copy.direction == "load":
            self._issue()

    def _start(self, step: Step) -> None:
        now_s, size = self._clock.now_s, self._size_of(step)
        self.steps.append((now_s, *size))
        self._compute(step, size.tokens, self.replica_class.stages_s(size, self._depth), 0, now_s)

    def _size_of(self, step: Step) -> StepSize:
        decodes = len(step.decodes)
        context, tokens, pairs = sum(step.positions) + decodes, 0, 0.0
        for chunk in step.chunks:
            end = chunk.start + len(chunk.tokens)
            is_one_token = chunk.sample and len(chunk.tokens) == 1
            past_prompt = chunk.start >= chunk.request.prompt_tokens
            if is_one_token and (past_prompt or self.replica.role == "decode"):
                decodes, context = decodes + 1, context + end  # its cache has just been received
            else:
                tokens += len(chunk.tokens)
                pairs += _attention_pairs(chunk.start, end)
                self._count_chunk(chunk, end)
        drafts = sum(map(len, step.drafts.values())) if step.drafts else 0
        return StepSize(decodes, context, tokens, pairs, len(step.sampled) + drafts, drafts)

    def _count_chunk(self, chunk: Work, end: int) -> None:
        """Log what a chunk recomputes, and report the first chunk of a KV transfer."""
        request = chunk.request
        assert isinstance(request, SimulatedRequest)
        record = request.record
        done = min(end, len(request.tokens) - 1 if request.output_tokens else record.prefilled)
        if done > chunk.start:
            undone = StepSize(0, 0, done - chunk.start, _attention_pairs(chunk.start, done), 0)
            self.wasted.append((self._clock.now_s, *undone))
        if not record.prefilled:
            record.cached_tokens, record.loaded_tokens = (
                request.cached_tokens,
                request.loaded_tokens,
            )
        record.prefilled = max(record.prefilled, end)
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
                self._later(ready_s, self._cross_network, step, tokens, stages_s, stage)
                return
            ready_s = self._send(tokens, stage, ready_s)
        free_s[-1] = max(ready_s, free_s[-1]) + stages_s[-1]
        self._later(free_s[-1] + self.replica_class.cost.return_s, self._finish, step)

    def _later(self, time_s: float, action: Callable[..., None], *arguments: object) -> None:
        """Queue an event of a step in flight. Rounds that are skipped meanwhile put it off."""
        self._clock.at(time_s, self._when_due, self._skipped_s, action, arguments)

    def _when_due(
        self, skipped_before_s: float, action: Callable[..., None], arguments: tuple[object, ...]
    ) -> None:
        if delay_s := self._skipped_s - skipped_before_s:
            self._later(self._clock.now_s + delay_s, action, *arguments)
        else:
            action(*arguments)

    def _cross_network(self, step: Step, tokens: int, stages_s: list[float], stage: int) -> None:
        arrival_s = self._send(tokens, stage, self._clock.now_s)
        self._compute(step, tokens, stages_s, stage + 1, arrival_s)

    def _send(self, tokens: int, stage: int, now_s: float) -> float:
        """When a step reaches the next stage. Bytes cross all links at once: the slowest counts."""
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
        if self.replica.speculation:
            drafts = self._outputs[self._depth]
            for request, tokens in gained:
                request.times_s += (now_s,) * (len(tokens) - 1)
                scheduler.propose(request, drafts)
        for request, _ in gained:
            request.times_s.append(now_s)
            if request.finish_reason:
                self._steady_s.clear()
                self._listener.ended(request.record)
        for chunk in step.chunks:
            self._listener.chunk_done(chunk.request, chunk.start + len(chunk.tokens))  # type: ignore[arg-type]
            if chunk.fresh or chunk.sample:
                self._steady_s.clear()
        self._issue()
        if self._may_skip:
            self._steady_s.append(now_s)
            if len(self._steady_s) > 2 * scheduler.steps_in_flight > 0:
                self._skip_ahead()

    def _skip_ahead(self) -> None:
        """Repeat the last round of steps until just before a request comes, starts or ends."""
        scheduler, now_s = self.scheduler, self._clock.now_s
        steps = 1 if scheduler.ahead else scheduler.steps_in_flight
        round_s = now_s - self._steady_s[-1 - steps]
        self._steady_s.clear()
        spare_s = inf if scheduler.has_backlog else self._listener.quiet_until_s - now_s
        if not 0 < _FEWEST_SKIPPED * round_s < spare_s:
            return
        sizes = [StepSize(*size) for _, *size in self.steps[-steps:]]
        decodes, prefill_tokens = (sum(size[field] for size in sizes) for field in (0, 2))
        if prefill_tokens and any(shared for *_, shared in self._hops):
            return  # other replicas must meet this traffic
        repeatable = scheduler.repeatable_rounds(decodes, prefill_tokens)
        if (rounds := int(min(spare_s / round_s, repeatable, _MOST_SKIPPED))) < _FEWEST_SKIPPED:
            return
        grown = [_after(size, rounds // 2, prefill_tokens) for size in sizes]
        stages_s = self.replica_class.stages_s
        round_s *= sum(sum(stages_s(size, 0)) for size in grown)
        round_s /= sum(sum(stages_s(size, 0)) for size in sizes)
        rounds = int(min(spare_s / round_s, rounds))
        if (decoded := scheduler.skip_rounds(rounds, *TOKEN, prefill_tokens)) is None:
            return
        offsets_s = [round_s * index for index in range(1, rounds + 1)]
        for request in decoded:
            assert isinstance(request, SimulatedRequest)
            last_s = request.times_s[-1] if request.times_s else now_s
            request.times_s += [last_s + offset_s for offset_s in offsets_s]
        self.skipped += [(now_s, now_s + rounds * round_s, rounds, *size) for size in grown]
        self._skipped_s += rounds * round_s
        self._free_s[:] = [free_s + rounds * round_s for free_s in self._free_s]

    def _verify(self, step: Step) -> list[tuple[int, ...]]:
        """A step's outputs: each request's accepted drafts, and the model's own token."""
        outputs, rejected = [], 0
        for request in step.sampled:
            drafts = len(step.drafts.get(request, ()))
            accepted = self._accepted(drafts)
            rejected += drafts - accepted
            outputs.append(self._outputs[accepted + 1])
        self.wasted.append((self._clock.now_s, *StepSize(0, 0, 0, 0, rejected, rejected)))
        return outputs

    def _accepted(self, drafts: int) -> int:
        """How many draft tokens are accepted: each by chance, if those before it were."""
        accepted = 0
        while accepted < drafts and self._rng.random() < self._acceptance:
            accepted += 1
        return accepted


def _after(size: StepSize, rounds: int, prefill_tokens: int) -> StepSize:
    """The step some rounds later, each of which lengthens the contexts that it reads."""
    return size._replace(
        decode_context=size.decode_context + size.decodes * rounds,
        prefill_pairs=size.prefill_pairs + size.prefill_tokens * prefill_tokens * rounds,
    )


def _attention_pairs(start: int, end: int) -> float:
    return (end - start) * (start + end + 1) / 2
