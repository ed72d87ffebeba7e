aliases: [4060 Ti, RTX 4060 Ti 16GB]
memory: 15.57 GiB
smaller_boards: true  # of 8 GB
bandwidth: 288 GB/s
tflops: {fp16: 44.1, bf16: 44.1, fp8: 88.3, int8: 176.5}
compute_capability: 8.9
pcie_generation: 4
pcie_p2p: false
rated_power: 165 W
unverified: [memory, fp16, bf16, fp8, int8]
source: >-
  Bandwidth is NVIDIA's figure, at second hand. Rates are the RTX 4090's, scaled to 4,352 cores
  at 2,535 MHz. Memory is from one public report.
