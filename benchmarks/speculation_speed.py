"""What speculation does to one client's decoding speed.

    python benchmarks/speculation_speed.py
    python benchmarks/speculation_speed.py --target HuggingFaceTB/SmolLM2-360M-Instruct \\
        --draft HuggingFaceTB/SmolLM2-135M-Instruct --draft TUNED --prompts HELD_OUT

The first form tries n-gram lookup on a copy-heavy task and on open chat, and exits 1 if either
misses its target. The second tries draft models, such as one before and after `tune-draft`; give
it prompts that the tuning did not see.

Each side is a `mixfleet serve` in float32 on the same cores, and each prompt goes to all sides in
turn. Answers are greedy, and end where the model ends them. A speed is the tokens after the first
over the time after the first. Needs Linux and a quiet machine.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from statistics import median
from typing import Any

from servers import SMOLLM, Server, cpu_fleet, in_turn, keep_to_cores, served, spread

from mixfleet.common.errors import InputError
from mixfleet.planner.workload.prompts import read_prompts

PLAIN = "no speculation"
TARGETS = {"copy-heavy": 1.5, "open chat": 0.95}  # for n-gram lookup

COPY_HEAVY = [
    """Rename the function to `summarize`, change nothing else, and give the whole code.

def report(orders, tax_rate):
    subtotal = sum(order.price * order.quantity for order in orders)
    discount = 0.1 * subtotal if len(orders) > 5 else 0.0
    shipping = 0.0 if subtotal > 50 else 4.95
    tax = (subtotal - discount) * tax_rate
    return {"subtotal": subtotal, "discount": discount, "shipping": shipping, "tax": tax}""",
    """Correct the spelling in this text, and give the whole text.

The ferry leaves the north pier at seven each morning and reaches the iland before nine. \
Passengers with bicycles should board first, and keep to the left of the lower deck. Tickets are \
sold at the kiosk beside the harbour office, which opens half an hour before the first sailing. \
In winter the afternoon crossing is often cancelled, so check the notice board befor you travel.""",
    """Change the port to 9090 in this JSON, and give the whole JSON.

{"name": "inventory", "port": 8080, "workers": 4, "timeout_seconds": 30, "database": {"engine": \
"postgres", "pool_size": 12, "read_only": false}, "logging": {"level": "info", "format": "json", \
"rotate_daily": true}, "features": ["search", "export", "audit"]}""",
]
OPEN_CHAT = [
    "Why is the sky blue during the day and red at sunset?",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "I start a new job next week and I am nervous. What should I do?",
]

Messages = list[dict[str, Any]]


def fleet(draft: str | None, options: argparse.Namespace) -> object:
    pin: dict[str, object] = {"stages": [{"cards": ["local/0"]}], "limits": {"kv_tokens": 4096}}
    if draft:
        pin["speculation"] = {"draft": draft, "tokens": options.draft_tokens}
    return cpu_fleet(
        [{"memory": "4 GiB", "threads": options.cores}],
        [pin],
        model=options.target,
        input_tokens=128,
        output_tokens=options.output_tokens,
    )


def answer(server: Server, messages: Messages, output_tokens: int) -> tuple[list[int], float]:
    """Its tokens, and the time from the first to the last."""
    stream = server.client.chat.completions.create(
        model=server.model,
        messages=messages,
        temperature=0,
        max_completion_tokens=output_tokens,
        stream=True,
        extra_body={"return_token_ids": True},
    )
    chunks = [(time.perf_counter(), chunk.choices[0].token_ids) for chunk in stream]
    return [token for _, ids in chunks for token in ids], chunks[-1][0] - chunks[0][0]


def compare(
    servers: dict[str, Server], prompts: list[Messages], options: argparse.Namespace
) -> dict[str, float]:
    """Prints a line for each side, and returns each draft's median speed-up."""

    def drafts() -> dict[str, tuple[float, float]]:
        return {
            n: (s.total("accepted_tokens"), s.total("drafted_tokens")) for n, s in servers.items()
        }

    speeds: dict[str, list[float]] = defaultdict(list)
    same, before = Counter(), drafts()
    for number in range(options.rounds):
        tokens, seconds = Counter(), Counter()
        for turn, messages in enumerate(prompts, start=number * len(prompts)):
            outputs = {}
            for name in in_turn(list(servers), turn):
                outputs[name], took_s = answer(servers[name], messages, options.output_tokens)
                tokens[name] += len(outputs[name]) - 1
                seconds[name] += took_s
            same.update(name for name in servers if outputs[name] == outputs[PLAIN])
        for name in servers:
            speeds[name].append(tokens[name] / seconds[name])

    print(f"  {PLAIN}: {spread(speeds[PLAIN], 1)} tokens/s")
    gains = {}
    for name, after in drafts().items():
        if name != PLAIN:
            ratios = [own / plain for own, plain in zip(speeds[name], speeds[PLAIN], strict=True)]
            accepted, drafted = (now - then for now, then in zip(after, before[name], strict=True))
            gains[name] = median(ratios)
            print(
                f"  {name}: {spread(speeds[name], 1)} tokens/s, ratio {spread(ratios)}; "
                f"{accepted:,} of {drafted:,} drafts accepted; "
                f"{same[name]} of {same[PLAIN]} answers identical",
                flush=True,
            )
    return gains


def tasks(options: argparse.Namespace) -> dict[str, list[Messages]]:
    if options.prompts:
        prompts = read_prompts(options.prompts)[: options.max_prompts]
        return {f"prompts of {options.prompts}": [prompt.messages for prompt in prompts]}
    texts = {} if options.draft else {"copy-heavy": COPY_HEAVY}
    return {
        task: [[{"role": "user", "content": text}] for text in each]
        for task, each in (texts | {"open chat": OPEN_CHAT}).items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", metavar="MODEL", default=SMOLLM)
    parser.add_argument("--draft", metavar="MODEL", action="append", help="in place of n-grams")
    parser.add_argument("--prompts", metavar="FILE", help="in place of the built-in ones")
    parser.add_argument("--max-prompts", type=int, default=3, help="to take from that file")
    parser.add_argument("--draft-tokens", type=int, default=4, help="the most in one step")
    parser.add_argument("--output-tokens", type=int, help="96, or 40 with --draft")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    options.output_tokens = options.output_tokens or (40 if options.draft else 96)
    try:
        work = tasks(options)
    except InputError as error:
        parser.error(str(error))

    keep_to_cores(options.cores)
    print(
        f"{options.target}, up to {options.output_tokens} tokens out and {options.draft_tokens} "
        f"drafts a step; medians of {options.rounds} rounds, with their range",
        flush=True,
    )
    fleets = {
        draft or PLAIN: fleet(draft, options) for draft in (None, *(options.draft or ["ngram"]))
    }
    missed = False
    with served(fleets) as servers:
        for server in servers.values():  # to warm it up
            answer(server, [{"role": "user", "content": "Count to twenty."}], 16)
        for task, prompts in work.items():
            print(f"\n{task}", flush=True)
            gains = compare(servers, prompts, options)
            if "ngram" in gains and task in TARGETS:
                met = gains["ngram"] >= TARGETS[task]
                print(f"  Target, at least {TARGETS[task]}: {'met' if met else 'missed'}.")
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
