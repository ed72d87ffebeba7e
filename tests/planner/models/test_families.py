"""Every family against transformers' own model, built on the meta device."""

import copy
import json
import random
import re
from contextlib import suppress

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from mixfleet.api.reports.model import summarize
from mixfleet.common.errors import InputError
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models import sizes
from mixfleet.planner.models.architecture import Experts, GroupedAttention, Model
from mixfleet.planner.models.families import FAMILIES
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sources import load_model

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
TOWER = {"hidden_size": 16, "intermediate_size": 20, "patch_size": 4}
VIDEO_TOWER = {**TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 256}
SIGLIP = {
    **TOWER,
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 64,
    "vision_use_head": False,
}


def read(family, **keys):
    return read_architecture({"model_type": family, **SHAPE, **keys}, "config.json")


def reference_config(family, keys):
    return AutoConfig.for_model(family, **copy.deepcopy(SHAPE | keys))


def build(config, device="meta"):
    with torch.device(device):
        if config.model_type == "glm5_next_text":  # has no causal class of its own
            return AutoModel.from_config(config)
        return AutoModelForCausalLM.from_config(config)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_every_family_has_a_case():
    assert {family for family, _ in CASES} == set(FAMILIES) - {"chatglm"}


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_sizes_equal_transformers(family, keys):
    ours, theirs = read(family, **keys), build(reference_config(family, keys))
    body = theirs.base_model
    head = 0 if ours.tied else ours.vocab * ours.hidden
    assert sizes.parameters(ours) == (count(theirs) if theirs is not body else count(body) + head)
    for layer, module in zip(ours.layers, body.layers, strict=True):
        assert sum(tensor.parameters for tensor in layer.tensors) == count(module)
        if isinstance(layer.mlp, Experts):
            assert sizes.expert_parameters(layer) == count(module.mlp.experts)
        elif family != "glm5_next_text":  # transformers renames that family's tensors on loading
            assert {t.name for t in layer.tensors} == set(dict(module.named_parameters()))
        if isinstance(layer.attention, GroupedAttention):
            usual = None if family == "llama" else getattr(theirs.config, "sliding_window", None)
            assert layer.attention.window == getattr(module.self_attn, "sliding_window", usual)


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_a_config_reads_the_same_once_transformers_has_filled_it_in(family, keys):
    saved = json.loads(reference_config(family, keys).to_json_string(use_diff=False))
    saved = {"intermediate_size": SHAPE["intermediate_size"], **saved}
    if family == "gpt_oss":  # its default YaRN is spelt out by every published config
        keys = keys | {"rope_parameters": saved["rope_parameters"]}
    assert read_architecture(saved, "config.json") == read(family, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "keys"), dict(CASES).items())
def test_projections_are_named_as_in_a_saved_checkpoint(tmp_path, family, keys):
    build(reference_config(family, keys), "cpu").half().save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        names = file.keys()
    saved = {re.sub(r"experts\.\d+", "experts.*", name.removeprefix("model.")) for name in names}
    model = load_model(str(tmp_path))
    ours = {
        f"layers.{index}.{tensor.name}"
        for index, layer in enumerate(model.architecture.layers)
        for tensor in layer.tensors
        if tensor.shape
    }
    assert ours - {name.removeprefix("language_model.") for name in saved} == set()
    assert model.stored.dtype == "fp16"


@pytest.mark.parametrize(("family", "keys"), [c for c in CASES if c[0] != "glm5_next_text"])
def test_rotary_width_equals_transformers(family, keys):
    rotary = build(reference_config(family, keys)).base_model.rotary_emb
    frequencies = next(rotary.buffers())
    assert read(family, **keys).rope.dims == 2 * len(frequencies)


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("gemma3", {}, SIGLIP),
        ("qwen3_5", {}, {**VIDEO_TOWER, "num_position_embeddings": 49}),
        ("qwen3_5_moe", QWEN_SHARED, {**VIDEO_TOWER, "num_position_embeddings": 49}),
        ("glm5_next", GLM5, {**VIDEO_TOWER, "projection_intermediate_size": 36}),
    ],
)
def test_a_vision_tower_is_counted_apart(wrapper, text, vision):
    nested = {"text_config": SHAPE | text, "vision_config": vision}
    ours = read_architecture({"model_type": wrapper, **nested}, "config.json")
    with torch.device("meta"):
        theirs = AutoModel.from_config(AutoConfig.for_model(wrapper, **copy.deepcopy(nested)))
    assert ours.layers == read(f"{wrapper}_text", **text).layers
    assert ours.vision_parameters == count(theirs) - count(theirs.language_model)


def test_old_chatglm_keys_describe_the_glm_model():
    config = {
        "model_type": "chatglm",
        "hidden_size": 256,
        "num_attention_heads": 32,
        "num_layers": 7,
        "ffn_hidden_size": 72,
        "kv_channels": 16,
        "multi_query_attention": True,
        "multi_query_group_num": 4,
        "padded_vocab_size": 300,
        "add_qkv_bias": True,
        "rope_ratio": 50,
    }
    old = read_architecture(config, "config.json")
    new = read("glm", head_dim=16, num_key_value_heads=4, rope_theta=500_000)
    assert sizes.parameters(old) == sizes.parameters(new)
    assert (old.layers[0].attention, old.rope) == (new.layers[0].attention, new.rope)
    assert read_architecture(config | {"multi_query_attention": False}, "").kv_heads == 32


