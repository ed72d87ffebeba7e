"""Reading a dataclass from nodes, by the types of its fields."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from mixfleet.common.yaml import YamlNode


def read_record(kind: Any, node: YamlNode, what: str, base: object = None) -> Any:
    """Keys that the node leaves out come from `base`, in nested records too, or else by default.

    A number may be zero unless its field's metadata says `positive`, and is capped by `most`.
    A mapping may have its metadata's `keys`, and replaces the base's whole.
    """
    known = {each.name: each for each in fields(kind)}
    required = [] if base else [name for name, each in known.items() if _is_required(each)]
    given = node.fields(what, required, [name for name in known if name not in required])
    values = {name: getattr(base, name) for name in known} if base else {}
    for name, child in given.items():
        values[name] = _read(known[name].type, child, known[name].metadata, values.get(name))
    return kind(**values)


def _is_required(each: Field[Any]) -> bool:
    return each.default is MISSING and each.default_factory is MISSING


def _read(kind: Any, node: YamlNode, limits: Mapping[str, Any], base: object = None) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # with None, which is written by leaving the key out
        return _read(arguments[0], node, limits, base)
    if origin is Literal:
        return node.choice(f"value of '{node.key}'", arguments)
    if origin is tuple:
        return tuple(_read(arguments[0], item, limits) for item in node.items())
    if origin is Mapping:
        entries = node.fields(f"'{node.key}'", optional=limits["keys"])
        return {key: _read(arguments[1], each, limits) for key, each in entries.items()}
    if is_dataclass(kind):
        return read_record(kind, node, f"'{node.key}'", base)
    if kind is bool:
        return node.flag()
    if kind is str:
        return node.text()
    if kind is int and limits.get("positive"):
        return node.integer()
    return kind(node.number(limits.get("most", 1e15), zero=not limits.get("positive")))
