"""Anthropic's Messages API, as its SDK reads it."""

import json

import anthropic
import httpx
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from markups import HELLO, TEMPLATES, WEATHER, save_tokenizer
from pydantic import BaseModel, TypeAdapter
from scripted import KEY, anthropic_client

from mixfleet.api.http.agents.conversation import accepted_effort
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.executor.types import GenerationError, UnavailableError

pytestmark = pytest.mark.slow

TOOLS = [
    {"name": "weather", "description": "Looks.", "input_schema": WEATHER},
    {"name": "weather.now", "input_schema": {"type": "object"}},
]
CALLS = [("weather", {"city": '007 "Köln"', "days": 3}), ("weather.now", {})]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(server, stream=False, **fields):
    """A stream is put together by the SDK."""
    fields = {"model": server.name, "messages": HELLO, "max_tokens": 1000} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def post(server, route="/v1/messages", **fields):
    return server.http.post(route, json={"messages": HELLO, "max_tokens": 1000} | fields)


def text(words):
    return {"type": "text", "text": words}


def test_the_list_of_models_has_the_fields_that_the_sdk_reads(serve):
    server = serve("qwen3")
    (model,) = server.anthropic.models.list()
    assert (model.type, model.display_name) == ("model", server.name)
    assert model.created_at.timestamp() == model.created
    assert model.max_input_tokens == model.max_model_len > 0


@both_ways
@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "glm-4.7"])
def test_calls_go_to_the_client_and_back_into_the_prompt(serve, family, stream):
    server = serve(family)
    written = server.says("They ask.", "I will look.", CALLS)
    reply = ask(server.will_write(written, server.says("So.", "It rains.")), stream, tools=TOOLS)
    *thoughts, said, first, second = reply.content
    assert [b.thinking for b in thoughts if b.signature] == ["They ask."] * ("coder" not in family)
    assert (said.text, reply.stop_reason) == ("I will look.", "tool_use")
    assert [(b.name, b.input) for b in (first, second)] == CALLS

    results = [  # in the order in which the tools finished
        {"type": "tool_result", "tool_use_id": second.id, "content": "Now", "is_error": True},
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain")]},
    ]
    history = [
        *HELLO,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [*results, text("Well?")]},
    ]
    reply = ask(server, stream, messages=history, tools=TOOLS)
    assert (reply.content[-1].text, reply.stop_reason) == ("It rains.", "end_turn")
    assert f"{written}<|tool|>Rain<|tool|>Error:\nNow<|user|>Well?" in server.prompt


def test_documents_and_events_fit_the_sdks_types(server):
    server.will_write(server.says("Hm.", "Yes.", CALLS))
    Message.model_validate(post(server, tools=TOOLS).json())
    kinds = []
    for frame in post(server, tools=TOOLS, stream=True).text.split("\n\n")[:-1]:
        name, data = frame.split("\n")
        event = TypeAdapter(RawMessageStreamEvent).validate_json(data.removeprefix("data: "))
        assert name == f"event: {event.type}"
        if kinds[-1:] != [kind := (event.type, getattr(event, "index", None))]:
            kinds.append(kind)
    blocks = [(f"content_block_{s}", i) for i in range(4) for s in ("start", "delta", "stop")]
    ends = [(f"message_{stage}", None) for stage in ("start", "delta", "stop")]
    assert kinds == [ends[0], *blocks, *ends[1:]]


