"""Latent attention over the tokens that an indexer picks (DSA), and its reference.

The indexer caches one key for each *pool* of neighbouring tokens, which in most models is a single
token. A row's *picks* are the numbers of the pools that it reads: the best of those that are full,
and then the one that is still filling. How many of them count follows from the row's position.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mixfleet.executor.model.backends.torch.attention import Attend
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, padded
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.quantization.formats import bands
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES
from mixfleet.planner.models.architecture import Indexer
from mixfleet.planner.plan.placement import PAGE_TOKENS

TILE_BYTES = ATTENTION_WORKSPACE_BYTES // 2


def tokens_read(positions: Ints, indexer: Indexer) -> Ints:
    """How many tokens the row at each position attends to."""
    full, filling = np.divmod(positions + 1, indexer.pool)
    read: Ints = np.minimum(full, indexer.top_k // indexer.pool) * indexer.pool + filling
    return read


def key_slots(batch: ForwardBatch, pool: int) -> Ints:
    """Where the key goes of each pool that the step fills."""
    slots: Ints = batch.slots[(batch.positions + 1) % pool == 0] // pool
    return slots


class SparseAttend(Attend):
    """One step's sparse attention. It reads the `picks` that it was last given."""

    picks: Tensor  # [rows, Indexer.picks], in int32

    @abstractmethod
    def pick(self, layer: int, queries: Tensor, weights: Tensor, new_keys: Tensor) -> Tensor:
        """Cache the keys of the pools that the step fills, and give each row's picks.

        A pool's score is the sum over the indexer's heads of `weights * relu(query . key)`.
        `queries` is [rows, heads, width], `weights` [rows, heads], `new_keys` [pools, 1, width].
        """


class SparseAttention:
    def __init__(
        self, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int
    ) -> None:
        self.indexer, self.latents, self.keys, self.heads = indexer, latents, keys, heads

    def prepare(self, batch: ForwardBatch) -> SparseAttend:
        return _Gathering(self, batch)


class _Gathering(SparseAttend):
    def __init__(self, attention: SparseAttention, batch: ForwardBatch) -> None:
        self._attention, self._batch, indexer = attention, batch, attention.indexer
        self._read = tokens_read(batch.positions, indexer)
        on_device = partial(upload, device=attention.latents.vectors.device)
        self._pages, self._slots = on_device(batch.pages), on_device(batch.slots)
        self._key_slots = on_device(key_slots(batch, indexer.pool))
        # One for each row, as a column:
        self._tables = on_device(batch.by_row(batch.tables))[:, None]
        self._full_pools = on_device((batch.positions + 1) // indexer.pool)[:, None]
        self._counts = on_device(self._read)[:, None]

    def pick(self, layer: int, queries: Tensor, weights: Tensor, new_keys: Tensor) -> Tensor:
        cache, indexer, batch = self._attention.keys, self._attention.indexer, self._batch
        assert cache
        index, most = cache.index_of(layer), indexer.top_k // indexer.pool
        cache.store(index, self._key_slots, new_keys[:, None])
        picks = queries.new_zeros(len(queries), indexer.picks, dtype=torch.int32)
        totals = (batch.starts + batch.counts) // indexer.pool
        for first, count, total in np.stack(
            (offsets(batch.counts), batch.counts, totals), 1
        ).tolist():
            pools = torch.arange(total, device=queries.device)
            if total <= most:
                picks[first : first + count, :total] = pools
                continue
            slots = self._slots_of(self._tables[first], pools * indexer.pool) // indexer.pool
            keys = cache.gather(index, slots).flatten(1).float()
            for band in bands(count, TILE_BYTES // (4 * (indexer.heads + 2) * total)):
                rows = slice(first + band.start, first + band.stop)
                by_head = (queries[rows].float() @ keys.T).relu_()
                scores = torch.bmm(weights[rows, None].float(), by_head)[:, 0]
                scores.masked_fill_(pools >= self._full_pools[rows], -torch.inf)
                picks[rows, :most] = scores.topk(most).indices
        if indexer.pool > 1:
            picks.scatter_(1, self._full_pools.clamp(max=most), self._full_pools.int())
        return picks

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        cache, pool = self._attention.latents, self._attention.indexer.pool
        cache.store(layer, self._slots, keys_values[:, None])
        mixed = torch.empty_like(queries, memory_format=torch.contiguous_format)
        key_bytes = cache.gather_bytes + 12 * self._attention.heads + 64
        for rows in bands(len(queries), TILE_BYTES // (key_bytes * int(self._read.max()))):
            order = torch.arange(int(self._read[rows].max()), device=queries.device)
            # Padding reads the row's last token again, as any other slot may hold a NaN.
            read = order.minimum(self._counts[rows] - 1)
            positions = self.picks[rows].gather(1, read // pool) * pool + read % pool
            slots = self._slots_of(self._tables[rows], positions)
            latents = cache.gather(layer, slots.flatten()).view(len(slots), 1, len(order), -1)
            seen = (order < self._counts[rows])[:, None, None]
            found = scaled_dot_product_attention(queries[rows, None], latents, latents, seen)
            mixed[rows] = found[:, 0]
        return mixed.flatten(1)

    def _slots_of(self, tables: Tensor, positions: Tensor) -> Tensor:
        pages = self._pages[tables + positions // PAGE_TOKENS]
        return pages * PAGE_TOKENS + positions % PAGE_TOKENS


# From a layer's number, each row's key and gate side by side, and the gates' bias for each place in
# a pool, to the keys of the pools that the step fills.
PoolKeys = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KeyPooling:
    """Makes one key of a pool's: their mean, weighed in each value by a softmax of their gates."""

    ring: Ring

    def prepare(self, batch: ForwardBatch) -> PoolKeys:
        arrays = [
            upload(each, self.ring.cache.vectors.device) for each in self._arrays(batch, None)
        ]
        return partial(self._pool, arrays)

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        return self._arrays(batch, rows) or None

    def bind(self, pages: Tensor, *arrays: Tensor) -> PoolKeys:
        return partial(self._pool, arrays)

    def _arrays(self, batch: ForwardBatch, rows: int | None) -> list[Ints]:
        pool = self.ring.history + 1
        last = np.flatnonzero((batch.positions + 1) % pool == 0)[:, None]
        requests = batch.by_row(np.arange(len(batch.counts)))[last]
        positions = batch.positions[last] + np.arange(1 - pool, 1)
        members = padded(self.ring.locate(batch, requests, positions, rows), rows)
        ring = self.ring.lay_out(batch, rows)
        return [members.ravel(), *ring] if ring else []

    def _pool(self, arrays: Sequence[Tensor], layer: int, inputs: Tensor, bias: Tensor) -> Tensor:
        members, *ring = arrays
        extended = self.ring.extend(layer, inputs, *ring)
        pools = extended.index_select(0, members).view(-1, len(bias), inputs.shape[2])
        keys, gates = pools.tensor_split(2, 2)
        return (gates + bias).softmax(1).mul_(keys).sum(1, keepdim=True).to(inputs.dtype)
