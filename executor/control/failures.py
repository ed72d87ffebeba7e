"""A server's recent failures, which stay on record after it has recovered."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain

from mixfleet.executor.types import Failure, FailureKind

MOST_KEPT = 10  # of each kind, so that a flood of refusals cannot push out their cause
SAME_SPELL_S = 120.0  # a cause that comes again within this time adds to its entry
LONGEST_CAUSE = 2000


class FailureLog:
    """Keeps the latest failures of each kind."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._by_kind: defaultdict[FailureKind, list[Failure]] = defaultdict(list)

    def add(self, kind: FailureKind, cause: str, count: int = 1) -> None:
        kept, cause, now = self._by_kind[kind], cause[:LONGEST_CAUSE], self._clock()
        first_at = now
        for earlier in kept:
            if earlier.cause == cause and now - earlier.last_at <= SAME_SPELL_S:
                kept.remove(earlier)
                count, first_at = count + earlier.count, earlier.first_at
                break
        kept.append(Failure(kind, cause, count, first_at, now))
        del kept[:-MOST_KEPT]

    def __iter__(self) -> Iterator[Failure]:
        return chain.from_iterable(self._by_kind.values())
