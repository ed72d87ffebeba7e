aliases: [H20 96GB]
memory: 94.45 GiB
bandwidth: 4000 GB/s
tflops: {fp16: 148, bf16: 148, fp8: 296, int8: 296}
compute_capability: 9.0
pcie_generation: 5
rated_power: 500 W
nvlink: 450 GB/s
unverified: [memory]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the H100-SXM's
  share of its total, less 0.5%.
