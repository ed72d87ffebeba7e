"""One vLLM server, over HTTP: token ids in, token ids out."""

import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Generic, Literal, TypeVar

import httpx2
import msgspec

from mixfleet.executor.engines.vllm import KEY_VARIABLE
from mixfleet.executor.types import Logprobs

_SAMPLE = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\S+)$", re.MULTILINE)
_METRICS = {
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "kv_cache_usage_perc": "kv_share",
    "iteration_tokens_total_count": "steps",
    "num_preemptions_total": "preemptions",
    "spec_decode_num_draft_tokens_total": "drafted_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "external_prefix_cache_hits_total": "connector_hit_tokens",
}

COMPLETIONS_ROUTE = "/v1/completions"
_NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_INVALID = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)

Body = Mapping[str, object]
KvTransferParams = Mapping[str, Any]  # vLLM's `kv_transfer_params`, which only vLLM reads


class RefusedError(Exception):
    """The server is well, and has turned this request down."""


class InvalidRequestError(RefusedError):
    """The server is well, and finds the request itself at fault."""


class RequestFailedError(RefusedError):
    """The server is well, and failed inside this request, as when its KV did not arrive."""


class OverloadedError(Exception):
    """The server is well, and its queue is full."""


class BrokenError(Exception):
    """The server is not to be trusted with any request."""


class UnreachableError(BrokenError):
    """No connection to the server could be made, or it broke."""


@dataclass(frozen=True)
class VllmOutput:
    ids: Sequence[int]
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int | None = None  # known only at the end
    logprobs: Sequence[Logprobs] = ()


@dataclass(frozen=True)
class Gauges:
    """What vLLM's /metrics says of one server."""

    running: float = 0
    waiting: float = 0
    kv_share: float = 0
    steps: float = 0
    preemptions: float = 0
    drafted_tokens: float = 0
    accepted_tokens: float = 0
    connector_hit_tokens: float = 0  # from host memory, or on a decode replica from NIXL


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # by "token_id:N", and with the chosen token among them


class _PromptLogprob(msgspec.Struct):
    logprob: float


class Choice(msgspec.Struct, kw_only=True):
    finish_reason: str | None = None


class _Choice(Choice):
    token_ids: list[int]
    logprobs: _Logprobs | None = None
    # For each token of the prompt but the first: that token, and the likeliest in its place.
    prompt_logprobs: list[dict[int, _PromptLogprob] | None] | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Problem(msgspec.Struct):
    message: str
    code: int | None = None  # the HTTP status, which a stream cannot give in any other way


AnyChoice = TypeVar("AnyChoice", bound=Choice)


class Reply(msgspec.Struct, Generic[AnyChoice]):
    """A document or a chunk, from any route."""

    choices: list[AnyChoice] = msgspec.field(default_factory=list)
    usage: Usage | None = None
    error: _Problem | None = None
    kv_transfer_params: dict[str, Any] | None = None


class _Reply(Reply[_Choice]):
    pass


AnyReply = TypeVar("AnyReply", bound=Reply[Any])


