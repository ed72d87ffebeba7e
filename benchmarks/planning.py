"""Plans the benchmark fleets, and prints each against its baselines, its bound and its targets.

    python benchmarks/planning.py DATA_FOLDER [--only NAME ...] [--seeds N] [--gaps]

DATA_FOLDER holds traces/azure_llm_2023_conv.csv and models/stand-in--GLM-5.3-Flash. Times are
measured, on the real command. Throughputs and latencies are simulated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mixfleet
from mixfleet.planner.options import make_options
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver

EXAMPLES = Path(__file__).parent.parent / "examples"
COMMAND = Path(sys.executable).with_name("mixfleet")


def cases(data: Path, scratch: Path) -> dict[str, list[str]]:
    """Each is a fleet file and its flags."""
    targets = ["--ttft", "5s", "--tpot", "100ms"]
    traced = ["--trace", str(data / "traces/azure_llm_2023_conv.csv"), *targets]
    traced += ["--arrivals", "poisson"]  # benchmarks/traffic.py has its bursts
    untimed = ["--tpot", "none"]
    desk = EXAMPLES / "support-desk.yaml"
    without_a10 = scratch / "without-a10.yaml"
    lines = desk.read_text().splitlines(keepends=True)
    without_a10.write_text("".join(line for line in lines if "name: a10," not in line))
    kv = [str(desk), *traced, "--kv", "bf16,fp8"]
    weights = [*kv, "--weights", "bf16,fp8,w8a8"]
    stand_in = ["--model", str(data / "models/stand-in--GLM-5.3-Flash"), "--engine", "vllm"]
    return {
        "support-desk, by default": [str(desk)],
        "support-desk, no targets": [str(desk), *untimed],
        "support-desk": [str(desk), *traced],
        "support-desk, no A10": [str(without_a10), *traced],
        "support-desk, 8-bit KV": kv,
        "support-desk, + 8-bit weights": weights,
        "support-desk, + speculation": [*weights, "--speculate", "ngram", "--acceptance", "0.6"],
        "odd-lot": [str(EXAMPLES / "odd-lot.yaml"), *untimed],
        "helix-24": [str(EXAMPLES / "helix-24.yaml"), *untimed],
        "three-sites": [str(EXAMPLES / "three-sites.yaml"), *targets],
        "national": [
            str(EXAMPLES / "national.yaml"),
            *stand_in,
            *(
                "--input-tokens",
                "4096",
                "--output-tokens",
                "512",
                "--ttft",
                "10s",
                "--tpot",
                "100ms",
            ),
        ],
    }


def run(arguments: list[str], saved: Path) -> tuple[float, float, int]:
    """Seconds, peak GiB and lines printed, of one `mixfleet plan`."""
    started = time.perf_counter()
    with subprocess.Popen(
        [COMMAND, "plan", *arguments, "-o", saved],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"COLUMNS": "100"},
    ) as process:
        lines = len(process.stdout.readlines())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"mixfleet plan {' '.join(arguments)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, lines


def seeds_within_targets(saved: Path, seeds: int) -> str:
    """At the plan's own rate, on seeds that planning did not use."""
    plan = mixfleet.load_plan(saved)
    runs = [mixfleet.simulate(plan, seed=1000 + seed) for seed in range(seeds)]
    ttft_ms, tpot_ms = (
        1000 * (s or float("inf")) for s in (plan.targets.ttft_s, plan.targets.tpot_s)
    )
    met = sum(r.stable and r.ttft_ms_p99 <= ttft_ms and r.tpot_ms_p99 <= tpot_ms for r in runs)
    return f"{met}/{seeds}"


def gap_parts(arguments: list[str]) -> tuple[float, float, float]:
    """The solver's best rate, that of fractions of the replicas that it found, and its bound."""
    fleet, *words = arguments
    flags = {
        name[2:].replace("-", "_"): value
        for name, value in zip(words[::2], words[1::2], strict=True)
    }
    engine = {"engine": "vllm"} if "national" in fleet else {}
    options = make_options(mixfleet.load_fleet(fleet), flags | engine)
    best = Solver(options).solve(ROLES["auto"], Effort.PROVEN)
    return best.rate, best.solution.fractional_rate, best.solution.bound


def print_gaps(chosen: dict[str, list[str]]) -> None:
    print(
        "| Case | Gap | Lost to whole replicas | Between real and relaxed ones |\n"
        + "|---" * 4
        + "|"
    )
    for name, arguments in chosen.items():
        best, fractional, bound = gap_parts(arguments)
        parts = (bound - best, fractional - best, bound - fractional)
        print(
            f"| {name} | " + " | ".join(f"{part / bound:.1%}" for part in parts) + " |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="cases whose names hold these")
    parser.add_argument("--seeds", type=int, default=10, help="fresh seeds for each plan")
    parser.add_argument("--gaps", action="store_true", help="only divide each gap by its causes")
    options = parser.parse_args()
    if options.gaps:
        with tempfile.TemporaryDirectory() as folder:
            every = cases(options.data, Path(folder))
            print_gaps(
                {n: a for n, a in every.items() if any(p in n for p in options.only or [""])}
            )
        return

    heads = ["Case", "Simulated tokens/s", "obvious", "per_type", "by_memory", "Gap to bound"]
    heads += ["Given up for fewer stages", "Seeds held", "Measured s", "Measured GiB", "Lines"]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    documents = {}
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "plan.json"
        for name, arguments in cases(options.data, Path(folder)).items():
            if options.only and not any(part in name for part in options.only):
                continue
            seconds, gib, lines = run(arguments, saved)
            document = json.loads(saved.read_text())
            tokens = document["predicted"]["output_tokens_per_s"]
            baselines = [b["output_tokens_per_s"] for b in document["baselines"].values()]
            documents[name] = (tokens, baselines[0])
            row = [name, f"{tokens:,.0f}"]
            row += [
                f"{tokens / baseline:.2f}x" if baseline else "cannot run" for baseline in baselines
            ]
            solver = document["solver"]
            row.append(f"{1 - solver['best'] / solver['bound']:.1%}")
            row.append(f"{1 - solver['objective'] / solver['best']:.1%}")
            row.append(seeds_within_targets(saved, options.seeds) if options.seeds else "")
            print(
                "| " + " | ".join([*row, f"{seconds:.1f}", f"{gib:.2f}", str(lines)]) + " |",
                flush=True,
            )

    if "support-desk" in documents:
        plain, obvious = documents["support-desk"]
        for name, (tokens, _) in documents.items():
            if name.startswith("support-desk, ") and name.split(", ")[1] not in (
                "by default",
                "no targets",
            ):
                ratios = (
                    f"{tokens / plain:.2f}x the 16-bit plan, {tokens / obvious:.2f}x its obvious"
                )
                print(f"{name}: {ratios}")


if __name__ == "__main__":
    main()
