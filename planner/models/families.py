"""The supported `model_type`s: each one's blocks, config defaults and any vision tower.

The defaults are those of transformers. A model's main dimensions have none, except where
published configs rely on them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mixfleet.planner.models import blocks
from mixfleet.planner.models.blocks import AttentionPart, MlpPart, grouped, latent
from mixfleet.planner.models.config import Config


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _encoder_layer(hidden: int, width: int) -> int:
    return 4 * (_linear(hidden, hidden) + hidden) + _linear(hidden, width) + _linear(width, hidden)


def _video_patches(vision: Config, hidden: int) -> int:
    pixels = vision.integer("temporal_patch_size", 2) * vision.integer("patch_size") ** 2
    return _linear(vision.integer("in_channels", 3) * pixels, hidden)


def _siglip(vision: Config, text_hidden: int) -> int:
    hidden, patch = vision.integer("hidden_size"), vision.integer("patch_size")
    positions = (vision.integer("image_size") // patch) ** 2
    embedding = _linear(vision.integer("num_channels", 3) * patch**2, hidden) + positions * hidden
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    norms_and_projector = (3 + text_hidden) * hidden
    return embedding + vision.integer("num_hidden_layers") * layer + norms_and_projector


def _qwen(vision: Config, text_hidden: int) -> int:
    hidden = vision.integer("hidden_size")
    embedding = _video_patches(vision, hidden) + vision.integer("num_position_embeddings") * hidden
    layer = _encoder_layer(hidden, vision.integer("intermediate_size"))
    merged = hidden * vision.integer("spatial_merge_size", 2) ** 2
    merger = 2 * hidden + _linear(merged, merged) + _linear(merged, text_hidden)
    return embedding + vision.integer("depth") * layer + merger


def _glm(vision: Config, text_hidden: int) -> int:
    hidden, width = vision.integer("hidden_size"), vision.integer("intermediate_size")
    biases = 5 * hidden + 2 * width if vision.flag("attention_bias", True) else 0
    norms = 2 * hidden + 2 * (hidden // vision.integer("num_heads"))
    layer = 4 * hidden**2 + 3 * hidden * width + biases + norms
    merged = hidden * vision.integer("spatial_merge_size", 2) ** 2
    downsample = hidden + _linear(merged, text_hidden)
    merger = text_hidden * (text_hidden + 2 + 3 * vision.integer("projection_intermediate_size"))
    return _video_patches(vision, hidden) + vision.integer("depth") * layer + downsample + merger


# For each multimodal `model_type`, what counts the parameters of its vision tower and projector.
TOWERS: dict[str, Callable[[Config, int], int]] = {
    "gemma3": _siglip,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "glm5_next": _glm,
}


@dataclass(frozen=True)
class ModelFamily:
    """How to read the configs and name the tensors of one `model_type`."""

    attention: Callable[[Config, int], AttentionPart]
    mlp: Callable[[Config, int], MlpPart]
    defaults: Mapping[str, Any]
    sandwich_norms: tuple[str, ...] = ()  # beside the two norms that every layer has
    interleaved_rope: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)  # of the words of a tensor's name
    old_keys: Mapping[str, str] = field(default_factory=dict)  # each with its usual spelling

    def but(self, defaults: Mapping[str, Any], **changes: Any) -> "ModelFamily":
        """Derive a family from this one, with more defaults and other changes."""
        return replace(self, defaults={**self.defaults, **defaults}, **changes)

    def renamed(self, name: str) -> str:
        """A tensor's or module's usual name, as this family's checkpoints spell it."""
        return ".".join(self.renames.get(word, word) for word in name.split("."))


FUSED_MLP = dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
QKV = ("q_proj", "k_proj", "v_proj")
UNBIASED = partial(grouped, qkv_bias=False, out_bias=False, slides=blocks.always_slides)
QWEN_WINDOWS = partial(
    grouped, windowed="use_sliding_window", slides=blocks.slides_from_max_window_layers
)
ALTERNATING = partial(grouped, slides=blocks.slides_by_pattern)

