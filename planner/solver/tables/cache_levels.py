"""The sizes of prefix cache that the solver chooses among, where prompts share prefixes.

The router keeps a session on one replica, so the fleet's pools act as one cache. A replica is
credited with the hits of a fleet in which every card gives as great a share of its memory to KV as
its own cards do. More copies of the weights leave a smaller share, and so fewer hits. Host memory
is a further level of the same curve, which only cards whose hosts have `kv_offload` can reach.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, log

import numpy as np

from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.solver.problem import Inventory, Problem
from mixfleet.planner.solver.tables.stage_tables import MIDDLE, CacheLevel, StageCostTable
from mixfleet.planner.workload.reuse import CachedWorkload, ReuseCurve

_MOST_LEVELS = 5  # on the cards: each is a table to search
_MOST_HOST_LEVELS = 3
_LEVEL_RATIO = 1.15  # of the prompt tokens that one level computes to those of the next, at least
_NEGLIGIBLE = 1.02  # such a ratio is not worth a table
_SPARE_ANYWAY = 0.05  # the share of memory that nearly every replica leaves for KV
_PREFILL_MEMORY = 0.5  # the share of a split fleet that is taken to prefill, and so to cache


class CacheLevels:
    """Makes the tables of a serving config: one, or with a reuse curve one for each cache size."""

    def __init__(self, problem: Problem, curve: ReuseCurve | None, memory_bytes: float) -> None:
        self._problem, self._curve, self._memory_bytes = problem, curve, memory_bytes

    def tables(self, inventory: Inventory, config: ServingConfig) -> list[StageCostTable]:
        """The first asks for no cache, so it fits wherever the model does."""
        problem, curve = self._problem, self._curve
        if not curve:
            return [StageCostTable(problem, inventory, config)]

        def sized(tokens: float) -> ServingConfig:
            return replace(config, workload=CachedWorkload.of(config.workload, curve, tokens))

        least = StageCostTable(problem, inventory, sized(0), CacheLevel(0, self._memory_bytes))
        if config.role == "decode" or not least.stages:
            return [least]
        memory_bytes = self._memory_bytes * (_PREFILL_MEMORY if config.role == "prefill" else 1)
        levels = [
            *_card_levels(least, curve, memory_bytes),
            *_host_levels(least, curve, memory_bytes),
        ]
        return [least, *(StageCostTable(problem, inventory, sized(n.tokens), n) for n in levels)]


def _misses(curve: ReuseCurve, tokens: float) -> float:
    return max(1 - curve.hit_rate(tokens), 1e-3)


def _card_levels(
    table: StageCostTable, curve: ReuseCurve, memory_bytes: float
) -> Iterator[CacheLevel]:
    """Levels whose prefill work falls in equal ratios, up to the most that the cards can hold."""
    if not (token_bytes := min(stage.token_bytes for stage in table.stages.values())):
        return
    most = _greatest_kv_share(table, memory_bytes) * memory_bytes / token_bytes
    if pinned_tokens := table.config.limits.get("kv_tokens"):
        stock = table.inventory.stock
        own_bytes = sum(host.slots[slot].free_bytes * n for (host, slot), n in stock.items())
        most = min(most, pinned_tokens * memory_bytes / own_bytes)
    first = _misses(curve, min(_SPARE_ANYWAY * memory_bytes / token_bytes, most))
    last, previous = _misses(curve, most), _misses(curve, 0)
    steps = min(ceil(log(first / last) / log(_LEVEL_RATIO)), _MOST_LEVELS - 1)
    for missed in np.geomspace(first, last, steps + 1):
        tokens = curve.size_for(1 - missed)
        if previous > _misses(curve, tokens) * _NEGLIGIBLE:
            previous = _misses(curve, tokens)
            yield CacheLevel(tokens, memory_bytes)


def _host_levels(table: StageCostTable, curve: ReuseCurve, memory_bytes: float) -> list[CacheLevel]:
    """The largest levels that some hosts reach. Of several that hit about as much, the least."""
    levels: list[CacheLevel] = []
    previous = _misses(curve, 0)
    for tokens in sorted(table.host_cache_tokens(memory_bytes)):
        if previous > _misses(curve, tokens) * (_LEVEL_RATIO if levels else _NEGLIGIBLE):
            previous = _misses(curve, tokens)
            levels.append(CacheLevel(tokens, memory_bytes, in_host=True))
    return levels[-_MOST_HOST_LEVELS:]


def _greatest_kv_share(table: StageCostTable, memory_bytes: float) -> float:
    """The share of so much memory that one copy of the weights leaves for KV.

    It is a little less, for the embedding, larger steps, and layers that do not divide evenly.
    """
    shares = []
    for stage in table.stages.values():
        by_kind = [
            sum(r.layer_weights_bytes(kind) for r in stage.ranks) for kind in table.layers.kinds
        ]
        room_bytes = stage.room_bytes[: len(stage.ranks), MIDDLE, 0].sum()
        usable = room_bytes / sum(rank.free_bytes for rank in stage.ranks)
        shares.append(usable - table.layers.before[-1] @ by_kind / memory_bytes)
    return max(float(max(shares)) - _SPARE_ANYWAY, 0.0)
