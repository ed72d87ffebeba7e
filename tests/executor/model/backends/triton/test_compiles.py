"""Every kernel compiles for each kind of card, and fits its shared memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")
from interpreter import TARGETS

from mixfleet.executor.model.backends import triton

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def binaries():
    def compile_for(targets):
        command = [sys.executable, Path(__file__).parents[4] / "support/compiling.py", *targets]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        halves = pool.map(compile_for, ([*TARGETS][::2], [*TARGETS][1::2]))
        return [binary for half in halves for binary in half]


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_fits(binaries, name):
    sources = "".join(path.read_text() for path in Path(triton.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"(\w+)\[\(.*\)\]\(", sources))
    own, target = [each for each in binaries if each["target"] == name], TARGETS[name]
    if not target.tensor_cores:
        launched.remove("_encode_rows")  # activations are never rounded there
    assert {"attend", "multiply"} <= launched <= {each["kernel"] for each in own}
    assert max(each["shared_bytes"] for each in own) <= target.shared_bytes
    products = [each for each in own if each["kernel"] in ("attend", "multiply")]
    assert {each["tensor_cores"] for each in products} == {target.tensor_cores}
    for weights in ("'fp8 blocks'", "'fp8'"):  # a dense matrix, and experts
        on_fp8 = any(each["fp8_tensor_cores"] for each in products if weights in each["case"])
        assert on_fp8 == target.fp8_tensor_cores
