"""Tiny random checkpoints, built with transformers, and what transformers makes of them."""

import json
from copy import deepcopy
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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
SPARSE = {"index_topk": 8, "index_n_heads": 24, "index_head_dim": 16}  # enough heads for no ties
LINEAR, FULL = "linear_attention", "full_attention"
DELTA_NET = {
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
    "partial_rotary_factor": 0.5,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 20, "shared_expert_intermediate_size": 16}
NO_EYES = {
    "depth": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 16,
    "out_hidden_size": 48,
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
    "deepseek_v32": (
        "deepseek_v32",
        GROUPED_EXPERTS
        | LATENT
        | SPARSE
        | _scaled("yarn", factor=32.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED)[1],
    ),
    # Its picks cross both cuts of an uneven pipeline.
    "glm_moe_dsa": (
        "glm_moe_dsa",
        GROUPED_EXPERTS | LATENT | SPARSE | {"indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "glm5_next": (
        "glm5_next",
        GROUPED_EXPERTS
        | LATENT
        | SPARSE
        | {
            "qk_rope_head_dim": 0,
            "head_dim": 0,
            "index_kpool": 4,
            "layer_types": [LINEAR, LINEAR, FULL, FULL],
            "indexer_types": ["full", "full", "full", "shared"],
            "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
            "linear_num_heads": 4,
            "linear_head_dim": 8,
            "swiglu_limit": 1.5,
        },
    ),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5", DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_NET | QWEN_EXPERTS),
}
WRAPPED = ("glm5_next", "qwen3_5", "qwen3_5_moe")  # published with a vision tower
STACKED = ("qwen3_5_moe",)  # published with all of a layer's experts in one tensor


def build_checkpoint(folder, variant="llama", *, files="one", **config):
    """Save a model in `folder`, as `files` "one" or "many", and return it.

    Norms and biases are random too, and the weights are large: with transformers' own initial
    values, most mistakes in attention would change no token.
    """
    family, changes = VARIANTS[variant]
    config = {key: list(each) if isinstance(each, tuple) else each for key, each in config.items()}
    values, kind = TINY | changes | config, AutoModelForCausalLM
    if family in WRAPPED:
        tied = {"tie_word_embeddings": values["tie_word_embeddings"]}
        values = {"text_config": values, "vision_config": NO_EYES, **tied}
        kind = AutoModelForImageTextToText
    model = kind.from_config(AutoConfig.for_model(family, **values), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.3 * noise if "norm" in name else 0.2 * noise
        if name.endswith("A_log"):  # slow decays, so that a state remembers the whole prompt
            parameter.data = noise - 3
        if name.endswith("forget_gate.A_log"):
            parameter.data = 0.2 * noise
        if name.endswith("forget_gate.dt_bias"):
            parameter.data = noise - 5
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=generator)
    shard_size = "100KB" if files == "many" else "1GB"
    model.save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=family not in STACKED
    )
    return model.eval()


def add_mtp_head(folder, variant, **config):
    """Give a saved checkpoint an MTP head, under the names that vLLM loads.

    Returns a function from normed states and their next tokens to the head's own states, on a layer
    of transformers', which has no MTP head of its own.
    """
    family, changes = VARIANTS[variant]
    kinds = {"layer_types": [FULL], "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
    one_layer = {key: kind for key, kind in kinds.items() if key in changes}
    one_layer |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    if family == "glm4_moe_lite":
        one_layer["mlp_layer_types"] = ["sparse"]
    with TemporaryDirectory() as apart:
        donor = build_checkpoint(apart, variant, **config | one_layer).get_decoder()
        donated = load_file(f"{apart}/model.safetensors")
    stored, hidden = load_file(folder / "model.safetensors"), TINY["hidden_size"]
    (table,) = (name for name in stored if name.endswith("embed_tokens.weight"))
    root, is_qwen = table.removesuffix("embed_tokens.weight"), family.startswith("qwen")
    prefix = "mtp.layers.0." if is_qwen else f"{root}layers.{TINY['num_hidden_layers']}."
    for name, tensor in donated.items():
        if name.startswith(f"{root}layers.0.") and "hc_" not in name:
            stored[prefix + name.removeprefix(f"{root}layers.0.")] = tensor
    generator = torch.Generator().manual_seed(1)
    norms = [deepcopy(donor.norm) for _ in range(2)]
    for norm in norms:
        norm.weight.data += 0.3 * torch.randn(hidden, generator=generator)
    joiner = 0.2 * torch.randn(hidden, 2 * hidden, generator=generator)
    names = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    if is_qwen:
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
    weights = [*(norm.weight.data for norm in (*norms, donor.norm)), joiner]
    stored |= {f"{name}.weight": weight for name, weight in zip(names, weights, strict=True)}
    save_file(stored, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    saved.get("text_config", saved).update(num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    (folder / "config.json").write_text(json.dumps(saved))
    if family == "glm5_next":  # whose head has one plain residual stream
        for connection in donor.layers[0].attn_hc, donor.layers[0].ffn_hc:
            connection.forward = lambda streams: (torch.ones(4), torch.eye(4), streams[:, :, 0])

    @torch.inference_mode()
    def run(states, next_tokens):
        both = torch.cat((norms[0](stored[table][next_tokens]), norms[1](states)), 1)
        return donor(inputs_embeds=(both @ joiner.T)[None], use_cache=False).last_hidden_state[0]

    return run


@torch.inference_mode()
def mtp_drafts(model, head, text, count):
    """The head's drafts after a text, with each pass over the whole of it."""
    states = model.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state[0]
    tokens = text[1:]
    for _ in range(count):
        states = torch.cat((states, head(states, tokens)[-1:]))
        tokens = [*tokens, int(model.lm_head(states[-1]).argmax())]
    return tokens[len(text) - 1 :]


def greedy(model, prompt, tokens):
    """transformers' next `tokens` tokens."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(prompt) :].tolist()
