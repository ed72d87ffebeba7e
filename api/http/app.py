"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mixfleet.api.http.admission import AdmissionQueue, Place
from mixfleet.api.http.connection import BodyReader, RequireKey, Stream, tenant_of, while_connected
from mixfleet.api.http.dashboard import dashboard
from mixfleet.api.http.errors import error_response
from mixfleet.api.http.metrics import CONTENT_TYPE, Metrics
from mixfleet.api.http.openai.protocol import ChatRequest, CompletionRequest, GenerationRequest
from mixfleet.api.http.openai.responses import ChatReply, CompletionReply, Reply
from mixfleet.api.http.openai.serving import Prepared, ServedModel, Submission
from mixfleet.api.http.preprocessing import Preprocessor
from mixfleet.api.http.recording import TraceRecorder
from mixfleet.api.http.text.detokenizer import Detokenizer, choice, merged
from mixfleet.common.errors import MixfleetError
from mixfleet.executor.types import Backend, UnavailableError
from mixfleet.planner.plan.file import plan_to_document


def create_app(
    backend: Backend,
    model: ServedModel,
    preprocessor: Preprocessor,
    metrics: Metrics,
    queue: AdmissionQueue,
    api_keys: Sequence[str] = (),
    recorder: TraceRecorder | None = None,
) -> FastAPI:
    """Make the ASGI app. Every route is a coroutine, as the backend belongs to the event loop."""
    app = FastAPI(openapi_url=None)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)
    # Starlette logs a traceback only for what reaches the handler of `Exception`.
    for kind in (MixfleetError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    app.include_router(dashboard(backend, metrics, queue, model.name))
    created, bodies = int(time.time()), BodyReader()

    def listing() -> dict[str, object]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "mixfleet",
            "max_model_len": backend.max_context,
        }

    async def admit(
        http: Request, form: type[GenerationRequest], while_open: ExitStack
    ) -> tuple[Prepared, Place]:
        async with bodies.read(http) as body:
            place = while_open.enter_context(queue.enter())
            submission = Submission(body, form, tenant_of(http), backend.max_context, queue.limit)
            request = await while_connected(http.receive, preprocessor.prepare(submission))
        place.hold(len(request.generations))
        return request, place

    async def answer(http: Request, form: type[GenerationRequest], kind: type[Reply]) -> Response:
        arrived_s = time.perf_counter()
        with ExitStack() as while_open:
            request, place = await admit(http, form, while_open)
            choices = []
            for index, generation in enumerate(request.generations):
                if index:  # the backend checks every token of each prompt
                    await asyncio.sleep(0)
                # A completion continues its prompt's text, and a chat message starts afresh.
                after = generation.prompt if kind is CompletionReply else ()
                detokenizer = Detokenizer(model.tokenizer, after)
                pieces = choice(index, backend.generate(generation), detokenizer, request.stop)
                if recorder:
                    pieces = recorder.recorded(pieces, generation, arrived_s)
                pieces = metrics.timed(pieces, len(generation.prompt), arrived_s)
                choices.append(place.until_first(pieces))
            reply = kind(model, request)
            if request.stream:
                events = reply.events(merged(choices))
                return Stream(events, "text/event-stream", while_open.pop_all().close)
            await while_connected(http.receive, reply.gather(merged(choices)))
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

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [listing()]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse(listing())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        queue.require_open()
        if not any(replica.state == "ready" for replica in backend.status()):
            raise UnavailableError("No replica is ready. /status has the cause.")
        return JSONResponse({"status": "ok"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        """For a liveness probe. Restarting this process would not bring a replica back sooner."""
        return JSONResponse({"status": "ok"})

    @app.get("/plan")
    async def show_plan() -> Response:
        return JSONResponse(plan_to_document(backend.plan))

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/status")
    async def status() -> Response:
        line = {name: getattr(queue, name) for name in ("waiting", "limit", "refused", "draining")}
        return JSONResponse({"replicas": [*map(asdict, backend.status())], "queue": line})

    return app


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error.detail = (
            f"There is no route {http.url.path}. "
            "The API's are /v1/chat/completions, /v1/completions and /v1/models."
        )
    return error_response(error)
