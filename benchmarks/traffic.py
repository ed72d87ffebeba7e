"""Plans for request traces, and replays each trace to see whether its plan holds.

    python benchmarks/traffic.py DATA_FOLDER AGENT_TRACE [--parts PART ...] [--fleets NAME ...]

DATA_FOLDER holds the public traces in traces/, and AGENT_TRACE has sessions with hash_ids. Rates
and latencies are simulated, and planning times are measured.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from math import pi, sin
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from servers import spread

import mixfleet
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.options import make_options
from mixfleet.planner.search.capacity import ReplaySearch
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.workload.traces import TraceRequest, read_trace

EXAMPLES = Path(__file__).parent.parent / "examples"
CHAT = {"ttft": "5s", "tpot": "100ms"}
AGENTS = {"ttft": "30s", "tpot": "150ms"}
DOCUMENTS = {"ttft": "120s", "tpot": "300ms"}  # Mooncake stamps dozens of long prompts alike
BEYOND = 1.3  # times the plan's rate, at which it should no longer hold


def l40s_fleet(kv_offload: str = "256 GiB") -> mixfleet.Fleet:
    defaults = {"model": "zai-org/GLM-4.5-Air", "engine": "vllm", "weights": "fp8", "kv": "fp8"}
    host = {"name": "l40s", "count": 2, "cards": "4x L40S", "kv_offload": kv_offload}
    network = {"bandwidth": "25 Gbit/s", "latency": "0.2 ms"}
    return fleet_from_document({"defaults": defaults, "network": network, "hosts": [host]})


def a10_fleet(kv_offload: str = "256 GiB") -> mixfleet.Fleet:
    host = {"name": "a10", "cards": "4x A10", "kv_offload": kv_offload}
    return fleet_from_document({"defaults": {"model": "meta-llama/Llama-3.1-8B"}, "hosts": [host]})


def desk_fleet(kv_offload: str = "0 GiB") -> mixfleet.Fleet:
    document = yaml.safe_load((EXAMPLES / "support-desk.yaml").read_text())
    hosts = [host | {"kv_offload": kv_offload} for host in document["hosts"]]
    return fleet_from_document(document | {"hosts": hosts})


FLEETS = {"four A10": a10_fleet, "eight L40S": l40s_fleet, "support-desk": desk_fleet}


def waves(rows: int, seed: int) -> Iterator[TraceRequest]:
    """Gaps with a coefficient of variation of 3, at a rate that rises and falls in an hour."""
    rng, at_s = Random(seed), 0.0
    for _ in range(rows):
        at_s += rng.gammavariate(1 / 9, 9) / (2 + sin(2 * pi * at_s / 3600))
        lengths = rng.lognormvariate(6.5, 0.7), rng.lognormvariate(4.3, 0.7)
        yield TraceRequest(*(min(round(each) + 2, 4000) for each in lengths), at_s)


def conversations(rows: int, seed: int) -> Iterator[TraceRequest]:
    """Chats of 2 to 10 turns under one system prompt. Each turn adds a block."""
    rng, turns, start_s = Random(seed), [], 0.0
    for session in count():
        at_s = start_s = start_s + rng.expovariate(0.3)
        for turn in range(rng.randint(2, 10)):
            blocks = (0, *(100 * session + index + 1 for index in range(turn + 1)))
            turns.append(TraceRequest(512 * len(blocks), rng.randint(20, 200), at_s, blocks))
            at_s += 10 + rng.expovariate(1 / 30)
        if len(turns) >= rows:
            break
    yield from sorted(turns, key=lambda turn: turn.arrival_s)


def saved(path: Path, requests: Sequence[TraceRequest], *, blocks: bool = True) -> Path:
    with path.open("w") as file:
        for each in requests:
            row: dict[str, Any] = {"timestamp_s": each.arrival_s, "input_tokens": each.input_tokens}
            row["output_tokens"] = each.output_tokens
            print(json.dumps(row | ({"hash_ids": each.blocks} if blocks else {})), file=file)
    return path


def traces(data: Path, agents: Path, scratch: Path) -> dict[str, tuple[Path, dict[str, str]]]:
    return {
        "Azure code": (data / "traces/azure_llm_2023_code.csv", CHAT),
        "Azure conversation": (data / "traces/azure_llm_2023_conv.csv", CHAT),
        "BurstGPT": (data / "traces/burstgpt_1.csv", CHAT),
        "Mooncake": (data / "traces/mooncake_conversation.jsonl", DOCUMENTS),
        "Agents": (agents, AGENTS),
        "Synthetic waves": (saved(scratch / "waves.jsonl", list(waves(1000, 1))), CHAT),
        "Synthetic chats": (saved(scratch / "chats.jsonl", list(conversations(1000, 2))), CHAT),
    }


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heads(*heads: str) -> None:
    print("\n| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|", flush=True)


def replayed(plan: mixfleet.Plan, trace: Path, factor: float = 1) -> str:
    """The verdict of a replay, with its worse tail latency as a share of that one's target."""
    run = mixfleet.simulate(plan, trace=trace, rate=factor * plan.predicted.requests_per_s)
    worse = max(run.ttft_ms_p99 / plan.targets.ttft_s, run.tpot_ms_p99 / plan.targets.tpot_s) / 1e3
    verdict = "Met" if run.targets_met else "Missed" if run.stable else "Queues grow"
    return f"{verdict}, {worse:.2f}"


