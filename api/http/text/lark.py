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
        self.lines: list[str] = []

    def rule(self, expression: str, manner: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{manner}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        name = f"TEXT{len(self.lines)}"
        self.lines.append(f"{name}: {expression}")
        return name

    def json(self, schema: Schema, *, exact: bool) -> str:
        """JSON that fits. Unless `exact`, a rule that cannot be enforced is skipped."""
        options = EXACT if exact else LENIENT
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._tokens.split(text))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else quoted(p) for p in parts)

    def markup(self, text: str) -> str:
        """A literal whose line breaks may be left out or doubled."""
        return f" {BREAKS} ".join(map(self.literal, re.split("\n+", text)))

    def text_without(self, marks: Iterable[str], patterns: Iterable[str] = ()) -> str:
        """Any text without these, even in smaller tokens, as the parser would still see them."""
        marks = list(marks)
        tokens = [token for mark in marks for token in self._tokens.findall(mark)]
        banned = " | ".join([*map(quoted, dict.fromkeys(marks + tokens)), *patterns])
        return self.terminal(f"{ANYTHING} & ~({ANYTHING} ({banned}) {ANYTHING})")

    def through(self, text: str, mark: str) -> str:
        """Text of this terminal, which cannot hold the mark, and then the mark."""
        letters = self._tokens.split(mark)[0]
        if letters == mark:
            return self.rule(f"{text} {quoted(mark)}", "[lazy]")
        text = self.terminal(f"{text} {quoted(letters)}") if letters else text
        return f"{text} {self.literal(mark.removeprefix(letters))}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
