"""Records CUDA graphs. They share their temporaries, so none may expect those to last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Switch to a side stream, as the default one, where replays run, cannot be recorded."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(_side_stream(self._device)):
            yield
        torch.cuda.synchronize(self._device)

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # By default a call from any thread spoils a recording, and NCCL's watchdog makes some.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], None]:
        self._graph.capture_end()
        return self._graph.replay

    def free_bytes(self) -> int:
        """The card's free memory by the driver's count, which includes the graphs themselves."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The one side stream of a card: cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
