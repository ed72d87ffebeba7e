aliases: [A100-SXM4-40GB, A100 40GB SXM, A100 40GB SXM4]
memory: 39.56 GiB
bandwidth: 1555 GB/s
tflops: {fp16: 312, bf16: 312, int8: 624}
compute_capability: 8.0
pcie_generation: 4
rated_power: 400 W
nvlink: 300 GB/s
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
