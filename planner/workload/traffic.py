"""The part of a timed trace that a plan keeps, and which rows of a long trace those are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

FEWEST_REPLAYED = 200  # requests: fewer say too little about chance, so Poisson load must hold too
MAX_KEPT_REQUESTS = 3000
_MAX_KEPT_OUTPUT_TOKENS = 1_500_000  # each is simulated in every replay
_FEWEST_KEPT_REQUESTS = 300
_STRETCHES = 6
_BURSTS_IN_A_STRETCH = (1, 4, 16)  # which size of burst hurts most depends on the fleet
_SLACK = 0.1  # of a burst's usual length, added to its own: equal time stamps are not infinite load


@dataclass(frozen=True)
class Traffic:
    """Requests as they arrived: a whole trace, or the busiest stretches of a long one, end to end.

    The tuples are columns, with an entry for each request. They hold no text and no hash of any.
    """

    recorded_requests: int  # in the whole trace
    recorded_requests_per_s: float  # its mean rate
    arrivals_s: tuple[float, ...]  # rising from 0
    input_tokens: tuple[int, ...]
    output_tokens: tuple[int, ...]
    # If the trace names prefix blocks: how many each prompt has, and how many of the first it has
    # in common with which earlier request.
    blocks: tuple[int, ...] = ()
    shared_blocks: tuple[int, ...] = ()
    shared_with: tuple[int, ...] = ()
    poisson: bool = False  # the times were drawn and not recorded: it is kept for its prefixes

    def __len__(self) -> int:
        return len(self.arrivals_s)

    def __repr__(self) -> str:
        return f"<Traffic: {len(self):,} of {self.recorded_requests:,} requests>"

    @property
    def is_whole(self) -> bool:
        return len(self) == self.recorded_requests

    @property
    def intensity(self) -> float:
        """The mean rate of these requests, over that of the whole trace."""
        return len(self) / self.arrivals_s[-1] / self.recorded_requests_per_s

    @property
    def is_valid(self) -> bool:
        """Whether the columns can be replayed, which those of an edited plan file may not."""
        prefixes = self.blocks, self.shared_blocks, self.shared_with
        columns = self.input_tokens, self.output_tokens, *(prefixes if any(prefixes) else ())
        if len(self) < 2 or any(len(column) != len(self) for column in columns):
            return False
        for index, (blocks, shared, earlier) in enumerate(zip(*prefixes, strict=True)):
            if not 0 <= shared <= blocks <= self.input_tokens[index]:
                return False
            if shared and not (0 <= earlier < index and shared <= self.blocks[earlier]):
                return False
        return (
            min(*self.input_tokens, *self.output_tokens) >= 1
            and self.recorded_requests_per_s > 0
            and self.arrivals_s[0] == 0 < self.arrivals_s[-1]
            and list(self.arrivals_s) == sorted(self.arrivals_s)
        )


def busiest_rows(
    arrivals_s: Sequence[float], input_tokens: Sequence[int], output_tokens: Sequence[int]
) -> list[int]:
    """The rows to keep, in order: all, or the stretches around the densest bursts.

    Bursts of each size take turns, by prompt tokens a second and by output tokens a second.
    """
    affordable = _MAX_KEPT_OUTPUT_TOKENS * len(output_tokens) // sum(output_tokens)
    most = min(max(affordable, _FEWEST_KEPT_REQUESTS), MAX_KEPT_REQUESTS)
    if len(arrivals_s) <= most:
        return list(range(len(arrivals_s)))
    times_s, length = np.array(arrivals_s), most // _STRETCHES
    kept = np.zeros(len(times_s), dtype=bool)
    rankings = [
        _densest_first(times_s, np.array(tokens, dtype=float), length // bursts, kept)
        for bursts, tokens in product(_BURSTS_IN_A_STRETCH, (input_tokens, output_tokens))
    ]
    for middles in zip(*rankings, strict=False):
        for middle in middles:
            first = min(max(middle - length // 2, 0), len(kept) - length)
            stretch = kept[first : first + length]
            if kept.sum() + (~stretch).sum() > most:
                return np.flatnonzero(kept).tolist()
            stretch[:] = True
    return np.flatnonzero(kept).tolist()


def _densest_first(
    times_s: NDArray[np.float64], tokens: NDArray[np.float64], size: int, kept: NDArray[np.bool_]
) -> Iterator[int]:
    """The middle rows of the bursts of `size` requests that are not yet wholly `kept`."""
    totals = np.cumsum(np.append(0, tokens))
    usual_s = size * times_s[-1] / len(times_s)
    lengths_s = times_s[size - 1 :] - times_s[: 1 - size] + _SLACK * usual_s
    for first in np.argsort((totals[:-size] - totals[size:]) / lengths_s, kind="stable"):
        if not kept[first : first + size].all():
            yield int(first) + size // 2
