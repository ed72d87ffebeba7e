"""A chat's messages and tools, as clients send them and as templates take them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from mixfleet.api.http.text.tool_formats import TOOL_NAME, Schema

UNSUPPORTED_CODE: Final = "unsupported_parameter"


def unsupported(message: str) -> PydanticCustomError:
    """Make the error that a validator raises for a valid value that asks for a feature we lack."""
    return PydanticCustomError(UNSUPPORTED_CODE, "{message}", {"message": message})


def _whole(value: object) -> object:
    """Take 16.0 for an integer, since JSON has one kind of number."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]


class Object(BaseModel):
    """The base of every JSON object in a request. It is strict, and takes a null for absent."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("should be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


Json = dict[str, Any]


def _text(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        match part:
            case {"type": "text", "text": str()}:
                pass
            case {"type": str(kind)} if kind != "text":
                raise unsupported(f"parts of type '{kind}' are not supported, only text")
            case _:
                raise ValueError('each part should look like {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


def _decoded(arguments: object) -> object:
    """Parse a call's arguments, which clients send as a string and templates want as an object.

    It is whatever the model wrote, and a chat must be able to go on after a broken call.
    """
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError):
        if isinstance(decoded := from_json(arguments.strip() or "{}"), dict):
            return decoded
    return {"invalid_json": arguments}


class Function(Object):
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str = ""
    parameters: Schema = Field(default_factory=dict)
    strict: bool = False

    @model_validator(mode="after")
    def _require_an_object(self) -> Self:
        match {"type": "object", "properties": {}, "required": []} | self.parameters:
            case {"type": "object", "properties": {}, "required": [*names]}:
                if all(isinstance(name, str) for name in names):
                    return self
        raise ValueError("parameters should be the JSON Schema of an object")


class Tool(Object):
    type: Literal["function"]
    function: Function


class FunctionCall(Object):
    name: str
    arguments: Annotated[Json, BeforeValidator(_decoded)] = Field(default_factory=dict)


class ToolCall(Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Object):
    # A template may read `name`, `tool_call_id` or `reasoning_content`.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    tool_calls: list[ToolCall] = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_what_its_role_needs(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message may have tool_calls")
        if "function_call" in self.model_fields_set:
            raise unsupported("function_call is not supported. Use tool_calls")
        return self

    def for_template(self) -> Json:
        return self.model_dump(exclude=None if self.tool_calls else {"tool_calls"})


M = TypeVar("M", bound=ChatMessage)


def results_in_order(messages: Sequence[M]) -> list[M]:
    """Put the results of each message's calls in the calls' order. Most templates show no ids."""
    ordered, places = list(messages), dict[str, int]()
    for _, group in groupby(enumerate(messages), lambda each: each[1].role == "assistant"):
        run = list(group)
        results = {at: str(getattr(m, "tool_call_id", None)) for at, m in run if m.role == "tool"}
        if all(id in places for id in results.values()):
            origins = sorted(results, key=lambda at: places[results[at]])
            for at, origin in zip(results, origins, strict=True):
                ordered[at] = messages[origin]
        ids = [call.id for _, message in run for call in message.tool_calls]
        places = {id: place for place, id in enumerate(ids)} if len({*ids}) == len(ids) else {}
    return ordered
