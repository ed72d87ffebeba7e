"""One rank's weights: which slices of the checkpoint it reads, and the blocks they make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.executor.model.backends.torch.matmul import DenseMatmul, EmbeddingTable
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.layers.mlp import (
    ExpertSource,
    GatedMlp,
    Linear,
    MoE,
    Router,
    columns,
    expert_columns,
)
from mixfleet.executor.model.layers.streams import HyperConnection
from mixfleet.executor.model.loader.attention import SelfAttention, load_attention
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.layer import LayerReader
from mixfleet.executor.model.loader.projections import ProjectionReader
from mixfleet.executor.model.loader.weight_index import layer_prefix, mtp_joiner_names
from mixfleet.executor.model.quantization.checkpoint_formats import Cut
from mixfleet.executor.model.quantization.formats import Floats
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.models.architecture import Architecture, Experts, Sinkhorn
from mixfleet.planner.plan.placement import Formats, Shard, Span, length

EMBEDDING = "model.embed_tokens"
SCALES = (".weight_scale", ".weight_scale_inv", ".scales")  # of a quantized matrix


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: Tensor
    self_attn: SelfAttention
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    mlp: GatedMlp | MoE
    mlp_output_norm: Tensor | None
    connections: tuple[HyperConnection, ...] = ()  # of attention, then of the MLP


@dataclass(frozen=True)
class Joiner:
    """Makes an MTP head's input, of a hidden state and the embedding of the token after it."""

    token_norm: Tensor
    hidden_norm: Tensor
    projection: Linear


@dataclass(frozen=True)
class Weights:
    layers: tuple[LayerWeights, ...]
    embedding: EmbeddingTable | None  # on the first stage
    final_norm: Tensor | None  # on the last stage, as is the head
    head: Linear | None
    joiner: Joiner | None = None  # of an MTP head


