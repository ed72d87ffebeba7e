"""Attention over the pages where they lie, with a running softmax. See `pieces.py` for the terms.

A vector is taken as a body whose width is a power of two, and a tail: a latent of 576 values would
otherwise be padded to 1,024.
"""

import triton
import triton.language as tl

from mixfleet.executor.model.backends.triton import pieces as _pieces
from mixfleet.executor.model.backends.triton.codes import FP8_UNIT, widen
from mixfleet.planner.plan import placement

FIELDS = tl.constexpr(_pieces.FIELDS)
MOST_PARTS = tl.constexpr(_pieces.MOST_PARTS)
PAGE_TOKENS = tl.constexpr(placement.PAGE_TOKENS)
LOWEST = tl.constexpr(-1e30)  # and not infinity, which would make a NaN of a part that sees no key


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,  # which the result overwrites
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    picks: tl.tensor,  # if given, a request is one row, and its keys are counted among these
    pieces: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    window: tl.tensor,
    sharpness: tl.constexpr,  # of the scores, for a softmax in base two
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    latent: tl.constexpr,
    pool: tl.constexpr,
    pick_columns: tl.constexpr,
    width: tl.constexpr,
    body: tl.constexpr,
    tail: tl.constexpr,
    tile_pairs: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    piece, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    first_row, pairs, start, table, first_pair, part, parts = _read(pieces, piece)
    if pairs == 0:
        return
    dtype: tl.constexpr = queries.dtype.element_ty
    lane = tl.arange(0, tile_pairs)
    real = first_pair + lane < pairs
    pair = tl.minimum(first_pair + lane, pairs - 1)
    position = start + pair // group
    at = _query_at(first_row, pair, kv_head, kv_heads, group) * width
    query = _load(queries, at, real, 0, body, width)
    total = tl.zeros([tile_pairs, body], tl.float32)
    if tail:
        query_tail = _load(queries, at, real, body, tail, width)
        total_tail = tl.zeros([tile_pairs, tail], tl.float32)

    low = tl.maximum(start + first_pair // group - window + 1, 0)
    high = start + (tl.minimum(first_pair + tile_pairs, pairs) - 1) // group + 1
    share = tl.cdiv(high - low, parts * tile_keys) * tile_keys
    low += part * share
    high = tl.minimum(high, low + share)

    # A value's scale goes on its weight, raised so that the product stays in float16's range.
    boost: tl.constexpr = FP8_UNIT if cache.dtype.element_ty == tl.uint8 else 64.0
    highest = tl.full([tile_pairs], LOWEST, tl.float32)
    mass = tl.zeros([tile_pairs], tl.float32)
    for first_key in range(low, high, tile_keys):
        key = first_key + tl.arange(0, tile_keys)
        held = key < high  # any other slot may hold a NaN
        token = key
        if picks is not None:
            picked = tl.load(picks + first_row * pick_columns + key // pool, held, other=0)
            token = picked * pool + key % pool
        page = tl.load(pages + table + token // PAGE_TOKENS, held, other=0)
        entry = (page * PAGE_TOKENS + token % PAGE_TOKENS) * (
            1 if latent else 2
        ) * kv_heads + kv_head
        vectors = widen(_load(cache, entry * width, held, 0, body, width)).to(dtype)
        scores = tl.dot(query, tl.trans(vectors), input_precision="ieee")
        if tail:
            tails = widen(_load(cache, entry * width, held, body, tail, width)).to(dtype)
            scores = tl.dot(query_tail, tl.trans(tails), scores, input_precision="ieee")
        if scales is not None:
            scale = tl.load(scales + entry, held, other=0.0).to(tl.float32)
            scores *= (scale * (FP8_UNIT if cache.dtype.element_ty == tl.uint8 else 1.0))[None, :]
        behind = position[:, None] - key[None, :]
        seen = held[None, :] & (behind >= 0) & (behind < window)
        scores = tl.where(seen, scores * sharpness, float("-inf"))

        before, highest = highest, tl.maximum(highest, tl.max(scores, 1))
        fade = tl.exp2(before - highest)
        weights = tl.exp2(scores - highest[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        if not latent:
            entry += kv_heads
            vectors = widen(_load(cache, entry * width, held, 0, body, width)).to(dtype)
            if tail:
                tails = widen(_load(cache, entry * width, held, body, tail, width)).to(dtype)
        if scales is not None:
            weights *= (tl.load(scales + entry, held, other=0.0).to(tl.float32) * boost)[None, :]
        shares = weights.to(dtype)
        total = tl.dot(shares, vectors, total * fade[:, None], input_precision="ieee")
        if tail:
            total_tail = tl.dot(shares, tails, total_tail * fade[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)
    gain = (1 / (mass * (boost if cache.dtype.element_ty == tl.int8 else 1.0)))[:, None]
    tl.debug_barrier()  # every warp has read its queries
    if parts == 1:
        _store(queries, at, real, 0, body, width, total * gain)
        if tail:
            _store(queries, at, real, body, tail, width, total_tail * gain)
    elif partial_sums is not None:
        spot = (piece * kv_heads + kv_head) * tile_pairs + lane
        tl.store(partial_logs + spot, highest + tl.log2(mass), real)
        _store(partial_sums, spot * width, real, 0, body, width, total * gain)
        if tail:
            _store(partial_sums, spot * width, real, body, tail, width, total_tail * gain)


@triton.jit
def merge(
    out: tl.tensor,
    pieces: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    tile_pairs: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Weighs the parts of each split tile. Their programs share out its pairs."""
    piece, kv_head = tl.program_id(1), tl.program_id(0)
    first_row, pairs, _start, _table, first_pair, part, parts = _read(pieces, piece)
    if parts < 2:
        return
    sibling = tl.arange(0, MOST_PARTS)
    real = sibling < parts
    for lane in range(part, tl.minimum(pairs - first_pair, tile_pairs), parts):
        spot = ((piece - part + sibling) * kv_heads + kv_head) * tile_pairs + lane
        logs = tl.load(partial_logs + spot, real, other=float("-inf"))
        weights = tl.exp2(logs - tl.max(logs))
        weights /= tl.sum(weights)
        at = _query_at(first_row, first_pair + lane, kv_head, kv_heads, group) * width
        for first in tl.static_range(0, width, columns):
            sums = _load(partial_sums, spot * width, real, first, columns, width)
            column = first + tl.arange(0, columns)
            tl.store(out + at + column, tl.sum(sums * weights[:, None], 0), column < width)


@triton.jit
def _read(pieces: tl.tensor, piece: tl.tensor) -> tuple[tl.tensor, ...]:
    fields = pieces + piece * FIELDS
    return (
        tl.load(fields),
        tl.load(fields + 1).to(tl.int32),
        tl.load(fields + 2).to(tl.int32),
        tl.load(fields + 3),
        tl.load(fields + 4).to(tl.int32),
        tl.load(fields + 5).to(tl.int32),
        tl.load(fields + 6).to(tl.int32),
    )


@triton.jit
def _query_at(
    first_row: tl.tensor,
    pair: tl.tensor,
    kv_head: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
) -> tl.tensor:
    return ((first_row + pair // group) * kv_heads + kv_head) * group + pair % group


@triton.jit
def _load(
    base: tl.tensor,
    at: tl.tensor,
    real: tl.tensor,
    first: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Some columns of the vectors that begin at `at`, with zeros for padding."""
    column = first + tl.arange(0, columns)[None, :]
    return tl.load(base + at[:, None] + column, real[:, None] & (column < width), other=0)


@triton.jit
def _store(
    base: tl.tensor,
    at: tl.tensor,
    real: tl.tensor,
    first: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
    values: tl.tensor,
) -> None:
    column = first + tl.arange(0, columns)[None, :]
    tl.store(base + at[:, None] + column, values, real[:, None] & (column < width))
