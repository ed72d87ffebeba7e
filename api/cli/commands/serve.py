"""`mixfleet serve`"""

import logging
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixfleet.api.cli.extras import require_serve_extra
from mixfleet.api.cli.options import RayAddress, with_planning_flags
from mixfleet.api.cli.output import console, note
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.planner.plan.schema import Plan


@with_planning_flags
def command(
    path: Annotated[
        Path, typer.Argument(metavar="PLAN_OR_FLEET", help="A saved plan, or a fleet to plan.")
    ],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")
    ] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="A key that clients may use, with a prefix cache of its own. May be repeated. "
            "By default, $MIXFLEET_API_KEY.",
        ),
    ] = None,
    api_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="More such keys, one on each line.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow listening beyond loopback with no key.")
    ] = False,
    served_model_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The name in requests. By default, the model's."),
    ] = None,
    draft_corpus: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your transcripts, for n-gram speculation to copy from."),
    ] = None,
    ray: RayAddress = None,
    record_trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add each request's time and lengths, for plan --trace."),
    ] = None,
    max_queue: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Requests that may wait for their first token."),
    ] = None,
    drain_timeout: Annotated[
        int,
        typer.Option(metavar="SECONDS", min=0, help="For open requests to finish after SIGTERM."),
    ] = 25,
    *,
    flags: dict[str, Any],
) -> None:
    """Serve a plan behind an OpenAI-compatible endpoint. Given a fleet, plan it first.

    SIGHUP reads the file again and moves to its plan. SIGTERM lets open requests finish.
    """
    hang_ups = []  # they are obeyed once the server is up
    signal.signal(signal.SIGHUP, lambda number, _: hang_ups.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    require_serve_extra("Serving")

    # Outside `serve` there is nothing to clean up, and a KeyboardInterrupt that lands in a
    # library's import or exit handlers comes out as a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")

    import asyncio

    from mixfleet.api.http.keys import read_keys, require_protection
    from mixfleet.api.http.port import claim, url_of
    from mixfleet.api.http.recording import TraceRecorder
    from mixfleet.executor.launch.ray import require_ray
    from mixfleet.planner.plan.placement import NGRAM
    from mixfleet.planner.workload.prompts import read_prompts

    keys = read_keys(api_key or [], api_key_file)
    if ray is not None:
        require_ray()
    with claim(host, port) as claimed:
        require_protection(claimed.getsockname()[0], keys, no_auth=no_auth)
        transcripts = read_prompts(draft_corpus) if draft_corpus else []
        recorder = TraceRecorder(record_trace) if record_trace else None
        read_plan = partial(_plan, path, flags, speculate=NGRAM if transcripts else None)
        plan = read_plan()
        name = served_model_name or plan.model.source
        from mixfleet.api.http.server import ServerOptions, corpus_of, serve

        corpus = None
        if transcripts and any(
            r.speculation.draft == NGRAM for r in plan.replicas if r.speculation
        ):
            corpus = corpus_of(transcripts, plan)
        elif transcripts:
            note(f"warning: {draft_corpus} is not used, as no replica speculates with n-grams.")

        def ready() -> None:
            note(f"Serving {name} at {url_of(claimed)}/v1 (Ctrl-C stops it)")

        options = ServerOptions(
            name=name,
            api_keys=keys,
            ray=ray,
            max_queue=max_queue,
            drain_s=drain_timeout,
            recorder=recorder,
            corpus=corpus,
            read_plan=read_plan,
            hung_up_early=lambda: bool(hang_ups),
        )
        asyncio.run(serve(plan, claimed, options, ready))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the event loop restored Python's
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _plan(path: Path, flags: dict[str, Any], speculate: str | None) -> "Plan":
    """`speculate` applies where neither the flags nor the fleet file name a draft."""
    from mixfleet.api.reports.plan import plan_report
    from mixfleet.hardware_profiles.fleet_file.load import load_fleet
    from mixfleet.planner.options import make_options
    from mixfleet.planner.plan.file import is_plan_file, load_plan
    from mixfleet.planner.planning import plan_for
    from mixfleet.planner.servable import servable_options

    if not is_plan_file(path):
        fleet = load_fleet(path)
        if "speculate" not in fleet.defaults:
            flags = {"speculate": speculate} | flags
        planned = plan_for(servable_options(make_options(fleet, flags)))
        console(stderr=True).print(plan_report(planned))
        return planned
    if flags:
        given = ", ".join(f"--{name.replace('_', '-')}" for name in flags)
        raise InputError(
            f"{path} is already a plan, so {given} cannot apply. Give a fleet file to plan again."
        )
    return load_plan(path)
