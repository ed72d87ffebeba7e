"""How a decode step of a sparse model grows with its context, on one core.

    python benchmarks/sparse_context.py

It runs two layers with GLM-5's attention and random weights, on contexts that take turns. The same
layers without an indexer are the comparison. Exits 1 if sparse attention grows by over a fifth.
"""

import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

import numpy as np
import torch
from servers import spread

from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.layers.attention import LightningIndexer
from mixfleet.executor.tools.doctor.models import ModelShape, whole_decoder
from mixfleet.planner.plan.placement import Formats
from mixfleet.planner.scheduling.kv_pages import pages_for

CONTEXTS, ROUNDS, MOST_GROWTH = (4096, 40_960), 15, 1.2
ATTENTION = {
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
}
# The rest is small, so that reading weights does not hide attention.
REST = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2}


def decoder_of(family: str) -> Decoder:
    config = {"model_type": family, "first_k_dense_replace": 2, **ATTENTION, **REST}
    formats = Formats(dtype="fp32", weights="fp32", kv="fp32")
    size, model = CacheSize(pages_for(max(CONTEXTS))), ModelShape(family, config).architecture
    decoder = whole_decoder(model, formats, size, torch.device("cpu"))
    for part in decoder.cache.parts.values():
        part.vectors.normal_(generator=torch.Generator().manual_seed(0))
    return decoder


class IndexerClock:
    """Adds up the time spent in indexers."""

    def __init__(self) -> None:
        self.total_s = 0.0
        run: Callable[..., torch.Tensor] = LightningIndexer.__call__

        def timed(*arguments: object) -> torch.Tensor:
            start_s, picks = perf_counter(), run(*arguments)
            self.total_s += perf_counter() - start_s
            return picks

        LightningIndexer.__call__ = timed


@torch.inference_mode()
def main() -> int:
    torch.set_num_threads(1)
    decoders = {"sparse": decoder_of("glm_moe_dsa"), "dense": decoder_of("glm4_moe_lite")}
    clock, laps = IndexerClock(), {}
    for _ in range(ROUNDS):
        for name, decoder in decoders.items():
            for context in CONTEXTS:
                one = np.ones(1, np.int64)
                batch = ForwardBatch.on_own_pages(one * context - 1, one, pages_for(context), one)
                clock.total_s, start_s = 0.0, perf_counter()
                decoder.forward(decoder.embed(batch), batch)
                step_s = perf_counter() - start_s
                parts = {f"{name}, whole step": step_s}
                if name == "sparse":
                    parts |= {"indexers": clock.total_s, "the rest": step_s - clock.total_s}
                for part, lap_s in parts.items():
                    laps.setdefault(part, {}).setdefault(context, []).append(lap_s)
    growth = {}
    for part, by_context in laps.items():
        short, long = by_context.values()
        growth[part] = [b / a for a, b in zip(short, long, strict=True)]
        medians = ", ".join(f"{1000 * median(each):.1f} ms" for each in (short, long))
        print(f"{part}: {medians}, {spread(growth[part])}")
    return int(median(growth["the rest"]) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
