"""Reads slices of the tensors in a folder of safetensors files."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.model.loader.weight_index import weight_files


class Checkpoint:
    """A checkpoint's tensors. Its files are mapped, so only the slices in use are read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for name in weight_files(folder):
            with _open(folder / name) as file:
                self._files |= dict.fromkeys(file.keys(), folder / name)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: Sequence[int] | None, *index: slice) -> Tensor:
        """A slice of a tensor whose whole has this shape, or any. Copy it: it may view the file."""
        if name not in self:
            raise InputError(f"The checkpoint in {self._folder} has no tensor {name}.")
        with _open(self._files[name]) as file:
            stored = file.get_slice(name)
            if shape is not None and stored.get_shape() != list(shape):
                raise InputError(
                    f"{name} in {self._files[name]} has shape {stored.get_shape()}, "
                    f"but the plan's model has {list(shape)}."
                )
            part: Tensor = stored[index or ...]
            return part


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path}: {error}") from error
