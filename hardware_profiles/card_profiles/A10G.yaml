aliases: [A10G 24GB]
memory: 21.99 GiB
bandwidth: 600 GB/s
tflops: {fp16: 70, bf16: 70, int8: 140}
compute_capability: 8.6
pcie_generation: 4
rated_power: 300 W
unverified: [nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
