import os

import pytest
from brief import forbid_forks, shorten_simulations

from mixfleet.common.threads import collect_seldom

# Triton reads this when it is imported, which transformers may be the first to do.
os.environ["TRITON_INTERPRET"] = "1"
# Tests run in several processes beside their own workers, where torch's threads only wait in line.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Where a test does ask for more, threads that spin for each other make it dozens of times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def pytest_collection_modifyitems(items):
    """Long files first, so that no process is left to run one while the others idle."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name != "test_docs.py", item.path not in slow))


def pytest_collection_finish():
    collect_seldom()  # or every full collection scans torch and transformers


@pytest.fixture(scope="session", autouse=True)
def no_forks():
    with pytest.MonkeyPatch.context() as patch:
        forbid_forks(patch.setattr)
        yield


@pytest.fixture(autouse=True)
def simulation_effort(request, monkeypatch):
    """Shorten simulations as a test's marker asks. A test that a plan holds keeps them whole."""
    if marker := request.node.get_closest_marker("simulation_effort"):
        shorten_simulations(monkeypatch.setattr, *marker.args)
