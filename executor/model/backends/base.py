"""The operations that the decoder asks of a card, with their reference in plain torch.

A fast path is a subclass that overrides what it can do better, and `select.py` picks one for each
card. No operation may wait for the device, except the reference's experts and its top-p.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from mixfleet.executor.model.backends.torch.attention import AttentionBackend, PagedAttention
from mixfleet.executor.model.backends.torch.matmul import Hadamard, Kernel, choose_kernel
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import (
    ExpertSource,
    Route,
    RoutedExperts,
    Router,
    SequentialExperts,
)
from mixfleet.executor.model.layers.sampler import sample
from mixfleet.executor.model.quantization.formats import Matrix, rms_norm
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES


class Operations:
    # Called in each step, on [rows, width]:

    def norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(rows, weight, eps)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum. It may overwrite `update`, but never `residual`."""
        total = update.add_(residual)
        return self.norm(total, weight, eps), total

    def gate(self, gate_up: Tensor, limit: float | None = None) -> Tensor:
        """SwiGLU: SiLU of the first half of each row, times the second half.

        A `limit` first clamps the first half from above, and the second from both sides.
        """
        gate, up = gate_up.tensor_split(2, 1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return silu(gate).mul_(up)

    def sample(self, logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
        """Choose a token for each row. The tokens stay on the device."""
        return sample(logits, settings, positions)

    # Called while loading:

    def kernel(self, matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
        """Make a matmul for rows in `dtype`. It may repack the matrix, but not also keep it."""
        return choose_kernel(matrix, held_as, dtype)

    def hadamard(self, kernel: Kernel, inputs: int) -> Kernel:
        """Adapt a matmul whose weights went through `hadamard_rotate`."""
        return Hadamard(kernel)

    def route(self, router: Router) -> Route:
        """Make the function that picks a layer's experts."""
        return router

    def experts(self, source: ExpertSource, hidden: int) -> RoutedExperts:
        """Load a layer's experts, and combine them."""
        loaded = (
            source.load(index) if width else None for index, width in enumerate(source.widths)
        )
        return SequentialExperts(tuple(loaded))

    def attention(
        self, cache: KvCache, windows: Sequence[int | None], heads: int
    ) -> AttentionBackend:
        """Make the attention over a cache, given a window for each of its layers."""
        return PagedAttention(cache, windows, heads, ATTENTION_WORKSPACE_BYTES)
