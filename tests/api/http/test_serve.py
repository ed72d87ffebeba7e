"""What a client can ask of the real `mixfleet serve`, on one shared two-stage pipeline."""

import http.client
import ipaddress
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from serving import ServeProcess, mixfleet, pinned_fleet, scrape, text_completions, wait_for

pytestmark = [pytest.mark.slow, text_completions]

NAME, CONTEXT = "smol", 4096
STORY = "Once upon a time, there was a"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    fleet = pinned_fleet(folder, [[(1, 18), (1, 12)]], max_context=CONTEXT, max_sequences=4)
    with ServeProcess(folder, fleet, "--served-model-name", NAME) as server:
        yield server.wait_until_ready()
    assert (server.process.returncode, server.survivors()) == (0, [])
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def complete(server):
    def complete(prompt=STORY, max_tokens=8, **options):
        reply = server.client.completions.create(
            model=NAME,
            prompt=prompt,
            max_tokens=max_tokens,
            extra_body={"return_token_ids": True, **options},
        )
        return reply.choices[0]

    return complete


@pytest.fixture(scope="module")
def greedy(complete):
    return complete(temperature=0)


def test_it_shows_the_plan_and_then_serves_it(server):
    assert "2 of 2 cards" in server.log.partition("Serving smol at")[0]
    assert server.get("/health").status_code == 200
    assert [model.id for model in server.client.models.list()] == [NAME]
    (planned,), (running,) = server.get("/plan").json()["replicas"], server.replicas()
    assert (running["name"], running["state"]) == (planned["name"], "ready")
    assert [worker["card"] for worker in running["workers"]] == ["local/0", "local/1"]
    assert {worker["pid"] for worker in running["workers"]} <= {p.pid for p in server.descendants()}


def test_every_port_is_on_loopback(server):
    def listening(process):
        sockets = process.net_connections("inet")
        return [s.laddr.ip for s in sockets if s.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)]

    front = listening(psutil.Process(server.process.pid))
    internal = [ip for process in server.descendants() for ip in listening(process)]
    assert front
    assert internal
    assert all(ipaddress.ip_address(ip).is_loopback for ip in front + internal)


def test_chat_streamed_or_not_ends_at_the_end_of_its_turn(server):
    request = {
        "model": NAME,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
    }
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert reply.choices[0].message.content == "The capital of France is Paris."
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 8)

    past = server.client.chat.completions.create(
        **request, max_completion_tokens=12, extra_body={"ignore_eos": True}
    )
    assert (past.choices[0].finish_reason, past.usage.completion_tokens) == ("length", 12)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_p": 1e-9},
        {"temperature": 1e-300},
        {"temperature": 0, "top_k": 50, "top_p": 0.9, "seed": 5},
    ],
    ids=str,
)
def test_sampling_that_leaves_one_token_is_greedy(complete, greedy, options):
    assert complete(**options).token_ids == greedy.token_ids


def test_wider_sampling_draws_more_tokens(server):
    def first_tokens(**options):
        reply = server.client.completions.create(
            model=NAME,
            prompt=[[100]] * 24,
            max_tokens=1,
            extra_body={"return_token_ids": True, "temperature": 1e300, **options},
        )
        return {choice.token_ids[0] for choice in reply.choices}

    assert len(first_tokens(top_k=2)) == 2
    assert len(first_tokens()) > 20


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(complete):
    seeds = [7, 8, 7, -1, 2**80 + 9]
    alone = complete(temperature=1.5, seed=7).text
    with ThreadPoolExecutor(len(seeds)) as pool:
        texts = list(pool.map(lambda seed: complete(temperature=1.5, seed=seed).text, seeds))
    assert texts[0] == texts[2] == alone
    assert len(set(texts)) == len(set(seeds))


def test_stops(server, complete, greedy):
    stop = greedy.text[10:20]
    by_text = complete(temperature=0, stop=stop, max_tokens=CONTEXT - 100)
    assert (by_text.text, by_text.finish_reason) == (greedy.text[:10], "stop")
    assert server.replicas()[0]["kv_tokens_in_use"] == 0
    by_token = complete(temperature=0, stop_token_ids=[greedy.token_ids[3]])
    assert (by_token.token_ids, by_token.finish_reason) == (greedy.token_ids[:4], "stop")


