"""Which files of a checkpoint hold its weights, and under which names."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from mixfleet.common.errors import InputError
from mixfleet.planner.models.architecture import Architecture, TensorSpec
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.families import FAMILIES

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
WRAPPED = re.compile(r"^(model\.)?language_model\.(model\.)?")
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(|_scale|_scale_inv)")
PACKED_WEIGHTS = (".qweight", ".weight_packed")
# What joins the hidden state to the next token in an MTP head, and Qwen's name for each.
MTP_JOINER = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "shared_head.norm": "mtp.norm",
}


def weight_files(folder: Path) -> list[str]:
    """List the indexed files that are here. Some models keep a second copy beside them."""
    files = set(weight_map(folder).values())
    return sorted(name for name in files if (folder / name).exists()) if files else [SINGLE_FILE]


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor. It is empty for a checkpoint in one file."""
    if not (folder / INDEX).exists():
        return {}
    try:
        files = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return {tensor: str(file) for tensor, file in files.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / INDEX} is not an index of weights: {error!r}") from error


def text_name(name: str) -> str:
    """A tensor's name without the multimodal model that may wrap the text model."""
    return WRAPPED.sub(lambda found: found[1] or found[2] or "", name)


def layer_prefix(model: Architecture, index: int) -> str:
    """What the names of a layer's tensors begin with. An MTP head follows the model's layers."""
    head, beyond = FAMILIES[model.family].mtp, index - len(model.layers)
    return (
        f"{head.prefix}.{beyond}"
        if beyond >= 0 and head and head.prefix
        else f"model.layers.{index}"
    )


def mtp_joiner_names(model: Architecture) -> dict[str, str]:
    prefix = layer_prefix(model, len(model.layers))
    apart = prefix.startswith("mtp.")
    return {name: own if apart else f"{prefix}.{name}" for name, own in MTP_JOINER.items()}


class StackedPlace(NamedTuple):
    """Where an expert's matrix is, in a checkpoint that stacks them with gate and up as one."""

    stack: str
    expert: int
    part: int
    parts: int


def stacked_place(name: str) -> StackedPlace | None:
    if not (found := EXPERT.fullmatch(name)):
        return None
    experts, index, matrix, suffix = found.groups()
    if matrix == "down":
        return StackedPlace(f"{experts}.down_proj{suffix}", int(index), 0, 1)
    return StackedPlace(f"{experts}.gate_up_proj{suffix}", int(index), int(matrix == "up"), 2)


def missing_matrix(
    model: Architecture, layers: Iterable[int], stored: Collection[str]
) -> str | None:
    """Name a projection of these layers that no tensor holds in a layout that we load."""
    names, every = set(map(text_name, stored)), (*model.layers, *model.mtp_layers)

    def is_held(module: str, record: TensorSpec) -> bool:
        place = stacked_place(f"{module}.weight")
        if place and place.stack in names:
            return record.quantized in (None, "fp8")
        return any(module + ending in names for ending in (".weight", *PACKED_WEIGHTS))

    for index in sorted(layers):
        for record in (each for each in every[index].tensors if each.shape):
            module = f"{layer_prefix(model, index)}.{module_name(record).replace('*', '0')}"
            if not is_held(module, record):
                return module
    return None
