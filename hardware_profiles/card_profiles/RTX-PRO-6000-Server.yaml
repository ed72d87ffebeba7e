aliases: [RTX PRO 6000 Blackwell Server Edition]
memory: 93.64 GiB
bandwidth: 1597 GB/s
tflops: {fp16: 467.8, bf16: 467.8, fp8: 935.6, fp4: 1871.2, int8: 935.6}
compute_capability: 12.0
pcie_generation: 5
rated_power: 600 W
unverified: [memory]
source: >-
  Rates are NVIDIA's datasheet figures, at second hand. Memory is derived: the RTX-5090's
  share of its total, less 0.5%.
