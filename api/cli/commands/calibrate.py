"""`mixfleet calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mixfleet.api.cli.options import Force
from mixfleet.api.cli.output import JsonFlag, note, print_result
from mixfleet.common.errors import InputError


def _served(metavar: str | None, text: str, **limits: Any) -> Any:
    panel = "What served a load test"
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, **limits)


def command(
    context: typer.Context,
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Results of `mixfleet bench --json` or `vllm bench serve`, or CSV tables with "
            "model, card, input_tokens, output_tokens, and ttft_ms, itl_ms or output_tokens_per_s.",
        ),
    ],
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="The profile to fit; by default those that the files name, or else native.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save it, for use with --engine."),
    ] = None,
    plan: Annotated[
        Path | None, _served("FILE", "The plan that was running, if a result does not hold it.")
    ] = None,
    replica: Annotated[
        str | None, _served("NAME", "The plan's one replica that was measured; by default all.")
    ] = None,
    card: Annotated[str | None, _served("TYPE", "With no plan: one replica's cards.")] = None,
    tp: Annotated[int | None, _served("N", "Cards in each of its stages; by default 1.")] = None,
    pp: Annotated[int | None, _served("N", "Its stages; by default 1.")] = None,
    hosts: Annotated[int | None, _served("N", "Its hosts; by default 1.")] = None,
    link: Annotated[str | None, _served("KIND", "Inside a host, as for `estimate`.")] = None,
    p2p: Annotated[bool | None, _served(None, "Whether they reach each other's memory.")] = None,
    power_limit: Annotated[int | None, _served("WATTS", "A limit on each card.", min=1)] = None,
    network: Annotated[str | None, _served("RATE", "Between its hosts.")] = None,
    model: Annotated[str | None, _served("NAME", "By default the one that a result names.")] = None,
    weights: Annotated[str | None, _served("FORMAT", "By default as stored.")] = None,
    kv: Annotated[str | None, _served("FORMAT", "By default the checkpoint's.")] = None,
    all_cards: Annotated[
        bool, typer.Option("--all-cards", help="Also change the speed of unmeasured card types.")
    ] = False,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Fit all cards' constants anew, from GPU kernel timings."),
    ] = False,
    source: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="What plans call the data; by default its file's name."),
    ] = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit an engine profile to measurements, and report its error."""
    from mixfleet.api.reports.calibration import calibration_document, calibration_report
    from mixfleet.common.outputs import OutputFile, with_checksum
    from mixfleet.hardware_profiles.engines import (
        FITTED_PROFILE,
        engine_file,
        engine_to_yaml,
        load_engine,
    )
    from mixfleet.planner.calibration.calibrate import calibrate, read_study
    from mixfleet.planner.calibration.results import Layout, Served
    from mixfleet.planner.plan.file import load_plan
    from mixfleet.planner.plan.schema import JointPlan, model_plan

    base = None if engine is None else load_engine(engine)
    saved = OutputFile(output, FITTED_PROFILE, force) if output else None
    if saved:
        start = engine_file(engine) if engine else None
        inputs = {f"the measurements of {file}": file for file in files}
        saved.check({**inputs, "the plan": plan, "the profile that the fit starts from": start})
    layout = {
        key: value for key in Layout.model_fields if (value := context.params[key]) is not None
    }
    running = load_plan(plan) if plan else None
    if isinstance(running, JointPlan):
        running, model = model_plan(running, model), None
    served = Served(running, replica, layout or None, model)
    study = read_study(files, base, fresh=fresh, all_cards=all_cards, served=served)
    named = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    if output and not base and len(study.starts) > 1:
        raise InputError(f"{named} measures {', '.join(study.starts)}. Choose one with --engine.")
    calibration = calibrate(study, source or named, base.name if base else None)
    if saved:
        (profile,) = calibration.profiles.values()
        saved.write(with_checksum(engine_to_yaml(profile)))
        first = "Check the warnings below, and then use" if calibration.warnings else "Use"
        note(f"Saved the profile. {first} it with --engine {output}")
    document = calibration_document(calibration)
    print_result(as_json, document, calibration_report(calibration), calibration.warnings)
