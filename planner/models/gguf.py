"""Recognises GGUF checkpoints, to tell the user what they are and what to use instead."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mixfleet.common.errors import InputError

ADVICE = (
    "GGUF is llama.cpp's format, which mixfleet's engines do not load. Run it with llama.cpp or "
    "Ollama, or give the safetensors checkpoint that it was made from. For a like size, take "
    "that model's AWQ, GPTQ or FP8 release."
)
MAGIC = b"GGUF"
# A file or a repository, perhaps with the name of one quantization, as in "NAME-GGUF:Q4_K_M".
NAMED_SO = re.compile(r"[-_.]gguf(:\w+)?$", re.IGNORECASE)


def refuse_path(path: Path) -> None:
    """Refuse a GGUF file, whatever its name, or a folder whose only weights are such files."""
    with suppress(OSError):
        if path.is_dir():
            # Quantizations that span several files each have a folder.
            refuse_files(
                str(path), (file.name for file in (*path.glob("*"), *path.glob("*/*.gguf")))
            )
        elif path.is_file():
            with path.open("rb") as file:
                if file.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".gguf":
                    raise InputError(f"{path} is a GGUF file. {ADVICE}")


def refuse_files(where: str, names: Iterable[str]) -> None:
    """Refuse a folder or repository that has these files, if its only weights are GGUF."""
    suffixes = {PurePosixPath(name).suffix.lower() for name in names}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise InputError(f"{where} holds GGUF files. {ADVICE}")


def refuse_by_name(source: str) -> None:
    """Refuse a source that could not be read, if its name says that it is GGUF."""
    if NAMED_SO.search(source):
        raise InputError(f"'{source}' names a GGUF checkpoint. {ADVICE}")
