"""Reads a choice's pieces as a message, whether we parse their text or vLLM has."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.text.detokenizer import ChoiceDelta
from mixfleet.api.http.text.tool_parser import CallDelta, Delta, MessageParser


@dataclass
class IdentifiedCall(CallDelta):
    """A call with the id that vLLM gave it. Some templates accept only ids of their own form."""

    id: str = ""


class ParsedDelta(ChoiceDelta, frozen=True, kw_only=True):
    """A piece of a forwarded request's answer."""

    message: Delta
    called: bool  # whether the answer ends with whole calls
    stop_string: str | None
    prompt_tokens: int
    output_tokens: int  # so far
    first: bool  # from its replica
    document: Mapping[str, object]  # the reply for embeddings


def starts_over(piece: ChoiceDelta) -> bool:
    """Whether any earlier pieces of its choice are void, as their replica has failed."""
    return isinstance(piece, ParsedDelta) and piece.first


def call_id(call: CallDelta) -> str:
    given = call.id if isinstance(call, IdentifiedCall) else ""
    return given or f"call_{uuid.uuid4().hex[:24]}"


class MessageReader:
    """Sorts one choice's pieces into reasoning, content and calls."""

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        self.called = False  # whether it has made calls, and finished the last
        self._tokenizer, self._stops = model.tokenizer, request.stop
        markup, self._parser = model.tokenizer.markup, None
        if request.thinking or request.tools or markup.turns:
            self._parser = MessageParser(request.thinking, markup, request.tools)
        self._ids: list[int] = []
        self._last: ChoiceDelta | None = None

    def add(self, piece: ChoiceDelta) -> Delta:
        self._last = piece
        if isinstance(piece, ParsedDelta):
            self.called = piece.called
            return piece.message
        if self._stops:
            self._ids += piece.token_ids
        if not self._parser:
            return Delta(content=piece.text)
        delta = self._parser.add(piece.text, last=piece.finish_reason is not None)
        self.called = self._parser.called
        return delta

    def stop_string(self) -> str | None:
        """The one that ended the choice, if any did."""
        if isinstance(self._last, ParsedDelta):
            return self._last.stop_string
        text = self._tokenizer.decode(self._ids)
        ends = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        return min(ends)[2] if ends else None


class Usage:
    """Counts a request's tokens. Each prompt counts once, however many choices it has."""

    def __init__(self, request: Prepared) -> None:
        self.prompt_tokens = sum(len(each.prompt) for each in request.generations[:: request.n])
        self.output_tokens = 0
        self._n = request.n
        self._cached = [0] * len(request.generations)
        self._outputs = [0] * len(request.generations)

    def count(self, piece: ChoiceDelta) -> None:
        added = len(piece.token_ids)
        if isinstance(piece, ParsedDelta):  # our own count of its prompt was an estimate
            self.prompt_tokens = piece.prompt_tokens
            added = piece.output_tokens - self._outputs[piece.index]
        self._outputs[piece.index] += added
        self.output_tokens += added
        if piece.cached_tokens:
            self._cached[piece.index] = piece.cached_tokens

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached[:: self._n])
