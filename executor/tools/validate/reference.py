"""Runs known texts through transformers, for a model that the native decoder cannot replay."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor

from mixfleet.common.errors import InputError
from mixfleet.executor.tools.validate.replay import CHUNK_TOKENS
from mixfleet.executor.tools.validate.sample import Example
from mixfleet.planner.models.architecture import Model


def transformers_class(model: Model, purpose: str) -> Any:
    """The class that runs this model. Raises InputError if transformers has none."""
    for name in model.config.get("architectures") or ():
        if found := getattr(transformers, str(name), None):
            return found
    if model.config.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoModelForCausalLM
    raise InputError(
        f"The {purpose} {model.source} runs neither on the native engine nor in transformers "
        f"{transformers.__version__}. A later transformers may have it."
    )


class TransformersReplay:
    """Gives the examples' logits. What this machine's GPUs cannot hold goes to memory and disk."""

    def __init__(self, model: Model, folder: Path, examples: Sequence[Example]) -> None:
        self._examples, self._vocab = examples, model.architecture.vocab
        self._offload = TemporaryDirectory(prefix="mixfleet-offload-")
        self._model = transformers_class(model, "model").from_pretrained(
            folder, dtype="auto", device_map="auto", offload_folder=self._offload.name
        )

    @torch.inference_mode()
    def logits(self, example: int, first_row: int = 0) -> Iterator[Tensor]:
        """An example's logits from that row on, in chunks of [rows, vocab], in host float32."""
        ids = torch.tensor([self._examples[example].tokens[:-1]], device=self._model.device)
        rows = self._model(input_ids=ids, use_cache=False).logits[0, first_row:, : self._vocab]
        for chunk in rows.split(CHUNK_TOKENS):
            yield chunk.float().cpu()
