"""The flags that describe a load to `simulate` and `bench`, and the limits on its size.

There are limits because both commands keep the time of every token in memory.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import ClassVar

from mixfleet.common.errors import InputError
from mixfleet.common.validation import validate
from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.fleet_file.defaults import MAX_RATE, MAX_TURNS, MIN_RATE, Defaults
from mixfleet.planner.workload.sessions import DEFAULT_THINK_TIME_S, Sessions
from mixfleet.planner.workload.traces import Trace, TraceRequest, read_trace
from mixfleet.planner.workload.workload import Workload, workload_of_sessions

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
    turns: int | None = None
    think_time: float | str | None = None  # seconds, or text with a unit

    def __post_init__(self) -> None:
        _check_range("--rate", self.rate, MIN_RATE, MAX_RATE)
        _check_range("--clients", self.clients, 1, self.max_clients, whole=True)
        _check_range("--requests", self.requests, 1, MAX_REQUESTS, whole=True)
        _check_range("--input-tokens", self.input_tokens, 1, MAX_LENGTH)
        _check_range("--output-tokens", self.output_tokens, 1, MAX_LENGTH)
        _check_range("--turns", self.turns, 1, MAX_TURNS, whole=True)
        if self.trace and (self.turns or self.think_time_s is not None):
            raise InputError("A trace gives its own sessions: drop --turns and --think-time.")
        if self.clients and self.think_time_s:
            raise InputError("Closed-loop clients never wait: give --think-time with --rate.")
        if self.rate and self.clients:
            raise InputError(
                "Give --rate or --clients, not both: closed-loop clients set the rate."
            )
        if self.trace and (self.input_tokens or self.output_tokens):
            raise InputError("A trace gives the lengths: drop --input-tokens and --output-tokens.")

    @property
    def think_time_s(self) -> float | None:
        if self.think_time is None:
            return None
        text = self.think_time if isinstance(self.think_time, str) else f"{self.think_time:.9f} s"
        node = YamlNode({"think_time": YamlNode(text, "--think-time", "think_time")}, "flags")
        return validate(Defaults, node).think_time

    def with_lengths(self, workload: Workload) -> Workload:
        """The workload, with the flags' lengths and sessions in place of its own."""
        if self.turns or workload.sessions:
            return workload_of_sessions(self._sessions(workload))
        if self.think_time is not None:
            raise InputError("--think-time needs --turns, the requests in a session.")
        if not (self.input_tokens or self.output_tokens):
            return workload
        if workload.traffic:
            logging.getLogger(__name__).warning(
                f"Other lengths leave out the bursts and shared prefixes of {workload.trace}."
            )
        return Workload(
            self.input_tokens or workload.input_tokens,
            self.output_tokens or workload.output_tokens,
            workload.prefix_hit_rate,
        )

    def _sessions(self, workload: Workload) -> Sessions:
        lengths = round(workload.input_tokens), round(workload.output_tokens)
        own = workload.sessions or Sessions(1, DEFAULT_THINK_TIME_S, *lengths)
        return Sessions(
            self.turns or own.turns,
            own.think_time_s if self.think_time_s is None else self.think_time_s,
            self.input_tokens or own.input_tokens,
            self.output_tokens or own.output_tokens,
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
