"""OpenAI's Responses API: its request as a chat, and the answer in its form. Nothing is stored."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from mixfleet.api.http.agents.blocks import Block, BlockReply, Events
from mixfleet.api.http.agents.conversation import (
    Conversation,
    Json,
    Text,
    accepted_effort,
    by_type,
    image_part,
    listed,
    text_part,
)
from mixfleet.api.http.errors import describe
from mixfleet.api.http.openai.chat import Integer, Object, unsupported
from mixfleet.api.http.openai.protocol import Translation, Unsupported
from mixfleet.api.http.openai.serving import Prepared, ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import Schema

STATELESS = "This server stores no responses or conversations. Send the whole history in input"
# Models call only functions, so a custom tool is shown as one that takes its text.
CUSTOM_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def function_name(namespace: str | None, name: str) -> str:
    """The name under which the model sees a tool."""
    return f"{namespace}__{name}" if namespace else name


class Refusal(Object):
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class Image(Object):
    image_url: str

    def part(self) -> Json:
        return image_part(self.image_url)


_PARTS: dict[str, type[Object]] = {
    **dict.fromkeys(("input_text", "output_text", "text"), Text),
    "refusal": Refusal,
    "input_image": Image,
}
Parts = Annotated[
    list[Annotated[Text | Refusal | Image, by_type("parts", _PARTS)]],
    BeforeValidator(listed("input_text")),
]


class Message(Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, chat: Conversation) -> None:
        role = "system" if self.role == "developer" else self.role
        chat.say(role, [each.part() for each in self.content])


class Reasoning(Object):
    content: list[Text] = Field([])
    summary: list[Text] = Field([])

    def add_to(self, chat: Conversation) -> None:
        chat.reason("\n".join(each.text for each in self.content or self.summary))


class FunctionCall(Object):
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str

    def add_to(self, chat: Conversation) -> None:
        chat.call(self.call_id, function_name(self.namespace, self.name), self.arguments)


class CustomCall(Object):
    call_id: str
    namespace: str | None = None
    name: str
    input: str

    def add_to(self, chat: Conversation) -> None:
        chat.call(self.call_id, function_name(self.namespace, self.name), {"input": self.input})


class CallOutput(Object):
    call_id: str
    output: Parts

    def add_to(self, chat: Conversation) -> None:
        chat.result(self.call_id, [each.part() for each in self.output])


class StoredItem(Object):
    @model_validator(mode="after")
    def _refuse(self) -> Self:
        raise unsupported(f"{STATELESS}, and set store to false")


_ITEMS: dict[str, type[Object]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "custom_tool_call": CustomCall,
    "function_call_output": CallOutput,
    "custom_tool_call_output": CallOutput,
    "item_reference": StoredItem,
}
Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput,
    by_type("items", _ITEMS, default="message"),
]


class FunctionTool(Object):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Schema | None = None
    strict: bool | None = None

    def function(self) -> Json:
        given = self.model_dump(include={"name", "description", "parameters"}, exclude_unset=True)
        return given | {"strict": True} if self.strict else given


class CustomTool(Object):
    type: Literal["custom"]
    name: str
    description: str = ""
    format: Json | None = None

    def function(self) -> Json:
        description = self.description
        if grammar := (self.format or {}).get("definition"):
            description += f"\nThe input follows this grammar:\n{grammar}"
        return {"name": self.name, "description": description, "parameters": CUSTOM_INPUT}


_CALLABLE: dict[str, type[Object]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Object):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, by_type("tools", _CALLABLE)]]


class WebSearch(Object):
    """Codex offers one by default, with no access to the web. There is nothing else to search."""

    type: Literal["web_search"]
    external_web_access: bool = True

    @model_validator(mode="after")
    def _refuse_the_web(self) -> Self:
        if self.external_web_access:
            raise unsupported(
                'this server cannot search the web. In Codex, set web_search = "disabled"'
            )
        return self


AnyTool = FunctionTool | CustomTool | Namespace | WebSearch
_TOOLS = _CALLABLE | {"namespace": Namespace, "web_search": WebSearch}


def _callable_tools(
    tools: Sequence[AnyTool],
) -> Iterator[tuple[str | None, FunctionTool | CustomTool]]:
    """Each tool that the model may call, after its namespace."""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool.name, each) for each in tool.tools)
        elif not isinstance(tool, WebSearch):
            yield None, tool


class NamedChoice(Object):
    type: Literal["function", "custom"]
    namespace: str | None = None
    name: str


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class Mode(Object):
    mode: Literal["auto", "none", "required"]


_CHOICES: dict[str, type[Object]] = {
    "mode": Mode,
    "function": NamedChoice,
    "custom": NamedChoice,
    "allowed_tools": AllowedTools,
}
ToolChoice = Annotated[
    Mode | NamedChoice | AllowedTools,
    by_type("choices", _CHOICES),
    BeforeValidator(lambda given: {"type": "mode", "mode": given} if type(given) is str else given),
]


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    body: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _require_a_schema(self) -> Self:
        if (self.type == "json_schema") != (self.body is not None):
            raise ValueError("the type json_schema needs a schema, and no other takes one")
        return self


class TextConfig(Object):
    format: TextFormat = TextFormat()


class ReasoningConfig(Object):
    effort: str | None = None


class ResponsesRequest(Translation):
    """A body of /v1/responses."""

    unsupported: ClassVar[Unsupported] = {
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }
    history = "input"

    previous_response_id: None = None
    conversation: None = None
    input: Annotated[list[Item], BeforeValidator(listed("message", "content", role="user"))] = (
        Field(min_length=1)
    )
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, ge=1)
    tools: list[Annotated[AnyTool, by_type("tools", _TOOLS)]] = Field([])
    tool_choice: ToolChoice = Mode(mode="auto")
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    include: list[str] = Field([])
    metadata: dict[str, str] = Field({}, max_length=16)

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, _: object) -> None:
        raise unsupported(STATELESS)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, wanted: list[str]) -> list[str]:
        if "message.output_text.logprobs" in wanted:
            raise unsupported("logprobs are given only by /v1/chat/completions")
        return wanted

    def as_chat(self, tokenizer: Tokenizer) -> Json:
        chat = Conversation()
        chat.say("system", [text_part(self.instructions)] if self.instructions else [])
        for item in self.input:
            item.add_to(chat)
        wanted = self.text.format
        schema = None if wanted.body is None else {"schema": wanted.body}
        return self._calling() | {
            "messages": chat.messages(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": accepted_effort(self.reasoning.effort, tokenizer),
            "response_format": {"type": wanted.type, "json_schema": schema},
        }

    def for_reply(self) -> "Echo":
        def dump(part: Object) -> Json:
            return part.model_dump(by_alias=True, exclude_none=True, serialize_as_any=True)

        choice = self.tool_choice
        fields = {
            **self.model_dump(include=set(_REPEATED)),
            "tools": [*map(dump, self.tools)],
            "tool_choice": choice.mode if isinstance(choice, Mode) else dump(choice),
            "text": dump(self.text),
        }
        tools = {
            function_name(namespace, tool.name): (namespace, tool.name, tool.type == "custom")
            for namespace, tool in _callable_tools(self.tools)
        }
        return fields, tools

    def _calling(self) -> Json:
        functions = [
            tool.function() | {"name": function_name(namespace, tool.name)}
            for namespace, tool in _callable_tools(self.tools)
        ]
        choice: str | Json
        if isinstance(given := self.tool_choice, NamedChoice):
            named = {"name": function_name(given.namespace, given.name)}
            choice = {"type": "function", "function": named}
        else:
            choice = given.mode
        if isinstance(given, AllowedTools):
            allowed = {function_name(each.namespace, each.name) for each in given.tools}
            functions = [function for function in functions if function["name"] in allowed]
        tools = [{"type": "function", "function": function} for function in functions]
        return {"tools": tools, "tool_choice": choice}


_REPEATED = (
    *("instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "metadata"),
    *("temperature", "top_p"),
)
# The fields that a response repeats. And by the model's name for each tool: its namespace, its own
# name, and whether it is a custom tool.
Echo = tuple[Json, dict[str, tuple[str | None, str, bool]]]

# By an item's type: the start of its id, the start of its text's events, and the key of that text.
_FORMS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponsesReply(BlockReply):
    def __init__(self, model: ServedModel, request: Prepared) -> None:
        super().__init__(model, request)
        echo: Echo = request.for_reply
        self._repeated, self._tools = echo
        self._created_at, self._sequence = int(time.time()), count()

    def _framed(self, event: Json) -> str:
        return super()._framed(event | {"sequence_number": next(self._sequence)})

    def _document(self) -> Json:
        usage, cut_short = self._usage, self._reader.cut_short
        return self._response("incomplete" if cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [*map(self._item, self._blocks)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _started(self) -> Events:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def _opened(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        empty = item | {"content": []} if "content" in item else item
        yield {"type": "response.output_item.added", "output_index": block.index, "item": empty}
        for part in item.get("content", ()):
            yield self._event(block, "response.content_part.added", part=part)

    def _grown(self, block: Block, text: str) -> Events:
        if self._type(block) != "custom_tool_call":  # whose text is known once its JSON is whole
            yield self._text_event(block, "delta", delta=text)

    def _closed(self, block: Block) -> Events:
        item = self._item(block)
        key, parts = _FORMS[item["type"]][2], item.get("content", ())
        if item["type"] == "custom_tool_call":
            yield self._text_event(block, "delta", delta=item["input"])
        yield self._text_event(block, "done", **{key: (parts[0] if parts else item)[key]})
        for part in parts:
            yield self._event(block, "response.content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _finished(self) -> Events:
        response = self._document()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: Exception) -> Events:
        status, body = describe(error)
        problem = body["error"]
        failure = problem | {"code": "invalid_prompt" if status < 500 else "server_error"}
        # The `openai` client raises at an event that has an `error`. Others read the response's.
        response = self._response("failed") | {"error": failure}
        yield {"type": "response.failed", "response": response, "error": problem}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._model.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._repeated,
        }

    def _tool(self, call: Block) -> tuple[str | None, str, bool]:
        return self._tools.get(call.name, (None, call.name, False))

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return "custom_tool_call" if self._tool(block)[2] else "function_call"
        return "message" if block.kind == "text" else "reasoning"

    def _item_id(self, block: Block) -> str:
        return f"{_FORMS[self._type(block)][0]}_{block.id}"

    def _item(self, block: Block) -> Json:
        status = "completed" if block.whole else "incomplete"
        item: Json = {"id": self._item_id(block), "type": self._type(block), "status": status}
        if block.kind == "reasoning":
            part = {"type": "reasoning_text", "text": block.text}
            return item | {"summary": [], "content": [part]}
        if block.kind == "text":
            said = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [said]}
        namespace, name, custom = self._tool(block)
        item |= {"call_id": block.call_id, "name": name}
        if namespace:
            item["namespace"] = namespace
        return item | ({"input": _custom_input(block)} if custom else {"arguments": block.text})

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(block, f"{_FORMS[self._type(block)][1]}.{stage}", **fields)

    def _event(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": kind, **place, **({} if block.name else {"content_index": 0}), **fields}


def _custom_input(call: Block) -> str:
    """The text for a custom tool. If the model wrote anything else, the tool is to refuse that."""
    with suppress(ValueError):
        match from_json(call.text):
            case {"input": str(text)}:
                return text
    return call.text
