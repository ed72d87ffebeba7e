aliases: [A100 80GB PCIe]
memory: 78.75 GiB
bandwidth: 1935 GB/s
tflops: {fp16: 312, bf16: 312, int8: 624}
compute_capability: 8.0
pcie_generation: 4
rated_power: 300 W
nvlink: 300 GB/s
nvlink_pairs_only: true
unverified: [memory]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the
  A100-SXM-80GB's, less 0.5%.
