"""`mixfleet bench` against a mock of another project's server, and the arithmetic behind it."""

import asyncio
import json
import socket
from contextlib import contextmanager
from dataclasses import fields, replace

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse, StreamingResponse
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import app_in_thread
from typer.testing import CliRunner
from vllm_plans import pin, vllm_plan

from mixfleet.api.bench.answers import TimedAnswer, read_events
from mixfleet.api.bench.endpoint import api_url
from mixfleet.api.bench.load import BenchFlags, BenchPrompts, make_load
from mixfleet.api.bench.run import measure
from mixfleet.api.cli.app import app
from mixfleet.common.errors import InputError
from mixfleet.planner.cost.stage import Peaks
from mixfleet.planner.plan.schema import Predicted
from mixfleet.planner.workload.from_trace import with_arrivals, workload_of
from mixfleet.planner.workload.traces import Trace, TraceRequest
from mixfleet.planner.workload.workload import BLOCK_TOKENS

SMALL = ("--input-tokens", 40, "--output-tokens", 5, "--requests", 12)


def event(document):
    return f"data: {json.dumps(document)}\r\n\r\n"


class Foreign:
    """It counts a word as a token. A strict one has only the chat route, and no extensions."""

    def __init__(self, *, strict=False, key=None, models=("big",), faults=()):
        self.strict, self.key, self.faults = strict, key, iter([None, *faults])
        self.prompts, self.running, self.most_running = [], 0, 0
        self.app = FastAPI()
        self.app.get("/v1/models")(lambda: {"data": [{"id": name} for name in models]})
        self.app.post("/v1/chat/completions" if strict else "/v1/completions")(self.complete)

    async def complete(self, request: Request):
        body = await request.json()
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return JSONResponse({"error": {"message": "Bad key"}}, 401)
        if body["model"] != "big":
            return JSONResponse({"error": "No such model"}, 404)
        if self.strict and "ignore_eos" in body:
            return JSONResponse({"message": "Unknown parameter"}, 400)
        if (fault := next(self.faults, None)) == "busy":
            return JSONResponse({"error": {"message": "Too \x1bbusy"}}, 503)
        self.prompts.append(body["messages"][0]["content"] if self.strict else body["prompt"])
        tokens = 2 if self.strict else body["max_tokens"]
        return StreamingResponse(self.events(len(self.prompts[-1].split()), tokens, fault))

    async def events(self, prompt_tokens, tokens, fault):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        yield ": a comment\n\n" + event({"choices": [{"delta": {"role": "assistant"}}]})
        await asyncio.sleep(0.1)
        for _ in range(tokens):
            yield event(
                {"choices": [{"delta": {"content": "a"}} if self.strict else {"text": "a"}]}
            )
        self.running -= 1
        if fault == "error":
            yield event({"error": {"message": "Out of memory"}})
        if not fault:
            yield event({"choices": [{"finish_reason": "length"}]})
            yield event({"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}})
            yield "data: [DONE]\n\n"


@contextmanager
def foreign(**options):
    server = Foreign(**options)
    with app_in_thread(server.app) as server.url:
        yield server


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"MIXFLEET_API_KEY": None})


def failure(result, exit_code):
    assert result.exception.exit_code == exit_code
    return str(result.exception)


@pytest.mark.slow
def test_closed_loop_clients_with_unique_prompts():
    with foreign(key="secret") as server:
        for _ in range(2):
            result = bench(server.url, *SMALL, "--clients", 3, "--api-key", "secret", "--json")
    run = json.loads(result.stdout)
    assert result.exit_code == 0
    assert "12/12" in result.stderr
    assert run.keys() >= {field.name for field in fields(Predicted)}
    assert (run["input_tokens_mean"], run["output_tokens_mean"], run["failed"]) == (40, 5, 0)
    assert run["output_tokens_per_s"] == pytest.approx(12 * 5 / run["measured_s"])
    assert run["mfu"] is run["tokens_per_gpu_s"] is run["predicted"] is None
    assert 1 < server.most_running <= 3
    assert len({" ".join(prompt.split()[:8]) for prompt in server.prompts}) == 2 * (1 + 12)


