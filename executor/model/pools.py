"""The pools that a model's layers cache in: one for each kind of entry, from their `cache_spec()`.

Workers allocate them, host memory mirrors them and KV transfers are routed by them.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from mixfleet.planner.models.architecture import Architecture, Layer, LinearAttention
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.models.sharding import key_heads_of
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats, Shard, Span
from mixfleet.planner.scheduling.host_tier import Table

# Keys and values, or latents; the same of sliding-window layers; an indexer's keys; the inputs that
# wait for its next pool; linear attention's matrices; and its latest inputs.
PoolName = Literal["kv", "window", "index", "unpooled", "recurrence", "recent"]


@dataclass(frozen=True, kw_only=True)
class Pool:
    """The entries of one kind, for the whole model."""

    name: PoolName
    table: Table  # whose numbers say where a request's entries are
    spec: CacheSpec  # the shape of an entry
    page_slots: int  # entries for each of those numbers
    reach: int = 0  # the latest tokens that it keeps, if not all
    layers: tuple[int, ...] = ()

    def heads_of(self, model: Architecture, shard: Shard) -> Span:
        if self.name in ("recurrence", "recent"):
            return key_heads_of(model, shard)
        return shard.kv_heads if self.name in ("kv", "window") else (0, 1)

    def formats_in(self, stage: Formats) -> Formats:
        """How a stage holds it. No KV format applies to state."""
        if self.table != "state":
            return stage
        own = "fp32" if self.spec.fp32_recurrence else stage.dtype
        return Formats(dtype=own, weights=own, kv=own)

    def within(self, layers: Span) -> tuple[int, ...]:
        return tuple(layer for layer in self.layers if layers[0] <= layer < layers[1])


def pools_of(model: Architecture, drafts: int = 0, *, slides: bool = True) -> dict[PoolName, Pool]:
    """The model's pools. Unless it `slides`, layers with a window keep every token too."""
    kinds: dict[PoolName, Pool] = {}
    layers = defaultdict(list)
    for index, layer in enumerate(model.layers):
        for pool in _pools_of_layer(layer, drafts, slides):
            kinds[pool.name] = pool
            layers[pool.name].append(index)
    return {name: replace(pool, layers=tuple(layers[name])) for name, pool in kinds.items()}


def _pools_of_layer(layer: Layer, drafts: int, slides: bool) -> Iterator[Pool]:
    cache, attention = layer.cache_spec(), layer.attention
    heads = attention.key_heads if isinstance(attention, LinearAttention) else 1

    def one_vector(values: int) -> CacheSpec:
        return CacheSpec(kv_heads=heads, vectors=1, width=values // heads)

    if cache.window and slides:
        yield Pool(
            name="window", table="window", spec=cache, page_slots=PAGE_TOKENS, reach=cache.window
        )
    elif cache.vectors:
        yield Pool(name="kv", table="pages", spec=cache, page_slots=PAGE_TOKENS)
    if cache.indexer_values:
        keys, each = one_vector(cache.indexer_width), PAGE_TOKENS // cache.indexer_pool
        yield Pool(name="index", table="pages", spec=keys, page_slots=each)
    if cache.recurrence_values:
        matrices = replace(
            one_vector(cache.recurrence_values), fp32_recurrence=cache.fp32_recurrence
        )
        yield Pool(name="recurrence", table="state", spec=matrices, page_slots=1)
    if cache.recent_values:
        yield Pool(
            name="recent" if cache.recurrence_values else "unpooled",
            table="state",
            spec=one_vector(cache.recent_values),
            page_slots=cache.ring_tokens(drafts),
            reach=cache.recent_tokens,
        )
