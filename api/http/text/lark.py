"""The rules of one grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from mixfleet.api.http.text.tool_formats import Schema

ANYTHING = "/(?s:.*)/"
SPACE = r"/[\s\x1c-\x1f]*/"  # as Python, and so the parser, counts it
BREAKS = r"/\n{1,2}/?"
# Enough to indent. Given any amount, a model that cannot write what it wants writes that for ever.
EXACT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
LENIENT = EXACT | {"lenient": True, "coerce_one_of": True}


class Rules:
    """Collects rules. Each method gives an expression, and may add rules for it.

    llguidance's lexer is greedy and never goes back, so free text has to end where a token is next,
    or be one lazy lexeme with the mark that ends it.
    """

    def __init__(self, mark_ids: Mapping[str, int]) -> None:
        """`mark_ids` has the marks that are tokens, which no text in a grammar matches."""
        self._ids = mark_ids
        self._tokens = re.compile(f"({'|'.join(map(re.escape, mark_ids)) or '(?!)'})")
        self._names: dict[tuple[str, str, str], str] = {}  # so that no rule is compiled twice
        self._breaks = self.rule(BREAKS)

    @property
    def lines(self) -> list[str]:
        return [f"{name}{manner}: {body}" for (_, manner, body), name in self._names.items()]

    def rule(self, expression: str, manner: str = "") -> str:
        return self._names.setdefault(("rule", manner, expression), f"rule{len(self._names)}")

    def terminal(self, expression: str) -> str:
        return self._names.setdefault(("TEXT", "", expression), f"TEXT{len(self._names)}")

    def json(self, schema: Schema, *, exact: bool) -> str:
        """JSON that fits. Unless `exact`, a rule that cannot be enforced is skipped."""
        options = EXACT if exact else LENIENT
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._tokens.split(text))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else quoted(p) for p in parts)

    def markup(self, text: str) -> str:
        """A literal whose line breaks may be left out or doubled."""
        return f" {self._breaks} ".join(map(self.literal, re.split("\n+", text)))

    def has_token(self, text: str) -> bool:
        return bool(self._tokens.search(text))

    def text_without(self, marks: Iterable[str], patterns: Iterable[str] = ()) -> str:
        """Any text without these, even in smaller tokens, as the parser would still see them."""
        banned = " | ".join([*map(quoted, self._telling_parts(marks)), *patterns])
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} ({banned}) {ANYTHING})")

    def plain_text_without(self, marks: Iterable[str]) -> str:
        """The same for marks that begin with one letter, as a pattern with no negation.

        llguidance's lexer runs out of fuel in mid-answer where a negation meets a limit on length.
        """
        parts = self._telling_parts(marks)
        (letter,) = {part[0] for part in parts}
        after = _not_beginning({part.split(letter)[1] for part in parts}, letter)
        return self.terminal(f"/[^{_escaped(letter)}]*({_escaped(letter)}{after})*/")

    def _telling_parts(self, marks: Iterable[str]) -> list[str]:
        """Where a mark has a token in it, banning that is enough."""
        return [*dict.fromkeys((*self._tokens.findall(mark), mark)[0] for mark in marks)]

    def through(self, text: str, mark: str) -> str:
        """Text of this terminal, and then the mark. The first place where both fit ends it."""
        letters = self._tokens.split(mark)[0]
        if letters == mark:
            return self.rule(f"{text} {quoted(mark)}", "[lazy]")
        text = self.terminal(f"{text} {quoted(letters)}") if letters else text
        return f"{text} {self.literal(mark.removeprefix(letters))}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _not_beginning(words: set[str], banned: str) -> str:
    """A pattern for the texts without the banned letter that begin with none of these words."""
    firsts = sorted({word[0] for word in words})
    options = [f"[^{_escaped(banned + ''.join(firsts))}][^{_escaped(banned)}]*"]
    for first in firsts:
        if first not in words:
            rests = {word[1:] for word in words if word[0] == first}
            options.append(_escaped(first) + _not_beginning(rests, banned))
    return f"({'|'.join(options)})?"


def _escaped(letters: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in letters)
