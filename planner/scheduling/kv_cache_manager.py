"""Gives the scheduler's requests their share of the KV cache, as vLLM's `KVCacheManager` does."""

from collections.abc import Callable
from typing import NamedTuple

from mixfleet.planner.engines.kv_layout import HybridPool, SidePools
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits
from mixfleet.planner.scheduling.host_tier import HostTier, KvCopy
from mixfleet.planner.scheduling.kv_pages import PagePool, pages_for
from mixfleet.planner.scheduling.request import Request, Step
from mixfleet.planner.scheduling.side_pools import side_pool


class Admission(NamedTuple):
    """What a request that has just got its pages must wait for."""

    loads: list[KvCopy]  # from host memory
    loaded_tokens: int  # of its prefix, that the cards alone could not have resumed


class _Prefix(NamedTuple):
    """What the prefix cache has of a waiting request."""

    shared: list[int]  # the pages on the cards that it can use
    hosted: int = 0  # how many more to load from host memory
    found: int = 0  # how many there are in all, counting those that lack their window or state


class KvCacheManager:
    """One replica's pools: its pages, any windows or recurrent state, and any host memory."""

    def __init__(
        self,
        limits: Limits,
        hybrid: HybridPool | None,
        side: SidePools | None,
        host_tokens: int,
        worth_loading: Callable[[int, int], bool] | None,
        page_tokens: int,
    ) -> None:
        """The arguments are those of `Scheduler`."""
        self.page_tokens = page_tokens
        self._hybrid = hybrid if hybrid and hybrid.has_surcharges else None
        pool_tokens = hybrid.pages * PAGE_TOKENS if hybrid else limits.kv_tokens
        if self._hybrid and page_tokens > PAGE_TOKENS:
            pool_tokens += page_tokens  # a request's surcharge is rounded up, as its pages are
        self.pool = PagePool(self._pages_for(pool_tokens))
        self.host = (
            HostTier(self.pool, host_tokens, worth_loading, page_tokens) if host_tokens else None
        )
        self.side = side and side_pool(side, limits, self.pool, host_tokens, page_tokens)
        # The last request that did not fit. A long prefix is slow to look up again.
        self._turned_away: Request | None = None
        self._available_then = 0

    def admit(self, request: Request, spare_pages: int) -> Admission | None:
        """Give a waiting request pages for all its known tokens, with what is cached of them.

        None if that would leave fewer than `spare_pages`, or if it has to wait for a load.
        """
        if self._turned_away is request and self.pool.available <= self._available_then:
            return None
        if not (prefix := self._find_prefix(request)):
            return None
        shared, hosted, found = prefix
        incoming = request.hand_off == "in"  # then its source adds a token
        missing = self._pages_for(len(request.tokens) + (1 if incoming else 0)) - len(shared)
        needed = missing + self._surcharge(request, len(shared) + missing)
        if needed + self.pool.unused_among(shared) + spare_pages > self.pool.available:
            self._turned_away, self._available_then = request, self.pool.available
            return None
        self._turned_away = None
        on_cards = len(shared)
        if self.side and self.host and not incoming:
            on_cards = self.side.resumable_on_cards(request, on_cards)
        loaded = slice(len(shared), len(shared) + hosted)
        loaded_tokens = (loaded.stop - on_cards) * self.page_tokens
        self.pool.share(shared)
        request.pages_sent, request.pages_cached = 0, loaded.stop
        request.num_computed_tokens = loaded.stop * self.page_tokens
        request.pages = shared
        self.allocate(request, missing)
        if not request.preemptions:
            request.cached_tokens = request.num_computed_tokens
            request.loaded_tokens = loaded_tokens
        loads = []
        if self.side and incoming:
            self.side.expect(request)
        elif self.side and (load := self.side.start(request, loaded.stop, found)):
            loads.append(load)
        if self.host and hosted:
            loads.append(self.host.load(request.page_hashes[loaded], request.pages[loaded]))
        return Admission(loads, loaded_tokens)

    def missing_pages(self, request: Request, tokens: int) -> int:
        """How many more pages a running request needs for so many tokens. It may be negative."""
        return -(-tokens // self.page_tokens) - len(request.pages)

    def cost(self, request: Request, pages: int) -> int:
        """How much of the pool it takes to give a running request so many more pages."""
        if not self._hybrid:
            return pages
        return pages + self._surcharge(request, len(request.pages) + pages) - request.surcharge

    def allocate(self, request: Request, pages: int) -> None:
        """Give a request more pages. Their `cost` must be available."""
        if self._hybrid:
            self._set_surcharge(request, self._surcharge(request, len(request.pages) + pages))
        request.pages += self.pool.allocate(pages)
        if request.hand_off != "out":
            request.fast_path_length = min(
                len(request.pages) * self.page_tokens, request.max_length - 1
            )

    def prepare(self, step: Step) -> None:
        """Give a formed step what it needs of the side pool, and cache the pages that it fills.

        If they were cached any sooner, one request could read what another writes.
        """
        if self.host:  # an answer is stored as it grows, since its end may be evicted at once
            for request in step.new_pages:
                if request.salt is not None:
                    self.cache_full_pages(request)
        if side := self.side:
            parts = [(r, at, at + 1) for r, at in zip(step.decodes, step.positions, strict=True)]
            parts += [(c.request, c.start, c.start + len(c.tokens)) for c in step.chunks]
            for request, start, settled in parts:
                end = settled + len(step.drafts.get(request, ()))
                if work := side.advance(request, start, settled, end):
                    step.side[request] = work
        for chunk in step.chunks:
            if chunk.request.salt is not None:
                self.cache_full_pages(chunk.request)
        if side:
            side.after_step()

    def cache_full_pages(self, request: Request) -> None:
        """Offer the prefix cache those of a request's pages that have filled up."""
        first = request.pages_cached
        end = min(request.num_computed_tokens, len(request.tokens)) // self.page_tokens
        if end > first:
            self._turned_away = None
            request.hash_pages(end, self.page_tokens)
            self.pool.cache(request.pages[first:end], request.page_hashes[first:end])
            request.pages_cached = end
            if self.side:
                self.side.cache(request, first, end)
            if self.host:
                self.host.store(request.page_hashes[first:end])

    def free(self, request: Request) -> None:
        """Take back all that a request holds. What it has cached stays until it is evicted."""
        self._turned_away = None
        if self.host:  # its prefix is the last to leave there too
            self.host.store(request.page_hashes[: request.pages_cached])
        if self.side:
            self.side.free(request)
        self.pool.release(request.pages)
        self._set_surcharge(request, 0)
        request.pages = []
        request.fast_path_length = 0

    def take_copies(self) -> list[KvCopy]:
        """The copies to and from host memory that are due, each once."""
        if not self.host:
            return []
        return self.host.take_copies() + (self.side.host.take_copies() if self.side else [])

    def finish_copy(self, copy: KvCopy) -> None:
        tier = self.side.host if self.side and copy.table != "pages" else self.host
        assert tier
        tier.finish(copy)
        self._turned_away = None

    def _find_prefix(self, request: Request) -> _Prefix | None:
        """Look a waiting request up in the prefix cache. None if it has to wait."""
        side, incoming = self.side, request.hand_off == "in"
        if side and not side.has_room:
            return None
        if request.salt is None and not request.preemptions:
            return _Prefix([])
        reusable = (len(request.tokens) - 1) // self.page_tokens  # the last token must give logits
        request.hash_pages(reusable, self.page_tokens)
        hashes, hosted = request.page_hashes[:reusable], 0
        cached = self.pool.cached_prefix(hashes)
        if self.host and not incoming and len(cached) < reusable:
            if self.host.is_loading(hashes[len(cached)]):
                return None  # it will share what another request is loading
            hosted = self.host.loadable(hashes, len(cached))
        found = len(cached) + hosted
        if not side:
            return _Prefix(cached, hosted, found)
        usable = side.shareable(request) if incoming else side.resumable(request, found)
        if usable is None:
            return None
        return _Prefix(cached[:usable], min(max(usable - len(cached), 0), hosted), found)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def _surcharge(self, request: Request, pages: int) -> int:
        if not self._hybrid:
            return 0
        held = pages_for(min(pages * self.page_tokens, request.max_length))
        return self._pages_for(self._hybrid.surcharge(held, request.prompt_tokens) * PAGE_TOKENS)

    def _set_surcharge(self, request: Request, pages: int) -> None:
        self.pool.withhold(pages - request.surcharge)
        request.surcharge = pages
