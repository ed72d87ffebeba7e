"""The master problem's columns, and the pool of those that a search has found."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from math import floor
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import Fleet, Host, Role
from mixfleet.planner.solver.pricing.neighbourhood import Neighbourhood
from mixfleet.planner.solver.pricing.partition import LayerPartition, best_partition
from mixfleet.planner.solver.pricing.screen import SplitRule, screen
from mixfleet.planner.solver.problem import (
    Inventory,
    Piece,
    PipelineTemplate,
    SlotKey,
    TpGroup,
    stages_of,
)
from mixfleet.planner.solver.stage_tables import StageCostTable
from mixfleet.planner.solver.transfer_pools import TransferPools
from mixfleet.planner.topology import NetworkChannel, NetworkPath, Topology
from mixfleet.planner.workload.workload import Workload

# With unlike layers or cache levels the screen only estimates, so the next best are cut too.
_RUNNERS_UP, _RUNNERS_UP_IF_FEW = 3, 12
FEW_COLUMNS = 24


class DemandClass(NamedTuple):
    """Work that is asked for. Replicas that serve the same one can stand in for one another."""

    role: Role
    workload: Workload
    zone: str | None  # for split phases, where the requests decode
    pool: int = 0  # for split phases, which of the `TransferPools`

    @property
    def other_side(self) -> "DemandClass":
        """The one that serves the other phase: itself, unless the phases are split."""
        roles: dict[Role, Role] = {"both": "both", "prefill": "decode", "decode": "prefill"}
        return self._replace(role=roles[self.role])

    def transfer_channels(self, fleet: Fleet, network: Topology, on: Host) -> list[NetworkChannel]:
        """What a request's KV cache crosses on this side of its transfer, for a stage on a host."""
        if self.zone is None or len(fleet.hosts) == 1:
            return []
        crossing = network.channel(("zone", on.zone), ("zone", self.zone))
        return [network.nic(on, outward=self.role == "prefill"), *filter(None, [crossing])]


@dataclass(frozen=True, eq=False)
class Column:
    """One kind of replica: the requests a second that it serves, and what it takes."""

    table: StageCostTable
    demand_class: DemandClass
    rate: float
    cards: Mapping[SlotKey, float]
    traffic: Mapping[NetworkChannel, float]  # channel bytes taken for each request
    template: PipelineTemplate = ()  # none for the fractional replicas of the bound
    partition: LayerPartition | None = None  # once its layers have been cut

    @cached_property
    def pieces(self) -> Counter[Piece]:
        return self.table.inventory.pieces(self.template)

    @cached_property
    def loads(self) -> dict[NetworkChannel, float]:
        """The share of each channel that it takes at its full rate."""
        return {c: self.rate * sent / c.bandwidth_bytes_s for c, sent in self.traffic.items()}

    @cached_property
    def stranded(self) -> dict[NetworkChannel, float]:
        """What it leaves unused of the NICs of hosts that it fills. No other replica can use it."""
        nics = {}
        for (host, cards), times in self.pieces.items():
            if cards == host.counts and len(host.hosts) > 1:
                for outward in (True, False):
                    nic = self.table.inventory.topology.nic(host.hosts[0], outward=outward)
                    nics[nic] = max(floor((times - self.loads.get(nic, 0.0)) * 1e4) / 1e4, 0.0)
        return nics

    def traffic_on(
        self, topology: Topology, hosts: Sequence[Host], routes: Iterable[NetworkPath | None]
    ) -> dict[NetworkChannel, float]:
        """Channel bytes for each request, given each stage's host and the routes between them."""
        table, groups = self.table, stages_of(self.template)
        traffic: dict[NetworkChannel, float] = defaultdict(float)
        load = table.config.channel_load
        tokens = table.config.tokens_per_request / load
        for group, route in zip(groups, routes, strict=False):
            for channel in route.channels if route else ():
                traffic[channel] += table.stages[group].wire_bytes_per_token * tokens
        if self.demand_class.zone is None:
            return traffic
        if self.partition:
            held = table.layers.held(self.partition.cuts)
        else:  # until the layers are cut, they are taken to follow memory
            free = np.array([table.inventory.groups[group].free_bytes for group in groups])
            held = np.outer(free / free.sum(), table.layers.before[-1])
        for group, host, kinds in zip(groups, hosts, held, strict=True):
            sent = float(kinds @ table.stages[group].kv_transfer_bytes) / load
            for channel in self.demand_class.transfer_channels(table.problem.fleet, topology, host):
                traffic[channel] += sent
        return traffic


def demand_classes(
    table: StageCostTable, groups: Sequence[int], pools: TransferPools
) -> list[DemandClass]:
    """The classes that a replica of these stages may serve. A split one stays in one zone."""
    config, inventory = table.config, table.inventory
    workload = config.workload.offered
    if config.role == "both":
        return [DemandClass("both", workload, None)]
    home, *others = {inventory.groups[group].host.zone for group in groups}
    if others:
        return []
    zones = inventory.zones if config.role == "prefill" else [home]
    places = product(zones, pools.open_to(config.role, table.transfer_end(groups)))
    return [DemandClass(config.role, workload, zone, pool) for zone, pool in places]


