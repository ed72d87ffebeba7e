"""Reads a layer's blocks from a config: its attention, its MLP and the rotary embedding.

A reader takes the config and a layer's index, and returns the block's shape and its tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mixfleet.planner.models.architecture import (
    Attention,
    Block,
    DenseMlp,
    Experts,
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
    Rope,
    Routing,
    Split,
    TensorSpec,
)
from mixfleet.planner.models.config import Config


@dataclass(frozen=True)
class Module:
    """Makes the tensors below a name such as `self_attn`, each with its tensor-parallel split."""

    name: str
    block: Block
    copies: int = 1

    def column(
        self, name: str, inputs: int, outputs: int, split: Split, bias: bool = False
    ) -> list[TensorSpec]:
        """A projection whose outputs are divided, and its bias with them."""
        weight = TensorSpec(
            f"{self.name}.{name}.weight",
            self.copies * inputs * outputs,
            self.block,
            split,
            shape=(outputs, inputs),
        )
        return [weight, *(self.vector(f"{name}.bias", outputs, split) if bias else [])]

    def row(
        self, name: str, inputs: int, outputs: int, split: Split, bias: bool = False
    ) -> list[TensorSpec]:
        """A projection whose inputs are divided. Its bias follows the all-reduce, so is whole."""
        (weight,) = self.column(name, inputs, outputs, split)
        return [
            replace(weight, cut_by_inputs=True),
            *(self.vector(f"{name}.bias", outputs) if bias else []),
        ]

    def gate(self, name: str, parameters: int) -> list[TensorSpec]:
        """A small matrix, such as a router, that every rank holds and no quantizer touches."""
        return [TensorSpec(f"{self.name}.{name}", parameters, self.block, "none")]

    def vector(self, name: str, parameters: int, split: Split = "none") -> list[TensorSpec]:
        full_name = f"{self.name}.{name}"
        return [TensorSpec(full_name, self.copies * parameters, self.block, split, matrix=False)]


def norm(name: str, width: int, block: Block) -> TensorSpec:
    return TensorSpec(f"{name}.weight", width, block, "none", matrix=False)


def module_name(tensor: TensorSpec) -> str:
    return tensor.name.removesuffix(".weight")


# Attention

AttentionPart = tuple[Attention, list[TensorSpec]]
Slides = Callable[[Config, int], bool]  # a family's rule where the config has no `layer_types`
Switch = bool | str  # fixed by the family, or the config key that sets it

SELF_ATTN = Module("self_attn", "attention")
INDEXER = Module("self_attn.indexer", "attention")
LINEAR_ATTN = Module("linear_attn", "attention")
SPARSE_KINDS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


def always_slides(config: Config, index: int) -> bool:
    return True


def slides_from_max_window_layers(config: Config, index: int) -> bool:
    return index >= config.integer("max_window_layers", 28, least=0)


def slides_by_pattern(config: Config, index: int) -> bool:
    return (index + 1) % config.integer("sliding_window_pattern", 2) != 0


def grouped(
    config: Config,
    index: int,
    *,
    qkv_bias: Switch = "attention_bias",
    out_bias: Switch = "attention_bias",
    qk_norm: Switch = False,
    windowed: Switch = True,
    slides: Slides | None = None,
    gated: bool = False,
    sinks: bool = False,
) -> AttentionPart:
    """Read multi-head or grouped-query attention (GQA), with any sliding window."""

    def on(switch: Switch) -> bool:
        return config.flag(switch) if isinstance(switch, str) else switch

    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.fail(f"{heads} attention heads do not divide among {kv_heads} KV heads.")
    head_dim = config.integer("head_dim", hidden // heads)
    window = _window(config, index, slides) if slides and on(windowed) else None
    shape = GroupedAttention(
        heads, kv_heads, head_dim, window, on(qkv_bias), on(out_bias), on(qk_norm), sinks=sinks
    )
    queries, keys = heads * head_dim, kv_heads * head_dim
    tensors = [
        *SELF_ATTN.column("q_proj", hidden, queries * (2 if gated else 1), "heads", shape.qkv_bias),
        *SELF_ATTN.column("k_proj", hidden, keys, "kv_heads", shape.qkv_bias),
        *SELF_ATTN.column("v_proj", hidden, keys, "kv_heads", shape.qkv_bias),
        *SELF_ATTN.row("o_proj", queries, hidden, "heads", shape.out_bias),
    ]
    if shape.qk_norm:
        tensors += SELF_ATTN.vector("q_norm.weight", head_dim)
        tensors += SELF_ATTN.vector("k_norm.weight", head_dim)
    if sinks:
        tensors += SELF_ATTN.vector("sinks", heads, "heads")
    return shape, tensors


def chatglm(config: Config, index: int) -> AttentionPart:
    if not config.flag("multi_query_attention"):
        config = config.overridden({"num_key_value_heads": None})
    return grouped(config, index, out_bias=False)


def _window(config: Config, index: int, slides: Slides) -> int | None:
    if "layer_types" in config:
        kind = config.layer_kind("layer_types", index, ("full_attention", "sliding_attention"))
        sliding = kind == "sliding_attention"
    else:
        sliding = slides(config, index)
    return config.integer("sliding_window") if sliding and "sliding_window" in config else None


def latent(config: Config, index: int, *, sparse: bool = False) -> AttentionPart:
    """Read multi-head latent attention (MLA), with an indexer if it is `sparse`."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    bias = config.flag("attention_bias")
    indexer, tensors = _indexer(config, index) if sparse else (None, [])
    shape = LatentAttention(
        heads,
        kv_rank=config.integer("kv_lora_rank"),
        rope_dim=config.integer("qk_rope_head_dim", least=0),
        nope_dim=config.integer("qk_nope_head_dim"),
        value_dim=config.integer("v_head_dim"),
        indexer=indexer,
    )
    queries = heads * (shape.nope_dim + shape.rope_dim)
    if "q_lora_rank" in config:
        q_rank = config.integer("q_lora_rank")
        tensors += SELF_ATTN.column("q_a_proj", hidden, q_rank, "none", bias)
        tensors += SELF_ATTN.vector("q_a_layernorm.weight", q_rank)
        tensors += SELF_ATTN.column("q_b_proj", q_rank, queries, "heads")
    else:
        tensors += SELF_ATTN.column("q_proj", hidden, queries, "heads")
    cached, expanded = shape.cache_spec().width, heads * (shape.nope_dim + shape.value_dim)
    tensors += SELF_ATTN.column("kv_a_proj_with_mqa", hidden, cached, "none", bias)
    tensors += SELF_ATTN.vector("kv_a_layernorm.weight", shape.kv_rank)
    tensors += SELF_ATTN.column("kv_b_proj", shape.kv_rank, expanded, "heads")
    tensors += SELF_ATTN.row("o_proj", heads * shape.value_dim, hidden, "heads", bias)
    return shape, tensors


