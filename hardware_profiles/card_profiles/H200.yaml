aliases: [H200 SXM, H200 141GB, H200-SXM-141GB]
memory: 139.81 GiB
bandwidth: 4800 GB/s
tflops: {fp16: 989, bf16: 989, fp8: 1979, int8: 1979}
compute_capability: 9.0
pcie_generation: 5
rated_power: 700 W
nvlink: 450 GB/s
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
