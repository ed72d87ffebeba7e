"""Finds where keys and values end, in a call that has tags around each argument.

Nothing in a value is escaped, so a file that a model writes may hold any of the tags, or whole
calls. A model may also forget a tag. So a tag counts by what follows it, and by how calls nest.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from mixfleet.api.http.text.call_syntax import CallSyntax, Tags
from mixfleet.api.http.text.cursor import Cursor, Parsing, Sink
from mixfleet.api.http.text.tool_formats import NAME_LETTER

_KEY = re.compile(r"[^<>\n]+")
# What follows a value: an argument, another call, or the end of its own call and then anything.
Sequel = Literal["key", "call", "end"]


@dataclass(frozen=True)
class _End:
    """A place where a value may end."""

    start: int
    after: int  # its closing tag, if it has one
    depth: int  # the calls that the value quotes, and that are still open
    may_be_quoted: bool
    is_muddled: bool


class TagScanner:
    """Reads the keys, and the text of the values, of one call."""

    def __init__(
        self, cursor: Cursor, syntax: CallSyntax, tags: Tags, declared: Collection[str]
    ) -> None:
        self.given: set[str] = set()  # which the caller adds to
        self.is_muddled = False  # whether a value has run on past what may have been its end
        self._cursor, self._syntax, self._tags, self._declared = cursor, syntax, tags, declared
        self._end_of_key, *self._before_value = tags.after_key.split()
        self._head = syntax.openings[-1]  # the last mark before a call's name
        self._closers = (tags.padding + tags.after_value, tags.after_value)
        key = tags.element if tags.before_key.startswith(tags.element) else tags.before_key
        self._openers = (key, tags.element)
        on_new_lines = (f"\n{mark}" for mark in (key, *syntax.closings))
        self._marks = (*self._closers, *self._openers, *syntax.closings, *on_new_lines, self._head)

    def key(self) -> Parsing[str | None]:
        """Go past the key that is next, and return it. If there is none, stay."""
        cursor, tags, start, key = self._cursor, self._tags, self._cursor.at, ""
        if is_exact := (yield from cursor.skip(tags.before_key)):
            key = yield from cursor.before(self._end_of_key, *self._openers)
        elif tags.mistaken_key is not None and (yield from cursor.skip(tags.mistaken_key)):
            key = yield from cursor.run_of(NAME_LETTER)
            yield from cursor.skip('"', spaced=False)
        key = key if key in self._declared else key.strip().strip("\"'")
        if key in self._declared or (is_exact and _KEY.fullmatch(key)):
            if (yield from cursor.skip(self._end_of_key)):
                return key
            if is_exact and (yield from cursor.peek(*self._before_value)):
                return key
        cursor.at = start
        return None

    def value(self, sink: Sink) -> Parsing[bool]:
        """Give `sink` a value's text, go past its end, and say whether it has one.

        From a place where it only may end, the text is held back until a better one comes.
        """
        cursor = self._cursor
        best: _End | None = None
        depth, in_element, has_elements, has_stray = 0, False, False, False
        while mark := (yield from cursor.until(*self._marks, sink=None if best else sink)):
            start, after, is_closer = cursor.at - len(mark), cursor.at, mark in self._closers
            cursor.at = after if is_closer else start
            if mark == self._closers[0] and not has_elements:  # models write it twice by mistake
                yield from cursor.skip(self._tags.after_value)
                after = cursor.at
            sequel = yield from self._sequel(is_closer, in_element)
            is_better = (is_closer and not depth) or not best or depth < best.depth
            if sequel and is_better and (is_closer or not depth):
                sink(cursor.text[best.start : start] if best else "")
                is_quoted, is_muddled = in_element or depth > 0, has_stray and not is_closer
                best = _End(start, after if is_closer else start, depth, is_quoted, is_muddled)
                is_sure = not depth and (sequel == "key" or (is_closer and sequel == "call"))
                if is_sure or not cursor.may_look_ahead:
                    return self._end_at(best)
            if sequel in ("call", "end"):
                depth, in_element = max(depth - 1, 0), False
            elif is_closer:
                has_stray, in_element = has_stray or not (in_element or sequel), False
            else:
                cursor.at = after
                if mark == self._head:
                    depth += yield from self._opens_a_call()
                elif mark.endswith(self._tags.element):
                    in_element |= not (yield from cursor.run_of(NAME_LETTER))
                    has_elements |= in_element
            if not best:
                sink(cursor.text[start : cursor.at])
        if best and self._holds(best):
            return self._end_at(best)
        sink(cursor.text[best.start :] if best else "")
        return False

    def _sequel(self, is_closer: bool, in_element: bool) -> Parsing[Sequel | None]:
        """What is next, if a value may end here. It goes past only the end of a call.

        `in_element` means that the value has opened a tag like its own, and not closed it.
        """
        cursor, start = self._cursor, self._cursor.at
        is_exact = yield from cursor.peek(self._tags.before_key)
        if is_closer and not in_element and is_exact:
            return "key"
        if (key := (yield from self.key())) is not None:
            cursor.at = start
            is_due = key not in self.given and (key in self._declared or not self._declared)
            return "key" if is_due and (is_exact or (is_closer and not in_element)) else None
        if closings := is_closer + (yield from self._pass_closings()):
            too_late = [self._tags.before_key] if is_closer and not in_element else []
            if (yield from cursor.peek(*self._syntax.openings, *too_late)):
                return "call"
            if closings > 1 or (yield from cursor.is_over()):
                return "end"
        cursor.at = start
        return None

    def _opens_a_call(self) -> Parsing[bool]:
        """Go past the name of a call that a value quotes, and say whether arguments follow."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.skip("")
        if not (yield from cursor.run_of(NAME_LETTER)):
            cursor.at = start
            return False
        yield from cursor.skip(*self._syntax.after_name.split())
        return not (yield from self._pass_closings()) and (yield from cursor.peek("<"))

    def _pass_closings(self) -> Parsing[int]:
        count = 0
        for mark in self._syntax.closings:
            count += yield from self._cursor.skip(mark)
        return count

    def _holds(self, end: _End) -> bool:
        """Whether a value ends there, now that the text is over. Or else it was cut short."""
        cursor = self._cursor
        if end.may_be_quoted:
            return not cursor.is_cut and cursor.text.rstrip().endswith(self._syntax.closings)
        return end.after > end.start or not cursor.is_cut

    def _end_at(self, end: _End) -> bool:
        self._cursor.go_back(end.after)
        self.is_muddled |= end.is_muddled
        return True
