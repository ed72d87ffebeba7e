"""Engine profiles: the constants that turn a card's peaks into an engine's real speed."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import read_text
from mixfleet.common.outputs import OutputKind
from mixfleet.common.validation import (
    Count,
    Flag,
    Section,
    Several,
    Spelling,
    Text,
    check_format,
    number,
    one_of,
    validate,
)
from mixfleet.common.yaml import YamlNode, fold_key, parse_yaml
from mixfleet.hardware_profiles.fleet import CardType

PROFILE_FORMAT = 1
_PROFILES = Path(__file__).with_name("engine_profiles")
_FUSED_FORMATS = ("fp8", "int8", "int4", "w8a8")

NotNegative = Annotated[float, number(1e15, least=0)]
Positive = Annotated[float, number(1e15)]
Whole = Annotated[int, Spelling(lambda node: int(validate(NotNegative, node)))]  # such as 0 or 3e8
FusedWeights = Annotated[
    Mapping[str, NotNegative],
    Spelling(lambda node: node.fields("'fused_weights'", (), _FUSED_FORMATS)),
]
Server = Literal["native", "vllm", "none"]
Layout = Literal["free", "uniform"]
SpareLayers = Literal["first", "middle", "last"]
HeldOutBy = Literal["card", "row"]


def _choice(key: str, words: object) -> Spelling:
    return one_of(f"value of '{key}'", get_args(words))


@dataclass(frozen=True, kw_only=True)
class SpeedConstants(Section):
    """How fast an engine runs on a GPU or a CPU. Efficiencies are shares of the peak."""

    weight_efficiency: Positive  # of bandwidth, reading weights
    kv_efficiency: Positive  # of bandwidth, reading the cache
    matmul_efficiency: Positive  # of the activations' own format
    matmul_8bit_efficiency: Positive
    attention_efficiency: Positive
    # Added for each 10^15 FLOP on a Hopper card of 700 W, since cards meet their power limit
    # before their peak. It is more with less power, or with an older chip.
    power_limit_s: NotNegative = 0.0
    # 1 adds reading and arithmetic; higher overlaps them more.
    roofline_sharpness: Annotated[float, number(16)]
    tile_tokens: NotNegative = (
        0.0  # rows that a matmul pays for beyond its own, to fill its last tile
    )
    query_tile_heads: NotNegative = 0.0  # likewise, beside the query heads of a decode's KV head
    activation_passes: NotNegative = 0.0  # times that a layer's activations cross memory
    layer_overhead_s: NotNegative  # starting the kernels of a plain layer
    launch_s: NotNegative = 0.0  # the host's time to issue a plain layer, which the card's overlaps
    prefill_launch_s: NotNegative = 0.0  # more of that, in steps too large for a CUDA graph
    step_overhead_s: NotNegative  # on each stage
    sequence_overhead_s: NotNegative  # scheduling and sampling
    queue_steps: NotNegative = 1.0  # already under way when a request reaches a busy engine
    link_efficiency: Positive
    all_reduce_efficiency: Positive
    all_reduce_overhead_s: NotNegative = 0.0
    pcie_contention: NotNegative  # what each doubling beyond two cards adds to the time for a byte
    # Of overheads, launches and the energy of a FLOP, for each generation before NVIDIA's Hopper.
    older_card_slowdown: Positive = 1.0
    # These have no effect on a CPU. A slowdown multiplies the time of a kernel's arithmetic.
    host_copy_s: NotNegative = 0.14  # for 10^9 bytes of an all-reduce with no peer-to-peer access
    # Tokens favour the same experts, so n of them touch as many as n to this power would at random.
    routing_exponent: Positive = 0.95
    expert_slowdown: Positive = 1.35  # of a grouped matmul, against a dense one
    unpacking_slowdown: Positive = 1.1  # of a matmul that widens its weights as it goes
    block_fp8_slowdown: Positive = 1.4  # against scales by channel; its root on Hopper and B200
    fallback_attention_slowdown: Positive = 25.0  # on Turing, which has no FlashAttention
    latent_decode_slowdown: Positive = 4.5  # on cards that have no FlashMLA
    linear_attention_passes: NotNegative = 40.0  # times that a prompt's values cross memory
    # A CPU's, with quantized weights and fp32 activations: of bandwidth, reading the stored bytes,
    # and of the fp32 rate. A format that lacks either is taken to be as slow as unquantized.
    fp8_weight_efficiency: NotNegative = 0.0
    fp8_matmul_efficiency: NotNegative = 0.0
    int8_weight_efficiency: NotNegative = 0.0
    int8_matmul_efficiency: NotNegative = 0.0
    int4_weight_efficiency: NotNegative = 0.0
    int4_matmul_efficiency: NotNegative = 0.0
    w8a8_weight_efficiency: NotNegative = 0.0
    w8a8_matmul_efficiency: NotNegative = 0.0


def quantized_constants(weights: str) -> tuple[str, str]:
    """Return the names of a CPU's two efficiencies for weights in this format."""
    return f"{weights}_weight_efficiency", f"{weights}_matmul_efficiency"


