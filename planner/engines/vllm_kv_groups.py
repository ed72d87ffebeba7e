"""Sizes a model's KV pages and groups its layers as vLLM does.

The steps follow `update_block_size_for_backend` and `get_kv_cache_groups`. The conformance checks
hold the result to vLLM's own.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, gcd, lcm
from typing import NamedTuple

from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.engines.kv_layout import HybridKvLayout, Kind, KvGroup
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.models.formats import BYTES_PER_VALUE
from mixfleet.planner.plan.placement import Formats

_SCALE_BYTES = 4  # of a float32, for each int8 or int4 vector and each indexer key
_HOPPER, _BLACKWELL, _RTX_BLACKWELL = 9, 10, 12  # major compute capabilities
# DeepSeek's fp8 format for a sparse latent, by its width: a scale for each 128 values, and any RoPE
# part in 16 bits. Hopper uses it where there is such a part, and RTX Blackwell always.
_LATENT_WITH_ROPE = 576
_SPARSE_FP8_LATENT_BYTES = {_LATENT_WITH_ROPE: 656, 512: 528}
# Sparse kernels read the pool as rows of latents, so a block is a multiple of so many.
_SPARSE_BLOCK_ROWS = {_HOPPER: 1, _BLACKWELL: 32}
# DeepSeek V4's kernels have one format, and fix the tokens in each kind of block.
_V4_VECTOR_BYTES = 584
_V4_PAGE_ALIGNMENT = 576
_V4_WINDOW_BLOCK_TOKENS = 64
_V4_OVERLAPPING_RATIO = 4  # its compressor reads two spans of tokens for each vector


class _Page(NamedTuple):
    """One cache of one layer. A layer with an indexer or a compressor has several."""

    layer: int
    kind: Kind
    block_tokens: int
    size_bytes: int
    window: int = 0
    replicated: bool = False  # state that every rank holds whole

    @property
    def table(self) -> Hashable:
        """Is equal for pages that can share a block table."""
        return self.kind, self.block_tokens, self.window, self.replicated


@dataclass(frozen=True)
class _Rank:
    """All that the size of a page depends on, besides the layer."""

    tp: int
    kv: str
    sparse: bool  # the model has an indexer
    on_cpu: bool
    major: int  # of its compute capability, or 0
    draft_tokens: int

    def token_bytes(self, cache: CacheSpec) -> int:
        """One token's keys and values, or its latent."""
        scaled = (self.major, cache.width) == (_HOPPER, _LATENT_WITH_ROPE)
        scaled = scaled or self.major == _RTX_BLACKWELL
        if self.kv == "fp8" and cache.vectors == 1 and self.sparse and scaled:
            return _SPARSE_FP8_LATENT_BYTES.get(cache.width, cache.width)
        if self.kv in ("int8", "int4"):
            head_bytes = cache.head_width // (1 if self.kv == "int8" else 2) + 2 * _SCALE_BYTES
        else:
            head_bytes = cache.head_width * int(BYTES_PER_VALUE[self.kv])
        return max(cache.kv_heads // self.tp, 1) * head_bytes

    def state_bytes(self, cache: CacheSpec) -> int:
        return (cache.state_bytes + self.draft_tokens * cache.conv_token_bytes) // self.tp


def hybrid_layout(
    model: Architecture,
    formats: Formats,
    tp: int,
    card: CardType | None = None,
    *,
    drafter: Architecture | None = None,
    draft_tokens: int = 0,
) -> HybridKvLayout:
    """The KV cache of a rank of vLLM, by default on Hopper. A `drafter` shares the model's pool."""
    caches = tuple(layer.cache_spec() for layer in model.layers)
    drafts = tuple(layer.cache_spec() for layer in drafter.layers) if drafter else ()
    sparse = any(cache.indexer_values for cache in caches)
    on_cpu = card is not None and card.device == "cpu"
    major = int(card.compute_capability or 0) if card else _HOPPER
    rank = _Rank(tp, formats.kv, sparse, on_cpu, major, draft_tokens)
    channels = model.residual_streams * model.hidden
    ngram_state_bytes = 2 * channels * (model.ngram_conv_tokens + draft_tokens)
    ngram_states = tuple((layer, ngram_state_bytes) for layer in model.ngram_layers)
    return _layout(caches, drafts, ngram_states, rank)


@lru_cache(maxsize=256)
def _layout(
    caches: tuple[CacheSpec, ...],
    drafts: tuple[CacheSpec, ...],
    ngram_states: tuple[tuple[int, int], ...],
    rank: _Rank,
) -> HybridKvLayout:
    """`ngram_states` has each layer that adds embeddings of n-grams, and its state's bytes."""
    compressed = any(cache.compress_ratio for cache in caches)
    block_tokens = 256 if compressed else _kernel_block_tokens(caches, rank)
    state_bytes = max([*map(rank.state_bytes, caches), *dict(ngram_states).values()])
    if state_bytes:
        block_tokens, state_bytes = _fit_state(state_bytes, caches, drafts, rank, block_tokens)

    pages = [
        _Page(layer, "state", block_tokens, state_bytes, replicated=True)
        for layer, _ in ngram_states
    ]
    for index, cache in enumerate(caches + drafts):
        layer = min(index, len(caches))
        if cache.state_bytes:
            size_bytes = max(state_bytes, rank.state_bytes(cache))
            pages.append(_Page(layer, "state", block_tokens, size_bytes))
        elif compressed:
            pages += _compressed_pages(layer, cache, block_tokens)
        elif cache.vectors:
            pages += _attention_pages(layer, cache, block_tokens, rank)

    alignment_bytes = 1
    if len({page.table for page in pages}) == 1:
        grouped = [pages]
    elif compressed or any(page.kind == "ring" for page in pages):
        grouped = _packed_groups(pages)
        if not compressed:
            alignment_bytes = _block_alignment(caches, block_tokens, rank)
    else:
        grouped = _uniform_groups(pages, len(caches))
    groups = tuple(
        KvGroup(
            kind=group[0].kind,
            block_tokens=group[0].block_tokens,
            pages=tuple((page.layer, page.size_bytes) for page in group),
            window=group[0].window,
            draft_tokens=rank.draft_tokens,
        )
        for group in grouped
    )
    picking = [layer for layer, cache in enumerate(caches) if _picks_blocks(cache)]
    caching = [layer for layer, cache in enumerate(caches) if cache.vectors or cache.state_bytes]
    return HybridKvLayout(
        groups=groups,
        layers=len(caches),
        block_tokens=block_tokens,
        alignment_bytes=alignment_bytes,
        on_cpu=rank.on_cpu,
        sizing_layers=tuple(picking or caching),
    )


# The size of a page


def _kernel_block_tokens(caches: Sequence[CacheSpec], rank: _Rank) -> int:
    if rank.on_cpu:
        return 16 if any(cache.vectors == 1 for cache in caches) else 128
    return 128 if any(map(_picks_blocks, caches)) else 64


def _picks_blocks(cache: CacheSpec) -> bool:
    """Whether its indexer picks whole blocks of 128 tokens, as MiniMax-M3's does."""
    return cache.vectors == 2 and cache.indexer_values > 0 and cache.indexer_pool == 1


def _fit_state(
    state_bytes: int,
    caches: Sequence[CacheSpec],
    drafts: Sequence[CacheSpec],
    rank: _Rank,
    step: int,
) -> tuple[int, int]:
    """The fewest tokens a block at which a page of attention holds a state, and that page."""
    attention = next((cache for cache in caches if cache.vectors), None)
    if not attention:
        return step, state_bytes
    token_bytes = rank.token_bytes(attention)
    draft_bytes = max((rank.token_bytes(cache) for cache in drafts if cache.vectors), default=0)
    if attention.vectors == 1:
        keys = 64 if rank.major == _RTX_BLACKWELL else 32  # in a page of the indexer's kernel
        step = lcm(128, keys * attention.indexer_pool)
    elif draft_bytes > token_bytes:
        token_bytes = lcm(token_bytes, draft_bytes)
    block_tokens = step * ceil(state_bytes / (step * token_bytes))
    return block_tokens, block_tokens * token_bytes


def _block_alignment(caches: Sequence[CacheSpec], block_tokens: int, rank: _Rank) -> int:
    """What a block's bytes are a multiple of, where pooled indexer keys lie beside latents."""
    latent = next((cache for cache in caches if cache.vectors == 1), None)
    if not latent:
        return 1
    rows_bytes = _SPARSE_BLOCK_ROWS.get(rank.major, 0) * rank.token_bytes(latent) or 1
    keys = block_tokens // latent.indexer_pool
    if (page_keys := gcd(keys, 64)) == keys:
        return rows_bytes
    # The indexer's kernel sees a block as several pages of its own.
    return lcm(rows_bytes, page_keys * (latent.indexer_width + _SCALE_BYTES))


def _attention_pages(
    layer: int, cache: CacheSpec, block_tokens: int, rank: _Rank
) -> Iterator[_Page]:
    if key_width := cache.indexer_width:
        # Beside a latent, an indexer's keys are in fp8 whatever the KV format.
        key_bytes = key_width + _SCALE_BYTES if cache.vectors == 1 else 2 * key_width
        yield _Page(layer, "full", block_tokens, block_tokens // cache.indexer_pool * key_bytes)
    if key_width and (pool := cache.indexer_pool) > 1:
        # The keys and gates of the tokens that have yet to fill a pool, in 16 bits. It takes a
        # block however small it is.
        slots = pool * 2 ** (ceil(rank.draft_tokens / pool)).bit_length()
        yield _Page(layer, "ring", slots, slots * 2 * key_width * 2)
    kind: Kind = "chunk" if cache.chunked else "window" if cache.window else "full"
    size_bytes = block_tokens * rank.token_bytes(cache)
    yield _Page(layer, kind, block_tokens, size_bytes, cache.window or 0)


def _compressed_pages(layer: int, cache: CacheSpec, block_tokens: int) -> Iterator[_Page]:
    """DeepSeek V4's window, its compressed vectors and keys, and the inputs of each compressor."""

    def page(kind: Kind, tokens: int, size_bytes: int, window: int = 0) -> _Page:
        aligned_bytes = ceil(size_bytes / _V4_PAGE_ALIGNMENT) * _V4_PAGE_ALIGNMENT
        return _Page(layer, kind, tokens, aligned_bytes, window)

    tokens = _V4_WINDOW_BLOCK_TOKENS
    yield page("window", tokens, tokens * _V4_VECTOR_BYTES, cache.window or 0)
    if not (ratio := cache.compress_ratio):
        return
    spans, tokens = (2, 4) if ratio == _V4_OVERLAPPING_RATIO else (1, 8)
    vectors = [(cache.width, _V4_VECTOR_BYTES)]
    if key_width := cache.indexer_width:
        vectors.append((key_width, key_width + _SCALE_BYTES))
    for width, vector_bytes in vectors:
        yield page("full", block_tokens, block_tokens // ratio * vector_bytes)
        # A value and a score in float32.
        yield page("window", tokens, tokens * spans * width * 2 * 4, spans * ratio)


# The groups


def _bucketed(pages: Iterable[_Page], key: Callable[[_Page], Hashable]) -> list[list[_Page]]:
    buckets = defaultdict(list)
    for page in pages:
        buckets[key(page)].append(page)
    return list(buckets.values())


def _uniform_groups(pages: Sequence[_Page], draft_layer: int) -> list[list[_Page]]:
    """Give all pages one size, and all groups as many layers as the rarest kind has."""
    size_bytes = max(page.size_bytes for page in pages)

    def grown(page: _Page) -> _Page:
        ratio, left_over = divmod(size_bytes, page.size_bytes)
        if page.kind == "state" or left_over:
            return page._replace(size_bytes=size_bytes)
        return page._replace(size_bytes=size_bytes, block_tokens=page.block_tokens * ratio)

    buckets = _bucketed(map(grown, pages), lambda page: page.table)
    counts = [
        len(bucket)
        for bucket in buckets
        if bucket[0].layer != draft_layer or bucket[0].kind != "window"
    ]
    layers = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [group for bucket in buckets for group in _dealt(bucket, ceil(len(bucket) / layers))]


def _packed_groups(pages: Sequence[_Page]) -> list[list[_Page]]:
    """Leave pages their sizes, and cut the kinds into groups that fill a block about equally."""
    # For each block table, its pages of each size. Where those are as many, they form a pattern.
    buckets = [
        _bucketed(bucket, lambda page: page.size_bytes)
        for bucket in _bucketed(pages, lambda page: page.table)
    ]
    patterns = [sizes for sizes in buckets if len(set(map(len, sizes))) == 1]
    repeats = None
    if least := max((len(sizes[0]) for sizes in patterns if len(sizes) > 1), default=0):
        counts = [len(sizes[0]) for sizes in patterns]
        repeats = min(range(max(counts), least - 1, -1), key=lambda n: sum(-c % n for c in counts))

    def group_count(sizes: list[list[_Page]]) -> int:
        return ceil(len(sizes[0]) / repeats) if repeats and sizes in patterns else 1

    def divisible(sizes: list[list[_Page]]) -> bool:
        """Whether its groups may be as small as one page, so that they never widen a block."""
        kind = sizes[0][0].kind
        return kind in ("state", "ring") or (kind == "window" and not repeats)

    def widest_bytes(sizes: list[list[_Page]]) -> int:
        count = sum(map(len, sizes)) if divisible(sizes) else group_count(sizes)
        return sum(ceil(len(alike) / count) * alike[0].size_bytes for alike in sizes)

    block_bytes, groups = max(map(widest_bytes, buckets)), []
    for sizes in buckets:
        count = group_count(sizes)
        if divisible(sizes):
            in_a_block = max(block_bytes // sizes[0][0].size_bytes, 1)
            count = max(count, ceil(sum(map(len, sizes)) / in_a_block))
        for parts in zip(*(_dealt(alike, count) for alike in sizes), strict=True):
            groups.append([page for part in parts for page in part])
    return groups


def _dealt(pages: list[_Page], groups: int) -> list[list[_Page]]:
    """Deal layers out in turn, so that each stage of a pipeline has some of every group."""
    return [pages[start::groups] for start in range(groups)]
