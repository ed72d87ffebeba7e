aliases: [T1000 4GB]
memory: 3.8 GiB  # there is also an 8 GB board
bandwidth: 160 GB/s
tflops: {fp32: 2.5, fp16: 5}  # it has no tensor cores
compute_capability: 7.5
pcie_generation: 3
rated_power: 50 W
unverified: [memory, bandwidth, fp32, fp16, pcie_generation]
source: Recalled from NVIDIA's datasheet, and checked against no source. Memory is an estimate.
