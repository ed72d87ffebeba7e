"""Sorts a model's text into reasoning, content and tool calls, while it streams."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic_core import from_json

from mixfleet.api.http.cursor import Cursor, Reading, Sink
from mixfleet.api.http.markup import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    TOOL_NAME,
    TURN,
    Markup,
    Schema,
    Tags,
    Thinking,
    branches,
    is_text,
)

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja has shown them


@dataclass
class CallDelta:
    index: int
    name: str | None = None  # in a call's first only
    arguments: str = ""


@dataclass
class Delta:
    """What some text adds to a message."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        self.reasoning += later.reasoning
        self.content += later.content
        for call in later.calls:
            if call.name is None:
                self.calls[-1].arguments += call.arguments
            else:
                self.calls.append(call)


class MessageParser:
    """A call is announced once its name is known. What never gets that far is content."""

    def __init__(
        self, thinking: Thinking | None, markup: Markup, tools: Mapping[str, Schema]
    ) -> None:
        """`tools` has each one's parameters. With none, no text is taken for a call."""
        self.called = False  # whether it has made calls, and finished the last
        self._markup, self._tools = markup, tools
        self._calls = 0
        self._cursor, self._delta = Cursor(), Delta()
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._reading = self._message(thinking)

    def add(self, text: str, *, last: bool) -> Delta:
        self._cursor.text += text
        self._cursor.ended = last
        self._delta = Delta()
        next(self._reading, None)
        return self._delta

    def _message(self, thinking: Thinking | None) -> Reading[None]:
        cursor = self._cursor
        opened = thinking in ("open", "optional") and (yield from cursor.skip(THINK))
        if opened or thinking == "open":
            yield from cursor.until(END_THINK, sink=self._think)
        yield from self._turns() if self._markup.turns else self._text_with_calls()
        if not self._calls:
            self._delta.content += self._content.held

    def _turns(self) -> Reading[None]:
        """No mark tells a call from text, so only a tool that was offered can be called."""
        while True:
            for name in self._tools:
                if (yield from self._cursor.skip(name, "{")):
                    self._begin(name)
                    self.called = yield from self._rest_of_object(self._argue, TURN)
                    break
            if not (yield from self._cursor.until(TURN, sink=self._say)):
                return

    def _text_with_calls(self) -> Reading[None]:
        cursor, tags = self._cursor, self._markup.tags
        while (yield from cursor.until(*[CALL] * bool(self._tools), sink=self._say)):
            start, calls = cursor.at, self._calls
            yield from self._tagged_call(tags) if tags else self._json_call()
            if self._calls == calls:
                cursor.at = start
                self._say(CALL)

    def _json_call(self) -> Reading[None]:
        cursor = self._cursor
        if not (yield from cursor.skip("{")):
            return
        start = cursor.at
        name = (yield from cursor.skip('"name"', ":", '"')) and (yield from cursor.before('"'))
        if _is_name(name) and (yield from cursor.skip('"', ",", '"arguments"', ":", "{")):
            self._begin(str(name))
            self.called = yield from self._rest_of_object(self._argue)
        else:  # in any other shape, it has to be read whole
            cursor.at = start
            yield from self._rest_of_object(len)
            if not self._whole_call(cursor.text[start - 1 : cursor.at]):
                return
        yield from cursor.before(END_CALL, CALL)
        yield from cursor.skip(END_CALL)

    def _whole_call(self, text: str) -> bool:
        call = _loads(text)
        if not isinstance(call, dict) or not _is_name(call.get("name")):
            return False
        arguments = call.get("arguments") or call.get("parameters") or {}
        arguments = _loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            return False
        self._begin(call["name"])
        self._argue(_dumps(arguments)[1:])
        self.called = True
        return True

    def _rest_of_object(self, sink: Sink, end: str = END_CALL) -> Reading[bool]:
        """From after its first brace. Only outside a string does the call's end cut it short."""
        depth, quoted = 1, False
        while depth:
            marks = ('"', '\\"', "\\\\") if quoted else ('"', "{", "}", end)
            mark = yield from self._cursor.until(*marks, sink=sink)
            if mark is None or mark == end:
                self._cursor.at -= len(mark or "")
                return False
            sink(mark)
            quoted ^= mark == '"'
            depth += (mark == "{") - (mark == "}")
        return True

    def _tagged_call(self, tags: Tags) -> Reading[None]:
        cursor = self._cursor
        if not (yield from cursor.skip(tags.name[0])):
            return
        if not _is_name(name := (yield from cursor.before("\n", "<", ">")).rstrip()):
            return
        self._begin(name)
        schemas, comma = self._tools.get(name, {}).get("properties", {}), ""
        while (mark := (yield from cursor.until(tags.key[0], END_CALL))) == tags.key[0]:
            key = (yield from cursor.before(tags.key[1])).strip()
            if not (yield from cursor.skip(*filter(None, (tags.key[1], tags.value[0])))):
                continue
            self._argue(f"{comma}{_dumps(key)}: ")
            yield from self._value(tags, branches(schemas.get(key)))
            comma = ", "
        if mark:
            self._argue("}")
            self.called = True

    def _value(self, tags: Tags, options: list[Schema]) -> Reading[None]:
        """Only its schema tells 007 from a number. A string is passed on as it comes."""
        cursor, ends = self._cursor, (tags.padding + tags.value[1], tags.value[1])
        yield from cursor.skip(tags.padding, spaced=False)
        if all(map(is_text, options)):
            self._argue('"')
            if (yield from cursor.until(*ends, sink=lambda text: self._argue(_dumps(text)[1:-1]))):
                self._argue('"')
        else:
            parts: list[str] = []
            if (yield from cursor.until(*ends, sink=parts.append)):
                self._argue(_as_json("".join(parts), options))

    def _think(self, text: str) -> None:
        self._delta.reasoning += self._reasoning.add(text)

    def _say(self, text: str) -> None:
        self._delta.content += self._content.add(text)

    def _begin(self, name: str) -> None:
        self._delta.calls.append(CallDelta(self._calls, name, "{"))
        self._calls += 1
        self.called = False

    def _argue(self, text: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append(CallDelta(self._calls - 1))
        self._delta.calls[-1].arguments += text


class _Trimmer:
    """Drops the first line breaks, and holds back white space until something follows it."""

    def __init__(self) -> None:
        self.held = ""
        self._begun = False

    def add(self, text: str) -> str:
        text = self.held + text if self._begun else (self.held + text).lstrip("\n")
        kept = text.rstrip()
        self.held = text[len(kept) :]
        self._begun |= bool(kept)
        return kept


def _as_json(text: str, options: list[Schema]) -> str:
    """As it is, if it is JSON that the schema might mean. Otherwise it is a string."""
    literal = PYTHON_WORDS.get(text.strip(), text.strip())
    value, types = _loads(literal), [option.get("type") for option in options]
    if value is NotImplemented:
        return _dumps(text)
    if value is None and "null" in types:
        return literal
    only_strings = all(kind in ("string", "null") for kind in types)
    return _dumps(text) if only_strings and not isinstance(value, str) else literal


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(TOOL_NAME, name))


def _loads(text: str) -> object:
    """NotImplemented if it is not JSON."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return NotImplemented


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
