"""What the server remembers for its dashboard: recent rates, refusals and failures."""

import asyncio
from random import Random
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram
from serving import (
    PATIENCE_S,
    ScriptedBackend,
    scrape,
    serve_in_thread,
    small_plan,
    smollm_tokenizer_folder,
)

from mixfleet.api.http.admission import AdmissionQueue
from mixfleet.api.http.history import MetricsSpan, read
from mixfleet.api.http.metrics import Metrics
from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError
from mixfleet.executor.types import GenerationError, UnavailableError


def test_percentiles_are_of_the_span_alone():
    rng, registry = Random(0), CollectorRegistry()
    edges_s = [step / 10 for step in range(1, 11)]
    histogram = Histogram("mixfleet:wait", "", registry=registry, buckets=edges_s)

    def after(waits_s):
        for wait_s in waits_s:
            histogram.observe(wait_s)
        return read(registry.collect(), 0)

    waits_s = [rng.uniform(0.2, 0.8) for _ in range(2000)]
    then, now = after([0.01] * 5000), after(waits_s)
    for percentile in (50, 99):
        exact_ms = 1000 * np.percentile(waits_s, percentile)
        assert MetricsSpan(then, now).percentile_ms("wait", percentile) == pytest.approx(
            exact_ms, abs=10
        )
    assert MetricsSpan(now, now).percentile_ms("wait", 50) is None
    assert MetricsSpan(now, after([99])).percentile_ms("wait", 50) == 1000


def test_the_first_look_gets_the_rates_of_the_last_half_minute(monkeypatch):
    """The server idles for two minutes, and then gets 3 requests a second, of 2 tokens each."""
    now_s, backend = 0, ScriptedBackend()
    monkeypatch.setattr("mixfleet.api.http.metrics.perf_counter", lambda: now_s)
    backend.plan = small_plan()
    metrics = Metrics(backend, AdmissionQueue(8), "smol")

    async def answer():
        yield SimpleNamespace(token_ids=[1, 2], cached_tokens=0, finish_reason="stop")

    async def serve(requests):
        for _ in range(requests):
            async for _ in metrics.timed(answer(), 10, now_s):
                pass

    for now_s in range(2, 152, 2):
        asyncio.run(serve(6 if now_s > 120 else 0))
        metrics.take_sample()
    assert metrics.span().rate("time_to_first_token_seconds_count") == 3
    trend = dict(metrics.history.trend())
    assert (trend[1], trend[150 / 180], min(trend)) == (6, 0, 30 / 180)


def test_every_refusal_and_failure_is_counted_once_and_no_mistake_of_a_client_is():
    model = ServedModel("smol", Tokenizer(smollm_tokenizer_folder()), 49152, 128)
    backend = ScriptedBackend()
    with serve_in_thread(backend, model) as url:

        def post(**fields):
            body = {"prompt": [1], "max_tokens": 4} | fields
            return httpx.post(f"{url}/v1/completions", json=body, timeout=PATIENCE_S).status_code

        backend.script = [100, InputError("The grammar leads nowhere.")]
        assert (post(), post(max_tokens=-1)) == (400, 400)
        backend.script = [100, GenerationError("Given up.")]
        assert (post(n=3), post(n=3, stream=True)) == (500, 200)
        backend.refusal, backend.held = UnavailableError("None is up."), 6
        assert [post(stream=bool(index % 2)) for index in range(20)] == [503] * 20
        metrics, status = scrape(url), httpx.get(f"{url}/status").json()
    assert (metrics["requests_refused_total"], metrics["num_requests_held"]) == (20, 6)
    assert (status["queue"]["refused"], status["queue"]["held"]) == (20, 6)
    assert [(each["kind"], each["cause"], each["count"]) for each in status["failures"]] == [
        ("refused", "None is up.", 20),
        ("request", "Given up.", 2),
    ]
