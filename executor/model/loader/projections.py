"""Reads a projection from a checkpoint, into the format that the plan gives it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.torch.matmul import TILE_VALUES, Kernel, hadamard_rotate
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.layers.mlp import Linear
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.quantization.checkpoint_formats import Cut, read_quantized
from mixfleet.executor.model.quantization.formats import (
    Floats,
    Matrix,
    Quantized,
    bands,
    quantize,
    stack,
)
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.plan.placement import length


@dataclass(frozen=True)
class ProjectionReader:
    checkpoint: Checkpoint
    slice: ModelShard
    device: torch.device
    operations: Operations

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.slice.formats.dtype]

    def linear(self, *cuts: Cut, biased: Sequence[bool] = ()) -> Linear:
        """Read matrices that take the same input as one projection, side by side."""
        alike = groupby(
            cuts, lambda cut: (self.slice.format_of(cut.record), self._as_published(cut))
        )
        kernels = tuple(kernel for _, run in alike for kernel in self._kernels(list(run)))
        if not any(biased):
            return Linear(kernels)
        biases = [
            self.checkpoint.read(f"{cut.module}.bias", cut.shape[:1], slice(*cut.outputs))
            if has_bias
            else torch.zeros(length(cut.outputs))
            for cut, has_bias in zip(cuts, biased, strict=True)
        ]
        return Linear(kernels, torch.cat([self.keep(bias) for bias in biases]))

    def widened(self, cut: Cut) -> Tensor:
        """Read a matrix in the activations' format, however it is stored."""
        return self._joined([cut], self.dtype)

    def gain(self, name: str, size: int) -> Tensor:
        """Read what a norm multiplies by."""
        stored = self.checkpoint.read(name, (size,))
        centred = self.slice.architecture.zero_centred_norms
        return self.keep(stored.float() + 1 if centred else stored)

    def vector(self, name: str, size: int) -> Tensor:
        return self.keep(self.checkpoint.read(name, (size,)))

    def keep(self, part: Tensor) -> Tensor:
        return torch.empty(part.shape, dtype=self.dtype, device=self.device).copy_(part)

    def _kernels(self, cuts: Sequence[Cut]) -> tuple[Kernel, ...]:
        held_as, published = self.slice.format_of(cuts[0].record), self._as_published(cuts[0])
        if published:
            parts = [self._published(cut) for cut in cuts]
            matrices = [whole] if (whole := stack(parts)) else parts
            return tuple(self.operations.kernel(matrix, held_as, self.dtype) for matrix in matrices)
        mixed = held_as == "w8a8"
        kernel = self.operations.kernel(self._convert(cuts, held_as, mixed), held_as, self.dtype)
        return (self.operations.hadamard(kernel, length(cuts[0].inputs)) if mixed else kernel,)

    def _as_published(self, cut: Cut) -> bool:
        return self.slice.format_of(cut.record) == cut.record.quantized

    def _published(self, cut: Cut) -> Quantized:
        packing = self.slice.architecture.packing
        assert packing
        return read_quantized(self.checkpoint, packing, cut, self.device)

    def _convert(self, cuts: Sequence[Cut], held_as: str, mixed: bool = False) -> Matrix:
        """Convert a tile at a time, so that no matrix is ever whole in a wider format."""
        if held_as in DTYPES:
            return Floats(self._joined(cuts, DTYPES[held_as]))
        floats = (tile.to(self.device, torch.float32) for cut in cuts for tile in self._tiles(cut))
        whole = stack(
            [quantize(hadamard_rotate(tile) if mixed else tile, held_as) for tile in floats]
        )
        assert whole
        return whole

    def _joined(self, cuts: Sequence[Cut], dtype: torch.dtype) -> Tensor:
        outputs, inputs = sum(length(cut.outputs) for cut in cuts), length(cuts[0].inputs)
        # Inputs first: at small batches torch multiplies by that up to twice as fast on a CPU.
        strides = (1, outputs) if self.device.type == "cpu" else (inputs, 1)
        weight = torch.empty_strided((outputs, inputs), strides, dtype=dtype, device=self.device)
        filled = 0
        for tile in (tile for cut in cuts for tile in self._tiles(cut)):
            weight[filled : filled + len(tile)] = tile
            filled += len(tile)
        return weight

    def _tiles(self, cut: Cut) -> Iterator[Tensor]:
        source = self._published(cut) if cut.record.quantized else self._floats(cut)
        dtype = source.weight.dtype if isinstance(source, Floats) else torch.float32
        for band in bands(length(cut.outputs), TILE_VALUES // length(cut.inputs)):
            yield source.band(band, dtype)

    def _floats(self, cut: Cut) -> Floats:
        name = f"{cut.module}.weight" if cut.record.name.endswith(".weight") else cut.module
        weight = self.checkpoint.read(name, cut.shape, slice(*cut.outputs), slice(*cut.inputs))
        if weight.dtype not in DTYPES.values():
            raise InputError(
                f"{name} is stored as {weight.dtype}, but the plan's model has it unquantized."
            )
        return Floats(weight)
