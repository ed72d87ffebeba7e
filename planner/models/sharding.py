"""How the tensor-parallel ranks of one stage divide each layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import gcd

from mixfleet.planner.models.architecture import (
    Architecture,
    Attention,
    CompressedAttention,
    GroupedAttention,
    LinearAttention,
)
from mixfleet.planner.plan.placement import Shard, Span, length

# Tensor cores want matrix sides that are multiples of this.
_ALIGNMENT = 64


def max_ranks(architecture: Architecture) -> int:
    """The most ranks that can each hold a part of every axis."""
    return min(architecture.heads, architecture.mlp_width // architecture.quantization_group)


def divides_evenly(architecture: Architecture, degree: int) -> bool:
    """Whether so many ranks can hold equal parts of every layer."""
    # MXFP4 experts are padded to whole groups as they are loaded.
    unit = 1 if architecture.packing == "mxfp4" else architecture.quantization_group
    if architecture.mlp_width % (degree * unit):
        return False
    return all(_heads_divide(layer.attention, degree) for layer in architecture.distinct_layers)


def _heads_divide(attention: Attention, degree: int) -> bool:
    if attention.heads % degree:
        return False
    match attention:
        case GroupedAttention(kv_heads=kv_heads):  # ranks may hold copies of one
            return max(kv_heads, degree) % min(kv_heads, degree) == 0
        case LinearAttention(rule="mamba2", key_heads=1):
            return True
        case LinearAttention(key_heads=groups) | CompressedAttention(output_groups=groups):
            return groups % degree == 0
    return True


def split_stage(architecture: Architecture, weights: Sequence[float]) -> tuple[Shard, ...]:
    """One shard for each weight, in proportion to it as nearly as whole heads allow."""
    column = architecture.quantization_group
    if column == 1 and architecture.mlp_width >= 8 * _ALIGNMENT * len(weights):
        column = gcd(_ALIGNMENT, architecture.mlp_width)
    return tuple(
        Shard(heads=heads, kv_heads=kv_heads, mlp=mlp, vocab=vocab)
        for (heads, kv_heads), mlp, vocab in zip(
            _attention_spans(architecture, weights),
            _spans(architecture.mlp_width, weights, unit=column),
            _spans(architecture.vocab, weights),
            strict=True,
        )
    )


def key_heads_of(architecture: Architecture, shard: Shard) -> Span:
    """The key heads that a rank holds of each delta-rule layer. A small shard may have none."""
    heads, key_heads = architecture.heads, architecture.linear_key_heads
    first, last = ((2 * cut * key_heads + heads) // (2 * heads) for cut in shard.heads)
    return first, last


def level_memory(architecture: Architecture, weights: Sequence[float]) -> tuple[Shard, ...]:
    """Split as `split_stage` does, but let the MLP make up for KV heads that divide unevenly."""
    shards = split_stage(architecture, weights)
    sizes: Counter[str] = Counter()
    for tensor in (tensor for layer in architecture.layers for tensor in layer.tensors):
        sizes[tensor.split] += tensor.parameters
    sizes["heads"] += sizes["key_heads"]
    divided = sizes["heads"] + sizes["kv_heads"] + sizes["mlp"]
    left = [
        divided * weight / sum(weights)
        - sizes["heads"] * length(shard.heads) / architecture.heads
        - sizes["kv_heads"] * length(shard.kv_heads) / architecture.kv_heads
        for shard, weight in zip(shards, weights, strict=True)
    ]
    columns = split_stage(architecture, [max(room, 1.0) for room in left])
    return tuple(replace(a, mlp=b.mlp) for a, b in zip(shards, columns, strict=True))


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` into whole parts of at least one, minimising the largest part / weight."""
    scale = (total - len(weights)) / sum(weights)
    parts = [max(1, int(weight * scale)) for weight in weights]
    for _ in range(total - sum(parts)):
        parts[min(range(len(parts)), key=lambda i: (parts[i] + 1) / weights[i])] += 1
    return parts


def _spans(total: int, weights: Sequence[float], unit: int = 1) -> list[Span]:
    cuts = [unit * end for end in accumulate(apportion(total // unit, weights))]
    return list(pairwise([0, *cuts[:-1], total]))


def _attention_spans(
    architecture: Architecture, weights: Sequence[float]
) -> list[tuple[Span, Span]]:
    queries = architecture.heads // architecture.kv_heads
    if len(weights) <= architecture.kv_heads:
        groups = _spans(architecture.kv_heads, weights)
        return [((low * queries, high * queries), (low, high)) for low, high in groups]
    # More ranks than KV heads: neighbours replicate one head and divide its queries.
    sharers = _spans(len(weights), [1] * architecture.kv_heads)
    return [
        ((head * queries + low, head * queries + high), (head, head + 1))
        for head, (first, last) in enumerate(sharers)
        for low, high in _spans(queries, weights[first:last])
    ]
