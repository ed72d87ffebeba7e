"""`mixfleet doctor`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group
from rich.text import Text

from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.output import JsonFlag, note, print_result

if TYPE_CHECKING:
    from mixfleet.executor.tools.doctor.doctor import Check, Health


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
    print_result(as_json, {"passed": health.passed, **asdict(health)}, _report(health))
    if not health.passed:
        raise typer.Exit(1)


def _report(health: "Health") -> Group:
    """Every failure, and a count of the checks that passed."""
    lines = []
    for card in health.cards:
        kernels = card.kernels and f"{card.kernels} kernels"
        facts = [card.name, kernels, *map(" ".join, card.versions.items())]
        lines.append(Text.assemble((f"{card.device}: ", "bold"), ", ".join(filter(None, facts))))
        lines += _outcomes(card.checks)
    if health.links:
        lines += [Text("Links:", "bold"), *_outcomes(health.links)]
    return Group(*lines, Text("All checks passed." if health.passed else "Some checks failed."))


def _outcomes(checks: Sequence["Check"]) -> Iterator[Text]:
    failed = [check for check in checks if check.problem]
    yield Text(f"  {len(checks) - len(failed)} of {len(checks)} passed")
    for check in failed:
        yield Text.assemble(("  FAILED ", "bold red"), f"{check.subject} {check.problem}")
