# Dimensions from each publisher's config.json. A model inherits the keys of its series.
# shape: [layers, hidden size, attention heads, KV heads, MLP width]
# Short keys are spelt out in catalogue.py; the rest are config keys. The dtype is bfloat16 unless given.
# `wrapper` is the type of the multimodal model that holds the text model and the `vision_config`.

- {owner: Qwen, family: qwen3, vocab: 151936, context: 40960, eps: 1.0e-6, theta: 1000000, head_dim: 128, models: [
    {names: [Qwen3-0.6B], shape: [28, 1024, 16, 8, 3072], tied: true},
    {names: [Qwen3-1.7B], shape: [28, 2048, 16, 8, 6144], tied: true},
    {names: [Qwen3-4B], shape: [36, 2560, 32, 8, 9728], tied: true},
    {names: [Qwen3-8B], shape: [36, 4096, 32, 8, 12288]},
    {names: [Qwen3-14B], shape: [40, 5120, 40, 8, 17408]},
    {names: [Qwen3-32B], shape: [64, 5120, 64, 8, 25600]},
    {names: [Qwen3-32B-FP8], shape: [64, 5120, 64, 8, 25600],
     quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}},
    {names: [Qwen3-30B-A3B], shape: [48, 2048, 32, 4, 6144],
     family: qwen3_moe, experts: 128, active: 8, expert_width: 768, norm_topk_prob: true},
    {names: [Qwen3-235B-A22B], shape: [94, 4096, 64, 4, 12288],
     family: qwen3_moe, experts: 128, active: 8, expert_width: 1536, norm_topk_prob: true}]}

- {owner: Qwen, family: qwen2, vocab: 152064, context: 131072, eps: 1.0e-5, theta: 1000000, models: [
    {names: [Qwen2-7B, Qwen2.5-7B], shape: [28, 3584, 28, 4, 18944], eps: 1.0e-6},
    {names: [Qwen2.5-32B], shape: [64, 5120, 40, 8, 27648]},
    {names: [Qwen2-72B, Qwen2.5-72B], shape: [80, 8192, 64, 8, 29568]}]}

- {owner: Qwen, family: qwen2, vocab: 152064, context: 32768, eps: 1.0e-6, theta: 1000000, models: [
    {names: [Qwen2.5-7B-Instruct], shape: [28, 3584, 28, 4, 18944]},
    {names: [Qwen2.5-14B-Instruct], shape: [48, 5120, 40, 8, 13824]},
    {names: [Qwen2.5-32B-Instruct], shape: [64, 5120, 40, 8, 27648]},
    {names: [Qwen2.5-72B-Instruct], shape: [80, 8192, 64, 8, 29568]}]}

- {owner: meta-llama, family: llama, vocab: 32000, context: 4096, eps: 1.0e-5, dtype: float16, models: [
    {names: [Llama-2-7b-hf, Llama-2-7b-chat-hf], shape: [32, 4096, 32, 32, 11008]},
    {names: [Llama-2-13b-hf, Llama-2-13b-chat-hf], shape: [40, 5120, 40, 40, 13824]},
    {names: [Llama-2-70b-hf, Llama-2-70b-chat-hf], shape: [80, 8192, 64, 8, 28672]}]}

- {owner: meta-llama, family: llama, vocab: 128256, context: 8192, eps: 1.0e-5, theta: 500000, models: [
    {names: [Meta-Llama-3-8B, Meta-Llama-3-8B-Instruct], shape: [32, 4096, 32, 8, 14336]},
    {names: [Meta-Llama-3-70B, Meta-Llama-3-70B-Instruct], shape: [80, 8192, 64, 8, 28672]}]}

- {owner: meta-llama, family: llama, vocab: 128256, context: 131072, eps: 1.0e-5, theta: 500000,
   rope_scaling: &llama3 {rope_type: llama3, factor: 8, low_freq_factor: 1, high_freq_factor: 4,
                          original_max_position_embeddings: 8192}, models: [
    {names: [Llama-3.1-8B, Llama-3.1-8B-Instruct], shape: [32, 4096, 32, 8, 14336]},
    {names: [Llama-3.1-70B, Llama-3.1-70B-Instruct, Llama-3.3-70B-Instruct], shape: [80, 8192, 64, 8, 28672]},
    {names: [Llama-3.1-405B, Llama-3.1-405B-Instruct], shape: [126, 16384, 128, 8, 53248]}]}

