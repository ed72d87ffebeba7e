"""A server's life: load the plan, answer requests, obey signals, and leave nothing behind."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from mixfleet.api.http.admission import AdmissionQueue, default_limit
from mixfleet.api.http.app import create_app
from mixfleet.api.http.listener import listening
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.http.openai.serving import ServedModel, sampling_defaults
from mixfleet.api.http.preprocessing import Preprocessor
from mixfleet.api.http.recording import TraceRecorder
from mixfleet.api.http.sandbox import Sandbox
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import collect_seldom, unblocked
from mixfleet.executor.checkpoints import fetch_tokenizer
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.launch.process import in_process
from mixfleet.executor.launch.ray import launcher_for
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.workload.prompts import Prompt, transcript_ids

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    name: str
    api_keys: Sequence[str]
    ray: str | None
    max_queue: int | None
    drain_s: float
    recorder: TraceRecorder | None
    corpus: Sequence[Sequence[int]] | None
    read_plan: Callable[[], Plan]  # at SIGHUP, in a process of its own
    hung_up_early: Callable[[], bool] = lambda: False  # whether one came before `serve` was called


def corpus_of(transcripts: Sequence[Prompt], plan: Plan) -> list[list[int]]:
    tokenizer = Tokenizer(fetch_tokenizer(plan.model))
    return [transcript_ids(transcript, tokenizer) for transcript in transcripts]


async def serve(
    plan: Plan, claimed: socket.socket, options: ServerOptions, ready: Callable[[], None]
) -> None:
    """Serve the plan until SIGINT or SIGTERM has come and every worker is gone."""
    queue = AdmissionQueue(options.max_queue or default_limit(plan))
    listens, hung_up, terminated = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def run() -> None:
        deployment = Deployment(plan, launcher_for(options.ray), corpus=options.corpus)
        # The workers end before the HTTP server does, which can then tell its clients why.
        async with AsyncExitStack() as http, deployment as backend:
            model, preprocessor = await _load_model(options.name, backend, http)
            metrics, keys = Metrics(backend, queue, options.name), options.api_keys
            app = create_app(backend, model, preprocessor, metrics, queue, keys, options.recorder)
            await http.enter_async_context(listening(app, claimed))
            collect_seldom()  # or each full collection stalls every stream to scan the libraries
            listens.set()
            ready()
            async with asyncio.TaskGroup() as group:
                chores = (metrics.keep_sampling(), _follow(backend, options.read_plan, hung_up))
                tasks = [group.create_task(chore) for chore in chores]
                await terminated.wait()
                await _drain(queue, options.drain_s)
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


async def _load_model(
    name: str, backend: Deployment, until: AsyncExitStack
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
    }
    model = ServedModel(tokenizer=Tokenizer(checkpoint), **settings)
    load = partial(ServedModel.preloaded, checkpoint, **settings)
    sandbox = await until.enter_async_context(Sandbox(load))
    with suppress(InputError):  # the model has no tokenizer.json, and so gives no logprobs
        await unblocked(model.tokenizer.vocabulary)
    return model, Preprocessor(sandbox)


async def _drain(queue: AdmissionQueue, within_s: float) -> None:
    log.warning("Draining: open requests have %g s to finish. Another signal ends them.", within_s)
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await queue.drain()


async def _follow(
    backend: Deployment, read_plan: Callable[[], Plan], hung_up: asyncio.Event
) -> None:
    """Move to a new plan at each SIGHUP. One that comes during a move is obeyed after it."""
    while await hung_up.wait():
        hung_up.clear()
        log.warning("Reading the plan again.")
        try:
            await backend.move_to(await in_process(read_plan))
        except MixfleetError as error:
            log.error("The old plan stays in force: %s", error)
        else:
            log.warning("The new plan is in force.")
