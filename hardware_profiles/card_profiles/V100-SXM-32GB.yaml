aliases: [V100-SXM2-32GB, V100 32GB SXM2]
memory: 31.74 GiB
bandwidth: 900 GB/s
tflops: {fp16: 125}
compute_capability: 7.0
pcie_generation: 3
rated_power: 300 W
nvlink: 150 GB/s
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