@pytest.mark.slow
def test_a_strict_chat_endpoint_is_loaded_with_a_warning_of_its_short_answers():
    with foreign(strict=True) as server:
        result = bench(f"{server.url}/v1/", *SMALL, "--rate", 100)
    assert result.exit_code == 0
    assert "100.00 requests/s offered" in result.stdout
    assert "Predicted" not in result.stdout
    assert "answers averaged 2 tokens, not the load's 5" in result.stderr


@pytest.mark.slow
def test_a_trace_is_replayed_in_order(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("timestamp,input_tokens,output_tokens\n100,30,2\n0,10,1\n200,20,3\n")
    with foreign() as server:
        run = json.loads(bench(server.url, "--trace", trace, "--rate", 5, "--json").stdout)
    assert [len(prompt.split()) for prompt in server.prompts[1:]] == [10, 30, 20]
    assert run["offered_requests_per_s"] == pytest.approx(5)


def test_failures_are_counted_and_left_out():
    with foreign(faults=["busy", "cut", "error", "busy"]) as server:
        result = bench(server.url, *SMALL, "--json")
    run = json.loads(result.stdout)
    assert "4 of 12 requests failed" in failure(result, 1)
    assert run["errors"] == {
        "HTTP 503: Too busy": 2,
        "the stream ended without a finish reason": 1,
        "the stream ended in an error: Out of memory": 1,
    }
    assert run["output_tokens_per_s"] == pytest.approx(8 * 5 / run["measured_s"])


def test_a_run_in_which_everything_fails_still_reports():
    with foreign(faults=["busy"] * 12) as server:
        result = bench(server.url, *SMALL)
    assert "12 x HTTP 503" in failure(result, 1)
    assert "of which 12 failed" in result.stdout


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"key": "secret"}, [], "--api-key"),
        ({}, ["--api-key", "é"], "ASCII"),
        ({}, ["--model", "other"], "No such model"),
        ({"models": ["big", "small"]}, [], "give --model. Choose from: big, small"),
        ({"models": []}, [], "lists no model"),
        ({}, ["--rate", 1, "--clients", 1], "not both"),
        ({}, ["--rate", "nan"], "above zero"),
        ({}, ["--trace", "absent.csv"], "absent.csv"),
        ({}, ["--trace", "a.csv", "--input-tokens", 3], "gives the lengths"),
    ],
)
def test_bad_input(options, arguments, message):
    with foreign(**options) as server:
        assert message in failure(bench(server.url, *arguments), 2)


@contextmanager
def listener(answer):
    """Yields its URL, and the headers of all that it is sent."""
    app, heard = FastAPI(), []

    @app.middleware("http")
    async def listen(request, _):
        heard.append(dict(request.headers))
        return answer

    with app_in_thread(app) as url:
        yield url, heard


def test_no_key_is_taken_from_the_environment():
    keys = dict.fromkeys(("MIXFLEET_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY"), "secret")
    with listener(JSONResponse({}, 401)) as (url, heard):
        result = CliRunner().invoke(app, ["bench", url], env=keys)
    assert heard and "secret" not in str(heard)
    assert "--api-key-file" in failure(result, 2)


def test_a_key_follows_no_redirect():
    with (
        listener(JSONResponse({})) as (elsewhere, overheard),
        listener(RedirectResponse(elsewhere)) as (url, heard),
    ):
        failure(bench(url, "--api-key", "secret", "--model", "big"), 1)
    assert (heard[0]["authorization"], overheard) == ("Bearer secret", [])


