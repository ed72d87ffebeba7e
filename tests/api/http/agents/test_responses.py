"""OpenAI's Responses API, as its SDK reads it."""

import json

import openai
import pytest
from markups import HELLO, PARAMETERS
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from mixfleet.executor.types import GenerationError

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "name": name, "parameters": p} for name, p in PARAMETERS.items()]
CALLS = [("weather", {"city": '007 "Köln"', "days": 3}), ("weather.now", {})]
PATCH = {"type": "custom", "name": "patch", "format": {"type": "text"}}
GOALS = {"type": "namespace", "name": "goals", "description": "Aims.", "tools": TOOLS[:1]}
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(server, stream=False, **fields):
    """A stream is put together by the SDK."""
    fields = {"model": server.name, "input": "Hello"} | fields
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        return list(events)[-1].response


def post(server, **fields):
    return server.http.post("/v1/responses", json={"input": "Hello"} | fields)


def result(call, output, kind="function_call_output"):
    return {"type": kind, "call_id": call.call_id, "output": output}


@both_ways
@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "glm-4.7"])
def test_calls_go_to_the_client_and_back_into_the_prompt(serve, family, stream):
    server = serve(family)
    written = server.says("They ask.", "I will look.", CALLS)
    reply = ask(server.will_write(written, server.says("So.", "It rains.")), stream, tools=TOOLS)
    *thoughts, _, first, second = reply.output
    assert [item.content[0].text for item in thoughts] == ["They ask."] * ("coder" not in family)
    assert (reply.output_text, reply.status) == ("I will look.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in (first, second)] == CALLS

    results = [result(first, "Rain"), result(second, [{"type": "input_text", "text": "Now"}])]
    reply = ask(server, stream, input=[*HELLO, *reply.output, *results], tools=TOOLS)
    assert reply.output_text == "It rains."
    assert f"{written}<|tool|>Rain<|tool|>Now" in server.prompt


def test_documents_and_events_fit_the_sdks_types(server):
    calls = [("goals__weather", CALLS[0][1]), ("patch", {"input": "+ one\n"}), CALLS[1]]
    server.will_write(server.says("Hm.", "Yes.", calls))
    tools = [*TOOLS, PATCH, GOALS]
    Response.model_validate(post(server, tools=tools, temperature=0, metadata={"a": "b"}).json())
    events = []
    for frame in post(server, tools=tools, stream=True).text.split("\n\n")[:-1]:
        name, data = frame.split("\n")
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    texts = [
        "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
        for item in output
    ]
    assert texts == ["Hm.", "Yes.", output[2].arguments, "+ one\n", "{}"]


@both_ways
def test_custom_tools_and_namespaces_come_back_as_they_were_offered(server, stream):
    written = server.says(calls=[("goals__weather", CALLS[0][1]), ("patch", {"input": "+ one"})])
    first, second = ask(server.will_write(written), stream, tools=[PATCH, GOALS]).output
    assert (first.type, first.namespace, first.name) == ("function_call", "goals", "weather")
    assert (second.type, second.name, second.input) == ("custom_tool_call", "patch", "+ one")
    results = [result(first, "Rain"), result(second, "Done", "custom_tool_call_output")]
    ask(server, stream, tools=[PATCH, GOALS], input=[*HELLO, first, second, *results])
    assert f"{written}<|tool|>Rain<|tool|>Done" in server.prompt


def test_a_request_of_codex_is_served(server):
    """With the fields and items that version 0.169 sends."""

    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    fields = {
        "input": [
            message("developer", "Be good."),
            message("developer", "Skills.", "Limits."),
            message("user", "The folder."),
            message("user", "Hello"),
        ],
        "tools": [
            TOOLS[0] | {"strict": False},
            GOALS,
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto", "effort": "medium"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "01",
        "client_metadata": {"session_id": "01"},
    }
    assert post(server, **fields).json()["output"][0]["content"][0]["text"] == "Fine."
    turns = "<|system|>Be good.\nSkills.\nLimits.<|user|>The folder.\nHello<|assistant|>"
    assert server.prompt.endswith(turns)
    assert server.generation.sampling.logits_options is None


@both_ways
def test_usage_and_an_answer_that_is_cut_short(server, stream):
    written = server.says("One two.", "Three four.")
    thought, most = (
        len(server.ids(written.partition("\n</think>")[0])),
        len(server.ids(written)) - 1,
    )
    reply = ask(server.will_write(written), stream, max_output_tokens=most, instructions="Be. " * 9)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in reply.output] == ["completed", "incomplete"]
    usage, prompt = reply.usage, len(server.generation.prompt)
    assert (usage.input_tokens, usage.output_tokens) == (prompt, most)
    assert usage.input_tokens_details.cached_tokens == prompt // 16 * 16 > 0
    assert usage.output_tokens_details.reasoning_tokens == thought


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_model_breaks_off_is_incomplete(server, stream):
    whole = server.says(calls=[("weather", {"city": "Bonn", "days": 3})])
    begun = whole.partition("days")[0]
    for output, expected in (
        (begun, ["incomplete", "incomplete"]),
        (whole + begun, ["completed", "completed", "incomplete"]),
    ):
        reply = ask(server.will_write(output), stream, tools=TOOLS)
        assert [each.status for each in (reply, *reply.output)] == expected


def test_the_sdk_parses_structured_output(server):
    class Capital(BaseModel):
        city: str

    server.will_write('{"city": "Paris"}')
    reply = server.openai.responses.parse(model=server.name, input="Hello", text_format=Capital)
    assert reply.output_parsed == Capital(city="Paris")
    assert '"city"' in server.generation.sampling.logits_options.grammar.lark


def test_a_choice_of_tools_is_enforced(server):
    named = {"type": "function", "name": "weather.now"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        assert ask(server, tools=TOOLS, tool_choice=choice).tool_choice.type == choice["type"]
        lark = server.generation.sampling.logits_options.grammar.lark
        assert "weather.now" in lark and "city" not in lark
    ask(server, tools=TOOLS, tool_choice="none", reasoning={"effort": "none"})
    assert "weather" not in server.prompt and server.prompt.endswith("</think>\n\n")


def said_by_user(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("param", "value", "cause"),
    [
        ("previous_response_id", "resp_1", "stores no responses"),
        ("conversation", {"id": "conv_1"}, "stores no responses"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "stores no responses"),
        ("background", True, "not supported"),
        ("include", ["message.output_text.logprobs"], "only by /v1/chat/completions"),
        ("input", [], "at least 1"),
        ("input", said_by_user({"type": "input_file"}), "'input_file' are not supported"),
        ("tools", [{"type": "web_search"}], 'web_search = "disabled"'),
        ("tools", [{"type": "mcp"}], "'mcp' are not supported"),
        ("tool_choice", "any", "'auto', 'none' or 'required'"),
        ("text", {"format": {"type": "json_schema"}}, "needs a schema"),
        ("max_output_tokens", 0, "greater than"),
    ],
)
def test_a_bad_field_is_named(server, param, value, cause):
    response = post(server, stream=True, **{param: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"].partition(".")[0]) == (400, param)
    assert cause in error["message"]


def test_nothing_is_stored(server):
    for read in (lambda: server.openai.responses.retrieve("r"), server.openai.conversations.create):
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            read()


def test_a_stream_that_fails_says_so(server):
    server.backend.turns = [[*server.ids("Fi"), GenerationError("It broke.")]]
    with pytest.raises(openai.APIError, match="It broke"):
        ask(server, stream=True)
    last = post(server, stream=True).text.rpartition("data: ")[2]
    event = TypeAdapter(ResponseStreamEvent).validate_json(last)
    assert (event.response.status, event.response.error.message) == ("failed", "It broke.")
