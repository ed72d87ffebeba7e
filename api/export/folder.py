"""Writes exported files, and loses none of the user's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.outputs import Inputs, OutputFile, OutputKind, writing

_MARKS = ("# Written by mixfleet for vLLM", " for mixfleet on ")  # in vLLM's files, and in Ray's
# How each sort of file begins and ends. Its checksum, where it has one, vouches for the rest.
_SHAPES = {
    ".sh": rf'#!/bin/sh\n(#.*\n)?.*({"|".join(_MARKS)})(?s:.*)"\$@"\n',
    ".service": r"# .*\n\[Unit]\nDescription=Ray \w+ for mixfleet on (?s:.*)=multi-user.target\n",
    ".yaml": r"apiVersion: v1\n(.*\n){4} +app.kubernetes.io/managed-by: mixfleet\n([^#\n].*\n|\n)*",
    ".json": r'\{\n  "model": .*\n  "replicas": \[\n(?s:.*)"max_context": \d+\n    }\n  ]\n}\n',
}


def write_files(folder: Path, files: Mapping[str, str], inputs: Inputs, *, force: bool) -> None:
    """Write all the files, or none if any is in the way. The folder's other files stay."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            OutputFile(folder / name, _kind_of(name), force).check(inputs)
        with TemporaryDirectory(dir=folder, prefix=".mixfleet-") as drafts:
            for name, text in files.items():
                draft = Path(drafts, name)
                draft.touch(0o777 if name.endswith(".sh") else 0o666)
                draft.write_bytes(text.encode())
            for name in files:
                Path(drafts, name).replace(folder / name)


def _kind_of(name: str) -> OutputKind:
    shape = _SHAPES[Path(name).suffix]
    return OutputKind("an earlier export", lambda text: bool(re.fullmatch(shape, text)))


def left_over(folder: Path, files: Mapping[str, str]) -> list[str]:
    """Files of the same kind as these, from an earlier export. Running both would clash."""
    marks = [mark for mark in _MARKS if any(mark in text for text in files.values())]
    stale = []
    for path in sorted(folder.iterdir()):
        if path.name not in files and path.suffix in (".sh", ".service"):
            with suppress(OSError):
                text = path.read_text(errors="replace")
                if any(mark in text for mark in marks):
                    stale.append(path.name)
    return stale
