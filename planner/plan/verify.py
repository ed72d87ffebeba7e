"""Verifies a plan from its own numbers.

It shares no code with the search or with the cost model, so that a mistake in either shows here.
The arithmetic is therefore written a second time on purpose.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isclose

from mixfleet.hardware_profiles.fleet import CardType, Fleet
from mixfleet.hardware_profiles.fleet_file.defaults import MAX_THINK_TIME_S, MAX_TURNS
from mixfleet.hardware_profiles.fleet_file.schema import MAX_DRAFT_TOKENS, MAX_MICROBATCHES
from mixfleet.planner.models.architecture import (
    Architecture,
    Attention,
    CompressedAttention,
    Experts,
    GroupedAttention,
    LatentAttention,
    LinearAttention,
    NoAttention,
)
from mixfleet.planner.plan.placement import MTP, PAGE_TOKENS, Rank, Replica, Span, Stage
from mixfleet.planner.plan.schema import JointPlan, Plan

_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "w8a8": 8, "int4": 4}
_FLOATS = ("fp32", "bf16", "fp16")
_COMPRESSED_VECTOR_BYTES = 584  # in vLLM, whatever the KV format

_TokenCache = GroupedAttention | LatentAttention | CompressedAttention


def faults(plan: Plan) -> list[str]:
    """List everything that is wrong with the plan. The list is empty if it is sound."""
    found = [*_fleet_faults(plan), *_workload_faults(plan)]
    if found:
        return found
    found += [*_routing_faults(plan.replicas), *_offload_faults(plan)]
    sound = set()  # a large fleet repeats a few replicas thousands of times
    for replica in plan.replicas:
        found += (f"{replica.name}: {fault}" for fault in _host_faults(plan, replica))
        if (key := _likeness(plan, replica)) not in sound:
            if own := [f"{replica.name}: {fault}" for fault in _replica_faults(plan, replica)]:
                found += own
            else:
                sound.add(key)
    return found


def joint_faults(plan: JointPlan) -> list[str]:
    """List what is wrong with the way that several models share a fleet. `faults` checks each."""
    names = Counter(each.name for each in plan.models)
    if not names or not all(each.name and (each.rate or 0) > 0 for each in plan.models):
        return ["it needs models, each with a name and a rate above 0"]
    names_of_replicas = Counter(replica.name for replica in plan.replicas)
    given = Counter(card for each in plan.models for card in each.fleet.cards)
    listed = Counter([*plan.cards_in_use, *(card.id for card in plan.idle)])
    found = [f"two models are called {name}" for name, times in names.items() if times > 1]
    found += (f"two replicas are called {name}" for name, n in names_of_replicas.items() if n > 1)
    found += (
        f"card {card} is given to {times} models" for card, times in given.items() if times > 1
    )
    found += (
        f"card {card} is not in the fleet"
        for card in given | listed
        if card not in plan.fleet.cards
    )
    found += (f"card {c} must be either used or idle" for c in plan.fleet.cards if listed[c] != 1)
    return found or list(_overbooked_links(plan))


def _overbooked_links(plan: JointPlan) -> Iterator[str]:
    def links(fleet: Fleet) -> Iterator[tuple[str, float]]:
        for host in fleet.hosts:
            yield f"the NIC of {host.name}", host.nic.bandwidth_bytes_s
        for zones in fleet.zone_links:
            yield f"the link of {' and '.join(zones.between)}", zones.link.bandwidth_bytes_s

    booked: dict[str, float] = defaultdict(float)
    for name, bandwidth in (link for each in plan.models for link in links(each.fleet)):
        booked[name] += bandwidth
    for name, bandwidth in links(plan.fleet):
        if booked[name] > 1.001 * bandwidth:
            yield f"the models count on {booked[name] / bandwidth:.0%} of {name}"


def _likeness(plan: Plan, replica: Replica) -> object:
    """Return a key that is equal for replicas whose shards and memory must check alike."""

    def rank_key(rank: Rank) -> object:
        card = plan.fleet.cards[rank.id]
        spans = (rank.heads, rank.kv_heads, rank.mlp, rank.vocab)
        return id(card.type), card.reserved_bytes, rank.type, spans, rank.memory

    stages = ((s.layers, s.dtype, s.weights, s.kv, *map(rank_key, s.cards)) for s in replica.stages)
    limits = replica.limits, replica.kv_blocks, replica.host_kv_tokens, replica.idle_sessions
    return *limits, replica.speculation, replica.weights, replica.kv, *stages


def _fleet_faults(plan: Plan) -> Iterator[str]:
    if not plan.replicas:
        yield "there are no replicas"
    listed = Counter(rank.id for replica in plan.replicas for rank in replica.ranks)
    listed.update(card.id for card in plan.idle)
    for card, times in listed.items():
        if card not in plan.fleet.cards:
            yield f"card {card} is not in the fleet"
        elif times > 1:
            yield f"card {card} is listed {times} times"
    yield from (f"card {c} is neither used nor idle" for c in plan.fleet.cards if c not in listed)


def _workload_faults(plan: Plan) -> Iterator[str]:
    workload, targets = plan.workload, plan.targets
    lengths = [workload.input_tokens, workload.output_tokens, *map(min, workload.lengths)]
    if min(lengths) < 1 or not 0 <= workload.prefix_hit_rate <= 1:
        yield "the workload needs lengths of at least 1, and a prefix hit rate from 0 to 1"
    if workload.traffic is not None and not workload.traffic.is_valid:
        yield (
            "the workload's traffic needs columns of one length, times that rise from 0, lengths "
            "of at least 1, and blocks that are shared only with earlier requests"
        )
    if (sessions := workload.sessions) and not (
        1 <= sessions.turns <= MAX_TURNS
        and 0 <= sessions.think_time_s <= MAX_THINK_TIME_S
        and min(sessions.input_tokens, sessions.output_tokens) >= 1
    ):
        yield (
            f"the workload's sessions need 1 to {MAX_TURNS:,} turns, lengths of at least 1, and a "
            "think time of at most a day"
        )
    if not 0 < targets.percentile < 100 or plan.predicted.requests_per_s <= 0:
        yield "the percentile must be between 0 and 100, and the predicted rate above 0"


def _routing_faults(replicas: Sequence[Replica]) -> Iterator[str]:
    roles = {replica.name: replica.role for replica in replicas}
    if len(roles) < len(replicas):
        yield "two replicas have the same name"
    arriving = sum(replica.share for replica in replicas if replica.role != "decode")
    if not isclose(arriving, 1, abs_tol=1e-3) or any(replica.share < 0 for replica in replicas):
        yield f"the shares of arriving requests add up to {arriving:.3f}, not 1"
    fed = {name for replica in replicas for name in replica.hands_off_to}
    for replica in replicas:
        if (replica.role == "prefill") != bool(replica.hands_off_to):
            yield f"{replica.name}: prefill replicas, and only they, must hand off to others"
        if any(roles.get(name) != "decode" for name in replica.hands_off_to):
            yield f"{replica.name}: it hands off to something that is not a decode replica"
        if replica.role == "decode" and replica.name not in fed:
            yield f"{replica.name}: nothing hands off to it"


def _offload_faults(plan: Plan) -> Iterator[str]:
    taken: Counter[str] = Counter()
    for rank in (rank for replica in plan.replicas for rank in replica.ranks):
        taken[plan.fleet.cards[rank.id].host] += rank.memory.host_kv_bytes
    for host in plan.fleet.hosts:
        if (excess := taken[host.name] - host.kv_offload_bytes) > 0:
            yield f"the replicas on {host.name} take {excess:,} bytes more than its kv_offload"


def _host_faults(plan: Plan, replica: Replica) -> Iterator[str]:
    for stage in replica.stages:
        cards = [plan.fleet.cards[rank.id] for rank in stage.cards]
        if len({(card.host, card.type.platform) for card in cards}) > 1:
            yield f"the cards of {_name(stage)} differ in host or in device type"


def _replica_faults(plan: Plan, replica: Replica) -> Iterator[str]:
    model, limits = plan.model.architecture, replica.limits
    if not _tiles([stage.layers for stage in replica.stages], len(model.layers)):
        yield f"its stages do not hold each of the {len(model.layers)} layers once, in order"
        return
    if min(vars(limits).values()) < 1 or limits.kv_tokens % PAGE_TOKENS:
        yield f"its limits must be positive, and kv_tokens a multiple of {PAGE_TOKENS}"
    if replica.idle_sessions < 0:
        yield "its idle_sessions must not be negative"
    if limits.max_context > min(limits.kv_tokens, model.max_context):
        yield f"max_context is more than kv_tokens, or than the model's {model.max_context:,}"
    if (blocks := replica.kv_blocks) is not None:
        if not plan.engine.memory.pads_layer_groups:
            yield f"it has kv_blocks, and the {plan.engine.name} engine keeps no such blocks"
        elif blocks < 2 or any(rank.memory.kv_bytes % blocks for rank in replica.ranks):
            yield f"kv_blocks is {blocks:,}, but must be 2 or more, and divide each card's kv_bytes"
    if replica.host_kv_tokens < 0 or replica.host_kv_tokens % PAGE_TOKENS:
        yield f"host_kv_tokens must be 0 or a positive multiple of {PAGE_TOKENS}"
    if limits.microbatches > MAX_MICROBATCHES:
        yield f"it has {limits.microbatches:,} microbatches, and the limit is {MAX_MICROBATCHES:,}"
    if speculation := replica.speculation:
        if speculation.tokens > MAX_DRAFT_TOKENS:
            yield f"it drafts {speculation.tokens:,} tokens, and the limit is {MAX_DRAFT_TOKENS}"
        if speculation.tokens < 1 or not 0 <= speculation.acceptance <= 1:
            yield "speculation needs at least one token, and an acceptance from 0 to 1"
        if speculation.uses_draft_model and not plan.draft_model:
            yield "it speculates with a model that the plan does not describe"
        if speculation.draft == MTP and not model.mtp_layers:
            yield "it speculates with an MTP head, and the model has none"
    for stage in replica.stages:
        if not {stage.weights, stage.kv} <= _BITS.keys() or stage.dtype not in _FLOATS:
            yield f"{_name(stage)} has an unknown format"
        elif any(
            held != chosen and not (held == stage.dtype and chosen == model.dtype)
            for held, chosen in ((stage.weights, replica.weights), (stage.kv, replica.kv))
        ):
            yield f"{_name(stage)} does not have the replica's formats"
        elif shard_faults := list(_shard_faults(model, stage)):
            yield from shard_faults
        else:
            for rank in stage.cards:
                yield from (f"{rank.id} {f}" for f in _memory_faults(plan, replica, stage, rank))


def _name(stage: Stage) -> str:
    return f"the stage with layers {stage.layers[0]} to {stage.layers[1]}"


def _tiles(spans: Sequence[Span], total: int) -> bool:
    """Whether the spans cover 0 to `total` once, in order."""
    edges = [0, *(end for _, end in spans)]
    starts_match = [start for start, _ in spans] == edges[:-1]
    return starts_match and edges[-1] == total and all(start < end for start, end in spans)


def _shard_faults(model: Architecture, stage: Stage) -> Iterator[str]:
    for axis, total in (("heads", model.heads), ("mlp", model.mlp_width), ("vocab", model.vocab)):
        if not _tiles([getattr(rank, axis) for rank in stage.cards], total):
            yield f"the cards of {_name(stage)} do not divide '{axis}' from 0 to {total}"
    queries = model.heads // model.kv_heads
    for rank in stage.cards:
        (low, high), (kv_low, kv_high) = rank.heads, rank.kv_heads
        whole_groups = (low, high) == (kv_low * queries, kv_high * queries)
        inside_one = low // queries == kv_low == (high - 1) // queries == kv_high - 1
        if not (whole_groups or inside_one):
            yield f"{rank.id} does not hold the KV heads that its query heads read"
        if rank.mlp[0] % model.quantization_group:
            yield f"{rank.id} cuts the MLP inside a quantization group"


def _memory_faults(plan: Plan, replica: Replica, stage: Stage, rank: Rank) -> Iterator[str]:
    card, memory, limits = plan.fleet.cards[rank.id], rank.memory, replica.limits
    model = plan.model.architecture
    if rank.type != card.type.name or not card.type.flops(stage.dtype):
        yield f"is not of type {rank.type}, or cannot compute in {stage.dtype}"
    if memory.usable_bytes > card.free_bytes:
        yield f"is given {memory.usable_bytes:,} bytes, but has {card.free_bytes:,}"
    if memory.used_bytes > memory.usable_bytes:
        yield f"is {memory.used_bytes - memory.usable_bytes:,} bytes over its memory"
    if memory.weights_bytes > plan.max_weight_share * card.type.memory_bytes:
        yield "holds more weights than max_weight_share allows"

    shares = {"none": 1.0, "vocab": _size(rank.vocab) / model.vocab}
    shares |= {"heads": _size(rank.heads) / model.heads, "mlp": _size(rank.mlp) / model.mlp_width}
    shares |= {"kv_heads": _size(rank.kv_heads) / model.kv_heads, "key_heads": shares["heads"]}
    if key_heads := model.linear_key_heads:  # it has those whose middle lies among its heads
        middles = ((index + 0.5) * model.heads / key_heads for index in range(key_heads))
        shares["key_heads"] = sum(rank.heads[0] < at <= rank.heads[1] for at in middles) / key_heads
    weights = _weights_bytes(model, stage.layers, stage.weights, stage.dtype, shares)
    cache = _cache_bytes(model, stage.layers, stage.kv, shares, replica, card.type)
    offloaded = cache * replica.host_kv_tokens / max(limits.kv_tokens, 1)
    if replica.kv_blocks:  # vLLM fits its blocks to the bytes, so it needs only some
        offloaded = min(offloaded, replica.host_kv_tokens)
    last = stage.layers[1] == len(model.layers)
    if last and replica.speculation:
        draft_weights, draft_cache = _draft_bytes(plan, replica, rank, shares)
        weights, cache = weights + draft_weights, cache + draft_cache
    # Gate, up and the two multiplied, beside the residual stream and its normalised copies.
    mlps = [layer.mlp for layer in model.layers[slice(*stage.layers)]]
    width = max(mlp.width * (mlp.active if isinstance(mlp, Experts) else 1) for mlp in mlps)
    values = 4 * model.hidden + 3 * width * shares["mlp"]
    workspace = limits.max_batch_tokens * values * _BITS[stage.dtype] / 8
    if card.type.device != "cpu":
        workspace += plan.engine.memory.runtime_bytes
    if last:
        workspace += min(limits.max_sequences, limits.max_batch_tokens) * model.vocab * 4
    for what, charged, needed in (
        ("weights", memory.weights_bytes, weights),
        ("KV", memory.kv_bytes, cache),
        ("KV in host memory", memory.host_kv_bytes, offloaded),
        ("workspace", memory.workspace_bytes, workspace),
    ):
        if charged < needed - 2:
            yield f"is charged {charged:,} bytes for {what}, but needs at least {needed:,.0f}"


def _draft_bytes(
    plan: Plan, replica: Replica, rank: Rank, shares: dict[str, float]
) -> tuple[float, float]:
    """Count the least weights and cache that a rank of the last stage holds for drafting.

    An MTP head is cut as the model is. Of a draft model, the leader holds at least an even part,
    and all of it unless the engine's layouts are uniform.
    """
    model, stage = plan.model.architecture, replica.stages[-1]
    if replica.speculation and replica.speculation.draft == MTP:
        embedding = model.embedding if len(replica.stages) > 1 else ()
        draft = replace(model, layers=model.mtp_layers, embedding=embedding, head=(), tied=False)
        held_as = stage.weights
    elif replica.uses_draft_model and plan.draft_model and rank is stage.cards[0]:
        draft = plan.draft_model.architecture
        holders = len(stage.cards) if plan.engine.layout == "uniform" else 1
        shares = dict.fromkeys(shares, 1 / holders) | {"none": 1.0}
        shares["vocab"] = draft.vocab // holders / draft.vocab
        held_as = draft.quantization or stage.dtype
    else:
        return 0.0, 0.0
    span = (0, len(draft.layers))
    weights = _weights_bytes(draft, span, held_as, stage.dtype, shares)
    card = plan.fleet.cards[rank.id].type
    return weights, _cache_bytes(draft, span, stage.kv, shares, replica, card)


def _size(span: Span) -> int:
    return span[1] - span[0]


def _weights_bytes(
    model: Architecture, layers: Span, weights: str, dtype: str, shares: dict[str, float]
) -> float:
    """Count a rank's bytes of weights, less the scales of formats that are made while loading."""
    first, last = layers[0] == 0, layers[1] == len(model.layers)
    ends = [*model.head] if last else []
    if first:
        ends += model.embedding[1:] if last and model.tied else model.embedding
    total = 0.0
    for tensor in [*ends, *(t for layer in model.layers[slice(*layers)] for t in layer.tensors)]:
        if tensor.quantized:
            size = float(tensor.quantized_bytes)
        else:
            in_layer = tensor.block not in ("embedding", "head")
            shrinks = in_layer and tensor.matrix and not model.quantization
            bits = _BITS[weights if shrinks else dtype]
            if tensor.block == "head" and tensor.matrix and weights != dtype:
                bits = min(bits, _BITS[model.dtype])
            size = tensor.parameters * bits / 8
        total += size * shares[tensor.split]
    return total


