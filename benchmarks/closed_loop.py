"""Probe, plan, serve and bench a pipeline over two really unequal CPU cards.

Each card is one core, and the first is held to an older instruction set. Every prediction comes
from what `mixfleet probe` measured on its own trial models, before SmolLM2 has run at all. The loop
runs twice: over loopback, and in a network namespace whose loopback `tc` holds to a low rate.
It needs Linux with `unshare`, `ip` and `tc`, and two idle cores for about six minutes.

    python benchmarks/closed_loop.py
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from servers import API_KEY, SMOLLM, in_turn, keep_to_cores, served, spread

INPUT_TOKENS, OUTPUT_TOKENS, CLIENTS = 64, 32, 16
FIGURE_TARGET, RATIO_TARGET = 0.20, 0.15
FIGURES = {"output_tokens_per_s": "Output tokens/s", "tpot_ms_p50": "Median TPOT, ms"}
LINK_LOAD = 0.75  # of the limited link, were the planned split to keep its speed
TOKEN_BITS = 576 * 32  # one row of SmolLM2-135M's activations

# Packets of Ethernet's size and a bucket that holds two, so that no message passes as a burst.
LIMITED = """
    ip link set lo up mtu 1500 &&
    tc qdisc add dev lo root tbf rate "$0"mbit burst 3200 limit 8mb &&
    exec "$@"
"""


@dataclass(frozen=True)
class Split:
    layers: list[int]
    predicted: dict[str, float]
    measured: dict[str, list[float]]  # in each round


def mixfleet(*arguments: object) -> Any:
    """What a command prints with --json."""
    command = [Path(sys.executable).with_name("mixfleet"), *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def close_loop(cards: list[str], rounds: int, requests: int) -> dict[str, Split]:
    probed = mixfleet("probe", "--name", "local", *(f"--cpu={card}" for card in cards))
    print(probed["fleet_file"], *probed["warnings"], sep="\n", file=sys.stderr)
    fleet = yaml.safe_load(probed["fleet_file"])
    plans = {"planned": plan(fleet, first_layers=None)}
    plans["even"] = plan(fleet, first_layers=sum(layers_of(plans["planned"])) // 2)
    runs: dict[str, list[Any]] = {name: [] for name in plans}
    with served(plans) as servers:

        def bench(name: str, count: int, seed: int) -> Any:
            url = str(servers[name].client.base_url)
            load = ("--clients", CLIENTS, "--requests", count, "--seed", seed)
            return mixfleet("bench", url, "--api-key", API_KEY, *load)

        for name in plans:
            bench(name, 4, seed=0)  # the first steps touch memory for the first time
        for number in range(rounds):
            for name in in_turn(list(plans), number):
                runs[name].append(bench(name, requests, seed=1 + number))
    if any(run["prefix_hit_rate"] for each in runs.values() for run in each):
        sys.exit("Prompts came from the prefix cache, which the prediction does not assume.")
    return {
        name: Split(
            layers_of(plans[name]),
            {key: median(run["predicted"][key] for run in runs[name]) for key in FIGURES},
            {key: [run[key] for run in runs[name]] for key in FIGURES},
        )
        for name in plans
    }


def plan(fleet: dict[str, Any], first_layers: int | None) -> Any:
    """A pipeline over both cards. The solver tunes its limits, and its split unless given."""
    stages = [{"cards": ["local/0"], "layers": first_layers}, {"cards": ["local/1"]}]
    limits = {"max_sequences": CLIENTS, "kv_tokens": 8192, "max_context": 1024}
    defaults = {"model": SMOLLM, "weights": "fp32", "kv": "fp32"}
    defaults |= {"input_tokens": str(INPUT_TOKENS), "output_tokens": str(OUTPUT_TOKENS)}
    with TemporaryDirectory() as folder:
        path = Path(folder, "fleet.yaml")
        pin = {"stages": stages, "limits": limits}
        path.write_text(json.dumps(fleet | {"defaults": defaults | {"tpot": "none"}, "pin": [pin]}))
        return mixfleet("plan", path)


def layers_of(plan: Any) -> list[int]:
    return [end - start for start, end in (s["layers"] for s in plan["replicas"][0]["stages"])]


def over_a_limited_link(mbit_s: int) -> dict[str, Split]:
    """This program again, in a namespace of its own. The model is in the cache by now."""
    again = [sys.executable, *sys.argv, "--once"]
    done = subprocess.run(
        ["unshare", "--map-root-user", "--net", "sh", "-c", LIMITED, str(mbit_s), *again],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit("The run over a limited link failed.")
    return {name: Split(**each) for name, each in json.loads(done.stdout).items()}


def report(link: str, splits: dict[str, Split]) -> bool:
    """Prints its rows, and says whether all are within their targets."""

    def row(
        split: str, figure: str, predicted: float, measured: list[float], target: float
    ) -> bool:
        error, places = predicted / median(measured) - 1, 2 if predicted < 10 else 0
        verdict = "yes" if abs(error) <= target else "NO"
        print(
            f"| {link} | {split} | {figure} | {predicted:.{places}f} | {spread(measured, places)} "
            f"| {error:+.0%} | {verdict} |",
            flush=True,
        )
        return abs(error) <= target

    within = [
        row(
            f"{name} {split.layers}",
            label,
            split.predicted[key],
            split.measured[key],
            FIGURE_TARGET,
        )
        for name, split in splits.items()
        for key, label in FIGURES.items()
    ]
    planned, even, key = splits["planned"], splits["even"], "output_tokens_per_s"
    ratios = [a / b for a, b in zip(planned.measured[key], even.measured[key], strict=True)]
    predicted = planned.predicted[key] / even.predicted[key]
    return row("planned / even", "Throughput ratio", predicted, ratios, RATIO_TARGET) and all(
        within
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--instructions", default="sse4", choices=["avx2", "sse4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=32, help="in each run")
    parser.add_argument("--mbit", type=int, help="the limited link's rate; by default 75%% busy")
    parser.add_argument("--once", action="store_true", help="one loop, here, printed as JSON")
    flags = parser.parse_args()
    slow, fast = sorted(os.sched_getaffinity(0))[:2] if flags.once else keep_to_cores(2)
    splits = close_loop([f"{slow}:{flags.instructions}", str(fast)], flags.rounds, flags.requests)
    if flags.once:
        print(json.dumps({name: asdict(split) for name, split in splits.items()}))
        return
    print(
        f"{SMOLLM} in fp32; {CLIENTS} clients, {INPUT_TOKENS} tokens in and {OUTPUT_TOKENS} out; "
        f"the first card is held to {flags.instructions}. "
        f"Median and range of {flags.rounds} rounds.\n\n"
        f"| Link | Layers | Figure | Predicted | Measured | Error | Within target |\n"
        f"|{'---|' * 7}"
    )
    within = report("loopback", splits)
    outputs_s = splits["planned"].predicted["output_tokens_per_s"]
    busy_bit_s = outputs_s * (1 + INPUT_TOKENS / OUTPUT_TOKENS) * TOKEN_BITS
    mbit_s = flags.mbit or max(round(busy_bit_s / LINK_LOAD / 1e6), 1)
    within &= report(f"{mbit_s} Mbit/s", over_a_limited_link(mbit_s))
    sys.exit(0 if within else 1)


if __name__ == "__main__":
    main()
