"""Predicted against measured: single kernels and layers on real GPUs.

    python benchmarks/kernel_accuracy.py DATA_FOLDER

DATA_FOLDER holds measured/kernels/ and models/. The predictions use the `vllm` profile. The priors
of several of its constants were read from these same tables, so this is not an independent test.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.links import DEFAULT_NETWORK, default_link_name, link_profile
from mixfleet.planner.cost.kernels import AttentionCost, MatmulCost, generation_slowdown
from mixfleet.planner.cost.stage import StageCost, all_reduce_s
from mixfleet.planner.cost.work import LATENT_EXPANSION_PASSES, AttentionWork, Matmuls, StepSize
from mixfleet.planner.models.formats import BYTES_PER_VALUE
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats

# Its constants without its choice of kernels, since the tables time kernels that it passes over.
VLLM = replace(load_engine("vllm"), server="none")
KERNELS = {  # by the tables' names: the weights' format, the arithmetic's, and block scales
    "bfloat16": ("bf16", None, False),
    "fp8": ("fp8", "fp8", False),
    "fp8_block": ("fp8", "fp8", True),
    "sq": ("w8a8", "int8", False),
    "int8_wo": ("int8", None, False),
    "int4_wo": ("int4", None, False),
    "w4a16_mxfp4": ("int4", None, False),
}
# Below this, timings taken without CUDA graphs show the host's launches, and not the kernel.
LAUNCH_BOUND_MS = 1.5
L2_CACHE_BYTES = 96e6  # of the L40S, from which a benchmark reads small weights
BRIDGED_CARDS = {"A100-80GB": "A100-PCIe-80GB", "H100": "H100-PCIe"}
HELIX_LAYER_MS = {"L4": {250: 12, 750: 27, 2000: 72}, "T4": {250: 18, 750: 48, 2000: 128}}

card_named = cache(card_type)


def rows_of(data, table):
    with (data / "measured/kernels" / f"{table}.csv").open(newline="") as file:
        return [
            {key: int(cell) if cell.isdigit() else cell for key, cell in row.items()}
            | {"latency_ms": float(row["latency_ms"])}
            for row in csv.DictReader(file)
        ]


def starting_s(card, kernels):
    """The part of a layer's overhead that falls to so many of its ten kernels."""
    return VLLM.gpu.layer_overhead_s * generation_slowdown(VLLM.gpu, card) * kernels / 10


def matrices(kernel, parameters, routed_share=1.0):
    weights, arithmetic, block_scaled = KERNELS[kernel]
    stored_bytes = parameters * BYTES_PER_VALUE[weights]
    return Matmuls(weights, parameters, stored_bytes, routed_share, arithmetic, block_scaled)


def quantized_matmuls(data):
    for row in rows_of(data, "gemm_quantized"):
        if row["engine"].startswith("vllm") and row["latency_ms"] < LAUNCH_BOUND_MS:
            continue
        card, group = card_named(row["card"]), matrices(row["gemm_dtype"], row["n"] * row["k"])
        seconds = MatmulCost([group], VLLM, card, "bf16").seconds(row["m"]) + starting_s(card, 1)
        yield f"Matmul, {row['gemm_dtype']}, {row['engine']}", row, seconds


def experts(data):
    for row in rows_of(data, "experts"):
        card, tokens, hidden = card_named(row["card"]), row["num_tokens"], row["hidden_size"]
        width, count = row["inter_size"] / row["moe_tp_size"], row["num_experts"]
        group = matrices(row["moe_dtype"], 3 * hidden * width * count, row["topk"] / count)
        if (
            card.name == "L40S"
            and group.stored_bytes * group.touched_share(tokens) < L2_CACHE_BYTES
        ):
            continue
        moved_bytes = tokens * row["topk"] * (3 * width + hidden) * 2 * VLLM.gpu.activation_passes
        seconds = MatmulCost([group], VLLM, card, "bf16").seconds(tokens) + starting_s(card, 5)
        yield f"Experts, {row['engine']}", row, seconds + moved_bytes / card.bandwidth_bytes_s


def latent_attention(data):
    for row in rows_of(data, "latent_attention"):
        heads, requests = row["num_heads"], row["batch_size"]
        work = AttentionWork(  # DeepSeek V3's
            bytes_per_key=2 * (512 + 64),
            decode_flops_per_pair=2 * heads * (2 * 512 + 64),
            prefill_flops_per_pair=2 * heads * (2 * 128 + 64),
            queries_per_key=heads,
            copied_values=LATENT_EXPANSION_PASSES * heads * (2 * 128 + 64),
            latent=True,
        )
        if row["op_name"] == "context_mla":
            tokens = requests * row["isl"]
            name, step = "prefill", StepSize(0, 0, tokens, tokens * (row["isl"] + 1) / 2, 0)
        else:  # that release split a context at most four ways, which starves a small batch
            name = "decode, 16 requests or more" if requests >= 16 else "decode, fewer"
            step = StepSize(requests, requests * row["step"], 0, 0, 0)
        if row["latency_ms"] >= LAUNCH_BOUND_MS:
            card = card_named(row["card"])
            expansion = MatmulCost([matrices("bfloat16", 512 * heads * 256)], VLLM, card, "bf16")
            seconds = AttentionCost(work, VLLM.gpu, card, "bf16").seconds(step)
            yield f"Latent {name}", row, seconds + expansion.seconds(step.prefill_tokens)


