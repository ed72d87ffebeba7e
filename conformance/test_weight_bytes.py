"""The bytes that we count for a model's layers, against the parameters that vLLM allocates."""

import re
from pathlib import Path

import pytest
from reference.checkpoints import commands_of
from reference.engine import start
from specimens import FAMILIES, FORMATS, given_in, specimen
from verdicts import laid_out

from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models import sizes

TOLERANCE = 0.01
IN_TEXT_LAYER = re.compile(r"(?!.*(vision|visual|audio)).*layers\.\d+\.")


def pytest_generate_tests(metafunc):
    if "folder" in metafunc.fixturenames:
        folders = given_in(metafunc.config.option.models)
        metafunc.parametrize("folder", folders, ids=[Path(each).name for each in folders])


def check(model, card):
    plan, architecture = laid_out(model, card, {}), model.architecture
    if reason := capabilities_of(plan.engine).plan_refusal(plan):
        pytest.skip(reason)
    try:
        (worker,) = start(commands_of(plan, plan.replicas[0])[0]).workers
    except Exception as error:  # test_capabilities.py judges whether it should have started
        pytest.skip(f"vLLM does not build it: {error!s:.200}")
    parameters = worker.model.named_parameters()
    theirs = sum(each.nbytes for name, each in parameters if IN_TEXT_LAYER.match(name))
    tensors = (tensor for layer in architecture.layers for tensor in layer.tensors)
    ours = sum(sizes.tensor_bytes(tensor, "bf16") for tensor in tensors)
    assert ours == pytest.approx(theirs, rel=TOLERANCE)


@pytest.mark.parametrize("checkpoint_format", FORMATS)
@pytest.mark.parametrize("family", [pytest.param("qwen3", marks=pytest.mark.slow), "qwen3_moe"])
def test_each_checkpoint_format(card, family, checkpoint_format):
    check(specimen(family, checkpoint_format), card)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(card, family):
    check(specimen(family), card)


@pytest.mark.slow
def test_each_given_model(card, folder):
    check(specimen(folder), card)
