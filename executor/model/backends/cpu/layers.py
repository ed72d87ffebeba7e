"""Runs a stage's layers in one C++ call: in a small model, Python costs as much as the matmuls."""

from ctypes import Array, byref, pointer
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.cpu.attention import (
    InPlaceAttention,
    InPlaceStep,
    rotation_view,
)
from mixfleet.executor.model.backends.cpu.library import LayerView, ProjectionView, address
from mixfleet.executor.model.backends.cpu.matmul import PackedMatmul
from mixfleet.executor.model.backends.self_check import TOLERANCES, check_or_warn, error_of
from mixfleet.executor.model.backends.stage import AttentionStep
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.layers.attention import GQAttention
from mixfleet.executor.model.layers.mlp import GatedMlp, Linear
from mixfleet.executor.model.loader.weights import LayerWeights
from mixfleet.planner.plan.placement import length


@dataclass(frozen=True)
class FusedDecoder(Decoder):
    views: Array[LayerView]

    def run_layers(
        self, hidden: Tensor, positions: Tensor, prompt_lengths: Tensor, attention: AttentionStep
    ) -> Tensor:
        (attend,) = attention.by_pool.values()
        assert isinstance(attend, InPlaceStep)
        assert hidden.shape == (attend.view.rows, self.architecture.hidden)
        rotation = self.rotary.at(positions, prompt_lengths)
        hidden = hidden.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        buffers = [hidden, *(hidden.new_empty(len(hidden), width) for width in self._widths)]
        attend.attention.library.run_layers(
            byref(attend.view),
            byref(rotation_view(rotation)),
            self.views,
            attend.attention.windows,
            len(self.views),
            self.architecture.norm_eps,
            *map(address, buffers),
        )
        return hidden.add_(buffers[1])

    @cached_property
    def _widths(self) -> tuple[int, int, int]:
        wide = [part.matrix[0].outputs for view in self.views for part in (view.qkv, view.gate_up)]
        inner = [part.matrix[0].inputs for view in self.views for part in (view.out, view.down)]
        return self.architecture.hidden, max(wide), max(inner)


def fuse_layers(decoder: Decoder) -> Decoder:
    """Fuse a stage's sole rank, if its layers are dense and all on the compiled kernels."""
    model, shard = decoder.architecture, decoder.shard
    whole = (length(shard.heads), length(shard.mlp)) == (model.heads, model.mlp_width)
    backends = [type(backend) for backend in decoder.attention.backends.values()]
    if not whole or backends != [InPlaceAttention]:
        return decoder
    views = [view for layer in decoder.weights.layers if (view := _view_of(layer))]
    if len(views) < len(decoder.weights.layers):
        return decoder
    parts = {field.name: getattr(decoder, field.name) for field in fields(decoder)}
    candidate = FusedDecoder(**parts, views=(LayerView * len(views))(*views))

    def difference() -> float:
        batch = ForwardBatch.on_own_pages(np.array([0]), np.array([2]), 1, np.arange(2))
        hidden = torch.randn(2, model.hidden, generator=torch.Generator().manual_seed(0))
        return error_of(candidate.forward(hidden, batch), decoder.forward(hidden, batch))

    subject, tolerance = "the call that runs all layers", TOLERANCES[torch.float32]
    finding = check_or_warn(decoder.device, subject, difference, tolerance)
    return decoder if finding.problem else candidate


def _view_of(layer: LayerWeights) -> LayerView | None:
    attention, mlp = layer.self_attn, layer.mlp
    if not (isinstance(attention, GQAttention) and isinstance(mlp, GatedMlp)) or mlp.limit:
        return None
    if attention.gates_last is not None:
        return None
    linears = attention.qkv, attention.out, mlp.gate_up, mlp.down
    projections = [_projection(each) for each in linears]
    norms = (
        layer.attention_norm,
        attention.qk_norm.weight if attention.qk_norm else None,
        layer.attention_output_norm,
        layer.mlp_norm,
        layer.mlp_output_norm,
    )
    return LayerView(*map(address, norms), *projections) if all(projections) else None


def _projection(linear: Linear) -> ProjectionView | None:
    match linear.kernels:
        case (PackedMatmul() as packed,):
            return ProjectionView(pointer(packed.view), address(linear.bias))
    return None
