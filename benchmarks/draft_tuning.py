"""Tunes a draft on generated support-desk prompts, and prints its acceptance before and after.

The prompts are made from templates. Held-out ones are new combinations of the same parts, as a
desk's later tickets would be, so the gain says nothing about other kinds of traffic.
"""

import argparse
import json
import random
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.outputs import OutputFile
from mixfleet.executor.tools.tune_draft.tune import HELD_OUT_PROMPTS, Schedule, tune_draft
from mixfleet.executor.tools.validate.sample import SampleRun
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.entry import plan
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.workload.prompts import read_prompts

SYSTEM = "You are the support agent of an online shop."
ITEMS = "kettle,desk lamp,router,backpack,printer,monitor,blender,office chair,keyboard,tent"
PROBLEMS = (
    "My {} arrived damaged.",
    "The {} I ordered two weeks ago has not arrived.",
    "I was charged twice for my {}.",
    "You sent me the wrong {}.",
    "My {} broke after three days.",
    "A part was missing from the box of my {}.",
    "I entered the wrong address for my {}.",
    "My discount code was not applied to the {}.",
    "Tracking says my {} was delivered, but it is not here.",
    "I no longer need the {} I bought yesterday.",
)
REQUESTS = (
    "What should I do?",
    "Can I get a refund?",
    "How long will this take to fix?",
    "Please help.",
    "Who can sort this out?",
)


def write_prompts(path: Path, count: int) -> None:
    """No two share both the item and the problem."""
    chooser = random.Random(0)
    with path.open("w") as file:
        for item, problem in chooser.sample(list(product(ITEMS.split(","), PROBLEMS)), count):
            ticket = f"{problem.format(item)} {chooser.choice(REQUESTS)}"
            print(json.dumps({"system": SYSTEM, "prompt": ticket}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder, for the tuned draft")
    parser.add_argument("--save-held-out", type=Path, help="a file for the held-out prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=96, help="at most 100")
    parser.add_argument("--answer-tokens", type=int, default=48)
    options = parser.parse_args()
    torch.set_num_threads(1)

    with TemporaryDirectory() as scratch:
        write_prompts(Path(scratch, "prompts.jsonl"), options.prompts)
        prompts = read_prompts(Path(scratch, "prompts.jsonl"))
    card = {"type": "cpu", "memory": "3 GiB", "threads": 1}
    fleet = fleet_from_document({"hosts": [{"name": "local", "cards": [card]}]})
    planned = plan(fleet, model=options.model, input_tokens=48, output_tokens=options.answer_tokens)
    tuning = tune_draft(
        SampleRun(planned, Tokenizer),
        prompts,
        load_model(options.draft),
        options.output,
        answer_tokens=options.answer_tokens,
        held_out_share=0.25,
        schedule=Schedule(epochs=2, learning_rate=1e-4, seed=0),
        held_out_file=options.save_held_out and OutputFile(options.save_held_out, HELD_OUT_PROMPTS),
    )
    print(
        f"Measured. Trained on {tuning.training_prompts} answers ({tuning.training_tokens:,} "
        f"tokens), and held out {tuning.held_out_prompts}. "
        f"{time.process_time():.0f} s of CPU time, besides the target's answers.\n"
    )
    print("| Draft | Acceptance | Tokens a step | Drafts judged |\n|---|---|---|---|")
    for name, each in {"As published": tuning.before, "Tuned": tuning.after}.items():
        print(
            f"| {name} | {each.acceptance:.3f} | {each.tokens_per_step:.2f} "
            f"| {each.judged_tokens:,} |"
        )


if __name__ == "__main__":
    main()
