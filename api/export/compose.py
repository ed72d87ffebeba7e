"""A vLLM plan as a Compose file for each host. Its containers use the host's own network."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from shlex import join

from mixfleet.api.export import gateway
from mixfleet.api.export.containers import (
    GATEWAY,
    GATEWAY_NEEDS,
    Document,
    Needs,
    images_for,
    literal,
    model_folders,
    needs_of,
    side_by_side,
    yaml_text,
)
from mixfleet.api.export.files import FOLDER, Export, header, text_of
from mixfleet.api.export.hosts import (
    WEIGHT_CACHE,
    HostLayout,
    supervised,
    supervisor_text,
    unreserved_gpus,
)
from mixfleet.api.export.names import file_stem, replica_label
from mixfleet.api.export.supervise import LOADING_S, STOP_S
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import VllmNode, stated_devices
from mixfleet.planner.plan.schema import AnyPlan

READY_FILE = "/dev/shm/mixfleet-ready"  # a container starts with an empty /dev/shm
OPTIONAL_VARIABLES = ("HF_TOKEN", "MIXFLEET_HOST_IP", "MIXFLEET_VLLM_FLAGS")
_CHECK_HEALTH = (  # not with urllib, which would ask any proxy
    "import http.client, sys; server = http.client.HTTPConnection(sys.argv[1]); "
    "server.request('GET', '/health'); sys.exit(server.getresponse().status != 200)"
)


def export_compose(
    plan: AnyPlan, name: str, port: int | None = None, given_images: Sequence[str] = ()
) -> Export:
    layout, images, files = HostLayout(plan, name, port), images_for(plan, given_images), {}
    for host in layout.hosts:
        by_replica = groupby(layout.nodes_by_host[host.name], key=lambda node: node.replica.name)
        services = {
            replica_label(replica): _server(layout, [*nodes], images)
            for replica, nodes in by_replica
        }
        if host in layout.gateway_hosts:
            services["gateway"] = _gateway(layout, images[GATEWAY])
        comments = text_of([header(name), f"# Run it on {host.name!a}."])
        text = comments + yaml_text([{"name": name, "services": services}])
        files[layout.file_name(f"{file_stem(host.name)}.compose.yaml")] = with_checksum(text)
    files |= {layout.supervisor_file: supervisor_text(), **layout.gateway_files()}
    warnings = [*layout.warnings(), *unreserved_gpus(layout, "Docker")]
    return Export(files, warnings, layout.gateway_urls)


def _server(layout: HostLayout, nodes: Sequence[VllmNode], images: Mapping[str, str]) -> Document:
    """The container with a replica's nodes on one host."""
    first, needs = nodes[0], needs_of(nodes)
    plan = layout.plans[first.replica.name]
    platform = first.cards[0].type.platform
    cache = {"type": "bind", "source": WEIGHT_CACHE, "target": WEIGHT_CACHE}
    service: Document = _service(
        layout, plan, images[platform], needs, [layout.supervisor_file]
    ) | {
        **_start(layout, nodes),
        "shm_size": f"{needs.shared_memory_gib}g",
        "ulimits": {"memlock": -1},
        "stop_grace_period": f"{STOP_S + 10}s",
    }
    service["volumes"].append(cache | {"bind": {"create_host_path": True}})
    service["environment"] |= dict.fromkeys(OPTIONAL_VARIABLES)
    if first.rank == 0:
        service["environment"] |= _required(gateway.SERVER_KEY)
        service["healthcheck"] = _healthcheck("test", "-e", READY_FILE)
    if platform == "cuda":
        devices = [device for node in nodes for device in stated_devices(node)]
        request = {"driver": "nvidia", "device_ids": devices, "capabilities": ["gpu"]}
        service["deploy"]["resources"]["reservations"]["devices"] = [request]
    elif not first.on_cpu:
        service["devices"] = ["/dev/kfd", "/dev/dri"] if platform == "rocm" else ["/dev/dri"]
        service["group_add"] = ["video"]
    return service


def _start(layout: HostLayout, nodes: Sequence[VllmNode]) -> Document:
    supervisor = ["python3", f"{FOLDER}/{layout.supervisor_file}", f"--ready-file={READY_FILE}"]
    commands = [supervised(layout, node, _devices_within(nodes, node)) for node in nodes]
    if len(commands) == 1:
        return {
            "entrypoint": supervisor,
            "command": [*map(literal, commands[0].words)],
            "environment": {name: literal(v) for name, v in commands[0].environment.items()},
        }
    lines = [
        join(["env", *(f"{n}={v}" for n, v in each.environment.items()), *supervisor, *each.words])
        for each in commands
    ]
    script = literal(side_by_side(lines))
    return {"entrypoint": ["bash", "-c"], "command": [script], "environment": {}}


def _devices_within(nodes: Sequence[VllmNode], node: VllmNode) -> list[str]:
    """Name a node's cards as its container does. Of NVIDIA's it sees only its own, from 0 up."""
    if node.cards[0].type.platform != "cuda":
        return stated_devices(node)
    order = sorted(card.index for each in nodes for card in each.cards)
    return [
        str(order.index(card.index)) if device.isdigit() else device
        for card, device in zip(node.cards, stated_devices(node), strict=True)
    ]


def _gateway(layout: HostLayout, image: str) -> Document:
    names, port = [layout.plan_file, layout.routes_file], layout.first_port
    service: Document = _service(layout, layout.plan, image, GATEWAY_NEEDS, names) | {
        "entrypoint": ["mixfleet"],
        "command": layout.gateway_arguments,
        "environment": _required(gateway.CLIENT_KEY, gateway.SERVER_KEY) | {"HF_TOKEN": None},
        "healthcheck": _healthcheck("python", "-c", _CHECK_HEALTH, f"127.0.0.1:{port}"),
        "cap_drop": ["ALL"],
        "stop_grace_period": f"{gateway.STOP_TIMEOUT_S}s",
    }
    if image == gateway.IMAGE:
        service["build"] = {"context": ".", "args": {"SOURCE": "${MIXFLEET_SOURCE:-.}"}}
    return service


def _service(
    layout: HostLayout, plan: AnyPlan, image: str, needs: Needs, files: list[str]
) -> Document:
    mounts = {f"./{name}": f"{FOLDER}/{name}" for name in files}
    mounts |= {literal(folder): literal(folder) for folder in model_folders(plan).values()}
    reservations = {"cpus": str(needs.cpus), "memory": f"{needs.memory_gib}g"}
    return {
        "image": literal(image),
        "restart": "unless-stopped",
        "init": True,
        "network_mode": "host",
        "volumes": [
            {"type": "bind", "source": source, "target": target, "read_only": True}
            for source, target in mounts.items()
        ],
        "deploy": {"resources": {"reservations": reservations}},
    }


def _required(*names: str) -> Document:
    return {name: f"${{{name}:?Set it in the file .env beside this one}}" for name in names}


def _healthcheck(*command: str) -> Document:
    return {"test": ["CMD", *command], "interval": "10s", "start_period": f"{LOADING_S}s"}
