"""A request inside the executor: what it keeps as it moves between replicas."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Literal

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.types import Generation, GenerationError, Logprobs, SamplingParams, Tokens

HOTTEST = 1e30  # as good as any higher temperature, and float32 holds it

# A request gets a strike when a replica fails while computing it.
SUSPECT_STRIKES, MOST_STRIKES = 2, 3  # in a row
CLEARING_STEPS = 4  # that bring it tokens, and end the row
MOST_STRIKES_EVER = 10
# One of several choices leaves its replica when its client is this many steps behind, so that a
# slow reader cannot fill the front's memory. It goes on once the client has caught up.
MOST_UNREAD = 512

Ending = Literal["stop", "length"] | None


class InflightRequest:
    """One sequence that is being generated, on whichever replica.

    It keeps its tokens and its seed, so any replica can go on where another stopped.
    """

    def __init__(
        self, generation: Generation, vocab: int, mean_output: float, *, resumable: bool = True
    ) -> None:
        """`mean_output` is the plan's. Moving a request that is not `resumable` may fail it."""
        self.generation, self.resumable = generation, resumable
        self.output: list[int] = []
        self.context = 0  # the most prompt and output tokens that its present replica holds
        self.outgrew = False  # it has filled the context of a replica, and left it for that
        self.can_move: Callable[[int], bool] = lambda _: False  # to a context of this many tokens
        # With fewer than two, a decode replica could be chosen that has no room to decode.
        self._mean_output = max(2, round(mean_output))
        self.sampling = _settle(generation.sampling, vocab)
        self.holdings = ExitStack()  # gives back its pages and routes, wherever they are
        self.on_output: list[Callable[[], None]] = []  # each is called once, at the next token
        self.on_interrupt: Callable[[InflightRequest], None] | None = None
        self.on_cleared: Callable[[], None] | None = None  # when it is a suspect no more
        self.ended = False
        self.unsplit = False  # a KV transfer of it has failed, so one replica is to run both phases
        self.reached = 0  # the most tokens that any replica has computed; less is a repeat
        self._cached_tokens: int | None = None
        # An asyncio.Queue of `Tokens` would take the driver longer than all its scheduling.
        self._unread: deque[tuple[Sequence[int], Ending, Sequence[Logprobs]]] = deque()
        self._reader: asyncio.Future[None] | None = None  # while it waits
        self._paused = False
        self._failure: MixfleetError | None = None
        self._strikes = self._strikes_ever = self._steps_since = 0

    @cached_property
    def prompt(self) -> list[int]:
        return [int(token) for token in self.generation.prompt]

    @property
    def length(self) -> int:
        """The prompt and the output so far."""
        return len(self.generation.prompt) + len(self.output)

    @property
    def remaining(self) -> int:
        """The most tokens that its present replica is to add."""
        return min(self.generation.max_tokens - len(self.output), self.context - self.length)

    @property
    def expected_output(self) -> int:
        """How many more tokens it is likely to get. Clients ask for far more than they use."""
        most = self.generation.max_tokens - len(self.output)
        return most if self._needs_all_its_room else min(most, self._mean_output)

    @property
    def least_context(self) -> int:
        """The smallest context limit under which it can go on."""
        return self.length + (self.expected_output if self._needs_all_its_room else 1)

    @property
    def _needs_all_its_room(self) -> bool:
        """Whether it has to be placed where all of `max_tokens` fit: it cannot stop, or move."""
        generation = self.generation
        return not generation.open_ended and not (generation.stop_token_ids and self.resumable)

    @property
    def suspect(self) -> bool:
        return self._strikes >= SUSPECT_STRIKES

    async def stream(
        self, place: Callable[["InflightRequest"], None]
    ) -> AsyncGenerator[Tokens, None]:
        """Yield its tokens. It is placed when this starts, and aborted when this is closed."""
        try:
            place(self)
            while self._unread or not self.ended:
                if self._unread:
                    ids, reason, logprobs = self._unread.popleft()
                    yield Tokens(
                        ids, reason, self._cached_tokens or 0, logprobs, bool(self._unread)
                    )
                elif self._paused:
                    self._paused = False
                    place(self)
                else:
                    self._reader = asyncio.get_running_loop().create_future()
                    await self._reader
            if self._failure is not None:
                raise self._failure
        finally:
            self.ended = True
            self._release()

    def gain(
        self,
        ids: Sequence[int],
        reason: Ending,
        cached_tokens: int | None,
        logprobs: Sequence[Logprobs] = (),
    ) -> None:
        """Pass new tokens on to the client. The first `cached_tokens` that is not None counts."""
        if self.ended:
            return
        if self._cached_tokens is None and cached_tokens is not None:
            self._cached_tokens = min(cached_tokens, len(self.prompt))
        while self.on_output:
            self.on_output.pop()()
        self.output += ids
        if reason == "length" and self._must_move():
            reason, self.outgrew = None, True
            asyncio.get_running_loop().call_soon(self.interrupt, "it outgrew its replica", False)
        self._unread.append((ids, reason, logprobs))
        if self._reader:
            self._wake()
        if self._strikes:
            self._steps_since += 1
            if self._steps_since == CLEARING_STEPS:
                self._strikes = 0
                if self.on_cleared:
                    self.on_cleared()
        if reason:
            self._end()
        elif len(self._unread) >= MOST_UNREAD and self.generation.parent and self.resumable:
            asyncio.get_running_loop().call_soon(self._pause)

    def fail(self, reason: str, *, bad_input: bool = False) -> None:
        if not self.ended:
            self._failure = InputError(reason) if bad_input else GenerationError(reason)
            self._wake()
            self._end()

    def interrupt(self, reason: str, suspect: bool = True) -> None:
        """Take it off its replica, and place it again. It is `suspect` if it may be the cause."""
        place, self.on_interrupt = self.on_interrupt, None
        if self.ended or not place:
            return
        self._release()
        if suspect:
            self._strikes += 1
            self._strikes_ever += 1
            self._steps_since = 0
        if self._strikes == MOST_STRIKES or self._strikes_ever == MOST_STRIKES_EVER:
            self.fail(
                f"This request was given up, as {self._strikes_ever} replicas failed while "
                f"computing it. The last time, {reason.rstrip('.')}."
            )
        else:
            asyncio.get_running_loop().call_soon(place, self)

    def _must_move(self) -> bool:
        """Whether it has filled its replica's context, and is to go on in a roomier one.

        If none is up, an open-ended request ends here, and any other waits for one.
        """
        if self.length < self.context or len(self.output) >= self.generation.max_tokens:
            return False
        return not self.generation.open_ended or self.can_move(self.length + 1)

    def _pause(self) -> None:
        if self.on_interrupt and self._unread and not self.ended:
            self.on_interrupt, self._paused = None, True
            self._release()

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.cancelled():
            reader.set_result(None)

    def _end(self) -> None:
        """Release all that it holds, however slowly its client reads the rest."""
        self.ended = True
        asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        self.on_output.clear()
        self.on_cleared = None
        self.holdings.close()


def _settle(sampling: SamplingParams, vocab: int) -> SamplingParams:
    """The same settings with a seed, in numbers that the wire and the device can hold."""
    return replace(
        sampling,
        temperature=float(min(sampling.temperature, HOTTEST)),
        top_p=float(sampling.top_p),
        top_k=min(sampling.top_k, vocab),
        seed=secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64,
    )
