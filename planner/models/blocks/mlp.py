"""Reads MLPs, dense or a mixture of experts."""

from dataclasses import replace

from mixfleet.planner.models.architecture import DenseMlp, Experts, Routing, TensorSpec
from mixfleet.planner.models.blocks.grouped import shares_kv
from mixfleet.planner.models.blocks.tensors import MlpPart, Module, norm
from mixfleet.planner.models.config import Config

MLP = Module("mlp", "mlp")
# The names of an MLP's matrices. The last one leads back down.
GATED = ("gate_proj", "up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")
UNGATED = ("up_proj", "down_proj")


def dense(config: Config, index: int, *, may_have_bias: bool = False) -> MlpPart:
    shape = DenseMlp(config.integer("intermediate_size"), may_have_bias and config.flag("mlp_bias"))
    return shape, _matrices(MLP, config.integer("hidden_size"), shape.width, bias=shape.bias)


def mixtral_experts(config: Config, index: int) -> MlpPart:
    shape = _shape(config, config.integer("intermediate_size"))
    return shape, _routed(config, shape, "block_sparse_moe.experts.*", NUMBERED)


def qwen_experts(config: Config, index: int, *, shared: bool = False) -> MlpPart:
    skipped = (index + 1) % config.integer("decoder_sparse_step", 1) != 0
    if skipped or index in config.items("mlp_only_layers", int):
        return dense(config, index)
    shape = _shape(config, config.integer("moe_intermediate_size"))
    shape = replace(shape, routing=Routing(normalized=config.flag("norm_topk_prob", shared)))
    tensors = _routed(config, shape)
    if shared:
        hidden = config.integer("hidden_size")
        shape = replace(shape, shared_width=config.integer("shared_expert_intermediate_size"))
        tensors += _matrices(Module("mlp.shared_expert", "mlp"), hidden, shape.shared_width)
        tensors += MLP.gate("shared_expert_gate.weight", hidden)
    return shape, tensors


def deepseek_experts(
    config: Config,
    index: int,
    *,
    routed: str = "mlp.experts.*",
    shared: str = "mlp.shared_experts",
    names: tuple[str, ...] = GATED,
) -> MlpPart:
    """Dense layers, then routed experts beside any shared ones. Most newer families follow it."""
    if not _is_sparse(config, index):
        return dense(config, index)
    shape = _shape(config, config.integer("moe_intermediate_size"))
    usual_width = shape.width * config.integer("n_shared_experts", 0, least=0)
    shared_width = config.integer("shared_intermediate_size", usual_width, least=0)
    tensors = _routed(config, shape, routed, names)
    if shared_width:
        tensors += _matrices(Module(shared, "mlp"), config.integer("hidden_size"), shared_width)
    return replace(shape, shared_width=shared_width, routing=_sigmoid_routing(config)), tensors


def _is_sparse(config: Config, index: int) -> bool:
    if "mlp_layer_types" in config:
        kinds = ("dense", "sparse", "moe", "hash_moe")
        return config.layer_kind("mlp_layer_types", index, kinds) != "dense"
    if isinstance(listed := config.values.get("moe_layers_enum"), str):
        return str(index) in map(str.strip, listed.split(","))
    if "moe_layers_enum" in config:
        return index in config.items("moe_layers_enum", int)
    if isinstance(config.values.get("moe_layer_freq"), list):
        return config.layer_flag("moe_layer_freq", index)
    return index >= config.integer("first_k_dense_replace", least=0)


def _sigmoid_routing(config: Config) -> Routing:
    return Routing(
        scoring="sigmoid",
        normalized=config.flag("norm_topk_prob"),
        gain=config.number("routed_scaling_factor", 1),
        groups=config.integer("n_group", 1),
        active_groups=config.integer("topk_group", 1),
    )


def gpt_oss_experts(config: Config, index: int) -> MlpPart:
    """Read experts that are stacked in one tensor, and that have biases, as does their router."""
    hidden = config.integer("hidden_size")
    shape = _shape(config, config.integer("intermediate_size"))
    stacked = Module("mlp.experts", "experts", shape.count)
    tensors = [
        *MLP.gate("router.weight", hidden * shape.count),
        *MLP.vector("router.bias", shape.count),
        *stacked.column("gate_up_proj", hidden, 2 * shape.width, "mlp"),
        *stacked.vector("gate_up_proj_bias", 2 * shape.width, "mlp"),
        *stacked.row("down_proj", shape.width, hidden, "mlp"),
        *stacked.vector("down_proj_bias", hidden),
    ]
    return shape, [replace(t, name=t.name.replace("_proj.weight", "_proj")) for t in tensors]


