"""Adds commented entries to a fleet file, and keeps its author's comments, order and spellings.

ruamel.yaml rewrites the file with a marker where the entries go. It works on parser events,
because loading the file as objects drops some comments, such as one between two {...} entries.
"""

import io
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import yaml
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from mixfleet.common.errors import InputError
from mixfleet.common.validation import check_format
from mixfleet.common.yaml import ODD_SPACES, YamlNode, fold_key, parse_yaml
from mixfleet.hardware_profiles.fleet_file.schema import FLEET_FORMAT, FleetFile

_WIDTH = 96
_INDENT = 2
_MARKER = "mixfleet-writes-here"
_BLANK = "mixfleet-blank"  # stands in for an empty value, on which the emitter fails
_ALIAS = "mixfleet-alias-"  # stands in for the * of an alias, beside which comments get lost
_ESCAPES = {code: f"\\u{code:04x}" for code in ODD_SPACES}  # any that are left were typed so


@dataclass(frozen=True)
class Commented:
    """A value, with sentences to go above it."""

    value: Any
    comments: Sequence[str]


def plain(value: Any) -> Any:
    """Return the same data without its comments."""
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
        self._top = self._parse(self.text)
        if self.data("format"):
            check_format(self._top["format"], "fleet file", FLEET_FORMAT)
        known = [key.name for key in fields(FleetFile)]
        if strange := [key for key in self._top if key not in known]:
            raise InputError(
                f"{file_name} is left alone: it has '{strange[0]}', which no fleet file has."
            )

    def data(self, key: str) -> Any:
        """Return what stands under a top-level key, with every scalar as text."""
        return self._top[key].to_data() if key in self._top else None

    def add(self, key: str, additions: list[Any] | dict[str, Any]) -> None:
        """Extend the list or the mapping under a top-level key."""
        before: Any = self.data(key) or type(additions)()
        if type(before) is not type(additions):
            shape = "a list" if isinstance(additions, list) else "keys and values"
            raise self._top[key].mismatch(f"{shape} before anything can be added to it")
        added = YamlNode.from_data(plain(additions), key).to_data()
        self._edit(key, additions, before + added if isinstance(before, list) else before | added)

    def replace_host(self, index: int, entry: Mapping[str, Any]) -> None:
        """Replace a host and the comments inside it. Its place stays, as that may give its name."""
        expected = self.data("hosts")
        expected[index] = YamlNode.from_data(plain(entry), "hosts").to_data()
        self._edit("hosts", [entry], expected, replacing=index)

    def _edit(self, key: str, new: Any, expected: Any, replacing: int | None = None) -> None:
        """Make an edit, but only if the rest of the file then reads as it did."""
        meant = {name: self.data(name) for name in self._top} | {key: expected}
        with suppress(YAMLError, InputError):
            text = _edited(self.text, key, new, replacing)
            top = self._parse(text)
            if _agree({name: node.to_data() for name, node in top.items()}, meant):
                self.text, self._top = text, top
                return
        raise InputError(
            f"{self._file_name} is left alone: its '{key}' is not laid out in a way that can be "
            "edited safely. Leave out -o, and paste in what is printed."
        )

    def _parse(self, text: str) -> dict[str, YamlNode]:
        if all(line.strip().startswith("#") for line in text.splitlines() if line.strip()):
            return {}
        node = parse_yaml(text, self._file_name)
        if not node.is_mapping:
            raise InputError(f"{self._file_name} is left alone: it is not a fleet file.")
        return {fold_key(k): value for k, value in node.entries().items() if not k.startswith("x-")}


def _agree(read: Any, meant: Any) -> bool:
    """Compare data, and numbers by their value: YAML writes 5e-05 as 5.0e-05."""
    if isinstance(read, dict) and isinstance(meant, dict):
        return read.keys() == meant.keys() and all(_agree(read[key], meant[key]) for key in read)
    if isinstance(read, list) and isinstance(meant, list):
        return len(read) == len(meant) and all(map(_agree, read, meant))
    try:
        return bool(read == meant) or float(read) == float(meant)
    except (TypeError, ValueError):
        return False