LLAMA = ModelFamily(
    grouped, partial(blocks.dense, may_have_bias=True), {"max_position_embeddings": 2048}
)
MISTRAL = ModelFamily(
    UNBIASED,
    blocks.dense,
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)
MIXTRAL = MISTRAL.but(
    {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    mlp=blocks.mixtral_experts,
    renames={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
)
PHI3 = ModelFamily(
    UNBIASED,
    blocks.dense,
    {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    renames=FUSED_MLP | dict.fromkeys(QKV, "qkv_proj"),
)
HUNYUAN = LLAMA.but(
    {"rms_norm_eps": 1e-5},
    attention=partial(grouped, qk_norm=True),
    mlp=blocks.dense,
    renames={"q_norm": "query_layernorm", "k_norm": "key_layernorm"},
)

QWEN2 = ModelFamily(
    partial(QWEN_WINDOWS, qkv_bias=True, out_bias=False),
    blocks.dense,
    {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
)
QWEN3 = QWEN2.but({"head_dim": 128}, attention=partial(QWEN_WINDOWS, qk_norm=True))
QWEN3_MOE = QWEN2.but(
    {"num_key_value_heads": 4},
    attention=partial(QWEN_WINDOWS, qk_norm=True, slides=blocks.always_slides),
    mlp=blocks.qwen_experts,
)
QWEN3_5 = ModelFamily(
    blocks.qwen_hybrid,
    blocks.dense,
    {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
)
QWEN3_5_MOE = QWEN3_5.but({"num_key_value_heads": 2}, mlp=partial(blocks.qwen_experts, shared=True))
QWEN3_NEXT = QWEN3_5_MOE.but({}, attention=partial(blocks.qwen_hybrid, fused=True))

GEMMA2 = ModelFamily(
    ALTERNATING,
    blocks.dense,
    {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh",
    },
    sandwich_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    old_keys={"hidden_activation": "hidden_act"},
)
GEMMA3 = GEMMA2.but(
    {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
    },
    attention=partial(ALTERNATING, qk_norm=True),
)
GPT_OSS = ModelFamily(
    partial(ALTERNATING, sinks=True),
    blocks.gpt_oss_experts,
    {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
    },
)
DEEPSEEK_V3 = ModelFamily(
    latent,
    blocks.deepseek_experts,
    {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rope_interleave": True,
    },
)

GLM = ModelFamily(
    partial(grouped, out_bias=False),
    blocks.dense,
    {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "attention_bias": True,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
    },
    interleaved_rope=True,
    renames=FUSED_MLP,
)
CHATGLM = GLM.but(
    {"num_key_value_heads": 1, "attention_bias": False},
    attention=blocks.chatglm,
    renames={
        **dict.fromkeys(QKV, "query_key_value"),
        **dict.fromkeys(FUSED_MLP, "dense_h_to_4h"),
        "self_attn": "self_attention",
        "o_proj": "dense",
        "down_proj": "dense_4h_to_h",
        "lm_head": "output_layer",
    },
    old_keys={
        "num_layers": "num_hidden_layers",
        "ffn_hidden_size": "intermediate_size",
        "kv_channels": "head_dim",
        "multi_query_group_num": "num_key_value_heads",
        "padded_vocab_size": "vocab_size",
        "add_qkv_bias": "attention_bias",
        "layernorm_epsilon": "rms_norm_eps",
        "seq_length": "max_position_embeddings",
    },
)
GLM4 = GLM.but({}, sandwich_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))
GLM4_MOE = ModelFamily(
    partial(grouped, out_bias=False, qk_norm="use_qk_norm"),
    blocks.deepseek_experts,
    {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
)
GLM4_MOE_LITE = DEEPSEEK_V3.but(
    {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "first_k_dense_replace": 1,
    }
)
GLM_MOE_DSA = GLM4_MOE_LITE.but(
    {
        "q_lora_rank": 2048,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
    },
    attention=partial(latent, sparse=True),
)
GLM5_NEXT = GLM_MOE_DSA.but(
    {
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1536,
        "index_kpool": 16,
        "hc_mult": 4,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    attention=blocks.glm_hybrid,
)

FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "phi3": PHI3,
    "hunyuan_v1_dense": HUNYUAN,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gpt_oss": GPT_OSS,
    "deepseek_v3": DEEPSEEK_V3,
    "chatglm": CHATGLM,
    "glm": GLM,
    "glm4": GLM4,
    "glm4_moe": GLM4_MOE,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "glm_moe_dsa": GLM_MOE_DSA,
    "glm5_next_text": GLM5_NEXT,
}
