aliases: [V100 16GB PCIe]
memory: 15.7 GiB
bandwidth: 900 GB/s
tflops: {fp16: 112}
compute_capability: 7.0
pcie_generation: 3
rated_power: 250 W
unverified: [memory]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the
  V100-SXM-16GB's, less 0.5%.
