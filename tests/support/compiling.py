"""Compiles the kernels for an absent card: `python tests/support/compiling.py sm_80 sm_90`.

The product's own code makes the launches, at the shapes of real models, so these are the binaries
that a card would get. It prints a line of JSON for each. Triton's interpreter must be off.
"""

import json
import re
import subprocess
import sys
from argparse import ArgumentParser
from itertools import product
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from interpreter import TARGETS
from triton.backends.compiler import GPUTarget

from mixfleet.executor.model.backends.state_checks import (
    run_delta_rule,
    run_sparse_attention,
    run_streams,
)
from mixfleet.executor.model.backends.torch.attention import HeadNorm
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import ExpertSource, GatedMlp, Linear, Router
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.layers.streams import HyperConnection
from mixfleet.executor.model.quantization.formats import CODES, Floats, Quantized
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.models.architecture import (
    Experts,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Rope,
    Routing,
    Sinkhorn,
)
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.plan.placement import Formats

CPU = torch.device("cpu")
SHAPES = {
    "llama": GroupedAttention(32, 8, 128),
    "latent": LatentAttention(16, 512, 64, 128, 128),
    "small": GroupedAttention(9, 3, 64),
    "odd": GroupedAttention(7, 1, 96),
    "wide": GroupedAttention(8, 4, 256),
}
WEIGHTS = ("int8", "w8a8", "fp8", "int4", "fp8 blocks", "int4 reordered")


def attend(operations, dtype, name, kv, counts=(1, 100)):
    shape, counts = SHAPES[name], np.array(counts)
    formats = Formats(dtype=dtype, weights=dtype, kv=kv)
    kv_heads = (0, getattr(shape, "kv_heads", 1))
    cache = KvCache.allocate(shape.cache_spec(), [0], kv_heads, 256, formats, CPU)
    batch = ForwardBatch.on_own_pages(counts * 0, counts, 8, np.zeros(counts.sum(), np.int64))
    step = operations.attention(cache, [None], shape.heads).prepare(batch)
    parts, kv_heads, width = cache.vectors.shape[2:]
    qkv = torch.empty(counts.sum(), shape.heads + parts * kv_heads, width, dtype=cache.dtype)
    positions = torch.from_numpy(batch.positions)
    if parts == 1:
        rotation = Rotary(Rope(1e4, shape.rope_dim, True), cache.dtype, CPU).at(
            positions, positions
        )
        step.latent(0, qkv, rotation, HeadNorm(qkv[0, 0, : shape.kv_rank], 1e-6))
        return
    rotation = Rotary(Rope(1e4, width), cache.dtype, CPU).at(positions, positions)
    step.grouped(0, qkv, shape.heads, rotation, HeadNorm(qkv[0], 1e-6))


def attend_sparsely(operations, dtype, kv, pool):
    """At the shapes of DeepSeek V3.2, or with pools, of GLM-5.3-Flash."""
    indexer, formats = Indexer(2048, 64, 128, pool), Formats(dtype=dtype, weights=dtype, kv=kv)
    widths = 576 if pool == 1 else 512, indexer.head_dim
    specs = (CacheSpec(kv_heads=1, vectors=1, width=width) for width in widths)
    caches = (KvCache.allocate(spec, [0], (0, 1), 16, formats, CPU) for spec in specs)
    run_sparse_attention(operations, indexer, *caches, heads=16)


