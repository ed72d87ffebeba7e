"""Puts a rank's decoder together."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from mixfleet.executor.model.backends.cpu.layers import fuse_layers
from mixfleet.executor.model.backends.stage import StageAttention
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import CacheSize, RankCache
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.loader.weights import WeightLoader, Weights
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Formats, Span, length

AllReduce = Callable[[Tensor], Tensor]


def load_decoder(
    loader: WeightLoader,
    layers: Span,
    formats: Formats,
    size: CacheSize,
    all_reduce: AllReduce = lambda whole: whole,
    progress: Callable[[float], None] = lambda share: None,
) -> Decoder:
    """Load a shard of these layers, with an empty cache. By default it is the only rank."""
    weights = loader.load(layers, progress)
    return _assemble(loader, loader.architecture, layers, weights, formats, size, all_reduce)


def load_mtp_decoder(
    loader: WeightLoader,
    last_stage: Weights,
    formats: Formats,
    size: CacheSize,
    all_reduce: AllReduce = lambda whole: whole,
) -> Decoder:
    """Load a shard of the model's multi-token head, as a model of one layer."""
    model = loader.architecture
    head = replace(model, layers=model.mtp_layers, residual_streams=1)
    weights = loader.load_mtp_head(last_stage)
    return _assemble(loader, head, (0, 1), weights, formats, size, all_reduce)


def _assemble(
    loader: WeightLoader,
    model: Architecture,
    layers: Span,
    weights: Weights,
    formats: Formats,
    size: CacheSize,
    all_reduce: AllReduce,
) -> Decoder:
    shard, operations = loader.shard, loader.reader.operations
    cache = RankCache.allocate(model, shard, layers, size, formats, loader.device)
    attention = StageAttention(model, cache, length(shard.heads), operations)
    rotary = Rotary(model.rope, loader.dtype, loader.device)
    return fuse_layers(
        Decoder(model, layers, shard, weights, rotary, attention, operations, all_reduce)
    )
