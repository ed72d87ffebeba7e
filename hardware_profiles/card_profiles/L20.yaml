aliases: [L20 48GB]
memory: 44.08 GiB
bandwidth: 864 GB/s
tflops: {fp16: 119.5, bf16: 119.5, fp8: 239, int8: 239}
compute_capability: 8.9
pcie_generation: 4
rated_power: 350 W
unverified: [memory, fp8, compute_capability]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the L40S's, less
  0.5%.
