"""The front's side of requests that go whole to vLLM: its parsers, and what they give back."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

import msgspec

from mixfleet.api.http.errors import TOO_LONG_CODE, RequestError
from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.reading import IdentifiedCall, ParsedDelta
from mixfleet.api.http.text.detokenizer import ChoiceDelta, ChoiceDeltas
from mixfleet.api.http.text.tool_parser import Delta
from mixfleet.executor.engines.forwarding import Forwarded, ForwardedOutput, TooLongError
from mixfleet.executor.types import Generation

Observe = Callable[[ChoiceDeltas, Generation], ChoiceDeltas]


async def forwarded_choice(
    index: int,
    outputs: AsyncGenerator[ForwardedOutput, None],
    forwarded: Forwarded,
    observe: Observe,
) -> ChoiceDeltas:
    """One choice's pieces. They pass through `observe`, once vLLM has told the real prompt."""
    async with aclosing(outputs):
        first: ChoiceDelta | BaseException
        try:
            first = _piece(index, output := await anext(outputs))
            forwarded = replace(forwarded, prompt=output.prompt or range(output.prompt_tokens))
        except TooLongError as error:
            first = RequestError(str(error), code=TOO_LONG_CODE)
        except (Exception, asyncio.CancelledError) as error:
            first = error

        async def pieces() -> ChoiceDeltas:
            if isinstance(first, BaseException):
                raise first  # here, so that it is counted
            yield first
            async for output in outputs:
                yield _piece(index, output)

        async with aclosing(observe(pieces(), forwarded)) as observed:
            async for piece in observed:
                yield piece


async def begun(pieces: ChoiceDeltas) -> ChoiceDeltas:
    """Wait for the first piece, so that a refusal by vLLM can be the response's status."""

    async def again() -> ChoiceDeltas:
        async with aclosing(pieces):
            first = await anext(pieces)
            yield first  # to `begun`. A generator that has started is closed with all that it holds
            yield first
            async for piece in pieces:
                yield piece

    await anext(started := again())
    return started


class EmbeddingsReply:
    def __init__(self, model: ServedModel, request: Prepared) -> None:
        self._name, self._document = model.name, dict[str, object]()

    async def gather(self, pieces: ChoiceDeltas) -> None:
        async with aclosing(pieces):
            async for piece in pieces:
                assert isinstance(piece, ParsedDelta)
                self._document = {**piece.document, "model": self._name}

    async def document(self) -> AsyncGenerator[bytes, None]:
        yield msgspec.json.encode(self._document)


def _piece(index: int, output: ForwardedOutput) -> ParsedDelta:
    calls = [IdentifiedCall(c.number, c.name, c.arguments, c.id) for c in output.calls]
    return ParsedDelta(
        index,
        output.content,
        output.ids,
        output.finish_reason,
        output.cached_tokens,
        output.logprobs,
        message=Delta(output.reasoning, output.content, [*calls]),
        called=output.called,
        stop_string=output.stop_string,
        prompt_tokens=output.prompt_tokens,
        output_tokens=output.output_tokens,
        first=output.prompt is not None,
        document=output.document,
    )
