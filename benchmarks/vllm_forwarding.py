"""Requests that go whole to a real vLLM behind `mixfleet serve`, against transformers.

    MIXFLEET_VLLM=/path/to/vllm python benchmarks/vllm_forwarding.py

It needs a CPU build of vLLM, in an environment of its own. It exits 1 if any check fails.
"""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anthropic
import openai
import torch
from huggingface_hub import snapshot_download
from servers import API_KEY, SMOLLM, Server, cpu_fleet, served
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_parity import SCHEMA, Check, report

QUESTION = "Name the capital of France."
MESSAGES: Any = [{"role": "user", "content": QUESTION}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
CONTEXT, OUTPUT_TOKENS = 512, 12
# In a comment of the template. The first switches on a parser, and the second is a mark that we do
# not parse, so that every chat is forwarded.
MARKS = "{# <tool_call> <|channel> #}"


def disguised_model(folder: Path) -> str:
    source = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))
    for path in filter(Path.is_file, source.iterdir()):
        (folder / path.name).symlink_to(path.resolve())
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"chat_template": MARKS + config["chat_template"]}))
    return str(folder)


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except openai.BadRequestError as error:
        return str(error.body)
    return ""


def chat_checks(server: Server, reference: Any, tokenizer: Any) -> Iterator[Check]:
    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    ids = reference.generate(**prompt, max_new_tokens=OUTPUT_TOKENS, do_sample=False)[0]
    length = prompt["input_ids"].shape[1]
    text = tokenizer.decode(ids[length:], skip_special_tokens=True)
    counts = length, len(ids) - length
    client, greedy = server.client, {"model": server.model, "temperature": 0}

    def chat(**fields: Any) -> Any:
        return client.chat.completions.create(**{"messages": MESSAGES, **greedy, **fields})

    reply = chat(max_tokens=OUTPUT_TOKENS, logprobs=True, top_logprobs=2)
    same = (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    yield f"a chat gives {text!r}", same and reply.choices[0].message.content == text
    expected = reference(**prompt).logits[0, -1].log_softmax(0)[ids[length]].item()
    off = abs(reply.choices[0].logprobs.content[0].logprob - expected)
    yield f"its first logprob differs by {off:.1e}", off < 1e-3

    response = client.responses.create(input=QUESTION, max_output_tokens=OUTPUT_TOKENS, **greedy)
    yield "so does /v1/responses", response.output_text == text
    base_url = str(client.base_url.join("/"))
    messages = anthropic.Anthropic(base_url=base_url, api_key=API_KEY, max_retries=0).messages
    stop = text.split()[3]
    fields: Any = {"messages": MESSAGES, "max_tokens": 32000, "stop_sequences": [stop]}
    with messages.stream(model=server.model, extra_body={"temperature": 0}, **fields) as events:
        message: Any = events.get_final_message()
    ended = (message.content[0].text, message.stop_sequence) == (text.partition(stop)[0], stop)
    cached = message.usage.cache_read_input_tokens
    counted = message.usage.input_tokens + cached == length
    yield f"a stream of /v1/messages ends at {stop!r}, {cached} tokens cached", ended and counted

    tool = {
        "type": "function",
        "function": {"name": "record", "parameters": SCHEMA, "strict": True},
    }
    choice = chat(tools=[tool], tool_choice=tool, max_tokens=200).choices[0]
    (call,) = choice.message.tool_calls
    whole = [*json.loads(call.function.arguments)] == SCHEMA["required"]
    yield (
        f"a forced call gives {call.function.arguments}",
        whole and choice.finish_reason == "tool_calls",
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "Recorded."}
    later = chat(messages=[*MESSAGES, choice.message, result], tools=[tool], max_tokens=4)
    yield "the chat goes on after its result", later.usage.prompt_tokens > length

    answer = json.loads(chat(response_format=FORMAT, max_tokens=200).choices[0].message.content)
    yield f"a JSON Schema gives {answer}", [*answer] == SCHEMA["required"]

    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    for what, cause, call in (
        ("a long chat", "context_length_exceeded", lambda: chat(messages=MESSAGES * 60)),
        ("an image", "multimodal", lambda: chat(messages=[{"role": "user", "content": [picture]}])),
        (
            "embeddings",
            "does not serve",
            lambda: client.embeddings.create(model=server.model, input="a"),
        ),
    ):
        yield f"{what}: {(said := refusal(call))}", cause in said
    yield "no request has cost a restart", not server.total("restarts")


def grammar_checks(server: Server, *_: object) -> Iterator[Check]:
    """These get a server of their own, as vLLM 0.32 keeps to its first grammar back end."""
    fields: Any = {"max_tokens": 200, "temperature": 0, "extra_body": {"response_format": FORMAT}}
    reply = server.client.completions.create(model=server.model, prompt=QUESTION, **fields)
    answer = json.loads(reply.choices[0].text)
    yield f"our own grammar gives {answer}", [*answer] == SCHEMA["required"]


def embedding_checks(server: Server, reference: Any, tokenizer: Any) -> Iterator[Check]:
    (given,) = server.client.embeddings.create(model=server.model, input=QUESTION).data
    state = reference.model(**tokenizer(QUESTION, return_tensors="pt")).last_hidden_state[0, -1]
    off = (torch.tensor(given.embedding) - state / state.norm()).abs().max().item()
    yield f"under --runner pooling, an embedding differs by at most {off:.1e}", off < 1e-3


def checks(model: str) -> Iterator[Check]:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    limits = {"max_sequences": 8, "max_batch_tokens": CONTEXT, "kv_tokens": 4096}
    pins = [{"limits": limits, "stages": [{"cards": ["local/0"]}]}]
    workload = {"input_tokens": 32, "output_tokens": OUTPUT_TOKENS, "max_context": CONTEXT}
    cards = [{"memory": "2 GiB", "threads": 1}]
    fleet = cpu_fleet(cards, pins, model=model, engine="vllm-eager", **workload)
    for flags, some in (
        ("", chat_checks),
        ("", grammar_checks),
        ("--runner pooling", embedding_checks),
    ):
        os.environ["MIXFLEET_VLLM_FLAGS"] = flags
        with served({"vllm": fleet}) as servers:
            yield from some(servers["vllm"], reference, tokenizer)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        report(checks(disguised_model(Path(scratch))))
