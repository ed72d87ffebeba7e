"""The supported text models by `model_type`: each one's blocks, config defaults and tensor names.

The defaults are those of transformers. A model's main dimensions have none, except where
published configs rely on them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mixfleet.planner.models.blocks import grouped as gqa
from mixfleet.planner.models.blocks import mlp, recurrent
from mixfleet.planner.models.blocks.grouped import grouped
from mixfleet.planner.models.blocks.latent import compressed, latent
from mixfleet.planner.models.blocks.residual import (
    GatedResiduals,
    HyperConnections,
    OneNorm,
    PerLayerInputs,
    PreNorms,
)
from mixfleet.planner.models.blocks.tensors import AttentionPart, MlpPart
from mixfleet.planner.models.config import Config


@dataclass(frozen=True)
class MtpHead:
    """A family's multi-token prediction head. Its modules are layers of the family's own blocks."""

    count_key: str = "num_nextn_predict_layers"
    attention: str = "full_attention"  # their kind, as `layer_types` names it
    mlp: str = "sparse"  # as `mlp_layer_types` names it
    prefix: str | None = None  # of their names, if they are not numbered after the model's layers
    residual: PreNorms | None = None  # where it is not the family's


@dataclass(frozen=True)
class ModelFamily:
    """How to read the configs and name the tensors of one `model_type`."""

    attention: Callable[[Config, int], AttentionPart]
    mlp: Callable[[Config, int], MlpPart]
    defaults: Mapping[str, Any]
    residual: PreNorms = field(default_factory=PreNorms)
    mtp: MtpHead | None = None
    kv_format: str | None = None  # where the model was trained for a quantized cache
    interleaved_rope: bool = False
    zero_centred_norms: bool = False
    layer_prefix: str = "model.layers"
    renames: Mapping[str, str] = field(default_factory=dict)  # of the words of a tensor's name
    old_keys: Mapping[str, str] = field(default_factory=dict)  # each with its usual spelling
    spell_out: Callable[[Config], Config] | None = None  # adds keys that follow from others

    def but(self, defaults: Mapping[str, Any], **changes: Any) -> "ModelFamily":
        """Derive a family from this one, with more defaults and other changes."""
        return replace(self, defaults={**self.defaults, **defaults}, **changes)

    def completed(self, config: Config) -> Config:
        """The config with this family's defaults, and with its keys as the blocks spell them."""
        config = config.with_defaults(self.defaults).respelt(self.old_keys)
        return self.spell_out(config) if self.spell_out else config

    def renamed(self, name: str) -> str:
        """A tensor's or module's usual name, as this family's checkpoints spell it."""
        return ".".join(self.renames.get(word, word) for word in name.split("."))


FUSED_MLP = dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
QKV = ("q_proj", "k_proj", "v_proj")
UNBIASED = partial(grouped, qkv_bias=False, out_bias=False, slides=gqa.always_slides)
QWEN_WINDOWS = partial(
    grouped, windowed="use_sliding_window", slides=gqa.slides_from_max_window_layers
)
ALTERNATING = partial(grouped, slides=gqa.slides_by_pattern)
NUMBERED_EXPERTS = partial(
    mlp.deepseek_experts,
    routed="block_sparse_moe.experts.*",
    shared="block_sparse_moe.shared_experts",
    names=mlp.NUMBERED,
)

