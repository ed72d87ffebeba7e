"""The bodies of completion requests.

Clients send nulls and keys of their own, so both are accepted. A feature that we know of and lack
is refused, because ignoring it would return an answer that the client did not ask for.
"""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json, to_json

from mixfleet.api.http.errors import TOO_LONG_CODE, RequestError
from mixfleet.api.http.openai.chat import (
    UNSUPPORTED_CODE,
    ChatMessage,
    Integer,
    Object,
    Tool,
    results_in_order,
)
from mixfleet.api.http.text.tool_formats import Schema

if TYPE_CHECKING:
    from mixfleet.api.http.text.tokenizer import Tokenizer

Unsupported = Mapping[str, tuple[object, ...]]

MAX_MESSAGES = 16_384
MAX_TOOLS = 1024
MAX_EMBEDDED = 2048  # as with OpenAI
MAX_SCHEMA_BYTES = 2**20  # of each of `tools`, `response_format` and `chat_template_kwargs`
MAX_STOPS, MAX_STOP_CHARS = 64, 1024

# Parameters of OpenAI, vLLM and llama.cpp that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    # Other kinds of answer.
    "best_of": (1,),
    "echo": (False,),
    "prompt_logprobs": (),
    "modalities": (["text"],),
    "audio": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    # Sampling.
    "typical_p": (1,),
    "min_tokens": (0,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    # Other spellings of tools and of constrained output.
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "grammar": ("",),
    # The prompt.
    "suffix": ("",),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "documents": ([],),
    "chat_template": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


def json_object(body: bytes) -> dict[str, object]:
    try:
        # Unlike the standard parser, this one refuses lone surrogates and endless nesting.
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body should be a JSON object.")
    return document


def model_in(body: bytes) -> str | None:
    """The name of the model that a request is for, if it gives one."""
    if not isinstance(name := json_object(body).get("model"), str | None):
        raise RequestError("model: Input should be a valid string.", "model")
    return name


def _refuse_unsupported(document: dict[str, object], unsupported: Unsupported) -> None:
    for name, neutral in unsupported.items():
        value = document.get(name)
        # Python holds 0 equal to False, but JSON does not.
        if value is None or any(
            value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral
        ):
            continue
        remedy = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
        raise RequestError(
            f"'{name}' is not supported. Leave it out{remedy}.", name, code=UNSUPPORTED_CODE
        )


def _refuse_oversized(document: dict[str, object], history: str) -> None:
    """Apply the limits whose excess would make even validation slow."""
    messages, tools = document.get(history), document.get("tools")
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"A chat may have {MAX_MESSAGES:,} messages, and this has {len(messages):,}.",
            history,
            code=TOO_LONG_CODE,  # at which clients shorten their history
        )
    if isinstance(tools, list) and len(tools) > MAX_TOOLS:
        raise RequestError(
            f"A chat may have {MAX_TOOLS:,} tools, and this has {len(tools):,}.", "tools"
        )
    for name in ("tools", "response_format", "chat_template_kwargs"):
        if name in document and (size := len(to_json(document[name]))) > MAX_SCHEMA_BYTES:
            raise RequestError(
                f"{name} may take {MAX_SCHEMA_BYTES:,} bytes, and this takes {size:,}.", name
            )


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and all(type(token) is int for token in value)
    )


def _prompts(value: object) -> object:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise ValueError("should be a string, a list of token ids, or a list of either")


def _false_is_absent(value: object) -> object:
    return None if value is False else value


def _token_id(key: object) -> int:
    if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 10:
        return int(key)
    raise ValueError("should be a token id")


def _tool_choice(value: object) -> object:
    match value:
        case "none" | "auto" | "required":
            return value
        case {"type": "function", "function": {"name": str()}}:
            return Tool.model_validate(value)
    raise ValueError(
        'should be "none", "auto", "required" or {"type": "function", "function": {"name": "..."}}'
    )


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


