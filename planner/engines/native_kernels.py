"""Which kernels the native engine runs on an accelerator, and how many, for the cost model.

tests/executor/model/backends/triton/test_pricing.py checks all of it against the real decoder.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf

from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.engines.capabilities import (
    EngineCapabilities,
    Launches,
    MatmulKernel,
    MatrixKind,
)
from mixfleet.planner.models.architecture import (
    Architecture,
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
)
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.plan.placement import Shard, length

GRAPHED_ROWS, GRAPHED_CHUNK = 512, 16
# Up to this many, each rank holds a part of every expert. With whole ones, a token's experts would
# often all be on one rank while the others waited.
FEW_EXPERTS = 16
# The least compute capabilities for Triton, for its use of tensor cores, and for FP8 on them.
_TRITON, _TENSOR_CORES, _FP8_TENSOR_CORES = 7.5, 8.0, 8.9
_FEW_ROWS = 128  # beyond them, cuBLAS takes over where Triton has no tensor cores
_LEAST_FP8_GROUP = 32  # inputs that one instruction multiplies, and so must share a scale
# The other projections' biases are added with those of q, gate and the latent.
_OWN_BIAS = re.compile(r"(?<!\.k_)(?<!\.v_)(?<!\.up_)(?<!\.q_a_)proj\w*\.bias$")
_COPIES_AT_A_CUT = 2  # into the buffer that an all-reduce sums, and out of it


@dataclass(frozen=True)
class Block:
    """What one part of a layer launches."""

    decode: int  # beside its projections, in a step of decodes
    prompt: int  # the same, in a step that also has a long chunk of a prompt
    projections: tuple[int, ...] = ()  # how many matrices lie side by side in each
    weights: str = "attention"  # the block of the model whose format those have


BLOCKS = {
    "norm": Block(1, 1),
    "bias": Block(1, 1),
    "grouped attention": Block(3, 4, (3, 1)),
    "output gate": Block(4, 4),
    "latent attention": Block(6, 7, (2, 1)),
    "sparse latent attention": Block(6, 6, (2, 1)),
    "latent's RoPE": Block(1, 1),
    "low-rank query": Block(2, 2, (1,)),
    "indexer": Block(5, 5, (1,)),
    "indexer's RoPE": Block(6, 6),
    "pooling of keys": Block(11, 11),
    "gated delta rule": Block(11, 11, (6, 1)),
    "Kimi delta attention": Block(14, 14, (6, 1, 1, 1)),
    "hyper-connection": Block(4, 4),
    "dense MLP": Block(1, 1, (2, 1), "mlp"),
    "routing": Block(4, 4),
    "run of experts": Block(1, 1, (2, 1), "experts"),
    "other ranks' experts": Block(1, 1),
    "shared expert": Block(2, 2, (2, 1), "mlp"),
    "shared expert's gate": Block(2, 2),
}


class NativeKernels(EngineCapabilities):
    absorbs_latent_prefill = True
    cpu_widens_bf16 = True
    scans_token_by_token = True
    sampler_passes = 4  # with top-k and top-p

    def has_fused_kernel(self, card: CardType, weights: str) -> bool:
        return runs_triton(card) and super().has_fused_kernel(card, weights)

    def matmul_kernel(self, card: CardType, dtype: str, matrix: MatrixKind) -> MatmulKernel:
        fused = matrix.fusable and self.has_fused_kernel(card, matrix.format)
        if fused and (codes := _row_codes(card, matrix)) and card.flops(codes):
            return MatmulKernel(codes, fused)
        if not runs_triton(card) or _capability(card) >= _TENSOR_CORES:
            return MatmulKernel(dtype, fused)
        dense_rows = 0 if matrix.format in FLOAT_FORMATS else _FEW_ROWS
        return MatmulKernel(dtype, fused, inf if matrix.routed else dense_rows)

    def launches(
        self,
        card: CardType,
        model: Architecture,
        layer: Layer,
        shard: Shard,
        matrices: Mapping[str, MatrixKind],
    ) -> Launches | None:
        if not isinstance(layer.attention, GroupedAttention | LatentAttention | LinearAttention):
            return None
        decode = prompt = 0
        for name in (*_attention_blocks(model, layer), *_mlp_blocks(model, layer, shard)):
            block = BLOCKS[name]
            decode, prompt = decode + block.decode, prompt + block.prompt
            for count in block.projections:
                decode += _projection_launches(card, matrices[block.weights], count, few_rows=True)
                prompt += _projection_launches(card, matrices[block.weights], count, few_rows=False)
        if not runs_triton(card):  # the reference launches at least as many, and has no graphs
            return Launches(decode, 0, prompt, 0, 0)
        cuts = layer.blocks if length(shard.heads) < model.heads else 0
        return Launches(decode + cuts * _COPIES_AT_A_CUT, cuts, prompt, GRAPHED_ROWS, GRAPHED_CHUNK)


def _attention_blocks(model: Architecture, layer: Layer) -> Iterator[str]:
    yield from ["norm"] * (4 if model.sandwich_norms else 2)
    yield from ("bias" for tensor in layer.tensors if _OWN_BIAS.search(tensor.name))
    if any(tensor.name.startswith("attn_hc") for tensor in layer.tensors):
        yield from ["hyper-connection"] * 2
    match layer.attention:
        case GroupedAttention(gated=gated):
            yield "grouped attention"
            if gated:
                yield "output gate"
        case LatentAttention(indexer=indexer, rope_dim=rope_dim):
            yield "sparse latent attention" if indexer else "latent attention"
            if rope_dim:
                yield "latent's RoPE"
            if any("q_a_proj" in tensor.name for tensor in layer.tensors):
                yield "low-rank query"
            if indexer and not indexer.shared:
                yield "indexer"
                if rope_dim:
                    yield "indexer's RoPE"
                if indexer.pool > 1:
                    yield "pooling of keys"
        case LinearAttention(rule=rule):
            yield "Kimi delta attention" if rule == "kda" else "gated delta rule"


def _mlp_blocks(model: Architecture, layer: Layer, shard: Shard) -> Iterator[str]:
    mlp = layer.mlp
    if not isinstance(mlp, Experts):
        yield "dense MLP"
        return
    yield from ("routing", "run of experts")
    if mlp.shared_width:
        yield "shared expert"
    if any("shared_expert_gate" in tensor.name for tensor in layer.tensors):
        yield "shared expert's gate"
    if mlp.count > FEW_EXPERTS and length(shard.mlp) < model.mlp_width:
        yield "other ranks' experts"
        yield from ("run of experts" for cut in shard.mlp if cut * mlp.count % model.mlp_width)


def _projection_launches(card: CardType, matrix: MatrixKind, count: int, *, few_rows: bool) -> int:
    """The launches that multiply by `count` such matrices, side by side."""
    if matrix.format in FLOAT_FORMATS:
        return 1
    scheme, each = matrix.scheme, 1
    if _row_codes(card, matrix):
        each += 1
    if few_rows and not matrix.routed:  # its inputs are split over the card, and the parts summed
        each += 1
    if matrix.format == "w8a8" and not scheme:  # the rotation
        each += 1
    apart = scheme is not None and (scheme.shuffled or (scheme.rows or 1) > 1)
    return count * each + 1 if apart and count > 1 else each


def runs_triton(card: CardType) -> bool:
    """Whether it gets the Triton kernels and CUDA graphs, and not the reference in torch."""
    return _capability(card) >= _TRITON


def _capability(card: CardType) -> float:
    """Zero for other makers' cards. One that states none is taken to suit its peak rates."""
    if card.device != "cuda" or card.rocm:
        return 0.0
    return card.compute_capability or (_FP8_TENSOR_CORES if card.fp8_flops else _TENSOR_CORES)


def _row_codes(card: CardType, matrix: MatrixKind) -> str | None:
    """The 8-bit format that the rows are rounded to, if tensor cores can take the weights' own."""
    scheme = matrix.scheme
    group = scheme.group if scheme else None
    if scheme and (scheme.encoding or not scheme.symmetric):
        return None
    if matrix.format == "w8a8" and not group and _capability(card) >= _TENSOR_CORES:
        return "int8"
    scalable = not group or group % _LEAST_FP8_GROUP == 0
    if matrix.format == "fp8" and scalable and _capability(card) >= _FP8_TENSOR_CORES:
        return "fp8"
    return None
