"""What the user asks for: the flags of `plan`, checked and completed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import inf
from pathlib import Path
from typing import Any, Literal, TypedDict

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.engines import EngineProfile, load_engine
from mixfleet.hardware_profiles.fleet import CardType, Fleet, Pin, Role
from mixfleet.hardware_profiles.fleet_file.defaults import DURATION_KEYS, read_defaults
from mixfleet.planner.cost.kv_pool import kv_layout
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.cost.queueing import ServingConfig
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture, Model
from mixfleet.planner.models.formats import FormatChoice
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import MTP, NGRAM, PAGE_TOKENS, Formats, Speculation
from mixfleet.planner.workload.from_trace import with_arrivals, with_poisson_arrivals, workload_of
from mixfleet.planner.workload.sessions import DEFAULT_THINK_TIME_S, Sessions
from mixfleet.planner.workload.traces import read_trace
from mixfleet.planner.workload.workload import Slo, Workload, workload_of_sessions

Objective = Literal["throughput", "latency", "cost"]
Disaggregate = Literal["auto", "never", "always"]

DEFAULT_CONTEXT = 8192
AUTO_TPOT_S = 0.1  # ten tokens a second, which is about as fast as people read
MAX_MEAN_OUTPUT_TOKENS = 131_072  # planning simulates hundreds of answers, token by token
ASSUMED_ACCEPTANCE = 0.6
ASSUMED_MTP_ACCEPTANCE = 0.7  # the head was trained with the model, and sees its hidden state
DRAFT_TOKENS = (1, 2, 4)
MTP_DRAFT_TOKENS = (1, 2, 3)  # a head is trained for one token a module, and fades beyond
_PASSED_ON = {"objective", "rate", "weights", "kv", "speculate", "acceptance", "disaggregate"}
_PASSED_ON |= {"max_weight_share", "advise", "survive"}
# A flag wins over the defaults that describe the workload in another way.
_OVERRULES = {
    "input_tokens": ("trace", "arrivals"),
    "output_tokens": ("trace", "arrivals"),
    "trace": ("input_tokens", "output_tokens", "turns", "think_time"),
    "turns": ("trace", "arrivals", "prefix_hit_rate"),
    "prefix_hit_rate": ("turns", "think_time"),
}


class PlanFlags(TypedDict, total=False):
    """The flags of `mixfleet plan`. Each overrides the fleet file's `defaults`, unless None."""

    model: str | Path | None
    input_tokens: int | None
    output_tokens: int | None
    trace: str | Path | None
    arrivals: Literal["trace", "poisson"] | None
    turns: int | None
    think_time: float | str | None  # seconds, or text with a unit
    prefix_hit_rate: float | None
    max_context: int | None
    ttft: float | str | None
    tpot: float | str | None  # also "auto" or "none"
    percentile: float | None
    objective: Objective | None
    rate: float | None
    survive: int | None
    weights: Sequence[str] | str | None
    kv: Sequence[str] | str | None
    speculate: str | Path | None
    acceptance: float | None
    disaggregate: Disaggregate | None
    engine: str | Path | None
    max_weight_share: float | None
    advise: bool | None


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Everything that a plan is made from, with the defaults filled in."""

    fleet: Fleet
    name: str = ""  # if it is one of the fleet file's `models`
    model: Model
    engine: EngineProfile
    workload: Workload
    max_context: int
    targets: Slo
    auto_tpot: bool = False  # the TPOT target is ours, and gives way if the cards cannot reach it
    objective: Objective = "throughput"
    rate: float | None = None
    rate_given: bool = False  # as a flag, so that even a plan for throughput must hold it
    survive: int = 0
    running: tuple[Pin, ...] = ()  # replicas to keep, where that costs little
    weights: tuple[str | None, ...] = (None,)  # None is the checkpoint's own
    kv: tuple[str | None, ...] = (None,)
    speculate: str | None = None
    acceptance: float | None = None  # `acceptance_of` assumes one
    draft: Model | None = None
    disaggregate: Disaggregate = "auto"
    max_weight_share: float = 1.0
    latency_s: float = inf  # the most that a mean request may take, for the latency objective
    replay_rate: float | None = None  # about what a trace's bursts are scaled to; None ignores them
    advise: bool = False
    compare: bool = True  # with every baseline, and not just with those that could be the plan
    engine_named: bool = True  # or else it is the default, which gives way to one that can serve
    to_serve: bool = False  # at once, by `mixfleet serve`
    notes: tuple[str, ...] = ()

    @cached_property
    def card_types(self) -> list[CardType]:
        """The fleet's, by name."""
        types = {card.type for card in self.fleet.cards.values()}
        return sorted(types, key=lambda card: (card.name, repr(card)))

    @property
    def drafts(self) -> list[str]:
        """Every draft that is asked for, by the flags or by a pin."""
        pinned = (str(pin.speculation["draft"]) for pin in self.fleet.pins if pin.speculation)
        return sorted(set(filter(None, [self.speculate, *pinned])))

    @property
    def draft_architecture(self) -> Architecture | None:
        return self.draft.architecture if self.draft else None

    @property
    def pins_a_phase(self) -> bool:
        return any(pin.role != "both" for pin in self.fleet.pins)

    @property
    def may_join_phases(self) -> bool:
        """Whether a plan may do without disaggregation."""
        return self.disaggregate != "always" and not self.pins_a_phase

    @property
    def formats(self) -> list[FormatChoice]:
        return [self.format_choice(*pair) for pair in product(self.weights, self.kv)]

    def without_bursts(self) -> "PlanOptions":
        return replace(self, workload=with_poisson_arrivals(self.workload), replay_rate=None)

    def format_choice(self, weights: str | None, kv: str | None) -> FormatChoice:
        own = self.model.architecture
        widens = capabilities_of(self.engine).cpu_widens_bf16
        return FormatChoice(weights or own.quantization, kv or own.kv_format, widens)

    def serving_config(
        self,
        role: Role,
        workload: Workload,
        max_context: int,
        formats: FormatChoice,
        speculation: Speculation | None,
    ) -> ServingConfig:
        return ServingConfig(
            workload,
            max_context,
            self.targets,
            role,
            formats,
            speculation,
            self.latency_s,
            self.kv_transfer_token_s(formats.kv),
            batching_rule=capabilities_of(self.engine).batching_rule,
            replay_rate=self.replay_rate,
        )

    def kv_transfer_token_s(self, kv: str | None) -> float:
        """The time for one token's cache to cross the fastest NIC; zero on a single host."""
        if len(self.fleet.hosts) == 1:
            return 0.0
        model = self.model.architecture
        formats = Formats(dtype=model.dtype, weights=model.dtype, kv=kv or model.dtype)
        whole = ModelShard(model, split_stage(model, [1])[0], formats)
        size = kv_layout(self.engine, whole).transfer_size((0, len(model.layers)))
        prompt = self.workload.input_tokens
        bandwidth = max(host.nic.bandwidth_bytes_s for host in self.fleet.hosts)
        sent_bytes = size.total_bytes(prompt) / prompt
        return sent_bytes / (bandwidth * self.engine.gpu.link_efficiency)

    @property
    def speculations(self) -> list[Speculation | None]:
        """What a replica may do: not speculate, or draft each of a few numbers of tokens."""
        if not (draft := self.speculate):
            return [None]
        depths: Sequence[int] = DRAFT_TOKENS
        if draft == MTP:
            depths = [n for n in MTP_DRAFT_TOKENS if suits_mtp_head(self.model.architecture, n)]
        return [None, *(Speculation(draft, n, self.acceptance_of(draft)) for n in depths)]

    def acceptance_of(self, draft: str) -> float:
        """The acceptance that the user gave, or else the one assumed for this kind of draft."""
        if self.acceptance is not None:
            return self.acceptance
        return ASSUMED_MTP_ACCEPTANCE if draft == MTP else ASSUMED_ACCEPTANCE


