"""The kinds of load that a simulation takes, and the requests that are drawn for them."""

import itertools
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from math import isqrt
from random import Random

from mixfleet.common.errors import InputError
from mixfleet.planner.plan.placement import PAGE_TOKENS
from mixfleet.planner.workload.from_trace import trace_of
from mixfleet.planner.workload.sessions import Sessions, Turn, interleaved_turns
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS, Workload

Lengths = tuple[int, int]  # input and output

_STRATIFIED_RUN = 256  # requests
_MAX_SPAN_YEARS = 1000  # much later, a step is too short to move the clock
_YEAR_S = 365 * 86400
_PAGES_A_PROMPT = 64  # at least, in a usual one, however large pages are made
_MOST_OPEN_SESSIONS = 50_000
_PAST_TURNS = 8  # drawn for each open session, so that hardly any has never been seen


@dataclass(frozen=True)
class Poisson:
    """Random arrivals, measured in steady state."""

    workload: Workload
    rate: float  # requests a second
    requests: int | None = None  # by default, what takes a second or two to simulate


@dataclass(frozen=True)
class ClosedLoop:
    """Clients that each send a request when their last one ends, measured in steady state."""

    workload: Workload
    clients: int
    requests: int | None = None
    session_rate: float = 0.0  # as many more sessions are between turns as at this request rate


@dataclass(frozen=True)
class AllAtOnce:
    """Requests given to an idle fleet, and timed from first to last as a benchmark tool does."""

    workload: Workload
    requests: int
    clients: int | None = None  # at most this many are sent at a time


@dataclass(frozen=True)
class TraceReplay:
    """A trace given to an idle fleet, and timed from first to last."""

    trace: Trace
    rate: float | None = None  # the mean to rescale its time stamps to
    prefix_hit_rate: float = 0.0  # for requests whose blocks the trace does not name


Load = Poisson | ClosedLoop | AllAtOnce | TraceReplay


def load_at(workload: Workload, rate: float, requests: int | None = None) -> Poisson | TraceReplay:
    """The load of a workload at a mean rate: its own traffic if it has any, or Poisson arrivals.

    The busiest stretches of a long trace come as fast as they would if the whole had this rate.
    With `requests`, only so many of the first are sent, at the same pace.
    """
    if not (traffic := workload.traffic):
        return Poisson(workload, rate, requests)
    trace, rate = trace_of(traffic, workload.trace or "the trace"), rate * traffic.intensity
    if requests and requests < len(traffic):
        trace = replace(trace, requests=trace.requests[:requests])
        if span_s := trace.requests[-1].arrival_s:
            rate *= requests / span_s * traffic.arrivals_s[-1] / len(traffic)
    return TraceReplay(trace, rate, workload.prefix_hit_rate)


def replayed(load: TraceReplay, rng: Random) -> Sequence[TraceRequest]:
    """A trace's requests, at its own times or at the load's rate."""
    requests, span_s = load.trace.requests, load.trace.requests[-1].arrival_s
    if load.rate is None:
        if not load.trace.timed:
            raise InputError(f"{load.trace.name} has no time stamps. Give --rate or --clients.")
        if span_s > _MAX_SPAN_YEARS * _YEAR_S:
            raise InputError(
                f"{load.trace.name} spans {span_s / _YEAR_S:.3g} years, and the limit is "
                f"{_MAX_SPAN_YEARS:,}. Check its time stamps, or rescale them with --rate."
            )
        return requests
    if span_s:
        stretch = len(requests) / load.rate / span_s
        times = [request.arrival_s * stretch for request in requests]
    else:
        times = poisson_times(len(requests), load.rate, rng)
    return arriving_at(requests, times)


def arriving_at(requests: Sequence[TraceRequest], times_s: Sequence[float]) -> list[TraceRequest]:
    return [replace(request, arrival_s=at) for request, at in zip(requests, times_s, strict=True)]


def poisson_times(count: int, rate: float, rng: Random) -> list[float]:
    """Arrival times of a Poisson process, scaled so that every seed offers exactly this rate."""
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [at * count / rate / times[-1] for at in times]


