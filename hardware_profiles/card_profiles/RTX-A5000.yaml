aliases: [A5000]
memory: 23.41 GiB
bandwidth: 768 GB/s
tflops: {fp16: 111.1, bf16: 111.1, int8: 222.2}
compute_capability: 8.6
pcie_generation: 4
rated_power: 230 W
nvlink: 56.25 GB/s
nvlink_pairs_only: true
unverified: [memory, int8]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the RTX-4090's,
  less 0.5%.
