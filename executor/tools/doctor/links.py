"""Tests one end of a link as a starting worker does. Run it with `python -m`.

Arguments: a file to meet at, which end this is, and the torch device of each.
"""

import os
import sys
from pathlib import Path

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.engines.native.worker.distributed import RankGroups, meet, wait_for_all
from mixfleet.executor.model.devices import claim
from mixfleet.executor.tools.probe.timing.assignments import assignment
from mixfleet.planner.plan.placement import Formats


def main(meeting: str, end: str, *devices: str) -> None:
    names = [f"rank {rank} on {device}" for rank, device in enumerate(devices)]
    name, ends = names[int(end)], dict(zip(names, devices, strict=True))
    claim(ends[name])
    formats = Formats(dtype="fp32", weights="fp32", kv="fp32")
    try:
        _open = RankGroups(
            assignment(name, ends, Path(meeting), "short", formats), 0, lambda _: None
        )
        wait_for_all(meet(f"file://{meeting}-done", name, names), name, names)
    except MixfleetError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # an orderly exit would wait for a peer that may be gone


if __name__ == "__main__":
    main(*sys.argv[1:])