- {owner: meta-llama, family: llama, vocab: 128256, context: 131072, eps: 1.0e-5, theta: 500000,
   rope_scaling: {<<: *llama3, factor: 32}, tied: true, models: [
    {names: [Llama-3.2-1B, Llama-3.2-1B-Instruct], shape: [16, 2048, 32, 8, 8192]},
    {names: [Llama-3.2-3B, Llama-3.2-3B-Instruct], shape: [28, 3072, 24, 8, 8192]}]}

- {owner: mistralai, family: mistral, vocab: 32000, context: 32768, eps: 1.0e-5, theta: 1000000, window: null, models: [
    {names: [Mistral-7B-v0.1, Mistral-7B-Instruct-v0.1], shape: [32, 4096, 32, 8, 14336], theta: 10000, window: 4096},
    {names: [Mistral-7B-Instruct-v0.2], shape: [32, 4096, 32, 8, 14336]},
    {names: [Mistral-7B-v0.3, Mistral-7B-Instruct-v0.3], shape: [32, 4096, 32, 8, 14336], vocab: 32768},
    {names: [Mixtral-8x7B-v0.1, Mixtral-8x7B-Instruct-v0.1], shape: [32, 4096, 32, 8, 14336],
     family: mixtral, experts: 8, active: 2},
    {names: [Mixtral-8x22B-v0.1], shape: [56, 6144, 48, 8, 16384],
     family: mixtral, experts: 8, active: 2, context: 65536}]}

- {owner: zai-org, family: glm4, vocab: 151552, context: 32768, eps: 1.0e-5, models: [
    {names: [GLM-4-9B-0414], shape: [40, 4096, 32, 2, 13696], attention_bias: true},
    {names: [GLM-4-32B-0414], shape: [61, 6144, 48, 2, 23040], attention_bias: false}]}

- {owner: zai-org, family: glm4_moe, vocab: 151552, context: 131072, theta: 1000000, head_dim: 128,
   attention_bias: true, use_qk_norm: true, experts: 160, active: 8, expert_width: 1536, dense_layers: 3, mtp: 1, models: [
    {names: [GLM-4.5-Air], shape: [46, 4096, 96, 8, 10944],
     use_qk_norm: false, experts: 128, expert_width: 1408, dense_layers: 1},
    {names: [GLM-4.5], shape: [92, 5120, 96, 8, 12288], routed_scaling_factor: 2.5},
    {names: [GLM-4.7], shape: [92, 5120, 96, 8, 12288], routed_scaling_factor: 2.5, context: 202752}]}

- {owner: zai-org, family: glm_moe_dsa, vocab: 154880, context: 202752, theta: 1000000,
   q_lora_rank: 2048, kv_lora_rank: 512, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256,
   experts: 256, active: 8, expert_width: 2048, mtp: 1, models: [
    {names: [GLM-4.7-Flash], shape: [47, 2048, 20, 20, 10240],
     family: glm4_moe_lite, q_lora_rank: 768, experts: 64, active: 4, expert_width: 1536},
    {names: [GLM-5], shape: [78, 6144, 64, 64, 12288]},
    {names: [GLM-5.2], shape: [78, 6144, 64, 64, 12288],
     context: 1048576, theta: 8000000, index_topk_freq: 4, index_skip_topk_offset: 3}]}

- {owner: deepseek-ai, family: deepseek_v3, vocab: 129280, context: 163840, experts: 256, active: 8, expert_width: 2048, mtp: 1,
   kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
   quantization_config: &fp8 {quant_method: fp8, activation_scheme: dynamic, weight_block_size: [128, 128]},
   rope_scaling: &yarn {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096,
                        beta_fast: 32, beta_slow: 1, mscale: 1, mscale_all_dim: 1}, models: [
    {names: [DeepSeek-V3], shape: [61, 7168, 128, 128, 18432]},
    {names: [DeepSeek-V3.2], shape: [61, 7168, 128, 128, 18432], family: deepseek_v32},
    {names: [Kimi-K2-Instruct], owner: moonshotai, shape: [61, 7168, 64, 64, 18432], vocab: 163840, context: 131072,
     experts: 384, dense_layers: 1, mtp: 0, n_group: 1, topk_group: 1, routed_scaling_factor: 2.827,
     theta: 50000, rope_scaling: {<<: *yarn, factor: 32, beta_fast: 1}}]}

- {owner: deepseek-ai, family: deepseek_v4, vocab: 129280, experts: 256, active: 6, expert_width: 2048, mtp: 1,
   quantization_config: *fp8, expert_dtype: fp4,
   rope_scaling: {rope_type: yarn, factor: 16, original_max_position_embeddings: 65536, beta_fast: 32, beta_slow: 1}, models: [
    {names: [DeepSeek-V4-Flash], shape: [43, 4096, 64, 1, 2048],
     compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                       4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]}]}

