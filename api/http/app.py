"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_jsonable_python
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mixfleet.api.http.admission import Place
from mixfleet.api.http.agents.blocks import BlockReply
from mixfleet.api.http.agents.messages import MessagesReply, MessagesRequest
from mixfleet.api.http.agents.responses import STATELESS, ResponsesReply, ResponsesRequest
from mixfleet.api.http.connection import BodyReader, RequireKey, Stream, tenant_of, while_connected
from mixfleet.api.http.dashboard import dashboard
from mixfleet.api.http.errors import RequestError, error_response
from mixfleet.api.http.forwarding import EmbeddingsReply, begun, forwarded_choice
from mixfleet.api.http.metrics import CONTENT_TYPE, exposition
from mixfleet.api.http.openai.chat import UNSUPPORTED_CODE
from mixfleet.api.http.openai.protocol import Body, ChatRequest, CompletionRequest, EmbeddingRequest
from mixfleet.api.http.openai.replies import ChatReply, CompletionReply, Reply
from mixfleet.api.http.openai.serving import Prepared, Submission
from mixfleet.api.http.preprocessing import Work
from mixfleet.api.http.reading import stop_scanner
from mixfleet.api.http.service import Service, service_for, service_named
from mixfleet.api.http.text.detokenizer import Detokenizer, choice, merged
from mixfleet.api.http.tokenizing import count_tokens, detokenize, tokenize
from mixfleet.common.errors import MixfleetError
from mixfleet.common.threads import unblocked
from mixfleet.executor.engines.forwarding import Forwarded, ForwardingBackend
from mixfleet.executor.types import UnavailableError
from mixfleet.planner.plan.file import plan_to_document
from mixfleet.planner.plan.schema import AnyPlan

AnyReply = Reply | BlockReply | EmbeddingsReply


