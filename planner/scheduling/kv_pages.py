"""One replica's KV pages: who uses each, and which prefix each full one holds."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

from mixfleet.planner.plan.placement import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_keys(keys: list[bytes], tokens: Sequence[int], pages: int, salt: str = "") -> None:
    """Grow `keys` to name the first `pages` full pages of `tokens`.

    A key covers its page and all before it. The hash is cryptographic, because a collision would
    give one user the cache of another's prompt.
    """
    packed = array("q", tokens[len(keys) * PAGE_TOKENS : pages * PAGE_TOKENS])
    data, page_bytes = packed.tobytes(), packed.itemsize * PAGE_TOKENS
    key = keys[-1] if keys else sha256(salt.encode()).digest()
    for offset in range(0, len(data), page_bytes):
        key = sha256(key + data[offset : offset + page_bytes]).digest()
        keys.append(key)


class PagePool:
    """Reference-counted pages, numbered from 0.

    A published page that nobody uses stays in the prefix cache until no blank page is left. Then
    the one that has been unused for longest goes first.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        # These two grow as pages are first used: a simulation may hold thousands of large pools.
        self._users: list[int] = []
        self._key_of: list[bytes | None] = []
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, bytes] = OrderedDict()
        self._page_by_key: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        """Pages that are blank, or that only the prefix cache holds."""
        return self.size - len(self._users) + len(self._blank) + len(self._evictable)

    def cached_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The published pages for these keys, up to the first that is missing."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def unused_among(self, pages: Iterable[int]) -> int:
        """How far `available` would fall if these pages were shared."""
        return sum(not self._users[page] for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._users[page] += 1

    def allocate(self, count: int) -> list[int]:
        """Take pages to write in. `count` must not exceed `available`."""
        first_taken = max(0, len(self._blank) - count)
        pages = self._blank[first_taken:]
        del self._blank[first_taken:]
        for _ in range(count - len(pages)):
            if (page := len(self._users)) < self.size:
                self._users.append(0)
                self._key_of.append(None)
            else:
                page, key = self._evictable.popitem(last=False)
                del self._page_by_key[key]
                self._key_of[page] = None
            pages.append(page)
        for page in pages:
            self._users[page] = 1
        return pages

    def publish(self, pages: Iterable[int], keys: Iterable[bytes]) -> None:
        """Offer full pages to later requests. Of two with one key, the first is kept."""
        for page, key in zip(pages, keys, strict=True):
            if key not in self._page_by_key:
                self._page_by_key[key] = page
                self._key_of[page] = key

    def release(self, pages: Sequence[int]) -> None:
        """Give back a page table. Its tail is evicted first, being of no use without its head."""
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if key := self._key_of[page]:
                self._evictable[page] = key
            else:
                self._blank.append(page)
