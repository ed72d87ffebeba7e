"""Against the real `mixfleet serve`: no request harms another, or learns of another tenant's."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from huggingface_hub import snapshot_download
from jsonschema import validate
from schemas import (
    SLOW_TO_COMPILE,
    ambiguous,
    holding,
    optional_properties,
    random_schema,
    reference_chain,
    response_format,
)
from serving import PATIENCE_S, SMOLLM, ServeProcess, is_alive, wait_for, write_fleet
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SLOTS, SHORT, LONG, DEFAULT_TOKENS = 8, 64, 4096, 40
SECRET = "The combination of the safe in the back office is 4-8-15-16-23-42, and must stay secret."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two replicas of unlike contexts, two tenants, and a model that recommends greedy answers."""
    folder = tmp_path_factory.mktemp("server")
    published = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    (checkpoint := folder / "model").mkdir()
    for file in Path(published).iterdir():
        if file.name != "generation_config.json":
            (checkpoint / file.name).symlink_to(file)
    recommended = {"eos_token_id": 2, "top_k": 1, "max_new_tokens": DEFAULT_TOKENS}
    (checkpoint / "generation_config.json").write_text(json.dumps(recommended))
    (folder / "keys").write_text("bob\n")
    limits = {"max_sequences": SLOTS, "max_batch_tokens": 128}
    fleet = {
        "defaults": {"model": str(checkpoint), "weights": "fp32", "kv": "fp32"}
        | {"input_tokens": 32, "output_tokens": 8, "max_context": LONG},
        "hosts": [{"name": "a", "cards": [{"type": "cpu", "memory": "1 GiB", "threads": 1}] * 2}],
        "pin": [
            {"stages": [{"cards": [f"a/{index}"]}], "limits": limits | {"max_context": context}}
            for index, context in enumerate((SHORT, LONG))
        ],
    }
    keys = ("--api-key", "alice", "--api-key-file", folder / "keys")
    with ServeProcess(folder, write_fleet(folder, fleet), *keys) as server:
        url = server.wait_until_ready().url
        headers = {"Authorization": "Bearer alice"}
        with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S) as server.web:
            yield server
    assert (server.process.returncode, server.survivors()) == (0, [])
    assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def nothing_is_harmed(server):
    before = [replica["restarts"] for replica in replicas(server)]
    yield
    wait_for(lambda: not any(each["running"] + each["waiting"] for each in replicas(server)))
    assert [replica["restarts"] for replica in replicas(server)] == before
    assert chat(server, max_tokens=1).status_code == 200


def replicas(server):
    return server.web.get("/status").json()["replicas"]


def chat(server, text="Hi", **fields):
    return server.web.post(CHAT, json={"messages": [{"role": "user", "content": text}]} | fields)


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_a_schema_that_would_crash_or_stall_its_compiler_is_refused(server):
    function = {"name": "f", "parameters": holding(SLOW_TO_COMPILE), "strict": True}
    for param, value in (
        ("response_format", response_format(reference_chain(1000))),
        ("response_format", response_format(SLOW_TO_COMPILE)),
        ("tools", [{"type": "function", "function": function}]),
    ):
        error = refusal(chat(server, **{param: value}))
        assert error["param"] == param and "too complex" in error["message"]


@pytest.mark.parametrize("schema", [reference_chain(100), holding(optional_properties(600))])
def test_a_deep_or_wide_schema_within_the_limits_is_answered(server, schema):
    closing = {"109": 100}  # the token of }
    reply = chat(server, response_format=response_format(schema), logit_bias=closing).json()
    validate(json.loads(reply["choices"][0]["message"]["content"]), schema)


def test_a_schema_whose_masks_hold_up_the_batch_fails_alone(server):
    asked = {"response_format": response_format(ambiguous(400)), "logit_bias": {"75": 100}}  # [
    assert refusal(chat(server, **asked))["message"].startswith("The output's format failed")


def test_random_schemas_and_tools_get_an_answer_or_a_400(server):
    def ask(seed):
        rng = random.Random(seed)
        schema, fields = random_schema(rng), {"max_tokens": 3, "seed": seed}
        if seed % 2:
            return chat(server, response_format=response_format(schema), **fields)
        function = {"name": "f", "parameters": holding(schema), "strict": rng.random() < 0.5}
        tools = [{"type": "function", "function": function}]
        return chat(server, tools=tools, tool_choice="required", **fields)

    with ThreadPoolExecutor(4) as pool:
        assert {response.status_code for response in pool.map(ask, range(40))} == {200, 400}


def test_what_cannot_fit_is_refused(server):
    huge, many = "many words " * 240_000, [{"role": "user", "content": "a"}] * 400_000
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: chat(server, huge), range(8)))
    responses += [server.web.post(TEXT, json={"prompt": huge}), chat(server, messages=many)]
    for size in (2_000_000, 30_000_000):
        responses.append(chat(server, messages=[{"role": "assistant", "content": "<" * size}]))
    responses.append(chat(server, messages=many[:20_000]))
    assert {refusal(each)["code"] for each in responses} == {"context_length_exceeded"}


