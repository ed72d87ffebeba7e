"""Compares `mixfleet serve`, streaming over HTTP, with other engines on the same cores.

    python benchmarks/serving_speed.py [--vllm PROGRAM] [--llama-cpp PROGRAM GGUF]

All run SmolLM2-135M-Instruct, and the HTTP clients share their cores. Each round gives every engine
the same new random prompts, in rotating order. A rate is output tokens over the whole time, prefill
included. Needs Linux and a quiet machine. Exits 1 if a median ratio misses its target.
"""

import argparse
import os
import random
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Protocol

import psutil
from peers import LlamaCpp, Transformers, vllm_server
from servers import (
    ORDINARY_TOKENS,
    Batch,
    Run,
    Server,
    cpu_fleet,
    in_turn,
    keep_to_cores,
    served,
    spread,
)

from mixfleet.planner.plan.placement import PAGE_TOKENS

FLOAT32, W8A8 = "mixfleet float32", "mixfleet W8A8"
TWO_STAGES, ONE_CORE = "mixfleet, two stages", "mixfleet, one core"
TWO_STAGES_BF16, ONE_CORE_BF16 = "bf16 weights, two stages", "bf16 weights, one core"
TRANSFORMERS, VLLM, LLAMA_CPP = "transformers", "vLLM", "llama.cpp Q8_0"
PARTS = ("engines", "pipeline", "context")
CONTEXT_GROWTH = 10


@dataclass(frozen=True)
class Target:
    ours: str
    theirs: str
    ratio: float
    batched_only: bool = False


TARGETS = (
    Target(FLOAT32, TRANSFORMERS, 1.5),
    Target(FLOAT32, VLLM, 1.0),
    Target(W8A8, TRANSFORMERS, 2.5),
    Target(W8A8, LLAMA_CPP, 1.5, batched_only=True),
    Target(TWO_STAGES, ONE_CORE, 1.5, batched_only=True),
    Target(TWO_STAGES_BF16, ONE_CORE_BF16, 1.5, batched_only=True),
)


class Engine(Protocol):
    def run(self, prompts: Batch, output_tokens: int) -> Run: ...


