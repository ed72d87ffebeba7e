"""Starts a replica as vLLM would from our command line, with its weights on the meta device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from unittest.mock import Mock, patch

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from mixfleet.executor.engines.vllm.commands import VllmCommand


@contextmanager
def configured(command: VllmCommand) -> Iterator[VllmConfig]:
    """Parse a command line into vLLM's config. Its environment holds until the block ends."""
    with patch.dict(os.environ, command.environment):
        arguments = _parser().parse_args([*command.words, "--skip-tokenizer-init"])
        ServeSubcommand().validate(arguments)
        arguments.model = arguments.model_tag
        engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
        yield engine_arguments.create_engine_config(headless=arguments.headless)


@cache
def _parser() -> FlexibleArgumentParser:
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


class MetaWorker(WorkerBase):
    """The first rank of one pipeline stage. It builds its model, and runs nothing."""

    def __init__(self, vllm_config: VllmConfig, stage: int) -> None:
        rank = stage * vllm_config.parallel_config.tensor_parallel_size
        super().__init__(vllm_config, 0, rank, "")
        self.stage = stage

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the worker of the process: vLLM keeps its config and groups in globals."""
        parallel = self.parallel_config
        stage = _Group(parallel.tensor_parallel_size)
        groups = dict.fromkeys(("_DP", "_DCP", "_PCP", "_PP_SINGLE_STAGE"), _Group(1))
        groups |= {"_TP": stage, "_EP": stage, "_ETP": stage}
        groups["_PP"] = _Group(parallel.pipeline_parallel_size, self.stage)
        groups["_WORLD"] = _Group(parallel.world_size, self.rank)
        with patch.multiple(parallel_state, **groups), set_current_vllm_config(self.vllm_config):
            yield

    def load_model(self) -> None:
        current_platform.check_if_supports_dtype(self.model_config.dtype)
        with set_default_torch_dtype(self.model_config.dtype), torch.device("meta"), _CudaIsMeta():
            self.model = initialize_model(self.vllm_config)
        current_platform.update_block_size_for_backend(self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        self.kv_cache_config = kv_cache_configs[self.stage]

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def notify_kv_cache_ready(self) -> None:
        pass


class _CudaIsMeta(TorchFunctionMode):
    """Puts the buffers that a model asks for on its card on the meta device too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs and str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class _Group:
    """A process group that only knows its size and this worker's place in it."""

    world_size: int
    rank_in_group: int = 0
    device_communicator = None
    device = torch.device("meta")

    @property
    def device_group(self) -> Mock:
        return Mock(size=lambda: self.world_size, rank=lambda: self.rank_in_group)

    cpu_group = device_group

    @property
    def rank(self) -> int:
        return self.rank_in_group

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1


class MetaExecutor(Executor):
    """Has a `MetaWorker` for each stage, with a copy of the config as its process would have."""

    supports_pp = True

    def _init_executor(self) -> None:
        stages = range(self.parallel_config.pipeline_parallel_size)
        self.workers = [MetaWorker(deepcopy(self.vllm_config), stage) for stage in stages]
        self.collective_rpc("load_model")

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for worker in self.workers:
            with worker.current():
                function = getattr(type(worker), method) if isinstance(method, str) else method
                results.append(function(worker, *args, **kwargs or {}))
        return results

    def check_health(self) -> None:
        pass


@dataclass(frozen=True)
class Started:
    """A replica at the moment when vLLM would create its scheduler."""

    config: VllmConfig
    workers: list[MetaWorker]
    kv_cache: KVCacheConfig  # as the scheduler gets it


def start(command: VllmCommand) -> Started:
    """Build each stage's model and size the KV cache, or raise what vLLM raises."""
    with configured(command) as config:
        core = EngineCore.__new__(EngineCore)
        core.vllm_config, core.model_executor = config, MetaExecutor(config)
        kv_cache = core._initialize_kv_caches(config)
        return Started(config, core.model_executor.workers, kv_cache)
