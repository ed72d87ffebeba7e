"""Reads a user's text file, however their editor or shell saved it."""

from math import inf
from pathlib import Path
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# UTF-16 with no byte order mark, by the place of its first zero. The library may swap the two.
_UNMARKED = {0: ["utf_16_be"], 1: ["utf_16_le"]}
# Only one character is scored, so that the choice follows from what decodes: scoring more takes
# some valid UTF-8 for Windows-1252.
_DECODING: dict[str, Any] = {
    "preemptive_behaviour": False,
    "steps": 1,
    "chunk_size": 1,
    "threshold": inf,
}


def read_text(path: str | Path, max_bytes: int = 256 * 2**20) -> str:
    """Return the file's text, with "\\n" for line ends and no byte order mark."""
    from charset_normalizer import from_bytes  # here, so that benchmarks/gpu.py runs without it

    try:
        with Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: this is a folder, and a file is needed.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {format_bytes(max_bytes)}.")
    encodings = _UNMARKED[data.index(0)] if data[:2].count(0) == 1 else _ENCODINGS
    decoded = from_bytes(data, cp_isolation=encodings, **_DECODING).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(f"{path}: not a text file. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def later_format(what: str, found: int, newest: int) -> str:
    """Return the message for a fleet file, engine profile or plan whose `format` is too new.

    A release may add an optional key under the same number. It takes the next number only if an
    earlier release would misread the file, and goes on reading all the earlier ones.
    """
    return (
        f"this {what} has format {found}, and this version of mixfleet reads up to {newest}. "
        "Upgrade mixfleet."
    )
