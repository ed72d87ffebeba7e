"""Anthropic's Messages API: its request as a chat, and the answer in its form."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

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
from mixfleet.api.http.errors import RequestError, describe_for_anthropic
from mixfleet.api.http.openai.chat import UNSUPPORTED_CODE, Integer, Object
from mixfleet.api.http.openai.protocol import MAX_STOPS, Stop, Translation, Unsupported
from mixfleet.api.http.text.arguments import dumps
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import Schema

# Claude Code's first system block. It is not for the model, and differs between conversations,
# which would keep them from sharing any cached prefix.
BILLING_HEADER = "x-anthropic-billing-header:"


class InlineSource(Object):
    media_type: str
    data: str


class Image(Object):
    source: Annotated[InlineSource, by_type("image sources", {"base64": InlineSource})]

    def part(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class Document(Object):
    source: Annotated[InlineSource, by_type("document sources", {"text": InlineSource})]
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class ToolReference(Object):
    """The result of a client's search among its deferred tools."""

    tool_name: str

    def part(self) -> Json:
        return text_part(f"The tool {self.tool_name} can now be called.")


Content = Text | Image | Document | ToolReference
_CONTENT: dict[str, type[Object]] = {
    "text": Text,
    "image": Image,
    "document": Document,
    "tool_reference": ToolReference,
}
_as_blocks = BeforeValidator(listed("text"))


class Thinking(Object):
    thinking: str = ""  # a redacted block has none


class ToolUse(Object):
    id: str
    name: str
    input: Json = Field({})


class ToolResult(Object):
    tool_use_id: str
    content: Annotated[list[Annotated[Content, by_type("blocks", _CONTENT)]], _as_blocks] = Field(
        []
    )
    is_error: bool = False


class Tool(Object):
    name: str
    description: str = ""
    input_schema: Schema
    strict: bool = False
    defer_loading: bool = False  # it is not shown until a block refers to it
    eager_input_streaming: bool = False

    def function(self) -> Json:
        named = self.model_dump(include={"name", "description"}, exclude_unset=True)
        strict = {"strict": True} if self.strict else {}
        return {"type": "function", "function": named | {"parameters": self.input_schema} | strict}


CustomTool = Annotated[Tool, by_type("tools", {"custom": Tool}, default="custom")]


class NamedTool(Object):
    name: str


class DefinedTool(Object):
    definition: CustomTool


class ToolChange(Object):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        NamedTool | DefinedTool,
        by_type("tools", {"tool_reference": NamedTool, "tool_definition": DefinedTool}),
    ]


