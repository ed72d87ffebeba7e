"""Reads a config into an `Architecture`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mixfleet.planner.models.architecture import (
    Architecture,
    CompressedAttention,
    DenseMlp,
    GroupedAttention,
    LatentAttention,
    Layer,
    Stored,
    TensorSpec,
)
from mixfleet.planner.models.blocks.residual import OneNorm
from mixfleet.planner.models.blocks.rope import longest_context, read_rope
from mixfleet.planner.models.blocks.tensors import Module, norm
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.families import ALIASES, FAMILIES, ModelFamily
from mixfleet.planner.models.quantization.marking import quantize
from mixfleet.planner.models.wrappers import OMITTED_DIMENSIONS, WRAPPERS, Wrapper

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
MOST_LAYERS = 2000
MOST_MTP_MODULES = 16
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
WRAPPER_KEYS = ("dtype", "torch_dtype", "tie_word_embeddings", *QUANTIZATION_KEYS)
TEXT_KEYS = ("text_config", "llm_config", "language_config")
GENERATING_CLASS = re.compile(r"(\w+)For(?:CausalLM|ConditionalGeneration)")


def read_architecture(
    values: Mapping[str, Any], where: str, stored: Stored | None = None
) -> Architecture:
    """Read the values of a config.json, or raise `InputError`. `where` names it in errors."""
    outer = Config(values, where)
    name, wrapper, config = _text_model(outer)
    family = FAMILIES[name]
    config = family.completed(config)
    architecture = replace(_unquantized(name, family, config), model_class=_class_of(outer))
    if wrapper:
        towers = WRAPPERS.get(wrapper, Wrapper()).tower_parameters(outer, architecture.hidden)
        architecture = replace(architecture, wrapper=wrapper, vision_parameters=towers)
    if stored:
        architecture = replace(architecture, dtype=stored.dtype)
    if stored and stored.lacks_mtp:
        architecture = replace(architecture, mtp_layers=(), mtp_modules=0)
    if key := next((key for key in QUANTIZATION_KEYS if config.values.get(key)), None):
        method = config.section(key)
        if "expert_dtype" in family.defaults:  # DeepSeek V4 states its experts' format outside
            method = method.with_defaults({"expert_dtype": config.text("expert_dtype", "fp4")})
        architecture = quantize(architecture, family, method, stored)
    return _with_shared_layers(architecture)


def _text_model(outer: Config) -> tuple[str, str | None, Config]:
    """Find the text model's family, the type of any model that wraps it, and its own config."""
    name = _known_type(outer)
    if name in FAMILIES and outer.values.get("model_type") == name:
        return name, None, outer
    key = next((key for key in TEXT_KEYS if key in outer), None)
    if name in FAMILIES and not key:
        return name, None, outer
    inner = outer.section(key) if key else outer
    family = _known_type(inner)
    if family not in FAMILIES:
        family = WRAPPERS[name].text if name in WRAPPERS else None
    if family is None:
        known = ", ".join(sorted({each.removesuffix("_text") for each in (*FAMILIES, *WRAPPERS)}))
        stated = outer.text("model_type")
        outer.fail(
            f"the architecture '{stated}' is unknown, so it cannot be sized. Known: {known}."
        )
    inherited = {key: outer.values[key] for key in WRAPPER_KEYS if key in outer}
    wrapper = None
    if key or "vision_config" in outer:
        wrapper = name if name in WRAPPERS else outer.text("model_type")
    return (
        family,
        wrapper,
        inner.overridden(inherited).with_defaults(OMITTED_DIMENSIONS.get(family, {})),
    )


def _known_type(config: Config) -> str | None:
    """The family or wrapper that a config's `model_type` names, or else that its class does."""
    types = {**{name: name for name in (*FAMILIES, *WRAPPERS)}, **ALIASES}
    stated = config.text("model_type", "")
    if stated in types:
        return types[stated]
    if not (named := GENERATING_CLASS.fullmatch(_class_of(config) or "")):
        return None
    # DeepseekV3ForCausalLM is deepseek_v3, and Gemma3ForCausalLM is gemma3 without its towers.
    by_class = {name.replace("_", ""): known for name, known in types.items()}
    return by_class.get(named[1].replace("_", "").lower())


def _class_of(config: Config) -> str | None:
    listed = config.values.get("architectures")
    return listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], str) else None


