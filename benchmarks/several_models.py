"""Plans several models on each of three fleets, against the best division of whole hosts.

    python benchmarks/several_models.py CASES_FOLDER [--only NAME ...]

CASES_FOLDER holds three-models.yaml. Headrooms are simulated. Times are measured, once each: the
joint plan's, and that of each of its models planned by itself on the whole fleet.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import yaml

import mixfleet

EXAMPLES = Path(__file__).parent.parent / "examples"
ON_THE_DESK = [
    {"name": "chat", "model": "Qwen/Qwen3-32B", "rate": 4, "ttft": "5s"},
    {"name": "code", "model": "Qwen/Qwen3-30B-A3B", "rate": 3, "ttft": "3s", "input_tokens": 3000},
    {"name": "titles", "model": "Qwen/Qwen3-8B", "rate": 5, "ttft": "1s", "output_tokens": 20},
]


def fleets(cases: Path) -> dict[str, mixfleet.Fleet]:
    desk = yaml.safe_load((EXAMPLES / "support-desk.yaml").read_text())
    several = mixfleet.load_fleet(EXAMPLES / "several-models.yaml")
    return {
        "three-models": mixfleet.load_fleet(cases / "three-models.yaml"),
        "several-models": replace(several, current=()),
        "support-desk": mixfleet.load_fleet(desk | {"models": ON_THE_DESK}),
    }


def timed(fleet: mixfleet.Fleet, **flags: str) -> tuple[mixfleet.Plan | mixfleet.JointPlan, float]:
    started = time.perf_counter()
    return mixfleet.plan(fleet, **flags), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    heads = ["Fleet", "Headroom", "By host", "Gain", "Gap", "Together, s", "Each alone, s"]
    heads += ["Over the slowest", "Over their mean"]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for name, fleet in fleets(options.cases).items():
        if options.only and name not in options.only:
            continue
        plan, together_s = timed(fleet)
        alone_s = [timed(fleet, model=model)[1] for model in fleet.models]
        by_host = plan.baselines["by_host"].headroom
        row = [name, f"{plan.headroom:.2f}", f"{by_host:.2f}", f"{plan.headroom / by_host:.2f}x"]
        row += [f"{1 - plan.solver.objective / plan.solver.bound:.0%}", f"{together_s:.0f}"]
        row += [", ".join(f"{each:.0f}" for each in alone_s), f"{together_s / max(alone_s):.1f}"]
        row.append(f"{together_s * len(alone_s) / sum(alone_s):.1f}")
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
