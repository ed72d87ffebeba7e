"""Sparse attention on Triton: score each row's pools, pick the best, and attend over those.

The rows' scores lie end to end, so no work goes on padding them to the longest context. Attention
is the paged kernel's, with every row as a request of its own whose keys are looked up in its picks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.sparse_attention import (
    TILE_BYTES,
    SparseAttend,
    SparseAttention,
    key_slots,
    tokens_read,
)
from mixfleet.executor.model.backends.triton.attention import (
    LEAST_SIDE,
    TritonAttention,
    TritonStep,
)
from mixfleet.executor.model.backends.triton.codes import FP8_UNIT, as_bytes, widen
from mixfleet.executor.model.backends.triton.store import store
from mixfleet.executor.model.backends.triton.target import Target, parts_of, power_above
from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, padded
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotation
from mixfleet.planner.models.architecture import Indexer
from mixfleet.planner.plan.placement import PAGE_TOKENS

MOST_SCORES = TILE_BYTES // 4  # in hand at once
SCORED_KEYS = 64  # in one tile
SIFTED_SCORES = 2048  # likewise
# A row's page table, its full pools, and where their scores begin.
ROW_FIELDS = 3


class TritonSparseAttention(SparseAttention):
    def __init__(
        self, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int, target: Target
    ) -> None:
        super().__init__(indexer, latents, keys, heads)
        self.target = target
        self._paged = TritonAttention(latents, [None] * len(latents.layers), heads, target)

    def prepare(self, batch: ForwardBatch) -> SparseAttend:
        rows, bands, scores = self._rows(batch)
        arrays = batch.pages, key_slots(batch, self.indexer.pool), rows.ravel(), batch.slots
        pieces = self._paged.cut_decodes(self._row_by_row(batch))
        pages, *others = (upload(each, self.latents.vectors.device) for each in (*arrays, pieces))
        return replace(self.bind(pages, *others), bands=bands, scores=scores)

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        table, bands, _ = self._rows(batch)
        if len(bands) > 1:
            return None
        return [
            padded(key_slots(batch, self.indexer.pool), rows, -1),
            padded(table, rows).ravel(),
            padded(batch.slots, rows, -1),
            self._paged.padded_decodes(self._row_by_row(batch), rows),
        ]

    def bind(self, pages: Tensor, key_slots: Tensor, rows: Tensor, *paged: Tensor) -> "_SparseStep":
        step = self._paged.bind(pages, *paged)
        return _SparseStep(self, step, key_slots, rows.view(-1, ROW_FIELDS))

    def _rows(self, batch: ForwardBatch) -> tuple[Ints, list[slice], int]:
        """Each row's fields, the bands of rows scored at once, and a band's most scores."""
        pools = (batch.positions + 1) // self.indexer.pool
        scored = np.where(pools > self.indexer.top_k // self.indexer.pool, pools, 0)
        before, bands, first, most = offsets(scored), [], 0, 1
        while first < len(pools):
            before[first:] -= before[first]
            end = first + max(
                int(np.searchsorted(before[first:] + scored[first:], MOST_SCORES, "right")), 1
            )
            bands.append(slice(first, end))
            first, most = end, max(most, int(before[end - 1] + scored[end - 1]))
        if most > MOST_SCORES:  # one row alone has more, and no graph has room for them
            bands.append(slice(0, 0))
        return np.stack((batch.by_row(batch.tables), pools, before), 1), bands, most

    def _row_by_row(self, batch: ForwardBatch) -> ForwardBatch:
        """The batch with each row as a request, whose context is the tokens that it reads."""
        ones, page_counts = np.ones_like(batch.tokens), np.zeros_like(batch.tokens)
        page_counts[np.cumsum(batch.counts) - 1] = batch.page_counts  # so that rows share a table
        starts = tokens_read(batch.positions, self.indexer) - 1
        return replace(batch, starts=starts, counts=ones, page_counts=page_counts)


@dataclass
class _SparseStep(SparseAttend):
    attention: TritonSparseAttention
    paged: TritonStep
    key_slots: Tensor
    rows: Tensor
    bands: Sequence[slice] = (slice(None),)
    scores: int = MOST_SCORES
    picks: Tensor = field(default_factory=lambda: torch.empty(0))

    def pick(self, layer: int, queries: Tensor, weights: Tensor, new_keys: Tensor) -> Tensor:
        cache, indexer = self.attention.keys, self.attention.indexer
        assert cache
        index, most = cache.index_of(layer), indexer.top_k // indexer.pool
        if len(new_keys):
            store(cache, index, self.key_slots, new_keys)
        picks = queries.new_zeros(len(queries), indexer.picks, dtype=torch.int32)
        scores = queries.new_empty(self.scores, dtype=torch.float32)
        for band in self.bands:
            if not (count := len(rows := self.rows[band])):
                continue
            _score[(count, parts_of(self.attention.target.programs, count))](
                queries[band],
                weights[band],
                weights.stride(0),
                as_bytes(cache.vectors[index]),
                None if cache.scales is None else cache.scales[index],
                self.paged.pages,
                rows,
                scores,
                most=most,
                page_keys=PAGE_TOKENS // indexer.pool,
                heads=indexer.heads,
                width=indexer.head_dim,
                padded_heads=max(power_above(indexer.heads), LEAST_SIDE),
                padded_width=max(power_above(indexer.head_dim), LEAST_SIDE),
                tile_keys=SCORED_KEYS if self.attention.target.tensor_cores else LEAST_SIDE,
            )
            _pick[(count,)](
                rows, scores, picks[band], most, indexer.picks, SIFTED_SCORES, num_warps=8
            )
        return picks

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        return self._reading_picks()(layer, queries, keys_values)

    def latent(self, layer: int, vectors: Tensor, rotation: Rotation, norm: HeadNorm) -> Tensor:
        return self._reading_picks().latent(layer, vectors, rotation, norm)

    def _reading_picks(self) -> TritonStep:
        return replace(self.paged, picks=self.picks, pool=self.attention.indexer.pool)


@triton.jit
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    scores: tl.tensor,
    most: tl.constexpr,
    page_keys: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Scores a row's pools, unless it reads them all. Its programs take the tiles in turn."""
    row = tl.program_id(0).to(tl.int64)
    table, pools = tl.load(rows + row * 3), tl.load(rows + row * 3 + 1).to(tl.int32)
    if pools <= most:
        return
    head, column = tl.arange(0, padded_heads), tl.arange(0, padded_width)[None, :]
    real = (head < heads)[:, None] & (column < width)
    query = tl.load(queries + (row * heads + head[:, None]) * width + column, real, other=0.0)
    weight = tl.load(weights + row * weights_stride + head, head < heads, other=0.0).to(tl.float32)
    out = scores + tl.load(rows + row * 3 + 2)
    for first in range(tl.program_id(1) * tile_keys, pools, tl.num_programs(1) * tile_keys):
        pool = first + tl.arange(0, tile_keys)
        held = pool < pools
        slot = (
            tl.load(pages + table + pool // page_keys, held, other=0) * page_keys + pool % page_keys
        )
        codes = tl.load(
            cache + slot[:, None] * width + column, held[:, None] & (column < width), other=0
        )
        products = tl.dot(widen(codes).to(query.dtype), tl.trans(query), input_precision="ieee")
        total = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        if scales is not None:
            unit: tl.constexpr = FP8_UNIT if cache.dtype.element_ty == tl.uint8 else 1.0
            total *= tl.load(scales + slot, held, other=0.0).to(tl.float32) * unit
        tl.store(out + pool, total, held)


@triton.jit
def _pick(
    rows: tl.tensor,
    scores: tl.tensor,
    picks: tl.tensor,
    most: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Lists a row's best pools in order of position. A radix select finds the least of them."""
    row = tl.program_id(0).to(tl.int64)
    pools, out = tl.load(rows + row * 3 + 1).to(tl.int32), picks + row * columns
    own, lane = scores + tl.load(rows + row * 3 + 2), tl.arange(0, tile)
    if columns > most:  # the pool that is still filling
        tl.store(out + tl.minimum(pools, most), pools)
    if pools <= most:
        for first in range(0, pools, tile):
            tl.store(out + first + lane, first + lane, first + lane < pools)
        return

    least, wanted = tl.zeros([], tl.int32), tl.full([], most, tl.int32)
    for byte in tl.static_range(4):  # from the highest
        counts = tl.zeros([256], tl.int32)
        for first in range(0, pools, tile):
            held = first + lane < pools
            leading = _ordered(own + first + lane, held) >> (24 - 8 * byte)
            if byte == 0:
                counts += tl.histogram(leading + 128, 256, mask=held)
            else:
                counts += tl.histogram(leading & 255, 256, mask=held & (leading >> 8 == least))
        above = tl.sum(counts) - tl.cumsum(counts)
        digit = tl.sum((above >= wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(tl.arange(0, 256) == digit, above, 0))
        least = digit - 128 if byte == 0 else least * 256 + digit

    taken = tl.zeros([], tl.int32)
    for first in range(0, pools, tile):  # `wanted` is now how many of those that tie to take
        held = first + lane < pools
        key = _ordered(own + first + lane, held)
        ties = (held & (key == least)).to(tl.int32)
        chosen = (held & (key > least)) | ((ties == 1) & (tl.cumsum(ties) <= wanted))
        places = taken + tl.cumsum(chosen.to(tl.int32))
        tl.store(out + places - 1, first + lane, chosen)
        taken, wanted = tl.max(places), wanted - tl.sum(ties)


@triton.jit
def _ordered(scores: tl.tensor, held: tl.tensor) -> tl.tensor:
    """Load floats as integers that compare as they do."""
    bits = tl.load(scores, held, other=0.0).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
