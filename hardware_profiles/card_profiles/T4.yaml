aliases: [T4 16GB]
memory: 14.57 GiB  # some report 1 GiB more
bandwidth: 320 GB/s
tflops: {fp16: 65, int8: 130}
compute_capability: 7.5
pcie_generation: 3
rated_power: 70 W
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
