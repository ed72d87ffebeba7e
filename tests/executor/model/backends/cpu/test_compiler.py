"""Building the CPU kernels, keeping them, and doing without them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import greedy
from decoding import CPU
from deployments import CPU as CARD
from deployments import ONE_CARD, complete, plan_for, prompts, serving

from mixfleet.executor.launch.local import card_environment
from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.cpu import compiler
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

pytestmark = pytest.mark.slow
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")


class Workshop:
    """An empty cache, a source of one line, and the real compiler behind a counter."""

    def __init__(self, folder, monkeypatch):
        self.cache, self._folder = folder / "cache", folder
        script = folder / "counting compiler"
        script.write_text(f'#!/bin/sh\necho >> "{folder}/builds"\nexec c++ "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", f"'{script}'")
        monkeypatch.setenv("XDG_CACHE_HOME", str(self.cache))
        monkeypatch.setattr(compiler, "SOURCES", folder)
        self.write("ANSWER")

    def write(self, expression):
        source = f'extern "C" int answer() {{ return {expression}; }}'
        (self._folder / "kernels.cpp").write_text(source)

    def answer(self, value=42):
        return compiler.compiled([f"-DANSWER={value}"]).answer()

    @property
    def builds(self):
        return len((self._folder / "builds").read_text())


@pytest.fixture
def workshop(tmp_path, monkeypatch):
    return Workshop(tmp_path, monkeypatch)


def card(**keys):
    (only,) = fleet_from_document(
        {"hosts": [{"name": "box", "cards": [CARD | keys]}]}
    ).cards.values()
    return only


@needs_compiler
def test_workers_that_start_together_build_once(workshop):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(workshop.answer, [42] * 6)) == [42] * 6
    assert (workshop.answer(), workshop.builds) == (42, 1)


@needs_compiler
def test_other_flags_or_sources_are_built_apart(workshop):
    assert [workshop.answer(value) for value in (1, 2, 1)] == [1, 2, 1]
    workshop.write("ANSWER + 10")
    assert (workshop.answer(1), workshop.builds) == (11, 3)


@needs_compiler
def test_a_damaged_library_is_replaced(workshop, tmp_path, monkeypatch):
    workshop.answer()
    (library,) = workshop.cache.glob("*/*.so")
    damaged = tmp_path / "other" / "mixfleet" / library.name  # which this process has not loaded
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert (workshop.answer(), workshop.answer(), workshop.builds) == (42, 42, 2)


@needs_compiler
def test_a_cache_that_cannot_be_written_is_done_without(workshop):
    workshop.cache.write_text("a file where the folder should be")
    assert workshop.answer() == 42


@needs_compiler
def test_the_compilers_complaint_is_passed_on_and_nothing_is_kept(workshop):
    workshop.write("nonsense")
    with pytest.raises(compiler.BuildError, match="nonsense"):
        workshop.answer()
    assert {path.suffix for path in workshop.cache.glob("*/*")} <= {".lock"}


def test_without_a_compiler_the_reference_serves_and_says_why(tiny, workshop, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (model, reference), asked = tiny(), prompts(30, 7)
    choose_operations.cache_clear()
    try:
        answers = serving(plan_for(model, ONE_CARD), lambda backend: complete(backend, asked, 8))
        assert type(choose_operations(CPU, torch.float32)) is Operations
    finally:
        choose_operations.cache_clear()
    assert answers == [greedy(reference, prompt, 8) for prompt in asked]
    assert "need a C++ compiler with OpenMP, but no-such-compiler did not run" in caplog.text


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="nothing to hold")
@pytest.mark.parametrize(("instructions", "flags"), [("sse4", []), ("avx2", compiler.AVX2)])
def test_a_card_is_built_for_no_more_than_its_instructions(instructions, flags):
    script = f"import {compiler.__name__} as compiler; print(*compiler.instruction_flags())"
    environment = os.environ | card_environment(card(instructions=instructions), 1)
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == flags


def test_the_users_own_tuning_wins(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=2")
    environment = card_environment(card(), 1)
    assert environment["GLIBC_TUNABLES"] == "glibc.malloc.arena_max=2"
    assert int(environment["GOMP_SPINCOUNT"]) < 300_000  # GNU OpenMP's own
