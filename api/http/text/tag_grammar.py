"""The grammar of arguments that have tags around each one, and strings without quotes.

It is the other half of `tag_reader.py`.
"""

import json
import re

from llguidance import LLMatcher, regex_to_lark

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import Function
from mixfleet.api.http.text.arguments import NOTES, Branch, Parameters, types_of
from mixfleet.api.http.text.call_syntax import CallSyntax, Tags
from mixfleet.api.http.text.lark import ANYTHING, SPACE, Rules, one_of, quoted
from mixfleet.api.http.text.tool_formats import Schema

TOP_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("$schema", "$defs", "definitions", "$ref", *NOTES),
}
UNENFORCED = {"not", "if", "$dynamicRef", "$recursiveRef"}  # of the keywords that bind a string
WORDS = ((None, "null", "None"), (True, "true", "True"), (False, "false", "False"))
FIRST_LETTERS = {"array": r"\[", "object": "{", "integer": r"0-9\-", "number": r"0-9\-"}

# llguidance knows these only inside JSON's quotes.
_HEX, _BYTE = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9])"
_DATE = (
    "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)"
    "|02-(0[1-9]|[12][0-9]))"
)
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOURS})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST, _ATOM = rf"{_LABEL}(\.{_LABEL})*", "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_PERIOD = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"


def _groups(most: int, least: int = 0) -> str:
    """A pattern for this many of an IPv6 address's groups."""
    group = f"{_HEX}{{1,4}}"
    if not most:
        return ""
    return f"({group}(:{group}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DAYS}({_PERIOD})?|{_PERIOD}|[0-9]+W)",
    "hostname": _HOST,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "ipv4": rf"({_BYTE}\.){{3}}{_BYTE}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}


