"""A value from a user's file that knows where it came from, so that every error can say so."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from mixfleet.hardware_profiles.errors import InputError, suggestion

T = TypeVar("T")
Choice = TypeVar("Choice", bound=str)

_WHOLE = re.compile(r"[+-]?([0-9]{1,18}|[0-9]{1,3}([,_][0-9]{3}){1,5})(\.0)?")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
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
class Node:
    """Scalars stay text until a reader asks for a type, so a host may be called `no` or `007`."""

    value: "str | list[Node] | dict[str, Node] | None"
    origin: str  # file:line
    key: str = ""  # the key that it, or the list that holds it, stands under

    def __post_init__(self) -> None:
        typed = " ".join(self.value) if isinstance(self.value, dict) else self.value
        if isinstance(typed, str) and (found := _CONTROL.search(typed)):
            raise self.error(f"remove the control character U+{ord(found[0]):04X}.")

    @classmethod
    def from_data(cls, data: object, origin: str, key: str = "") -> "Node":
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

    def error(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")

    def mismatch(self, expected: str) -> InputError:
        shapes = {list: "a list", dict: "keys and values", type(None): "nothing"}
        found = shapes.get(type(self.value), f"'{self.value}'")
        subject = f"'{self.key}' needs" if self.key else "expected"
        return self.error(f"{subject} {expected}, but found {found}.")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def entries(self) -> "dict[str, Node]":
        """A mapping whose keys the user chooses."""
        if not isinstance(self.value, dict):
            raise self.mismatch("keys and values")
        return self.value

    def fields(
        self, what: str, required: Collection[str] = (), optional: Collection[str] = ()
    ) -> "dict[str, Node]":
        """A mapping with known keys, in any case and with dashes. An empty value is left out."""
        known = [*required, *optional]
        if not isinstance(self.value, dict):
            raise self.mismatch(f"the keys of {what} ({', '.join(required or optional)})")
        found: dict[str, Node] = {}
        for typed, node in self.value.items():
            key = re.sub(r"[-\s]", "_", typed.casefold())
            if key not in known:
                raise node.error(f"unknown key '{typed}' in {what}. {_key_hint(node, known)}")
            if key in found:
                raise node.error(f"'{key}' is given twice; the first is at {found[key].origin}.")
            if node.value is not None:
                found[key] = node
        if missing := [key for key in required if key not in found]:
            raise self.error(f"{what} needs '{missing[0]}'.")
        return found

    def items(self) -> "list[Node]":
        """A list, where a single value stands for a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def words(self, separator: str = ",") -> "list[Node]":
        """A list, which may also be typed as text. The separator is a regular expression."""
        if not isinstance(self.value, str):
            return self.items()
        words = re.split(separator, self.value)
        return [Node(word, self.origin, self.key) for word in words if word.strip()]

    def text(self) -> str:
        """On one line, so that it cannot leave a comment in a file that we write."""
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
        text = self.text()
        for choice in choices:
            if choice == text.casefold():
                return choice
        raise self.error(f"unknown {what} '{text}'. {suggestion(text, choices)}")

    def flag(self) -> bool:
        if self.text().casefold() not in _FLAGS:
            raise self.mismatch("true or false")
        return _FLAGS[self.text().casefold()]

    def integer(self, most: float = math.inf) -> int:
        if _WHOLE.fullmatch(text := self.text()):
            number = int(re.sub(r"[,_]|\.0$", "", text))
            if 1 <= number <= most:
                return number
        raise self.mismatch(f"a whole number of at least 1{_up_to(most)}")

    def number(self, most: float = math.inf, *, zero: bool = False, least: float = 0) -> float:
        """A number above zero, or from zero if `zero`, or from `least`; and up to `most`."""
        try:
            number = float(self.text())
        except ValueError:
            number = math.nan
        if 0 < number < least:
            raise self.mismatch(f"a number from {least:g}{_up_to(most)}")
        if math.isfinite(number) and (0 < number <= most or (zero and number == 0)):
            return number
        raise self.mismatch(f"a number {'from' if zero else 'above'} 0{_up_to(most)}")


def _up_to(most: float) -> str:
    return f", up to {most:,.0f}" if math.isfinite(most) else ""


def _key_hint(node: Node, known: Collection[str]) -> str:
    if node.value is None and node.key[:1].isdigit():
        return "Inside { }, a comma ends a value: put a list in [ ], and no comma in a number."
    if ":" in node.key:
        return "Put a space after the colon."
    for key in known:
        if node.key.casefold() in _OTHER_WORDS.get(key, ()):
            return f"Did you mean '{key}'?"
    return suggestion(node.key, known)
