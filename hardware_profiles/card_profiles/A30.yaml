aliases: [A30 24GB]
memory: 23.45 GiB
bandwidth: 933 GB/s
tflops: {fp16: 165, bf16: 165, int8: 330}
compute_capability: 8.0
pcie_generation: 4
rated_power: 165 W
nvlink: 100 GB/s
nvlink_pairs_only: true
unverified: [memory]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the RTX-3090's,
  less 0.5%.
