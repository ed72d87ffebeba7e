"""Allocates what a request caches beside its pages: a sliding window's pages, or recurrent state.

Neither grows with the context, so a cached prefix is of use only where this part of it has been
kept too. Each pool is a `PagePool` whose entries go by the hashes of the main one's pages, and has
its own tier in host memory. `SidePools` sizes it so that running requests never exhaust it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from mixfleet.planner.engines.kv_layout import SidePools
from mixfleet.planner.plan.placement import Limits
from mixfleet.planner.scheduling.host_tier import HostTier, KvCopy, Table, hosted_count
from mixfleet.planner.scheduling.kv_pages import PagePool
from mixfleet.planner.scheduling.request import Request, SideWork

ANSWER_SNAPSHOT_TOKENS = 64  # the most of an answer that the next turn computes again
# A chat template ends a prompt with a few tokens that it drops from the turn after.
TEMPLATE_TOKENS = 8


def side_pool(
    sizes: SidePools, limits: Limits, main: PagePool, host_tokens: int, page_tokens: int
) -> "SidePool | None":
    """The pool that the model needs, if any. No family that we serve has both kinds."""
    hosted = partial(hosted_count, kv_tokens=limits.kv_tokens, host_tokens=host_tokens)
    if sizes.has_state:
        slots = sizes.state_slots(limits.max_sequences)
        return StateSlots(slots, hosted(slots), page_tokens)
    if sizes.window:
        running = limits.max_sequences, limits.max_batch_tokens
        pages = int(sizes.window_pages(main.size, *running, page_tokens))
        return WindowPages(pages, hosted(pages), page_tokens, sizes.window, main)
    return None


class SidePool(ABC):
    """The scheduler's second pool. Prefixes are counted in pages, and positions in tokens."""

    table: ClassVar[Table]

    def __init__(self, size: int, host_size: int, page_tokens: int) -> None:
        self.pool, self._page_tokens = PagePool(size), page_tokens
        self.host = HostTier(self.pool, host_size * page_tokens, None, page_tokens, self.table)

    @property
    def has_room(self) -> bool:
        """Whether one more request can start."""
        return True

    def resumable(self, request: Request, cached: int) -> int | None:
        """The most of a request's `cached` pages that it can go on from. None says to wait."""
        hashes = request.page_hashes[:cached]
        found = zip(self.pool.pages_of(hashes), hashes, strict=True)
        longest = self._longest(page is not None or self.host.holds(each) for page, each in found)
        loading = any(self.host.is_loading(hashes[index]) for index in self._needed(longest))
        return None if loading else longest

    def resumable_on_cards(self, request: Request, cached: int) -> int:
        pages = self.pool.pages_of(request.page_hashes[:cached])
        return self._longest(page is not None for page in pages)

    def _longest(self, has_entry: Iterable[bool]) -> int:
        longest = run = 0
        for pages, has in enumerate(has_entry, 1):
            run = run + 1 if has else 0
            if run >= len(self._needed(pages)):
                longest = pages
        return longest

    @abstractmethod
    def start(self, request: Request, resumed: int, cached: int) -> KvCopy | None:
        """Take a request that goes on from so many pages. It must wait for any copy returned."""

    @abstractmethod
    def expect(self, request: Request) -> None:
        """Take a request whose whole prompt comes by KV transfer."""

    def shareable(self, request: Request) -> int:
        """How many pages an expected request may take from the prefix cache."""
        return request.prompt_tokens // self._page_tokens

    @abstractmethod
    def advance(self, request: Request, start: int, settled: int, end: int) -> SideWork | None:
        """Provide for some positions in a step. Those from `settled` on are drafts."""

    @abstractmethod
    def cache(self, request: Request, first: int, end: int) -> None:
        """Take note that these pages of a request have been offered to the prefix cache."""

    @abstractmethod
    def after_step(self) -> None:
        """Release what only the step just formed needed. Stages keep to the order of steps."""

    @abstractmethod
    def free(self, request: Request) -> None: ...

    @abstractmethod
    def transferred(self, request: Request) -> list[int]:
        """The entries that hold the end of a request's prompt, for a KV transfer."""

    @abstractmethod
    def _needed(self, pages: int) -> range:
        """The pages under whose hashes a prefix of so many must have entries here."""

    def _share(self, hashes: Sequence[bytes]) -> tuple[list[int], KvCopy | None]:
        """Hold the entries of these hashes, and load those that only host memory has."""
        found = self.pool.pages_of(hashes)
        self.pool.share(page for page in found if page is not None)
        hosted = [each for each, page in zip(hashes, found, strict=True) if page is None]
        new = self.pool.allocate(len(hosted))
        copy = self.host.load(hosted, new) if hosted else None
        filling = iter(new)
        return [next(filling) if page is None else page for page in found], copy


