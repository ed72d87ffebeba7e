"""One replica's KV pages, which vLLM calls blocks, and its prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256

from mixfleet.planner.plan.placement import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    pages: int,
    salt: str = "",
    page_tokens: int = PAGE_TOKENS,
) -> None:
    """Grow `hashes` to cover the first `pages` full pages of `tokens`.

    A hash covers its page and all before it. It is cryptographic, because a collision would
    give one user the cache of another's prompt.
    """
    packed = array("q", tokens[len(hashes) * page_tokens : pages * page_tokens])
    data, page_bytes = packed.tobytes(), packed.itemsize * page_tokens
    page_hash = hashes[-1] if hashes else sha256(salt.encode()).digest()
    for offset in range(0, len(data), page_bytes):
        page_hash = sha256(page_hash + data[offset : offset + page_bytes]).digest()
        hashes.append(page_hash)


class PagePool:
    """Allocates reference-counted pages, numbered from 0, as vLLM's `BlockPool` does.

    A cached page that nobody uses stays in the prefix cache until no free page is left. Then the
    one that has been unused for longest is evicted first.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.on_evict: Callable[[bytes], object] | None = None  # is told the page's hash
        self._withheld = 0
        # These two grow as pages are first used: a simulation may hold thousands of large pools.
        self._ref_counts: list[int] = []
        self._hash_of: list[bytes | None] = []
        self._free: list[int] = []
        self._evictable: OrderedDict[int, bytes] = OrderedDict()
        self._page_by_hash: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        """Pages that are free, or that only the prefix cache holds."""
        never_used = self.size - self._withheld - len(self._ref_counts)
        return never_used + len(self._free) + len(self._evictable)

    @property
    def cached_pages(self) -> int:
        return len(self._page_by_hash)

    def withhold(self, pages: int) -> None:
        """Set room aside that no page stands for. A negative count gives room back, or lends it."""
        self._withheld += pages
        self._shrink_prefix_cache()

    def _shrink_prefix_cache(self) -> None:
        while self._evictable and len(self._evictable) > self.available:
            self._free.append(self._evict())

    def pages_of(self, hashes: Iterable[bytes]) -> list[int | None]:
        return list(map(self._page_by_hash.get, hashes))

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages for these hashes, up to the first that is missing."""
        pages: list[int] = []
        with suppress(KeyError):
            pages.extend(map(self._page_by_hash.__getitem__, hashes))
        return pages

    def unused_among(self, pages: Iterable[int]) -> int:
        """How far `available` would fall if these pages were shared."""
        return list(map(self._ref_counts.__getitem__, pages)).count(0)

    def share(self, pages: Iterable[int]) -> None:
        """Add a reference to each of these cached pages."""
        ref_counts, evictable = self._ref_counts, self._evictable
        for page in pages:
            if not ref_counts[page]:
                del evictable[page]
            ref_counts[page] += 1

    def refresh(self, pages: Sequence[int]) -> None:
        """Make these cached pages the last to be evicted, as if they had just been released."""
        for page in filter(self._evictable.__contains__, reversed(pages)):
            self._evictable.move_to_end(page)

    def demote(self, page: int) -> None:
        """Make a page the first to be evicted, if it is cached and nobody uses it."""
        if page in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def forget(self, page_hash: bytes) -> None:
        """Take a hash out of the prefix cache. Whoever uses its page keeps that."""
        if (page := self._page_by_hash.get(page_hash)) is not None:
            self._uncache(page, page_hash)
            if self._evictable.pop(page, None):
                self._free.append(page)

    def allocate(self, count: int) -> list[int]:
        """Take pages to write in. `count` must not exceed `available`."""
        first_taken = max(0, len(self._free) - count)
        pages = self._free[first_taken:]
        del self._free[first_taken:]
        for _ in range(count - len(pages)):
            if (page := len(self._ref_counts)) < self.size - self._withheld:
                self._ref_counts.append(0)
                self._hash_of.append(None)
            else:
                page = self._evict()
            pages.append(page)
        for page in pages:
            self._ref_counts[page] = 1
        if self._withheld:
            self._shrink_prefix_cache()  # free pages may stand for room that is withheld
        return pages

    def _evict(self) -> int:
        page, page_hash = self._evictable.popitem(last=False)
        self._uncache(page, page_hash)
        return page

    def _uncache(self, page: int, page_hash: bytes) -> None:
        del self._page_by_hash[page_hash]
        self._hash_of[page] = None
        if self.on_evict:
            self.on_evict(page_hash)

    def cache(self, pages: Iterable[int], hashes: Iterable[bytes]) -> None:
        """Put full pages in the prefix cache. Of two with one hash, the first is kept."""
        for page, page_hash in zip(pages, hashes, strict=True):
            if page_hash not in self._page_by_hash:
                self._page_by_hash[page_hash] = page
                self._hash_of[page] = page_hash

    def release(self, pages: Sequence[int]) -> None:
        """Give back a page table. Its tail is evicted first, being of no use without its head."""
        ref_counts, hash_of, evictable = self._ref_counts, self._hash_of, self._evictable
        for page in reversed(pages):
            ref_counts[page] = left = ref_counts[page] - 1
            if left:
                continue
            if page_hash := hash_of[page]:
                evictable[page] = page_hash
            else:
                self._free.append(page)