Alternatives = Annotated[Integer, Field(ge=0, le=20)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


class NamedSchema(Object):
    body: Schema = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _require_a_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs a json_schema, and no other takes one")
        return self

    @property
    def rules(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Object):
    """The body of a request to any route."""

    unsupported: ClassVar[Unsupported] = {}
    history: ClassVar[str | None] = None  # the key that holds a chat's messages

    model: str | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.from_document(json_object(body))

    @classmethod
    def from_document(cls, document: dict[str, object]) -> Self:
        _refuse_unsupported(document, cls.unsupported)
        _refuse_oversized(document, cls.history or "messages")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            code = UNSUPPORTED_CODE if first["type"] == UNSUPPORTED_CODE else None
            raise RequestError(f"{param}: {cause}.", param, code=code) from None


class EmbeddingRequest(Body):
    input: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)

    @field_validator("input")
    @classmethod
    def _require_some(cls, inputs: list[str | list[int]]) -> list[str | list[int]]:
        if not all(inputs):
            raise ValueError("should not be empty")
        if len(inputs) > MAX_EMBEDDED:
            raise ValueError(f"may have {MAX_EMBEDDED:,} texts, and this has {len(inputs):,}")
        return inputs


class GenerationRequest(Body):
    """What chat and text completions share."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED
    # Whether a `max_tokens` that the context has no room for is lowered, instead of refused.
    lowers_max_tokens: ClassVar[bool] = False

    n: Integer = Field(1, ge=1, le=128)
    max_tokens: Integer | None = Field(None, ge=1)
    max_completion_tokens: Integer | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: Integer = Field(0, ge=-1)  # both 0 and -1 keep every token
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(
        1.0, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[Annotated[int, PlainValidator(_token_id)], Bias] = Field({}, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    seed: Integer | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = Field([])
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no logprobs."""

    @property
    def choices(self) -> int:
        return self.n


class CompletionRequest(GenerationRequest):
    unsupported = UNSUPPORTED | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
        "reasoning_effort": (),
    }

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    add_special_tokens: bool = True
    logprobs: Annotated[Alternatives | None, BeforeValidator(_false_is_absent)] = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class Message(ChatMessage):
    """A message that may have images. Its `content` is then its text alone."""

    parts: list[dict[str, Any]] = Field([], exclude=True)  # all of them, if any is an image

    @model_validator(mode="before")
    @classmethod
    def _set_images_apart(cls, message: object) -> object:
        if not isinstance(message, dict):
            return message
        content = message.get("content")
        if not (isinstance(content, list) and any(map(_is_image, content))):
            return message | {"parts": []}
        texts = [part for part in content if not _is_image(part)]
        return message | {"content": texts, "parts": content}


class ChatRequest(GenerationRequest):
    history = "messages"

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = None
    add_special_tokens: bool = False  # the template writes its own
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([])
    tool_choice: Annotated[str | Tool, PlainValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def has_images(self) -> bool:
        return any(message.parts for message in self.messages)

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model is shown, and may be heard to call."""
        return [] if self.tool_choice == "none" else self.tools

    @field_validator("messages")
    @classmethod
    def _order_results(cls, messages: list[Message]) -> list[Message]:
        return results_in_order(messages)

    @field_validator("top_logprobs")
    @classmethod
    def _require_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("needs logprobs to be true")
        return count

    @field_validator("tools")
    @classmethod
    def _require_unlike_names(cls, tools: list[Tool]) -> list[Tool]:
        for name, count in Counter(tool.function.name for tool in tools).items():
            if count > 1:
                raise ValueError(f"{count} functions are called '{name}'")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _require_the_tool(cls, choice: str | Tool, info: ValidationInfo) -> str | Tool:
        names = [tool.function.name for tool in info.data.get("tools", ())]
        if isinstance(choice, Tool) and choice.function.name not in names:
            raise ValueError(f"'{choice.function.name}' is not among the tools")
        if choice == "required" and not names:
            raise ValueError("'required' needs tools")
        return choice


class TranslatedChat(ChatRequest):
    lowers_max_tokens = True  # agents ask for tens of thousands, however long their prompt


class Translation(Body):
    """A request in another API, which is served as the chat that it amounts to."""

    # These mean what they do in a chat, which checks them.
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    seed: Integer | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @abstractmethod
    def as_chat(self, tokenizer: "Tokenizer") -> dict[str, Any]:
        """Its own fields, as those of a chat completion."""

    def require_answerable(self) -> None:
        """Raise RequestError if it makes a prompt, but not one that gets the answer it asks for."""

    def for_reply(self) -> Any:
        """Whatever its reply needs to know of it."""

    def translated(self, tokenizer: "Tokenizer") -> ChatRequest:
        shared = {name: getattr(self, name) for name in Translation.model_fields}
        return TranslatedChat.from_document(shared | self.as_chat(tokenizer))
