"""One vLLM server, over HTTP: token ids in, token ids out."""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Literal

import httpx2
import msgspec

from mixfleet.executor.types import Logprobs

FLAGS = (
    *("--generation-config", "vllm"),  # or the checkpoint's own sampling defaults would apply
    *("--structured-outputs-config", '{"backend": "guidance"}'),  # whose dialect our grammars are
    *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
)
_SAMPLE = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\S+)$", re.MULTILINE)
_METRICS = {
    "num_requests_waiting": "waiting",
    "kv_cache_usage_perc": "kv_share",
    "iteration_tokens_total_count": "steps",
    "num_preemptions_total": "preemptions",
    "spec_decode_num_draft_tokens_total": "drafted_tokens",
    "spec_decode_num_accepted_tokens_total": "accepted_tokens",
}

Body = Mapping[str, object]
KvTransferParams = Mapping[str, Any]  # vLLM's `kv_transfer_params`, which only vLLM reads


class RefusedError(Exception):
    """The server is well, and has turned this request down."""


class BrokenError(Exception):
    """The server is not to be trusted with any request."""


@dataclass(frozen=True)
class VllmOutput:
    ids: Sequence[int]
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int | None = None  # known only at the end
    logprobs: Sequence[Logprobs] = ()


@dataclass(frozen=True)
class Gauges:
    """What vLLM's /metrics says of one server."""

    waiting: float = 0
    kv_share: float = 0
    steps: float = 0
    preemptions: float = 0
    drafted_tokens: float = 0
    accepted_tokens: float = 0


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # by "token_id:N", and with the chosen token among them


class _Choice(msgspec.Struct):
    token_ids: list[int]
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Problem(msgspec.Struct):
    message: str


class _Reply(msgspec.Struct):
    choices: list[_Choice] = msgspec.field(default_factory=list)
    usage: _Usage | None = None
    error: _Problem | None = None
    kv_transfer_params: dict[str, Any] | None = None


_REPLIES = msgspec.json.Decoder(_Reply)


class VllmClient:
    """Sends requests to one server's /v1/completions, and polls its health."""

    def __init__(self, url: str, key: str) -> None:
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=None,
            trust_env=False,  # a proxy for the outside world cannot reach it
            # A connection that the server closes for idleness, just as it is used, looks broken.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def healthy(self) -> bool:
        try:
            return (await self._http.get("/health")).is_success
        except httpx2.HTTPError:
            return False

    async def gauges(self) -> Gauges | None:
        """Read the server's metrics. None if it does not answer."""
        try:
            text = (await self._http.get("/metrics")).text
        except httpx2.HTTPError:
            return None
        return Gauges(**{_METRICS[n]: float(v) for n, v in _SAMPLE.findall(text) if n in _METRICS})

    async def generate(self, body: Body, alternatives: int) -> AsyncGenerator[VllmOutput, None]:
        """Stream one request, with that many `alternatives` in any logprobs. Closing aborts it."""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        last = None
        async with aclosing(self._replies({**body, **options})) as replies:
            async for reply in replies:
                if last and reply.usage:
                    details = reply.usage.prompt_tokens_details
                    yield replace(last, cached_tokens=details.cached_tokens if details else None)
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

    async def prefill(self, body: Body) -> KvTransferParams | None:
        """Compute its prompt, and hold the KV for whoever is given the result."""
        body = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return [reply.kv_transfer_params async for reply in self._replies(body)][-1]

    async def _replies(self, body: Body) -> AsyncGenerator[_Reply, None]:
        try:
            async with self._http.stream("POST", "/v1/completions", json=body) as response:
                if response.is_error or not body.get("stream"):
                    yield await self._read(await response.aread(), response.status_code)
                    return
                # `aiter_lines` would also break at the Unicode separators in generated text.
                rest = b""
                async for received in response.aiter_bytes():
                    *lines, rest = (rest + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield await self._read(line.removeprefix(b"data: "), 200)
        except httpx2.HTTPError as error:
            raise BrokenError(f"a connection to vLLM broke: {error!r}") from error

    async def _read(self, text: bytes, status: int) -> _Reply:
        try:
            reply = _REPLIES.decode(text)
        except msgspec.DecodeError as error:
            raise await self._blame(f"it answered {status} with {text[:200]!r}") from error
        if reply.error or status >= 400:
            raise await self._blame(reply.error.message if reply.error else f"it answered {status}")
        return reply

    async def _blame(self, problem: str) -> Exception:
        if await self.healthy():
            return RefusedError(f"vLLM failed this request: {problem}")
        return BrokenError(f"vLLM failed: {problem}")


def _logprobs(choice: _Choice, alternatives: int) -> list[Logprobs]:
    def best(top: Mapping[str, float]) -> tuple[tuple[int, float], ...]:
        ranked = sorted(top.items(), key=lambda each: -each[1])[:alternatives]
        return tuple((int(name.removeprefix("token_id:")), value) for name, value in ranked)

    if not (given := choice.logprobs):
        return []
    return [*map(Logprobs, given.token_logprobs, map(best, given.top_logprobs))]
