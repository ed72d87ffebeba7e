"""Sends forwarded requests to vLLM's own routes, and reads what its parsers made of the answers."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import msgspec

from mixfleet.executor.engines.forwarding import CallPart, ForwardedOutput, ForwardedRequest
from mixfleet.executor.engines.vllm.client import (
    Body,
    BrokenError,
    Choice,
    KvTransferParams,
    Reply,
    RequestFailedError,
    Usage,
    VllmClient,
    token_id,
)
from mixfleet.executor.engines.vllm.requests import sampling_of
from mixfleet.executor.types import Logprobs

CHAT_ROUTE, EMBEDDINGS_ROUTE = "/v1/chat/completions", "/v1/embeddings"


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its name in an earlier vLLM
    tool_calls: list[_Call] | None = None


class _Scored(msgspec.Struct):
    token: str
    logprob: float
    top_logprobs: list["_Scored"] = msgspec.field(default_factory=list)


class _Logprobs(msgspec.Struct):
    content: list[_Scored] | None = None


class _ChatChoice(Choice):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    stop_reason: int | str | None = None


class _ChatReply(Reply[_ChatChoice]):
    prompt_token_ids: list[int] | None = None


class _Embeddings(Reply[Choice]):
    id: str = ""
    created: int = 0
    data: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"[]"))


def chat_body(request: ForwardedRequest) -> Body:
    sampling = request.sampling
    body = {
        **request.forwarded.fields,
        **sampling_of(request),
        "logprobs": sampling.logprobs is not None,
    }
    if sampling.logprobs:
        body["top_logprobs"] = sampling.logprobs
    if (seed := request.generation.sampling.seed) is not None:
        body["seed"] = seed % 2**63
    return body | {"stop_token_ids": sorted(request.generation.stop_token_ids)}


async def outputs_of(
    client: VllmClient,
    request: ForwardedRequest,
    transfer: KvTransferParams | None,
    on_sent: Callable[[], None],
) -> AsyncGenerator[ForwardedOutput, None]:
    """Stream one request. Closing aborts it."""
    if request.forwarded.kind == "embeddings":
        yield await _embed(client, request, on_sent)
        return
    # A chat is always streamed, so that its tokens are timed and show that the server is alive.
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {**chat_body(request), "stream": True, "stream_options": options}
    if transfer:
        body["kv_transfer_params"] = transfer
    reader, last = _ChatReader(), None
    async with aclosing(client.replies(CHAT_ROUTE, body, _ChatReply, on_sent)) as replies:
        async for reply in replies:
            if last and reply.usage and not reply.choices:
                # Without that key, vLLM counts all that was transferred as cached.
                counted = not transfer or "remote_prefill_cached_tokens" in transfer
                cached_tokens = reply.usage.cached_tokens if counted else 0
                yield replace(last, cached_tokens=cached_tokens or 0, **_counts(reply.usage))
                return
            if output := reader.read(reply):
                if output.finish_reason:
                    last = output
                else:
                    yield output
    raise BrokenError("vLLM ended a stream before its last token")


async def _embed(
    client: VllmClient, request: ForwardedRequest, on_sent: Callable[[], None]
) -> ForwardedOutput:
    body = {**request.forwarded.fields, "cache_salt": request.generation.cache_salt or None}
    (reply,) = [each async for each in client.replies(EMBEDDINGS_ROUTE, body, _Embeddings, on_sent)]
    tokens = reply.usage.prompt_tokens if reply.usage else 0
    document = {
        "id": reply.id,
        "object": "list",
        "created": reply.created,
        "data": reply.data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return ForwardedOutput(finish_reason="stop", prompt_tokens=tokens, document=document)


class _ChatReader:
    """Turns the chunks of one chat's stream into outputs."""

    def __init__(self) -> None:
        self._prompt: list[int] | None = []  # until it has been passed on
        self._numbers: dict[int, int] = {}  # of the calls that have a name, by vLLM's index
        self._unnamed: dict[int, tuple[str, str]] = {}  # the id and arguments of the others

    def read(self, reply: _ChatReply) -> ForwardedOutput | None:
        """None if the chunk holds no output, as the first has only the role and the prompt."""
        if reply.prompt_token_ids and self._prompt is not None:
            self._prompt = reply.prompt_token_ids
        if not reply.choices:
            return None
        choice, delta = reply.choices[0], reply.choices[0].delta
        reasoning, reason = delta.reasoning or delta.reasoning_content, choice.finish_reason
        if not (choice.token_ids or reasoning or delta.content or delta.tool_calls or reason):
            return None
        if reason not in (None, "stop", "tool_calls", "length"):
            raise RequestFailedError(f"vLLM ended this request with '{reason}'")
        prompt, self._prompt = self._prompt, None
        calls = [part for call in delta.tool_calls or () if (part := self._part(call))]
        stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        # vLLM ends a call of a named function with "stop".
        called = reason == "tool_calls" or (reason == "stop" and not stop_string)
        return ForwardedOutput(
            ids=choice.token_ids or (),
            logprobs=[*map(_logprobs, choice.logprobs.content or ())] if choice.logprobs else (),
            reasoning=reasoning or "",
            content=delta.content or "",
            calls=calls,
            prompt=prompt,
            finish_reason=None if reason is None else "length" if reason == "length" else "stop",
            called=called and bool(self._numbers),
            stop_string=stop_string,
            **_counts(reply.usage or Usage()),
        )

    def _part(self, call: _Call) -> CallPart | None:
        function = call.function or _Function()
        id, arguments = self._unnamed.pop(call.index, ("", ""))
        id, arguments = id or call.id or "", arguments + (function.arguments or "")
        if call.index in self._numbers:
            return CallPart(self._numbers[call.index], "", None, arguments)
        if not function.name:
            self._unnamed[call.index] = id, arguments
            return None
        number = self._numbers[call.index] = len(self._numbers)
        return CallPart(number, id, function.name, arguments)


def _counts(usage: Usage) -> dict[str, Any]:
    return {"prompt_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens or 0}


def _logprobs(scored: _Scored) -> Logprobs:
    best = tuple((token_id(each.token), each.logprob) for each in scored.top_logprobs)
    return Logprobs(scored.logprob, best)