@both_ways
def test_cached_tokens_are_not_among_the_input_tokens(server, stream):
    usage = ask(server, stream, system="Be brief. " * 9).usage
    prompt = len(server.generation.prompt)
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (prompt // 16 * 16, prompt % 16)
    assert usage.output_tokens == len(server.ids("Fine.")) + 1


@both_ways
def test_the_stop_sequence_that_ended_it_is_named(server, stream):
    reply = ask(server.will_write("one two three"), stream, stop_sequences=["three", "tw", "four"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "tw")
    assert reply.content[0].text.strip() == "one"
    reply = ask(server, stream, stop_sequences=["four"])
    assert (reply.stop_reason, reply.stop_sequence) == ("end_turn", None)


@both_ways
def test_a_stop_sequence_leaves_the_thinking_alone(server, stream):
    server.will_write(server.says("End with STOP.", "One STOP two"))
    reply = ask(server, stream, stop_sequences=["STOP", "\n"])
    assert (reply.content[0].thinking, reply.content[1].text) == ("End with STOP.", "One ")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "STOP")


@both_ways
def test_a_call_that_is_cut_short_is_not_passed_off_as_whole(server, stream):
    written = server.says(calls=CALLS[:1])
    begun = written.partition("days")[0]
    for output, most in ((written, len(server.ids(begun))), (begun, 1000)):
        reply = ask(server.will_write(output), stream, tools=TOOLS, max_tokens=most)
        assert (reply.stop_reason, list(reply.content[0].input)) == ("max_tokens", ["invalid_json"])
    reply = ask(server.will_write(written + begun), stream, tools=TOOLS)
    assert reply.stop_reason == "tool_use"
    assert [list(block.input) for block in reply.content] == [["city", "days"], ["invalid_json"]]


@pytest.mark.parametrize("eager", [False, True])
def test_a_tools_input_comes_in_parts_only_if_it_asks(server, eager):
    server.will_write(server.says(calls=CALLS[:1]))
    tools = [TOOLS[0] | {"eager_input_streaming": eager}]
    lines = post(server, tools=tools, stream=True).text.splitlines()
    deltas = [json.loads(line[6:])["delta"] for line in lines if "partial_json" in line]
    parts = [delta["partial_json"] for delta in deltas if delta["partial_json"]]
    assert (json.loads("".join(parts)), len(parts) > 1) == (CALLS[0][1], eager)


def test_a_request_of_claude_code_is_served(server):
    """With the fields and blocks that version 2.1 sends."""
    cached = {"cache_control": {"type": "ephemeral"}}
    fields = {
        "system": [text("x-anthropic-billing-header: cc_version=2.1;"), text("Be good.") | cached],
        "messages": [
            {"role": "user", "content": [text("A reminder."), text("Hello")]},
            {"role": "system", "content": [text("The date.") | cached]},
        ],
        "tools": [TOOLS[0], TOOLS[1] | {"defer_loading": True}],
        "metadata": {"user_id": "{}"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    assert post(server, "/v1/messages?beta=true", **fields).json()["content"] == [text("Fine.")]
    turns = "<|system|>Be good.<|user|>A reminder.\nHello<|system|>The date.<|assistant|>"
    assert server.prompt.endswith(f"}}{turns}")
    assert "weather.now" not in server.prompt
    assert len(server.generation.prompt) + server.generation.max_tokens == server.model.max_context


def test_tools_come_and_go_as_blocks_say(server):
    def offered(*messages):
        tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
        post(server, tools=tools, messages=[*HELLO, *messages]).raise_for_status()
        return [name for name in ("weather", "weather.now", "new") if f'"{name}"' in server.prompt]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    found = [{"type": "tool_reference", "tool_name": "weather.now"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    assert offered({"role": "user", "content": [result]}) == ["weather", "weather.now"]
    assert offered(
        change("tool_addition", type="tool_reference", name="weather.now"),
        change("tool_removal", type="tool_reference", name="weather"),
        change("tool_addition", type="tool_definition", definition=TOOLS[1] | {"name": "new"}),
    ) == ["weather.now", "new"]


def test_thinking_can_be_switched_off(server):
    ask(server, thinking={"type": "disabled"})
    assert server.prompt.endswith("</think>\n\n")
    ask(server, thinking={"type": "enabled", "budget_tokens": 1024})
    assert server.prompt.endswith("<|assistant|>")


def test_a_template_that_has_efforts_gets_the_nearest(tmp_path):
    save_tokenizer(
        tmp_path, TEMPLATES["glm-4.7"].replace("{% for m", "{{ reasoning_effort }}{% for m")
    )
    tokenizer = Tokenizer(tmp_path)
    asked = [accepted_effort(each, tokenizer) for each in (None, "none", "medium", "max")]
    given = [tokenizer.effort_variables(each).get("reasoning_effort") for each in asked]
    assert given == [None, "low", "medium", "high"]


@pytest.mark.parametrize("family", TEMPLATES)
def test_no_effort_is_refused(serve, family):
    for fields in ({"thinking": {"type": "disabled"}}, {"output_config": {"effort": "max"}}):
        assert post(serve(family).will_write("Fine."), **fields).status_code == 200


def test_choices_and_formats_make_the_grammars_that_they_do_in_a_chat(server):
    def grammar(route, **fields):
        post(server, route, **fields).raise_for_status()
        return server.generation.sampling.logits_options.grammar

    functions = [{"name": t["name"], "parameters": t["input_schema"]} for t in TOOLS]
    tools = [{"type": "function", "function": function} for function in functions]
    for theirs, ours in [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "tool", "name": "weather"}, {"tool_choice": tools[0]}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
    ]:
        expected = grammar("/v1/chat/completions", tools=tools, **ours)
        assert grammar("/v1/messages", tools=TOOLS, tool_choice=theirs) == expected


def test_the_sdk_parses_structured_output(server):
    class Capital(BaseModel):
        city: str

    reply = server.will_write('{"city": "Paris"}').anthropic.messages.parse(
        model=server.name, messages=HELLO, max_tokens=99, output_format=Capital
    )
    assert reply.parsed_output == Capital(city="Paris")
    assert '"city"' in server.generation.sampling.logits_options.grammar.lark


def test_tokens_are_counted_as_they_are_sent_and_beyond_the_context(server):
    count, fields = server.anthropic.messages.count_tokens, {"system": "Be good.", "tools": TOOLS}
    ask(server, **fields)
    counted = count(model=server.name, messages=HELLO, **fields)
    assert counted.input_tokens == len(server.generation.prompt)
    long = [{"role": "user", "content": "x " * 9000}]
    assert count(model=server.name, messages=long).input_tokens > server.model.max_context
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(server, messages=long)


def test_either_header_carries_the_key_and_names_one_tenant(server):
    salts = set()
    for headers in (
        {"x-api-key": KEY},
        {"Authorization": f"Bearer {KEY}"},
        {"Authorization": "Bearer other", "x-api-key": KEY},
    ):
        url = f"{server.url}/v1/messages"
        httpx.post(url, json={"messages": HELLO}, headers=headers).raise_for_status()
        salts.add(server.generation.cache_salt)
    assert len(salts) == 1 and "" not in salts
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic_client(server.url, "wrong").messages.count_tokens(model="m", messages=HELLO)
    assert refused.value.body["error"]["type"] == "authentication_error"


def said_by_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 0}, "max_tokens: Input should be greater"),
        ({"temperature": -1}, "temperature: Input should be greater"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "continuing it"),
        (said_by_user(IMAGE), "takes no images"),
        (said_by_user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "images"),
        (said_by_user(IMAGE | {"type": "document"}), "document sources of type 'base64'"),
        (said_by_user({"type": "text"}), "messages.0.content.0.text: Field required"),
        (said_by_user({"type": "tool_use", "id": "a", "name": "f"}), "role assistant"),
        (said_by_user("Hello"), "should be a JSON object"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "w"}]},
            "'web_search_20250305' are not",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, "'f' is not among"),
        ({"mcp_servers": [{}]}, "'mcp_servers' is not supported"),
    ],
)
def test_a_bad_request_is_named(server, fields, cause):
    response = post(server, stream=True, **fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert cause in body["error"]["message"]


def test_failures_have_anthropics_types(server):
    def kind(response):
        return response.status_code, response.json()["error"]["type"]

    assert kind(post(server, model="claude")) == (404, "not_found_error")
    assert kind(post(server, "/v1/messages/count_tokens", model="claude")) == (
        404,
        "not_found_error",
    )
    server.backend.turns = [[*server.ids("Fi"), GenerationError("It broke.")]]
    assert kind(post(server)) == (500, "api_error")
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        ask(server, stream=True)
    assert json.loads(post(server, stream=True).text.rpartition("data: ")[2])["type"] == "error"
    server.backend.refusal = UnavailableError("Full.")
    assert kind(post(server)) == (503, "overloaded_error")
