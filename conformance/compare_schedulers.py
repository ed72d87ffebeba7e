"""Runs saved vLLM plans under vLLM's own scheduler and under ours, and prints a row for each.

    conformance/offline .venv-conformance/bin/python conformance/compare_schedulers.py PLAN...

Every figure is simulated, on the cost model's stage times.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))

from reference.card import imitate

import mixfleet

HEADS = (
    *("Plan", "Most stages", "Planned tokens/s", "Served by vLLM", "TTFT p99, s", "TPOT p99, ms"),
    *("Targets", "Overloaded tokens/s", "Simulated s"),
)


def row(path: Path) -> list[str]:
    from reference.comparison import OVERLOAD, compare  # only once a card is imitated

    plan = mixfleet.load_plan(path)
    planned, full = compare(plan), compare(plan, OVERLOAD)
    ours, vllm, promised = planned.ours, planned.vllm, plan.predicted.output_tokens_per_s
    verdict = {None: "None given", True: "Met", False: "Missed"}[vllm.targets_met]
    return [
        path.stem,
        str(max(len(replica.stages) for replica in plan.replicas)),
        f"{promised:,.0f}",
        f"{vllm.output_tokens_per_s / promised:.1%}",
        f"{vllm.ttft_ms_p99 / 1e3:.2f} ({ours.ttft_ms_p99 / 1e3:.2f})",
        f"{vllm.tpot_ms_p99:.1f} ({ours.tpot_ms_p99:.1f})",
        verdict if vllm.stable else "Queues grow",
        f"{full.vllm.output_tokens_per_s:,.0f} ({full.ours.output_tokens_per_s:,.0f})",
        f"{vllm.measured_s:,.0f}",
    ]


def main() -> None:
    if not (paths := [Path(argument) for argument in sys.argv[1:]]):
        sys.exit(__doc__)
    imitate(9.0)
    print("| " + " | ".join(HEADS) + " |\n" + "|---" * len(HEADS) + "|")
    for path in paths:
        print("| " + " | ".join(row(path)) + " |", flush=True)


if __name__ == "__main__":
    main()
