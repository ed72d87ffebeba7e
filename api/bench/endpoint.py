"""An OpenAI-compatible endpoint: what it serves, what it takes, and whether it is ours."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import product
from time import perf_counter
from typing import Any

import httpx2

from mixfleet.api.bench.answers import TimedAnswer, message_in, read_events
from mixfleet.api.bench.load import BenchPrompts
from mixfleet.common.errors import InputError, MixfleetError, suggestion
from mixfleet.planner.plan.file import plan_from_document
from mixfleet.planner.plan.schema import AnyPlan, JointPlan, Plan, model_plan
from mixfleet.planner.workload.traces import TraceRequest

CONNECT_S = 10
SILENCE_S = 600  # a request in an overloaded queue hears nothing for a long time
_KEY_REFUSED = (401, 403)
_REQUEST_REFUSED = (400, 404, 405, 422, 501)


@dataclass(frozen=True)
class Endpoint:
    """A connected endpoint, and the form of request that it accepts."""

    web: httpx2.AsyncClient
    url: str  # up to and including /v1
    model: str
    plan: Plan | None  # if it is `mixfleet serve`
    chat: bool = False
    extensions: bool = True  # vLLM's, which fix an answer's length and count each chunk's tokens

    def prompts(self, prefix_hit_rate: float = 0.0) -> BenchPrompts:
        vocab = self.plan.model.architecture.vocab if self.plan and not self.chat else None
        return BenchPrompts(vocab, prefix_hit_rate)

    async def ask(self, prompt: str | list[int], output_tokens: int) -> TimedAnswer:
        """Send one request and time its answer. A failure is in the answer, and is not raised."""
        route = "chat/completions" if self.chat else "completions"
        body = self._body(prompt, output_tokens)
        answer = TimedAnswer(sent_s=perf_counter())
        try:
            async with self.web.stream("POST", f"{self.url}/{route}", json=body) as response:
                answer.status = response.status_code
                if response.is_success:
                    answer.error = await read_events(response.aiter_bytes(), answer)
                else:
                    answer.error = f"HTTP {answer.status}: {message_in(await response.aread())}"
        except httpx2.HTTPError as error:
            answer.error = _cause(error)
        return answer

    async def useful_flops(self) -> float | None:
        """The useful FLOPs since `mixfleet serve` started, or None if it does not say."""
        try:
            status = _document(await _get(self.web, _beside(self.url, "status")))
            if "models" in status:
                status = {each["name"]: each for each in status["models"]}[self.model]
            return float(sum(replica["useful_flops"] for replica in status["replicas"]))
        except (MixfleetError, LookupError, TypeError):  # it died, or a proxy hides the route
            return None

    def _body(self, prompt: str | list[int], output_tokens: int) -> dict[str, object]:
        messages = [{"role": "user", "content": prompt}]
        usage = {"include_usage": True}
        body = {"model": self.model, "max_tokens": output_tokens, "temperature": 0, "stream": True}
        body |= {"messages": messages} if self.chat else {"prompt": prompt}
        if self.extensions:
            body["ignore_eos"] = usage["continuous_usage_stats"] = True
        return body | {"stream_options": usage}


@asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, model: str | None = None
) -> AsyncIterator[Endpoint]:
    """Yields the endpoint once it has answered one short request, which also warms it up."""
    async with _client(url := api_url(url), api_key) as web:
        model = await _choose_model(web, url, model)
        yield await _first_that_answers(Endpoint(web, url, model, await _plan_of(web, url, model)))


async def planned_models(url: str, api_key: str | None) -> list[str]:
    """The models of an endpoint that serves a plan for several. Any other has none."""
    async with _client(url := api_url(url), api_key) as web:
        listed = _names_in(await _get(web, f"{url}/models"))
        plan = await _plan(web, url) if len(listed) > 1 else None
    return [each.served_name for each in plan.models] if isinstance(plan, JointPlan) else []


def _client(url: str, api_key: str | None) -> httpx2.AsyncClient:
    if api_key and not re.fullmatch(r"[!-~]+", api_key):
        raise InputError("The API key must be printable ASCII, without spaces.")
    return httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # The key goes to this URL alone. A proxy reads plain HTTP, and only tunnels HTTPS.
        trust_env=not api_key or url.startswith("https://"),
        follow_redirects=False,
        timeout=httpx2.Timeout(SILENCE_S, connect=CONNECT_S),
        limits=httpx2.Limits(max_connections=None),  # or requests would queue here
    )


def api_url(typed: str) -> str:
    """The API's base URL, from the server's address, its /v1, or a whole route."""
    try:
        url = httpx2.URL(typed if "://" in typed else f"http://{typed}")
    except (httpx2.InvalidURL, ValueError):
        url = None
    if url is None or not _is_plain(url):
        raise InputError("The URL should look like http://127.0.0.1:8000.")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return str(url.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1"))


def _is_plain(url: httpx2.URL) -> bool:
    has_address = bool(re.fullmatch(r"[\w.:-]+", url.host)) and 0 <= (url.port or 0) < 2**16
    has_extras = url.query or url.fragment or url.userinfo
    return url.scheme in ("http", "https") and has_address and not has_extras


def _beside(url: str, route: str) -> str:
    return f"{url.removesuffix('/v1')}/{route}"


def _names_in(listing: httpx2.Response) -> list[str]:
    match _document(listing):
        case {"data": list(models)}:
            return [str(each["id"]) for each in models if isinstance(each, dict) and "id" in each]
    return []


async def _choose_model(web: httpx2.AsyncClient, url: str, wanted: str | None) -> str:
    response = await _get(web, f"{url}/models")
    if response.status_code in _KEY_REFUSED:
        raise _key_refused(url, message_in(response.content))
    names = _names_in(response)
    if wanted:  # many gateways answer to names that they do not list
        return wanted
    if not names:
        raise InputError(
            f"{url}/models lists no model (HTTP {response.status_code}). "
            "Check the URL, or give --model."
        )
    if len(names) > 1:
        raise InputError(f"{url} serves several models: give --model. {suggestion('', names)}")
    return names[0]


async def _plan_of(web: httpx2.AsyncClient, url: str, model: str) -> Plan | None:
    plan = await _plan(web, url)
    return model_plan(plan, model) if isinstance(plan, JointPlan) else plan


async def _plan(web: httpx2.AsyncClient, url: str) -> AnyPlan | None:
    match document := _document(await _get(web, _beside(url, "plan"))):
        case {"format": int(), "replicas": list()} | {"format": int(), "models": list()}:
            try:
                return plan_from_document(document)
            except InputError as error:
                raise InputError(f"{_beside(url, 'plan')}: {error}") from None
    return None


async def _first_that_answers(endpoint: Endpoint) -> Endpoint:
    """Find a form of request that the endpoint accepts.

    Some endpoints have only the chat route, and some refuse parameters that are new to them.
    """
    refusals = []
    for chat, extensions in product((False, True), (True, False)):
        candidate = replace(endpoint, chat=chat, extensions=extensions)
        answer = await candidate.ask(candidate.prompts().of(TraceRequest(8, 2)), 2)
        if not answer.error:
            return candidate
        if answer.status in _KEY_REFUSED:
            raise _key_refused(endpoint.url, answer.error)
        if answer.status not in _REQUEST_REFUSED:
            raise MixfleetError(f"{endpoint.url} failed a first short request: {answer.error}")
        refusals.append(answer.error)
    causes = "".join(f"\n  {cause}" for cause in dict.fromkeys(refusals))
    raise InputError(f"{endpoint.url} refuses to complete text or chat:{causes}")


async def _get(web: httpx2.AsyncClient, url: str) -> httpx2.Response:
    try:
        return await web.get(url, timeout=3 * CONNECT_S)
    except httpx2.HTTPError as error:
        raise MixfleetError(
            f"Cannot reach {url}: {_cause(error)}. Is the server running, and done loading?"
        ) from None


def _document(response: httpx2.Response) -> Any:
    try:
        return response.json() if response.is_success else None
    except (ValueError, RecursionError):
        return None


def _key_refused(url: str, cause: str) -> InputError:
    return InputError(
        f"{url} wants another key: give it with --api-key or --api-key-file. "
        f"None is taken from the environment. It said: {cause}"
    )


def _cause(error: httpx2.HTTPError) -> str:
    if isinstance(error, httpx2.TimeoutException):
        return "timed out"
    return str(error).rstrip(".") or "the connection was lost"
