# One of the board's two GPUs, which is what the driver lists.
memory: 11.17 GiB
bandwidth: 240 GB/s
tflops: {fp32: 4.11}
compute_capability: 3.7
pcie_generation: 3
rated_power: 150 W
unverified: [fp32]
source: >-
  Bandwidth is NVIDIA's figure, at second hand, and the rate is that of 2,496 cores at 824 MHz.
  Memory is what nvidia-smi gave in a public report.
