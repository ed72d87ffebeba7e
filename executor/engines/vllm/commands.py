"""A replica as vLLM's command lines. `serve` and `export` differ only in the `Site` they give."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from math import gcd
from pathlib import Path

from mixfleet.executor.launch.base import network_environment
from mixfleet.hardware_profiles.fleet import Card, Fleet, Host
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.engines.vllm_kernels import has_sparse_mla
from mixfleet.planner.models.architecture import LinearAttention, Model
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.sources import unnamed_quantization
from mixfleet.planner.plan.placement import MTP, NGRAM, Replica, Speculation, length
from mixfleet.planner.plan.schema import Plan

VERSION = "0.35.0"  # whose source every flag and variable was checked against
PROGRAM_VARIABLE = "MIXFLEET_VLLM"

FLOAT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
KV_NAMES = {"fp8": "fp8", "int8": "int8_per_token_head", "int4": "int4_per_token_head"}
_DEVICE_VARIABLES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    # HIP's variable wins, and vLLM will not start if an inherited one differs.
    "rocm": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
}
KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# For a pool that was not planned in vLLM's blocks: it rounds down, and never hands out the first.
SPARE_KV_TOKENS = 256
LOADING_THREADS = 4  # of a GPU worker. Once it serves, it has one

Options = Iterator[tuple[str, object]]  # a switch has the value None


@dataclass(frozen=True)
class VllmNode:
    """One `vllm serve`, for consecutive ranks on one host. That of rank 0 takes the requests."""

    replica: Replica
    rank: int
    count: int  # of the replica's nodes
    host: Host
    cards: tuple[Card, ...]  # in the order of vLLM's local ranks

    @property
    def on_cpu(self) -> bool:
        return self.cards[0].type.device == "cpu"


@dataclass(frozen=True)
class Ports:
    """The ports that a replica takes on the host of its first node."""

    http: int
    meeting: int  # where its nodes find each other
    hand_off: int


@dataclass(frozen=True, kw_only=True)
class Site:
    """What the plan does not say about where a node runs."""

    listen: str  # the address for HTTP
    head: str  # the address at which the other nodes reach the first
    ports: Ports
    devices: Sequence[str] = ()  # a UUID or PCI-order index for each card; none takes all in sight
    model: str | None = None  # folders on its host; without them, vLLM downloads
    draft: str | None = None
    interface: str | None = None  # the network interface that holds the node's own address
    parser_flags: Sequence[str] = ()  # those that the model's chat template calls for


@dataclass(frozen=True)
class VllmCommand:
    arguments: Sequence[Sequence[str]]  # after the program's name: each option with its value
    environment: Mapping[str, str]
    own_address: Sequence[str]  # variables to set to the IP address at which other hosts reach it

    @property
    def words(self) -> list[str]:
        return [word for option in self.arguments for word in option]


def nodes_of(fleet: Fleet, replica: Replica) -> list[VllmNode]:
    """Divide a replica into nodes.

    vLLM starts as many workers on every node, so a host with more stages has several. So has a
    host with unlike cards, because all of a node's workers take the kernels of its first card.
    """
    cards = [fleet.cards[rank.id] for rank in replica.ranks]
    runs = groupby(cards, key=lambda card: (card.host, card.type.compute_capability))
    size = gcd(*(len(list(run)) for _, run in runs))
    groups = [tuple(cards[start : start + size]) for start in range(0, len(cards), size)]
    return [
        VllmNode(replica, rank, len(groups), fleet.hosts_by_name[group[0].host], group)
        for rank, group in enumerate(groups)
    ]


def location(model: Model) -> str:
    """A model's Hub id, or its folder. A plan may name the config file instead."""
    source = Path(model.source)
    return str(source.parent) if source.is_absolute() and source.suffix == ".json" else model.source