def _indexer(config: Config, index: int) -> tuple[Indexer, list[TensorSpec]]:
    """Read an indexer. It is whole on every rank, as all ranks must pick the same tokens."""
    indexer = Indexer(
        top_k=config.integer("index_topk"),
        heads=config.integer("index_n_heads"),
        head_dim=config.integer("index_head_dim"),
        pool=config.integer("index_kpool", 1),
        shared=_shares_indexer(config, index),
    )
    if indexer.shared:
        return indexer, []
    hidden, width = config.integer("hidden_size"), indexer.head_dim
    tensors = [
        *INDEXER.column("wq_b", config.integer("q_lora_rank"), indexer.heads * width, "none"),
        *INDEXER.column("wk", hidden, width, "none"),
        *INDEXER.vector("k_norm.weight", width),
        *INDEXER.vector("k_norm.bias", width),
        *INDEXER.gate("weights_proj.weight", hidden * indexer.heads),
    ]
    if "index_kpool" in config:
        tensors += INDEXER.vector("index_kpool_compress_ape", indexer.pool * width)
        tensors += INDEXER.gate("index_kpool_compress_gate", hidden * width)
    return indexer, tensors


def _shares_indexer(config: Config, index: int) -> bool:
    key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    if key not in config:
        offset = config.integer("index_skip_topk_offset", 2, least=0)
        return max(index - offset + 1, 0) % config.integer("index_topk_freq", 1) != 0
    if isinstance(letters := config.values[key], str):
        config = config.overridden({key: list(letters)})
    return config.layer_kind(key, index, ("full", "shared", "F", "S")) in ("shared", "S")


