"""The flags that describe a load to `simulate` and `bench`, and the limits on its size.

There are limits because both commands keep the time of every token in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import ClassVar

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet_file.defaults import MAX_RATE, MIN_RATE
from mixfleet.planner.workload.traces import Trace, TraceRequest, read_trace
from mixfleet.planner.workload.workload import Workload

MAX_REQUESTS = 2_000_000
MAX_LENGTH = 10_000_000  # tokens of one prompt, or of one answer
MAX_RUN_INPUT_TOKENS = 2_000_000_000  # each takes 8 bytes while its request is in the system
MAX_RUN_OUTPUT_TOKENS = 200_000_000  # each takes about 60 bytes until the end


@dataclass(frozen=True)
class LoadFlags:
    """A load as the user asked for it. Raises InputError for flags that are out of range or clash.

    Whatever is None is left to the plan.
    """

    # Of the whole fleet. Those that are simulated count among a run's requests.
    max_clients: ClassVar[int] = 100_000_000

    trace: str | Path | None = None
    rate: float | None = None
    clients: int | None = None
    requests: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_range("--rate", self.rate, MIN_RATE, MAX_RATE)
        _check_range("--clients", self.clients, 1, self.max_clients, whole=True)
        _check_range("--requests", self.requests, 1, MAX_REQUESTS, whole=True)
        _check_range("--input-tokens", self.input_tokens, 1, MAX_LENGTH)
        _check_range("--output-tokens", self.output_tokens, 1, MAX_LENGTH)
        if self.rate and self.clients:
            raise InputError(
                "Give --rate or --clients, not both: closed-loop clients set the rate."
            )
        if self.trace and (self.input_tokens or self.output_tokens):
            raise InputError("A trace gives the lengths: drop --input-tokens and --output-tokens.")

    def with_lengths(self, workload: Workload) -> Workload:
        """The workload, or one of fixed lengths if a flag gives either length."""
        if not (self.input_tokens or self.output_tokens):
            return workload
        return Workload(
            self.input_tokens or workload.input_tokens,
            self.output_tokens or workload.output_tokens,
            workload.prefix_hit_rate,
        )

    def read_trace(self) -> Trace | None:
        """The first `requests` rows of the trace, if one was given."""
        if not self.trace:
            return None
        trace = read_trace(self.trace)
        return replace(trace, requests=trace.requests[: self.requests])


def _check_range(
    flag: str, value: float | None, least: float, most: float, *, whole: bool = False
) -> None:
    if value is None:
        return
    if not isinstance(value, Real) or not value > 0:
        raise InputError(f"{flag} must be a number above zero, not {value!r}.")
    if value > most:
        raise InputError(f"{flag} is {value:,}, and the limit is {most:,}. Give less.")
    if value < least:
        raise InputError(f"{flag} is {value}, and the least is {least:g}. Give more.")
    if whole and not isinstance(value, Integral):
        raise InputError(f"{flag} must be a whole number, not {value}.")


def check_drawn(count: float, workload: Workload, remedy: str) -> None:
    """Raise InputError if so many requests of this workload are too much for one run."""
    _check_run(count, count * workload.input_tokens, count * workload.output_tokens, remedy)


def check_replayed(requests: Sequence[TraceRequest], remedy: str) -> None:
    """Raise InputError if these requests are too much for one run."""
    input_tokens = sum(request.input_tokens for request in requests)
    output_tokens = sum(request.output_tokens for request in requests)
    _check_run(len(requests), input_tokens, output_tokens, remedy)


def _check_run(requests: float, input_tokens: float, output_tokens: float, remedy: str) -> None:
    for amount, most, what in (
        (requests, MAX_REQUESTS, "requests"),
        (input_tokens, MAX_RUN_INPUT_TOKENS, "prompt tokens"),
        (output_tokens, MAX_RUN_OUTPUT_TOKENS, "output tokens"),
    ):
        if amount > most:
            raise InputError(
                f"This load comes to {amount:,.0f} {what}, and a run has memory for at most "
                f"{most:,}. {remedy}"
            )
