"""Compares our sizes with models/expected.csv, whose parameter counts come from transformers.

    python benchmarks/model_sizes.py DATA_FOLDER

Exits 1 if parameters are over 0.1% off, if any other column differs, or if a catalogue entry
differs from its publisher's config.
"""

import argparse
import csv
import sys
from pathlib import Path

from mixfleet.common.errors import InputError
from mixfleet.planner.models import catalogue, sizes
from mixfleet.planner.models.architecture import (
    Architecture,
    CompressedAttention,
    Experts,
    LinearAttention,
)
from mixfleet.planner.models.sources import load_model

TOLERANCE = 0.001


def exact_columns(architecture: Architecture) -> dict[str, object]:
    layers = architecture.layers
    windows = [window for layer in layers if (window := layer.attention.window)]
    experts = [layer.mlp for layer in layers if isinstance(layer.mlp, Experts)]
    kv_bytes = sizes.kv_bytes_per_token(architecture) - sizes.indexer_bytes_per_token(architecture)
    # The file's cell is empty where no layer keeps every token, and all keep some summaries.
    compressed = architecture.has(CompressedAttention)
    return {
        "kv_bytes_per_token": "" if compressed else kv_bytes,
        "sliding_kv_bytes_per_token": sizes.kv_bytes_per_token(architecture, sliding=True),
        "sliding_window": max(windows, default=""),
        "layers": len(layers),
        "sliding_layers": len(windows),
        "linear_layers": sum(isinstance(layer.attention, LinearAttention) for layer in layers),
        "tied": architecture.tied,
        "routed_expert_parameters": sum(map(sizes.expert_parameters, layers)),
        "experts": experts[0].count if experts else 0,
        "experts_per_token": experts[0].active if experts else 0,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    folder = parser.parse_args().data / "models"
    with (folder / "expected.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    print(f"{'model':48}{'parameters':>17}{'off by':>8}{'KV/token':>10}{'expected':>10}")
    missed = exact = catalogued = 0
    for row in rows:
        try:
            architecture = load_model(str(folder / row["model"])).architecture
        except InputError as error:
            print(f"{row['model']:48}  MISS: {error}")
            missed += 1
            continue
        ours, parameters = exact_columns(architecture), sizes.parameters(architecture)
        off_by = parameters - int(row["total_parameters"])
        misses = [column for column, value in ours.items() if str(value) != row[column]]
        if abs(off_by) > TOLERANCE * int(row["total_parameters"]):
            misses.append("total_parameters")
        if entry := catalogue.look_up(row["model"].replace("--", "/")):
            catalogued += 1
            if load_model(entry[0]).architecture != architecture:
                misses.append("the catalogue")
        exact += off_by == 0
        missed += bool(misses)
        print(
            f"{row['model']:48}{parameters:17,}{off_by:8,}{ours['kv_bytes_per_token']:>10}"
            f"{row['kv_bytes_per_token']:>10}  {'MISS: ' + ', '.join(misses) if misses else 'ok'}"
        )
    print(
        f"{len(rows) - missed} of {len(rows)} rows match, {exact} to the last parameter. "
        f"{catalogued} were also compared with the catalogue."
    )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
