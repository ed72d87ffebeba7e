"""What one layer caches. Sizes, costs, KV layouts and the executor's KV cache all read this."""

from dataclasses import dataclass

from mixfleet.planner.models.formats import BYTES_PER_VALUE

SCALE_BYTES = 2  # of the scale that each vector has in an 8-bit format


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """A layer's cache over all of its heads: vectors for each token, or state for each sequence.

    A `share` is the fraction of the layer's heads that one rank holds.
    """

    kv_heads: int = 0  # a latent counts as one, and is whole on every rank
    vectors: int = 0  # for each token and KV head: a key and a value, or one latent
    width: int = 0  # of each vector
    value_width: int | None = None  # where a value is not as wide as its key
    window: int | None = None  # how many of the latest tokens are read, if not all
    chunked: bool = False  # the window starts at a multiple of its size, and does not slide
    compress_ratio: int = 0  # past the window too, one more vector is kept for so many tokens
    indexer_values: float = 0.0  # of sparse attention's keys, for each token; whole on every rank
    indexer_pool: int = 1  # tokens that share one such key
    state_bytes: int = 0  # of one sequence's recurrent state, which no KV format changes
    conv_token_bytes: int = 0  # that each token takes in the convolution's part of that state

    @property
    def head_width(self) -> int:
        """The values that one token takes in one KV head."""
        return self.width + self.value_width if self.value_width else self.vectors * self.width

    @property
    def indexer_width(self) -> int:
        """The values in one of the indexer's keys."""
        return round(self.indexer_values * self.indexer_pool)

    def bytes_per_token(self, kv_format: str, share: float = 1.0) -> float:
        """All that one token takes on a rank: its vectors, their scales and any indexer key."""
        values = self.kv_heads * self.head_width * share + self.indexer_values
        return values * self._value_bytes(kv_format) + self.compressed_bytes_per_token(kv_format)

    def compressed_bytes_per_token(self, kv_format: str) -> float:
        if not self.compress_ratio:
            return 0.0
        return self.width / self.compress_ratio * self._value_bytes(kv_format)

    def indexer_bytes_per_token(self, kv_format: str) -> float:
        return self.indexer_values * self._value_bytes(kv_format)

    def vector_bytes(self, kv_format: str) -> float:
        """The size of one key, value or latent, without its scale."""
        return self.width * BYTES_PER_VALUE[kv_format]

    def bytes_per_sequence(self, share: float = 1.0) -> float:
        return self.state_bytes * share

    def _value_bytes(self, kv_format: str) -> float:
        scaled = self.width and kv_format in ("fp8", "int8")
        return BYTES_PER_VALUE[kv_format] + (
            SCALE_BYTES * self.vectors / self.head_width if scaled else 0
        )
