aliases: [RTX 4000 SFF Ada Generation]
memory: 19.54 GiB
bandwidth: 280 GB/s
tflops: {fp16: 76.7, bf16: 76.7, fp8: 153.4, int8: 153.4}
compute_capability: 8.9
pcie_generation: 4
rated_power: 70 W
unverified: [fp16, bf16, fp8, int8]
source: >-
  Bandwidth is NVIDIA's figure, at second hand, and the rates are recalled from its datasheet.
  Memory is nvidia-smi's total less its reserve, in a public report.
