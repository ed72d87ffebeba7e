aliases: [3060, RTX 3060 12GB]
memory: 11.65 GiB
smaller_boards: true  # of 8 GB, with two thirds of the bandwidth
bandwidth: 360 GB/s
tflops: {fp16: 25.4, bf16: 25.4, int8: 101.7}
compute_capability: 8.6
pcie_generation: 4
pcie_p2p: false
rated_power: 170 W
unverified: [fp16, bf16, int8]
source: >-
  Bandwidth is NVIDIA's figure, at second hand. Rates are the RTX 3090's, scaled to 3,584 cores
  at 1,777 MHz. Memory is the least that real cards gave torch in public reports.
