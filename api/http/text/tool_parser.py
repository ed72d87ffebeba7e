"""Sorts a model's text into reasoning, content and tool calls, while it streams."""

import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic_core import from_json

from mixfleet.api.http.text.tool_formats import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    TOOL_NAME,
    TURN,
    Schema,
    Tags,
    Thinking,
    ToolFormat,
    branches,
    is_text,
)

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]


class Cursor:
    """Reads text that is still arriving, so that a parser can be written as if it had it all.

    Each way to read is a generator that yields while it needs more text. None decides anything on
    part of a mark, so where the text was cut changes no result.
    """

    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back
        self.ended = False  # once it is, nothing yields

    def until(self, *marks: str, sink: Sink | None = None) -> Parsing[str | None]:
        """Go past the mark that ends first, and return it. `sink` gets the text before it."""
        while True:
            found = [
                (at + len(mark), at) for mark in marks if (at := self.text.find(mark, self.at)) >= 0
            ]
            end, start = min(found) if found else (self._undecided(marks),) * 2
            if sink and start > self.at:
                sink(self.text[self.at : start])
            self.at = end
            if found or self.ended:
                return self.text[start:end] or None
            yield

    def before(self, *marks: str) -> Parsing[str]:
        """The text up to a mark, which is left to read. Without one, it is empty."""
        start = self.at
        mark = yield from self.until(*marks)
        self.at -= len(mark or "")
        return self.text[start : self.at] if mark else ""

    def skip(self, *marks: str, spaced: bool = True) -> Parsing[bool]:
        """Go past these marks and any white space before each, if they are next. Else stay."""
        start = self.at
        for mark in marks:
            while spaced and (yield from self._more()) and self.text[self.at].isspace():
                self.at += 1
            for letter in mark:
                if not (yield from self._more()) or self.text[self.at] != letter:
                    self.at = start
                    return False
                self.at += 1
        return True

    def _more(self) -> Parsing[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def _undecided(self, marks: tuple[str, ...]) -> int:
        """Where the end of the text might begin a mark."""
        text, earliest = self.text, len(self.text)
        for mark in () if self.ended else marks:
            at = max(self.at, len(text) - len(mark))
            while (at := text.find(mark[0], at, earliest)) >= 0:
                if mark.startswith(text[at:]):
                    earliest = at
                at += 1
        return earliest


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
    """Parses one choice. A call is announced once its name is known; any other is content."""

    def __init__(
        self, thinking: Thinking | None, markup: ToolFormat, tools: Mapping[str, Schema]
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

    def _message(self, thinking: Thinking | None) -> Parsing[None]:
        cursor = self._cursor
        opened = thinking in ("open", "optional") and (yield from cursor.skip(THINK))
        if opened or thinking == "open":
            yield from cursor.until(END_THINK, sink=self._emit_reasoning)
        yield from self._turns() if self._markup.turns else self._text_with_calls()
        if not self._calls:
            self._delta.content += self._content.held

    def _turns(self) -> Parsing[None]:
        """Read GLM-4's turns. No mark tells a call from text, so only offered tools count."""
        while True:
            for name in self._tools:
                if (yield from self._cursor.skip(name, "{")):
                    self._begin(name)
                    self.called = yield from self._rest_of_object(self._emit_arguments, TURN)
                    break
            if not (yield from self._cursor.until(TURN, sink=self._emit_content)):
                return

    def _text_with_calls(self) -> Parsing[None]:
        cursor, tags = self._cursor, self._markup.tags
        openings = [CALL] if self._tools else []
        while (yield from cursor.until(*openings, sink=self._emit_content)):
            start, calls = cursor.at, self._calls
            yield from self._tagged_call(tags) if tags else self._json_call()
            if self._calls == calls:
                cursor.at = start
                self._emit_content(CALL)

    def _json_call(self) -> Parsing[None]:
        cursor = self._cursor
        if not (yield from cursor.skip("{")):
            return
        start = cursor.at
        name = (yield from cursor.skip('"name"', ":", '"')) and (yield from cursor.before('"'))
        if _is_name(name) and (yield from cursor.skip('"', ",", '"arguments"', ":", "{")):
            self._begin(str(name))
            self.called = yield from self._rest_of_object(self._emit_arguments)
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
        self._emit_arguments(_dumps(arguments)[1:])
        self.called = True
        return True

    def _rest_of_object(self, sink: Sink, end: str = END_CALL) -> Parsing[bool]:
        """Read a JSON object from after its first brace. `end` cuts it short, outside a string."""
        depth, quoted = 1, False
        while depth:
            marks = ('"', '\\"', "\\\\") if quoted else ('"', "{", "}", end)
            mark = yield from self._cursor.until(*marks, sink=sink)
            if mark is None or mark == end:
                self._cursor.at -= len(mark or "")
                return False
            sink(mark)
            quoted ^= mark == '"'
            depth += {"{": 1, "}": -1}.get(mark, 0)
        return True

    def _tagged_call(self, tags: Tags) -> Parsing[None]:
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
            self._emit_arguments(f"{comma}{_dumps(key)}: ")
            yield from self._value(tags, branches(schemas.get(key)))
            comma = ", "
        if mark:
            self._emit_arguments("}")
            self.called = True

    def _value(self, tags: Tags, options: list[Schema]) -> Parsing[None]:
        """Read one argument.

        Only its schema tells 007 from a number. A string streams as it comes.
        """
        cursor, ends = self._cursor, (tags.padding + tags.value[1], tags.value[1])
        yield from cursor.skip(tags.padding, spaced=False)
        if all(map(is_text, options)):
            self._emit_arguments('"')
            if (
                yield from cursor.until(
                    *ends, sink=lambda text: self._emit_arguments(_dumps(text)[1:-1])
                )
            ):
                self._emit_arguments('"')
        else:
            parts: list[str] = []
            if (yield from cursor.until(*ends, sink=parts.append)):
                self._emit_arguments(_as_json("".join(parts), options))

    def _emit_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._reasoning.add(text)

    def _emit_content(self, text: str) -> None:
        self._delta.content += self._content.add(text)

    def _begin(self, name: str) -> None:
        self._delta.calls.append(CallDelta(self._calls, name, "{"))
        self._calls += 1
        self.called = False

    def _emit_arguments(self, text: str) -> None:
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
    """An argument's text as JSON: itself if the schema might mean that, or else a string."""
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
    """Parse JSON, or give NotImplemented."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return NotImplemented


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
