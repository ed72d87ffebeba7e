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
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.config import Config, read_json

if TYPE_CHECKING:
    from huggingface_hub.utils._safetensors import TensorInfo

Headers = Mapping[str, "TensorInfo"]

FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
OTHER_TOWERS = re.compile(r"vision|visual|audio")
IN_LAYER = re.compile(r"\b(?P<part>mtp\.layers|mtp|layers)\.(?P<index>\d+)\.(?P<name>.+)")
# A projection's module, then its weights or else what it takes to dequantize them.
PROJECTION = re.compile(
    r"(?P<module>.+?)(?:(?P<weight>|\.weight|\.qweight|\.weight_packed|_blocks)"
    r"|\.weight[_.][\w.]+|\.input_\w*scale|\.scales?|\.qzeros|\.g_idx|\.SCB|_scales|_scale_inv)"
)
# Some checkpoints stack a layer's experts, with their gate and up matrices as one.
STACKED = {
    "experts.gate_up_proj": ("experts.*.gate_proj", "experts.*.up_proj"),
    "experts.down_proj": ("experts.*.down_proj",),
}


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
    by_layer, floats = _modules_by_layer(headers, len(architecture.layers))
    if not floats:
        return None
    dtype = floats.most_common(1)[0][0]
    lacks_mtp = bool(architecture.mtp_layers) and len(architecture.layers) not in by_layer
    layers = tuple(
        _projection_bytes(layer.tensors, by_layer[index], f"{where}: layer {index}")
        for index, layer in enumerate(architecture.layers + architecture.mtp_layers)
    )
    head = _projection_bytes(architecture.head, by_layer[None], where)
    if architecture.quantization:
        return Stored(dtype, layers, head, lacks_mtp)
    if any(any(sizes.values()) for sizes in layers):
        raise InputError(f"{where}: the weights are quantized, but the config does not say how.")
    return Stored(dtype, lacks_mtp=lacks_mtp)


def _modules_by_layer(
    headers: Headers, layers: int
) -> tuple[dict[int | None, dict[str, _Module]], Counter[str]]:
    """Add up each module's tensors, and count the weights in each float format.

    The layers of an MTP head are numbered after the model's, and None is outside all layers.
    """
    floats: Counter[str] = Counter()
    by_layer: dict[int | None, dict[str, _Module]] = defaultdict(lambda: defaultdict(_Module))
    for name, info in sorted(headers.items()):
        if OTHER_TOWERS.search(name):
            continue
        index, name = None, name.removeprefix("language_model.")
        if found := IN_LAYER.search(name):
            first = 0 if found["part"] == "layers" else layers
            index, name = first + int(found["index"]), found["name"]
        if parts := PROJECTION.fullmatch(re.sub(r"\.\d+\.", ".*.", name)):
            module = by_layer[index][parts["module"]]
            module.bytes += info.data_offsets[1] - info.data_offsets[0]
            if parts["weight"] is not None and info.dtype in FLOATS:
                module.float_parameters += info.parameter_count
                floats[FLOATS[info.dtype]] += info.parameter_count
            elif parts["weight"] is not None or name.endswith(".absmax"):
                module.quantized = True  # bitsandbytes may pack its 4 bits into floats
    return by_layer, floats


def _unstacked(modules: Mapping[str, _Module]) -> dict[str, _Module]:
    """The modules, with stacked experts also under the names of their parts."""
    found = dict(modules)
    for name, module in modules.items():
        for stacked, parts in STACKED.items():
            if name.endswith(stacked):
                size, parameters = module.bytes // len(parts), module.float_parameters // len(parts)
                each = _Module(size, parameters, module.quantized)
                found |= {name.removesuffix(stacked) + part: each for part in parts}
    return found


def _projection_bytes(
    tensors: Iterable[TensorSpec], modules: Mapping[str, _Module], where: str
) -> dict[str, int]:
    modules = _unstacked(modules)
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
