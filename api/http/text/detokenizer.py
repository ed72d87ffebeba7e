"""Turns each choice's tokens into text, released once no stop string can take it back."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec import Struct

from mixfleet.api.http.text.cursor import Cursor, Parsing
from mixfleet.api.http.text.tool_formats import CHANNEL, MESSAGE, START, Thinking, ToolFormat
from mixfleet.executor.types import GenerationError, Logprobs, Tokens

if TYPE_CHECKING:  # importing it takes seconds, which `serve` spends only on input that is sound
    from mixfleet.api.http.text.tokenizer import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an unfinished character decode to
CHARACTER_TOKENS = 4  # the most that one character spans
MAX_PENDING_TOKENS = 16
_LINE_BREAK = re.compile("\n")


class Detokenizer:
    """Decodes a short window of tokens, so that each costs the same however long the answer is.

    A token's text depends on its neighbours: it may hold part of a character, and SentencePiece
    drops a leading space from whichever token comes first. So the window is the tokens last
    released, followed by those pending. The library's `DecodeStream` does likewise, but cannot be
    flushed and has no bound on its window.
    """

    def __init__(self, tokenizer: "Tokenizer", after: Sequence[int] = ()) -> None:
        """`after` is the text that the tokens continue, if they do not start their own."""
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        self._set_context([])
        tail = list(filter(tokenizer.has_text, after[-CHARACTER_TOKENS:]))
        for start in reversed(range(len(tail))):
            if BROKEN not in tokenizer.decode(tail[start:]):
                self._set_context(tail[start:])
                break

    def add(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            return ""
        self._pending.append(token)
        text = self.unreleased()
        if not text.endswith(BROKEN):
            self._set_context(self._pending)
            return text
        if len(self._pending) < MAX_PENDING_TOKENS:
            return ""
        # Token after token has ended inside a character. Only the last one can still be finished.
        self._set_context(self._pending[-CHARACTER_TOKENS:])
        self._released_chars -= 1
        return text[:-1]

    def unreleased(self) -> str:
        return self._tokenizer.decode(self._context + self._pending)[self._released_chars :]

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._pending = tokens, []
        self._released_chars = len(self._tokenizer.decode(tokens))


class Reasoning:
    """Tells the reasoning at the start of a text from the answer after it."""

    def __init__(self, thinking: Thinking | None, markup: ToolFormat) -> None:
        self._cursor, self._given, self._has_begun = Cursor(), 0, False
        self._reading = self._read(thinking, markup)
        self.is_over = False

    def split(self, text: str, *, last: bool) -> tuple[str, str]:
        """What this adds to each. Text is held back until it is clear whether the model reasons."""
        cursor, start = self._cursor, self._given
        cursor.add(text, last=last)
        self.is_over = next(self._reading, True) is not None
        if self.is_over:
            end = max(start, cursor.at)
            return cursor.text[start:end], cursor.text[end:]
        self._given = len(cursor.text) if self._has_begun else 0
        return cursor.text[start : self._given], ""

    def _read(self, thinking: Thinking | None, markup: ToolFormat) -> Parsing[None]:
        cursor = self._cursor
        if markup.channels and (yield from cursor.peek(CHANNEL, START, "to=")):
            self._has_begun = True
            yield from cursor.until(f"{CHANNEL}final")
            yield from cursor.until(MESSAGE)
        elif markup.think and (thinking == "open" or (yield from cursor.skip(markup.think[0]))):
            self._has_begun = True
            yield from cursor.until(markup.think[1])
            yield from cursor.run_of(_LINE_BREAK)


class StopScanner:
    """Passes text on up to the first stop string, holding back what might begin one."""

    def __init__(self, stops: Sequence[str], reasoning: Reasoning | None = None) -> None:
        """No stop counts within `reasoning`."""
        self._stops, self._reasoning = stops, reasoning
        self.held = ""
        self.stopped: str | None = None  # by which

    def add(self, text: str, *, last: bool = False) -> str:
        if not self._stops:
            return text
        thought = ""
        if self._reasoning and not self._reasoning.is_over:
            thought, text = self._reasoning.split(text, last=last)
        return thought + self._scan(text) + (self.held if last else "")

    def _scan(self, text: str) -> str:
        text = self.held + text
        # The stop that ends first wins, so the answer does not depend on where tokens were cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held, self.stopped = "", text[start:end]
            return text[:start]
        safe = next(
            at
            for at in range(len(text) + 1)
            if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        self.held = text[safe:]
        return text[:safe]


class ChoiceDelta(Struct, frozen=True):
    """New output of one choice. Its text is empty while a character or a stop is undecided."""

    index: int
    text: str
    token_ids: Sequence[int]
    finish_reason: str | None
    cached_tokens: int
    logprobs: Sequence[Logprobs]  # if asked for: of each token, but not of a stop token
    more_ready: bool = False  # the next delta follows with no wait
    stop_string: str | None = None  # that ended the choice


ChoiceDeltas = AsyncGenerator[ChoiceDelta, None]


async def choice(
    index: int, stream: AsyncGenerator[Tokens, None], detokenizer: Detokenizer, scanner: StopScanner
) -> ChoiceDeltas:
    """Detokenize one choice's stream. The backend knows no stop strings, so one closes it here."""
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
                text += scanner.add(detokenizer.unreleased(), last=True)
            ending = "stop" if scanner.stopped else reason
            piece = ChoiceDelta(
                index,
                text,
                ids,
                ending,
                tokens.cached_tokens,
                tokens.logprobs[:count],
                tokens.more_ready,
                scanner.stopped,
            )
            if piece.finish_reason:
                break
            yield piece
        else:
            raise GenerationError("The request ended before it was finished.")
    yield piece  # after closing, so that the pages are not held for a slow client


def merged(choices: Sequence[ChoiceDeltas]) -> ChoiceDeltas:
    """Run the choices at once. A failure of one, or closing the result, closes them all."""
    return choices[0] if len(choices) == 1 else _interleaved(choices)


async def _interleaved(choices: Sequence[ChoiceDeltas]) -> ChoiceDeltas:
    # Bounded, so that the backend notices a client that does not keep up.
    arrived: asyncio.Queue[ChoiceDelta | Exception] = asyncio.Queue(maxsize=2 * len(choices))

    async def forward(pieces: ChoiceDeltas) -> None:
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
            if piece.finish_reason:
                unfinished -= 1
            yield piece
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
