aliases: [4090]
memory: 23.53 GiB
bandwidth: 1008 GB/s
tflops: {fp16: 165.2, bf16: 165.2, fp8: 330.3, int8: 660.6}
compute_capability: 8.9
pcie_generation: 4
pcie_p2p: false
rated_power: 450 W
unverified: [nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
