"""All of a rank's experts in a few launches, with their tokens sorted on the device."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.matmul import (
    DenseMatmul,
    Hadamard,
    Kernel,
    hadamard_rotate,
)
from mixfleet.executor.model.backends.triton.matmul import Picks, TritonMatmul
from mixfleet.executor.model.backends.triton.routing import sort_picks
from mixfleet.executor.model.backends.triton.rows import sum_parts
from mixfleet.executor.model.backends.triton.target import Target
from mixfleet.executor.model.layers.mlp import ExpertSource, Gate, GatedMlp
from mixfleet.executor.model.quantization.formats import Floats, bands
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES

SCRATCH_BYTES = ATTENTION_WORKSPACE_BYTES // 2  # the half that attention frees
CROWD = 16  # picks for each expert


@dataclass(frozen=True)
class _Projection:
    matmul: TritonMatmul
    mixed: bool

    def __call__(self, rows: Tensor, picks: Picks, out: Tensor | None = None) -> Tensor:
        out = rows.new_empty(len(picks.order), self.matmul.outputs) if out is None else out
        return self.matmul.for_picks(hadamard_rotate(rows) if self.mixed else rows, picks, out)

    @property
    def kind(self) -> Hashable:
        """A key that is equal for projections that can be stacked."""
        held = vars(self.matmul.matrix).values()
        return self.mixed, *((v.shape, v.dtype) if isinstance(v, Tensor) else v for v in held)


@dataclass(frozen=True)
class _Bank:
    """Neighbouring experts of one shape. A rank has whole ones, and a part at each end."""

    first: int
    count: int
    gate_up: tuple[_Projection, ...]
    down: _Projection

    @property
    def width(self) -> int:
        return sum(part.matmul.outputs for part in self.gate_up) // 2


@dataclass(frozen=True)
class GroupedExperts:
    banks: tuple[_Bank, ...]
    count: int  # over all ranks
    gate: Gate
    limit: float | None

    @classmethod
    def of(cls, source: ExpertSource, target: Target) -> "GroupedExperts | None":
        """Load each expert into its place in a bank. None if they cannot be grouped."""
        banks, widths = [], source.widths
        for width, run in groupby(range(len(widths)), widths.__getitem__):
            indices, stacks = list(run), list[_Projection]()
            for place, index in enumerate(indices if width else ()):
                expert = source.load(index)
                parts, gate, limit = _projections(expert, target), expert.gate, expert.limit
                if not place:
                    stacks = [_room_for(part, len(indices)) for part in parts]
                    kinds = [part.kind for part in parts]
                if not parts or [part.kind for part in parts] != kinds:
                    return None
                _copy_into(stacks, place, parts)
                del expert, parts  # before the next is loaded
            if stacks:
                banks.append(_Bank(indices[0], len(indices), tuple(stacks[:-1]), stacks[-1]))
        return cls(tuple(banks), len(widths), gate, limit)

    def __call__(self, rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        """Run in bands: scratch has a row for every pick, but the plan charges a rank's share."""
        widest = max(bank.width for bank in self.banks)
        row_bytes = picked.shape[1] * (3 * widest + rows.shape[1]) * rows.itemsize
        share = sum(bank.count * bank.width for bank in self.banks) / (self.count * widest)
        size = max(SCRATCH_BYTES // row_bytes, round(len(rows) * share))
        if size >= len(rows):
            return self._band(rows, picked, weights)
        total = torch.empty_like(rows)
        for band in bands(len(rows), size):
            # Copies are aligned, as the kernels were compiled to expect.
            total[band] = self._band(*(each[band].clone() for each in (rows, picked, weights)))
        return total

    def _band(self, rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        order, bounds = sort_picks(picked, self.count)
        updates = rows.new_empty(len(order), rows.shape[1])
        if sum(bank.count for bank in self.banks) < self.count:
            updates.zero_()  # for the picks of other ranks' experts
        for bank in self.banks:
            crowded = len(order) > CROWD * self.count
            picks = Picks(order, bounds[bank.first :], picked.shape[1], crowded)
            bank.down(self._inner(bank, rows, picks), replace(picks, per_row=1), updates)
        return sum_parts(updates.view(*picked.shape, -1), weights.contiguous(), rows.dtype)

    def _inner(self, bank: _Bank, rows: Tensor, picks: Picks) -> Tensor:
        parts = [part(rows, picks) for part in bank.gate_up]
        return self.gate(parts[0] if len(parts) == 1 else torch.cat(parts, 1), self.limit)


def _projections(expert: GatedMlp, target: Target) -> list[_Projection]:
    """Gate and up, together or apart, and then down. Empty if they cannot be grouped."""
    found = [_projection(kernel, target) for kernel in expert.gate_up.kernels + expert.down.kernels]
    biased = expert.gate_up.bias is not None or expert.down.bias is not None
    return [] if biased or not all(found) else [each for each in found if each]


def _projection(kernel: Kernel, target: Target, mixed: bool = False) -> _Projection | None:
    match kernel:
        case Hadamard(kernel=inner):
            return _projection(inner, target, mixed=True)
        case DenseMatmul(weight=weight):
            return _Projection(TritonMatmul(Floats(weight.T), None, target), mixed)
        case TritonMatmul():
            return _Projection(kernel, mixed)
    return None


def _tensors(projection: _Projection) -> dict[str, Tensor]:
    held = vars(projection.matmul.matrix).items()
    return {name: value for name, value in held if isinstance(value, Tensor)}


def _room_for(like: _Projection, count: int) -> _Projection:
    """An empty stack of so many such projections."""
    tensors = {name: each.new_empty(count, *each.shape) for name, each in _tensors(like).items()}
    matrix = replace(like.matmul.matrix, **tensors)  # type: ignore[arg-type]
    return _Projection(replace(like.matmul, matrix=matrix), like.mixed)


def _copy_into(stacks: Sequence[_Projection], place: int, parts: Sequence[_Projection]) -> None:
    for stack, part in zip(stacks, parts, strict=True):
        for room, tensor in zip(_tensors(stack).values(), _tensors(part).values(), strict=True):
            room[place] = tensor
