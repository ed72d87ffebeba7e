"""Reasoning, tools, logprobs and `n` as the openai SDK and LangChain read them, from a script."""

import json
from contextlib import ExitStack
from functools import cache

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from markups import END, HELLO, TEMPLATES, served, tools, written
from serving import ScriptedBackend, openai_client, serve_in_thread, text_completions

from mixfleet.executor.types import LogitsOptions

pytestmark = [pytest.mark.slow, text_completions]

CALLS = [("weather", {"city": '007 "Köln"', "days": 3, "hours": [9]}), ("weather.now", {})]


class Served:
    def __init__(self, family, stack):
        self.model, self.backend = served(family, "special"), ScriptedBackend()
        self.url = stack.enter_context(serve_in_thread(self.backend, self.model))
        self.client = openai_client(self.url)

    def will_write(self, text):
        self.backend.reset()
        self.backend.script = self.model.tokenizer.encode(text + END, add_special_tokens=False)
        return self

    def chat(self, stream=False, messages=HELLO, **fields):
        """A stream is put together by the SDK."""
        chat, fields = self.client.chat.completions, fields | {"model": self.model.name}
        if not stream:
            return chat.create(messages=messages, **fields)
        with chat.stream(messages=messages, **fields) as events:
            return events.until_done().current_completion_snapshot

    @property
    def prompt(self):
        ids = self.backend.generations[-1].prompt
        return b"".join(map(self.model.tokenizer.bytes_of, ids)).decode()


