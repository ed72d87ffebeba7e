"""Requests that go whole to an engine's own API, because the front cannot treat them exactly."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.request import Ending, InflightRequest
from mixfleet.executor.types import Generation, Logprobs
from mixfleet.planner.models.architecture import Model


class TooLongError(InputError):
    """The engine finds a prompt longer than the context of any replica that is up."""


@dataclass(frozen=True, kw_only=True)
class Forwarded(Generation):
    """One choice of a chat, or a request for embeddings.

    The engine tokenizes it, so its `prompt` is only an estimate, for the router.
    """

    kind: Literal["chat", "embeddings"]
    fields: Mapping[str, object]  # in OpenAI's form; those of a `Generation` are not among them
    streamed: bool = False  # the client sees each output at once, and so it cannot start over


class CallPart(NamedTuple):
    number: int  # its place among the answer's calls
    id: str
    name: str | None  # in a call's first part only
    arguments: str


@dataclass(frozen=True, kw_only=True)
class ForwardedOutput:
    """New output of a forwarded request, as the engine has parsed it."""

    ids: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    reasoning: str = ""
    content: str = ""
    calls: Sequence[CallPart] = ()
    prompt: Sequence[int] | None = None  # with a replica's first output, which voids any before
    prompt_tokens: int = 0
    output_tokens: int = 0  # so far
    # With the last:
    cached_tokens: int = 0
    finish_reason: Ending = None
    called: bool = False  # it ends with whole calls
    stop_string: str | None = None
    document: Mapping[str, object] = field(default_factory=dict)  # the reply for embeddings


class ForwardedRequest(InflightRequest):
    """A forwarded request on whichever replica.

    No replica can go on where another stopped. It starts over, unless its client has seen a part.
    """

    def __init__(self, forwarded: Forwarded, vocab: int, mean_output: float) -> None:
        super().__init__(forwarded, vocab, mean_output, resumable=False)
        self.forwarded = forwarded
        self.unsplit = forwarded.kind == "embeddings"
        self._outputs: deque[ForwardedOutput] = deque()
        self._begun = False
        self._too_small = 0  # the largest context that has refused its prompt

    @property
    def least_context(self) -> int:
        return max(super().least_context, self._too_small + 1)

    async def outputs(
        self, place: Callable[[InflightRequest], None]
    ) -> AsyncGenerator[ForwardedOutput, None]:
        """Yield its outputs. It is placed when this starts, and aborted when this is closed."""
        async with aclosing(self.stream(place)) as steps:
            async for _ in steps:
                yield self._outputs.popleft()

    def add(self, output: ForwardedOutput) -> None:
        self._begun = True
        self._outputs.append(output)
        self.gain(output.ids, output.finish_reason, None)

    def find_too_long(self, reason: str) -> None:
        """Its prompt does not fit its replica after all. Try a roomier one, if any is up."""
        if self.can_move(self.context + 1):
            self._too_small = self.context
            self.interrupt(reason, suspect=False)
        elif not self.ended:
            self.fail(reason)
            self._failure = TooLongError(reason)

    def interrupt(self, reason: str, suspect: bool = True) -> None:
        if self._begun and self.forwarded.streamed:
            self.fail(
                f"This request lost its replica in mid-answer: {reason.rstrip('.')}. Send it again."
            )
        else:
            self.output.clear()
            super().interrupt(reason, suspect)

    def _must_move(self) -> bool:
        return False


# Gives the flags that switch on a server's parsers, from a model and the folder of its tokenizer.
ChooseParsers = Callable[[Model, Path], Sequence[str]]


@runtime_checkable
class ForwardingEngine(Protocol):
    """An engine whose replicas also `start` and `hand_off` a `ForwardedRequest`."""

    def use_parsers(self, choose: ChooseParsers) -> None:
        """Start its servers with these parsers, if it is the one to start them."""


@runtime_checkable
class ForwardingBackend(Protocol):
    def forward(self, forwarded: Forwarded) -> AsyncGenerator[ForwardedOutput, None]:
        """Stream a forwarded request. It raises and ends as `Backend.generate` does."""
