"""Engine profiles: the constants that turn a card's peaks into an engine's real speed."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import check_format, read_text
from mixfleet.common.outputs import OutputKind
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.hardware_profiles.records import read_record

PROFILE_FORMAT = 1
_PROFILES = Path(__file__).with_name("engine_profiles")
_POSITIVE = {"positive": True}


@dataclass(frozen=True, kw_only=True)
class SpeedConstants:
    """Efficiencies are shares of the card's or the link's peak."""

    weight_efficiency: float = field(metadata=_POSITIVE)  # of bandwidth, reading weights
    kv_efficiency: float = field(metadata=_POSITIVE)  # of bandwidth, reading the cache
    matmul_efficiency: float = field(metadata=_POSITIVE)  # of the activations' own format
    matmul_8bit_efficiency: float = field(metadata=_POSITIVE)
    attention_efficiency: float = field(metadata=_POSITIVE)
    # Added for each 10^15 FLOP, since the fastest cards meet their power limit before their peak.
    power_limit_s: float = 0.0
    # 1 adds reading and arithmetic; higher overlaps them more.
    roofline_sharpness: float = field(metadata=_POSITIVE | {"most": 16})
    tile_tokens: float = 0.0  # rows that a matmul pays for beyond its own, to fill its last tile
    query_tile_heads: float = 0.0  # likewise, beside the query heads of a decode's KV head
    activation_passes: float = 0.0  # times that a layer's activations cross memory
    layer_overhead_s: float  # starting the kernels of a plain layer
    launch_s: float = 0.0  # the host's time to issue a plain layer, which the card's overlaps
    prefill_launch_s: float = 0.0  # more of that, in steps too large for a CUDA graph
    step_overhead_s: float  # on each stage
    sequence_overhead_s: float  # scheduling and sampling
    queue_steps: float = 1.0  # already under way when a request reaches a busy engine
    link_efficiency: float = field(metadata=_POSITIVE)
    all_reduce_efficiency: float = field(metadata=_POSITIVE)
    all_reduce_overhead_s: float = 0.0
    pcie_contention: float  # what each doubling beyond two cards adds to the time for a byte
    # Of overheads and launches, on all but NVIDIA's cards from Hopper on, with their newer hosts.
    older_card_slowdown: float = field(default=1.0, metadata=_POSITIVE)
    # A CPU's, with quantized weights and fp32 activations: of bandwidth, reading the stored bytes,
    # and of the fp32 rate. A format that lacks either is taken to be as slow as unquantized.
    fp8_weight_efficiency: float = 0.0
    fp8_matmul_efficiency: float = 0.0
    int8_weight_efficiency: float = 0.0
    int8_matmul_efficiency: float = 0.0
    int4_weight_efficiency: float = 0.0
    int4_matmul_efficiency: float = 0.0
    w8a8_weight_efficiency: float = 0.0
    w8a8_matmul_efficiency: float = 0.0


def quantized_constants(weights: str) -> tuple[str, str]:
    """The names of a CPU's two efficiencies for weights in this format."""
    return f"{weights}_weight_efficiency", f"{weights}_matmul_efficiency"


@dataclass(frozen=True, kw_only=True)
class MemoryRules:
    # The share of a card's free memory that the engine may fill.
    utilization: float = field(metadata=_POSITIVE | {"most": 1})
    runtime_bytes: int  # context and libraries, on an accelerator
    collective_bytes: int  # buffers, on each accelerator of a tensor-parallel stage
    multicast_bytes: int = 0  # more of those, where NVSwitch reduces: from Hopper on
    logit_copies: int = 4  # of float32 logits, while the sampler sorts and filters them
    gathers_context: bool = True  # attention copies a request's pages before it reads them
    loads_vision: bool = False  # a checkpoint's vision tower, though only text is served
    pads_layer_groups: bool = False  # full and sliding layers share pages in groups of one size


@dataclass(frozen=True, kw_only=True)
class Batching:
    """What the engine does when it is not given a plan."""

    max_batch_tokens: int = field(default=2048, metadata=_POSITIVE)
    max_sequences: int = field(default=256, metadata=_POSITIVE)
    large_card_factor: int = field(default=1, metadata=_POSITIVE)  # on both, from 70 GiB up
    prefill_first: bool = False  # decodes wait for prompts, and share no step with them
    reserves_output: bool = False  # a request starts only if its whole answer will fit
    spare_layers: Literal["first", "middle", "last"] = "middle"  # the stages that get one more


