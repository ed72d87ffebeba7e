"""The operations that the decoder asks of a card, with their reference in plain torch.

A fast path is a subclass that overrides what it can do better, and `select.py` picks one for each
card. No operation may wait for the device, except the reference's experts and its top-p.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from mixfleet.executor.model.backends.torch.attention import AttentionBackend, PagedAttention
from mixfleet.executor.model.backends.torch.linear_attention import DeltaRule
from mixfleet.executor.model.backends.torch.matmul import Hadamard, Kernel, choose_kernel
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.torch.sparse_attention import SparseAttention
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
from mixfleet.executor.model.layers.streams import HyperConnection, read_streams, write_streams
from mixfleet.executor.model.quantization.formats import Matrix, rms_norm
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES
from mixfleet.planner.models.architecture import Indexer, LinearAttention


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

    def read_streams(self, streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
        """A block's input, from [rows, streams, hidden], and the mix that `write_streams` takes."""
        return read_streams(streams, connection)

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
        """New residual streams: the old ones mixed, and each with a share of a block's output."""
        return write_streams(streams, update, mix)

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

    def sparse_attention(
        self, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int
    ) -> SparseAttention:
        """Make attention over the tokens that an indexer picks. Shared indexers have no keys."""
        return SparseAttention(indexer, latents, keys, heads)

    def delta_rule(self, shape: LinearAttention, recurrence: KvCache, ring: Ring) -> DeltaRule:
        return DeltaRule(shape, recurrence, ring)
