"""All that the decoder asks of a card. This is the reference, in plain torch for any device.

A fast path is a subclass that overrides what it can do better, and `choice.py` picks one for each
card. No operation may wait for the device, except the reference's experts and its top-p.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from mixfleet.executor.model.backends.torch.attention import Attention, PagedAttention
from mixfleet.executor.model.backends.torch.matmul import Hadamard, Kernel, choose_kernel
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import EachExpert, GatedMlp, RoutedExperts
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

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.tensor_split(2, 1)
        return silu(gate).mul_(up)

    def sample(self, logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
        """The tokens stay on the device."""
        return sample(logits, settings, positions)

    # Called while loading:

    def kernel(self, matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
        """For activations in `dtype`. It may repack the matrix, but must not also keep it."""
        return choose_kernel(matrix, held_as, dtype)

    def mixing(self, kernel: Kernel, inputs: int) -> Kernel:
        """The same, for weights that went through `mix`."""
        return Hadamard(kernel)

    def experts(self, experts: Sequence[GatedMlp | None], hidden: int) -> RoutedExperts:
        """None stands for an expert that this rank has no part of."""
        return EachExpert(tuple(experts))

    def attention(self, cache: KvCache, windows: Sequence[int | None], heads: int) -> Attention:
        """There is a window for each of the cache's layers."""
        return PagedAttention(cache, windows, heads, ATTENTION_WORKSPACE_BYTES)
