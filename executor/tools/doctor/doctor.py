"""Checks all of a machine's cards and links, each in a process of its own.

A bad kernel can end a process, and a bad link can hang one. This one holds no torch and no card.
"""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryDirectory

from mixfleet.common.errors import InputError
from mixfleet.executor.launch.base import network_environment
from mixfleet.executor.launch.local import LOOPBACK
from mixfleet.executor.launch.process import last_line, running
from mixfleet.executor.tools.probe.links import rounds

DOCTOR_MODULE = "mixfleet.executor.tools.doctor"
CARD_PATIENCE_S = 1800.0  # most of it for compiling
LINK_PATIENCE_S = 300.0


@dataclass(frozen=True)
class Check:
    subject: str
    problem: str | None
    relative_error: float | None = None


@dataclass(frozen=True)
class CardHealth:
    device: str
    checks: list[Check]
    # Unknown if its process crashed:
    name: str | None = None
    kernels: str | None = None
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Health:
    cards: list[CardHealth]
    links: list[Check]

    @property
    def passed(self) -> bool:
        checks = self.links + [check for card in self.cards for check in card.checks]
        return not any(check.problem for check in checks)


async def examine_machine(
    devices: Sequence[str], model: str | None, doing: Callable[[str], None]
) -> Health:
    """Check each card, then each link. A lone CPU is linked to itself, as two CPU cards are."""
    doing(f"Checking the kernels on {', '.join(devices)}. Compiling them can take minutes.")
    cards = await asyncio.gather(*(_examine_card(device, model) for device in devices))
    ends = ["cpu", "cpu"] if list(devices) == ["cpu"] else devices
    links: list[Check] = []
    for pairs in rounds(len(ends)):
        named = [(ends[one], ends[other]) for one, other in pairs]
        doing(f"Testing the link between {'; '.join(map(' and '.join, named))}.")
        links += await asyncio.gather(*map(_examine_link, named))
    return Health(cards, links)


async def _examine_card(device: str, model: str | None) -> CardHealth:
    arguments = [f"--device={device}", "--only=checks", "--json"]
    arguments += [f"--model={model}"] if model else []
    status, output, last_words = await _run(DOCTOR_MODULE, arguments, CARD_PATIENCE_S)
    if status == InputError.exit_code:
        raise InputError(last_words.removeprefix("error: "))
    try:
        report = json.loads(output[output.find("{\n") :])  # a compiler may have printed first
    except ValueError:
        return CardHealth(device, [Check("its process", f"failed: {last_words}")])
    checks = [Check(**each) for each in report["checks"]]
    if status and not any(check.problem for check in checks):
        checks.append(Check("its process", f"failed: {last_words}"))
    return CardHealth(device, checks, report["name"], report["kernels"], report["versions"])


async def _examine_link(devices: tuple[str, str]) -> Check:
    subject = f"the link between {' and '.join(devices)}"
    with TemporaryDirectory(prefix="mixfleet-doctor-") as folder:
        meeting = str(Path(folder) / "link")
        ends = [
            asyncio.create_task(
                _run(f"{DOCTOR_MODULE}.links", [meeting, end, *devices], LINK_PATIENCE_S)
            )
            for end in "01"
        ]
        try:
            for ended in asyncio.as_completed(ends):
                status, _, last_words = await ended
                if status:
                    return Check(subject, f"failed: {last_words}")
        finally:
            for end in ends:
                end.cancel()
            await asyncio.wait(ends)
    return Check(subject, None)


async def _run(module: str, arguments: Sequence[str], patience_s: float) -> tuple[int, str, str]:
    """Run a module. Return its exit status, its output, and what best explains a failure."""
    environment = {**os.environ, **network_environment(LOOPBACK)}
    async with running(module, *arguments, stdin=DEVNULL, stderr=PIPE, env=environment) as process:
        try:
            output, complaints = await asyncio.wait_for(process.communicate(), patience_s)
        except TimeoutError:
            return 1, "", f"it had not finished in {patience_s:.0f} s"
        status = await process.wait()
    last_words = last_line(complaints.decode(errors="replace"))
    if status < 0:
        last_words = f"signal {-status} ended it. {last_words}".strip()
    return status, output.decode(errors="replace"), last_words
