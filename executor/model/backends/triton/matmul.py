"""Launches the fused matmul, with tiles that suit the card and the number of rows."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

import torch
from torch import Tensor

from mixfleet.executor.model.backends.torch.matmul import DequantMatmul
from mixfleet.executor.model.backends.triton.codes import as_bytes
from mixfleet.executor.model.backends.triton.matmul_kernel import multiply
from mixfleet.executor.model.backends.triton.rows import encode_rows, sum_parts
from mixfleet.executor.model.backends.triton.target import Target, parts_of, power_above
from mixfleet.executor.model.quantization.formats import FP8, Floats, Matrix, Quantized

FEW_ROWS = 128  # up to here, a matmul is spread over the card by splitting its inputs
LEAST_STEP = 32
LEAST_SPLIT = 256  # codes of each output, for one program


@dataclass(frozen=True)
class Picks:
    """Which rows each expert takes. Pick `p` is of row `p // per_row`, and gives row `p`."""

    order: Tensor
    bounds: Tensor
    per_row: int
    crowded: bool  # whether an expert can expect more than one small tile


@dataclass(frozen=True)
class TritonMatmul:
    """Multiplies by one matrix, or by one for each expert if its tensors have a leading axis."""

    matrix: Matrix
    row_codes: torch.dtype | None  # what the rows are rounded to, for 8-bit tensor cores
    target: Target

    @classmethod
    def of(cls, matrix: Quantized, held_as: str, target: Target) -> "TritonMatmul":
        """Round the rows where tensor cores can take the codes. Elsewhere it would gain nothing."""
        widening = cls(matrix, None, target)
        if held_as == "w8a8" and matrix.by_channel and target.tensor_cores:
            return cls(matrix, torch.int8, target)
        scalable = matrix.zeros is None and widening._format["scaled_by"] != "input"
        if matrix.codes.dtype == FP8 and scalable and target.fp8_tensor_cores:
            return cls(matrix, FP8, target)
        return widening

    @property
    def outputs(self) -> int:
        return self._codes.shape[-2]

    def __call__(self, rows: Tensor) -> Tensor:
        if len(rows) > FEW_ROWS:
            return self._many(rows)
        parts = self.in_parts(rows, rows.dtype)
        return parts[:, 0] if parts.shape[1] == 1 else sum_parts(parts, None, rows.dtype)

    def in_parts(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, parts, outputs], which sum to the product. A sole part is in `dtype`."""
        count = len(rows)
        tile_rows = min(max(power_above(count), 16), 64)
        if not self._on_tensor_cores(rows):
            tile_rows = 4 if count <= 8 else 16
        tiles, tile_outputs = parts_of(count, tile_rows), 64
        bands = parts_of(self.outputs, tile_outputs)
        # Whether to split must not depend on the rows, or it would take another compilation.
        most = (
            parts_of(self._codes.shape[-1], LEAST_SPLIT) if 2 * bands < self.target.programs else 1
        )
        splits = min(max(self.target.programs // (tiles * bands), 2), most)
        splits = splits if count <= FEW_ROWS else 1
        dtype = dtype if splits == 1 else torch.float32
        parts = rows.new_empty(count, splits, self.outputs, dtype=dtype)
        return self._launch(rows, parts, tiles, tile_rows, tile_outputs, splits)

    def for_picks(self, rows: Tensor, picks: Picks, out: Tensor) -> Tensor:
        """Fill the rows of `out` whose picks are of these experts."""
        small, large = (16, 64) if self._on_tensor_cores(rows) else (4, 32)
        tile_rows = large if picks.crowded else small
        tiles = min(len(out), len(out) // tile_rows + len(self._codes))
        return self._launch(rows, out, tiles, tile_rows, 64, picks=picks)

    def _many(self, rows: Tensor) -> Tensor:
        matrix = self.matrix
        if not self._on_tensor_cores(rows):
            return DequantMatmul(matrix)(rows)  # cuBLAS then does better, even on widened tiles
        if isinstance(matrix, Quantized) and self._suits_scaled_mm(matrix, rows):
            codes, scales = encode_rows(rows, FP8)
            by_output = matrix.scales.float().view(1, -1)
            return torch._scaled_mm(codes, matrix.codes.T, scales, by_output, out_dtype=rows.dtype)
        out = rows.new_empty(len(rows), self.outputs)
        return self._launch(rows, out, parts_of(len(rows), 128), 128, 128)

    def _on_tensor_cores(self, rows: Tensor) -> bool:
        return self.target.tensor_cores and (bool(self.row_codes) or rows.dtype != torch.float32)

    def _suits_scaled_mm(self, matrix: Quantized, rows: Tensor) -> bool:
        fits = matrix.by_channel and all(side % 16 == 0 for side in matrix.shape)
        return fits and self.row_codes == FP8 and rows.dtype == torch.bfloat16

    def _launch(
        self,
        rows: Tensor,
        out: Tensor,
        tiles: int,
        tile_rows: int,
        tile_outputs: int,
        splits: int = 1,
        picks: Picks | None = None,
    ) -> Tensor:
        fast = self._on_tensor_cores(rows)
        step = (128 if tile_rows < 64 or self.row_codes else 64) if fast else LEAST_STEP
        if self._format["scaled_by"] == "step":
            step = gcd(step, self._run)
        elif self._format["scaled_by"] == "input":
            step = LEAST_STEP
        rows, row_scales = encode_rows(rows, self.row_codes) if self.row_codes else (rows, None)
        experts = len(self._codes) if picks else 1
        multiply[(tiles, parts_of(self.outputs, tile_outputs), splits)](
            rows=rows.contiguous(),
            row_scales=row_scales,
            out=out,
            order=picks.order if picks else None,
            bounds=picks.bounds if picks else None,
            count=len(out),
            picks_per_row=picks.per_row if picks else 1,
            experts=experts,
            padded_experts=power_above(experts),
            tile_rows=tile_rows,
            tile_outputs=tile_outputs,
            step=step,
            num_warps=8 if tile_outputs > 64 else 4,
            num_stages=3 if fast else 1,
            **self._format,
        )
        return out

    @property
    def _codes(self) -> Tensor:
        return self.matrix.weight if isinstance(self.matrix, Floats) else self.matrix.codes

    @cached_property
    def _run(self) -> int:
        """Inputs share a scale in aligned runs of this many. Zero if they all do."""
        matrix = self.matrix
        if isinstance(matrix, Floats) or matrix.scales.shape[-1] == 1:
            return 0
        if matrix.group_of is not None:
            return 1
        return gcd(matrix.group, matrix.codes.shape[-1]) if matrix.in_nibbles else matrix.group

    @cached_property
    def _format(self) -> dict[str, Any]:
        matrix, stored = self.matrix, self._codes.shape[-1]
        shape = {"outputs": self.outputs, "stored": stored}
        if isinstance(matrix, Floats):
            absent = dict.fromkeys(("scales", "zeros", "group_of"))
            whole = {"inputs": stored, "group": stored, "groups": 1, "block": 1, "nibbles": False}
            return shape | absent | whole | {"codes": matrix.weight, "scaled_by": "output"}
        scaled_by = "input" if self._run % LEAST_STEP else "step"
        codes = matrix.codes.view(torch.int8) if matrix.in_nibbles else matrix.codes
        return shape | {
            "codes": codes if self.row_codes else as_bytes(codes),
            "scales": matrix.scales,
            "zeros": matrix.zeros,
            "group_of": matrix.group_of,
            "inputs": matrix.inputs,
            "nibbles": matrix.in_nibbles,
            "group": matrix.group,
            "groups": matrix.scales.shape[-1],
            "block": matrix.block,
            "scaled_by": "output" if not self._run and matrix.zeros is None else scaled_by,
        }
