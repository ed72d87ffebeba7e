"""Reading text that is still arriving."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s")
_DEPTHS = {"{": 1, "}": -1, "[": 1, "]": -1}
MAX_REREADS = 16  # of the whole text, so that looking ahead in vain costs no more than that


@lru_cache(maxsize=256)
def _any_of(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len))) or "(?!)")


class Cursor:
    """Reads text that is still arriving, so that a parser can be written as if it had it all.

    Each way to read is a generator that yields while it needs more text. None decides anything on
    part of a mark, so where the text was cut changes no result.
    """

    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back
        self.ended = False  # once it is, nothing yields
        self.is_cut = False  # it was ended by a limit or a stop. Ask only once all is read
        self._reread = 0

    def add(self, more: str, *, last: bool, cut: bool = False) -> None:
        text, self.text = self.text, ""
        text += more  # Python extends it in place, as nothing else refers to it
        self.text, self.ended, self.is_cut = text, last, cut

    def go_back(self, place: int) -> None:
        """Return from looking ahead, which counts against `may_look_ahead` if that read all."""
        if self.ended and self.at == len(self.text):
            self._reread += self.at - place
        self.at = place

    @property
    def may_look_ahead(self) -> bool:
        return self._reread <= MAX_REREADS * len(self.text)

    def until(self, *marks: str, sink: Sink | None = None) -> Parsing[str | None]:
        """Go past the first mark, and return it. `sink` gets the text before it.

        No mark may have another in its middle.
        """
        pattern = _any_of(marks)
        while True:
            found = pattern.search(self.text, self.at)
            start, end = found.span() if found else (self._undecided(marks),) * 2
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
        own_ends = [end for end in ends if end not in _DEPTHS]  # some begin with a bracket
        while depth:
            marks = ('"', '\\"', "\\\\") if quoted else ('"', *_DEPTHS, *ends)
            mark = yield from self.until(*marks, sink=sink)
            self.at -= len(mark or "")
            if mark is None or (mark[0] not in '"\\' and (yield from self.peek(*own_ends))):
                return False
            self.at += len(mark)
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
