from functools import cache, partial

import pytest
import torch
from checkpoints import add_mtp_head, build_checkpoint, mtp_drafts

from mixfleet.executor.launch.local import LOOPBACK
from mixfleet.planner.models.sources import load_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a variant as mixfleet reads it, and as transformers runs it."""

    @cache
    def build(variant="llama", **options):
        folder = tmp_path_factory.mktemp(variant)
        reference = build_checkpoint(folder, variant, **options)
        return load_model(str(folder)), reference

    return build


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    """As `tiny`, with an MTP head. The third part gives the drafts that should follow a text."""

    @cache
    def build(variant, **options):
        folder = tmp_path_factory.mktemp(variant)
        reference = build_checkpoint(folder, variant, **options)
        head = add_mtp_head(folder, variant, **options)
        return load_model(str(folder)), reference, partial(mtp_drafts, reference, head)

    return build


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def ranks_in_threads_stay_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)


@pytest.fixture
def strict_interpreter(monkeypatch):
    from interpreter import make_strict

    make_strict(monkeypatch)
