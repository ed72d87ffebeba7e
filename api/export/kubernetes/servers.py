"""A replica as a Service and its pods: a Deployment for one pod, a LeaderWorkerSet for more."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from shlex import join

from mixfleet.api.export.containers import Document, literal, needs_of, side_by_side
from mixfleet.api.export.gateway import SERVER_KEY
from mixfleet.api.export.hosts import WEIGHT_CACHE
from mixfleet.api.export.kubernetes.objects import (
    HTTP_PORT,
    SECRET,
    Instance,
    from_secret,
    mount,
    mount_models,
    pod_template,
    probe,
    requests,
)
from mixfleet.api.export.kubernetes.placement import Placement, Pod
from mixfleet.api.export.names import replica_label
from mixfleet.api.export.parsers import exported_parsers
from mixfleet.api.export.supervise import LOADING_S, PROBE_FAILURES, PROBE_PERIOD_S
from mixfleet.executor.engines.vllm.commands import (
    Ports,
    Site,
    VllmCommand,
    VllmNode,
    command_for,
    stated_devices,
)
from mixfleet.executor.engines.watchdog import step_deadline_s
from mixfleet.planner.plan.placement import Replica

PORTS = Ports(http=HTTP_PORT, meeting=29501, hand_off=5600)
POD_INTERFACE = "eth0"
SERVER, WORKER = "server", "worker"  # components: pods that answer HTTP, and headless ones
ROLE = "llm-d.ai/role"  # which llm-d's endpoint picker reads
LEADER_ADDRESS = "$(LWS_LEADER_ADDRESS)"
# Kubernetes insists only that the Secret has the key, and vLLM takes an empty one for none.
_MORE_FLAGS = " ${MIXFLEET_VLLM_FLAGS:-}"  # unquoted, so that the shell splits it at spaces
_REQUIRE_KEY = f': "${{{SERVER_KEY}:?is empty in the Secret {SECRET}}}"\n'


def service_name(instance: Instance, replica: Replica) -> str:
    return instance.name_of(replica_label(replica.name))


def replica_manifests(
    instance: Instance, placement: Placement, nodes: Sequence[VllmNode]
) -> Iterator[Document]:
    head, *workers = placement.pods_of(nodes)
    replica, role = replica_label(nodes[0].replica.name), nodes[0].replica.role
    selector = instance.labels(SERVER) | {"mixfleet/replica": replica}
    address = LEADER_ADDRESS if workers else "127.0.0.1"
    leader = _template(instance, placement, [head], selector | {ROLE: role}, address)
    yield instance.service(name := service_name(instance, nodes[0].replica), selector)
    if not workers:
        yield instance.deployment(name, selector, leader)
        return
    yield from placement.anchors(workers)
    labels = instance.labels(WORKER) | {"mixfleet/replica": replica}
    group = {
        "size": 1 + len(workers),
        "restartPolicy": "RecreateGroupOnPodRestart",
        "leaderTemplate": leader,
        "workerTemplate": _template(instance, placement, workers, labels, address),
    }
    # The leader is not ready until its workers have joined it, so they cannot wait for that.
    spec = {"replicas": 1, "startupPolicy": "LeaderCreated", "leaderWorkerTemplate": group}
    name = instance.name_of(replica, "lws")  # its controller makes a Service of the same name
    yield instance.manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, spec=spec)


def network_policy(instance: Instance) -> Document:
    """Shield vLLM, whose key guards neither all of its routes nor the ports between its nodes."""
    own = {"podSelector": {"matchLabels": instance.labels()}}
    invited = {"namespaceSelector": {"matchLabels": {"mixfleet/vllm-client": "true"}}}
    spec = {
        "podSelector": {
            "matchLabels": instance.labels(),
            "matchExpressions": [{"key": "mixfleet/replica", "operator": "Exists"}],
        },
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [own]},
            {"from": [{"podSelector": {}}, invited], "ports": [{"port": HTTP_PORT}]},
        ],
    }
    name = instance.name_of("vllm")
    return instance.manifest("networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)


def _template(
    instance: Instance, placement: Placement, pods: Sequence[Pod], labels: dict[str, str], head: str
) -> Document:
    """The template for a head's pod, or for all of a replica's workers. `head` is its address."""
    first, needs = pods[0][0], max(map(needs_of, pods), key=lambda each: each.memory_gib)
    picks_cards = placement.picks_cards(first)
    commands = [[_command(instance, node, head, picks_cards) for node in pod] for pod in pods]
    container = {
        "name": "vllm",
        "image": instance.images[first.cards[0].type.platform],
        **_start(commands, _REQUIRE_KEY if first.rank == 0 else ""),
        "resources": requests(needs) | placement.gpu_limits(pods[0]),
    }
    if first.rank == 0:
        container["env"].append(from_secret(SERVER_KEY))
        container |= _http(ceil(step_deadline_s(first.replica, instance.plan.fleet)))
    template = pod_template(labels, container, **placement.pod_fields(pods))
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{needs.shared_memory_gib}Gi"}}
    cache = {"hostPath": {"path": WEIGHT_CACHE, "type": "DirectoryOrCreate"}}
    mount(template, "shm", "/dev/shm", shared_memory, read_only=False)
    mount(template, "weights", WEIGHT_CACHE, cache, read_only=False)
    mount_models(template, instance.plans[first.replica.name])
    return template


def _command(instance: Instance, node: VllmNode, head: str, picks_cards: bool) -> VllmCommand:
    devices = stated_devices(node) if picks_cards else []
    plan = instance.plans[node.replica.name]
    site = Site(
        listen="0.0.0.0",
        head=head,
        ports=PORTS,
        devices=devices,
        interface=POD_INTERFACE,
        parser_flags=exported_parsers(plan.model),
    )
    command = command_for(plan, node, site)
    environment = {"HF_HOME": WEIGHT_CACHE, **command.environment}
    if picks_cards:
        environment["NVIDIA_VISIBLE_DEVICES"] = "all"
    return replace(command, environment=environment)


def _start(pods: Sequence[Sequence[VllmCommand]], preamble: str) -> Document:
    """A container's command and environment. A shell adds whatever differs from node to node."""
    first, *others = (command for pod in pods for command in pod)
    arguments = [each for each in first.arguments if all(each in c.arguments for c in others)]
    environment = {
        name: value
        for name, value in first.environment.items()
        if all(other.environment.get(name) == value for other in others)
    }

    def line(command: VllmCommand) -> str:
        variables = [f"{n}={v}" for n, v in command.environment.items() if n not in environment]
        words = [word for each in command.arguments if each not in arguments for word in each]
        return f'{join(["env", *variables, "vllm"])} "$@" {join(words)}'.rstrip() + _MORE_FLAGS

    scripts = [side_by_side([*map(line, pod)]) for pod in pods]
    if len(scripts) > 1:
        cases = (f"{index})\n{script};;\n" for index, script in enumerate(scripts, 1))
        scripts = ['case "$LWS_WORKER_INDEX" in\n', *cases, "esac\n"]
    pod_ip = {"fieldRef": {"fieldPath": "status.podIP"}}
    return {
        "command": ["bash", "-c", literal("".join([preamble, *scripts])), "vllm"],
        "args": [w if w == LEADER_ADDRESS else literal(w) for each in arguments for w in each],
        "env": [
            *({"name": name, "value": literal(value)} for name, value in environment.items()),
            *({"name": name, "valueFrom": pod_ip} for name in first.own_address),
            from_secret("HF_TOKEN", optional=True),
            from_secret("MIXFLEET_VLLM_FLAGS", optional=True),
        ],
    }


def _http(step_deadline_s: int) -> Document:
    """A head's port and probes, none of which needs the key.

    /health only reads a flag. /health_generate is answered between two steps, however many
    requests wait, and makes an idle replica run a step on every worker.
    """
    return {
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "startupProbe": probe("/health", failures=LOADING_S // 5, period_s=5),
        "readinessProbe": probe("/health", failures=3),
        "livenessProbe": probe(
            f"/health_generate?timeout_s={step_deadline_s}",
            failures=PROBE_FAILURES,
            timeout_s=step_deadline_s + 5,
            period_s=PROBE_PERIOD_S,
        ),
    }
