aliases: [L40 48GB]
memory: 44.08 GiB
bandwidth: 864 GB/s
tflops: {fp16: 181, bf16: 181, fp8: 362, int8: 362}
compute_capability: 8.9
pcie_generation: 4
rated_power: 300 W
unverified: [memory, pcie_generation, nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the L40S's, less
  0.5%.
