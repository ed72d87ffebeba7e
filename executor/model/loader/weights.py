"""One rank's weights: which slices of the checkpoint it reads, and the blocks they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.matmul import DenseMatmul, EmbeddingTable
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.layers.attention import (
    GQAttention,
    LowRank,
    MLAttention,
    latent_query_gain,
)
from mixfleet.executor.model.layers.mlp import (
    ExpertSource,
    GatedMlp,
    Linear,
    MoE,
    Router,
    columns,
    expert_columns,
)
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.projections import ProjectionReader
from mixfleet.executor.model.quantization.checkpoint_formats import Cut
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.models.architecture import (
    Architecture,
    Experts,
    GroupedAttention,
    LatentAttention,
)
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.families import FAMILIES
from mixfleet.planner.plan.placement import Formats, Shard, Span, length

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: Tensor
    self_attn: GQAttention | MLAttention
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    mlp: GatedMlp | MoE
    mlp_output_norm: Tensor | None


@dataclass(frozen=True)
class Weights:
    layers: tuple[LayerWeights, ...]
    embedding: EmbeddingTable | None  # on the first stage
    final_norm: Tensor | None  # on the last stage, as is the head
    head: Linear | None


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
        model, rows, reader = self.architecture, self.shard.vocab, self.reader
        loaded = []
        for index in range(*layers):
            loaded.append(_LayerLoader(reader, model, self.shard, index).load())
            progress(len(loaded) / length(layers))
        shape = (model.vocab, model.hidden)
        embedding: EmbeddingTable | None = None
        final_norm = head = None
        if layers[1] == len(model.layers):
            final_norm = reader.vector("model.norm.weight", model.hidden)
            module = EMBEDDING if model.tied else "lm_head"
            head = reader.linear(Cut(module, model.head[-1], shape, rows, (0, model.hidden)))
        if layers[0] == 0 and model.tied and head:
            assert isinstance(head.kernels[0], EmbeddingTable)
            embedding = head.kernels[0]
        elif layers[0] == 0:
            table = self.checkpoint.read(f"{EMBEDDING}.weight", shape, slice(*rows))
            embedding = DenseMatmul(reader.keep(table).T)
        return Weights(tuple(loaded), embedding, final_norm, head)

    @cached_property
    def reader(self) -> ProjectionReader:
        """The reader, which asks the planner's `ModelShard` for formats so that the two agree."""
        name = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        formats = Formats(dtype=name, weights=self.weights_format or name, kv=name)
        operations = self.operations or choose_operations(self.device, self.dtype)
        part = ModelShard(self.architecture, self.shard, formats)
        return ProjectionReader(self.checkpoint, part, self.device, operations)


