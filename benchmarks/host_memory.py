"""Sessions on a real server with a small KV cache, with and without KV in host memory.

    python benchmarks/host_memory.py

It exits 1 if any answer differs, or a measured hit rate is over 5 points from the simulated one.
"""

import json
import subprocess
import sys
from pathlib import Path
from random import Random
from typing import Any

from servers import API_KEY, ORDINARY_TOKENS, Server, cpu_fleet, keep_to_cores, served

SESSIONS, TURNS, NEW_TOKENS, OUTPUT_TOKENS = 6, 3, 128, 8
LOAD = ("--turns", "4", "--think-time", "12s", "--rate", "0.7", "--requests", "60")
LIMITS = {"max_sequences": 4, "max_batch_tokens": 256, "kv_tokens": 1024}
MOST_ERROR = 0.05


def fleet(core: int, kv_offload: str) -> dict[str, Any]:
    pin = {"limits": LIMITS, "stages": [{"cards": ["local/0"]}]}
    lengths = {"input_tokens": NEW_TOKENS, "output_tokens": OUTPUT_TOKENS, "max_context": 1024}
    document: dict[str, Any] = cpu_fleet([{"memory": "2 GiB", "cores": [core]}], [pin], **lengths)
    document["hosts"][0]["kv_offload"] = kv_offload
    return document


def conversations(server: Server) -> list[list[int]]:
    """Sessions take turns, and each turn resends the real answers before it."""
    rng = Random(0)
    texts: list[list[int]] = [[] for _ in range(SESSIONS)]
    for text in texts * TURNS:
        text += rng.choices(ORDINARY_TOKENS, k=NEW_TOKENS)
        text += server.run([text], OUTPUT_TOKENS).answers[0]
    return texts


def bench(server: Server) -> dict[str, Any]:
    mixfleet, url = Path(sys.executable).with_name("mixfleet"), str(server.client.base_url)
    command = [mixfleet, "bench", url, "--api-key", API_KEY, "--json", *LOAD]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main() -> None:
    core = keep_to_cores(2)[0]
    print("| kv_offload | Measured hit rate | Simulated | Tokens loaded | Median TTFT, ms |")
    texts, errors = [], []
    with served({size: fleet(core, size) for size in ("0 GiB", "1 GiB")}) as servers:
        for size, server in servers.items():
            run = bench(server)
            measured, simulated = run["prefix_hit_rate"], run["predicted"]["prefix_hit_rate"]
            loaded = server.total("host_hit_tokens")
            cells = (
                f"{measured:.1%}",
                f"{simulated:.1%}",
                f"{loaded:,}",
                f"{run['ttft_ms_p50']:.0f}",
            )
            print(f"| {size} | {' | '.join(cells)} |", flush=True)
            errors.append(abs(measured - simulated))
            texts.append(conversations(server))
        loaded = server.total("host_hit_tokens") - loaded
    same = sum(one == other for one, other in zip(*texts, strict=True))
    print(f"{same} of {SESSIONS} conversations are equal, with {loaded:,} tokens loaded for them.")
    sys.exit(same < SESSIONS or not loaded or max(errors) > MOST_ERROR)


if __name__ == "__main__":
    main()
