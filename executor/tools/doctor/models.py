"""Decoders with a real model's shape and random weights, which are made on the card."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.model.cuda_graphs import warmed
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import DTYPES, cuda_capability
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models import catalogue
from mixfleet.planner.models.architecture import Architecture, LatentAttention, Layer
from mixfleet.planner.models.reader import QUANTIZATION_KEYS, read_architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats


@dataclass(frozen=True)
class ModelShape:
    """A model's config, from which to build it with random weights."""

    name: str
    config: dict[str, Any]

    @classmethod
    def named(cls, name: str) -> "ModelShape":
        """Read a config, its folder or an entry of the catalogue. Nothing is downloaded."""
        path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
        if path.is_file():
            try:
                shape = cls(str(path.resolve()), dict(json.loads(path.read_bytes())))
            except (OSError, ValueError, TypeError) as error:
                raise InputError(f"{path} is not a model's config: {error}") from None
        elif found := catalogue.look_up(name):
            shape = cls(*found)
        else:
            raise InputError(
                f"'{name}' is neither a config.json nor a built-in model.{catalogue.hint(name)}"
            )
        # Its weights are random, and quantized here to each format in turn.
        plain = {key: each for key, each in shape.config.items() if key not in QUANTIZATION_KEYS}
        shape = replace(shape, config=plain)
        if refusal := native_refusal(shape.architecture):
            raise InputError(f"{name} cannot be run: {refusal}.")
        return shape

    @cached_property
    def architecture(self) -> Architecture:
        return read_architecture(self.config, self.name)

    def one_layer_each(self) -> list[Architecture]:
        """The model cut down to one layer, for each kind of attention: with experts, if any has."""
        model = self.architecture
        whole = (layer for layer in model.layers if not _shares_picks(layer))
        kinds = {layer.attention.kind: layer for layer in whole}
        return [replace(model, layers=(layer,)) for layer in kinds.values()]

    def is_in_transformers(self) -> bool:
        from transformers import CONFIG_MAPPING

        return self.config["model_type"] in CONFIG_MAPPING

    def in_transformers(self, dtype: torch.dtype, device: torch.device) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**self.config)
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]


def _shares_picks(layer: Layer) -> bool:
    shape = layer.attention
    return isinstance(shape, LatentAttention) and bool(shape.indexer and shape.indexer.shared)


class RandomCheckpoint(Checkpoint):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: Sequence[int] | None, *index: slice) -> Tensor:
        assert shape
        return random_weights(name, shape, self._device)[index or ...]


def random_weights(name: str, shape: Sequence[int], device: torch.device) -> Tensor:
    """Make weights that keep the rows' size. Zeros would draw less power, and so run faster."""
    generator = torch.Generator(device).manual_seed(crc32(name.encode()))
    noise = torch.randn(tuple(shape), generator=generator, device=device)
    return noise.div_(4).add_(1) if "norm" in name else noise.mul_(shape[-1] ** -0.5)


def dtypes_of(device: torch.device) -> tuple[str, ...]:
    """The dtypes in which a plan may have the card compute, the usual one first."""
    if device.type == "cpu":
        return ("fp32",)
    return ("fp16",) if (0, 0) < cuda_capability(device) < (8, 0) else ("bf16", "fp16")


def whole_decoder(
    model: Architecture,
    formats: Formats,
    size: CacheSize,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
) -> Decoder:
    """Load a whole model as a worker would, comparing each of its kernels with the reference."""
    checkpoint, (whole,) = checkpoint or RandomCheckpoint(device), split_stage(model, [1])
    loader = WeightLoader(checkpoint, model, whole, DTYPES[formats.dtype], device, formats.weights)
    return warmed(load_decoder(loader, (0, len(model.layers)), formats, size))
