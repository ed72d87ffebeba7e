"""Check one card's kernels, and time the native engine on it, with random weights."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.outputs import OutputFile
from mixfleet.executor.model.devices import claim
from mixfleet.executor.tools.doctor.checks import check_card
from mixfleet.executor.tools.doctor.models import ModelShape, dtypes_of
from mixfleet.executor.tools.doctor.report import TIMINGS, CardReport
from mixfleet.executor.tools.doctor.speed import time_card
from mixfleet.planner.plan.placement import Formats

GPU_MODEL = "Llama-3.1-8B"
LEAST_TOKENS = 8, 2  # in and out
MOST_TOKENS = 32_768  # either way: 32 such requests are in the KV cache at once


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        report = _examine(options)
    except MixfleetError as error:
        _note(f"error: {error}")
        return error.exit_code
    return int(not report.passed)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="a torch device (default: %(default)s)")
    add("--model", help=f"a built-in model or a config.json (default on a GPU: {GPU_MODEL})")
    add("--only", choices=("checks", "speed"))
    add("--weights", choices=("fp8", "int8", "w8a8", "int4"), help="to time (default: unquantized)")
    add("--kv", choices=("fp8", "int8"), help="to time (default: unquantized)")
    add("--input-tokens", type=int, default=512, metavar="N", help="default: %(default)s")
    add("--output-tokens", type=int, default=64, metavar="N", help="default: %(default)s")
    add("--csv", type=Path, metavar="FILE", help="save the timings for `mixfleet calibrate`")
    add("--force", action="store_true", help="replace a file that --csv did not write")
    add("--json", action="store_true", help="print one JSON document")
    return parser


def _examine(options: Namespace) -> CardReport:
    device, timed = _device(options.device), options.only != "checks"
    name = options.model or (None if device.type == "cpu" else GPU_MODEL)
    shape, dtype = ModelShape.named(name) if name else None, dtypes_of(device)[0]
    tokens = options.input_tokens, options.output_tokens
    if timed and not shape:
        raise InputError("To time a CPU, choose a small --model. Or add --only checks.")
    if any(count < least for count, least in zip(tokens, LEAST_TOKENS, strict=True)):
        raise InputError("Timing needs at least {} tokens in and {} out.".format(*LEAST_TOKENS))
    if max(tokens) > MOST_TOKENS:
        raise InputError(
            f"Timing takes at most {MOST_TOKENS:,} tokens in or out, not {max(tokens):,}. "
            "Lower --input-tokens or --output-tokens."
        )
    if options.csv and not timed:
        raise InputError("--csv saves timings, and --only checks takes none.")
    saved = OutputFile(options.csv, TIMINGS, options.force) if options.csv else None
    if saved:
        saved.check({"the model's config": name})
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    report = CardReport.of(device, dtype, shape.name if shape else None)
    try:
        if options.only != "speed":
            report.checks = check_card(device, shape, _note)
        if timed and shape:
            formats = Formats(dtype=dtype, weights=options.weights or dtype, kv=options.kv or dtype)
            report.speed = time_card(device, shape, formats, tokens, _note)
    except torch.OutOfMemoryError:
        raise MixfleetError(
            f"{device} has no room to time {name}. Try --model Llama-3.2-1B."
        ) from None
    finally:  # whatever ends the timing, the checks are worth having
        document = {"passed": report.passed and not sys.exception(), **asdict(report)}
        print(json.dumps(document, indent=2) if options.json else "\n".join(report.lines()))
    if saved:
        saved.write(report.measurements())
    return report


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"'{name}' is not a torch device, such as cuda:0 or cpu.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    kind, index = torch.accelerator.current_accelerator(check_available=True), device.index or 0
    if not kind or kind.type != device.type or index >= torch.accelerator.device_count():
        raise InputError(f"torch {torch.__version__} finds no {name}. Choose another --device.")
    return claim(f"{device.type}:{index}")


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
