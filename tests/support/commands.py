"""The real `mixfleet` command, run in the test's own process."""

import shlex
import sys

import pytest

from mixfleet.api.cli.app import main


def command_line(monkeypatch, capture):
    """A function from arguments, as they are typed, to the exit code and both outputs."""

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["mixfleet", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capture.readouterr()

    monkeypatch.setenv("COLUMNS", "300")
    return run
