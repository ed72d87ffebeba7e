"""A model in figures: the document that `mixfleet model` prints."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models import sizes
from mixfleet.planner.models.architecture import Layer, Model


def summarize(model: Model) -> dict[str, Any]:
    architecture = model.architecture
    by_format: Counter[str] = Counter()
    for tensor in sizes.stored_tensors(architecture):
        stored_as = tensor.quantized or architecture.dtype
        by_format[stored_as] += sizes.tensor_bytes(tensor, architecture.dtype)
    indices: dict[Layer, list[int]] = {}
    for index, layer in enumerate(architecture.layers):
        indices.setdefault(layer, []).append(index)
    windows = [window for layer in indices if (window := layer.cache_spec().window)]
    indexer_bytes = sizes.indexer_bytes_per_token(architecture)  # listed apart from the KV
    refusal = native_refusal(architecture)
    return {
        "source": model.source,
        "revision": model.revision,
        "family": architecture.family,
        "parameters": sizes.parameters(architecture),
        "active_parameters": sizes.active_parameters(architecture),
        "vision_parameters": architecture.vision_parameters,
        "layers": len(architecture.layers),
        "weight_bytes": sizes.weight_bytes(architecture),
        "weight_bytes_by_format": dict(by_format.most_common()),
        "kv_bytes_per_token": sizes.kv_bytes_per_token(architecture) - indexer_bytes,
        "sliding_kv_bytes_per_token": sizes.kv_bytes_per_token(architecture, sliding=True),
        "sliding_window": max(windows, default=None),
        "indexer_bytes_per_token": indexer_bytes,
        "state_bytes_per_sequence": sizes.state_bytes_per_sequence(architecture),
        "dtype": architecture.dtype,
        "quantization": architecture.quantization,
        "kv_format": architecture.kv_format,
        "hidden": architecture.hidden,
        "vocab": architecture.vocab,
        "tied": architecture.tied,
        "max_context": architecture.max_context,
        "sizes_from": model.origin + (" and safetensors headers" if model.stored else ""),
        "native": {"runs": refusal is None, "reason": refusal},
        "layer_kinds": [
            {"indices": where, **_layer(layer, architecture.dtype)}
            for layer, where in indices.items()
        ],
    }


def _layer(layer: Layer, dtype: str) -> dict[str, Any]:
    cache, held_as = layer.cache_spec(), sizes.KV_FORMAT
    kv_bytes = cache.bytes_per_token(held_as) - cache.indexer_bytes_per_token(held_as)
    return {
        "attention": {"kind": layer.attention.kind, **asdict(layer.attention)},
        "mlp": {"kind": layer.mlp.kind, **asdict(layer.mlp)},
        "parameters": sum(tensor.parameters for tensor in layer.tensors),
        "weight_bytes": sum(sizes.tensor_bytes(tensor, dtype) for tensor in layer.tensors),
        "kv_bytes_per_token": round(kv_bytes),
    }
