"""Totals for a whole text model, as its checkpoint stores it."""

from collections.abc import Iterator

from mixfleet.planner.models.architecture import (
    Architecture,
    Attention,
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    TensorSpec,
)

KV_VALUE_BYTES = 2


def stored_tensors(architecture: Architecture) -> Iterator[TensorSpec]:
    """A tied matrix counts once."""
    yield from architecture.embedding
    for layer in architecture.layers:
        yield from layer.tensors
    yield from (t for t in architecture.head if not (architecture.tied and t.split == "vocab"))


def parameters(architecture: Architecture) -> int:
    return sum(tensor.parameters for tensor in stored_tensors(architecture))


def expert_parameters(layer: Layer) -> int:
    return sum(tensor.parameters for tensor in layer.tensors if tensor.block == "experts")


def active_parameters(architecture: Architecture) -> int:
    """All but the experts that a token is not routed to."""
    return parameters(architecture) - sum(
        expert_parameters(layer) // layer.mlp.count * (layer.mlp.count - layer.mlp.active)
        for layer in architecture.layers
        if isinstance(layer.mlp, Experts)
    )


def tensor_bytes(tensor: TensorSpec, dtype: str) -> int:
    return tensor.quantized_bytes or tensor.parameters * (4 if dtype == "fp32" else 2)


def weight_bytes(architecture: Architecture) -> int:
    return sum(tensor_bytes(t, architecture.dtype) for t in stored_tensors(architecture))


def layer_kv_bytes(attention: Attention) -> int:
    """For each token that the layer keeps, in 16 bits and without an indexer's keys."""
    match attention:
        case GroupedAttention():
            return KV_VALUE_BYTES * 2 * attention.kv_heads * attention.head_dim
        case LatentAttention():
            return KV_VALUE_BYTES * (attention.kv_rank + attention.rope_dim)
        case LinearAttention():
            return 0


def kv_bytes_per_token(architecture: Architecture, *, sliding: bool = False) -> int:
    """Of the layers that keep every token or, with `sliding`, of those that keep a window."""
    attentions = (layer.attention for layer in architecture.layers)
    return sum(layer_kv_bytes(each) for each in attentions if bool(each.window) == sliding)


def indexer_bytes_per_token(architecture: Architecture) -> int:
    attentions = (layer.attention for layer in architecture.layers)
    indexers = (each.indexer for each in attentions if isinstance(each, LatentAttention))
    return sum(KV_VALUE_BYTES * i.head_dim // i.pool for i in indexers if i and not i.shared)


def state_bytes_per_sequence(architecture: Architecture) -> int:
    attentions = (layer.attention for layer in architecture.layers)
    return sum(each.state_bytes for each in attentions if isinstance(each, LinearAttention))
