"""Quantized checkpoints: sizes from a config, against the bytes of real safetensors files."""

import json
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

from mixfleet.common.errors import InputError
from mixfleet.planner.models import sizes
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sources import load_model, unnamed_quantization
from mixfleet.planner.plan.file import model_from_document, model_to_document

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "dtype": "float16",
}
PROJECTIONS = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = AWQ | {"quant_method": "gptq"}
AUTO_ROUND = AWQ | {"quant_method": "auto-round"}
F8, F16, F32, I32 = torch.float8_e4m3fn, torch.float16, torch.float32, torch.int32


def zeros(dtype, *shape):
    return torch.zeros(shape, dtype=dtype)


def plain(outputs, inputs):
    return {"weight": zeros(F16, outputs, inputs)}


def awq(outputs, inputs):
    return {
        "qweight": zeros(I32, inputs, outputs // 8),
        "qzeros": zeros(I32, inputs // 32, outputs // 8),
        "scales": zeros(F16, inputs // 32, outputs),
    }


def gptq(outputs, inputs):
    packed = {"qweight": zeros(I32, inputs // 8, outputs), "g_idx": zeros(I32, inputs)}
    return awq(outputs, inputs) | packed


def block_fp8(outputs, inputs):
    scales = zeros(F32, -(-outputs // 64), -(-inputs // 64))
    return {"weight": zeros(F8, outputs, inputs), "weight_scale_inv": scales}


def channel_int8(outputs, inputs):
    return {"weight": zeros(torch.int8, outputs, inputs), "weight_scale": zeros(F16, outputs, 1)}


def packed_int4(outputs, inputs):
    return {
        "weight_packed": zeros(I32, outputs, inputs // 8),
        "weight_scale": zeros(F16, outputs, inputs // 32),
    }


def nvfp4(outputs, inputs):
    return {
        "weight": zeros(torch.uint8, outputs, inputs // 2),
        "weight_scale": zeros(F8, outputs, inputs // 16),
    }


def auto_round(outputs, inputs):
    return awq(outputs, inputs) | {"qweight": zeros(I32, inputs // 8, outputs)}


def bnb_4bit(outputs, inputs):
    """As with `bnb_4bit_quant_storage: float16`, where the packed weights look like floats."""
    return {
        "weight": zeros(F16, outputs * inputs // 4, 1),
        "weight.absmax": zeros(F32, outputs * inputs // 64),
    }


def bnb_8bit(outputs, inputs):
    return {"weight": zeros(torch.int8, outputs, inputs), "SCB": zeros(F32, outputs)}


def compressed(weights, ignore=("lm_head",), **group):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **group}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def checkpoint(pack, left_alone=()):
    tensors = {
        "model.embed_tokens.weight": zeros(F16, 40, 64),
        "model.norm.weight": zeros(F16, 64),
        "lm_head.weight": zeros(F16, 40, 64),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = zeros(F16, 64)
        for name, shape in PROJECTIONS.items():
            parts = (plain if f"{layer}.{name}" in left_alone else pack)(*shape)
            tensors |= {f"{layer}.{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def save(folder, tensors, config):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return load_model(str(folder))


def read(quantization, **keys):
    return read_architecture(LLAMA | keys | {"quantization_config": quantization}, "config.json")


def total_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def formats(layer):
    return {t.name.removesuffix(".weight"): t.quantized for t in layer.tensors if t.matrix}


@pytest.mark.parametrize(
    ("quantization", "pack", "stored_as", "group"),
    [
        (AWQ, awq, "int4", 32),
        (GPTQ, gptq, "int4", 32),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, block_fp8, "fp8", 64),
        (compressed({"num_bits": 8}), channel_int8, "int8", 1),
        (compressed({"num_bits": 8}, input_activations={"num_bits": 8}), channel_int8, "w8a8", 1),
        (compressed({"num_bits": 4, "group_size": 32}), packed_int4, "int4", 32),
        (compressed({"type": "float", "num_bits": 4, "group_size": 16}), nvfp4, "int4", 16),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4, "int4", 16),
        (AUTO_ROUND, auto_round, "int4", 32),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, bnb_4bit, "int4", 64),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, bnb_8bit, "int8", 1),
    ],
)
def test_config_and_headers_both_give_the_files_bytes(
    tmp_path, quantization, pack, stored_as, group
):
    tensors, from_config = checkpoint(pack), read(quantization)
    assert sizes.weight_bytes(from_config) == total_bytes(tensors)
    assert (from_config.quantization, from_config.quantization_group) == (stored_as, group)
    model = save(tmp_path, tensors, LLAMA | {"quantization_config": quantization})
    assert model.stored.layers
    assert model.architecture == from_config


def test_headers_show_what_the_config_leaves_out_and_the_plan_remembers(tmp_path):
    tensors = checkpoint(awq, left_alone={"model.layers.1.mlp.down_proj"})
    model = save(tmp_path, tensors, LLAMA | {"quantization_config": AWQ})
    assert sizes.weight_bytes(model.architecture) == total_bytes(tensors)
    assert [formats(layer)["mlp.down_proj"] for layer in model.architecture.layers] == [
        "int4",
        None,
    ]
    document = json.loads(json.dumps(model_to_document(model)))
    (tmp_path / "model.safetensors").unlink()
    assert model_from_document(document) == model


def test_headers_show_a_head_that_the_method_usually_leaves_alone(tmp_path):
    tensors = checkpoint(nvfp4) | {f"lm_head.{part}": t for part, t in nvfp4(40, 64).items()}
    model = save(tmp_path, tensors, LLAMA | {"quantization_config": {"quant_algo": "NVFP4"}})
    assert sizes.weight_bytes(model.architecture) == total_bytes(tensors)


def test_headers_of_experts_and_fused_projections_add_up(tmp_path):
    config = LLAMA | {"num_hidden_layers": 1, "quantization_config": AWQ | {"group_size": 64}}
    for family, modules in {
        "phi3": {"self_attn.qkv_proj": (128, 64)},
        "mixtral": {f"block_sparse_moe.experts.{index}.w1": (96, 64) for index in range(3)},
    }.items():
        tensors = {
            f"model.layers.0.{module}.{part}": tensor
            for module, shape in modules.items()
            for part, tensor in awq(*shape).items()
        }
        keys = {"model_type": family, "num_local_experts": 3, "num_experts_per_tok": 1}
        model = save(tmp_path, tensors | {"model.norm.weight": zeros(F16, 64)}, config | keys)
        ours = [
            t for t in model.architecture.layers[0].tensors if "qkv" in t.name or "w1" in t.name
        ]
        assert sum(tensor.quantized_bytes for tensor in ours) == total_bytes(tensors)


def test_mxfp4_covers_stacked_experts_alone(tmp_path):
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = LLAMA | {
        "model_type": "gpt_oss",
        "num_local_experts": 3,
        "num_experts_per_tok": 1,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped},
    }
    tensors = {
        "model.layers.0.mlp.experts.down_proj_blocks": zeros(torch.uint8, 3, 64, 3, 16),
        "model.layers.0.mlp.experts.down_proj_scales": zeros(torch.uint8, 3, 64, 3),
    }
    model = save(tmp_path, tensors | {"model.norm.weight": zeros(F16, 64)}, config)
    assert model.stored.layers[0] == {"mlp.experts.down_proj": total_bytes(tensors)}
    assert model.architecture == read_architecture(config, "config.json")
    quantized = {name for name, kind in formats(model.architecture.layers[0]).items() if kind}
    assert quantized == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


def test_listed_names_stop_at_the_end_of_a_number_and_of_gate():
    skipped = {"modules_to_not_convert": ["model.layers.1", "mlp.gate", "self_attn"]}
    layers = read(AWQ | skipped, num_hidden_layers=12).layers
    assert [index for index in range(12) if not formats(layers[index])["mlp.gate_proj"]] == [1]
    assert not any(formats(layer)["self_attn.o_proj"] for layer in layers)


def test_gptq_dynamic_patterns_skip_and_override():
    dynamic = {"-:.*attn.*": {}, r"+:.*\.1\..*down_proj": {"bits": 8}, "lm_head": {}}
    architecture = read(GPTQ | {"dynamic": dynamic})
    first, second = map(formats, architecture.layers)
    assert (first["self_attn.q_proj"], first["mlp.down_proj"]) == (None, "int4")
    assert second["mlp.down_proj"] == "int8"
    assert architecture.head[-1].quantized is None
    assert read(GPTQ | {"lm_head": True}).head[-1].quantized == "int4"


def test_compressed_tensors_ignores_by_name_and_pattern():
    ignore = ["re:.*down_proj$", "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.gate"]
    kv = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
    architecture = read(compressed({"type": "float", "num_bits": 8}, ignore) | kv)
    skipped = [{n for n, kind in formats(each).items() if not kind} for each in architecture.layers]
    assert skipped == [{"self_attn.q_proj", "mlp.down_proj"}, {"mlp.down_proj"}]
    assert (architecture.head[-1].quantized, architecture.kv_format) == ("fp8", "fp8")


def schemes(layer):
    return {t.name.removesuffix(".weight"): t.scheme for t in layer.tensors if t.scheme}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"quant_method": "fp8"}, (None, None, None, "fp8")),
        ({"quant_method": "fp8", "weight_block_size": [32, 16]}, (32, 16, None, "fp8")),
        ({"quant_method": "fbgemm_fp8"}, (1, None, None, "fp8")),
        ({"quant_algo": "NVFP4"}, (1, 16, "nvfp4", "fp4")),
        ({"quant_algo": "W4A16_NVFP4"}, (1, 16, "nvfp4", None)),
        (compressed({"type": "float", "num_bits": 8}), (1, None, None, None)),
        (
            compressed(
                {"num_bits": 4, "group_size": 32},
                input_activations={"type": "float", "num_bits": 8},
            ),
            (1, 32, None, "fp8"),
        ),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, (1, 64, "nf4", None)),
    ],
)
def test_a_scheme_says_what_its_kernel_depends_on(quantization, expected):
    (scheme,) = read(quantization).schemes
    assert (scheme.rows, scheme.group, scheme.encoding, scheme.activations) == expected


def test_mixed_precision_gives_each_listed_module_its_own_format():
    listed = {
        "model.language_model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
        "model.language_model.layers.1.block_sparse_moe.experts": {"quant_algo": "NVFP4"},
        "lm_head": {"quant_algo": "W4A16_NVFP4"},
    }
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    model = read(mixed, model_type="mixtral", num_local_experts=3, num_experts_per_tok=1)
    assert {name: s.format for name, s in schemes(model.layers[0]).items()} == {
        "self_attn.o_proj": "fp8"
    }
    assert set(schemes(model.layers[1])) == {f"block_sparse_moe.experts.*.w{n}" for n in "123"}
    assert sum(t.quantized_bytes for t in model.layers[1].tensors) == 3 * 3 * 64 * 96 * 9 // 16
    assert (model.head[-1].scheme.encoding, model.quantization) == ("nvfp4", "int4")


@pytest.mark.parametrize(
    ("keys", "changes", "experts"),
    [
        ({}, {}, ("int4", "mxfp4")),
        ({"expert_dtype": "fp8"}, {}, ("fp8", None)),
        ({}, {"moe_quant_algo": "NVFP4", "ignore": ["*.attn.*", "mtp.*"]}, ("int4", "nvfp4")),
    ],
)
def test_deepseek_v4_stores_its_experts_in_another_format(keys, changes, experts):
    v4 = {
        "model_type": "deepseek_v4",
        "n_routed_experts": 3,
        "num_experts_per_tok": 1,
        "o_groups": 2,
    }
    v4 |= {"moe_intermediate_size": 32, "num_nextn_predict_layers": 1}
    model = read({"quant_method": "fp8", "weight_block_size": [32, 32], **changes}, **v4, **keys)
    found = {name: (s.format, s.encoding) for name, s in schemes(model.layers[0]).items()}
    assert (found["ffn.experts.*.w1"], model.kv_format) == (experts, "fp8")
    assert found["attn.wq_b"] == found["ffn.shared_experts.w1"] == ("fp8", None)
    assert schemes(model.mtp_layers[0])["ffn.experts.*.w1"].encoding != "nvfp4"


def test_auto_round_covers_its_blocks_with_exceptions_by_name_and_pattern():
    extra = {
        "model.layers.1.mlp.up_proj": {"bits": 8},
        ".*self_attn.*": {"bits": 16},
        "lm_head": {},
    }
    model = read(AUTO_ROUND | {"block_name_to_quantize": "model.layers.1", "extra_config": extra})
    assert not schemes(model.layers[0])
    found = {name: scheme.format for name, scheme in schemes(model.layers[1]).items()}
    assert found == {"mlp.gate_proj": "int4", "mlp.up_proj": "int8", "mlp.down_proj": "int4"}
    assert (model.head[-1].quantized, read(AUTO_ROUND).head[-1].quantized) == ("int4", None)


@pytest.mark.parametrize("prefix", ["model", "model.language_model", "language_model.model"])
def test_a_wrapped_models_layers_are_matched_under_any_prefix(prefix):
    quantization = compressed({"num_bits": 8}, [f"re:{prefix}.layers.1.*"])
    config = {"model_type": "mistral3", "text_config": LLAMA, "quantization_config": quantization}
    assert [len(schemes(layer)) for layer in read_architecture(config, "").layers] == [7, 0]


def test_headers_show_how_an_mtp_head_is_stored_or_that_it_was_left_out(tmp_path):
    config = LLAMA | {
        "model_type": "qwen3_5_text",
        "mtp_num_hidden_layers": 1,
        "quantization_config": AWQ,
    }
    tensors = {"model.norm.weight": zeros(F16, 64)}
    stripped = save(tmp_path, tensors, config)
    assert stripped.architecture.mtp_layers == ()
    whole = save(
        tmp_path, tensors | {"mtp.layers.0.mlp.up_proj.weight": zeros(F16, 96, 64)}, config
    )
    found = formats(whole.architecture.mtp_layers[0])
    assert (found["mlp.up_proj"], found["mlp.down_proj"]) == (None, "int4")
    for model in stripped, whole:
        assert model_from_document(json.loads(json.dumps(model_to_document(model)))) == model


def test_modelopts_file_adds_the_kv_format_that_the_config_leaves_out(tmp_path):
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": stated}))
    beside = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert load_model(str(tmp_path)).architecture.kv_format == "fp8"


def test_damage_to_a_quantization_config_is_read_or_refused_but_never_crashes():
    rng = random.Random(0)
    junk = [None, 0, -1, 3, 2.5, True, "", "*", "(", [], [""], ["*"], [1], {}, {"a": 1}, {"(": {}}]
    keys = "bits group_size sym data_type extra_config block_name_to_quantize ignore dynamic "
    keys += "quantized_layers quant_algo kv_cache_scheme config_groups load_in_4bit expert_dtype"
    mixed = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"lm_head": {"quant_algo": "FP8"}},
    }
    methods = [AWQ, GPTQ, AUTO_ROUND, mixed, {"quant_algo": "NVFP4"}, {"load_in_4bit": True}]
    methods += [compressed({"num_bits": 8}), {"quant_method": "fp8"}]
    read_anyway = 0
    for _ in range(1000):
        damage = {key: rng.choice(junk) for key in rng.sample(keys.split(), 2)}
        with suppress(InputError):
            assert sizes.weight_bytes(read(rng.choice(methods) | damage)) > 0
            read_anyway += 1
    assert 100 < read_anyway < 900


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
            ("fp8", "fp8"),
        ),
        ("quantize_config.json", {"bits": 8, "group_size": -1}, ("int8", None)),
    ],
)
def test_quantization_declared_beside_the_config(tmp_path, name, content, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / name).write_text(json.dumps(content))
    model = model_from_document(model_to_document(load_model(str(tmp_path / "config.json"))))
    assert (model.architecture.quantization, model.architecture.kv_format) == expected


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq' is unknown"),
        ({"quant_method": "gguf"}, "llama.cpp's format"),
        ({"quant_method": "bitsandbytes"}, "needs 'load_in_4bit' or"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP3"}, "'NVFP3' is unknown"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs 'quantized_layers'"),
        ({"quant_method": "auto-round", "bits": 2}, "2-bit"),
        (GPTQ | {"bits": 3}, "3-bit"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (compressed({"type": "float", "num_bits": 4}), "4-bit float"),
        ({"quant_method": "fp8", "weight_block_size": [0]}, "two positive numbers"),
    ],
)
def test_unknown_quantization_is_refused(quantization, message):
    with pytest.raises(InputError, match=message):
        read(quantization)


