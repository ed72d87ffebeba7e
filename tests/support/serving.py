"""Servers for tests: the HTTP layer over a scripted backend, and the real `mixfleet serve`."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count, islice
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from brief import brief_command
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.app import create_app
from mixfleet.api.http.listener import listening
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.http.openai.protocol import ChatRequest
from mixfleet.api.http.openai.serving import Submission
from mixfleet.api.http.port import claim, url_of
from mixfleet.api.http.preprocessing import Preprocessor
from mixfleet.api.http.service import Service
from mixfleet.executor.control.failures import FailureLog
from mixfleet.executor.types import Logprobs, ReplicaStatus, Tokens, WorkerStatus
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.entry import plan

MIXFLEET = Path(sys.executable).with_name("mixfleet")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_S = 180  # only a hang should exceed it, however busy the machine

# The openai client warns at each call of the text completions route, which load testers still use.
text_completions = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


@cache
def smollm_tokenizer_folder():
    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json"], ignore_patterns=["*/*"]))


@cache
def small_plan():
    """SmolLM2 on one CPU card, as replica r0."""
    defaults = {"model": SMOLLM, "input_tokens": 32, "output_tokens": 8, "max_context": 128}
    hosts = [{"name": "host", "cards": [{"type": "cpu", "memory": "1 GiB"}]}]
    return plan(fleet_from_document({"defaults": defaults, "hosts": hosts}))


def scrape(url):
    """Each metric's samples, by their label other than the model's name. With none, its value."""
    metrics = {}
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        for sample in family.samples:
            name = sample.name.removeprefix("mixfleet:")
            del sample.labels["model_name"]
            if sample.labels:
                (label,) = sample.labels.values()
                metrics.setdefault(name, {})[label] = sample.value
            else:
                metrics[name] = sample.value
    return metrics


def mixfleet(*arguments):
    return subprocess.run([MIXFLEET, *map(str, arguments)], capture_output=True, text=True)


def brief_plan(*arguments):
    command = [*brief_command(), "plan", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def openai_client(url, api_key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE_S)


class ScriptedBackend:
    """Answers every request with `script`, whose steps are token ids, errors to raise, or HANG."""

    HANG = object()

    def __init__(self):
        self.reset()

    def reset(self):
        self.script = []
        self.refusal = None
        self.state = "ready"
        self.generations = []
        self.open_streams = 0
        self.totals = {}
        self.held = 0
        self.failures = FailureLog()

    def generate(self, generation):
        if self.refusal:
            raise self.refusal
        self.generations.append(generation)
        return self._stream(generation)

    async def _stream(self, generation):
        self.open_streams += 1
        try:
            for produced, step in enumerate(self.script, start=1):
                await (asyncio.Future() if step is self.HANG else asyncio.sleep(0))
                if isinstance(step, Exception):
                    raise step
                reason = "length" if produced == generation.max_tokens else None
                reason = "stop" if step in generation.stop_token_ids else reason
                wanted = generation.sampling.logprobs
                logprobs = () if wanted is None else [Logprobs(-step, ((0, -1.0),) * wanted)]
                yield Tokens([step], reason, len(generation.prompt) // 16 * 16, logprobs)
                if reason:
                    return
        finally:
            self.open_streams -= 1

    def status(self):
        workers = (WorkerStatus("host/0", 1234),)
        others = {"kv_tokens": 128} | self.totals
        return [ReplicaStatus("r0", self.state, self.open_streams, 0, 0, 0, 0, workers, **others)]


class NoSandbox:
    """Stands in for the child processes, which take seconds to start."""

    def __init__(self, model):
        self._model = model

    async def run(self, call, **_limits):
        return await asyncio.to_thread(call, self._model)


def prepare_chat(model, /, **fields):
    """As the server would, with the grammars checked."""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], **fields}).encode()
    prepared = model.prepare(Submission(body, ChatRequest, "", model.max_context, 128))
    for param, lark in prepared.grammars.items():
        model.check_grammar(param, lark)
    return prepared


@contextmanager
def serve_in_thread(backend, model, api_key=None, max_queue=1024, recorder=None):
    """The real HTTP server on a free port. Yields its URL."""
    backend.plan, backend.max_context, queue = (
        small_plan(),
        model.max_context,
        AdmissionQueue(max_queue),
    )
    metrics, keys = Metrics(backend, queue, model.name), [api_key] if api_key else []
    service = Service(backend, model, Preprocessor(NoSandbox(model)), metrics, queue, recorder)
    app = create_app([service], lambda: backend.plan, keys)
    with app_in_thread(app) as url:
        yield url


@contextmanager
def app_in_thread(app):
    up, done = threading.Event(), threading.Event()

    async def run():
        async with listening(app, claimed):
            up.set()
            await asyncio.to_thread(done.wait)

    with claim("127.0.0.1", 0) as claimed:
        thread = threading.Thread(target=asyncio.run, args=(run(),))
        thread.start()
        try:
            assert up.wait(PATIENCE_S)
            yield url_of(claimed)
        finally:
            done.set()
            thread.join()


def pinned_fleet(folder, replicas, **limits):
    """A fleet file for SmolLM2 in float32. A replica is its stages, each as (cards, layers)."""
    ids = (f"local/{index}" for index in count())
    pins = [
        {
            "limits": limits,
            "stages": [{"cards": list(islice(ids, n)), "layers": layers} for n, layers in stages],
        }
        for stages in replicas
    ]
    cards = [{"type": "cpu", "memory": "1 GiB", "threads": 1}]
    cards *= sum(n for stages in replicas for n, _ in stages)
    workload = {"input_tokens": 32, "output_tokens": 8, "max_context": limits["max_context"]}
    fleet = {
        "defaults": {"model": SMOLLM, "weights": "fp32", "kv": "fp32", **workload},
        "hosts": [{"name": "local", "cards": cards}],
        "pin": pins,
    }
    return write_fleet(folder, fleet)


def write_fleet(folder, fleet):
    path = folder / "fleet.yaml"
    path.write_text(json.dumps(fleet))
    return path


class ServeProcess:
    """`mixfleet serve` in a process group of its own, as a shell would start it."""

    def __init__(self, folder, *arguments, env=None, program=(MIXFLEET, "serve")):
        self._log_path = folder / "serve.log"
        self._seen = set()
        command = [*program, "--port", "0", *arguments]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {}), process_group=0
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.descendants()
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE_S)
        self.process.kill()
        for process in self.survivors():
            process.kill()

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"^Serving (.+) at (http://\S+)/v1 ", self.log, re.MULTILINE)

        self.model, self.url = wait_for(announced).groups()
        self.client = openai_client(self.url)
        return self

    def get(self, path, **options):
        return httpx.get(self.url + path, timeout=PATIENCE_S, **options)

    def replicas(self):
        return self.get("/status").json()["replicas"]

    def descendants(self):
        """Every process that it has been seen to start."""
        if self.process.poll() is None:
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return self._seen

    def survivors(self):
        return [process for process in self._seen if is_alive(process)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
