aliases: [A40 48GB]
memory: 44.35 GiB
bandwidth: 696 GB/s
tflops: {fp16: 149.7, bf16: 149.7, int8: 299.3}
compute_capability: 8.6
pcie_generation: 4
rated_power: 300 W
nvlink: 56.25 GB/s
nvlink_pairs_only: true
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
