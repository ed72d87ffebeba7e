"""Gathers another API's blocks and items into the messages of a chat."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import PlainValidator

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import Object, unsupported
from mixfleet.api.http.text.tokenizer import Tokenizer

Json = dict[str, Any]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class Text(Object):
    text: str

    def part(self) -> Json:
        return text_part(self.text)


def by_type(
    what: str, models: Mapping[str, type[Object]], default: str | None = None
) -> PlainValidator:
    """A validator that reads an object by its `type`, and says so if that is one we lack."""

    def validate(value: object) -> Object:
        kind = value.get("type") or default if isinstance(value, dict) else None
        if not isinstance(kind, str):
            raise ValueError("should be a JSON object with a type")
        if kind not in models:
            raise unsupported(f"{what} of type '{kind}' are not supported here")
        return models[kind].model_validate(value)

    return PlainValidator(validate)


def listed(kind: str, key: str = "text", **others: str) -> Any:
    """A function that takes a string for a list of one object of this kind."""
    return lambda value: [{"type": kind, key: value, **others}] if isinstance(value, str) else value


def accepted_effort(effort: str | None, tokenizer: Tokenizer) -> str | None:
    """The reasoning effort to ask the template for. Agents send one whatever the model is."""
    for each in (effort, "minimal") if effort == "none" else (effort,):
        with suppress(RequestError):
            tokenizer.effort_variables(each)
            return each
    return None


class Conversation:
    """Builds messages in the shape that templates expect.

    A role's consecutive parts make one message. Results follow in the order of their calls, as
    most templates show no ids, and the images in them come after as the user's.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._calls: dict[str, tuple[int, str]] = {}  # the place and name of each, by id
        self._results: list[Json] = []  # that are yet to be put in order

    def messages(self) -> list[Json]:
        self._place_results()
        return self._messages

    def say(self, role: str, parts: Sequence[Json]) -> None:
        if parts:
            self._message(role)["content"] += parts

    def reason(self, text: str) -> None:
        if text:
            message = self._message("assistant")
            message["reasoning_content"] = message.get("reasoning_content", "") + text

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        calls = self._message("assistant").setdefault("tool_calls", [])
        self._calls[id] = len(calls), name
        function = {"name": name, "arguments": arguments}
        calls.append({"id": id, "type": "function", "function": function})

    def result(self, id: str, parts: Sequence[Json]) -> None:
        named = {"name": self._calls[id][1]} if id in self._calls else {}
        self._results.append({"role": "tool", "tool_call_id": id, "content": parts, **named})

    def _message(self, role: str) -> Json:
        self._place_results()
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _place_results(self) -> None:
        results, self._results, images = self._results, [], list[Json]()
        for each in sorted(results, key=lambda r: self._calls.get(r["tool_call_id"], (0,))[0]):
            images += (part for part in each["content"] if part["type"] != "text")
            texts = [part for part in each["content"] if part["type"] == "text"]
            self._messages.append(each | {"content": texts})
        if images:
            self._messages.append({"role": "user", "content": images})