@dataclass
class _Window:
    first: int  # the index in the request's page table of the first page still held
    pages: list[int]
    shared: int  # the pages of its prompt that another request had too
    prompt_first: int  # where the window at the end of its prompt begins
    sent: int = 0  # the length of the table that the workers have


class WindowPages(SidePool):
    """The pages of sliding-window layers, which a request gives back as its window moves on.

    Requests that share a main page also share its window page, so there are never more of these in
    use than of those.
    """

    table = "window"

    def __init__(
        self, size: int, host_size: int, page_tokens: int, window: int, main: PagePool
    ) -> None:
        super().__init__(size, host_size, page_tokens)
        self._window, self._main = window, main
        self._held: dict[Request, _Window] = {}
        self._moved: list[tuple[Request, int]] = []  # each with the position that it goes on from

    def start(self, request: Request, resumed: int, cached: int) -> KvCopy | None:
        needed = self._needed(resumed)
        pages, copy = self._share(request.page_hashes[needed.start : needed.stop])
        prompt_first = self._first_page(len(request.tokens) - self._page_tokens)
        self._held[request] = _Window(needed.start, pages, cached, prompt_first)
        return copy

    def expect(self, request: Request) -> None:
        first = self._first_page(request.prompt_tokens)
        held = self._held[request] = _Window(first, [], 0, first)
        self._grow(held, request.prompt_tokens)

    def shareable(self, request: Request) -> int:
        return self._first_page(request.prompt_tokens)

    def advance(self, request: Request, start: int, settled: int, end: int) -> SideWork | None:
        held = self._held[request]
        self._slide(request, start)  # by much, if a simulator has skipped steps
        self._grow(held, end)
        self._moved.append((request, settled))
        if not (unsent := held.first + len(held.pages) - held.sent):
            return None
        behind = [0] * max(unsent - len(held.pages), 0)  # which nothing reads
        held.sent += unsent
        return SideWork(window_pages=behind + held.pages[-unsent:])

    def cache(self, request: Request, first: int, end: int) -> None:
        held = self._held[request]
        for index in range(max(first, held.first), min(end, held.first + len(held.pages))):
            page_hash = request.page_hashes[index]
            if self._main.pages_of([page_hash]) == [request.pages[index]]:
                self.pool.forget(page_hash)  # any other went with a main page that has gone
            if not self.host.is_loading(page_hash):
                self.pool.cache([held.pages[index - held.first]], [page_hash])

    def after_step(self) -> None:
        for moved in self._moved:
            self._slide(*moved)
        self._moved.clear()

    def free(self, request: Request) -> None:
        held = self._held.pop(request)
        self._keep(request.page_hashes[held.first : request.pages_cached])
        self.pool.release(held.pages)

    def transferred(self, request: Request) -> list[int]:
        return self._held[request].pages

    def _needed(self, pages: int) -> range:
        return range(self._first_page(pages * self._page_tokens), pages)

    def _first_page(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(position - self._window + 1, 0) // self._page_tokens

    def _grow(self, held: _Window, end: int) -> None:
        missing = -(-end // self._page_tokens) - held.first - len(held.pages)
        held.pages += self.pool.allocate(max(missing, 0))

    def _slide(self, request: Request, position: int) -> None:
        """Release the pages that have left the window. Few are where a prompt is likely to end.

        It keeps the window of the last page boundary, from which the next turn would go on.
        """
        held = self._held[request]
        if (count := self._needed(position // self._page_tokens).start - held.first) <= 0:
            return
        for index, page in enumerate(held.pages[:count], held.first):
            self.pool.release([page])
            if index < held.shared or held.prompt_first <= index < request.pages_cached:
                self._keep(request.page_hashes[index : index + 1])
            else:
                self.pool.demote(page)
        del held.pages[:count]
        held.first += count

    def _keep(self, hashes: Sequence[bytes]) -> None:
        for page_hash in hashes:  # one by one, since any of them may be missing
            self.host.store([page_hash])


@dataclass
class _State:
    slot: int
    folded: int  # the tokens that the state in the slot has taken in
    known: int  # the request's tokens when it started
    marks: Sequence[int] = ()  # the positions among those at which to take a snapshot
    restore: int | None = None  # the snapshot that its first step copies
    started: bool = False
    latest: bytes | None = None  # the hash of the last snapshot in its answer


@dataclass
class _Snapshot:
    request: Request
    position: int
    slot: int
    owner: _State = field(repr=False)


class StateSlots(SidePool):
    """Recurrent state: a slot for each running request, and snapshots at page boundaries.

    A state is as large as thousands of tokens of KV, so a request leaves at most three snapshots:
    where its prompt parts from an earlier one, near the end of its prompt, and near the end of its
    answer.
    """

    table = "state"

    def __init__(self, size: int, host_size: int, page_tokens: int) -> None:
        super().__init__(size, host_size, page_tokens)
        self._interval = -(-ANSWER_SNAPSHOT_TOKENS // page_tokens) * page_tokens
        self._held: dict[Request, _State] = {}
        self._restored: list[int] = []
        self._taken: list[_Snapshot] = []  # until their tokens are known

    @property
    def has_room(self) -> bool:
        return self.pool.available >= 2

    def start(self, request: Request, resumed: int, cached: int) -> KvCopy | None:
        snapshot, copy = self._share([request.page_hashes[i] for i in self._needed(resumed)])
        known, page_tokens = len(request.tokens), self._page_tokens
        last = (known - 1 - TEMPLATE_TOKENS) // page_tokens
        marks = [pages * page_tokens for pages in sorted({min(cached, last), last})]
        (slot,) = self.pool.allocate(1)
        restore = snapshot[0] if snapshot else None
        self._held[request] = _State(slot, resumed * page_tokens, known, marks, restore)
        return copy

    def expect(self, request: Request) -> None:
        (slot,) = self.pool.allocate(1)
        self._held[request] = _State(slot, request.prompt_tokens, request.prompt_tokens)

    def advance(self, request: Request, start: int, settled: int, end: int) -> SideWork | None:
        held, snapshots = self._held[request], []
        passed = settled // self._interval * self._interval
        for position in held.marks if settled <= held.known else [passed]:
            due = held.folded < position <= settled and request.salt is not None
            if due and self.pool.available:
                (slot,) = self.pool.allocate(1)
                self._taken.append(_Snapshot(request, position, slot, held))
                snapshots.append((position, slot))
        held.folded = settled
        if held.started:
            return SideWork(snapshots=snapshots) if snapshots else None
        restore, held.restore, held.started = held.restore, None, True
        if restore is not None:
            self._restored.append(restore)
        return SideWork(slot=held.slot, restore=restore, snapshots=snapshots)

    def cache(self, request: Request, first: int, end: int) -> None:
        """Do nothing: snapshots are cached as they are taken."""

    def after_step(self) -> None:
        self.pool.release(self._restored)
        self._restored.clear()
        if self._taken:
            self._taken = [each for each in self._taken if not self._publish(each)]

    def free(self, request: Request) -> None:
        self.after_step()
        held = self._held.pop(request)
        if held.latest:
            self.host.store([held.latest])
        self.pool.release([held.slot] if held.restore is None else [held.slot, held.restore])

    def transferred(self, request: Request) -> list[int]:
        return [self._held[request].slot]

    def _needed(self, pages: int) -> range:
        return range(max(pages - 1, 0), pages)

    def _publish(self, snapshot: _Snapshot) -> bool:
        """Cache a snapshot and release it. False if a step in flight has yet to give its tokens."""
        request, owner = snapshot.request, snapshot.owner
        if snapshot.position <= len(request.tokens):
            pages = snapshot.position // self._page_tokens
            request.hash_pages(pages, self._page_tokens)
            page_hash = request.page_hashes[pages - 1]
            self.pool.cache([snapshot.slot], [page_hash])
            if snapshot.position <= owner.known:
                self.host.store([page_hash])
            else:
                if owner.latest:
                    self.pool.forget(owner.latest)
                owner.latest = page_hash
        elif not request.finish_reason:
            return False
        self.pool.release([snapshot.slot])
        return True
