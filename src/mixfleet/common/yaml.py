"""Parses YAML into nodes that know their file and line, so that every error can name them.

It reads PyYAML's events, not its composed tree, because the composer recurses without limit and
lets a few aliases stand for billions of values.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml

from mixfleet.common.errors import InputError, invalid_json, suggestion

T = TypeVar("T")
Choice = TypeVar("Choice", bound=str)

MAX_DEPTH = 20
MAX_VALUES = 1_000_000  # counting each alias as all that it stands for

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
# What word processors and web pages put in place of plain spaces and quotes.
ODD_SPACES = str.maketrans("\u00a0\u202f", "  ", "\ufeff\u200b")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
# What people write for a key, where the nearest spelling would be no help or the wrong key.
_OTHER_WORDS = {
    "hosts": ("nodes", "machines", "servers"),
    "cards": ("gpu", "gpus", "devices", "accelerators"),
    "address": ("ip", "hostname", "addr"),
    "nic": ("network", "ethernet"),
    "type": ("name", "model", "gpu", "card"),
    "memory": ("vram", "ram"),
    "price": ("cost",),
}
# What would steer a terminal, or reorder the text around a name. Quoted YAML can spell them all.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class YamlNode:
    """A value from a user's file, and where it was typed.

    Scalars stay text until a reader asks for a type, so a host may be called `no` or `007`.
    """

    value: "str | list[YamlNode] | dict[str, YamlNode] | None"
    origin: str  # file:line
    key: str = ""  # the key that it, or the list that holds it, stands under

    def __post_init__(self) -> None:
        typed = " ".join(self.value) if isinstance(self.value, dict) else self.value
        if isinstance(typed, str) and (found := _CONTROL.search(typed)):
            raise self.error(f"remove the control character U+{ord(found[0]):04X}.")

    @classmethod
    def from_data(cls, data: object, origin: str, key: str = "") -> "YamlNode":
        """Wrap JSON-like data. It has no lines, so each origin is a path into it."""
        if isinstance(data, Mapping):
            entries = {str(k): cls.from_data(v, f"{origin}.{k}", str(k)) for k, v in data.items()}
            return cls(entries, origin, key)
        if isinstance(data, list | tuple):
            items = [cls.from_data(v, f"{origin}[{i}]", key) for i, v in enumerate(data)]
            return cls(items, origin, key)
        if isinstance(data, bool):
            return cls("true" if data else "false", origin, key)
        return cls(None if data is None else str(data), origin, key)

    def to_data(self) -> Any:
        """Return its lists and dicts without their origins. Every scalar is text."""
        if isinstance(self.value, dict):
            return {key: each.to_data() for key, each in self.value.items()}
        if isinstance(self.value, list):
            return [each.to_data() for each in self.value]
        return self.value

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")

    def mismatch(self, expected: str) -> InputError:
        """Make the error that says what was expected here, and what was found."""
        shapes = {list: "a list", dict: "keys and values", type(None): "nothing"}
        found = shapes.get(type(self.value), f"'{self.value}'")
        subject = f"'{self.key}' needs" if self.key else "expected"
        return self.error(f"{subject} {expected}, but found {found}.")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def entries(self) -> "dict[str, YamlNode]":
        """Read a mapping whose keys the user chooses."""
        if not isinstance(self.value, dict):
            raise self.mismatch("keys and values")
        return self.value

    def fields(
        self, what: str, required: Collection[str] = (), optional: Collection[str] = ()
    ) -> "dict[str, YamlNode]":
        """Read a mapping with known keys, by `fold_key`. A key with no value is left out."""
        known = [*required, *optional]
        if not isinstance(self.value, dict):
            raise self.mismatch(f"the keys of {what} ({', '.join(required or optional)})")
        found: dict[str, YamlNode] = {}
        for typed, node in self.value.items():
            key = fold_key(typed)
            if key not in known:
                raise node.error(f"unknown key '{typed}' in {what}. {_key_hint(node, known)}")
            if key in found:
                raise node.error(f"'{key}' is given twice; the first is at {found[key].origin}.")
            if node.value is not None:
                found[key] = node
        if missing := [key for key in required if key not in found]:
            raise self.error(f"{what} needs '{missing[0]}'.")
        return found

    def items(self) -> "list[YamlNode]":
        """Read a list, where a single value stands for a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def words(self, separator: str = ",") -> "list[YamlNode]":
        """Read a list, which may also be typed as text. The separator is a regular expression."""
        if not isinstance(self.value, str):
            return self.items()
        words = re.split(separator, self.value)
        return [YamlNode(word, self.origin, self.key) for word in words if word.strip()]

    def text(self) -> str:
        """Read a scalar as one line, so that it cannot break out of a comment that we write."""
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.mismatch("a single value")
        return " ".join(self.value.strip().splitlines())

    def parse(self, parser: Callable[[str], T]) -> T:
        """Apply a parser that raises InputError, adding this value's place to its message."""
        text = self.text()
        try:
            return parser(text)
        except InputError as error:
            raise self.error(str(error)) from None

    def choice(self, what: str, choices: Collection[Choice]) -> Choice:
        """Read one of these words, in any case."""
        text = self.text()
        for choice in choices:
            if choice == text.casefold():
                return choice
        raise self.error(f"unknown {what} '{text}'. {suggestion(text, choices)}")


