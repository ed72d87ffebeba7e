"""The arithmetic and the memory traffic of one rank's slice, whatever card it is on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from mixfleet.planner.cost.amounts import Amount, maximum, minimum
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.engines.capabilities import EngineCapabilities, MatrixKind
from mixfleet.planner.models.architecture import (
    Architecture,
    CompressedAttention,
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    NoAttention,
    QuantScheme,
    TensorSpec,
)


class StepSize(NamedTuple):
    """The size of one step, in the terms that its cost depends on."""

    decodes: Amount  # requests that bring one token
    decode_context: Amount  # the sum of their contexts
    prefill_tokens: Amount  # brought by all the others
    prefill_pairs: Amount  # (query, key) pairs: n * (start + (n + 1) / 2) for a chunk of n
    sampled: Amount  # positions that get logits and a token
    drafts: Amount = 0  # speculated tokens that follow the decodes' own

    @property
    def tokens(self) -> Amount:
        return self.decodes + self.drafts + self.prefill_tokens


# Two norms, four matmuls, rotation, the cache write, attention and the activation.
PLAIN_LAYER_KERNELS = 10
_PLAIN_MLP_KERNELS = 4  # of those: a norm, two matmuls and the activation
_SHARED_EXPERT_MATMULS = 2  # which run on a stream of their own, beside the routed experts
_CHUNKED_SCAN_KERNELS = 20  # that linear attention launches for a prompt, outside any CUDA graph
LATENT_EXPANSION_PASSES = 6  # over a prompt's expanded heads: to write, join, pad and read them
_ARITHMETIC = {"fp8": "fp8", "w8a8": "int8"}  # of formats whose inputs are narrowed too


@dataclass(frozen=True, slots=True)
class Matmuls:
    """Matrices of one format that run back to back."""

    format: str
    parameters: float
    stored_bytes: float
    routed_share: float = 1.0  # of them, that one token multiplies
    arithmetic: str | None = None  # the narrow format that they multiply in, on a card that can
    block_scaled: bool = False  # FP8 whose scales change along a row
    fusable: bool = True  # or else every engine dequantizes them in memory first
    scheme: QuantScheme | None = None  # if they are held as they were published

    @property
    def kind(self) -> MatrixKind:
        return MatrixKind(
            format=self.format,
            scheme=self.scheme,
            arithmetic=self.arithmetic,
            block_scaled=self.block_scaled,
            fusable=self.fusable,
            routed=self.routed_share < 1,
        )

    def flops(self, tokens: Amount) -> Amount:
        return 2 * self.parameters * self.routed_share * tokens

    def touched_share(self, tokens: Amount) -> Amount:
        """The share of the weights that is read: each expert that a token picks, at random."""
        return 1 - (1 - self.routed_share) ** tokens


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """The bytes and FLOPs of one rank's attention, for each key, pair or token."""

    reach: float = inf  # the most earlier tokens that one query reads
    compress_ratio: int = 0  # beyond its reach it reads one key for so many tokens,
    compressed_reach: float = inf  # and at most so many of those
    bytes_per_key: float = 0.0
    decode_flops_per_pair: float = 0.0
    prefill_flops_per_pair: float = 0.0
    queries_per_key: float = 1.0  # the heads that share a KV head
    index_bytes_per_key: float = 0.0  # an indexer scans the whole context
    index_flops_per_pair: float = 0.0
    state_bytes: float = 0.0  # read and written by each decode, and written for each draft
    flops_per_token: float = 0.0
    scanned_values: float = 0.0  # of each prompt token, in linear attention's chunked scan
    copied_values: float = 0.0  # of each prompt token, in expanding a latent into heads
    latent: bool = False  # decodes need a kernel for a latent cache
    scalar_flops_per_token: float = 0.0  # of each prompt token, without tensor cores

    def under(self, engine: EngineCapabilities) -> "AttentionWork":
        """The work that an engine really does, where its kernels do more than they must."""
        if self.latent and engine.absorbs_latent_prefill:
            return replace(self, prefill_flops_per_pair=self.decode_flops_per_pair, copied_values=0)
        if engine.scans_token_by_token:
            return replace(self, scalar_flops_per_token=self.flops_per_token)
        return self

    def keys_read(self, batch: StepSize) -> Amount:
        return self._reached(batch.decode_context, batch.decodes)

    def _reached(self, pairs: Amount, queries: Amount) -> Amount:
        """How many of these (query, key) pairs attention computes."""
        near = pairs if self.reach == inf else minimum(pairs, queries * self.reach)
        if not self.compress_ratio:
            return near
        far = pairs / self.compress_ratio
        if self.compressed_reach == inf:
            return near + far
        return near + minimum(far, queries * self.compressed_reach)

    def decode_bytes(self, batch: StepSize) -> Amount:
        return (
            self.keys_read(batch) * self.bytes_per_key
            + batch.decode_context * self.index_bytes_per_key
            + (2 * batch.decodes + batch.drafts) * self.state_bytes
        )

    def decode_flops(self, batch: StepSize) -> Amount:
        flops = self._flops(batch.decode_context, batch.decodes, self.decode_flops_per_pair)
        return flops * (1 + batch.drafts / maximum(batch.decodes, 1))

    def prefill_flops(self, batch: StepSize) -> Amount:
        return self._flops(batch.prefill_pairs, batch.prefill_tokens, self.prefill_flops_per_pair)

    def _flops(self, pairs: Amount, queries: Amount, flops_per_pair: float) -> Amount:
        reached = self._reached(pairs, queries)
        indexing = pairs * self.index_flops_per_pair
        return reached * flops_per_pair + indexing + queries * self.flops_per_token


