"""Small runs of sparse attention, the delta rule and hyper-connections, for the self-check.

Each gives its results in rows. The same run on the reference says what they should be.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.linear_attention import DeltaWeights
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.torch.sparse_attention import key_slots
from mixfleet.executor.model.batch import ForwardBatch, StateBatch
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.layers.streams import HyperConnection
from mixfleet.planner.models.architecture import Indexer, LinearAttention, Rope
from mixfleet.planner.plan.placement import PAGE_TOKENS

PAGES_EACH = 3
PICKED_POOLS = 2  # few, so that a short context has some to leave out


def poisoned(like: KvCache, layers: int, slots: int) -> KvCache:
    """A cache full of NaNs, as a failed request may leave, so that reading too far shows."""

    def filled(held: Tensor) -> Tensor:
        fresh = held.new_empty(layers, slots, *held.shape[2:])
        fresh.view(torch.uint8).fill_(255)
        return fresh

    scales = None if like.scales is None else filled(like.scales)
    return replace(like, layers=range(layers), vectors=filled(like.vectors), scales=scales)


def run_sparse_attention(
    operations: Operations, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int
) -> Tensor:
    """Two prompts, and then a decode and a decode with drafts."""
    indexer = replace(indexer, top_k=PICKED_POOLS * indexer.pool)
    slots, width, random = 2 * PAGES_EACH * PAGE_TOKENS, latents.spec.width, _Noise(latents)
    if keys is None:  # the stage only shares picks, but the check needs some
        key_spec = replace(latents.spec, width=indexer.head_dim)
        keys = replace(
            latents, spec=key_spec, vectors=latents.vectors.new_empty(1, 1, 1, 1, key_spec.width)
        )
    latents, keys = poisoned(latents, 1, slots), poisoned(keys, 1, slots // indexer.pool)
    attention = operations.sparse_attention(indexer, latents, keys, heads)
    rope = Rope(1e4, width // 16 * 2, interleaved=True)
    norm, results = HeadNorm(1 + random(width - rope.dims) / 4, 1e-5), []
    first = min(4 * indexer.pool + 3, PAGES_EACH * PAGE_TOKENS - 1)
    for batch in _batch((0, 0), (first, 2)), _batch((first, 2), (1, 3)):
        rows, attend = len(batch.tokens), attention.prepare(batch)
        # Every head scores by a key's first value, and no two of those are near: so rounding
        # cannot change the picks.
        new_keys = random(len(key_slots(batch, indexer.pool)), 1, indexer.head_dim) / 64
        pools = key_slots(batch, indexer.pool)[:, None] * 7 % 19
        new_keys[:, :, 0] = torch.from_numpy(1.3**pools).to(new_keys)
        queries = random(rows, indexer.heads, indexer.head_dim) / 64
        queries[:, :, 0] = 1
        attend.picks = attend.pick(0, queries, random(rows, indexer.heads).abs(), new_keys)
        positions = torch.from_numpy(batch.positions).to(queries.device)
        rotation = Rotary(rope, latents.dtype, queries.device).at(positions, positions)
        results.append(attend.latent(0, random(rows, heads + 1, width), rotation, norm).flatten(1))
    return torch.cat(results)


def run_delta_rule(
    operations: Operations, shape: LinearAttention, recurrence: KvCache, ring: Ring
) -> Tensor:
    """Two prompts and a snapshot, a draft, and then its replay beside the resumed snapshot."""
    ring = replace(ring, length=ring.history + 1)
    ring = replace(ring, cache=poisoned(ring.cache, 1, 4 * ring.length))
    rule = operations.delta_rule(shape, poisoned(recurrence, 1, 4), ring)
    (key_heads, width), random = ring.cache.vectors.shape[3:], _Noise(ring.cache)
    heads = key_heads * rule.group
    weights = DeltaWeights(
        random(key_heads, rule.channels, shape.conv_kernel) / 2,
        random(heads).float().sigmoid() / 4,
        random(heads, shape.decays).float(),
    )
    steps = (  # starts, counts, slots, folded, settled and snapshots
        ((0, 0), (6, 1), (1, 0), (0, 0), (6, 1), ((0, 4, 2),)),
        ((6, 1), (2, 1), (1, 0), (6, 1), (7, 2), ()),
        ((8, 4), (1, 2), (1, 2), (7, 4), (9, 6), ()),
    )
    results = []
    for starts, counts, *places, snapshots in steps:
        slots, folded, settled = (np.array(each) for each in places)
        states = StateBatch(slots, folded, settled, np.array(snapshots, np.int64).reshape(-1, 3))
        recur = rule.prepare(replace(_batch(starts, counts), given_states=states))
        results.append(recur(0, random(sum(counts), key_heads, width), weights).flatten(1))
    return torch.cat(results)


def run_streams(operations: Operations, like: Tensor, connection: HyperConnection) -> Tensor:
    noise = torch.randn(3, *like.shape[1:], generator=torch.Generator().manual_seed(0))
    streams = noise.to(like)
    rows, mix = operations.read_streams(streams, connection)
    return torch.cat((rows, operations.write_streams(streams, rows, mix).flatten(0, 1)))


def _batch(starts: tuple[int, int], counts: tuple[int, int]) -> ForwardBatch:
    tokens = np.zeros(sum(counts), np.int64)
    batch = ForwardBatch.on_own_pages(np.array(starts), np.array(counts), PAGES_EACH, tokens)
    return replace(batch, pages=batch.pages[::-1].copy())


class _Noise:
    """Makes the same series of random tensors each time, in a cache's dtype and on its device."""

    def __init__(self, cache: KvCache) -> None:
        self._cache, self._generator = cache, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator)
        return noise.to(self._cache.vectors.device, self._cache.dtype)
