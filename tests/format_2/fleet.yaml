name: two-models
defaults: {input_tokens: 400, output_tokens: 30, ttft: 2 s}
network: {bandwidth: 25 Gbit/s, latency: 0.2 ms}
hosts:
  - {name: big, cards: [{type: A10, count: 3, price: 1}]}
  - {name: small, cards: [{type: L4, count: 2, price: 0.5}]}
models:
  - {name: chat, model: Qwen/Qwen3-8B, rate: 5, survive: 1}
  - {name: titles, model: Qwen/Qwen3-1.7B, rate: 3, engine: vllm, weights: [bf16, fp8]}
pin:
  - {model: titles, stages: [{cards: [big/2]}]}
current:
  - {model: chat, stages: [{cards: [big/0]}], limits: {max_sequences: 64}}
  - {model: chat, stages: [{cards: [small/0]}]}
  - {model: titles, stages: [{cards: [small/1]}]}
