"""`mixfleet gateway`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli import http
from mixfleet.api.cli.extras import require_gateway_extra
from mixfleet.api.cli.options import PlanPath
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.planner.plan.schema import AnyPlan, Plan


def command(
    plan_path: PlanPath,
    routes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The servers' URLs. By default, those of `export --to vllm`."
        ),
    ] = None,
    vllm_api_key_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The servers' key. By default, $VLLM_API_KEY."),
    ] = None,
    tokenizer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FOLDER", help="A model's tokenizer and configs, if kept apart."
        ),
    ] = None,
    host: http.Host = http.DEFAULT_HOST,
    port: http.Port = http.DEFAULT_PORT,
    api_key: http.ApiKeys = None,
    api_key_file: http.ApiKeyFile = None,
    no_auth: http.NoAuth = False,
    served_model_name: http.ServedModelName = None,
    record_trace: http.RecordTrace = None,
    max_queue: http.MaxQueue = None,
    drain_timeout: http.DrainTimeout = http.DEFAULT_DRAIN_S,
) -> None:
    """Serve a plan's endpoint and router, in front of vLLM servers that something else runs.

    SIGHUP reads the plan and the routes again. SIGTERM lets open requests finish.
    """
    hung_up_early = http.prepare_process()
    require_gateway_extra()

    from mixfleet.api.http.keys import read_keys, read_vllm_key, require_protection
    from mixfleet.api.http.port import claim
    from mixfleet.common.threads import unblocked
    from mixfleet.executor.gateway import JointGateway

    keys, vllm_key = read_keys(api_key or [], api_key_file), read_vllm_key(vllm_api_key_file)
    with claim(host, port) as claimed:
        require_protection(claimed.getsockname()[0], keys, no_auth=no_auth)
        read = partial(_plan_and_urls, plan_path, routes)
        plan, urls = read()
        gateway = JointGateway(plan, urls, vllm_key, _tokenizer_folders(plan, tokenizer or []))
        http.leave_out_torch()
        from mixfleet.api.http.server import ServerOptions

        async def reload() -> None:
            await gateway.move_to(*await unblocked(read))

        options = ServerOptions(
            name=http.endpoint_name(plan, served_model_name),
            api_keys=keys,
            max_queue=max_queue,
            drain_s=drain_timeout,
            recorders=http.recorders(plan, record_trace),
            reload=reload,
            hung_up_early=hung_up_early,
        )
        http.run(gateway, claimed, options)


def _plan_and_urls(plan_path: Path, routes: Path | None) -> tuple["AnyPlan", dict[str, str]]:
    from mixfleet.api.export.routes import read_routes
    from mixfleet.api.export.scripts import server_urls
    from mixfleet.executor.engines.vllm.remote import require_vllm
    from mixfleet.planner.plan.file import load_plan

    plan = load_plan(plan_path)
    for each in plan.models:
        require_vllm(each)
    return plan, read_routes(routes, plan) if routes else server_urls(plan)


def _tokenizer_folders(plan: "AnyPlan", given: list[str]) -> dict[str, Path]:
    """Each model's folder: the one that was given for it, or else its checkpoint's."""
    names, folders = [each.served_name for each in plan.models], {}
    for text in given:
        name = next((name for name in names if text.startswith(f"{name}=")), None)
        if name is None and len(names) > 1:
            raise InputError(f"--tokenizer takes NAME=FOLDER, with one of {', '.join(names)}.")
        folders[name or names[0]] = Path(text.removeprefix(f"{name}=") if name else text)
    return {p.served_name: _tokenizer_folder(p, folders.get(p.served_name)) for p in plan.models}


def _tokenizer_folder(plan: "Plan", given: Path | None) -> Path:
    from mixfleet.executor.checkpoints import fetch_tokenizer

    if given:
        if not given.is_dir():
            raise InputError(f"--tokenizer takes a folder, and {given} is not one.")
        return given
    try:
        return fetch_tokenizer(plan.model)
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. The gateway needs only the model's tokenizer and configs: "
            "name a folder that has them with --tokenizer."
        ) from error
