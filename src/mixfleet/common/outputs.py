"""Writes a command's output files, which may replace only an earlier output of the same kind.

A command checks its outputs before it starts work, and again as it writes each one.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from mixfleet.common.errors import InputError
from mixfleet.common.files import read_text

Inputs = Mapping[str, str | Path | None]  # by what messages call them, such as "the fleet file"

_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}
_CHECKSUM_LINE = re.compile(r'^(?:# |  ")mixfleet_checksum"?: "?(\w+).*\n', re.MULTILINE)


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that mixfleet writes, and how to recognise one."""

    name: str  # with its article, such as "a plan"
    recognises: Callable[[str], bool]  # a file's text; may raise InputError to say why it does not
    private: bool = False  # only its owner may read it


@dataclass(frozen=True)
class OutputFile:
    """A file to write. With `force`, it may replace one of another kind."""

    path: Path
    kind: OutputKind
    force: bool = False

    def check(self, inputs: Inputs | None = None) -> None:
        """Raise InputError unless it can be written, and nothing would be lost by that.

        `force` gives up an input only for a new one of its kind, as when a profile is fitted again.
        """
        with writing(self.path):
            if (descriptor := _descriptor(self.path)) is not None:
                os.write(descriptor, b"")
                return
            if self.path.exists() and not os.access(self.path, os.W_OK):
                raise InputError(f"Cannot write {self.path}: it is read-only.")
            if self.is_stream:
                return
            folder = real_path(self.path).parent
            if not folder.is_dir():
                raise InputError(
                    f"Cannot write {self.path}: its folder does not exist. "
                    "Name a file in a folder that exists."
                )
            if self.path.exists() and not self.path.is_file():
                what = "a folder" if self.path.is_dir() else "a disk or a socket"
                raise InputError(f"Cannot write {self.path}: it is {what}. Name a file.")
            require_writable(folder)
            objection = self.objection()
        for name, source in (inputs or {}).items():
            if source and same_file(self.path, source) and (objection or not self.force):
                remedy = "" if objection else ", or add --force"
                raise InputError(
                    f"Writing {self.path} would overwrite {name}, {source}. "
                    f"Give another name{remedy}."
                )
        if objection and not self.force:
            raise InputError(f"{objection} Give another name, or replace it with --force.")

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe, a terminal or an open descriptor: written to, and not replaced."""
        path = self.path
        return _descriptor(path) is not None or path.is_fifo() or path.is_char_device()

    def objection(self) -> str | None:
        """Say why the existing file may not be replaced. None if it may, or there is none."""
        try:
            if not self.path.stat().st_size:
                return None
        except FileNotFoundError:
            return None
        other_kind = f"{self.path} already exists, and is not {self.kind.name}."
        try:
            text = read_text(self.path)
            if text.strip() and not self.kind.recognises(_without_checksum(text)):
                return other_kind
        except InputError as error:
            return f"{other_kind} {error}"
        if _was_edited(text):
            return f"{self.path} has been edited since mixfleet wrote it."
        return None

    def write(self, text: str) -> None:
        """Write a file atomically, so that a failure never leaves half in place of a whole one."""
        self.check()  # another file may have taken the name while the command worked
        with writing(self.path):
            if not self.is_stream:
                self._replace(text)
                return
            # Opening /dev/stdout by name would empty a file that the shell is adding to.
            descriptor = _descriptor(self.path)
            sys.stdout.flush()
            with open(self.path if descriptor is None else os.dup(descriptor), "wb") as stream:  # noqa: PTH123
                stream.write(text.encode())

    def _replace(self, text: str) -> None:
        target = real_path(self.path)
        with TemporaryDirectory(dir=target.parent, prefix=".mixfleet-") as folder:
            with (draft := Path(folder) / target.name).open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if self.kind.private:
                draft.chmod(0o600)
            elif target.is_file():
                shutil.copymode(target, draft)
            draft.replace(target)


def check_outputs(outputs: Sequence[OutputFile], inputs: Inputs) -> None:
    """Check each output, and that no two are one file."""
    for output in outputs:
        output.check(inputs)
    for one, other in combinations(outputs, 2):
        if same_file(one.path, other.path):
            raise InputError(f"{one.path} and {other.path} are one file. Give two names.")


def with_checksum(text: str, *, is_json: bool = False) -> str:
    """Add a line by which a later run can tell that the file has not been edited.

    JSON must be an object, indented by two. Any other text must take comments that begin with #.
    """
    if is_json:
        return text.replace("{\n", f'{{\n  "mixfleet_checksum": "{_checksum(text)}",\n', 1)
    return f"{text}# mixfleet_checksum: {_checksum(text)}\n"


def _without_checksum(text: str) -> str:
    return _CHECKSUM_LINE.sub("", text)


def _was_edited(text: str) -> bool:
    line = _CHECKSUM_LINE.search(text)
    return line is not None and line[1] != _checksum(_without_checksum(text))


def _checksum(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an error of the operating system into a message about this path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def require_writable(folder: Path) -> None:
    """Raise OSError unless a byte can be saved in the folder. Permissions alone do not tell."""
    with TemporaryDirectory(dir=folder, prefix=".mixfleet-") as scratch:
        Path(scratch, "byte").write_bytes(b"\n")


def real_path(path: str | Path) -> Path:
    """Follow a path's symbolic links. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


def same_file(one: str | Path, other: str | Path) -> bool:
    """Whether two paths lead to one file, by links of either sort. It need not exist yet."""
    try:
        return Path(one).samefile(other)
    except OSError:
        return real_path(one) == real_path(other)


def _descriptor(path: Path) -> int | None:
    if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path)):
        return int(numbered[1])
    return _DESCRIPTORS.get(str(path))
