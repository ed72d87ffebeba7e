aliases: [RTX 6000 Ada Generation, 6000 Ada]
memory: 44.43 GiB  # some report 3 GiB more
bandwidth: 960 GB/s
tflops: {fp16: 364.2, bf16: 364.2, fp8: 728.5, int8: 728.5}
compute_capability: 8.9
pcie_generation: 4
rated_power: 300 W
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