def promises(options: argparse.Namespace, scratch: Path) -> None:
    """Each plan against its own trace, and a plan for the first half against the second half."""
    print_heads("Fleet", "Trace", "Requests/s", "Bursts cost", "Replay", "At 1.3x", "Held-out half")
    for fleet_name in options.fleets:
        fleet = FLEETS[fleet_name]()
        for name, (trace, targets) in traces(options.data, options.agents, scratch).items():
            if options.traces and name not in options.traces:
                continue
            requests = read_trace(trace).requests
            first = saved(scratch / "first.jsonl", requests[: len(requests) // 2])
            second = saved(scratch / "second.jsonl", requests[len(requests) // 2 :])
            try:
                plan = mixfleet.plan(fleet, trace=trace, **targets)
                context = max(replica.limits.max_context for replica in plan.replicas)
                half = mixfleet.plan(fleet, trace=first, max_context=context, **targets)
            except mixfleet.InfeasibleError as error:
                print_row(fleet_name, name, str(error).replace("\n", " "))
                continue
            rate, cost = f"{plan.predicted.requests_per_s:.3g}", f"{plan.bursts.cost:.0%}"
            verdicts = replayed(plan, trace), replayed(plan, trace, BEYOND), replayed(half, second)
            print_row(fleet_name, name, rate, cost, *verdicts)


def held_rate(plan: mixfleet.Plan, trace: Path) -> float:
    """The rate at which a plan's replicas hold a trace that they were not planned for."""
    workload = make_options(plan.fleet, {"trace": trace}).workload
    guess = plan.predicted.requests_per_s
    search = ReplaySearch(FleetSample.of(plan), workload, plan.targets, guess)
    confirmed = search.confirmed(search.estimate)
    return confirmed.predicted.requests_per_s if confirmed else 0.0


def reuse(options: argparse.Namespace, scratch: Path) -> None:
    """The agents' trace on plans that ignore its prefixes, use them, and offload them."""
    blind = saved(scratch / "blind.jsonl", read_trace(options.agents).requests, blocks=False)
    heads = "Promised, ignoring reuse", "Held by that plan", "Planned for reuse", "With host memory"
    print_heads("Fleet", *heads, "Hit rates", "Gain on the promise", "Gain on what it holds")
    for name in options.fleets:
        without, roomy = FLEETS[name]("0 GiB"), FLEETS[name]("256 GiB")
        plans = [
            mixfleet.plan(fleet, trace=trace, **AGENTS)
            for fleet, trace in (
                (without, blind),
                (without, options.agents),
                (roomy, options.agents),
            )
        ]
        promised, planned, offloaded = (plan.predicted.requests_per_s for plan in plans)
        held = held_rate(plans[0], options.agents)
        rates = (f"{rate:.3g}" for rate in (promised, held, planned, offloaded))
        hits = ", ".join(f"{plan.reuse.hit_rate:.0%}" for plan in plans[1:])
        print_row(name, *rates, hits, f"{offloaded / promised:.2f}x", f"{offloaded / held:.2f}x")


def long_traces(options: argparse.Namespace, scratch: Path) -> None:
    """Planning time for 2,000 and 200,000 rows of one process, in turns."""
    requests = list(waves(200_000, 3))
    files = [saved(scratch / f"{rows}.jsonl", requests[:rows]) for rows in (2000, 200_000)]
    print_heads("Fleet", "2,000 rows, s", "200,000 rows, s", "Ratio")
    for name in options.fleets:
        rounds = []
        for _ in range(options.rounds):
            times_s = [time.perf_counter()]
            for file in files:
                mixfleet.plan(FLEETS[name](), trace=file, **CHAT)
                times_s.append(time.perf_counter())
            rounds.append([later - earlier for earlier, later in pairwise(times_s)])
        short_s, long_s = map(median, zip(*rounds, strict=True))
        ratios = [long / short for short, long in rounds]
        print_row(name, f"{short_s:.1f}", f"{long_s:.1f}", spread(ratios))


PARTS = {"promises": promises, "reuse": reuse, "long-traces": long_traces}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("agents", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--traces", nargs="+", metavar="NAME", help="of the part `promises`")
    parser.add_argument("--rounds", type=int, default=3, help="of the part `long-traces`")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        for part in options.parts:
            PARTS[part](options, Path(folder))


if __name__ == "__main__":
    main()
