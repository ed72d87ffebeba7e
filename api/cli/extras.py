"""What the extras `gateway` and `serve` add, looked for before a command imports it."""

from collections.abc import Iterable
from importlib.util import find_spec

from mixfleet.common.errors import MixfleetError

GATEWAY_EXTRA = (
    "fastapi",
    "llguidance",
    "msgspec",
    "prometheus_client",
    "psutil",
    "transformers",
    "uvicorn",
)
SERVE_EXTRA = tuple(sorted((*GATEWAY_EXTRA, "accelerate", "filelock", "safetensors", "torch")))


def require_serve_extra(work: str, modules: Iterable[str] = SERVE_EXTRA) -> None:
    _require("serve", work, modules)


def require_gateway_extra() -> None:
    _require("gateway", "The gateway", GATEWAY_EXTRA)


def _require(extra: str, work: str, modules: Iterable[str]) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MixfleetError(
            f"{work} needs packages that are not installed: {', '.join(missing)}. "
            f'In the mixfleet checkout, run: pip install ".[{extra}]"'
        )
