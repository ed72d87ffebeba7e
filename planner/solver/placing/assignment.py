"""From counts to real cards: hosts for each replica, its ranks' slices, and its limits."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import Card, CardType
from mixfleet.planner.engines.kv_layout import KvLayout, PoolLimits
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits, Memory, Rank, Replica, Span, Stage
from mixfleet.planner.solver.columns import Column
from mixfleet.planner.solver.packing.master import Packing
from mixfleet.planner.solver.pricing.partition import LayerPartition
from mixfleet.planner.solver.problem import Counts, HostClass, Piece, stages_of
from mixfleet.planner.solver.tables.stage_tables import positions

_MOST_IDLE_SESSIONS = 4096
_MOST_BLOCKS = 2**32  # where no layer caches tokens, nothing else limits a pool
_MOST_CACHED_TOKENS = 2**26


class WantedPiece(NamedTuple):
    """The cards of one of a replica's segments, which some host of the class must give."""

    host: HostClass
    cards: Counts
    packed: Counts  # as the packing knows it
    loads: tuple[float, float]  # on the host's NIC, outward and inward


def assign_hosts(wanted: Sequence[WantedPiece], cuts: Sequence[Sequence[Piece]]) -> list[int]:
    """Chooses a host for each piece, as an index into its class's hosts.

    `cuts` is the packer's proof that the pieces fit. Where pieces would share a NIC, they are
    spread instead, if the cards allow and that evens the load.
    """
    by_class: dict[HostClass, list[int]] = defaultdict(list)
    for index, piece in enumerate(wanted):
        by_class[piece.host].append(index)
    hosts: dict[int, int] = {}
    for host, indices in by_class.items():
        pieces = [wanted[index] for index in indices]
        chosen = _as_cut(pieces, [cut for cut in cuts if cut[0][0] is host])
        crowding = _crowding(pieces, chosen)
        if crowding and (spread := _spread(host, pieces)) and _crowding(pieces, spread) < crowding:
            chosen = spread
        hosts.update(zip(indices, chosen, strict=True))
    return [hosts[index] for index in range(len(wanted))]


def _crowding(pieces: Sequence[WantedPiece], hosts: Sequence[int]) -> float:
    """A measure of the load on NICs that pieces share, which is least when that is even."""
    loads = np.array([piece.loads for piece in pieces])
    totals = np.array([np.bincount(hosts, direction) for direction in loads.T])
    return round(float((totals**2).sum() - (loads**2).sum()), 4)


def _as_cut(pieces: Sequence[WantedPiece], cuts: Sequence[Sequence[Piece]]) -> list[int]:
    places: dict[Counts, deque[int]] = defaultdict(deque)
    for index, cut in enumerate(cuts):
        for _, cards in cut:
            places[cards].append(index)
    return [places[piece.packed].popleft() for piece in pieces]


