"""Reads what a checkpoint really stores from the headers of its safetensors files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub  # loads its parts on first use

from mixfleet.common.errors import InputError
from mixfleet.planner.models.architecture import Architecture, Stored, TensorSpec
from mixfleet.planner.models.blocks import module_name
from mixfleet.planner.models.config import Config, read_json

if TYPE_CHECKING:
    from huggingface_hub.utils._safetensors import TensorInfo

Headers = Mapping[str, "TensorInfo"]

FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
OTHER_TOWERS = re.compile(r"vision|visual|mtp")
IN_LAYER = re.compile(r"\blayers\.(\d+)\.(.+)")
# A projection's module, then its weights or else what it takes to dequantize them.
PROJECTION = re.compile(
    r"(?P<module>.+?)(?:(?P<weight>|\.weight|\.qweight|\.weight_packed|_blocks)"
    r"|\.weight_\w+|\.input_scale|\.scales|\.qzeros|\.g_idx|_scales)"
)


@dataclass
class _Module:
    bytes: int = 0
    float_parameters: int = 0
    quantized: bool = False


def read_local_headers(folder: Path) -> Headers | None:
    """Read a folder's headers. None unless all its files are there: planning needs no weights."""
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").is_file():
        shards = Config(read_json(index), str(index)).section("weight_map")
        files = {shards.text(tensor) for tensor in shards.values}
    if not all((folder / name).is_file() for name in files):
        return None
    from huggingface_hub.errors import SafetensorsParsingError

    try:
        parsed = [huggingface_hub.parse_local_safetensors_file_metadata(folder / f) for f in files]
    except (SafetensorsParsingError, OSError):  # such as the pointers of a clone without LFS
        return None
    return {name: info for file in parsed for name, info in file.tensors.items()}


def read_stored(headers: Headers, architecture: Architecture, where: str) -> Stored | None:
    """Find the dtype and each projection's bytes. Refuse a checkpoint that belies its config."""
    floats: Counter[str] = Counter()
    by_layer: dict[int | None, dict[str, _Module]] = defaultdict(lambda: defaultdict(_Module))
    for name, info in sorted(headers.items()):
        if OTHER_TOWERS.search(name):
            continue
        in_layer = IN_LAYER.search(name)
        index, name = (int(in_layer[1]), in_layer[2]) if in_layer else (None, name)
        if parts := PROJECTION.fullmatch(re.sub(r"\.\d+\.", ".*.", name)):
            module = by_layer[index][parts["module"]]
            module.bytes += info.data_offsets[1] - info.data_offsets[0]
            if parts["weight"] is not None and info.dtype in FLOATS:
                module.float_parameters += info.parameter_count
                floats[FLOATS[info.dtype]] += info.parameter_count
            elif parts["weight"] is not None:
                module.quantized = True
    if not floats:
        return None
    dtype = floats.most_common(1)[0][0]
    layers = tuple(
        _projection_bytes(layer.tensors, by_layer[index], f"{where}: layer {index}")
        for index, layer in enumerate(architecture.layers)
    )
    head = _projection_bytes(architecture.head, by_layer[None], where)
    if architecture.quantization:
        return Stored(dtype, layers, head)
    if any(any(sizes.values()) for sizes in layers):
        raise InputError(f"{where}: the weights are quantized, but the config does not say how.")
    return Stored(dtype)


def _projection_bytes(
    tensors: Iterable[TensorSpec], modules: Mapping[str, _Module], where: str
) -> dict[str, int]:
    expected: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.shape and module_name(tensor) in modules:
            expected[module_name(tensor)] += tensor.parameters
    for name, parameters in expected.items():
        if not modules[name].quantized and modules[name].float_parameters != parameters:
            raise InputError(
                f"{where}: {name} has {modules[name].float_parameters:,} parameters in the "
                f"checkpoint, but {parameters:,} by the config."
            )
    return {name: modules[name].bytes if modules[name].quantized else 0 for name in expected}