def _cache_bytes(
    model: Architecture,
    layers: Span,
    kv: str,
    shares: dict[str, float],
    replica: Replica,
    card: CardType,
) -> float:
    """Count a rank's bytes of cache for these layers."""
    heads_share = shares["heads"]
    limits, attentions = replica.limits, [each.attention for each in model.layers[slice(*layers)]]
    if replica.kv_blocks:
        longest = sum(_vllm_request_bytes(a, kv, heads_share, replica, card) for a in attentions)
        return longest * limits.kv_tokens / limits.max_context
    total, sequences = 0.0, limits.max_sequences + replica.idle_sessions
    for attention in attentions:
        if isinstance(attention, LinearAttention):
            total += attention.state_bytes * shares["key_heads"] * 2 * sequences
        elif not isinstance(attention, NoAttention):
            vectors, values = _vectors_per_token(attention, heads_share)
            values += _indexer_keys_per_token(attention) * _indexer_width(attention)
            scales_bytes = 2 * vectors if _BITS[kv] == 8 else 0
            kept = limits.kv_tokens
            if isinstance(attention, GroupedAttention) and attention.window:
                kept = min(kept, 2 * sequences * attention.window + limits.max_batch_tokens)
            total += (values * _BITS[kv] / 8 + scales_bytes) * kept
    return total


