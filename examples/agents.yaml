# Agents that resend their whole history in every turn, on a host with memory to spare.
defaults:
  model: Qwen/Qwen3-8B
  turns: 8
  think_time: 20 s
  input_tokens: 800    # new in each turn
  output_tokens: 100
  ttft: 5 s
  tpot: 100 ms
hosts:
  - {name: a10, cards: 4x A10, link: pcie4, kv_offload: 200 GiB}
