"""The endpoint under overload, with clients that stall, and its recorded trace."""

import asyncio
import json
import socket
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, repeat

import httpx
import pytest
from serving import (
    PATIENCE_S,
    ScriptedBackend,
    prepare_chat,
    serve_in_thread,
    smollm_tokenizer_folder,
    wait_for,
)

from mixfleet.api.http import connection, listener
from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.protocol import CompletionRequest
from mixfleet.api.http.openai.replies import ChatReply
from mixfleet.api.http.openai.serving import ServedModel, Submission, sampling_defaults
from mixfleet.api.http.preprocessing import BODY_CPU_S, Preprocessor
from mixfleet.api.http.recording import TraceRecorder
from mixfleet.api.http.sandbox import OverrunError
from mixfleet.api.http.text.detokenizer import ChoiceDelta, merged
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError
from mixfleet.executor.types import GenerationError, LogitsOptions, Logprobs, SamplingParams
from mixfleet.planner.workload.traces import read_trace

pytestmark = pytest.mark.slow

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def model():
    return ServedModel("smol", Tokenizer(smollm_tokenizer_folder()), 49152, 10**9)


@pytest.fixture
def backend():
    return ScriptedBackend()


def post(url, **body):
    return httpx.post(url + TEXT, json={"prompt": "a", "max_tokens": 2} | body, timeout=PATIENCE_S)


def raw_post(url, missing_bytes=0, **body):
    """A socket that has sent a request, and reads nothing by itself."""
    content, address = json.dumps({"prompt": "a"} | body), httpx.URL(url)
    client = socket.create_connection((address.host, address.port), PATIENCE_S)
    length = len(content) + missing_bytes
    head = f"POST {TEXT} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n"
    client.sendall((head + content).encode())
    return client


def queue(url):
    return httpx.get(f"{url}/status", timeout=PATIENCE_S).json()["queue"]


def test_a_full_queue_refuses_at_once_and_recovers(backend, model):
    with serve_in_thread(backend, model, max_queue=3) as url, ExitStack() as clients:
        backend.script = [100, backend.HANG]  # these have a token, so are out of the queue
        for count in range(1, 5):
            clients.enter_context(raw_post(url, stream=count % 2 == 0))
            wait_for(lambda: backend.open_streams == count)  # noqa: B023
        backend.script = [backend.HANG]
        clients.enter_context(raw_post(url, prompt=["a", "b"]))
        wait_for(lambda: backend.open_streams == 6)
        assert post(url, prompt=["a", "b"]).status_code == 503
        clients.enter_context(raw_post(url, stream=True))
        wait_for(lambda: backend.open_streams == 7)

        refused = post(url, stream=True)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert "overloaded" in refused.json()["error"]["message"]
        assert httpx.get(f"{url}/health").status_code == 200
        assert queue(url) == {"waiting": 3, "limit": 3, "refused": 2, "draining": False, "held": 0}

        clients.close()
        wait_for(lambda: queue(url)["waiting"] == 0)
        backend.script = [100, 101]
        assert post(url, prompt=["a"] * 4).status_code == 400  # it would never fit
        assert post(url, temperature=-1).status_code == 400
        assert post(url, prompt=["a"] * 3).status_code == 200
        assert queue(url)["waiting"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="TCP_USER_TIMEOUT is Linux's")
def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped(backend, model, monkeypatch):
    monkeypatch.setattr(listener, "STALLED_S", 1)
    backend.script = repeat(100)
    with serve_in_thread(backend, model) as url, raw_post(url, stream=True, max_tokens=10**8):
        wait_for(lambda: backend.open_streams)
        while backend.open_streams:
            assert post(url).status_code == 200
            time.sleep(0.2)


def test_a_body_that_never_arrives(backend, model, monkeypatch):
    monkeypatch.setattr(connection, "BODY_S", 0.1)
    with serve_in_thread(backend, model) as url, raw_post(url, missing_bytes=1) as client:
        assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(("levels", "status"), [(200, 200), (202, 400)])
