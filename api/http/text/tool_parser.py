"""Sorts a model's text into reasoning, content and tool calls, while it streams."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mixfleet.api.http.text.arguments import Parameters, dumps, loads
from mixfleet.api.http.text.cursor import Cursor, Parsing, Sink
from mixfleet.api.http.text.tag_reader import TagReader
from mixfleet.api.http.text.tool_formats import (
    CHANNEL,
    END_MESSAGE,
    MESSAGE,
    NAME_LETTER,
    START,
    TOOL_NAME,
    TURN,
    Schema,
    Thinking,
    ToolFormat,
)

_NAME = re.compile(TOOL_NAME)
_CALL_KEYS = {"name", "type", "id", "parameters"}  # of a call in JSON, besides its arguments
_STRAY_LETTER = re.compile(r"[\s`{}>,.;]")
_RECIPIENT = re.compile(rf"\bto=(functions\.)?({TOOL_NAME})")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")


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
        self.called = False  # whether it has finished a call
        self._markup, self._syntax, self._tools = markup, markup.calls, tools
        self._calls = 0
        self._cursor, self._delta = Cursor(), Delta()
        self._reasoning, self._content = _Trimmer(), _Trimmer()
        self._reading = self._message(thinking)

    def add(self, text: str, *, last: bool, cut: bool = False) -> Delta:
        """`cut` means that a limit or a stop ends the text, and not the model."""
        self._cursor.add(text, last=last, cut=cut)
        self._delta = Delta()
        next(self._reading, None)
        return self._delta

    def _message(self, thinking: Thinking | None) -> Parsing[None]:
        if self._markup.channels:
            yield from self._channels()
        else:
            unused = yield from self._thought(thinking)
            yield from self._turns() if self._markup.turns else self._text_with_calls(unused)
        if not self._calls:
            self._delta.content += self._content.held

    def _thought(self, thinking: Thinking | None) -> Parsing[list[str]]:
        """Read any reasoning. If a call ends it, return the mark that should have."""
        if not self._markup.think or thinking not in ("open", "optional"):
            return []
        cursor, (begin, end) = self._cursor, self._markup.think
        if not (yield from cursor.skip(begin)) and thinking == "optional":
            return []
        marks = [end, self._syntax.opening] if self._tools and not self._markup.turns else [end]
        draft = None  # where the first call begins that more reasoning has followed
        while (
            mark := (yield from cursor.until(*marks, sink=self._emit_reasoning))
        ) and mark != end:
            start = cursor.at - len(mark)
            if (yield from self._names_a_tool()):
                is_last = yield from self._pass_calls(end)
                if is_last and (draft is None or (yield from cursor.peek(end))):
                    cursor.at = start
                    return [end]
                draft = start if draft is None else draft
            self._emit_reasoning(cursor.text[start : cursor.at])
        if draft is not None and not mark and not cursor.is_cut:
            cursor.at = draft  # it never ended its reasoning, so it took that for its answer
            yield from self._text_with_calls([])
            self._delta.content = self._content.held = ""  # which has gone out as reasoning
        return []

    def _names_a_tool(self) -> Parsing[bool]:
        """Tell a call from reasoning about the format, after its opening."""
        cursor, syntax, start = self._cursor, self._syntax, self._cursor.at
        yield from cursor.skip(*syntax.after_opening.split())
        before_name = ("{", '"name"', ":", '"') if syntax.is_object else syntax.before_name.split()
        if (yield from cursor.skip(*before_name, "")):
            does = (yield from cursor.run_of(NAME_LETTER)) in self._tools
        else:
            does = syntax.is_object and (yield from cursor.skip("{", '"arguments"'))
        cursor.at = start
        return does

    def _pass_calls(self, end: str) -> Parsing[bool]:
        """Go past the calls in a row in reasoning, and say whether they are the last of it."""
        cursor, syntax, start = self._cursor, self._syntax, self._cursor.at
        marks, depth = [*filter(None, (syntax.opening, syntax.closing.strip(), end))], 1
        while (mark := (yield from cursor.until(*marks))) and mark != end:
            depth += 1 if mark == syntax.opening else -1
            if not depth and not (yield from cursor.peek(syntax.opening)):
                break
        cursor.at -= len(end) if mark == end else 0
        if (yield from cursor.is_over()):
            return not cursor.is_cut
        endings = syntax.closings if syntax.tags else (*syntax.closings, "}")
        is_closed = cursor.text[start : cursor.at].rstrip().endswith(endings)
        return is_closed and (yield from cursor.peek(end))

    def _channels(self) -> Parsing[None]:
        """Read the harmony format's messages. A header says what each one is."""
        cursor = self._cursor
        if not (yield from cursor.peek(CHANNEL, START, MESSAGE, "to=")):
            yield from self._body(self._emit_content)
        while True:
            header = yield from cursor.before(MESSAGE)
            if not (yield from cursor.skip(MESSAGE)):
                return
            to, channel = _RECIPIENT.search(header), _CHANNEL_NAME.search(header)
            if to and self._tools and (to[1] or to[2] in self._tools):
                self._begin(to[2], "")
                arguments = yield from self._body(self._emit_arguments)
                if not arguments and (yield from cursor.is_over()) and not cursor.is_cut:
                    self._emit_arguments(arguments := "{}")
                self.called |= isinstance(loads(arguments), dict)
            elif channel and channel[1] != "final" and (to or channel[1] == "analysis"):
                self._reasoning.break_line()
                yield from self._body(self._emit_reasoning)
            else:
                self._content.break_line()
                yield from self._body(self._emit_content)

    def _body(self, sink: Sink) -> Parsing[str]:
        """Read the text of one harmony message, up to its end or the next one's header."""
        cursor, start = self._cursor, self._cursor.at
        mark = yield from cursor.until(END_MESSAGE, START, CHANNEL, sink=sink)
        cursor.at -= len(mark or "")
        return cursor.text[start : cursor.at]

    def _turns(self) -> Parsing[None]:
        """Read GLM-4's turns. No mark tells a call from text, so only offered tools count."""
        while True:
            for name in self._tools:
                if (yield from self._cursor.skip(name, "{")):
                    yield from self._json_arguments(name, TURN)
                    break
            if not (yield from self._cursor.until(TURN, sink=self._emit_content)):
                return

    def _text_with_calls(self, unused: list[str]) -> Parsing[None]:
        """Read the rest of an answer. The marks in `unused` are dropped."""
        syntax = self._syntax
        if syntax.is_unmarked and (yield from self._begins_like_a_call()):
            yield from self._calls_after("", offered=True)
        marks = [*syntax.openings, *unused] if self._tools else []
        while mark := (yield from self._cursor.until(*marks, sink=self._emit_content)):
            if mark in unused or (yield from self._calls_after(mark, mark != syntax.opening)):
                continue
            if not syntax.is_unmarked:  # whose opening is a hint, and no text
                self._emit_content(mark)

    def _begins_like_a_call(self) -> Parsing[bool]:
        """Tell a call from an answer in JSON, early enough to stream that."""
        cursor, start = self._cursor, self._cursor.at
        if not self._tools or not (yield from cursor.skip("{")):
            return False
        if (yield from cursor.skip('"name"', ":", '"')):
            yield from cursor.run_of(NAME_LETTER)
            yield from cursor.skip('"', ",")
        does = yield from cursor.peek('"parameters"', '"arguments"')
        cursor.at = start
        does = does or (yield from cursor.skip("{", '"type"', ":", '"function"'))
        cursor.at = start
        return does

    def _calls_after(self, mark: str, offered: bool) -> Parsing[bool]:
        """Read the calls that this mark opens. If there are none, stay.

        With `offered`, the first has to name one of the tools.
        """
        cursor, syntax = self._cursor, self._syntax
        start = cursor.at
        if mark in syntax.openings[1:]:
            cursor.at -= len(mark)
        else:
            yield from cursor.skip(*syntax.after_opening.split())
        if not (yield from self._call(offered)):
            cursor.at = start
            return False
        while syntax.separator is not None:
            start = cursor.at
            if not (
                (yield from cursor.skip(*syntax.separator.split()))
                and (yield from self._call(offered=False))
            ):
                cursor.at = start
                break
        yield from self._drop_through(syntax.closing.strip())
        return True

    def _call(self, offered: bool) -> Parsing[bool]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.is_object:
            return (yield from self._object_call(offered))
        if not (yield from cursor.skip(*syntax.before_name.split(), "")):
            return False
        if not self._is_name(name := (yield from cursor.run_of(NAME_LETTER)), offered):
            return False
        if syntax.around_id and (yield from cursor.skip(syntax.around_id[0], "")):
            yield from cursor.run_of(NAME_LETTER)
        after_name = syntax.after_name.split()
        is_named = bool(after_name) and (yield from cursor.skip(*after_name))
        if (yield from cursor.skip("{")):
            yield from self._json_arguments(name, *syntax.closings, *syntax.openings)
        elif syntax.tags:
            parameters = Parameters(self._tools.get(name, {}))
            reader = TagReader(cursor, syntax, syntax.tags, parameters, self._emit_arguments)
            if not (yield from reader.begins(surely=name in self._tools)):
                return False
            self._begin(name)
            self.called |= yield from reader.arguments()
        elif is_named and (yield from cursor.peek(*syntax.closings)):
            self._begin(name, "{}")
            self.called = True
        else:
            return False
        yield from self._drop_through(syntax.after_arguments.strip("\n`"))
        return True

    def _object_call(self, offered: bool) -> Parsing[bool]:
        cursor, ends = self._cursor, (*self._syntax.closings, *self._syntax.openings)
        if not (yield from cursor.skip("{")):
            return False
        start = cursor.at
        name = (yield from cursor.skip('"name"', ":", '"')) and (yield from cursor.before('"'))
        for key in ('"arguments"', '"parameters"') if self._is_name(name, offered) else ():
            if (yield from cursor.skip('"', ",", key, ":", "{")):
                yield from self._json_arguments(str(name), *ends)
                yield from self._rest_of_object(ends)
                return True
        cursor.at = start  # in any other shape, it has to be read whole
        yield from cursor.rest_of_json(len, *ends)
        return self._whole_call(loads(cursor.text[start - 1 : cursor.at]), offered)

    def _rest_of_object(self, ends: tuple[str, ...]) -> Parsing[None]:
        """Go past what a call's object has after its arguments, unless that says something."""
        cursor, start = self._cursor, self._cursor.at
        if (yield from cursor.skip("}")) or not (yield from cursor.skip(",", '"')):
            return
        yield from cursor.until('"')
        yield from cursor.rest_of_json(len, *ends)
        rest = loads("{" + cursor.text[start : cursor.at].lstrip().removeprefix(","))
        if not isinstance(rest, dict) or not rest.keys() <= _CALL_KEYS:
            cursor.at = start

    def _whole_call(self, call: object, offered: bool) -> bool:
        if not isinstance(call, dict) or not self._is_name(call.get("name"), offered):
            return False
        arguments = call.pop("arguments", None) or call.pop("parameters", None) or {}
        arguments = loads(arguments) if isinstance(arguments, str) else arguments
        has_strays = not call.keys() <= _CALL_KEYS
        if not isinstance(arguments, dict) or (has_strays and not arguments):
            return False
        self._begin(call["name"], dumps(arguments))
        self.called = True
        return True

    def _json_arguments(self, name: str, *ends: str) -> Parsing[None]:
        """Read a call's arguments, from after their first brace."""
        self._begin(name)
        is_whole = yield from self._cursor.rest_of_json(self._emit_arguments, *ends)
        self.called |= is_whole or not (yield from self._cursor.is_over())

    def _drop_through(self, mark: str) -> Parsing[None]:
        """Go past this mark and any stray punctuation before it. Other text is left as content."""
        cursor, start = self._cursor, self._cursor.at
        if mark:
            yield from cursor.run_of(_STRAY_LETTER)
            if not (yield from cursor.skip(mark)):
                cursor.at = start

    def _is_name(self, name: object, offered: bool) -> bool:
        is_name = isinstance(name, str) and bool(_NAME.fullmatch(name))
        return is_name and (not offered or name in self._tools)

    def _emit_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._reasoning.add(text)

    def _emit_content(self, text: str) -> None:
        self._delta.content += self._content.add(text)

    def _begin(self, name: str, arguments: str = "{") -> None:
        self._delta.calls.append(CallDelta(self._calls, name, arguments))
        self._calls += 1

    def _emit_arguments(self, text: str) -> None:
        if not text:
            return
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

    def break_line(self) -> None:
        """Set what follows apart from what there is."""
        if self._begun:
            self.held += "\n"
