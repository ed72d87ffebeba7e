format: 1
name: trtllm
server: none
eager: false
layout: uniform
memory:
  utilization: 0.95
  runtime_bytes: 160000000
  collective_bytes: 1500000000
  multicast_bytes: 0
  logit_copies: 1
  gathers_context: false
  loads_vision: true
  pads_layer_groups: true
batching:
  max_batch_tokens: 8192
  max_sequences: 2048
  large_card_factor: 1
  prefill_first: false
  reserves_output: true
  spare_layers: first
fused_weights:
  fp8: 8.0
  int8: 8.0
  int4: 7.5
  w8a8: 7.5
gpu:
  weight_efficiency: 0.823
  kv_efficiency: 0.825
  matmul_efficiency: 0.897
  matmul_8bit_efficiency: 0.895
  attention_efficiency: 0.615
  power_limit_s: 0.293
  roofline_sharpness: 2.81
  tile_tokens: 75.4
  query_tile_heads: 46.0
  activation_passes: 2.39
  layer_overhead_s: 3.91e-05
  launch_s: 3.14e-05
  prefill_launch_s: 0.000395
  step_overhead_s: 0.000458
  sequence_overhead_s: 5.63e-06
  queue_steps: 3.21
  link_efficiency: 0.8
  all_reduce_efficiency: 0.688
  all_reduce_overhead_s: 9.33e-06
  pcie_contention: 0.335
  older_card_slowdown: 1.51
  host_copy_s: 0.0409
  routing_exponent: 0.949
  expert_slowdown: 1.21
  unpacking_slowdown: 1.12
  block_fp8_slowdown: 1.4
  fallback_attention_slowdown: 2.42
  latent_decode_slowdown: 4.5
  linear_attention_passes: 45.2
  fp8_weight_efficiency: 0.0
  fp8_matmul_efficiency: 0.0
  int8_weight_efficiency: 0.0
  int8_matmul_efficiency: 0.0
  int4_weight_efficiency: 0.0
  int4_matmul_efficiency: 0.0
  w8a8_weight_efficiency: 0.0
  w8a8_matmul_efficiency: 0.0
gpu_evidence:
  provenance: GPU speeds are fitted to 1,205 measurements of trtllm and 1,010 of other engines, from
    published benchmarks.
  cards:
  - A100-SXM-40GB
  - A100-SXM-80GB
  - H100-SXM
  - H200
  - L40S
  related_cards:
  - A100-PCIe-80GB
  - MI300X
  - RTX-3090
  - RTX-PRO-6000-Server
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
