"""`mixfleet export`"""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixfleet.api.cli.options import Force, PlanPath
from mixfleet.api.cli.output import JsonFlag, note, print_json
from mixfleet.common.errors import InputError

if TYPE_CHECKING:
    from mixfleet.hardware_profiles.fleet import Host
    from mixfleet.planner.plan.schema import Plan


class ExportTarget(StrEnum):
    VLLM = "vllm"
    KUBERNETES = "kubernetes"
    RAY = "ray"


def command(
    plan_path: PlanPath,
    to: Annotated[
        ExportTarget,
        typer.Option(help="Scripts that start vLLM, manifests that do, or a Ray cluster's files."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Save the files, not print them."),
    ] = None,
    force: Force = False,
    image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[DEVICE=]NAME",
            help="For Kubernetes: the image with vLLM. One for each of cuda, rocm and cpu.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the launch files that run a plan with other tooling."""
    from mixfleet.api.export.files import left_over, write_files
    from mixfleet.hardware_profiles.fleet_file.hosts import is_address
    from mixfleet.planner.plan.file import load_plan

    if image and to != ExportTarget.KUBERNETES:
        raise InputError("--image goes with --to kubernetes.")
    plan = load_plan(plan_path)
    files = _files(plan, to, image or [])
    for host in _hosts_called(plan, to):
        if not host.address and not is_address(host.name):
            note(
                f"warning: these files reach the host {host.name!r} by its name, which cannot "
                "resolve. Give it an 'address' in the fleet file, and plan again."
            )
    if output:
        write_files(output, files, {"the plan": plan_path}, force=force)
        note(f"Saved {len(files)} {'files' if len(files) > 1 else 'file'} in {output}")
        if stale := left_over(output, files):
            note(f"warning: from another plan, {output} still holds {', '.join(stale)}.")
    if as_json:
        print_json({"files": files})
    elif not output:
        text = "\n".join(f"# ==> {name} <==\n{text}" for name, text in files.items())
        sys.stdout.buffer.write(text.encode())


def _hosts_called(plan: "Plan", to: ExportTarget) -> list["Host"]:
    """The hosts that others must find on the network. Kubernetes has names of its own."""
    hosts = plan.fleet.hosts
    if to == ExportTarget.RAY:
        return [hosts[0]] if len(hosts) > 1 else []
    used = {rank.id.rpartition("/")[0] for replica in plan.replicas for rank in replica.ranks}
    if to == ExportTarget.KUBERNETES or len(used) == 1:
        return []
    return [host for host in hosts if host.name in used]


def _files(plan: "Plan", to: ExportTarget, images: list[str]) -> dict[str, str]:
    from mixfleet.api.export.kubernetes import kubernetes_files
    from mixfleet.api.export.ray import ray_files
    from mixfleet.api.export.scripts import vllm_scripts
    from mixfleet.planner.engines.registry import capabilities_of

    if to == ExportTarget.RAY:
        return ray_files(plan)
    if plan.engine.server != ExportTarget.VLLM.value:
        raise InputError(
            f"--to {to} starts vLLM, and this plan is for {plan.engine.name}, whose 'server' is "
            f"{plan.engine.server}. Plan again with --engine vllm, which keeps to its layout rules."
        )
    if reason := capabilities_of(plan.engine).plan_refusal(plan):
        raise InputError(f"This plan cannot be exported: {reason}.")
    if any(replica.role != "both" for replica in plan.replicas):
        note("warning: this plan splits prefill from decode, which needs NIXL and a proxy.")
    return vllm_scripts(plan) if to == ExportTarget.VLLM else kubernetes_files(plan, images)
