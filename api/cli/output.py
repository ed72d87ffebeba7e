"""Where commands write: results to standard output, everything else to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console, RenderableType

_QUIET_S = 2.0

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def console(*, stderr: bool = False) -> Console:
    """A console without markup, so that users' names stay plain. Style with `rich.text.Text`."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_json(document: object) -> None:
    sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")


def print_result(
    as_json: bool, document: object, report: RenderableType, warnings: Iterable[str] = ()
) -> None:
    """Print a command's result as JSON or as a report, and then its warnings."""
    if as_json:
        print_json(document)
    else:
        console().print(report)
    for warning in warnings:
        note(f"warning: {warning}")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Progress(logging.Handler):
    """Prints each step of planning with the time so far, once that is long enough to wonder."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if (elapsed_s := time.monotonic() - self._started) >= _QUIET_S:
            note(f"[{elapsed_s:3.0f} s] {record.getMessage()}")


@contextmanager
def planning_progress() -> Iterator[None]:
    """Show the steps of a long solve as plain lines, which read the same in a log."""
    log, handler = logging.getLogger("mixfleet.planner"), _Progress()
    level, propagates = log.level, log.propagate
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
