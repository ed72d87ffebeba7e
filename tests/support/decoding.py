"""The real decoder on one rank, with no workers around it."""

from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import torch

from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

CPU = torch.device("cpu")
PROMPT_TOKENS = 96


def load(model, shard, layers, folder=None, *, dtype="fp32", weights=None):
    checkpoint = Checkpoint(Path(folder or model.source))
    loader = WeightLoader(checkpoint, model.architecture, shard, DTYPES[dtype], CPU, weights)
    return loader.load(layers, lambda share: None)


def logits_of(model, prompt, dtype="fp32", weights=None, kv=None):
    """At every position of a prompt that goes in as a chunk, one token, and the rest."""
    architecture = model.architecture
    (whole,), layers = split_stage(architecture, [1]), (0, len(architecture.layers))
    formats = Formats(dtype=dtype, weights=weights or dtype, kv=kv or dtype)
    checkpoint = Checkpoint(Path(model.source))
    loader = WeightLoader(checkpoint, architecture, whole, DTYPES[dtype], CPU, weights)
    decoder = load_decoder(loader, layers, formats, CacheSize(PROMPT_TOKENS // 16))

    logits = []
    for start, end in [(0, 17), (17, 18), (18, PROMPT_TOKENS)]:
        count = np.array([end - start])
        batch = ForwardBatch(
            tokens=np.array(prompt[start:end]),
            pages=np.array([3, 0, 5, 1, 4, 2]),
            starts=np.array([start]),
            counts=count,
            outputs=count,
            page_counts=np.array([6]),
            prompt_lengths=np.array([PROMPT_TOKENS]),
        )
        logits.append(decoder.logits(decoder.forward(decoder.embed(batch), batch), batch))
    return torch.cat(logits).float()


def allocated_bytes(held):
    """Of every storage that can be reached from `held`, each once."""
    return sum(size for _, size in _storages(held))


def _storages(held):
    if isinstance(held, torch.Tensor):
        return {(held.untyped_storage().data_ptr(), held.untyped_storage().nbytes())}
    parts = [getattr(held, field.name) for field in fields(held)] if is_dataclass(held) else held
    return set().union(*map(_storages, parts)) if isinstance(parts, list | tuple) else set()
