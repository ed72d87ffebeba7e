"""The real router, in front of simulated replicas that share the network."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from random import Random

from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.scheduling.router import Route, Router
from mixfleet.planner.simulator.arrivals import Lengths, SyntheticPrompts
from mixfleet.planner.simulator.events import Clock, RequestRecord, Wire
from mixfleet.planner.simulator.replica import (
    TOKEN,
    SimulatedKvTransfers,
    SimulatedReplica,
    SimulatedRequest,
)
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.traces import TraceRequest


class _Wires(dict[NetworkChannel, Wire]):
    def __missing__(self, channel: NetworkChannel) -> Wire:
        return self.setdefault(channel, Wire(channel.bandwidth_bytes_s))


class SimulatedCluster:
    """Runs some of a layout's replicas. The rest appear only as traffic on shared links.

    Where a sample has more prefill than decode replicas for its share, the surplus requests leave
    after their hand-off.
    """

    def __init__(
        self, layout: FleetSample, replicas: Sequence[Replica], prefix_hit_rate: float, rng: Random
    ) -> None:
        self.layout = layout
        self.kept = layout.kept(replicas)
        self.replicas = {replica.name: replica for replica in layout.rewired(replicas)}
        self.pipelines: dict[str, SimulatedReplica] = {}  # those that have been sent a request
        self.wires = _Wires(
            (channel, Wire(channel.bandwidth_bytes_s, crowding))
            for channel, crowding in layout.crowding(replicas).items()
        )
        self.jobs: list[RequestRecord] = []  # by arrival
        self.under_way: list[RequestRecord] = []  # already running at time 0
        self.rejected = 0
        self._clock, self._rng = Clock(), Random(rng.random())
        # Requests that leave add no load, so a prefill replica's share must shrink to match.
        self._router = Router(
            replace(r, share=layout.shares[name] * (self.kept[name] if r.role == "prefill" else 1))
            for name, r in self.replicas.items()
        )
        sampled = len(replicas) < len(layout.replicas)
        self._hand_offs = SimulatedKvTransfers(
            layout, self._clock, self.wires, self.ended, sampled=sampled
        )
        self._owed: dict[str | None, float] = defaultdict(float)  # requests to keep, by pool
        self._prompts = SyntheticPrompts(prefix_hit_rate)
        self._unsent: deque[TraceRequest] = deque()
        self._unstarted = 0  # requests, sent or not, that are yet to get a first token
        self._drain = True

    def start_under_way(self, replica: str, requests: Sequence[tuple[Lengths, int]]) -> None:
        """Begin with requests that have already produced so many tokens, as many as fit."""
        pipeline, started = self._pipeline(replica), {}
        longest = max(prompt for (prompt, _), _ in requests)
        if prefix := self._prompts.common_prefix(longest):
            pipeline.preload(prefix)
        for (prompt, output), produced in requests:
            if (produced := max(produced, 1)) < output:
                asked = TraceRequest(prompt, output)
                tokens = self._prompts.of(asked) + [*TOKEN] * (produced - 1)
                job = RequestRecord(Route(replica, 0), 0.0, prompt, output, produced, replica)
                request = SimulatedRequest(
                    job, tokens, output - produced + 1, self._prompts.salt(asked)
                )
                pipeline.scheduler.expect(request)
                started[request.id] = job
        reserved = [request.id for request in pipeline.scheduler.reservations()]
        for id in started.keys() - reserved:
            pipeline.scheduler.abort(id)
        for id, route in zip(reserved, self._claims(replica, len(reserved)), strict=True):
            pipeline.scheduler.resume(id, TOKEN)
            started[id].route = route
            self.under_way.append(started[id])
        pipeline.wake()

    def run(
        self,
        timed: Sequence[TraceRequest],
        in_turn: Sequence[TraceRequest] = (),
        *,
        drain: bool = True,
    ) -> None:
        """Send `timed` at their arrival times, and one of `in_turn` whenever a request ends.

        Without `drain`, stop as soon as every request has its first token.
        """
        self._unsent.extend(in_turn)
        self._unstarted, self._drain = len(timed) + len(in_turn), drain
        for request in timed:
            self._clock.at(request.arrival_s, self._arrive, request)
        self._clock.run()

    def running_at_last_arrival(self) -> Counter[str]:
        """Requests between their first token and their last, by the replica that decodes them."""
        at_s = self.jobs[-1].arrival_s if self.jobs else 0.0
        jobs = self.under_way + self.jobs
        return Counter(job.decoder for job in jobs if job.decoder and job.running_at(at_s))

    def reserved(self, request: SimulatedRequest) -> None:
        self._hand_offs.reserved(request)

    def chunk_issued(self, request: SimulatedRequest) -> None:
        """The first of a request that is to be handed off."""
        job, source = request.job, self.pipelines[request.job.route.replica]
        target = self._router.hand_off(job.route)
        assert target
        pool = self.layout.pool_of[target]
        self._owed[pool] += self.kept[target]
        job.decoder = target if self._owed[pool] >= 0.5 else None
        self._owed[pool] -= bool(job.decoder)
        self._hand_offs.begin(source, request, self._pipeline(target))

    def chunk_done(self, request: SimulatedRequest, end: int) -> None:
        job = request.job
        if request.hand_off:
            self._hand_offs.computed(request, end)
        if end == request.prompt_tokens and job.prefilled == end and len(job.token_times_s) == 1:
            job.prefilled += 1
            job.cached_tokens = request.cached_tokens
            self._router.first_token(job.route)
            self._count_start()

    def ended(self, job: RequestRecord) -> None:
        self._router.release(job.route)
        self._send_next()

    def _claims(self, replica: str, count: int) -> Iterable[Route]:
        if self.replicas[replica].role == "both":
            return [self._router.assign(replica) for _ in range(count)]
        sources = [name for name, r in self.replicas.items() if replica in r.hands_off_to]
        shares = [self.layout.shares[name] for name in sources]
        chosen = self._rng.choices(sources, shares, k=count)
        return [self._router.assign(source, replica) for source in chosen]

    def _pipeline(self, name: str) -> SimulatedReplica:
        if name not in self.pipelines:
            self.pipelines[name] = SimulatedReplica(
                self.replicas[name], self.layout, self._clock, self.wires, self, self._rng
            )
        return self.pipelines[name]

    def _arrive(self, request: TraceRequest) -> None:
        output, salt = request.output_tokens, self._prompts.salt(request)
        fits = request.input_tokens + output <= self._router.max_context
        prompt = self._prompts.of(request) if fits else None
        if prompt and (route := self._router.route(prompt, output, unique=salt is None)):
            job = RequestRecord(
                route, self._clock.now_s, len(prompt), output, decoder=route.replica
            )
            self.jobs.append(job)
            pipeline = self._pipeline(route.replica)
            hand_off = pipeline.replica.role == "prefill" and output > 1
            pipeline.scheduler.add(SimulatedRequest(job, prompt, output, salt), hand_off=hand_off)
            pipeline.wake()
        else:
            self.rejected += 1
            self._count_start()
            self._send_next()

    def _count_start(self) -> None:
        self._unstarted -= 1
        if not self._unstarted and not self._drain:
            self._clock.stop()

    def _send_next(self) -> None:
        if self._unsent:
            self._clock.at(self._clock.now_s, self._arrive, self._unsent.popleft())
