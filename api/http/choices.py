"""The backend's token streams as pieces of text, one choice for each generation."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from msgspec import Struct

from mixfleet.api.http.text import Detokenizer, StopScanner
from mixfleet.executor.interface import GenerationError, Logprobs, Tokens


class Piece(Struct, frozen=True):
    """New output of one choice. Its text is empty while a character or a stop is undecided."""

    index: int
    text: str
    token_ids: Sequence[int]
    finish_reason: str | None
    cached_tokens: int
    logprobs: Sequence[Logprobs]  # if asked for: of each token, but not of a stop token


Pieces = AsyncGenerator[Piece, None]


async def choice(
    index: int, stream: AsyncGenerator[Tokens, None], detokenizer: Detokenizer, stops: Sequence[str]
) -> Pieces:
    """The backend knows nothing of stop strings: on meeting one, this closes its stream."""
    scanner = StopScanner(stops)
    async with aclosing(stream):
        async for tokens in stream:
            ids, reason, text = tokens.ids, tokens.finish_reason, ""
            # A stop token counts as output, but is not part of the text.
            count = 0
            for token in ids[:-1] if reason == "stop" else ids:
                count += 1
                text += scanner.add(detokenizer.add(token))
                if scanner.stopped:
                    ids = ids[:count]
                    break
            if reason and not scanner.stopped:
                text += scanner.add(detokenizer.unreleased())
                text += scanner.held
            ending = "stop" if scanner.stopped else reason
            piece = Piece(index, text, ids, ending, tokens.cached_tokens, tokens.logprobs[:count])
            if piece.finish_reason:
                break
            yield piece
        else:
            raise GenerationError("The request ended before it was finished.")
    yield piece  # after closing, so that the pages are not held for a slow client


def merged(choices: Sequence[Pieces]) -> Pieces:
    """Run the choices at once. A failure of one, or closing the result, closes them all."""
    return choices[0] if len(choices) == 1 else _interleaved(choices)


async def _interleaved(choices: Sequence[Pieces]) -> Pieces:
    # Bounded, so that the backend notices a client that does not keep up.
    arrived: asyncio.Queue[Piece | Exception] = asyncio.Queue(maxsize=2 * len(choices))

    async def forward(pieces: Pieces) -> None:
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    await arrived.put(piece)
        except Exception as error:
            await arrived.put(error)

    tasks = [asyncio.create_task(forward(pieces)) for pieces in choices]
    try:
        unfinished = len(choices)
        while unfinished:
            piece = await arrived.get()
            if isinstance(piece, Exception):
                raise piece
            unfinished -= piece.finish_reason is not None
            yield piece
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