def qwen_hybrid(config: Config, index: int, *, fused: bool = False) -> AttentionPart:
    """Gated DeltaNet layers, with gated full attention between them."""
    if not _is_linear(config, index, ("full_attention",)):
        return grouped(config, index, qk_norm=True, gated=True)
    hidden, heads = config.integer("hidden_size"), config.integer("linear_num_value_heads")
    key_dim = config.integer("linear_key_head_dim")
    value_dim = config.integer("linear_value_head_dim")
    kernel = config.integer("linear_conv_kernel_dim")
    values = heads * value_dim
    channels = 2 * config.integer("linear_num_key_heads") * key_dim + values
    if fused:
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    tensors = [
        *LINEAR_ATTN.vector("conv1d.weight", channels * kernel, "heads"),
        *LINEAR_ATTN.vector("dt_bias", heads, "heads"),
        *LINEAR_ATTN.vector("A_log", heads, "heads"),
        *LINEAR_ATTN.vector("norm.weight", value_dim),
        *LINEAR_ATTN.row("out_proj", values, hidden, "heads"),
    ]
    for name, outputs in inputs.items():
        tensors += LINEAR_ATTN.column(f"in_proj_{name}", hidden, outputs, "heads")
    return _linear(heads, key_dim, value_dim, channels, kernel), tensors


def glm_hybrid(config: Config, index: int) -> AttentionPart:
    """Kimi delta attention layers, with sparse latent attention between them."""
    if not _is_linear(config, index, SPARSE_KINDS):
        return latent(config, index, sparse=True)
    hidden, nested = config.integer("hidden_size"), config.section("linear_attn_config")
    heads = nested.integer("num_heads", config.integer("linear_num_heads"))
    head_dim = nested.integer("head_dim", config.integer("linear_head_dim"))
    kernel = nested.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim"))
    width = heads * head_dim
    tensors = [
        *SELF_ATTN.vector("conv1d.weight", 3 * width * kernel, "heads"),
        *SELF_ATTN.vector("dt_bias", width, "heads"),
        *SELF_ATTN.vector("A_log", heads, "heads"),
        *SELF_ATTN.vector("o_norm.weight", head_dim),
        *SELF_ATTN.column("b_proj", hidden, heads, "heads"),
        *SELF_ATTN.row("o_proj", width, hidden, "heads"),
    ]
    for name in "qkv":
        tensors += SELF_ATTN.column(f"{name}_proj", hidden, width, "heads")
    for low_rank_gate in "fg":
        tensors += SELF_ATTN.column(f"{low_rank_gate}_a_proj", hidden, head_dim, "none")
        tensors += SELF_ATTN.column(f"{low_rank_gate}_b_proj", head_dim, width, "heads")
    return _linear(heads, head_dim, head_dim, 3 * width, kernel), tensors


def _is_linear(config: Config, index: int, other_kinds: tuple[str, ...]) -> bool:
    if "layer_types" in config:
        kinds = ("linear_attention", *other_kinds)
        return config.layer_kind("layer_types", index, kinds) == "linear_attention"
    return (index + 1) % config.integer("full_attention_interval", 4) != 0


def _linear(heads: int, key_dim: int, value_dim: int, channels: int, kernel: int) -> Attention:
    """Size linear attention's state: a float32 recurrence, and a 16-bit convolution's inputs."""
    state_bytes = 4 * heads * key_dim * value_dim + 2 * channels * (kernel - 1)
    return LinearAttention(heads, key_dim, value_dim, state_bytes)


# MLPs, dense or a mixture of experts

MlpPart = tuple[DenseMlp | Experts, list[TensorSpec]]

MLP = Module("mlp", "mlp")


def dense(config: Config, index: int, *, may_have_bias: bool = False) -> MlpPart:
    shape = DenseMlp(config.integer("intermediate_size"), may_have_bias and config.flag("mlp_bias"))
    return shape, _gated(MLP, config.integer("hidden_size"), shape.width, shape.bias)


def mixtral_experts(config: Config, index: int) -> MlpPart:
    return _experts(config, config.integer("intermediate_size"))


def qwen_experts(config: Config, index: int, *, shared: bool = False) -> MlpPart:
    skipped = (index + 1) % config.integer("decoder_sparse_step", 1) != 0
    if skipped or index in config.items("mlp_only_layers", int):
        return dense(config, index)
    shape, tensors = _experts(config, config.integer("moe_intermediate_size"))
    shape = replace(shape, routing=Routing(normalized=config.flag("norm_topk_prob", shared)))
    if shared:
        hidden = config.integer("hidden_size")
        shape = replace(shape, shared_width=config.integer("shared_expert_intermediate_size"))
        tensors += _gated(Module("mlp.shared_expert", "mlp"), hidden, shape.shared_width)
        tensors += MLP.gate("shared_expert_gate.weight", hidden)
    return shape, tensors


