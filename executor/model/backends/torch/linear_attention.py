"""Linear attention by the gated delta rule, and its reference: one token after another.

A layer's inputs for a token are, for each key head: a query, a key, the values of the heads that
share them, then those heads' write strengths and decays. The first three pass through a causal
convolution.

A step first replays any accepted drafts that the state has not taken in, from the ring. It saves
the state after its last token that is not a draft, so a rejected draft leaves no trace.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, padded, runs
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.planner.models.architecture import LinearAttention

UNIT_EPS = 1e-6  # in the norm that gives queries and keys a length of one
MOST_SAVES = 3  # of a request in one step: its own state, and two snapshots
# A request's scan is its first token in the step, its tokens, how many of them are replayed, its
# first row, and the slot that it starts from, or -1 for nothing. Each save then has the tokens
# after which it is made, or 0, and its slot.
SCAN_FIELDS = 5 + 2 * MOST_SAVES


@dataclass(frozen=True)
class DeltaWeights:
    conv: Tensor  # [key heads, channels, kernel]
    decay_rate: Tensor  # [heads], in float32
    decay_bias: Tensor  # [heads, decays], in float32


# From a layer's number, its [rows, key heads, inputs] and its weights, to [rows, heads, value_dim].
Recur = Callable[[int, Tensor, DeltaWeights], Tensor]


class DeltaRule:
    def __init__(self, shape: LinearAttention, recurrence: KvCache, ring: Ring) -> None:
        self.shape, self.recurrence, self.ring = shape, recurrence, ring
        self.group = shape.heads // shape.key_heads
        self.channels = 2 * shape.key_dim + self.group * shape.value_dim

    def prepare(self, batch: ForwardBatch) -> Recur:
        arrays = self.arrays(batch, None)
        assert arrays
        taps, *ring = (upload(array, self.recurrence.vectors.device) for array in arrays[1:])
        scans = arrays[0].reshape(-1, SCAN_FIELDS).tolist()
        return partial(self._recur, scans, taps.view(-1, self.shape.conv_kernel), ring)

    def arrays(self, batch: ForwardBatch, rows: int | None) -> list[Ints] | None:
        """The scans, each token's inputs to the convolution, and the ring's arrays."""
        states, kernel = batch.states, self.shape.conv_kernel
        if not (ring := self.ring.lay_out(batch, rows)):
            return None
        replayed = batch.starts - states.folded
        tokens = replayed + batch.counts
        scans = np.zeros((len(tokens), SCAN_FIELDS), np.int64)
        starts_from = np.where(states.folded, states.slots, -1)
        scans[:, :5] = np.stack(
            (offsets(tokens), tokens, replayed, offsets(batch.counts), starts_from), 1
        )
        scans[:, 5], scans[:, 6] = states.settled - states.folded, states.slots
        for request, position, slot in states.snapshots.tolist():
            column = 9 if scans[request, 7] else 7
            scans[request, column : column + 2] = position - states.folded[request], slot
        positions = runs(states.folded, tokens)[:, None] + np.arange(1 - kernel, 1)
        requests = np.repeat(np.arange(len(tokens)), tokens)[:, None]
        taps = np.where(positions < 0, -1, self.ring.locate(batch, requests, positions, rows))
        most_tokens = rows and rows * (1 + self.ring.length - self.ring.history)
        return [padded(scans, rows).ravel(), padded(taps, most_tokens, -1).ravel(), *ring]

    def _recur(
        self,
        scans: Sequence[Sequence[int]],
        taps: Tensor,
        ring: Sequence[Tensor],
        layer: int,
        inputs: Tensor,
        weights: DeltaWeights,
    ) -> Tensor:
        shape, extended = self.shape, self.ring.extend(layer, inputs, *ring)
        queries, keys, values = self._convolve(extended, taps, weights.conv)
        strengths, decays = self._gates(extended[taps[:, -1], :, self.channels :], weights)
        held = self.recurrence.vectors[self.recurrence.index_of(layer)]
        held = held.view(len(held), -1, shape.key_dim, shape.value_dim)
        mixed = values.new_empty(len(inputs), held.shape[1], 1, shape.value_dim)
        for first, tokens, replayed, first_row, source, *saves in scans:
            state = held[max(source, 0)].to(torch.float32, copy=True)
            if source < 0:
                state.zero_()
            for count, token in enumerate(range(first, first + tokens), 1):
                key = keys[token]
                missed = values[token].baddbmm(key, state.mul_(decays[token]), alpha=-1)
                state.addcmul_(key.mT, missed.mul_(strengths[token]))
                if count > replayed:
                    torch.bmm(queries[token], state, out=mixed[first_row + count - replayed - 1])
                for after, slot in zip(saves[::2], saves[1::2], strict=True):
                    if after == count:
                        held[slot] = state
        return mixed[:, :, 0].to(inputs.dtype)

    def _convolve(
        self, extended: Tensor, taps: Tensor, conv: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's queries, keys and values, as [tokens, heads, 1, width] in float32."""
        shape = self.shape
        total = extended.new_zeros(len(taps), *conv.shape[:2], dtype=torch.float32)
        for tap, weight in zip(taps.T, conv.unbind(2), strict=True):
            inputs = extended[tap, :, : self.channels].masked_fill_(tap[:, None, None] < 0, 0)
            total.addcmul_(inputs, weight)
        queries, keys, values = silu(total).tensor_split((shape.key_dim, 2 * shape.key_dim), 2)

        def unit(vectors: Tensor) -> Tensor:
            vectors = vectors * vectors.square().sum(2, keepdim=True).add_(UNIT_EPS).rsqrt_()
            return vectors.repeat_interleave(self.group, 1)[:, :, None]

        values = values.reshape(len(taps), -1, 1, shape.value_dim)
        return unit(queries) * shape.key_dim**-0.5, unit(keys), values

    def _gates(self, raw: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
        """Each token's write strengths and decays, as [tokens, heads, 1 or key_dim, 1]."""
        strengths, steps = raw.float().tensor_split([self.group], 2)
        steps = steps.reshape(len(raw), *weights.decay_bias.shape) + weights.decay_bias
        rate, least = weights.decay_rate[:, None], self.shape.least_log_decay
        logs = -rate * softplus(steps) if least is None else least * (rate * steps).sigmoid()
        return strengths.sigmoid().reshape(len(raw), -1, 1, 1), logs.exp()[..., None]
