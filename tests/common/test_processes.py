"""Forks, in a process of their own: a test runner's threads would keep them from starting."""

import subprocess
import sys

SCRIPT = """
import os
from mixfleet.common import processes
from mixfleet.common.processes import Forked

in_parallel = lambda calls: list(processes.in_parallel(calls))
os.sched_getaffinity = lambda _: {0, 1}
parent = os.getpid()
results = in_parallel([lambda n=n: (n, os.getpid() != parent) for n in range(5)])
assert results == [(n, True) for n in range(5)], results
assert in_parallel([processes.usable_cores]) == [1], "a fork forks no more"
assert in_parallel([lambda: os.getpid() == parent or os._exit(1)]) == [True], "a lost fork"
try:
    in_parallel([lambda: 1 / 0])
except ZeroDivisionError:
    print("raised")

unwanted = Forked(lambda: __import__("time").sleep(600))
unwanted.start()
unwanted.cancel()
assert not __import__("multiprocessing").active_children()
"""


def test_forks_give_results_in_order_and_errors_as_if_they_ran_here():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("raised\n", "")
