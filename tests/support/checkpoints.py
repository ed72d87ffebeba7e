"""Tiny random checkpoints, built with transformers, and what transformers makes of them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 211  # a prime, so that no cut is even
TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,  # not hidden / heads
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
TRAINED = {"original_max_position_embeddings": 32}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3}
GROUPED_EXPERTS = EXPERTS | {
    "n_routed_experts": 20,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
}


def _scaled(rope_type, **parameters):
    return "llama", {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


# Each is a family, and what its config changes.
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": _scaled("linear", factor=4.0),
    "llama-dynamic": _scaled("dynamic", factor=4.0),
    "llama-llama3": _scaled(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED
    ),
    "llama-yarn": _scaled("yarn", factor=32.0, **TRAINED),
    "llama-yarn-tuned": _scaled(
        "yarn",
        factor=32.0,
        beta_fast=4.0,
        beta_slow=0.5,
        mscale=1.0,
        mscale_all_dim=0.7,
        truncate=False,
        **TRAINED,
    ),
    "llama-longrope": _scaled(
        "longrope",
        factor=32.0,
        short_factor=[1 + pair / 8 for pair in range(8)],
        long_factor=[2.0 + pair for pair in range(8)],
        **TRAINED,
    ),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 20, "mlp_only_layers": [2]}),
    "glm4_moe": ("glm4_moe", GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        EXPERTS | LATENT | {"n_routed_experts": 6, "q_lora_rank": None, "rope_interleave": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        GROUPED_EXPERTS
        | LATENT
        | _scaled("yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED)[1]
        | {"attention_bias": True},
    ),
}


def build_checkpoint(folder, variant="llama", *, files="one", **config):
    """Save a model in `folder`, as `files` "one" or "many", and return it.

    Norms and biases are random too, and the weights are large: with transformers' own initial
    values, most mistakes in attention would change no token.
    """
    family, changes = VARIANTS[variant]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **(TINY | changes | config)), dtype=torch.float32
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.3 * noise if "norm" in name else 0.2 * noise
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=generator)
    model.save_pretrained(folder, max_shard_size="100KB" if files == "many" else "1GB")
    return model.eval()


def greedy(model, prompt, tokens):
    """transformers' next `tokens` tokens."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(prompt) :].tolist()
