aliases: [H100-NVL-94GB]
memory: 92.48 GiB
bandwidth: 3900 GB/s
tflops: {fp16: 835.5, bf16: 835.5, fp8: 1671, int8: 1670.5}
compute_capability: 9.0
pcie_generation: 5
rated_power: 400 W
nvlink: 300 GB/s
nvlink_pairs_only: true
unverified: [memory, fp8, pcie_generation, nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the H100-SXM's
  share of its total, less 0.5%.
