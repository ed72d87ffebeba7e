"""Loads a rank's heads of each kind of attention."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.linear_attention import DeltaWeights
from mixfleet.executor.model.layers.attention import (
    DeltaAttention,
    GQAttention,
    LayerContext,
    LightningIndexer,
    MLAttention,
    latent_query_gain,
    no_heads,
)
from mixfleet.executor.model.loader.layer import LayerReader, times
from mixfleet.executor.model.quantization.checkpoint_formats import Cut
from mixfleet.planner.models.architecture import (
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
)
from mixfleet.planner.models.sharding import key_heads_of
from mixfleet.planner.plan.placement import Span, length

SelfAttention = Callable[[Tensor, LayerContext], Tensor]


def load_attention(layer: LayerReader) -> SelfAttention:
    match shape := layer.layer.attention:
        case GroupedAttention():
            return _grouped(layer, shape)
        case LatentAttention():
            return _latent(layer, shape)
        case LinearAttention():
            key_heads = key_heads_of(layer.model, layer.shard)
            load = _kda if shape.rule == "kda" else _gated_delta
            return load(layer, shape, key_heads) if length(key_heads) else no_heads
    raise ValueError(f"the native engine has no {shape.kind} attention")


def _grouped(layer: LayerReader, shape: GroupedAttention) -> GQAttention:
    heads, kv_heads, width = layer.shard.heads, layer.shard.kv_heads, shape.head_dim
    qk_norm = gates_last = None
    if shape.qk_norm:
        gains = [
            layer.gain(f"self_attn.{name}", width).expand(length(span), -1)
            for name, span in {"q_norm": heads, "k_norm": kv_heads}.items()
        ]
        qk_norm = HeadNorm(torch.cat(gains), layer.model.norm_eps)
    qkv = [
        layer.cut("self_attn.q_proj", times(heads, 2 * width if shape.gated else width)),
        *(layer.cut(f"self_attn.{name}_proj", times(kv_heads, width)) for name in "kv"),
    ]
    if shape.gated:
        both, *others = _columns(qkv)
        queries, gates = both.view(-1, 2, width).unbind(1)
        gates_last = torch.cat((queries.flatten(), *others, gates.flatten())).to(
            layer.reader.device
        )
    return GQAttention(
        layer=layer.index,
        heads=length(heads),
        kv_heads=length(kv_heads),
        qkv=layer.linear(*qkv),
        qk_norm=qk_norm,
        out=layer.partial("self_attn.o_proj", times(heads, width)),
        gates_last=gates_last,
    )


def _latent(layer: LayerReader, shape: LatentAttention) -> MLAttention:
    heads, query_up, indexer = layer.shard.heads, None, None
    queries = times(heads, shape.nope_dim + shape.rope_dim)
    if layer.has("self_attn.q_proj.weight"):
        down = [layer.cut("self_attn.q_proj", queries)]
    else:
        down = [layer.cut("self_attn.q_a_proj")]
        gain = layer.gain("self_attn.q_a_layernorm", length(down[0].outputs))
        up = layer.linear(layer.cut("self_attn.q_b_proj", queries))
        query_up = layer.norm(gain, shape.norm_eps), up
    down.append(layer.cut("self_attn.kv_a_proj_with_mqa"))
    if shape.indexer and not shape.indexer.shared:
        indexer = _indexer(layer, shape.indexer)
        gates = [] if indexer.pool_bias is None else ["index_kpool_compress_gate"]
        down += [layer.cut(f"self_attn.indexer.{name}") for name in ("wk", *gates, "weights_proj")]
    expanded = layer.cut("self_attn.kv_b_proj", times(heads, shape.nope_dim + shape.value_dim))
    by_head = torch.unflatten(layer.reader.widened(expanded), 0, (length(heads), -1))
    return MLAttention(
        layer=layer.index,
        shape=shape,
        down=layer.linear(*down),
        query_up=query_up,
        query_gain=latent_query_gain(shape, layer.model.rope),
        latent_norm=HeadNorm(layer.gain("self_attn.kv_a_layernorm", shape.kv_rank), shape.norm_eps),
        indexer=indexer,
        to_keys=by_head[:, : shape.nope_dim],
        to_values=by_head[:, shape.nope_dim :].mT,
        out=layer.partial("self_attn.o_proj", times(heads, shape.value_dim)),
    )


def _indexer(layer: LayerReader, shape: Indexer) -> LightningIndexer:
    weight, bias = (
        layer.reader.vector(layer.path(f"self_attn.indexer.k_norm.{name}"), shape.head_dim)
        for name in ("weight", "bias")
    )
    pool_bias = None
    if shape.pool > 1:
        name = "self_attn.indexer.index_kpool_compress_ape"
        pool_bias = layer.read(name, shape.pool, shape.head_dim)
    return LightningIndexer(
        layer=layer.index,
        shape=shape,
        queries=layer.linear(layer.cut("self_attn.indexer.wq_b")),
        key_norm=(weight, bias),
        pool_bias=pool_bias,
    )


def _gated_delta(layer: LayerReader, shape: LinearAttention, key_heads: Span) -> DeltaAttention:
    count, group = length(key_heads), shape.heads // shape.key_heads
    keys, values = shape.key_dim, group * shape.value_dim  # of each key head
    channels = [
        (start + key_heads[0] * width, start + key_heads[1] * width)
        for start, width in (
            (0, keys),
            (shape.key_heads * keys, keys),
            (2 * shape.key_heads * keys, values),
        )
    ]
    if layer.has("linear_attn.in_proj_qkvz.weight"):  # these go key head by key head
        cuts = [
            layer.cut("linear_attn.in_proj_qkvz", times(key_heads, 2 * (keys + values))),
            layer.cut("linear_attn.in_proj_ba", times(key_heads, 2 * group)),
        ]
        qkvz, ba = (columns.view(count, -1) for columns in _columns(cuts))
        parts = [qkvz[:, :-values], ba, qkvz[:, -values:]]
    else:
        cuts = [layer.cut("linear_attn.in_proj_qkv", span) for span in channels]
        cuts.append(layer.cut("linear_attn.in_proj_z", times(key_heads, values)))
        cuts += [layer.cut(f"linear_attn.in_proj_{name}", times(key_heads, group)) for name in "ba"]
        *qkv, z, b, a = _columns(cuts)
        parts = [*qkv, b, a, z]
    whole = shape.key_heads * (2 * keys + values), 1, shape.conv_kernel
    conv = layer.read("linear_attn.conv1d.weight", *whole)
    gain = layer.reader.vector(layer.path("linear_attn.norm.weight"), shape.value_dim)
    return DeltaAttention(
        layer=layer.index,
        shape=shape,
        inputs=layer.linear(*cuts),
        gates_up=None,
        order=_by_key_head(parts, count).to(layer.reader.device),
        weights=_delta_weights(
            layer, "linear_attn", shape, key_heads, [conv[slice(*span)] for span in channels]
        ),
        norm=layer.norm(gain, layer.model.norm_eps),
        out=layer.partial("linear_attn.out_proj", times(key_heads, values)),
    )


def _kda(layer: LayerReader, shape: LinearAttention, heads: Span) -> DeltaAttention:
    span = times(heads, shape.key_dim)
    cuts = [layer.cut(f"self_attn.{name}_proj", span) for name in "qkv"]
    cuts.append(layer.cut("self_attn.b_proj", heads))
    ups = [layer.cut(f"self_attn.{gate}_b_proj", span) for gate in "fg"]
    whole = shape.heads * shape.key_dim, 1, shape.conv_kernel
    convs = [layer.read(f"self_attn.{name}_conv1d.weight", *whole)[slice(*span)] for name in "qkv"]
    return DeltaAttention(
        layer=layer.index,
        shape=shape,
        inputs=layer.linear(*cuts, *(layer.cut(f"self_attn.{gate}_a_proj") for gate in "fg")),
        gates_up=(layer.linear(ups[0]), layer.linear(ups[1])),
        order=_by_key_head(_columns(cuts + ups), length(heads)).to(layer.reader.device),
        weights=_delta_weights(layer, "self_attn", shape, heads, convs),
        norm=layer.norm(layer.gain("self_attn.o_norm", shape.value_dim), layer.model.norm_eps),
        out=layer.partial("self_attn.o_proj", span),
    )


def _delta_weights(
    layer: LayerReader,
    module: str,
    shape: LinearAttention,
    key_heads: Span,
    convs: Sequence[Tensor],
) -> DeltaWeights:
    heads = slice(*times(key_heads, shape.heads // shape.key_heads))
    by_head = [each.view(length(key_heads), -1, shape.conv_kernel) for each in convs]
    bias = layer.read(f"{module}.dt_bias", shape.heads * shape.decays).view(shape.heads, -1)
    return DeltaWeights(
        layer.reader.keep(torch.cat(by_head, 1)),
        layer.read(f"{module}.A_log", shape.heads)[heads].exp(),
        bias[heads].clone(),
    )


def _columns(cuts: Sequence[Cut]) -> list[Tensor]:
    """The numbers of each cut's outputs, when the cuts lie side by side."""
    widths = [length(cut.outputs) for cut in cuts]
    return list(torch.split(torch.arange(sum(widths), dtype=torch.int32), widths))


def _by_key_head(parts: Sequence[Tensor], key_heads: int) -> Tensor:
    """Order columns key head by key head. The last part, of output gates, follows them all."""
    *inputs, gates = (part.reshape(key_heads, -1) for part in parts)
    return torch.cat((torch.cat(inputs, 1).flatten(), gates.flatten()))
