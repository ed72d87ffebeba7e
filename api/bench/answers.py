"""One streamed answer, timed token by token."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from pydantic import BaseModel, ValidationError

MESSAGE_CHARS = 300


@dataclass
class TimedAnswer:
    """When a request was sent, and when each of its tokens came or what went wrong.

    Times are on the clock of `perf_counter`. Tokens that came together have the same.
    """

    sent_s: float
    token_times_s: list[float] = field(default_factory=list)
    input_tokens: int | None = None  # as the endpoint counts them
    cached_tokens: int = 0
    status: int | None = None
    error: str | None = None


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        """Whether it holds more than the role, which many servers send before the first token."""
        return bool(self.text) or any(v for key, v in (self.delta or {}).items() if key != "role")


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


async def read_events(pieces: AsyncIterator[bytes], answer: TimedAnswer) -> str | None:
    """Fill in `answer` from a body of server-sent events. Returns what went wrong, if anything.

    httpx2's reader would refuse an endpoint that streams under another content type.
    """
    finished, rest = False, b""
    async for piece in pieces:
        now_s = perf_counter()
        *lines, rest = (rest + piece).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data in (b"", b"[DONE]"):
                continue
            try:
                chunk = _Chunk.model_validate_json(data)
            except ValidationError:
                return f"the stream held something other than a completion: {message_in(data)}"
            if chunk.error:
                return f"the stream ended in an error: {message_in(data)}"
            _count(chunk, now_s, answer)
            finished |= any(choice.finish_reason for choice in chunk.choices or ())
    if not finished:
        return "the stream ended without a finish reason"
    return None if answer.token_times_s else "the answer had no tokens"


def _count(chunk: _Chunk, now_s: float, answer: TimedAnswer) -> None:
    """Time a chunk's tokens. It may hold several, or one with no text: only the usage says so."""
    times_s = answer.token_times_s
    if any(choice.has_output for choice in chunk.choices or ()):
        times_s.append(now_s)
    if usage := chunk.usage:
        last_s = now_s if chunk.choices or not times_s else times_s[-1]
        times_s += [last_s] * ((usage.completion_tokens or 0) - len(times_s))
        answer.input_tokens = usage.prompt_tokens
        if details := usage.prompt_tokens_details:
            answer.cached_tokens = details.cached_tokens or 0


def message_in(body: bytes) -> str:
    """An error's own words, on one line that is safe to print."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
            pass
        case _:
            text = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MESSAGE_CHARS]
