aliases: [P40 24GB]
memory: 22.3 GiB  # with ECC on
bandwidth: 346 GB/s
tflops: {fp32: 11.76, int8: 47}  # fp16 runs at a 64th of fp32, so it is left out
compute_capability: 6.1
pcie_generation: 3
rated_power: 250 W
unverified: [memory]
source: Rates are NVIDIA's datasheet figures, at second hand. Memory is an estimate.