def test_nesting(backend, model, levels, status):
    backend.script, extra = [100], json.loads("[" * (levels - 3) + "]" * (levels - 3))
    body = {"messages": [{"role": "user", "content": "a", "extra": extra}], "max_tokens": 1}
    with serve_in_thread(backend, model) as url:
        assert httpx.post(f"{url}/v1/chat/completions", json=body).status_code == status


def test_a_recorded_trace_has_times_and_lengths_only(backend, model, tmp_path):
    path, backend.script, started_s = tmp_path / "trace.csv", [100] * 9, time.time()
    for body in ({"prompt": [7] * 20, "max_tokens": 5}, {"prompt": [[7], [7] * 3], "stream": True}):
        with serve_in_thread(backend, model, recorder=TraceRecorder(path)) as url:
            post(url, **body)
            post(url, temperature=-1)
    lengths = [(each.input_tokens, each.output_tokens) for each in read_trace(path).requests]
    assert lengths[0] == (20, 5) and sorted(lengths[1:]) == [(1, 2), (3, 2)]
    _, first, *_ = path.read_text().splitlines()
    assert started_s <= float(first.split(",")[0]) <= time.time()
    assert 0 < read_trace(path).requests[1].arrival_s < time.time() - started_s


def test_a_trace_that_cannot_be_written(backend, model, tmp_path, caplog):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (notes, tmp_path, tmp_path / "absent" / "trace.csv"):
        with pytest.raises(InputError):
            TraceRecorder(path)
    assert notes.read_text() == "mine"

    recorder, backend.script = TraceRecorder(path := tmp_path / "trace.csv"), [100, 101]
    path.unlink()
    path.mkdir()
    with serve_in_thread(backend, model, recorder=recorder) as url:
        assert [post(url).status_code for _ in range(2)] == [200, 200]
    assert caplog.text.count("Cannot record") == 1


def test_large_requests_cannot_fill_the_queue(backend, model):
    backend.script = [backend.HANG]
    with serve_in_thread(backend, model, max_queue=16) as url, ExitStack() as clients:
        for choices, waiting in ((16, 8), (6, 14)):
            clients.enter_context(raw_post(url, n=choices))
            wait_for(lambda: queue(url)["waiting"] == waiting)  # noqa: B023
        wait_for(lambda: backend.open_streams == 22)
        backend.script = [100, 101]
        assert [post(url, n=n).status_code for n in (2, 1)] == [503, 200]


def test_a_request_is_given_up_if_its_client_hangs_up_before_it_is_tokenized(
    backend, model, monkeypatch
):
    release = threading.Event()
    monkeypatch.setattr(ServedModel, "prepare", lambda *_, **__: release.wait(PATIENCE_S))
    with serve_in_thread(backend, model) as url:
        with raw_post(url):
            wait_for(lambda: queue(url)["waiting"] == 1)
        wait_for(lambda: queue(url)["waiting"] == 0)
        release.set()


def test_slow_requests_hold_up_neither_quick_ones_nor_another_tenants(model):
    class Stuck:
        """A body that ends in a space overruns any short limit. Alice's then never end."""

        async def run(self, call, cpu_s, reuse):
            submission = call.keywords["submission"]
            if submission.body.endswith(b" ") and cpu_s < BODY_CPU_S:
                raise OverrunError
            if submission.body.endswith(b" ") and submission.tenant == "alice":
                await asyncio.Future()
            return call(model)

    async def main():
        def prepare(tenant, body):
            return preprocessor.prepare(Submission(body, CompletionRequest, tenant, 99, 1))

        preprocessor, body = Preprocessor(Stuck()), b" " * 2**18 + b'{"prompt": "a"}'
        stuck = [asyncio.create_task(prepare("alice", body + b" ")) for _ in range(40)]
        await asyncio.sleep(0)
        async with asyncio.timeout(PATIENCE_S):
            assert (await prepare("alice", body)).n == (await prepare("bob", body + b" ")).n == 1
        assert not any(task.done() for task in stuck)

    asyncio.run(main())


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(backend, model, monkeypatch):
    monkeypatch.setattr(connection, "ALWAYS_HELD_BYTES", 100)
    monkeypatch.setattr(connection, "MAX_HELD_BYTES", 1500)
    backend.script, large = [100, 101], "a" * 1000
    with serve_in_thread(backend, model) as url:
        assert post(url, prompt=large * 2).status_code == 503
        assert [post(url, prompt=large).status_code for _ in range(3)] == [200] * 3
        monkeypatch.setattr(connection, "MAX_HELD_BYTES", 0)
        assert post(url).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 16])
