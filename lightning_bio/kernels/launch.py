"""Compiling and caching Numba kernels, and running them on torch's number of threads."""

import os
import sys
import threading
import types
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numba
import torch
from numba.core import codegen, event
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from tqdm import tqdm

from lightning_bio.files import get_fallback_cache_directory
from lightning_bio.internals import is_functorch_active

# OpenMP is preferred because it shares torch's threads, whereas a second pool would compete with
# them for the cores. On macOS, torch and scikit-learn each bundle OpenMP, and Numba crashes on it.
if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = (
        ["workqueue", "tbb", "omp"] if sys.platform == "darwin" else ["omp", "tbb", "workqueue"]
    )

# Numba's thread pools are safe neither for concurrent callers nor after a fork. A caller that
# cannot acquire this lock runs serially, and in a forked child it is never released.
_thread_pool_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _thread_pool_lock.acquire(blocking=False))

_KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy"}
_SOURCE_PATHS = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCE_PATHS))
COMPILE_NOTICE_TEXT = (
    "Compiling kernels for this processor. It takes some seconds, and later runs reuse them."
)

njit_internal = partial(
    numba.njit, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy"
)
"""`njit` for functions that only kernels call. Python wrappers would double the compile time."""


def targets_avx512() -> bool:
    """Return whether Numba compiles for AVX-512, by the CPU features in its cache key.

    Vector widths are constants in cached kernels, so they must not depend on other host features.
    """
    features = numba.config.CPU_FEATURES  # the empty string for a generic target
    if features is None:
        features = codegen.get_host_cpu_features()
    return "+avx512f" in features


def compile_cached(function: Callable[..., object], **options: object) -> Dispatcher:
    """Apply `njit(**options)` to `function`, with a disk cache even in a read-only installation."""
    return _decorate_with_cache(partial(numba.njit, **options), function)


def compile_cfunc(function: Callable[..., None], signature: Signature) -> CFunc:
    """Compile `function` now, as a cached C function with `signature` that is called by address."""
    decorator = partial(numba.cfunc, signature, error_model="numpy")
    return _decorate_with_cache(decorator, _copy_with_versioned_name(function, "operation"))


def _decorate_with_cache(
    decorator: Callable[..., Callable[..., Dispatcher | CFunc]], function: Callable[..., object]
) -> Dispatcher | CFunc:
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # neither the source directory nor the home directory is writable
        numba.config.CACHE_DIR = str(get_fallback_cache_directory())
        return decorator(cache=True)(function)


def _copy_with_versioned_name(function: Callable[..., None], variant: str) -> Callable[..., None]:
    """Return a copy of `function` whose name includes `variant` and this package's checksum.

    Numba's cache identifies a function by name, and does not detect changes to the files of the
    functions that it calls.
    """
    copy = types.FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__qualname__}_{variant}_{_SOURCE_CHECKSUM:08x}"
    return copy


class _CompileNotice(event.Listener):
    """Prints `COMPILE_NOTICE_TEXT` at the first compilation. A cache hit raises no event."""

    is_pending = True

    def on_start(self, compile_event: event.Event) -> None:
        function = compile_event.data["dispatcher"].py_func
        is_kernel = function.__module__.startswith("lightning_bio.") and function is not _do_nothing
        if is_kernel and self.is_pending:
            self.is_pending = False
            tqdm.write(COMPILE_NOTICE_TEXT, sys.stderr)

    def on_end(self, compile_event: event.Event) -> None:
        pass


compile_notice = _CompileNotice()
event.register("numba:compile", compile_notice)


def initialize_numba() -> None:
    """Trigger the initialization that Numba does at its first call, which takes 0.25 s."""
    compile_cached(_do_nothing)()


def _do_nothing() -> None:
    return None


def can_use_kernels(*tensors: torch.Tensor) -> bool:
    """Return whether `tensors` are float32 on the CPU, outside any tracing or `torch.func` call."""
    return (
        not torch.compiler.is_compiling()
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and not (torch.jit.is_tracing() or is_functorch_active())
    )


class Kernel:
    """Decorator that compiles a function, and runs its `prange` loops on torch's thread count.

    Tensor arguments are passed as NumPy views, so the function can write its results into them.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parallel_function = _copy_with_versioned_name(function, "parallel")
        serial_function = _copy_with_versioned_name(function, "serial")
        self._parallel = compile_cached(parallel_function, parallel=True, **_KERNEL_OPTIONS)
        self._serial = compile_cached(serial_function, **_KERNEL_OPTIONS)

    def __call__(self, *args: object) -> None:
        arrays = [arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args]
        thread_count = torch.get_num_threads()
        if thread_count == 1 or not _thread_pool_lock.acquire(blocking=False):
            self._serial(*arrays)
            return
        try:
            numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
            # Starting Numba's pool resets OpenMP's thread count.
            if torch.get_num_threads() != thread_count:
                torch.set_num_threads(thread_count)
            self._parallel(*arrays)
        finally:
            _thread_pool_lock.release()
