"""Configs of models with sliding windows, recurrent state or an indexer."""

from small_fleets import DENSE

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

# The dimensions of three published models.
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_hidden_layers": 36,
    "layer_types": [SLIDING, FULL] * 18,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
    },
}
DEEPSEEK_V4_FLASH = {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0] + [4, 128] * 20 + [4, 0],
    "head_dim": 512,
    "q_lora_rank": 1024,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "vocab_size": 129_280,
}
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "num_hidden_layers": 64,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "dtype": "bfloat16",
}
QWEN_27B_FP8_WITH_VISION = {
    "model_type": "qwen3_5",
    "text_config": QWEN_27B,
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": 5120,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}

# Small enough to plan in a moment.
WINDOWED = DENSE | {
    "model_type": "gemma3_text",
    "head_dim": 128,
    "num_hidden_layers": 8,
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 2,
    "sliding_window": 128,
    "max_position_embeddings": 8192,
}
RECURRENT = QWEN_27B | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 2,
    "vocab_size": 32_000,
}
