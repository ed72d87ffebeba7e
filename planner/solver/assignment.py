"""From counts to real cards: hosts for each replica, its ranks' slices, and its limits."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixfleet.hardware_profiles.fleet import Card, CardType
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits, Memory, Rank, Replica, Stage
from mixfleet.planner.solver.columns import Column, Piece
from mixfleet.planner.solver.master import Packing
from mixfleet.planner.solver.pricing.partition import LayerPartition
from mixfleet.planner.solver.problem import HostClass, Segment, stages_of
from mixfleet.planner.solver.stage_tables import positions

# Which real host of its class takes each piece of each replica.


class WantedPiece(NamedTuple):
    host: HostClass
    cards: tuple[int, ...]  # by slot
    outward_load: float  # on the host's NIC
    inward_load: float


def assign_hosts(wanted: Sequence[WantedPiece], cuts: Sequence[Sequence[Piece]]) -> list[int]:
    """An index into its class's hosts for each piece.

    `cuts` is the packer's proof that the pieces fit. It knows nothing of NICs, so where there are
    KV transfers they are spread instead, if the cards allow.
    """
    by_class: dict[HostClass, list[int]] = defaultdict(list)
    for index, piece in enumerate(wanted):
        by_class[piece.host].append(index)
    hosts: dict[int, int] = {}
    for host, indices in by_class.items():
        pieces = [wanted[index] for index in indices]
        loaded = any(piece.outward_load or piece.inward_load for piece in pieces)
        chosen = _spread(host, pieces) if loaded else None
        chosen = chosen or _as_cut(pieces, [cut for cut in cuts if cut[0][0] is host])
        hosts.update(zip(indices, chosen, strict=True))
    return [hosts[index] for index in range(len(wanted))]


def _as_cut(pieces: Sequence[WantedPiece], cuts: Sequence[Sequence[Piece]]) -> list[int]:
    places: dict[tuple[int, ...], deque[int]] = defaultdict(deque)
    for index, cut in enumerate(cuts):
        for _, cards in cut:
            places[cards].append(index)
    return [places[piece.cards].popleft() for piece in pieces]


def _spread(host: HostClass, pieces: Sequence[WantedPiece]) -> list[int] | None:
    """Largest first, each on the host with room whose NIC it strains least; None if one fails."""
    left = [host.counts] * len(host.hosts)
    loads = [[0.0, 0.0] for _ in host.hosts]
    chosen = [0] * len(pieces)
    alike: dict[WantedPiece, list[int]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        alike[piece].append(index)
    for piece in sorted(alike, key=lambda p: (-sum(p.cards), -p.outward_load - p.inward_load)):
        inward = bool(piece.inward_load)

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
            loads[at][inward] += piece.outward_load + piece.inward_load
            heapq.heapreplace(heap, entry(at))
    return chosen


@dataclass(frozen=True)
class Placed:
    """A column on real cards."""

    column: Column
    stages: Sequence[Sequence[Card]]


def bind(packing: Packing) -> list[Placed]:
    columns = [
        c for c in sorted(packing.counts, key=_order) for _ in range(round(packing.counts[c]))
    ]
    wanted = [
        WantedPiece(
            column.table.inventory.host_of(s),
            column.table.inventory.counts(s),
            *_nic_loads(column, s),
        )
        for column in columns
        for s in column.template
    ]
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
    return (
        ("prefill", "decode", "both").index(column.demand_class.role),
        -column.rate,
        column.template,
    )


@lru_cache(maxsize=1024)
def _nic_loads(column: Column, segment: Segment) -> tuple[float, float]:
    """The shares of its host's NIC that a segment's KV transfers take, outward and inward."""
    if column.demand_class.zone is None:
        return 0.0, 0.0
    inventory = column.table.inventory
    host, outward = inventory.host_of(segment), column.demand_class.role == "prefill"
    nic = inventory.topology.nic(host.hosts[0], outward=outward)
    alike = sum(len(other) for other in column.template if inventory.host_of(other) is host)
    load = column.rate * column.traffic.get(nic, 0) / nic.bandwidth_bytes_s * len(segment) / alike
    return (load, 0.0) if outward else (0.0, load)


def replica_of(bound: Placed, name: str) -> Replica:
    """Its share is left at zero."""
    partition = bound.column.partition
    assert partition
    table, limits = partition.table, _limits(partition)
    stages = []
    for index, (group, cards) in enumerate(
        zip(stages_of(partition.template), bound.stages, strict=True)
    ):
        formats, shards = table.stages[group].formats, table.inventory.groups[group].shards
        ranks = tuple(
            Rank(
                **vars(shard),
                id=card.id,
                type=card.type.name,
                memory=_memory(partition, index, rank, card.type, card.free_bytes),
            )
            for rank, (card, shard) in enumerate(zip(cards, shards, strict=True))
        )
        stages.append(Stage(**vars(formats), layers=partition.cuts[index : index + 2], cards=ranks))  # type: ignore[arg-type]
    config, own = table.config, table.problem.architecture.dtype
    return Replica(
        name=name,
        role=config.role,
        share=0.0,
        weights=_common({stage.weights for stage in stages}, own),
        kv=_common({stage.kv for stage in stages}, own),
        speculation=config.speculation,
        limits=limits,
        stages=tuple(stages),
    )


def _common(formats: set[str], own: str) -> str:
    return formats.pop() if len(formats) == 1 else own


@lru_cache(maxsize=256)
def _limits(partition: LayerPartition) -> Limits:
    """The cache gets all the memory that its tightest rank has left, as far as it can be used."""
    table, point = partition.table, partition.table.points[partition.point]
    groups = stages_of(partition.template)
    spare_tokens = np.inf
    for index, (group, position) in enumerate(zip(groups, positions(len(groups)), strict=True)):
        stage, (start, end) = table.stages[group], partition.cuts[index : index + 2]
        kinds = table.layers.before[end] - table.layers.before[start]
        spare_bytes = (
            stage.room_bytes[:, position, partition.point]
            - stage.layer_bytes[:, :, partition.point] @ kinds
        )
        for row, rank in enumerate(stage.ranks):
            token_bytes = kinds @ [rank.slice.kv_bytes_per_token(k) for k in table.layers.kinds]
            if stage.draft and row == 0 and end == table.layers.count:
                token_bytes += stage.draft.kv_bytes_per_token
            if token_bytes:
                spare_tokens = min(spare_tokens, spare_bytes[row] / token_bytes)
    kv_tokens = point.kv_tokens
    if "kv_tokens" not in table.config.limits:
        usable = (point.max_sequences + 1) * (table.config.max_context + PAGE_TOKENS)
        kv_tokens = max(kv_tokens, min(kv_tokens + spare_tokens, usable))
    return Limits(
        max_sequences=int(point.max_sequences),
        max_batch_tokens=int(point.max_batch_tokens),
        max_context=table.config.max_context,
        kv_tokens=int(kv_tokens) // PAGE_TOKENS * PAGE_TOKENS,
        microbatches=int(point.microbatches),
    )


@lru_cache(maxsize=4096)
def _memory(
    partition: LayerPartition, index: int, rank: int, card: CardType, free_bytes: int
) -> Memory:
    table, limits = partition.table, _limits(partition)
    stage = table.stages[stages_of(partition.template)[index]]
    start, end = list(pairwise(partition.cuts))[index]
    last = end == table.layers.count
    on_card = replace(stage.ranks[rank], card=card, free_bytes=free_bytes)
    memory = on_card.account((start, end), limits)
    workspace = table.workspace_bytes(on_card, table.points[[partition.point]], last)[0]
    draft = stage.draft if last and rank == 0 else None
    return Memory(
        memory.usable_bytes,
        memory.weights_bytes + (round(draft.weights_bytes) if draft else 0),
        memory.kv_bytes + (round(draft.kv_bytes_per_token * limits.kv_tokens) if draft else 0),
        round(workspace),
    )
