"""Cuts a KV transfer into parcels, and takes each from the cache to host memory and back.

A pool's *entries* are numbered by position, as both ends number them whatever their pages.
"""

from collections.abc import Iterator

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from mixfleet.executor.engines.native.kv_transfer.routes import TransferRoute
from mixfleet.executor.engines.native.messages import Extent
from mixfleet.executor.model.devices import DTYPES, upload
from mixfleet.executor.model.kv_cache import SCALE_DTYPE, RankCache
from mixfleet.executor.model.pools import Pool, PoolName
from mixfleet.executor.model.quantization.formats import CODES, bands, decode, encode
from mixfleet.planner.plan.placement import PAGE_TOKENS, Span, length
from mixfleet.planner.scheduling.kv_pages import pages_for

PARCEL_BYTES = 2**24  # on the card. Each costs its thread one wait for the card.


class Label(Struct, array_like=True):
    """Says what a parcel holds."""

    hand_off: int
    pool: PoolName
    layers: Span
    kv_heads: Span
    entries: Span
    format: str


def entries_of(pool: Pool, extent: Extent) -> Span:
    """The entries of a pool that go with an extent. Windows and state go with the last alone."""
    start, end = extent.positions
    if pool.table == "pages":
        return start * pool.page_slots // PAGE_TOKENS, end * pool.page_slots // PAGE_TOKENS
    if not extent.side:
        return 0, 0
    if pool.table == "window":
        return max(end - pool.reach + 1, 0) // PAGE_TOKENS * PAGE_TOKENS, end
    return (0, 1) if pool.name == "recurrence" else (max(end - pool.reach, 0), end)


def count_of(cache: RankCache, label: Label) -> int:
    """A parcel's cells: one for each layer, head and entry."""
    return (
        len(cache.pools[label.pool].within(label.layers))
        * length(label.kv_heads)
        * length(label.entries)
    )


def count_in(cache: RankCache, extent: Extent) -> int:
    """The cells of an extent that this rank holds."""
    return sum(
        len(part.layers) * length(part.kv_heads) * length(entries_of(cache.pools[name], extent))
        for name, part in cache.parts.items()
    )


def cut(cache: RankCache, hand_off: int, route: TransferRoute, extent: Extent) -> Iterator[Label]:
    """Cut a route's part of an extent into parcels, each with all its layers if they fit."""
    pool, part = cache.pools[route.pool], cache.parts[route.pool]
    (first, end), layers = entries_of(pool, extent), pool.within(route.layers)
    entry_bytes = length(route.kv_heads) * pool.spec.head_width * part.dtype.itemsize
    for some in (layers[band] for band in bands(len(layers), PARCEL_BYTES // entry_bytes)):
        for band in bands(end - first, PARCEL_BYTES // (entry_bytes * len(some))):
            spans = (some[0], some[-1] + 1), route.kv_heads, (first + band.start, first + band.stop)
            yield Label(hand_off, route.pool, *spans, route.format)


def host_buffer(size: int, device: torch.device) -> Tensor:
    """Bytes that the card can copy without stopping the host."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")


def pack(cache: RankCache, extent: Extent, label: Label) -> Tensor:
    """Start copying a parcel to the host: floats, or a scale for each vector and then codes."""
    entries = cache.parts[label.pool].read(
        label.layers, label.kv_heads, _slots(cache, extent, label)
    )
    parts: tuple[Tensor, ...]
    if label.format in CODES:
        parts = encode(entries, CODES[label.format], SCALE_DTYPE)[::-1]
    else:
        parts = (entries.to(DTYPES[label.format]),)
    sizes = [part.nbytes for part in parts]
    packed = host_buffer(sum(sizes), cache.device)
    for room, part in zip(torch.split(packed, sizes), parts, strict=True):
        room.copy_(part.flatten().view(torch.uint8), non_blocking=True)
    return packed


def unpack(cache: RankCache, label: Label, payload: memoryview) -> Tensor:
    """Start copying a parcel to the card, and decode it. The payload must outlast the copy."""
    packed = torch.frombuffer(payload, dtype=torch.uint8).to(cache.device, non_blocking=True)
    spec = cache.pools[label.pool].spec
    shape = -1, length(label.entries), spec.vectors, length(label.kv_heads), spec.width
    if label.format not in CODES:
        return packed.view(DTYPES[label.format]).view(shape)
    values = count_of(cache, label) * spec.head_width
    scales = packed[:-values].view(SCALE_DTYPE)[:, None]
    codes = packed[-values:].view(CODES[label.format]).view(len(scales), -1)
    return decode(codes, scales, torch.float32).view(shape)


def write(cache: RankCache, extent: Extent, label: Label, entries: Tensor) -> None:
    cache.parts[label.pool].write(
        label.layers, label.kv_heads, _slots(cache, extent, label), entries
    )


def _slots(cache: RankCache, extent: Extent, label: Label) -> Tensor:
    pool, (start, end) = cache.pools[label.pool], extent.positions
    indices, within = np.divmod(np.arange(*label.entries), pool.page_slots)
    if pool.table == "pages":
        numbers = np.array(extent.pages)[indices - start // PAGE_TOKENS]
    elif pool.table == "window":
        numbers = np.array(extent.side)[indices - pages_for(end)]  # which end with the prompt
    else:
        numbers = np.array(extent.side)
    return upload(numbers * pool.page_slots + within, cache.device)
