"""The decoder's speed on one card, beside that card's own limits and beside transformers."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.model.batch import ForwardBatch, Ints
from mixfleet.executor.model.cuda_graphs import fastest_forward
from mixfleet.executor.model.devices import DTYPES, download, synchronize
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.tools.doctor.models import ModelShape, whole_decoder
from mixfleet.executor.types import NOT_FINITE, SamplingParams
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.work import StepSize, layer_work, matmuls
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats

ROUNDS = 3  # after one that warms up
JUDGED_BATCHES = (1, 32)
GREEDY = SamplingParams(temperature=0, seed=0)


@dataclass(frozen=True)
class SpeedLoad:
    """Requests that start together."""

    requests: int
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class TimedRun:
    load: SpeedLoad
    ttft_s: float  # until every request has its first token
    itl_s: float
    decode_bytes_s: float  # of weights and KV
    prefill_flops: float  # a second

    @property
    def total_s(self) -> float:
        return self.ttft_s + self.itl_s * (self.load.output_tokens - 1)


@dataclass(frozen=True)
class Ratio:
    subject: str
    measured: float
    target: float


@dataclass(frozen=True)
class CardSpeed:
    formats: Formats
    max_batch_tokens: int
    bandwidth_bytes_s: float
    matmul_flops: float
    runs: list[TimedRun]
    ratios: list[Ratio]


@torch.inference_mode()
def time_card(
    device: torch.device,
    shape: ModelShape,
    formats: Formats,
    tokens: tuple[int, int],
    doing: Callable[[str], None],
) -> CardSpeed:
    """Time the model with `tokens` in and out for each request, and with a prompt 4 times that."""
    (prompt, answer), dtype = tokens, DTYPES[formats.dtype]
    long = SpeedLoad(1, 4 * prompt, answer)
    judged = [SpeedLoad(requests, prompt, answer) for requests in JUDGED_BATCHES]
    # The others tell a step's costs apart, for calibration.
    others = [
        SpeedLoad(4, 4 * prompt, answer),
        SpeedLoad(8, prompt, answer),
        SpeedLoad(128, prompt // 8, answer),
    ]
    doing("Timing the card's memory and its matmuls.")
    bandwidth_bytes_s = _bandwidth_bytes_s(device, dtype)
    matmul_flops = _matmul_flops(device, dtype)
    doing(f"Timing {shape.name}.")
    loads = [*judged, long, *others]
    runs = dict(zip(loads, _Generator(device, shape, formats, loads).time(), strict=True))
    gc.collect()  # a card may have room for only one copy of the model
    doing("Timing transformers.")
    model = shape.in_transformers(dtype, device)
    ratios = []
    for load in judged:
        share = runs[load].decode_bytes_s / bandwidth_bytes_s
        ratios.append(Ratio(f"decode at batch {load.requests} / bandwidth", share, 0.7))
    share = runs[long].prefill_flops / matmul_flops
    ratios.append(Ratio(f"prefill of {long.input_tokens} tokens / matmul rate", share, 0.6))
    for load in judged:
        gain = _seconds(partial(_generate, model, load), device) / runs[load].total_s
        ratios.append(Ratio(f"tokens/s at batch {load.requests} / transformers'", gain, 3))
    return CardSpeed(
        formats, long.input_tokens, bandwidth_bytes_s, matmul_flops, list(runs.values()), ratios
    )


class _Generator:
    """Runs a worker's steps with no driver, starting each before the last one's tokens come."""

    def __init__(
        self, device: torch.device, shape: ModelShape, formats: Formats, loads: list[SpeedLoad]
    ) -> None:
        model, self._loads = shape.architecture, loads
        self._step_tokens = max(load.input_tokens for load in loads)
        pages = max(load.requests * _pages_each(load) for load in loads)
        requests = max(load.requests for load in loads)
        self._decoder = whole_decoder(model, formats, CacheSize(pages, states=requests), device)
        self._forward = fastest_forward(self._decoder, requests)
        self._slice = ModelShard(model, split_stage(model, [1])[0], formats)

    def time(self) -> list[TimedRun]:
        """Time the loads in turns, so that a card's warming up or slowing down hits all alike."""
        rounds = [[self._run(load) for load in self._loads] for _ in range(1 + ROUNDS)][1:]
        runs = []
        for load, laps in zip(self._loads, zip(*rounds, strict=True), strict=True):
            ttft_s, itl_s = map(median, zip(*laps, strict=True))
            read_bytes, flops = work_of(self._slice, load)
            runs.append(TimedRun(load, ttft_s, itl_s, read_bytes / itl_s, flops / ttft_s))
        return runs

    def _run(self, load: SpeedLoad) -> tuple[float, float]:
        decoder, everyone = self._decoder, np.arange(load.requests)
        prompts = np.random.default_rng(0).integers(
            decoder.architecture.vocab, size=(load.requests, load.input_tokens)
        )
        together = self._step_tokens // load.input_tokens
        synchronize(decoder.device)
        start_s, firsts = perf_counter(), []
        for some in np.split(everyone, range(together, load.requests, together)):
            batch = _batch(load, some, 0, prompts[some])
            firsts.append(self._step(decoder.embed(batch), batch))
        tokens = torch.cat(firsts)
        on_host = download(tokens)
        on_host()
        first_s = perf_counter()
        for position in range(load.input_tokens, load.input_tokens + load.output_tokens - 1):
            batch = _batch(load, everyone, position, prompts[:, :1])
            tokens = self._step(decoder.embed_tokens(tokens), batch)
            earlier, on_host = on_host, download(tokens)
            earlier()
        if NOT_FINITE in on_host():
            raise MixfleetError("The model's logits are not finite, so its speed means nothing.")
        return first_s - start_s, (perf_counter() - first_s) / (load.output_tokens - 1)

    def _step(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        logits = self._decoder.logits(self._forward(hidden, batch), batch)
        settings = [GREEDY] * len(logits)
        return self._decoder.operations.sample(logits, settings, batch.starts + batch.counts)


def work_of(whole: ModelShard, load: SpeedLoad) -> tuple[float, float]:
    """The bytes that the mean decode step must read, and the FLOPs that all the prompts take."""
    requests, prompt = load.requests, load.input_tokens
    decode = StepSize(requests, requests * (prompt + load.output_tokens / 2), 0, 0, requests)
    prefill = StepSize(0, 0, requests * prompt, requests * prompt * (prompt + 1) / 2, requests)
    head = matmuls(whole, whole.architecture.head)
    read_bytes = sum(each.stored_bytes for each in head)
    flops = sum(each.flops(requests) for each in head)
    for layer in whole.architecture.layers:
        work = layer_work(whole, layer)
        read_bytes += work.attention.decode_bytes(decode)
        flops += work.attention.prefill_flops(prefill)
        for each in work.projections + work.mlp:
            read_bytes += each.stored_bytes * each.touched_share(requests)
            flops += each.flops(prefill.tokens)
    return float(read_bytes), float(flops)


def _pages_each(load: SpeedLoad) -> int:
    return (load.input_tokens + load.output_tokens) // PAGE_TOKENS + 1


def _batch(load: SpeedLoad, requests: Ints, start: int, tokens: Ints) -> ForwardBatch:
    ones, each = np.ones_like(requests), _pages_each(load)
    batch = ForwardBatch.on_own_pages(ones * start, ones * tokens.shape[1], each, tokens.ravel())
    pages = (requests[:, None] * each + np.arange(each)).ravel()
    states, prompt_lengths = replace(batch.states, slots=requests), ones * load.input_tokens
    return replace(batch, pages=pages, prompt_lengths=prompt_lengths, given_states=states)


def _generate(model: Any, load: SpeedLoad) -> None:
    shape = (load.requests, load.input_tokens)
    prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
    texts = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=load.output_tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert texts.shape[1] == load.input_tokens + load.output_tokens


def _bandwidth_bytes_s(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the faster of two ways to read a matrix that is far larger than any cache."""
    rows = 2**13 if device.type == "cpu" else 2**16
    matrix = torch.randn(rows, 2**13, dtype=dtype, device=device)
    ways = matrix.sum, partial(linear, matrix[:1].clone(), matrix)
    return matrix.nbytes / min(_seconds(way, device, _calls(device)) for way in ways)


def _matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    side = 2**10 if device.type == "cpu" else 2**13
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / _seconds(partial(linear, matrix, matrix), device, _calls(device))


def _calls(device: torch.device) -> int:
    """How many calls it takes for a GPU's clock to settle at its power limit."""
    return 1 if device.type == "cpu" else 100


def _seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    laps = []
    for _ in range(1 + ROUNDS):
        synchronize(device)
        start_s = perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        laps.append((perf_counter() - start_s) / calls)
    return median(laps[1:])
