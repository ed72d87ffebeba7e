"""The two SmolLM2 models behind one endpoint, on real worker processes."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import httpx
import pytest
import torch
from browser import chromium, opened, scrolls_sideways
from prometheus_client.parser import text_string_to_metric_families
from serving import PATIENCE_S, SMOLLM, ServeProcess, mixfleet, wait_for, write_fleet
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow

SOURCES = {"small": SMOLLM, "large": "HuggingFaceTB/SmolLM2-360M-Instruct"}
PROMPT = [504, 3575, 282, 4649, 314]
LONG_PROMPT = list(range(1000, 1064))


def fleet(small_rate=20, large_rate=1, sources=SOURCES, memory="2 GiB"):
    defaults = {"weights": "fp32", "kv": "fp32", "tpot": "none", "disaggregate": "never"}
    defaults |= {"input_tokens": 64, "output_tokens": 2, "max_context": 256}
    rates = {"small": small_rate, "large": large_rate}
    return {
        "defaults": defaults,
        "hosts": [
            {"name": "local", "cards": [{"type": "cpu", "memory": memory, "threads": 1}] * 3}
        ],
        "models": [{"name": n, "model": source, "rate": rates[n]} for n, source in sources.items()],
    }


@cache
def expected(name, tokens=12):
    model = AutoModelForCausalLM.from_pretrained(SOURCES[name], dtype=torch.float32)
    output = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
    )
    return output[0, len(PROMPT) :].tolist()


def post(server, name, prompt=PROMPT, tokens=12, **more):
    body = {"model": name, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"return_token_ids": True, **more}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=PATIENCE_S)


def answer(server, name, **options):
    response = post(server, name, **options)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def replicas(server, name):
    return server.get("/status", params={"model": name}).json()["replicas"]


def workers(server, name):
    return {w["card"]: w["pid"] for each in replicas(server, name) for w in each["workers"]}


@contextmanager
def clients(count, ask):
    """Keeps so many clients asking. Leaving raises if any request has failed."""
    done, answered = threading.Event(), []

    def keep_asking(client):
        while not done.is_set():
            answered.append(ask(f"{client}-{len(answered)}"))

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(keep_asking, client) for client in range(count)]
        try:
            yield answered
        finally:
            done.set()
    for each in running:
        each.result()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    arguments = [write_fleet(folder, fleet()), "--record-trace", folder / "trace.csv"]
    with ServeProcess(folder, *arguments) as started:
        started.folder = folder
        yield started.wait_until_ready()


def test_one_endpoint_serves_both_and_keeps_them_apart(server):
    """One test, so that one server starts however the tests are shared out."""
    answers_with_transformers_tokens(server)
    shows_each_model(server)
    takes_a_load_on_each(server)
    outlives_the_other_models_worker(server)
    moves_a_card_at_a_hang_up(server)


def answers_with_transformers_tokens(server):
    assert [each.id for each in server.client.models.list()] == ["small", "large"]
    assert expected("small") != expected("large")
    for name in SOURCES:
        assert answer(server, name) == expected(name)
        assert (server.folder / f"trace.{name}.csv").read_text().count("\n") == 2
    assert answer(server, "large", padding="x" * 200_000) == expected("large")
    assert [post(server, name).status_code for name in ("other", None, 7)] == [404, 400, 400]


def shows_each_model(server):
    families = list(text_string_to_metric_families(server.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)
    (tokens,) = (each for each in families if each.name == "mixfleet:generation_tokens")
    assert {s.labels["model_name"]: s.value for s in tokens.samples} == {"small": 12, "large": 24}
    assert [each["name"] for each in server.get("/status").json()["models"]] == ["small", "large"]
    assert server.get("/plan").json()["format"] == 2
    with chromium() as browser, opened(browser, f"{server.url}/", width=390) as page:
        page.wait_for_selector("#models", timeout=1000 * PATIENCE_S)
        assert page.locator("#models tbody th").all_inner_texts() == ["small", "large"]
        assert page.locator(".replica").count() == 3 and not scrolls_sideways(page)
        page.select_option("[name=model]", "large")
        page.fill("[name=prompt]", "Hello")
        page.fill("[name=tokens]", "3")
        with page.expect_request("**/v1/**") as sent:
            page.click("[name=send]")
        assert sent.value.post_data_json["model"] == "large"
        page.wait_for_selector("#outcome:not(:empty)", timeout=1000 * PATIENCE_S)
        # The page samples with no seed, so the answer may end before its limit.
        assert re.search(r"\b[123] tokens? in", page.inner_text("#outcome"))


def takes_a_load_on_each(server):
    done = mixfleet("bench", server.url, "--requests", 3, "--json")
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["models"]
    assert [(run["name"], run["requests"]) for run in runs] == [
        ("small", 3),
        ("large", 3),
    ]


def outlives_the_other_models_worker(server):
    before = workers(server, "small")
    with clients(2, lambda _: answer(server, "small")) as answered:
        (pid,) = workers(server, "large").values()
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: server.get("/health", params={"model": "large"}).status_code == 503)
        assert server.get("/health").status_code == 200
        wait_for(lambda: server.get("/health", params={"model": "large"}).is_success)
    assert answered and all(each == expected("small") for each in answered)
    assert workers(server, "small") == before
    assert answer(server, "large") == expected("large")


def moves_a_card_at_a_hang_up(server):
    before = workers(server, "small") | workers(server, "large")
    write_fleet(server.folder, fleet(small_rate=1, large_rate=20))
    with clients(1, lambda _: answer(server, "small")):
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "The new plan is in force" in server.log)
    after = workers(server, "small") | workers(server, "large")
    assert len(workers(server, "large")) == 2 and len(before.items() & after.items()) == 2
    assert answer(server, "large") == expected("large")


def test_a_shift_of_load_moves_a_card_and_loses_no_request(tmp_path):
    twins = fleet(sources=dict.fromkeys(SOURCES, SMOLLM), memory="1 GiB")  # quick to reload
    arguments = [write_fleet(tmp_path, twins), "--adapt", "--adapt-window", "5s"]
    with ServeProcess(tmp_path, *arguments) as server:
        server.wait_until_ready()
        assert [len(workers(server, name)) for name in SOURCES] == [2, 1]

        def ask(salt):
            return answer(server, "large", prompt=LONG_PROMPT, tokens=2, cache_salt=salt)

        with clients(6, ask) as answered:
            wait_for(lambda: "Adapting: the new plan is in force" in server.log)
        assert [len(workers(server, name)) for name in SOURCES] == [1, 2], server.log
        assert len({tuple(each) for each in answered}) == 1
        assert "A new plan would give" in server.log and "of reloading in" in server.log
        assert all(answer(server, name) == expected("small") for name in SOURCES)
