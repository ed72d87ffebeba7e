"""The gateway's Deployment and Service, with its plan and routes in ConfigMaps."""

import gzip
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping

from mixfleet.api.export import gateway
from mixfleet.api.export.containers import (
    GATEWAY,
    GATEWAY_NEEDS,
    Document,
    literal,
    model_folders,
)
from mixfleet.api.export.files import FOLDER, ROUTES
from mixfleet.api.export.kubernetes.objects import (
    HOSTNAME,
    HTTP_PORT,
    Instance,
    from_secret,
    hostname,
    mount,
    mount_models,
    pod_template,
    probe,
    requests,
)
from mixfleet.api.export.kubernetes.placement import gpu_tolerations
from mixfleet.api.export.names import digest

SCRATCH = "/tmp"
PLAN = "plan.json"
# A ConfigMap holds 1 MiB, but `kubectl apply` copies it into an annotation, which holds 256 KiB.
MOST_BYTES = 240 * 2**10
WITHDRAWAL_S = 5  # for every proxy to learn that a pod is leaving


def gateway_manifests(instance: Instance, urls: Mapping[str, str]) -> Iterator[Document]:
    plan, name, labels = instance.plan, instance.name_of("gateway"), instance.labels("gateway")
    files = {PLAN: gateway.plan_text(plan), ROUTES: gateway.routes_text(plan, urls)}
    config_maps = [each for item in files.items() for each in _config_maps(instance, *item)]
    yield from config_maps

    template = pod_template(labels, _container(instance, files), **_pod_fields(instance))
    # A new plan changes the template, and so replaces the pods one at a time.
    template["metadata"]["annotations"] = {"mixfleet/files": digest(files, length=16)}
    sources = [{"configMap": {"name": each["metadata"]["name"]}} for each in config_maps]
    mount(template, "files", FOLDER, {"projected": {"sources": sources}}, read_only=True)
    mount(template, "scratch", SCRATCH, {"emptyDir": {}}, read_only=False)
    mount_models(template, plan)
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1}}
    yield instance.deployment(name, labels, template, replicas=gateway.COPIES, strategy=strategy)
    # Each copy remembers only where it sent a prefix itself, so a client stays with one.
    yield instance.service(name, labels, sessionAffinity="ClientIP")
    budget = {
        "selector": {"matchLabels": labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # no gateway is ready while no server is
    }
    yield instance.manifest("policy/v1", "PodDisruptionBudget", name, spec=budget)


def _fits(text: str) -> bool:
    return len(json.dumps(text)) <= MOST_BYTES


def _config_maps(instance: Instance, file: str, text: str) -> Iterator[Document]:
    """A file as it is, or if it is too large, compressed and cut into numbered parts."""
    stem = file.removesuffix(".json")
    if _fits(text):
        yield instance.manifest("v1", "ConfigMap", instance.name_of(stem), data={file: text})
        return
    packed, size = gzip.compress(text.encode(), mtime=0), MOST_BYTES * 3 // 4
    for number, start in enumerate(range(0, len(packed), size)):
        part = {f"{file}.gz.{number:03}": b64encode(packed[start : start + size]).decode()}
        yield instance.manifest("v1", "ConfigMap", instance.name_of(stem, number), binaryData=part)


def _container(instance: Instance, files: Mapping[str, str]) -> Document:
    packed = [name for name, text in files.items() if not _fits(text)]
    paths = {name: f"{SCRATCH if name in packed else FOLDER}/{name}" for name in files}
    program = ["mixfleet"]
    if packed:
        steps = [f"cat {FOLDER}/{name}.gz.* | gzip -d > {paths[name]}" for name in packed]
        program = ["sh", "-ec", literal("; ".join([*steps, 'exec mixfleet "$@"'])), "mixfleet"]
    return {
        "name": "gateway",
        "image": instance.images[GATEWAY],
        "command": program,
        "args": gateway.gateway_arguments(paths[PLAN], paths[ROUTES], HTTP_PORT),
        "env": [
            {"name": "HOME", "value": SCRATCH},  # where it keeps the tokenizer
            from_secret(gateway.CLIENT_KEY),
            from_secret(gateway.SERVER_KEY),
            from_secret("HF_TOKEN", optional=True),
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "resources": requests(GATEWAY_NEEDS),
        "startupProbe": probe("/live", failures=120),
        "readinessProbe": probe("/health", failures=2),
        "livenessProbe": probe("/live", failures=6),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(WITHDRAWAL_S)]}}},
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": gateway.USER_ID,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _pod_fields(instance: Instance) -> Document:
    """Copies keep apart. They may run on GPU nodes, and must if only those have the tokenizer."""
    plan = instance.plan
    copies = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": instance.labels("gateway")}}
    apart = [{"weight": 100, "podAffinityTerm": copies}]
    affinity: Document = {
        "podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}
    }
    if model_folders(plan):
        hosts = {hostname(plan.fleet.host_of(rank.id)) for r in plan.replicas for rank in r.ranks}
        term = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": sorted(hosts)}]}
        required = {"nodeSelectorTerms": [term]}
        affinity["nodeAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": required}
    grace_s = WITHDRAWAL_S + gateway.STOP_TIMEOUT_S
    return {"affinity": affinity, "terminationGracePeriodSeconds": grace_s, **gpu_tolerations()}
