"""A vLLM plan as Kubernetes manifests: a Deployment for each node, a Service for each replica."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from mixfleet.api.export.files import ROUTES, routes_text, safe_name
from mixfleet.common.errors import InputError
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import (
    VERSION,
    Ports,
    Site,
    VllmNode,
    command_for,
    location,
    nodes_of,
    stated_devices,
    url_of,
)
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.planner.plan.schema import Plan

PORTS = Ports(http=8000, meeting=29501, hand_off=5600)  # each pod has an address of its own
SECRET, SECRET_KEYS = "mixfleet", ("HF_TOKEN", "VLLM_API_KEY")
LOADING_S = 3600  # a download included
_LABEL_VALUE = re.compile(r"[a-z0-9]([-a-z0-9_.]{0,61}[a-z0-9])?", re.IGNORECASE | re.ASCII)

Manifest = dict[str, Any]
NVIDIA_IMAGE = f"vllm/vllm-openai:v{VERSION}"


def kubernetes_files(plan: Plan, given_images: Sequence[str] = ()) -> dict[str, str]:
    manifests: list[Manifest] = []
    images = _images_for(plan, given_images)
    for replica in plan.replicas:
        nodes = nodes_of(plan.fleet, replica)
        manifests += _services(plan, nodes[0])
        manifests += (
            _deployment(plan, node, images[node.cards[0].type.platform]) for node in nodes
        )
    urls = {r.name: url_of(_name(plan, r.name), PORTS.http) for r in plan.replicas}
    routes = {"data": {ROUTES: routes_text(plan, urls)}}
    manifests.append(_object(plan, "v1", "ConfigMap", _name(plan, "routes")) | routes)
    return {
        "mixfleet.yaml": with_checksum(yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False))
    }


def _images_for(plan: Plan, given: Sequence[str]) -> dict[str, str]:
    """The container image with vLLM for each platform in the plan.

    Each one given is DEVICE=NAME, or a bare name if the plan has one platform.
    """
    types = (plan.fleet.cards[rank.id].type for each in plan.replicas for rank in each.ranks)
    used = {card.platform: card.name for card in types}
    images: dict[str, str] = {}
    for text in given:
        platform, _, name = (part.strip() for part in text.rpartition("="))
        if not platform and len(used) == 1:
            (platform,) = used
        if not name or platform not in used:
            forms = " or ".join(f"{each}=NAME" for each in used)
            raise InputError(
                f"--image takes {forms} for this plan, not '{text}'. "
                "A build of vLLM runs on one kind of device."
            )
        if images.setdefault(platform, name) != name:
            raise InputError(f"--image names two images for {platform}.")
    images.setdefault("cuda", NVIDIA_IMAGE)
    for platform, card in used.items():
        if platform not in images:
            raise InputError(
                f"Give --image {platform}=NAME with a build of vLLM for {card}: "
                "the default is NVIDIA's."
            )
    return images


class _Dumper(yaml.SafeDumper):
    """Quotes what Kubernetes would read as a number or a boolean where PyYAML sees text."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+.0-9][-+.0-9a-fA-FoOxX_]*$|[yYnN]$"), None
)


def _name(plan: Plan, *parts: object) -> str:
    return safe_name("vllm", *plan.fleet.name.split("-"), *parts)


def _labels(plan: Plan) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "mixfleet", "app.kubernetes.io/instance": _name(plan)}


def _selector(plan: Plan, node: VllmNode) -> dict[str, str]:
    return _labels(plan) | {"mixfleet/node": _name(plan, node.replica.name, node.rank)}


