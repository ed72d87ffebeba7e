aliases: [B200 SXM, B200 180GB]
memory: 177.58 GiB
bandwidth: 7700 GB/s
tflops: {fp16: 2250, bf16: 2250, fp8: 4500, fp4: 9000, int8: 4500}
compute_capability: 10.0
pcie_generation: 5
rated_power: 1000 W
nvlink: 900 GB/s
unverified: [memory, pcie_generation]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the H200's share
  of its total, less 0.5%.
