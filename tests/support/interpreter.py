"""Makes Triton's interpreter behave more as a card does, and stands in for CUDA graphs."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from mixfleet.executor.model.backends.triton.target import Target

# From NVIDIA's table of compute capabilities, with the processors of one card of each.
TARGETS = {
    "sm_75": Target((7, 5), 40, 64 * 1024),
    "sm_80": Target((8, 0), 108, 163 * 1024),
    "sm_86": Target((8, 6), 72, 99 * 1024),
    "sm_89": Target((8, 9), 58, 99 * 1024),
    "sm_90": Target((9, 0), 132, 227 * 1024),
    "sm_100": Target((10, 0), 148, 227 * 1024),
    "sm_120": Target((12, 0), 170, 99 * 1024),
}
_recordings = []


def make_strict(patch):
    """Fail on any access outside a launch's tensors, and give bfloat16 its real arithmetic."""
    spans, builder = [], InterpreterBuilder
    launch, cast, dot = GridExecutor.__call__, builder.cast_impl, builder.create_dot
    load, store = builder.create_masked_load, builder.create_masked_store
    patched, patch_language, running = {}, interpreter._patch_lang, interpreter.interpreter_builder

    def launching(self, *arguments, **named):
        if _recordings:
            return _recordings[-1].append(partial(launching, self, *arguments, **named))
        spans[:] = [_span(t) for t in tree_leaves((arguments, named)) if torch.is_tensor(t)]
        patched.clear()
        with _disable_current_modes(), np.errstate(all="ignore"):
            return launch(self, *arguments, **named)

    def patching_once(function):
        """Triton would patch its language again for each call within a launch, which is slow."""
        if (core := "core" in function.__globals__) not in patched:
            patched[core] = patch_language(function)
        return patched[core]

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            assert any(first <= low and high < end for first, end in spans), "out of bounds"

    def loading(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def storing(self, pointers, values, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, values, mask, *rest)

    def casting(self, source, kind, *_rounding):
        if kind.scalar == tl.bfloat16:
            exact = torch.from_numpy(_widened(source).data.astype(np.float32))
            return TensorHandle(exact.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, _widened(source), kind)

    patch.setattr(interpreter, "_patch_lang", patching_once)
    patch.setattr(running, "options", replace(running.options, sanitize_overflow=False))
    patch.setattr(GridExecutor, "__call__", launching)
    patch.setattr(builder, "create_masked_load", loading)
    patch.setattr(builder, "create_masked_store", storing)
    patch.setattr(builder, "cast_impl", casting)
    patch.setattr(builder, "create_fp_to_fp", casting)
    patch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    )


def _widened(handle):
    if handle.dtype.scalar == tl.float8e4nv:  # as torch decodes it
        codes = torch.from_numpy(handle.data.astype(np.uint8)).view(torch.float8_e4m3fn)
        return TensorHandle(codes.float().numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class NoWaiting(TorchDispatchMode):
    """Fails on the operations for which a host must wait for a card."""

    WAITING = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "bincount", "equal")

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        name = function.overloadpacket.__name__
        assert name not in self.WAITING and "unique" not in name, f"{name} waits for the card"
        return function(*arguments, **(named or {}))


class Tape(NoWaiting):
    """A recorder that, like a CUDA graph, replays launches on the same memory and no Python."""

    session = nullcontext

    def free_bytes(self):
        return 0

    def begin(self):
        _recordings.append([])
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        return partial(_replay, _recordings.pop())

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        # In inference mode composite operations arrive whole, and some return their input.
        with self:
            parts = function.decompose(*arguments, **(named or {}))
        if parts is not NotImplemented:
            return parts
        assert function.overloadpacket.__name__ != "lift_fresh", "host data would be frozen"
        if function._schema.is_mutable:
            _recordings[-1].append(partial(function, *arguments, **(named or {})))
            return named["out"] if named and "out" in named else arguments[0]
        # Nothing has been computed yet, so only the shapes of the results can be known.
        if function.is_view or function.overloadpacket.__name__ == "_unsafe_view":
            return function(*arguments, **(named or {}))
        blank = tree_map_only(torch.Tensor, torch.zeros_like, (arguments, named or {}))
        results = super().__torch_dispatch__(function, types, *blank)

        def again():
            fresh = function(*arguments, **(named or {}))
            for result, value in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                result.copy_(value)

        _recordings[-1].append(again)
        return results


def _replay(recording):
    for launch in recording:
        launch()
