"""What the two translations share, and a whole tool loop through each."""

import asyncio
import json
import random

import anthropic
import openai
import pytest
from markups import HELLO, TEMPLATES, WEATHER, save_tokenizer, served
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from scripted import KEY

from mixfleet.api.http.agents.messages import MessagesRequest
from mixfleet.api.http.agents.responses import ResponsesRequest
from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.serving import ServedModel, Submission
from mixfleet.api.http.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow


def messages_model(server):
    client = anthropic.AsyncAnthropic(base_url=server.url, api_key=KEY, max_retries=0)
    return AnthropicModel(server.name, provider=AnthropicProvider(anthropic_client=client))


def responses_model(server):
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    return OpenAIResponsesModel(server.name, provider=OpenAIProvider(openai_client=client))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model_of", [messages_model, responses_model])
def test_pydantic_ai_runs_a_tool_loop(serve, model_of, stream):
    server, asked = serve("glm-4.7"), []
    calls = [("weather", {"city": "10115", "days": 2}), ("weather", {"city": "Köln", "days": 1})]
    written = server.says("Two places.", "", calls)
    server.will_write(written, server.says("Both are wet.", "It rains."))

    async def weather(city: str, days: int) -> str:
        asked.append(("weather", {"city": city, "days": days}))
        return f"Rain in {city}"

    async def drain(_, events):
        async for _ in events:
            pass

    agent = Agent(model_of(server), instructions="Be brief.", tools=[weather])
    done = asyncio.run(agent.run("Hello", event_stream_handler=drain if stream else None))
    assert (done.output, asked) == ("It rains.", calls)
    assert f"{written}<|tool|>Rain in 10115<|tool|>Rain in Köln" in server.prompt


def prepared(model, form, document):
    return model.prepare(Submission(json.dumps(document).encode(), form, "", model.max_context, 1))


@pytest.mark.parametrize(
    "treatment",
    ["{{ raise_exception('The system message comes first.') }}", "{% continue %}"],
)
def test_a_later_system_message_is_the_users_where_the_template_has_none(tmp_path, treatment):
    loop = "{% for m in messages %}"
    check = "{% if m.role == 'system' and not loop.first %}" + treatment + "{% endif %}"
    core = save_tokenizer(tmp_path, TEMPLATES["qwen3"].replace(loop, loop + check))
    model = ServedModel("m", Tokenizer(tmp_path), core.get_vocab_size(), 8192)
    messages = [*HELLO, {"role": "system", "content": "The date."}]
    for form, document in (
        (MessagesRequest, {"system": "Be good.", "messages": messages}),
        (ResponsesRequest, {"instructions": "Be good.", "input": messages}),
    ):
        (generation,) = prepared(model, form, document).generations
        prompt = core.decode(generation.prompt, skip_special_tokens=False)
        assert prompt == "<|system|>Be good.<|user|>Hello<|user|>The date.<|assistant|>"


MESSAGES = {
    "system": [{"type": "text", "text": "Be good."}],
    "messages": [
        *HELLO,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"days": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "1"}]},
    ],
    "tools": [{"name": "f", "input_schema": WEATHER}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "disabled"},
    "stop_sequences": ["."],
}
RESPONSES = {
    "input": [
        *HELLO,
        {"type": "reasoning", "summary": [{"text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
    "tool_choice": {"type": "custom", "namespace": "n", "name": "f"},
    "text": {"format": {"type": "json_schema", "schema": {"type": "integer"}}},
}


def damaged(value, rng):
    if value and isinstance(value, dict | list) and rng.random() < 0.85:
        copy = value.copy()
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = damaged(copy[key], rng)
        return copy
    return rng.choice([None, 0, -1, 1.5, True, "", "text", "system", [], [[]], {}, {"type": []}])


@pytest.mark.parametrize(
    ("form", "document"), [(MessagesRequest, MESSAGES), (ResponsesRequest, RESPONSES)]
)
def test_a_damaged_request_is_served_or_refused(form, document):
    model, rng, refused = served("qwen3"), random.Random(0), 0
    prepared(model, form, document)
    for _ in range(500):
        try:
            prepared(model, form, damaged(document, rng))
        except RequestError:
            refused += 1
    assert 250 < refused < 500
