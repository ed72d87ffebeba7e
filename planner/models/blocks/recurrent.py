"""Reads the hybrids, most of whose layers keep a recurrent state in place of a KV cache."""

from dataclasses import replace
from math import inf

from mixfleet.planner.models.architecture import LinearAttention, NoAttention
from mixfleet.planner.models.blocks.grouped import SPARSE_KINDS, grouped, qwen_gated
from mixfleet.planner.models.blocks.latent import latent
from mixfleet.planner.models.blocks.tensors import SELF_ATTN, AttentionPart, Module
from mixfleet.planner.models.config import Config

LINEAR_ATTN = Module("linear_attn", "attention")
# A state has the model's own 16 bits, unless its config asks for more.
STATE_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "float32": 4}
NEMOTRON_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "linear_attention"),
    **dict.fromkeys(("*", "attention", "full_attention"), "full_attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}


def qwen_hybrid(config: Config, index: int, *, fused: bool = False) -> AttentionPart:
    """Gated DeltaNet layers, with gated attention between them."""
    if not _is_linear(config, index):
        return qwen_gated(config, index)
    hidden, heads = config.integer("hidden_size"), config.integer("linear_num_value_heads")
    key_heads = config.integer("linear_num_key_heads")
    key_dim = config.integer("linear_key_head_dim")
    value_dim = config.integer("linear_value_head_dim")
    kernel = config.integer("linear_conv_kernel_dim")
    values = heads * value_dim
    channels = 2 * key_heads * key_dim + values
    if fused:
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    tensors = [
        *LINEAR_ATTN.vector("conv1d.weight", channels * kernel, "key_heads"),
        *LINEAR_ATTN.vector("dt_bias", heads, "key_heads"),
        *LINEAR_ATTN.vector("A_log", heads, "key_heads"),
        *LINEAR_ATTN.vector("norm.weight", value_dim),
        *LINEAR_ATTN.row("out_proj", values, hidden, "key_heads"),
    ]
    for name, outputs in inputs.items():
        tensors += LINEAR_ATTN.column(f"in_proj_{name}", hidden, outputs, "key_heads")
    value_bytes = config.choice("mamba_ssm_dtype", STATE_BYTES, "auto")
    state_bytes = _state_bytes(values * key_dim * value_bytes, channels, kernel)
    shape = LinearAttention(heads, key_dim, value_dim, state_bytes, key_heads)
    return replace(shape, conv_kernel=kernel, fp32_state=value_bytes == 4), tensors


def glm_hybrid(config: Config, index: int) -> AttentionPart:
    """Kimi delta attention layers, with sparse latent attention between them."""
    if _is_linear(config, index):
        return _kda(config, _glm_least_log_decay(config))
    return latent(config, index, sparse=True, norm_eps=config.number("rms_norm_eps"))


def _glm_least_log_decay(config: Config) -> float | None:
    nested, usual = config.section("linear_attn_config"), -5.0
    stated = config.values.get("linear_lower_bound", usual)
    bound = nested.values.get("gate_lower_bound", stated)
    if bound is None:
        return usual if nested.values and nested.flag("safe_gate", True) else None
    if not isinstance(bound, int | float) or not -inf < bound <= 0:
        config.fail(f"the lower bound of the forget gate must be at most 0, not {bound!r}.")
    return float(bound)


def kimi_hybrid(config: Config, index: int) -> AttentionPart:
    """Kimi delta attention layers, with latent attention between them."""
    nested = config.section("linear_attn_config")
    if "layer_types" in config:
        is_linear = _is_linear(config, index)
    elif "kda_layers" in nested:
        is_linear = index + 1 in nested.items("kda_layers", int)
    else:
        is_linear = index == 0 or index % 4 != 0
    return _kda(config) if is_linear else latent(config, index)


def _is_linear(config: Config, index: int) -> bool:
    if "layer_types" in config:
        kinds = ("linear_attention", "qwen_sparse_attention", *SPARSE_KINDS)
        return config.layer_kind("layer_types", index, kinds) == "linear_attention"
    return (index + 1) % config.integer("full_attention_interval", 4) != 0


def _kda(config: Config, least_log_decay: float | None = None) -> AttentionPart:
    """Read Kimi delta attention (KDA), whose state is always in float32."""
    hidden, nested = config.integer("hidden_size"), config.section("linear_attn_config")
    heads = nested.integer("num_heads", config.integer("linear_num_heads"))
    head_dim = nested.integer("head_dim", config.integer("linear_head_dim"))
    kernel = nested.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim"))
    width = heads * head_dim
    tensors = [
        *SELF_ATTN.vector("conv1d.weight", 3 * width * kernel, "key_heads"),
        *SELF_ATTN.vector("dt_bias", width, "key_heads"),
        *SELF_ATTN.vector("A_log", heads, "key_heads"),
        *SELF_ATTN.vector("o_norm.weight", head_dim),
        *SELF_ATTN.column("b_proj", hidden, heads, "key_heads"),
        *SELF_ATTN.row("o_proj", width, hidden, "key_heads"),
    ]
    for name in "qkv":
        tensors += SELF_ATTN.column(f"{name}_proj", hidden, width, "key_heads")
    for low_rank_gate in "fg":
        tensors += SELF_ATTN.column(f"{low_rank_gate}_a_proj", hidden, head_dim, "none")
        tensors += SELF_ATTN.column(f"{low_rank_gate}_b_proj", head_dim, width, "key_heads")
    state_bytes = _state_bytes(4 * width * head_dim, 3 * width, kernel)
    shape = LinearAttention(heads, head_dim, head_dim, state_bytes, heads, "kda", kernel)
    return replace(shape, least_log_decay=least_log_decay), tensors


def nemotron_layers(config: Config) -> Config:
    """Spell out the one block of each of Nemotron-H's layers, and of its MTP head's."""

    def kinds(key: str, pattern_key: str, pattern: str | None = None) -> list[str]:
        listed = config.items(key, str) or list(config.text(pattern_key, pattern))
        if unknown := set(listed) - set(NEMOTRON_KINDS):
            config.fail(f"this family has no layer of the kind '{min(unknown)}'.")
        return [NEMOTRON_KINDS[kind] for kind in listed]

    layers = kinds("layers_block_type", "hybrid_override_pattern")
    mtp = kinds("mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E")
    return config.overridden(
        {"layer_types": layers, "num_hidden_layers": len(layers), "mtp_layer_types": mtp}
    )


def nemotron_mixer(config: Config, index: int) -> AttentionPart:
    """Mamba-2, attention, or neither in a layer that is an MLP."""
    match config.items("layer_types", str)[index]:
        case "linear_attention":
            return _mamba2(config)
        case "full_attention":
            return grouped(config, index, qkv_bias=False, out_bias=False)
    return NoAttention(), []


def _mamba2(config: Config) -> AttentionPart:
    hidden, heads = config.integer("hidden_size"), config.integer("mamba_num_heads")
    head_dim, state_size = config.integer("mamba_head_dim"), config.integer("ssm_state_size")
    groups, kernel = config.integer("n_groups"), config.integer("conv_kernel")
    width, bias = heads * head_dim, config.flag("use_bias")
    channels = width + 2 * groups * state_size
    tensors = [
        *SELF_ATTN.column("in_proj", hidden, width + channels + heads, "heads", bias),
        *SELF_ATTN.vector("conv1d.weight", channels * kernel, "heads"),
        *SELF_ATTN.vector("norm.weight", width, "heads"),
        *SELF_ATTN.row("out_proj", width, hidden, "heads", bias),
    ]
    for name in "dt_bias", "A_log", "D":
        tensors += SELF_ATTN.vector(name, heads, "heads")
    if config.flag("use_conv_bias", True):
        tensors += SELF_ATTN.vector("conv1d.bias", channels, "heads")
    value_bytes = config.choice("mamba_ssm_cache_dtype", STATE_BYTES, "float32")
    state_bytes = _state_bytes(width * state_size * value_bytes, channels, kernel)
    shape = LinearAttention(heads, state_size, head_dim, state_bytes, groups, "mamba2", kernel)
    return replace(shape, fp32_state=value_bytes == 4), tensors


def _state_bytes(recurrence_bytes: int, channels: int, kernel: int) -> int:
    """A sequence's state: the recurrence, and the convolution's last inputs at 16 bits."""
    return recurrence_bytes + 2 * channels * (kernel - 1)
