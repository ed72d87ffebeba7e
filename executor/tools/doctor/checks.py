"""Checks that a card computes what it should: each kernel, and then whole models."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends import self_check
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.executor.model.backends.self_check import (
    TOLERANCES,
    CheckedOperations,
    Finding,
    error_of,
    examine,
    worst,
)
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.cuda_graphs import fastest_forward
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.tools.doctor.models import (
    ModelShape,
    dtypes_of,
    random_weights,
    whole_decoder,
)
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats

CPU = torch.device("cpu")
_SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
}
_LATENT = (
    _SMALL
    | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 128}
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
)
# Heads are as wide as real ones. Every expert is active and the indexer picks every token, or
# rounding would change which. The kernels' own comparisons cover those choices.
SMALL_MODELS = (
    ModelShape(
        "Llama", _SMALL | {"model_type": "llama", "num_key_value_heads": 1, "head_dim": 128}
    ),
    ModelShape(
        "Qwen3 with experts",
        _SMALL
        | {"model_type": "qwen3_moe", "num_key_value_heads": 2, "head_dim": 64}
        | {"num_experts": 12, "num_experts_per_tok": 12, "moe_intermediate_size": 128},
    ),
    ModelShape("DeepSeek with a latent", _LATENT | {"model_type": "deepseek_v3"}),
    ModelShape(
        "GLM-5 with an indexer",
        _LATENT | {"model_type": "glm_moe_dsa", "index_topk": 512, "index_n_heads": 16},
    ),
    ModelShape(
        "Qwen3.5 with linear attention",
        _SMALL
        | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
        | {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    ),
)
# The rows of three requests: prompts, a mixed step, then decodes, drafts and a shrinking batch.
STEPS = ((260, 20, 1), (1, 30, 1), (1, 1, 1), (3, 1, 2), (1,))
SMALL_FORMATS = (("int8", "int8"), ("fp8", "fp8"), ("w8a8", None), ("int4", None))  # weights, KV


def check_card(
    device: torch.device, shape: ModelShape | None, doing: Callable[[str], None]
) -> list[Finding]:
    """Check small models, and the kernels at `shape` in every format. A fall-back is a failure."""
    findings: list[Finding] = []
    for dtype in dtypes_of(device):
        with _fall_backs() as troubles:
            operations = choose_operations(device, DTYPES[dtype])
            found = []
            for small in filter(ModelShape.is_in_transformers, SMALL_MODELS):
                doing(f"Comparing a small {small.name} with transformers, in {dtype}.")
                measure = partial(_against_transformers, small, dtype, device)
                subject = f"the logits of a small {small.name}, against transformers"
                found.append(examine(subject, measure, 2 * TOLERANCES[DTYPES[dtype]]))
            # Each format is compiled anew for each dtype, so only the usual one has them all.
            if isinstance(operations, CheckedOperations) and dtype == dtypes_of(device)[0]:
                for each in (SMALL_MODELS[1], *([shape] if shape else [])):
                    doing(f"Comparing the kernels of {each.name} in every format.")
                    found += _in_every_format(each, dtype, device)
        if isinstance(operations, CheckedOperations):
            found += operations.findings.values()
        told = {f"{each.subject} {each.problem}" for each in found}
        found += [Finding("a fast path", f"is off: {t}") for t in troubles if t not in told]
        findings += [replace(each, subject=f"{dtype}: {each.subject}") for each in found]
    return [each for each in findings if each.problem or each.relative_error is not None]


def _in_every_format(shape: ModelShape, dtype: str, device: torch.device) -> Iterator[Finding]:
    """Load one layer of each kind in each format, which compares its kernels with the reference."""

    def load(formats: Formats) -> None:
        for model in shape.one_layer_each():  # in turn, since two might not fit the card
            whole_decoder(model, formats, CacheSize(pages=1), device)

    for weights, kv in ((dtype, None), *SMALL_FORMATS):
        formats = Formats(dtype=dtype, weights=weights, kv=kv or dtype)
        subject = f"a layer of {shape.name} with {weights} weights"
        yield examine(subject, partial(load, formats), 0)


def _against_transformers(shape: ModelShape, dtype: str, device: torch.device) -> float:
    """The logits' error through a real checkpoint, a shuffled cache and any graphs."""
    reference = shape.in_transformers(torch.float32, CPU)
    for name, parameter in reference.named_parameters():
        parameter.copy_(random_weights(name, parameter.shape, CPU).to(DTYPES[dtype]))
    random, requests = np.random.default_rng(0), len(STEPS[0])
    pages_each = sum(map(max, STEPS)) // PAGE_TOKENS + 1
    pages = random.permutation(requests * pages_each)
    texts = random.integers(shape.architecture.vocab, size=(requests, pages_each * PAGE_TOKENS))
    expected = reference(torch.from_numpy(texts)).logits
    with TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        formats = Formats(dtype=dtype, weights=dtype, kv=dtype)
        size = CacheSize(len(pages), states=requests)
        checkpoint = Checkpoint(Path(folder))
        decoder = whole_decoder(shape.architecture, formats, size, device, checkpoint)
    forward = fastest_forward(decoder, most_decode_rows=8)

    def step(batch: ForwardBatch) -> Tensor:
        logits = decoder.logits(forward(decoder.embed(batch), batch), batch)
        decoder.operations.sample(logits[:1], [SamplingParams(0.8, 0.9, seed=0)], batch.starts[:1])
        return logits

    errors, starts = [], np.zeros(requests, np.int64)
    for counts in map(np.array, STEPS):
        starts = starts[: len(counts)]
        layout = ForwardBatch.on_own_pages(starts, counts, pages_each, np.zeros(0, np.int64))
        rows = layout.by_row(np.arange(len(counts))), layout.positions
        with _never_waiting(decoder):
            logits = step(replace(layout, tokens=texts[rows], pages=pages, outputs=counts))
        errors.append(error_of(logits.cpu(), expected[rows]))
        starts = starts + counts
    return worst(errors)


@contextmanager
def _never_waiting(decoder: Decoder) -> Iterator[None]:
    """Makes torch raise wherever the host would wait for the card, as only the reference may."""
    if decoder.device.type != "cuda" or not isinstance(decoder.operations, CheckedOperations):
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _fall_backs() -> Iterator[list[str]]:
    """Collect the troubles that `self_check.warn` is told of. The list fills on leaving."""
    log, kept = logging.getLogger(self_check.__name__), BufferingHandler(10**6)
    troubles: list[str] = []
    log.addHandler(kept)
    try:
        yield troubles
    finally:
        log.removeHandler(kept)
        troubles += dict.fromkeys(vars(record)["trouble"] for record in kept.buffer)
