"""Reading text that is still arriving."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s")
_DEPTHS = {"{": 1, "}": -1, "[": 1, "]": -1}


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

    def peek(self, *marks: str) -> Parsing[bool]:
        """Whether one of these marks is next, after any white space."""
        start = self.at
        for mark in marks:
            if (yield from self.skip(mark)):
                self.at = start
                return True
        return False

    def run_of(self, letter: re.Pattern[str]) -> Parsing[str]:
        """Go past as many of these letters as are next, and return them."""
        start = self.at
        while (yield from self._more()) and letter.match(self.text, self.at):
            self.at += 1
        return self.text[start : self.at]

    def is_over(self) -> Parsing[bool]:
        """Whether nothing but white space is left."""
        start = self.at
        yield from self.run_of(_SPACE)
        is_over, self.at = self.at == len(self.text), start
        return is_over

    def rest_of_json(self, sink: Sink, *ends: str) -> Parsing[bool]:
        """Read JSON from after its first bracket. One of `ends` cuts it short, outside a string."""
        depth, quoted = 1, False
        while depth:
            marks = ('"', '\\"', "\\\\") if quoted else ('"', *_DEPTHS, *ends)
            mark = yield from self.until(*marks, sink=sink)
            if mark is None or (mark in ends and mark not in _DEPTHS):
                self.at -= len(mark or "")
                return False
            sink(mark)
            quoted ^= mark == '"'
            depth += _DEPTHS.get(mark, 0)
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
