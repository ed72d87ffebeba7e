"""From the flags of `bench` to the requests and prompts that it sends."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from random import Random

from mixfleet.common.errors import InputError
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.arrivals import (
    TraceReplay,
    arriving_at,
    draw_requests,
    load_at,
    poisson_times,
    replayed,
    request_of,
)
from mixfleet.planner.simulator.limits import MAX_LENGTH, LoadFlags, check_drawn, check_replayed
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.workload.sessions import Sessions, Turn
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS, Workload, workload_of_sessions

DEFAULT_CLIENTS = 8
DEFAULT_RUN_S = 60
REQUESTS_PER_CLIENT = 5
FEWEST_REQUESTS = 20
MAX_RUN_DAYS = 30
# After a space, each is one token in the common vocabularies, so a length needs no tokenizer.
_WORDS = """
the of and to in is was for on as with by at from that this it not are be have one all can will
new time year day way man world life hand part child eye place work week case point number group
fact home water room mother area money story month book job word side kind head house service
friend father power hour game line end law car city name team minute idea body back face level
office door health person art war history party result change morning reason girl moment air
force food road river light table music paper field market price plan tree land fire ground
good first last long great little old right big high small large next early young few public
"""
WORDS = tuple(_WORDS.split())


class BenchFlags(LoadFlags):
    """The flags of `bench`. A load that is too large is refused before any connection is made."""

    max_clients = 100_000  # each holds a connection

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.trace:  # as far as it can be told before the endpoint is asked for its plan
            smallest = workload_of_sessions(Sessions(1, 0.0, 1, 1))
            _request_count(self, self.rate, self.with_lengths(smallest))

    @property
    def leave_the_load_to_the_plan(self) -> bool:
        return replace(self, requests=None, seed=0) == BenchFlags()


@dataclass(frozen=True)
class BenchLoad:
    """The requests to send, by the clock or from closed-loop clients."""

    requests: tuple[TraceRequest, ...]
    clients: int | None = None  # each sends when its last answer ends; None goes by `arrival_s`
    prefix_hit_rate: float = 0.0  # the share of each prompt that all have in common
    # Each run of so many requests is a session. A turn is sent when the one before has ended and
    # its own think time has passed, so only the first goes by `arrival_s`.
    turns: int = 1
    think_times_s: tuple[float, ...] = ()

    @property
    def offered_requests_per_s(self) -> float | None:
        span_s = 0 if self.clients else self.requests[-1].arrival_s
        return len(self.requests) / span_s if span_s else None


def make_load(flags: BenchFlags, plan: Plan | None) -> BenchLoad:
    """The load that the flags ask for. The plan gives whatever they leave out."""
    rng = Random(flags.seed)
    workload = plan.workload if plan else Workload()
    hit_rate = workload.prefix_hit_rate
    if trace := flags.read_trace():
        return _from_trace(trace, flags, hit_rate)
    workload = flags.with_lengths(workload)
    if plan and workload is plan.workload:
        workload = servable(workload, *plan.replicas) or workload

    rate = flags.rate or (plan.predicted.requests_per_s if plan else None)
    if workload.sessions:
        return _from_sessions(workload.sessions, _request_count(flags, rate, workload), flags, rate)
    count = _request_count(flags, rate, workload)
    if (
        rate
        and not flags.clients
        and isinstance(own := load_at(workload, rate, count), TraceReplay)
    ):
        longest = workload.longest
        fitting = [r for r in replayed(own, rng) if r.input_tokens + r.output_tokens <= longest]
        if fitting:
            _check_span(fitting[-1].arrival_s)
            return BenchLoad(tuple(fitting), None, hit_rate)
    requests = draw_requests(workload, count, rng)
    if flags.clients or not rate:
        return BenchLoad(tuple(requests), flags.clients or DEFAULT_CLIENTS, hit_rate)
    requests = arriving_at(requests, poisson_times(len(requests), rate, rng))
    return BenchLoad(tuple(requests), None, hit_rate)


def _from_sessions(
    sessions: Sessions, requests: int, flags: BenchFlags, rate: float | None
) -> BenchLoad:
    """Whole sessions, enough for so many requests. They begin at random, or as clients are free."""
    rng, turns = Random(flags.seed), sessions.turns
    count = -(-requests // turns)
    clients = (flags.clients or DEFAULT_CLIENTS) if flags.clients or not rate else None
    if clients and not flags.requests:
        count = max(count, clients)
    check_drawn(count * turns, workload_of_sessions(sessions), "Give fewer --turns or --requests.")
    starts_s = poisson_times(count, rate / turns, rng) if rate and not clients else [0.0] * count
    drawn = tuple(
        replace(request_of(sessions, Turn(session, number)), arrival_s=start_s)
        for session, start_s in enumerate(starts_s)
        for number in range(turns)
    )
    mean_s = 0.0 if flags.clients else sessions.think_time_s
    _check_span(starts_s[-1] + mean_s * (turns - 1))
    think_times_s = tuple(mean_s * rng.expovariate(1) for _ in drawn)
    return BenchLoad(drawn, clients, turns=turns, think_times_s=think_times_s)


def _request_count(flags: BenchFlags, rate: float | None, workload: Workload) -> int:
    """How many requests to draw. Raises InputError if the run would be too large or too long."""
    if flags.clients or not rate:
        usual = REQUESTS_PER_CLIENT * (flags.clients or DEFAULT_CLIENTS)
        count = flags.requests or max(FEWEST_REQUESTS, usual)
    else:
        count = flags.requests or max(FEWEST_REQUESTS, round(DEFAULT_RUN_S * rate))
        _check_span(count / rate)
    check_drawn(count, workload, "Give fewer --requests, or shorter lengths.")
    return count


def _check_span(span_s: float) -> None:
    if (days := span_s / 86400) > MAX_RUN_DAYS:
        raise InputError(
            f"Sending this load would take {days:,.1f} days, and the limit is {MAX_RUN_DAYS}. "
            "Give a higher --rate, or fewer --requests."
        )


def _from_trace(trace: Trace, flags: BenchFlags, hit_rate: float) -> BenchLoad:
    if (longest := max(request.input_tokens for request in trace.requests)) > MAX_LENGTH:
        raise InputError(
            f"{trace.name} has a prompt of {longest:,} tokens, and the limit is {MAX_LENGTH:,}. "
            "Remove that row."
        )
    check_replayed(trace.requests, "Keep the trace's first rows with --requests.")
    if flags.clients:
        return BenchLoad(
            tuple(replace(r, blocks=()) for r in trace.requests), flags.clients, hit_rate
        )
    requests = tuple(replayed(TraceReplay(trace, flags.rate), Random(flags.seed)))
    _check_span(requests[-1].arrival_s)
    return BenchLoad(requests, None, hit_rate)


class BenchPrompts:
    """Random prompts, which share a prefix only where the load means them to.

    They are token ids below `vocab`, or text where the vocabulary is not known. They follow no
    seed: a run that repeated the last one's would find them in the prefix cache.
    """

    def __init__(self, vocab: int | None, prefix_hit_rate: float = 0.0) -> None:
        self._vocab, self._shared_share = vocab, prefix_hit_rate
        self._rng = Random()
        self._nonce = self._rng.random()

    def of(self, request: TraceRequest) -> str | list[int]:
        length = request.input_tokens
        tokens = [token for block in request.blocks for token in self._shared(block, BLOCK_TOKENS)]
        tokens = tokens[:length] or self._shared(None, round(length * self._shared_share))
        tokens += self._draw(self._rng, length - len(tokens))
        return tokens if self._vocab else "".join(f" {WORDS[index]}" for index in tokens)

    def _shared(self, name: Hashable, count: int) -> list[int]:
        return self._draw(Random(f"{self._nonce} {name!r}"), count)

    def _draw(self, rng: Random, count: int) -> list[int]:
        return rng.choices(range(self._vocab or len(WORDS)), k=count)
