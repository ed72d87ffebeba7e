"""Reading a user's text file, however their editor or shell saved it."""

import codecs
from pathlib import Path

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bytes
from mixfleet.common.yaml import YamlNode

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | Path, max_bytes: int = 256 * 2**20) -> str:
    """The file's text, with "\\n" for line ends and no byte order mark."""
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
    text = _decode(data)
    if text is None or "\0" in text:
        raise InputError(f"{path}: not a text file. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    for encoding in _likely_encodings(data):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return (encoding,)
    # Unmarked UTF-16 shows itself by the zero half of its first ASCII character.
    if data[:2].count(0) == 1:
        return ("utf-16-be" if data[0] == 0 else "utf-16-le",)
    return ("utf-8", "cp1252")


# The `format` number of fleet files, engine profiles and plans.
#
# A release may add an optional key under the same number. It takes the next number only if an
# earlier release would misread the file, and goes on reading all the earlier ones.


def check_format(node: YamlNode, what: str, newest: int) -> None:
    """Before any other key is read, since a later format may have keys that this one lacks."""
    if (found := node.integer()) > newest:
        raise node.error(later_format(what, found, newest))


def later_format(what: str, found: int, newest: int) -> str:
    return (
        f"this {what} has format {found}, and this version of mixfleet reads up to {newest}. "
        "Upgrade mixfleet."
    )
