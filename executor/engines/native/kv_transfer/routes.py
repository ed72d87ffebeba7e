"""Which rank sends what to which: the overlaps of their rectangles of layers by heads, by pool."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from mixfleet.executor.model.pools import Pool, PoolName, pools_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import BYTES_PER_VALUE
from mixfleet.planner.plan.placement import Replica, Span, Stage, length


@dataclass(frozen=True)
class TransferRoute:
    """The layers and heads of one pool that one card sends to another."""

    source: str  # a card, as is the target
    target: str
    pool: PoolName
    layers: Span
    kv_heads: Span
    format: str  # on the wire: the narrower of the two caches', as more would be thrown away


def transfers(model: Architecture, source: Replica, target: Replica) -> list[TransferRoute]:
    """The routes that bring each of the target's ranks its whole rectangles, exactly once."""
    ends = product(pools_of(model).values(), source.stages, target.stages)
    return [route for each in ends for route in _between(model, *each)]


def _between(
    model: Architecture, pool: Pool, source: Stage, target: Stage
) -> Iterator[TransferRoute]:
    layers = pool.within(_overlap(source.layers, target.layers))
    formats = (pool.formats_in(stage).kv for stage in (source, target))
    format = min(formats, key=BYTES_PER_VALUE.__getitem__)
    holders: dict[Span, list[str]] = defaultdict(list)
    for rank in source.cards:
        holders[pool.heads_of(model, rank)].append(rank.id)
    for (held, cards), rank in product(holders.items(), target.cards):
        heads = _overlap(held, pool.heads_of(model, rank))
        # Ranks that replicate a head share the work of sending it.
        for card, part in zip(cards, _divide(layers, len(cards)), strict=True):
            if part and length(heads):
                yield TransferRoute(
                    card, rank.id, pool.name, (part[0], part[-1] + 1), heads, format
                )


def _overlap(one: Span, other: Span) -> Span:
    first = max(one[0], other[0])
    return first, max(first, min(one[1], other[1]))


def _divide(layers: Sequence[int], parts: int) -> list[Sequence[int]]:
    cuts = [len(layers) * index // parts for index in range(parts + 1)]
    return [layers[first:end] for first, end in pairwise(cuts)]
