aliases: [L4 24GB]
memory: 22.05 GiB
bandwidth: 300 GB/s
tflops: {fp16: 121, bf16: 121, fp8: 242, int8: 242}
compute_capability: 8.9
pcie_generation: 4
rated_power: 72 W
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
