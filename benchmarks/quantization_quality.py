"""Measures how much each format raises a model's perplexity, through the real decoder.

The text is Python's own language reference, so nothing but the model is fetched.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

from mixfleet.executor.checkpoints import fetch_checkpoint
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats
from mixfleet.planner.scheduling.kv_pages import pages_for

WINDOW_TOKENS = 512
DECODE_STEPS = 12
CPU = torch.device("cpu")
FORMATS = "fp32/int8 fp32/fp8 int8/fp32 int8/int8 int8/fp8 w8a8/fp32 w8a8/int8 fp8/fp32 int4/fp32"


def windows(folder: Path, count: int) -> list[list[int]]:
    """Spread evenly over the text."""
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    firsts = np.linspace(0, len(tokens) - WINDOW_TOKENS, count).astype(int)
    return [tokens[first : first + WINDOW_TOKENS] for first in firsts]


def build(folder: Path, model: Architecture, formats: Formats) -> Decoder:
    (whole,), layers = split_stage(model, [1]), (0, len(model.layers))
    loader = WeightLoader(Checkpoint(folder), model, whole, torch.float32, CPU, formats.weights)
    return load_decoder(loader, layers, formats, CacheSize(pages_for(WINDOW_TOKENS)))


def step(decoder: Decoder, tokens: list[int], start: int = 0) -> torch.Tensor:
    count, pages = np.array([len(tokens)]), np.arange(WINDOW_TOKENS // PAGE_TOKENS)
    batch = ForwardBatch(
        tokens=np.array(tokens),
        pages=pages,
        starts=np.array([start]),
        counts=count,
        outputs=count,
        page_counts=np.array([len(pages)]),
        prompt_lengths=count + start,
    )
    return decoder.logits(decoder.forward(decoder.embed(batch), batch), batch)


@torch.inference_mode()
def measure(decoder: Decoder, texts: list[list[int]]) -> tuple[np.ndarray, np.ndarray, float]:
    """Each window's mean loss, each position's best token, and the fastest decode step."""
    losses, best, steps_s = [], [], []
    for tokens in texts:
        logits = step(decoder, tokens[:-1])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).item())
        best.append(logits.argmax(1).numpy())
    for _ in range(DECODE_STEPS):
        began_s = time.thread_time()
        step(decoder, texts[-1][128:129], start=128)
        steps_s.append(time.thread_time() - began_s)
    return np.array(losses), np.array(best), min(steps_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW_TOKENS} tokens")
    parser.add_argument("--formats", nargs="+", default=FORMATS.split(), metavar="WEIGHTS/KV")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = load_model(options.model)
    folder = fetch_checkpoint(model)
    texts = windows(folder, options.windows)

    print("| Weights | KV | Perplexity | Change | Top-1 agreement | Decode step |")
    print("|---|---|---|---|---|---|")
    reference = None
    for weights, kv in (pair.split("/") for pair in ["fp32/fp32", *options.formats]):
        formats = Formats(dtype="fp32", weights=weights, kv=kv)
        losses, best, step_s = measure(build(folder, model.architecture, formats), texts)
        reference = reference or (losses, best)
        rises = losses - reference[0]
        error = rises.std(ddof=1) / math.sqrt(len(rises))
        print(
            f"| {weights} | {kv} | {math.exp(losses.mean()):.2f} "
            f"| {math.expm1(rises.mean()):+.2%} ± {error:.2%} "
            f"| {(best == reference[1]).mean():.1%} | {step_s * 1e3:.0f} ms |",
            flush=True,
        )


if __name__ == "__main__":
    main()
