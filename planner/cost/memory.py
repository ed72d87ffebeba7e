"""The memory that one rank needs: weights, KV cache and workspace."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from typing import TYPE_CHECKING

from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.cost.amounts import Amount, minimum
from mixfleet.planner.engines.capabilities import EngineCapabilities
from mixfleet.planner.engines.native_kernels import runs_triton
from mixfleet.planner.models.architecture import (
    Architecture,
    DenseMlp,
    Experts,
    LatentAttention,
    Layer,
    LinearAttention,
    Split,
    TensorSpec,
)
from mixfleet.planner.models.formats import BYTES_PER_VALUE, FLOAT_FORMATS, weight_bytes_per_value
from mixfleet.planner.models.sharding import key_heads_of
from mixfleet.planner.plan.placement import Formats, Limits, Memory, Shard, Span, length

if TYPE_CHECKING:  # the decoder uses this module where there is no YAML reader
    from mixfleet.hardware_profiles.engines import EngineProfile

ATTENTION_WORKSPACE_BYTES = 64 * 2**20
# What the native engine's CUDA graphs may take. vLLM's logs show 0.38 GiB and 17 MiB for each layer
# of an 8B model, for over twice as many sizes of step.
GRAPH_BYTES, GRAPH_LAYER_BYTES = 384 * 2**20, 8 * 2**20
_MULTICAST_CAPABILITY = 9.0
# What MXFP4 expert kernels round a rank's width and the hidden size up to.
_EXPERT_TILE = (128, 256)
# What vLLM's 16-bit expert kernels round a rank's width up to, by major compute capability.
_FLOAT_EXPERT_MULTIPLES = {9: 32, 10: 128}


@dataclass(frozen=True)
class ModelShard:
    """One rank's shard of a model, in its stage's formats."""

    architecture: Architecture
    shard: Shard
    formats: Formats

    @cached_property
    def shares(self) -> dict[Split, float]:
        model, shard = self.architecture, self.shard
        heads, key_heads = length(shard.heads) / model.heads, model.linear_key_heads
        return {
            "heads": heads,
            "key_heads": length(key_heads_of(model, shard)) / key_heads if key_heads else heads,
            "kv_heads": length(shard.kv_heads) / model.kv_heads,
            "mlp": length(shard.mlp) / model.mlp_width,
            "vocab": length(shard.vocab) / model.vocab,
            "none": 1.0,
        }

    def format_of(self, tensor: TensorSpec) -> str:
        """The format that a tensor is held in. Only the projections of a layer get quantized.

        Beside narrow weights a float32 head would be most of what a step reads, so one that is
        published in bf16 stays so, at no loss.
        """
        weights, dtype = self.formats.weights, self.formats.dtype
        is_head = tensor.block == "head" and tensor.shape and not tensor.quantized
        if is_head and dtype == "fp32" != weights and self.architecture.dtype == "bf16":
            return "bf16"
        if weights == self.architecture.quantization:
            return tensor.quantized or dtype
        is_router = tensor.block == "mlp" and tensor.split == "none"
        sensitive = is_router or tensor.block in ("embedding", "head") or not tensor.shape
        return dtype if sensitive else weights

    def weights_bytes(self, tensors: Iterable[TensorSpec]) -> float:
        held = (tensor for tensor in tensors if self.shares[tensor.split])
        return sum(self._whole_bytes(tensor) * self.shares[tensor.split] for tensor in held)

    def _whole_bytes(self, tensor: TensorSpec) -> float:
        held_as = self.format_of(tensor)
        padded = self.architecture.packing == "mxfp4" and held_as == tensor.quantized
        padding = self._expert_padding if padded and tensor.block == "experts" else 1
        if held_as not in FLOAT_FORMATS and held_as == tensor.quantized:
            repeated_bytes = tensor.uncut_bytes * (1 / self.shares[tensor.split] - 1)
            return tensor.quantized_bytes * padding + repeated_bytes
        inputs = tensor.shape[1] if tensor.shape else self.architecture.hidden
        return tensor.parameters * weight_bytes_per_value(held_as, inputs) * padding

    @cached_property
    def _expert_padding(self) -> float:
        model = self.architecture
        width = next(layer.mlp.width for layer in model.layers if isinstance(layer.mlp, Experts))
        sides = (round(width * self.shares["mlp"]) or 1, model.hidden)
        return prod(ceil(n / tile) * tile / n for n, tile in zip(sides, _EXPERT_TILE, strict=True))

    def ends_bytes(self, *, first: bool, last: bool) -> float:
        """The bytes of the embedding and the head. A stage with both holds a tied matrix once."""
        return self.weights_bytes(self.architecture.end_tensors(first=first, last=last))

    def kv_bytes_per_token(self, layer: Layer) -> float:
        """A token's bytes in a layer that keeps it. `kv_pool.py` has what an engine allocates."""
        cache = layer.cache_spec()
        return cache.bytes_per_token(self.formats.kv, self.kv_share(cache.kv_heads))

    def kv_share(self, kv_heads: int) -> float:
        """The share that it holds of a layer with so many KV heads. A head is never cut."""
        if not kv_heads:
            return 0.0
        first, last = (cut * kv_heads / self.architecture.kv_heads for cut in self.shard.kv_heads)
        return (ceil(last) - int(first)) / kv_heads

    def state_bytes_per_sequence(self, layer: Layer) -> float:
        return layer.cache_spec().bytes_per_sequence(self.shares["key_heads"])

    def activation_bytes_per_token(self, layer: Layer) -> float:
        """A token's peak bytes, in the MLP: gate, up, their product and the residual stream."""
        model, mlp = self.architecture, layer.mlp
        if isinstance(mlp, DenseMlp):
            inner = 3.0 * mlp.width
        else:
            inner = mlp.active * (3 * mlp.width + (mlp.latent or model.hidden))
            inner += 3 * mlp.shared_width
        values = (3 + model.residual_streams) * model.hidden + inner * self.shares["mlp"]
        return values * BYTES_PER_VALUE[self.formats.dtype]


