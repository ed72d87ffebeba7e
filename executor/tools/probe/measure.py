"""Probes the machine that this process runs on, with a process for each of its cards."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from mixfleet.common.errors import MixfleetError
from mixfleet.executor.launch.base import network_environment
from mixfleet.executor.launch.local import LOOPBACK, card_environment
from mixfleet.executor.launch.process import Child, last_line
from mixfleet.executor.tools.probe.discovery import discover
from mixfleet.executor.tools.probe.findings import Found, HostFindings
from mixfleet.executor.tools.probe.timing.job import (
    TimingJob,
    TimingResult,
    activity_file,
    answer_file,
    job_file,
)
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet import Card

_TIMER = (sys.executable, "-P", "-m", "mixfleet.executor.tools.probe.timing")
_PATIENCE_S = 600.0  # beyond the time asked for. NCCL hangs for ever on a broken link.


def probe_machine(name: str, cpus: Sequence[Found], seconds: float) -> HostFindings:
    """Find the cards, and time each one's steps for `seconds`. With 0, nothing is measured."""
    host, devices = discover(name, cpus)
    if not (seconds and devices):
        return replace(host, source=f"{host.source} Nothing was measured.")
    ids = [f"{name}/{index}" for index in range(len(devices))]
    cores = [card.cores or () for card in host.cards]
    with TemporaryDirectory(prefix="mixfleet-probe-") as folder:
        job = TimingJob(dict(zip(ids, devices, strict=True)), cores, seconds)
        answers = asyncio.run(_run(job, host.cards, Path(folder)))
    links = {
        (index, other): times
        for index, answer in enumerate(answers)
        for other, times in answer.links.items()
    }
    cards = {index: answer.card for index, answer in enumerate(answers)}
    return replace(host, card_times=cards, link_times=links)


async def _run(job: TimingJob, cards: Sequence[Found], folder: Path) -> list[TimingResult]:
    job_file(folder).write_bytes(msgspec.json.encode(job))
    ids = list(job.devices)
    children: list[Child] = []

    def activity(index: int) -> str:
        path = activity_file(folder, index)
        return path.read_text(encoding="utf-8") if path.exists() else "starting"

    async def answer(index: int) -> TimingResult:
        ending = await children[index].wait()
        if not answer_file(folder, index).exists():
            log = Path(children[index].log).read_text(encoding="utf-8", errors="replace")
            cause = last_line(log) or f"its process {ending}"
            raise _failure(f"{ids[index]} failed while {activity(index)}: {cause.rstrip('.')}")
        return msgspec.json.decode(answer_file(folder, index).read_bytes(), type=TimingResult)

    try:
        for index, card in enumerate(cards):
            command = [*_TIMER, str(folder), str(index)]
            children.append(Child(command, _environment(card, len(ids)), folder / f"{index}.log"))
        async with asyncio.timeout(job.seconds + _PATIENCE_S):
            return await asyncio.gather(*map(answer, range(len(ids))))
    except TimeoutError:
        stuck = (f"{ids[i]} was {activity(i)}" for i, c in enumerate(children) if not c.ended)
        raise _failure(f"The cards did not finish in time: {'; '.join(stuck)}") from None
    finally:
        for child in children:
            child.kill()
        await asyncio.gather(*(child.wait() for child in children))


def _environment(found: Found, cards: int) -> dict[str, str]:
    """Return the environment variables that the card's worker would get."""
    card = Card(
        "",
        replace(card_type("cpu"), device=found.device),
        threads=found.threads,
        cores=found.cores or (),
        instructions=found.instructions,
    )
    return card_environment(card, cards) | network_environment(LOOPBACK)


def _failure(what: str) -> MixfleetError:
    return MixfleetError(f"{what}. To write the fleet file from profiles, add --no-measure.")
