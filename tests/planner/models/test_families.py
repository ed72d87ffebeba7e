"""Every family against transformers' own model, built on the meta device."""

import copy
import json
import random
import re
from contextlib import suppress
from importlib import import_module

import pytest
import torch
from family_configs import (
    CASES,
    GEMMA4,
    GLM5,
    GLM_MOE,
    KV_SHARING,
    LOCAL_EXPERTS,
    MLA,
    NEMOTRON,
    QWEN_INDEXER,
    QWEN_MOE,
    QWEN_SHARED,
    SHAPE,
    STEP,
    V4,
    read,
)
from huggingface_hub.utils._safetensors import TensorInfo
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.core_model_loading import revert_weight_conversion

from mixfleet.api.reports.model import summarize
from mixfleet.common.errors import InputError
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models import sizes
from mixfleet.planner.models.architecture import Experts, Model
from mixfleet.planner.models.blocks.tensors import module_name
from mixfleet.planner.models.families import FAMILIES
from mixfleet.planner.models.headers import read_stored
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sharding import divides_evenly
from mixfleet.planner.models.wrappers import WRAPPERS

RENAMED_ON_LOADING = {"glm5_next_text", "kimi_linear", "minimax_m3_vl_text"}
NO_SINGLE_ROPE = re.compile("glm5_next|deepseek_v4|llama4|gemma4|kimi_linear|nemotron_h")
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


def reference_config(family, keys):
    return AutoConfig.for_model(family, **copy.deepcopy(SHAPE | keys))


