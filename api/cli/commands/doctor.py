"""`mixfleet doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.output import JsonFlag, console, note, print_json


def command(
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="Check only this one, as in cuda:1 or cpu. Repeat it for more.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="Compare the kernels at the shape of this built-in model or config.json; "
            "on a GPU, by default Llama-3.1-8B.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine's cards, links and kernels against the reference."""
    require_serve_extra("The doctor")
    import asyncio

    from mixfleet.api.reports.health import health_report
    from mixfleet.executor.tools.doctor.doctor import CardHealth, Check, Health, examine_machine
    from mixfleet.executor.tools.probe.discovery import discover, host_name

    if not devices:
        host, devices = discover(host_name(), [])
    if devices:
        named = dict.fromkeys("cuda:0" if each == "cuda" else each for each in devices)
        health = asyncio.run(examine_machine(list(named), model, note))
    else:  # the driver has cards that torch does not
        unusable = "cannot use it. Install a CUDA build, and check CUDA_VISIBLE_DEVICES."
        cards = [
            CardHealth(f"cuda:{index}", [Check("torch", unusable)], card.name)
            for index, card in enumerate(host.cards)
        ]
        health = Health(cards, [])
    if as_json:
        print_json({"passed": health.passed, **asdict(health)})
    else:
        console().print(health_report(health))
    if not health.passed:
        raise typer.Exit(1)