@dataclass(frozen=True)
class WeightLoader:
    """Reads one rank's shard of a checkpoint onto its device."""

    checkpoint: Checkpoint
    architecture: Architecture
    shard: Shard
    dtype: torch.dtype
    device: torch.device
    weights_format: str | None = None  # `dtype`, unless given
    operations: Operations | None = None  # the card's fastest, unless given

    def load(self, layers: Span, progress: Callable[[float], None]) -> Weights:
        """Load a span of layers, telling `progress` the share that is done."""
        model, reader = self.architecture, self.reader
        loaded = []
        for index in range(*layers):
            prefix = layer_prefix(model, index)
            loaded.append(_layer(LayerReader(reader, model.layers[index], index, prefix)))
            progress(len(loaded) / length(layers))
        final_norm = head = None
        if layers[1] == len(model.layers):
            final_norm = reader.gain("model.norm.weight", model.hidden)
            module, shape = EMBEDDING if model.tied else "lm_head", (model.vocab, model.hidden)
            cut = Cut(module, model.head[-1], shape, self.shard.vocab, (0, model.hidden))
            head = reader.linear(cut)
        return Weights(
            tuple(loaded), None if layers[0] else self._embedding(head), final_norm, head
        )

    def load_mtp_head(self, last_stage: Weights) -> Weights:
        """Load the multi-token head, which shares the model's embedding and output head."""
        model, reader, hidden = self.architecture, self.reader, self.architecture.hidden
        (layer,), names = model.mtp_layers, mtp_joiner_names(model)
        record = next(each for each in layer.tensors if each.name == "eh_proj.weight")
        if model.quantization and any(
            names["eh_proj"] + each in self.checkpoint for each in SCALES
        ):
            # Few quantizers touch it, so plans count it unquantized, and it is held so.
            record = replace(
                record, scheme=next(each.scheme for each in layer.tensors if each.scheme)
            )
        joined = Cut(names["eh_proj"], record, (hidden, 2 * hidden), (0, hidden), (0, 2 * hidden))
        matrix, held_as = Floats(reader.widened(joined)), reader.slice.formats.dtype
        projection = reader.operations.kernel(matrix, held_as, self.dtype)
        token_norm, hidden_norm, final_norm = (
            reader.gain(f"{names[name]}.weight", hidden)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        return Weights(
            (_layer(LayerReader(reader, layer, 0, layer_prefix(model, len(model.layers)))),),
            last_stage.embedding or self._embedding(last_stage.head),
            final_norm,
            last_stage.head,
            Joiner(token_norm, hidden_norm, Linear((projection,))),
        )

    @cached_property
    def reader(self) -> ProjectionReader:
        """The reader, which asks the planner's `ModelShard` for formats so that the two agree."""
        name = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        formats = Formats(dtype=name, weights=self.weights_format or name, kv=name)
        operations = self.operations or choose_operations(self.device, self.dtype)
        part = ModelShard(self.architecture, self.shard, formats)
        return ProjectionReader(self.checkpoint, part, self.device, operations)

    def _embedding(self, head: Linear | None) -> EmbeddingTable:
        model = self.architecture
        if model.tied and head:
            assert isinstance(head.kernels[0], EmbeddingTable)
            return head.kernels[0]
        shape, rows = (model.vocab, model.hidden), slice(*self.shard.vocab)
        return DenseMatmul(
            self.reader.keep(self.checkpoint.read(f"{EMBEDDING}.weight", shape, rows)).T
        )


def _layer(layer: LayerReader) -> LayerWeights:
    mlp, sandwich, sinkhorn = layer.layer.mlp, layer.model.sandwich_norms, layer.model.sinkhorn
    connections: tuple[HyperConnection, ...] = ()
    if sinkhorn and layer.has("attn_hc.fn"):
        connections = (
            _connection(layer, "hc_attn", sinkhorn),
            _connection(layer, "hc_ffn", sinkhorn),
        )
    return LayerWeights(
        attention_norm=layer.gain("input_layernorm"),
        self_attn=load_attention(layer),
        attention_output_norm=layer.gain("post_self_attn_layernorm") if sandwich else None,
        mlp_norm=layer.gain("post_attention_layernorm"),
        mlp=_moe(layer, mlp) if isinstance(mlp, Experts) else _gated(layer, "mlp", layer.shard.mlp),
        mlp_output_norm=layer.gain("post_mlp_layernorm") if sandwich else None,
        connections=connections,
    )


def _connection(layer: LayerReader, name: str, sinkhorn: Sinkhorn) -> HyperConnection:
    model, streams = layer.model, layer.model.residual_streams
    counts = streams, streams, streams**2  # of the logits that share each gain
    gains = [gain.expand(n) for gain, n in zip(layer.read(f"{name}_scale", 3), counts, strict=True)]
    return HyperConnection(
        layer.read(f"{name}_fn", sum(counts), streams * model.hidden),
        torch.cat(gains),
        layer.read(f"{name}_base", sum(counts)),
        sinkhorn,
        model.norm_eps,
    )


def _moe(layer: LayerReader, shape: Experts) -> MoE:
    model, reader = layer.model, layer.reader
    pick_bias = None
    if shape.routing.scoring == "sigmoid":
        pick_bias = layer.read("mlp.gate.e_score_correction_bias", shape.count)
    router = reader.checkpoint.read(layer.path("mlp.gate.weight"), (shape.count, model.hidden))
    spans = expert_columns(model, layer.shard, shape)
    source = ExpertSource(
        [*map(length, spans)], lambda index: _gated(layer, "mlp.experts.*", spans[index], index)
    )
    shared = shared_gate = None
    if length(span := columns(model, layer.shard, shape.shared_width)):
        gated = layer.has("mlp.shared_expert_gate.weight")
        shared = _gated(layer, "mlp.shared_expert" if gated else "mlp.shared_experts", span)
        shared_gate = layer.linear(layer.cut("mlp.shared_expert_gate")) if gated else None
    return MoE(
        route=reader.operations.route(Router(shape, reader.keep(router), pick_bias)),
        experts=reader.operations.experts(source, model.hidden),
        shared=shared,
        shared_gate=shared_gate,
    )


def _gated(layer: LayerReader, module: str, span: Span, expert: int = 0) -> GatedMlp:
    cuts = (layer.cut(f"{module}.{name}_proj", span, None, expert) for name in ("gate", "up"))
    gate_up, down = layer.linear(*cuts), layer.partial(f"{module}.down_proj", span, expert)
    return GatedMlp(gate_up, down, layer.reader.operations.gate, layer.model.swiglu_limit)