@pytest.fixture(scope="module")
def serve():
    with ExitStack() as stack:
        yield cache(lambda family: Served(family, stack))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_calls_go_to_the_client_and_back_into_the_prompt(serve, family, stream):
    server = serve(family)
    reasoning = "They ask." * server.model.tokenizer.markup.reasons
    text = written(server.model, reasoning, "I will look.", CALLS)
    choices = server.will_write(text).chat(stream, tools=tools(strict=True), n=2).choices
    assert all(json.dumps(tool) in server.prompt for tool in tools(strict=True))
    for choice in choices:
        message, calls = choice.message, choice.message.tool_calls
        assert (message.content, choice.finish_reason) == ("I will look.", "tool_calls")
        assert getattr(message, "reasoning_content", "") == reasoning
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    server.will_write(written(server.model, reasoning, "It rains."))
    (choice,) = server.chat(stream, [*HELLO, message.to_dict(), *results], tools=tools()).choices
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")
    result = "<|observation|>\nRain" if family == "glm-4" else "<|tool|>Rain"
    assert text + 2 * result in server.prompt


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_chat_goes_on_after_a_broken_call(serve, family):
    server = serve(family)
    for arguments in ('{"city": "Llanfair', '["Llanfair"]'):
        call = {"id": "c", "function": {"name": "weather", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "c", "content": "Try again."}
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
        server.will_write(written(server.model, "Hm", "Sorry."))
        (choice,) = server.chat(False, messages, tools=tools()).choices
        assert choice.message.content == "Sorry."
        assert "invalid_json" in server.prompt and "Llanfair" in server.prompt


@pytest.mark.parametrize("family", TEMPLATES)
def test_langchain_streams_calls_and_sends_their_results(serve, family):
    server = serve(family)
    server.will_write(written(server.model, "Hm", "", CALLS))
    chat = ChatOpenAI(model=family, base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    chat = chat.bind_tools(tools())
    first, *rest = chat.stream("Hello")
    for message in (sum(rest, first), chat.invoke("Hello")):
        assert [(call["name"], call["args"]) for call in message.tool_calls] == CALLS
        assert message.content == ""
    results = [ToolMessage("Rain", tool_call_id=call["id"]) for call in message.tool_calls]
    server.will_write(written(server.model, "Hm", "It rains."))
    assert chat.invoke([HumanMessage("Hello"), message, *results]).content == "It rains."
    assert server.prompt.count("Rain") == 2 and "Köln" in server.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_short_says_so(serve, stream):
    server = serve("qwen3")
    server.will_write(written(server.model, calls=CALLS[:1]))
    limit = len(server.backend.script) - 8
    (choice,) = server.chat(stream, tools=tools(), max_tokens=limit).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == (
        "length",
        "weather",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_model_breaks_off_does_not_hide_a_whole_one(serve, stream):
    server = serve("qwen3")
    whole = written(server.model, calls=CALLS[:1])
    begun = whole.partition("city")[0]
    for output, expected in ((begun, "length"), (whole + begun, "tool_calls")):
        (choice,) = server.will_write(output).chat(stream, tools=tools()).choices
        assert choice.finish_reason == expected


@pytest.mark.parametrize(("ids", "expected"), [("cab", "abc"), ("cxb", "cxb")])
def test_results_are_put_in_the_order_of_their_calls_if_their_ids_tell_it(serve, ids, expected):
    calls = [{"id": id, "function": {"name": "weather.now"}} for id in "abc"]
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in ids]
    server = serve("qwen3").will_write("Hi")
    server.chat(False, [*HELLO, *[{"role": "assistant", "tool_calls": calls}, *results] * 2])
    assert server.prompt.count("".join(f"<|tool|>{id}" for id in expected)) == 2


def test_with_tool_choice_none_the_model_sees_no_tool(serve):
    server = serve("qwen3")
    server.will_write("Hi").chat(tools=tools(), tool_choice="none")
    assert "weather" not in server.prompt


def test_reasoning_effort_is_obeyed_or_refused(serve):
    server = serve("qwen3")
    server.will_write("Hi").chat(reasoning_effort="none")
    assert server.prompt.endswith("</think>\n\n")
    assert serve("qwen3-coder").will_write("Hi").chat(reasoning_effort="none").choices
    for family, effort in (("qwen3", "high"), ("glm-4.7", "none")):
        with pytest.raises(openai.BadRequestError, match=f"no reasoning effort '{effort}'"):
            serve(family).chat(reasoning_effort=effort)


def test_every_choice_has_its_own_seed_and_the_prompt_counts_once(serve):
    server = serve("qwen3").will_write("Hi")
    reply = server.client.completions.create(model="qwen3", prompt=[[1, 2], [3]], n=2, seed=7)
    asked = [(each.prompt, each.sampling.seed) for each in server.backend.generations]
    assert asked == [([1, 2], 7), ([1, 2], 8), ([3], 7), ([3], 8)]
    assert [(choice.index, choice.text) for choice in reply.choices] == [*enumerate(["Hi"] * 4)]
    assert reply.usage.prompt_tokens == 3
    assert reply.usage.completion_tokens == 4 * len(server.backend.script)
    with pytest.raises(openai.BadRequestError, match="12,800,000 choices"):
        server.client.post("/completions", cast_to=object, body={"prompt": ["a"] * 10**5, "n": 128})


def test_what_open_webui_sends_reaches_the_backend(serve):
    server = serve("qwen3").will_write("Hi")
    others = {"min_p": 0.1, "repeat_penalty": 1.2, "top_k": 5, "chat_id": "a"}
    server.chat(presence_penalty=1, frequency_penalty=-0.5, logit_bias={7: -100}, extra_body=others)
    (generation,) = server.backend.generations
    assert generation.sampling.logits_options == LogitsOptions(1, -0.5, 1.2, 0.1, ((7, -100),))


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_have_the_bytes_of_marks_and_of_parts_of_characters(serve, stream):
    server, text = serve("qwen3"), "<think>é</think>🍮!"
    (choice,) = server.will_write(text).chat(stream, logprobs=True, top_logprobs=2).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()
    assert [entry.token for entry in entries[:2]] == ["<think>", r"bytes:\xc3"]
    assert [entry.logprob for entry in entries] == [-id for id in server.backend.script[:-1]]
    assert {len(entry.top_logprobs) for entry in entries} == {2}

    reply = server.client.completions.create(model="qwen3", prompt="a", logprobs=0, stream=stream)
    parts = [chunk.choices[0].logprobs for chunk in (reply if stream else [reply])]
    tokens = [each for part in parts for each in zip(part.tokens, part.text_offset, strict=True)]
    assert [token for token, _ in tokens] == [entry.token for entry in entries]
    assert tokens[-1] == ("!", text.index("!"))
