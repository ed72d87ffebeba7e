"""The prefix cache's second tier: copies of KV pages in host memory.

A page is copied out as soon as it is full, as in vLLM, so that evicting it never waits for a copy.
The tier therefore holds what the cards hold too, and gains only by being larger.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from mixfleet.planner.scheduling.kv_pages import PagePool

# The pool that a number is of: the main one, or either of those in `side_pools.py`.
Table = Literal["pages", "window", "state"]

_copy_ids = count()


def hosted_count(on_cards: int, kv_tokens: int, host_tokens: int) -> int:
    """How many entries host memory has of a pool. It mirrors all pools in the same proportion."""
    return on_cards * host_tokens // kv_tokens


@dataclass(eq=False, slots=True)
class KvCopy:
    """Pages that every rank is to copy: to host memory in a "store", and back in a "load".

    A rank begins it after the steps that were issued before it, and runs later steps meanwhile.
    """

    id: int
    direction: Literal["store", "load"]
    table: Table
    pages: list[int] = field(default_factory=list)
    host_pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)


class HostTier:
    """Says which pages to copy between the cards' pool and a pool in host memory.

    A store does not hold on to its pages. If one is evicted before the store has finished, a step
    may have written to it, so its copy is thrown away. A load holds its pages in both pools.
    """

    def __init__(
        self,
        cards: PagePool,
        tokens: int,
        worth_loading: Callable[[int, int], bool] | None,
        page_tokens: int,
        table: Table = "pages",
    ) -> None:
        """`worth_loading(start, end)` says whether to load these positions or to compute them."""
        self._cards, self._host = cards, PagePool(tokens // page_tokens)
        self._page_tokens = page_tokens
        self._worth_loading = worth_loading or (lambda start, end: True)
        self._table = table
        self._unsent: list[KvCopy] = []
        self._storing: dict[bytes, KvCopy] = {}  # by hash, while the page on the cards is intact
        self._loading: set[bytes] = set()
        cards.on_evict = lambda page_hash: self._storing.pop(page_hash, None)

    @property
    def cached_tokens(self) -> int:
        return self._host.cached_pages * self._page_tokens

    def store(self, hashes: Sequence[bytes]) -> None:
        """Keep a run of pages that the cards have cached. Those not yet here are copied."""
        found = self._host.pages_of(hashes)
        kept = [page for page in found if page is not None]
        new: list[bytes] = []
        if len(kept) < len(found):
            pairs = zip(hashes, found, strict=True)
            new = [each for each, page in pairs if page is None and each not in self._storing]
        self._host.refresh(kept)
        room = self._host.available - self._host.unused_among(kept) if new else 0
        if pages := self._cards.cached_prefix(new[:room]):
            if not self._unsent or self._unsent[-1].direction != "store":
                self._unsent.append(KvCopy(next(_copy_ids), "store", self._table))
            copy, new = self._unsent[-1], new[: len(pages)]
            copy.pages += pages
            copy.host_pages += self._host.allocate(len(pages))
            copy.hashes += new
            self._storing.update(dict.fromkeys(new, copy))

    def holds(self, page_hash: bytes) -> bool:
        return bool(self._host.cached_prefix([page_hash]))

    def is_loading(self, page_hash: bytes) -> bool:
        return page_hash in self._loading

    def loadable(self, hashes: Sequence[bytes], first: int) -> int:
        """How many pages of a prefix to load, from page `first` on: none if computing is faster."""
        found = len(self._host.cached_prefix(hashes[first:]))
        start, end = first * self._page_tokens, (first + found) * self._page_tokens
        return found if found and self._worth_loading(start, end) else 0

    def load(self, hashes: list[bytes], pages: list[int]) -> KvCopy:
        """Fill newly allocated pages with those that `loadable` has just counted."""
        held = self._host.cached_prefix(hashes)
        copy = KvCopy(next(_copy_ids), "load", self._table, pages, held, hashes)
        self._host.share(copy.host_pages)
        self._cards.share(pages)
        self._loading.update(hashes)
        self._unsent.append(copy)
        return copy

    def take_copies(self) -> list[KvCopy]:
        copies, self._unsent = self._unsent, []
        return copies

    def finish(self, copy: KvCopy) -> None:
        """Put the pages that have arrived in their pool's prefix cache."""
        if copy.direction == "load":
            self._loading.difference_update(copy.hashes)
            self._cards.cache(copy.pages, copy.hashes)
            self._cards.release(copy.pages)
        else:
            # From the last: a page that was evicted and computed again may be listed twice.
            for page, page_hash in zip(copy.host_pages[::-1], copy.hashes[::-1], strict=True):
                if self._storing.get(page_hash) is copy:
                    del self._storing[page_hash]
                    self._host.cache([page], [page_hash])
        self._host.release(copy.host_pages)
