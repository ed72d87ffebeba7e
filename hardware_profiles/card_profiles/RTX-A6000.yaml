aliases: [A6000]
memory: 47.54 GiB
bandwidth: 768 GB/s
tflops: {fp16: 154.8, bf16: 154.8, int8: 309.7}
compute_capability: 8.6
pcie_generation: 4
rated_power: 300 W
nvlink: 56.25 GB/s
nvlink_pairs_only: true
unverified: [nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
