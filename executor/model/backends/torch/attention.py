"""The interface of attention over a paged KV cache, and its reference: gather, then SDPA.

A request's rows are cut into pieces. Pieces of like size, within a factor of two in both queries
and keys, share a tile. So tiles pad little, and a step's calls grow with its bytes, not its
requests.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, runs
from mixfleet.executor.model.devices import fuses_attention, upload
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotation
from mixfleet.executor.model.quantization.formats import rms_norm
from mixfleet.planner.plan.placement import PAGE_TOKENS

# Padding up to this many keys costs less than another call.
FEW_KEYS = 256
# CUDA's fused attention copies a mask whose rows are not aligned.
KEY_ALIGNMENT = 16
INDEX_BYTES = 8


@dataclass(frozen=True)
class Footprint:
    """The scratch memory that attention takes."""

    query_bytes: int
    key_bytes: int
    pair_bytes: int  # for each query with each key


@dataclass(frozen=True)
class AttentionTile:
    """The pieces that one SDPA call takes. Padding repeats a piece's last query."""

    rows: Ints  # [pieces, queries], in the batch
    positions: Ints  # [pieces, queries]
    first_keys: Ints  # the first position that the piece attends to
    tables: Ints  # where its request's page table begins in `ForwardBatch.pages`
    keys: int