def recur(operations, dtype, rule):
    key_heads, least = (2, -5.0) if rule == "kda" else (1, None)
    shape = LinearAttention(2, 128, 128, 0, key_heads, rule, least_log_decay=least)
    cache = shape.cache_spec()
    recurrence, recent = (
        KvCache.allocate(
            CacheSpec(kv_heads=key_heads, vectors=1, width=values // key_heads),
            [0],
            (0, key_heads),
            1,
            Formats(dtype=held_as, weights=held_as, kv=held_as),
            CPU,
        )
        for values, held_as in ((cache.recurrence_values, "fp32"), (cache.recent_values, dtype))
    )
    run_delta_rule(operations, shape, recurrence, Ring(recent, 3, 3))


def mix_streams(operations, dtype):
    logits = torch.empty(24)
    connection = HyperConnection(
        torch.empty(24, 4 * 4096), logits, logits, Sinkhorn(20, 1e-6), 1e-5
    )
    run_streams(operations, torch.empty(1, 4, 4096, dtype=DTYPES[dtype]), connection)


def kernel(operations, dtype, weights, outputs=4096, inputs=4096):
    held_as, dtype = weights.split()[0], DTYPES[dtype]
    if held_as in DTYPES:
        return operations.kernel(Floats(torch.empty(outputs, inputs, dtype=dtype)), held_as, dtype)
    nibbles, block = held_as == "int4", 128 if "blocks" in weights else 1
    group = 128 if nibbles or block > 1 else inputs
    kind = torch.uint8 if nibbles else CODES.get(held_as, torch.int8)
    scales = torch.empty(outputs // block, inputs // group)
    matrix = Quantized(
        codes=torch.empty(outputs, inputs >> nibbles, dtype=kind),
        inputs=inputs,
        scales=scales.bfloat16() if nibbles else scales,
        zeros=scales.to(torch.int8) if nibbles else None,
        group=group,
        block=block,
        group_of=torch.zeros(inputs, dtype=torch.int16) if "reordered" in weights else None,
    )
    return operations.kernel(matrix, held_as, dtype)


def multiply(operations, dtype, weights, count):
    kernel(operations, dtype, weights)(torch.empty(count, 4096, dtype=DTYPES[dtype]))


def route(operations, dtype, weights, count):
    sides = [(1536, 2048), (2048, 768)]
    projections = [Linear((kernel(operations, dtype, weights, *side),)) for side in sides]
    experts = operations.experts(
        ExpertSource([768] * 4, lambda _: GatedMlp(*projections, operations.gate, 10.0)), 2048
    )
    rows = torch.empty(count, 2048, dtype=DTYPES[dtype])
    shape = Experts(256, 8, 768, routing=Routing("sigmoid", groups=8, active_groups=4))
    router = Router(shape, rows.new_empty(256, 2048), torch.empty(256))
    experts(rows, *operations.route(router)(rows))


def pass_over_rows(operations, dtype):
    rows = torch.empty(1, 4096, dtype=DTYPES[dtype])
    operations.add_norm(rows, rows, rows[0], 1e-5)
    operations.sample(rows.new_empty(1, 128256), [SamplingParams(seed=0)], np.zeros(1, np.int64))


def cases(dtype, everything):
    """By default every kernel, and the largest tiles of each."""
    if not everything:
        yield attend, dtype, "llama", "fp8", (1,)
        yield attend, dtype, "llama", dtype, (100,)
        yield attend, dtype, "latent", dtype, (1,)
        yield multiply, dtype, "int4", 1
        yield multiply, dtype, "w8a8", 129
        yield multiply, dtype, "fp8 blocks", 129
        yield route, dtype, "fp8", 1
        yield pass_over_rows, dtype
        yield attend_sparsely, dtype, "fp8", 4
        yield recur, dtype, "kda"
        yield mix_streams, dtype
        return
    for each in (dtype, "fp32"):
        yield from product([attend], [each], SHAPES, (each, "int8", "fp8"))
        yield from product([multiply], [each], WEIGHTS, (1, 32, 64, 129))
        yield from product([route], [each], (each, *WEIGHTS), (1, 100))
        yield pass_over_rows, each
        yield from product([attend_sparsely], [each], (each, "int8", "fp8"), (1, 4))
        yield from product([recur], [each], ("gated_delta", "kda"))
        yield mix_streams, each


def describe(compiled):
    with NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    return {
        "kernel": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "fp8_tensor_cores": bool(re.search(r"mma\S*(e4m3|f8f6f4)", compiled.asm["ptx"])),
    }


def main(names, everything):
    run, made = triton.JITFunction.run, {}

    def compile_only(self, *arguments, warmup, **named):
        compiled = run(self, *arguments, warmup=True, **named)
        if compiled.hash not in made:
            fits = made[compiled.hash] = compiled.metadata.shared <= TARGETS[name].shared_bytes
            facts = {"target": name, "case": str(case), "fits": fits, **describe(compiled)}
            print(json.dumps(facts), flush=True)

    triton.JITFunction.run = compile_only
    # These are cuBLAS's. A CPU lacks this form of the first, and is very slow at the second.
    torch._scaled_mm = lambda *arguments, **named: None
    torch.mm = lambda rows, weights: rows.new_empty(len(rows), weights.shape[1])
    for name in names:
        target = TARGETS[name]
        triton.runtime.driver.set_active(driver_for(*target.capability))
        for launch, *case in cases("bf16" if target.tensor_cores else "fp16", everything):
            launch(CudaOperations(target), *case)
    return 0 if all(made.values()) else "Some kernels need more shared memory than the card has."


def driver_for(major, minor):
    return SimpleNamespace(
        get_current_device=lambda: (major, minor),
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
    )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every shape, format and size of tile")
    options = parser.parse_args()
    sys.exit(main(options.targets, options.all))
