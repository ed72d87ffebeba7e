"""The compiled kernels' functions and structures, as ctypes sees them. The headers say the rest."""

from ctypes import CDLL, POINTER, Structure, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from mixfleet.executor.model.backends.cpu.compiler import compiled
from mixfleet.executor.model.quantization.formats import FP8

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2, FP8: 3}
INT4, W8A8 = 4, 5

_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int64, "f": c_float}
_SIGNATURES = {
    "add_norm": "pppfiip",
    "gate": "piifp",
    "multiply": "ppip",
    "look_up": "ppip",
    "rotate": "ppppf",
    "attend": "piipipip",
    "find_best": "piiip",
    "run_layers": "ppppifpppp",
}


def _fields(**names: str) -> list[tuple[str, Any]]:
    return [(name, _TYPES[kind]) for kind in names for name in names[kind].split()]


class MatrixView(Structure):
    _fields_ = _fields(p="words scales", i="format outputs inputs group mixed")


class CacheView(Structure):
    _fields_ = _fields(p="vectors scales", i="format slots parts kv_heads width heads")


class StepView(Structure):
    _fields_ = _fields(
        p="cache pages positions tables lone_rows bundles", i="rows lone_count bundle_count"
    )


class RotationView(Structure):
    _fields_ = _fields(p="cos sin", i="dims interleaved")


class ProjectionView(Structure):
    _fields_ = (("matrix", POINTER(MatrixView)), ("bias", c_void_p))


class LayerView(Structure):
    _fields_ = (
        *_fields(p="attention_norm qk_norm attention_output_norm mlp_norm mlp_output_norm"),
        *((name, ProjectionView) for name in ("qkv", "out", "gate_up", "down")),
    )


def load_library(instructions: list[str]) -> CDLL:
    library = compiled(instructions)
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[kind] for kind in signature], None
    return library


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