def build(config):
    with torch.device("meta"):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM.from_config(config)
        # The text model of a multimodal one, which may have no class with a head.
        module = import_module(type(config).__module__.replace("configuration", "modeling"))
        return getattr(module, type(config).__name__.replace("Config", "Model"))(config)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_every_family_has_a_case():
    assert {family for family, _ in CASES} == set(FAMILIES) - {"chatglm"}


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_sizes_equal_transformers(family, keys):
    ours, theirs = read(family, **keys), build(reference_config(family, keys))
    body = getattr(theirs, "model", theirs)
    head = 0 if ours.tied else ours.vocab * ours.hidden
    assert sizes.parameters(ours) == (count(theirs) if theirs is not body else count(body) + head)
    for index, (layer, module) in enumerate(zip(ours.layers, body.layers, strict=True)):
        tables = [t for t in ours.host_tensors if t.name.startswith(f"layers.{index}.")]
        assert sum(tensor.parameters for tensor in (*layer.tensors, *tables)) == count(module)
        named = dict(module.named_parameters())
        routed = sum(p.numel() for name, p in named.items() if re.search(r"\bexperts\.", name))
        assert sizes.expert_parameters(layer) == routed
        if not isinstance(layer.mlp, Experts) and family not in RENAMED_ON_LOADING:
            assert {t.name for t in layer.tensors} == set(named)


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_windows_equal_transformers(family, keys):
    config = reference_config(family, keys)
    window = None if family == "llama" else getattr(config, "sliding_window", None)
    windows = {
        "sliding_attention": window,
        "compressed_sparse_attention": window,
        "heavily_compressed_attention": window,
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * 7
    ours = [layer.attention.window for layer in read(family, **keys).layers]
    assert ours == [windows.get(kind) for kind in kinds]


@pytest.mark.parametrize(("family", "keys"), CASES)
def test_a_config_reads_the_same_once_transformers_has_filled_it_in(family, keys):
    saved = json.loads(reference_config(family, keys).to_json_string(use_diff=False))
    saved = {"intermediate_size": SHAPE["intermediate_size"], **saved}
    # Published configs spell out a family's default RoPE scaling, and any MTP head.
    if re.match("gpt_oss|ministral3|mistral4|gemma4", family):
        keys = keys | {"rope_parameters": saved["rope_parameters"]}
    if "num_nextn_predict_layers" in saved:
        keys = keys | {"num_nextn_predict_layers": saved["num_nextn_predict_layers"]}
    assert read_architecture(saved, "config.json") == read(family, **keys)


def saved_headers(model):
    """The safetensors headers that `save_pretrained` would write, without making any weights."""
    tensors = revert_weight_conversion(model, model.state_dict())
    return {
        name: TensorInfo("F16", list(t.shape), (0, 2 * t.numel())) for name, t in tensors.items()
    }


@pytest.mark.parametrize(("family", "keys"), dict(CASES).items())
def test_every_projection_is_found_in_a_saved_checkpoint(family, keys):
    if wrapper := {"minimax_m3_vl_text": "minimax_m3_vl", "step3p5": "step3p7"}.get(family):
        config = AutoConfig.for_model(
            wrapper, text_config=copy.deepcopy(SHAPE | keys), vision_config=ENCODER
        )
        with torch.device("meta"):  # only the whole model has the published names
            theirs = AutoModelForImageTextToText.from_config(config)
    else:
        theirs = build(reference_config(family, keys))
    ours = read(family, **keys, quantization_config={"quant_method": "fp8"})
    stored = read_stored(saved_headers(theirs), ours, "checkpoint")
    assert (stored.dtype, stored.lacks_mtp) == ("fp16", bool(ours.mtp_layers))
    for layer, found in zip(ours.layers, stored.layers, strict=False):
        if family == "kimi_linear" and not isinstance(layer.mlp, Experts):
            continue  # transformers saves its dense MLP under the experts' name
        assert set(found) == {module_name(tensor) for tensor in layer.tensors if tensor.shape}


@pytest.mark.parametrize(("family", "keys"), [c for c in CASES if not NO_SINGLE_ROPE.match(c[0])])
def test_rotary_width_equals_transformers(family, keys):
    rotary = build(reference_config(family, keys)).base_model.rotary_emb
    frequencies = next(rotary.buffers())
    assert read(family, **keys).rope.dims == 2 * len(frequencies)


QWEN_TOWER = {**VIDEO_TOWER, "num_position_embeddings": 49}
ENCODER = {**TOWER, "num_hidden_layers": 3, "num_attention_heads": 2}
GEMMA_TOWER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
LLAMA_TOWER = {
    "image_size": 64,
    "projector_input_dim": 12,
    "projector_output_dim": 12,
    "vision_output_dim": 10,
}
WRAPPED = [
    ("gemma3", {}, SIGLIP, {}),
    ("gemma4", GEMMA4, GEMMA_TOWER, {}),
    ("gemma4", GEMMA4, GEMMA_TOWER, {"audio_config": {"hidden_size": 32, "num_hidden_layers": 2}}),
    ("gemma4_unified", {}, {}, {"audio_config": {}}),
    ("qwen2_5_vl", {}, VIDEO_TOWER, {}),
    ("qwen3_vl", {}, {**QWEN_TOWER, "deepstack_visual_indexes": [0, 2]}, {}),
    ("qwen3_vl_moe", QWEN_MOE, {**QWEN_TOWER, "deepstack_visual_indexes": [1]}, {}),
    ("qwen3_5", {}, QWEN_TOWER, {}),
    ("qwen3_5_moe", QWEN_SHARED, QWEN_TOWER, {}),
    ("qwen4", {}, QWEN_TOWER, {}),
    ("qwen4_moe", QWEN_SHARED, QWEN_TOWER, {}),
    ("qwen4_exp", QWEN_SHARED | QWEN_INDEXER, QWEN_TOWER, {}),
    ("glm5_next", GLM5, {**VIDEO_TOWER, "projection_intermediate_size": 36}, {}),
    ("llama4", LOCAL_EXPERTS, ENCODER | LLAMA_TOWER, {}),
    ("mistral3", {}, {**ENCODER, "model_type": "pixtral"}, {}),
    ("kimi_k25", MLA, ENCODER, {"projection_hidden_size": 16}),
    ("minimax_m3_vl", LOCAL_EXPERTS, ENCODER, {"projector_hidden_size": 256}),
    ("step3p7", STEP, {**ENCODER, "image_size": 64, "mlp_ratio": 2.0}, {}),
]


def test_every_wrapper_has_a_case():
    assert {case[0] for case in WRAPPED} == set(WRAPPERS)


@pytest.mark.parametrize(("wrapper", "text", "vision", "others"), WRAPPED)
def test_a_vision_tower_is_counted_apart(wrapper, text, vision, others):
    nested = {"text_config": SHAPE | text, "vision_config": vision, **others}
    ours = read_architecture({"model_type": wrapper, **nested}, "config.json")
    config = AutoConfig.for_model(wrapper, **copy.deepcopy(nested))
    with torch.device("meta"):
        theirs = AutoModel.from_config(config)
    assert ours.layers == read(config.text_config.model_type, **text).layers
    assert ours.vision_parameters == count(theirs) - count(theirs.language_model)


def test_an_unknown_wrapper_of_a_known_text_model_has_its_tower_estimated():
    clip = {
        "model_type": "clip_vision_model",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
    }
    nested = {"text_config": {"model_type": "qwen3", **SHAPE}, "vision_config": clip}
    ours = read_architecture({"model_type": "llava", **nested}, "config.json")
    with torch.device("meta"):
        theirs = AutoModel.from_config(AutoConfig.for_model("llava", **copy.deepcopy(nested)))
    assert (ours.wrapper, ours.layers) == ("llava", read("qwen3").layers)
    assert ours.vision_parameters == pytest.approx(
        count(theirs) - count(theirs.language_model), rel=0.05
    )
    named = {
        "model_type": "internvl_chat",
        "llm_config": {"architectures": ["Qwen3ForCausalLM"], **SHAPE},
    }
    assert read_architecture(named, "config.json").layers == ours.layers


@pytest.mark.parametrize(("wrapper", "text"), [("llava", "llama"), ("mistral3", "mistral")])
def test_a_wrapped_config_may_leave_out_its_dimensions(wrapper, text):
    nested = {"text_config": {"model_type": text}, "vision_config": {"model_type": "pixtral"}}
    ours = read_architecture({"model_type": wrapper, **nested}, "config.json")
    assert sizes.parameters(ours) == count(build(AutoConfig.for_model(text)))
    assert 3e8 < ours.vision_parameters < 5e8


@pytest.mark.parametrize(("family", "keys"), dict(CASES).items())
def test_a_known_class_is_read_under_another_model_type(family, keys):
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config := reference_config(family, keys)), None)
    name = (
        causal.__name__ if causal else re.sub("(Text)?Config", "ForCausalLM", type(config).__name__)
    )
    ours = read("my_model", **keys, architectures=[name])
    assert ours == read(family, **keys)


