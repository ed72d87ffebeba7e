"""What `serve` and `gateway` share: the flags of the endpoint, and the process that runs it."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli.output import note
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.api.http.recording import TraceRecorder
    from mixfleet.api.http.server import ServerOptions
    from mixfleet.executor.control.running_plan import RunningModels, RunningPlan
    from mixfleet.planner.plan.schema import AnyPlan

DEFAULT_HOST, DEFAULT_PORT, DEFAULT_DRAIN_S = "127.0.0.1", 8000, 25

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
Port = Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")]
ApiKeys = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY",
        help="A key that clients may use, with a prefix cache of its own. May be repeated. "
        "By default, $MIXFLEET_API_KEY.",
    ),
]
ApiKeyFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="More such keys, one on each line.")
]
NoAuth = Annotated[
    bool, typer.Option("--no-auth", help="Allow listening beyond loopback with no key.")
]
ServedModelName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The name in requests. By default, the model's.")
]
RecordTrace = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Add each request's time and lengths, for plan --trace."),
]
MaxQueue = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Requests that may wait for their first token."),
]
DrainTimeout = Annotated[
    int, typer.Option(metavar="SECONDS", min=0, help="For open requests to finish after SIGTERM.")
]


def prepare_process() -> Callable[[], bool]:
    """Set up signals and the log. The result tells whether a SIGHUP has come since."""
    hang_ups = []  # they are obeyed once the server is up
    signal.signal(signal.SIGHUP, lambda number, _: hang_ups.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    # Outside `run` there is nothing to clean up, and a KeyboardInterrupt that lands in a
    # library's import or exit handlers comes out as a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    return lambda: bool(hang_ups)


def leave_out_torch() -> None:
    """Keep transformers from importing torch, which only workers need. Call it before that import.

    It would add seconds to the start, and double the front end's memory.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that there is none


def endpoint_name(plan: "AnyPlan", given: str | None) -> str | None:
    if given and len(plan.models) > 1:
        raise InputError("--served-model-name is for one model. Each of 'models' has its 'name'.")
    return given


def recorders(plan: "AnyPlan", path: Path | None) -> dict[str, "TraceRecorder"]:
    """A recorder for each model. Of several, each has its name in its file's: trace.chat.csv."""
    from mixfleet.api.export.names import file_stem
    from mixfleet.api.http.recording import TraceRecorder

    if not path:
        return {}
    names = [each.served_name for each in plan.models]
    if len(names) == 1:
        return {names[0]: TraceRecorder(path)}
    return {
        n: TraceRecorder(path.parent / f"{path.stem}.{file_stem(n)}{path.suffix}") for n in names
    }


def run(
    models: "RunningModels[RunningPlan]", claimed: socket.socket, options: "ServerOptions"
) -> None:
    """Serve until a signal ends it."""
    import asyncio

    from mixfleet.api.http.port import url_of
    from mixfleet.api.http.server import serve

    def ready() -> None:
        names = options.name or ", ".join(each.served_name for each in models.plan.models)
        note(f"Serving {names} at {url_of(claimed)}/v1 (Ctrl-C stops it)")

    asyncio.run(serve(models, claimed, options, ready))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the event loop restored Python's
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
