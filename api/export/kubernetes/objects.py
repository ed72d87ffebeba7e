"""Names, labels and the small objects that the servers and the gateway both use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from mixfleet.api.export.containers import Document, Needs, model_folders
from mixfleet.api.export.names import object_name
from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.planner.plan.schema import AnyPlan, Plan, plans_by_replica

HTTP_PORT = 8000  # each pod has an address of its own
SECRET = "mixfleet"  # which the operator makes
HOSTNAME = "kubernetes.io/hostname"
COMPONENT = "app.kubernetes.io/component"
_LABEL_VALUE = re.compile(r"[a-z0-9]([-a-z0-9_.]{0,61}[a-z0-9])?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Instance:
    """One plan's objects in a cluster."""

    plan: AnyPlan
    name: str
    namespace: str | None
    images: Mapping[str, str]

    @cached_property
    def plans(self) -> dict[str, Plan]:
        """That of each replica's model."""
        return plans_by_replica(self.plan)

    def name_of(self, *parts: object) -> str:
        return object_name(self.name, *parts)

    def labels(self, component: str | None = None) -> dict[str, str]:
        labels = {
            "app.kubernetes.io/managed-by": "mixfleet",
            "app.kubernetes.io/instance": self.name,
        }
        return labels | {COMPONENT: component} if component else labels

    def manifest(self, version: str, kind: str, name: str, **fields: object) -> Document:
        metadata: Document = {"name": name, "labels": self.labels()}
        if self.namespace:
            metadata["namespace"] = self.namespace
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}

    def service(self, name: str, selector: Mapping[str, str], **spec: object) -> Document:
        spec |= {"selector": selector, "ports": [{"name": "http", "port": HTTP_PORT}]}
        return self.manifest("v1", "Service", name, spec=spec)

    def deployment(
        self, name: str, selector: Mapping[str, str], template: Document, **spec: object
    ) -> Document:
        """By default one pod, which ends before the next starts, as that needs its cards."""
        spec = {"replicas": 1, "strategy": {"type": "Recreate"}} | spec
        spec |= {"selector": {"matchLabels": selector}, "template": template}
        return self.manifest("apps/v1", "Deployment", name, spec=spec)


def pod_template(labels: Mapping[str, str], container: Document, **spec: object) -> Document:
    # Service links are variables, which could pass for vLLM's own.
    spec |= {"enableServiceLinks": False, "automountServiceAccountToken": False}
    return {"metadata": {"labels": labels}, "spec": {"containers": [container], **spec}}


def mount(template: Document, name: str, path: str, source: Document, *, read_only: bool) -> None:
    """Add a volume to a pod, and mount it in its container."""
    pod = template["spec"]
    pod.setdefault("volumes", []).append({"name": name, **source})
    mounts = pod["containers"][0].setdefault("volumeMounts", [])
    mounts.append({"name": name, "mountPath": path, "readOnly": read_only})


def mount_models(template: Document, plan: AnyPlan) -> None:
    for name, folder in model_folders(plan).items():
        source = {"hostPath": {"path": folder, "type": "Directory"}}
        mount(template, name, folder, source, read_only=True)


def from_secret(name: str, *, optional: bool = False) -> Document:
    key = {"name": SECRET, "key": name, "optional": optional}
    return {"name": name, "valueFrom": {"secretKeyRef": key}}


def requests(needs: Needs) -> Document:
    return {"requests": {"cpu": needs.cpus, "memory": f"{needs.memory_gib}Gi"}}


def probe(path: str, *, failures: int, timeout_s: int = 5, period_s: int = 5) -> Document:
    return {
        "httpGet": {"path": path, "port": HTTP_PORT},
        "periodSeconds": period_s,
        "timeoutSeconds": timeout_s,
        "failureThreshold": failures,
    }


def hostname(host: Host) -> str:
    if not _LABEL_VALUE.fullmatch(host.name):
        raise InputError(
            f"The host {host.name!r} cannot be a Kubernetes node. In the fleet file, name each "
            f"host as its {HOSTNAME} label does."
        )
    return host.name