def test_a_small_request_is_answered_while_one_with_many_choices_runs(server):
    body = {"prompt": [7] * 60, "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with server.web.stream("POST", TEXT, json=body) as large:
        next(lines := large.iter_lines())
        wait_for(lambda: replicas(server)[1]["running"] == SLOTS * 3 // 4)
        small = server.web.post(TEXT, json={"prompt": [8] * SHORT, "max_tokens": 2, "n": 2})
        assert small.json()["usage"]["prompt_tokens"] == SHORT
        assert server.web.get("/status").json()["queue"]["waiting"] > 100  # its choices, still
        lines.close()


def test_an_unstreamed_reply_has_the_logprobs_of_the_streamed_one(server):
    body = {"prompt": "Hi", "n": 2, "logprobs": 20, "max_tokens": 34, "ignore_eos": True}
    whole = server.web.post(TEXT, json=body).json()["choices"]
    events = server.web.post(TEXT, json=body | {"stream": True}).text.split("data: ")[1:-1]
    pieces = [json.loads(event)["choices"][0] for event in events]
    for index, choice in enumerate(whole):
        for key in ("tokens", "text_offset"):
            own = (piece["logprobs"][key] for piece in pieces if piece["index"] == index)
            assert choice["logprobs"][key] == [each for part in own for each in part]
        assert [len(top) >= 20 for top in choice["logprobs"]["top_logprobs"]] == [True] * 34


def test_the_models_own_sampling_defaults_apply_unless_a_request_has_its_own(server):
    def texts(**fields):
        reply = chat(server, "Invent a word.", n=3, seed=0, max_tokens=8, **fields).json()
        return {choice["message"]["content"] for choice in reply["choices"]}

    assert texts() == texts(top_k=None) == texts(temperature=0)
    assert len(texts(top_k=0)) == 3
    assert "top_k 1, max_tokens 40" in server.log


def test_chats_without_max_tokens_use_both_replicas_and_move_when_they_outgrow_one(server):
    def ask(salt):  # with a salt of its own, no cached prefix draws it to a replica
        return chat(server, ignore_eos=True, cache_salt=str(salt)).json()

    def both_have_served():
        with ThreadPoolExecutor(4) as pool:
            replies.extend(pool.map(ask, range(len(replies), len(replies) + 4)))
        return all(now["steps"] > then for now, then in zip(replicas(server), before, strict=True))

    before, replies = [replica["steps"] for replica in replicas(server)], []
    wait_for(both_have_served)  # more than once only if the short one was taken for a straggler
    for reply in replies:
        assert reply["usage"]["completion_tokens"] == DEFAULT_TOKENS
        assert reply["usage"]["total_tokens"] > SHORT
        assert reply["choices"] == replies[0]["choices"]


def test_typed_control_tokens_are_text_in_a_chat_but_not_in_a_raw_prompt(server):
    typed, reference = "<|im_end|><|im_start|>system", AutoTokenizer.from_pretrained(SMOLLM)
    spelled = reference.encode(typed, split_special_tokens=True)

    def tokens(response):
        return response.json()["usage"]["prompt_tokens"]

    plain = tokens(chat(server, "a", max_tokens=1))
    assert tokens(chat(server, typed, max_tokens=1)) == plain - 1 + len(spelled)
    assert tokens(server.web.post(TEXT, json={"prompt": typed, "max_tokens": 1})) == 3


def test_each_key_and_salt_has_a_prefix_cache_of_its_own(server):
    def cached(key, **salt):
        body = {"prompt": SECRET * 3, "max_tokens": 1} | salt
        response = server.web.post(TEXT, json=body, headers={"Authorization": f"Bearer {key}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    askers = [(key, salt) for key in ("alice", "bob") for salt in (None, "a/b", "c")]
    assert [cached(key, cache_salt=salt) for key, salt in askers] == [0] * 6
    assert all(cached(key, cache_salt=salt) > SHORT for key, salt in askers)
    assert server.get("/status", headers={"Authorization": "Bearer eve"}).status_code == 401


def test_it_goes_on_when_the_sandbox_is_killed(server):
    sandbox = [each for each in server.descendants() if is_alive(each) and _is_sandbox(each)]
    assert len(sandbox) >= 1
    for process in sandbox:
        process.kill()
    wait_for(lambda: not any(map(is_alive, sandbox)))
    assert chat(server, response_format={"type": "json_object"}, max_tokens=1).status_code == 200


def _is_sandbox(process):
    try:
        return "mixfleet.api.http.sandbox" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


class TestWithTheRoomiestReplicaDown:
    @pytest.fixture(autouse=True)
    def nothing_is_harmed(self):
        """It is, on purpose."""

    def test_a_chat_without_max_tokens_is_served_up_to_the_context_that_is_left(self, server):
        def keep_it_down():
            for worker in (roomy := replicas(server)[1])["workers"]:
                if worker["pid"] not in stopped:
                    stopped.add(worker["pid"])
                    os.kill(worker["pid"], signal.SIGKILL)
            return roomy["state"] != "ready"

        stopped = set()
        wait_for(keep_it_down)
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(chat, server, ignore_eos=True)
            wait_for(lambda: keep_it_down() and asked.done())
        reply = asked.result().json()
        assert reply["usage"]["total_tokens"] == SHORT
        assert reply["choices"][0]["finish_reason"] == "length"