def deepseek_experts(config: Config, index: int) -> MlpPart:
    if "mlp_layer_types" in config:
        is_dense = config.layer_kind("mlp_layer_types", index, ("dense", "sparse")) == "dense"
    else:
        is_dense = index < config.integer("first_k_dense_replace", least=0)
    if is_dense:
        return dense(config, index)
    shape, tensors = _experts(config, config.integer("moe_intermediate_size"))
    if shared_width := shape.width * config.integer("n_shared_experts", 0, least=0):
        shared = Module("mlp.shared_experts", "mlp")
        tensors += _gated(shared, config.integer("hidden_size"), shared_width)
    return replace(shape, shared_width=shared_width, routing=_sigmoid_routing(config)), tensors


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


def _shape(config: Config, width: int) -> Experts:
    spellings = ("n_routed_experts", "num_local_experts")
    count = config.integer(next((key for key in spellings if key in config), "num_experts"))
    return Experts(count, config.integer("num_experts_per_tok", most=count), width)


def _experts(config: Config, width: int) -> tuple[Experts, list[TensorSpec]]:
    hidden, shape = config.integer("hidden_size"), _shape(config, width)
    routed = _gated(Module("mlp.experts.*", "experts", shape.count), hidden, width)
    return shape, [*MLP.gate("gate.weight", hidden * shape.count), *routed]


def _gated(module: Module, hidden: int, width: int, bias: bool = False) -> list[TensorSpec]:
    return [
        *module.column("gate_proj", hidden, width, "mlp", bias),
        *module.column("up_proj", hidden, width, "mlp", bias),
        *module.row("down_proj", width, hidden, "mlp", bias),
    ]


# Rotary embeddings, from `rope_theta` with `rope_scaling` or from the newer `rope_parameters`.

REQUIRED_NUMBERS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
OPTIONAL_NUMBERS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
ORIGINAL_CONTEXT = "original_max_position_embeddings"


def read_rope(config: Config, head_dim: int, *, partial: bool, interleaved: bool) -> Rope:
    """Read RoPE's settings. `partial` is whether the family obeys `partial_rotary_factor`."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    if "full_attention" in rope:
        rope = rope.section("full_attention")
    usual_theta = 10000 * config.number("rope_ratio", 1)  # ChatGLM states only this multiple
    theta = rope.number("rope_theta", config.number("rope_theta", usual_theta))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    if share > 1:
        config.fail(f"'partial_rotary_factor' must be at most 1, not {share}.")
    dims = int(head_dim * share) if partial else head_dim
    if dims % 2:
        config.fail(f"RoPE turns pairs of values, so it cannot cover {dims} of each head.")
    return Rope(theta, dims, interleaved, _scaling(config, rope, dims))


def _scaling(config: Config, rope: Config, dims: int) -> dict[str, Any]:
    """Read RoPE's scaling in full, so that the decoder needs nothing else from the config."""
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return {}
    context = config.integer("max_position_embeddings")
    scaling: dict[str, Any] = {"rope_type": kind}
    scaling |= {key: rope.number(key) for key in REQUIRED_NUMBERS.get(kind, ())}
    # transformers takes a zero among these for an absent value.
    scaling |= {key: rope.number(key) for key in OPTIONAL_NUMBERS if rope.values.get(key)}
    if kind == "dynamic":
        scaling[ORIGINAL_CONTEXT] = context
    if kind in ("llama3", "yarn", "longrope"):
        original = config.integer(ORIGINAL_CONTEXT, rope.integer(ORIGINAL_CONTEXT, context))
        scaling |= {ORIGINAL_CONTEXT: original, "factor": rope.number("factor", context / original)}
    if kind == "yarn":
        scaling["truncate"] = rope.flag("truncate", True)
    if kind == "longrope":
        scaling |= {key: rope.numbers(key, dims // 2) for key in ("short_factor", "long_factor")}
    return scaling


def longest_context(config: Config, rope: Rope) -> int:
    """The stated context, or YaRN's if longer: users are told to add YaRN and change no more."""
    stated = config.integer("max_position_embeddings")
    if rope.scaling.get("rope_type") != "yarn":
        return stated
    return max(stated, int(rope.scaling[ORIGINAL_CONTEXT] * rope.scaling["factor"]))
