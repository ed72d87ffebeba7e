"""Reads a choice's pieces as a message, whether we parse their text or vLLM has."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.text.detokenizer import ChoiceDelta, Reasoning, StopScanner
from mixfleet.api.http.text.tool_parser import CallDelta, Delta, MessageParser


@dataclass
class IdentifiedCall(CallDelta):
    """A call with the id that vLLM gave it. Some templates accept only ids of their own form."""

    id: str = ""


class ParsedDelta(ChoiceDelta, frozen=True, kw_only=True):
    """A piece of a forwarded request's answer."""

    message: Delta
    called: bool  # whether the answer ends with whole calls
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


def stop_scanner(model: ServedModel, request: Prepared) -> StopScanner:
    """Looks for one choice's stop strings, which are meant for its answer and not its reasoning."""
    if not request.stop or request.thinking not in ("open", "optional"):
        return StopScanner(request.stop)
    return StopScanner(request.stop, Reasoning(request.thinking, model.tokenizer.markup))


class MessageReader:
    """Sorts one choice's pieces into reasoning, content and calls."""

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        self.called = False  # whether it has finished a call
        self.stop_string: str | None = None  # that ended it
        self.cut_short = False  # by the limit on tokens, or by the model inside its only call
        markup, self._parser = model.tokenizer.markup, None
        if request.thinking or request.tools or markup.turns:
            self._parser = MessageParser(request.thinking, markup, request.tools)
        self._has_calls = False

    def add(self, piece: ChoiceDelta) -> Delta:
        self.stop_string, self.cut_short = piece.stop_string, piece.finish_reason == "length"
        if isinstance(piece, ParsedDelta):
            self.called = piece.called
            return piece.message
        if not self._parser:
            return Delta(content=piece.text)
        last, cut = piece.finish_reason is not None, self.cut_short or bool(self.stop_string)
        delta = self._parser.add(piece.text, last=last, cut=cut)
        self.called = self._parser.called
        self._has_calls |= bool(delta.calls)
        self.cut_short |= last and not cut and self._has_calls and not self.called
        return delta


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
