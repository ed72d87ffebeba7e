"""Reads DeepSeek's attention: latent (MLA), sparse latent, and compressed."""

from mixfleet.planner.models.architecture import (
    CompressedAttention,
    Indexer,
    LatentAttention,
    TensorSpec,
)
from mixfleet.planner.models.blocks.tensors import INDEXER, SELF_ATTN, AttentionPart, Module
from mixfleet.planner.models.config import Config

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
USUAL_RATIOS = {"sliding_attention": 0, SPARSE: 4, HEAVY: 128}


def latent(
    config: Config, index: int, *, sparse: bool = False, norm_eps: float = 1e-6
) -> AttentionPart:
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
        norm_eps=norm_eps,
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
        interleaved_rope=config.flag("indexer_rope_interleave"),
        reads_tail=config.flag("index_kpool_always_select_tail", True),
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


def compressed(config: Config, index: int) -> AttentionPart:
    """Read DeepSeek V4's attention, whose output goes through a low-rank projection in groups."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_dim, q_rank = config.integer("head_dim"), config.integer("q_lora_rank")
    groups = config.integer("o_groups", most=heads)
    o_rank = groups * config.integer("o_lora_rank")
    tensors = [
        *SELF_ATTN.column("wq_a", hidden, q_rank, "none"),
        *SELF_ATTN.vector("q_norm.weight", q_rank),
        *SELF_ATTN.column("wq_b", q_rank, heads * head_dim, "heads"),
        *SELF_ATTN.column("wkv", hidden, head_dim, "none"),
        *SELF_ATTN.vector("kv_norm.weight", head_dim),
        *SELF_ATTN.column("wo_a", heads * head_dim // groups, o_rank, "heads"),
        *SELF_ATTN.row("wo_b", o_rank, hidden, "heads"),
        *SELF_ATTN.vector("attn_sink", heads, "heads"),
    ]
    kind = _compression(config, index)
    ratio = config.section("compress_rates").integer(kind, USUAL_RATIOS[kind], least=0)
    indexer = None
    if kind == HEAVY:
        tensors += _compressor(SELF_ATTN, hidden, head_dim, ratio, spans=1)
    elif kind == SPARSE:
        indexer = Indexer(
            top_k=config.integer("index_topk"),
            heads=config.integer("index_n_heads"),
            head_dim=config.integer("index_head_dim"),
            pool=max(ratio, 1),
        )
        tensors += _compressor(SELF_ATTN, hidden, head_dim, ratio, spans=2)
        tensors += _compressor(INDEXER, hidden, indexer.head_dim, ratio, spans=2)
        tensors += INDEXER.column("wq_b", q_rank, indexer.heads * indexer.head_dim, "none")
        tensors += INDEXER.gate("weights_proj.weight", hidden * indexer.heads)
    window = config.integer("sliding_window")
    return CompressedAttention(heads, head_dim, window, ratio, indexer, groups), tensors


def _compression(config: Config, index: int) -> str:
    if "layer_types" in config:
        return config.layer_kind("layer_types", index, tuple(USUAL_RATIOS))
    if "compress_ratios" in config:
        kinds = {ratio: kind for kind, ratio in USUAL_RATIOS.items()}
        return kinds[config.layer_kind("compress_ratios", index, tuple(kinds))]
    return SPARSE if index >= 2 and index % 2 else HEAVY


def _compressor(
    parent: Module, hidden: int, width: int, ratio: int, spans: int
) -> list[TensorSpec]:
    """What pools tokens into one vector of `width`, over `spans` runs of `ratio` tokens."""
    return [
        *parent.gate("compressor.wkv.weight", hidden * spans * width),
        *parent.gate("compressor.wgate.weight", hidden * spans * width),
        *parent.vector("compressor.ape", ratio * spans * width),
        *parent.vector("compressor.norm.weight", width),
    ]
