"""Options of the conformance checks. One process imitates one compute capability."""

from pathlib import Path

import pytest
from reference.card import imitate

# A card of each capability, from the catalogue.
CARDS = {7.5: "T4", 8.0: "A100-SXM-80GB", 8.6: "A10", 8.9: "L40S", 9.0: "H100-SXM"}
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
