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
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.model_executor.model_loader import BaseModelLoader, get_model, register_model_loader
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs, init_attn_backend
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager
from vllm.vllm_flash_attn import fa_version_unsupported_reason

from mixfleet.executor.engines.vllm.commands import VllmCommand

WITHOUT_FILES = ("--skip-tokenizer-init", "--load-format", "meta")  # a folder has only its config


@contextmanager
def configured(command: VllmCommand) -> Iterator[VllmConfig]:
    """Parse a command line into vLLM's config. Its environment holds until the block ends."""
    with patch.dict(os.environ, command.environment):
        get_conv_state_layout.cache_clear()  # it remembers an earlier command's variable
        arguments = _parser().parse_args([*command.words, *WITHOUT_FILES])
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
        init_workspace_manager(torch.device("meta"))
        with CudaIsMeta():
            self.model = get_model(vllm_config=self.vllm_config)
            drafting = self.speculative_config and self.speculative_config.method != "ngram"
            if drafting and parallel_state.get_pp_group().is_last_rank:
                speculator = init_speculator(self.vllm_config, torch.device("meta"), None)
                with parallel_state.single_pp_stage():
                    speculator.load_model(self.model)
        current_platform.update_block_size_for_backend(self.vllm_config)
        self._check_kernels()

    def _check_kernels(self) -> None:
        """Ask the kernels that vLLM took without asking. They would fail in the first step."""
        capability = current_platform.get_device_capability()
        for backend in get_current_attn_backends(self.vllm_config):
            if not backend.supports_compute_capability(capability):
                raise ValueError(f"{backend.get_name()}: compute capability not supported")
        if self.model_config.use_mla and (reason := fa_version_unsupported_reason(2)):
            raise ValueError(reason)  # up to Hopper, nothing else prefills latent attention

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        self.kv_cache_config = kv_cache_configs[self.stage]
        with CudaIsMeta():
            groups, _, self.kernel_block_sizes = init_attn_backend(
                self.kv_cache_config, self.vllm_config, torch.device("meta")
            )
        self.attn_groups = [group for of_cache in groups for group in of_cache]

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def notify_kv_cache_ready(self) -> None:
        pass


@register_model_loader("meta")
class _MetaLoader(BaseModelLoader):
    """Builds a model with its kernels chosen, and gives it no weights."""

    def load_model(self, vllm_config, model_config, prefix=""):
        with set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            return self.create_model(vllm_config, model_config, prefix)

    def download_model(self, model_config):
        raise NotImplementedError

    def load_weights(self, model, model_config):
        raise NotImplementedError


class CudaIsMeta(TorchFunctionMode):
    """Puts the buffers that a model asks for on its card on the meta device too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == 0 or _is_cuda(kwargs.get("device")):
            kwargs["device"] = "meta"
        if function is torch.Tensor.to and _is_cuda(args[-1]):
            args = (*args[:-1], "meta")
        return function(*args, **kwargs)


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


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