@pytest.mark.parametrize(
    ("family", "keys", "like"),
    [
        ("deepseek_v3", {**MLA, "num_nextn_predict_layers": 2}, [6, 6]),
        (
            "glm_moe_dsa",
            {**MLA, "num_nextn_predict_layers": 1, "index_topk_pattern": "FSSFSSS"},
            [3],
        ),
        ("qwen3_next", QWEN_SHARED, [3]),
        ("qwen3_5_text", {"mtp_num_hidden_layers": 1}, [3]),
        ("qwen3_5_text", {}, []),
        (
            "deepseek_v4",
            {**V4, "num_nextn_predict_layers": 1, "compress_ratios": [0] + [4] * 6},
            [0],
        ),
        ("step3p5", {**STEP, "num_nextn_predict_layers": 1}, [1]),
        ("nemotron_h", {**NEMOTRON, "num_nextn_predict_layers": 1}, [2, 1]),
    ],
)
def test_an_mtp_module_is_a_layer_with_a_projection_and_three_norms(family, keys, like):
    model = read(family, **keys)
    alike = [model.layers[index] for index in like]
    assert [(a.attention, a.mlp) for a in model.mtp_layers] == [(a.attention, a.mlp) for a in alike]
    ours, usual = (
        sum(t.parameters for a in each for t in a.tensors) for each in (model.mtp_layers, alike)
    )
    assert ours == usual + model.mtp_modules * (2 * 256 + 3) * 256