- {owner: MiniMaxAI, family: minimax_m2, vocab: 200064, context: 204800, theta: 5000000, head_dim: 128, rotary_dim: 64,
   num_local_experts: 256, active: 8, quantization_config: *fp8, models: [
    {names: [MiniMax-M2.7], shape: [62, 3072, 48, 8, 1536]}]}

- {owner: openai, family: gpt_oss, vocab: 201088, active: 4,
   quantization_config: {quant_method: mxfp4, modules_to_not_convert: [model.layers.*.self_attn, lm_head]},
   rope_scaling: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, beta_fast: 32, beta_slow: 1,
                  truncate: false}, models: [
    {names: [gpt-oss-20b], shape: [24, 2880, 64, 8, 2880], num_local_experts: 32},
    {names: [gpt-oss-120b], shape: [36, 2880, 64, 8, 2880], num_local_experts: 128}]}

- {owner: nvidia, family: nemotron_h, vocab: 131072, context: 262144, mamba_num_heads: 64,
   n_routed_experts: 128, active: 6, expert_width: 1856, moe_shared_expert_intermediate_size: 3712, routed_scaling_factor: 2.5, models: [
    {names: [NVIDIA-Nemotron-3-Nano-30B-A3B-BF16], shape: [52, 2688, 32, 2, 1856],
     hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME}]}

- {owner: Qwen, family: qwen3_next, vocab: 151936, context: 262144, theta: 10000000,
   experts: 512, active: 10, expert_width: 512, shared_expert_intermediate_size: 512, models: [
    {names: [Qwen3-Next-80B-A3B-Instruct], shape: [48, 2048, 16, 2, 5120]}]}

- {owner: Qwen, family: qwen3_vl_text, vocab: 151936, context: 262144, theta: 5000000, head_dim: 128, wrapper: qwen3_vl,
   vision_config: &qwen_vision {depth: 27, hidden_size: 1152, intermediate_size: 4304, patch_size: 16,
                                num_position_embeddings: 2304, deepstack_visual_indexes: [8, 16, 24]}, models: [
    {names: [Qwen3-VL-2B-Instruct], shape: [28, 2048, 16, 8, 6144], tied: true,
     vision_config: {<<: *qwen_vision, depth: 24, hidden_size: 1024, intermediate_size: 4096, deepstack_visual_indexes: [5, 11, 17]}},
    {names: [Qwen3-VL-32B-Instruct], shape: [64, 5120, 64, 8, 25600]},
    {names: [Qwen3-VL-30B-A3B-Instruct], shape: [48, 2048, 32, 4, 6144],
     wrapper: qwen3_vl_moe, family: qwen3_vl_moe_text, experts: 128, active: 8, expert_width: 768, norm_topk_prob: true}]}

- {owner: Qwen, family: qwen3_5_text, vocab: 248320, context: 262144, theta: 10000000, wrapper: qwen3_5,
   mamba_ssm_dtype: float32, mtp_num_hidden_layers: 1, vision_config: {<<: *qwen_vision, deepstack_visual_indexes: []}, models: [
    {names: [Qwen3.5-27B], shape: [64, 5120, 24, 4, 17408], linear_num_value_heads: 48}]}

- {owner: google, family: gemma3_text, wrapper: gemma3, window: 1024, head_dim: 128, rope_scaling: {rope_type: linear, factor: 8.0},
   vision_config: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304, patch_size: 14, image_size: 896}, models: [
    {names: [gemma-3-27b-it], shape: [62, 5376, 32, 16, 21504]}]}

- {owner: google, family: gemma4_text, wrapper: gemma4, context: 262144, window: 1024,
   attention_k_eq_v: true, hidden_size_per_layer_input: 0,
   rope_parameters: {full_attention: {rope_type: proportional, rope_theta: 1000000, partial_rotary_factor: 0.25},
                     sliding_attention: {rope_type: default, rope_theta: 10000}},
   vision_config: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304, patch_size: 16,
                   num_attention_heads: 16, num_key_value_heads: 16, head_dim: 72}, models: [
    {names: [gemma-4-31B-it], shape: [60, 5376, 32, 16, 21504], num_global_key_value_heads: 4},
    {names: [gemma-4-26B-A4B, gemma-4-26B-A4B-it], shape: [30, 2816, 16, 8, 2112], num_global_key_value_heads: 2,
     enable_moe_block: true, experts: 128, top_k_experts: 8, expert_width: 704}]}