@dataclass(frozen=True, kw_only=True)
class MemoryRules(Section):
    """What an engine keeps in a card's memory, besides the weights and the KV cache."""

    # The share of a card's free memory that the engine may fill.
    utilization: Annotated[float, number(1)]
    runtime_bytes: Whole  # context and libraries, on an accelerator
    collective_bytes: Whole  # buffers, on each accelerator of a tensor-parallel stage
    multicast_bytes: Whole = 0  # more of those, where NVSwitch reduces: from Hopper on
    link_bytes: Whole = 0  # buffers, on a stage's first accelerator, for each stage next to it
    logit_copies: Whole = 4  # of float32 logits, while the sampler sorts and filters them
    gathers_context: Flag = True  # attention copies a request's pages before it reads them
    holds_graphs: Flag = False  # inside `utilization`, as much as the native engine records
    loads_vision: Flag = False  # a checkpoint's vision tower, unless a plan turns it off
    # Whether it lays out its KV cache in groups of layers, and pads experts, as vLLM does.
    pads_layer_groups: Flag = False


@dataclass(frozen=True, kw_only=True)
class Batching(Section):
    """How the engine batches requests and splits layers when it is not given a plan."""

    max_batch_tokens: Count = 2048
    max_sequences: Count = 256
    large_card_factor: Count = 1  # on both, from 70 GiB up
    prefill_first: Flag = False  # decodes wait for prompts, and share no step with them
    reserves_output: Flag = False  # a request starts only if its whole answer will fit
    # The stages that get one more.
    spare_layers: Annotated[SpareLayers, _choice("spare_layers", SpareLayers)] = "middle"


@dataclass(frozen=True)
class ErrorSpread(Section):
    """The median and the 90th percentile of |predicted / measured - 1|."""

    median: NotNegative
    p90: NotNegative


@dataclass(frozen=True, kw_only=True)
class Evidence(Section):
    """What stands behind a set of speed constants."""

    provenance: Text  # in a sentence
    cards: Several[Text] = ()  # measured on this engine
    related_cards: Several[Text] = ()  # measured on other engines, whose fit it shares
    features: Several[Text] = ()  # of the models and layouts that were measured, such as "experts"
    borrowed: Flag = False  # all of this is another engine's
    in_sample: ErrorSpread | None = None
    held_out: ErrorSpread | None = None  # on measurements that the fit did not see
    held_out_by: Annotated[HeldOutBy, _choice("held_out_by", HeldOutBy)] = "row"


def _read_factors(node: YamlNode) -> dict[str, YamlNode]:
    return node.fields("'factors'", (), [each.name for each in fields(SpeedConstants)])


@dataclass(frozen=True, kw_only=True)
class CardCorrection(Section):
    """Factors on the speed constants for one type of card, which `calibrate` fitted to it."""

    factors: Annotated[Mapping[str, Positive], Spelling(_read_factors)]
    evidence: Evidence | None = None


Corrections = Annotated[Mapping[str, CardCorrection], Spelling(YamlNode.entries)]


