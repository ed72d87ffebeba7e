# The single cluster of the Helix paper (ASPLOS 2025): one card a host, 1 GB/s links.
# Benchmark: Llama-2-70B, 750 tokens in, 240 out, with --tpot none.
name: helix-24
defaults: {model: meta-llama/Llama-2-70b-hf, input_tokens: 750, output_tokens: 240}
network: {bandwidth: 1 GB/s, latency: 1 ms}
hosts:
  - {name: a100, count: 4, cards: A100-SXM-40GB}
  - {name: l4, count: 8, cards: L4}
  - {name: t4, count: 12, cards: T4}