_BLOCKS = _CONTENT | {
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
}
AnyBlock = Content | Thinking | ToolUse | ToolResult | ToolChange
_ROLE_OF: dict[type[Object], str] = {
    Thinking: "assistant",
    ToolUse: "assistant",
    ToolResult: "user",
    ToolChange: "system",
}


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[AnyBlock, by_type("blocks", _BLOCKS)]], _as_blocks]

    @model_validator(mode="after")
    def _require_the_right_role(self) -> "Message":
        for index, block in enumerate(self.content):
            if (role := _ROLE_OF.get(type(block), self.role)) != self.role:
                raise ValueError(f"block {index} belongs in a message with the role {role}")
        return self


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Object):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class OutputFormat(Object):
    type: Literal["json_schema"]
    body: Schema = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(Translation):
    """A body of /v1/messages, or of /v1/messages/count_tokens."""

    unsupported: ClassVar[Unsupported] = {"mcp_servers": ([],), "container": ()}
    history = "messages"

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Annotated[Text, by_type("blocks", {"text": Text})]], _as_blocks] = Field(
        []
    )
    max_tokens: Integer | None = Field(None, ge=1)
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS)
    tools: list[CustomTool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`

    def as_chat(self, tokenizer: Tokenizer) -> Json:
        effort, variables = self.output_config.effort, self.chat_template_kwargs
        if self.thinking and self.thinking.type in ("enabled", "adaptive"):
            variables = {"enable_thinking": True} | variables
        elif self.thinking:
            effort = "none"
        chat = {
            "messages": self._messages(),
            "tools": [tool.function() for tool in self._offered()],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "reasoning_effort": accepted_effort(effort, tokenizer),
            "chat_template_kwargs": variables,
        }
        if wanted := self.output_config.format or self.output_format:
            schema = {"schema": wanted.body}
            chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        return chat

    def for_reply(self) -> set[str]:
        """The tools whose input is streamed as it is written, before it is known to be whole."""
        return {tool.name for tool in self._offered() if tool.eager_input_streaming}

    def require_answerable(self) -> None:
        if self.messages[-1].role == "assistant":
            raise RequestError(
                "The last message is the assistant's, and continuing it is not supported. End with "
                "the user's, and use output_config.format to fix the form of the answer.",
                "messages",
                code=UNSUPPORTED_CODE,
            )

    def _messages(self) -> list[Json]:
        chat = Conversation()
        chat.say("system", [b.part() for b in self.system if not b.text.startswith(BILLING_HEADER)])
        for message in self.messages:
            for block in message.content:
                match block:
                    case Thinking():
                        chat.reason(block.thinking)
                    case ToolUse():
                        chat.call(block.id, block.name, block.input)
                    case ToolResult():
                        failed = [text_part("Error:")] if block.is_error else []
                        chat.result(block.tool_use_id, failed + [b.part() for b in block.content])
            parts = [block.part() for block in message.content if isinstance(block, Content)]
            chat.say(message.role, parts)
        return chat.messages()

    def _offered(self) -> list[Tool]:
        """The tools that are in force after the last message."""
        tools = list(self.tools)
        hidden = {tool.name for tool in tools if tool.defer_loading} - {self.tool_choice.name}
        for block in self._all_blocks():
            match block:
                case ToolChange(type="tool_removal", tool=NamedTool(name=name)):
                    hidden.add(name)
                case ToolReference(tool_name=name) | ToolChange(tool=NamedTool(name=name)):
                    hidden.discard(name)
                case ToolChange(tool=DefinedTool(definition=added)):
                    tools = [*(tool for tool in tools if tool.name != added.name), added]
                    hidden.discard(added.name)
        return [tool for tool in tools if tool.name not in hidden]

    def _all_blocks(self) -> Iterator[AnyBlock]:
        for message in self.messages:
            for block in message.content:
                yield from block.content if isinstance(block, ToolResult) else [block]


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def _document(self) -> Json:
        content = [_content_block(block, ended=True) for block in self._blocks]
        return self._message() | {"content": content} | self._ending()

    def _started(self) -> Events:
        yield {"type": "message_start", "message": self._message()}

    def _opened(self, block: Block) -> Events:
        content = _content_block(block, ended=False)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grown(self, block: Block, text: str) -> Events:
        yield _delta(block, *_DELTAS[block.kind], "" if self._is_held(block) else text)

    def _is_held(self, block: Block) -> bool:
        """The SDKs make a clean object of any part of a call's input, so they get it at its end."""
        return block.kind == "call" and block.name not in self._request.for_reply

    def _closed(self, block: Block) -> Events:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.id)
        elif self._is_held(block):
            yield _delta(block, *_DELTAS[block.kind], dumps(_input(block)))
        yield {"type": "content_block_stop", "index": block.index}

    def _finished(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._tokens()}
        yield {"type": "message_stop"}

    def _failed(self, error: Exception) -> Events:
        yield describe_for_anthropic(error)[1]

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._tokens(),
        }

    def _ending(self) -> Json:
        reason, stop = "end_turn", None
        if self._reader.cut_short:
            reason = "max_tokens"
        elif self._reader.called:
            reason = "tool_use"
        elif stop := self._reader.stop_string:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _tokens(self) -> Json:
        """Unlike OpenAI's, its count of input tokens leaves out those that were cached."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content_block(block: Block, *, ended: bool) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":  # nothing checks a signature, but clients drop a block with none
        return {"type": "thinking", "thinking": block.text, "signature": block.id if ended else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> Json:
    """A call's arguments. Part of them is never passed off as the whole."""
    arguments = call.arguments
    return {"invalid_json": call.text} if arguments is None else arguments
