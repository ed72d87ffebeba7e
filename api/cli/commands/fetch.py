"""`mixfleet fetch`"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table

from mixfleet.api.cli.options import PlanPath
from mixfleet.api.cli.output import JsonFlag, print_result
from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.units import format_bytes

if TYPE_CHECKING:
    from mixfleet.executor.checkpoints import FetchReport


def command(
    plan_path: PlanPath,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="NAME", help="Only what this host needs. May be repeated."),
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Have each host of this Ray cluster fetch its own."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download the weights that each host needs, ahead of time. Without --ray, to this machine."""
    from mixfleet.executor.checkpoints import fetch_tokenizer, files_by_host, stock
    from mixfleet.planner.plan.file import load_plan

    plan = load_plan(plan_path)
    for name in hosts or ():
        if name not in (known := plan.fleet.hosts_by_name):
            raise InputError(f"The plan has no host '{name}'. {suggestion(name, known)}")
    held: dict[str, list[FetchReport]] = {name: [] for name in hosts or ()}
    for each in plan.models:
        used = {
            name: files for name, files in files_by_host(each).items() if not hosts or name in hosts
        }
        if ray is None:
            fetched = {name: stock(files) for name, files in used.items()}
        else:
            from mixfleet.executor.launch.ray.launcher import stock_hosts

            fetched = stock_hosts(ray, plan.fleet, used)
            fetch_tokenizer(each.model)  # for `serve`, as this machine need not be one of the hosts
        for name in used:
            own = held.setdefault(name, [])
            own += [report for report in fetched[name] if report not in own]
    document = {"hosts": [{"name": n, "models": list(map(asdict, held[n]))} for n in held]}
    print_result(as_json, document, _report(held))


def _report(fetched: Mapping[str, Sequence["FetchReport"]]) -> Table:
    figures = (Column(name, justify="right", no_wrap=True) for name in ("Files", "Size"))
    table = Table("Host", *figures, Column("Folder", overflow="fold"), box=None, pad_edge=False)
    for host, held in fetched.items():
        for report in held:
            files = f"{len(report.files)} of {report.files_in_checkpoint}"
            table.add_row(host, files, format_bytes(report.weight_bytes), report.folder)
        if not held:
            table.add_row(host, "0", "", "The plan leaves it idle.")
    return table
