"""A rank's attention heads in one layer, from the normalised input to its part of the output."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, silu

from mixfleet.executor.model.backends.stage import AttentionStep
from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.linear_attention import DeltaWeights
from mixfleet.executor.model.backends.torch.sparse_attention import SparseAttend
from mixfleet.executor.model.layers.mlp import Linear
from mixfleet.executor.model.layers.rope import Rotation
from mixfleet.planner.models.architecture import Indexer, LatentAttention, LinearAttention, Rope

INDEX_KEY_EPS = 1e-6  # of the norm of an indexer's keys, whatever the config says

Norm = Callable[[Tensor], Tensor]


@dataclass
class LayerContext:
    """What the layers of a step share."""

    attention: AttentionStep
    rotation: Rotation
    picks: Tensor | None  # of the latest indexer, which may be in an earlier stage


@dataclass(frozen=True, kw_only=True)
class GQAttention:
    layer: int
    heads: int
    kv_heads: int
    qkv: Linear
    qk_norm: HeadNorm | None
    out: Linear
    gates_last: Tensor | None = None  # where queries come with gates: the columns in that order

    def __call__(self, rows: Tensor, context: LayerContext) -> Tensor:
        qkv, gates, vectors = self.qkv(rows), None, self.heads + 2 * self.kv_heads
        if self.gates_last is None:
            qkv = qkv.view(len(rows), vectors, -1)
        else:
            ordered = qkv.index_select(1, self.gates_last).view(len(rows), vectors + self.heads, -1)
            qkv, gates = ordered.tensor_split([vectors], 1)
        attend, index = context.attention.paged(self.layer)
        mixed = attend.grouped(index, qkv, self.heads, context.rotation, self.qk_norm).flatten(1)
        return self.out(mixed if gates is None else mixed * gates.sigmoid().flatten(1))


@dataclass(frozen=True, kw_only=True)
class LightningIndexer:
    """Scores the earlier tokens with small heads of its own, to pick those that attention reads."""

    layer: int
    shape: Indexer
    queries: Linear  # from attention's query latent
    key_norm: tuple[Tensor, Tensor]  # a weight and a bias
    pool_bias: Tensor | None  # [pool, head_dim], in float32

    @property
    def inputs(self) -> int:
        """The width of what it takes: a key, any gates for pooling it, and each head's weight."""
        return self.shape.head_dim * (1 if self.pool_bias is None else 2) + self.shape.heads

    def __call__(
        self, inputs: Tensor, query_latent: Tensor, context: LayerContext, attend: SparseAttend
    ) -> Tensor:
        shape = self.shape
        keys, gates, weights = inputs.tensor_split((shape.head_dim, -shape.heads), 1)
        keys = layer_norm(keys, [shape.head_dim], *self.key_norm, INDEX_KEY_EPS)[:, None]
        queries = self.queries(query_latent).view(len(inputs), shape.heads, -1)
        rotation = context.rotation.paired(interleaved=shape.interleaved_rope)
        rotation.apply_(queries)
        rotation.apply_(keys)
        if self.pool_bias is not None:
            unpooled = torch.cat((keys, gates[:, None]), 2)
            keys = context.attention.pool_keys(self.layer, unpooled, self.pool_bias)
        return attend.pick(self.layer, queries, weights, keys)


@dataclass(frozen=True, kw_only=True)
class MLAttention:
    """Latent attention (MLA) in the latent's own space, so that no cached token is expanded."""

    layer: int
    shape: LatentAttention
    down: Linear  # to the queries or their latent, then the latent, then any indexer's inputs
    query_up: tuple[Norm, Linear] | None
    query_gain: float
    latent_norm: HeadNorm
    indexer: LightningIndexer | None
    to_keys: Tensor  # [heads, nope_dim, kv_rank]
    to_values: Tensor  # [heads, kv_rank, value_dim]
    out: Linear

    def __call__(self, rows: Tensor, context: LayerContext) -> Tensor:
        shape, heads, rank = self.shape, len(self.to_keys), self.shape.kv_rank
        down, width = self.down(rows), rank + shape.rope_dim
        end = down.shape[1] - (self.indexer.inputs if self.indexer else 0)
        queries, latent, indexer_inputs = down.tensor_split((end - width, end), 1)
        attend, index = context.attention.paged(self.layer)
        if self.query_up:
            norm, up = self.query_up
            query_latent = norm(queries)
            queries = up(query_latent)
        if isinstance(attend, SparseAttend):
            if self.indexer:
                context.picks = self.indexer(indexer_inputs, query_latent, context, attend)
            assert context.picks is not None
            attend.picks = context.picks

        plain, rotary = torch.unflatten(queries, 1, (heads, -1)).tensor_split([shape.nope_dim], 2)
        vectors = rows.new_empty(len(rows), heads + 1, width)
        absorbed = vectors[:, :heads, :rank].transpose(0, 1)
        absorbed.baddbmm_(plain.transpose(0, 1), self.to_keys, beta=0, alpha=self.query_gain)
        if shape.rope_dim:
            torch.mul(rotary, self.query_gain, out=vectors[:, :heads, rank:])
        vectors[:, heads] = latent
        mixed = attend.latent(index, vectors, context.rotation, self.latent_norm)
        mixed = mixed.view(len(rows), heads, width)[..., :rank]
        values = rows.new_empty(len(rows), heads, shape.value_dim)
        values.transpose(0, 1).baddbmm_(mixed.transpose(0, 1), self.to_values, beta=0)
        return self.out(values.flatten(1))


def latent_query_gain(shape: LatentAttention, rope: Rope) -> float:
    """The factor that corrects attention's scale from the latent's width to a head's, with YaRN."""
    sharpening = 1.0
    if overall := rope.scaling.get("mscale_all_dim"):
        sharpening += 0.1 * overall * math.log(max(rope.scaling["factor"], 1))
    widths = shape.cache_spec().width / (shape.nope_dim + shape.rope_dim)
    return sharpening**2 * math.sqrt(widths)


@dataclass(frozen=True, kw_only=True)
class DeltaAttention:
    """Linear attention: Gated DeltaNet, or Kimi delta attention (KDA), whose gates are low-rank."""

    layer: int
    shape: LinearAttention
    inputs: Linear  # with KDA, its last outputs are the latents of the decays and the output gates
    gates_up: tuple[Linear, Linear] | None
    order: Tensor  # of those columns: each key head's as `DeltaRule` takes them, then output gates
    weights: DeltaWeights
    norm: Norm
    out: Linear

    def __call__(self, rows: Tensor, context: LayerContext) -> Tensor:
        shape, columns = self.shape, self.inputs(rows)
        if self.gates_up:
            others, *latents = columns.tensor_split((-2 * shape.key_dim, -shape.key_dim), 1)
            gates = (up(each.contiguous()) for up, each in zip(self.gates_up, latents, strict=True))
            columns = torch.cat((others, *gates), 1)
        width = len(self.weights.decay_rate) * shape.value_dim
        inputs, gates_out = columns.index_select(1, self.order).tensor_split([-width], 1)
        by_key_head = torch.unflatten(inputs, 1, (len(self.weights.conv), -1))
        mixed = context.attention.recur(self.layer, by_key_head, self.weights)
        normed = self.norm(mixed.flatten(0, 1)).view(len(rows), width)
        return self.out(normed.mul_(gates_out.sigmoid() if self.gates_up else silu(gates_out)))


def no_heads(rows: Tensor, context: LayerContext) -> Tensor:
    """The part of a rank whose shard is too small for one key head of a linear layer."""
    return torch.zeros_like(rows)
