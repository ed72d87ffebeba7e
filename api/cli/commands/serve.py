"""`mixfleet serve`"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixfleet.api.cli import http
from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.options import RayAddress, with_planning_flags
from mixfleet.api.cli.output import console, note, planning_progress
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.planner.plan.schema import AnyPlan

_ADAPT_WINDOW_S = 120


@with_planning_flags
def command(
    path: Annotated[
        Path, typer.Argument(metavar="PLAN_OR_FLEET", help="A saved plan, or a fleet to plan.")
    ],
    host: http.Host = http.DEFAULT_HOST,
    port: http.Port = http.DEFAULT_PORT,
    api_key: http.ApiKeys = None,
    api_key_file: http.ApiKeyFile = None,
    no_auth: http.NoAuth = False,
    served_model_name: http.ServedModelName = None,
    draft_corpus: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your transcripts, for n-gram speculation to copy from."),
    ] = None,
    ray: RayAddress = None,
    record_trace: http.RecordTrace = None,
    max_queue: http.MaxQueue = None,
    drain_timeout: http.DrainTimeout = http.DEFAULT_DRAIN_S,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="Plan again as the traffic changes, and move the cards.")
    ] = False,
    adapt_window: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The traffic behind each decision. 2 min by default."),
    ] = None,
    *,
    flags: dict[str, Any],
) -> None:
    """Serve a plan behind an OpenAI-compatible endpoint. Given a fleet, plan it first.

    SIGHUP reads the file again and moves to its plan. SIGTERM lets open requests finish.
    """
    hung_up_early = http.prepare_process()
    require_serve_extra("Serving")

    from mixfleet.api.http.keys import read_keys, require_protection
    from mixfleet.api.http.port import claim
    from mixfleet.executor.launch.ray import launcher_for, require_ray
    from mixfleet.planner.plan.placement import NGRAM
    from mixfleet.planner.workload.prompts import read_prompts

    keys = read_keys(api_key or [], api_key_file)
    if adapt_window and not adapt:
        raise InputError("--adapt-window goes with --adapt.")
    window_s = _window_s(adapt_window)
    if ray is not None:
        require_ray()
    with claim(host, port) as claimed:
        require_protection(claimed.getsockname()[0], keys, no_auth=no_auth)
        transcripts = read_prompts(draft_corpus) if draft_corpus else []
        read_plan = partial(_plan, path, flags, speculate=NGRAM if transcripts else None)
        plan = read_plan()
        name, recorders = (
            http.endpoint_name(plan, served_model_name),
            http.recorders(plan, record_trace),
        )

        http.leave_out_torch()
        from mixfleet.api.http.adapting import LoadFollower
        from mixfleet.api.http.server import ServerOptions, corpus_of
        from mixfleet.executor.joint_deployment import JointDeployment
        from mixfleet.executor.launch.process import in_process

        corpora = {
            each.served_name: corpus_of(transcripts, each)
            for each in plan.models
            if transcripts
            and any(r.speculation.draft == NGRAM for r in each.replicas if r.speculation)
        }
        if transcripts and not corpora:
            note(f"warning: {draft_corpus} is not used, as no replica speculates with n-grams.")
        deployment = JointDeployment(plan, launcher_for(ray), corpora=corpora)
        follower = LoadFollower(deployment, window_s, flags.get("disaggregate"))

        async def reload() -> None:
            await deployment.move_to(await in_process(partial(read_plan, running=deployment.plan)))

        options = ServerOptions(
            name=name,
            api_keys=keys,
            max_queue=max_queue,
            drain_s=drain_timeout,
            recorders=recorders,
            adapt=follower.follow if adapt else None,
            reload=reload,
            hung_up_early=hung_up_early,
        )
        http.run(deployment, claimed, options)


def _window_s(typed: str | None) -> float:
    from mixfleet.common.units import parse_duration
    from mixfleet.common.yaml import YamlNode

    seconds = YamlNode(typed, "--adapt-window").parse(parse_duration) if typed else _ADAPT_WINDOW_S
    if seconds < 1:
        raise InputError("--adapt-window must be at least 1 s.")
    return seconds


def _plan(
    path: Path, flags: dict[str, Any], speculate: str | None, running: "AnyPlan | None" = None
) -> "AnyPlan":
    """`speculate` applies where neither the flags nor the fleet file name a draft."""
    from mixfleet.api.reports.joint import any_plan_report
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.engines.registry import capabilities_of
    from mixfleet.planner.entry import for_serving, models_of, options_for, solve
    from mixfleet.planner.plan.file import is_plan_file, load_plan

    if not is_plan_file(path):
        fleet = load_fleet(path)
        if speculate:
            fleet = replace(fleet, defaults={"speculate": speculate, **fleet.defaults})
        options = for_serving(options_for(fleet, flags), running)
        for each in models_of(options):
            if each.engine.server == "none":
                reason = capabilities_of(each.engine).model_refusal(each.model, None)
                raise InputError(f"This cannot be served: {reason}.")
        with planning_progress():
            planned = solve(options)
        console(stderr=True).print(any_plan_report(planned, str(path)))
        return planned
    if flags:
        given = ", ".join(f"--{name.replace('_', '-')}" for name in flags)
        raise InputError(
            f"{path} is already a plan, so {given} cannot apply. Give a fleet file to plan again."
        )
    return load_plan(path)