def _edited(text: str, key: str, new: Any, replacing: int | None) -> str:
    """Put entries at the end of a top-level key's list or mapping, or in place of one item."""
    # ruamel.yaml drops comments that come before a "---", or that are all there is.
    start = len(text) - len(re.sub(r"\A([^\S\n]*(#.*)?\n)*", "", text))
    heading, body = text[:start], text[start:].translate(ODD_SPACES)
    if not body:
        return heading + _block({key: new}, 0)
    for token in reversed([*yaml.scan(body)]):
        if isinstance(token, yaml.AliasToken):
            body = body[: token.start_mark.index] + _ALIAS + body[token.start_mark.index + 1 :]
    rewritten = _emitted(YAML().parse(body))
    if any(comment not in rewritten for comment in re.findall(r"(?<!\S)#[^\n\"']*\w", body)):
        raise YAMLError("ruamel.yaml has dropped a comment")
    stream = list(YAML().parse(body))
    in_flow = _mark(stream, key, isinstance(new, list), replacing)
    text = heading + _emitted(stream)
    if in_flow:  # which has no room for comments, and may be JSON
        text = re.sub(f"{_MARKER}(: {_MARKER})?", lambda _: _json(new)[1:-1], text)
        with suppress(json.JSONDecodeError):
            return _json(json.loads(text), indent=_INDENT) + "\n"
        return text
    # Unindented comments below a list are about what follows it, so the entries go above them.
    below = r"((?:^(?:#.*)?\n)*)" if replacing is None else "()"
    line = re.compile(f"{below}^.*{_MARKER}.*\n", re.MULTILINE)
    return line.sub(lambda found: _block(new, _INDENT) + found[1], text)


def _emitted(stream: Iterable[Any]) -> str:
    editor, output, stream = YAML(), io.StringIO(), list(stream)
    editor.width = 2**20
    editor.indent(mapping=_INDENT, sequence=2 * _INDENT, offset=_INDENT)
    for event in stream:
        if isinstance(event, events.ScalarEvent) and not event.value:
            event.value = _BLANK
    editor.emit(stream, output)
    text = output.getvalue().replace(_ALIAS, "*")
    return re.sub(f"(?m) {_BLANK}$|{_BLANK}", "", text).translate(_ESCAPES)


def _mark(stream: list[Any], key: str, is_list: bool, replacing: int | None) -> bool:
    """Put the marker among a file's events. Return whether it is inside [ ] or { }."""
    root = 2  # after the starts of the stream and of the document
    *tops, end = _children(stream, root)
    pairs = zip(tops[::2], tops[1::2], strict=True)
    at = next((value for name, value in pairs if fold_key(stream[name].value) == key), end + 1)
    if at > end:
        stream[end:end] = [_scalar(key, '"' if stream[root].flow_style else None), _scalar("")]
    if not isinstance(stream[at], events.CollectionStartEvent):  # the key has no value yet
        start = events.SequenceStartEvent if is_list else events.MappingStartEvent
        stop = events.SequenceEndEvent if is_list else events.MappingEndEvent
        stream[at : at + 1] = [start(None, None, True, comment=stream[at].comment), stop()]
    places = _children(stream, at)
    if len(places) == 1 and not stream[at + 1].comment:  # an empty [] or {} becomes a block
        stream[at].flow_style = False
    if replacing is None:
        stream[places[-1] : places[-1]] = [_scalar(_MARKER) for _ in range(1 if is_list else 2)]
    else:
        old = slice(places[replacing], places[replacing + 1])
        stream[old] = [_scalar(_MARKER, comment=_comments_around(stream[old]))]
    return bool(stream[root].flow_style or stream[at].flow_style)


def _children(stream: Sequence[Any], start: int) -> list[int]:
    """Return where each child of a collection starts among the events, and then where it ends."""
    places, depth = [], 0
    for place in range(start + 1, len(stream)):
        if not depth:
            places.append(place)
        if isinstance(stream[place], events.CollectionStartEvent):
            depth += 1
        elif isinstance(stream[place], events.CollectionEndEvent) and (depth := depth - 1) < 0:
            break
    return places


def _comments_around(entry: Sequence[Any]) -> list[Any]:
    """Return the comments below and above an entry, which hang on its last and first events."""
    last = next(
        event
        for event in reversed(entry)
        if event.comment or not isinstance(event, events.CollectionEndEvent)
    )
    return [last.comment and last.comment[0], entry[0].comment and entry[0].comment[1]]


def _scalar(text: str, style: str | None = None, comment: Any = None) -> events.ScalarEvent:
    return events.ScalarEvent(None, None, (True, True, True), text, style=style, comment=comment)


def _json(value: object, indent: int | None = None) -> str:
    """Write JSON that is YAML too, so with no surrogate pairs for characters beyond U+FFFF."""
    text = json.dumps(plain(value), indent=indent, ensure_ascii=False)
    return "".join(f"\\u{ord(c):04x}" if "\x7f" < c <= "\uffff" else c for c in text)


def _block(value: Any, column: int) -> str:
    return "".join(f"{' ' * column}{line}\n" for line in _lines(value, _WIDTH - column))


def _lines(value: Any, width: int) -> Iterator[str]:
    """Write a list or a mapping, an entry a line. Entries stay on their line if they fit."""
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
    """Write a value on one line. None is left blank, for the user to fill in."""
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**20)
    return "" if value is None else text.strip()[1:-1]
