aliases: [3090 Ti]
memory: 23.45 GiB
bandwidth: 1008 GB/s
tflops: {fp16: 79.8, bf16: 79.8, int8: 319.3}
compute_capability: 8.6
pcie_generation: 4
pcie_p2p: false
rated_power: 450 W
nvlink: 56.25 GB/s
nvlink_pairs_only: true
unverified: [memory, fp16, bf16, int8, nvlink]
source: >-
  Bandwidth is NVIDIA's figure, at second hand. Rates are the RTX 3090's, scaled to 10,752 cores
  at 1,860 MHz, and NVLink is that card's. Memory is derived: the RTX-3090's, less 0.5%.
