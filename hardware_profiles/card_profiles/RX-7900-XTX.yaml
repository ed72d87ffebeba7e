aliases: [7900 XTX]
device: rocm
memory: 23.98 GiB
bandwidth: 960 GB/s
tflops: {fp16: 123, bf16: 123}
pcie_generation: 4
rated_power: 355 W
unverified: [bf16]
source: >-
  Bandwidth and the fp16 rate are AMD's figures, at second hand, and bf16 is taken to be as fast.
  Memory is the least that real cards gave torch in public reports.
