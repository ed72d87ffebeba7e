"""What `mixfleet doctor` prints: every failure, and a count of the rest."""

from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.text import Text

from mixfleet.executor.tools.doctor.doctor import Check, Health


def health_report(health: Health) -> Group:
    lines = []
    for card in health.cards:
        kernels = card.kernels and f"{card.kernels} kernels"
        facts = [card.name, kernels, *map(" ".join, card.versions.items())]
        lines.append(Text.assemble((f"{card.device}: ", "bold"), ", ".join(filter(None, facts))))
        lines += _outcomes(card.checks)
    if health.links:
        lines += [Text("Links:", "bold"), *_outcomes(health.links)]
    return Group(*lines, Text("All checks passed." if health.passed else "Some checks failed."))


def _outcomes(checks: Sequence[Check]) -> Iterator[Text]:
    failed = [check for check in checks if check.problem]
    yield Text(f"  {len(checks) - len(failed)} of {len(checks)} passed")
    for check in failed:
        yield Text.assemble(("  FAILED ", "bold red"), f"{check.subject} {check.problem}")
