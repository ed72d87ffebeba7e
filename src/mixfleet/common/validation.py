"""Validates YAML nodes with pydantic, so that each mistake is reported with its file and line.

A model is a dataclass that derives from `Section`, and whose fields have the types below. It gives
the validation, the JSON Schema and the writer of its part of a file. pydantic is imported only
when one of them is asked for, because `benchmarks/gpu.py` uses such dataclasses without it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from mixfleet.common import units
from mixfleet.common.files import later_format
from mixfleet.common.yaml import YamlNode

T = TypeVar("T")
JsonSchema = dict[str, Any]

# Narrower than pydantic, which would read 1.000 as one. Its author may have meant a thousand.
_WHOLE = re.compile(r"\+?([0-9]{1,18}|[0-9]{1,3}([,_][0-9]{3}){1,5})(\.0)?")


@cache
def adapter(kind: Any) -> Any:
    """Return the pydantic TypeAdapter of a type."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def validate(kind: type[T], node: YamlNode) -> T:
    """Read a node as a value of this type. A mistake raises InputError."""
    value: T = adapter(cast(Any, kind)).validate_python(node)
    return value


class Section:
    """Base of a dataclass that is read from YAML keys, which may be in any case and have dashes."""

    what: ClassVar[str] = "'{key}'"  # its name in messages
    shorthand: ClassVar[str] = ""  # the key that a single value in its place stands for

    @classmethod
    def _validate(cls, node: object, check: Callable[[object], Self]) -> Self:
        return check(cls._children(node) if isinstance(node, YamlNode) else node)

    @classmethod
    def _children(cls: Any, node: YamlNode) -> dict[str, YamlNode]:
        if cls.shorthand and not node.is_mapping:
            return {cls.shorthand: node}
        required = [f.name for f in fields(cls) if f.default is f.default_factory is MISSING]
        optional = [f.name for f in fields(cls) if f.name not in required]
        return node.fields(cls.what.format(key=node.key), required, optional)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_wrap_validator_function

        schema = dict(handler.resolve_ref_schema(handler(source)))
        return no_info_wrap_validator_function(cls._validate, schema, ref=schema.pop("ref"))

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> JsonSchema:
        schema: JsonSchema = handler(core_schema) | {"additionalProperties": False}
        return {"anyOf": [schema["properties"][cls.shorthand], schema]} if cls.shorthand else schema


class LocatedSection(Section):
    """A section that remembers where its keys were typed, for checks that span several keys."""

    _node: YamlNode
    _typed: dict[str, YamlNode]

    @classmethod
    def _validate(cls, node: object, check: Callable[[object], Self]) -> Self:
        if not isinstance(node, YamlNode):
            return check(node)
        section = check(typed := cls._children(node))
        section._node, section._typed = node, typed
        return section

    def at(self, key: str = "") -> YamlNode:
        """Return the node of a key, or that of the whole section if the key was left out."""
        return self._typed.get(key, self._node)

    def given(self) -> dict[str, Any]:
        """Return the values of the keys that were typed, in their order."""
        return {key: getattr(self, key) for key in self._typed}


def required(description: str) -> Any:
    """Declare a key that a section must have. Editors show the description."""
    return field(metadata={"description": description})


def optional(description: str, default: object = None) -> Any:
    """Declare a key that a section may leave out. Editors show the description."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, eq=False)
class Spelling:
    """An annotation that says how a file spells a value."""

    read: Callable[[YamlNode], object] = YamlNode.text  # gives what pydantic then checks
    expected: str = ""  # for the message, should pydantic refuse that
    limits: Mapping[str, object] = field(default_factory=dict)  # pydantic's, such as `gt`
    json: Callable[[JsonSchema], JsonSchema] = dict  # amends the type's JSON Schema
    write: Callable[[Any], object] | None = None

    def within(self, expected: str, **limits: float) -> Self:
        """Return the same spelling, with limits on the value."""
        return replace(self, expected=expected, limits=limits)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import ValidationError, core_schema

        def validate_node(node: YamlNode, check: Callable[[object], object]) -> object:
            try:
                return check(self.read(node))
            except ValidationError:
                raise node.mismatch(self.expected) from None

        writer = self.write and core_schema.plain_serializer_function_ser_schema(self.write)
        schema = handler(source) | self.limits
        return core_schema.no_info_wrap_validator_function(
            validate_node, schema, serialization=writer
        )

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> JsonSchema:
        return self.json(handler(core_schema))


def whole(most: int | None = None, *, least: int = 1) -> Spelling:
    """Spell a whole number, which may have separators as in 32,768."""

    def digits(node: YamlNode) -> str | None:
        return node.text().replace(",", "") if _WHOLE.fullmatch(node.text()) else None

    limits = {"ge": least, "le": most} if most else {"ge": least}
    return Spelling(digits, f"a whole number of at least {least}{_up_to(most)}", limits)


def number(most: float | None = None, *, least: float | None = None) -> Spelling:
    """Spell a finite number up to `most`. It is above zero, unless `least` gives the lowest."""
    limits = {"gt": 0, "le": most} if least is None else {"ge": least, "le": most}
    lowest = "above 0" if least is None else f"from {least:g}"
    return Spelling(
        expected=f"a number {lowest}{_up_to(most)}",
        limits={"allow_inf_nan": False} | {k: v for k, v in limits.items() if v is not None},
    )


def _up_to(most: float | None) -> str:
    return f", up to {most:,.0f}" if most else ""


def one_of(what: str, choices: Collection[str]) -> Spelling:
    """Spell one of these words, in any case."""
    return Spelling(lambda node: node.choice(what, choices), json=lambda _: {"enum": [*choices]})


def text_like(*examples: str) -> Callable[[JsonSchema], JsonSchema]:
    """Show a value as text in the JSON Schema, whatever it is read as."""
    return lambda _: {"type": "string", "examples": [*examples]}


def listed(separator: str | None = None) -> Spelling:
    """Spell a list, or one item by itself. With a separator, one text may hold several items."""

    def json(array: JsonSchema) -> JsonSchema:
        return {"anyOf": [array, array["items"], *([{"type": "string"}] if separator else [])]}

    return Spelling(lambda node: node.words(separator) if separator else node.items(), json=json)


def quantity(parse: Callable[[str], float], write: Callable[..., str], *examples: str) -> Spelling:
    """Spell a number with its unit. It is written so that it reads back exactly."""
    return Spelling(
        lambda node: node.parse(parse), json=text_like(*examples), write=partial(write, exact=True)
    )


SIZE = quantity(units.parse_bytes, units.format_bytes, "24 GiB")
BANDWIDTH = quantity(units.parse_bandwidth, units.format_bandwidth, "10 Gbit/s", "25 GB/s")
DURATION = quantity(units.parse_duration, units.format_duration, "100 ms", "5 s")
Text = Annotated[str, Spelling()]
# An editor takes a host called 007 for a number, and one called no for false.
Name = Annotated[str, Spelling(json=lambda _: {"type": ["string", "number", "boolean"]})]
Flag = Annotated[bool, Spelling(expected="true or false")]
Count = Annotated[int, whole()]
Fraction = Annotated[float, number(1, least=0)]
Bandwidth = Annotated[float, BANDWIDTH]
Several = Annotated[tuple[T, ...], listed()]


def check_format(node: YamlNode, what: str, newest: int) -> None:
    """Refuse a file of a later format. Call it first: such a file may have keys unknown here."""
    if (found := validate(Count, node)) > newest:
        raise node.error(later_format(what, found, newest))
