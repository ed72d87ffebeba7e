"""Checked access to the values of a config.json, which may hold anything."""

import json
from collections.abc import Mapping, Sequence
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
    """A null counts as absent, but still hides a family's default, as in transformers."""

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

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST
    ) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            bounds = f"of at least {least}" if most == LARGEST else f"from {least} to {most}"
            self._reject(key, f"a whole number {bounds}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            self._reject(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        value = self._get(key, None)
        if not isinstance(value, list) or len(value) != count or not all(map(_is_positive, value)):
            self._reject(key, f"a list of {count} positive numbers")
        return [float(item) for item in value]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self._reject(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            self._reject(key, "text")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.text(key, default)
        if value not in choices:
            self.fail(f"unknown {key} '{value}'. {suggestion(value, choices)}")
        return choices[value]

    def items(self, key: str, kind: type[T]) -> list[T]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(type(item) is kind for item in value):
            self._reject(key, f"a list of {PLURALS[kind]}")
        return value

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            self._reject(key, "an object")
        return Config(value, f"{self.where}: {key}")

    def layer_kind(self, key: str, index: int, kinds: Sequence[str]) -> str:
        """One layer's entry in a list such as `layer_types`."""
        listed, layers = self.items(key, str), self.integer("num_hidden_layers")
        if len(listed) < layers:
            self.fail(f"'{key}' lists {len(listed)} layers, but the model has {layers}.")
        if listed[index] not in kinds:
            self.fail(f"'{key}' has '{listed[index]}', which this family has no layer for.")
        return listed[index]

    def _get(self, key: str, default: object) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            self.fail(f"'{key}' is {'null' if key in self.values else 'missing'}.")
        return default

    def _reject(self, key: str, expected: str) -> NoReturn:
        self.fail(f"'{key}' must be {expected}, not {json.dumps(self.values.get(key)):.60}.")
