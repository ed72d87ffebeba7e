"""The heads' norm, RoPE, rounding and the write to the cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.triton.codes import as_bytes, narrow, scale_for
from mixfleet.executor.model.backends.triton.target import parts_of, power_above, power_below
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotation

PROGRAM_VALUES = 1024


def store(
    cache: KvCache,
    layer: int,
    slots: Tensor,
    vectors: Tensor,
    rotation: Rotation | None = None,
    norm: HeadNorm | None = None,
) -> Tensor:
    """Cache the last of each row's vectors, and return the others, which are its queries.

    A row whose slot is negative is not cached. With a latent, only its first values have the norm,
    and RoPE turns the rest of each vector.
    """
    count, each, width = vectors.shape
    parts, kv_heads = cache.vectors.shape[2:4]
    heads = each - parts * kv_heads
    queries = vectors.new_empty(count, heads, width)
    padded = power_above(width)
    rank = len(norm.weight) if norm and parts == 1 else 0
    rotation = rotation if rotation and rotation.rope.dims else None
    together = power_below(PROGRAM_VALUES // padded)
    _store[(count, parts_of(each, together))](
        vectors.contiguous(),
        queries if heads else None,
        as_bytes(cache.vectors[layer]),
        None if cache.scales is None else cache.scales[layer],
        slots,
        rotation.cos if rotation else None,
        rotation.sin if rotation else None,
        norm.weight if norm else None,
        norm.eps if norm else 0.0,
        each=each,
        heads=heads,
        turned=heads + kv_heads,
        width=width,
        rank=rank,
        dims=rotation.rope.dims if rotation else 0,
        interleaved=bool(rotation and rotation.rope.interleaved),
        together=together,
        padded=padded,
    )
    return queries


@triton.jit
def _store(
    vectors: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    each: tl.constexpr,
    heads: tl.constexpr,
    turned: tl.constexpr,  # the queries and keys, which come before the values
    width: tl.constexpr,
    rank: tl.constexpr,
    dims: tl.constexpr,
    interleaved: tl.constexpr,
    together: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * together + tl.arange(0, together))[:, None]
    column = tl.arange(0, padded)[None, :]
    real = (head < each) & (column < width)
    source = vectors + (row * each + head) * width
    values = tl.load(source + column, real, other=0.0).to(tl.float32)

    if rank:
        normed = (head == heads) & (column < rank)
        squares = tl.sum(tl.where(normed, values * values, 0.0), 1, keep_dims=True)
        own = tl.load(norm + column, column < rank, other=0.0).to(tl.float32)
        values = tl.where(normed, values * tl.rsqrt(squares / rank + eps) * own, values)
    if cos is not None:
        rotary, dim = (column >= rank) & (column < rank + dims), tl.maximum(column - rank, 0)
        turns = (head < turned) & rotary
        partner = rank + (dim ^ 1 if interleaved else (dim + dims // 2) % dims)
        partners = tl.load(source + partner, turns, other=0.0).to(tl.float32)
        if norm is not None and not rank:
            gain = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
            own = tl.load(norm + head * width + column, real & (head < turned), other=0.0)
            values = tl.where(head < turned, values * gain * own.to(tl.float32), values)
            theirs = tl.load(norm + head * width + partner, turns, other=0.0)
            partners *= gain * theirs.to(tl.float32)
        angle = row * dims + dim
        rotated = values * tl.load(cos + angle, rotary, other=0.0).to(tl.float32)
        rotated += partners * tl.load(sin + angle, rotary, other=0.0).to(tl.float32)
        values = tl.where(turns, rotated, values)

    if queries is not None:
        tl.store(queries + (row * heads + head) * width + column, values, real & (head < heads))
    entry = tl.load(slots + row) * (each - heads) + head - heads
    cached = (head >= heads) & (head < each) & (entry >= 0)
    if scales is not None:
        highest = tl.max(tl.abs(values), 1, keep_dims=True)
        scale = scale_for(highest, tl.sum(values, 1, keep_dims=True), cache.dtype.element_ty)
        kept = scale.to(scales.dtype.element_ty)
        tl.store(scales + entry, kept, cached)
        values = narrow(values, kept.to(tl.float32), cache.dtype.element_ty)
    tl.store(cache + entry * width + column, values, cached & real)
