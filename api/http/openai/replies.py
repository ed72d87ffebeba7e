"""Pieces of text in OpenAI's formats: one document, or server-sent events."""

import asyncio
import json
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from mixfleet.api.http.errors import describe
from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.reading import MessageReader, Usage, call_id, starts_over
from mixfleet.api.http.text.detokenizer import ChoiceDelta, ChoiceDeltas
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_parser import CallDelta, Delta
from mixfleet.common.errors import MixfleetError
from mixfleet.executor.types import Logprobs

Json = dict[str, object]
Scored = Iterable[tuple[int, Logprobs]]  # each with the token that was chosen


def for_chat(scored: Scored, tokenizer: Tokenizer) -> Json:
    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.bytes_of(token)
        return {"token": token_name(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(token, chosen) | {"top_logprobs": [entry(*each) for each in best]}
        for token, (chosen, best) in scored
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """Formats the logprobs of one choice of a text completion, with offsets that run on."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._characters = 0

    def __call__(self, scored: Scored) -> Json:
        bytes_of = self._tokenizer.bytes_of
        tokens, logprobs, tops, offsets = [], [], [], []
        for token, (chosen, best) in scored:
            tokens.append(token_name(data := bytes_of(token)))
            logprobs.append(chosen)
            tops.append({token_name(bytes_of(id)): value for id, value in (*best, (token, chosen))})
            offsets.append(self._characters)
            if self._tokenizer.has_text(token):
                self._characters += sum(byte >> 6 != 0b10 for byte in data)  # those that begin one
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }


def token_name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


logger = logging.getLogger(__name__)

PIECES_PER_TURN = 32  # that one reply works through before other tasks get the event loop


@dataclass
class _Gathered:
    """One choice of an unstreamed reply, so far."""

    message: Delta = field(default_factory=Delta)
    token_ids: list[int] = field(default_factory=list)
    # Each piece's logprobs in MessagePack: a tenth of the memory, and nothing for the collector.
    scored: list[bytes] = field(default_factory=list)
    finish_reason: str | None = None


class Reply(ABC):
    """The answer to one request. However large it is, it is made a little at a time."""

    id_prefix: str
    document_kind: str
    chunk_kind: str

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        self._request = request
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if request.stream else self.document_kind,
            "created": int(time.time()),
            "model": model.name,
        }
        self._tokens, self._pieces = Usage(request), 0
        # A step's worth at least, or it would fall ever further behind.
        self._pieces_per_turn = max(PIECES_PER_TURN, len(request.generations))
        self._gathered = defaultdict[int, _Gathered](_Gathered)

    def _parse(self, piece: ChoiceDelta) -> Delta:
        return Delta(content=piece.text)

    @abstractmethod
    def _content(self, index: int, delta: Delta, finish_reason: str | None) -> Json:
        """The keys of a choice that hold its next text, and its finish reason."""

    @abstractmethod
    def _logprobs(self, index: int, scored: Scored) -> Json: ...

    async def gather(self, pieces: ChoiceDeltas) -> None:
        """Take in all the output, for `document`."""
        async with aclosing(pieces):
            async for piece in pieces:
                self._count(piece)
                if starts_over(piece):
                    self._gathered.pop(piece.index, None)
                gathered = self._gathered[piece.index]
                gathered.message.extend(self._parse(piece))
                gathered.finish_reason = piece.finish_reason
                if self._request.return_token_ids:
                    gathered.token_ids += piece.token_ids
                if self._request.logprobs:
                    gathered.scored.append(msgspec.msgpack.encode(list(_scored(piece))))
                if not self._pieces % self._pieces_per_turn:
                    await asyncio.sleep(0)

    async def document(self) -> AsyncGenerator[bytes, None]:
        """The JSON of what was gathered, a choice at a time."""
        encode = msgspec.json.encode
        yield encode(self._head)[:-1] + b',"choices":['
        for index in range(len(self._request.generations)):
            gathered = self._gathered.pop(index)
            content = self._content(index, gathered.message, gathered.finish_reason)
            choice = {"index": index, **content, "logprobs": None}
            if self._request.logprobs:
                choice["logprobs"] = await self._all_logprobs(index, gathered.scored)
            if self._request.return_token_ids:
                choice["token_ids"] = gathered.token_ids
            if index:
                await asyncio.sleep(0)
                yield b","
            yield encode(choice)
        yield b'],"usage":' + encode(self._usage()) + b"}"

    async def events(self, pieces: ChoiceDeltas) -> AsyncGenerator[str, None]:
        """Yield an event for each step's tokens, even without text: load testers time them.

        Events that are ready at once are yielded together, as a write costs more than an event.
        """
        options, unsent = self._request.stream_options, ""
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self._count(piece)
                    chunk = {**self._head, "choices": [self._streamed_choice(piece)]}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    unsent += data_line(chunk)
                    turn_is_over = not self._pieces % self._pieces_per_turn
                    if turn_is_over or piece.finish_reason or not piece.more_ready:
                        events, unsent = unsent, ""
                        yield events
                    if turn_is_over:  # a client that paused has a backlog
                        await asyncio.sleep(0)
            if options.include_usage:
                unsent += data_line({**self._head, "choices": [], "usage": self._usage()})
        except Exception as error:
            # The status has gone out, and clients take a stream that just ends for a success.
            if not isinstance(error, MixfleetError):
                logger.exception("A stream failed")
            unsent += data_line(describe(error)[1])
        yield unsent + "data: [DONE]\n\n"

    def _streamed_choice(self, piece: ChoiceDelta) -> Json:
        content = self._content(piece.index, self._parse(piece), piece.finish_reason)
        choice = {"index": piece.index, **content, "logprobs": None}
        if self._request.logprobs:
            choice["logprobs"] = self._logprobs(piece.index, _scored(piece))
        if self._request.return_token_ids:
            choice["token_ids"] = list(piece.token_ids)
        return choice

    async def _all_logprobs(self, index: int, packed: list[bytes]) -> Json:
        """One choice's logprobs, with each of their lists already in JSON."""
        items = defaultdict[str, list[bytes]](list)
        for start in range(0, len(packed), PIECES_PER_TURN):
            batch = map(msgspec.msgpack.decode, packed[start : start + PIECES_PER_TURN])
            part = self._logprobs(index, (each for piece in batch for each in piece))
            for key, values in part.items():
                if values:
                    items[key].append(msgspec.json.encode(values)[1:-1])
            await asyncio.sleep(0)
        lists = {key: msgspec.Raw(b"[%b]" % b",".join(each)) for key, each in items.items()}
        return self._logprobs(index, ()) | lists

    def _count(self, piece: ChoiceDelta) -> None:
        self._pieces += 1
        self._tokens.count(piece)

    def _usage(self) -> Json:
        tokens = self._tokens
        return {
            "prompt_tokens": tokens.prompt_tokens,
            "completion_tokens": tokens.output_tokens,
            "total_tokens": tokens.prompt_tokens + tokens.output_tokens,
            "prompt_tokens_details": {"cached_tokens": tokens.cached_tokens},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    document_kind = chunk_kind = "text_completion"

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        super().__init__(model, request)
        self._scorers = defaultdict[int, TextLogprobs](partial(TextLogprobs, model.tokenizer))

    def _content(self, index: int, delta: Delta, finish_reason: str | None) -> Json:
        return {"text": delta.content, "finish_reason": finish_reason}

    def _logprobs(self, index: int, scored: Scored) -> Json:
        return self._scorers[index](scored)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    document_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: Prepared) -> None:
        super().__init__(model, request)
        self._tokenizer = model.tokenizer
        self._begun: set[int] = set()
        self._readers = [MessageReader(model, request) for _ in request.generations]

    def _parse(self, piece: ChoiceDelta) -> Delta:
        return self._readers[piece.index].add(piece)

    def _content(self, index: int, delta: Delta, finish_reason: str | None) -> Json:
        # The role goes with the first token. Sent ahead, it would be timed as that token.
        message: Json = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        if finish_reason and self._readers[index].cut_short:
            finish_reason = "length"
        elif finish_reason == "stop" and self._readers[index].called:
            finish_reason = "tool_calls"
        key = "delta" if self._request.stream else "message"
        return {key: message | self._parts(delta), "finish_reason": finish_reason}

    def _logprobs(self, index: int, scored: Scored) -> Json:
        return for_chat(scored, self._tokenizer)

    def _parts(self, delta: Delta) -> Json:
        parts: Json = {"content": delta.content or (None if delta.calls else "")}
        if delta.reasoning:
            parts["reasoning_content"] = delta.reasoning
        if delta.calls:
            parts["tool_calls"] = [*map(self._call, delta.calls)]
        return parts

    def _call(self, call: CallDelta) -> Json:
        place: Json = {"index": call.index} if self._request.stream else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call_id(call), "type": "function", "function": function}


def _scored(piece: ChoiceDelta) -> Scored:
    return zip(piece.token_ids, piece.logprobs, strict=False)  # a stop token has no logprobs


def data_line(document: Mapping[str, object]) -> str:
    """The end of a server-sent event."""
    with suppress(UnicodeError):  # a tenth of the standard encoder's time, where all is ASCII
        return f"data: {msgspec.json.encode(document).decode('ascii')}\n\n"
    # Escaped to ASCII, since some clients also split lines at U+0085 and U+2028.
    return f"data: {json.dumps(document)}\n\n"