def test_a_repeated_prefix_comes_from_the_cache(server):
    def ask(prompt):
        reply = server.client.completions.create(
            model=NAME, prompt=prompt, max_tokens=4, temperature=0
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].text

    prompt = list(range(1000, 1070))
    cached, text = ask(prompt)
    assert cached == 0
    assert ask(prompt) == (64, text)
    assert ask([*prompt[:40], 5])[0] == 32


def test_bench_and_metrics_agree_on_the_plans_own_load(server):
    before = scrape(server.url)
    done = mixfleet("bench", server.url, "--requests", 3, "--json")
    assert done.returncode == 0, done.stderr
    run, after, plan = json.loads(done.stdout), scrape(server.url), server.get("/plan").json()

    assert run["planned"] == plan["predicted"]
    assert run["offered_requests_per_s"] == pytest.approx(plan["predicted"]["requests_per_s"])
    assert (run["input_tokens_mean"], run["output_tokens_mean"]) == (32, 8)
    assert run["prefix_hit_rate"] == 0
    assert all(run[key] > 0 and run["predicted"][key] > 0 for key in plan["predicted"])
    assert run["tokens_per_gpu_s"] == pytest.approx(run["output_tokens_per_s"] / 2)
    # SmolLM2's layers have 106 million weights and its head 28 million, at two FLOPs each.
    flops = run["mfu"] * run["measured_s"] * after["peak_flops_per_second"]
    assert flops == pytest.approx(3 * 2 * (106e6 * (32 + 7) + 28e6 * 8), rel=0.05)

    # The first request, which tries the endpoint, has 8 tokens in and 2 out.
    assert after["prompt_tokens_total"] - before["prompt_tokens_total"] == 8 + 3 * 32
    assert after["generation_tokens_total"] - before["generation_tokens_total"] == 2 + 3 * 8
    assert min(after["mfu"], after["mbu"], after["tokens_per_gpu_second"]) > 0
    assert after["card_busy_share"].keys() == {"local/0", "local/1"}
    assert wait_for(lambda: min(scrape(server.url)["card_busy_seconds_total"].values()))


def test_bench_simulates_another_load(server):
    lengths = ("--input-tokens", 20, "--output-tokens", 3)
    done = mixfleet("bench", f"{server.url}/v1", "--clients", 2, "--requests", 4, *lengths)
    assert done.returncode == 0, done.stderr
    assert re.search(r"20 in, 3 out.*Measured +Predicted +Ratio *\n", done.stdout, re.DOTALL)


def test_bench_gives_no_gaps_for_answers_of_one_token(server):
    load = ("--clients", 1, "--requests", 2, "--output-tokens", 1)
    run = json.loads(mixfleet("bench", server.url, *load, "--json").stdout)
    for figures in (run, run["predicted"]):
        assert figures["tpot_ms_p50"] is figures["itl_ms_p99"] is None
        assert figures["ttft_ms_p50"] > 0


@pytest.mark.parametrize("depth", [0, 1])
def test_a_schema_with_a_dead_end_is_the_clients_mistake(complete, depth):
    schema = endless = {"$ref": "#/$defs/a"}
    if depth:
        schema = {"type": "object", "properties": {"a": endless}, "required": ["a"]}
    named = {"schema": schema | {"$defs": {"a": endless}}}
    asked = {"response_format": {"type": "json_schema", "json_schema": named}, "temperature": 0}
    with pytest.raises(openai.BadRequestError, match="format"):
        complete(**asked, max_tokens=200)  # more than all the whitespace allowed before it


def test_a_request_past_the_plans_context_is_refused(complete):
    with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT}"):
        complete(max_tokens=CONTEXT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_queued_requests(server, complete, greedy, stream):
    def load():
        (replica,) = server.replicas()
        return replica["running"], replica["waiting"], replica["kv_tokens_in_use"] > 0

    tokens = 1000
    body = {"prompt": STORY, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    steps = server.replicas()[0]["steps"]
    connections = [http.client.HTTPConnection(server.url.removeprefix("http://")) for _ in range(6)]
    for connection in connections:
        connection.request("POST", "/v1/completions", json.dumps(body))
    wait_for(lambda: load() == (4, 2, True))
    for connection in connections:
        connection.close()
    wait_for(lambda: load() == (0, 0, False))
    assert server.replicas()[0]["steps"] - steps < tokens  # so none ran to its end
    assert complete(temperature=0).text == greedy.text
