import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from mixfleet.executor.model.backends.torch.attention import (
    FEW_KEYS,
    Footprint,
    PagedAttention,
    cut_tiles,
)
from mixfleet.executor.model.batch import ForwardBatch, offsets
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.plan.placement import PAGE_TOKENS

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 8
TOKEN_SHAPE = (2 * KV_HEADS, HEAD_DIM)


def batch_of(starts, counts):
    """Each request's pages are scattered over the pool."""
    starts, counts = np.array(starts), np.array(counts)
    page_counts = -(-(starts + counts) // PAGE_TOKENS)
    return ForwardBatch(
        tokens=np.zeros(counts.sum(), np.int64),
        pages=np.random.default_rng(0).permutation(page_counts.sum()),
        starts=starts,
        counts=counts,
        outputs=np.ones_like(counts),
        page_counts=page_counts,
        prompt_lengths=starts + counts,
    )


def attention_over(cache, window, workspace_bytes):
    spec = CacheSpec(kv_heads=KV_HEADS, vectors=2, width=cache.shape[-1])
    held = KvCache(spec, [0], (0, KV_HEADS), torch.float32, cache.unflatten(2, (2, KV_HEADS)))
    return PagedAttention(held, [window], HEADS, workspace_bytes)


def plain_attention(queries, history, window):
    """The queries are the last of the history's tokens."""
    keys, values = (part.repeat_interleave(HEADS // KV_HEADS, 1) for part in history.chunk(2, 1))
    behind = torch.arange(len(history))[-len(queries) :, None] - torch.arange(len(history))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / HEAD_DIM**0.5
    scores[:, (behind < 0) | (behind >= (window or len(history)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_in_any_workspace_equals_plain_attention(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    requests = random.integers(1, 9)
    starts = random.integers(0, random.choice([1, 40, 700]), requests)
    counts = random.integers(1, random.choice([2, 5, 90], requests))
    window = [None, None, 1, 20, 300][seed % 5]
    batch = batch_of(starts, counts)

    # Whatever the requests did not write is NaN, as after a request that overflowed.
    cache = torch.full((1, len(batch.pages) * PAGE_TOKENS, *TOKEN_SHAPE), torch.nan)
    queries, new, expected = [], [], []
    for start, count, table in zip(starts, counts, offsets(batch.page_counts), strict=True):
        history, past = torch.randn(start + count, *TOKEN_SHAPE), np.arange(start)
        slots = batch.pages[table + past // PAGE_TOKENS] * PAGE_TOKENS + past % PAGE_TOKENS
        cache[0, slots] = history[:start]
        new.append(history[start:])
        queries.append(torch.randn(count, HEADS, HEAD_DIM))
        expected.append(plain_attention(queries[-1], history, window))

    workspace_bytes = int(random.choice([2**10, 2**17, 2**26]))
    attend = attention_over(cache, window, workspace_bytes).prepare(batch)
    torch.testing.assert_close(attend(0, torch.cat(queries), torch.cat(new)), torch.cat(expected))


HARD_BATCHES = {
    "200 long decodes": ([4000] * 200, [1] * 200),
    "a long prefill among short ones": ([8000] + [0] * 100, [512] + [3] * 100),
    "a long decode among short ones": ([8000] + [20] * 200, [1] * 201),
}


@pytest.mark.parametrize("name", HARD_BATCHES)
def test_scratch_stays_within_the_workspace(name):
    batch, workspace_bytes = batch_of(*HARD_BATCHES[name]), 4 * 2**20
    cache = torch.zeros(1, len(batch.pages) * PAGE_TOKENS, *TOKEN_SHAPE)
    attention = attention_over(cache, None, workspace_bytes)
    rows = len(batch.tokens)
    queries, new = torch.zeros(rows, HEADS, HEAD_DIM), torch.zeros(rows, *TOKEN_SHAPE)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        attention.prepare(batch)(0, queries, new)
    events = profiled.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak_bytes = np.cumsum([change for _, change in changes]).max()
    one_request_bytes = (batch.starts + batch.counts).max() * cache[0, 0].nbytes
    assert queries.nbytes < peak_bytes <= workspace_bytes + one_request_bytes


@pytest.mark.parametrize("name", HARD_BATCHES)
def test_tiles_are_few_and_pad_little(name):
    batch = batch_of(*HARD_BATCHES[name])
    tiles = cut_tiles(batch, None, Footprint(1, 1, 1), tile_bytes=2**30)
    needed = (batch.counts * np.maximum(batch.starts + batch.counts, FEW_KEYS)).sum()
    assert len(tiles) <= 2
    assert sum(tile.rows.size * tile.keys for tile in tiles) <= 1.1 * needed


def test_a_window_bounds_the_keys_that_are_read():
    (tile,) = cut_tiles(batch_of([8000, 3000], [1, 1]), 512, Footprint(1, 1, 1), 2**30)
    assert tile.keys == 512
