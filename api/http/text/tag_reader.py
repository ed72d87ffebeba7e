"""Turns the arguments of a call that has tags around each one into JSON, while it streams."""

import re

from mixfleet.api.http.text.arguments import Branch, Parameters, as_json, dumps, loads, types_of
from mixfleet.api.http.text.call_syntax import CallSyntax, Tags
from mixfleet.api.http.text.cursor import Cursor, Parsing, Sink
from mixfleet.api.http.text.tag_scanner import TagScanner

_TAG_LETTER = re.compile(r"[^>\n]")


class TagReader:
    """Reads one call's arguments, and gives `emit` their JSON from after its first brace."""

    def __init__(
        self, cursor: Cursor, syntax: CallSyntax, tags: Tags, parameters: Parameters, emit: Sink
    ) -> None:
        self._cursor, self._syntax, self._tags = cursor, syntax, tags
        self._parameters, self._emit = parameters, emit
        self._before_value = tags.after_key.split()[1:]
        self._scanner = TagScanner(cursor, syntax, tags, parameters.keys)

    def begins(self, *, surely: bool) -> Parsing[bool]:
        """Whether arguments are next, or the end of the call.

        If it is `surely` a call, the text may also be over before that can be told.
        """
        cursor, start = self._cursor, self._cursor.at
        does = (yield from cursor.peek(*self._syntax.closings)) or (
            (yield from self._scanner.key()) is not None
        )
        if surely and not does:
            if (yield from cursor.skip(self._tags.before_key)) or (yield from cursor.skip("<")):
                yield from cursor.run_of(_TAG_LETTER)
            does = yield from cursor.is_over()
        cursor.at = start
        return does

    def arguments(self) -> Parsing[bool]:
        """Read up to the mark that ends the call, and say whether the model finished it.

        Their JSON is left open if they are unfinished, or if a part cannot be read.
        """
        cursor, scanner = self._cursor, self._scanner
        while (key := (yield from scanner.key())) is not None:
            self._emit(f"{', ' if scanner.given else ''}{dumps(key)}: ")
            scanner.given.add(key)
            branches = self._parameters.branches(self._parameters.schema_of(key))
            if not (yield from self._value(branches)):
                return False
        parts: list[str] = []
        mark = yield from cursor.until(
            *self._syntax.closings, *self._syntax.openings, sink=parts.append
        )
        cursor.at -= len(mark or "")
        unread = "".join(parts).strip()
        if not mark and (unread or cursor.is_cut or self._parameters.required - scanner.given):
            return False
        self._emit(f" {unread}..." if unread or scanner.is_muddled else "}")
        return True

    def _value(self, branches: list[Branch]) -> Parsing[bool]:
        cursor, tags, types = self._cursor, self._tags, types_of(branches)
        marked_as_string = marked_as_json = False
        if not tags.after_json_key:
            yield from cursor.skip(*self._before_value)
        elif not (marked_as_string := (yield from cursor.skip(*self._before_value))):
            marked_as_json = yield from cursor.skip(*tags.after_json_key.split()[1:])
            if not marked_as_json:
                yield from cursor.skip(">")
        yield from cursor.skip(tags.padding, spaced=False)
        may_be_string = not types or "string" in types
        if (marked_as_string and may_be_string) or (types == {"string"} and not marked_as_json):
            return (yield from self._string())
        parts = [(yield from self._whole_json())]
        if is_whole := (yield from self._scanner.value(parts.append)):
            self._emit(as_json("".join(parts), branches, marked_as_json=marked_as_json))
        return is_whole

    def _string(self) -> Parsing[bool]:
        """Read a value that can only be a string, and so is passed on as it comes."""
        self._emit('"')
        if is_whole := (yield from self._scanner.value(lambda text: self._emit(dumps(text)[1:-1]))):
            self._emit('"')
        return is_whole

    def _whole_json(self) -> Parsing[str]:
        """Read any array or object that is next, since a tag in one of its strings ends nothing."""
        cursor, start = self._cursor, self._cursor.at
        if not cursor.may_look_ahead:
            return ""
        if (yield from cursor.skip("{")) or (yield from cursor.skip("[")):
            yield from cursor.rest_of_json(len, self._tags.after_value)
            if loads(cursor.text[start : cursor.at]) is NotImplemented:
                cursor.go_back(start)
        return cursor.text[start : cursor.at]
