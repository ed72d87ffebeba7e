"""`mixfleet simulate`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from mixfleet.api.cli import options
from mixfleet.api.cli.output import JsonFlag, Result, print_results
from mixfleet.common.errors import InfeasibleError


def command(
    plan_path: options.PlanPath,
    model: options.ModelName = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="With that host's replicas down. May be repeated."),
    ] = None,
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
    from mixfleet.planner.plan.schema import model_plan
    from mixfleet.planner.simulator.simulate import simulate

    plan, results, down = load_plan(plan_path), {}, []
    load: dict[str, Any] = {
        "trace": trace,
        "rate": rate,
        "clients": clients,
        "requests": requests,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "turns": turns,
        "think_time": think_time,
        "ttft": ttft,
        "tpot": tpot,
    }
    one = model is not None or any(value is not None for value in load.values())
    for each in [model_plan(plan, model)] if one else plan.models:
        try:
            run = simulate(plan, model=each.served_name, without=without or (), seed=seed, **load)
        except InfeasibleError as error:  # the other models' results still stand
            down.append(str(error))
            continue
        document = {"figures": "simulated", **asdict(run)}
        report = simulation_report(each, run, without or ())
        results[each.served_name] = Result(document, report, simulation_warnings(run))
    if results:
        print_results(as_json, results, named=not one and len(plan.models) > 1)
    if down:
        raise InfeasibleError(" ".join(down))