@dataclass(frozen=True, kw_only=True)
class EngineProfile(Section):
    """All that the cost model knows about one serving engine."""

    what = "an engine profile"

    name: Text
    # What serves its plans, if anything can.
    server: Annotated[Server, _choice("server", Server)] = "none"
    eager: Flag = False  # vLLM is started without CUDA graphs
    # A uniform layout has one TP degree for all stages, and equal shards.
    layout: Annotated[Layout, _choice("layout", Layout)]
    memory: MemoryRules
    batching: Batching = Batching()
    # The least compute capability at which a weight format has a fused kernel.
    fused_weights: FusedWeights = field(default_factory=dict, hash=False)
    gpu: SpeedConstants
    gpu_evidence: Evidence
    cpu: SpeedConstants
    cpu_evidence: Evidence
    corrections: Corrections = field(default_factory=dict, hash=False)  # by the card type's name

    @property
    def is_native(self) -> bool:
        return self.server == "native"

    def speed(self, card: CardType) -> SpeedConstants:
        """Return the constants for this card, with any that were measured on it."""
        speed = self.cpu if card.device == "cpu" else self.gpu
        if self.was_timed_on(card):
            speed = replace(speed, **dict(card.native_speed))
        if correction := self.corrections.get(card.name):
            scaled = {name: getattr(speed, name) * by for name, by in correction.factors.items()}
            speed = replace(speed, **scaled)
        return speed

    def corrected(self, card: str, factors: Mapping[str, Any]) -> Self:
        """Return the profile with one card type's constants multiplied by these factors."""
        old = self.corrections[card].factors if card in self.corrections else {}
        new = {**old, **{name: old.get(name, 1) * by for name, by in factors.items()}}
        return replace(self, corrections={**self.corrections, card: CardCorrection(factors=new)})

    def corrected_on(self, card: CardType) -> Evidence | None:
        """Return the evidence for this card type's correction, if it has both."""
        correction = self.corrections.get(card.name)
        return correction.evidence if correction else None

    def was_timed_on(self, card: CardType) -> bool:
        """Whether the card brings constants of its own."""
        return bool(card.native_speed) and self.is_native


def read_native_speed(node: YamlNode) -> dict[str, float]:
    """Read a card's `native`, which holds any of a profile's speed constants."""
    base = YamlNode.from_data(asdict(_builtin("native").cpu), "native")
    speed = asdict(validate(SpeedConstants, _merged(base, node)))
    return {name: speed[name] for name in sorted(node.fields("'native'", optional=speed))}


def engine_names() -> list[str]:
    return sorted(path.stem for path in _PROFILES.glob("*.yaml"))


def load_engine(name_or_path: str | Path) -> EngineProfile:
    """Load a built-in profile, named in any case, or a file as `mixfleet calibrate` writes."""
    typed = str(name_or_path)
    if (name := _folded(typed)) in engine_names():
        return _builtin(name)
    path = Path(typed).expanduser()
    if path.suffix in (".yaml", ".yml") or len(path.parts) > 1 or path.is_file():
        return _read_file(path)
    raise InputError(f"unknown engine '{typed}'. {suggestion(typed, engine_names())}")


def engine_file(name_or_path: str | Path) -> Path:
    """Return the file that `load_engine` reads."""
    if (name := _folded(str(name_or_path))) in engine_names():
        return _PROFILES / f"{name}.yaml"
    return Path(name_or_path).expanduser()


def _read_file(path: Path) -> EngineProfile:
    return _read_engine(parse_yaml(read_text(path), str(path)))


def engine_to_document(engine: EngineProfile) -> dict[str, Any]:
    def plain(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: list(v) if isinstance(v, tuple) else v for k, v in pairs if v is not None}

    return {"format": PROFILE_FORMAT, **asdict(engine, dict_factory=plain)}


def engine_from_document(document: object) -> EngineProfile:
    return _read_engine(YamlNode.from_data(document, "engine"))


def engine_to_yaml(engine: EngineProfile) -> str:
    return _to_yaml(engine_to_document(engine))


def _to_yaml(document: object) -> str:
    return yaml.safe_dump(document, sort_keys=False, width=96)


def _is_saved_profile(text: str) -> bool:
    """Whether it is a whole profile, laid out as we do. A `base` or a comment shows an author."""
    try:
        node = parse_yaml(text, "the profile")
        _read_engine(node)
        return "base" not in node.entries() and _to_yaml(yaml.safe_load(text)) == text
    except (InputError, yaml.YAMLError, ValueError):
        return False


FITTED_PROFILE = OutputKind("a profile that `mixfleet calibrate` wrote", _is_saved_profile)


