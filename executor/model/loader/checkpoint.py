"""Reads slices of the tensors in a folder of safetensors files."""

from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.model.loader.weight_index import (
    StackedPlace,
    stacked_place,
    text_name,
    weight_files,
)


class Checkpoint:
    """A checkpoint's tensors. Its files are mapped, so only the slices in use are read.

    They go by the names that a text model has, with each expert's matrices apart, whether or not
    the checkpoint wraps the model or stacks its experts.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stored: dict[str, tuple[Path, str]] = {}
        for file in weight_files(folder):
            with _open(folder / file) as opened:
                names = opened.keys()
            self._stored |= {text_name(name): (folder / file, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._stored or bool(self._in_stack(name))

    def read(self, name: str, shape: Sequence[int] | None, *index: slice) -> Tensor:
        """A slice of a tensor whose whole has this shape, or any. Copy it: it may view the file."""
        if name not in self:
            raise InputError(f"The checkpoint in {self._folder} has no tensor {name}.")
        place = self._in_stack(name)
        path, stored_name = self._stored[place.stack if place else name]
        with _open(path) as file:
            stored = file.get_slice(stored_name)
            if place:
                whole = stored[place.expert]  # a scalar, if it is the scale of a whole matrix
                stored = whole.chunk(place.parts)[place.part] if whole.numel() > 1 else whole
            found = list(stored.shape) if place else stored.get_shape()
            if shape is not None and found != list(shape):
                raise InputError(
                    f"{name} in {path} has shape {found}, but the plan's model has {list(shape)}."
                )
            part: Tensor = stored[index or ...]
            return part

    def _in_stack(self, name: str) -> StackedPlace | None:
        place = None if name in self._stored else stacked_place(name)
        return place if place and place.stack in self._stored else None


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {path}: {error}") from error