LLAMA = ModelFamily(
    grouped, partial(mlp.dense, may_have_bias=True), {"max_position_embeddings": 2048}
)
LLAMA4 = ModelFamily(
    gqa.llama4,
    mlp.llama4_experts,
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size_mlp": 16384,
        "attention_chunk_size": 8192,
        "use_qk_norm": True,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    interleaved_rope=True,
    renames={"mlp": "feed_forward", "gate": "router"},
)
MISTRAL = ModelFamily(
    UNBIASED,
    mlp.dense,
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)
MINISTRAL3 = MISTRAL.but(
    {
        "head_dim": 128,
        "sliding_window": None,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    }
)
MIXTRAL = MISTRAL.but(
    {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    mlp=mlp.mixtral_experts,
    renames={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
)
PHI3 = ModelFamily(
    UNBIASED,
    mlp.dense,
    {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    renames=FUSED_MLP | dict.fromkeys(QKV, "qkv_proj"),
)
HUNYUAN = LLAMA.but(
    {"rms_norm_eps": 1e-5},
    attention=partial(grouped, qk_norm=True),
    mlp=mlp.dense,
    renames={"q_norm": "query_layernorm", "k_norm": "key_layernorm"},
)

QWEN2 = ModelFamily(
    partial(QWEN_WINDOWS, qkv_bias=True, out_bias=False),
    mlp.dense,
    {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
)
QWEN3 = QWEN2.but({"head_dim": 128}, attention=partial(QWEN_WINDOWS, qk_norm=True))
QWEN3_MOE = QWEN2.but(
    {"num_key_value_heads": 4},
    attention=partial(QWEN_WINDOWS, qk_norm=True, slides=gqa.always_slides),
    mlp=mlp.qwen_experts,
)
QWEN2_5_VL = QWEN2.but({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6})
QWEN3_VL = QWEN3.but({"max_position_embeddings": 128000, "rope_theta": 5e5})
QWEN3_VL_MOE = QWEN3_MOE.but(
    {"num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 5e5}
)
QWEN3_5 = ModelFamily(
    recurrent.qwen_hybrid,
    mlp.dense,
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
    mtp=MtpHead("mtp_num_hidden_layers", prefix="mtp.layers"),
    zero_centred_norms=True,
)
QWEN3_5_MOE = QWEN3_5.but({"num_key_value_heads": 2}, mlp=partial(mlp.qwen_experts, shared=True))
QWEN3_NEXT = QWEN3_5_MOE.but(
    {"num_nextn_predict_layers": 1},  # its checkpoints have the head, and do not say so
    attention=partial(recurrent.qwen_hybrid, fused=True),
    mtp=MtpHead(prefix="mtp.layers"),
)
QWEN4_EXP = QWEN3_5_MOE.but(
    {"hc_count": 4, "hc_lowrank": 320, "partial_rotary_factor": 1.0},
    residual=GatedResiduals(),
    old_keys={"num_mtp_layers": "mtp_num_hidden_layers"},
)
QWEN4_MOE = QWEN4_EXP.but(
    {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
)
QWEN4 = QWEN4_MOE.but({"indexer_n_heads": 16}, mlp=mlp.dense)

GEMMA2 = ModelFamily(
    ALTERNATING,
    mlp.dense,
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
    residual=PreNorms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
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
GEMMA4 = GEMMA3.but(
    {
        "vocab_size": 262144,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    attention=gqa.gemma4,
    mlp=mlp.gemma4,
    residual=PerLayerInputs(*GEMMA3.residual.sandwich),
    old_keys={
        **GEMMA3.old_keys,
        "top_k_experts": "num_experts_per_tok",
        "expert_intermediate_size": "moe_intermediate_size",
    },
)
GEMMA4_UNIFIED = GEMMA4.but(
    {"sliding_window": 1024, "max_position_embeddings": 262144}, residual=GEMMA3.residual
)
GPT_OSS = ModelFamily(
    partial(ALTERNATING, sinks=True),
    mlp.gpt_oss_experts,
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
    mlp.deepseek_experts,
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
    mtp=MtpHead(),
)
DEEPSEEK_V32 = DEEPSEEK_V3.but(
    {
        "max_position_embeddings": 163840,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 64,
    },
    attention=partial(latent, sparse=True),
)
DEEPSEEK_V4 = ModelFamily(
    compressed,
    mlp.deepseek_experts,
    {
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_topk": 512,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "hc_mult": 4,
        "first_k_dense_replace": 0,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "max_position_embeddings": 1048576,
        "expert_dtype": "fp4",
    },
    residual=HyperConnections(weighs_output=True),
    mtp=MtpHead(attention="sliding_attention", prefix="mtp"),
    kv_format="fp8",
    layer_prefix="layers",
    renames={
        **dict(zip(mlp.GATED, mlp.NUMBERED, strict=True)),
        "self_attn": "attn",
        "mlp": "ffn",
        "lm_head": "head",
    },
)
MISTRAL4 = DEEPSEEK_V3.but(
    {
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    },
    mtp=None,
)
KIMI_LINEAR = ModelFamily(
    recurrent.kimi_hybrid,
    NUMBERED_EXPERTS,
    {
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    old_keys={
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    },
)

MINIMAX_M2 = ModelFamily(
    gqa.minimax_m2,
    mlp.mixtral_experts,
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
    },
)
MINIMAX_M3 = MINIMAX_M2.but(
    {
        "num_key_value_heads": 4,
        "max_position_embeddings": 524288,
        "first_k_dense_replace": 0,
        "dense_intermediate_size": 12288,
        "shared_intermediate_size": 3072,
        "routed_scaling_factor": 2.0,
    },
    attention=gqa.minimax_m3,
    mlp=NUMBERED_EXPERTS,
    mtp=MtpHead("num_mtp_modules", attention="indexed_attention", prefix="model.mtp.layers"),
    old_keys={
        "intermediate_size": "moe_intermediate_size",
        "dense_intermediate_size": "intermediate_size",
    },
)
MIMO_V2_FLASH = ModelFamily(
    gqa.mimo,
    mlp.deepseek_experts,
    {
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 129,
        "add_swa_attention_sink_bias": True,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e6,
        "partial_rotary_factor": 0.334,
        "num_nextn_predict_layers": 1,  # its checkpoints have the head, and do not say so
    },
    mtp=MtpHead(attention="sliding_attention", mlp="dense", prefix="model.mtp.layers"),
    renames={"sinks": "attention_sink_bias"},
    old_keys={"layernorm_epsilon": "rms_norm_eps", "sliding_window_size": "sliding_window"},
)
STEP3P5 = ModelFamily(
    gqa.step,
    partial(mlp.deepseek_experts, routed="moe", shared="share_expert"),
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "first_k_dense_replace": 3,
        "shared_intermediate_size": 1280,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
    },
    mtp=MtpHead(attention="sliding_attention", mlp="dense"),
    old_keys={
        "num_attention_groups": "num_key_value_heads",
        "moe_num_experts": "n_routed_experts",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dim": "shared_intermediate_size",
        "share_expert_dims": "shared_intermediate_size",
        "moe_router_scaling_factor": "routed_scaling_factor",
    },
)
NEMOTRON_H = ModelFamily(
    recurrent.nemotron_mixer,
    mlp.nemotron,
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "norm_topk_prob": True,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
    },
    residual=OneNorm(),
    mtp=MtpHead(prefix="mtp.layers"),
    layer_prefix="backbone.layers",
    renames={"self_attn": "mixer", "mlp": "mixer"},
    old_keys={
        "attention_head_dim": "head_dim",
        "layer_norm_epsilon": "rms_norm_eps",
        "mlp_hidden_act": "hidden_act",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
    },
    spell_out=recurrent.nemotron_layers,
)

GLM = ModelFamily(
    partial(grouped, out_bias=False),
    mlp.dense,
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
    attention=gqa.chatglm,
    layer_prefix="transformer.encoder.layers",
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
GLM4 = GLM.but({}, residual=PreNorms("post_self_attn_layernorm", "post_mlp_layernorm"))
GLM4_MOE = ModelFamily(
    partial(grouped, out_bias=False, qk_norm="use_qk_norm"),
    mlp.deepseek_experts,
    {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
    },
    mtp=MtpHead(),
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
        "indexer_rope_interleave": True,
    },
    attention=partial(latent, sparse=True),
)
GLM5_NEXT = GLM_MOE_DSA.but(
    {
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1536,
        "index_kpool": 16,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    attention=recurrent.glm_hybrid,
    residual=HyperConnections(),
    mtp=MtpHead(residual=PreNorms()),
)

FAMILIES = {
    "llama": LLAMA,
    "llama4_text": LLAMA4,
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "ministral3": MINISTRAL3,
    "mistral4": MISTRAL4,
    "mixtral": MIXTRAL,
    "phi3": PHI3,
    "hunyuan_v1_dense": HUNYUAN,
    "qwen2": QWEN2,
    "qwen2_5_vl_text": QWEN2_5_VL,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_vl_text": QWEN3_VL,
    "qwen3_vl_moe_text": QWEN3_VL_MOE,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_exp_text": QWEN4_EXP,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "gpt_oss": GPT_OSS,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "kimi_linear": KIMI_LINEAR,
    "minimax_m2": MINIMAX_M2,
    "minimax_m3_vl_text": MINIMAX_M3,
    "mimo_v2_flash": MIMO_V2_FLASH,
    "step3p5": STEP3P5,
    "nemotron_h": NEMOTRON_H,
    "chatglm": CHATGLM,
    "glm": GLM,
    "glm4": GLM4,
    "glm4_moe": GLM4_MOE,
    "glm4_moe_lite": GLM4_MOE_LITE,
    "glm_moe_dsa": GLM_MOE_DSA,
    "glm5_next_text": GLM5_NEXT,
}
# Other names that publishers give to those same models, in a `model_type` or a class.
ALIASES = {
    "hunyuan_dense_v1": "hunyuan_v1_dense",
    "kimi_k2": "deepseek_v3",
    "minimax_m3": "minimax_m3_vl_text",
    "minimax_m3_sparse": "minimax_m3_vl_text",
    "mimo_v2": "mimo_v2_flash",
}