def column_of(
    table: StageCostTable,
    demand_class: DemandClass,
    template: PipelineTemplate,
    rate: float,
    partition: LayerPartition | None = None,
) -> Column:
    """Builds a template's column: its cards and traffic, and the rate that its NICs allow."""
    inventory = table.inventory
    column = Column(table, demand_class, rate, inventory.cards(template), {}, template, partition)
    hosts = [inventory.groups[group].host.hosts[0] for group in stages_of(template)]
    traffic = column.traffic_on(inventory.topology, hosts, inventory.hops(template))
    if demand_class.zone is not None:
        # It cannot borrow the NICs of the other hosts in a class.
        spanned = Counter(("host", inventory.host_of(segment).name) for segment in template)
        for channel, sent in traffic.items():
            nics = spanned[channel.source] + spanned[channel.target] or 1
            rate = min(rate, nics * channel.bandwidth_bytes_s / max(sent, 1))
    return replace(column, rate=rate, traffic=traffic)


_Key = tuple[DemandClass, frozenset[object]]
_Rated = tuple[float, StageCostTable, PipelineTemplate]


@dataclass(frozen=True)
class SearchSpace:
    """The templates that a search may use. By default, all that the engine can run."""

    groups: Callable[[TpGroup], bool] = lambda _: True
    split: SplitRule | None = None
    # All of them, where they can simply be listed.
    templates: Callable[[Neighbourhood], Iterable[PipelineTemplate]] | None = None


class ColumnPool:
    """The templates tried so far, of which the best is kept for each way of taking cards."""

    def __init__(self, inventory: Inventory, space: SearchSpace, transfers: TransferPools) -> None:
        self.inventory, self.space, self.transfers = inventory, space, transfers
        allowed = (i for i, group in enumerate(inventory.groups) if space.groups(group))
        self.neighbourhood = Neighbourhood(inventory, allowed)
        self._seen: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._expanded: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._best: dict[_Key, Column] = {}
        self._runners_up: dict[_Key, list[_Rated]] = defaultdict(list)

    def columns(self, tables: Collection[StageCostTable]) -> list[Column]:
        return [column for column in self._best.values() if column.table in tables]

    def admits(self, column: Column) -> bool:
        """Whether a replica that another search chose is in this search space too."""
        space, partition = self.space, column.partition
        assert partition
        held = [end - start for start, end in pairwise(partition.cuts)]
        return (
            all(space.groups(self.inventory.groups[group]) for group in stages_of(column.template))
            and (not space.templates or column.template in space.templates(self.neighbourhood))
            and (not space.split or held == list(space.split(column.template, partition.cuts[-1])))
        )

    def offer(self, table: StageCostTable, templates: Iterable[PipelineTemplate]) -> None:
        """Screens the new templates that can run, and keeps each that is the best on its cards."""
        fresh = [t for t in dict.fromkeys(templates) if (table, t) not in self._seen]
        self._seen.update((table, template) for template in fresh)
        fresh = [t for t in fresh if self.inventory.holds(t) and table.engine_runs(t)]
        for template, rate in zip(fresh, screen(table, fresh, self.space.split), strict=True):
            if rate > 0:
                self._consider(table, template, float(rate))

    def _consider(self, table: StageCostTable, template: PipelineTemplate, rate: float) -> None:
        inventory = self.inventory
        pieces = frozenset(inventory.pieces(template).items())
        for demand_class in demand_classes(table, stages_of(template), self.transfers):
            held = self._best.get(key := (demand_class, pieces))
            if held is None or rate > held.rate:  # a column is slow to make, and no faster
                self.keep(column_of(table, demand_class, template, rate))
            if not table.layers.alike or table.cache_level:
                runners_up = self._runners_up[key]
                insort(runners_up, (rate, table, template), key=lambda rated: -rated[0])
                del runners_up[_RUNNERS_UP_IF_FEW:]

    def keep(self, column: Column) -> None:
        held = self._best.get(key := _key(column))
        if held is None or column.rate > held.rate * (1 + 1e-9):
            self._best[key] = column

    def is_expanded(self, column: Column) -> bool:
        return (column.table, column.template) in self._expanded

    def expand(self, column: Column) -> None:
        """Offers a column's neighbours to the pool, once."""
        if not self.is_expanded(column):
            self._expanded.add((column.table, column.template))
            self.offer(column.table, self.neighbourhood.neighbours(column.template))

    def cut(self, column: Column) -> Column | None:
        """Replaces a screened column with one that has real layer ranges, if there is one."""
        if column.partition:
            return column
        key, split, best = _key(column), self.space.split, None
        count = _RUNNERS_UP_IF_FEW if len(self._best) <= FEW_COLUMNS else _RUNNERS_UP
        runners_up = [rated[1:] for rated in self._runners_up.pop(key, [])[:count]]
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
