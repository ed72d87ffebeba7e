"""The errors that mixfleet reports to its user, each with the command line's exit code."""

from collections.abc import Iterable
from difflib import get_close_matches
from json import JSONDecodeError


class MixfleetError(Exception):
    """A failed check or run. The message is complete: it is shown without a traceback."""

    exit_code = 1


class InputError(MixfleetError):
    """A file, flag or argument that cannot be used."""

    exit_code = 2


class InfeasibleError(MixfleetError):
    """No placement serves the model on this fleet."""

    exit_code = 3


class TargetsMissedError(InfeasibleError):
    """The model fits, but too slowly for the latency targets."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """Suggest the nearest valid name, or else list them all, to follow "unknown NAME"."""
    by_folded = {choice.casefold(): choice for choice in valid}
    if nearest := get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_folded.values())}."


def invalid_json(path: object, error: JSONDecodeError) -> InputError:
    cause = error.msg.removesuffix(" at")  # some of Python's go on to give the place
    return InputError(f"{path}:{error.lineno}: not valid JSON: {cause} at column {error.colno}.")
