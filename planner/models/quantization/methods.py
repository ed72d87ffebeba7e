"""Reads a `quantization_config` into a rule that gives each module its scheme."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from mixfleet.planner.models import gguf
from mixfleet.planner.models.architecture import QuantScheme
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.quantization import patterns
from mixfleet.planner.models.quantization.patterns import Spellings

# Each group of these has one 8-bit scale.
NVFP4 = QuantScheme("int4", scale_bytes=1, group=16, encoding="nvfp4")
MXFP4 = QuantScheme("int4", scale_bytes=1, group=32, encoding="mxfp4")
MXFP8 = QuantScheme("fp8", scale_bytes=1, group=32, encoding="mxfp8", activations="fp8")
FP8_BY_CHANNEL = QuantScheme("fp8", scale_bytes=4, activations="fp8")
FP8_BY_TENSOR = replace(FP8_BY_CHANNEL, rows=None)
MODELOPT_SCHEMES = {
    "FP8": FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_CHANNEL,
    "FP8_PB_WO": replace(FP8_BY_CHANNEL, rows=128, group=128),
    "MXFP8": MXFP8,
    "NVFP4": replace(NVFP4, activations="fp4"),
    "W4A16_NVFP4": NVFP4,
}
MIXED_PRECISION = "MIXED_PRECISION"


@dataclass(frozen=True)
class QuantMethod:
    """A `quant_method` with its settings."""

    packing: str  # how it lays tensors out: the method, and any variant
    usual: QuantScheme
    scheme_for: Callable[[Spellings], QuantScheme | None]  # None for an unquantized module
    quantizes_head: bool = False
    kv_format: str | None = None


def read_method(config: Config) -> QuantMethod:
    name = method_name(config)
    if name == "gguf":
        config.fail(gguf.ADVICE)
    if name not in METHODS:
        config.fail(
            f"the quantization method '{name}' is unknown, so it cannot be sized. "
            f"Known: {', '.join(METHODS)}."
        )
    return replace(METHODS[name](config), kv_format=_kv_format(config))


def method_name(config: Config) -> str:
    """The `quant_method`, which older releases of ModelOpt and bitsandbytes leave out."""
    implied = None
    if "quant_algo" in config:
        implied = "modelopt"
    elif "load_in_4bit" in config or "load_in_8bit" in config:
        implied = "bitsandbytes"
    name = config.text("quant_method", implied).lower().removeprefix("intel/")
    return "modelopt" if name.startswith("modelopt") else name


def _all_but_listed(config: Config, packing: str, scheme: QuantScheme) -> QuantMethod:
    skipped = patterns.unquantized(config)
    return QuantMethod(packing, scheme, lambda names: None if skipped(names) else scheme)


def _fp8(config: Config) -> QuantMethod:
    """Read FP8. DeepSeek V4 stores its routed experts in 4 bits, and the rest so."""
    scheme = _fp8_scheme(config, "weight_block_size")
    if config.values.get("expert_dtype") != "fp4":
        return _all_but_listed(config, "fp8", scheme)
    others, experts = replace(scheme, scale_bytes=1), MXFP4
    if "moe_quant_algo" in config:
        experts = config.choice("moe_quant_algo", MODELOPT_SCHEMES)
    # Here the list of ignored modules says which ones kept the publisher's formats.
    kept = patterns.unquantized(config)

    def scheme_for(names: Spellings) -> QuantScheme:
        if ".experts." not in names[0]:
            return others
        return MXFP4 if kept(names) else experts

    return QuantMethod("fp8", others, scheme_for)


def _fp8_scheme(config: Config, block_key: str) -> QuantScheme:
    if block_key not in config:
        return FP8_BY_TENSOR
    block = config.items(block_key, int)
    if len(block) != 2 or min(block) < 1:
        config.fail(f"'{block_key}' must be two positive numbers, not {block}.")
    return replace(FP8_BY_CHANNEL, rows=block[0], group=block[1])


def _modelopt(config: Config) -> QuantMethod:
    """Read ModelOpt. With mixed precision it lists each quantized module, with its format."""
    if config.text("quant_algo").upper() != MIXED_PRECISION:
        return _all_but_listed(config, "modelopt", _modelopt_scheme(config))
    listed = config.section("quantized_layers")
    if not listed.values:
        config.fail("ModelOpt's mixed precision needs 'quantized_layers', which is missing.")

    def scheme_for(names: Spellings) -> QuantScheme | None:
        entry = patterns.entry_for(listed, names)
        return _modelopt_scheme(entry) if entry else None

    usual = _modelopt_scheme(listed.section(next(iter(listed.values))))
    return QuantMethod("modelopt mixed", usual, scheme_for, quantizes_head=True)


def _modelopt_scheme(config: Config) -> QuantScheme:
    if (algorithm := config.text("quant_algo").upper()) not in MODELOPT_SCHEMES:
        config.fail(
            f"the ModelOpt format '{algorithm}' is unknown, so it cannot be sized. "
            f"Known: {', '.join(MODELOPT_SCHEMES)}, {MIXED_PRECISION}."
        )
    scheme = MODELOPT_SCHEMES[algorithm]
    if scheme.encoding == "nvfp4":
        return replace(scheme, group=config.integer("group_size", 16))
    return scheme


def _awq(config: Config) -> QuantMethod:
    scheme = _packed(config, symmetric=not config.flag("zero_point", True))
    return _all_but_listed(config, f"awq {config.text('version', 'gemm').lower()}", scheme)


def _gptq(config: Config) -> QuantMethod:
    """Read GPTQ. The first `dynamic` pattern to match decides: "-:" skips, others override."""

    def scheme_of(settings: Config) -> QuantScheme:
        return replace(_packed(settings, symmetric=settings.flag("sym", True)), index_bytes=4)

    usual, skipped = scheme_of(config), patterns.unquantized(config)
    dynamic = config.section("dynamic")
    rules: list[tuple[re.Pattern[str], QuantScheme | None]] = []
    for key in dynamic.values:
        pattern = patterns.compiled(dynamic, key.removeprefix("-:").removeprefix("+:"))
        overridden = dynamic.section(key).with_defaults(config.values)
        rules.append((pattern, None if key.startswith("-:") else scheme_of(overridden)))

    def scheme_for(names: Spellings) -> QuantScheme | None:
        matches = (scheme for pattern, scheme in rules if any(map(pattern.match, names)))
        return None if skipped(names) else next(matches, usual)

    usual_layout = "marlin" if config.flag("is_marlin_format") else "gptq"
    layout = config.text("checkpoint_format", config.text("format", usual_layout)).lower()
    packing = f"gptq {layout.removeprefix('gptq').removeprefix('_') or 'v1'}"
    return QuantMethod(packing, usual, scheme_for, quantizes_head=config.flag("lm_head"))


def _packed(config: Config, *, symmetric: bool) -> QuantScheme:
    """Integers with a 16-bit scale for each group, and a zero point even if they are symmetric."""
    bits, group = config.integer("bits"), config.integer("group_size", 128, least=-1)
    if bits not in (4, 8):
        config.fail(f"{bits}-bit weights are unknown, so they cannot be sized.")
    return QuantScheme(
        f"int{bits}",
        scale_bytes=2 + bits / 8,
        group=group if group > 0 else None,
        shuffled=config.flag("desc_act") and not config.flag("static_groups"),
        symmetric=symmetric,
    )


def _auto_round(config: Config) -> QuantMethod:
    """Read AutoRound. `extra_config` has other settings for some modules, by name or pattern."""
    usual, extra = _auto_round_scheme(config), config.section("extra_config")
    if usual is None:
        config.fail("AutoRound without quantized weights cannot be sized.")
    keys = (key for key in extra.values if re.search(r"[*+?^$()\[\]{}|\\]", key))
    searches = [patterns.compiled(extra, key) for key in keys]
    listed = config.values.get("block_name_to_quantize")
    if isinstance(listed, str):
        blocks = tuple(map(str.strip, listed.split(",")))
    else:
        blocks = tuple(config.items("block_name_to_quantize", str))

    def scheme_for(names: Spellings) -> QuantScheme | None:
        found = (extra.section(each.pattern) for each in searches if any(map(each.search, names)))
        if entry := patterns.entry_for(extra, names) or next(found, None):
            return _auto_round_scheme(entry.with_defaults(config.values))
        if blocks:
            return usual if any(name.startswith(blocks) for name in names) else None
        return usual if "layers." in names[0] else None

    layout = "awq" if "awq" in config.text("packing_format", "") else "gptq"
    return QuantMethod(f"auto-round {layout}", usual, scheme_for, quantizes_head=True)


def _auto_round_scheme(config: Config) -> QuantScheme | None:
    bits, kind = config.integer("bits"), config.text("data_type", "int")
    if bits >= 16:
        return None
    if kind.startswith("int"):
        return _packed(config, symmetric=config.flag("sym", True))
    floats = {("mx_fp", 4): MXFP4, ("mx_fp", 8): MXFP8, ("nv_fp", 4): NVFP4}
    if (scheme := floats.get((kind[:5], bits))) is None:
        config.fail(f"{bits}-bit {kind} weights are unknown, so they cannot be sized.")
    return scheme


def _bitsandbytes(config: Config) -> QuantMethod:
    """Read bitsandbytes. Double quantization keeps scales in 8 bits, with a float for each 256."""
    if config.flag("load_in_4bit"):
        encodings: dict[str, Literal["nf4", "fp4"]] = {"nf4": "nf4", "fp4": "fp4"}
        encoding = config.choice("bnb_4bit_quant_type", encodings, "fp4")
        scale_bytes = 1 + 4 / 256 if config.flag("bnb_4bit_use_double_quant") else 4
        scheme = QuantScheme("int4", scale_bytes, group=64, encoding=encoding)
    elif config.flag("load_in_8bit"):
        scheme = QuantScheme("int8", scale_bytes=4)
    else:
        config.fail("bitsandbytes needs 'load_in_4bit' or 'load_in_8bit' to be true.")
    return _all_but_listed(config, "bitsandbytes", scheme)


def _compressed_tensors(config: Config) -> QuantMethod:
    groups = config.section("config_groups")
    ignored = patterns.targets(config, "ignore")
    quantized = [group for key in groups.values if "weights" in (group := groups.section(key))]
    if not quantized:
        config.fail("compressed-tensors without quantized weights cannot be sized.")
    # A group that names modules wins over one that covers their whole class.
    quantized.sort(key=lambda group: "Linear" in group.items("targets", str))
    rules = [(patterns.targets(group, "targets"), _compressed_scheme(group)) for group in quantized]

    def scheme_for(names: Spellings) -> QuantScheme | None:
        matches = (scheme for targets, scheme in rules if targets([*names, "Linear"]))
        return None if ignored(names) else next(matches, None)

    packing = "compressed-tensors"
    if config.values.get("transform_config"):
        packing += " transformed"
    elif config.section("sparsity_config").text("format", "dense") != "dense":
        packing += " sparse"
    return QuantMethod(packing, rules[-1][1], scheme_for, quantizes_head=True)


def _compressed_scheme(group: Config) -> QuantScheme:
    inputs = group.section("input_activations")
    kinds: dict[tuple[str, int], Literal["fp8", "int8", "fp4"]]
    kinds = {("float", 8): "fp8", ("int", 8): "int8", ("float", 4): "fp4"}
    activations = kinds.get((inputs.text("type", "int"), inputs.integer("num_bits", 16)))
    scheme = replace(_compressed_weights(group.section("weights")), activations=activations)
    return replace(scheme, format="w8a8") if scheme.format == "int8" and activations else scheme


def _compressed_weights(weights: Config) -> QuantScheme:
    kind, bits = weights.text("type", "int"), weights.integer("num_bits")
    microscaled = {(4, 16): NVFP4, (4, 32): MXFP4, (8, 32): MXFP8}
    if (
        kind == "float"
        and (key := (bits, weights.integer("group_size", 0, least=-1))) in microscaled
    ):
        return microscaled[key]
    formats = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
    if (name := formats.get((kind, bits))) is None:
        weights.fail(f"{bits}-bit {kind} weights are unknown, so they cannot be sized.")
    symmetric = weights.flag("symmetric", True)
    scheme = QuantScheme(name, 2 if symmetric else 2 + bits / 8, symmetric=symmetric)
    strategy = weights.text("strategy", "group" if "group_size" in weights else "channel")
    if strategy == "group":
        shuffled = weights.values.get("actorder") in ("group", "dynamic", True)
        return replace(scheme, group=weights.integer("group_size"), shuffled=shuffled)
    if strategy == "block" and name == "fp8":
        return _fp8_scheme(weights, "block_structure")
    if strategy not in ("channel", "tensor"):
        weights.fail(f"the strategy '{strategy}' is unknown, so it cannot be sized.")
    return scheme if strategy == "channel" else replace(scheme, rows=None)


def _kv_format(config: Config) -> str | None:
    if "FP8" in (config.values.get("kv_cache_quant_algo"), config.values.get("kv_cache_scheme")):
        return "fp8"
    scheme = config.values.get("kv_cache_scheme")
    if isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8):
        return "fp8"
    return None


METHODS: dict[str, Callable[[Config], QuantMethod]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda config: _all_but_listed(config, "fbgemm_fp8", FP8_BY_CHANNEL),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda config: _all_but_listed(config, "mxfp4", MXFP4),
    "mxfp8": lambda config: _all_but_listed(config, "mxfp8", MXFP8),
}
