"""Cuts a step's attention into pieces, each of which is one program's work for a KV head.

A request's rows, times the query heads of one group, make its *pairs*. A tile is some neighbouring
pairs, which read the same keys. Where there are too few tiles to fill the card, or a context is far
longer than the rest, a tile's keys are split into parts.
"""

import numpy as np

from mixfleet.executor.model.batch import ForwardBatch, Ints, offsets, runs

# A piece is its request's first row, pairs, first position and page table; then its own first
# pair, its part, and the tile's parts. One with no pairs does nothing.
FIELDS = 7
MOST_PARTS = 64
LEAST_PART_KEYS = 128


def cut_pieces(
    batch: ForwardBatch,
    requests: Ints,
    group: int,
    tile_pairs: int,
    window: int | None,
    most_split: int,
) -> Ints:
    """[pieces, FIELDS]. At most `most_split` are parts of a tile, and those come first."""
    pairs = batch.counts[requests] * group
    tile_counts = -(-pairs // tile_pairs)
    owners = np.repeat(requests, tile_counts)
    first_pairs = runs(np.zeros_like(requests), tile_counts) * tile_pairs
    keys = batch.starts[owners] + first_pairs // group + 1
    keys = np.minimum(keys, window) if window else keys
    parts = np.ones_like(keys)
    if most_split:
        share = max(-(-int(keys.sum()) // most_split), LEAST_PART_KEYS)
        parts = np.clip(keys // share, 1, MOST_PARTS)
    tiles = np.stack(
        [
            offsets(batch.counts)[owners],
            batch.counts[owners] * group,
            batch.starts[owners],
            batch.tables[owners],
            first_pairs,
            np.zeros_like(parts),
            parts,
        ],
        axis=1,
    )
    order = np.argsort(-keys, kind="stable")  # the longest start first, too
    pieces = np.repeat(tiles[order], parts[order], axis=0)
    pieces[:, -2] = runs(np.zeros_like(parts), parts[order])
    return pieces