def linear_attention(data):
    for row in rows_of(data, "linear_attention"):
        if row["kernel_source"] == "fused_recurrent_gated_delta_rule":
            card, values = card_named(row["card"]), row["head_k_dim"] * row["head_v_dim"]
            values *= row["num_v_heads"]
            work = AttentionWork(state_bytes=4 * values, flops_per_token=6 * values)
            if card.name == "L40S" and row["batch_size"] * work.state_bytes < L2_CACHE_BYTES:
                continue
            step = StepSize(row["batch_size"], 0, 0, 0, 0)
            seconds = AttentionCost(work, VLLM.gpu, card, "bf16").seconds(step)
            yield "Linear decode", row, seconds + starting_s(card, 1)


def all_reduces(data):
    """Those of a MiB or more, inside one host."""
    for row in rows_of(data, "all_reduce"):
        ranks, system = row["num_gpus"], row["system"]
        if row["bytes"] < 2**20 or row["impl"] == "vllm_eager" or system == "dgx":
            continue
        cards = [card_named(BRIDGED_CARDS.get(row["card"], row["card"]))] * ranks
        pcie = link_profile(default_link_name(cards), cards)
        if system == "pcie":
            name, link = "PCIe with p2p", replace(pcie, p2p=True)
        elif system == "pairwise_nvlink" and ranks > 2:
            name, link = "bridged pairs", replace(pcie, nvlink_islands=ranks // 2)
        else:
            name, link = "NVLink", link_profile("nvlink", cards)
        message_s, byte_s = all_reduce_s(VLLM.gpu, link, cards)
        yield f"All-reduce, {name}", row, message_s + byte_s * row["bytes"]


def print_kernels(data):
    ratios = defaultdict(list)
    for table in (quantized_matmuls, experts, latent_attention, linear_attention, all_reduces):
        for name, row, seconds in table(data):
            ratios[name].append(1e3 * seconds / row["latency_ms"])
    print(f"{'Kernel':40}{'timings':>8}{'predicted / measured':>22}{'median / p90 error':>20}")
    for name, own in ratios.items():
        median, p90 = 100 * np.percentile(abs(np.array(own) - 1), [50, 90])
        print(f"{name:40}{len(own):>8}{np.median(own):>22.2f}{f'{median:.0f} / {p90:.0f}%':>20}")


def print_layer(data, model, card, engine, measured_ms, step_of):
    architecture = load_model(str(data / "models" / model)).architecture
    formats, shards = (
        Formats(dtype="fp16", weights="fp16", kv="fp16"),
        split_stage(architecture, [1]),
    )
    cost = StageCost(architecture, engine, [card_type(card)], shards, formats, DEFAULT_NETWORK)
    print(f"\nOne layer of {model.partition('--')[2]} on the {card}")
    for tokens, theirs_ms in measured_ms.items():
        ours_ms = 1e3 * cost.layer_s(0, step_of(tokens))
        times = f"predicted {ours_ms:.3g} ms, measured {theirs_ms:.3g}"
        print(f"{tokens:5} tokens: {times} ({ours_ms / theirs_ms - 1:+.0%})")


def print_layers(data):
    times = {"layernorm": 2, "qkv_proj": 1, "rotary_emb": 1, "o_proj": 1}
    times |= {"gate_up_proj": 1, "act_fn": 1, "down_proj": 1}
    measured_ms = dict.fromkeys((1, 16, 64, 256, 2048), 0.0)
    for row in rows_of(data, "ops_rtx4090"):
        if row["tokens"] in measured_ms:
            measured_ms[row["tokens"]] += row["latency_ms"] * times.get(row["layer"], 0)

    def without_attention(tokens):
        return StepSize(tokens, 0, 0, 0, tokens)

    def prompt(tokens):
        return StepSize(0, 0, tokens, tokens * (tokens + 1) / 2, 1)

    small, large = "meta-llama--Meta-Llama-3.1-8B", "meta-llama--Llama-2-70b-hf"
    print_layer(data, small, "RTX-4090", VLLM, measured_ms, without_attention)
    for card, helix_ms in HELIX_LAYER_MS.items():
        print_layer(data, large, card, load_engine("vllm-2024"), helix_ms, prompt)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    data = parser.parse_args().data
    print_kernels(data)
    print_layers(data)


if __name__ == "__main__":
    main()
