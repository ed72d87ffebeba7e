"""Puts a rank's decoder together."""

from collections.abc import Callable

from torch import Tensor

from mixfleet.executor.model.backends.cpu.layers import fuse_layers
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.plan.placement import Formats, Span, length


def load_decoder(
    loader: WeightLoader,
    layers: Span,
    formats: Formats,
    kv_tokens: int,
    all_reduce: Callable[[Tensor], Tensor] = lambda whole: whole,
    progress: Callable[[float], None] = lambda share: None,
) -> Decoder:
    """Load a shard of these layers, with an empty cache. By default it is the only rank."""
    model, shard, device = loader.architecture, loader.shard, loader.device
    weights = loader.load(layers, progress)
    held = model.layers[slice(*layers)]
    cache = KvCache.allocate(held[0].attention, layers, shard.kv_heads, kv_tokens, formats, device)
    windows = [layer.cache_spec().window for layer in held]
    operations = loader.reader.operations
    attention = operations.attention(cache, windows, length(shard.heads))
    rotary = Rotary(model.rope, loader.dtype, device)
    return fuse_layers(Decoder(model, shard, weights, rotary, attention, operations, all_reduce))
