"""How long the simulator takes for 2,000 and 20,000 requests on the support-desk fleet.

python benchmarks/simulator_speed.py [--rounds N]
"""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from mixfleet.planner.plan.file import load_plan
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.simulator.simulate import simulate

FLEET = Path(__file__).parents[1] / "examples" / "support-desk.yaml"
WORKLOAD = ["--model", "Qwen/Qwen3-32B", "--input-tokens", "1105", "--output-tokens", "265"]
SIZES = (2_000, 20_000)


def support_desk_plan() -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "plan.json"
        command = [Path(sys.executable).with_name("mixfleet"), "plan", FLEET, *WORKLOAD, "-o", path]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return load_plan(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    plan = support_desk_plan()
    seconds: dict[int, list[float]] = {size: [] for size in SIZES}
    for seed in range(rounds):
        for size in SIZES:
            started = time.perf_counter()
            simulate(plan, requests=size, seed=seed)
            seconds[size].append(time.perf_counter() - started)

    print(
        f"Measured wall time on {platform.machine()}, Python {platform.python_version()}: "
        f"{len(plan.replicas)} replicas at {plan.predicted.requests_per_s:.1f} requests/s"
    )
    for size, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f} over {rounds} interleaved rounds"
        print(f"{size:>7,} requests  {median(times):6.2f} s  ({spread})")
    small, large = (median(seconds[size]) for size in SIZES)
    print(f"{SIZES[1] // SIZES[0]} times the requests take {large / small:.1f} times as long")


if __name__ == "__main__":
    main()
