aliases: [H100-PCIe-80GB, H100 80GB PCIe]
memory: 78.71 GiB
bandwidth: 2000 GB/s
tflops: {fp16: 756, bf16: 756, fp8: 1513, int8: 1513}
compute_capability: 9.0
pcie_generation: 5
rated_power: 350 W
nvlink: 300 GB/s
nvlink_pairs_only: true
unverified: [memory, nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the H100-SXM's,
  less 0.5%.