def command_for(plan: Plan, node: VllmNode, site: Site) -> VllmCommand:
    """The command that starts one node. The plan must have passed `plan_refusal`."""
    replica = node.replica
    if replica.role != "both" and not Path(plan.model.source).is_absolute():
        # NIXL's handshake hashes this argument, and each host may keep its downloads elsewhere.
        site = replace(site, model=None)
    options = [
        *_model(plan, site),
        *_layout(node, site),
        *_formats(plan, replica),
        *_limits(plan, node),
        *_extras(plan, replica, site),
        *_protocol(site.parser_flags),
    ]
    arguments = [
        ("serve", site.model or location(plan.model)),
        *((flag,) if value is None else (flag, _text(value)) for flag, value in options),
    ]
    environment = {"VLLM_NO_USAGE_STATS": "1", **_card_variables(node, site)}
    own_address = []
    if len(replica.stages) > 1:
        layers = (str(length(stage.layers)) for stage in replica.stages)
        environment["VLLM_PP_LAYER_PARTITION"] = ",".join(layers)
    if node.count > 1:
        own_address.append("VLLM_HOST_IP")
    else:
        environment["VLLM_HOST_IP"] = "127.0.0.1"
    # Or Gloo would listen at whatever address the host's name has, which is often 127.0.1.1.
    if interface := site.interface if node.count > 1 else "lo":
        environment |= network_environment(interface)
    if replica.role != "both":
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(site.ports.hand_off)
        own_address.append("VLLM_NIXL_SIDE_CHANNEL_HOST")
        if plan.model.architecture.has(LinearAttention):
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # the only one that NIXL transfers
    return VllmCommand(arguments, environment, own_address)


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _model(plan: Plan, site: Site) -> Options:
    yield "--served-model-name", plan.model.source
    if plan.model.revision and not site.model:
        yield "--revision", plan.model.revision
    if plan.model.architecture.vision_parameters:
        yield "--language-model-only", None  # the plan leaves no room to encode images
        yield "--mm-encoder-tp-mode", "data"  # it still builds the tower, which may not divide


def _layout(node: VllmNode, site: Site) -> Options:
    stages = node.replica.stages
    yield "--tensor-parallel-size", len(stages[0].cards)
    yield "--pipeline-parallel-size", len(stages)
    if len(node.replica.ranks) > 1:
        yield "--distributed-executor-backend", "mp"  # or it may ask Ray for cards of its choosing
    if node.count > 1:
        yield "--nnodes", node.count
        yield "--node-rank", node.rank
        yield "--master-addr", site.head
        yield "--master-port", site.ports.meeting
    if node.rank:
        yield "--headless", None
    else:
        yield "--host", site.listen
        yield "--port", site.ports.http


def _formats(plan: Plan, replica: Replica) -> Options:
    model, stage = plan.model.architecture, replica.stages[0]
    yield "--dtype", FLOAT_NAMES[stage.dtype]
    if settings := unnamed_quantization(plan.model):  # or it would load the weights unquantized
        yield "--hf-overrides", {"quantization_config": settings}
    if stage.weights not in (*FLOAT_FORMATS, model.quantization):
        yield "--quantization", "fp8_per_tensor"  # "fp8" is only for checkpoints stored so
    if stage.kv in KV_NAMES:
        yield "--kv-cache-dtype", KV_NAMES[stage.kv]
    elif stage.kv != "fp32" and (model.kv_format or has_sparse_mla(model)):
        # Or it would follow the checkpoint, or on a B200 prefer fp8.
        yield "--kv-cache-dtype", FLOAT_NAMES[stage.kv]


