"""What a tool's schema says of each argument, for calls that write strings without quotes.

There, only the schema tells the postcode 10115 from the number.
"""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from mixfleet.api.http.text.tool_formats import Schema

NOTES = {"title", "description", "default", "examples"}  # in a schema, they constrain nothing
COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
JSON_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja has shown them
# A client chooses the schema, whose references may loop or multiply.
MAX_DEPTH, MAX_STEPS = 64, 50_000


@dataclass(frozen=True)
class Branch:
    """One alternative that a schema offers: the schemas that all hold in it."""

    parts: tuple[Schema, ...] = ()
    steps: int = 1  # that it takes to read them

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        lists = [[part["const"]] for part in self.parts if "const" in part]
        lists += [part["enum"] for part in self.parts if isinstance(part.get("enum"), list)]
        if not lists:
            return None
        common = set.intersection(*(set(map(dumps, each)) for each in lists))
        return [value for value in lists[0] if dumps(value) in common]

    @cached_property
    def types(self) -> frozenset[str]:
        types = JSON_TYPES
        for named in (part["type"] for part in self.parts if "type" in part):
            names = set(map(str, named if isinstance(named, list) else [named]))
            types &= names | {"integer"} if "number" in names else names
        return types if self.choices is None else types & set(map(_type_of, self.choices))

    @property
    def keywords(self) -> set[str]:
        """Those that might constrain a value beyond its type."""
        return set().union(*self.parts) - {"type", *NOTES, *COMBINERS}

    def admits(self, value: object) -> bool:
        """Whether the value has one of its types, and is among any choices."""
        return _type_of(value) in self.types and (self.choices is None or value in self.choices)


class _UnresolvedError(Exception):
    """A schema refers to nothing, to itself, or to too much."""


class Parameters:
    """A tool's parameters, with their references followed."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._steps = 0
        self.roots = self.branches(schema) or [Branch((schema,))]

    @cached_property
    def required(self) -> set[str]:
        return set.intersection(*({*_listed(root, "required")} for root in self.roots))

    @cached_property
    def keys(self) -> dict[str, None]:
        """The names of the arguments that it declares, in its order."""
        return dict.fromkeys(
            key
            for keyword in ("properties", "required")
            for root in self.roots
            for key in _listed(root, keyword)
        )

    def schema_of(self, key: str) -> object:
        """The schema of one argument. Its references still point into the whole."""
        options = []
        for root in self.roots:
            declared = (part.get("properties") for part in root.parts)
            if schemas := [
                each[key] for each in declared if isinstance(each, dict) and key in each
            ]:
                options.append(schemas[0] if len(schemas) == 1 else {"allOf": schemas})
        if not options:
            others = self.schema.get("additionalProperties")
            return others if isinstance(others, dict) else {}
        return options[0] if len(options) == 1 else {"anyOf": options}

    def branches(self, schema: object) -> list[Branch]:
        """The alternatives that a part of it offers. None are given if they cannot be told."""
        self._steps = 0
        try:
            return [branch for branch in self._branches(schema, 0) if branch.types]
        except _UnresolvedError:
            return []

    def _branches(self, schema: object, depth: int) -> list[Branch]:
        if not isinstance(schema, dict):
            self._spend(1, depth)
            return [] if schema is False else [Branch()]
        found = [Branch((schema,), _steps_to_read(schema))]
        self._spend(found[0].steps, depth)
        for options in self._combined(schema):
            others = [branch for each in options for branch in self._branches(each, depth + 1)]
            ours, theirs = (sum(each.steps for each in side) for side in (found, others))
            self._spend(ours * len(others) + theirs * len(found), depth)
            found = [Branch(a.parts + b.parts, a.steps + b.steps) for a in found for b in others]
        return found

    def _combined(self, schema: Schema) -> Iterator[list[object]]:
        """The lists of schemas that it brings in. One of each list has to hold."""
        if "$ref" in schema:
            yield [self._target(schema["$ref"])]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schemas := schema.get(keyword), list):
                yield from ([each] for each in schemas) if keyword == "allOf" else [schemas]

    def _target(self, reference: object) -> object:
        first, *path = unquote(str(reference)).split("/")
        target: Any = self.schema
        with suppress(LookupError, TypeError, ValueError):
            for step in path:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            if first == "#":
                return target
        raise _UnresolvedError

    def _spend(self, steps: int, depth: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS or depth > MAX_DEPTH:
            raise _UnresolvedError


def types_of(branches: list[Branch]) -> frozenset[str]:
    return frozenset().union(*(branch.types for branch in branches))


def as_json(text: str, branches: list[Branch], *, marked_as_json: bool = False) -> str:
    """An argument's text as JSON: itself if the schema might mean that, or else a string."""
    literal = PYTHON_WORDS.get(text.strip(), text.strip())
    value = loads(literal)
    if "string" not in types_of(branches):
        return _from_python(text) if value is NotImplemented else literal
    if value is NotImplemented or not any(branch.admits(value) for branch in branches):
        return dumps(text)
    is_choice = any(branch.choices and branch.admits(text) for branch in branches)
    return literal if marked_as_json or not (is_choice or isinstance(value, str)) else dumps(text)


def loads(text: str) -> object:
    """Parse JSON, or give NotImplemented."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return NotImplemented


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _from_python(text: str) -> str:
    """A list or a dict in Python's notation, which some templates teach. Else it is a string."""
    errors = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)
    if text.lstrip().startswith(("[", "{")):
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text.strip()), allow_nan=False)
    return dumps(text)


def _steps_to_read(schema: Schema) -> int:
    """Its keywords and the names that it lists, and a step for each 100 bytes of its choices."""
    lists = (schema.get(keyword) for keyword in ("type", "properties", "required"))
    names = sum(len(each) for each in lists if isinstance(each, list | dict))
    choices = [schema[keyword] for keyword in ("enum", "const") if keyword in schema]
    return 1 + len(schema) + names + (len(dumps(choices)) // 100 if choices else 0)


def _listed(branch: Branch, keyword: str) -> Iterator[str]:
    for part in branch.parts:
        if isinstance(names := part.get(keyword), list | dict):
            yield from map(str, names)


def _type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")
