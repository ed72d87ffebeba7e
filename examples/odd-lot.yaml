# Seven cards of five kinds. No host holds a 70B model at 16 bits; together they do.
# Benchmark: Llama-3.1-70B, 1,024 tokens in, 256 out, with --tpot none.
name: odd-lot
defaults: {model: meta-llama/Llama-3.1-70B, input_tokens: 1024, output_tokens: 256}
network: {bandwidth: 2.5 Gbit/s, latency: 0.3 ms}
hosts:
  - {name: rack, cards: [L40S, A100-PCIe-40GB], link: pcie4}
  - name: tower
    link: pcie3
    cards: [RTX 4090, {type: RTX 3090, reserved: 2 GiB}, RTX 3090]
  - {name: spare, cards: 2x A10, link: pcie4, nic: 1 Gbit/s}
