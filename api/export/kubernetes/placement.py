"""Puts each pod on its planned host and cards, and reserves the cards wherever that can be done.

A device plugin hands out any of a host's GPUs, so a pod can ask for a number of them only where
they are all alike. Elsewhere each pod picks its own by name, which reserves nothing. If the plan
uses all of such a host's GPUs, an idle pod reserves them together. On such a host, the nodes of
one replica share a pod.

The workers of a LeaderWorkerSet share one template, so it cannot name a host for each. Instead an
idle pod, an anchor, stands on each worker's host, and a worker asks to be beside the anchor that
has its own index.
"""

from collections import Counter, defaultdict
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

Pod = Sequence[VllmNode]  # the nodes that one pod runs, all on one host


class Placement:
    """Decides how each pod of a plan gets its host and its cards."""

    def __init__(self, instance: Instance, replicas: Sequence[Sequence[VllmNode]]) -> None:
        self._instance, self._replicas = instance, replicas
        on_gpus = [node for nodes in replicas for node in nodes if not node.on_cpu]
        self._picking = {node.host.name for node in on_gpus if _must_pick(node)}
        # Workers share a template, and a host's pods must all pick or all reserve. So it spreads.
        while more := {host for nodes in replicas for host in self._must_follow(nodes)}:
            self._picking |= more
        used = Counter(c.host for node in on_gpus if self.picks_cards(node) for c in node.cards)
        hosts = [host for host in instance.plan.fleet.hosts if host.name in self._picking]
        self._held = [host for host in hosts if used[host.name] == len(_cards(host, NVIDIA))]
        self._unreserved = [host for host in hosts if host not in self._held]

    def _must_follow(self, nodes: Sequence[VllmNode]) -> set[str]:
        """The hosts of a replica's workers that do not yet pick their cards, if any other does."""
        workers = [pod[0] for pod in self.pods_of(nodes)[1:]]
        if not any(map(self.picks_cards, workers)):
            return set()
        return {node.host.name for node in workers} - self._picking

    def picks_cards(self, node: VllmNode) -> bool:
        return _platform(node) == NVIDIA and node.host.name in self._picking

    def pods_of(self, nodes: Sequence[VllmNode]) -> list[Pod]:
        """Divide a replica's nodes among pods. The first has the head."""
        pods: defaultdict[str | int, list[VllmNode]] = defaultdict(list)
        for node in nodes:
            pods[node.host.name if self.picks_cards(node) else node.rank].append(node)
        return [*pods.values()]

    def gpu_limits(self, pod: Pod) -> Document:
        if (node := pod[0]).on_cpu or self.picks_cards(node):
            return {}
        return {"limits": {GPU_RESOURCES[_platform(node)]: len(node.cards)}}

    def pod_fields(self, pods: Sequence[Pod]) -> Document:
        """Schedule the pods of one template: a head's, or a replica's workers."""
        first = pods[0][0]
        if _need_anchors(pods):
            fields = _beside(self._anchor_labels(pods), matchLabelKeys=[WORKER_INDEX])
        else:
            fields = self._on(first.host)
        if self.picks_cards(first):
            fields["runtimeClassName"] = "nvidia"
        return fields | gpu_tolerations()

    def anchors(self, workers: Sequence[Pod]) -> Iterator[Document]:
        if not _need_anchors(workers):
            return
        for index, (node, *_) in enumerate(workers, 1):
            name = self._instance.name_of(replica_label(node.replica.name), index, "anchor")
            selector = self._instance.labels("anchor") | {"mixfleet/anchor": name}
            labels = selector | self._anchor_labels(workers) | {WORKER_INDEX: str(index)}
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

    def warnings(self) -> Iterator[str]:
        if self._unreserved:
            yield (
                f"no GPUs are reserved on {', '.join(host.name for host in self._unreserved)}. "
                "Pods there must pick their cards by name, and the plan leaves others free. Keep "
                "off those nodes any pod that asks the device plugin for a GPU."
            )
        if apart := [nodes[0].replica.name for nodes in self._replicas if self._is_split(nodes)]:
            yield (
                f"some stages of {', '.join(apart)} share a host but not a pod, so their hops go "
                "through the pod network, which is slower than the link that the plan counts on."
            )

    def _is_split(self, nodes: Sequence[VllmNode]) -> bool:
        return len(self.pods_of(nodes)) > len({node.host.name for node in nodes})

    def _on(self, host: Host) -> Document:
        """On a host whose GPUs are reserved together, a pod waits until they are."""
        fields = _beside(self._reservation_labels(host)) if host in self._held else {}
        return {"nodeSelector": {HOSTNAME: hostname(host)}} | fields

    def _reservation_labels(self, host: Host) -> dict[str, str]:
        return self._instance.labels("gpu-reservation") | {"mixfleet/host": hostname(host)}

    def _anchor_labels(self, workers: Sequence[Pod]) -> dict[str, str]:
        """The hosts are in the hash, so that an earlier plan's anchors attract no worker."""
        group = digest([(pod[0].replica.name, pod[0].host.name) for pod in workers], length=16)
        return self._instance.labels("anchor") | {"mixfleet/group": group}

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


def _need_anchors(pods: Sequence[Pod]) -> bool:
    return len({pod[0].host.name for pod in pods}) > 1


def _beside(labels: dict[str, str], **more: object) -> Document:
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}, **more}
    return {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def _platform(node: VllmNode) -> str:
    return node.cards[0].type.platform


def _cards(host: Host, platform: str) -> list[Card]:
    return [card for card in host.cards if card.type.platform == platform]
