from functools import partial

import pytest
from exports import AWKWARD, run_export, wide_plan
from small_fleets import write_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / AWKWARD)


@pytest.fixture(scope="package")
def fleet_wide(model):
    return wide_plan(model)


@pytest.fixture
def export(tmp_path):
    return partial(run_export, tmp_path)
