"""A plan: all that serving and simulating need, and what the solver says about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from importlib import import_module
from typing import Literal

from mixfleet.common.errors import InputError, suggestion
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

    def answer_ms(self, output_tokens: float) -> float:
        """The time of a whole answer of this length, at the median TTFT and TPOT."""
        return self.ttft_ms_p50 + max(output_tokens - 1, 0) * self.tpot_ms_p50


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
    price_per_hour: float | None = None
    at_same_rate: Predicted | None = None  # as a plan for latency, if it holds that rate


@dataclass(frozen=True)
class WhatIf:
    """A change of settings or hardware, and what it would gain."""

    move: str
    kind: Literal["tuning", "hardware"]
    gain: float  # as a share of the fleet's highest rate, simulated
    extra_price_per_hour: float | None = None
    flags: Mapping[str, str] = field(default_factory=dict)  # of `plan`, that make the change
    costs_quality: bool = False


@dataclass(frozen=True)
class Advice:
    """The changes that `--advise` tried, and a sentence that sums them up."""

    what_ifs: tuple[WhatIf, ...]
    verdict: str
    flags: Mapping[str, str] = field(default_factory=dict)  # with which the plan itself was made


@dataclass(frozen=True)
class Price:
    """What the cards in use cost."""

    per_hour: float
    per_million_output_tokens: float
    per_thousand_requests: float | None = None


@dataclass(frozen=True)
class WorstLoss:
    """The hosts whose loss would cost a plan most, and what is left until it is planned again."""

    hosts: tuple[str, ...]
    replicas: tuple[str, ...]  # that go down with them
    requests_per_s: float  # that the others hold
    intact_requests_per_s: float  # with no host lost
    max_context: int  # of the others
    simulated: bool  # or else it is predicted from the replicas' shares


@dataclass(frozen=True)
class Transition:
    """The way from the replicas that run today to a plan's."""

    keep: tuple[str, ...]
    stop: tuple[tuple[str, ...], ...]  # the cards of each
    start: tuple[str, ...]


@dataclass(frozen=True)
class Purchase:
    """Further hosts, with which the rates that were asked for would be held."""

    hosts: int
    cards: str  # of each, such as "4x L40S"
    price_per_hour: float | None  # of them all
    holds: float  # simulated: requests a second, or for several models their headroom


class _ShownInNotebooks:
    def _repr_html_(self) -> str:
        """Its page, in a frame that keeps the page's styles from the notebook's."""
        pages = import_module("mixfleet.api.pages.plan")  # by name, as pages stand above plans
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(pages.page_of(self))}"></iframe>'


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(_ShownInNotebooks):
    """How to serve one model on one fleet. It is the executor's only instruction."""

    name: str | None = None  # if it is one of a fleet file's `models`
    model: Model
    engine: EngineProfile
    fleet: Fleet
    workload: Workload
    objective: Literal["throughput", "latency", "cost"] = "throughput"
    rate: float | None = None  # the requests a second that it was asked to hold
    survive: int = 0  # hosts that may be lost, with its rate still held
    targets: Slo = field(default_factory=Slo)
    dropped_targets: Slo | None = None  # that a server gave up, when it lost hosts
    replicas: tuple[Replica, ...]
    idle: tuple[IdleCard, ...]
    predicted: Predicted
    max_requests_per_s: float | None = None  # for latency, which is predicted at a lighter load
    likely_range: LikelyRange | None = None  # none for latency, whose rate is given
    bursts: Bursts | None = None  # if it was made for a trace's own arrivals
    reuse: Reuse | None = None  # if its prompts share prefixes
    worst_loss: WorstLoss | None = None
    transition: Transition | None = None  # from the fleet file's `current`
    solver: SolverSummary
    baselines: Mapping[str, Baseline] = field(default_factory=dict)
    draft_model: Model | None = None
    max_weight_share: float = 1.0
    price: Price | None = None
    advice: Advice | None = None
    bottlenecks: tuple[Bottleneck, ...] = ()
    notes: tuple[str, ...] = ()  # assumptions, changed formats, and where the figures come from

    @property
    def served_name(self) -> str:
        return self.name or self.model.source

    @property
    def models(self) -> tuple["Plan", ...]:
        """Itself, so that code can treat it as it does a plan for several."""
        return (self,)

    @property
    def cards_in_use(self) -> set[str]:
        return {rank.id for replica in self.replicas for rank in replica.ranks}

    @property
    def headroom(self) -> float:
        """The rate that it holds, over the one that it was asked for."""
        return self.predicted.requests_per_s / (self.rate or self.predicted.requests_per_s)

    def __repr__(self) -> str:
        cards = f"{len(self.cards_in_use):,} of {len(self.fleet.cards):,} cards"
        rate = f"{self.predicted.requests_per_s:.3g} requests/s"
        return f"<Plan: {self.served_name} on {cards} of {self.fleet.name}, {rate}>"


@dataclass(frozen=True)
class JointBaseline:
    """A simpler way to run several models, simulated as the plan is. One that cannot scores 0."""

    headroom: float
    price_per_hour: float | None = None
    layout: str | None = None
    reason: str | None = None  # why it cannot run


@dataclass(frozen=True, kw_only=True, repr=False)
class JointPlan(_ShownInNotebooks):
    """How to serve several models on one fleet. Each has a plan for its own part of the fleet."""

    fleet: Fleet
    objective: Literal["throughput", "cost"] = "throughput"
    models: tuple[Plan, ...]
    idle: tuple[IdleCard, ...]
    solver: SolverSummary  # whose figures are headrooms
    baselines: Mapping[str, JointBaseline] = field(default_factory=dict)
    purchases: tuple[Purchase, ...] = ()  # if the headroom is below 1
    notes: tuple[str, ...] = ()

    @property
    def headroom(self) -> float:
        """The greatest factor by which all the rates can grow together."""
        return min(plan.headroom for plan in self.models)

    @property
    def replicas(self) -> tuple[Replica, ...]:
        return tuple(replica for plan in self.models for replica in plan.replicas)

    @property
    def cards_in_use(self) -> set[str]:
        return {card for plan in self.models for card in plan.cards_in_use}

    @property
    def price_per_hour(self) -> float | None:
        return self.fleet.price_of(self.cards_in_use)

    def __getitem__(self, name: str) -> Plan:
        return model_plan(self, str(name))

    def __iter__(self) -> Iterator[str]:
        """The models' names, as a mapping gives its keys."""
        return (plan.served_name for plan in self.models)

    def __len__(self) -> int:
        return len(self.models)

    def __repr__(self) -> str:
        names = ", ".join(plan.served_name for plan in self.models)
        cards = f"{len(self.cards_in_use):,} of {len(self.fleet.cards):,} cards"
        return f"<JointPlan: {names} on {cards} of {self.fleet.name}, headroom {self.headroom:.3g}>"


AnyPlan = Plan | JointPlan


def model_plan(plan: AnyPlan, name: str | None) -> Plan:
    """The plan of the model with this name. Where there is only one, it needs no name."""
    plans = {each.served_name: each for each in plan.models}
    if name is None and len(plans) > 1:
        raise InputError(f"The plan has several models: give --model, one of {', '.join(plans)}.")
    if name is not None and name not in plans:
        raise InputError(f"The plan has no model '{name}'. {suggestion(name, plans)}")
    return plan.models[0] if name is None else plans[name]


def plans_by_replica(plan: AnyPlan) -> dict[str, Plan]:
    """The plan of each replica's model, by the replica's name."""
    return {replica.name: each for each in plan.models for replica in each.replicas}
