"""`mixfleet simulate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from mixfleet.api.cli import options
from mixfleet.api.cli.output import JsonFlag, print_result


def command(
    plan_path: options.PlanPath,
    trace: options.TraceFile = None,
    rate: options.Rate = None,
    clients: options.Clients = None,
    requests: options.Requests = None,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    turns: options.Turns = None,
    think_time: options.ThinkTime = None,
    ttft: Annotated[
        str | None, typer.Option(metavar="TIME", help="A target such as 5s; by default the plan's.")
    ] = None,
    tpot: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A target such as 100ms; by default the plan's."),
    ] = None,
    seed: options.Seed = 0,
    as_json: JsonFlag = False,
) -> None:
    """Replay load through the real scheduler in simulated time."""
    from mixfleet.api.reports.simulation import simulation_report, simulation_warnings
    from mixfleet.planner.plan.file import load_plan
    from mixfleet.planner.simulator.simulate import simulate

    plan = load_plan(plan_path)
    run = simulate(
        plan,
        trace=trace,
        rate=rate,
        clients=clients,
        requests=requests,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        turns=turns,
        think_time=think_time,
        ttft=ttft,
        tpot=tpot,
        seed=seed,
    )
    document = {"figures": "simulated", **asdict(run)}
    print_result(as_json, document, simulation_report(plan, run), simulation_warnings(run))
