"""The fields that vLLM is sent, of a request that goes to it whole.

They are only those that we have read. Others, such as `kv_transfer_params` or `priority`, would let
a client steer the server.
"""

import json
from collections.abc import Callable

import msgspec

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import UNSUPPORTED_CODE, Tool
from mixfleet.api.http.openai.protocol import ChatRequest, EmbeddingRequest, Message, TranslatedChat
from mixfleet.api.http.text.history import instructions_in_results

Json = dict[str, object]

# Each is some family's switch for reasoning.
_NO_REASONING = {"enable_thinking": False, "thinking": False}
# vLLM's renderer takes these for itself, and one of them is a template for it to run.
_RESERVED_VARIABLES = (
    "chat_template",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
)


def chat_fields(request: ChatRequest) -> Json:
    if reserved := [name for name in _RESERVED_VARIABLES if name in request.chat_template_kwargs]:
        raise RequestError(
            f"chat_template_kwargs may not set '{reserved[0]}'.", "chat_template_kwargs"
        )
    copied = {
        "stop",
        "ignore_eos",
        "reasoning_effort",
        "chat_template_kwargs",
        "add_special_tokens",
    }
    messages = [*map(_message, request.messages)]
    if isinstance(request, TranslatedChat):
        # Agents send later system messages to any model, and some templates refuse or drop them.
        messages = instructions_in_results(messages)
        messages[1:] = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[1:])
    fields: Json = {
        **request.model_dump(include=copied, exclude_defaults=True),
        "messages": messages,
    }
    if request.offered:
        choice = request.tool_choice
        fields |= {
            "tools": [*map(_tool, request.offered)],
            "tool_choice": _tool(choice) if isinstance(choice, Tool) else choice,
            "parallel_tool_calls": request.parallel_tool_calls,
        }
    if (wanted := request.response_format).json_schema:
        schema = {"name": "answer", "schema": wanted.json_schema.body}
        fields["response_format"] = {"type": wanted.type, "json_schema": schema}
    elif wanted.rules:
        fields["response_format"] = {"type": wanted.type}
    return _encoded(fields)


def embedding_fields(request: EmbeddingRequest) -> Json:
    return _encoded(request.model_dump(exclude={"model", "cache_salt"}, exclude_none=True))


def without_reasoning(
    request: ChatRequest, opens_reasoning: Callable[[ChatRequest], bool]
) -> ChatRequest:
    """The request with reasoning switched off, if its whole answer must have a format.

    Our servers apply a grammar from the first token, so the answer would be taken for reasoning.
    """
    must_call = request.offered and request.tool_choice != "auto"
    if not must_call and request.response_format.rules is None:
        return request
    variables = request.chat_template_kwargs | _NO_REASONING
    request = request.model_copy(update={"chat_template_kwargs": variables})
    if opens_reasoning(request):
        raise RequestError(
            "This model always reasons first, and no format can be enforced after that in a "
            "request that vLLM parses. Leave out response_format and tool_choice.",
            "tool_choice" if must_call else "response_format",
            code=UNSUPPORTED_CODE,
        )
    return request


def _message(message: Message) -> Json:
    content = [*map(_part, message.parts)] or message.content
    sent: Json = {"role": message.role, "content": content}
    extras = message.model_extra or {}
    for key in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if isinstance(extras.get(key), str):
            sent[key] = extras[key]
    if message.tool_calls:
        calls = [call.model_dump() for call in message.tool_calls]
        for function in (call["function"] for call in calls):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        sent["tool_calls"] = calls
    return sent


def _part(part: Json) -> Json:
    """A part with none of vLLM's own keys. With `uuid`, one could get another tenant's image."""
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"image_url": {"url": str(url)} | str(url)} if url.startswith("data:"):
            return {"type": "image_url", "image_url": {"url": url}}
    # vLLM would fetch any other URL, from inside the fleet's network.
    raise RequestError(
        "Images are not fetched. Send each one itself, in a data: URL.",
        "messages",
        code=UNSUPPORTED_CODE,
    )


def _tool(tool: Tool) -> Json:
    return tool.model_dump(exclude_unset=True)


def _encoded(fields: Json) -> Json:
    """Each value already in JSON, which spares the front the work."""
    return {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in fields.items()}