def _spread(host: HostClass, pieces: Sequence[WantedPiece]) -> list[int] | None:
    """Puts pieces, largest first, on the least loaded NICs with room. None if one fails."""
    left = [host.counts] * len(host.hosts)
    loads = [[0.0, 0.0] for _ in host.hosts]
    chosen = [0] * len(pieces)
    alike: dict[WantedPiece, list[int]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        alike[piece].append(index)
    for piece in sorted(alike, key=lambda p: (-sum(p.cards), -max(p.loads))):
        inward = piece.loads[1] > piece.loads[0]

        def entry(index: int, inward: bool = inward) -> tuple[float, int, int]:
            return loads[index][inward], -sum(left[index]), index

        heap = sorted(map(entry, range(len(left))))
        for index in alike[piece]:
            while heap and any(a < b for a, b in zip(left[heap[0][2]], piece.cards, strict=True)):
                heapq.heappop(heap)
            if not heap:
                return None
            chosen[index] = at = heap[0][2]
            left[at] = tuple(a - b for a, b in zip(left[at], piece.cards, strict=True))
            loads[at] = [a + b for a, b in zip(loads[at], piece.loads, strict=True)]
            heapq.heapreplace(heap, entry(at))
    return chosen


@dataclass(frozen=True)
class Placed:
    """A column on real cards."""

    column: Column
    stages: Sequence[Sequence[Card]]
    resized: LayerPartition | None = None  # the column's partition, with other batch limits


def bind(packing: Packing) -> list[Placed]:
    """Gives real cards to each replica of a packing."""
    counts = packing.counts
    columns = [c for c in sorted(counts, key=_order) for _ in range(round(counts[c]))]
    pieces = {column: _wanted(column) for column in counts}
    wanted = [piece for column in columns for piece in pieces[column]]
    hosts = iter(assign_hosts(wanted, packing.hosts))
    unused: dict[tuple[HostClass, int], list[Iterator[Card]]] = {}
    placed = []
    for column in columns:
        inventory, stages = column.table.inventory, []
        for segment in column.template:
            host, index = inventory.host_of(segment), next(hosts)
            slots = unused.setdefault((host, index), [iter(alike) for alike in host.cards[index]])
            stages += [[next(slots[slot]) for slot in inventory.groups[g].slots] for g in segment]
        placed.append(Placed(column, stages))
    return placed


def _order(column: Column) -> tuple[int, float, object]:
    role = ("prefill", "decode", "both").index(column.demand_class.role)
    return role, -column.rate, column.template


def _wanted(column: Column) -> list[WantedPiece]:
    counts = map(column.table.inventory.counts, column.template)
    return [
        WantedPiece(host, cards, packed, loads)
        for cards, (host, packed), loads in zip(
            counts, column.host_pieces, column.nic_loads, strict=True
        )
    ]


def replica_of(placed: Placed, name: str) -> Replica:
    """Builds a plan's replica, with its shards, memory and limits. Its share is left at zero."""
    partition = placed.resized or placed.column.partition
    assert partition
    table, groups = partition.table, stages_of(partition.template)
    stages = []
    for index, (group, cards) in enumerate(zip(groups, placed.stages, strict=True)):
        formats, shards = table.stages[group].formats, table.inventory.groups[group].shards
        ranks = []
        for rank, (card, shard) in enumerate(zip(cards, shards, strict=True)):
            memory = _memory(partition, index, rank, card.type, card.free_bytes)
            ranks.append(Rank(**vars(shard), id=card.id, type=card.type.name, memory=memory))
        layers = partition.cuts[index], partition.cuts[index + 1]
        stages.append(Stage(**vars(formats), layers=layers, cards=tuple(ranks)))
    config, own = table.config, table.problem.architecture.dtype
    return Replica(
        name=name,
        role=config.role,
        share=0.0,
        weights=_common({stage.weights for stage in stages}, own),
        kv=_common({stage.kv for stage in stages}, own),
        speculation=config.speculation,
        limits=_limits(partition),
        kv_blocks=_kv_blocks(partition) if table.stages[groups[0]].kv[0].is_hybrid else None,
        idle_sessions=_idle_sessions(partition),
        stages=tuple(stages),
    )


def _common(formats: set[str], own: str) -> str:
    return formats.pop() if len(formats) == 1 else own


@lru_cache(maxsize=256)
def _limits(partition: LayerPartition) -> Limits:
    """A replica's limits. The cache gets what its tightest rank has left, if it can use it."""
    table, point = partition.table, partition.table.points[partition.point]
    groups = stages_of(partition.template)
    kv_tokens = point.kv_tokens
    if "kv_tokens" not in table.config.limits:
        kv = table.stages[groups[0]].kv[0]
        needed, limits = kv.blocks(len(groups))[partition.point], _pool_limits(partition)
        least = kv.layout.kv_tokens(needed, limits)
        most = kv.layout.kv_tokens(needed + _spare_blocks(partition), limits)
        usable = (point.max_sequences + 1) * (table.config.max_context + PAGE_TOKENS)
        if table.cache_level:  # then what no running request needs keeps prefixes
            usable = np.maximum(usable, _MOST_CACHED_TOKENS)
        kv_tokens = max(least, min(most, usable))
        if idle := _idle_sessions(partition):
            kv_tokens = least + idle * _session_blocks(partition) * PAGE_TOKENS
    return Limits(
        max_sequences=int(point.max_sequences),
        max_batch_tokens=int(point.max_batch_tokens),
        max_context=table.config.max_context,
        kv_tokens=int(kv_tokens) // PAGE_TOKENS * PAGE_TOKENS,
        microbatches=table.config.batching_rule.microbatches(int(point.microbatches), len(groups)),
    )


def _spare_blocks(partition: LayerPartition) -> int:
    """The blocks that the tightest rank has room for, beyond those that its load needs."""
    spare = [_MOST_BLOCKS]
    for layout, layers, spare_bytes in _spare_by_rank(partition):
        if block_bytes := layout.block_bytes(*layers):
            spare.append(int(spare_bytes // block_bytes))
    return min(spare)


@lru_cache(maxsize=256)
def _idle_sessions(partition: LayerPartition) -> int:
    """How many sessions the spare memory keeps, if each has a window or a state beside pages."""
    table, groups = partition.table, stages_of(partition.template)
    kv, point = table.stages[groups[0]].kv[0], table.points[partition.point]
    side = kv.layout.side
    if not (table.cache_level and (side.window or side.has_state)):
        return 0
    needed = kv.blocks(len(groups))[partition.point]
    each = 0 if "kv_tokens" in table.config.limits else _session_blocks(partition)
    counts = np.arange(_MOST_IDLE_SESSIONS + 1)
    sizes = needed + counts * each, point.max_sequences + counts, point.max_batch_tokens
    fitting = []
    for layout, layers, spare_bytes in _spare_by_rank(partition):
        taken_bytes = layout.pool_bytes(layers, *sizes)
        fitting.append(np.count_nonzero(taken_bytes[1:] - taken_bytes[0] <= spare_bytes))
    return int(min(fitting))


def _session_blocks(partition: LayerPartition) -> int:
    workload = partition.table.config.workload
    return ceil((workload.input_tokens + workload.output_tokens) / PAGE_TOKENS)


def _spare_by_rank(partition: LayerPartition) -> Iterator[tuple[KvLayout, Span, float]]:
    """Each rank's layout and layers, and its bytes beyond those that its load needs."""
    table, groups = partition.table, stages_of(partition.template)
    held = table.layers.held(partition.cuts)
    placed = zip(groups, positions(len(groups)), held, pairwise(partition.cuts), strict=True)
    for group, position, kinds, layers in placed:
        stage = table.stages[group]
        spare_bytes = stage.spare_bytes(kinds, layers, position, len(groups))[:, partition.point]
        for kv, rank_bytes in zip(stage.kv, spare_bytes, strict=False):
            yield kv.layout, layers, rank_bytes


def _pool_limits(partition: LayerPartition) -> PoolLimits:
    groups = stages_of(partition.template)
    return partition.table.stages[groups[0]].kv[0].limits(partition.point, len(groups))


def _kv_blocks(partition: LayerPartition) -> int:
    layout = partition.table.stages[stages_of(partition.template)[0]].kv[0].layout
    return int(layout.blocks_for(_limits(partition).kv_tokens, _pool_limits(partition)))


@lru_cache(maxsize=4096)
def _memory(
    partition: LayerPartition, index: int, rank: int, card: CardType, free_bytes: int
) -> Memory:
    table, limits = partition.table, _limits(partition)
    stage = table.stages[stages_of(partition.template)[index]]
    start, end = partition.cuts[index : index + 2]
    last = end == table.layers.count
    on_card = replace(stage.ranks[rank], card=card, free_bytes=free_bytes)
    layout = stage.kv[rank].layout
    sequences = limits.max_sequences + _idle_sessions(partition)
    kv_bytes = layout.pool_bytes(
        (start, end), _kv_blocks(partition), sequences, limits.max_batch_tokens
    )
    memory = on_card.account((start, end), limits, kv_bytes)
    workspace = table.workspace_bytes(on_card, table.points[[partition.point]], start == 0, last)[0]
    workspace += (end - start) * on_card.layer_workspace_bytes
    weights_bytes = memory.weights_bytes
    if stage.draft and last:
        weights_bytes += round(stage.draft.weights_bytes(rank, first=start == 0))
    return Memory(memory.usable_bytes, weights_bytes, memory.kv_bytes, round(workspace))
