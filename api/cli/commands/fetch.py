"""`mixfleet fetch`"""

from dataclasses import asdict
from typing import Annotated

import typer

from mixfleet.api.cli.options import PlanPath
from mixfleet.api.cli.output import JsonFlag, console, print_json
from mixfleet.common.errors import InputError, suggestion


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
    from mixfleet.api.reports.fetched import fetched_report
    from mixfleet.executor.checkpoints import fetch_tokenizer, files_by_host, stock
    from mixfleet.planner.plan.file import load_plan

    plan = load_plan(plan_path)
    shares = files_by_host(plan)
    for name in hosts or ():
        if name not in (known := plan.fleet.hosts_by_name):
            raise InputError(f"The plan has no host '{name}'. {suggestion(name, known)}")
    wanted = {name: shares.get(name) for name in hosts or shares}
    used = {name: share for name, share in wanted.items() if share}
    if ray is None:
        stocks = {name: stock(share) for name, share in used.items()}
    else:
        from mixfleet.executor.launch.ray.launcher import stock_hosts

        stocks = stock_hosts(ray, plan.fleet, used)
        fetch_tokenizer(plan.model)  # for `serve`, as this machine need not be one of the hosts
    held = {name: stocks.get(name, []) for name in wanted}
    if as_json:
        print_json({"hosts": [{"name": n, "models": list(map(asdict, held[n]))} for n in held]})
    else:
        console().print(fetched_report(held))