@dataclass(frozen=True, slots=True)
class LayerWork:
    """One rank's work in one layer."""

    projections: tuple[Matmuls, ...]
    attention: AttentionWork
    mlp: tuple[Matmuls, ...]
    kernel_ratio: float  # its kernels, over those of a plain layer
    prefill_kernel_ratio: float  # likewise, in a step that has a prompt
    hidden_kernel_ratio: float  # of `kernel_ratio`, that an accelerator runs beside the others

    @property
    def matrices(self) -> dict[str, MatrixKind]:
        """The kind of most of the weights in each block."""
        blocks = [("attention", group) for group in self.projections]
        blocks += [("experts" if group.routed_share < 1 else "mlp", group) for group in self.mlp]
        blocks.sort(key=lambda pair: pair[1].parameters)
        return {block: group.kind for block, group in blocks}


def layer_kinds(architecture: Architecture) -> tuple[list[Layer], list[int]]:
    """The distinct layers, and each layer's index among them."""
    # Equal layers are mostly one object, and comparing identities is far quicker than hashing.
    kinds: list[Layer] = []
    for layer in architecture.layers:
        if layer not in kinds:
            kinds.append(layer)
    return kinds, [kinds.index(layer) for layer in architecture.layers]


def layer_work(part: ModelShard, layer: Layer) -> LayerWork:
    def block(name: str) -> list[TensorSpec]:
        return [tensor for tensor in layer.tensors if tensor.block == name]

    mlp = matmuls(part, block("mlp"))
    if isinstance(layer.mlp, Experts):
        mlp += matmuls(part, block("experts"), layer.mlp.active / layer.mlp.count)
    projections = matmuls(part, block("attention"))
    kernel_ratio = 1 + _extra_kernels(part, layer) / PLAIN_LAYER_KERNELS
    prefill_ratio, hidden_ratio = kernel_ratio, 0.0
    if isinstance(layer.attention, LinearAttention):
        prefill_ratio += _CHUNKED_SCAN_KERNELS / PLAIN_LAYER_KERNELS
    if isinstance(layer.mlp, Experts) and layer.mlp.shared_width:
        hidden_ratio = _SHARED_EXPERT_MATMULS / PLAIN_LAYER_KERNELS
    attention = _attention_work(part, layer)
    return LayerWork(projections, attention, mlp, kernel_ratio, prefill_ratio, hidden_ratio)


def _extra_kernels(part: ModelShard, layer: Layer) -> int:
    match layer.attention:
        case GroupedAttention(qk_norm=qk_norm, indexer=indexer):
            extra = (2 if qk_norm else 0) + (6 if indexer else 0)
        case CompressedAttention(ratio=ratio, indexer=indexer):  # as latent, with a compressor
            extra = 6 + (3 if ratio else 0) + (6 if indexer else 0)
        case NoAttention():
            extra = _PLAIN_MLP_KERNELS - PLAIN_LAYER_KERNELS
        case LatentAttention(indexer=indexer):  # two norms and four matmuls; an indexer, as many
            extra = 12 if indexer and not indexer.shared else 6
        case LinearAttention():  # a convolution, gates and their norm
            extra = 4
    if isinstance(layer.mlp, Experts):  # the router, top-k, sorting by expert, and the sum
        extra += 7 if layer.mlp.shared_width else 4
    elif not layer.mlp.width:
        extra -= _PLAIN_MLP_KERNELS
    if part.formats.weights in ("fp8", "w8a8"):  # scaling the inputs that no norm's kernel does
        extra += layer.blocks
    return extra + 2 if part.architecture.sandwich_norms else extra