def test_tensor_parallelism_must_divide_every_kind_of_layer():
    def degrees(model):
        return [degree for degree in range(1, 9) if divides_evenly(model, degree)]

    assert degrees(read("nemotron_h", **NEMOTRON, n_groups=2)) == [1, 2]
    assert degrees(read("nemotron_h", **NEMOTRON, n_groups=1)) == [1, 2, 4, 8]
    assert degrees(read("deepseek_v4", **V4, o_groups=4)) == [1, 2, 4]
    assert degrees(read("qwen3_5_text", linear_num_key_heads=4)) == [1, 2, 4]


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
    hybrid = read("qwen3_5_text", mamba_ssm_dtype="float32")
    assert sizes.kv_bytes_per_token(hybrid) == (2 * 4 * 256) * 2
    assert sizes.state_bytes_per_sequence(hybrid) == 6 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    assert (
        sizes.state_bytes_per_sequence(read("qwen3_5_text")) == 6 * (32 * 128 * 128 + 8192 * 3) * 2
    )
    mamba = read("nemotron_h", **NEMOTRON)
    assert sizes.kv_bytes_per_token(mamba) == (2 * 8 * 128) * 2
    assert sizes.state_bytes_per_sequence(mamba) == 3 * (8192 * 128 * 4 + (8192 + 2048) * 3 * 2)
    compressed = read("deepseek_v4", **V4, compress_ratios=[0, 0, 4, 4, 4, 4, 0, 0])
    assert sizes.kv_bytes_per_token(compressed, sliding=True) == 7 * 32 * 2
    assert sizes.kv_bytes_per_token(compressed) == 4 * (32 + 128) // 4 * 2
    sharing = read("gemma4_text", **KV_SHARING)
    assert sizes.kv_bytes_per_token(sharing) == 2 * (2 * 4 * 512) * 2
    mimo = read("mimo_v2_flash", **GLM_MOE, hybrid_layer_pattern=[0, 1, 1, 1, 1, 1, 1])
    assert sizes.kv_bytes_per_token(mimo) == 4 * (192 + 128) * 2
    assert sizes.kv_bytes_per_token(mimo, sliding=True) == 6 * 8 * (192 + 128) * 2


def test_active_parameters_leave_out_unrouted_experts():
    mixtral = read("mixtral", **LOCAL_EXPERTS)
    assert sizes.parameters(mixtral) - sizes.active_parameters(mixtral) == 7 * 2 * (3 * 256 * 72)


def test_equal_layers_are_one_object():
    assert len({id(layer) for layer in read("glm5_next_text", **GLM5).layers}) == 3


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("gemma2", {}, "gemma2"),
        ("mistral3", {"text_config": SHAPE}, "multimodal"),
        ("llama", {"quantization_config": {"quant_algo": "NVFP4"}}, "nvfp4"),
        ("llama", {"quantization_config": {"quant_algo": "FP8_PB_WO"}}, "in blocks"),
        ("llama", {"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ("llama", {"quantization_config": {"quant_method": "auto-round", "bits": 4}}, "auto-round"),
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
        ("llava", {"text_config": {"model_type": "mamba", **SHAPE}}, "'llava' is unknown"),
        ("mine", {"architectures": ["LlamaForSequenceClassification"]}, "'mine' is unknown"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "no layer of the kind"),
        ("nemotron_h", {"hybrid_override_pattern": "--"}, "needs both"),
        ("deepseek_v4", {**V4, "compress_ratios": [5] * 7}, "has '5'"),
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
