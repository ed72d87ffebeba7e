"""Marks the tensors that a checkpoint stores quantized, and sizes them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil, lcm, prod

from mixfleet.planner.models.architecture import Architecture, Layer, Stored, TensorSpec
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.families import ModelFamily
from mixfleet.planner.models.quantization.methods import QuantMethod, read_method

# Where a multimodal model has its layers and its head depends on the tool that saved it.
WRAPPED_LAYERS = ("model.language_model.layers", "language_model.model.layers")
HEAD_PREFIXES = ("", "language_model.")


def quantize(
    architecture: Architecture, family: ModelFamily, config: Config, stored: Stored | None
) -> Architecture:
    """Mark and size the quantized tensors: by the headers where known, else by the config."""
    method, count = read_method(config), len(architecture.layers)
    known = dict(enumerate(stored.layers)) if stored else {}
    usual_prefixes = dict.fromkeys((family.layer_prefix, "model.layers", *WRAPPED_LAYERS))

    def marked(index: int, layer: Layer) -> Layer:
        prefixes = [f"{prefix}.{index}." for prefix in usual_prefixes]
        if index >= count and family.mtp and family.mtp.prefix:
            prefixes = [f"{family.mtp.prefix}.{index - count}."]
        return replace(
            layer, tensors=_marked(layer.tensors, prefixes, method, known.get(index, {}))
        )

    layers = tuple(marked(*each) for each in enumerate(architecture.layers))
    head, head_bytes = architecture.head, stored.head if stored else {}
    if (method.quantizes_head or any(head_bytes.values())) and not architecture.tied:
        head = _marked(head, HEAD_PREFIXES, method, head_bytes)
    formats: Counter[str] = Counter()
    groups = set()
    for tensor in (tensor for layer in layers for tensor in layer.tensors):
        if tensor.scheme:
            formats[tensor.scheme.format] += tensor.parameters
            if tensor.scheme.group and tensor.split == "mlp":
                groups.add(tensor.scheme.group)
    return replace(
        architecture,
        layers=layers,
        mtp_layers=tuple(marked(*each) for each in enumerate(architecture.mtp_layers, count)),
        head=head,
        quantization=max(formats, key=formats.__getitem__, default=None),
        quantization_group=lcm(*groups),
        packing=method.packing,
        kv_format=method.kv_format or architecture.kv_format,
    )


def _marked(
    tensors: tuple[TensorSpec, ...],
    prefixes: Sequence[str],
    method: QuantMethod,
    stored_bytes: Mapping[str, int],
) -> tuple[TensorSpec, ...]:
    def mark(tensor: TensorSpec) -> TensorSpec:
        module = module_name(tensor)
        if tensor.shape is None or stored_bytes.get(module) == 0:
            return tensor
        scheme = method.scheme_for([prefix + module.replace("*", "0") for prefix in prefixes])
        if module in stored_bytes:
            scheme = scheme or method.usual
            fused = sum(part.parameters for part in tensors if part.name == tensor.name)
            size = stored_bytes[module] * tensor.parameters // fused
        elif scheme:
            size = scheme.stored_bytes(*tensor.shape) * (tensor.parameters // prod(tensor.shape))
        else:
            return tensor
        uncut_bytes = 0
        if scheme.shuffled and tensor.cut_by_inputs and tensor.block != "experts":
            # Any slice of the inputs has some from every group.
            uncut_bytes = ceil(scheme.scales_bytes(*tensor.shape))
        return replace(tensor, scheme=scheme, quantized_bytes=size, uncut_bytes=uncut_bytes)

    return tuple(map(mark, tensors))