def matmuls(
    part: ModelShard, tensors: Sequence[TensorSpec], routed_share: float = 1
) -> tuple[Matmuls, ...]:
    """Group the rank's share of these matrices by the kernel that multiplies them."""
    by_kernel: dict[tuple[str, str | None, bool], list[TensorSpec]] = {}
    for tensor in tensors:
        if tensor.matrix:
            by_kernel.setdefault(_kernel_needs(part, tensor), []).append(tensor)
    return tuple(
        Matmuls(
            held_as,
            sum(tensor.parameters * part.shares[tensor.split] for tensor in alike),
            part.weights_bytes(alike),
            routed_share,
            arithmetic,
            block_scaled,
            fusable=part.architecture.packing != "bitsandbytes" or held_as != alike[0].quantized,
            scheme=alike[0].scheme if held_as == alike[0].quantized else None,
        )
        for (held_as, arithmetic, block_scaled), alike in by_kernel.items()
    )


def _kernel_needs(part: ModelShard, tensor: TensorSpec) -> tuple[str, str | None, bool]:
    """A matrix's format, the narrow arithmetic that it can use, and whether it is block FP8."""
    held_as, scheme = part.format_of(tensor), tensor.scheme
    if not scheme or scheme.format != held_as:  # it is quantized on loading, if at all
        return held_as, _ARITHMETIC.get(held_as), False
    if scheme.encoding == "mxfp8":
        return held_as, "mxfp8", False
    if held_as == "int4":  # of 4-bit weights, only those with 4-bit inputs are not widened
        return held_as, "fp4" if scheme.activations == "fp4" else None, False
    return held_as, scheme.activations, held_as == "fp8" and scheme.group is not None


def _attention_work(part: ModelShard, layer: Layer) -> AttentionWork:
    attention, cache = layer.attention, layer.cache_spec()
    heads = attention.heads * part.shares["heads"]
    match attention:
        case NoAttention():
            return AttentionWork()
        case GroupedAttention(indexer=indexer):
            cache, share = attention.cache_read(), part.kv_share(attention.kv_heads)
            index_bytes = cache.indexer_bytes_per_token(part.formats.kv)
            return AttentionWork(
                reach=indexer.top_k if indexer else cache.window or inf,
                bytes_per_key=cache.bytes_per_token(part.formats.kv, share) - index_bytes,
                decode_flops_per_pair=2 * heads * cache.head_width,
                prefill_flops_per_pair=2 * heads * cache.head_width,
                queries_per_key=heads / (attention.kv_heads * share),
                index_bytes_per_key=index_bytes,
                index_flops_per_pair=2 * indexer.heads * cache.indexer_values if indexer else 0.0,
            )
        case CompressedAttention(indexer=indexer):
            return AttentionWork(
                reach=attention.window,
                compress_ratio=attention.ratio,
                compressed_reach=indexer.top_k if indexer else inf,
                bytes_per_key=cache.vector_bytes(part.formats.kv),
                decode_flops_per_pair=4 * heads * attention.head_dim,
                prefill_flops_per_pair=4 * heads * attention.head_dim,
                queries_per_key=heads,
                index_bytes_per_key=cache.indexer_bytes_per_token(part.formats.kv),
                index_flops_per_pair=2 * indexer.heads * cache.indexer_values if indexer else 0.0,
            )
        case LatentAttention(indexer=indexer):
            latent_bytes = cache.vector_bytes(part.formats.kv)
            expanded = attention.nope_dim + attention.rope_dim + attention.value_dim
            return AttentionWork(
                reach=indexer.top_k if indexer else inf,
                bytes_per_key=latent_bytes,
                # Decode attends over the latent itself; prefill expands it into heads first.
                decode_flops_per_pair=2 * heads * (cache.width + attention.kv_rank),
                prefill_flops_per_pair=2 * heads * expanded,
                queries_per_key=heads,
                copied_values=0.0 if indexer else LATENT_EXPANSION_PASSES * heads * expanded,
                latent=True,
                index_bytes_per_key=part.kv_bytes_per_token(layer) - latent_bytes,
                index_flops_per_pair=2 * indexer.heads * cache.indexer_values if indexer else 0.0,
            )
        case LinearAttention():
            return AttentionWork(
                state_bytes=part.state_bytes_per_sequence(layer),
                # Three passes over the state: predict, update and read out.
                flops_per_token=6 * heads * attention.key_dim * attention.value_dim,
                scanned_values=heads * attention.value_dim,
            )
