"""A shape as the packing problem sees it: what one replica of it gives, and what it takes."""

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
from mixfleet.planner.solver.pricing.neighbourhood import Neighbourhood, is_whole
from mixfleet.planner.solver.pricing.partition import LayerPartition, best_layering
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
    """Replicas in one market can stand in for one another."""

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
    market: DemandClass
    rate: float
    cards: Mapping[SlotKey, float]
    traffic: Mapping[NetworkChannel, float]  # channel bytes taken for each request
    shape: PipelineTemplate = ()  # none for the fractional replicas of the bound
    layering: LayerPartition | None = None  # once its layers have been cut

    @cached_property
    def pieces(self) -> Counter[Piece]:
        return pieces_of(self.table.inventory, self.shape)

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


def pieces_of(inventory: Inventory, shape: PipelineTemplate) -> Counter[Piece]:
    return Counter((inventory.host_of(segment), inventory.counts(segment)) for segment in shape)


def markets(
    table: StageCostTable, zones: Iterable[str], decode_zones: Sequence[str]
) -> list[DemandClass]:
    """Those open to a replica with cards in `zones`. A split one keeps to a single zone."""
    service, (home, *others) = table.service, set(zones)
    if service.role == "both":
        return [DemandClass("both", service.workload, None)]
    served = [] if others else decode_zones if service.role == "prefill" else [home]
    return [DemandClass(service.role, service.workload, zone) for zone in served]


def channel_load(service: ServingConfig) -> float:
    return _CHANNEL_LOAD_UNDER_TARGETS if service.targets.given else 1.0


def hand_off_channels(
    table: StageCostTable, topology: Topology, host: Host, market: DemandClass
) -> list[NetworkChannel]:
    """What a request's cache crosses on this replica's side of a hand-off."""
    if market.zone is None or len(table.problem.fleet.hosts) == 1:
        return []
    crossing = topology.channel(("zone", host.zone), ("zone", market.zone))
    return [topology.nic(host, outward=market.role == "prefill"), *filter(None, [crossing])]


def column_of(
    table: StageCostTable,
    market: DemandClass,
    shape: PipelineTemplate,
    rate: float,
    layering: LayerPartition | None = None,
) -> Column:
    inventory = table.inventory
    hosts = [inventory.groups[group].host.hosts[0] for group in stages_of(shape)]
    routes = list(inventory.hops(shape))
    traffic = traffic_between(table, market, shape, layering, inventory.topology, hosts, routes)
    if market.zone is not None:
        # It cannot borrow the NICs of the other hosts in a class.
        spanned = Counter(("host", inventory.host_of(segment).hosts[0].name) for segment in shape)
        for channel, sent in traffic.items():
            nics = spanned[channel.source] + spanned[channel.target] or 1
            rate = min(rate, nics * channel.bandwidth_bytes_s / max(sent, 1))
    return Column(table, market, rate, inventory.cards(shape), traffic, shape, layering)


def traffic_between(
    table: StageCostTable,
    market: DemandClass,
    shape: PipelineTemplate,
    layering: LayerPartition | None,
    topology: Topology,
    hosts: Sequence[Host],
    routes: Sequence[NetworkPath | None],
) -> dict[NetworkChannel, float]:
    """Channel bytes for each request, given each stage's host and the routes between them."""
    service, stages = table.service, [table.stages[group] for group in stages_of(shape)]
    traffic: dict[NetworkChannel, float] = defaultdict(float)
    load = channel_load(service)
    tokens = service.tokens_per_request / load
    for stage, route in zip(stages, routes, strict=False):
        for channel in route.channels if route else ():
            traffic[channel] += stage.wire_bytes_per_token * tokens
    if market.zone is not None:
        for stage, host, held in zip(
            stages, hosts, _layers_held(table, shape, layering), strict=True
        ):
            sent = float(held @ stage.hand_off_bytes) / load
            for channel in hand_off_channels(table, topology, host, market):
                traffic[channel] += sent
    return traffic


def _layers_held(
    table: StageCostTable, shape: PipelineTemplate, layering: LayerPartition | None
) -> np.ndarray:
    """[stage, kind]. Before the layers are cut, they are taken to follow memory."""
    if layering:
        return np.diff(table.layers.before[list(layering.cuts)], axis=0)
    free = np.array([table.inventory.groups[group].free_bytes for group in stages_of(shape)])
    return np.outer(free / free.sum(), table.layers.before[-1])


