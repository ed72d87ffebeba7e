aliases: [RTX PRO 6000 Blackwell Workstation Edition]
memory: 93.64 GiB
bandwidth: 1792 GB/s
tflops: {fp16: 503.8, bf16: 503.8, fp8: 1007.6, fp4: 2015.2, int8: 1007.6}
compute_capability: 12.0
pcie_generation: 5
rated_power: 600 W
unverified: [memory, nvlink]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the RTX-5090's
  share of its total, less 0.5%.
