"""`mixfleet plan`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixfleet.api.cli.options import Force, with_planning_flags
from mixfleet.api.cli.output import JsonFlag, console, note, planning_progress
from mixfleet.common.outputs import Inputs, OutputFile, check_outputs

if TYPE_CHECKING:
    from mixfleet.planner.entry import AnyOptions

# On a page, unasked. Each what-if is a plan, and on a larger fleet they add up to minutes.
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
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the solver's own figure and bound.")
    ] = False,
    as_json: JsonFlag = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Find the best placement of a model, or of several, on a fleet, and print it."""
    from mixfleet.api.pages.plan import PLAN_PAGE, page_of
    from mixfleet.api.reports.joint import any_plan_report
    from mixfleet.api.reports.plan import next_step
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.entry import options_for, solve
    from mixfleet.planner.plan.file import PLAN_FILE, plan_to_json

    described = load_fleet(fleet)
    small = len(described.cards) <= _MOST_CARDS_ADVISED and not described.models
    if html and small and "advise" not in described.defaults:
        flags = flags | {"advise": True}
    options = options_for(described, flags)
    saved = OutputFile(output, PLAN_FILE, force) if output else None
    page = OutputFile(html, PLAN_PAGE, force) if html else None
    inputs = {"the fleet file": fleet, **_inputs(options, flags)}
    check_outputs([*filter(None, (saved, page))], inputs)
    with planning_progress():
        plan = solve(options, curves=html is not None)
    if as_json:
        sys.stdout.buffer.write(plan_to_json(plan).encode())
    else:
        console().print(any_plan_report(plan, str(fleet), verbose=verbose))
    if saved:
        saved.write(plan_to_json(plan))
        note(f"Saved {output}")
    if page:
        with console(stderr=True).status("Drawing"):
            text = page_of(plan, fleet.name)
        page.write(text)
        note(f"Saved {html}")
    if not as_json:
        console().print(next_step(plan, output), soft_wrap=True)


def _inputs(options: "AnyOptions", flags: dict[str, Any]) -> Inputs:
    """The files that planning reads, besides the fleet file."""
    from mixfleet.hardware_profiles.engines import engine_file
    from mixfleet.planner.entry import models_of
    from mixfleet.planner.models.sources import config_file

    inputs: dict[str, Any] = {}
    for each in models_of(options):
        chosen, whose = {**each.fleet.defaults, **flags}, f" of {each.name}" if each.name else ""
        inputs |= {
            f"the trace{whose}": chosen.get("trace"),
            f"the engine profile{whose}": engine_file(chosen.get("engine", "native")),
            f"the model's config{whose}": config_file(each.model),
            f"the draft's config{whose}": config_file(each.draft) if each.draft else None,
        }
    return inputs