def fold_key(typed: str) -> str:
    """Return a key in lower case, with underscores for its dashes and spaces."""
    return re.sub(r"[-\s]", "_", typed.casefold())


def _key_hint(node: YamlNode, known: Collection[str]) -> str:
    if node.value is None and node.key[:1].isdigit():
        return "Inside { }, a comma ends a value: put a list in [ ], and no comma in a number."
    if ":" in node.key:
        return "Put a space after the colon."
    for key in known:
        if node.key.casefold() in _OTHER_WORDS.get(key, ()):
            return f"Did you mean '{key}'?"
    return suggestion(node.key, known)


def parse_yaml(text: str, file_name: str) -> YamlNode:
    """Parse one YAML document. Bad syntax raises InputError, with its line and likely cause."""
    text = text.translate(ODD_SPACES)
    try:
        return _Reader(yaml.parse(text, _LOADER), file_name).document()
    except yaml.MarkedYAMLError as error:
        raise _json_error(text, file_name) or _syntax_error(error, text, file_name) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        raise InputError(
            f"{file_name}:{line}: YAML does not allow the character U+{error.character:04X}."
        ) from None


def _json_error(text: str, file_name: str) -> InputError | None:
    """Describe the mistake in JSON's terms, if the file was meant to be JSON."""
    if file_name.casefold().endswith(".json") or "".join(text[:99].split()).startswith('{"'):
        try:
            json.loads(text, parse_int=str)
        except json.JSONDecodeError as error:
            return invalid_json(file_name, error)
        except RecursionError:
            return None
    return None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file_name: str) -> InputError:
    lines = text.rstrip("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    cause = error.problem
    if "\t" in lines[line - 1]:
        cause = "it has a tab, and YAML is indented with spaces"
    elif lines[line - 1].startswith("```"):
        cause = "remove this Markdown fence"
    elif error.context_mark and "parsing a block" in (error.context or ""):
        cause = f"check its indentation and quotes against line {error.context_mark.line + 1}"
    elif error.context_mark:
        cause = f"{cause} {error.context} that starts on line {error.context_mark.line + 1}"
    return InputError(f"{file_name}:{line}: not valid YAML: {cause}.")


def _scalar(event: yaml.ScalarEvent) -> str | None:
    text: str = event.value
    if event.style:  # quoted
        return text
    return None if text in _NULLS else text.strip(_CURLY_QUOTES)


class _Reader:
    """Builds nodes from PyYAML's events, with limits on depth and on what aliases expand to."""

    def __init__(self, events: Iterator[yaml.Event], file_name: str) -> None:
        self._events = events
        self._file_name = file_name
        self._anchors: dict[str, tuple[YamlNode, int]] = {}  # with the number of values in each
        self._values = 0

    def document(self) -> YamlNode:
        nodes = [
            self._node(event, self._origin(event), key="", depth=0)
            for event in self._events
            if isinstance(event, yaml.NodeEvent)
        ]
        documents = [node for node in nodes if node.value is not None]
        if not documents:
            raise InputError(f"{self._file_name}: the file is empty.")
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here. Remove the '---'.")
        return documents[0]

    def _origin(self, event: yaml.Event) -> str:
        return f"{self._file_name}:{event.start_mark.line + 1 if event.start_mark else 1}"

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _node(self, event: yaml.NodeEvent, origin: str, key: str, depth: int) -> YamlNode:
        if depth > MAX_DEPTH:
            raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            return YamlNode(self._alias(event.anchor or "", origin).value, origin, key)
        if (tag := getattr(event, "tag", None)) and tag.startswith("!"):
            raise InputError(f"{origin}: tags such as '{tag}' are not supported. Write the value.")
        values_before = self._values
        self._count(1, origin)
        if isinstance(event, yaml.ScalarEvent):
            node = YamlNode(_scalar(event), origin, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(e, self._origin(e), key, depth + 1) for e in self._children()]
            node = YamlNode(items, origin, key)
        else:
            node = YamlNode(self._mapping(depth + 1), origin, key)
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values_before
        return node

    def _mapping(self, depth: int) -> dict[str, YamlNode]:
        own: dict[str, YamlNode] = {}
        merged: dict[str, YamlNode] = {}
        for event in self._children():
            origin = self._origin(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"{origin}: a key must be a plain name.")
            key = event.value.strip()
            node = self._node(next(self._children()), origin, key, depth)
            if key == "<<":
                for source in node.items():
                    merged = source.entries() | merged
            elif key in own:
                raise node.error(f"'{key}' is given twice; the first is at {own[key].origin}.")
            else:
                own[key] = node
        return merged | own

    def _alias(self, anchor: str, origin: str) -> YamlNode:
        if anchor not in self._anchors:
            hint = suggestion(anchor, self._anchors) if self._anchors else ""
            raise InputError(f"{origin}: no anchor '&{anchor}' ends before this. {hint}".strip())
        node, values = self._anchors[anchor]
        self._count(values, origin)
        return node

    def _count(self, values: int, origin: str) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise InputError(
                f"{origin}: more than {MAX_VALUES:,} values, with aliases expanded. "
                "Fold like hosts with 'count'."
            )
