"""A connection to a running Ray cluster, and calls on its nodes."""

import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import in_background
from mixfleet.executor.launch.process import last_line
from mixfleet.executor.launch.ray.matching import RayNode, host_among

# Ray reads it on import. Its handler would answer SIGTERM with a stack dump.
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Result = TypeVar("Result")

CONNECTING_S = 60.0
# Ray can only hand out some card, not the plan's. So we ask for none, and it must hide none.
EVERY_CARD_VISIBLE = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
}


class RayCluster:
    """A connection to Ray, for `with`. Its methods block, and a process has one at a time."""

    def __init__(self, address: str) -> None:
        self._address, self._head = address, None if address == "auto" else _parse(address)

    def __enter__(self) -> Self:
        try:
            # Off the main thread, Ray also leaves our signal handlers alone.
            in_background(self._connect).result(CONNECTING_S)
        except Exception as error:
            reason = last_line(str(error)) or f"no answer in {CONNECTING_S:.0f} s"
            raise MixfleetError(
                f"Cannot join the Ray cluster at {self._address}: {reason.rstrip('.')}. "
                "Run this on one of its nodes, with the same versions of Ray and Python."
            ) from error
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()

    def nodes(self) -> list[RayNode]:
        """The live nodes. Ray takes from seconds to a minute to notice that one has died."""
        try:
            listed = ray.nodes()  # type: ignore[no-untyped-call]
        except RayError as error:
            raise MixfleetError(f"Ray's head does not answer: {last_line(str(error))}") from error
        return [
            RayNode(
                node["NodeID"],
                node["NodeManagerAddress"],
                node["NodeManagerHostname"],
                host_among(node["Resources"]),
            )
            for node in listed
            if node["Alive"]
        ]

    def call(
        self, node: RayNode, function: Callable[..., Result], *arguments: Any
    ) -> Future[Result]:
        """Run a module's function there, in a new process. Failures come as MixfleetError."""
        remote = ray.remote(max_calls=1, max_retries=0, **_on(node))(function)
        return outcome(remote.remote(*arguments), f"Node {node}")

    def place(self, node: RayNode, kind: type, *arguments: Any) -> Any:
        """A Ray actor there, which ends with this connection."""
        return ray.remote(**_on(node))(kind).remote(*arguments)

    def remove(self, actor: Any) -> None:
        ray.kill(actor)

    def _connect(self) -> None:
        if self._head:  # Ray would try a closed port for minutes
            socket.create_connection(self._head, CONNECTING_S / 6).close()
        ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)


class GoneError(MixfleetError):
    """The process that was called has died, perhaps with its node."""


def outcome(reference: Any, where: str) -> Future[Any]:
    """The result of a remote call. Its errors become ours, and say where they came from."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def settle(done: Future[Any]) -> None:
        match error := done.exception():
            case None:
                result.set_result(done.result())
            case RayTaskError(cause=MixfleetError() as cause):
                result.set_exception(type(cause)(f"{where}: {cause}"))
            case RayTaskError(cause=cause):
                result.set_exception(MixfleetError(f"{where} failed: {cause!r}"))
            case _:
                result.set_exception(GoneError(f"{where} is lost to Ray: {last_line(str(error))}"))

    reference.future().add_done_callback(settle)
    return result


def _on(node: RayNode) -> dict[str, Any]:
    return {
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False),
        "runtime_env": {"env_vars": EVERY_CARD_VISIBLE},
    }


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(
        f"--ray takes 'auto' or the head's HOST:PORT, such as gpu01:6379, not '{address}'."
    )
