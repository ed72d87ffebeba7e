"""The bounded queue. A request is in it from when its body has arrived until its first token."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.executor.types import UnavailableError
from mixfleet.planner.plan.schema import Plan

SHORTEST_DEFAULT = 1024


def default_limit(plan: Plan) -> int:
    """The queue's default size: room for a burst that would fill every batch twice."""
    return max(SHORTEST_DEFAULT, 2 * sum(each.limits.max_sequences for each in plan.replicas))


class AdmissionQueue:
    """Counts the requests that wait for a first token, and refuses those beyond its limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.waiting = self.refused = 0
        self.draining = False
        self._places: set[Place] = set()
        self._empty = asyncio.Event()

    @contextmanager
    def enter(self) -> Iterator["Place"]:
        """Give a request a place while it is open. Raises UnavailableError if there is no room."""
        self.require_open()
        self._places.add(place := Place(self))
        try:
            place.hold(1)
            yield place
        finally:
            place.hold(0)
            self._places.remove(place)
            if self.draining and not self._places:
                self._empty.set()

    def require_open(self) -> None:
        if self.draining:
            raise UnavailableError("The server is shutting down.")

    async def drain(self) -> None:
        """Take no more requests, and wait for the open ones to end."""
        self.draining = True
        if self._places:
            await self._empty.wait()


class Place:
    """One request's place in the queue. It counts once for each choice that has no token yet.

    So that large requests cannot shut out small ones, one counts for half the queue at most, and
    the last eighth of the queue is kept for requests with a single choice.
    """

    def __init__(self, queue: AdmissionQueue) -> None:
        self._queue, self._choices, self._held = queue, 0, 0

    def hold(self, choices: int) -> None:
        """Count this many choices from now on. Raises UnavailableError if there is no room."""
        queue = self._queue
        held = min(choices, (queue.limit + 1) // 2)
        limit = queue.limit - queue.limit // 8 if choices > 1 else queue.limit
        if held > self._held and queue.waiting - self._held + held > limit:
            queue.refused += 1
            raise UnavailableError("The server is overloaded: its queue is full.")
        queue.waiting += held - self._held
        self._choices, self._held = choices, held

    async def until_first(self, pieces: ChoiceDeltas) -> ChoiceDeltas:
        """Pass on one choice's pieces."""
        waiting = True
        async with aclosing(pieces):
            async for piece in pieces:
                if waiting and self._choices:
                    self.hold(self._choices - 1)
                waiting = False
                yield piece
