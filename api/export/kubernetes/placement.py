"""Puts each pod on its planned host and cards, and reserves the cards wherever that can be done.

A device plugin hands out any of a host's GPUs, so a pod can ask for a number of them only where
they are all alike. Elsewhere each pod picks its own by name, which reserves nothing. If the plan
uses all of such a host's GPUs, an idle pod reserves them together.

The workers of a LeaderWorkerSet share one template, so it cannot name a host for each. Instead an
idle pod, an anchor, stands on each worker's host, and a worker asks to be beside the anchor that
has its own index.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from mixfleet.api.export.containers import Document
from mixfleet.api.export.kubernetes.objects import HOSTNAME, Instance, hostname, pod_template
from mixfleet.api.export.names import digest, replica_label
from mixfleet.common.errors import InputError
from mixfleet.executor.engines.vllm.commands import VllmNode
from mixfleet.hardware_profiles.fleet import Card, Host

WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}
NVIDIA = "cuda"  # the only platform whose cards a pod can pick by name


class Placement:
    """Decides how each pod of a plan gets its host and its cards."""

    def __init__(self, instance: Instance, replicas: Sequence[Sequence[VllmNode]]) -> None:
        self._instance = instance
        on_gpus = [node for nodes in replicas for node in nodes if not node.on_cpu]
        self._picking = {node.host.name for node in on_gpus if _must_pick(node)}
        # Workers share a template, and a host's pods must all pick or all reserve. So it spreads.
        groups = [{n.host.name for n in nodes[1:] if _platform(n) == NVIDIA} for nodes in replicas]
        while mixed := [hosts for hosts in groups if set() < hosts & self._picking < hosts]:
            self._picking.update(*mixed)
        used = Counter(c.host for node in on_gpus if self.picks_cards(node) for c in node.cards)
        hosts = [host for host in instance.plan.fleet.hosts if host.name in self._picking]
        self._held = [host for host in hosts if used[host.name] == len(_cards(host, NVIDIA))]
        self._unreserved = [host for host in hosts if host not in self._held]

    def picks_cards(self, node: VllmNode) -> bool:
        return _platform(node) == NVIDIA and node.host.name in self._picking

    def gpu_limits(self, node: VllmNode) -> Document:
        if node.on_cpu or self.picks_cards(node):
            return {}
        return {"limits": {GPU_RESOURCES[_platform(node)]: len(node.cards)}}

    def pod_fields(self, nodes: Sequence[VllmNode]) -> Document:
        """Schedule the pods of one template: a head's, or those of a replica's workers."""
        first = nodes[0]
        if _need_anchors(nodes):
            fields = _beside(self._anchor_labels(nodes), matchLabelKeys=[WORKER_INDEX])
        else:
            fields = self._on(first.host)
        if self.picks_cards(first):
            fields["runtimeClassName"] = "nvidia"
        return fields | gpu_tolerations()

    def anchors(self, workers: Sequence[VllmNode]) -> Iterator[Document]:
        if not _need_anchors(workers):
            return
        for node in workers:
            replica = replica_label(node.replica.name)
            name = self._instance.name_of(replica, node.rank, "anchor")
            selector = self._instance.labels("anchor") | {"mixfleet/node": name}
            labels = selector | self._anchor_labels(workers) | {WORKER_INDEX: str(node.rank)}
            template = self._idle_pod(labels, _platform(node), self._on(node.host))
            yield self._instance.deployment(name, selector, template)

    def reservations(self) -> Iterator[Document]:
        for host in self._held:
            labels = self._reservation_labels(host)
            template = self._idle_pod(labels, NVIDIA, {"nodeSelector": {HOSTNAME: hostname(host)}})
            (container,) = template["spec"]["containers"]
            container["resources"]["limits"] = {GPU_RESOURCES[NVIDIA]: len(_cards(host, NVIDIA))}
            name = self._instance.name_of("gpus", digest(host.name))
            yield self._instance.deployment(name, labels, template)

    def warnings(self) -> list[str]:
        if not self._unreserved:
            return []
        return [
            f"no GPUs are reserved on {', '.join(host.name for host in self._unreserved)}. Pods "
            "there must pick their cards by name, and the plan leaves others free. Keep off those "
            "nodes any pod that asks the device plugin for a GPU."
        ]

    def _on(self, host: Host) -> Document:
        """On a host whose GPUs are reserved together, a pod waits until they are."""
        fields = _beside(self._reservation_labels(host)) if host in self._held else {}
        return {"nodeSelector": {HOSTNAME: hostname(host)}} | fields

    def _reservation_labels(self, host: Host) -> dict[str, str]:
        return self._instance.labels("gpu-reservation") | {"mixfleet/host": hostname(host)}

    def _anchor_labels(self, workers: Sequence[VllmNode]) -> dict[str, str]:
        """The hosts are in the hash, so that an earlier plan's anchors attract no worker."""
        group = digest(workers[0].replica.name, [node.host.name for node in workers], length=16)
        return self._instance.labels("anchor") | {"mixfleet/anchors": group}

    def _idle_pod(self, labels: dict[str, str], platform: str, fields: Document) -> Document:
        container = {
            "name": "idle",
            "image": self._instance.images[platform],  # which the host has to pull anyway
            "command": ["sleep", "infinity"],
            "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}},
        }
        fields = fields | gpu_tolerations()
        return pod_template(labels, container, terminationGracePeriodSeconds=1, **fields)


def gpu_tolerations() -> Document:
    return {"tolerations": [{"key": key, "operator": "Exists"} for key in GPU_RESOURCES.values()]}


def _must_pick(node: VllmNode) -> bool:
    """Whether a device plugin could give the node other cards than the planned, to its harm."""
    platform, host = _platform(node), node.host
    if platform not in GPU_RESOURCES:
        raise InputError(
            f"mixfleet cannot ask Kubernetes for the {node.cards[0].type.name} of {host.name}. "
            "Export --to compose or --to systemd instead."
        )
    kinds = {(card.type.name, card.free_bytes) for card in _cards(host, platform)}
    if len(kinds) == 1 and not host.topology:
        return False
    if platform != NVIDIA:
        raise InputError(
            f"The cards of {host.name} differ, and a pod can pick only NVIDIA's by name. "
            "Export --to compose or --to systemd instead."
        )
    return True


def _need_anchors(nodes: Sequence[VllmNode]) -> bool:
    return len({node.host.name for node in nodes}) > 1


def _beside(labels: dict[str, str], **more: object) -> Document:
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}, **more}
    return {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def _platform(node: VllmNode) -> str:
    return node.cards[0].type.platform


def _cards(host: Host, platform: str) -> list[Card]:
    return [card for card in host.cards if card.type.platform == platform]
