"""What the processes that time a host's cards are told, and what each answers."""

from dataclasses import dataclass
from pathlib import Path

from mixfleet.executor.tools.probe.findings import CardTimes, LinkTimes


@dataclass(frozen=True)
class TimingJob:
    devices: dict[str, str]  # the torch device of each card
    cores: list[tuple[int, ...]]
    seconds: float  # to go on timing steps for


@dataclass(frozen=True)
class TimingResult:
    card: CardTimes
    links: dict[int, LinkTimes]  # to the cards after it


def job_file(folder: Path) -> Path:
    return folder / "job.json"


def answer_file(folder: Path, index: int) -> Path:
    return folder / f"answer-{index}.json"


def activity_file(folder: Path, index: int) -> Path:
    """Return the file in which a process says what it is doing, in case it fails or hangs."""
    return folder / f"activity-{index}"
