"""Reads a config into an `Architecture`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mixfleet.planner.models.architecture import (
    Architecture,
    DenseMlp,
    GroupedAttention,
    LatentAttention,
    Layer,
    Stored,
    TensorSpec,
)
from mixfleet.planner.models.blocks import Module, longest_context, norm, read_rope
from mixfleet.planner.models.config import Config
from mixfleet.planner.models.families import FAMILIES, TOWERS, ModelFamily
from mixfleet.planner.models.quantization import quantize

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
MOST_LAYERS = 2000
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
WRAPPER_KEYS = ("dtype", "torch_dtype", "tie_word_embeddings", *QUANTIZATION_KEYS)


def read_architecture(
    values: Mapping[str, Any], where: str, stored: Stored | None = None
) -> Architecture:
    """Read the values of a config.json, or raise `InputError`. `where` names it in errors."""
    outer = Config(values, where)
    name, config = _text_model(outer)
    family = FAMILIES[name]
    respelt = {new: config.values[old] for old, new in family.old_keys.items() if old in config}
    config = config.overridden(respelt).with_defaults(family.defaults)
    architecture = _unquantized(name, family, config)
    tower = TOWERS.get(outer.text("model_type"))
    if tower and "vision_config" in outer:
        parameters = tower(outer.section("vision_config"), architecture.hidden)
        architecture = replace(architecture, vision_parameters=parameters)
    if stored:
        architecture = replace(architecture, dtype=stored.dtype)
    if key := next((key for key in QUANTIZATION_KEYS if config.values.get(key)), None):
        architecture = quantize(architecture, config.section(key), stored)
    return _with_shared_layers(architecture)


def _text_model(outer: Config) -> tuple[str, Config]:
    name = outer.text("model_type")
    if name in FAMILIES:
        return name, outer
    if name not in TOWERS:
        known = ", ".join(sorted({family.removesuffix("_text") for family in FAMILIES}))
        outer.fail(f"the architecture '{name}' is unknown, so it cannot be sized. Known: {known}.")
    inner = outer.section("text_config") if "text_config" in outer else outer
    inherited = {key: outer.values[key] for key in WRAPPER_KEYS if key in outer}
    return f"{name}_text", inner.overridden(inherited)


def _unquantized(name: str, family: ModelFamily, config: Config) -> Architecture:
    hidden, vocab = config.integer("hidden_size"), config.integer("vocab_size")
    streams = config.integer("hc_mult") if "hc_mult" in family.defaults else 1
    count = config.integer("num_hidden_layers", most=MOST_LAYERS)
    layers = tuple(_layer(family, config, index, streams) for index in range(count))
    heads, kv_heads, rotary_dim = _attention_axes(layers)
    rope = read_rope(
        config,
        rotary_dim,
        partial="partial_rotary_factor" in family.defaults,
        interleaved=family.interleaved_rope
        or ("rope_interleave" in family.defaults and config.flag("rope_interleave")),
    )
    dense = [layer for layer in layers if isinstance(layer.mlp, DenseMlp)]
    lm_head = TensorSpec("lm_head.weight", vocab * hidden, "head", "vocab", shape=(vocab, hidden))
    return Architecture(
        family=name,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        mlp_width=(dense or layers)[0].mlp.width,
        vocab=vocab,
        layers=layers,
        embedding=(
            TensorSpec("embed_tokens.weight", vocab * hidden, "embedding", "vocab", matrix=False),
        ),
        head=_renamed(family, [norm("norm", hidden, "head"), lm_head]),
        tied=config.flag("tie_word_embeddings"),
        max_context=longest_context(config, rope),
        dtype=config.choice("dtype" if "dtype" in config else "torch_dtype", DTYPES, "bfloat16"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        activation=config.text("hidden_act", "silu"),
        sandwich_norms=bool(family.sandwich_norms),
        residual_streams=streams,
    )


def _layer(family: ModelFamily, config: Config, index: int, streams: int) -> Layer:
    hidden = config.integer("hidden_size")
    attention, attention_tensors = family.attention(config, index)
    mlp, mlp_tensors = family.mlp(config, index)
    tensors = [
        norm("input_layernorm", hidden, "attention"),
        *attention_tensors,
        norm("post_attention_layernorm", hidden, "mlp"),
        *mlp_tensors,
        *(norm(name, hidden, "mlp") for name in family.sandwich_norms),
    ]
    if streams > 1:
        # Hyper-connections: each block reads, writes and mixes the residual streams.
        mixes = (2 + streams) * streams
        for mixer in Module("attn_hc", "attention"), Module("ffn_hc", "mlp"):
            tensors += mixer.gate("fn", mixes * streams * hidden)
            tensors += mixer.vector("base", mixes) + mixer.vector("scale", 3)
    return Layer(attention, mlp, _renamed(family, tensors))


def _renamed(family: ModelFamily, tensors: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(replace(t, name=family.renamed(t.name)) if family.renames else t for t in tensors)


def _attention_axes(layers: tuple[Layer, ...]) -> tuple[int, int, int]:
    """Heads, KV heads and the width that may rotate, of the first layer that caches tokens."""
    for layer in layers:
        match layer.attention:
            case GroupedAttention(heads=heads, kv_heads=kv_heads, head_dim=head_dim):
                return heads, kv_heads, head_dim
            case LatentAttention(heads=heads, rope_dim=rope_dim):
                return heads, 1, rope_dim
    heads = layers[0].attention.heads
    return heads, heads, 0


def _with_shared_layers(architecture: Architecture) -> Architecture:
    """Make equal layers one object, so that comparing them takes no time."""
    first: dict[Layer, Layer] = {}
    layers = tuple(first.setdefault(layer, layer) for layer in architecture.layers)
    return replace(architecture, layers=layers)
