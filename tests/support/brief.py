"""Planning with shorter simulations and no forks, for tests that do not need a plan to hold.

As a program, this is the real `mixfleet` command. Its first argument is the share of the effort.
"""

import sys
from importlib import import_module

from mixfleet.common import processes


def brief_command(share=0.2):
    return [sys.executable, "-P", __file__, str(share)]


def shorten_simulations(patch, share):
    simulate = import_module("mixfleet.planner.simulator.simulate")
    for name in ("EFFORT", "_MOST_REQUESTS"):
        patch(simulate, name, round(getattr(simulate, name) * share))


def forbid_forks(patch):
    """Other tests keep the cores busy, so a fork only adds work."""
    patch(processes, "usable_cores", lambda: 1)


if __name__ == "__main__":
    shorten_simulations(setattr, float(sys.argv.pop(1)))
    forbid_forks(setattr)
    sys.argv[0] = "mixfleet"
    import_module("mixfleet.api.cli.__main__").main()
