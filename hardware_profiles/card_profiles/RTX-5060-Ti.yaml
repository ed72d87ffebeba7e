aliases: [5060 Ti, RTX 5060 Ti 16GB]
memory: 15.4 GiB
smaller_boards: true  # of 8 GB
bandwidth: 448 GB/s
tflops: {fp16: 47.4, bf16: 47.4, fp8: 94.8, fp4: 379.2, int8: 189.6}
compute_capability: 12.0
pcie_generation: 5
pcie_p2p: false
rated_power: 180 W
unverified: [memory, fp16, bf16, fp8, int8]
source: >-
  Bandwidth is NVIDIA's figure, at second hand. Rates are the RTX 5090's, scaled to 4,608 cores
  at 2,572 MHz. Memory is an estimate.