# The shapes tried so far, of which the best is kept for each way of taking cards.

# With unlike layers the screen only estimates, so the next best shapes are cut too.
_RIVALS, _RIVALS_IF_FEW = 3, 12
FEW_COLUMNS = 24

_Key = tuple[DemandClass, frozenset[object]]


@dataclass(frozen=True)
class SearchSpace:
    """The shapes that a search may use. By default, all that the engine can run."""

    groups: Callable[[TpGroup], bool] = lambda _: True
    split: SplitRule | None = None
    shapes: Callable[[Neighbourhood], Iterable[PipelineTemplate]] | None = (
        None  # where they can simply be listed
    )


class ColumnPool:
    def __init__(self, inventory: Inventory, family: SearchSpace) -> None:
        self.inventory, self.family = inventory, family
        allowed = (i for i, group in enumerate(inventory.groups) if family.groups(group))
        self.moves = Neighbourhood(inventory, allowed)
        self._seen: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._expanded: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._best: dict[_Key, Column] = {}
        self._rivals: dict[_Key, list[tuple[float, StageCostTable, PipelineTemplate]]] = (
            defaultdict(list)
        )

    def columns(self, tables: Collection[StageCostTable]) -> list[Column]:
        return [column for column in self._best.values() if column.table in tables]

    def admits(self, column: Column) -> bool:
        """Whether a replica that another search chose is of this family too."""
        family, layering = self.family, column.layering
        assert layering
        held = [end - start for start, end in pairwise(layering.cuts)]
        return (
            all(family.groups(self.inventory.groups[group]) for group in stages_of(column.shape))
            and (not family.shapes or column.shape in family.shapes(self.moves))
            and (not family.split or held == list(family.split(column.shape, layering.cuts[-1])))
        )

    def offer(self, table: StageCostTable, shapes: Iterable[PipelineTemplate]) -> None:
        inventory = self.inventory
        fresh = [shape for shape in dict.fromkeys(shapes) if (table, shape) not in self._seen]
        self._seen.update((table, shape) for shape in fresh)
        fresh = [s for s in fresh if is_whole(s) and inventory.holds(s) and table.engine_runs(s)]
        for shape, rate in zip(fresh, screen(table, fresh, self.family.split), strict=True):
            if rate > 0:
                self._consider(table, shape, float(rate))

    def _consider(self, table: StageCostTable, shape: PipelineTemplate, rate: float) -> None:
        inventory = self.inventory
        pieces = frozenset(pieces_of(inventory, shape).items())
        zones = (inventory.host_of(segment).zone for segment in shape)
        for market in markets(table, zones, inventory.zones):
            held = self._best.get(key := (market, pieces))
            if held is None or rate > held.rate:  # a column is slow to make, and no faster
                self.keep(column_of(table, market, shape, rate))
            if not table.layers.alike:
                insort(rivals := self._rivals[key], (rate, table, shape), key=lambda r: -r[0])
                del rivals[_RIVALS_IF_FEW:]

    def keep(self, column: Column) -> None:
        held = self._best.get(key := _key(column))
        if held is None or column.rate > held.rate * (1 + 1e-9):
            self._best[key] = column

    def is_expanded(self, column: Column) -> bool:
        return (column.table, column.shape) in self._expanded

    def expand(self, column: Column) -> None:
        """Offers its neighbours."""
        if not self.is_expanded(column):
            self._expanded.add((column.table, column.shape))
            self.offer(column.table, self.moves.neighbours(column.shape))

    def cut(self, column: Column) -> Column | None:
        """Replaces a screened column with one that has real layer ranges, if there is one."""
        if column.layering:
            return column
        key, split, best = _key(column), self.family.split, None
        count = _RIVALS_IF_FEW if len(self._best) <= FEW_COLUMNS else _RIVALS
        rivals = [rival[1:] for rival in self._rivals.pop(key, [])[:count]]
        for table, shape in dict.fromkeys([(column.table, column.shape), *rivals]):
            counts = split(shape, table.layers.count) if split else None
            if layering := best_layering(table, shape, counts):
                cut = column_of(table, column.market, shape, layering.rate, layering)
                best = cut if not best or cut.rate > best.rate else best
        if self._best.get(key) is column:
            del self._best[key]
        if best:
            self.keep(best)
        return best


def _key(column: Column) -> _Key:
    return column.market, frozenset(column.pieces.items())
