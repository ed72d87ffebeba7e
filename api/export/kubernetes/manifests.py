"""Gathers a plan's Kubernetes objects into one file."""

from collections.abc import Sequence

from mixfleet.api.export import gateway
from mixfleet.api.export.containers import GATEWAY, images_for, yaml_text
from mixfleet.api.export.files import Export, header
from mixfleet.api.export.kubernetes.gateway import gateway_manifests
from mixfleet.api.export.kubernetes.objects import HTTP_PORT, Instance
from mixfleet.api.export.kubernetes.placement import Placement
from mixfleet.api.export.kubernetes.servers import network_policy, replica_manifests, service_name
from mixfleet.api.export.parsers import parser_warnings
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import nodes_of, url_of
from mixfleet.planner.plan.schema import AnyPlan


def export_kubernetes(
    plan: AnyPlan, name: str, namespace: str | None = None, given_images: Sequence[str] = ()
) -> Export:
    """The manifests come first among the files. No other is one that `kubectl apply -f` reads."""
    instance = Instance(plan, name, namespace, images_for(plan, given_images))
    replicas = [nodes_of(plan.fleet, replica) for replica in plan.replicas]
    placement = Placement(instance, replicas)
    manifests = [network_policy(instance), *placement.reservations()]
    for nodes in replicas:
        manifests += replica_manifests(instance, placement, nodes)
    urls = {each.name: url_of(service_name(instance, each), HTTP_PORT) for each in plan.replicas}
    manifests += gateway_manifests(instance, urls)

    warnings = [*placement.warnings(), *parser_warnings(plan)]
    if instance.images[GATEWAY] == gateway.IMAGE:
        warnings.append(
            f"no registry has the gateway's image, {gateway.IMAGE}. Build the Dockerfile that -o "
            "saves, push it, and give --image gateway=NAME."
        )
    text = with_checksum(f"{header(name)}\n{yaml_text(manifests)}")
    service = ".".join(filter(None, (instance.name_of("gateway"), namespace)))
    files = {f"{name}.yaml": text, **gateway.docker_files()}
    return Export(files, warnings, [url_of(service, HTTP_PORT)])
