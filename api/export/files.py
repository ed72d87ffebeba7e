"""An export's files, and writing that loses no user's file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.errors import InputError
from mixfleet.common.outputs import Inputs, OutputFile, OutputKind, writing
from mixfleet.executor.engines.vllm.commands import VERSION

ROUTES = "routes.json"
FOLDER = "/etc/mixfleet"  # where units and containers find the files that they read
WRITTEN_BY = f"# Written by mixfleet for vLLM {VERSION}."
_MARKS = ("# Written by mixfleet for vLLM", " for mixfleet on ")  # in vLLM's files, and in Ray's
# How the files of the first release begin and end. They have no checksum to vouch for them.
_SHAPES = {
    ".sh": rf'#!/bin/sh\n(#.*\n)?.*({"|".join(_MARKS)})(?s:.*)"\$@"\n',
    ".service": r"# .*\n\[Unit]\nDescription=Ray \w+ for mixfleet on (?s:.*)=multi-user.target\n",
    ".json": r'\{\n  "model": .*\n  "replicas": \[\n(?s:.*)"max_context": \d+\n    }\n  ]\n}\n',
}


@dataclass(frozen=True)
class Export:
    """What a target makes of a plan."""

    files: Mapping[str, str]  # each one's text, by name
    warnings: Sequence[str] = ()
    gateway_urls: Sequence[str] = ()


def text_of(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def write_files(folder: Path, files: Mapping[str, str], inputs: Inputs, *, force: bool) -> None:
    """Write all the files, or none if any is in the way. The folder's other files stay."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            OutputFile(folder / name, _earlier_export(folder / name), force).check(inputs)
        with TemporaryDirectory(dir=folder, prefix=".mixfleet-") as drafts:
            for name, text in files.items():
                draft = Path(drafts, name)
                draft.touch(0o777 if name.endswith(".sh") else 0o666)
                draft.write_bytes(text.encode())
            for name in files:
                Path(drafts, name).replace(folder / name)


def require_same_model(folder: Path, model: str) -> None:
    """Raise InputError if the folder has another model's plain scripts, whose names are alike."""
    with suppress(ValueError, KeyError, TypeError):
        if (earlier := json.loads(_text(folder / ROUTES))["model"]) != model:
            raise InputError(
                f"{folder / ROUTES} is for {earlier}. Give --name, so that these get file "
                "names and ports of their own, or --force to replace those."
            )


def _earlier_export(path: Path) -> OutputKind:
    """Recognises a file by its checksum line, from which `OutputFile` tells if it was edited."""

    def recognises(text: str) -> bool:
        shape = _SHAPES.get(path.suffix)
        return "mixfleet_checksum" in _text(path) or bool(shape and re.fullmatch(shape, text))

    return OutputKind("an earlier export", recognises)


def left_over(folder: Path, files: Mapping[str, str], name: str | None) -> list[str]:
    """Files that an earlier export of this name has, and this one lacks. Running both would clash.

    Exports with no name, which are Ray's files and plain scripts, count as one for each target.
    """
    marks = [mark for mark in _MARKS if any(mark in text for text in files.values())]
    suffixes = {Path(each).suffix for each in files}
    stale = []
    for path in sorted(folder.iterdir()):
        if path.name not in files and path.suffix in suffixes:
            text = _text(path)
            if any(mark in text for mark in marks) and _deployment_of(text) == name:
                stale.append(path.name)
    return stale


def header(name: str | None) -> str:
    """The comment by which a later export knows a file, and which deployment it is part of."""
    return f"{WRITTEN_BY} Part of the deployment {name}." if name else WRITTEN_BY


def _deployment_of(text: str) -> str | None:
    found = re.search(rf"^{_MARKS[0]} \S+ Part of the deployment (\S+)\.$", text, re.MULTILINE)
    return found[1] if found else None


def _text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            return path.read_text(errors="replace")
    return ""
