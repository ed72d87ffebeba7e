aliases: [5090]
memory: 31.35 GiB
bandwidth: 1792 GB/s
tflops: {fp16: 209.5, bf16: 209.5, fp8: 419, fp4: 1676, int8: 838}
compute_capability: 12.0
pcie_generation: 5
pcie_p2p: false
rated_power: 575 W
unverified: [nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