def suits_mtp_head(model: Architecture, tokens: int) -> bool:
    """Whether the head can draft so many: one token a module, or whole rounds of them all."""
    modules = max(model.mtp_modules, 1)
    return tokens <= modules or tokens % modules == 0


def make_options(fleet: Fleet, flags: Mapping[str, object]) -> PlanOptions:
    """Checks the flags, and completes them from the fleet file's `defaults`."""
    given = _checked(flags)
    chosen: dict[str, Any] = overlaid(fleet.defaults, given)
    if "model" not in chosen:
        raise InputError(
            "Which model? Give --model, or 'model' under 'defaults' in the fleet file."
        )
    if chosen.get("objective") == "cost" and "rate" not in chosen:
        raise InputError("--objective cost needs --rate, the requests a second to hold.")
    if chosen.get("percentile") == 100:
        raise InputError("--percentile must be below 100: random arrivals have no worst case.")
    for pin in fleet.pins:
        if pin.role != "both" and chosen.get("disaggregate") == "never":
            raise InputError(
                f"{pin.origin}: a {pin.role} replica needs split phases, but disaggregate is never."
            )
    if chosen.get("survive"):
        _check_survivable(fleet, chosen)
        chosen["disaggregate"] = "never"

    model = load_model(chosen["model"])
    workload, max_context, notes = _within_context(_workload(chosen), fleet, model, chosen)
    if chosen.get("prefix_hit_rate") and not workload.prefix_hit_rate:
        notes += ("The trace's hash_ids give its prefixes, so prefix_hit_rate is not used.",)
    if workload.output_tokens > MAX_MEAN_OUTPUT_TOKENS:
        raise InputError(
            f"Answers average {workload.output_tokens:,.0f} tokens, and planning can simulate at "
            f"most {MAX_MEAN_OUTPUT_TOKENS:,}. Plan for shorter ones, with a --max-context that "
            "holds the longest."
        )
    tpot = chosen.get("tpot", "auto")
    if workload.has_one_token_answers:
        if not isinstance(tpot, str):
            notes += ("Answers of one token have no TPOT, so that target is not used.",)
        tpot = "none"
    auto_tpot = tpot == "auto"
    tpot_s = AUTO_TPOT_S if auto_tpot else None if isinstance(tpot, str) else tpot
    options = PlanOptions(
        fleet=fleet,
        model=model,
        engine=load_engine(chosen.get("engine", "native")),
        engine_named="engine" in chosen,
        workload=workload,
        max_context=max_context,
        targets=Slo(chosen.get("ttft"), tpot_s, chosen.get("percentile", 99.0)),
        auto_tpot=auto_tpot,
        rate_given="rate" in given,
        running=fleet.current,
        notes=notes,
        **{name: value for name, value in chosen.items() if name in _PASSED_ON},
    )
    _check_formats(options)
    return _with_draft(options)


