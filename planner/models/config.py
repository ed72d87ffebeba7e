"""Checked access to the values of a config.json, which may hold anything."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import read_text

T = TypeVar("T")

LARGEST = 2**40  # no real dimension comes near, and products of two still fit a float
PLURALS: dict[type, str] = {str: "names", int: "whole numbers", dict: "objects"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        # NaN and Infinity become text, which a plan file can hold and no dimension accepts.
        values = json.loads(read_text(path), parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold one JSON object.")
    return values


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= LARGEST


@dataclass(frozen=True)
class Config:
    """Typed getters for a config. A null is absent but hides a default, as in transformers."""

    values: Mapping[str, Any]
    where: str  # starts each error message

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self.where}: {problem}")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self.values}, self.where)

    def overridden(self, changes: Mapping[str, Any]) -> "Config":
        return Config({**self.values, **changes}, self.where)

    def respelt(self, keys: Mapping[str, str]) -> "Config":
        """Give each of these keys' values, where it has one, to the key that it maps to."""
        return self.overridden({new: self.values[old] for old, new in keys.items() if old in self})

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST
    ) -> int:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= most and not value % 1

        bounds = f"of at least {least}" if most == LARGEST else f"from {least} to {most}"
        return int(self._get(key, default, is_valid, f"a whole number {bounds}"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, _is_positive, "a positive number"))

    def numbers(self, key: str, count: int) -> list[float]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_positive, value))

        return list(
            map(float, self._get(key, None, is_valid, f"a list of {count} positive numbers"))
        )

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, lambda value: value in (True, False), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, lambda value: isinstance(value, str), "text"))

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.text(key, default)
        if value not in choices:
            self.fail(f"unknown {key} '{value}'. {suggestion(value, choices)}")
        return choices[value]

    def items(self, key: str, kind: type[T]) -> list[T]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(type(item) is kind for item in value)

        return list(self._get(key, [], is_valid, f"a list of {PLURALS[kind]}"))

    def section(self, key: str) -> "Config":
        value = self._get(key, {}, lambda value: isinstance(value, Mapping), "an object")
        return Config(value, f"{self.where}: {key}")

    def layer_kind(self, key: str, index: int, kinds: Sequence[T]) -> T:
        """One layer's entry in a list such as `layer_types`."""
        listed, layers = self.items(key, type(kinds[0])), self.integer("num_hidden_layers")
        if len(listed) < layers:
            self.fail(f"'{key}' lists {len(listed)} layers, but the model has {layers}.")
        if listed[index] not in kinds:
            self.fail(f"'{key}' has '{listed[index]}', which this family has no layer for.")
        return listed[index]

    def layer_flag(self, key: str, index: int) -> bool:
        """One layer's entry in a list of zeros and ones."""
        return self.layer_kind(key, index, (0, 1)) == 1

    def _get(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.values[key] if key in self else default
        if value is None:
            self.fail(f"'{key}' is {'null' if key in self.values else 'missing'}.")
        if not is_valid(value):
            self.fail(f"'{key}' must be {expected}, not {json.dumps(self.values.get(key)):.60}.")
        return value
