aliases: [A10 24GB]
memory: 21.99 GiB
bandwidth: 600 GB/s
tflops: {fp16: 125, bf16: 125, int8: 250}
compute_capability: 8.6
pcie_generation: 4
rated_power: 150 W
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
