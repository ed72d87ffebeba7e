"""Reads a `quantization_config`: which tensors a checkpoint stores quantized, and their sizes."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import ceil, lcm, prod

from mixfleet.planner.models.architecture import Architecture, QuantScheme, Stored, TensorSpec
from mixfleet.planner.models.blocks import module_name
from mixfleet.planner.models.config import Config


@dataclass(frozen=True)
class QuantMethod:
    """A `quant_method` with its settings, as a rule that gives each module its scheme."""

    usual: QuantScheme
    scheme_for: Callable[[str], QuantScheme | None]  # by full module name; None if unquantized
    quantizes_head: bool = False
    kv_format: str | None = None


def read_method(config: Config) -> QuantMethod:
    name = config.text("quant_method").lower()
    if name not in METHODS:
        config.fail(
            f"the quantization method '{name}' is unknown, so it cannot be sized. "
            f"Known: {', '.join(METHODS)}."
        )
    return METHODS[name](config)


def read_packing(config: Config) -> str:
    """Name the tensors' layout, such as "awq gemm": the method, and its variant."""
    name = config.text("quant_method").lower()
    if name == "awq":
        return f"awq {config.text('version', 'gemm').lower()}"
    if name == "gptq":
        usual = "marlin" if config.flag("is_marlin_format") else "gptq"
        layout = config.text("checkpoint_format", config.text("format", usual)).lower()
        return f"gptq {layout.removeprefix('gptq').removeprefix('_') or 'v1'}"
    if config.values.get("transform_config"):
        return f"{name} transformed"
    if config.section("sparsity_config").text("format", "dense") != "dense":
        return f"{name} sparse"
    return name


def _fp8_scheme(config: Config, block_key: str) -> QuantScheme:
    if block_key not in config:
        return QuantScheme("fp8", scale_bytes=4, rows=None)
    block = config.items(block_key, int)
    if len(block) != 2 or min(block) < 1:
        config.fail(f"'{block_key}' must be two positive numbers, not {block}.")
    return QuantScheme("fp8", scale_bytes=4, rows=block[0], group=block[1])


def _modelopt(config: Config) -> QuantMethod:
    if (algorithm := config.text("quant_algo")) != "FP8":
        config.fail(f"the ModelOpt format '{algorithm}' is unknown, so it cannot be sized.")
    return _all_but_listed(config, QuantScheme("fp8", scale_bytes=4, rows=None))


def _gptq(config: Config) -> QuantMethod:
    """Read GPTQ. The first `dynamic` pattern to match decides: "-:" skips, others override."""
    usual, skipped = _packed(config, index_bytes=4), _listed(config)
    dynamic = config.section("dynamic")
    rules: list[tuple[re.Pattern[str], QuantScheme | None]] = []
    for key in dynamic.values:
        pattern = _compile(dynamic, key.removeprefix("-:").removeprefix("+:"))
        overridden = dynamic.section(key).with_defaults(config.values)
        rules.append((pattern, None if key.startswith("-:") else _packed(overridden, 4)))

    def scheme_for(module: str) -> QuantScheme | None:
        matches = (scheme for pattern, scheme in rules if pattern.match(module))
        return None if skipped(module) else next(matches, usual)

    return QuantMethod(usual, scheme_for, quantizes_head=config.flag("lm_head"))


def _packed(config: Config, index_bytes: int) -> QuantScheme:
    bits, group = config.integer("bits"), config.integer("group_size", 128, least=-1)
    if bits not in (4, 8):
        config.fail(f"{bits}-bit weights are unknown, so they cannot be sized.")
    shuffled = config.flag("desc_act") and not config.flag("static_groups")
    covered = group if group > 0 else None
    return QuantScheme(f"int{bits}", 2 + bits / 8, covered, 1, index_bytes, shuffled)


def _compressed_tensors(config: Config) -> QuantMethod:
    groups = config.section("config_groups")
    ignored = _targets(config, "ignore")
    quantized = [group for key in groups.values if "weights" in (group := groups.section(key))]
    if not quantized:
        config.fail("compressed-tensors without quantized weights cannot be sized.")
    # A group that names modules wins over one that covers their whole class.
    quantized.sort(key=lambda group: "Linear" in group.items("targets", str))
    rules = [(_targets(group, "targets"), _compressed_scheme(group)) for group in quantized]

    def scheme_for(module: str) -> QuantScheme | None:
        matches = (scheme for targets, scheme in rules if targets(module) or targets("Linear"))
        return None if ignored(module) else next(matches, None)

    return QuantMethod(rules[-1][1], scheme_for, quantizes_head=True, kv_format=_kv_format(config))


def _compressed_scheme(group: Config) -> QuantScheme:
    weights = group.section("weights")
    kind, bits = weights.text("type", "int"), weights.integer("num_bits")
    formats = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
    if (name := formats.get((kind, bits))) is None:
        weights.fail(f"{bits}-bit {kind} weights are unknown, so they cannot be sized.")
    if name == "int8" and "input_activations" in group:
        name = "w8a8"
    scale_bytes = 2 + (0 if weights.flag("symmetric", True) else bits / 8)
    strategy = weights.text("strategy", "group" if "group_size" in weights else "channel")
    if strategy == "group":
        shuffled = weights.values.get("actorder") in ("group", "dynamic", True)
        return QuantScheme(name, scale_bytes, weights.integer("group_size"), shuffled=shuffled)
    if strategy == "block" and name == "fp8":
        return _fp8_scheme(weights, "block_structure")
    if strategy not in ("channel", "tensor"):
        weights.fail(f"the strategy '{strategy}' is unknown, so it cannot be sized.")
    return QuantScheme(name, scale_bytes, rows=1 if strategy == "channel" else None)


