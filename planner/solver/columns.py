"""The master problem's columns, and the pool of those that a search has found."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise, product
from math import ceil, floor, inf
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import Fleet, Host, Role
from mixfleet.planner.solver.pricing.neighbourhood import Neighbourhood
from mixfleet.planner.solver.pricing.partition import LayerPartition, best_partition
from mixfleet.planner.solver.pricing.screen import SplitRule, screen
from mixfleet.planner.solver.problem import (
    HostClass,
    Inventory,
    Piece,
    PipelineTemplate,
    SlotKey,
    TpGroup,
    stages_of,
)
from mixfleet.planner.solver.tables.stage_tables import StageCostTable
from mixfleet.planner.solver.transfer_pools import TransferPools
from mixfleet.planner.topology import NetworkChannel, Topology
from mixfleet.planner.workload.workload import Workload

# With unlike layers or cache levels the screen only estimates, so the next best are cut too.
_RUNNERS_UP, _RUNNERS_UP_IF_FEW = 3, 12
_WORTH_CUTTING = 1.02  # a runner-up's estimate, over the best rate so far
FEW_COLUMNS = 24
NIC_PARTS = 4  # into which the packing divides each direction of a host's NIC
_NIC_OVERBOOKING = 0.06  # of a NIC, that a segment may take beyond its parts


class DemandClass(NamedTuple):
    """Work that is asked for. Replicas that serve the same one can stand in for one another."""

    role: Role
    workload: Workload
    zone: str | None  # for split phases, where the requests decode
    pool: int = 0  # for split phases, which of the `TransferPools`
    model: str = ""  # its name, where several share the fleet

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


class Sends(NamedTuple):
    """A request's channel bytes at one segment of a replica."""

    activation_bytes: float  # to the next segment
    kv_bytes: float  # of its layers, in the KV transfer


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
    sends: Sequence[Sends] = ()  # for each segment

    @property
    def crossings(self) -> int:
        """How many of its stages are on another host than the stage before."""
        return len(self.template) - 1

    @cached_property
    def zones(self) -> set[str]:
        """Those of its cards, and the one that it sends KV to."""
        return {host.zone for host, _ in self.cards} | set(filter(None, [self.demand_class.zone]))

    @cached_property
    def keeps_to_own_nics(self) -> bool:
        """Whether it shares no channel: it fills whole hosts, and crosses no link between zones."""
        sizes = ((sum(cards), len(host.hosts[0].cards)) for host, cards in self.pieces)
        zones = any(channel.source[0] == channel.target[0] for channel in self.traffic)
        return not zones and all(taken == have for taken, have in sizes)

    @cached_property
    def nic_loads(self) -> list[tuple[float, float]]:
        """For each segment, the shares of its host's NIC that it takes, outward and inward."""
        hosts = map(self.table.inventory.host_of, self.template)
        scales = (self.rate / host.hosts[0].nic.bandwidth_bytes_s for host in hosts)
        taken = zip(_nic_bytes(self.demand_class.role, self.sends), scales, strict=True)
        return [(outward * scale, inward * scale) for (outward, inward), scale in taken]

    @cached_property
    def pieces(self) -> Counter[Piece]:
        return self.table.inventory.pieces(self.template)

    @cached_property
    def host_pieces(self) -> list[Piece]:
        """For each segment: its cards, and then the parts of its host's NIC, out and in."""
        inventory, pieces = self.table.inventory, []
        for segment, loads in zip(self.template, self.nic_loads, strict=True):
            host, cards = inventory.host_of(segment), inventory.counts(segment)
            shared = cards != host.counts and len(host.hosts) > 1
            parts = (ceil((load - _NIC_OVERBOOKING) * NIC_PARTS) if shared else 0 for load in loads)
            pieces.append((host, (*cards, *parts)))
        return pieces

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