def _object(plan: Plan, version: str, kind: str, name: str) -> Manifest:
    metadata = {"name": name, "labels": _labels(plan)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _services(plan: Plan, head: VllmNode) -> Iterator[Manifest]:
    def service(name: str, port: int, **spec: object) -> Manifest:
        spec |= {"selector": _selector(plan, head), "ports": [{"port": port}]}
        return _object(plan, "v1", "Service", name) | {"spec": spec}

    yield service(_name(plan, head.replica.name), PORTS.http)
    if head.count > 1:  # the first pod is not ready until the others have found it
        name = _name(plan, head.replica.name, "head")
        yield service(name, PORTS.meeting, clusterIP="None", publishNotReadyAddresses=True)


def _deployment(plan: Plan, node: VllmNode, image: str) -> Manifest:
    folders = _model_folders(plan)
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    volumes += [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    mounts: list[Manifest] = [{"name": "shm", "mountPath": "/dev/shm"}]
    mounts += [{"name": n, "mountPath": path, "readOnly": True} for n, path in folders.items()]
    pod = {
        "nodeSelector": {"kubernetes.io/hostname": _hostname(node.host)},
        "enableServiceLinks": False,  # their variables could pass for vLLM's own
        "containers": [_container(plan, node, image) | {"volumeMounts": mounts}],
        "volumes": volumes,
    }
    if not node.on_cpu:
        pod["tolerations"] = [{"key": _resource(node), "operator": "Exists"}]
    if _picks_cards(node):
        pod["runtimeClassName"] = "nvidia"
    spec = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # a new pod needs the old one's cards
        "selector": {"matchLabels": _selector(plan, node)},
        "template": {"metadata": {"labels": _selector(plan, node)}, "spec": pod},
    }
    name = _name(plan, node.replica.name, node.rank)
    return _object(plan, "apps/v1", "Deployment", name) | {"spec": spec}


def _container(plan: Plan, node: VllmNode, image: str) -> Manifest:
    picked = stated_devices(node) if _picks_cards(node) else []
    head = _name(plan, node.replica.name, "head")
    command = command_for(
        plan, node, Site(listen="0.0.0.0", head=head, ports=PORTS, devices=picked)
    )
    environment = {**command.environment, **({"NVIDIA_VISIBLE_DEVICES": "all"} if picked else {})}
    variables: list[Manifest] = [{"name": n, "value": _literal(v)} for n, v in environment.items()]
    for name in command.own_address:
        variables.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})
    for name in SECRET_KEYS:
        secret = {"name": SECRET, "key": name, "optional": True}
        variables.append({"name": name, "valueFrom": {"secretKeyRef": secret}})
    container: Manifest = {
        "name": "vllm",
        "image": image,
        "command": ["vllm"],
        "args": [*map(_literal, command.words)],
        "env": variables,
    }
    if not node.on_cpu and not picked:
        container["resources"] = {"limits": {_resource(node): len(node.cards)}}
    if node.rank == 0:
        container |= {
            "ports": [{"containerPort": PORTS.http}],
            "startupProbe": _probe(patience_s=LOADING_S),
            "readinessProbe": _probe(patience_s=10),
            "livenessProbe": _probe(patience_s=30),
        }
    return container


def _probe(patience_s: int, period_s: int = 5) -> Manifest:
    return {
        "httpGet": {"path": "/health", "port": PORTS.http},
        "periodSeconds": period_s,
        "timeoutSeconds": period_s,
        "failureThreshold": patience_s // period_s,
    }


def _picks_cards(node: VllmNode) -> bool:
    """Whether the pod must name its cards, as a device plugin would hand out any of unlike ones."""
    kinds = {(c.type.name, c.free_bytes) for c in node.host.cards if c.type.device != "cpu"}
    if node.on_cpu or (len(kinds) == 1 and not node.host.topology):
        return False
    if node.cards[0].type.rocm:
        raise InputError(
            f"The cards of {node.host.name} differ, and a pod can pick only NVIDIA's by name. "
            "Export --to vllm instead."
        )
    return True


def _resource(node: VllmNode) -> str:
    return "amd.com/gpu" if node.cards[0].type.rocm else "nvidia.com/gpu"


def _model_folders(plan: Plan) -> dict[str, str]:
    models = {"draft": plan.draft_model, "model": plan.model}
    by_folder = {location(model): name for name, model in models.items() if model}
    return {name: folder for folder, name in by_folder.items() if Path(folder).is_absolute()}


def _hostname(host: Host) -> str:
    if not _LABEL_VALUE.fullmatch(host.name):
        raise InputError(
            f"The host {host.name!r} cannot be a Kubernetes node. In the fleet file, name each "
            "host as its kubernetes.io/hostname label does."
        )
    return host.name


def _literal(text: str) -> str:
    """Escape text for Kubernetes, which would expand $(NAME) and halve $$."""
    return text.replace("$", "$$")