def accuracy_notes(engine: EngineProfile, card_types: Iterable[CardType]) -> list[str]:
    """Say where predictions for these cards come from, and how far to trust them."""
    card_types, notes = list(card_types), []
    timed = [card for card in card_types if engine.was_timed_on(card)]
    if timed_names := ", ".join(sorted({card.name for card in timed})):
        notes.append(f"Speeds on {timed_names} use figures that `mixfleet probe` measured.")
    for name, own in {card.name: engine.corrected_on(card) for card in card_types}.items():
        if own:
            notes += _evidence_notes(own, [name])
    card_types = [card for card in card_types if not engine.corrected_on(card)]
    # A CPU's own constants replace all that matter, and an accelerator's only the overheads.
    profiled = [card for card in card_types if card.device != "cpu" or card not in timed]
    for is_cpu, evidence in ((False, engine.gpu_evidence), (True, engine.cpu_evidence)):
        if names := sorted({card.name for card in profiled if (card.device == "cpu") == is_cpu}):
            notes += _evidence_notes(evidence, names)
    return notes


def _evidence_notes(evidence: Evidence, names: list[str]) -> list[str]:
    notes = [evidence.provenance]
    unseen = [name for name in names if name not in evidence.cards]
    by_card = evidence.held_out_by == "card"
    if unseen and evidence.cards:
        labels = (
            f"{name} (measured only on other engines)" if name in evidence.related_cards else name
            for name in unseen
        )
        warning = "" if by_card else ", so expect larger errors than these"
        notes.append(f"Speeds are extrapolated for {', '.join(labels)}{warning}.")
    if evidence.held_out and (unseen or not by_card):
        basis = f"{'cards' if by_card else 'measurements'} that the speed model had not seen"
        error = evidence.held_out
    elif evidence.in_sample:
        basis, error = "the measurements that the speed model was built from", evidence.in_sample
    else:
        return notes
    notes.append(
        f"On {basis}, half of its predictions were within {error.median:.0%}, "
        f"and nine in ten within {error.p90:.0%}."
    )
    return notes


def _folded(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


@cache
def _builtin(name: str) -> EngineProfile:
    return _read_file(_PROFILES / f"{name}.yaml")


def _read_engine(node: YamlNode) -> EngineProfile:
    """Read a profile. One that names a built-in one as its `base` need give only what differs."""
    typed = node.entries() if node.is_mapping else {}
    entries = {k.casefold() if k.casefold() in ("format", "base") else k: typed[k] for k in typed}
    if "format" not in entries:
        raise node.error(f"not an engine profile: it has no 'format: {PROFILE_FORMAT}'.")
    check_format(entries.pop("format"), "engine profile", PROFILE_FORMAT)
    base_name = entries.pop("base", None)
    node = replace(node, value=entries)
    if base_name is None:
        return validate(EngineProfile, node)
    base = _builtin(base_name.choice("base engine", engine_names()))
    inherited = {key: value for key, value in engine_to_document(base).items() if key != "format"}
    engine = validate(EngineProfile, _merged(YamlNode.from_data(inherited, base.name), node))
    return _without_stale_evidence(engine, base)


def _merged(base: YamlNode | None, node: YamlNode) -> YamlNode:
    """Fill in the keys that `node` leaves out, at every depth. `fused_weights` is taken whole."""
    if not (base and base.is_mapping and node.is_mapping) or base.key == "fused_weights":
        return node
    inherited, own = dict(base.entries()), {}
    for typed, child in node.entries().items():
        if child.value is not None or fold_key(typed) not in inherited:
            own[typed] = _merged(inherited.pop(fold_key(typed), None), child)
    return replace(node, value=inherited | own)


def _without_stale_evidence(engine: EngineProfile, base: EngineProfile) -> EngineProfile:
    """Drop the errors of the base's fit, which say nothing of constants that were changed."""
    for kind in ("gpu", "cpu"):
        evidence = f"{kind}_evidence"
        changed = getattr(engine, kind) != getattr(base, kind)
        if changed and getattr(engine, evidence) == getattr(base, evidence):
            said = f"{kind.upper()} speeds are those of {base.name}, with constants set by hand."
            stated: dict[str, Any] = {evidence: Evidence(provenance=said)}
            engine = replace(engine, **stated)
    return engine
