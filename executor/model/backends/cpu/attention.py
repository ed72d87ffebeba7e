"""Paged attention on the compiled kernels, which read the cache where it lies."""

from collections.abc import Sequence
from ctypes import CDLL, addressof, byref, c_int64

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.cpu.library import (
    FORMATS,
    CacheView,
    RotationView,
    StepView,
    address,
)
from mixfleet.executor.model.backends.torch.attention import Attend, HeadNorm
from mixfleet.executor.model.batch import ForwardBatch, offsets, runs
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotation
from mixfleet.planner.plan.placement import PAGE_TOKENS


class InPlaceAttention:
    def __init__(
        self, library: CDLL, cache: KvCache, windows: Sequence[int | None], heads: int
    ) -> None:
        self.library, self.cache = library, cache
        self.windows = (c_int64 * len(windows))(*(window or 0 for window in windows))
        vectors = cache.vectors
        format = FORMATS[vectors.dtype]
        self.view = CacheView(
            address(vectors), address(cache.scales), format, *vectors.shape[1:], heads
        )

    @staticmethod
    def takes(library: CDLL, cache: KvCache) -> bool:
        vectors, lanes = cache.vectors, library.bundle_queries() // 2
        return vectors.dtype in FORMATS and vectors.shape[-1] % lanes == 0

    def prepare(self, batch: ForwardBatch) -> "InPlaceStep":
        return InPlaceStep(self, batch)


class InPlaceStep(Attend):
    def __init__(self, attention: InPlaceAttention, batch: ForwardBatch) -> None:
        self.attention, cache = attention, attention.view
        # The kernels trust these, where torch would have checked each index.
        if (batch.starts + batch.counts > batch.page_counts * PAGE_TOKENS).any():
            raise IndexError("A request has tokens beyond its pages.")
        if batch.pages.min() < 0 or batch.pages.max() >= cache.slots // PAGE_TOKENS:
            raise IndexError("A request has pages beyond the cache.")

        size = attention.library.bundle_queries()
        queries = batch.counts * (cache.heads // cache.kv_heads)
        bundled = 2 * queries >= size
        lone_rows, bundles = np.flatnonzero(batch.by_row(~bundled)), np.empty((0, 2))
        if bundled.any():
            counts = -(-queries // size) * bundled
            skipped = runs(np.zeros_like(counts), counts) * size
            firsts = np.repeat(offsets(queries), counts) + skipped
            bundles = np.stack((firsts, np.minimum(np.repeat(queries, counts) - skipped, size)), 1)
        tables = batch.by_row(batch.tables)
        self._arrays = [
            np.ascontiguousarray(array, np.int64)
            for array in (batch.pages, batch.positions, tables, lone_rows, bundles)
        ]
        addresses = (array.ctypes.data for array in self._arrays)
        self.view = StepView(
            addressof(cache), *addresses, len(tables), len(lone_rows), len(bundles)
        )

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        queries, entries = _by_row(queries), _by_row(keys_values)
        mixed = torch.empty(queries.shape, dtype=torch.float32)
        self.attention.library.attend(
            byref(self.view),
            layer,
            self.attention.windows[layer],
            *(queries.data_ptr(), queries.stride(0), entries.data_ptr(), entries.stride(0)),
            mixed.data_ptr(),
        )
        return mixed

    def grouped(
        self, layer: int, qkv: Tensor, heads: int, rotation: Rotation, norm: HeadNorm | None
    ) -> Tensor:
        qkv, (weight, eps) = qkv.contiguous(), (norm.weight, norm.eps) if norm else (None, 0)
        self.attention.library.rotate(
            byref(self.view), qkv.data_ptr(), byref(rotation_view(rotation)), address(weight), eps
        )
        return self(layer, qkv[:, :heads], qkv[:, heads:])


def rotation_view(rotation: Rotation) -> RotationView:
    rope = rotation.rope
    return RotationView(address(rotation.cos), address(rotation.sin), rope.dims, rope.interleaved)


def _by_row(heads: Tensor) -> Tensor:
    """[rows, heads * width], where only the rows may lie apart."""
    rows = heads.flatten(1)
    return rows if rows.stride(1) == 1 else rows.contiguous()
