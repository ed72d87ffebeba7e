"""Runs the handshake of vLLM's NIXL connector between two replicas, over a mock of NIXL."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector, base_worker
from vllm.v1.worker.gpu.attn_utils import init_kv_cache

from mixfleet.executor.engines.vllm.commands import VllmCommand
from reference.engine import CudaIsMeta, MetaWorker, start


def shake_hands(prefill: VllmCommand, decode: VllmCommand) -> None:
    """Let the decode replica's first rank meet the prefill replica, or raise what vLLM raises."""
    with ExitStack() as stack:
        senders = [stack.enter_context(_connector(w, prefill)) for w in start(prefill).workers]
        worker = start(decode).workers[0]
        receiver = stack.enter_context(_connector(worker, decode))
        channel = nullcontext(_SideChannel([each.xfer_handshake_metadata for each in senders]))
        with worker.current(), patch.object(base_worker, "zmq_ctx", return_value=channel):
            first = senders[0]
            receiver._nixl_handshake(
                "127.0.0.1", 1, first.world_size, first.engine_id, remote_pp_size=len(senders)
            )


@contextmanager
def _connector(
    worker: MetaWorker, command: VllmCommand
) -> Iterator[base_worker.NixlBaseConnectorWorker]:
    """A worker's end of the connector, with its KV cache registered. That is on the CPU."""
    config, kv_cache = worker.vllm_config, worker.kv_cache_config
    with patch.dict(os.environ, command.environment), worker.current(), CudaIsMeta():
        connector = NixlConnector(config, KVConnectorRole.WORKER, kv_cache).connector_worker
        connector.nixl_wrapper.get_agent_metadata.return_value = b"agent"
        caches = init_kv_cache(
            config.compilation_config.static_forward_context,
            kv_cache,
            torch.device("cpu"),
            worker.kernel_block_sizes,
            config,
            attn_groups=worker.attn_groups,
        )
        connector.register_kv_caches(caches)
    try:
        yield connector
    finally:
        connector.shutdown()


class _SideChannel:
    """Stands for the socket on which a prefill replica tells of its stages' caches."""

    def __init__(self, payloads: list) -> None:
        self._payloads = payloads

    def setsockopt(self, *option) -> None:
        pass

    def send(self, question: bytes) -> None:
        _, self._stage, _ = msgspec.msgpack.decode(question)

    def recv_multipart(self) -> list[bytes]:
        return [msgspec.msgpack.encode(part) for part in (self._payloads[self._stage], 0.0)]
