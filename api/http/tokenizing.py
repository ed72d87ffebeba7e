"""The routes that need only the tokenizer. Each function runs in the sandbox, and gives JSON."""

from itertools import groupby

import msgspec
from pydantic import Field

from mixfleet.api.http.agents.messages import MessagesRequest
from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import UNSUPPORTED_CODE
from mixfleet.api.http.openai.protocol import Body, ChatRequest, json_object
from mixfleet.api.http.openai.replies import token_name
from mixfleet.api.http.openai.serving import ServedModel, Submission


class TokenizeOptions(Body):
    return_token_strs: bool = False


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: list[int] = Field(fail_fast=True)


def tokenize(model: ServedModel, submission: Submission) -> bytes:
    """The ids of a `prompt`, or of a chat's `messages` as the template writes them."""
    document = _document(model, submission)
    options = TokenizeOptions.from_document(document)
    if document.get("messages") is None:
        text = TokenizeText.from_document(document)
        ids = model.tokenizer.encode(text.prompt, add_special_tokens=text.add_special_tokens)
    else:
        ids = _chat_ids(model, ChatRequest.from_document(document))
    names = None
    if options.return_token_strs:
        names = [token_name(model.tokenizer.bytes_of(id)) for id in ids]
    counts = {"count": len(ids), "max_model_len": submission.max_context}
    return msgspec.json.encode(counts | {"tokens": ids, "token_strs": names})


def detokenize(model: ServedModel, submission: Submission) -> bytes:
    """The text of ids, special tokens included."""
    request = DetokenizeRequest.from_document(_document(model, submission))
    model.check_ids(request.tokens, "tokens")
    tokenizer, text = model.tokenizer, []
    for is_text, run in groupby(request.tokens, tokenizer.has_text):
        if is_text:
            text.append(tokenizer.decode(list(run)))
        else:
            text += (token_name(tokenizer.bytes_of(id)) for id in run)
    return msgspec.json.encode({"prompt": "".join(text)})


def count_tokens(model: ServedModel, submission: Submission) -> bytes:
    """The length of the prompt that /v1/messages would make, even beyond the context."""
    request = MessagesRequest.from_document(_document(model, submission))
    ids = _chat_ids(model, request.translated(model.tokenizer))
    return msgspec.json.encode({"input_tokens": len(ids)})


def _document(model: ServedModel, submission: Submission) -> dict[str, object]:
    submission.require_no_more_than_a_chat()
    document = json_object(submission.body)
    model.check_name(Body.from_document(document).model)
    return document


def _chat_ids(model: ServedModel, chat: ChatRequest) -> list[int]:
    if chat.has_images:
        message = "The tokens of images cannot be counted here."
        raise RequestError(message, "messages", code=UNSUPPORTED_CODE)
    special = chat.add_special_tokens
    return model.tokenizer.encode_chat(model.rendered(chat), add_special_tokens=special)
