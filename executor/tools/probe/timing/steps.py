"""Times trials through the engine's own `ModelRunner`, so that the figures follow its kernels."""

from collections.abc import Callable, Sequence
from itertools import count, islice
from math import ceil, prod
from pathlib import Path
from time import perf_counter

import torch
from safetensors.torch import save_file

from mixfleet.executor.engines.native.messages import Admission, Chunk, StepMessage
from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
from mixfleet.executor.tools.probe.fit import SHAPES, TimedCase, architecture_of
from mixfleet.executor.tools.probe.timing.assignments import assignment
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.plan.placement import PAGE_TOKENS

_GREEDY = SamplingParams(temperature=0, seed=0)
_WEIGHT_SPREAD = 0.02
_POOL = 100_003  # random values, repeated to fill a matrix. It is prime, so that rows differ.


def write_checkpoints(folder: Path) -> None:
    """Write a checkpoint of random weights for each trial model."""
    pool = (torch.randn(_POOL) * _WEIGHT_SPREAD).bfloat16()
    for name in SHAPES:
        model = architecture_of(name)
        shapes: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (model.vocab, model.hidden),
            "model.norm.weight": (model.hidden,),
        }
        for index, layer in enumerate(model.layers):
            for each in layer.tensors:
                shapes[f"model.layers.{index}.{each.name}"] = each.shape or (each.parameters,)
        (folder / name).mkdir()
        tensors = {tensor: _weights(shape, pool) for tensor, shape in shapes.items()}
        save_file(tensors, folder / name / "model.safetensors")


def step_timers(
    trials: Sequence[TimedCase], card: str, device: str, folder: Path
) -> list[Callable[[], float]]:
    """Make a warmed-up timer for each trial, which runs it once and returns the seconds."""
    runners = {}
    for model, formats in dict.fromkeys((trial.model, trial.formats) for trial in trials):
        meeting = folder / f"{model}-{formats.weights}-{card.rpartition('/')[2]}"
        alone = assignment(card, {card: device}, meeting, model, formats)
        runners[model, formats] = ModelRunner(alone, lambda activity, done: None)
    requests = count()
    return [_timer(runners[trial.model, trial.formats], trial, requests) for trial in trials]


def _timer(runner: ModelRunner, trial: TimedCase, requests: "count[int]") -> Callable[[], float]:
    """Make one timer. Its requests start mid-text over a stale cache, which takes the same time."""
    pages, admission = count(), Admission(trial.context, _GREEDY, [])
    lengths = [1] * trial.decodes + ([trial.chunk] if trial.chunk else [])
    again = [
        Chunk(next(requests), trial.context - length, list(range(1, length + 1)), 1, [])
        for length in lengths
    ]
    first = [
        Chunk(
            *(chunk.request, chunk.start, chunk.tokens, chunk.outputs),
            list(islice(pages, ceil(trial.context / PAGE_TOKENS))),
            admission,
        )
        for chunk in again
    ]
    runner.run(StepMessage(0, [], first))

    def timer() -> float:
        start_s = perf_counter()
        runner.run(StepMessage(0, [], again))  # reading its tokens waits for the card
        return perf_counter() - start_s

    return timer


def _weights(shape: tuple[int, ...], pool: torch.Tensor) -> torch.Tensor:
    if len(shape) == 1:
        return pool.new_ones(shape)
    return pool.repeat(ceil(prod(shape) / _POOL))[: prod(shape)].view(shape)
