"""Paged attention on Triton: one launch for the decodes of a step, and one for its prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.attention import Attend, HeadNorm
from mixfleet.executor.model.backends.triton import attention_kernels
from mixfleet.executor.model.backends.triton.codes import as_bytes
from mixfleet.executor.model.backends.triton.pieces import FIELDS, cut_pieces
from mixfleet.executor.model.backends.triton.store import store
from mixfleet.executor.model.backends.triton.target import (
    Target,
    parts_of,
    power_above,
    power_below,
)
from mixfleet.executor.model.batch import ForwardBatch, Ints, padded
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotation

FEW_QUERIES = 16  # a request with no more is a decode, perhaps with drafts
LEAST_SIDE = 16  # of a matmul's inner dimension
NO_WINDOW = 2**30


@dataclass(frozen=True)
class Tiles:
    pairs: int
    keys: int
    warps: int
    stages: int


class TritonAttention:
    def __init__(
        self, cache: KvCache, windows: Sequence[int | None], heads: int, target: Target
    ) -> None:
        self.cache = cache
        self._windows = [window or NO_WINDOW for window in windows]
        self._parts, self._kv_heads, self._width = cache.vectors.shape[2:]
        self._group = heads // self._kv_heads
        self._body = max(power_below(self._width), LEAST_SIDE)
        rest = self._width - self._body
        self._tail = max(power_above(rest), LEAST_SIDE) if rest > 0 else 0
        self._narrow, self._wide = self._tiles(target)
        self._most_split = max(target.programs // self._kv_heads, 2)

    def prepare(self, batch: ForwardBatch) -> Attend:
        few, device = batch.counts <= FEW_QUERIES, self.cache.vectors.device
        decodes = self.cut_decodes(batch, np.flatnonzero(few))
        prompts = cut_pieces(batch, np.flatnonzero(~few), self._group, self._wide.pairs, None, 0)
        slots, pages, *pieces = (
            upload(a, device) for a in (batch.slots, batch.pages, decodes, prompts)
        )
        return TritonStep(self, slots, pages, decodes=pieces[0], prompts=pieces[1])

    def lay_out(self, batch: ForwardBatch, rows: int) -> list[Ints] | None:
        """A graph's arrays, or None unless the batch is all decodes. Padding has slot -1."""
        if batch.counts.max(initial=0) > FEW_QUERIES:
            return None
        return [padded(batch.slots, rows, -1), self.padded_decodes(batch, rows)]

    def bind(self, pages: Tensor, slots: Tensor, decodes: Tensor) -> "TritonStep":
        return TritonStep(self, slots, pages, decodes.view(-1, FIELDS), decodes[:0])

    def cut_decodes(self, batch: ForwardBatch, requests: Ints | None = None) -> Ints:
        """The pieces of these requests, or of all."""
        requests = np.arange(len(batch.counts)) if requests is None else requests
        widest, pairs = max(self._windows), self._narrow.pairs
        return cut_pieces(batch, requests, self._group, pairs, widest, self._most_split)

    def padded_decodes(self, batch: ForwardBatch, rows: int) -> Ints:
        most = rows * parts_of(self._group, self._narrow.pairs) + self._most_split
        return padded(self.cut_decodes(batch), most).ravel()

    def attend(self, layer: int, queries: Tensor, step: "TritonStep") -> Tensor:
        """Attend over what is in the cache, and overwrite the queries with the result."""
        queries = queries.contiguous()
        if len(step.decodes):
            shape = (self._most_split, self._kv_heads, self._narrow.pairs)
            sums = queries.new_empty(*shape, self._width, dtype=torch.float32)
            logs = queries.new_empty(shape, dtype=torch.float32)
            self._launch(layer, queries, step, step.decodes, self._narrow, sums, logs)
            attention_kernels.merge[(self._kv_heads, min(len(step.decodes), self._most_split))](
                queries,
                step.decodes,
                sums,
                logs,
                kv_heads=self._kv_heads,
                group=self._group,
                width=self._width,
                tile_pairs=self._narrow.pairs,
                columns=min(self._body, 128),
            )
        if len(step.prompts):
            self._launch(layer, queries, step, step.prompts, self._wide)
        return queries.flatten(1)

    def _launch(
        self,
        layer: int,
        queries: Tensor,
        step: "TritonStep",
        pieces: Tensor,
        tiles: Tiles,
        sums: Tensor | None = None,
        logs: Tensor | None = None,
    ) -> None:
        attention_kernels.attend[(len(pieces) * self._kv_heads,)](
            queries,
            as_bytes(self.cache.vectors[layer]),
            None if self.cache.scales is None else self.cache.scales[layer],
            step.pages,
            step.picks,
            pieces,
            sums,
            logs,
            self._windows[layer],
            sharpness=math.log2(math.e) / math.sqrt(self._width),
            kv_heads=self._kv_heads,
            group=self._group,
            latent=self._parts == 1,
            pool=step.pool,
            pick_columns=0 if step.picks is None else step.picks.shape[1],
            width=self._width,
            body=self._body,
            tail=self._tail,
            tile_pairs=tiles.pairs,
            tile_keys=tiles.keys,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )

    def _tiles(self, target: Target) -> tuple[Tiles, Tiles]:
        """Size the tiles of decodes and prompts. Registers bound pairs; shared memory, keys."""
        if not target.tensor_cores or self.cache.dtype == torch.float32:
            most = min(power_below(4096 // self._body), 32)
            narrow = min(power_above(self._group), most)
            return Tiles(narrow, LEAST_SIDE, 4, 1), Tiles(most, LEAST_SIDE, 8, 1)
        vector_bytes = (self._body + self._tail) * max(self.cache.vectors.itemsize, 2)

        def fitted(pairs: int, warps: int) -> Tiles:
            vectors = target.shared_bytes * 7 // 8 // vector_bytes - pairs
            keys = min(power_below(vectors // (2 * self._parts)), 8192 // self._body, 64)
            # The page table takes half of the stages, so five keep two tiles of keys on their way.
            return Tiles(pairs, max(keys, LEAST_SIDE), warps, 5 if keys >= LEAST_SIDE else 3)

        pairs = max(min(16384 // self._body, 128), 16)
        return fitted(16, 4), fitted(pairs, 8)


@dataclass(frozen=True)
class TritonStep(Attend):
    attention: TritonAttention
    slots: Tensor
    pages: Tensor
    decodes: Tensor
    prompts: Tensor
    picks: Tensor | None = None  # for sparse attention: each row's pools of so many tokens
    pool: int = 1

    def __call__(self, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        store(self.attention.cache, layer, self.slots, keys_values)
        return self.attention.attend(layer, queries, self)

    def grouped(
        self, layer: int, qkv: Tensor, heads: int, rotation: Rotation, norm: HeadNorm | None
    ) -> Tensor:
        queries = store(self.attention.cache, layer, self.slots, qkv, rotation, norm)
        return self.attention.attend(layer, queries, self)

    def latent(self, layer: int, vectors: Tensor, rotation: Rotation, norm: HeadNorm) -> Tensor:
        queries = store(self.attention.cache, layer, self.slots, vectors, rotation, norm)
        return self.attention.attend(layer, queries, self)
