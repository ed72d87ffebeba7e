"""Keeps the inputs of each sequence's latest tokens, by position, in a ring in its slot of state.

A convolution reads them, and so does an indexer that pools tokens. The inputs of drafts stay there
too, so that a state need only take them in once they have been accepted.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, padded, runs
from mixfleet.executor.model.kv_cache import KvCache


@dataclass(frozen=True)
class Ring:
    """A `rows` that is given asks for a graph's arrays, whose sizes depend on it alone."""

    cache: KvCache
    length: int
    history: int  # the tokens that the next one needs

    @property
    def spare_slot(self) -> int:
        return self.cache.vectors.shape[1] // self.length - 1

    def lay_out(self, batch: ForwardBatch, rows: int | None) -> list[Ints] | None:
        """The arrays that `extend` takes. None if they would not fit a graph's."""
        states, ends = batch.states, batch.starts + batch.counts
        owners, positions, slots = states.snapshots.T
        requests = np.concatenate((np.arange(len(ends)), owners))
        lasts, slots = np.concatenate((ends, positions)), np.concatenate((states.slots, slots))
        counts = np.concatenate(
            (np.minimum(batch.counts, self.length), np.minimum(positions, self.history))
        )
        kept = runs(lasts - counts, counts)
        sources = self.locate(batch, np.repeat(requests, counts), kept, rows)
        targets = np.repeat(slots, counts) * self.length + kept % self.length
        most = rows and rows * (1 + self.history)
        if most and len(kept) > most:
            return None
        return [
            padded(states.slots, rows, self.spare_slot),
            padded(sources, most),
            padded(targets, most, self.spare_slot * self.length),
        ]

    def locate(
        self, batch: ForwardBatch, requests: Ints, positions: Ints, rows: int | None
    ) -> Ints:
        """Where these tokens of these requests are in what `extend` returns."""
        ahead = positions - batch.starts[requests]
        new = (rows or len(batch.counts)) * self.length + offsets(batch.counts)[requests] + ahead
        return np.where(ahead < 0, requests * self.length + positions % self.length, new)

    def extend(
        self, layer: int, rows: Tensor, slots: Tensor, sources: Tensor, targets: Tensor
    ) -> Tensor:
        """Put the requests' rings before a step's [rows, heads, width], and update them."""
        held = self.cache.vectors[self.cache.index_of(layer), :, 0]
        rings = torch.unflatten(held, 0, (-1, self.length)).index_select(0, slots)
        extended = torch.cat((rings.flatten(0, 1), rows))
        held.index_copy_(0, targets, extended.index_select(0, sources))
        return extended
