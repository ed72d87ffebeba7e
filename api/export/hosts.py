"""Lays a plan out on the hosts' own network, as scripts, systemd units and Compose files run it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from ipaddress import ip_address
from math import ceil

from mixfleet.api.export import gateway
from mixfleet.api.export.files import FOLDER, ROUTES
from mixfleet.api.export.names import digest, replica_label
from mixfleet.api.export.parsers import exported_parsers, parser_warnings
from mixfleet.common.errors import InputError
from mixfleet.common.outputs import with_checksum
from mixfleet.executor.engines.vllm.commands import (
    Ports,
    Site,
    VllmCommand,
    VllmNode,
    command_for,
    nodes_of,
    stated_devices,
    url_of,
)
from mixfleet.executor.engines.watchdog import step_deadline_s
from mixfleet.hardware_profiles.fleet import Host
from mixfleet.hardware_profiles.fleet_file.hosts import is_address
from mixfleet.planner.plan.schema import AnyPlan, Plan, plans_by_replica

WEIGHT_CACHE = "/var/cache/mixfleet"  # on every host, for every model and target
UNNAMED_PORTS = (8100, 29600, 5600)  # in the order of `Ports`; each further replica adds 1
# Above Ray's ports, and below torch's, Kubernetes' node ports and those that Linux hands out.
FIRST_PORTS = range(20000, 29500, 50)
PORTS_PER_CARD = 4  # those of `Ports`, and the supervisors'
LAST_PORT = 65535


@dataclass(frozen=True)
class HostLayout:
    """Gives a plan's nodes their addresses and ports.

    A deployment with a name has ports of its own, so that several can share a host. One with no
    name is a folder of plain scripts.
    """

    plan: AnyPlan
    name: str | None = None
    chosen_port: int | None = None

    @property
    def first_port(self) -> int:
        """The gateway's port, which the servers' follow."""
        return self.chosen_port or FIRST_PORTS[int(digest(self.name), 16) % len(FIRST_PORTS)]

    @cached_property
    def replicas(self) -> dict[str, list[VllmNode]]:
        return {each.name: nodes_of(self.plan.fleet, each) for each in self.plan.replicas}

    @cached_property
    def plans(self) -> dict[str, Plan]:
        """That of each replica's model."""
        return plans_by_replica(self.plan)

    @cached_property
    def nodes_by_host(self) -> dict[str, list[VllmNode]]:
        """The nodes of each host in use, in the fleet's order."""
        found: dict[str, list[VllmNode]] = {host.name: [] for host in self.plan.fleet.hosts}
        for nodes in self.replicas.values():
            for node in nodes:
                found[node.host.name].append(node)
        return {host: nodes for host, nodes in found.items() if nodes}

    @cached_property
    def hosts(self) -> list[Host]:
        return [self.plan.fleet.hosts_by_name[name] for name in self.nodes_by_host]

    @property
    def gateway_hosts(self) -> list[Host]:
        return self.hosts[: gateway.COPIES]

    @property
    def gateway_urls(self) -> list[str]:
        return [url_of(self.address(host), self.first_port) for host in self.gateway_hosts]

    @cached_property
    def ports(self) -> dict[str, Ports]:
        """The ports that each replica takes on the host of its first node."""
        ports, headed = {}, Counter[str]()
        for replica, (head, *_) in self.replicas.items():
            if self.name:
                ports[replica] = self._ports_of_card(head.cards[0].index)
            else:
                ports[replica] = Ports(*(first + headed[head.host.name] for first in UNNAMED_PORTS))
            headed[head.host.name] += 1
        return ports

    def _ports_of_card(self, index: int) -> Ports:
        """Ports go by card, so that a replica keeps them when the plan changes around it."""
        first = self.first_port + 1 + PORTS_PER_CARD * index
        if (last := first + PORTS_PER_CARD - 1) > LAST_PORT:
            raise InputError(
                f"With --port {self.first_port} the servers need ports up to {last}, and the "
                f"last is {LAST_PORT}. Give a lower one."
            )
        return Ports(http=first, meeting=first + 1, hand_off=first + 2)

    @property
    def server_urls(self) -> dict[str, str]:
        return {
            replica: url_of(self.address(head.host), self.ports[replica].http)
            for replica, (head, *_) in self.replicas.items()
        }

    def address(self, host: Host) -> str:
        return host.address or ("127.0.0.1" if len(self.hosts) == 1 else host.name)

    def head_address(self, node: VllmNode) -> str:
        return self.address(self.replicas[node.replica.name][0].host)

    def command(
        self, node: VllmNode, *, listen: str | None = None, devices: Sequence[str] | None = None
    ) -> VllmCommand:
        """A node's command. By default it sees all the host's cards, and listens on its address."""
        plan = self.plans[node.replica.name]
        site = Site(
            listen=listen or self.head_address(node),
            head=self.head_address(node),
            ports=self.ports[node.replica.name],
            devices=stated_devices(node) if devices is None else devices,
            interface=node.host.interface,
            parser_flags=exported_parsers(plan.model),
        )
        return command_for(plan, node, site)

    def file_name(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name

    @property
    def plan_file(self) -> str:
        return self.file_name("gateway.plan.json")  # plan.json may well be the user's own

    @property
    def routes_file(self) -> str:
        return self.file_name(ROUTES)

    @property
    def supervisor_file(self) -> str:
        return self.file_name("supervise.py")

    @property
    def gateway_arguments(self) -> list[str]:
        plan_path, routes_path = f"{FOLDER}/{self.plan_file}", f"{FOLDER}/{self.routes_file}"
        return gateway.gateway_arguments(plan_path, routes_path, self.first_port)

    def gateway_files(self) -> dict[str, str]:
        return {
            self.routes_file: gateway.routes_text(self.plan, self.server_urls),
            self.plan_file: gateway.plan_text(self.plan),
            **gateway.docker_files(),
        }

    def warnings(self) -> list[str]:
        hosts = self.hosts if len(self.hosts) > 1 else []
        return [*unreachable_hosts(hosts), *parser_warnings(self.plan)]


def supervised(
    layout: HostLayout, node: VllmNode, devices: Sequence[str] | None = None
) -> VllmCommand:
    """A node's command as the arguments of `supervise.py`, which finds its address itself."""
    address = layout.head_address(node)
    # A host's name may lead to loopback for a gateway on that host, and elsewhere for the others.
    by_name = not (_is_ip(address) or address == "localhost")
    command = layout.command(node, listen="0.0.0.0" if by_name else None, devices=devices)
    options = [*_address_options(layout, node, command), *_group_options(layout, node)]
    if node.rank == 0:
        url = url_of("127.0.0.1" if by_name else address, layout.ports[node.replica.name].http)
        deadline_s = ceil(step_deadline_s(node.replica, layout.plan.fleet))
        options += [f"--probe={url.removeprefix('http://')}", f"--step-deadline={deadline_s}"]
    first, *rest = command.arguments
    arguments = [*([option] for option in options), ["--", "vllm", *first], *rest]
    return VllmCommand(arguments, {"HF_HOME": WEIGHT_CACHE, **command.environment}, own_address=())


def _address_options(layout: HostLayout, node: VllmNode, command: VllmCommand) -> Iterator[str]:
    if not command.own_address:
        return
    yield f"--address={layout.address(node.host)}"
    candidates = [*(each.host for each in layout.replicas[node.replica.name]), *layout.hosts]
    if peer := next((host for host in candidates if host.name != node.host.name), None):
        yield f"--peer={layout.address(peer)}"
    yield from (f"--address-variable={name}" for name in command.own_address)


def _group_options(layout: HostLayout, node: VllmNode) -> Iterator[str]:
    if node.count == 1:
        return
    # Nodes of two plans must not meet: with other cuts they would run some layers twice, or never.
    head = layout.replicas[node.replica.name][0]
    yield f"--group={layout.name}-{digest(layout.command(head))}"
    yield f"--head={layout.head_address(node)}"
    yield f"--group-port={layout.ports[node.replica.name].http + PORTS_PER_CARD - 1}"
    yield f"--rank={node.rank}"
    yield f"--nodes={node.count}"


def supervisor_text() -> str:
    return with_checksum(files(__package__).joinpath("supervise.py").read_text())


def node_label(node: VllmNode) -> str:
    """Such as r0, or r0-1 for the second of a replica's nodes."""
    label = replica_label(node.replica.name)
    return f"{label}-{node.rank}" if node.count > 1 else label


def node_title(node: VllmNode) -> str:
    """A node in words. Names are Python literals, in which nothing ends a line."""
    part = f", node {node.rank + 1} of {node.count}" if node.count > 1 else ""
    return f"Replica {node.replica.name!r}{part}"


def unreachable_hosts(hosts: Sequence[Host]) -> list[str]:
    return [
        f"these files reach the host {host.name!r} by its name, which cannot resolve. "
        "Give it an 'address' in the fleet file, and plan again."
        for host in hosts
        if not host.address and not is_address(host.name)
    ]


def unreserved_gpus(layout: HostLayout, tool: str) -> list[str]:
    if all(node.on_cpu for nodes in layout.replicas.values() for node in nodes):
        return []
    return [f"{tool} cannot reserve GPUs. Each server takes its own, so keep other work off them."]


def _is_ip(address: str) -> bool:
    try:
        ip_address(address)
    except ValueError:
        return False
    return True
