"""Writes commented YAML into a fleet file, and leaves every other character of it alone."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import yaml

from mixfleet.common.errors import InputError
from mixfleet.common.validation import check_format
from mixfleet.common.yaml import YamlNode, fold_key, parse_yaml
from mixfleet.hardware_profiles.fleet_file.schema import FLEET_FORMAT, FleetFile

_WIDTH = 96


@dataclass(frozen=True)
class Commented:
    """A value, with sentences to go above it."""

    value: Any
    comments: Sequence[str]


def plain(value: Any) -> Any:
    """The same data without its comments."""
    if isinstance(value, Commented):
        return plain(value.value)
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


class FleetText:
    """A fleet file as its author typed it. It may be empty, or as yet have no hosts."""

    def __init__(self, text: str, file_name: str) -> None:
        self.text = text if text.endswith("\n") or not text else text + "\n"
        self._file_name = file_name
        if self.data("format"):
            check_format(self._top()["format"], "fleet file", FLEET_FORMAT)
        known = [key.name for key in fields(FleetFile)]
        if strange := [key for key in self._top() if key not in known]:
            raise InputError(
                f"{file_name} is left alone: it has '{strange[0]}', which no fleet file has."
            )

    def data(self, key: str) -> Any:
        """What stands under a top-level key, with every scalar as text."""
        return _data(self._top().get(key))

    def add(self, key: str, additions: list[Any] | dict[str, Any]) -> None:
        """Extend the list or the mapping under a top-level key."""
        added = _data(YamlNode.from_data(plain(additions), key))
        before = self.data(key) or type(additions)()
        if type(before) is not type(additions):
            shape = "a list" if isinstance(additions, list) else "keys and values"
            raise self._top()[key].mismatch(f"{shape} before anything can be added to it")
        expected = before + added if isinstance(additions, list) else before | added
        self._accept(self._with(key, additions), key, expected)

    def replace_host(self, index: int, entry: Mapping[str, Any]) -> None:
        """In its place, since unnamed hosts are numbered. The comments inside it go with it."""
        _, hosts = self._located("hosts")
        start, end = hosts.value[index].start_mark.index, _end(hosts.value[index])
        if hosts.flow_style:
            new = _json(entry)
        else:
            dash = self.text.rfind("-", 0, start)
            start, end = self.text.rfind("\n", 0, dash) + 1, self._next_line(end)
            new = _block([entry], dash - start)
        expected = self.data("hosts")
        expected[index] = _data(YamlNode.from_data(plain(entry), "hosts"))
        self._accept(self.text[:start] + new + self.text[end:], "hosts", expected)

    def _with(self, key: str, additions: list[Any] | dict[str, Any]) -> str:
        text = self.text
        root, node = self._located(key)
        if node is None and root and root.flow_style:
            return _into_flow(text, root, {key: additions})
        if node is None:
            return text + _block({key: additions}, root.start_mark.column if root else 0)
        if isinstance(node, yaml.ScalarNode):  # the key has no value yet
            text = text[: node.start_mark.index] + text[node.end_mark.index :]
            at, column = text.index("\n", node.start_mark.index) + 1, root.start_mark.column + 2
        elif node.flow_style:
            return _into_flow(text, node, additions)
        else:
            at = self._next_line(_end(node))
            last = node.value[-1][0] if isinstance(node, yaml.MappingNode) else node.value[-1]
            start = last.start_mark.index
            start = start if isinstance(node, yaml.MappingNode) else text.rfind("-", 0, start)
            column = start - text.rfind("\n", 0, start) - 1
        return text[:at] + _block(additions, column) + text[at:]

    def _next_line(self, index: int) -> int:
        return self.text.index("\n", index - 1) + 1

    def _located(self, key: str) -> tuple[Any, Any]:
        """PyYAML's nodes, which know where they lie, for the whole file and for one key."""
        try:
            root = yaml.compose(self.text, yaml.BaseLoader) if self._top() else None
        except yaml.YAMLError:
            raise self._unsafe(key) from None
        values = (
            (value for name, value in root.value if fold_key(name.value) == key) if root else ()
        )
        return root, next(iter(values), None)

    def _accept(self, text: str, key: str, expected: object) -> None:
        """Only if the new text means what the old did, apart from the change."""
        try:
            edited = FleetText(text, self._file_name)
        except InputError:
            raise self._unsafe(key) from None
        others = {*self._top(), *edited._top()} - {key}
        if not _agree(edited.data(key) or [], expected) or any(
            edited.data(other) != self.data(other) for other in others
        ):
            raise self._unsafe(key)
        self.text = edited.text

    def _unsafe(self, key: str) -> InputError:
        return InputError(
            f"{self._file_name} is left alone: its '{key}' is not laid out in a way that can be "
            "edited safely. Leave out -o, and paste in what is printed."
        )

    def _top(self) -> dict[str, YamlNode]:
        if all(line.strip().startswith("#") for line in self.text.splitlines() if line.strip()):
            return {}
        node = parse_yaml(self.text, self._file_name)
        if not node.is_mapping:
            raise InputError(f"{self._file_name} is left alone: it is not a fleet file.")
        return {fold_key(k): value for k, value in node.entries().items() if not k.startswith("x-")}