def segment_sends(
    table: StageCostTable,
    template: PipelineTemplate,
    demand_class: DemandClass,
    partition: LayerPartition | None,
) -> list[Sends]:
    """What each of a replica's segments sends, or receives, for one request."""
    groups, load = stages_of(template), table.config.channel_load
    stages, tokens = [table.stages[group] for group in groups], table.config.tokens_per_request
    if demand_class.zone is None or len(table.problem.fleet.hosts) == 1:
        kv = [0.0] * len(stages)
    elif partition:
        held = zip(table.layers.held(partition.cuts), stages, strict=True)
        kv = [float(kinds @ stage.kv_transfer_bytes) for kinds, stage in held]
    else:  # until the layers are cut, they are taken to follow memory
        free = [table.inventory.groups[group].free_bytes for group in groups]
        scale = table.config.workload.input_tokens / sum(free)
        kv = [stage.token_bytes * own * scale for stage, own in zip(stages, free, strict=True)]
    onward = [stage.wire_bytes_per_token * tokens for stage in stages[:-1]] + [0.0]
    ends = pairwise(accumulate(map(len, template), initial=0))
    return [Sends(onward[end - 1] / load, sum(kv[first:end]) / load) for first, end in ends]


def channel_traffic(
    fleet: Fleet,
    topology: Topology,
    demand_class: DemandClass,
    hosts: Sequence[Host],
    sends: Sequence[Sends],
) -> dict[NetworkChannel, float]:
    """Channel bytes for each request, given each segment's host."""
    traffic: dict[NetworkChannel, float] = defaultdict(float)
    for (host, following), sent in zip(pairwise(hosts), sends, strict=False):
        for channel in topology.between(host, following).channels:
            traffic[channel] += sent.activation_bytes
    for host, sent in zip(hosts, sends, strict=True):
        for channel in demand_class.transfer_channels(fleet, topology, host):
            traffic[channel] += sent.kv_bytes
    return traffic


def _nic_bytes(role: Role, sends: Sequence[Sends]) -> Iterator[tuple[float, float]]:
    """For each segment, what a request takes of its host's NIC, outward and inward."""
    received = 0.0
    for activations, kv in sends:
        yield (activations + kv, received) if role == "prefill" else (activations, received + kv)
        received = activations


def demand_classes(
    table: StageCostTable, groups: Sequence[int], pools: TransferPools
) -> list[DemandClass]:
    """The classes that a replica of these stages may serve. A split one stays in one zone."""
    config, inventory = table.config, table.inventory
    workload, model = config.workload.offered, table.problem.name
    if config.role == "both":
        return [DemandClass("both", workload, None, model=model)]
    home, *others = {inventory.groups[group].host.zone for group in groups}
    if others:
        return []
    zones = inventory.zones if config.role == "prefill" else [home]
    places = product(zones, pools.open_to(config.role, table.transfer_end(groups)))
    return [DemandClass(config.role, workload, zone, pool, model) for zone, pool in places]


def column_of(
    table: StageCostTable,
    demand_class: DemandClass,
    template: PipelineTemplate,
    rate: float,
    partition: LayerPartition | None = None,
) -> Column:
    """Builds a template's column: its cards and traffic, and the rate that its NICs allow."""
    inventory = table.inventory
    hosts = [inventory.host_of(segment).hosts[0] for segment in template]
    sends = segment_sends(table, template, demand_class, partition)
    traffic = channel_traffic(table.problem.fleet, inventory.topology, demand_class, hosts, sends)
    for channel, sent in traffic.items():
        if channel.source[0] == channel.target[0] == "zone":
            rate = min(rate, channel.bandwidth_bytes_s / sent)
    # It cannot borrow the NICs of the other hosts in a class, nor one of its own for another.
    for host, nic_bytes in zip(hosts, _nic_bytes(demand_class.role, sends), strict=True):
        rate = min(rate, host.nic.bandwidth_bytes_s / max(*nic_bytes, 1))
    cards = inventory.cards(template)
    return Column(table, demand_class, rate, cards, traffic, template, partition, sends)


def cut_column(
    table: StageCostTable,
    demand_class: DemandClass,
    template: PipelineTemplate,
    counts: Sequence[int | None] | None = None,
) -> Column | None:
    """A template's column with its best layer ranges. `counts` fixes the layers of some stages."""

    def column_with(counts: Sequence[int | None] | None) -> Column | None:
        found = best_partition(table, template, counts)
        return column_of(table, demand_class, template, found.rate, found) if found else None

    column = column_with(counts)
    if not (column and column.partition and demand_class.zone) or any(counts or ()):
        return column
    # While one host's KV transfers hold the replica up, that host gives a layer to another.
    segment_of = [index for index, segment in enumerate(template) for _ in segment]
    while column.partition and column.rate < 0.99 * column.partition.rate and len(template) > 1:
        held = np.diff(column.partition.cuts).tolist()
        loads = [max(column.nic_loads[segment]) for segment in segment_of]
        order = sorted(range(len(held)), key=lambda stage: (loads[stage], held[stage]))
        if held[order[-1]] == 1:
            break
        held[order[-1]] -= 1
        held[order[0]] += 1
        if not (moved := column_with(held)) or moved.rate < column.rate * (1 - 1e-9):
            break
        if moved.rate <= column.rate and _spread_of(moved) >= _spread_of(column):
            break
        column = moved
    return column