@dataclass(frozen=True)
class Trials:
    input_tokens: int
    output_tokens: int
    rounds: int
    rng: random.Random

    def prompts(self, clients: int, growth: int = 1) -> Batch:
        length = growth * self.input_tokens
        return [self.rng.choices(ORDINARY_TOKENS, k=length) for _ in range(clients)]

    def interleaved(self, engines: Mapping[str, Engine], clients: int) -> dict[str, list[Run]]:
        runs: dict[str, list[Run]] = {name: [] for name in engines}
        for number in range(self.rounds + 1):
            prompts = self.prompts(clients)
            for name in in_turn(list(engines), number):
                settle()
                run = engines[name].run(prompts, self.output_tokens)
                assert not run.cached_tokens, f"{name} skipped a prefill"
                assert all(len(answer) == self.output_tokens for answer in run.answers), name
                runs[name].append(run)
        return {name: each[1:] for name, each in runs.items()}  # the first round warms up

    def decode_steps_s(self, server: Server, clients: int) -> dict[int, list[float]]:
        """By growth of the context. The prompts repeat, so only the first round prefills."""
        batches = {growth: self.prompts(clients, growth) for growth in (1, CONTEXT_GROWTH)}
        steps_s: dict[int, list[float]] = {growth: [] for growth in batches}
        for number in range(self.rounds + 1):
            for growth, prompts in batches.items():
                run = server.run(prompts, max(self.output_tokens // 4, 2) if number else 1)
                if number:
                    steps_s[growth].append(median(run.token_gaps_s))
        return steps_s


def settle() -> float:
    """Waits a little for the last engine's threads to stop spinning. Gives the busiest core's %."""
    for _ in range(15):
        shares = psutil.cpu_percent(0.2, percpu=True)
        if (busiest := max(shares[core] for core in os.sched_getaffinity(0))) < 20:
            break
    return busiest


def fleets(cores: Sequence[int], options: argparse.Namespace) -> dict[str, object]:
    """The planner chooses the split of the layers and the size of a step."""
    clients = max(options.clients)

    def fleet(stages: Sequence[Sequence[int]], weights: str, prompt_growth: int = 1) -> object:
        context = prompt_growth * options.input_tokens + options.output_tokens
        pages = context // PAGE_TOKENS + 1
        limits = {"max_sequences": clients, "kv_tokens": (clients + 4) * pages * PAGE_TOKENS}
        return cpu_fleet(
            [{"memory": "4 GiB", "cores": each, "threads": len(each)} for each in stages],
            [
                {
                    "stages": [{"cards": [f"local/{index}"]} for index in range(len(stages))],
                    "limits": limits | {"max_context": context},
                }
            ],
            weights=weights,
            input_tokens=options.input_tokens,
            output_tokens=options.output_tokens,
        )

    chosen = {}
    if "context" in options.parts:
        chosen[FLOAT32] = fleet([cores], "fp32", CONTEXT_GROWTH + 1)
    if "engines" in options.parts:
        chosen = {FLOAT32: fleet([cores], "fp32"), W8A8: fleet([cores], "w8a8")} | chosen
    if "pipeline" in options.parts:
        chosen[TWO_STAGES] = fleet([cores[:1], cores[1:2]], "fp32")
        chosen[ONE_CORE] = fleet([cores[:1]], "fp32")
        chosen[TWO_STAGES_BF16] = fleet([cores[:1], cores[1:2]], "bf16")
        chosen[ONE_CORE_BF16] = fleet([cores[:1]], "bf16")
    return chosen


def compare(engines: Mapping[str, Engine], clients: int, trials: Trials) -> bool:
    """Prints a row for each pair that has a target, and says whether all are met."""
    runs, met = trials.interleaved(engines, clients), True
    for target in TARGETS:
        if target.ours not in runs or target.theirs not in runs:
            continue
        ours, theirs = runs[target.ours], runs[target.theirs]
        ratios = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
        tokens = clients * trials.output_tokens
        rates = [f"{tokens / median(run.seconds for run in each):.1f}" for each in (ours, theirs)]
        verdict = "none"
        if clients > 1 or not target.batched_only:
            reached = median(ratios) >= target.ratio
            verdict, met = f"{target.ratio}, {'met' if reached else 'MISSED'}", met and reached
        pair = f"{target.ours} / {target.theirs}"
        print_row(
            pair, clients, " / ".join(rates), spread(ratios), verdict, agreement(ours, theirs)
        )
    return met


def agreement(ours: Sequence[Run], theirs: Sequence[Run]) -> str:
    mine, others = ([answer for run in each for answer in run.answers] for each in (ours, theirs))
    same = sum(a == b for a, b in zip(mine, others, strict=False))
    return f"{same} of {len(others)}" if others else ""


def grow_context(server: Server, clients: int, trials: Trials) -> bool:
    short, long = trials.decode_steps_s(server, clients).values()
    ratios = [b / a for a, b in zip(short, long, strict=True)]
    met = median(ratios) <= CONTEXT_GROWTH
    steps_ms = " / ".join(f"{1000 * median(each):.1f}" for each in (long, short))
    contexts = f"{CONTEXT_GROWTH * trials.input_tokens:,} / {trials.input_tokens:,}"
    verdict = f"at most {CONTEXT_GROWTH}, {'met' if met else 'MISSED'}"
    print_row(contexts, clients, steps_ms, spread(ratios), verdict)
    return met


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def parse_options() -> argparse.Namespace:
    def existing(path: str) -> Path:
        if not Path(path).is_file():
            raise argparse.ArgumentTypeError(f"{path} is not a file")
        return Path(path).absolute()

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vllm", type=existing, metavar="PROGRAM", help="`vllm` of a CPU build")
    parser.add_argument(
        "--llama-cpp",
        type=existing,
        nargs=2,
        metavar=("PROGRAM", "GGUF"),
        help="a native `llama-batched-bench`, and the model in Q8_0",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    if min(*options.clients, options.rounds, options.input_tokens, options.output_tokens) < 1:
        parser.error("every count must be at least 1")
    if options.cores < 1 + ("pipeline" in options.parts):
        parser.error("the pipeline needs two cores, and the other parts one")
    return options


def main() -> int:
    options = parse_options()
    cores, most_clients, met = keep_to_cores(options.cores), max(options.clients), []
    trials = Trials(options.input_tokens, options.output_tokens, options.rounds, random.Random(0))
    with ExitStack() as stack:
        servers = stack.enter_context(served(fleets(cores, options)))
        engines: dict[str, Engine] = {}
        if "engines" in options.parts:
            engines = {name: servers[name] for name in (FLOAT32, W8A8)}
            engines[TRANSFORMERS] = Transformers(cores)
            if options.vllm:
                engines[VLLM] = stack.enter_context(vllm_server(options.vllm, cores, most_clients))
            if options.llama_cpp:
                engines[LLAMA_CPP] = LlamaCpp(*options.llama_cpp, cores)
        print(
            f"With every server idle, the busiest core is {settle():.0f}% "
            f"busy. {trials.input_tokens} tokens in and {trials.output_tokens} out. "
            f"Median and range of {trials.rounds} rounds."
        )

        print_header("Engines", "Clients", "Output tokens/s", "Ratio", "Target", "Equal answers")
        if engines:
            met += [compare(engines, clients, trials) for clients in options.clients]
        if "pipeline" in options.parts:
            names = TWO_STAGES, ONE_CORE, TWO_STAGES_BF16, ONE_CORE_BF16
            met.append(compare({name: servers[name] for name in names}, most_clients, trials))
        if "context" in options.parts:
            print_header("Context, tokens", "Clients", "Decode step, ms", "Ratio", "Target")
            met += [grow_context(servers[FLOAT32], clients, trials) for clients in options.clients]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