def test_a_large_reply_is_made_over_many_turns_of_the_event_loop(model, monkeypatch, n, stream):
    """Even when all its tokens are there already, as after a client's pause."""
    described, bytes_of = [], model.tokenizer.bytes_of
    monkeypatch.setattr(
        model.tokenizer, "bytes_of", lambda id: described.append(id) or bytes_of(id)
    )
    request = prepare_chat(model, n=n, logprobs=True, top_logprobs=20, stream=stream)
    reply, tokens = ChatReply(model, request), 1600 // n

    async def pieces(index):
        for left in reversed(range(tokens)):
            scored = [Logprobs(-1.0, ((100, -1.0),) * 20)]
            yield ChoiceDelta(index, "a", [100], None if left else "length", 0, scored)

    async def answer():
        if not stream:
            await reply.gather(merged([*map(pieces, range(n))]))
        parts = reply.events(merged([*map(pieces, range(n))])) if stream else reply.document()
        return [part async for part in parts]

    async def main():
        answering, counts = asyncio.create_task(answer()), [0]
        while not answering.done():
            await asyncio.sleep(0)
            counts.append(len(described))
        return counts

    counts = asyncio.run(main())
    assert counts[-1] == 1600 * 21
    assert max(after - before for before, after in pairwise(counts)) <= 64 * 21


def test_events_that_are_ready_together_share_a_write_and_none_is_lost_to_a_failure(model):
    async def pieces():
        for more_ready in True, True, False, False, True:
            yield ChoiceDelta(0, "a", [100], None, 0, (), more_ready)
        raise GenerationError("It broke.")

    async def writes():
        reply = ChatReply(model, prepare_chat(model, stream=True))
        return [part async for part in reply.events(pieces())]

    parts = asyncio.run(writes())
    assert [part.count('"content":"a"') for part in parts] == [3, 1, 1]
    assert "It broke." in parts[-1] and parts[-1].endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"stop": "a" * 1025}, "stop.0"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        ({"chat_template_kwargs": {"a": "a" * 2**20}}, "chat_template_kwargs"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"tools": [{}] * 1025}, "tools"),
        ({"response_format": {"type": "a" * 2**20}}, "response_format"),
        ({"model": "a" * 2**20}, "model"),
    ],
)
def test_a_field_past_its_limit_is_named_in_a_short_message(model, fields, param):
    with pytest.raises(RequestError) as refusal:
        prepare_chat(model, **fields)
    assert refusal.value.param == param and len(str(refusal.value)) <= 2000


def test_sampling_defaults_are_those_that_vllm_takes(model, tmp_path, caplog):
    config = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0, "min_p": None}
    config |= {"repetition_penalty": 1.1, "max_new_tokens": 9, "num_beams": 4}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    model = replace(model, defaults=sampling_defaults(tmp_path))
    assert "top_p cannot be 0" in caplog.text
    (default,) = prepare_chat(model).generations
    assert default.sampling == SamplingParams(
        0.6, 1, 20, logits_options=LogitsOptions(repetition_penalty=1.1)
    )
    (own,) = prepare_chat(
        model, temperature=1, top_k=0, repeat_penalty=1, max_tokens=99
    ).generations
    assert (default.max_tokens, own.max_tokens, own.sampling) == (9, 99, SamplingParams())
