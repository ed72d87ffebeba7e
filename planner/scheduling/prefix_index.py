"""The router's estimate of the prefixes that a replica has cached, on its cards and in host memory.

No engine reports its evictions. The router evicts as they do, least recently used first, from
pools of the planned sizes. A wrong guess costs only a cache miss.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from mixfleet.planner.plan.placement import PAGE_TOKENS

LOAD_COST = 0.1  # about the time to load a token from host memory, over that to compute it


def prefix_hashes(prompt: Sequence[int], cache_salt: str) -> dict[int, int]:
    """Lengths by hash, for prefixes that grow by an eighth each, so that a long prompt has few."""
    prefixes = {}
    key, start, end = hash(cache_salt), 0, PAGE_TOKENS
    while end <= len(prompt):
        key = hash((key, *prompt[start:end]))
        prefixes[key] = end
        start, end = end, end + max(PAGE_TOKENS, end // 8)
    return prefixes


class _Tier:
    """The runs of tokens that a pool holds, each under the hash of the prefix that it ends."""

    def __init__(self, tokens: int, most_runs: int) -> None:
        self.runs: OrderedDict[int, int] = OrderedDict()
        self._size, self._most_runs, self._used = tokens, most_runs, 0

    def held(self, prefixes: dict[int, int]) -> int:
        return next((end for key, end in reversed(prefixes.items()) if key in self.runs), 0)

    def use(self, runs: Sequence[tuple[int, int]]) -> None:
        for key, tokens in runs:
            self._used += tokens - self.runs.pop(key, 0)
            self.runs[key] = tokens
        while self._used > self._size or len(self.runs) > self._most_runs:
            self._used -= self.runs.popitem(last=False)[1]

    def clear(self) -> None:
        self.runs.clear()
        self._used = 0


class CachedPrefixes:
    """What one replica is thought to hold. Host memory, if it has any, holds what the cards do."""

    def __init__(self, card_tokens: int, host_tokens: int, most_runs: int) -> None:
        sizes = filter(None, (card_tokens, host_tokens))
        self._tiers = [_Tier(tokens, most_runs) for tokens in sizes]

    def __contains__(self, key: int) -> bool:
        return key in self._tiers[-1].runs

    def work_left(self, prefixes: dict[int, int], prompt_tokens: int) -> float:
        """The tokens of a prompt that it must compute, and the cost of those that it must load."""
        on_cards, cached = self._tiers[0].held(prefixes), self._tiers[-1].held(prefixes)
        loaded = max(cached - on_cards, 0)
        return prompt_tokens - on_cards - loaded * (1 - LOAD_COST)

    def use(self, prefixes: dict[int, int], length: int) -> None:
        """Note a request of `length` tokens in all. Its tail will be evicted before its head."""
        if prefixes:
            ends = [0, *prefixes.values()]
            ends[-1] = length  # the last run stands for the rest too
            runs = list(zip(prefixes, (end - start for start, end in pairwise(ends)), strict=True))
            for tier in self._tiers:
                tier.use(runs[::-1])

    def clear(self) -> None:
        for tier in self._tiers:
            tier.clear()
