aliases: [MI300X OAM, MI300X VF, MI300X 192GB]
device: rocm
memory: 191.98 GiB
bandwidth: 5300 GB/s
tflops: {fp16: 1307, bf16: 1307, fp8: 2610, int8: 2600}
pcie_generation: 5
rated_power: 750 W
nvlink: 448 GB/s  # Infinity Fabric
unverified: [pcie_generation]
source: >-
  Rates are AMD's datasheet figures, at second hand. Memory is the least that real cards
  gave torch in public reports.
