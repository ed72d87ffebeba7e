"""What was found on one card: as text, and as measurements for `mixfleet calibrate`."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from io import StringIO

import torch

from mixfleet.common.outputs import OutputKind
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.executor.model.backends.self_check import CheckedOperations, Finding
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.tools.doctor.speed import CardSpeed, Ratio

# The header, and then rows that all have one model, card and pair of formats.
_ONE_RUN = re.compile(
    r"engine,model,card,(threads,)?weights,kv,mode,concurrency,input_tokens,output_tokens,"
    r"max_batch_tokens,ttft_ms,itl_ms\n"
    r"(?=(?P<setting>native,.*,static_batch))((?P=setting)(,\d+){4}(,\d+\.\d{3}){2}\n){1,6}"
)
TIMINGS = OutputKind("the timings of one such run", lambda text: bool(_ONE_RUN.fullmatch(text)))


@dataclass
class CardReport:
    device: str
    name: str  # the device's own
    kernels: str  # triton, compiled or reference
    versions: dict[str, str]
    model: str | None
    checks: list[Finding] = field(default_factory=list)
    speed: CardSpeed | None = None

    @classmethod
    def of(cls, device: torch.device, dtype: str, model: str | None) -> "CardReport":
        on_cpu = device.type == "cpu"
        name = "cpu" if on_cpu else torch.get_device_module(device).get_device_name(device)
        fast = isinstance(choose_operations(device, DTYPES[dtype]), CheckedOperations)
        kernels = ("compiled" if on_cpu else "triton") if fast else "reference"
        return cls(str(device), name, kernels, dict(_versions()), model)

    @property
    def missed(self) -> list[Ratio]:
        """The ratios below their targets, which apply only to a GPU with unquantized weights."""
        speed = self.speed
        if not speed or self.device == "cpu" or speed.formats.weights != speed.formats.dtype:
            return []
        return [ratio for ratio in speed.ratios if not ratio.measured >= ratio.target]

    @property
    def passed(self) -> bool:
        return not self.missed and not any(check.problem for check in self.checks)

    def lines(self) -> Iterator[str]:
        versions = ", ".join(map(" ".join, self.versions.items()))
        yield f"{self.device}: {self.name}, with the {self.kernels} kernels; {versions}"
        for check in self.checks:
            outcome = "FAILED" if check.problem else "ok"
            detail = check.problem or f"(off by {check.relative_error:.1g})"
            yield f"{outcome:8}{check.subject} {detail}"
        if not (speed := self.speed):
            return
        yield (
            f"\nMeasured on random weights of {self.model}, in {speed.formats.weights} with "
            f"{speed.formats.kv} KV.\nThe card reads {speed.bandwidth_bytes_s / 1e9:,.0f} GB/s, "
            f"and multiplies {speed.formats.dtype} at {speed.matmul_flops / 1e12:.3g} TFLOP/s.\n"
        )
        yield "   Batch      In     Out   TTFT ms    ITL ms   Decode GB/s   Prefill TFLOP/s"
        for run in speed.runs:
            yield "".join(f"{count:8}" for count in vars(run.load).values()) + (
                f"{run.ttft_s * 1e3:10.1f}{run.itl_s * 1e3:10.2f}"
                f"{run.decode_bytes_s / 1e9:14.1f}{run.prefill_flops / 1e12:18.3f}"
            )
        yield ""
        for ratio in speed.ratios:
            outcome = "MISSED" if ratio in self.missed else ""
            yield f"{outcome:8}{ratio.subject}: {ratio.measured:.2f} (GPU target {ratio.target:g})"

    def measurements(self) -> str:
        assert self.speed
        formats, text = self.speed.formats, StringIO()
        rows = [
            {
                "engine": "native",
                "model": self.model,
                "card": self.name,
                **({"threads": torch.get_num_threads()} if self.device == "cpu" else {}),
                "weights": formats.weights,
                "kv": formats.kv,
                "mode": "static_batch",
                "concurrency": run.load.requests,
                "input_tokens": run.load.input_tokens,
                "output_tokens": run.load.output_tokens,
                "max_batch_tokens": self.speed.max_batch_tokens,
                "ttft_ms": f"{run.ttft_s * 1e3:.3f}",
                "itl_ms": f"{run.itl_s * 1e3:.3f}",
            }
            for run in self.speed.runs
        ]
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()


def _versions() -> Iterator[tuple[str, str]]:
    yield "torch", str(torch.__version__)
    for package in ("triton", "transformers"):
        with suppress(PackageNotFoundError):
            yield package, version(package)
