"""Chooses the steps that are timed on a card, and fits the cost model's constants to their times.

The steps go through small random models. A deep, narrow one and a shallow, wide one tell the cost
of a layer from that of its weights and from that of a step. Together they are larger than a CPU's
caches, as a real model is. A short one, which loads quickly, compares the number formats.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from mixfleet.executor.tools.probe.findings import CardTimes, HostFindings
from mixfleet.hardware_profiles.cards import RATE_FORMATS
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.calibration.steps import TimedStep, fit_card
from mixfleet.planner.cost.kernels import throttled_s
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.plan.placement import Formats

TWIN_TOLERANCE = 0.08  # like cards whose times are this near are taken to be equally fast
HEAD_DIM = 64
# Hidden size, KV heads, MLP width, layers and vocabulary.
SHAPES = {
    "narrow": (384, 2, 1024, 32, 32768),
    "wide": (1024, 4, 2816, 5, 32768),
    "short": (1024, 4, 2816, 2, 1024),
}


@dataclass(frozen=True)
class TimedCase:
    """One step to time: a model, its formats, and a batch."""

    model: str
    formats: Formats
    decodes: int = 0
    chunk: int = 0  # tokens of one more request, which is in prefill
    context: int = 128  # of each request, by the end of the step

    @property
    def batch(self) -> StepSize:
        pairs = self.chunk * (self.context - (self.chunk - 1) / 2)
        sampled = self.decodes + 1 if self.chunk else self.decodes
        return StepSize(self.decodes, self.decodes * self.context, self.chunk, pairs, sampled)


@cache
def architecture_of(model: str) -> Architecture:
    hidden, kv_heads, mlp_width, layers, vocab = SHAPES[model]
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_attention_heads": hidden // HEAD_DIM,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    }
    return read_architecture(config, f"the {model} trial model")


def trials_for(device: str) -> list[TimedCase]:
    """List the steps to time. The models take turns, so that none finds its weights in a cache."""
    plain = formats_of("fp32" if device == "cpu" else "fp16")
    sizes = [
        *({"decodes": decodes} for decodes in (1, 3, 8, 16, 32)),
        {"decodes": 8, "context": 512},
        {"decodes": 6, "chunk": 18},
        {"chunk": 48, "context": 512},
        {"chunk": 128},
    ]
    trials = [TimedCase(model, plain, **size) for size in sizes for model in ("narrow", "wide")]
    if device != "cpu":
        return trials
    # A CPU may be twice as fast in another format, or fifty times as slow.
    weights = [formats_of("fp32", each) for each in ("fp32", "fp8", "int8", "int4", "w8a8")]
    half = len(sizes)
    return [
        *(TimedCase("short", formats, decodes=1) for formats in weights),
        *trials[:half],
        *(TimedCase("short", formats, chunk=32) for formats in weights),
        *trials[half:],
        *(TimedCase("short", formats_of(dtype), chunk=16) for dtype in ("bf16", "fp16")),
    ]


def formats_of(dtype: str, weights: str | None = None) -> Formats:
    return Formats(dtype=dtype, weights=weights or dtype, kv=dtype)


def timed_steps(device: str, seconds: Sequence[float]) -> list[TimedStep]:
    return [
        TimedStep(architecture_of(trial.model), trial.formats, trial.batch, each_s)
        for trial, each_s in zip(trials_for(device), seconds, strict=True)
    ]


@dataclass(frozen=True)
class Fitted:
    """A card type with its fitted constants, and how well they fit."""

    card: CardType
    errors: tuple[float, ...]  # of the cost model, on each timed step


@cache
def fit(card: CardType, times: CardTimes) -> Fitted:
    """Fit a card's peaks and speed constants to its timings."""
    if times.bandwidth_bytes_s:
        card = _with_peaks(card, times.bandwidth_bytes_s, dict(times.flops))
    fitted, ratios = fit_card(card, timed_steps(card.device, times.steps_s))
    return Fitted(fitted, tuple(np.abs(ratios - 1).tolist()))


def pooled(hosts: Sequence[HostFindings]) -> list[HostFindings]:
    """Give like cards that ran alike the same times, so that noise does not set them apart."""
    clusters: list[tuple[object, list[CardTimes]]] = []
    for host in hosts:
        for index, times in host.card_times.items():
            card = host.cards[index]
            kind = (card.name, card.threads, len(card.cores or ()), card.instructions)
            alike = (each for other, each in clusters if other == kind and _near(each[0], times))
            if cluster := next(alike, None):
                cluster.append(times)
            else:
                clusters.append((kind, [times]))
    typical = {times: _typical(cluster) for _, cluster in clusters for times in cluster}
    return [
        replace(host, card_times={index: typical[t] for index, t in host.card_times.items()})
        for host in hosts
    ]


def _near(one: CardTimes, other: CardTimes) -> bool:
    def figures(times: CardTimes) -> list[float]:
        rates = [rate for _, rate in times.flops]
        return [geometric_mean(times.steps_s), times.bandwidth_bytes_s or 1, *rates]

    pairs = zip(figures(one), figures(other), strict=True)
    return all(abs(a / b - 1) <= TWIN_TOLERANCE for a, b in pairs)


def _typical(cluster: Sequence[CardTimes]) -> CardTimes:
    steps_s = tuple(map(median, zip(*(times.steps_s for times in cluster), strict=True)))
    return replace(min(cluster, key=lambda times: times.bandwidth_bytes_s or 0), steps_s=steps_s)


def _with_peaks(card: CardType, bandwidth_bytes_s: float, flops: dict[str, float]) -> CardType:
    """Set the peaks at which the cost model, which takes a share of each, gives these rates.

    A healthy card so keeps its profile, to which the engines were fitted, and a throttled one
    does not.
    """
    speed = load_engine("native").gpu

    def peak(reached: float, implied: float, rated: float | None) -> float:
        return float(f"{max(reached, min(implied, rated or implied)):.4g}")

    def peak_flops(name: str) -> float:
        power_s = throttled_s(speed, replace(card, fp16_flops=card.fp16_flops or flops[name]))
        flop_s = max(1 / flops[name] - power_s, 0.5 / flops[name])
        return peak(flops[name], 1 / (flop_s * speed.matmul_efficiency), card.flops(name))

    implied = bandwidth_bytes_s / speed.weight_efficiency
    rated = [name for name in RATE_FORMATS if card.flops(name)]
    peaks = {name: peak_flops(name) for name in flops if name in rated or not rated}
    # The 8-bit formats were not timed. They run on the same cores, and so slow down as much.
    pace = min((peaks[name] / (card.flops(name) or peaks[name]) for name in peaks), default=1)
    peaks = {name: float(f"{(card.flops(name) or 0) * pace:.4g}") for name in rated} | peaks
    figures: dict[str, Any] = {f"{name}_flops": rate for name, rate in peaks.items()}
    figures["bandwidth_bytes_s"] = peak(bandwidth_bytes_s, implied, card.bandwidth_bytes_s)
    return replace(card, **figures)