def _vllm_request_bytes(
    attention: Attention, kv: str, heads_share: float, replica: Replica, card: CardType
) -> float:
    """Count what one layer holds of a request of `max_context` in vLLM, before any padding."""
    limits, on_cpu = replica.limits, card.device == "cpu"
    if isinstance(attention, NoAttention):
        return 0.0
    if isinstance(attention, LinearAttention):
        drafts = replica.speculation.tokens if replica.speculation else 0
        return attention.state_bytes * heads_share * (drafts + (2 if on_cpu else 3))
    kept = limits.max_context
    if attention.window:
        steps_in_flight = len(replica.stages) + (0 if on_cpu else 1)
        kept = min(kept, attention.window + steps_in_flight * limits.max_batch_tokens)
    keys = _indexer_keys_per_token(attention) * limits.max_context
    vectors, values = _vectors_per_token(attention, heads_share)
    if isinstance(attention, GroupedAttention):
        scales_bytes = 4 * vectors if kv in ("int8", "int4") else 0
        return kept * (values * _BITS[kv] / 8 + scales_bytes) + keys * 2 * _indexer_width(attention)
    keys_bytes = keys * (_indexer_width(attention) + 4)  # in fp8, with a scale
    if isinstance(attention, CompressedAttention):
        summaries = limits.max_context / attention.ratio if attention.ratio else 0
        return (kept + summaries) * _COMPRESSED_VECTOR_BYTES + keys_bytes
    major = int(card.compute_capability or 0)
    if attention.indexer and kv == "fp8" and (major == 12 or (major == 9 and attention.rope_dim)):
        # A scale for each 128 values, and RoPE in 16 bits.
        return kept * (attention.kv_rank * 132 / 128 + 2 * attention.rope_dim) + keys_bytes
    return kept * values * _BITS[kv] / 8 + keys_bytes


def _vectors_per_token(attention: _TokenCache, heads_share: float) -> tuple[float, float]:
    """Count the keys, values or latents that a rank keeps for a token, and the numbers in them."""
    if isinstance(attention, LatentAttention):
        return 1, attention.kv_rank + attention.rope_dim
    if isinstance(attention, CompressedAttention):
        vectors = 1 + (1 / attention.ratio if attention.ratio else 0)
        return vectors, vectors * attention.head_dim
    kv_heads = 0 if attention.shares_kv else max(attention.kv_heads * heads_share, 1)
    width = attention.head_dim + (attention.value_dim or attention.head_dim)
    return 2 * kv_heads, kv_heads * width


def _indexer_keys_per_token(attention: _TokenCache) -> float:
    indexer = attention.indexer
    return 1 / indexer.pool if indexer and not indexer.shared else 0.0


def _indexer_width(attention: _TokenCache) -> int:
    return attention.indexer.head_dim if attention.indexer else 0