class TagGrammar:
    """Writes the grammar of one function's arguments."""

    def __init__(self, rules: Rules, syntax: CallSyntax, tags: Tags, function: Function) -> None:
        self._rules, self._tags, self._function = rules, tags, function
        self._parameters = Parameters(function.parameters)
        # What the parser would take for the end of a value whose closing tag is forgotten.
        marks = [tags.after_value, tags.before_key, *syntax.closings]
        self._any_text = self._ruled_text = rules.plain_text_without(marks)
        if not rules.has_token(tags.before_key):  # so code may have it, short of a whole tag
            later = one_of(map(quoted, (*syntax.closings, *syntax.openings)))
            next_key = rf"{quoted(tags.before_key)} /[^<>]*/ {quoted(tags.after_key.split()[0])}"
            end_of_call = f"{one_of(map(quoted, syntax.closings))} {SPACE} {later}"
            keys = [f'{tags.mistaken_key}{key}"' for key in self._parameters.keys]
            sequel = one_of([later, *map(quoted, (tags.before_key, *keys))])
            end_of_value = f"{quoted(tags.after_value)} {SPACE} {sequel}"
            text = rules.text_without([], [next_key, end_of_call, end_of_value])
            # XML may have elements of this name. After one, only a new line's closing tag counts.
            endings = [rules.text_without([tags.element]), f"{ANYTHING} {quoted(tags.padding)}"]
            self._any_text = rules.terminal(f"{text} & {one_of(endings)}")

    def arguments(self) -> str:
        rules, parameters, parts = self._rules, self._parameters, []
        keywords = {keyword for root in parameters.roots for part in root.parts for keyword in part}
        for keyword in sorted(keywords - TOP_KEYWORDS):
            self._skip(f"'{keyword}' cannot be enforced at the top of the parameters")
        for key in parameters.keys:
            before_key = rules.literal(self._tags.before_key + key)
            values = one_of(self._values(parameters.schema_of(key)))
            value = rules.rule(values + rules.markup("\n"))
            argument = f"({before_key} {value})"
            parts.append(argument if key in parameters.required else f"{argument}?")
        return " ".join(parts)

    def _values(self, schema: object) -> list[str]:
        """The ways to go on from an argument's key, through its closing tag."""
        rules, tags = self._rules, self._tags
        branches = self._parameters.branches(schema)
        strings = [branch for branch in branches if "string" in branch.types]
        if len(strings) > 1 and any(
            branch.choices is None and "oneOf" in set().union(*branch.parts) for branch in strings
        ):
            self._skip("a oneOf of strings that may overlap cannot be enforced in the parameters")
        others = set(types_of(branches)) - {"string"}
        texts = [self._string(branch) for branch in strings]
        if not tags.after_json_key:
            texts, others = self._told_apart(branches, texts, others)
        values = []
        if texts:
            text, closing = self._any_text, tags.after_value
            if ANYTHING not in texts:  # so the padding must not count as text
                closing = tags.padding + closing
                text = rules.terminal(f"{one_of(texts)} & {self._ruled_text}")
            opening = f"{rules.markup(tags.after_key)} {rules.literal(tags.padding)}"
            values.append(f"{opening} {rules.through(text, closing)}")
        if others or not texts:
            value = self._json(schema, {"type": sorted(others)} if texts else {})
            opening = rules.markup(tags.after_json_key or tags.after_key)
            closing = rules.literal(tags.padding + tags.after_value)
            values.append(f"{opening} {rules.literal(tags.padding)} {value} {closing}")
        return values

    def _told_apart(
        self, branches: list[Branch], texts: list[str], others: set[str]
    ) -> tuple[list[str], set[str]]:
        """Divide a value's types between text and JSON, so that neither can pass for the other."""
        strings = [branch for branch in branches if "string" in branch.types]
        others = others - {"null", "boolean"}
        if ANYTHING in texts:  # which covers the types that have no rules either
            others &= types_of([each for each in branches if each.keywords])
        if others:
            letters = "".join(sorted({FIRST_LETTERS[name] for name in others}))
            unlike_json = rf"/([^\s\x1c-\x1f{letters}](?s:.*))?/"
            texts = [
                text if branch.choices is not None else f"({text} & {unlike_json})"
                for branch, text in zip(strings, texts, strict=True)
            ]
        for value, *words in WORDS:
            if any(branch.admits(value) for branch in branches):
                texts = [*texts, *map(quoted, words)]
        return texts, others

    def _string(self, branch: Branch) -> str:
        """A terminal's expression for the strings that a branch allows."""
        rules = []
        if branch.choices is not None:
            rules.append(one_of(quoted(each) for each in branch.choices if isinstance(each, str)))
        for keyword in sorted(branch.keywords & UNENFORCED):
            self._skip(f"'{keyword}' cannot be enforced in the parameters")
        for part in branch.parts:
            least, most = part.get("minLength", 0), part.get("maxLength", "")
            if (least, most) != (0, ""):
                rules += self._regex(f"(?s:.{{{least},{most}}})", "a length")
            if isinstance(pattern := part.get("pattern"), str):
                rules += self._regex(_anchored(pattern), f"the pattern '{pattern}'")
            if isinstance(name := part.get("format"), str):
                rules += self._regex(FORMATS.get(name), f"the format '{name}'")
        return f"{' & '.join(rules)}" if rules else ANYTHING

    def _regex(self, pattern: str | None, what: str) -> list[str]:
        regex = "" if pattern is None else f"/{regex_to_lark(pattern, 'dw')}/"
        if regex and not LLMatcher.validate_grammar(f"start: {regex}"):
            return [regex]
        self._skip(f"{what} cannot be enforced in the parameters")
        return []

    def _json(self, schema: object, narrowing: Schema) -> str:
        part: Schema = {"allOf": [_rebased(schema)], **narrowing}
        if "$ref" in json.dumps(schema):
            part["$defs"] = {"all": _rebased(self._function.parameters)}
        return self._rules.json(part, exact=self._function.strict)

    def _skip(self, trouble: str) -> None:
        """Leave a rule unenforced, which a strict function does not allow."""
        if self._function.strict:
            message = f"In this model's tool calls, {trouble} of {self._function.name}."
            raise RequestError(message, "tools")


def _anchored(pattern: str) -> str:
    """A pattern that matches a whole text where JSON Schema's would match a part."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    is_closed = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern)
    inner = (pattern[:-1] if is_closed else pattern).removeprefix("^")
    return f"{before}(?:{inner}){'' if is_closed else '(?s:.*)'}"


def _rebased(schema: object) -> object:
    """A schema whose references point into a copy of the whole, kept under `$defs`."""
    if isinstance(schema, list):
        return [*map(_rebased, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        key: re.sub("^#", "#/$defs/all", value)
        if key == "$ref" and isinstance(value, str)
        else _rebased(value)
        for key, value in schema.items()
    }
