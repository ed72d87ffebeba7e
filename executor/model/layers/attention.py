"""A rank's attention heads in one layer, from the normalised input to its part of the output."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.attention import Attend, HeadNorm
from mixfleet.executor.model.backends.torch.matmul import tile_values
from mixfleet.executor.model.layers.mlp import Linear
from mixfleet.executor.model.layers.rope import Rotation
from mixfleet.executor.model.quantization.formats import Floats, Matrix, bands, rms_norm
from mixfleet.planner.models.architecture import LatentAttention, Rope

LATENT_NORM_EPS = 1e-6  # in transformers, whatever the config says


@dataclass(frozen=True, kw_only=True)
class GQAttention:
    heads: int
    kv_heads: int
    qkv: Linear
    qk_norm: HeadNorm | None
    out: Linear

    def __call__(self, rows: Tensor, rotation: Rotation, attend: Attend, layer: int) -> Tensor:
        qkv = self.qkv(rows).view(len(rows), self.heads + 2 * self.kv_heads, -1)
        return self.out(attend.grouped(layer, qkv, self.heads, rotation, self.qk_norm))


@dataclass(frozen=True)
class LowRank:
    down: Linear
    norm: Tensor
    up: Linear

    def __call__(self, rows: Tensor) -> Tensor:
        return self.up(rms_norm(self.down(rows), self.norm, LATENT_NORM_EPS))


@dataclass(frozen=True, kw_only=True)
class MLAttention:
    """Latent attention (MLA) in the latent's own space, so that no cached token is expanded."""

    shape: LatentAttention
    heads: int
    query: Linear | LowRank
    query_gain: float
    latent: Linear
    latent_norm: Tensor
    expansion: Matrix  # from the latent to each head's key, then its value
    out: Linear

    def __call__(self, rows: Tensor, rotation: Rotation, attend: Attend, layer: int) -> Tensor:
        rank, key_dim = self.shape.kv_rank, self.shape.nope_dim
        latent = self.latent(rows)[:, None]
        latent[..., :rank] = rms_norm(latent[..., :rank], self.latent_norm, LATENT_NORM_EPS)
        rotation.apply_(latent[..., rank:])
        mixed = attend(layer, self._queries(rows, rotation), latent).view(len(rows), self.heads, -1)
        values = rows.new_empty(len(rows), self.heads, self.shape.value_dim)
        for heads in self._head_bands(rows):
            to_values = self._expansion(heads, rows.dtype)[:, key_dim:]
            values[:, heads] = torch.einsum("rhl,hvl->rhv", mixed[:, heads, :rank], to_values)
        return self.out(values.flatten(1))

    def _queries(self, rows: Tensor, rotation: Rotation) -> Tensor:
        rank, key_dim = self.shape.kv_rank, self.shape.nope_dim
        plain = self.query(rows).view(len(rows), self.heads, -1).mul_(self.query_gain)
        rotation.apply_(plain[..., key_dim:])
        queries = rows.new_empty(len(rows), self.heads, rank + self.shape.rope_dim)
        queries[..., rank:] = plain[..., key_dim:]
        for heads in self._head_bands(rows):
            to_keys = self._expansion(heads, rows.dtype)[:, :key_dim]
            queries[:, heads, :rank] = torch.einsum(
                "rhk,hkl->rhl", plain[:, heads, :key_dim], to_keys
            )
        return queries

    def _head_bands(self, rows: Tensor) -> list[slice]:
        """Group the heads so that a group's result, and any dequantized weights, fit a tile."""
        ready = isinstance(self.expansion, Floats) and self.expansion.weight.dtype == rows.dtype
        each = len(rows) + (0 if ready else self.shape.nope_dim + self.shape.value_dim)
        return bands(self.heads, tile_values(rows.device) // (each * self.shape.kv_rank))

    def _expansion(self, heads: slice, dtype: torch.dtype) -> Tensor:
        each = self.shape.nope_dim + self.shape.value_dim
        band = self.expansion.band(slice(heads.start * each, heads.stop * each), dtype)
        return torch.unflatten(band, 0, (-1, each))


def latent_query_gain(shape: LatentAttention, rope: Rope) -> float:
    """The factor that corrects attention's scale from the latent's width to a head's, with YaRN."""
    sharpening = 1.0
    if overall := rope.scaling.get("mscale_all_dim"):
        sharpening += 0.1 * overall * math.log(max(rope.scaling["factor"], 1))
    widths = shape.cache_spec().width / (shape.nope_dim + shape.rope_dim)
    return sharpening**2 * math.sqrt(widths)
