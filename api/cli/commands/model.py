"""`mixfleet model`."""

from typing import Annotated

import typer

from mixfleet.api.cli.output import JsonFlag, print_result


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A Hugging Face id, a folder with a config.json, or that file."
        ),
    ],
    as_json: JsonFlag = False,
) -> None:
    """Show a model's parameters, weight bytes and KV bytes per token."""
    from mixfleet.api.reports.model import model_report, summarize
    from mixfleet.planner.models.sources import load_model

    summary = summarize(load_model(model))
    print_result(as_json, summary, model_report(summary))
