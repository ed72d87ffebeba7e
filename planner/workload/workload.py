"""The requests that a plan is made for, and how soon they must be answered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mixfleet.planner.workload.sessions import Sessions
from mixfleet.planner.workload.traffic import Traffic

BLOCK_TOKENS = 512  # that one of Mooncake's `hash_ids` stands for


@dataclass(frozen=True)
class Slo:
    """Service-level objective: the latencies that the given percentile of requests must keep."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    percentile: float = 99.0

    @property
    def given(self) -> bool:
        return self.ttft_s is not None or self.tpot_s is not None

    def scaled(self, ttft: float, tpot: float) -> "Slo":
        """Multiply each target by its factor."""
        ttft_s, tpot_s = self.ttft_s and self.ttft_s * ttft, self.tpot_s and self.tpot_s * tpot
        return replace(self, ttft_s=ttft_s, tpot_s=tpot_s)


@dataclass(frozen=True)
class Workload:
    """The lengths of the requests, how they arrive, and how much of their prompts is cached."""

    input_tokens: float = 1024  # the mean
    output_tokens: float = 256
    prefix_hit_rate: float = 0.0  # the share of each prompt that is one prefix, common to all
    trace: str | None = None  # the name of the file that `lengths` came from
    lengths: tuple[tuple[int, int], ...] = ()  # sampled (input, output); none if all are alike
    traffic: Traffic | None = None  # to replay; without it, arrivals are Poisson
    sessions: Sessions | None = None  # whose turns `lengths` lists

    def __hash__(self) -> int:
        return hash((self.input_tokens, self.output_tokens))  # `lengths` is long

    @property
    def requests(self) -> tuple[tuple[int, int], ...]:
        """Equally likely (input, output) lengths."""
        return self.lengths or ((round(self.input_tokens), round(self.output_tokens)),)

    @property
    def has_bursts(self) -> bool:
        """Whether its requests arrive as a trace recorded them."""
        return self.traffic is not None and not self.traffic.poisson

    @property
    def has_one_token_answers(self) -> bool:
        """Whether every answer ends with its prefill, as in classifying or scoring."""
        return self.output_tokens <= 1

    def between(self, shortest: float, longest: float) -> "Workload | None":
        """Keep the requests longer than `shortest` and at most `longest`, if there are any."""
        kept = tuple(lengths for lengths in self.requests if shortest < sum(lengths) <= longest)
        if len(kept) in (0, len(self.requests)):
            return self if kept else None
        prompts, outputs = zip(*kept, strict=True)
        return replace(
            self, input_tokens=fmean(prompts), output_tokens=fmean(outputs), lengths=kept
        )

    @cached_property
    def longest(self) -> int:
        return max(prompt + output for prompt, output in self.requests)

    @cached_property
    def context_in_flight(self) -> float:
        """The mean context of a running request. Long answers stay longer, so they weigh more."""
        held = fmean(output * (prompt + output / 2) for prompt, output in self.requests)
        return held / fmean(output for _, output in self.requests)

    @cached_property
    def generated_in_flight(self) -> float:
        """The part of `context_in_flight` that a request has generated."""
        outputs = [output for _, output in self.requests]
        return fmean(output**2 / 2 for output in outputs) / fmean(outputs)

    @property
    def reuses_prefixes(self) -> bool:
        """Whether its hit rate depends on the size of the caches, and on routing."""
        if self.sessions:
            return self.sessions.turns > 1
        return self.traffic is not None and any(self.traffic.shared_blocks)

    @cached_property
    def best_hit_rate(self) -> float:
        """The most of the prompt tokens that could hit, were nothing evicted."""
        reused = 0.0
        if self.sessions:
            prompts = [prompt for prompt, _ in self.sessions.lengths]
            reused = sum(prompts[:-1]) / sum(prompts)
        elif self.traffic and self.traffic.blocks:
            recorded = np.array(self.traffic.input_tokens)
            shared = np.minimum(np.array(self.traffic.shared_blocks) * BLOCK_TOKENS, recorded)
            unnamed = np.array(self.traffic.blocks) == 0
            shared = np.where(unnamed, recorded * self.prefix_hit_rate, shared)
            return float(shared.sum() / recorded.sum())
        return max(reused, self.prefix_hit_rate)

    @property
    def offered(self) -> "Workload":
        """The workload as it was asked for, whatever cache it is priced with."""
        return self

    @property
    def common_tokens(self) -> float:
        """The mean prefix that running requests have in common, and hold only once."""
        return self.input_tokens - self.prefill_tokens

    @cached_property
    def prefills(self) -> NDArray[np.float64]:
        """The prompt tokens that must be computed, for equally likely requests."""
        return self._uncached([prompt for prompt, _ in self.requests])

    @cached_property
    def traffic_prefills(self) -> NDArray[np.float64]:
        """The prompt tokens that must be computed, for each request of `traffic`."""
        return self._uncached(self.traffic.input_tokens if self.traffic else ())

    def _uncached(self, prompts: Sequence[int]) -> NDArray[np.float64]:
        return (np.array(prompts, dtype=np.float64) * (1 - self.prefix_hit_rate)).clip(min=1.0)

    @property
    def prefill_tokens(self) -> float:
        """The mean prompt tokens that must be computed."""
        return max(1.0, self.input_tokens * (1 - self.prefix_hit_rate))

    @cached_property
    def prefill_pairs(self) -> float:
        """The mean (query, key) pairs of a prefill, whose cached part asks no queries."""
        whole = fmean(prompt**2 / 2 for prompt, _ in self.requests)
        return whole * (1 - self.prefix_hit_rate**2)


def workload_of_sessions(sessions: Sessions) -> Workload:
    lengths = sessions.lengths
    prompt = fmean(prompt for prompt, _ in lengths)
    return Workload(prompt, sessions.output_tokens, lengths=lengths, sessions=sessions)