def test_a_key_from_a_file_reaches_the_server_and_no_proxy(tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_text("# Ours\n\nsecret\nother\n")
    with foreign(key="secret") as server, listener(JSONResponse({}, 502)) as (proxy, overheard):
        for name, value in {"http_proxy": proxy, "all_proxy": proxy, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        assert bench(server.url, *SMALL, "--api-key-file", keys).exit_code == 0
        assert not overheard
        bench(server.url, *SMALL)  # with no key to give away, the proxy is used
        assert overheard


def test_an_unreachable_endpoint():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"Cannot reach http://{address}/v1/models" in failure(bench(address), 1)


def test_urls():
    for typed in ("h:80", "http://h/", "h/v1/", "http://h/v1/chat/completions", "h/v1/completions"):
        assert api_url(typed) == "http://h/v1"
    assert api_url("https://h/v1beta/openai") == "https://h/v1beta/openai"
    for typed in ("", "ftp://h", "h:port", "h:99999", "http://", "h/?a=1", "http://[", "u:p@h"):
        with pytest.raises(InputError):
            api_url(typed)


def test_figures_follow_their_definitions():
    answers = [
        TimedAnswer(sent_s=1, token_times_s=[2, 3, 3, 8]),
        TimedAnswer(sent_s=2, token_times_s=[5, 6]),
        TimedAnswer(sent_s=3, token_times_s=[5]),
        TimedAnswer(sent_s=0, token_times_s=[9, 99], error="cut"),
    ]
    run = measure(answers, 10, Peaks(cards=2, flops=100, bandwidth_bytes_s=1), useful_flops=250)
    assert (run.requests_per_s, run.output_tokens_per_s, run.tokens_per_gpu_s) == (0.3, 0.7, 0.35)
    assert (run.ttft_ms_p50, run.ttft_ms_p99) == (2000, 3000)
    assert (run.tpot_ms_p50, run.tpot_ms_p99) == (1000, 2000)
    assert (run.itl_ms_p50, run.itl_ms_p99, run.mfu) == (1000, 5000, 0.25)
    assert measure(answers, 10, Peaks(2, 100, 1), useful_flops=2500).mfu == 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.integers(1, 200), st.booleans())
def test_tokens_are_counted_however_they_are_chunked(steps, cut, running_usage):
    body = ""
    for index in range(1, len(steps) + 1):
        usage = {"completion_tokens": sum(steps[:index])} if running_usage else None
        body += event({"choices": [{"text": "é"}], "usage": usage})
    body += event({"choices": [{"text": "", "finish_reason": "stop"}]})
    body += event({"choices": [], "usage": {"completion_tokens": sum(steps)}})

    async def pieces():
        for start in range(0, len(body), cut):
            yield body[start : start + cut].encode()

    answer = TimedAnswer(sent_s=0)
    assert asyncio.run(read_events(pieces(), answer)) is None
    assert len(answer.token_times_s) == sum(steps)
    assert len(set(answer.token_times_s)) <= len(steps)


def test_prompts_share_just_what_the_load_says():
    prompts = BenchPrompts(vocab=10**9, prefix_hit_rate=0.25)

    def shared(first, second):
        one, other = prompts.of(first), prompts.of(second)
        assert (len(one), len(other)) == (first.input_tokens, second.input_tokens)
        return sum(a == b for a, b in zip(one, other, strict=False))

    assert shared(TraceRequest(100, 1), TraceRequest(200, 1)) == 25
    assert shared(TraceRequest(900, 1, 0, (1, 2)), TraceRequest(1100, 1, 0, (1, 3))) == BLOCK_TOKENS


def test_the_seed_fixes_the_arrivals():
    loads = [make_load(BenchFlags(rate=2, seed=seed), None) for seed in (0, 0, 1)]
    assert loads[0] == loads[1] != loads[2]
    assert loads[0].offered_requests_per_s == pytest.approx(2)


@pytest.mark.slow
def test_each_turn_of_a_session_resends_the_one_before_once_that_has_ended():
    sessions = ("--turns", 3, "--think-time", "10ms", "--rate", 50, "--requests", 6)
    with foreign() as server:
        result = bench(server.url, *sessions, "--input-tokens", 400, "--output-tokens", 4)
    assert result.exit_code == 0 and "2 of 3 turns" in result.stdout
    assert server.most_running <= 2
    sent = sorted((prompt.split() for prompt in server.prompts[1:]), key=lambda p: (p[:20], len(p)))
    assert [len(prompt) for prompt in sent] == [400, 804, 1208] * 2
    for first, second, third in (sent[:3], sent[3:]):
        assert first == second[:400] and second == third[:804]
    assert sent[0][:20] != sent[3][:20]


def test_with_no_flags_a_plans_own_bursts_are_sent():
    rows = [TraceRequest(100, 5, at_s) for at_s in (0, 0.1, 0.2, 30, 30.1, 60)]
    trace = Trace("bursts.csv", tuple(rows), timed=True)
    workload = with_arrivals(workload_of(trace), trace, None)
    plan = replace(vllm_plan("Qwen3-8B", {"a": "L40S"}, pin(("a/0", 36))), workload=workload)
    sent = make_load(BenchFlags(), plan).requests  # the plan's rate is ten times the trace's
    assert [each.arrival_s for each in sent] == pytest.approx([r.arrival_s / 10 for r in rows])
