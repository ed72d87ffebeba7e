"""A server's life: load the plan, answer requests, obey signals, and leave nothing behind."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mixfleet.api.http.admission import AdmissionQueue, default_limit
from mixfleet.api.http.app import create_app
from mixfleet.api.http.listener import listening
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.http.openai.serving import ServedModel, sampling_defaults
from mixfleet.api.http.parsers import parsers_for
from mixfleet.api.http.preprocessing import Preprocessor
from mixfleet.api.http.recording import RecentTraffic, TraceRecorder
from mixfleet.api.http.sandbox import Sandbox
from mixfleet.api.http.service import Service
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import collect_seldom, unblocked
from mixfleet.executor.checkpoints import fetch_tokenizer
from mixfleet.executor.control.running_plan import RunningModels, RunningPlan
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.workload.prompts import Prompt, transcript_ids

log = logging.getLogger(__name__)

MOST_OPEN_FILES = 2**16


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    name: str | None = None  # in place of the model's own, if there is only one
    api_keys: Sequence[str]
    max_queue: int | None
    drain_s: float
    recorders: Mapping[str, TraceRecorder] = field(default_factory=dict)  # by model
    reload: Callable[[], Awaitable[object]]  # moves to a new plan, at SIGHUP
    adapt: Callable[[Sequence[Service]], Coroutine[None, None, None]] | None = None  # runs beside
    hung_up_early: Callable[[], bool] = lambda: False  # whether one came before `serve` was called


def corpus_of(transcripts: Sequence[Prompt], plan: Plan) -> list[list[int]]:
    tokenizer = Tokenizer(fetch_tokenizer(plan.model))
    return [transcript_ids(transcript, tokenizer) for transcript in transcripts]


async def serve(
    models: RunningModels[RunningPlan],
    claimed: socket.socket,
    options: ServerOptions,
    ready: Callable[[], None],
) -> None:
    """Serve the plan until SIGINT or SIGTERM has come and every worker is gone."""
    _allow_many_connections()
    for each in models.backends:
        each.use_parsers(parsers_for)
    listens, hung_up, terminated = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run() -> None:
        # The workers end before the HTTP server does, which can then tell its clients why.
        async with AsyncExitStack() as http, models:
            services = [await _service(backend, options, http) for backend in models.backends]
            app = create_app(services, lambda: models.plan, options.api_keys)
            await http.enter_async_context(listening(app, claimed))
            collect_seldom()  # or each full collection stalls every stream to scan the libraries
            listens.set()
            ready()
            async with asyncio.TaskGroup() as group:
                chores = [each.metrics.keep_sampling() for each in services]
                chores.append(_follow(options.reload, hung_up))
                if options.adapt:
                    chores.append(options.adapt(services))
                tasks = [group.create_task(chore) for chore in chores]
                await terminated.wait()
                await _drain([each.queue for each in services], options.drain_s)
                for task in tasks:
                    task.cancel()
            stopping.set()

    def stop() -> None:
        if not stopping.is_set():  # a further signal must not interrupt the cleaning up
            stopping.set()
            running.cancel()

    def terminate() -> None:
        if listens.is_set() and not terminated.is_set():
            terminated.set()
        else:
            stop()

    stopping, running = asyncio.Event(), asyncio.create_task(run())
    handlers = {signal.SIGINT: stop, signal.SIGTERM: terminate, signal.SIGHUP: hung_up.set}
    for number, handler in handlers.items():
        asyncio.get_running_loop().add_signal_handler(number, handler)
    if options.hung_up_early():
        hung_up.set()
    with suppress(asyncio.CancelledError):
        await running


def _allow_many_connections() -> None:
    """Raise the limit on open files. It is often 1,024, and a request through vLLM takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS allows fewer than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MOST_OPEN_FILES)), hard))


async def _service(backend: RunningPlan, options: ServerOptions, until: AsyncExitStack) -> Service:
    name = options.name or backend.plan.served_name
    queue = AdmissionQueue(options.max_queue or default_limit(backend.plan))
    model, preprocessor = await _load_model(name, backend, until)
    recorder = options.recorders.get(backend.plan.served_name)
    recent = RecentTraffic() if options.adapt else None
    metrics = Metrics(backend, queue, name)
    return Service(backend, model, preprocessor, metrics, queue, recorder, recent)


async def _load_model(
    name: str, backend: RunningPlan, until: AsyncExitStack
) -> tuple[ServedModel, Preprocessor]:
    """Load the tokenizer here, for replies, and in the sandbox, for requests."""
    plan, checkpoint = backend.plan, backend.checkpoint
    if defaults := sampling_defaults(checkpoint):
        listed = ", ".join(f"{key} {value}" for key, value in defaults.items())
        log.warning("Requests default to the model's generation_config.json: %s.", listed)
    settings: dict[str, Any] = {
        "name": name,
        "vocab": plan.model.architecture.vocab,
        "max_context": backend.max_context,
        "defaults": defaults,
        "max_grammar_items": capabilities_of(plan.engine).max_grammar_items,
        "forwards": backend.forwards,
    }
    model = ServedModel(tokenizer=Tokenizer(checkpoint), **settings)
    load = partial(ServedModel.preloaded, checkpoint, **settings)
    sandbox = await until.enter_async_context(Sandbox(load))
    with suppress(InputError):  # the model has no tokenizer.json, and so gives no logprobs
        await unblocked(model.tokenizer.vocabulary)
    return model, Preprocessor(sandbox)


async def _drain(queues: Sequence[AdmissionQueue], within_s: float) -> None:
    log.warning("Draining: open requests have %g s to finish. Another signal ends them.", within_s)
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await asyncio.gather(*(queue.drain() for queue in queues))


async def _follow(reload: Callable[[], Awaitable[object]], hung_up: asyncio.Event) -> None:
    """Move to a new plan at each SIGHUP. One that comes during a move is obeyed after it."""
    while await hung_up.wait():
        hung_up.clear()
        log.warning("Reading the plan again.")
        try:
            await reload()
        except MixfleetError as error:
            log.error("The old plan stays in force: %s", error)
        else:
            log.warning("The new plan is in force.")
