"""What every export shares: safe names, routes.json, and writing that loses no user's file."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.outputs import Inputs, OutputFile, OutputKind, writing
from mixfleet.planner.plan.schema import Plan

_MARKS = ("# Written by mixfleet for vLLM", " for mixfleet on ")  # in vLLM's files, and in Ray's
# How each sort of file begins and ends. Its checksum, where it has one, vouches for the rest.
_SHAPES = {
    ".sh": rf'#!/bin/sh\n(#.*\n)?.*({"|".join(_MARKS)})(?s:.*)"\$@"\n',
    ".service": r"# .*\n\[Unit]\nDescription=Ray \w+ for mixfleet on (?s:.*)=multi-user.target\n",
    ".yaml": r"apiVersion: v1\n(.*\n){4} +app.kubernetes.io/managed-by: mixfleet\n([^#\n].*\n|\n)*",
    ".json": r'\{\n  "model": .*\n  "replicas": \[\n(?s:.*)"max_context": \d+\n    }\n  ]\n}\n',
}
_LONGEST_LABEL = 52  # a DNS label has 63 characters, and Kubernetes adds to ours
ROUTES = "routes.json"


def file_stem(host: str) -> str:
    """A host's name for files and systemd units, unique even where file names ignore case."""
    stem = re.sub(r"^[.-]|[^a-z0-9_.-]", "_", host.lower())[:64]
    return stem if stem == host else f"{stem}-{sha256(host.encode()).hexdigest()[:8]}"


def safe_name(*parts: object) -> str:
    """A DNS label. Different parts give different names, whatever had to be dropped from them."""
    texts = [*map(str, parts)]
    name = re.sub(r"[^a-z0-9]+", "-", "-".join(texts).lower()).strip("-")
    if name.split("-") == texts and len(name) <= _LONGEST_LABEL:
        return name
    digest = sha256(repr(texts).encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_LABEL - len(digest) - 1]}-{digest}".lstrip("-")


def routes_text(plan: Plan, urls: Mapping[str, str]) -> str:
    """routes.json: what a load balancer in front of the exported servers has to know."""
    replicas = [
        {
            "name": replica.name,
            "url": urls[replica.name],
            "role": replica.role,
            "share": replica.share,
            "hands_off_to": replica.hands_off_to,
            "max_context": replica.limits.max_context,
        }
        for replica in plan.replicas
    ]
    return json.dumps({"model": plan.model.source, "replicas": replicas}, indent=2) + "\n"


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
