"""Many hosts, through a Ray cluster. Ray only starts processes: no step or tensor goes by it."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from mixfleet.common.errors import MixfleetError

if TYPE_CHECKING:
    from mixfleet.executor.launch.base import Launcher


def require_ray() -> None:
    if find_spec("ray") is None:
        raise MixfleetError(
            "--ray needs Ray, which is not installed. "
            'In the mixfleet checkout, run: pip install ".[ray]"'
        )


def launcher_for(ray_address: str | None) -> "Launcher":
    """A launcher for this Ray cluster, or without one, for this machine. It connects when used."""
    if ray_address is None:
        from mixfleet.executor.launch.local import LocalLauncher

        return LocalLauncher()
    require_ray()
    from mixfleet.executor.launch.ray.launcher import RayLauncher

    return RayLauncher(ray_address)