def _data(node: YamlNode | None) -> Any:
    return node.to_data() if node else None


def _agree(read: Any, meant: Any) -> bool:
    """Numbers count by their value: YAML writes 5e-05 as 5.0e-05."""
    if isinstance(read, dict) and isinstance(meant, dict):
        return read.keys() == meant.keys() and all(_agree(read[key], meant[key]) for key in read)
    if isinstance(read, list) and isinstance(meant, list):
        return len(read) == len(meant) and all(map(_agree, read, meant))
    try:
        return bool(read == meant) or float(read) == float(meant)
    except (TypeError, ValueError):
        return False


def _end(node: Any) -> int:
    """Where its last character ends. A block's own mark lies beyond any comments that follow."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    children = node.value if isinstance(node, yaml.SequenceNode) else node.value[-1]
    return max(map(_end, children))  # an alias has the marks of its anchor, which is earlier


def _into_flow(text: str, node: Any, additions: object) -> str:
    """As JSON, which a file in this style may be. That has no room for comments."""
    at = _end(node.value[-1][1] if node.id == "mapping" else node.value[-1]) if node.value else 0
    inner = _json(additions)[1:-1]
    at, inner = (at, f", {inner}") if at else (node.start_mark.index + 1, inner)
    return text[:at] + inner + text[at:]


def _json(value: object) -> str:
    """Beyond U+FFFF, JSON's escape is a pair of surrogates, which YAML does not read."""
    text = json.dumps(plain(value), ensure_ascii=False)
    return "".join(f"\\u{ord(c):04x}" if "\x7f" < c <= "\uffff" else c for c in text)


def _block(value: Any, column: int) -> str:
    return "".join(f"{' ' * column}{line}\n" for line in _lines(value, _WIDTH - column))


def _lines(value: Any, width: int) -> Iterator[str]:
    """A list or a mapping, an entry a line. Entries stay on their line if they fit."""
    is_list = isinstance(value, list)
    for key, each in enumerate(value) if is_list else value.items():
        if isinstance(each, Commented):
            for comment in each.comments:
                yield from textwrap.wrap(
                    comment, width, initial_indent="# ", subsequent_indent="# "
                )
            each = each.value
        lead = "-" if is_list else f"{_flow(key)}:"
        line = f"{lead} {_flow(plain(each))}".rstrip()
        has_blanks = isinstance(each, Mapping) and None in each.values()
        fits = plain(each) == each and len(line) <= width and not has_blanks
        if fits or not isinstance(each, list | Mapping):
            yield line
            continue
        first, *rest = _lines(each, width - 2)
        yield from [f"- {first}"] if is_list else [lead, f"  {first}"]
        yield from (f"  {line}" for line in rest)


def _flow(value: object) -> str:
    """None is left blank, for the reader to fill in."""
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**20)
    return "" if value is None else text.strip()[1:-1]
