format: 1
name: vllm
server: vllm
eager: false
layout: uniform
memory:
  utilization: 0.9
  runtime_bytes: 160000000
  collective_bytes: 320000000
  multicast_bytes: 1700000000
  logit_copies: 2
  gathers_context: false
  loads_vision: true
  pads_layer_groups: true
batching:
  max_batch_tokens: 2048
  max_sequences: 256
  large_card_factor: 4
  prefill_first: false
  reserves_output: false
  spare_layers: middle
fused_weights:
  fp8: 7.5
  int8: 7.5
  int4: 7.5
  w8a8: 7.5
gpu:
  weight_efficiency: 0.832
  kv_efficiency: 0.799
  matmul_efficiency: 0.883
  matmul_8bit_efficiency: 0.947
  attention_efficiency: 0.607
  power_limit_s: 0.301
  roofline_sharpness: 2.81
  tile_tokens: 74.0
  query_tile_heads: 61.4
  activation_passes: 2.0
  layer_overhead_s: 3.51e-05
  launch_s: 2.65e-05
  prefill_launch_s: 0.000368
  step_overhead_s: 0.00039
  sequence_overhead_s: 2.37e-05
  queue_steps: 0.882
  link_efficiency: 0.8
  all_reduce_efficiency: 0.667
  all_reduce_overhead_s: 4.64e-06
  pcie_contention: 3.6
  older_card_slowdown: 1.52
  host_copy_s: 0.122
  routing_exponent: 0.95
  expert_slowdown: 1.32
  unpacking_slowdown: 1.13
  block_fp8_slowdown: 1.4
  fallback_attention_slowdown: 30.3
  latent_decode_slowdown: 4.5
  linear_attention_passes: 45.4
  fp8_weight_efficiency: 0.0
  fp8_matmul_efficiency: 0.0
  int8_weight_efficiency: 0.0
  int8_matmul_efficiency: 0.0
  int4_weight_efficiency: 0.0
  int4_matmul_efficiency: 0.0
  w8a8_weight_efficiency: 0.0
  w8a8_matmul_efficiency: 0.0
gpu_evidence:
  provenance: GPU speeds are fitted to 294 measurements of vllm and 1,921 of other engines, from published
    benchmarks.
  cards:
  - A100-PCIe-80GB
  - H100-SXM
  - H200
  - L40S
  - MI300X
  - RTX-3090
  - RTX-PRO-6000-Server
  related_cards:
  - A100-SXM-40GB
  - A100-SXM-80GB
  - T4
  features:
  - PP across hosts
  - PP inside a host
  - TP over NVLink
  - TP over PCIe
  - TP over PCIe without p2p
  - a power limit
  - experts
  - fp8 weights
  - int4 weights
  - linear attention
  - w8a8 weights
  borrowed: false
  in_sample:
    median: 0.059
    p90: 0.239
  held_out:
    median: 0.096
    p90: 0.334
  held_out_by: card
cpu:
  weight_efficiency: 0.95
  kv_efficiency: 0.3
  matmul_efficiency: 0.9
  matmul_8bit_efficiency: 0.5
  attention_efficiency: 0.4
  power_limit_s: 0.0
  roofline_sharpness: 1.2
  tile_tokens: 0.0
  query_tile_heads: 0.0
  activation_passes: 0.0
  layer_overhead_s: 0.0004
  launch_s: 0.0
  prefill_launch_s: 0.0
  step_overhead_s: 0.001
  sequence_overhead_s: 0.0002
  queue_steps: 1.0
  link_efficiency: 0.8
  all_reduce_efficiency: 0.6
  all_reduce_overhead_s: 0.0
  pcie_contention: 0.0
  older_card_slowdown: 1.0
  host_copy_s: 0.125
  routing_exponent: 0.95
  expert_slowdown: 1.35
  unpacking_slowdown: 1.1
  block_fp8_slowdown: 1.4
  fallback_attention_slowdown: 25.0
  latent_decode_slowdown: 4.5
  linear_attention_passes: 40.0
  fp8_weight_efficiency: 0.0
  fp8_matmul_efficiency: 0.0
  int8_weight_efficiency: 0.0
  int8_matmul_efficiency: 0.0
  int4_weight_efficiency: 0.0
  int4_matmul_efficiency: 0.0
  w8a8_weight_efficiency: 0.0
  w8a8_matmul_efficiency: 0.0
cpu_evidence:
  provenance: CPU speeds are rough, and fitted to no measurement of this engine.
  cards: []
  related_cards: []
  features: []
  borrowed: false
  held_out_by: row
corrections: {}