def _unquantized(name: str, family: ModelFamily, config: Config) -> Architecture:
    hidden, vocab = config.integer("hidden_size"), config.integer("vocab_size")
    count = config.integer("num_hidden_layers", most=MOST_LAYERS)
    layers = tuple(_layer(family, _for_layer(config, index), index) for index in range(count))
    heads, kv_heads, rotary_dim = _attention_axes(layers)
    mlps = [layer.mlp for layer in layers if layer.mlp.width]
    if not heads or not mlps:
        config.fail("a model needs both attention or Mamba layers, and MLPs.")
    rope = read_rope(
        config,
        rotary_dim,
        partial="partial_rotary_factor" in family.defaults,
        interleaved=family.interleaved_rope
        or ("rope_interleave" in family.defaults and config.flag("rope_interleave")),
    )
    table = Module("embed_tokens", "embedding").vector("weight", vocab * hidden, "vocab")
    lm_head = Module("", "head").column("lm_head", hidden, vocab, "vocab")
    modules = 0
    if family.mtp:
        modules = config.integer(family.mtp.count_key, 0, least=0, most=MOST_MTP_MODULES)
    return Architecture(
        family=name,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        mlp_width=next((mlp for mlp in mlps if isinstance(mlp, DenseMlp)), mlps[0]).width,
        vocab=vocab,
        layers=layers,
        embedding=(*table, *family.residual.beside_embedding(config)),
        head=_renamed(family, family.residual.before_head(config) + lm_head),
        tied=config.flag("tie_word_embeddings"),
        max_context=longest_context(config, rope),
        dtype=config.choice("dtype" if "dtype" in config else "torch_dtype", DTYPES, "bfloat16"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        activation=config.text("hidden_act", "silu"),
        swiglu_limit=config.number("swiglu_limit") if "swiglu_limit" in family.defaults else None,
        sandwich_norms=bool(family.residual.sandwich),
        zero_centred_norms=family.zero_centred_norms,
        residual_streams=family.residual.streams(config),
        sinkhorn=family.residual.sinkhorn(config),
        mtp_layers=_mtp_module(family, config) * modules if modules else (),
        mtp_modules=modules,
        kv_format=family.kv_format,
        host_tensors=tuple(family.residual.on_host(config)),
        ngram_layers=tuple(number - 1 for number in config.items("ple_layer_ids", int)),
        ngram_conv_tokens=_ngram_conv_tokens(config),
    )


def _ngram_conv_tokens(config: Config) -> int:
    """The reach of Qwen4's convolution over n-gram embeddings, which is dilated by their size."""
    if not config.items("ple_layer_ids", int):
        return 0
    return (config.integer("ple_conv_kernel_size", 4) - 1) * config.integer("ngram_size", 3)


def _for_layer(config: Config, index: int) -> Config:
    """Apply a layer's entry in `per_layer_config`, whose keys are indices padded with zeros."""
    entries = config.section("per_layer_config")
    key = next((key for key in entries.values if str(key).lstrip("0") == str(index or "")), None)
    return config if key is None else config.overridden(entries.section(key).values)


def _layer(family: ModelFamily, config: Config, index: int) -> Layer:
    attention, attention_tensors = family.attention(config, index)
    mlp, mlp_tensors = family.mlp(config, index)
    tensors = [*family.residual.in_layer(config, index), *attention_tensors, *mlp_tensors]
    return Layer(attention, mlp, _renamed(family, tensors))


def _mtp_module(family: ModelFamily, config: Config) -> tuple[Layer, ...]:
    """One module of the MTP head: it joins a hidden state to the next token, and runs a layer."""
    head, hidden = family.mtp, config.integer("hidden_size")
    assert head
    kinds = [head.attention]
    if isinstance(family.residual, OneNorm):  # a layer is one block, so a module is several layers
        kinds = config.items("mtp_layer_types", str)
    if head.residual:
        family = replace(family, residual=head.residual)
    config = config.overridden(
        {
            "num_hidden_layers": len(kinds),
            "layer_types": kinds,
            "mlp_layer_types": [head.mlp] * len(kinds),
            "indexer_types": ["full"] * len(kinds),
            "ple_layer_ids": None,
        }
    )
    first, *others = (_layer(family, config, index) for index in range(len(kinds)))
    joiner = [
        *(norm(name, hidden, "attention") for name in ("enorm", "hnorm", "shared_head.norm")),
        *Module("", "attention").gate("eh_proj.weight", 2 * hidden * hidden),
    ]
    return replace(first, tensors=(*joiner, *first.tensors)), *others


def _renamed(family: ModelFamily, tensors: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(replace(t, name=family.renamed(t.name)) if family.renames else t for t in tensors)


def _attention_axes(layers: tuple[Layer, ...]) -> tuple[int, int, int]:
    """Heads, KV heads and the width that may rotate, of the first layer with the most KV heads."""
    axes = []
    for layer in layers:
        match layer.attention:
            case GroupedAttention(heads=heads, kv_heads=kv_heads, head_dim=head_dim):
                axes.append((heads, kv_heads, head_dim))
            case LatentAttention(heads=heads, rope_dim=rope_dim):
                axes.append((heads, 1, rope_dim))
            case CompressedAttention(heads=heads):
                axes.append((heads, 1, 0))
    heads = max(layer.attention.heads for layer in layers)
    return max(axes, key=lambda each: each[1], default=(heads, heads, 0))


def _with_shared_layers(architecture: Architecture) -> Architecture:
    """Make equal layers one object, so that comparing them takes no time."""
    first: dict[Layer, Layer] = {}
    layers = tuple(first.setdefault(layer, layer) for layer in architecture.layers)
    return replace(architecture, layers=layers)
