"""Times `mixfleet plan` against another commit's, in turns, and on few and many unlike hosts.

    python benchmarks/planning_speed.py DATA_FOLDER CASES_FOLDER COMMIT [--rounds N]

DATA_FOLDER is as for planning.py. CASES_FOLDER holds probed-40-hosts.yaml and
five-cards-long-context.yaml. COMMIT is release 0.1.0's. All times are measured, with start-up.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from servers import spread

ROOT = Path(__file__).parent.parent
# The release has no TPOT target by default, and takes only a trace's lengths.
AS_RELEASED = {"--tpot": "none", "--arrivals": "poisson"}


class Run(NamedTuple):
    seconds: float
    peak_gib: float  # of its largest process


def cases(data: Path, folder: Path) -> dict[str, list[object]]:
    examples, targets = ROOT / "examples", ["--ttft", "5s", "--tpot", "100ms"]
    trace = ["--trace", data / "traces/azure_llm_2023_conv.csv"]
    stand_in = ["--model", data / "models/stand-in--GLM-5.3-Flash"]
    return {
        "support-desk": [examples / "support-desk.yaml", *trace, *targets],
        "three-sites": [examples / "three-sites.yaml", *targets],
        "national": [examples / "national.yaml", *stand_in, "--ttft", "10s", "--tpot", "100ms"],
        "40 probed hosts": [folder / "probed-40-hosts.yaml"],
        "five cards, long context": [folder / "five-cards-long-context.yaml"],
        "three-sites, GLM-4.5": [examples / "three-sites.yaml", "--model", "zai-org/GLM-4.5"],
    }


def _entry_point(checkout: Path) -> str:
    """A program that is this checkout's `mixfleet` command."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["mixfleet"].split(":")
    return f"from {module} import {function}; {function}()"


def timed(checkout: Path, arguments: list[object]) -> Run:
    if checkout == ROOT:
        needed = ["--tpot", *(["--arrivals"] if "--trace" in arguments else [])]
        added = ((flag, AS_RELEASED[flag]) for flag in needed if flag not in arguments)
        arguments = [*arguments, *(word for pair in added for word in pair)]
    command = [sys.executable, "-c", _entry_point(checkout), "plan", *map(str, arguments)]
    environment, started = os.environ | {"PYTHONPATH": str(checkout / "src")}, time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed in {checkout}")
    return Run(time.perf_counter() - started, usage.ru_maxrss / 2**20)


def unlike_hosts(count: int, scratch: Path) -> Path:
    """A fleet in which no two hosts are twins: they differ in cards, NIC or reserved memory."""
    types = ["L40S", "A100-PCIe-40GB", "A10", "RTX 4090"]
    hosts = []
    for index in range(count):
        turn, kind = divmod(index, len(types))
        cards = {"type": types[kind], "count": [4, 2, 3, 4][turn // 3 % 4]}
        cards["reserved"] = f"{turn % 5 / 2} GiB"
        hosts.append({"link": "pcie4", "nic": f"{[10, 25, 40][turn % 3]} Gbit/s", "cards": [cards]})
    path = scratch / f"{count}-hosts.yaml"
    path.write_text(json.dumps({"defaults": {"model": "Qwen/Qwen3-32B"}, "hosts": hosts}))
    return path


def print_row(name: str, rounds: list[tuple[Run, Run]]) -> None:
    slower, faster = zip(*rounds, strict=True)
    seconds = (f"{median(run.seconds for run in runs):.1f}" for runs in (slower, faster))
    ratios = spread([one.seconds / other.seconds for one, other in rounds], places=1)
    peak_gib = max(run.peak_gib for run in faster)
    print("| " + " | ".join([name, *seconds, ratios, f"{peak_gib:.2f}"]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", type=Path)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="cases, or `unlike hosts`")
    options = parser.parse_args()
    print("| Case | That commit, s | This one, s | Ratio | Peak GiB |\n" + "|---" * 5 + "|")
    with TemporaryDirectory() as folder:
        other = Path(folder)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", options.commit])
        subprocess.run(["tar", "-x", "-C", other], input=archive, check=True)
        for checkout in (other, ROOT):  # so that neither is timed while it compiles
            timed(checkout, [ROOT / "examples/odd-lot.yaml"])
        turns = {
            name: [(other, arguments), (ROOT, arguments)]
            for name, arguments in cases(options.data.absolute(), options.cases.absolute()).items()
        }
        turns["unlike hosts"] = [(ROOT, [unlike_hosts(count, other)]) for count in (40, 4)]
        for name, (first, second) in turns.items():
            if not options.only or name in options.only:
                print_row(name, [(timed(*first), timed(*second)) for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
