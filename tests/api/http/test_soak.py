"""A short run of benchmarks/soak.py, which fails on a wrong text, a leak or an orphan."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[3] / "benchmarks" / "soak.py"


@pytest.mark.slow
def test_workers_are_killed_and_frozen_under_load():
    arguments = ["--requests", "50", "--faults", "3", "--prompts", "30"]
    run = subprocess.run([sys.executable, SOAK, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["requests"] >= 50 and result["restarts"] >= 3 and result["hand_off_failures"]
