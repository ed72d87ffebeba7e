"""Where commands write: results to standard output, everything else to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, NamedTuple

import typer
from rich.console import Console, Group, RenderableType
from rich.rule import Rule
from rich.text import Text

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


class Result(NamedTuple):
    """What a command found for one model."""

    document: Mapping[str, object]
    report: RenderableType
    warnings: Iterable[str] = ()


def print_results(as_json: bool, results: Mapping[str, Result], *, named: bool = False) -> None:
    """Print one model's result as it is, and those of several under their names."""
    if len(results) == 1 and not named:
        print_result(as_json, *next(iter(results.values())))
        return
    document = {"models": [{"name": name, **each.document} for name, each in results.items()]}
    reports = (part for name, each in results.items() for part in (Rule(Text(name)), each.report))
    warnings = [f"{name}: {warning}" for name, each in results.items() for warning in each.warnings]
    print_result(as_json, document, Group(*reports), warnings)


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
