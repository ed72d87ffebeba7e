"""Makes assignments for the engine's own ranks, with no plan behind them."""

from collections.abc import Mapping
from pathlib import Path

from mixfleet.executor.engines.native.messages import ARCHITECTURE, Assignment, ModelFiles
from mixfleet.executor.tools.probe.fit import architecture_of
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats, Limits, Memory, Rank, Replica, Stage

LIMITS = Limits(
    max_sequences=32, max_batch_tokens=128, max_context=1024, kv_tokens=4096, microbatches=2
)


def assignment(
    card: str, devices: Mapping[str, str], rendezvous: Path, model: str, formats: Formats
) -> Assignment:
    """Assign one stage to all these cards. The checkpoint lies beside the rendezvous file."""
    architecture = architecture_of(model)
    shards = split_stage(architecture, [1] * len(devices))
    ranks = tuple(
        Rank(id=id, type=device, memory=Memory(0, 0, 0, 0), **vars(shard))
        for (id, device), shard in zip(devices.items(), shards, strict=True)
    )
    layers = (0, len(architecture.layers))
    stage = Stage(**vars(formats), layers=layers, cards=ranks)
    replica = Replica(
        name=model, share=1, weights=stage.weights, kv=stage.kv, limits=LIMITS, stages=(stage,)
    )
    return Assignment(
        card=card,
        replica=replica,
        model=ModelFiles(ARCHITECTURE.dump_json(architecture), str(rendezvous.with_name(model))),
        draft=None,
        devices=dict(devices),
        rendezvous=f"file://{rendezvous}",
        host="127.0.0.1",
        secret=b"",
    )
