"""The server's API keys: where they come from, and when it may go without one."""

import os
import re
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

from mixfleet.common.errors import InputError
from mixfleet.common.files import read_text
from mixfleet.executor.engines.vllm import KEY_VARIABLE as VLLM_KEY_VARIABLE

KEY_VARIABLE = "MIXFLEET_API_KEY"
# A table's row or heading, or NAME=KEY. Base64 has "=" only at its end.
_NOT_A_KEY = re.compile(r"""[\s,;"']|=[^=]|^(api[-_]?)?keys?:?$""", re.IGNORECASE)


def read_keys(given: Sequence[str], file: Path | None) -> list[str]:
    """The keys of `--api-key` and `--api-key-file`, or with neither, that of the environment."""
    keys = [_checked(key, "--api-key") for key in given]
    if file is not None:
        keys += keys_in(file)
    if not keys and KEY_VARIABLE in os.environ:
        keys.append(_checked(os.environ[KEY_VARIABLE], KEY_VARIABLE))
    return keys


def read_vllm_key(file: Path | None) -> str | None:
    """The key to send to vLLM: that of `--vllm-api-key-file`, or of the environment, or none."""
    if file is not None:
        key, *others = keys_in(file)
        if others:
            raise InputError(f"{file} holds {1 + len(others)} keys. All the servers share one.")
    elif text := os.environ.get(VLLM_KEY_VARIABLE):  # to vLLM too, an empty one is none
        key = _checked(text, VLLM_KEY_VARIABLE)
    else:
        return None
    if not key.isascii():
        raise InputError(
            f"vLLM accepts only ASCII keys, unlike that in {file or VLLM_KEY_VARIABLE}."
        )
    return key


def require_protection(address: str, keys: Sequence[str], *, no_auth: bool) -> None:
    """Refuse to serve other machines with no key, unless that was asked for."""
    if keys and no_auth:
        raise InputError(
            f"--no-auth contradicts the API key given by a flag or by {KEY_VARIABLE}. Drop one."
        )
    parsed = ip_address(address)
    if not (keys or no_auth or (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback):
        raise InputError(
            f"Anyone who can reach {address} could use the model, as there is no API key. Set "
            f"{KEY_VARIABLE}, or give --api-key-file. If a proxy checks keys, give --no-auth."
        )


def keys_in(file: Path) -> list[str]:
    """Read a file with one key a line. Blank lines, and those that start with #, are skipped."""
    keys = []
    for number, line in enumerate(read_text(file, max_bytes=16 * 2**20).split("\n"), 1):
        key, where = line.strip(), f"{file}, line {number}"
        if not key or key.startswith("#"):
            continue
        if _NOT_A_KEY.search(key):
            raise InputError(
                f"{where}: a line holds one key alone, with no heading, name, comma or quotes."
            )
        keys.append(_checked(key, where))
    if not keys:
        raise InputError(f"{file} holds no API key. Write one on each line.")
    return keys


def _checked(key: str, source: str) -> str:
    key = key.strip()  # HTTP drops the space around a header, and secrets often end in a newline
    if not key:
        raise InputError(
            f"The API key in {source} is empty. Set one, or remove {source} to serve without."
        )
    if not key.isprintable():
        raise InputError(f"The API key in {source} has a character that no header can carry.")
    return key
