"""Arguments and options that mean the same in several commands."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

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

ModelName = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME", help="Of a plan's several models, this one."),
]

# The load of `simulate` and `bench`.
TraceFile = Annotated[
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
Turns = Annotated[
    int | None, typer.Option(metavar="N", help="Sessions, whose every turn resends those before.")
]
ThinkTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="The mean pause between turns, such as 30s.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Of arrivals and lengths.")]


def finite(value: float) -> float:
    """Refuse an option's NaN, which would pass every check, and infinity, which JSON lacks."""
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


# The flags that `plan` and `serve` share.

_WORKLOAD, _GOAL, _CHOICES = "Workload", "Goal", "Choices left to the solver"

# Each has its type, metavar, help panel and help.
_FLAGS: dict[str, tuple[type, str, str, str]] = {
    "model": (str, "MODEL", _WORKLOAD, "A Hub id, a folder, a config.json or one of `models`."),
    "input_tokens": (int, "N", _WORKLOAD, "Prompt length. 1,024 by default."),
    "output_tokens": (int, "N", _WORKLOAD, "Answer length. 256 by default."),
    "trace": (str, "FILE", _WORKLOAD, "Plan for the requests of a CSV or JSON Lines trace."),
    "arrivals": (str, "KIND", _WORKLOAD, "trace (the default, given time stamps) or poisson."),
    "turns": (int, "N", _WORKLOAD, "Sessions, whose every turn resends those before."),
    "think_time": (str, "TIME", _WORKLOAD, "The mean pause between turns. 30s by default."),
    "prefix_hit_rate": (float, "F", _WORKLOAD, "The share of each prompt that is common to all."),
    "max_context": (int, "N", _WORKLOAD, "The longest request that must be servable."),
    "ttft": (str, "TIME", _GOAL, "Target for the time to first token, such as 5s."),
    "tpot": (str, "TIME", _GOAL, "Target for the time per output token: auto, none or 50ms."),
    "percentile": (float, "P", _GOAL, "Of requests that must meet the targets. 99 by default."),
    "objective": (str, "GOAL", _GOAL, "throughput (the default), latency or cost."),
    "rate": (float, "N", _GOAL, "Requests a second to hold. Beyond the fleet: what to buy."),
    "survive": (int, "N", _GOAL, "Hold the rate and the targets with any N hosts lost."),
    "weights": (str, "LIST", _CHOICES, "Among fp32, bf16, fp16, fp8, int8, int4 and w8a8."),
    "kv": (str, "LIST", _CHOICES, "Among fp32, bf16, fp16, fp8, int8 and int4."),
    "speculate": (str, "DRAFT", _CHOICES, "Allow speculation: ngram, mtp or a draft model."),
    "acceptance": (float, "P", _CHOICES, "The chance that one more draft token is accepted."),
    "disaggregate": (str, "WHEN", _CHOICES, "Split prefill from decode: auto, never or always."),
    "engine": (str, "NAME|FILE", _CHOICES, "native or vllm. By default native, if it can."),
    "max_weight_share": (float, "F", _CHOICES, "The most of a card that weights may take."),
    "advise": (bool, "", _GOAL, "Also solve what-ifs: formats, speculation, network, hosts."),
}


def with_planning_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `plan`. Those that the user typed arrive in `flags`."""

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        typed = {name: arguments.pop(name) for name in _FLAGS}
        command(**arguments, flags={k: value for k, value in typed.items() if value is not None})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    parameters = [*own, *map(_parameter, _FLAGS)]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_flags


def _parameter(name: str) -> inspect.Parameter:
    kind, metavar, panel, text = _FLAGS[name]
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, metavar=metavar or None, help=text, rich_help_panel=panel)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
