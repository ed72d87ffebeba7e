"""Small configs of every family, in the keys that transformers reads."""

from mixfleet.planner.models.reader import read_architecture

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 72,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
    "vocab_size": 300,
    "pad_token_id": 0,
}
ROUTED = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
QWEN_MOE = {**ROUTED, "num_experts": 6}
QWEN_SHARED = {**QWEN_MOE, "shared_expert_intermediate_size": 40}
GLM_MOE = {**ROUTED, "n_routed_experts": 8}
MLA = {
    **GLM_MOE,
    "num_key_value_heads": 32,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
GLM5 = {**MLA, "qk_rope_head_dim": 0}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 3}
GEMMA4 = {"hidden_size_per_layer_input": 0}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
KV_SHARING = {
    "layer_types": ["sliding_attention", "full_attention"] * 3 + ["full_attention"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "ngram_vocab_size_base": 90,
    "ple_embed_dim": 64,
    "eos_token_id": 1,
}
QWEN_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 32,
    "indexer_compress_ratio": 2,
}
V4 = {**GLM_MOE, "intermediate_size": 24, "head_dim": 32, "q_lora_rank": 16, "o_lora_rank": 8}
M3_SPARSE = {
    "moe_layer_freq": [0, 0, 1, 1, 1, 1, 1],
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1, 1, 1, 0, 1, 1],
        "sparse_index_dim": 16,
    },
}
STEP = {
    "moe_intermediate_size": 24,
    "moe_num_experts": 6,
    "moe_top_k": 2,
    "layer_types": ["full_attention", "sliding_attention"] * 3 + ["full_attention"],
    "sliding_window": 9,
}
NEMOTRON = {
    **GLM_MOE,
    "hybrid_override_pattern": "ME*-MEM",
    "moe_shared_expert_intermediate_size": 40,
}
KDA_LAYERS = {
    "kda_layers": [1, 2, 4, 5, 6],
    "full_attn_layers": [3, 7],
    "num_heads": 4,
    "head_dim": 8,
}
KIMI = {**MLA, "num_experts": 8}

# A family's first case says as little as it can, and so checks the defaults.
CASES = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "sliding_window": 5}),
    ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "rope_theta": 5e5}),
    ("mistral", {}),
    ("mistral", {"sliding_window": None, "attention_bias": True, "num_key_value_heads": 2}),
    ("mixtral", LOCAL_EXPERTS),
    ("phi3", {}),
    ("phi3", {"partial_rotary_factor": 0.75, "num_key_value_heads": 2, "sliding_window": 11}),
    ("hunyuan_v1_dense", {"head_dim": 16}),
    ("qwen2", {}),
    ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    ("qwen2", SLIDING),
    ("qwen3", {}),
    ("qwen3", {**SLIDING, "attention_bias": True}),
    ("qwen3_moe", QWEN_MOE),
    ("qwen3_moe", {**QWEN_MOE, **SLIDING, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("qwen3_next", QWEN_SHARED),
    ("qwen3_next", {**QWEN_SHARED, "full_attention_interval": 3, "linear_key_head_dim": 8}),
    ("qwen3_5_text", {}),
    ("qwen3_5_moe_text", QWEN_SHARED),
    ("gemma2", {}),
    ("gemma3_text", {}),
    ("gemma3_text", {"sliding_window_pattern": 3, "sliding_window": 7}),
    ("gpt_oss", LOCAL_EXPERTS),
    ("deepseek_v3", MLA),
    ("deepseek_v3", {**MLA, "q_lora_rank": None, "n_shared_experts": 2, "attention_bias": True}),
    ("deepseek_v32", MLA),
    ("deepseek_v4", V4),
    ("deepseek_v4", {**V4, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 0], "o_groups": 4}),
    ("llama4_text", LOCAL_EXPERTS),
    (
        "llama4_text",
        {**LOCAL_EXPERTS, "interleave_moe_layer_step": 2, "no_rope_layers": [1, 0] * 3 + [1]},
    ),
    ("ministral", {"head_dim": 8}),
    ("ministral3", {}),
    ("mistral4", MLA),
    ("qwen2_5_vl_text", {}),
    ("qwen3_vl_text", {}),
    ("qwen3_vl_moe_text", {**QWEN_MOE, "tie_word_embeddings": False}),
    ("qwen4_text", {}),
    ("qwen4_exp_text", {**QWEN_SHARED, **QWEN_INDEXER}),
    ("qwen4_moe_text", QWEN_SHARED),
    ("qwen4_moe_text", {**QWEN_SHARED, **NGRAMS, "hc_count": 2}),
    ("gemma4_text", {"vocab_size_per_layer_input": 300}),
    (
        "gemma4_text",
        {**KV_SHARING, "vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8},
    ),
    (
        "gemma4_text",
        {**GEMMA4, **GEMMA4_MOE, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    ),
    ("gemma4_unified_text", {}),
    ("kimi_linear", KIMI),
    ("kimi_linear", {**KIMI, "linear_attn_config": KDA_LAYERS, "first_k_dense_replace": 2}),
    ("minimax_m2", LOCAL_EXPERTS),
    ("minimax_m3_vl_text", LOCAL_EXPERTS),
    ("minimax_m3_vl_text", {**LOCAL_EXPERTS, **M3_SPARSE}),
    ("mimo_v2_flash", GLM_MOE),
    ("step3p5", STEP),
    (
        "step3p5",
        {
            **STEP,
            "attention_other_setting": {"num_attention_heads": 48},
            "moe_layers_enum": "1,2,5",
        },
    ),
    ("nemotron_h", {**NEMOTRON, "mlp_bias": True, "use_bias": True, "n_groups": 2}),
    ("nemotron_h", {**NEMOTRON, "moe_latent_size": 48}),
    ("glm", {}),
    ("glm4", {}),
    ("glm4", {"attention_bias": False, "partial_rotary_factor": 0.25}),
    ("glm4_moe", GLM_MOE),
    ("glm4_moe", {**GLM_MOE, "use_qk_norm": True, "attention_bias": True, "head_dim": 12}),
    ("glm4_moe_lite", MLA),
    ("glm_moe_dsa", MLA),
    ("glm_moe_dsa", {**MLA, "index_topk_freq": 3, "index_skip_topk_offset": 3}),
    ("glm_moe_dsa", {**MLA, "index_topk_pattern": "FSSFSFS"}),
    ("glm5_next_text", GLM5),
    ("glm5_next_text", {**GLM5, "hc_mult": 2, "linear_attn_config": {"num_heads": 3}}),
]


def read(family, **keys):
    return read_architecture({"model_type": family, **SHAPE, **keys}, "config.json")