def create_app(
    services: Sequence[Service], plan_in_force: Callable[[], AnyPlan], api_keys: Sequence[str] = ()
) -> FastAPI:
    """Make the ASGI app. Every route is a coroutine, as the backend belongs to the event loop."""
    app = FastAPI(openapi_url=None)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)
    # Starlette logs a traceback only for what reaches the handler of `Exception`.
    for kind in (MixfleetError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    app.include_router(dashboard(services))
    # A body that is refused unread names no model, so it counts as the first one's.
    created, bodies = int(time.time()), BodyReader(services[0].queue.record)

    def listing(service: Service) -> dict[str, object]:
        """A model in OpenAI's words, and then in Anthropic's."""
        return {
            "id": service.model.name,
            "object": "model",
            "created": created,
            "owned_by": "mixfleet",
            "max_model_len": service.backend.max_context,
            "type": "model",
            "display_name": service.model.name,
            "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
            "max_input_tokens": service.backend.max_context,
        }

    @asynccontextmanager
    async def admitted(
        http: Request, form: type[Body], while_open: ExitStack
    ) -> AsyncIterator[tuple[Service, Submission, Place]]:
        """Read a body, which is held until the block is left, and take a place in the queue."""
        async with bodies.read(http) as body:
            tenant = tenant_of(http)
            service = await service_for(services, body, tenant)
            place = while_open.enter_context(service.queue.enter())
            limits = service.backend.max_context, service.queue.limit
            yield service, Submission(body, form, tenant, *limits), place

    async def admit(
        http: Request, form: type[Body], while_open: ExitStack
    ) -> tuple[Service, Prepared, Place]:
        async with admitted(http, form, while_open) as (service, submission, place):
            request = await while_connected(http.receive, service.preprocessor.prepare(submission))
        place.hold(request.sequences)
        if request.forwarded:  # each choice is sent a copy
            while_open.enter_context(bodies.holding(len(submission.body) * request.n))
        return service, request, place

    async def look_up(http: Request, lookup: Work[bytes]) -> Response:
        with ExitStack() as while_open:
            async with admitted(http, Body, while_open) as (service, submission, _):
                working = service.preprocessor.run(lookup, submission)
                document = await while_connected(http.receive, working)
        return Response(document, media_type="application/json")

    async def answer(http: Request, form: type[Body], kind: type[AnyReply]) -> Response:
        arrived_s = time.perf_counter()
        with ExitStack() as while_open:
            service, request, place = await admit(http, form, while_open)
            backend, model, choices = service.backend, service.model, []
            observe = partial(service.observed, arrived_s=arrived_s)
            for index, generation in enumerate(request.generations):
                if index:  # the backend checks every token of each prompt
                    await asyncio.sleep(0)
                if isinstance(generation, Forwarded):
                    assert isinstance(backend, ForwardingBackend)
                    outputs = backend.forward(generation)
                    pieces = forwarded_choice(index, outputs, generation, observe)
                else:
                    # A completion continues its prompt's text, and a chat message starts afresh.
                    after = generation.prompt if kind is CompletionReply else ()
                    detokenizer = Detokenizer(model.tokenizer, after)
                    stops = stop_scanner(model, request)
                    pieces = choice(index, backend.generate(generation), detokenizer, stops)
                    pieces = observe(pieces, generation)
                choices.append(place.until_first(pieces))
            reply, pieces = kind(model, request), merged(choices)
            if request.stream:
                assert not isinstance(reply, EmbeddingsReply)
                if request.forwarded:
                    pieces = await while_connected(http.receive, begun(pieces))
                return Stream(reply.events(pieces), "text/event-stream", while_open.pop_all().close)
            await while_connected(http.receive, reply.gather(pieces))
            if request.logprobs:  # up to 2 kB a token, too much to hold all at once
                return Stream(reply.document(), "application/json", while_open.pop_all().close)
            document = b"".join([part async for part in reply.document()])
            return Response(document, media_type="application/json")

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, ChatRequest, ChatReply)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, CompletionRequest, CompletionReply)

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        return await answer(http, ResponsesRequest, ResponsesReply)

    @app.api_route("/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{_:path}", methods=["GET", "POST", "DELETE"])
    async def stored() -> Response:
        raise RequestError(f"{STATELESS}.", code=UNSUPPORTED_CODE)

    @app.post("/v1/messages")
    async def messages(http: Request) -> Response:
        return await answer(http, MessagesRequest, MessagesReply)

    @app.post("/v1/embeddings")
    async def embeddings(http: Request) -> Response:
        return await answer(http, EmbeddingRequest, EmbeddingsReply)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(http: Request) -> Response:
        return await look_up(http, count_tokens)

    @app.post("/tokenize")
    async def tokenize_text(http: Request) -> Response:
        return await look_up(http, tokenize)

    @app.post("/detokenize")
    async def detokenize_ids(http: Request) -> Response:
        return await look_up(http, detokenize)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(listing, services)]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return JSONResponse(listing(service_named(services, name)))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(model: str | None = None) -> Response:
        """Whether any model is served, or the one that is named."""
        services[0].queue.require_open()
        asked = services if model is None else [service_named(services, model)]
        if not any(service.ready for service in asked):
            raise UnavailableError("No replica is ready. /status has the cause.")
        return JSONResponse({"status": "ok"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        """For a liveness probe. Restarting this process would not bring a replica back sooner."""
        return JSONResponse({"status": "ok"})

    @app.get("/plan")
    async def show_plan(model: str | None = None) -> Response:
        plan = plan_in_force() if model is None else service_named(services, model).backend.plan
        return await _json_in_thread(lambda: plan_to_document(plan))

    @app.get("/metrics")
    async def show_metrics() -> Response:
        text = await exposition(*(each.metrics for each in services))
        return Response(text, media_type=CONTENT_TYPE)

    @app.get("/status")
    async def status(model: str | None = None) -> Response:
        if model is not None or len(services) == 1:
            now = service_named(services, model).status()
        else:
            now = {"models": [{"name": s.model.name, **s.status()} for s in services]}
        return await _json_in_thread(lambda: to_jsonable_python(now))

    return app


async def _json_in_thread(document: Callable[[], object]) -> Response:
    """Make and encode a document beside the event loop. A large fleet's would stall streams."""
    return await unblocked(lambda: JSONResponse(document()))


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error.detail = (
            f"There is no route {http.url.path}. "
            "The API's are /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
            "/v1/models, /tokenize and /detokenize. Anthropic's clients add /v1 to the base URL "
            "themselves."
        )
    return error_response(error, http.url.path)
