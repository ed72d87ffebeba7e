"""From the flags of `bench` to the requests that it sends."""

from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from mixfleet.common.errors import InputError
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.arrivals import TraceReplay, draw_lengths, poisson_times, replayed
from mixfleet.planner.simulator.limits import (
    MAX_LENGTH,
    check_drawn,
    check_load_flags,
    check_replayed,
)
from mixfleet.planner.simulator.occupancy import servable
from mixfleet.planner.workload.traces import Trace, TraceRequest, read_trace
from mixfleet.planner.workload.workload import Workload

DEFAULT_CLIENTS = 8
DEFAULT_RUN_S = 60
REQUESTS_PER_CLIENT = 5
FEWEST_REQUESTS = 20
MAX_CLIENTS = 100_000  # each holds a connection
MAX_RUN_DAYS = 30


@dataclass(frozen=True)
class LoadFlags:
    trace: Path | None = None
    rate: float | None = None
    clients: int | None = None
    requests: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_load_flags(
            rate=self.rate,
            clients=self.clients,
            requests=self.requests,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            max_clients=MAX_CLIENTS,
        )
        if self.rate and self.clients:
            raise InputError(
                "Give --rate or --clients, not both: closed-loop clients set the rate."
            )
        if self.trace and (self.input_tokens or self.output_tokens):
            raise InputError("A trace gives the lengths: drop --input-tokens and --output-tokens.")
        if not self.trace:  # as far as it can be told before the endpoint is asked for its plan
            _request_count(
                self, self.rate, Workload(self.input_tokens or 1, self.output_tokens or 1)
            )

    @property
    def leave_the_load_to_the_plan(self) -> bool:
        return replace(self, requests=None, seed=0) == LoadFlags()


@dataclass(frozen=True)
class BenchLoad:
    requests: tuple[TraceRequest, ...]
    clients: int | None = None  # each sends when its last answer ends; None goes by `arrival_s`
    prefix_hit_rate: float = 0.0  # the share of each prompt that all have in common

    @property
    def offered_requests_per_s(self) -> float | None:
        span_s = 0 if self.clients else self.requests[-1].arrival_s
        return len(self.requests) / span_s if span_s else None


def make_load(flags: LoadFlags, plan: Plan | None) -> BenchLoad:
    """The plan gives whatever the flags leave out."""
    rng = Random(flags.seed)
    workload = plan.workload if plan else Workload()
    hit_rate = workload.prefix_hit_rate
    if flags.trace:
        trace = read_trace(flags.trace)
        return _from_trace(
            replace(trace, requests=trace.requests[: flags.requests]), flags, hit_rate
        )
    if flags.input_tokens or flags.output_tokens:
        workload = Workload(
            flags.input_tokens or workload.input_tokens,
            flags.output_tokens or workload.output_tokens,
        )
    elif plan:
        workload = servable(workload, *plan.replicas) or workload

    rate = flags.rate or (plan.predicted.requests_per_s if plan else None)
    lengths = draw_lengths(workload.requests, _request_count(flags, rate, workload), rng)
    if flags.clients or not rate:
        clients = flags.clients or DEFAULT_CLIENTS
        return BenchLoad(tuple(TraceRequest(*pair) for pair in lengths), clients, hit_rate)
    times_s = poisson_times(len(lengths), rate, rng)
    requests = (TraceRequest(*pair, at_s) for pair, at_s in zip(lengths, times_s, strict=True))
    return BenchLoad(tuple(requests), None, hit_rate)


def _request_count(flags: LoadFlags, rate: float | None, workload: Workload) -> int:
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


def _from_trace(trace: Trace, flags: LoadFlags, hit_rate: float) -> BenchLoad:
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
