"""`mixfleet plan`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixfleet.api.cli.options import Force, with_planning_flags
from mixfleet.api.cli.output import JsonFlag, console, note
from mixfleet.common.outputs import Inputs, OutputFile, check_outputs

if TYPE_CHECKING:
    from mixfleet.planner.options import PlanOptions
    from mixfleet.planner.plan.schema import Plan

# On a page, unasked. Each what-if is a solve, and on a larger fleet they add up to minutes.
_MOST_CARDS_ADVISED = 64


@with_planning_flags
def command(
    fleet: Annotated[Path, typer.Argument(metavar="FLEET", help="A fleet file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PLAN", help="Save the plan here.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the plan on one web page.")
    ] = None,
    force: Force = False,
    as_json: JsonFlag = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Find the best placement of a model on a fleet, and print it."""
    from mixfleet.api.reports.plan import plan_report
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.options import make_options
    from mixfleet.planner.plan.file import PLAN_FILE, plan_to_json
    from mixfleet.planner.planning import plan_for

    described = load_fleet(fleet)
    if html and len(described.cards) <= _MOST_CARDS_ADVISED and "advise" not in described.defaults:
        flags = flags | {"advise": True}
    brief = make_options(described, flags)
    saved = OutputFile(output, PLAN_FILE, force) if output else None
    page = _page_output(html, force) if html else None
    check_outputs(
        [*filter(None, (saved, page))], {"the fleet file": fleet, **_inputs(brief, flags)}
    )
    with console(stderr=True).status("Planning"):
        made = plan_for(brief, curves=html is not None)
    if as_json:
        sys.stdout.buffer.write(plan_to_json(made).encode())
    else:
        console().print(plan_report(made))
    if saved:
        saved.write(plan_to_json(made))
        note(f"Saved {output}")
    if page:
        _save_page(made, page)
        note(f"Saved {html}")


def _inputs(brief: "PlanOptions", flags: dict[str, Any]) -> Inputs:
    """The files that planning reads, besides the fleet file."""
    from mixfleet.hardware_profiles.engines import engine_file
    from mixfleet.planner.models.sources import config_file

    chosen = {**brief.fleet.defaults, **flags}
    return {
        "the trace": chosen.get("trace"),
        "the engine profile": engine_file(chosen.get("engine", "native")),
        "the model's config": config_file(brief.model),
        "the draft's config": config_file(brief.draft) if brief.draft else None,
    }


def _page_output(path: Path, force: bool) -> OutputFile:
    from mixfleet.api.pages.plan import PLAN_PAGE

    return OutputFile(path, PLAN_PAGE, force)


def _save_page(made: "Plan", page: OutputFile) -> None:
    from mixfleet.api.pages.plan import plan_page
    from mixfleet.planner.search.curve import curve_of

    with console(stderr=True).status("Drawing"):
        text = plan_page(made, curve_of(made))
    page.write(text)
