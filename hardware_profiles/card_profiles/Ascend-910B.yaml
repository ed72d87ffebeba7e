aliases: [910B, 910B3, Ascend 910B3, Ascend 910B 64GB]
device: npu
memory: 60.96 GiB
bandwidth: 1600 GB/s
tflops: {fp16: 313, bf16: 313, int8: 626}
pcie_generation: 4
rated_power: 400 W
nvlink: 196 GB/s  # HCCS
unverified: [bandwidth, fp16, bf16, int8, pcie_generation, nvlink]
source: >-
  Rates are Huawei's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
