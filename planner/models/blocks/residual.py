"""Reads what joins blocks to the residual stream: norms, hyper-connections and extra embeddings."""

from collections.abc import Iterator
from itertools import count, islice
from math import isqrt

from mixfleet.planner.models.architecture import Sinkhorn, TensorSpec
from mixfleet.planner.models.blocks.tensors import Module, norm
from mixfleet.planner.models.config import Config


class PreNorms:
    """The usual way: a norm before each block, and one before the head."""

    def __init__(self, *sandwich: str) -> None:
        self.sandwich = sandwich  # the further norms of a family that normalises outputs too

    def streams(self, config: Config) -> int:
        """How many hidden-sized vectors a token carries between layers."""
        return 1

    def sinkhorn(self, config: Config) -> Sinkhorn | None:
        return None

    def in_layer(self, config: Config, index: int) -> list[TensorSpec]:
        hidden = config.integer("hidden_size")
        others = [
            norm(name, hidden, "mlp") for name in ("post_attention_layernorm", *self.sandwich)
        ]
        return [norm("input_layernorm", hidden, "attention"), *others]

    def before_head(self, config: Config) -> list[TensorSpec]:
        return [norm("norm", config.integer("hidden_size"), "head")]

    def beside_embedding(self, config: Config) -> list[TensorSpec]:
        return []

    def on_host(self, config: Config) -> list[TensorSpec]:
        """Lookup tables that stay in the host's memory."""
        return []


class OneNorm(PreNorms):
    """For layers of one block."""

    def in_layer(self, config: Config, index: int) -> list[TensorSpec]:
        return [norm("norm", config.integer("hidden_size"), "attention")]


class PerLayerInputs(PreNorms):
    """Gemma 4's small models, where each layer also reads an embedding of the token of its own."""

    def in_layer(self, config: Config, index: int) -> list[TensorSpec]:
        hidden, tensors = config.integer("hidden_size"), super().in_layer(config, index)
        if width := config.integer("hidden_size_per_layer_input", 0, least=0):
            layer = Module("", "mlp")
            tensors += layer.column("per_layer_input_gate", hidden, width, "none")
            tensors += layer.column("per_layer_projection", width, hidden, "none")
            tensors.append(norm("post_per_layer_input_norm", hidden, "mlp"))
        return tensors

    def beside_embedding(self, config: Config) -> list[TensorSpec]:
        width = config.integer("hidden_size_per_layer_input", 0, least=0)
        if not width:
            return []
        model, widths = Module("", "embedding"), width * config.integer("num_hidden_layers")
        rows = config.integer("vocab_size_per_layer_input")
        return [
            *model.vector("embed_tokens_per_layer.weight", rows * widths, "vocab"),
            *model.gate(
                "per_layer_model_projection.weight", config.integer("hidden_size") * widths
            ),
            norm("per_layer_projection_norm", width, "embedding"),
        ]


class HyperConnections(PreNorms):
    """Several residual streams, which each block reads, writes and mixes (mHC)."""

    def __init__(self, *, weighs_output: bool = False) -> None:
        super().__init__()
        self.weighs_output = weighs_output  # or else the head reads the streams' mean

    def streams(self, config: Config) -> int:
        return config.integer("hc_mult")

    def sinkhorn(self, config: Config) -> Sinkhorn:
        return Sinkhorn(config.integer("hc_sinkhorn_iters", 20), config.number("hc_eps", 1e-6))

    def in_layer(self, config: Config, index: int) -> list[TensorSpec]:
        streams, tensors = self.streams(config), super().in_layer(config, index)
        if streams > 1:
            for module in Module("attn_hc", "attention"), Module("ffn_hc", "mlp"):
                tensors += self._mixer(config, module, (2 + streams) * streams, scales=3)
        return tensors

    def before_head(self, config: Config) -> list[TensorSpec]:
        tensors = super().before_head(config)
        if self.weighs_output:
            tensors += self._mixer(
                config, Module("hc_head", "head"), self.streams(config), scales=1
            )
        return tensors

    def _mixer(self, config: Config, module: Module, mixes: int, scales: int) -> list[TensorSpec]:
        matrix = module.gate("fn", mixes * self.streams(config) * config.integer("hidden_size"))
        return matrix + module.vector("base", mixes) + module.vector("scale", scales)


class GatedResiduals(PreNorms):
    """Qwen4's several streams, behind low-rank gates. Some layers add embeddings of n-grams."""

    def streams(self, config: Config) -> int:
        return config.integer("hc_count")

    def in_layer(self, config: Config, index: int) -> list[TensorSpec]:
        hidden, streams = config.integer("hidden_size"), self.streams(config)
        tensors = []
        for module in (
            Module("attn_hyper_connection", "attention"),
            Module("mlp_hyper_connection", "mlp"),
        ):
            tensors += self._gate(config, module)
            tensors += module.gate("block_inject_weight.weight", streams * hidden * streams)
        if index + 1 in config.items("ple_layer_ids", int):
            ple, width = Module("ple", "mlp"), config.integer("ple_embed_dim", hidden)
            kernel = config.integer("ple_conv_kernel_size", 4)
            tensors += ple.column("key_proj", width, streams * hidden, "none")
            tensors += ple.column("value_proj", width, hidden, "none")
            tensors += ple.vector("conv1d.weight", streams * hidden * kernel)
            for name in "key", "query", "conv":
                tensors += ple.vector(f"norm_{name}.weight", streams * hidden)
        return tensors

    def before_head(self, config: Config) -> list[TensorSpec]:
        return self._gate(config, Module("hyper_connection_mixer", "head"))

    def on_host(self, config: Config) -> list[TensorSpec]:
        """A table for each layer that embeds n-grams, with a prime number of rows for each head."""
        layers = range(config.integer("num_hidden_layers"))
        indices = [index for index in layers if index + 1 in config.items("ple_layer_ids", int)]
        if not indices:
            return []
        orders = config.integer("ngram_size", 3, least=2, most=8) - 1
        heads = orders * config.integer("heads_per_ngram", 8, most=64)
        width = config.integer("ple_embed_dim", config.integer("hidden_size")) // heads
        unit = config.integer("make_ngram_vocab_size_divisible_by", 128)
        primes = _primes_from(
            config.integer("ngram_vocab_size_base", 20_000_000, least=2, most=10**9)
        )
        tensors = []
        for index in indices:
            rows = sum(islice(primes, heads))
            table = Module(f"layers.{index}.ple.ple_embedding", "embedding")
            tensors += table.vector("ngram_embedding.weight", (rows + -rows % unit) * width)
        return tensors

    def _gate(self, config: Config, module: Module) -> list[TensorSpec]:
        width = self.streams(config) * config.integer("hidden_size")
        return [
            *module.vector("hc_norm.weight", width),
            *module.gate("input_mix_weight_down.weight", width * config.integer("hc_lowrank")),
            *module.gate("input_mix_weight_up.weight", width * config.integer("hc_lowrank")),
        ]


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % factor for factor in range(2, isqrt(n) + 1)))
