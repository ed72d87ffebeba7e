# Dimensions from each publisher's config.json. A model inherits the keys of its series.
# shape: [layers, hidden size, attention heads, KV heads, MLP width]
# Short keys are spelt out in catalogue.py; the rest are config keys. The dtype is bfloat16 unless given.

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
