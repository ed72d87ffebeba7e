aliases: [A100-SXM4-80GB, A100 80GB SXM, A100 80GB SXM4]
memory: 79.15 GiB
bandwidth: 2039 GB/s
tflops: {fp16: 312, bf16: 312, int8: 624}
compute_capability: 8.0
pcie_generation: 4
rated_power: 400 W
nvlink: 300 GB/s
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
