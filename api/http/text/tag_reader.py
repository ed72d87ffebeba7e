"""Turns the arguments of a call that has tags around each one into JSON, while it streams."""

from mixfleet.api.http.text.arguments import Branch, Parameters, as_json, dumps, loads, types_of
from mixfleet.api.http.text.call_syntax import CallSyntax, Tags
from mixfleet.api.http.text.cursor import Cursor, Parsing, Sink
from mixfleet.api.http.text.tool_formats import NAME_LETTER


class TagReader:
    """Reads one call's arguments, and gives `emit` their JSON from after its first brace."""

    def __init__(
        self, cursor: Cursor, syntax: CallSyntax, tags: Tags, parameters: Parameters, emit: Sink
    ) -> None:
        self._cursor, self._syntax, self._tags = cursor, syntax, tags
        self._parameters, self._emit = parameters, emit
        self._end_of_key, *self._before_value = tags.after_key.split()
        self._given: set[str] = set()

    def arguments(self) -> Parsing[bool]:
        """Read up to the mark that ends the call, and say whether there is one."""
        cursor, before_key = self._cursor, self._tags.before_key
        ends = (*self._syntax.closings, *self._syntax.openings)
        while (mark := (yield from cursor.until(before_key, *ends))) == before_key:
            key = (yield from cursor.before(self._end_of_key)).strip()
            if (yield from cursor.skip(self._end_of_key)):
                self._emit(f"{', ' if self._given else ''}{dumps(key)}: ")
                self._given.add(key)
                yield from self._value(self._parameters.branches(self._parameters.schema_of(key)))
        if mark:
            cursor.at -= len(mark)
            self._emit("}")
        return bool(mark)

    def _value(self, branches: list[Branch]) -> Parsing[None]:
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
            yield from self._string()
        else:
            parts = [(yield from self._whole_json())]
            if (yield from self._text(parts.append)):
                self._emit(as_json("".join(parts), branches, marked_as_json=marked_as_json))

    def _string(self) -> Parsing[None]:
        """Read a value that can only be a string, and so is passed on as it comes."""
        self._emit('"')
        if (yield from self._text(lambda text: self._emit(dumps(text)[1:-1]))):
            self._emit('"')

    def _whole_json(self) -> Parsing[str]:
        """Read any array or object that is next, since a tag in one of its strings ends nothing."""
        cursor, start = self._cursor, self._cursor.at
        if (yield from cursor.skip("{")) or (yield from cursor.skip("[")):
            yield from cursor.rest_of_json(len, self._tags.after_value)
            if loads(cursor.text[start : cursor.at]) is NotImplemented:
                cursor.at = start
        return cursor.text[start : cursor.at]

    def _text(self, sink: Sink) -> Parsing[bool]:
        """Read through a value's closing tag, or to where the model has plainly forgotten it."""
        cursor, tags = self._cursor, self._tags
        ends = (tags.padding + tags.after_value, tags.after_value)
        later = (tags.before_key, *self._syntax.closings)
        marks = (*ends, *later, *(f"\n{mark}" for mark in later))
        while mark := (yield from cursor.until(*marks, sink=sink)):
            if mark in ends:
                return True
            start = cursor.at = cursor.at - len(mark)
            check = self._is_next_key if mark.endswith(tags.before_key) else self._is_end_of_call
            is_forgotten = yield from check()
            cursor.at = start
            if is_forgotten:
                return True
            cursor.at += len(mark)
            sink(mark)
        return False

    def _is_next_key(self) -> Parsing[bool]:
        """Whether this opens an argument that the tool has, and the call has not yet given."""
        cursor, declared = self._cursor, self._parameters.keys
        yield from cursor.skip(self._tags.before_key)
        key = yield from cursor.run_of(NAME_LETTER)
        is_tag = yield from cursor.skip(self._end_of_key, spaced=False)
        return is_tag and key not in self._given and (key in declared or not declared)

    def _is_end_of_call(self) -> Parsing[bool]:
        """Whether both closing marks are next, or one that only another call follows."""
        cursor, closed = self._cursor, 0
        for mark in self._syntax.closings:
            closed += yield from cursor.skip(mark)
        if closed > 1 or (yield from cursor.is_over()):
            return True
        return (yield from cursor.peek(*self._syntax.openings))
