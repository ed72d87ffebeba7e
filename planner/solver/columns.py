"""A template as the packing problem sees it: what one replica of it gives, and what it takes."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import floor
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import Host, Role
from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.solver.pricing.neighbourhood import Neighbourhood, has_valid_depth
from mixfleet.planner.solver.pricing.partition import LayerPartition, best_partition
from mixfleet.planner.solver.pricing.screen import SplitRule, screen
from mixfleet.planner.solver.problem import (
    HostClass,
    Inventory,
    PipelineTemplate,
    SlotKey,
    TpGroup,
    stages_of,
)
from mixfleet.planner.solver.stage_tables import StageCostTable
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology
from mixfleet.planner.workload.workload import Workload

Piece = tuple[HostClass, tuple[int, ...]]  # cards by slot that must share a host

# A channel that is always busy has an unbounded queue, which no latency target survives.
_CHANNEL_LOAD_UNDER_TARGETS = 0.75


class DemandClass(NamedTuple):
    """Replicas in one demand class can stand in for one another."""

    role: Role
    workload: Workload
    zone: str | None  # for split phases, where the requests decode

    @property
    def other_side(self) -> "DemandClass":
        """The one that serves the other phase: itself, unless the phases are split."""
        roles: dict[Role, Role] = {"both": "both", "prefill": "decode", "decode": "prefill"}
        return self._replace(role=roles[self.role])


@dataclass(frozen=True, eq=False)
class Column:
    table: StageCostTable
    demand_class: DemandClass
    rate: float
    cards: Mapping[SlotKey, float]
    traffic: Mapping[NetworkChannel, float]  # channel bytes taken for each request
    template: PipelineTemplate = ()  # none for the fractional replicas of the bound
    partition: LayerPartition | None = None  # once its layers have been cut

    @cached_property
    def pieces(self) -> Counter[Piece]:
        return pieces_of(self.table.inventory, self.template)

    @cached_property
    def stranded(self) -> dict[NetworkChannel, float]:
        """What it leaves unused of the NICs of hosts that it fills. No other replica can use it."""
        nics = {}
        for (host, cards), times in self.pieces.items():
            if cards == host.counts and len(host.hosts) > 1:
                for outward in (True, False):
                    nic = self.table.inventory.topology.nic(host.hosts[0], outward=outward)
                    used = self.rate * self.traffic.get(nic, 0.0) / nic.bandwidth_bytes_s
                    nics[nic] = max(floor((times - used) * 1e4) / 1e4, 0.0)
        return nics


def pieces_of(inventory: Inventory, template: PipelineTemplate) -> Counter[Piece]:
    return Counter((inventory.host_of(segment), inventory.counts(segment)) for segment in template)


def demand_classes(
    table: StageCostTable, zones: Iterable[str], decode_zones: Sequence[str]
) -> list[DemandClass]:
    """Those open to a replica with cards in `zones`. A split one keeps to a single zone."""
    config, (home, *others) = table.config, set(zones)
    if config.role == "both":
        return [DemandClass("both", config.workload, None)]
    served = [] if others else decode_zones if config.role == "prefill" else [home]
    return [DemandClass(config.role, config.workload, zone) for zone in served]


def channel_load(config: ServingConfig) -> float:
    return _CHANNEL_LOAD_UNDER_TARGETS if config.targets.given else 1.0


def kv_transfer_channels(
    table: StageCostTable, topology: Topology, host: Host, demand_class: DemandClass
) -> list[NetworkChannel]:
    """What a request's cache crosses on this replica's side of a KV transfer."""
    if demand_class.zone is None or len(table.problem.fleet.hosts) == 1:
        return []
    crossing = topology.channel(("zone", host.zone), ("zone", demand_class.zone))
    return [topology.nic(host, outward=demand_class.role == "prefill"), *filter(None, [crossing])]


def column_of(
    table: StageCostTable,
    demand_class: DemandClass,
    template: PipelineTemplate,
    rate: float,
    partition: LayerPartition | None = None,
) -> Column:
    inventory = table.inventory
    hosts = [inventory.groups[group].host.hosts[0] for group in stages_of(template)]
    routes = list(inventory.hops(template))
    traffic = traffic_between(
        table, demand_class, template, partition, inventory.topology, hosts, routes
    )
    if demand_class.zone is not None:
        # It cannot borrow the NICs of the other hosts in a class.
        spanned = Counter(
            ("host", inventory.host_of(segment).hosts[0].name) for segment in template
        )
        for channel, sent in traffic.items():
            nics = spanned[channel.source] + spanned[channel.target] or 1
            rate = min(rate, nics * channel.bandwidth_bytes_s / max(sent, 1))
    return Column(
        table, demand_class, rate, inventory.cards(template), traffic, template, partition
    )


def traffic_between(
    table: StageCostTable,
    demand_class: DemandClass,
    template: PipelineTemplate,
    partition: LayerPartition | None,
    topology: Topology,
    hosts: Sequence[Host],
    routes: Sequence[NetworkPath | None],
) -> dict[NetworkChannel, float]:
    """Channel bytes for each request, given each stage's host and the routes between them."""
    config, stages = table.config, [table.stages[group] for group in stages_of(template)]
    traffic: dict[NetworkChannel, float] = defaultdict(float)
    load = channel_load(config)
    tokens = config.tokens_per_request / load
    for stage, route in zip(stages, routes, strict=False):
        for channel in route.channels if route else ():
            traffic[channel] += stage.wire_bytes_per_token * tokens
    if demand_class.zone is not None:
        for stage, host, held in zip(
            stages, hosts, _layers_held(table, template, partition), strict=True
        ):
            sent = float(held @ stage.kv_transfer_bytes) / load
            for channel in kv_transfer_channels(table, topology, host, demand_class):
                traffic[channel] += sent
    return traffic