@dataclass(frozen=True)
class RankMemory:
    """The memory that a slice takes on a card, under one engine."""

    slice: ModelShard
    engine: "EngineProfile"
    card: CardType
    free_bytes: int

    @property
    def usable_bytes(self) -> int:
        return int(self.free_bytes * self.engine.memory.utilization)

    @cached_property
    def _capabilities(self) -> EngineCapabilities:
        from mixfleet.planner.engines.registry import capabilities_of  # which needs pydantic

        return capabilities_of(self.engine)

    @property
    def _kinds(self) -> tuple[Layer, ...]:
        return self.slice.architecture.distinct_layers

    @property
    def _runtime_bytes(self) -> int:
        card, rules = self.card, self.engine.memory
        if card.device == "cpu":
            return 0
        if self.slice.shares["heads"] == 1:
            return rules.runtime_bytes
        switched = bool(card.nvlink_bytes_s) and not card.nvlink_pairs_only
        held_bytes = rules.runtime_bytes + rules.collective_bytes
        multicast = switched and (card.compute_capability or 0) >= _MULTICAST_CAPABILITY
        return held_bytes + rules.multicast_bytes if multicast else held_bytes

    @property
    def _holds_graphs(self) -> bool:
        return self.engine.memory.holds_graphs and runs_triton(self.card)

    @property
    def layer_workspace_bytes(self) -> int:
        """What each of its layers adds to `workspace_bytes`."""
        return GRAPH_LAYER_BYTES if self._holds_graphs else 0

    def links_bytes(self, neighbours: int) -> int:
        """Only a stage's leader is linked to the stages before and after."""
        linked = self.card.device != "cpu" and self.slice.shard.heads[0] == 0
        return neighbours * self.engine.memory.link_bytes if linked else 0

    @property
    def _checkpoint_bytes(self) -> float:
        """A sequence's room for one layer's recurrent state, on its way to vLLM's prefix cache."""
        if not self.engine.memory.pads_layer_groups or self.card.device == "cpu":
            return 0.0
        return max(map(self.slice.state_bytes_per_sequence, self._kinds))

    @property
    def _activation_bytes_per_token(self) -> float:
        """The peak over its layers: in an MLP, or in attention that keeps wide rows."""
        part, engine = self.slice, self._capabilities
        model, values = part.architecture, [0.0]
        for layer in self._kinds:
            match layer.attention:
                case LatentAttention(heads=heads) as shape if engine.absorbs_latent_prefill:
                    each = 2 * layer.cache_spec().width + shape.nope_dim + shape.value_dim
                    values.append(heads * each * part.shares["heads"])
                case LinearAttention(heads=heads) as shape if engine.scans_token_by_token:
                    # As projected, reordered, joined to the ring, and convolved.
                    each = layer.cache_spec().recent_values + heads * shape.value_dim
                    values.append(4 * each * part.shares["key_heads"])
        attention = max(values) + (1 + model.residual_streams) * model.hidden
        mlp_bytes = max(map(part.activation_bytes_per_token, self._kinds))
        return max(mlp_bytes, attention * BYTES_PER_VALUE[part.formats.dtype])

    def layer_weights_bytes(self, layer: Layer) -> float:
        """A layer's weights on this card, with what its engine pads 16-bit experts by."""
        part, held_bytes = self.slice, self.slice.weights_bytes(layer.tensors)
        if self._capabilities.absorbs_latent_prefill:  # by unquantized weights
            for tensor in (each for each in layer.tensors if "kv_b_proj" in each.name):
                values = tensor.parameters * part.shares[tensor.split]
                widened_bytes = values * BYTES_PER_VALUE[part.formats.dtype]
                held_bytes += widened_bytes - part.weights_bytes([tensor])
        multiple = _FLOAT_EXPERT_MULTIPLES.get(int(self.card.compute_capability or 0))
        if not (
            multiple and self.engine.memory.pads_layer_groups and isinstance(layer.mlp, Experts)
        ):
            return held_bytes
        floats = (
            tensor
            for tensor in layer.tensors
            if tensor.block == "experts" and part.format_of(tensor) in FLOAT_FORMATS
        )
        width = round(layer.mlp.width * part.shares["mlp"]) or 1
        return held_bytes + part.weights_bytes(floats) * (-width % multiple) / width

    def standing_bytes(self, sequences: Amount, max_context: int) -> Amount:
        """The part of its workspace that it holds between steps too."""
        held_bytes = self._runtime_bytes + sequences * self._checkpoint_bytes
        if self._holds_graphs:
            held_bytes += GRAPH_BYTES
        if not self.engine.memory.gathers_context:
            return held_bytes
        gathered = max_context * max(map(self.slice.kv_bytes_per_token, self._kinds))
        return held_bytes + ATTENTION_WORKSPACE_BYTES + gathered

    def workspace_bytes(
        self, batch_tokens: Amount, sequences: Amount, max_context: int, *, first: bool, last: bool
    ) -> Amount:
        """The memory beside weights and KV, at the peak of the largest step the limits allow."""
        fixed = self.standing_bytes(sequences, max_context) + self.links_bytes(2 - first - last)
        activations = batch_tokens * self._activation_bytes_per_token
        row_bytes = self.slice.architecture.vocab * 4 * self.engine.memory.logit_copies
        logits = minimum(sequences, batch_tokens) * row_bytes
        return fixed + activations + logits if last else fixed + activations

    def account(self, layers: Span, limits: Limits, kv_bytes: float) -> Memory:
        """The rank's memory for these layers, limits and cache, as the plan records it."""
        model = self.slice.architecture
        first, last = layers[0] == 0, layers[1] == len(model.layers)
        weights = sum(map(self.layer_weights_bytes, model.layers[slice(*layers)]))
        weights += self.slice.ends_bytes(first=first, last=last)
        workspace = self.workspace_bytes(
            limits.max_batch_tokens,
            limits.max_sequences,
            limits.max_context,
            first=first,
            last=last,
        )
        workspace += length(layers) * self.layer_workspace_bytes
        return Memory(self.usable_bytes, round(weights), round(kv_bytes), ceil(workspace))
