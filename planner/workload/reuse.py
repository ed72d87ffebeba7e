"""The prefix cache's hit rate against its size, from reuse distances.

A prefix's reuse distance is the count of distinct tokens that were used since it last was, with its
own. A cache that evicts what has been unused for longest still holds it just if it has room for
that many. So one pass over the requests gives the hits of every size of cache.
"""

from dataclasses import dataclass, fields
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from mixfleet.planner.workload.from_trace import trace_of
from mixfleet.planner.workload.sessions import Sessions
from mixfleet.planner.workload.traffic import Traffic
from mixfleet.planner.workload.workload import BLOCK_TOKENS, Workload

Floats = NDArray[np.float64]

_THINK_TIMES = 50  # quantiles, that stand for their distribution
_COMMON = 0.5  # a block that this share of the requests have is held once by those that run


@dataclass(frozen=True, eq=False)
class ReuseCurve:
    """Equally likely requests, and the runs of their prompts that earlier requests computed."""

    # For each request.
    input_tokens: Floats
    output_tokens: Floats
    common_tokens: Floats  # the first, which are in nearly every prompt, and so in every cache
    # For each run of tokens that are reused beyond those.
    request: NDArray[np.int64]
    tokens: Floats
    distance: Floats  # of its last token, which is evicted first

    def cached(self, cache_tokens: float) -> Floats:
        """Each request's tokens that hit in a cache of this size."""
        held = np.clip(self.tokens - (self.distance - cache_tokens), 0, self.tokens)
        return self.common_tokens + np.bincount(self.request, held, len(self.input_tokens))

    def hit_rate(self, cache_tokens: float) -> float:
        """The share of all prompt tokens that hit in a cache of this size."""
        return float(self.cached(cache_tokens).sum() / self.input_tokens.sum())

    def size_for(self, hit_rate: float) -> float:
        """About the smallest cache that has this hit rate, or else that has the highest."""
        order = np.argsort(self.distance)
        hits = self.common_tokens.sum() + np.cumsum(np.append(0, self.tokens[order]))
        reached = np.searchsorted(hits, hit_rate * self.input_tokens.sum() * (1 - 1e-9))
        return float(np.append(0, self.distance[order])[min(reached, len(order))])


@lru_cache(maxsize=4)
def curve_of_traffic(traffic: Traffic, prefix_hit_rate: float = 0.0) -> ReuseCurve:
    """The curve of a trace. Requests that name no blocks share `prefix_hit_rate` of a prompt."""
    requests = trace_of(traffic, "").requests
    prompts = [np.array(r.blocks[: -(-r.input_tokens // BLOCK_TOKENS)], int) for r in requests]
    uses = np.bincount(np.concatenate(prompts))
    last_used = np.full(len(uses), -1)  # by which request, for each block
    sizes = np.zeros(len(uses))  # of each block, as last used
    resident = np.zeros(len(requests))  # the tokens that each request was the last to use
    common = np.zeros(len(requests))
    runs = [np.zeros((3, 0))]
    for index, (request, blocks) in enumerate(zip(requests, prompts, strict=True)):
        tokens = np.minimum(
            request.input_tokens - BLOCK_TOKENS * np.arange(len(blocks)), BLOCK_TOKENS
        )
        before = last_used[blocks]
        seen = before >= 0
        is_common = seen & (uses[blocks] >= _COMMON * len(requests))
        common[index] = tokens[is_common].sum()
        if not len(blocks):
            common[index] = request.input_tokens * prefix_hit_rate
        reused = seen & ~is_common
        earlier, run = np.unique(before[reused], return_inverse=True)
        used_after = resident.sum() - np.cumsum(resident)[earlier]
        run_tokens = np.bincount(run, tokens[reused])
        runs.append(np.array([np.full(len(earlier), index), run_tokens, used_after + run_tokens]))
        np.subtract.at(resident, before[seen], sizes[blocks[seen]])
        last_used[blocks], sizes[blocks] = index, tokens
        resident[index] = request.input_tokens + request.output_tokens
    owner, tokens, distance = np.concatenate(runs, axis=1)
    lengths = np.array([traffic.input_tokens, traffic.output_tokens], dtype=float)
    return ReuseCurve(lengths[0], lengths[1], common, owner.astype(np.int64), tokens, distance)


def curve_of_sessions(sessions: Sessions, rate: float, answer_s: float) -> ReuseCurve:
    """The curve of sessions at so many requests a second, if an answer takes `answer_s`."""
    prompts = np.array([prompt for prompt, _ in sessions.lengths], dtype=float)
    contexts, think_s = prompts + sessions.output_tokens, sessions.think_time_s
    returned = (np.arange(_THINK_TIMES) + 0.5) / _THINK_TIMES  # the share of sessions, by then
    idle_s = -think_s * np.log1p(-returned)
    # Used more lately are the running requests, and what has ended since and not come back.
    running = answer_s * contexts.sum()
    thinking = think_s * returned * contexts[:-1].sum()
    others = rate / sessions.turns * (running + thinking + idle_s * contexts[-1])
    each = np.repeat(prompts, _THINK_TIMES)
    return ReuseCurve(
        input_tokens=each,
        output_tokens=np.full(len(each), float(sessions.output_tokens)),
        common_tokens=np.zeros(len(each)),
        request=np.arange(_THINK_TIMES, len(each)),
        tokens=each[:-_THINK_TIMES],
        distance=np.add.outer(prompts[:-1], others).ravel(),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class CachedWorkload(Workload):
    """A workload whose prefills are those that a cache of some size leaves to compute."""

    original: Workload
    curve: ReuseCurve
    cache_tokens: float

    @classmethod
    def of(cls, workload: Workload, curve: ReuseCurve, cache_tokens: float) -> "CachedWorkload":
        own = {each.name: getattr(workload, each.name) for each in fields(Workload)}
        return cls(**own, original=workload, curve=curve, cache_tokens=cache_tokens)

    @property
    def offered(self) -> Workload:
        return self.original

    @cached_property
    def _kept(self) -> NDArray[np.bool_]:
        """A mask of the curve's requests: `between` may have left out some lengths."""
        totals = self.curve.input_tokens + self.curve.output_tokens
        kept = (totals >= min(map(sum, self.requests))) & (totals <= self.longest)
        return kept if kept.any() else ~kept

    @cached_property
    def _prompts(self) -> Floats:
        return self.curve.input_tokens[self._kept]

    @cached_property
    def traffic_prefills(self) -> Floats:
        return np.maximum(self.curve.input_tokens - self.curve.cached(self.cache_tokens), 1.0)

    @cached_property
    def prefills(self) -> Floats:
        return self.traffic_prefills[self._kept]

    @cached_property
    def prefill_tokens(self) -> float:
        return max(1.0, self.input_tokens * float(self.prefills.sum() / self._prompts.sum()))

    @cached_property
    def prefill_pairs(self) -> float:
        squares = np.sum(self._prompts**2)
        computed = 1 - np.sum((self._prompts - self.prefills) ** 2) / squares
        return float(np.mean([prompt**2 / 2 for prompt, _ in self.requests]) * computed)

    @cached_property
    def common_tokens(self) -> float:
        common = self.curve.common_tokens[self._kept]
        return self.input_tokens * float(common.sum() / self._prompts.sum())
