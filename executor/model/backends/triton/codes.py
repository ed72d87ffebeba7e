"""8-bit encoding and decoding inside a kernel. FP8 is bytes here, so it needs no FP8 hardware."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mixfleet.executor.model.quantization import formats

SMALLEST_SCALE = tl.constexpr(formats.SMALLEST_SCALE)
FP8_UNIT = tl.constexpr(256.0)  # `widen` gives FP8 codes in these
# Floats near this one are whole numbers, and their last bits count them. So an addition converts,
# at several times the rate of the conversion instructions.
_WHOLE = tl.constexpr(1.5 * 2**23)
_WHOLE_BITS = tl.constexpr(0x4B400000)


def as_bytes(held: Tensor) -> Tensor:
    """View FP8 as uint8, which the kernels take to mean FP8."""
    return held.view(torch.uint8) if held.dtype == formats.FP8 else held


@triton.jit
def widen(codes: tl.tensor) -> tl.tensor:
    """Floats, exactly. FP8's bits, moved into a float16, are its value over `FP8_UNIT`."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        values = (bits & -0x4001).to(tl.int16).to(tl.float16, bitcast=True)
    elif codes.dtype.is_int():
        values = (codes.to(tl.int32) + _WHOLE_BITS).to(tl.float32, bitcast=True) - _WHOLE
    else:
        values = codes
    return values


@triton.jit
def scale_for(highest: tl.tensor, total: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """A vector's 8-bit scale. Its sum carries any NaN, which its highest magnitude drops."""
    largest: tl.constexpr = 448.0 if kind == tl.uint8 else 127.0
    scale = tl.maximum(tl.div_rn(highest, largest), SMALLEST_SCALE)
    return tl.where(total == total, scale, total)


@triton.jit
def narrow(values: tl.tensor, scales: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The nearest codes, ties to even."""
    scaled = tl.div_rn(values, scales)
    if kind == tl.uint8:
        size = tl.minimum(tl.abs(scaled), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        codes = tl.where(size < 2.0**-6, _rounded(size * 2.0**9), normal)
        codes |= (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    else:
        codes = _rounded(tl.minimum(tl.maximum(scaled, -127.0), 127.0))
    return codes.to(kind)


@triton.jit
def _rounded(values: tl.tensor) -> tl.tensor:
    return (values + _WHOLE).to(tl.int32, bitcast=True) - _WHOLE_BITS