@dataclass(frozen=True)
class _LayerLoader:
    """Loads one layer. Modules go by their usual names; only `_path` knows the family's own."""

    reader: ProjectionReader
    model: Architecture
    shard: Shard
    index: int

    def load(self) -> LayerWeights:
        layer, sandwich = self.model.layers[self.index], self.model.sandwich_norms
        shape, mlp = layer.attention, layer.mlp
        assert isinstance(shape, GroupedAttention | LatentAttention)
        return LayerWeights(
            attention_norm=self._norm("input_layernorm"),
            self_attn=self._gqa(shape) if isinstance(shape, GroupedAttention) else self._mla(shape),
            attention_output_norm=self._norm("post_self_attn_layernorm") if sandwich else None,
            mlp_norm=self._norm("post_attention_layernorm"),
            mlp=self._moe(mlp) if isinstance(mlp, Experts) else self._gated("mlp", self.shard.mlp),
            mlp_output_norm=self._norm("post_mlp_layernorm") if sandwich else None,
        )

    def _gqa(self, shape: GroupedAttention) -> GQAttention:
        heads, kv_heads = self.shard.heads, self.shard.kv_heads
        qk_norm = None
        if shape.qk_norm:
            weight = torch.cat(
                [
                    self._norm(f"self_attn.{name}", shape.head_dim).expand(length(span), -1)
                    for name, span in {"q_norm": heads, "k_norm": kv_heads}.items()
                ]
            )
            qk_norm = HeadNorm(weight, self.model.norm_eps)
        qkv = [
            self._cut(f"self_attn.{name}", outputs=_times(span, shape.head_dim))
            for name, span in {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}.items()
        ]
        return GQAttention(
            heads=length(heads),
            kv_heads=length(kv_heads),
            qkv=self._linear(qkv),
            qk_norm=qk_norm,
            out=self._partial("self_attn.o_proj", _times(heads, shape.head_dim)),
        )

    def _mla(self, shape: LatentAttention) -> MLAttention:
        heads = self.shard.heads
        queries = _times(heads, shape.nope_dim + shape.rope_dim)
        query: Linear | LowRank
        if self._has("self_attn.q_proj.weight"):
            query = self._linear([self._cut("self_attn.q_proj", outputs=queries)])
        else:
            down = self._cut("self_attn.q_a_proj")
            query = LowRank(
                self._linear([down]),
                self._norm("self_attn.q_a_layernorm", length(down.outputs)),
                self._linear([self._cut("self_attn.q_b_proj", outputs=queries)]),
            )
        expanded = _times(heads, shape.nope_dim + shape.value_dim)
        return MLAttention(
            shape=shape,
            heads=length(heads),
            query=query,
            query_gain=latent_query_gain(shape, self.model.rope),
            latent=self._linear([self._cut("self_attn.kv_a_proj_with_mqa")]),
            latent_norm=self._norm("self_attn.kv_a_layernorm", shape.kv_rank),
            expansion=self.reader.matrix(self._cut("self_attn.kv_b_proj", outputs=expanded)),
            out=self._partial("self_attn.o_proj", _times(heads, shape.value_dim)),
        )

    def _moe(self, shape: Experts) -> MoE:
        read, gate = self.reader.checkpoint.read, self._path("mlp.gate")
        pick_bias = None
        if shape.routing.scoring == "sigmoid":
            stored = read(f"{gate}.e_score_correction_bias", (shape.count,))
            pick_bias = stored.to(self.reader.device, torch.float32, copy=True)
        spans = expert_columns(self.model, self.shard, shape)
        source = ExpertSource(
            [*map(length, spans)], lambda index: self._gated("mlp.experts.*", spans[index], index)
        )
        shared = columns(self.model, self.shard, shape.shared_width)
        weight = self.reader.keep(read(f"{gate}.weight", (shape.count, self.model.hidden)))
        return MoE(
            route=self.reader.operations.route(Router(shape, weight, pick_bias)),
            experts=self.reader.operations.experts(source, self.model.hidden),
            shared=self._gated("mlp.shared_experts", shared) if length(shared) else None,
        )

    def _gated(self, module: str, span: Span, expert: int = 0) -> GatedMlp:
        gate_up = self._linear(
            [self._cut(f"{module}.{name}_proj", span, None, expert) for name in ("gate", "up")]
        )
        down = self._partial(f"{module}.down_proj", span, expert)
        return GatedMlp(gate_up, down, self.reader.operations.gate)

    def _linear(self, cuts: Sequence[Cut]) -> Linear:
        return self.reader.linear(*cuts, biased=self._is_biased(cuts[0]))

    def _partial(self, module: str, inputs: Span, expert: int = 0) -> Linear:
        """Load a row-parallel matrix. The ranks' results are summed, so only one has the bias."""
        cut = self._cut(module, None, inputs, expert)
        return self.reader.linear(cut, biased=self._is_biased(cut) and inputs[0] == 0)

    def _cut(
        self, module: str, outputs: Span | None = None, inputs: Span | None = None, expert: int = 0
    ) -> Cut:
        name = FAMILIES[self.model.family].renamed(f"{module}.weight")
        record, *fused = (t for t in self.model.layers[self.index].tensors if t.name == name)
        assert record.shape
        height, width = record.shape
        first, last = outputs or (0, height)
        # A checkpoint that fuses gate and up has up second.
        below = height if fused and module.endswith("up_proj") else 0
        return Cut(
            self._path(module).replace("*", str(expert)),
            record,
            (height * (1 + len(fused)), width),
            (below + first, below + last),
            inputs or (0, width),
        )

    def _is_biased(self, cut: Cut) -> bool:
        return self._has(f"{module_name(cut.record)}.bias")

    def _has(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.model.layers[self.index].tensors)

    def _norm(self, module: str, size: int | None = None) -> Tensor:
        return self.reader.vector(f"{self._path(module)}.weight", size or self.model.hidden)

    def _path(self, module: str) -> str:
        return f"model.layers.{self.index}.{FAMILIES[self.model.family].renamed(module)}"


def _times(span: Span, width: int) -> Span:
    return span[0] * width, span[1] * width
