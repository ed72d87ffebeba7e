aliases: [H100, H100 80GB, H100 80GB HBM3, H100 SXM5, H100-SXM-80GB, H100-SXM5-80GB, H100 80GB SXM]
memory: 79.11 GiB
bandwidth: 3350 GB/s
tflops: {fp16: 989, bf16: 989, fp8: 1979, int8: 1979}
compute_capability: 9.0
pcie_generation: 5
rated_power: 700 W
nvlink: 450 GB/s
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
