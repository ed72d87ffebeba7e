"""`mixfleet calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from mixfleet.api.cli.options import Force
from mixfleet.api.cli.output import JsonFlag, note, print_result
from mixfleet.common.errors import InputError


def command(
    table: Annotated[
        Path,
        typer.Argument(
            metavar="CSV",
            help="Columns: model, card, input_tokens, output_tokens, and any of ttft_ms, itl_ms "
            "and output_tokens_per_s. Optional: engine, tp, pp, concurrency, mode and more.",
        ),
    ],
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="The profile to fit; by default those that the rows name, or else native.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save it, for use with --engine."),
    ] = None,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Start from GPU kernel timings, not the profile's constants."),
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

    base = None if engine is None else load_engine(engine)
    saved = OutputFile(output, FITTED_PROFILE, force) if output else None
    if saved:
        start = engine_file(engine) if engine else None
        saved.check({"the measurements": table, "the profile that the fit starts from": start})
    study = read_study(table, base, fresh=fresh)
    if output and not base and len(study.starts) > 1:
        raise InputError(f"{table} measures {', '.join(study.starts)}. Choose one with --engine.")
    calibration = calibrate(study, source or table.name, base.name if base else None)
    if saved:
        (profile,) = calibration.profiles.values()
        saved.write(with_checksum(engine_to_yaml(profile)))
        note(f"Saved the profile. Use it with --engine {output}")
    document = calibration_document(calibration)
    print_result(as_json, document, calibration_report(calibration), calibration.warnings)