def overlaid(defaults: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    """The flags that were given, and the defaults that they do not overrule."""
    overruled = {name for flag in given for name in _OVERRULES.get(flag, ())}
    return {name: value for name, value in defaults.items() if name not in overruled} | dict(given)


def _check_survivable(fleet: Fleet, chosen: Mapping[str, Any]) -> None:
    if (count := chosen["survive"]) >= len(fleet.hosts):
        raise InputError(
            f"--survive {count} needs at least {count + 1} hosts, "
            f"and {fleet.name} has {len(fleet.hosts)}."
        )
    if chosen.get("disaggregate") == "always" or any(pin.role != "both" for pin in fleet.pins):
        raise InputError(
            "--survive keeps prefill and decode together. Drop --disaggregate always, and pin no "
            "replica to a single phase."
        )


def _checked(flags: Mapping[str, object]) -> dict[str, object]:
    """Reads the flags as if they were a fleet file's `defaults`, so that both follow one rule."""
    nodes = {}
    for name, value in flags.items():
        if name not in PlanFlags.__annotations__:
            raise InputError(
                f"Unknown flag '{name}'. {suggestion(name, PlanFlags.__annotations__)}"
            )
        if value is not None:
            seconds = name in DURATION_KEYS and not isinstance(value, str | bool)
            text = f"{value:.9f} s" if seconds else value
            nodes[name] = YamlNode.from_data(text, f"--{name.replace('_', '-')}", name)
    return read_defaults(YamlNode(nodes, "flags"), folder=None)


def _workload(chosen: Mapping[str, Any]) -> Workload:
    """The workload that the flags describe: by a trace, by sessions, or by two lengths."""
    lengths = {name: chosen[name] for name in ("input_tokens", "output_tokens") if name in chosen}
    hit_rate = chosen.get("prefix_hit_rate", 0.0)
    if "think_time" in chosen and "turns" not in chosen:
        raise InputError("--think-time needs --turns, the requests in a session.")
    if "trace" in chosen:
        if lengths:
            raise InputError("A trace gives the lengths: drop --input-tokens and --output-tokens.")
        if "turns" in chosen:
            raise InputError("A trace gives its own sessions: drop --turns and --think-time.")
        trace = read_trace(chosen["trace"])
        workload = with_arrivals(workload_of(trace), trace, chosen.get("arrivals"))
        all_named = workload.traffic and all(request.blocks for request in trace.requests)
        return replace(workload, prefix_hit_rate=0.0 if all_named else hit_rate)
    if chosen.get("arrivals") == "trace":
        raise InputError("--arrivals trace needs --trace, a file of requests with time stamps.")
    workload = Workload(**lengths, prefix_hit_rate=hit_rate)
    if chosen.get("turns", 1) == 1:
        return workload
    if hit_rate:
        raise InputError("With --turns the hit rate is predicted: drop --prefix-hit-rate.")
    think_time_s = chosen.get("think_time", DEFAULT_THINK_TIME_S)
    return workload_of_sessions(Sessions(chosen["turns"], think_time_s, *workload.requests[0]))


def _within_context(
    workload: Workload, fleet: Fleet, model: Model, chosen: Mapping[str, Any]
) -> tuple[Workload, int, tuple[str, ...]]:
    """The part of the workload that is served, the context limit, and notes on them."""
    most = model.architecture.max_context
    today = (pin.limits.get("max_context", 0) for pin in fleet.current)  # which clients count on
    usual = min(max(DEFAULT_CONTEXT, workload.longest, *today), most)
    max_context = chosen.get("max_context") or usual
    if max_context > most:
        raise InputError(f"--max-context is {max_context:,}, but the model's limit is {most:,}.")
    if max_context < PAGE_TOKENS:
        raise InputError(f"--max-context must be at least {PAGE_TOKENS}.")
    if not workload.sessions and chosen.keys().isdisjoint(
        ("trace", "input_tokens", "output_tokens")
    ):
        pinned = (
            pin.limits.get(name) for pin in fleet.pins for name in ("max_context", "kv_tokens")
        )
        room = min([max_context, *filter(None, pinned)])
        if workload.longest > room:
            workload = replace(workload, input_tokens=room // 2, output_tokens=max(room // 8, 1))
        whose = "a pinned replica's" if room < max_context else "a"
        assumed = f"{workload.input_tokens:,} tokens in and {workload.output_tokens:,} out"
        if workload.longest < Workload().longest:
            assumed += f", to fit {whose} context of {room:,}"
        return workload, max_context, (f"No workload was given, so it assumes {assumed}.",)
    if workload.longest <= max_context:
        return workload, max_context, ()
    limit = "the model's limit" if max_context == most else "--max-context"
    if workload.sessions:
        raise InputError(
            f"A session's last turn has {workload.longest:,} tokens, which is more than {limit}, "
            f"{max_context:,}. Give fewer --turns, or shorter lengths: they are of each turn."
        )
    if not (fitting := workload.between(0, max_context)):
        raise InputError(
            f"Requests of {min(map(sum, workload.requests)):,} tokens are longer than "
            f"{limit}, {max_context:,}."
        )
    share = 1 - len(fitting.requests) / len(workload.requests)
    note = f"{share:.1%} of the trace's requests exceed {max_context:,} tokens, and are left out."
    return fitting, max_context, (note,)


def _check_formats(options: PlanOptions) -> None:
    own = options.model.architecture.quantization
    asked = [*options.weights, *(pin.weights for pin in options.fleet.pins)]
    if own and (other := next((name for name in asked if name not in (None, own)), None)):
        raise InputError(
            f"{options.model.source} is stored in {own}, and cannot be held in {other}. "
            "Name the unquantized model to choose its format."
        )


def _with_draft(options: PlanOptions) -> PlanOptions:
    if not (sources := set(options.drafts)):
        return options
    architecture = options.model.architecture
    if MTP in sources and not architecture.mtp_layers:
        stored = options.model.stored
        why = (
            "in its files, though its config has one"
            if stored and stored.lacks_mtp
            else "that mixfleet knows"
        )
        raise InputError(
            f"{options.model.source} has no multi-token prediction (MTP) head {why}. "
            "Speculate with ngram or a draft model."
        )
    if len(models := sorted(sources - {NGRAM, MTP})) > 1:
        raise InputError(f"A plan has one draft model, not both {models[0]} and {models[1]}.")
    draft = load_model(models[0]) if models else None
    if draft and draft.architecture.vocab != architecture.vocab:
        raise InputError(
            f"The draft model has a vocabulary of {draft.architecture.vocab:,}, "
            f"and {options.model.source} one of {architecture.vocab:,}. They must be the same."
        )
    return replace(options, draft=draft, notes=(*options.notes, *_assumed_acceptance(options)))


def _assumed_acceptance(options: PlanOptions) -> Iterator[str]:
    """A note that says which acceptance is assumed, if any is."""
    pinned = filter(None, (pin.speculation for pin in options.fleet.pins))
    drafts = [options.speculate, *(str(p["draft"]) for p in pinned if "acceptance" not in p)]
    assumed = sorted({options.acceptance_of(draft) for draft in drafts if draft})
    if assumed and options.acceptance is None:
        values = ", or for MTP ".join(map(str, assumed))
        yield f"Draft acceptance is assumed to be {values}; give yours with --acceptance."
