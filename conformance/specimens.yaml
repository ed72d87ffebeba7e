# A family is a model of the catalogue, or the settings of a transformers config. That library's
# defaults have the dimensions of a published model.
families:
  llama: Llama-3.1-8B
  mistral: Mistral-7B-v0.1
  mixtral: Mixtral-8x7B-v0.1
  qwen2: Qwen2.5-72B
  qwen3: Qwen3-8B
  qwen3_moe: Qwen3-30B-A3B
  glm4: GLM-4-9B-0414
  glm4_moe: GLM-4.5-Air
  glm4_moe_lite: GLM-4.7-Flash
  glm_moe_dsa: GLM-5
  glm: {model_type: glm}
  phi3: {model_type: phi3}
  gemma2: {model_type: gemma2}
  gemma3_text: {model_type: gemma3_text}
  gpt_oss: {model_type: gpt_oss, quantization_config: {quant_method: mxfp4, modules_to_not_convert: [self_attn, router, lm_head]}}
  deepseek_v3: {model_type: deepseek_v3}
  qwen3_next: {model_type: qwen3_next}
  qwen3_5_text: {model_type: qwen3_5_text}
  qwen3_5_moe_text: {model_type: qwen3_5_moe_text}
  llama4_text: {model_type: llama4_text}
  ministral: {model_type: ministral, head_dim: 128}
  ministral3: {model_type: ministral3}
  mistral4: {model_type: mistral4}
  hunyuan_v1_dense: {model_type: hunyuan_v1_dense, head_dim: 128}
  qwen2_5_vl: {model_type: qwen2_5_vl}
  qwen3_vl: {model_type: qwen3_vl}
  qwen3_vl_moe: {model_type: qwen3_vl_moe, text_config: {norm_topk_prob: true}}
  qwen4_exp: {model_type: qwen4_exp, text_config: {output_gate_type: sigmoid}}
  gemma4_text: {model_type: gemma4_text}
  gemma4_shared_kv: {model_type: gemma4_text, num_hidden_layers: 12, num_kv_shared_layers: 6}
  gemma4_unified: {model_type: gemma4_unified, vision_config: {}}
  deepseek_v32: {model_type: deepseek_v32}
  deepseek_v4: {model_type: deepseek_v4}
  kimi_linear: {model_type: kimi_linear, num_hidden_layers: 4, mla_use_nope: true, first_k_dense_replace: 1,
                linear_attn_config: {num_heads: 32, head_dim: 128, short_conv_kernel_size: 4,
                                     kda_layers: [1, 2, 3], full_attn_layers: [4]}}
  minimax_m2: {model_type: minimax_m2, rotary_dim: 64, scoring_func: sigmoid, use_routing_bias: true}
  minimax_m3_vl: {model_type: minimax_m3_vl, architectures: [MiniMaxM3SparseForConditionalGeneration]}
  nemotron_h: {model_type: nemotron_h}
  glm5_next: {model_type: glm5_next, text_config: {mhc: true, mla_use_nope: true, indexer_rope_interleave: true, scoring_func: sigmoid, topk_method: noaux_tc}}

# Each is the `quantization_config` that a quantizer writes.
formats:
  mxfp8: {quant_method: modelopt, quant_algo: MXFP8, ignore: [lm_head]}
  fp8-tensor: {quant_method: fp8, activation_scheme: dynamic}
  fp8-block: {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]}
  fbgemm-fp8: {quant_method: fbgemm_fp8, activation_scale_ub: 1200.0, modules_to_not_convert: [lm_head]}
  modelopt-fp8: {quant_method: modelopt, quant_algo: FP8, ignore: [lm_head]}
  modelopt-nvfp4: {quant_method: modelopt, quant_algo: NVFP4, group_size: 16, ignore: [lm_head]}
  awq: {quant_method: awq, bits: 4, group_size: 128, zero_point: true, version: gemm}
  awq-gemv: {quant_method: awq, bits: 4, group_size: 128, zero_point: true, version: gemv}
  gptq-int4: &gptq {quant_method: gptq, bits: 4, group_size: 128, sym: true, desc_act: false}
  gptq-int8: {<<: *gptq, bits: 8}
  gptq-act-order: {<<: *gptq, desc_act: true}
  gptq-asymmetric: {<<: *gptq, sym: false}
  auto-round: {quant_method: auto-round, bits: 4, group_size: 128, sym: true, data_type: int,
               packing_format: "auto_round:auto_gptq"}
  bitsandbytes: {quant_method: bitsandbytes, load_in_4bit: true, bnb_4bit_quant_type: nf4}
  compressed-w4a16:
    <<: &compressed {quant_method: compressed-tensors, ignore: [lm_head, "re:.*mlp.gate$"]}
    format: pack-quantized
    config_groups:
      all: {targets: [Linear], weights: {type: int, num_bits: 4, strategy: group, group_size: 128, symmetric: true}}
  compressed-w8a8-int8:
    <<: *compressed
    format: int-quantized
    config_groups:
      all:
        targets: [Linear]
        weights: {type: int, num_bits: 8, strategy: channel, symmetric: true}
        input_activations: {type: int, num_bits: 8, strategy: token, dynamic: true, symmetric: true}
  compressed-w8a8-fp8:
    <<: *compressed
    format: float-quantized
    config_groups:
      all:
        targets: [Linear]
        weights: {type: float, num_bits: 8, strategy: channel, symmetric: true}
        input_activations: {type: float, num_bits: 8, strategy: token, dynamic: true, symmetric: true}
  compressed-nvfp4:
    <<: *compressed
    format: nvfp4-pack-quantized
    config_groups:
      all:
        targets: [Linear]
        weights: {type: float, num_bits: 4, strategy: tensor_group, group_size: 16, symmetric: true}
        input_activations: {type: float, num_bits: 4, strategy: tensor_group, group_size: 16, dynamic: local}
