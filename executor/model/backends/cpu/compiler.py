"""Compiles the kernels for this process's instruction set, and keeps the result for the next."""

import hashlib
import os
import platform
import shlex
import subprocess
from contextlib import suppress
from ctypes import CDLL
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from mixfleet.planner.plan.placement import PAGE_TOKENS

SOURCES = Path(__file__).parent
FLAGS = [
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fopenmp", "-shared", "-fPIC"),
    # Nothing here may reorder a sum or assume that values are finite.
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"),
    f"-DPAGE_TOKENS={PAGE_TOKENS}",
]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TIMEOUT_S = 300


class BuildError(Exception):
    pass


def instruction_flags() -> list[str]:
    """The flags for the instructions that torch uses, which is how a card is held to older ones."""
    allowed = torch.backends.cpu.get_cpu_capability()
    if allowed == "AVX512":
        return [*AVX512, "-mavx512vnni"] if torch.cpu._is_vnni_supported() else AVX512
    if allowed == "AVX2":
        return AVX2
    has_dot = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("dot")
    return ["-march=armv8.2-a+dotprod"] if has_dot else []


def compiled(instructions: list[str]) -> CDLL:
    """Load the kernels from the cache, or build them for this process if it cannot be used."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *FLAGS, *instructions]
    with suppress(OSError):
        return _from_cache(command)
    try:
        with TemporaryDirectory() as folder:
            _compile(command, library := Path(folder, "kernels.so"))
            return CDLL(str(library))
    except OSError as error:
        raise BuildError(f"they could not be built and loaded: {error}") from error


def _from_cache(command: list[str]) -> CDLL:
    digest = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    library = Path(home, "mixfleet", f"kernels-{digest.hexdigest()[:24]}.so").absolute()
    with suppress(OSError):  # it is missing, or damaged
        return CDLL(str(library))
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock"), timeout=TIMEOUT_S):
        with suppress(OSError):  # another worker may have built it meanwhile
            return CDLL(str(library))
        _compile(command, library)
    return CDLL(str(library))


def _compile(command: list[str], library: Path) -> None:
    """Compile the library. It appears whole or not at all, even if the power fails."""
    with TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, library.name)
        try:
            done = subprocess.run(
                [*command, str(SOURCES / "kernels.cpp"), "-o", str(output)],
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildError(f"{command[0]} did not run: {error}") from error
        if done.returncode or not output.exists():
            raise BuildError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
        with output.open("rb") as file:
            os.fsync(file)
        output.replace(library)