def _targets(config: Config, key: str) -> Callable[[str], bool]:
    """Match modules against compressed-tensors' whole names, and its "re:" patterns."""
    names = set(config.items(key, str))
    patterns = [_compile(config, name[3:]) for name in names if name.startswith("re:")]
    return lambda module: module in names or any(pattern.match(module) for pattern in patterns)


def _all_but_listed(config: Config, scheme: QuantScheme) -> QuantMethod:
    skipped = _listed(config)
    return QuantMethod(
        scheme, lambda module: None if skipped(module) else scheme, kv_format=_kv_format(config)
    )


def _listed(config: Config) -> Callable[[str], bool]:
    """Match the modules left unquantized. They are listed as parts of names, with `*` for any."""
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    parts = [part for key in keys for part in config.items(key, str) if part]
    pattern = re.compile("|".join(_part_patterns(parts)))
    return lambda module: bool(parts and pattern.search(module))


def _part_patterns(parts: Iterable[str]) -> Iterable[str]:
    for part in parts:
        # "layers.1" does not mean layer 10, nor does the router "mlp.gate" mean "mlp.gate_proj".
        whole_word = part[-1].isdigit() or part.endswith("gate")
        yield re.escape(part).replace(r"\*", ".*") + (r"\b" if whole_word else "")


def _kv_format(config: Config) -> str | None:
    scheme = config.section("kv_cache_scheme")
    in_fp8 = scheme.values.get("num_bits") == 8 and scheme.values.get("type") == "float"
    return "fp8" if in_fp8 or config.values.get("kv_cache_quant_algo") == "FP8" else None


def _compile(config: Config, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        config.fail(f"'{pattern}' is not a regular expression: {error}.")


METHODS: dict[str, Callable[[Config], QuantMethod]] = {
    "awq": lambda config: _all_but_listed(config, _packed(config, index_bytes=0)),
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda config: _all_but_listed(config, QuantScheme("fp8", scale_bytes=4)),
    "fp8": lambda config: _all_but_listed(config, _fp8_scheme(config, "weight_block_size")),
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda config: _all_but_listed(config, QuantScheme("int4", scale_bytes=1, group=32)),
}


# The names that quantizers see, where they are not "model.layers".
LAYER_PREFIXES = {
    "chatglm": "transformer.encoder.layers",
    "gemma3_text": "language_model.model.layers",
    "qwen3_5_text": "model.language_model.layers",
    "qwen3_5_moe_text": "model.language_model.layers",
    "glm5_next_text": "model.language_model.layers",
}


def quantize(architecture: Architecture, config: Config, stored: Stored | None) -> Architecture:
    """Mark and size the quantized tensors: by the headers where known, else by the config."""
    method = read_method(config)
    prefix = LAYER_PREFIXES.get(architecture.family, "model.layers")
    known = dict(enumerate(stored.layers)) if stored else {}
    layers, groups = [], {1}
    for index, layer in enumerate(architecture.layers):
        marked = _mark(layer.tensors, f"{prefix}.{index}.", method, known.get(index, {}))
        layers.append(replace(layer, tensors=tuple(tensor for tensor, _ in marked)))
        groups |= {s.group for tensor, s in marked if s and s.group and tensor.split == "mlp"}
    head = architecture.head
    if method.quantizes_head and not architecture.tied:
        head = tuple(tensor for tensor, _ in _mark(head, "", method, stored.head if stored else {}))
    formats: Counter[str | None] = Counter()
    for tensor in (tensor for layer in layers for tensor in layer.tensors if tensor.quantized):
        formats[tensor.quantized] += tensor.parameters
    return replace(
        architecture,
        layers=tuple(layers),
        head=head,
        quantization=max(formats, key=formats.__getitem__, default=None),
        quantization_group=lcm(*groups),
        packing=read_packing(config),
        kv_format=method.kv_format,
    )


def _mark(
    tensors: tuple[TensorSpec, ...],
    prefix: str,
    method: QuantMethod,
    stored_bytes: Mapping[str, int],
) -> list[tuple[TensorSpec, QuantScheme | None]]:
    def mark(tensor: TensorSpec) -> tuple[TensorSpec, QuantScheme | None]:
        module = module_name(tensor)
        if tensor.shape is None or stored_bytes.get(module) == 0:
            return tensor, None
        scheme = method.scheme_for(prefix + module.replace("*", "0"))
        if module in stored_bytes:
            scheme = scheme or method.usual
            fused = sum(part.parameters for part in tensors if part.name == tensor.name)
            size = stored_bytes[module] * tensor.parameters // fused
        elif scheme:
            size = scheme.stored_bytes(*tensor.shape) * (tensor.parameters // prod(tensor.shape))
        else:
            return tensor, None
        marked = replace(tensor, scheme=scheme, quantized_bytes=size)
        if scheme.shuffled and tensor.cut_by_inputs and tensor.block != "experts":
            # Any slice of the inputs has some from every group.
            marked = replace(marked, uncut_bytes=ceil(scheme.scales_bytes(*tensor.shape)))
        return marked, scheme

    return [mark(tensor) for tensor in tensors]