class ModelCard(msgspec.Struct):
    """An entry of vLLM's /v1/models."""

    id: str
    root: str | None = None  # the Hub id or folder that it was loaded from
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class VllmClient:
    """Sends requests to one server, and asks after its health.

    Every method raises BrokenError if the server is at fault.
    """

    def __init__(self, url: str, key: str | None) -> None:
        self.model: str | None = None  # if set, a server with any other refuses each request
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            trust_env=False,  # a proxy for the outside world cannot reach it
            # A connection that the server closes for idleness, just as it is used, looks broken.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[ModelCard] | None:
        """List what it serves. None if it has no such list, as behind some proxies.

        Unlike the routes for health and metrics, this checks the key.
        """
        response = await self._get("/v1/models")
        self._require_key_accepted(response.status_code)
        if response.is_server_error:
            raise BrokenError(f"/v1/models answered {response.status_code}")
        try:
            return msgspec.json.decode(response.content, type=_ModelList).data
        except msgspec.DecodeError:
            return None

    async def check_health(self) -> None:
        """Check that its engine has not died. A wedged one passes, as this only reads a flag."""
        if not (response := await self._get("/health")).is_success:
            raise BrokenError(f"vLLM is not healthy: /health answered {response.status_code}")

    async def check_step(self, within_s: float) -> None:
        """Wait until its engine ends a step, whoever that is for. An idle one runs an empty one."""
        response = await self._get(f"/health_generate?timeout_s={within_s}")
        if response.status_code == HTTPStatus.NOT_FOUND:  # an earlier vLLM, or a proxy, lacks it
            await self.check_completion()
        elif not response.is_success:
            raise BrokenError(f"vLLM cannot run a step: {response.text[:200]!r}")

    async def check_completion(self) -> None:
        """Generate one token. That waits in its queue, but tries the key and the model's name."""
        try:
            await self._complete({"prompt": [0], "max_tokens": 1}, lambda: None)
        except OverloadedError:
            pass
        except RefusedError as error:
            raise BrokenError(str(error)) from error

    async def gauges(self) -> Gauges:
        text = (await self._get("/metrics")).text
        return Gauges(**{_METRICS[n]: float(v) for n, v in _SAMPLE.findall(text) if n in _METRICS})

    async def generate(
        self, body: Body, alternatives: int, on_sent: Callable[[], None]
    ) -> AsyncGenerator[VllmOutput, None]:
        """Stream one request, with that many `alternatives` in any logprobs. Closing aborts it."""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        last = None
        replies = self.replies(COMPLETIONS_ROUTE, {**body, **options}, _Reply, on_sent)
        async with aclosing(replies):
            async for reply in replies:
                if last and reply.usage:
                    yield replace(last, cached_tokens=reply.usage.cached_tokens)
                    return
                for choice in reply.choices:
                    output = VllmOutput(choice.token_ids, logprobs=_logprobs(choice, alternatives))
                    match choice.finish_reason:
                        case "stop" | "length" as reason:
                            last = replace(output, finish_reason=reason)
                        case None if output.ids:
                            yield output
                        case str(reason):
                            raise await self._blame(f"it ended the request with '{reason}'")
        raise BrokenError("vLLM ended a stream before its last token")

    async def prefill(
        self, route: str, body: Body, on_sent: Callable[[], None]
    ) -> KvTransferParams | None:
        """Compute its prompt, and hold the KV for whoever is given the result.

        None if the server holds nothing, as when it has no KV connector.
        """
        body = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        (reply,) = [each async for each in self.replies(route, body, Reply[Choice], on_sent)]
        return reply.kv_transfer_params

    async def score(self, tokens: Sequence[int], alternatives: int) -> list[Logprobs]:
        """The logprobs of each token but the first, with that many of the likeliest."""
        body = {"prompt": list(tokens), "max_tokens": 1, "prompt_logprobs": alternatives}
        reply = await self._complete(body, lambda: None)
        rows = [row for choice in reply.choices for row in choice.prompt_logprobs or () if row]
        if len(rows) != len(tokens) - 1:
            raise RefusedError(f"vLLM scored {len(rows):,} tokens of {len(tokens) - 1:,}")
        scores = []
        for token, row in zip(tokens[1:], rows, strict=True):
            ranked = sorted(((id, each.logprob) for id, each in row.items()), key=lambda p: -p[1])
            scores.append(Logprobs(row[token].logprob, tuple(ranked[:alternatives])))
        return scores

    async def _get(self, path: str) -> httpx2.Response:
        try:
            return await self._http.get(path)
        except httpx2.HTTPError as error:
            raise _unreachable(error) from error

    async def _complete(self, body: Body, on_sent: Callable[[], None]) -> _Reply:
        body = {**body, "return_token_ids": True}
        return [reply async for reply in self.replies(COMPLETIONS_ROUTE, body, _Reply, on_sent)][-1]

    async def replies(
        self, route: str, body: Body, kind: type[AnyReply], on_sent: Callable[[], None]
    ) -> AsyncGenerator[AnyReply, None]:
        """Post a request, and yield its one reply or each chunk of its stream."""

        async def trace(event: str, _: object) -> None:
            if event.endswith("send_request_body.complete"):
                on_sent()

        content = msgspec.json.encode({**body, "model": self.model})
        headers = {"Content-Type": "application/json"}
        try:
            async with self._http.stream(
                "POST", route, content=content, headers=headers, extensions={"trace": trace}
            ) as response:
                # Such a route may be absent from a server that is well.
                if response.status_code in _NO_SUCH_ROUTE and route != COMPLETIONS_ROUTE:
                    raise InvalidRequestError(f"vLLM does not serve {route} for this model")
                if not response.is_success or not body.get("stream"):
                    yield await self._read(await response.aread(), response.status_code, kind)
                    return
                # `aiter_lines` would also break at the Unicode separators in generated text.
                rest = b""
                async for received in response.aiter_bytes():
                    *lines, rest = (rest + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield await self._read(
                                line.removeprefix(b"data: "), HTTPStatus.OK, kind
                            )
        except httpx2.HTTPError as error:
            raise _unreachable(error) from error

    async def _read(self, text: bytes, status: int, kind: type[AnyReply]) -> AnyReply:
        self._require_key_accepted(status)
        try:
            reply: AnyReply = msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise await self._blame(f"it answered {status} with {text[:200]!r}", status) from error
        if reply.error:
            raise await self._blame(reply.error.message, reply.error.code or status)
        if status != HTTPStatus.OK:
            raise await self._blame(f"it answered {status}", status)
        # At SIGTERM its engine aborts every request, while /health still passes.
        if any(choice.finish_reason == "abort" for choice in reply.choices):
            raise BrokenError("vLLM aborted a request, as it does when it shuts down")
        return reply

    def _require_key_accepted(self, status: int) -> None:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            sent = "Authorization" in self._http.headers
            problem = "rejects our API key" if sent else "wants an API key, and we have none"
            raise BrokenError(f"vLLM {problem}. Give both the same {KEY_VARIABLE}")

    async def _blame(self, problem: str, status: int | None = None) -> Exception:
        """Decide whether a request's failure is its own, or the server's."""
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT):
            return BrokenError(f"vLLM failed: {problem}")  # it has another model, or has gone
        try:
            await self.check_health()
        except BrokenError:
            return BrokenError(f"vLLM failed: {problem}")
        if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            return OverloadedError(problem)
        if status in _INVALID:
            return InvalidRequestError(f"vLLM refused this request: {problem}")
        kind = RequestFailedError if status == HTTPStatus.INTERNAL_SERVER_ERROR else RefusedError
        return kind(f"vLLM failed this request: {problem}")


def _unreachable(error: httpx2.HTTPError) -> UnreachableError:
    what = "no connection to vLLM can be made"
    if not isinstance(error, httpx2.ConnectError):
        what = "a connection to vLLM broke"
    return UnreachableError(f"{what} ({str(error).rstrip('.') or type(error).__name__})")


def token_id(name: str) -> int:
    """The id of a token, as vLLM names it under `return_tokens_as_token_ids`."""
    return int(name.removeprefix("token_id:"))


def _logprobs(choice: _Choice, alternatives: int) -> list[Logprobs]:
    def best(top: Mapping[str, float]) -> tuple[tuple[int, float], ...]:
        ranked = sorted(top.items(), key=lambda each: -each[1])[:alternatives]
        return tuple((token_id(name), value) for name, value in ranked)

    if not (given := choice.logprobs):
        return []
    return [*map(Logprobs, given.token_logprobs, map(best, given.top_logprobs))]