def llama4_experts(config: Config, index: int) -> MlpPart:
    """Experts in every so many layers, with one shared expert of their width."""
    if "moe_layers" in config:
        is_sparse = index in config.items("moe_layers", int)
    else:
        is_sparse = (index + 1) % config.integer("interleave_moe_layer_step", 1) == 0
    if not is_sparse:
        return dense(config.respelt({"intermediate_size_mlp": "intermediate_size"}), index)
    shape = _shape(config, config.integer("intermediate_size"))
    shared = _matrices(
        Module("mlp.shared_expert", "mlp"), config.integer("hidden_size"), shape.width
    )
    return replace(shape, shared_width=shape.width), _routed(config, shape) + shared


def gemma4(config: Config, index: int) -> MlpPart:
    """A dense MLP. Where experts run beside it, it counts as their shared expert."""
    if config.flag("use_double_wide_mlp") and shares_kv(config, index):
        config = config.overridden({"intermediate_size": 2 * config.integer("intermediate_size")})
    mlp, tensors = dense(config, index)
    if not config.flag("enable_moe_block"):
        return mlp, tensors
    hidden, router = config.integer("hidden_size"), Module("router", "mlp")
    shape = _shape(config, config.integer("moe_intermediate_size"))
    tensors += _matrices(Module("experts.*", "experts", shape.count), hidden, shape.width)
    tensors += router.gate("proj.weight", hidden * shape.count)
    tensors += router.vector("scale", hidden) + router.vector("per_expert_scale", shape.count)
    for name in (
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
    ):
        tensors.append(norm(name, hidden, "mlp"))
    return replace(shape, shared_width=mlp.width), tensors


def nemotron(config: Config, index: int) -> MlpPart:
    """An MLP or experts of two matrices, or neither. Experts may work in a narrower space."""
    hidden, bias = config.integer("hidden_size"), config.flag("mlp_bias")
    kind = config.items("layer_types", str)[index]
    if kind == "mlp":
        width = config.integer("intermediate_size")
        return DenseMlp(width, bias), _matrices(MLP, hidden, width, UNGATED, bias)
    if kind != "moe":
        return DenseMlp(0), []
    shape = replace(
        _shape(config, config.integer("moe_intermediate_size")),
        shared_width=config.integer("moe_shared_expert_intermediate_size"),
        routing=_sigmoid_routing(config),
        latent=config.integer("moe_latent_size") if "moe_latent_size" in config else None,
    )
    tensors = _routed(config, shape, names=UNGATED)
    tensors += _matrices(
        Module("mlp.shared_experts", "mlp"), hidden, shape.shared_width, UNGATED, bias
    )
    if shape.latent:
        tensors += MLP.column("fc1_latent_proj", hidden, shape.latent, "none", bias)
        tensors += MLP.column("fc2_latent_proj", shape.latent, hidden, "none", bias)
    return shape, tensors


def _shape(config: Config, width: int) -> Experts:
    spellings = ("n_routed_experts", "num_local_experts")
    count = config.integer(next((key for key in spellings if key in config), "num_experts"))
    return Experts(count, config.integer("num_experts_per_tok", most=count), width)


def _routed(
    config: Config, shape: Experts, name: str = "mlp.experts.*", names: tuple[str, ...] = GATED
) -> list[TensorSpec]:
    """The routed experts, and the router that stands beside them."""
    hidden, experts = config.integer("hidden_size"), Module(name, "experts", shape.count)
    router = Module(name.partition(".")[0], "mlp").gate("gate.weight", hidden * shape.count)
    return router + _matrices(experts, shape.latent or hidden, shape.width, names)


def _matrices(
    module: Module, hidden: int, width: int, names: tuple[str, ...] = GATED, bias: bool = False
) -> list[TensorSpec]:
    *ups, down = names
    tensors = [tensor for up in ups for tensor in module.column(up, hidden, width, "mlp", bias)]
    return tensors + module.row(down, width, hidden, "mlp", bias)
