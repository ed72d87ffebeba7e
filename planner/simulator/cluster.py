"""The real router, in front of simulated replicas that share the network."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf
from random import Random

from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica
from mixfleet.planner.scheduling.router import Route, Router
from mixfleet.planner.scheduling.scheduler import longest_request
from mixfleet.planner.simulator.arrivals import Lengths, SyntheticPrompts
from mixfleet.planner.simulator.events import Clock, RequestRecord, Wire
from mixfleet.planner.simulator.kv_transfers import SimulatedKvTransfers
from mixfleet.planner.simulator.replica import TOKEN, SimulatedReplica, SimulatedRequest
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.traces import TraceRequest


class _Wires(dict[NetworkChannel, Wire]):
    def __missing__(self, channel: NetworkChannel) -> Wire:
        return self.setdefault(channel, Wire(channel.bandwidth_bytes_s))


class SimulatedCluster:
    """Simulates some of a fleet's replicas. The rest appear only as traffic on shared links.

    Where a sample has more prefill than decode replicas for its share, the surplus requests leave
    after their KV transfer.
    """

    def __init__(
        self,
        sample: FleetSample,
        replicas: Sequence[Replica],
        prefix_hit_rate: float,
        rng: Random,
        page_tokens: int = PAGE_TOKENS,
    ) -> None:
        self.sample = sample
        self.kept = sample.kept(replicas)
        self.replicas = {replica.name: replica for replica in sample.rewired(replicas)}
        classes = {name: sample.class_of[name] for name in self.replicas}
        counts = Counter(classes.values())
        # How many of the fleet's replicas each of these stands for, and their share of arrivals.
        self.weights = {name: len(each.replicas) / counts[each] for name, each in classes.items()}
        self.share = sample.share_of(self.replicas.values())
        self.simulated: dict[str, SimulatedReplica] = {}  # those that have been sent a request
        self.wires = _Wires(
            (channel, Wire(channel.bandwidth_bytes_s, crowding))
            for channel, crowding in sample.crowding(replicas).items()
        )
        self.records: list[RequestRecord] = []  # by arrival
        self.under_way: list[RequestRecord] = []  # already running at time 0
        self.rejected = 0
        self._clock, self._rng = Clock(), Random(rng.random())
        # Requests that leave add no load, so a prefill replica's share must shrink to match.
        self._router = Router(
            replace(r, share=sample.shares[name] * (self.kept[name] if r.role == "prefill" else 1))
            for name, r in self.replicas.items()
        )
        sampled = len(replicas) < len(sample.replicas)
        self._kv_transfers = SimulatedKvTransfers(
            sample, self._clock, self.wires, self._left_sample, sampled=sampled
        )
        self._pulls_kv = capabilities_of(sample.engine).batching_rule.pulls_kv
        self._owed: dict[str | None, float] = defaultdict(float)  # requests to keep, by pool
        self._prompts = SyntheticPrompts(prefix_hit_rate, page_tokens)
        self._page_tokens = page_tokens
        self._unsent: deque[TraceRequest] = deque()
        self._awaiting_first_token = 0  # requests, sent or not
        self._drain = True
        self._arrivals_s: deque[float] = deque([0.0])  # those to come, as far as they are known

    def start_cached(self, past: Sequence[TraceRequest]) -> None:
        """Begin with the router and the prefix caches as these earlier requests left them."""
        routes = []
        for request in past:
            prompt = self._prompts.of(request)
            if route := self._router.route(prompt, request.output_tokens):
                self._router.first_token(route)
                self._replica(route.replica).preload(prompt, self._prompts.page_hashes(request))
                routes.append(route)  # held for now, so that they spread by the replicas' shares
        for route in routes:
            self._router.release(route)

    def start_with_common_prefix(self, longest_prompt: int) -> None:
        """Begin with the prefix that all prompts share in every cache, and known to the router."""
        for name, replica in self.replicas.items():
            request = TraceRequest(min(longest_prompt, longest_request(replica.limits) - 1), 1)
            if prefix := self._prompts.common_prefix(request.input_tokens):
                self._replica(name).preload(prefix, self._prompts.page_hashes(request))
                if route := self._router.route(prefix, 1, allowed=name.__eq__):
                    self._router.release(route)

    def start_under_way(self, replica: str, requests: Sequence[tuple[Lengths, int]]) -> None:
        """Begin with requests that have already produced so many tokens, as many as fit."""
        simulated, started = self._replica(replica), {}
        for (prompt, output), produced in requests:
            if (produced := max(produced, 1)) < output:
                asked = TraceRequest(prompt, output)
                tokens = self._prompts.of(asked) + [*TOKEN] * (produced - 1)
                record = RequestRecord(Route(replica, 0), 0.0, prompt, output, produced, replica)
                request = SimulatedRequest(
                    record, tokens, output - produced + 1, self._prompts.salt(asked)
                )
                request.page_hashes = self._prompts.page_hashes(asked)
                simulated.scheduler.expect(request)
                started[request.id] = record
        reserved = [request.id for request in simulated.scheduler.reservations()]
        for id in started.keys() - reserved:
            simulated.scheduler.abort(id)
        for id, route in zip(reserved, self._routes_to(replica, len(reserved)), strict=True):
            started[id].route = route
            self.under_way.append(started[id])
        simulated.resume_under_way(reserved)

    def run(
        self,
        timed: Sequence[TraceRequest],
        in_turn: Sequence[TraceRequest] = (),
        *,
        drain: bool = True,
    ) -> None:
        """Send `timed` in order, each at its time, and one of `in_turn` whenever a request ends.

        Without `drain`, stop as soon as every request has its first token.
        """
        self._unsent.extend(in_turn)
        self._awaiting_first_token, self._drain = len(timed) + len(in_turn), drain
        # One replica's request may end at any time, and its client send the next to another.
        thereafter_s = 0.0 if in_turn and len(self.replicas) > 1 else inf
        self._arrivals_s = deque([*(request.arrival_s for request in timed), thereafter_s])
        for request in timed:
            self._clock.at(request.arrival_s, self._arrive, request)
        self._clock.run()

    @property
    def quiet_until_s(self) -> float:
        return self._arrivals_s[0]

    def running_at_last_arrival(self) -> Counter[str]:
        """Requests between their first token and their last, by the replica that decodes them."""
        at_s = self.records[-1].arrival_s if self.records else 0.0
        records = self.under_way + self.records
        return Counter(r.decoder for r in records if r.decoder and r.running_at(at_s))

    def reserved(self, request: SimulatedRequest) -> None:
        self._kv_transfers.reserved(request)

    def chunk_issued(self, request: SimulatedRequest) -> None:
        """Begin a request's KV transfer at its first chunk, unless its KV is to be pulled."""
        if not self._pulls_kv:
            self._begin_transfer(request)

    def chunk_done(self, request: SimulatedRequest, end: int) -> None:
        """Pass a chunk's KV to its transfer, and note the first token after a prompt's last."""
        record, whole = request.record, end == request.prompt_tokens
        if request.hand_off:
            if self._pulls_kv and whole:
                self._begin_transfer(request)
            self._kv_transfers.computed(request, end)
        if whole and end == record.prefilled and len(record.token_times_s) == 1:
            self._first_token(record)

    def ended(self, record: RequestRecord) -> None:
        self._router.release(record.route)
        self._send_next()

    def _begin_transfer(self, request: SimulatedRequest) -> None:
        """Choose a decode replica, and ask it for pages."""
        record, source = request.record, self.simulated[request.record.route.replica]
        target = self._router.choose_decoder(record.route)
        assert target
        pool = self.sample.pool_of[target]
        self._owed[pool] += self.kept[target]
        record.decoder = target if self._owed[pool] >= 0.5 else None
        if record.decoder:
            self._owed[pool] -= 1
        self._kv_transfers.begin(source, request, self._replica(target))

    def _first_token(self, record: RequestRecord) -> None:
        record.prefilled += 1
        self._router.first_token(record.route)
        self._count_start()

    def _left_sample(self, record: RequestRecord) -> None:
        """End a request whose KV has reached a decode replica that is not simulated."""
        if self._pulls_kv:
            record.token_times_s.append(self._clock.now_s)
            self._first_token(record)
        self.ended(record)

    def _routes_to(self, replica: str, count: int) -> Iterable[Route]:
        """Count requests that a replica is already decoding in the router's loads."""
        if self.replicas[replica].role == "both":
            return [self._router.assign(replica) for _ in range(count)]
        sources = [name for name, r in self.replicas.items() if replica in r.hands_off_to]
        shares = [self.sample.shares[name] for name in sources]
        chosen = self._rng.choices(sources, shares, k=count)
        return [self._router.assign(source, replica) for source in chosen]

    def _replica(self, name: str) -> SimulatedReplica:
        if name not in self.simulated:
            self.simulated[name] = SimulatedReplica(
                self.replicas[name],
                self.sample,
                self._clock,
                self.wires,
                self,
                self._rng,
                self._page_tokens,
            )
        return self.simulated[name]

    def _arrive(self, request: TraceRequest) -> None:
        if len(self._arrivals_s) > 1:
            self._arrivals_s.popleft()
        output, salt = request.output_tokens, self._prompts.salt(request)
        fits = request.input_tokens + output <= self._router.max_context
        prompt = self._prompts.of(request) if fits else None
        if prompt and (route := self._router.route(prompt, output, unique=salt is None)):
            record = RequestRecord(
                route, self._clock.now_s, len(prompt), output, decoder=route.replica
            )
            self.records.append(record)
            simulated = self._replica(route.replica)
            hand_off = simulated.replica.role == "prefill" and output > 1
            sent = SimulatedRequest(record, prompt, output, salt)
            sent.page_hashes = self._prompts.page_hashes(request)
            if hand_off and self._pulls_kv:
                sent.times_s = []  # the client never sees the token that the prefill samples
            simulated.scheduler.add(sent, hand_off=hand_off)
            simulated.wake()
        else:
            self.rejected += 1
            self._count_start()
            self._send_next()

    def _count_start(self) -> None:
        self._awaiting_first_token -= 1
        if not self._awaiting_first_token and not self._drain:
            self._clock.stop()

    def _send_next(self) -> None:
        if self._unsent:
            self._clock.at(self._clock.now_s, self._arrive, self._unsent.popleft())