@dataclass(frozen=True)
class ErrorSpread:
    """Of |predicted / measured - 1|."""

    median: float
    p90: float


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What stands behind a set of speed constants."""

    provenance: str  # in a sentence
    cards: tuple[str, ...] = ()  # measured on this engine
    related_cards: tuple[str, ...] = ()  # measured on other engines, whose fit it shares
    in_sample: ErrorSpread | None = None
    held_out: ErrorSpread | None = None  # on measurements that the fit did not see
    held_out_by: Literal["card", "row"] = "row"


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    name: str
    server: Literal["native", "vllm", "none"] = "none"  # what serves its plans, if anything can
    eager: bool = False  # vLLM is started without CUDA graphs
    layout: Literal["free", "uniform"]  # uniform: one TP degree for all stages, and equal shards
    memory: MemoryRules
    batching: Batching = Batching()
    # The least compute capability at which a weight format has a fused kernel.
    fused_weights: Mapping[str, float] = field(
        default_factory=dict, hash=False, metadata={"keys": ("fp8", "int8", "int4", "w8a8")}
    )
    gpu: SpeedConstants
    gpu_evidence: Evidence
    cpu: SpeedConstants
    cpu_evidence: Evidence

    @property
    def is_native(self) -> bool:
        return self.server == "native"

    def speed(self, card: CardType) -> SpeedConstants:
        speed = self.cpu if card.device == "cpu" else self.gpu
        return replace(speed, **dict(card.native_speed)) if self.was_timed_on(card) else speed

    def was_timed_on(self, card: CardType) -> bool:
        """Whether the card brings constants of its own."""
        return bool(card.native_speed) and self.is_native


def read_native_speed(node: YamlNode) -> tuple[tuple[str, float], ...]:
    """Any of a profile's speed constants."""
    speed = read_record(SpeedConstants, node, "'native'", _builtin("native").cpu)
    given = node.fields("'native'", optional=asdict(speed))
    return tuple((name, getattr(speed, name)) for name in sorted(given))


def engine_names() -> list[str]:
    return sorted(path.stem for path in _PROFILES.glob("*.yaml"))


def load_engine(name_or_path: str | Path) -> EngineProfile:
    """A built-in profile, named in any case, or a file such as `mixfleet calibrate` writes."""
    typed = str(name_or_path)
    if (name := _folded(typed)) in engine_names():
        return _builtin(name)
    path = Path(typed).expanduser()
    if path.suffix in (".yaml", ".yml") or len(path.parts) > 1 or path.is_file():
        return _read_file(path)
    raise InputError(f"unknown engine '{typed}'. {suggestion(typed, engine_names())}")


def engine_file(name_or_path: str | Path) -> Path:
    """The file that `load_engine` reads."""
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
    """Where predictions for these cards come from, and how far to trust them."""
    card_types, notes = list(card_types), []
    timed = [card for card in card_types if engine.was_timed_on(card)]
    if timed_names := ", ".join(sorted({card.name for card in timed})):
        notes.append(f"Speeds on {timed_names} use figures that `mixfleet probe` measured.")
    # A CPU's own constants replace all that matter, and an accelerator's only the overheads.
    profiled = [card for card in card_types if card.device != "cpu" or card not in timed]
    on_cpu = {card.name: card.device == "cpu" for card in profiled}
    for cpu, evidence in enumerate((engine.gpu_evidence, engine.cpu_evidence)):
        if names := sorted(name for name in on_cpu if on_cpu[name] == cpu):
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
        basis, error = f"{'cards' if by_card else 'measurements'} left out of", evidence.held_out
    elif evidence.in_sample:
        basis, error = "the measurements in", evidence.in_sample
    else:
        return notes
    notes.append(
        f"On {basis} that fit, half of the predictions were within {error.median:.0%}, "
        f"and nine in ten within {error.p90:.0%}."
    )
    return notes


def _folded(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


@cache
def _builtin(name: str) -> EngineProfile:
    return _read_file(_PROFILES / f"{name}.yaml")


def _read_engine(node: YamlNode) -> EngineProfile:
    """A profile that names a built-in one as its `base` need give only what differs."""
    typed = node.entries() if node.is_mapping else {}
    entries = {k.casefold() if k.casefold() in ("format", "base") else k: typed[k] for k in typed}
    if "format" not in entries:
        raise node.error(f"not an engine profile: it has no 'format: {PROFILE_FORMAT}'.")
    check_format(entries.pop("format"), "engine profile", PROFILE_FORMAT)
    base = None
    if "base" in entries:
        base = _builtin(entries.pop("base").choice("base engine", engine_names()))
    engine: EngineProfile = read_record(
        EngineProfile, replace(node, value=entries), "an engine profile", base
    )
    return _without_stale_evidence(engine, base) if base else engine


def _without_stale_evidence(engine: EngineProfile, base: EngineProfile) -> EngineProfile:
    """The errors of a fit say nothing of constants that were changed since."""
    for kind in ("gpu", "cpu"):
        evidence = f"{kind}_evidence"
        changed = getattr(engine, kind) != getattr(base, kind)
        if changed and getattr(engine, evidence) == getattr(base, evidence):
            said = f"{kind.upper()} speeds are those of {base.name}, with constants set by hand."
            stated: dict[str, Any] = {evidence: Evidence(provenance=said)}
            engine = replace(engine, **stated)
    return engine
