"""`mixfleet export`"""

import sys
from collections.abc import Iterable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli.options import Force, PlanPath
from mixfleet.api.cli.output import JsonFlag, note, print_json
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.api.export.files import Export
    from mixfleet.planner.plan.schema import AnyPlan, Plan


class ExportTarget(StrEnum):
    KUBERNETES = "kubernetes"
    COMPOSE = "compose"
    SYSTEMD = "systemd"
    VLLM = "vllm"
    RAY = "ray"


SERVICES = (ExportTarget.KUBERNETES, ExportTarget.COMPOSE, ExportTarget.SYSTEMD)
TARGETS_OF_FLAG = {
    "--name": (*SERVICES, ExportTarget.VLLM),
    "--namespace": (ExportTarget.KUBERNETES,),
    "--port": (ExportTarget.COMPOSE, ExportTarget.SYSTEMD, ExportTarget.VLLM),
    "--image": (ExportTarget.KUBERNETES, ExportTarget.COMPOSE),
}


def command(
    plan_path: PlanPath,
    to: Annotated[
        ExportTarget,
        typer.Option(
            help="What is to run vLLM and the gateway; vllm gives plain scripts. "
            "ray starts a cluster for serve."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Save the files, not print them."),
    ] = None,
    force: Force = False,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="Begins the name of every object, unit and file. By default, it holds the "
            "fleet's and the model's.",
        ),
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For Kubernetes. By default, kubectl chooses."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1024,
            max=65535,
            help="The gateway's port, which the servers' follow. By default, the name decides.",
        ),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[DEVICE=]NAME",
            help="A container image: vLLM's for each of cuda, rocm and cpu, or gateway=NAME.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the files that run a plan under Kubernetes, Compose, systemd or Ray."""
    from mixfleet.api.export.files import left_over, require_same_model, write_files
    from mixfleet.api.export.gateway import routed_models
    from mixfleet.api.export.names import checked_name, checked_namespace, default_name
    from mixfleet.planner.plan.file import load_plan

    given = {"--name": name, "--namespace": namespace, "--port": port, "--image": image or None}
    for flag, targets in TARGETS_OF_FLAG.items():
        if given[flag] is not None and to not in targets:
            raise InputError(f"{flag} goes with --to {' or '.join(targets)}.")
    if namespace is not None:
        checked_namespace(namespace)
    plan = load_plan(plan_path)
    if name is not None:
        checked_name(name)
    elif to in SERVICES or port:
        name = default_name(plan)

    export = _export(plan, to, name, namespace, port, image or [])
    for warning in export.warnings:
        note(f"warning: {warning}")
    files = export.files
    if output:
        if to == ExportTarget.VLLM and not name and not force:
            require_same_model(output, routed_models(plan))
        write_files(output, files, {"the plan": plan_path}, force=force)
        note(f"Saved {len(files)} files{f' of {name}' if name else ''} in {output}")
        if stale := left_over(output, files, name):
            note(f"warning: from another plan, {output} still holds {', '.join(stale)}.")
        for url in export.gateway_urls:
            note(f"A gateway will serve at {url}/v1")
    if as_json:
        print_json({"name": name, "gateways": export.gateway_urls, "files": files})
    elif not output:
        if to == ExportTarget.KUBERNETES:  # the manifests alone, for kubectl
            files = {f"{name}.yaml": files[f"{name}.yaml"]}
        text = "\n".join(f"# ==> {file} <==\n{text}" for file, text in files.items())
        sys.stdout.buffer.write(text.encode())


def _export(
    plan: "AnyPlan",
    to: ExportTarget,
    name: str | None,
    namespace: str | None,
    port: int | None,
    images: list[str],
) -> "Export":
    from mixfleet.api.export.compose import export_compose
    from mixfleet.api.export.kubernetes.manifests import export_kubernetes
    from mixfleet.api.export.ray import export_ray
    from mixfleet.api.export.scripts import export_scripts
    from mixfleet.api.export.systemd import export_systemd
    from mixfleet.planner.plan.schema import JointPlan

    if to == ExportTarget.RAY:
        return export_ray(plan)
    for each in plan.models:
        _require_vllm(each, to)
    models = tuple(map(_with_revisions, plan.models))
    _warn_of_missing_revisions(models)
    plan = replace(plan, models=models) if isinstance(plan, JointPlan) else models[0]
    if to == ExportTarget.VLLM:
        return export_scripts(plan, name, port)
    assert name
    if to == ExportTarget.KUBERNETES:
        return export_kubernetes(plan, name, namespace, images)
    if to == ExportTarget.COMPOSE:
        return export_compose(plan, name, port, images)
    return export_systemd(plan, name, port)


def _require_vllm(plan: "Plan", to: ExportTarget) -> None:
    from mixfleet.planner.engines.registry import capabilities_of

    if plan.engine.server != ExportTarget.VLLM.value:
        whose = f"the plan of {plan.name}" if plan.name else "this plan"
        raise InputError(
            f"--to {to} starts vLLM, and {whose} is for {plan.engine.name}, whose 'server' is "
            f"{plan.engine.server}. Plan again with --engine vllm, which keeps to its layout rules."
        )
    if reason := capabilities_of(plan.engine).plan_refusal(plan):
        raise InputError(f"This plan cannot be exported: {reason}.")
    if "auto_map" in plan.model.config:
        note(
            f"warning: {plan.model.source} comes with code of its own. If vLLM asks to run it, put "
            "--trust-remote-code in MIXFLEET_VLLM_FLAGS. The gateway never runs it, and so needs a "
            "tokenizer.json."
        )
    if any(replica.role != "both" for replica in plan.replicas):
        note("warning: this plan splits prefill from decode, so vLLM needs NIXL on every host.")


def _with_revisions(plan: "Plan") -> "Plan":
    """Fix the plan's Hub models to a commit, so that every server loads the same, now and later."""
    from mixfleet.planner.models.hub import with_revision

    drafts = any(replica.uses_draft_model for replica in plan.replicas)
    draft = with_revision(plan.draft_model) if plan.draft_model and drafts else None
    return replace(plan, model=with_revision(plan.model), draft_model=draft)


def _warn_of_missing_revisions(plans: Iterable["Plan"]) -> None:
    models = filter(None, (model for plan in plans for model in (plan.model, plan.draft_model)))
    loose = {m.source for m in models if not m.revision and not Path(m.source).is_absolute()}
    if loose:
        note(
            f"warning: the Hub did not say which commit of {', '.join(sorted(loose))} is the "
            "newest, so each server takes the newest when it starts. To fix one, export again "
            "online."
        )
