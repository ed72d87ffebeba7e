"""The endpoint as clients see it, over a scripted backend and SmolLM2's real tokenizer."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import (
    ScriptedBackend,
    openai_client,
    serve_in_thread,
    small_plan,
    smollm_tokenizer_folder,
    text_completions,
    wait_for,
)
from transformers import AutoTokenizer

from mixfleet.api.http.connection import MAX_BODY_BYTES
from mixfleet.api.http.openai.protocol import UNSUPPORTED, ChatRequest, CompletionRequest
from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError
from mixfleet.executor.types import GenerationError, SamplingParams, UnavailableError
from mixfleet.planner.plan.file import plan_to_json

pytestmark = [pytest.mark.slow, text_completions]

NAME, CONTEXT, VOCAB, EOS = "org/model", 128, 49152, 2
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {CHAT: {"model": NAME, "messages": HELLO}, TEXT: {"model": NAME, "prompt": "Hello"}}
ANSWER = "Crème brûlée 🍮\N{LINE SEPARATOR}is 美味しい."
HANG = ScriptedBackend.HANG


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(smollm_tokenizer_folder())


@pytest.fixture(scope="module")
def model():
    return ServedModel(NAME, Tokenizer(smollm_tokenizer_folder()), VOCAB, CONTEXT)


@pytest.fixture(scope="module")
def shared_backend():
    return ScriptedBackend()


@pytest.fixture(scope="module")
def url(shared_backend, model):
    with serve_in_thread(shared_backend, model) as url:
        yield url


@pytest.fixture(autouse=True)
def backend(shared_backend, reference):
    shared_backend.reset()
    shared_backend.script = [*reference.encode(ANSWER), EOS]
    yield shared_backend
    wait_for(lambda: shared_backend.open_streams == 0)


@pytest.fixture(scope="module")
def client(url):
    return openai_client(url)


@pytest.fixture(scope="module")
def web(url):
    with httpx.Client(base_url=url, timeout=None) as web:
        yield web


@pytest.fixture(scope="module")
def post(web):
    return lambda route, **fields: web.post(route, content=json.dumps(BODIES[route] | fields))


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    return error


def test_chat(client, backend, reference):
    reply = client.chat.completions.create(model=NAME, messages=HELLO)
    prompt = reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    (generation,), (choice,) = backend.generations, reply.choices
    assert (generation.prompt, generation.max_tokens) == (prompt, CONTEXT - len(prompt))
    assert (generation.sampling, generation.stop_token_ids) == (SamplingParams(), {EOS})
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", NAME, "stop")
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(backend.script),
        "total_tokens": len(prompt) + len(backend.script),
        "prompt_tokens_details": {"cached_tokens": 16},
    }


def test_a_chat_stream_sends_its_role_with_the_first_token(client, backend):
    chunks = list(client.chat.completions.create(model=NAME, messages=HELLO, stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(backend.script) - 1)
    assert deltas[0].content
    assert "".join(delta.content for delta in deltas) == ANSWER
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert {(c.id, c.object, c.usage) for c in chunks} == {
        (chunks[0].id, "chat.completion.chunk", None)
    }


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("continuous", [False, True])
def test_streamed_usage(post, route, continuous):
    options = {"include_usage": True, "continuous_usage_stats": continuous}
    *chunks, last = events(post(route, stream=True, stream_options=options, max_tokens=3))
    counts = [chunk["usage"] and chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == ([1, 2, 3] if continuous else [None] * 3)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert last["choices"] == []
    assert last["usage"] == post(route, max_tokens=3).json()["usage"]


def test_no_character_in_a_stream_can_be_taken_for_a_line_end(post):
    chunks = events(post(CHAT, stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "ids"),
    [
        ("Hello", [[19556]]),
        ([5, 6], [[5, 6]]),
        (["Hello", "Hello world"], [[19556], [19556, 905]]),
        ([[5, 6], [7], [8]], [[5, 6], [7], [8]]),
    ],
)
def test_prompt_forms(client, backend, reference, prompt, ids, stream):
    backend.script = reference.encode(" one two three" * 9)
    reply = client.completions.create(
        model=NAME, prompt=prompt, stream=stream, extra_body={"return_token_ids": True}
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    assert [generation.prompt for generation in backend.generations] == ids
    for index in range(len(ids)):
        own = [choice for choice in choices if choice.index == index]
        assert [token for choice in own for token in choice.token_ids] == backend.script[:16]
        assert "".join(choice.text for choice in own) == " one two three" * 5 + " one"
        assert own[-1].finish_reason == "length"
    if not stream:
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert reply.usage.completion_tokens == 16 * len(ids)


@pytest.mark.parametrize(
    ("fields", "attribute", "expected"),
    [
        (
            {"temperature": 0, "top_p": 0.5, "top_k": 40.0, "seed": -(2**70)},
            "sampling",
            SamplingParams(0, 0.5, 40, -(2**70)),
        ),
        ({"top_k": -1}, "sampling", SamplingParams()),
        ({"top_k": 10**30}, "sampling", SamplingParams()),
        ({"max_tokens": 9, "max_completion_tokens": 5}, "max_tokens", 5),
        ({"max_tokens": CONTEXT - 1}, "max_tokens", CONTEXT - 1),
        ({"prompt": [7] * (CONTEXT - 3)}, "max_tokens", 3),
        ({"stop_token_ids": [9]}, "stop_token_ids", {9, EOS}),
        ({"stop_token_ids": [9], "ignore_eos": True, "max_tokens": 1}, "stop_token_ids", {9}),
    ],
)
def test_options_reach_the_backend(post, backend, fields, attribute, expected):
    assert post(TEXT, **fields).status_code == 200
    assert getattr(backend.generations[0], attribute) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "tokens", "reason"),
    [
        ({"stop": "o thr"}, "one tw", 3, "stop"),
        ({"stop": ["four", "two"]}, "one ", 2, "stop"),
        ({"stop": "one"}, "", 1, "stop"),
        ({"stop": "two four"}, "one two three four", 5, "stop"),
        ({"stop": "four five"}, "one two three four", 5, "stop"),
        ({"stop": "two three", "max_tokens": 2}, "one two", 2, "length"),
        ({"stop": "two", "max_tokens": 2}, "one ", 2, "stop"),
        ({"stop_token_ids": [1296]}, "one two", 3, "stop"),
    ],
)
def test_stops(post, backend, reference, stream, fields, text, tokens, reason):
    backend.script = [*reference.encode("one two three four"), EOS]
    response = post(TEXT, stream=stream, return_token_ids=True, **fields)
    choices = [c["choices"][0] for c in (events(response) if stream else [response.json()])]
    assert "".join(choice["text"] for choice in choices) == text
    assert [token for choice in choices for token in choice["token_ids"]] == backend.script[:tokens]
    assert choices[-1]["finish_reason"] == reason


def test_content_parts_and_the_developer_role(post, backend, reference):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "user", "content": parts, "name": "Ada"},
    ]
    assert post(CHAT, messages=messages).status_code == 200
    assert reference.decode(backend.generations[0].prompt) == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>user\nOne\nTwo<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("route", BODIES)
def test_nulls_unknown_keys_and_neutral_values_change_nothing(post, backend, route):
    ours = "model max_tokens temperature top_p top_k seed stop stream stream_options ignore_eos"
    for fields in (
        {},
        dict.fromkeys([*UNSUPPORTED, *ours.split()]),
        {"user": "ada", "chat_id": 7, "metadata": {"a": [1]}, "stream_options": {"new": None}},
        {"n": 1, "presence_penalty": 0.0, "repetition_penalty": 1.0, "min_p": 0, "stop": []},
        {"logprobs": False, "tools": [], "logit_bias": {}, "response_format": {"type": "text"}},
    ):
        assert post(route, **fields).status_code == 200
        assert backend.generations[-1] == backend.generations[0]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("functions", [{"name": "f"}]),
        ("guided_regex", "a+"),
        ("best_of", 2),
        ("best_of", True),
        ("min_tokens", 5),
        ("echo", True),
    ],
)
def test_a_feature_that_we_lack_is_refused(post, param, value):
    for route in BODIES:
        error = error_of(post(route, **{param: value}), 400)
        assert (error["param"], error["code"]) == (param, "unsupported_parameter")


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def schema(**rules):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": rules}}


def user_says(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("route", "param", "value", "cause"),
    [
        (TEXT, "temperature", -1, "greater than or equal to 0"),
        (TEXT, "temperature", "0.5", "valid number"),
        (TEXT, "temperature", 10**400, "number"),
        (TEXT, "top_p", 0, "greater than 0"),
        (TEXT, "top_p", 1.5, "less than or equal to 1"),
        (TEXT, "top_k", -2, "greater than or equal to -1"),
        (TEXT, "max_tokens", 0, "greater than or equal to 1"),
        (TEXT, "max_tokens", True, "valid integer"),
        (TEXT, "max_tokens", CONTEXT, "128 tokens, but the prompt has 1 and max_tokens is 128"),
        (CHAT, "max_completion_tokens", 10**30, "maximum context length"),
        (TEXT, "seed", 1.5, "valid integer"),
        (TEXT, "stream", "yes", "valid boolean"),
        (TEXT, "stream_options", 1, "JSON object"),
        (TEXT, "model", 5, "valid string"),
        (TEXT, "stop", [""], "at least 1 character"),
        (TEXT, "stop", 5, "valid list"),
        (TEXT, "stop_token_ids", [VOCAB], "outside the vocabulary"),
        (TEXT, "prompt", None, "required"),
        (TEXT, "prompt", "", "empty"),
        (TEXT, "prompt", [], "empty"),
        (TEXT, "prompt", [[1], []], "empty"),
        (TEXT, "prompt", [1, "a"], "list of token ids"),
        (TEXT, "prompt", [True], "list of token ids"),
        (TEXT, "prompt", [1, -1], "id -1 is outside the vocabulary"),
        (TEXT, "prompt", [[1], [VOCAB]], "id 49152 is outside the vocabulary"),
        (TEXT, "prompt", [1] * CONTEXT, "the prompt has 128"),
        pytest.param(TEXT, "prompt", "a " * 10**6, "2000000 characters", id="huge"),
        (CHAT, "messages", [], "at least 1 item"),
        (CHAT, "messages", "Hello", "valid list"),
        (CHAT, "messages", ["Hello"], "JSON object"),
        (CHAT, "messages", [{"role": "king", "content": "a"}], "'user'"),
        (CHAT, "messages", [{"role": "tool"}], "needs content"),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [{}]}], "function: Field required"),
        (CHAT, "messages", user_says(None), "needs content"),
        (CHAT, "messages", user_says(5), "valid string"),
        (CHAT, "messages", user_says([{"type": "image_url"}]), "'image_url' are not supported"),
        (CHAT, "messages", user_says([{"type": "text", "text": 5}]), "each part"),
        (CHAT, "messages", user_says("a " * CONTEXT), "maximum context length"),
        (CHAT, "n", 0, "greater than or equal to 1"),
        (CHAT, "presence_penalty", 3, "less than or equal to 2"),
        (CHAT, "repetition_penalty", 0, "greater than or equal to 0.01"),
        (CHAT, "min_p", 2, "less than or equal to 1"),
        (CHAT, "logit_bias", {"the": 1}, "should be a token id"),
        (CHAT, "logit_bias", {str(VOCAB): 1}, "outside the vocabulary"),
        (CHAT, "logit_bias", {"5": 101}, "less than or equal to 100"),
        (CHAT, "top_logprobs", 2, "needs logprobs to be true"),
        (TEXT, "logprobs", 21, "less than or equal to 20"),
        (TEXT, "tools", [tool()], "not supported"),
        (CHAT, "tools", [tool(), tool()], "2 functions are called 'f'"),
        (CHAT, "tools", [tool(name="a b")], "pattern"),
        (CHAT, "tools", [tool(parameters={"type": "array"})], "JSON Schema of an object"),
        (CHAT, "tools", [tool(parameters={"not": {}}, strict=True)], "cannot be enforced"),
        (CHAT, "tool_choice", "required", "needs tools"),
        (CHAT, "tool_choice", tool(), "'f' is not among the tools"),
        (CHAT, "response_format", {"type": "json_schema"}, "needs a json_schema"),
        (CHAT, "response_format", schema(type="float"), "cannot be enforced"),
        (CHAT, "response_format", schema(type="integer", minimum=2, maximum=1), "Unsatisfiable"),
        (TEXT, "response_format", schema(**{"$ref": "#/$defs/lost"}), "cannot be enforced"),
        (TEXT, "response_format", schema(type="string", pattern="(?=a)"), "error: look-around"),
        (TEXT, "response_format", schema(oneOf=[{"type": "object"}, {}]), "Use anyOf"),
        (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}, "may not set"),
    ],
)
def test_a_bad_field_is_named(post, backend, route, param, value, cause):
    error = error_of(post(route, **{"stream": True, param: value}), 400)
    assert error["param"].partition(".")[0] == param
    assert cause in error["message"]
    assert not backend.generations


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "stop": "\\udc00"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "max_tokens": 1e999}',
        pytest.param(b'{"prompt": [' + b"9" * 5000 + b"]}", id="digits"),
        pytest.param(b"[" * 100_000, id="nested"),
    ],
)
def test_a_bad_body(web, body):
    assert error_of(web.post(TEXT, content=body), 400)["message"]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "messages"]), inner)
    ),
    max_leaves=6,
)
KEYS = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields, "n", "tools"})


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(list(BODIES)), st.sampled_from(KEYS), JSON_VALUES)
def test_no_value_makes_the_server_fail(post, route, key, value):
    response = post(route, **{"max_tokens": 2, key: value})
    assert response.status_code in (200, 400, 404)


@pytest.mark.parametrize(
    "messages",
    [user_says([{"type": "image_url"}]), [{"role": "assistant", "function_call": {"name": "f"}}]],
)
def test_a_message_that_needs_what_we_lack_has_the_code_for_it(post, messages):
    assert error_of(post(CHAT, messages=messages), 400)["code"] == "unsupported_parameter"


def test_a_huge_body(web):
    assert "MiB" in error_of(web.post(TEXT, content=b" " * (MAX_BODY_BYTES + 1)), 413)["message"]


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(NAME, CONTEXT)]
    assert client.models.retrieve(NAME).id == NAME
    for call in (
        lambda: client.models.retrieve("other"),
        lambda: client.completions.create(model="other", prompt="a"),
        lambda: client.chat.completions.create(model="other", messages=HELLO),
    ):
        with pytest.raises(openai.NotFoundError, match=NAME) as raised:
            call()
        assert raised.value.code == "model_not_found"


def test_unknown_routes_and_methods(web):
    message = error_of(web.post("/chat/completions"), 404)["message"]
    assert message.startswith("There is no route /chat/completions.")
    assert CHAT in message
    assert error_of(web.get(CHAT), 405)["message"] == "Method Not Allowed"


def test_plan_and_status(web):
    assert web.get("/plan").json() == json.loads(plan_to_json(small_plan()))
    (replica,) = web.get("/status").json()["replicas"]
    assert replica.keys() >= {"name", "state", "running", "waiting", "kv_tokens_in_use"}
    assert replica["workers"] == [{"card": "host/0", "pid": 1234, "log": None}]


@pytest.mark.parametrize(("state", "status"), [("ready", 200), ("loading", 503), ("failed", 503)])
def test_health(web, backend, state, status):
    backend.state = state
    assert web.get("/health").status_code == status


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "status"), [(UnavailableError, 503), (InputError, 400)])
def test_a_refusal_by_the_backend(post, backend, stream, kind, status):
    backend.refusal = kind("Not now.")
    assert error_of(post(CHAT, stream=stream), status)["message"] == "Not now."


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([GenerationError("A worker died.")], "A worker died"),
        ([KeyError("private")], "failed unexpectedly"),
        ([], "ended before it was finished"),
    ],
)
def test_a_failure_is_never_taken_for_a_success(url, backend, prompt, ending, message):
    backend.script = [100, 101, *ending]
    client = openai_client(url)
    stream = client.completions.create(model=NAME, prompt=prompt, stream=True)
    assert next(stream).choices[0].text
    with pytest.raises(openai.APIError, match=message):
        list(stream)
    with pytest.raises(openai.InternalServerError, match=message):
        client.completions.create(model=NAME, prompt=prompt)


def send_and_hold(url, **fields):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", TEXT, json.dumps(fields))
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [100, 101, HANG]], ids=["queued", "running"])
@pytest.mark.parametrize("prompts", [["a"], ["a", "b", "c"]])
def test_a_disconnect_closes_the_streams(url, backend, stream, script, prompts):
    backend.script = script
    connection = send_and_hold(url, prompt=prompts, stream=stream)
    wait_for(lambda: backend.open_streams == len(prompts))
    connection.close()
    wait_for(lambda: backend.open_streams == 0)


def test_a_client_that_never_leaves_does_not_hold_up_the_exit(backend, model):
    backend.script = [HANG]
    with serve_in_thread(backend, model) as url:
        connection = send_and_hold(url, prompt="a")
        wait_for(lambda: backend.open_streams == 1)
    assert backend.open_streams == 0
    with pytest.raises(ConnectionError):
        connection.getresponse()


def test_others_are_served_while_a_prompt_is_tokenized(post, model, monkeypatch):
    entered, release = threading.Event(), threading.Event()

    def encode(text, add_special_tokens):
        entered.set()
        release.wait()
        return [5]

    monkeypatch.setattr(model.tokenizer, "encode", encode)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(post, TEXT)
        entered.wait()
        assert post(TEXT, prompt=[5]).status_code == 200
        release.set()
        assert slow.result().status_code == 200


def test_the_key_guards_everything_but_health(backend, model):
    with serve_in_thread(backend, model, api_key="secret") as url, httpx.Client() as web:
        assert web.get(f"{url}/health").status_code == 200
        for path in (
            CHAT,
            TEXT,
            "/v1/models",
            "/plan",
            "/status",
            "/metrics",
            "/health/",
            "/other",
        ):
            for header in (b"", b"secret", b"Bearer secre", b"Basic secret", b"Bearer \xe9"):
                response = web.get(url + path, headers={"Authorization": header})
                assert error_of(response, 401)["code"] == "invalid_api_key"
        with pytest.raises(openai.AuthenticationError):
            openai_client(url, "wrong").models.list()
        assert openai_client(url, "secret").completions.create(model=NAME, prompt="a").choices
