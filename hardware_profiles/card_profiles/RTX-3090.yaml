aliases: [3090]
memory: 23.57 GiB
bandwidth: 936 GB/s
tflops: {fp16: 71, bf16: 71, int8: 284}
compute_capability: 8.6
pcie_generation: 4
pcie_p2p: false
rated_power: 350 W
nvlink: 56.25 GB/s
nvlink_pairs_only: true
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
