"""A vLLM plan as a Compose file for each host. Its containers use the host's own network."""

from collections.abc import Sequence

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
    neighbours_apart,
    yaml_text,
)
from mixfleet.api.export.files import FOLDER, Export, header, text_of
from mixfleet.api.export.hosts import (
    WEIGHT_CACHE,
    HostLayout,
    node_label,
    supervised,
    supervisor_text,
    unreserved_gpus,
)
from mixfleet.api.export.names import file_stem
from mixfleet.api.export.supervise import LOADING_S, STOP_S
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import VllmNode, stated_devices
from mixfleet.planner.plan.schema import Plan

READY_FILE = "/dev/shm/mixfleet-ready"  # a container starts with an empty /dev/shm
OPTIONAL_VARIABLES = ("HF_TOKEN", "MIXFLEET_HOST_IP", "MIXFLEET_VLLM_FLAGS")
_CHECK_HEALTH = (  # not with urllib, which would ask any proxy
    "import http.client, sys; server = http.client.HTTPConnection(sys.argv[1]); "
    "server.request('GET', '/health'); sys.exit(server.getresponse().status != 200)"
)


def export_compose(
    plan: Plan, name: str, port: int | None = None, given_images: Sequence[str] = ()
) -> Export:
    layout, images, files = HostLayout(plan, name, port), images_for(plan, given_images), {}
    for host in layout.hosts:
        services = {
            node_label(node): _server(layout, node, images[node.cards[0].type.platform])
            for node in layout.nodes_by_host[host.name]
        }
        if host in layout.gateway_hosts:
            services["gateway"] = _gateway(layout, images[GATEWAY])
        comments = text_of([header(name), f"# Run it on {host.name!a}."])
        text = comments + yaml_text([{"name": name, "services": services}])
        files[layout.file_name(f"{file_stem(host.name)}.compose.yaml")] = with_checksum(text)
    files |= {layout.supervisor_file: supervisor_text(), **layout.gateway_files()}
    warnings = [*layout.warnings(), *unreserved_gpus(layout, "Docker"), *neighbours_apart(plan)]
    return Export(files, warnings, layout.gateway_urls)


def _server(layout: HostLayout, node: VllmNode, image: str) -> Document:
    platform, needs = node.cards[0].type.platform, needs_of(node)
    command = supervised(layout, node, _renumbered(node) if platform == "cuda" else None)
    environment = {name: literal(value) for name, value in command.environment.items()}
    cache = {"type": "bind", "source": WEIGHT_CACHE, "target": WEIGHT_CACHE}
    service: Document = _service(layout, image, needs, [layout.supervisor_file]) | {
        "entrypoint": ["python3", f"{FOLDER}/{layout.supervisor_file}"],
        "command": [literal(word) for option in command.arguments for word in option],
        "environment": environment | dict.fromkeys(OPTIONAL_VARIABLES),
        "shm_size": f"{needs.shared_memory_gib}g",
        "ulimits": {"memlock": -1},
        "stop_grace_period": f"{STOP_S + 10}s",
    }
    service["volumes"].append(cache | {"bind": {"create_host_path": True}})
    if node.rank == 0:
        service["entrypoint"].append(f"--ready-file={READY_FILE}")
        service["environment"] |= _required(gateway.SERVER_KEY)
        service["healthcheck"] = _healthcheck("test", "-e", READY_FILE)
    if platform == "cuda":
        cards = {"driver": "nvidia", "device_ids": stated_devices(node), "capabilities": ["gpu"]}
        service["deploy"]["resources"]["reservations"]["devices"] = [cards]
    elif not node.on_cpu:
        service["devices"] = ["/dev/kfd", "/dev/dri"] if platform == "rocm" else ["/dev/dri"]
        service["group_add"] = ["video"]
    return service


def _renumbered(node: VllmNode) -> list[str]:
    """Name a node's cards as its container does, which sees only them and counts from 0."""
    order = sorted(card.index for card in node.cards)
    return [
        str(order.index(card.index)) if device.isdigit() else device
        for card, device in zip(node.cards, stated_devices(node), strict=True)
    ]


def _gateway(layout: HostLayout, image: str) -> Document:
    names, port = [layout.plan_file, layout.routes_file], layout.first_port
    service: Document = _service(layout, image, GATEWAY_NEEDS, names) | {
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


def _service(layout: HostLayout, image: str, needs: Needs, files: list[str]) -> Document:
    mounts = {f"./{name}": f"{FOLDER}/{name}" for name in files}
    mounts |= {literal(folder): literal(folder) for folder in model_folders(layout.plan).values()}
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