def cut_tiles(
    batch: ForwardBatch, window: int | None, footprint: Footprint, tile_bytes: int
) -> list[AttentionTile]:
    """Cut a batch into tiles of at most `tile_bytes`, beyond the keys and values of one request."""
    contexts = _aligned(batch.starts + batch.counts)
    strides = np.maximum(tile_bytes // (footprint.query_bytes + contexts * footprint.pair_bytes), 1)
    piece_counts = -(-batch.counts // strides)
    requests = np.repeat(np.arange(len(strides)), piece_counts)
    skipped = runs(np.zeros_like(strides), piece_counts) * strides[requests]

    queries = np.minimum(strides[requests], batch.counts[requests] - skipped)
    first_rows = offsets(batch.counts)[requests] + skipped
    starts = batch.starts[requests] + skipped
    first_keys = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
    keys = _aligned(starts + queries - first_keys)
    tables = batch.tables[requests]

    def tile(pieces: Ints) -> AttentionTile:
        ahead = np.minimum(np.arange(queries[pieces].max()), queries[pieces, None] - 1)
        return AttentionTile(
            rows=first_rows[pieces, None] + ahead,
            positions=starts[pieces, None] + ahead,
            first_keys=first_keys[pieces],
            tables=tables[pieces],
            keys=int(keys[pieces].max()),
        )

    tiles = []
    sizes = _doublings(queries) * 64 + _doublings(np.maximum(keys, FEW_KEYS))
    for size in np.unique(sizes):
        alike = np.flatnonzero(sizes == size)
        height, width = int(queries[alike].max()), int(keys[alike].max())
        piece_bytes = height * footprint.query_bytes + width * footprint.key_bytes
        room = max(tile_bytes // (piece_bytes + height * width * footprint.pair_bytes), 1)
        tiles += [tile(alike[first : first + room]) for first in range(0, len(alike), room)]
    return tiles


def _aligned(keys: Ints) -> Ints:
    return -(-keys // KEY_ALIGNMENT) * KEY_ALIGNMENT


def _doublings(counts: Ints) -> Ints:
    doublings: Ints = np.ceil(np.log2(counts)).astype(np.int64)
    return doublings


@dataclass(frozen=True)
class HeadNorm:
    weight: Tensor  # a row for each query head, then each key head; or one for a latent
    eps: float


class Attend(ABC):
    """One step's attention."""

    @abstractmethod
    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        """Cache one layer's new keys and values, and attend: [rows, heads * width].

        `queries` is [rows, heads, width], and `keys_values` [rows, 2 * kv_heads, width].
        A latent is both key and value, so comes as [rows, 1, width].
        The result may overwrite the queries.
        """

    def grouped(
        self, layer: int, qkv: Tensor, heads: int, rotation: Rotation, norm: HeadNorm | None
    ) -> Tensor:
        """Norm, rotate, cache and attend, from [rows, heads + 2 * kv_heads, width]."""
        # Changed in place, so that keys stay beside values and one copy caches both.
        queries_keys = qkv[:, : (heads + qkv.shape[1]) // 2]
        if norm:
            torch.mul(rms_norm(queries_keys, None, norm.eps), norm.weight, out=queries_keys)
        rotation.apply_(queries_keys)
        return self(layer, qkv[:, :heads], qkv[:, heads:])

    def latent(self, layer: int, vectors: Tensor, rotation: Rotation, norm: HeadNorm) -> Tensor:
        """Norm, rotate, cache and attend, from [rows, heads + 1, width], whose last is the latent.

        The norm covers the latent's first values, and RoPE the rest of every vector.
        """
        rank = len(norm.weight)
        vectors[:, -1, :rank] = rms_norm(vectors[:, -1, :rank], norm.weight, norm.eps)
        rotation.apply_(vectors[..., rank:])
        return self(layer, vectors[:, :-1], vectors[:, -1:])


class AttentionBackend(Protocol):
    """All that the decoder knows of attention and its cache."""

    cache: KvCache

    def prepare(self, batch: ForwardBatch) -> Attend:
        """Do once for a step what its layers have in common."""


@dataclass(frozen=True)
class _Lookup:
    """A tile as the device needs it."""

    rows: Tensor
    slots: Tensor  # in the cache, of each piece's keys
    mask: Tensor  # [pieces, 1, queries * group, keys], to be added to the scores


@dataclass(frozen=True)
class _Prepared(Attend):
    attend: Callable[[int, Tensor, Tensor], Tensor]

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        return self.attend(layer, queries, keys_values)


class PagedAttention:
    def __init__(
        self, cache: KvCache, windows: Sequence[int | None], heads: int, workspace_bytes: int
    ) -> None:
        self.cache = cache
        self._windows = windows
        self._dtype, self._device = cache.dtype, cache.vectors.device
        self._kv_heads, self._width = cache.vectors.shape[3:]
        self._group = heads // self._kv_heads
        # Half for the tile in hand, and half for lookups that are kept from layer to layer.
        self._tile_bytes = self._kept_bytes = workspace_bytes // 2
        value_bytes = self._dtype.itemsize
        score_bytes = 0 if fuses_attention(self._device) else 3 * heads * torch.float32.itemsize
        self._footprint = Footprint(
            query_bytes=4 * heads * self._width * value_bytes,
            key_bytes=cache.gather_bytes + 5 * INDEX_BYTES,
            pair_bytes=self._group * value_bytes + 2 + score_bytes,
        )

    def prepare(self, batch: ForwardBatch) -> Attend:
        pages = upload(batch.pages, self._device)
        new_slots = upload(batch.slots, self._device)
        tiles = {
            window: cut_tiles(batch, window, self._footprint, self._tile_bytes)
            for window in set(self._windows)
        }
        kept, room_bytes = {}, self._kept_bytes
        for window in tiles:
            for index, tile in enumerate(tiles[window]):
                room_bytes -= self._lookup_bytes(tile)
                if room_bytes >= 0:
                    kept[window, index] = self._look_up(tile, window, pages)
        # The usual decode step, whose rows need no sorting into tiles and back.
        in_order = {
            window: np.array_equal(tiles[window][0].rows.ravel(), np.arange(len(batch.tokens)))
            for window in tiles
        }

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            window = self._windows[layer]
            entries = torch.unflatten(keys_values, 1, (-1, self._kv_heads))
            self.cache.store(layer, new_slots, entries)
            if in_order[window] and (window, 0) in kept:
                return self._attend(queries, layer, kept[window, 0])
            mixed = queries.flatten(1)  # no tile reads the rows of another
            for index, tile in enumerate(tiles[window]):
                lookup = kept.get((window, index)) or self._look_up(tile, window, pages)
                part = self._attend(queries.index_select(0, lookup.rows), layer, lookup)
                mixed.index_copy_(0, lookup.rows, part)
                del lookup, part  # before the next tile's are made
            return mixed

        return _Prepared(attend)

    def _lookup_bytes(self, tile: AttentionTile) -> int:
        mask_bytes = tile.rows.size * tile.keys * self._group * self._dtype.itemsize
        return mask_bytes + (tile.rows.size + len(tile.rows) * tile.keys) * INDEX_BYTES

    def _look_up(self, tile: AttentionTile, window: int | None, pages: Tensor) -> _Lookup:
        device = self._device
        queries = upload(tile.positions, device)
        keys = upload(tile.first_keys, device)[:, None] + torch.arange(tile.keys, device=device)
        # Padding reads the piece's own last key again. Any other slot may hold a NaN left by a
        # failed request, and a NaN poisons the output even where it is masked.
        read = keys.minimum(queries[:, -1:])
        held_in = pages[upload(tile.tables, device)[:, None] + read // PAGE_TOKENS]
        slots = held_in * PAGE_TOKENS + read % PAGE_TOKENS
        queries, keys = queries[:, :, None, None], keys[:, None, None, :]
        unseen = keys > queries
        if window:
            unseen |= keys <= queries - window
        shape = (*tile.rows.shape, self._group, tile.keys)
        mask = torch.zeros(shape, dtype=self._dtype, device=device).masked_fill_(unseen, -torch.inf)
        rows = upload(tile.rows.ravel(), device)
        return _Lookup(rows, slots.flatten(), mask.flatten(1, 2).unsqueeze(1))

    def _attend(self, queries: Tensor, layer: int, lookup: _Lookup) -> Tensor:
        """Attend for one tile. A KV head takes its whole group, so no key is read twice."""
        pieces, gathered = len(lookup.mask), self.cache.gather(layer, lookup.slots)
        parts = gathered.view(pieces, -1, *gathered.shape[1:]).permute(2, 0, 3, 1, 4)
        keys, values = parts[0], parts[-1]
        grouped = queries.view(pieces, -1, self._kv_heads, self._group, self._width).transpose(1, 2)
        mixed = scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, lookup.mask)
        return mixed.view(grouped.shape).transpose(1, 2).reshape(len(queries), -1)