def test_a_checkpoint_that_its_config_does_not_describe_is_refused(tmp_path):
    with pytest.raises(InputError, match="quantized, but the config does not say how"):
        save(tmp_path, checkpoint(block_fp8), LLAMA)
    with pytest.raises(
        InputError, match="k_proj has 2,048 parameters in the checkpoint, but 4,096"
    ):
        save(tmp_path, checkpoint(plain), LLAMA | {"num_key_value_heads": 4})


def test_the_stored_dtype_wins_over_the_configs(tmp_path):
    assert (
        save(tmp_path, checkpoint(plain), LLAMA | {"dtype": "float32"}).architecture.dtype == "fp16"
    )


def test_shards_are_read_only_when_all_are_there_and_whole(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": AWQ}))
    tensors = checkpoint(awq)
    shards = {name: f"part-{int('layers.1' in name)}.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for file in sorted(set(shards.values())):
        assert load_model(str(tmp_path)).stored is None
        save_file(
            {name: tensors[name] for name in tensors if shards[name] == file}, tmp_path / file
        )
    assert all(map(len, load_model(str(tmp_path)).stored.layers))
    (tmp_path / "part-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert load_model(str(tmp_path)).stored is None


@pytest.mark.parametrize(
    ("stated", "producer", "unnamed"),
    [(None, True, False), (None, False, True), ({"quant_algo": "FP8"}, True, True)],
)
def test_a_checkpoint_that_only_implies_modelopt_is_told_apart(tmp_path, stated, producer, unnamed):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": stated}))
    beside = {"quantization": {"quant_algo": "FP8"}, "producer": {} if producer else None}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    model = load_model(str(tmp_path))
    named = {"quant_method": "modelopt", "quant_algo": "FP8"}
    assert model.architecture.packing == "modelopt"
    assert unnamed_quantization(model) == (named if unnamed else None)