def _spread_of(column: Column) -> float:
    """A measure that falls as the loads on a replica's NICs even out."""
    return round(sum(max(loads) ** 2 for loads in column.nic_loads), 9)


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
        self._screened: dict[StageCostTable, dict[PipelineTemplate, float]] = defaultdict(dict)
        self._considered: set[tuple[StageCostTable, DemandClass, PipelineTemplate]] = set()
        self._expanded: set[tuple[StageCostTable, PipelineTemplate]] = set()
        self._best: dict[_Key, Column] = {}
        self._cuts: dict[Column, Column | None] = {}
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

    def offer(
        self,
        table: StageCostTable,
        templates: Iterable[PipelineTemplate],
        zones: Collection[str | None] | None = None,
    ) -> None:
        """Screens the new templates that can run, and keeps each that is the best on its cards.

        With `zones`, a prefill replica sends KV only to those and to its own.
        """
        screened, inventory = self._screened[table], self.inventory
        templates = list(dict.fromkeys(templates))
        fresh = [template for template in templates if template not in screened]
        screened.update(dict.fromkeys(fresh, 0.0))
        if table.config.role != "both":
            fresh = [t for t in fresh if len({inventory.host_of(s).zone for s in t}) == 1]
        fresh = [t for t in fresh if inventory.holds(t) and table.engine_runs(t)]
        screened.update(zip(fresh, screen(table, fresh, self.space.split).tolist(), strict=True))
        for template in templates:
            if (rate := screened[template]) > 0:
                home = inventory.host_of(template[0]).zone
                for demand_class in demand_classes(table, stages_of(template), self.transfers):
                    if zones is None or demand_class.zone in (None, home, *zones):
                        self._consider(table, demand_class, template, rate)

    def _consider(
        self,
        table: StageCostTable,
        demand_class: DemandClass,
        template: PipelineTemplate,
        rate: float,
    ) -> None:
        if (table, demand_class, template) in self._considered:
            return
        self._considered.add((table, demand_class, template))
        held = self._best.get(
            key := (demand_class, frozenset(self.inventory.pieces(template).items()))
        )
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

    def expand(self, columns: Iterable[Column], spare: Sequence[HostClass]) -> None:
        """Offers each column's neighbours to the pool, once, in as few batches as it can."""
        by_table = defaultdict(list)
        for column in columns:
            if not self.is_expanded(column):
                self._expanded.add((column.table, column.template))
                by_table[column.table].append(column)
        for table, own in by_table.items():
            near = (self.neighbourhood.neighbours(column.template, spare) for column in own)
            self.offer(table, chain.from_iterable(near), {c.demand_class.zone for c in own})

    def cut(self, column: Column) -> Column | None:
        """Replaces a screened column with one that has real layer ranges, if there is one."""
        if column.partition:
            return column
        if column not in self._cuts:
            self._cuts[column] = self._best_cut(column)
        return self._cuts[column]

    def _best_cut(self, column: Column) -> Column | None:
        key, split, best = _key(column), self.space.split, None
        few = len(self._best) <= FEW_COLUMNS
        runners_up = self._runners_up.pop(key, [])[: _RUNNERS_UP_IF_FEW if few else _RUNNERS_UP]
        estimates = {(column.table, column.template): inf}
        estimates |= {(table, template): rate for rate, table, template in runners_up}
        for (table, template), estimate in estimates.items():
            if few or not best or estimate > best.rate * _WORTH_CUTTING:
                counts = split(template, table.layers.count) if split else None
                cut = cut_column(table, column.demand_class, template, counts)
                best = cut if cut and (not best or cut.rate > best.rate) else best
        if self._best.get(key) is column:
            del self._best[key]
        if best:
            self.keep(best)
        return best


def _key(column: Column) -> _Key:
    return column.demand_class, frozenset(column.pieces.items())