def _limits(plan: Plan, node: VllmNode) -> Options:
    fleet, limits, ranks = plan.fleet, node.replica.limits, node.replica.ranks
    yield "--max-model-len", limits.max_context
    yield "--max-num-seqs", limits.max_sequences
    yield "--max-num-scheduled-tokens", limits.max_batch_tokens
    step = (limits.max_batch_tokens, limits.max_sequences, node.replica.speculation)
    yield "--max-num-batched-tokens", capabilities_of(plan.engine).input_slots(*step)
    if len(node.replica.stages) > 1:
        yield "--pp-microbatch-min-tokens", 0  # or it would cut long steps by a rule of its own
    # Every worker is cut down to the smallest block count, which is that of the largest cache.
    kv_bytes = max(rank.memory.kv_bytes for rank in ranks)
    if not node.replica.kv_blocks:
        kv_bytes += kv_bytes * SPARE_KV_TOKENS // limits.kv_tokens
    yield "--kv-cache-memory-bytes", kv_bytes
    # With the cache's size given, this is only the share of each card that must be free at start.
    percent = min(100 * r.memory.used_bytes // fleet.cards[r.id].type.memory_bytes for r in ranks)
    yield "--gpu-memory-utilization", 0.01 if node.on_cpu else max(percent, 1) / 100


def _protocol(parser_flags: Sequence[str]) -> Options:
    """What our front end expects of the server."""
    yield "--generation-config", "vllm"  # or the checkpoint's own sampling defaults would apply
    # Our grammars are in the dialect of guidance. Those of vLLM's tool parsers are in xgrammar's,
    # and under "auto" a grammar goes to whichever can read it.
    config: dict[str, object] = {"backend": "auto" if parser_flags else "guidance"}
    if "--reasoning-parser" in parser_flags:
        # Ours describe the reasoning too. Otherwise vLLM would begin to apply one only after that.
        config["enable_in_reasoning"] = True
    yield "--structured-outputs-config", config
    for word, following in zip_longest(parser_flags, parser_flags[1:], fillvalue="--"):
        if word.startswith("--"):
            yield word, None if following.startswith("--") else following
    yield "--enable-prompt-tokens-details", None
    yield "--disable-uvicorn-access-log", None


def _extras(plan: Plan, replica: Replica, site: Site) -> Options:
    if plan.engine.eager:
        yield "--enforce-eager", None
    if replica.speculation:
        yield "--speculative-config", _speculation(plan, replica.speculation, site)
    if connectors := list(_kv_connectors(replica)):
        transfer = connectors[0]
        if len(connectors) > 1:
            several = {"kv_connector_extra_config": {"connectors": connectors}}
            transfer = transfer | {"kv_connector": "MultiConnector", **several}
        yield "--kv-transfer-config", transfer


def _kv_connectors(replica: Replica) -> Iterator[dict[str, object]]:
    if role := KV_ROLES.get(replica.role):
        # A prompt that vLLM recomputed would look to us like one that was transferred.
        yield {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
    if replica.host_kv_tokens:
        settings = {
            "cpu_bytes_to_use": sum(rank.memory.host_kv_bytes for rank in replica.ranks),
            "offload_prompt_only": False,  # a session's next prompt holds this answer
        }
        yield {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": settings,
        }


def _speculation(plan: Plan, speculation: Speculation, site: Site) -> dict[str, object]:
    config: dict[str, object] = {"num_speculative_tokens": speculation.tokens}
    if speculation.draft == MTP:
        if plan.model.revision and not site.model:  # the head is loaded apart from the model
            config["revision"] = plan.model.revision
        return {"method": "mtp", **config}
    if speculation.draft == NGRAM or not (draft := plan.draft_model):
        return {"method": "ngram", **config, "prompt_lookup_min": 3, "prompt_lookup_max": 8}
    if draft.revision and not site.draft:
        config["revision"] = draft.revision
    return {"method": "draft_model", "model": site.draft or location(draft), **config}


def _card_variables(node: VllmNode, site: Site) -> dict[str, str]:
    if not node.on_cpu:
        names = _DEVICE_VARIABLES[node.cards[0].type.platform]
        visible = dict.fromkeys(names, ",".join(site.devices)) if site.devices else {}
        # vLLM keeps an inherited count of threads, such as Ray's 1, and lowers only its own.
        pool = {"OMP_NUM_THREADS": str(LOADING_THREADS), "VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"}
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **visible, **pool}
    if all(card.cores for card in node.cards):
        cores = (",".join(map(str, card.cores)) for card in node.cards)
        return {"VLLM_CPU_OMP_THREADS_BIND": "|".join(cores)}
    threads = min(filter(None, (card.threads for card in node.cards)), default=None)
    pool = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **pool}  # by default it wants a socket a worker


def stated_devices(node: VllmNode) -> list[str]:
    """Name a node's cards from the fleet file alone. vLLM takes UUIDs for NVIDIA's only."""
    # Each maker's driver numbers its own cards.
    alike = [c for c in node.host.cards if c.type.platform == node.cards[0].type.platform]
    return [
        f"GPU-{card.uuid.lower().removeprefix('gpu-')}"
        if card.uuid and card.type.platform == "cuda"
        else str(alike.index(card))
        for card in node.cards
    ]


def url_of(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
