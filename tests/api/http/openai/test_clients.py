"""The openai SDK and LangChain against `mixfleet serve`, with SmolLM2 over two stages."""

import json
from typing import Literal

import pytest
import torch
from langchain_openai import ChatOpenAI
from openai import pydantic_function_tool
from pydantic import BaseModel, Field
from serving import SMOLLM, ServeProcess, pinned_fleet, text_completions
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.slow, text_completions]

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Capital(BaseModel):
    """Records a capital."""

    city: Literal["Lyon", "Paris", "Nice"]
    millions: int = Field(ge=1, le=20)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    fleet = pinned_fleet(folder, [[(1, 15), (1, 15)]], max_context=512, max_sequences=8)
    with ServeProcess(folder, fleet) as server:
        yield server.wait_until_ready()
    assert "Traceback" not in server.log


def test_penalised_tokens_and_their_logprobs_are_those_of_transformers(server):
    tokenizer, prompt = AutoTokenizer.from_pretrained(SMOLLM), "one two one two one two one"
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    expected = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=8,
        do_sample=False,
        repetition_penalty=1.8,
        sequence_bias=[[tokenizer.encode(" three"), -100.0]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids, rows = expected.sequences[0, -8:], torch.cat(expected.logits).log_softmax(1)
    assert (ids != rows.argmax(1)).any()
    (choice,) = server.client.completions.create(
        model=SMOLLM,
        prompt=prompt,
        max_tokens=8,
        temperature=0,
        logprobs=3,
        logit_bias={tokenizer.encode(" three")[0]: -100},
        extra_body={"repetition_penalty": 1.8},
    ).choices
    assert choice.logprobs.tokens == [tokenizer.decode(id) for id in ids]
    chosen = rows.gather(1, ids[:, None]).flatten().tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(chosen, abs=1e-3)
    for top, row, id in zip(choice.logprobs.top_logprobs, rows, ids, strict=True):
        best = {tokenizer.decode(each): row[each].item() for each in (*row.topk(3).indices, id)}
        assert top == pytest.approx(best, abs=1e-3)


def test_the_sdk_parses_every_choice(server):
    reply = server.client.chat.completions.parse(
        model=SMOLLM, messages=MESSAGES, response_format=Capital, n=4, seed=0, temperature=2
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Capital] * 4
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_the_sdk_parses_a_streamed_call_of_a_model_whose_template_has_no_tools(server):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with server.client.chat.completions.stream(
        model=SMOLLM, messages=MESSAGES, tools=[pydantic_function_tool(Capital)], **options
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Capital(**json.loads(call.function.arguments))


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(server, method):
    chat = ChatOpenAI(model=SMOLLM, base_url=f"{server.url}/v1", api_key="unused", temperature=0)
    assert chat.with_structured_output(Capital, method=method).invoke(QUESTION).city == "Paris"
