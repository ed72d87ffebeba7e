"""The bounded queue. A request is in it from when its body has arrived until its first token."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mixfleet.api.http.text.detokenizer import ChoiceDeltas
from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.control.failures import FailureLog
from mixfleet.executor.types import UnavailableError
from mixfleet.planner.plan.schema import Plan

SHORTEST_DEFAULT = 1024


def default_limit(plan: Plan) -> int:
    """The queue's default size: room for a burst that would fill every batch twice."""
    return max(SHORTEST_DEFAULT, 2 * sum(each.limits.max_sequences for each in plan.replicas))


class AdmissionQueue:
    """Counts the requests that wait for a first token, and refuses those beyond its limit.

    Every route's requests pass through it, so it also records those that are refused or fail.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.waiting = 0
        self.refused = 0  # with a 503, for any cause
        self.overflowed = 0  # those of them for which it was full
        self.failures = FailureLog()
        self.draining = False
        self._places: set[Place] = set()
        self._empty = asyncio.Event()

    @contextmanager
    def enter(self) -> Iterator["Place"]:
        """Give a request a place while it is open. Raises UnavailableError if there is no room."""
        self._places.add(place := Place(self))
        try:
            self.require_open()
            place.hold(1)
            yield place
        except Exception as error:
            place.end_with(error)
            raise
        finally:
            place.hold(0)
            self._places.remove(place)
            if self.draining and not self._places:
                self._empty.set()

    def record(self, error: Exception) -> None:
        """Record the error that ends a request, unless it is the client's own doing."""
        if isinstance(error, UnavailableError):
            self.refused += 1
            self.failures.add("refused", str(error))
        elif isinstance(error, MixfleetError):
            if not isinstance(error, InputError):
                self.failures.add("request", str(error))
        elif not isinstance(error, ClientDisconnect | HTTPException):
            cause = f"The server raised {type(error).__name__}. Its log has the cause."
            self.failures.add("request", cause)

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
        self._failed = False

    def hold(self, choices: int) -> None:
        """Count this many choices from now on. Raises UnavailableError if there is no room."""
        queue = self._queue
        held = min(choices, (queue.limit + 1) // 2)
        limit = queue.limit - queue.limit // 8 if choices > 1 else queue.limit
        if held > self._held and queue.waiting - self._held + held > limit:
            queue.overflowed += 1
            raise UnavailableError("The server is overloaded: its queue is full.")
        queue.waiting += held - self._held
        self._choices, self._held = choices, held

    def end_with(self, error: Exception) -> None:
        """Record the request's failure once, however many of its choices meet it."""
        if not self._failed:
            self._failed = True
            self._queue.record(error)

    async def until_first(self, pieces: ChoiceDeltas) -> ChoiceDeltas:
        """Pass on one choice's pieces."""
        waiting = True
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    if waiting and self._choices:
                        self.hold(self._choices - 1)
                    waiting = False
                    yield piece
        except Exception as error:  # a stream turns it into an event, so `enter` never sees it
            self.end_with(error)
            raise