def draw_requests(workload: Workload, count: int, rng: Random) -> list[TraceRequest]:
    """Draw requests in random order, stratified so that short simulations agree."""
    ordered = _stratified(workload.requests)
    runs = -(-count // _STRATIFIED_RUN)
    offset = rng.random()
    evenly = [ordered[int((index + offset) * len(ordered) / count)] for index in range(count)]
    drawn = []
    for index in range(runs):
        run = evenly[index::runs]
        rng.shuffle(run)
        drawn += run
    return [TraceRequest(*lengths) for lengths in drawn]


def in_laps(trace: Trace) -> Iterator[TraceRequest]:
    """A trace's requests again and again, with no times. No lap shares a prefix with another."""
    for lap in itertools.count():
        for request in trace.requests:
            blocks = tuple((lap, block) for block in request.blocks)
            yield replace(request, arrival_s=0.0, blocks=blocks)


def request_of(sessions: Sessions, turn: Turn) -> TraceRequest:
    """A turn as a request, whose prompt begins with that of the turn before."""
    length = sessions.prompt_tokens(turn.number)
    blocks = tuple((turn.session, index) for index in range(-(-length // BLOCK_TOKENS)))
    return TraceRequest(length, sessions.output_tokens, blocks=blocks)


def draw_turns(
    sessions: Sessions, rate: float, running: float, cache_tokens: int, rng: Random
) -> tuple[list[TraceRequest], Iterator[TraceRequest]]:
    """Draw the past turns that caches of so many tokens may still hold, and all those to come.

    Sessions are in steady state at `rate`, with `running` of them being answered.
    """
    thinking = min(round(rate * sessions.think_time_s), _MOST_OPEN_SESSIONS)
    turns = interleaved_turns(sessions.turns, round(running), thinking, rng)
    past = list(islice(turns, _PAST_TURNS * (round(running) + thinking + 1)))
    latest: dict[int, Turn] = {}  # of each session, the most recent first
    tokens = 0
    for turn in reversed(past):
        if turn.session not in latest and tokens < 2 * cache_tokens:
            latest[turn.session] = turn
            tokens += sessions.prompt_tokens(turn.number)
    kept = list(reversed(latest.values()))
    if 2 * tokens < cache_tokens:  # sessions that have ended would evict none that go on
        kept = [turn for turn in kept if turn.number + 1 < sessions.turns]
    coming = (request_of(sessions, turn) for turn in turns)
    return [request_of(sessions, turn) for turn in kept], coming


def draw_under_way(
    lengths: Sequence[Lengths], count: int, rng: Random
) -> list[tuple[Lengths, int]]:
    """Draw the requests that a busy replica is running, each with the tokens it has produced.

    Long answers are found more often, and progress is even. The furthest along come first.
    """
    ordered = _stratified(lengths)
    ends = list(accumulate(output for _, output in ordered))
    offset = rng.random()
    places = [(index + offset) / count for index in range(count)]
    found = [ordered[bisect(ends, place * ends[-1])] for place in places]
    rng.shuffle(found)
    return [(pair, int(pair[1] * at)) for pair, at in zip(found, reversed(places), strict=True)]


def _stratified(lengths: Sequence[Lengths]) -> list[Lengths]:
    """Sort into bands of like output, each by input, so that an even sample is even in both."""
    by_output = sorted(lengths, key=lambda pair: pair[::-1])
    band = 2 * isqrt(len(lengths))
    return [
        pair
        for index, start in enumerate(range(0, len(lengths), band))
        for pair in sorted(by_output[start : start + band], reverse=index % 2 == 1)
    ]


def page_tokens_for(usual_prompt: float) -> int:
    """The size of page to simulate: counting small ones would take most of a long prompt's time."""
    page_tokens = PAGE_TOKENS
    while page_tokens < BLOCK_TOKENS and 2 * page_tokens * _PAGES_A_PROMPT <= usual_prompt:
        page_tokens *= 2
    return page_tokens


class SyntheticPrompts:
    """Token ids that are equal just where prompts are meant to share a prefix."""

    def __init__(self, prefix_hit_rate: float, page_tokens: int = PAGE_TOKENS) -> None:
        self._shared_share, self._page_tokens = prefix_hit_rate, page_tokens
        self._block_tokens: dict[object, int] = {}
        self._block_pages: dict[tuple[bytes, object], list[bytes]] = {}
        self._common_pages: list[bytes] = []
        self._last_token = 0  # token 0 is the prefix that all share

    def _new_token(self) -> int:
        self._last_token += 1
        return self._last_token

    def salt(self, request: TraceRequest) -> int | None:
        """The cache salt: None if it can share nothing, which spares the scheduler its hashing."""
        return 0 if request.blocks or self._shared_share else None

    def common_prefix(self, length: int) -> list[int]:
        return [0] * round(length * self._shared_share)

    def page_hashes(self, request: TraceRequest) -> list[bytes]:
        """Stand-ins for the hashes of its shared pages, which spare the scheduler's own."""
        if not request.blocks:
            common = round(request.input_tokens * self._shared_share) // self._page_tokens
            self._common_pages += [b"common %d" % n for n in range(len(self._common_pages), common)]
            return self._common_pages[:common]
        hashes: list[bytes] = []
        pages = BLOCK_TOKENS // self._page_tokens
        for block in request.blocks:
            if (key := (hashes[-1] if hashes else b"", block)) not in self._block_pages:
                first = len(self._block_pages) * pages
                self._block_pages[key] = [n.to_bytes(8) for n in range(first, first + pages)]
            hashes += self._block_pages[key]
        return hashes[: request.input_tokens // self._page_tokens]

    def of(self, request: TraceRequest) -> list[int]:
        length = request.input_tokens
        tokens = [] if request.blocks else self.common_prefix(length)
        for block in request.blocks:
            tokens += [self._block_tokens.setdefault(block, self._new_token())] * BLOCK_TOKENS
        return tokens[:length] + [self._new_token()] * (length - len(tokens))
