"""Options of the conformance checks. One process imitates one compute capability."""

from collections import Counter
from pathlib import Path

import pytest
from reference.card import CARDS, imitate

USUAL_CAPABILITY = 9.0


def pytest_addoption(parser):
    parser.addoption("--capability", type=float, choices=CARDS, default=USUAL_CAPABILITY)
    parser.addoption("--models", type=Path, help="a folder of more models, each in a folder")


def pytest_configure(config):
    imitate(config.option.capability)


def pytest_collection_modifyitems(config, items):
    if config.option.capability != USUAL_CAPABILITY:
        items[:] = [item for item in items if item.get_closest_marker("every_capability")]


@pytest.fixture(scope="session")
def card(pytestconfig):
    """The name of a card type with the capability that this process imitates."""
    return CARDS[pytestconfig.option.capability]


def pytest_terminal_summary(terminalreporter, config):
    """Count the verdicts, for the manual's table."""
    reports = terminalreporter.stats.get("passed", [])
    verdicts = Counter(value for each in reports for _, value in each.user_properties)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    terminalreporter.write_line(f"Compute capability {config.option.capability}: {counts}")
