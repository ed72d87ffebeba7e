"""What `pip install ".[serve]"` adds, looked for before a command imports it."""

from collections.abc import Iterable
from importlib.util import find_spec

from mixfleet.common.errors import MixfleetError

SERVE_EXTRA = (
    "fastapi",
    "filelock",
    "llguidance",
    "msgspec",
    "prometheus_client",
    "psutil",
    "safetensors",
    "torch",
    "transformers",
    "uvicorn",
)


def require_serve_extra(work: str, modules: Iterable[str] = SERVE_EXTRA) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MixfleetError(
            f"{work} needs packages that are not installed: {', '.join(missing)}. "
            'In the mixfleet checkout, run: pip install ".[serve]"'
        )
