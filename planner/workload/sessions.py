"""Sessions: conversations in which every turn resends the turns before."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import NamedTuple

DEFAULT_THINK_TIME_S = 30.0


@dataclass(frozen=True)
class Sessions:
    """Sessions of so many turns. A prompt is the last prompt, its answer, and some new tokens."""

    turns: int
    think_time_s: float  # the mean, from the end of an answer to the next turn; exponential
    input_tokens: int  # new in each turn
    output_tokens: int

    def prompt_tokens(self, turn: int) -> int:
        """The whole prompt of a turn, counted from 0."""
        return self.input_tokens + turn * (self.input_tokens + self.output_tokens)

    @property
    def lengths(self) -> tuple[tuple[int, int], ...]:
        """The (input, output) lengths of each turn."""
        return tuple((self.prompt_tokens(turn), self.output_tokens) for turn in range(self.turns))


class Turn(NamedTuple):
    """One request of one session."""

    session: int
    number: int  # from 0


def interleaved_turns(turns: int, answering: int, thinking: int, rng: Random) -> Iterator[Turn]:
    """The endless order in which turns arrive, in steady state.

    After its turn, a session waits for `answering` other arrivals, and then for a random number
    with a mean of `thinking`. When a session ends, a new one takes its place.
    """
    new_sessions = count()
    seats = [
        Turn(next(new_sessions), rng.randrange(turns)) for _ in range(answering + thinking + 1)
    ]
    being_answered, ready = deque(seats[:answering]), seats[answering:]
    while True:
        seat = rng.randrange(len(ready))
        yield (turn := ready[seat])
        if turn.number + 1 < turns:
            being_answered.append(Turn(turn.session, turn.number + 1))
        else:
            being_answered.append(Turn(next(new_sessions), 0))
        ready[seat] = being_answered.popleft()
