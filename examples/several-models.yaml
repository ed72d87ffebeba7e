# Three models on sixteen cards, and the deployment that they have today.
defaults: {engine: vllm}
network: {bandwidth: 25 Gbit/s, latency: 0.2 ms}
hosts:
  - {name: a100, cards: [{type: A100-PCIe-40GB, count: 4, price: 1.3}], link: pcie4}
  - {name: l40s, count: 2, cards: [{type: L40S, count: 4, price: 1.0}], link: pcie4}
  - {name: a10, count: 2, cards: [{type: A10, count: 2, price: 0.5}], link: pcie4}
models:
  - {name: chat, model: Qwen/Qwen3-32B, rate: 6, ttft: 3s}
  - {name: summaries, model: Qwen/Qwen3-14B, rate: 2, input_tokens: 4000, output_tokens: 200, ttft: 10s}
  - {name: classify, model: Qwen/Qwen3-8B, rate: 10, input_tokens: 400, output_tokens: 1, ttft: 500ms}
current:
  - {model: chat, stages: [{cards: [l40s-0/0, l40s-0/1]}]}
  - {model: chat, stages: [{cards: [l40s-0/2, l40s-0/3]}]}
  - {model: chat, stages: [{cards: [l40s-1/0, l40s-1/1]}]}
  - {model: chat, stages: [{cards: [l40s-1/2, l40s-1/3]}]}
  - {model: summaries, stages: [{cards: [a100/0, a100/1]}]}
  - {model: summaries, stages: [{cards: [a100/2, a100/3]}]}
  - {model: classify, stages: [{cards: [a10-0/0]}]}
  - {model: classify, stages: [{cards: [a10-0/1]}]}
  - {model: classify, stages: [{cards: [a10-1/0]}]}
  - {model: classify, stages: [{cards: [a10-1/1]}]}
