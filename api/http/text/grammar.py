"""What a request lets the model write, as a grammar in llguidance's dialect of Lark.

It is the other half of `tool_parser.py`, which reads whatever this allows as the request meant it.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import Function
from mixfleet.api.http.text.tool_formats import (
    CALL,
    END_CALL,
    END_THINK,
    NOTES,
    THINK,
    TURN,
    Schema,
    Tags,
    Thinking,
    ToolFormat,
    branches,
    is_text,
)

ANYTHING = "/(?s:.*)/"
BREAKS = r"/\n{1,2}/?"
# Enough to indent. Given any amount, a model that cannot write what it wants writes that for ever.
EXACT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
LENIENT = EXACT | {"lenient": True, "coerce_one_of": True}
ITEMS_PER_OPTIONAL = 4  # that llguidance's parser holds for each property that could come next
TAGGED_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties"),
    *("$schema", "$defs", "definitions", *NOTES),
}


@dataclass(frozen=True)
class Calling:
    """What a request's `tool_choice` allows."""

    functions: Sequence[Function]
    required: bool
    parallel: bool

    @property
    def constrains(self) -> bool:
        return self.required or not self.parallel or any(each.strict for each in self.functions)


class GrammarWriter:
    """Writes one grammar. Each method gives an expression, and may add rules for it."""

    def __init__(self, mark_ids: Mapping[str, int], markup: ToolFormat) -> None:
        """`mark_ids` has the marks that are tokens, which no text in a grammar matches."""
        self._mark_ids, self._markup = mark_ids, markup
        self._rules: list[str] = []

    def write(
        self, thinking: Thinking | None, schema: Schema | None, calling: Calling | None
    ) -> str:
        """The grammar of a whole answer: any reasoning, which is free, then content or calls."""
        answers = []
        if schema is not None and not (calling and calling.required):
            answers.append(self._json(schema, EXACT))
        if calling:
            write = self._turns if self._markup.turns else self._text_with_calls
            answers += write(calling, may_talk=schema is None and not calling.required)
        thought = ""
        if thinking in ("open", "optional"):
            thought = self._text_through(END_THINK)
        if thinking == "optional":
            thought = f"({BREAKS} {self._literal(THINK)} {thought})?"
        breaks = BREAKS if thinking or self._markup.turns else ""
        return "\n".join([f"start: {thought} {breaks} ({' | '.join(answers)})", *self._rules])

    def _text_with_calls(self, calling: Calling, may_talk: bool) -> list[str]:
        tags, opening = self._markup.tags, self._literal(CALL)
        bodies = [self._tagged(f, tags) if tags else self._object(f) for f in calling.functions]
        calls = call = self._rule(f"({' | '.join(bodies)}) {self._literal(END_CALL)}")
        if calling.parallel:
            calls = f"{call} ({BREAKS} {opening} {call})*"
        if may_talk:
            return [self._text_without(CALL), f"{self._text_through(CALL)} {calls}"]
        return [f"{opening} {calls}"]

    def _turns(self, calling: Calling, may_talk: bool) -> list[str]:
        names, turn = [_quoted(each.name) for each in calling.functions], self._literal(TURN)
        # The breaks belong to the name, or free text would run on past them and take its place.
        heads = [self._terminal(rf"{BREAKS} {name} / ?\n/") for name in names]
        bodies = map(" ".join, zip(heads, map(self._arguments, calling.functions), strict=True))
        calls = call = self._rule(" | ".join(bodies))
        if calling.parallel:
            calls = f"{call} ({turn} {call})*"
        if not may_talk:
            return [calls]
        unchecked_call = rf'/\s*/ ({" | ".join(names)}) /\s*/ "{{" {ANYTHING}'
        text = self._terminal(f"{self._text_without(TURN)} & ~({unchecked_call})")
        return [text, f"({text} {turn})? {calls}"]

    def _object(self, function: Function) -> str:
        head = self._literal(f'\n{{"name": "{function.name}", "arguments": ')
        return f'{head} {self._arguments(function)} "}}\\n"'

    def _arguments(self, function: Function) -> str:
        none = {} if function.parameters else {"additionalProperties": False}
        schema = {"type": "object"} | none | function.parameters
        return self._json(schema, EXACT if function.strict else LENIENT)

    def _tagged(self, function: Function, tags: Tags) -> str:
        parameters, gap = function.parameters, '"\\n"' if tags.padding else '"\\n"?'
        if function.strict and (others := sorted(parameters.keys() - TAGGED_KEYWORDS)):
            raise RequestError(
                f"In this model's tool calls, '{others[0]}' cannot be enforced at the top of "
                f"the parameters of {function.name}.",
                "tools",
            )
        required, schemas = parameters.get("required", []), parameters.get("properties", {})
        parts = [self._literal(f"{tags.padding}{function.name.join(tags.name)}"), gap]
        for key in schemas | dict.fromkeys(required):
            value = self._value(function, schemas.get(key, {}), tags)
            opening = self._literal(tags.value[0])
            argument = f"{self._literal(key.join(tags.key))} {gap} {opening} {value} {gap}"
            parts.append(f"({argument}){'' if key in required else '?'}")
        return self._rule(" ".join([*parts, self._literal(tags.tail + tags.padding)]))

    def _value(self, function: Function, schema: object, tags: Tags) -> str:
        """One argument's value, with its closing tag."""
        end, options = tags.padding + tags.value[1], branches(schema)
        texts = [option for option in options if is_text(option)]
        nulls = ["null" for option in options if option.get("type") == "null"]
        if texts and len(texts) + len(nulls) == len(options):
            if not all(isinstance(option.get("enum"), list) for option in texts):
                return self._text_through(tags.value[1])
            words = [each for option in texts for each in option["enum"] if isinstance(each, str)]
            if words:
                return f"({' | '.join(self._literal(word + end) for word in words + nulls)})"
        part: Schema = {"allOf": [_rebased(schema)]}
        if "$ref" in json.dumps(schema):
            part["$defs"] = {"all": _rebased(function.parameters)}
        return f"{self._json(part, EXACT if function.strict else LENIENT)} {self._literal(end)}"

    def _json(self, schema: Schema, options: Mapping[str, object]) -> str:
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _literal(self, text: str) -> str:
        ids, marks = self._mark_ids, "|".join(map(re.escape, self._markup.marks))
        parts = filter(None, re.split(f"({marks})", text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else _quoted(part) for part in parts)

    def _text_without(self, mark: str) -> str:
        """Any text without this mark, even in smaller tokens, as the parser would still see it."""
        return self._terminal(f'{ANYTHING} & ~({ANYTHING} "{mark}" {ANYTHING})')

    def _text_through(self, mark: str) -> str:
        if mark in self._mark_ids:
            return f"{self._text_without(mark)} {self._literal(mark)}"
        return self._rule(f'{ANYTHING} "{mark}"', "[lazy]")

    def _terminal(self, expression: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _rule(self, expression: str, manner: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{manner}: {expression}")
        return name


def require_narrow(schema: Schema, max_items: int, param: str) -> None:
    """Refuse a schema that offers more at one place than llguidance's parser can hold.

    Such a schema compiles, and would fail only when an answer reached that place.
    """
    max_items -= max_items // 10  # for what surrounds that place
    for part in _objects_in(schema):
        optional = _optional(part)
        in_a_row = max((len(list(run)) for is_one, run in groupby(optional) if is_one), default=0)
        if in_a_row * ITEMS_PER_OPTIONAL > max_items:
            raise RequestError(
                f"A schema in {param} has {in_a_row:,} optional properties in a row, and the limit "
                f"is {max_items // ITEMS_PER_OPTIONAL:,}. Require some, or group them.",
                param,
            )
        objects = [each for each in _alternatives(part, schema) if "properties" in each]
        leading = sum(len(list(takewhile(bool, _optional(each)))) for each in objects)
        if len(objects) > 1 and len(objects) + leading * ITEMS_PER_OPTIONAL > max_items:
            raise RequestError(
                f"A schema in {param} offers {len(objects):,} objects at one place, which begin "
                f"with {leading:,} optional properties. The objects and {ITEMS_PER_OPTIONAL} for "
                f"each such property may come to {max_items:,}.",
                param,
            )


def _objects_in(value: object) -> Iterator[Schema]:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), dict):
            yield each
            pending += each.values()
        elif isinstance(each, list):
            pending += each


def _optional(schema: Schema) -> list[bool]:
    """For each of its properties, whether it may be left out."""
    match {"required": []} | schema:
        case {"properties": dict(properties), "required": list(names)}:
            required = set(map(str, names))
            return [name not in required for name in properties]
    return []


def _alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """List a schema and those that it brings to the same place, by reference or combination."""
    found, pending = dict[int, Schema](), list[object]([schema])
    while pending:
        if isinstance(each := pending.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(options := each.get(keyword), list):
                    pending += options
            if isinstance(reference := each.get("$ref"), str):
                target: object = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
    return list(found.values())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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
