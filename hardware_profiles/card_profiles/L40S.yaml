aliases: [L40S 48GB]
memory: 44.31 GiB
bandwidth: 864 GB/s
tflops: {fp16: 362, bf16: 362, fp8: 733, int8: 733}
compute_capability: 8.9
pcie_generation: 4
rated_power: 350 W
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
