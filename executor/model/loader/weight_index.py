"""Which files of a checkpoint hold its weights."""

import json
from pathlib import Path

from mixfleet.common.errors import InputError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def weight_files(folder: Path) -> list[str]:
    """List the indexed files that are here. Some models keep a second copy beside them."""
    files = set(weight_map(folder).values())
    return sorted(name for name in files if (folder / name).exists()) if files else [SINGLE_FILE]


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor. It is empty for a checkpoint in one file."""
    if not (folder / INDEX).exists():
        return {}
    try:
        files = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return {tensor: str(file) for tensor, file in files.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / INDEX} is not an index of weights: {error!r}") from error
