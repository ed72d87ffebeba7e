"""From the flags of `estimate`, or a row of measurements, to a replica and its load."""

from dataclasses import dataclass, replace
from math import ceil
from numbers import Integral

from mixfleet.common.errors import InputError, suggestion
from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType, Link
from mixfleet.hardware_profiles.fleet_file.defaults import KV_FORMATS, WEIGHT_FORMATS
from mixfleet.hardware_profiles.links import (
    DEFAULT_NETWORK,
    default_link_name,
    link_profile,
    parse_network,
)
from mixfleet.planner.engines.kv_layout import Running
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.estimate.closed_form import ROUNDS, Mode, UniformLoad
from mixfleet.planner.estimate.replica import KvCapacity, UniformReplica, kv_capacity
from mixfleet.planner.estimate.vision import VisionMemory, vision_memory
from mixfleet.planner.models.architecture import Architecture, Model
from mixfleet.planner.models.formats import FormatChoice, stage_formats
from mixfleet.planner.models.sharding import max_ranks
from mixfleet.planner.plan.placement import Formats, Limits

MAX_CARDS = 1024
MAX_COUNT = 100_000_000  # of tokens or requests
_LARGE_CARD_BYTES = 70 * 2**30
# Of its answer, that a running request holds in an engine that preempts: half on average if the
# requests are out of step, and all of it at the end if they are in step.
_OUTPUT_HELD = 0.75


@dataclass(frozen=True, kw_only=True)
class EstimateOptions:
    """The flags of `estimate`. None is the default of the engine, the card or the checkpoint.

    `concurrency` is closed-loop clients, or with `static` one batch started together. Without it,
    everything is queued at once. `max_context` is by default one request's length.
    """

    model: Model
    card: CardType
    tp: int = 1
    pp: int = 1
    hosts: int = 1
    link: str | None = None
    p2p: bool | None = None
    network: str | None = None
    weights: str | None = None
    kv: str | None = None
    input_tokens: int = 1024
    output_tokens: int = 256
    concurrency: int | None = None
    static: bool = False
    memory_utilization: float | None = None
    max_context: int | None = None
    max_batch_tokens: int | None = None

    @property
    def mode(self) -> Mode:
        return "static" if self.static else "clients" if self.concurrency else "queued"


@dataclass(frozen=True)
class ResolvedEstimate:
    replica: UniformReplica
    capacity: KvCapacity
    max_context: int
    load: UniformLoad | None  # None if the longest request does not fit
    kv_limited: bool  # the pool holds fewer requests than are offered


def resolve(options: EstimateOptions, engine: EngineProfile) -> ResolvedEstimate:
    """Checks the options, and works out the replica, its KV capacity and the load that it runs."""
    _check_counts(options)
    replica, batching = _replica(options, engine), capabilities_of(engine).batching
    prompt, answer = options.input_tokens, options.output_tokens
    if options.memory_utilization is not None:
        rules = replace(engine.memory, utilization=options.memory_utilization)
        engine = replace(engine, memory=rules)
    factor = batching.large_card_factor if replica.card.memory_bytes >= _LARGE_CARD_BYTES else 1
    batch_tokens = options.max_batch_tokens or batching.max_batch_tokens * factor
    sequences = min(batching.max_sequences * factor, batch_tokens)
    max_context = options.max_context or prompt + answer
    limits = Limits(sequences, batch_tokens, max(max_context, prompt + answer), 0, options.pp)
    generated = answer * (1 if batching.reserves_output else _OUTPUT_HELD)
    vision = VisionMemory()
    if engine.memory.loads_vision:
        vision = vision_memory(options.model, options.tp, batch_tokens)
    held = kv_capacity(replica, engine, limits, Running(1, prompt + generated, generated), vision)
    if not held.sequences:
        return ResolvedEstimate(replica, held, max_context, None, kv_limited=True)

    offered = min(options.concurrency or sequences, sequences)
    running = min(offered, held.sequences)
    requests = options.concurrency or ROUNDS * running
    load = UniformLoad(requests, running, prompt, answer, batch_tokens)
    return ResolvedEstimate(replica, held, max_context, load, kv_limited=running < offered)


