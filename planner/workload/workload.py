"""The requests that a plan is made for, and how soon they must be answered."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from mixfleet.planner.workload.traffic import Traffic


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
    prefix_hit_rate: float = 0.0  # the share of prompt tokens found in the prefix cache
    trace: str | None = None  # the name of the file that `lengths` came from
    lengths: tuple[tuple[int, int], ...] = ()  # sampled (input, output); none if all are alike
    traffic: Traffic | None = None  # to replay; without it, arrivals are Poisson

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
    def prefill_tokens(self) -> float:
        """The mean prompt tokens that must be computed."""
        return max(1.0, self.input_tokens * (1 - self.prefix_hit_rate))

    @cached_property
    def prefill_pairs(self) -> float:
        """The mean (query, key) pairs of a prefill, whose cached part asks no queries."""
        whole = fmean(prompt**2 / 2 for prompt, _ in self.requests)
        return whole * (1 - self.prefix_hit_rate**2)
