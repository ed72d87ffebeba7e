"""How large a load `simulate` and `bench` take. Both keep the time of every token in memory."""

from collections.abc import Sequence
from numbers import Integral, Real

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet_file.defaults import MAX_RATE, MIN_RATE
from mixfleet.planner.workload.traces import TraceRequest
from mixfleet.planner.workload.workload import Workload

MAX_REQUESTS = 2_000_000
MAX_LENGTH = 10_000_000  # tokens of one prompt, or of one answer
MAX_RUN_INPUT_TOKENS = 2_000_000_000  # each takes 8 bytes while its request is in the system
MAX_RUN_OUTPUT_TOKENS = 200_000_000  # each takes about 60 bytes until the end


def check_load_flags(
    *,
    rate: float | None,
    clients: int | None,
    requests: int | None,
    input_tokens: int | None,
    output_tokens: int | None,
    max_clients: int,
) -> None:
    """Raise InputError for a flag that is outside its range."""
    ranges: dict[str, tuple[float | None, float, float]] = {
        "--rate": (rate, MIN_RATE, MAX_RATE),
        "--clients": (clients, 1, max_clients),
        "--requests": (requests, 1, MAX_REQUESTS),
        "--input-tokens": (input_tokens, 1, MAX_LENGTH),
        "--output-tokens": (output_tokens, 1, MAX_LENGTH),
    }
    for flag, (value, least, most) in ranges.items():
        if value is None:
            continue
        if not isinstance(value, Real) or not value > 0:
            raise InputError(f"{flag} must be a number above zero, not {value!r}.")
        if value > most:
            raise InputError(f"{flag} is {value:,}, and the limit is {most:,}. Give less.")
        if value < least:
            raise InputError(f"{flag} is {value}, and the least is {least:g}. Give more.")
        if flag in ("--clients", "--requests") and not isinstance(value, Integral):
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
