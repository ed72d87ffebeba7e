"""Reads multi-head and grouped-query attention (GQA), and each family's variant of it."""

from collections.abc import Callable
from dataclasses import replace

from mixfleet.planner.models.architecture import GroupedAttention, Indexer, TensorSpec
from mixfleet.planner.models.blocks.tensors import INDEXER, SELF_ATTN
from mixfleet.planner.models.config import Config

GroupedPart = tuple[GroupedAttention, list[TensorSpec]]
Slides = Callable[[Config, int], bool]  # a family's rule where the config has no `layer_types`
Switch = bool | str  # fixed by the family, or the config key that sets it

SPARSE_KINDS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


def always_slides(config: Config, index: int) -> bool:
    return True


def never_slides(config: Config, index: int) -> bool:
    return False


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
    sinks: Switch = False,
    value_dim: int | None = None,
) -> GroupedPart:
    """Read multi-head or grouped-query attention (GQA), with any sliding window."""

    def on(switch: Switch) -> bool:
        return config.flag(switch) if isinstance(switch, str) else switch

    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.fail(f"{heads} attention heads do not divide among {kv_heads} KV heads.")
    head_dim = config.integer("head_dim", hidden // heads)
    sliding = slides and on(windowed) and _is_sliding(config, index, slides)
    shape = GroupedAttention(
        heads,
        kv_heads,
        head_dim,
        window=config.integer("sliding_window") if sliding and "sliding_window" in config else None,
        qkv_bias=on(qkv_bias),
        out_bias=on(out_bias),
        qk_norm=on(qk_norm),
        gated=gated,
        value_dim=value_dim,
        sinks=on(sinks),
    )
    queries, value_dim = heads * head_dim * (2 if gated else 1), value_dim or head_dim
    tensors = [
        *SELF_ATTN.column("q_proj", hidden, queries, "heads", shape.qkv_bias),
        *SELF_ATTN.column("k_proj", hidden, kv_heads * head_dim, "kv_heads", shape.qkv_bias),
        *SELF_ATTN.column("v_proj", hidden, kv_heads * value_dim, "kv_heads", shape.qkv_bias),
        *SELF_ATTN.row("o_proj", heads * value_dim, hidden, "heads", shape.out_bias),
    ]
    if shape.qk_norm:
        tensors += SELF_ATTN.vector("q_norm.weight", head_dim)
        tensors += SELF_ATTN.vector("k_norm.weight", head_dim)
    if shape.sinks:
        tensors += SELF_ATTN.vector("sinks", heads, "heads")
    return shape, tensors


def _is_sliding(config: Config, index: int, slides: Slides) -> bool:
    if "layer_types" not in config:
        return slides(config, index)
    kinds = ("full_attention", "sliding_attention")
    return config.layer_kind("layer_types", index, kinds) == "sliding_attention"


def chatglm(config: Config, index: int) -> GroupedPart:
    if not config.flag("multi_query_attention"):
        config = config.overridden({"num_key_value_heads": None})
    return grouped(config, index, out_bias=False)


def gemma4(config: Config, index: int) -> GroupedPart:
    """Full layers have wider heads, and may use keys as values. The last layers may share KV."""
    last = index == config.integer("num_hidden_layers") - 1
    sliding = _is_sliding(config, index, slides_by_pattern) and not last
    keys_are_values = config.flag("attention_k_eq_v") and not sliding
    if not sliding and "per_layer_config" not in config:
        config = config.overridden({"head_dim": config.integer("global_head_dim")})
        if keys_are_values:
            config = config.respelt({"num_global_key_value_heads": "num_key_value_heads"})
    shape, tensors = grouped(config, index, qk_norm=True, windowed=sliding, slides=always_slides)
    if shares_kv(config, index):
        return replace(shape, shares_kv=True), _without(tensors, "k_proj", "v_proj", "k_norm")
    return shape, _without(tensors, "v_proj") if keys_are_values else tensors


def shares_kv(config: Config, index: int) -> bool:
    shared = config.integer("num_kv_shared_layers", 0, least=0)
    return index >= config.integer("num_hidden_layers") - shared


def _without(tensors: list[TensorSpec], *modules: str) -> list[TensorSpec]:
    return [tensor for tensor in tensors if tensor.name.split(".")[1] not in modules]


def llama4(config: Config, index: int) -> GroupedPart:
    """Layers with RoPE attend within chunks. Their norms of queries and keys have no weights."""
    if config.values.get("no_rope_layers"):  # despite its name, it marks the layers with RoPE
        rotates = config.layer_flag("no_rope_layers", index)
    else:
        rotates = (index + 1) % config.integer("no_rope_layer_interval", 4) != 0
    chunked = rotates
    if "layer_types" in config:
        kinds = ("full_attention", "chunked_attention")
        chunked = config.layer_kind("layer_types", index, kinds) == "chunked_attention"
    shape, tensors = grouped(config, index)
    if chunked and "attention_chunk_size" in config:
        shape = replace(shape, window=config.integer("attention_chunk_size"), chunked=True)
    return replace(shape, qk_norm=rotates and config.flag("use_qk_norm")), tensors


def minimax_m2(config: Config, index: int) -> GroupedPart:
    """The norms of queries and keys span all heads."""
    shape, tensors = grouped(config, index, qkv_bias=False, out_bias=False)
    tensors += SELF_ATTN.vector("q_norm.weight", shape.heads * shape.head_dim, "heads")
    tensors += SELF_ATTN.vector("k_norm.weight", shape.kv_heads * shape.head_dim, "kv_heads")
    return replace(shape, qk_norm=True), tensors


def minimax_m3(config: Config, index: int) -> GroupedPart:
    """In sparse layers, an indexer picks the blocks of tokens that attention reads."""
    shape, tensors = grouped(config, index, qkv_bias=False, out_bias=False, qk_norm=True)
    nested = config.section("sparse_attention_config")
    if "layer_types" in config:
        kinds = (*SPARSE_KINDS, "minimax_m3_sparse")
        sparse = config.layer_kind("layer_types", index, kinds) != "full_attention"
    else:
        flags = nested.overridden({"num_hidden_layers": config.integer("num_hidden_layers")})
        sparse = "sparse_attention_freq" in flags and flags.layer_flag(
            "sparse_attention_freq", index
        )
    if not sparse:
        return shape, tensors
    blocks = nested.integer("sparse_topk_blocks", config.integer("index_topk_blocks", 16))
    indexer = Indexer(
        top_k=blocks * nested.integer("sparse_block_size", config.integer("index_block_size", 128)),
        heads=nested.integer("sparse_num_index_heads", config.integer("index_n_heads", 4)),
        head_dim=nested.integer("sparse_index_dim", config.integer("index_head_dim", 128)),
    )
    hidden, width = config.integer("hidden_size"), indexer.head_dim
    tensors += SELF_ATTN.column("index_q_proj", hidden, indexer.heads * width, "none")
    tensors += SELF_ATTN.column("index_k_proj", hidden, width, "none")
    tensors += SELF_ATTN.vector("index_q_norm.weight", width)
    tensors += SELF_ATTN.vector("index_k_norm.weight", width)
    return replace(shape, indexer=indexer), tensors


def qwen_gated(config: Config, index: int) -> GroupedPart:
    """The attention between Qwen's linear layers. From Qwen4 on, it may have a pooled indexer."""
    shape, tensors = grouped(config, index, qk_norm=True, gated=True)
    if "indexer_n_heads" not in config:
        return shape, tensors
    indexer = Indexer(
        top_k=config.integer("indexer_budget"),
        heads=config.integer("indexer_n_heads"),
        head_dim=config.integer("indexer_head_dim"),
        pool=config.integer("indexer_compress_ratio"),
    )
    outputs = (indexer.heads + config.integer("indexer_kv_heads")) * indexer.head_dim
    tensors += INDEXER.column("index_qk_proj", config.integer("hidden_size"), outputs, "none")
    tensors += INDEXER.vector("q_layernorm.weight", indexer.head_dim)
    tensors += INDEXER.vector("k_layernorm.weight", indexer.head_dim)
    return replace(shape, indexer=indexer), tensors


def mimo(config: Config, index: int) -> GroupedPart:
    """Values are narrower than keys. Sliding layers have sinks, and `swa_` keys of their own."""
    sinks = "add_full_attention_sink_bias"
    if _is_sliding(config, index, _mimo_slides):
        sinks = "add_swa_attention_sink_bias"
        doubled = 2 * config.integer("num_key_value_heads")
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        config = config.with_defaults({"swa_num_key_value_heads": doubled})
        config = config.respelt({f"swa_{key}": key for key in keys})
    value_dim = config.integer("v_head_dim")
    return grouped(
        config, index, out_bias=False, slides=_mimo_slides, sinks=sinks, value_dim=value_dim
    )


def _mimo_slides(config: Config, index: int) -> bool:
    if "hybrid_layer_pattern" in config:
        return config.layer_flag("hybrid_layer_pattern", index)
    return index > 0 and (index + 1) % 6 != 0


def step(config: Config, index: int) -> GroupedPart:
    """Each head has an output gate, and sliding layers may have more heads."""
    if _is_sliding(config, index, never_slides):
        config = config.respelt({"num_sliding_attention_heads": "num_attention_heads"})
        usual = config.integer("num_attention_heads")
        heads = config.section("attention_other_setting").integer("num_attention_heads", usual)
        config = config.overridden({"num_attention_heads": heads})
    shape, tensors = grouped(config, index, qk_norm=True, slides=never_slides)
    tensors += SELF_ATTN.column("g_proj", config.integer("hidden_size"), shape.heads, "heads")
    return shape, tensors
