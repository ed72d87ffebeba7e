"""`mixfleet diff`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mixfleet.api.cli.output import JsonFlag, print_result


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The plan that runs.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The plan to move to.")],
    as_json: JsonFlag = False,
) -> None:
    """Compare two plans: the change in each figure, and the replicas to keep, stop and start."""
    from mixfleet.api.reports.diff import diff_report
    from mixfleet.planner.plan.diff import diff

    changes = diff(old, new)
    print_result(as_json, asdict(changes), diff_report(changes))
