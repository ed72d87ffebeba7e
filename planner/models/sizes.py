"""Totals for a whole text model, as its checkpoint stores it."""

from collections.abc import Iterator

from mixfleet.planner.models.architecture import Architecture, Experts, Layer, TensorSpec

KV_FORMAT = "bf16"  # caches are sized at 16 bits here


def stored_tensors(architecture: Architecture) -> Iterator[TensorSpec]:
    """All of the checkpoint's tensors. A tied matrix comes once."""
    yield from architecture.embedding + architecture.host_tensors
    for layer in architecture.layers:
        yield from layer.tensors
    yield from (t for t in architecture.head if not (architecture.tied and t.split == "vocab"))


def parameters(architecture: Architecture) -> int:
    return sum(tensor.parameters for tensor in stored_tensors(architecture))


def expert_parameters(layer: Layer) -> int:
    return sum(tensor.parameters for tensor in layer.tensors if tensor.block == "experts")


def active_parameters(architecture: Architecture) -> int:
    """The parameters that one token uses: all but the experts that it is not routed to."""
    return parameters(architecture) - sum(
        expert_parameters(layer) // layer.mlp.count * (layer.mlp.count - layer.mlp.active)
        for layer in architecture.layers
        if isinstance(layer.mlp, Experts)
    )


def tensor_bytes(tensor: TensorSpec, dtype: str) -> int:
    return tensor.quantized_bytes or tensor.parameters * (4 if dtype == "fp32" else 2)


def weight_bytes(architecture: Architecture) -> int:
    return sum(tensor_bytes(t, architecture.dtype) for t in stored_tensors(architecture))


def kv_bytes_per_token(architecture: Architecture, *, sliding: bool = False) -> int:
    """All that a token takes for as long as its sequence lasts, indexer keys included.

    With `sliding`, it counts what the token takes only while it is in a layer's window.
    """
    windowed = lasting = 0.0
    for cache in (layer.cache_spec() for layer in architecture.layers):
        whole = kept = cache.bytes_per_token(KV_FORMAT)
        if cache.window:
            kept = cache.compressed_bytes_per_token(KV_FORMAT) + cache.indexer_bytes_per_token(
                KV_FORMAT
            )
        lasting += kept
        windowed += whole - kept
    return int(windowed if sliding else lasting)


def indexer_bytes_per_token(architecture: Architecture) -> int:
    """The part of `kv_bytes_per_token` that is sparse attention's indexer keys."""
    caches = (layer.cache_spec() for layer in architecture.layers)
    return sum(int(cache.indexer_bytes_per_token(KV_FORMAT)) for cache in caches)


def state_bytes_per_sequence(architecture: Architecture) -> int:
    return sum(layer.cache_spec().state_bytes for layer in architecture.layers)
