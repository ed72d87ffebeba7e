"""`mixfleet plan`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixfleet.api.cli.options import Force, with_planning_flags
from mixfleet.api.cli.output import JsonFlag, console, note, planning_progress
from mixfleet.common.outputs import Inputs, OutputFile, check_outputs

if TYPE_CHECKING:
    from mixfleet.planner.options import PlanOptions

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
    """Find the best placement of a model on a fleet, and print it."""
    from mixfleet.api.pages.plan import PLAN_PAGE, plan_page
    from mixfleet.api.reports.plan import next_step, plan_report
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.options import make_options
    from mixfleet.planner.plan.file import PLAN_FILE, plan_to_json
    from mixfleet.planner.planning import plan_for
    from mixfleet.planner.search.curve import curve_of

    described = load_fleet(fleet)
    if html and len(described.cards) <= _MOST_CARDS_ADVISED and "advise" not in described.defaults:
        flags = flags | {"advise": True}
    options = make_options(described, flags)
    saved = OutputFile(output, PLAN_FILE, force) if output else None
    page = OutputFile(html, PLAN_PAGE, force) if html else None
    inputs = {"the fleet file": fleet, **_inputs(options, flags)}
    check_outputs([*filter(None, (saved, page))], inputs)
    with planning_progress():
        plan = plan_for(options, curves=html is not None)
    if as_json:
        sys.stdout.buffer.write(plan_to_json(plan).encode())
    else:
        console().print(plan_report(plan, verbose=verbose))
    if saved:
        saved.write(plan_to_json(plan))
        note(f"Saved {output}")
    if page:
        with console(stderr=True).status("Drawing"):
            text = plan_page(plan, curve_of(plan))
        page.write(text)
        note(f"Saved {html}")
    if not as_json:
        console().print(next_step(plan, output), soft_wrap=True)


def _inputs(options: "PlanOptions", flags: dict[str, Any]) -> Inputs:
    """The files that planning reads, besides the fleet file."""
    from mixfleet.hardware_profiles.engines import engine_file
    from mixfleet.planner.models.sources import config_file

    chosen = {**options.fleet.defaults, **flags}
    return {
        "the trace": chosen.get("trace"),
        "the engine profile": engine_file(chosen.get("engine", "native")),
        "the model's config": config_file(options.model),
        "the draft's config": config_file(options.draft) if options.draft else None,
    }
