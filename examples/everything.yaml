# Every key of a fleet file. Only `hosts` and each host's `cards` are required.
format: 1
name: everything

defaults:                          # flags of `mixfleet plan`; a flag on the command line wins
  model: Qwen/Qwen3-32B
  input_tokens: 1105
  output_tokens: 265
  max_context: 8192
  engine: native
  max_weight_share: 0.95
  # trace: requests.csv            # in place of the two lengths
  # arrivals: poisson              # in place of the trace's time stamps
  # turns: 8                       # sessions, whose every turn resends those before
  # think_time: 30 s
  # prefix_hit_rate: 0.3           # one prefix, common to all
  # ttft: 5 s
  # tpot: 50 ms                    # by default auto; none for batch jobs
  # percentile: 99
  # objective: cost
  # rate: 4
  # weights: [bf16, fp8]
  # kv: [bf16, fp8]
  # speculate: ngram
  # acceptance: 0.6
  # disaggregate: auto
  # advise: true

network: {bandwidth: 10 Gbit/s, latency: 0.2 ms}   # each host's NIC; latency is one way

card_types:                        # beside the built-in ones, which `mixfleet cards` lists
  my-npu:
    name: My NPU                   # as plans show it; by default the key
    device: npu                    # a torch device type, or rocm
    memory: 64 GiB
    bandwidth: 1.6 TB/s
    tflops: {bf16: 300, fp16: 300, int8: 600}
    pcie_generation: 4
    pcie_lanes: 16
    pcie_p2p: true                 # false if its driver allows no peer-to-peer access over PCIe
    rated_power: 400 W
    nvlink: 100 GB/s               # its own card-to-card link, each way
    nvlink_pairs_only: true
    source: A made-up part.
    # compute_capability: 8.0      # for NVIDIA cards

hosts:
  - name: a100                     # its cards are a100/0 to a100/3
    cards: 4x A100-SXM-40GB
    link: nvlink
    address: gpu01.example.com
    interface: eth1
    kv_offload: 200 GiB            # of its own memory, for cached prefixes

  - name: bridged
    cards: 4x A100-PCIe-40GB
    link: pcie4
    topology:                      # groups with a better link
      - {cards: [0, 1], link: nvlink}
      - {cards: [2, 3], link: nvlink}

  - name: npu
    cards: {type: my-npu, count: 2, price: 1.10}   # a card's price for an hour
    link: {bandwidth: 56 GB/s, latency: 10 us, kind: custom, p2p: true}

  - name: old
    count: 2                       # hosts old-0 and old-1
    zone: lab
    nic: 1 Gbit/s
    cards: [RTX 3090, {type: RTX 4090, memory: 48 GiB, reserved: 2 GiB, price: 0.35}]

  - name: probed
    cards:
      - type: L40S
        power_limit: 300 W         # as set with nvidia-smi -pl
        uuid: GPU-00000000-0000-0000-0000-000000000000
        measured: {memory: 44.4 GiB, bandwidth: 850 GB/s, tflops: {bf16: 340}}
        # and under measured, native: the engine's speed constants, which `mixfleet probe` writes
      # - {type: A100-SXM-40GB, mig: true, memory: 19.5 GiB}

  - name: laptop
    cards: [{type: cpu, memory: 2 GiB, threads: 2, cores: [0, 1]}]   # also instructions: avx2

links:                             # one budget each way for all traffic between two zones
  - {between: [default, lab], bandwidth: 1 Gbit/s, latency: 5 ms}

pin:                               # these replicas exactly; the solver places the other cards
  - role: both                     # or prefill, decode
    weights: bf16
    kv: bf16
    limits: {max_sequences: 32}    # also max_batch_tokens, max_context, kv_tokens, microbatches
    # speculation: {draft: ngram, tokens: 3, acceptance: 0.6}
    stages:
      - {cards: [a100/0, a100/1], layers: 48}      # layers may be left to the solver
      - {cards: [old-0/1], layers: 16}

# current:                         # what runs today, written as pins are
#   - stages: [{cards: [a100/0, a100/1, a100/2, a100/3]}]
# models:                          # several models, each with any key of defaults
#   - {name: chat, model: Qwen/Qwen3-32B, rate: 4}     # a pin then says `model: chat`