def _layers_held(
    table: StageCostTable, template: PipelineTemplate, partition: LayerPartition | None
) -> np.ndarray:
    """[stage, kind]. Before the layers are cut, they are taken to follow memory."""
    if partition:
        return np.diff(table.layers.before[list(partition.cuts)], axis=0)
    free = np.array([table.inventory.groups[group].free_bytes for group in stages_of(template)])
    return np.outer(free / free.sum(), table.layers.before[-1])


# The templates tried so far, of which the best is kept for each way of taking cards.

# With unlike layers the screen only estimates, so the next best templates are cut too.
_RUNNERS_UP, _RUNNERS_UP_IF_FEW = 3, 12
FEW_COLUMNS = 24

_Key = tuple[DemandClass, frozenset[object]]


@dataclass(frozen=True)
class SearchSpace:
    """The templates that a search may use. By default, all that the engine can run."""

    groups: Callable[[TpGroup], bool] = lambda _: True
    split: SplitRule | None = None
    templates: Callable[[Neighbourhood], Iterable[PipelineTemplate]] | None = (
        None  # where they can simply be listed
    )


class ColumnPool:
    def __init__(self, inventory: Inventory, space: SearchSpace) -> None:
        self.inventory, self.space = inventory, space
        allowed = (i for i, group in enumerate(inventory.groups) if space.groups(group))
        self.neighbourhood = Neighbourhood(inventory, allowed)
        self._seen: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._expanded: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._best: dict[_Key, Column] = {}
        self._runners_up: dict[_Key, list[tuple[float, StageCostTable, PipelineTemplate]]] = (
            defaultdict(list)
        )

    def columns(self, tables: Collection[StageCostTable]) -> list[Column]:
        return [column for column in self._best.values() if column.table in tables]

    def admits(self, column: Column) -> bool:
        """Whether a replica that another search chose is of this family too."""
        space, partition = self.space, column.partition
        assert partition
        held = [end - start for start, end in pairwise(partition.cuts)]
        return (
            all(space.groups(self.inventory.groups[group]) for group in stages_of(column.template))
            and (not space.templates or column.template in space.templates(self.neighbourhood))
            and (not space.split or held == list(space.split(column.template, partition.cuts[-1])))
        )

    def offer(self, table: StageCostTable, templates: Iterable[PipelineTemplate]) -> None:
        inventory = self.inventory
        fresh = [
            template for template in dict.fromkeys(templates) if (table, template) not in self._seen
        ]
        self._seen.update((table, template) for template in fresh)
        fresh = [
            s for s in fresh if has_valid_depth(s) and inventory.holds(s) and table.engine_runs(s)
        ]
        for template, rate in zip(fresh, screen(table, fresh, self.space.split), strict=True):
            if rate > 0:
                self._consider(table, template, float(rate))

    def _consider(self, table: StageCostTable, template: PipelineTemplate, rate: float) -> None:
        inventory = self.inventory
        pieces = frozenset(pieces_of(inventory, template).items())
        zones = (inventory.host_of(segment).zone for segment in template)
        for demand_class in demand_classes(table, zones, inventory.zones):
            held = self._best.get(key := (demand_class, pieces))
            if held is None or rate > held.rate:  # a column is slow to make, and no faster
                self.keep(column_of(table, demand_class, template, rate))
            if not table.layers.alike:
                insort(
                    runners_up := self._runners_up[key],
                    (rate, table, template),
                    key=lambda r: -r[0],
                )
                del runners_up[_RUNNERS_UP_IF_FEW:]

    def keep(self, column: Column) -> None:
        held = self._best.get(key := _key(column))
        if held is None or column.rate > held.rate * (1 + 1e-9):
            self._best[key] = column

    def is_expanded(self, column: Column) -> bool:
        return (column.table, column.template) in self._expanded

    def expand(self, column: Column) -> None:
        """Offers its neighbours."""
        if not self.is_expanded(column):
            self._expanded.add((column.table, column.template))
            self.offer(column.table, self.neighbourhood.neighbours(column.template))

    def cut(self, column: Column) -> Column | None:
        """Replaces a screened column with one that has real layer ranges, if there is one."""
        if column.partition:
            return column
        key, split, best = _key(column), self.space.split, None
        count = _RUNNERS_UP_IF_FEW if len(self._best) <= FEW_COLUMNS else _RUNNERS_UP
        runners_up = [rival[1:] for rival in self._runners_up.pop(key, [])[:count]]
        for table, template in dict.fromkeys([(column.table, column.template), *runners_up]):
            counts = split(template, table.layers.count) if split else None
            if partition := best_partition(table, template, counts):
                cut = column_of(table, column.demand_class, template, partition.rate, partition)
                best = cut if not best or cut.rate > best.rate else best
        if self._best.get(key) is column:
            del self._best[key]
        if best:
            self.keep(best)
        return best


def _key(column: Column) -> _Key:
    return column.demand_class, frozenset(column.pieces.items())
