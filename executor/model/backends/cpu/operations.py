"""The operations of a CPU with float32 activations. What its kernels lack stays the reference's."""

from collections.abc import Sequence
from ctypes import CDLL
from dataclasses import replace

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.cpu.attention import InPlaceAttention
from mixfleet.executor.model.backends.cpu.library import W8A8, address
from mixfleet.executor.model.backends.cpu.matmul import PackedMatmul
from mixfleet.executor.model.backends.torch.attention import AttentionBackend
from mixfleet.executor.model.backends.torch.matmul import Kernel, hadamard_size
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.sampler import GREEDY_BELOW
from mixfleet.executor.model.quantization.formats import Matrix
from mixfleet.executor.types import NOT_FINITE, SamplingParams


class CpuOperations(Operations):
    def __init__(self, library: CDLL) -> None:
        self._library = library

    def norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._add_norm(rows.contiguous(), None, weight, eps)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = update.contiguous()
        return self._add_norm(total, residual.contiguous(), weight, eps), total

    def gate(self, gate_up: Tensor, limit: float | None = None) -> Tensor:
        gate_up = gate_up.contiguous()
        inner = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        limit = torch.inf if limit is None else limit
        self._library.gate(gate_up.data_ptr(), *inner.shape, limit, inner.data_ptr())
        return inner

    def sample(self, logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
        if any(setting.temperature >= GREEDY_BELOW for setting in settings):
            return super().sample(logits, settings, positions)
        logits, tokens = logits.float().contiguous(), torch.empty(len(logits), dtype=torch.int64)
        self._library.find_best(logits.data_ptr(), *logits.shape, NOT_FINITE, tokens.data_ptr())
        return tokens

    def kernel(self, matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
        return PackedMatmul.of(self._library, matrix, held_as) or super().kernel(
            matrix, held_as, dtype
        )

    def hadamard(self, kernel: Kernel, inputs: int) -> Kernel:
        if isinstance(kernel, PackedMatmul) and kernel.format == W8A8:
            return replace(kernel, mixed=hadamard_size(inputs))  # it mixes rows as it rounds them
        return super().hadamard(kernel, inputs)

    def attention(
        self, cache: KvCache, windows: Sequence[int | None], heads: int
    ) -> AttentionBackend:
        if InPlaceAttention.takes(self._library, cache):
            return InPlaceAttention(self._library, cache, windows, heads)
        return super().attention(cache, windows, heads)

    def _add_norm(
        self, rows: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        assert rows.dtype == torch.float32
        normed = torch.empty_like(rows)
        self._library.add_norm(
            *map(address, (rows, residual, weight)), eps, *rows.shape, normed.data_ptr()
        )
        return normed
