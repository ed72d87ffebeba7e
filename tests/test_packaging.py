"""The project as users install it: from a wheel and from a git URL, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import mixfleet

ROOT = Path(__file__).parent.parent
LAYERS = ("hardware_profiles", "planner", "executor", "api")
SERVING_ONLY = ("torch", "transformers", "safetensors", "fastapi", "uvicorn", "msgspec", "psutil")
SERVING_ONLY += ("prometheus_client",)

# Runs the command from `site`, with this environment's libraries but none of the serve extra's.
# Under -S no .pth file is read, so the editable install of the checkout stays out of reach.
WITHOUT_SERVING = f"""
import sys
sys.path[:0] = [sys.argv.pop(1), {sysconfig.get_path("purelib")!r}]
sys.modules.update(dict.fromkeys({SERVING_ONLY!r}))
from mixfleet.api.cli.app import main
main()
"""


def run(*command, cwd=None):
    return subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)


def pip(*arguments):
    done = run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree's sources."""
    folder = tmp_path_factory.mktemp("clone")
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in (*LAYERS, "src"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        assert run("git", *arguments, cwd=folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", clone, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_data_file(clone, wheel):
    sources = (path for layer in LAYERS for path in (clone / layer).rglob("*") if path.is_file())
    expected = {f"mixfleet/{path.relative_to(clone).as_posix()}" for path in sources}
    assert expected | {"mixfleet/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_plans_without_torch_and_says_how_to_serve(source, clone, wheel, tmp_path):
    pip("install", wheel if source == "wheel" else f"git+{clone.as_uri()}", "-t", tmp_path / "site")
    assert (tmp_path / "site/bin/mixfleet").exists()
    (tmp_path / "fleet.yaml").write_text("hosts: [{cards: L4}]")
    command = (sys.executable, "-S", "-c", WITHOUT_SERVING, tmp_path / "site")
    planned = run(
        *command, "plan", "fleet.yaml", "--model", "Qwen/Qwen3-8B", "--json", cwd=tmp_path
    )
    assert json.loads(planned.stdout)["replicas"][0]["stages"][0]["layers"] == [0, 36]
    flags = "--model", "Qwen/Qwen3-8B", "--engine", "vllm", "-o", "plan.json"
    assert run(*command, "plan", "fleet.yaml", *flags, cwd=tmp_path).returncode == 0
    exported = run(*command, "export", "plan.json", "--to", "compose", "-o", "out", cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    served = run(*command, "serve", "fleet.yaml", cwd=tmp_path)
    assert served.returncode == 1
    assert 'pip install ".[serve]"' in served.stderr


@pytest.mark.slow
def test_a_checkout_without_symbolic_links_refuses_to_build(clone, tmp_path):
    run("git", "clone", "-c", "core.symlinks=false", clone, tmp_path / "flat")
    built = run(sys.executable, "setup.py", "--version", cwd=tmp_path / "flat")
    assert "core.symlinks=true" in built.stderr


def test_help_imports_nothing_slow():
    code = "import sys, mixfleet.api.cli.app; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "pydantic", "ortools", "networkx", "scipy", *SERVING_ONLY}


def test_every_public_name_loads():
    assert [getattr(mixfleet, name).__name__ for name in mixfleet.__all__] == mixfleet.__all__
