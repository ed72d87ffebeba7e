"""Arguments and options that mean the same in several commands."""

from pathlib import Path
from typing import Annotated

import typer

PlanPath = Annotated[
    Path, typer.Argument(metavar="PLAN", help="A file saved by `mixfleet plan -o`.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace a file that this command did not write.")
]
RayAddress = Annotated[
    str | None,
    typer.Option("--ray", metavar="ADDRESS", help="Serve on this Ray cluster, not this machine."),
]

# The load of `simulate` and `bench`.
Trace = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Replay this CSV or JSON Lines trace.")
]
Rate = Annotated[
    float | None,
    typer.Option(metavar="N", help="Requests a second; by default the plan's. Rescales a trace."),
]
Clients = Annotated[
    int | None,
    typer.Option(
        "--clients", "--concurrency", metavar="N", help="Closed-loop clients, in place of a rate."
    ),
]
Requests = Annotated[int | None, typer.Option(metavar="N", help="How many requests to send.")]
InputTokens = Annotated[
    int | None, typer.Option(metavar="N", help="A fixed prompt length, in place of the plan's.")
]
OutputTokens = Annotated[
    int | None, typer.Option(metavar="N", help="A fixed answer length, in place of the plan's.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Of arrivals and lengths.")]
