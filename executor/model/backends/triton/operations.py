"""The decoder's operations on an NVIDIA card. Unquantized matrices stay with cuBLAS."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.torch.attention import AttentionBackend
from mixfleet.executor.model.backends.torch.linear_attention import DeltaRule
from mixfleet.executor.model.backends.torch.matmul import Kernel
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.torch.sparse_attention import SparseAttention
from mixfleet.executor.model.backends.triton.attention import TritonAttention
from mixfleet.executor.model.backends.triton.experts import GroupedExperts
from mixfleet.executor.model.backends.triton.linear_attention import TritonDeltaRule
from mixfleet.executor.model.backends.triton.matmul import TritonMatmul
from mixfleet.executor.model.backends.triton.routing import FusedRouter
from mixfleet.executor.model.backends.triton.rows import add_norm, gate
from mixfleet.executor.model.backends.triton.sampling import sample
from mixfleet.executor.model.backends.triton.sparse_attention import TritonSparseAttention
from mixfleet.executor.model.backends.triton.streams import read_streams, write_streams
from mixfleet.executor.model.backends.triton.target import Target
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import ExpertSource, Route, RoutedExperts, Router
from mixfleet.executor.model.layers.streams import HyperConnection
from mixfleet.executor.model.quantization.formats import Matrix, Quantized
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.models.architecture import Indexer, LinearAttention


class CudaOperations(Operations):
    def __init__(self, target: Target) -> None:
        self._target = target
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # or later Tritons turn it off

    def norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        return add_norm(rows, None, weight, eps)[0]

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return add_norm(update, residual, weight, eps)

    def gate(self, gate_up: Tensor, limit: float | None = None) -> Tensor:
        return gate(gate_up, limit)

    def read_streams(self, streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
        return read_streams(streams, connection)

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
        return write_streams(streams, update, mix)

    def sample(self, logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
        return sample(logits, settings, positions)

    def kernel(self, matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
        if not isinstance(matrix, Quantized):
            return super().kernel(matrix, held_as, dtype)
        return TritonMatmul.of(matrix, held_as, self._target)

    def route(self, router: Router) -> Route:
        return FusedRouter(router, self._target)

    def experts(self, source: ExpertSource, hidden: int) -> RoutedExperts:
        if not any(source.widths):
            return no_experts
        return GroupedExperts.of(source, self._target) or super().experts(source, hidden)

    def attention(
        self, cache: KvCache, windows: Sequence[int | None], heads: int
    ) -> AttentionBackend:
        return TritonAttention(cache, windows, heads, self._target)

    def sparse_attention(
        self, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int
    ) -> SparseAttention:
        return TritonSparseAttention(indexer, latents, keys, heads, self._target)

    def delta_rule(self, shape: LinearAttention, recurrence: KvCache, ring: Ring) -> DeltaRule:
        return TritonDeltaRule(shape, recurrence, ring)


def no_experts(rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
    return torch.zeros_like(rows)
