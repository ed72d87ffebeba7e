"""/tokenize and /detokenize, against transformers."""

from contextlib import ExitStack

import httpx
import pytest
from markups import HELLO, tools
from scripted import ScriptedServer
from serving import smollm_tokenizer_folder
from transformers import AutoTokenizer

from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow


def test_ids_and_text_are_those_of_transformers():
    folder, text = smollm_tokenizer_folder(), "<|im_start|> Grüße, 世界<|im_end|>\n"
    reference = AutoTokenizer.from_pretrained(folder)
    with ExitStack() as stack:
        http = ScriptedServer(ServedModel("m", Tokenizer(folder), 49152, 8), stack).http
        ids = reference.encode(text)
        expected = {"count": len(ids), "max_model_len": 8, "tokens": ids, "token_strs": None}
        assert http.post("/tokenize", json={"model": "m", "prompt": text}).json() == expected
        assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
        chat = reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
        assert http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == chat
        named = http.post("/tokenize", json={"prompt": "One two", "return_token_strs": True})
        assert named.json()["token_strs"] == ["One", " two"]


def test_a_chat_is_tokenized_as_it_is_served(server):
    body = {"messages": HELLO, "tools": tools(), "chat_template_kwargs": {"enable_thinking": False}}
    server.http.post("/v1/chat/completions", json=body).raise_for_status()
    assert server.http.post("/tokenize", json=body).json()["tokens"] == server.generation.prompt


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "prompt: Field required"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "'other' is not served"),
        ("/tokenize", {"prompt": "a" * 2**22}, 400, "may take"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, 400, "not supported"),
        ("/detokenize", {"tokens": [-1]}, 400, "outside the vocabulary"),
        ("/detokenize", {"tokens": [2**70]}, 400, "outside the vocabulary"),
        ("/detokenize", {"tokens": ["a"]}, 400, "tokens.0"),
    ],
)
def test_a_bad_request_is_named(server, route, body, status, cause):
    response = server.http.post(route, json=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert httpx.post(server.url + route, json={}).status_code == 401