def test_rope_scalings_are_complete_in_either_spelling():
    old = read("qwen2", rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4})
    new = read("qwen2", rope_parameters={"rope_type": "yarn", "factor": 4, "rope_theta": 1e6})
    assert old == new
    assert old.rope.scaling["original_max_position_embeddings"] == 32768
    assert old.max_context == 4 * 32768
    dynamic = read("llama", rope_scaling={"type": "dynamic", "factor": 2}).rope
    assert dynamic.scaling["original_max_position_embeddings"] == 2048


def test_tensors_divide_as_tensor_parallelism_divides_them():
    def splits(architecture, name):
        return [tensor.split for tensor in architecture.layers[-1].tensors if name in tensor.name]

    assert splits(read("phi3"), "qkv_proj") == ["heads", "kv_heads", "kv_heads"]
    biased = read("llama", attention_bias=True, mlp_bias=True)
    assert splits(biased, "bias") == ["heads", "kv_heads", "kv_heads", "none", "mlp", "mlp", "none"]
    sparse = read("glm_moe_dsa", **MLA)
    for whole in ("_a_proj", "indexer", "norm", "mlp.gate."):
        assert set(splits(sparse, whole)) == {"none"}
    assert splits(sparse, "_b_proj") == ["heads", "heads"]
    assert set(splits(sparse, "experts")) == {"mlp"}
    assert (sparse.kv_heads, sparse.mlp_width) == (1, 72)
    assert read("qwen3_moe", **QWEN_MOE).mlp_width == 24


def test_caches_of_each_kind_of_attention():
    gemma = read("gemma2", head_dim=10)
    assert sizes.kv_bytes_per_token(gemma) == 3 * (2 * 4 * 10) * 2
    assert sizes.kv_bytes_per_token(gemma, sliding=True) == 4 * (2 * 4 * 10) * 2
    sparse = read("glm_moe_dsa", **MLA, index_topk_pattern="FSSFSFS")
    assert sizes.kv_bytes_per_token(sparse) == (7 * (20 + 4) + 3 * 128) * 2
    assert sizes.indexer_bytes_per_token(sparse) == 3 * 128 * 2
    hybrid = read("qwen3_5_text")
    assert sizes.kv_bytes_per_token(hybrid) == (2 * 4 * 256) * 2
    assert sizes.state_bytes_per_sequence(hybrid) == 6 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)


def test_active_parameters_leave_out_unrouted_experts():
    mixtral = read("mixtral", **LOCAL_EXPERTS)
    assert sizes.parameters(mixtral) - sizes.active_parameters(mixtral) == 7 * 2 * (3 * 256 * 72)


def test_equal_layers_are_one_object():
    assert len({id(layer) for layer in read("glm5_next_text", **GLM5).layers}) == 3


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("gemma2", {}, "gemma2"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        (
            "llama",
            {"quantization_config": {"quant_method": "awq", "bits": 4, "version": "GEMV"}},
            "awq gemv",
        ),
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
    ],
)
def test_the_native_engine_says_what_it_lacks(family, keys, reason):
    assert reason in native_refusal(read(family, **keys))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "glm", "glm4"])
def test_native_families(family):
    assert native_refusal(read(family)) is None


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("mamba", {}, "architecture 'mamba' is unknown"),
        ("llava", {"text_config": {"model_type": "llama", **SHAPE}}, "'llava' is unknown"),
        ("llama", {"hidden_size": None}, "'hidden_size' is null"),
        ("llama", {"hidden_size": "256"}, "'hidden_size' must be a whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 2000"),
        ("llama", {"num_key_value_heads": 5}, "do not divide"),
        ("llama", {"head_dim": 7}, "RoPE turns pairs"),
        ("llama", {"torch_dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("gemma2", {"layer_types": ["full_attention"]}, "lists 1 layers"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 7}, "chunked_attention"),
        ("mixtral", {**LOCAL_EXPERTS, "num_experts_per_tok": 5}, "from 1 to 4"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(family, keys, message):
    with pytest.raises(InputError, match=message):
        read(family, **keys)


def test_damage_to_a_config_is_read_or_refused_but_never_crashes():
    rng = random.Random(0)
    junk = [None, 0, -1, 1, 2.5, 1e300, True, "", "x", [], [[]], [1], {}, {"a": 1}]
    configs = [reference_config(family, keys).to_dict() for family, keys in CASES]
    read_anyway = 0
    for _ in range(1500):
        config = dict(rng.choice(configs))
        config |= {key: rng.choice(junk) for key in rng.sample(sorted(config), 2)}
        with suppress(InputError):
            summary = summarize(Model("damaged", None, read_architecture(config, "")))
            assert 0 < summary["active_parameters"] <= summary["parameters"]
            read_anyway += 1
    assert 100 < read_anyway < 1400
