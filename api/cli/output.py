"""Where commands write: results to standard output, everything else to standard error."""

import json
import sys
from collections.abc import Iterable
from typing import Annotated

import typer
from rich.console import Console, RenderableType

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
