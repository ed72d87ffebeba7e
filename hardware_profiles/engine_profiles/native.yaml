format: 1
base: vllm
name: native
server: native
layout: free
memory:
  utilization: 0.92
  runtime_bytes: 300000000
  collective_bytes: 500000000
  multicast_bytes: 0
  link_bytes: 320000000
  logit_copies: 4
  gathers_context: true
  holds_graphs: true
  loads_vision: false
  pads_layer_groups: false
gpu_evidence:
  provenance: >-
    The native engine has never been measured on a GPU, so it borrows the speed model fitted to
    vLLM.
  borrowed: true
cpu:
  weight_efficiency: 0.95
  kv_efficiency: 0.665
  matmul_efficiency: 0.9
  matmul_8bit_efficiency: 0.5
  attention_efficiency: 0.49
  roofline_sharpness: 8.0
  layer_overhead_s: 4.99e-05
  step_overhead_s: 0.000885
  sequence_overhead_s: 6.49e-05
  link_efficiency: 0.8
  all_reduce_efficiency: 0.6
  pcie_contention: 0
  activation_passes: 2.27
  fp8_matmul_efficiency: 0.759
  fp8_weight_efficiency: 0.604
  int4_matmul_efficiency: 0.7
  int4_weight_efficiency: 0.318
  int8_matmul_efficiency: 0.837
  int8_weight_efficiency: 0.584
  tile_tokens: 1.0
  w8a8_matmul_efficiency: 2.57
  w8a8_weight_efficiency: 0.781
cpu_evidence:
  provenance: >-
    CPU speeds are rough, since CPUs differ severalfold. `mixfleet probe` measures yours.
