"""One rank's caches, in any format: KV, an indexer's keys and recurrent state."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.pools import Pool, PoolName, pools_of
from mixfleet.executor.model.quantization.formats import CODES, decode, encode
from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats, Limits, Shard, Span, length
from mixfleet.planner.scheduling.host_tier import Table

# As wide in range as float32. Codes are rounded against the stored scale, so no precision is lost.
SCALE_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class KvCache:
    """A rank's part of one pool, in one tensor that `spec` shapes.

    A token's slot is `page * PAGE_TOKENS + offset`. In 8 bits, each vector has a scale of its own.
    """

    spec: CacheSpec
    layers: Sequence[int]  # numbered as in the whole model, as are the heads
    kv_heads: Span  # latent attention has one
    dtype: torch.dtype  # of what goes in and comes out
    vectors: Tensor  # [layers, slots, 2 or 1, kv_heads, width]
    scales: Tensor | None = None  # the same, with a width of one

    @classmethod
    def allocate(
        cls,
        spec: CacheSpec,
        layers: Sequence[int],
        kv_heads: Span,
        slots: int,
        formats: Formats,
        device: torch.device,
    ) -> "KvCache":
        shape = (len(layers), slots, spec.vectors, length(kv_heads))
        # Zeroed, so that a CPU's memory is taken now and not under load.
        vectors = torch.zeros(*shape, spec.width, dtype=(DTYPES | CODES)[formats.kv], device=device)
        scaled = formats.kv in CODES
        scales = torch.zeros(*shape, 1, dtype=SCALE_DTYPE, device=device) if scaled else None
        return cls(spec, layers, kv_heads, DTYPES[formats.dtype], vectors, scales)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.vectors] if self.scales is None else [self.vectors, self.scales]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def gather_bytes(self) -> int:
        """The most that `gather` takes for each slot. FP8 passes through 16 bits."""
        held = self.vectors[0, 0]
        if held.dtype == self.dtype:
            return held.nbytes
        return held.numel() * (max(held.itemsize, 3) + self.dtype.itemsize + 1)

    def index_of(self, layer: int) -> int:
        """How many of its layers come before this one of the model."""
        return bisect_left(self.layers, layer)

    def gather(self, index: int, slots: Tensor) -> Tensor:
        """Decode some slots of its layer `index`, as [slots, 2 or 1, kv_heads, width]."""
        return self._gather(index, slots, slice(None))

    def store(self, index: int, slots: Tensor, new: Tensor) -> None:
        self._store(index, slots, slice(None), new)

    def read(self, layers: Span, kv_heads: Span, slots: Tensor) -> Tensor:
        """Decode some slots of a span of layers, as [layers, slots, 2 or 1, kv_heads, width]."""
        return self._gather(slice(*map(self.index_of, layers)), slots, self._local(kv_heads))

    def write(self, layers: Span, kv_heads: Span, slots: Tensor, entries: Tensor) -> None:
        """Take what any cache's `read` gave, whatever its format and dtype."""
        self._store(slice(*map(self.index_of, layers)), slots, self._local(kv_heads), entries)

    def _gather(self, layers: int | slice, slots: Tensor, heads: slice) -> Tensor:
        held = self.vectors[layers, :, :, heads]
        if self.scales is None:
            return held.index_select(-4, slots).to(self.dtype)
        codes = held.view(torch.uint8).index_select(-4, slots).view(held.dtype)
        return decode(codes, self.scales[layers, :, :, heads].index_select(-4, slots), self.dtype)

    def _store(self, layers: int | slice, slots: Tensor, heads: slice, new: Tensor) -> None:
        held = self.vectors[layers, :, :, heads]
        if self.scales is None:
            held.index_copy_(-4, slots, new.to(held.dtype))
            return
        codes, scales = encode(new, held.dtype, SCALE_DTYPE)
        # As bytes, because a CPU cannot index FP8.
        held.view(torch.uint8).index_copy_(-4, slots, codes.view(torch.uint8))
        self.scales[layers, :, :, heads].index_copy_(-4, slots, scales)

    def _local(self, kv_heads: Span) -> slice:
        return slice(kv_heads[0] - self.kv_heads[0], kv_heads[1] - self.kv_heads[0])


@dataclass(frozen=True)
class CacheSize:
    """How many numbers each of the scheduler's tables has."""

    pages: int
    window_pages: int = 0  # with none, layers with a window keep every token in the main pages
    states: int = 1
    drafts: int = 0  # that a request may have unjudged

    @classmethod
    def of(cls, limits: Limits, side: SidePools) -> "CacheSize":
        pages, running = limits.kv_tokens // PAGE_TOKENS, limits.max_sequences
        windows = side.window_pages(pages, running, limits.max_batch_tokens) if side.window else 0
        return cls(pages, int(windows), side.state_slots(running), side.drafts)

    def count(self, table: Table) -> int:
        return {"pages": self.pages, "window": self.window_pages, "state": self.states}[table]


@dataclass(frozen=True)
class RankCache:
    """All that a rank caches: its part of each pool in which its layers and heads have entries."""

    pools: Mapping[PoolName, Pool]
    parts: Mapping[PoolName, KvCache]
    size: CacheSize
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def allocate(
        cls,
        model: Architecture,
        shard: Shard,
        layers: Span,
        size: CacheSize,
        formats: Formats,
        device: torch.device,
    ) -> "RankCache":
        pools, parts = {}, {}
        for name, pool in pools_of(model, size.drafts, slides=bool(size.window_pages)).items():
            held, heads = pool.within(layers), pool.heads_of(model, shard)
            if held and length(heads):
                # The padding of a graph writes its state to one more slot.
                spare = 1 if pool.table == "state" else 0
                slots = (size.count(pool.table) + spare) * pool.page_slots
                own = pool.formats_in(formats)
                pools[name] = pool
                parts[name] = KvCache.allocate(pool.spec, held, heads, slots, own, device)
        return cls(pools, parts, size, DTYPES[formats.dtype], device)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def by_page(self, table: Table) -> list[Tensor]:
        """View the tensors that a table numbers, each as [numbers, layers, bytes]."""
        views, count = [], self.size.count(table)
        for name, pool in self.pools.items():
            for tensor in self.parts[name].tensors if pool.table == table else ():
                whole = tensor[:, : count * pool.page_slots].view(torch.uint8)
                views.append(whole.view(len(tensor), count, -1).transpose(0, 1))
        return views

    def copy_state(self, source: int, target: int) -> None:
        for slots in self.by_page("state"):
            slots[target] = slots[source]
