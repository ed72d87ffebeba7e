"""Requests that go whole to vLLM, through one gateway in front of stand-ins for two models."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from http.client import HTTPConnection

import fake_vllm
import httpx
import openai
import pytest
from fake_vllm import CALL_ID, IMAGE_TOKENS, WEDGE
from markups import HELLO, TEMPLATES, WEATHER, save_tokenizer, served, tools
from prometheus_client.parser import text_string_to_metric_families
from scripted import ScriptedServer, anthropic_client
from serving import MIXFLEET, PATIENCE_S, ServeProcess, openai_client, prepare_chat, wait_for
from small_fleets import write_model
from vllm_plans import CPU, joint_plan, pin, vllm_plan
from vllm_servers import KEY, VllmServers, without_torch

from mixfleet.api.export.kubernetes.manifests import export_kubernetes
from mixfleet.api.export.scripts import export_scripts
from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.parsers import parsers_for
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.executor.deployment import Deployment
from mixfleet.executor.launch.local import LocalLauncher
from mixfleet.planner.plan.file import plan_to_json
from mixfleet.planner.workload.workload import Workload

pytestmark = pytest.mark.slow

# With the marks of Gemma 4, which only vLLM parses.
FOREIGN = (
    "{% for m in messages %}<|turn>{{ m.role }}"
    "{% if m.reasoning_content %}<|channel>thought {{ m.reasoning_content }}<channel|>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<|tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model{% endif %}"
)
TENANTS = ("first-tenant", "second-tenant")
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def write_checkpoint(folder, template):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 512}
    source = write_model(folder, **sizes)
    save_tokenizer(folder, template)
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    (folder / "model.safetensors").touch()
    return source


def plan_of(source, *pins):
    return replace(vllm_plan(source, {"a": [CPU] * 4}, *pins), workload=Workload(32, 8))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """We parse none of the answers of `gemma`, and those of `qwen`, which has prefill split off."""
    folder = tmp_path_factory.mktemp("forwarding")
    gemma = write_checkpoint(folder / "gemma", FOREIGN)
    qwen = write_checkpoint(folder / "qwen", TEMPLATES["qwen3"])
    plan = joint_plan(
        gemma=plan_of(gemma, pin(("a/0", 6), limits={"max_context": 512}), pin(("a/1", 6))),
        qwen=plan_of(qwen, pin(("a/2", 6), role="prefill"), pin(("a/3", 6), role="decode")),
    )
    prefill, decode = plan.models[1].replicas
    split = replace(
        plan.models[1], replicas=(replace(prefill, hands_off_to=(decode.name,)), decode)
    )
    plan = replace(plan, models=(plan.models[0], split))
    (path := folder / "plan.json").write_text(plan_to_json(plan))
    with VllmServers(plan, folder) as servers:
        for name in servers.urls:
            flags = ["--runner", "pooling"] if name.startswith("qwen") else []
            servers.start(name, *flags, FAKE_VLLM_HANGS_AT="end")
        routes = {"replicas": [{"name": name, "url": url} for name, url in servers.urls.items()]}
        (folder / "routes.json").write_text(json.dumps(routes))
        flags = [path, "--routes", folder / "routes.json", "--max-queue", "2"]
        flags += [f"--api-key={key}" for key in TENANTS]
        env = {"VLLM_API_KEY": KEY} | without_torch(folder)
        with ServeProcess(folder, *flags, env=env, program=(MIXFLEET, "gateway")) as gateway:
            yield Fleet(gateway.wait_until_ready().url, servers)
        assert "Traceback" not in gateway.log


class Fleet:
    def __init__(self, url, servers):
        self.servers, headers = servers, {"x-api-key": TENANTS[0]}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S)
        self.openai = openai_client(url, TENANTS[0])
        self.anthropic = anthropic_client(url, TENANTS[0])

    def post(self, route="/v1/chat/completions", key=TENANTS[0], **fields):
        body = {"model": "gemma", "messages": HELLO} | fields
        return self.http.post(route, json=body, headers={"x-api-key": key})

    @property
    def sent(self):
        return fake_vllm.last_body(self.servers.environment)

    def status(self, model="gemma"):
        return self.http.get("/status", params={"model": model}).json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        wanted = (f"mixfleet:{name}", {"model_name": "gemma", **labels})
        (value,) = (s.value for f in families for s in f.samples if (s.name, s.labels) == wanted)
        return value

    def all_ready(self):
        replicas = [each for model in ("gemma", "qwen") for each in self.status(model)["replicas"]]
        return all(each["state"] == "ready" for each in replicas)


@pytest.fixture(autouse=True)
def ready(request):
    if "fleet" in request.fixturenames:
        wait_for(request.getfixturevalue("fleet").all_ready)


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@both_ways
def test_a_chat_gets_the_calls_that_vllm_parsed(fleet, stream):
    def chat(messages):
        fields = {"model": "gemma", "messages": messages, "tools": tools()}
        if not stream:
            return fleet.openai.chat.completions.create(**fields)
        with fleet.openai.chat.completions.stream(**fields) as events:
            return events.until_done().current_completion_snapshot

    (choice,) = (reply := chat(HELLO)).choices
    (call,) = choice.message.tool_calls
    assert (reply.model, choice.finish_reason) == ("gemma", "tool_calls")
    assert (choice.message.reasoning_content, call.id) == ("Hm.", CALL_ID)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Köln"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "It rains."}
    (choice,) = chat([*HELLO, choice.message.to_dict(), result]).choices
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")
    function = {"name": "weather", "arguments": '{"city": "Köln"}'}
    calls = [{"id": CALL_ID, "type": "function", "function": function}]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    assert (fleet.sent["messages"], fleet.sent["tools"]) == ([*HELLO, answer, result], tools())


def test_the_agents_apis_get_them_too(fleet):
    offered = [{"name": "weather", "input_schema": WEATHER}]
    fields = {"model": "gemma", "messages": HELLO, "tools": offered, "max_tokens": 32000}
    with fleet.anthropic.messages.stream(**fields) as events:
        thought, call = (reply := events.get_final_message()).content
    assert (thought.thinking, call.id, call.input) == ("Hm.", CALL_ID, {"city": "Köln"})
    assert (reply.stop_reason, reply.usage.input_tokens) == ("tool_use", 1)

    later = {"role": "system", "content": "The date."}
    fleet.post("/v1/messages", system="Be good.", messages=[*HELLO, later]).raise_for_status()
    assert [each["role"] for each in fleet.sent["messages"]] == ["system", "user", "user"]

    offered = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    _, call = fleet.openai.responses.create(model="gemma", input="Hello", tools=offered).output
    assert (call.call_id, call.arguments) == (CALL_ID, '{"city": "Köln"}')


def test_a_chat_that_we_parse_still_goes_as_tokens(fleet):
    for route in ("/v1/messages", "/v1/responses"):
        limits = {"max_tokens": 2, "max_output_tokens": 2}
        reply = fleet.post(route, model="qwen", input="Hello", **limits).json()
        assert (reply["model"], reply["usage"]["output_tokens"]) == ("qwen", 2)
        assert "messages" not in fleet.sent
    tokens = fleet.post("/tokenize", model="qwen").json()["tokens"]
    assert tokens == fleet.sent["prompt"]


def test_choices_have_their_own_seeds_and_logprobs(fleet):
    reply = fleet.post(n=1, seed=7, logprobs=True, top_logprobs=2, max_tokens=1).json()
    (scored,) = reply["choices"][0]["logprobs"]["content"]
    assert (scored["logprob"], len(scored["top_logprobs"])) == (-9, 2)
    assert (reply["choices"][0]["finish_reason"], fleet.sent["seed"]) == ("length", 7)
    reply = fleet.post(n=2).json()
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["Hello"] * 2
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (1, 4)


def test_vllm_gets_the_tenants_salt_and_nothing_that_steers_it(fleet):
    steering = {"kv_transfer_params": {"remote_host": "a"}, "priority": -9, "request_id": "r"}
    salts = []
    for key, own in ((TENANTS[0], None), (TENANTS[1], None), (TENANTS[1], "own")):
        messages = said(PICTURE | {"uuid": "anothers"})
        fleet.post(key=key, messages=messages, cache_salt=own, **steering).raise_for_status()
        assert not steering.keys() & fleet.sent.keys()
        assert (fleet.sent["messages"], fleet.sent["temperature"]) == (said(PICTURE), 0.5)
        salts.append(fleet.sent["cache_salt"])
    fleet.post("/v1/completions", prompt="a", max_tokens=1).raise_for_status()
    assert len({*salts, "own"}) == 4 and fleet.sent["cache_salt"] == salts[0]
    assert fleet.post(key=KEY).status_code == 401
    remote = said({"type": "image_url", "image_url": {"url": fleet.servers.urls["gemma.r0"]}})
    assert "not fetched" in fleet.post(messages=remote).json()["error"]["message"]


def test_an_image_in_a_tool_result_is_prefilled_and_handed_off(fleet):
    image = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    content = [{"type": "image", "source": image}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    before = fleet.status("qwen")["replicas"][0]["hand_offs"]
    reply = fleet.post("/v1/messages", model="qwen", messages=said(result)).json()
    assert reply["content"][-1]["text"] == "A picture."
    assert fleet.sent["messages"][1:] == said(PICTURE) and fleet.sent["kv_transfer_params"]
    assert fleet.status("qwen")["replicas"][0]["hand_offs"] == before + 1


def test_metrics_count_vllms_tokens_and_not_our_estimate(fleet):
    names = ("prompt_tokens_total", "prompt_tokens_cached_total", "generation_tokens_total")
    names += ("time_to_first_token_seconds_count",)
    before = [*map(fleet.metric, names)]
    for salt in "abcd":  # they take turns, and those that the small replica refuses move on
        usage = fleet.post(messages=said(PICTURE), cache_salt=salt).json()["usage"]
    prompt = IMAGE_TOKENS + 1
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt, 3)
    gains = [fleet.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert gains == [4 * prompt, 4 * (prompt // 16 * 16), 4 * 3, 4]


@both_ways
def test_vllms_refusal_is_the_status(fleet, stream):
    errors = fleet.metric("request_success_total", finished_reason="error")
    response = fleet.post(messages=said(PICTURE, PICTURE), stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "1024 tokens" in error["message"]
    assert fleet.metric("request_success_total", finished_reason="error") == errors + 1


def test_embeddings_come_from_a_model_that_has_them_and_harm_no_other(fleet):
    reply = fleet.openai.embeddings.create(
        model="qwen", input=["a", "abc"], encoding_format="float"
    )
    assert [each.embedding for each in reply.data] == [[1], [3]]
    assert (reply.model, reply.usage.prompt_tokens) == ("qwen", 4)
    assert fleet.sent["cache_salt"]
    with pytest.raises(openai.BadRequestError, match="does not serve /v1/embeddings"):
        fleet.openai.embeddings.create(model="gemma", input="a")
    assert fleet.all_ready()


def test_the_queue_bounds_them_and_a_client_that_leaves_frees_its_place(fleet):
    def wedge():
        for name in ("gemma.r0", "gemma.r1"):
            fleet.servers.send_signal(name, WEDGE)

    aborts = fleet.metric("request_success_total", finished_reason="abort")
    wedge()
    with ThreadPoolExecutor() as pool:
        try:
            with closing(HTTPConnection(fleet.http.base_url.netloc.decode())) as leaving:
                body = json.dumps({"model": "gemma", "messages": HELLO, "stream": True})
                leaving.request("POST", "/v1/chat/completions", body, {"x-api-key": TENANTS[0]})
                wait_for(lambda: any(each["running"] for each in fleet.status()["replicas"]))
            wait_for(lambda: not fleet.status()["queue"]["waiting"])
            waiting = [pool.submit(fleet.post, stream=stream) for stream in (False, True)]
            wait_for(lambda: fleet.status()["queue"]["waiting"] == 2)
            assert fleet.post().status_code == 503
        finally:
            wedge()
    assert [each.result().status_code for each in waiting] == [200, 200]
    assert fleet.metric("request_success_total", finished_reason="abort") == aborts + 1
    wait_for(lambda: not any(each["running"] for each in fleet.status()["replicas"]))


def test_a_request_starts_over_elsewhere_unless_its_client_has_seen_a_part(fleet):
    text = "It hangs before the end"
    messages = [{"role": "user", "content": text}]
    with ThreadPoolExecutor() as pool:
        fleet.servers.kill("gemma.r0")  # so that all go to the other
        wait_for(lambda: fleet.status()["replicas"][0]["state"] != "ready")
        counted = fleet.metric("time_to_first_token_seconds_count")
        chat = pool.submit(fleet.post, messages=messages)
        blocks = pool.submit(fleet.post, "/v1/messages", messages=messages)
        wait_for(lambda: fleet.metric("time_to_first_token_seconds_count") == counted + 2)
        streamed = pool.submit(fleet.post, messages=messages, stream=True)
        wait_for(lambda: fleet.metric("time_to_first_token_seconds_count") == counted + 3)
        fleet.servers.send_signal("gemma.r1", WEDGE)
        unbegun = pool.submit(fleet.post, stream=True)
        wait_for(lambda: fleet.status()["queue"]["waiting"] and fleet.sent["messages"] == HELLO)
        fleet.servers.kill("gemma.r1")
        for name in ("gemma.r0", "gemma.r1"):
            fleet.servers.start(name)
    assert chat.result().json()["choices"][0]["message"]["content"] == text
    assert chat.result().json()["usage"]["completion_tokens"] == 6
    assert [block.get("text") for block in blocks.result().json()["content"]] == [None, text]
    assert "lost its replica in mid-answer" in streamed.result().text
    assert '"content":"Hello"' in unbegun.result().text and "error" not in unbegun.result().text


def test_the_native_engine_refuses_what_it_would_garble(tmp_path):
    write_checkpoint(tmp_path, FOREIGN)
    with ExitStack() as stack:
        server = ScriptedServer(ServedModel("gemma", Tokenizer(tmp_path), 512, 512), stack)
        for route in ("chat/completions", "messages", "responses", "embeddings"):
            response = server.http.post(f"/v1/{route}", json={"messages": HELLO, "input": "a"})
            assert response.status_code == 400
            assert "--engine vllm" in response.json()["error"]["message"]
        assert not server.backend.generations
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_an_answer_in_a_format_has_no_reasoning_before_it():
    fields = {"messages": said(PICTURE), "response_format": {"type": "json_object"}}
    (forwarded,) = prepare_chat(replace(served("qwen3"), forwards=True), **fields).generations
    assert json.loads(bytes(forwarded.fields["chat_template_kwargs"]))["enable_thinking"] is False
    with pytest.raises(RequestError, match="always reasons first"):
        prepare_chat(replace(served("glm-4.7"), forwards=True), **fields)


def test_servers_start_with_their_parsers_and_still_obey_our_grammars(tmp_path, monkeypatch):
    environment = fake_vllm.install(tmp_path) | {"MIXFLEET_LOG_DIR": str(tmp_path / "logs")}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    plan = plan_of(write_checkpoint(tmp_path / "gemma", FOREIGN), pin(("a/0", 6)))

    async def start():
        (deployment := Deployment(plan, LocalLauncher())).use_parsers(parsers_for)
        async with deployment:
            return fake_vllm.records(environment)

    (flags,) = asyncio.run(start())
    assert (flags["tool_call_parser"], flags["reasoning_parser"]) == ("gemma4", "gemma4")
    assert flags["structured_outputs_config"] == {"backend": "auto", "enable_in_reasoning": True}
    for export in (
        export_scripts(plan, None, None),
        export_kubernetes(plan, "x", None, ["cpu=vllm"]),
    ):
        text = "".join(export.files.values())
        assert all(word in text for word in ("--enable-auto-tool-choice", "gemma4"))
