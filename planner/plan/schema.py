"""A plan: all that serving and simulating need, and what the solver says about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.models.architecture import Model
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.workload.workload import Slo, Workload

CANNOT_BE_SERVED = "This plan cannot be served"  # how such a note begins


@dataclass(frozen=True)
class Predicted:
    """The plan's throughput and latencies, simulated at a mean rate of `requests_per_s`."""

    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms_p50: float
    ttft_ms_p99: float
    tpot_ms_p50: float
    tpot_ms_p99: float
    itl_ms_p99: float
    mfu: float
    tokens_per_gpu_s: float


@dataclass(frozen=True)
class LikelyRange:
    """Where the throughput is likely to fall on real cards, in output tokens a second."""

    low: float
    high: float
    unmeasured: tuple[str, ...] = ()  # the cards and features that widen it, for lack of evidence


@dataclass(frozen=True)
class Bursts:
    """How a plan stands to the arrivals of its trace. All rates are means, and simulated."""

    recorded_requests_per_s: float
    holds_recorded: bool  # the trace at its own time stamps, if need be without headroom
    held_requests_per_s: float  # the most, with headroom
    growth: float  # held over recorded
    steady_requests_per_s: float  # that these cards hold if placed for Poisson arrivals
    cost: float  # the share of that rate which the bursts take


@dataclass(frozen=True)
class Reuse:
    """The shares of prompt tokens that are found in the prefix caches, and what a miss costs."""

    hit_rate: float  # simulated, at the plan's rate
    host_hit_rate: float  # the part of it that is loaded from host memory
    best_hit_rate: float  # were nothing ever evicted
    miss_tokens: int  # of a mean prompt
    miss_ttft_ms: float  # of such a prompt with nothing cached, on an idle fleet


@dataclass(frozen=True)
class SolverSummary:
    """The rate that the solver reached and its upper bound, in requests a second by its model."""

    objective: float
    bound: float
    seconds: float
    family: str  # the placements that `bound` covers
    best: float | None = None  # of any placement that it found; the plan may be a simpler one


@dataclass(frozen=True)
class IdleCard:
    """A card that the plan leaves unused, and why."""

    id: str
    reason: str


@dataclass(frozen=True)
class Bottleneck:
    """What limits the rate of some like replicas."""

    replicas: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Baseline:
    """A simpler placement, simulated as the plan is. One that cannot run scores 0."""

    output_tokens_per_s: float
    requests_per_s: float
    layout: str | None = None
    reason: str | None = None  # why it cannot run
    curve: tuple[Predicted, ...] = ()  # at rising rates up to its own, if that was asked for


@dataclass(frozen=True)
class WhatIf:
    """A change of settings or hardware, and what it would gain."""

    move: str
    kind: Literal["tuning", "hardware"]
    gain: float  # as a share of the fleet's highest rate, simulated
    extra_price_per_hour: float | None = None


@dataclass(frozen=True)
class Advice:
    """The changes that `--advise` tried, and a sentence that sums them up."""

    what_ifs: tuple[WhatIf, ...]
    verdict: str


@dataclass(frozen=True)
class Price:
    """What the cards in use cost."""

    per_hour: float
    per_million_output_tokens: float
    per_thousand_requests: float | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to serve one model on one fleet. It is the executor's only instruction."""

    model: Model
    engine: EngineProfile
    fleet: Fleet
    workload: Workload
    objective: Literal["throughput", "latency", "cost"] = "throughput"
    rate: float | None = None  # the requests a second that the objective was asked to hold
    targets: Slo = field(default_factory=Slo)
    replicas: tuple[Replica, ...]
    idle: tuple[IdleCard, ...]
    predicted: Predicted
    likely_range: LikelyRange | None = None  # none for latency, whose rate is given
    bursts: Bursts | None = None  # if it was made for a trace's own arrivals
    reuse: Reuse | None = None  # if its prompts share prefixes
    solver: SolverSummary
    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    draft_model: Model | None = None
    max_weight_share: float = 1.0
    price: Price | None = None
    advice: Advice | None = None
    bottlenecks: tuple[Bottleneck, ...] = ()
    notes: tuple[str, ...] = ()  # assumptions, changed formats, and where the figures come from
