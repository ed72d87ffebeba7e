"""Which rank sends which KV to which: the overlaps of their rectangles of layers by KV heads."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

from mixfleet.planner.models.formats import BYTES_PER_VALUE
from mixfleet.planner.plan.placement import Replica, Span, Stage, length


@dataclass(frozen=True)
class TransferRoute:
    """The layers and KV heads that one card sends to another."""

    source: str  # a card, as is the target
    target: str
    layers: Span
    kv_heads: Span
    format: str  # on the wire: the narrower of the two caches', as more would be thrown away


def transfers(source: Replica, target: Replica) -> list[TransferRoute]:
    """The routes that bring each of the target's ranks its whole rectangle, exactly once."""
    return [each for pair in product(source.stages, target.stages) for each in _between(*pair)]


def _between(source: Stage, target: Stage) -> Iterator[TransferRoute]:
    layers = _overlap(source.layers, target.layers)
    format = min(source.kv, target.kv, key=BYTES_PER_VALUE.__getitem__)
    holders: dict[Span, list[str]] = defaultdict(list)
    for rank in source.cards:
        holders[rank.kv_heads].append(rank.id)
    for (held, cards), rank in product(holders.items(), target.cards):
        kv_heads = _overlap(held, rank.kv_heads)
        # Ranks that replicate a head share the work of sending it.
        for card, part in zip(cards, _divide(layers, len(cards)), strict=True):
            if length(part) and length(kv_heads):
                yield TransferRoute(card, rank.id, part, kv_heads, format)


def _overlap(one: Span, other: Span) -> Span:
    first = max(one[0], other[0])
    return first, max(first, min(one[1], other[1]))


def _divide(span: Span, parts: int) -> list[Span]:
    cuts = [span[0] + length(span) * index // parts for index in range(parts + 1)]
    return list(pairwise(cuts))
