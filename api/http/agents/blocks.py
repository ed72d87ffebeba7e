"""A reply that is a list of blocks: reasoning, text and calls, in the order they were written."""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from pydantic_core import from_json

from mixfleet.api.http.openai.replies import PIECES_PER_TURN, data_line
from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.reading import MessageReader, Usage, call_id, starts_over
from mixfleet.api.http.text.detokenizer import ChoiceDelta, ChoiceDeltas
from mixfleet.api.http.text.tool_parser import Delta
from mixfleet.common.errors import MixfleetError

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = Iterator[Json]
Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of a call's tool
    call_id: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parts: list[str] = field(default_factory=list)
    whole: bool = True  # False if it was cut short, or is a call that cannot be read

    @property
    def text(self) -> str:
        """All of it so far. That of a call is its arguments."""
        return "".join(self.parts)

    @property
    def arguments(self) -> Json | None:
        """Those of a call, if they are a whole JSON object."""
        with suppress(ValueError):
            if isinstance(arguments := from_json(self.text or "{}", allow_inf_nan=False), dict):
                return arguments
        return None


class BlockReply(ABC):
    """The answer to a request with one choice. A subclass gives its document and its events."""

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        self._model, self._request, self._id = model, request, uuid.uuid4().hex
        self._reader, self._usage = MessageReader(model, request), Usage(request)
        self._blocks: list[Block] = []
        self._reasoning_tokens = 0

    @abstractmethod
    def _document(self) -> Json: ...

    @abstractmethod
    def _started(self) -> Events: ...

    @abstractmethod
    def _opened(self, block: Block) -> Events: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def _closed(self, block: Block) -> Events: ...

    @abstractmethod
    def _finished(self) -> Events: ...

    @abstractmethod
    def _failed(self, error: Exception) -> Events: ...

    def _framed(self, event: Json) -> str:
        return f"event: {event['type']}\n{data_line(event)}"

    async def gather(self, pieces: ChoiceDeltas) -> None:
        """Take in all the output, for `document`."""
        async for _ in self._block_events(pieces):
            pass

    async def document(self) -> AsyncGenerator[bytes, None]:
        yield msgspec.json.encode(self._document())

    async def events(self, pieces: ChoiceDeltas) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(pieces), aclosing(self._block_events(pieces)) as steps:
                yield "".join(map(self._framed, self._started()))
                async for events in steps:
                    if events:
                        yield "".join(map(self._framed, events))
            ending = self._finished()
        except Exception as error:  # the status has gone out, so only an event can tell
            if not isinstance(error, MixfleetError):
                log.exception("A stream failed")
            ending = self._failed(error)
        yield "".join(map(self._framed, ending))

    async def _block_events(self, pieces: ChoiceDeltas) -> AsyncGenerator[list[Json], None]:
        count = 0
        async with aclosing(pieces):
            async for piece in pieces:
                yield list(self._add(piece))
                if not (count := count + 1) % PIECES_PER_TURN:  # a paused client has a backlog
                    await asyncio.sleep(0)

    def _add(self, piece: ChoiceDelta) -> Events:
        if starts_over(piece):
            self._blocks, self._reasoning_tokens = [], 0
        self._usage.count(piece)
        delta = self._reader.add(piece)
        if delta.reasoning:
            self._reasoning_tokens = self._usage.output_tokens
        yield from self._add_delta(delta)
        if piece.finish_reason and self._blocks:
            self._blocks[-1].whole = not self._reader.cut_short
            yield from self._close(self._blocks[-1])

    def _add_delta(self, delta: Delta) -> Events:
        for call in delta.calls:
            if call.name is None and call.index < len(calls := self._calls):
                yield from self._write(calls[call.index], call.arguments)
        texts: dict[Kind, str] = {"reasoning": delta.reasoning, "text": delta.content}
        for kind, text in texts.items():
            if text:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._open(kind)
                yield from self._write(self._blocks[-1], text)
        for call in delta.calls:
            if call.name is not None:
                yield from self._open("call", call.name, call_id(call))
                yield from self._write(self._blocks[-1], call.arguments)

    @property
    def _calls(self) -> list[Block]:
        return [block for block in self._blocks if block.kind == "call"]

    def _open(self, kind: Kind, name: str = "", id: str = "") -> Events:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(block := Block(kind, len(self._blocks), name, id))
        yield from self._opened(block)

    def _close(self, block: Block) -> Events:
        block.whole &= block.kind != "call" or block.arguments is not None
        yield from self._closed(block)

    def _write(self, block: Block, text: str) -> Events:
        if text:
            block.parts.append(text)
            yield from self._grown(block, text)