def _check_counts(options: EstimateOptions) -> None:
    cards = ("tp", "pp", "hosts")
    others = ("input_tokens", "output_tokens", "concurrency", "max_context", "max_batch_tokens")
    for name in cards + others:
        count, most = getattr(options, name), MAX_CARDS if name in cards else MAX_COUNT
        if count is not None and not 1 <= count <= most:
            raise InputError(f"{name.replace('_', '-')} must be from 1 to {most:,}, not {count}.")
        if name in cards and not isinstance(count, Integral):
            raise InputError(f"{name} must be a whole number, not {count}.")
    if (share := options.memory_utilization) is not None and not 0 < share <= 1:
        raise InputError(f"memory-utilization must be above 0 and at most 1, not {share}.")
    if options.static and not options.concurrency:
        raise InputError("a static batch needs a concurrency, which is its size.")


def _replica(options: EstimateOptions, engine: EngineProfile) -> UniformReplica:
    model, tp, pp, hosts = options.model.architecture, options.tp, options.pp, options.hosts
    card = options.card
    if tp * pp % hosts:
        raise InputError(f"{tp * pp} cards (tp {tp} x pp {pp}) do not divide among {hosts} hosts.")
    if pp > len(model.layers):
        raise InputError(f"pp {pp} is more than the model's {len(model.layers)} layers.")
    _check_tp(model, tp, engine)
    network = parse_network(options.network) if options.network else DEFAULT_NETWORK
    link = _link(options.link, card, min(tp, tp * pp // hosts))
    link = replace(link, p2p=options.p2p).among([card])
    return UniformReplica(
        model, card, tp, pp, hosts, link, network, _formats(options, card, engine)
    )


def _check_tp(model: Architecture, tp: int, engine: EngineProfile) -> None:
    if tp > max_ranks(model):
        raise InputError(f"tp {tp} is too many: the model splits at most {max_ranks(model)} ways.")
    capabilities = capabilities_of(engine)
    if refusal := capabilities.tp_refusal(model, tp):
        degrees = (n for n in range(1, model.heads + 1) if not capabilities.tp_refusal(model, n))
        raise InputError(
            f"{engine.name} cannot split this model {tp} ways: {refusal}. "
            f"Choose tp from {', '.join(map(str, degrees))}, or the native engine."
        )


def _link(name: str | None, card: CardType, cards: int) -> Link:
    """The named link; by default NVLink on a board that always has it, or else its PCIe."""
    if name is None:
        name = "nvlink" if card.nvlink_bytes_s and not card.nvlink_pairs_only else "pcie"
    if name.strip().casefold() == "nvlink-pairs":
        bridge = link_profile("nvlink", [card] * min(cards, 2))
        if cards <= 2:
            return bridge
        return replace(_link("pcie", card, cards), nvlink_islands=ceil(cards / 2))
    if name.strip().casefold() == "pcie":
        name = default_link_name([card])
    return link_profile(name, [card] * cards)


def _formats(options: EstimateOptions, card: CardType, engine: EngineProfile) -> Formats:
    model = options.model.architecture
    weights = _format("weights", options.weights, WEIGHT_FORMATS) or model.quantization
    kv = _format("kv", options.kv, KV_FORMATS) or model.kv_format
    choice = FormatChoice(weights, kv, capabilities_of(engine).cpu_widens_bf16)
    if formats := stage_formats(choice, model.dtype, [card]):
        return formats
    raise InputError(f"{card.name} has no {weights} arithmetic. Choose other weights.")


def _format(what: str, typed: str | None, known: tuple[str, ...]) -> str | None:
    if typed is None or (name := typed.strip().casefold()) in known:
        return typed and name
    raise InputError(f"unknown {what} format '{typed}'. {suggestion(typed, known)}")
