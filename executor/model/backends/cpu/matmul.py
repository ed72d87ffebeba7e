"""Matmuls on the compiled kernels, with weights packed for the vector units.

Each output's weights are cut into 4-byte words: one float32, two bfloat16, four bytes or eight
nibbles. Outputs go in panels two vectors wide, and a panel is [words, outputs], so a matmul reads
the whole matrix once, from end to end. The last panel may be narrower: nothing is padded.
"""

from ctypes import CDLL, byref
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixfleet.executor.model.backends.cpu.library import FORMATS, INT4, W8A8, MatrixView, address
from mixfleet.executor.model.quantization.formats import Floats, Matrix, Quantized

# A group's word is a byte more than the plan counts, which only groups this long can afford.
INT4_GROUP_UNIT = 64


@dataclass(frozen=True)
class PackedMatmul:
    library: CDLL
    words: Tensor
    scales: Tensor | None
    format: int
    outputs: int
    inputs: int
    group: int
    mixed: int = 1  # the length of the runs of a row that `hadamard_rotate` rotates first

    @classmethod
    def of(cls, library: CDLL, matrix: Matrix, held_as: str) -> "PackedMatmul | None":
        """Pack a matrix. None if the kernels cannot read its format."""
        panel, (outputs, inputs) = library.panel_outputs(), matrix.shape
        scales, group = None, inputs
        if isinstance(matrix, Floats):
            if matrix.weight.dtype not in FORMATS:
                return None
            codes, format = matrix.weight, FORMATS[matrix.weight.dtype]
        elif matrix.by_channel:
            codes, scales = matrix.codes, matrix.scales.float().contiguous()
            format = W8A8 if held_as == "w8a8" else FORMATS[codes.dtype]
        elif _is_plain_int4(matrix):
            codes, format, group = _neighbouring_nibbles(matrix), INT4, matrix.group
            scales = _in_panels(_group_words(matrix), panel)
        else:
            return None
        return cls(library, _in_panels(codes, panel), scales, format, outputs, inputs, group)

    @cached_property
    def view(self) -> MatrixView:
        sizes = (self.format, self.outputs, self.inputs, self.group, self.mixed)
        return MatrixView(address(self.words), address(self.scales), *sizes)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.contiguous()
        count, inputs = rows.shape
        assert inputs == self.inputs and rows.dtype == torch.float32
        out = rows.new_empty(count, self.outputs)
        self.library.multiply(byref(self.view), rows.data_ptr(), count, out.data_ptr())
        return out

    def weights_of(self, outputs: Tensor) -> Tensor:
        rows = torch.empty(len(outputs), self.inputs)
        outputs = outputs.contiguous()
        self.library.look_up(byref(self.view), outputs.data_ptr(), len(outputs), rows.data_ptr())
        return rows


def _in_panels(values: Tensor, panel: int) -> Tensor:
    """Lay [outputs, inputs] of any type out in panels of words."""
    if values.itemsize < 4:
        values = values.contiguous().view(torch.uint8)
        values = pad(values, (0, -values.shape[1] % 4)) if values.shape[1] % 4 else values
    words = values.view(torch.int32)
    whole, rest = words.tensor_split([len(words) // panel * panel])
    # A narrow panel is read as if it were whole, so the last reads a little too far.
    packed = words.new_zeros(words.numel() + (panel if len(rest) else 0))
    panels, narrow, _ = packed.tensor_split([whole.numel(), words.numel()])
    panels.view(-1, words.shape[1], panel).copy_(whole.view(-1, panel, words.shape[1]).mT)
    narrow.view(rest.T.shape).copy_(rest.T)
    return packed


def _is_plain_int4(matrix: Quantized) -> bool:
    regular = matrix.group % INT4_GROUP_UNIT == 0 and matrix.group_of is None and matrix.block == 1
    return matrix.in_nibbles and regular and matrix.scales.itemsize == 2


def _neighbouring_nibbles(matrix: Quantized) -> Tensor:
    codes = pad(matrix.unpacked(slice(None)), (0, matrix.inputs % 2))
    return codes[:, ::2] & 15 | codes[:, 1::2] << 4


def _group_words(matrix: Quantized) -> Tensor:
    """Pack each group in a word: a 16-bit scale leaves a float32's low byte for the zero point."""
    words = matrix.scales.float().view(torch.int32)
    return words if matrix.zeros is None else words | matrix.zeros.int() & 0xFF
