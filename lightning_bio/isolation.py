"""Running a call inside a user's process, and restoring that process's global state afterwards."""

import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakKeyDictionary

# Each of these libraries sets its logger's level to INFO as it is imported.
_LOGGER_NAMES = ("lightning", "lightning.pytorch", "lightning.fabric", "optuna", "mlflow")


class _Interrupted(BaseException):
    """Replaces KeyboardInterrupt, which Lightning would handle by ending the process."""


@dataclass
class _Scope:
    """The extent of one call, or of the process.

    Attributes:
        exit_stack: Closes when the call ends. The process has none.
        lock: Serializes the calls inside the scope.
    """

    parent: "_Scope | None" = None
    exit_stack: ExitStack | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    has_ended: bool = False


_process_scope = _Scope()
_scope_by_thread: WeakKeyDictionary[threading.Thread, _Scope] = WeakKeyDictionary()


@contextmanager
def preserve_global_state(is_seeded: bool = True) -> Iterator[None]:
    """Restore the environment, generators, warning filters, log levels and torch's flags.

    All of these are global, so blocks in different threads run one at a time.

    Args:
        is_seeded: Whether the block uses torch or a global generator. If not, it imports no torch
            and does not wait: it runs beside the active block, which restores the state.
    """
    try:
        with ExitStack() as stack:
            if _enter_scope(stack, blocking=is_seeded):
                _preserve_interpreter_state(stack)
                if is_seeded:
                    _preserve_numerical_state(stack)
            yield
    except _Interrupted:
        raise KeyboardInterrupt from None


def is_called_from_python() -> bool:
    """Return whether this thread is in `preserve_global_state`, which a CLI command is not."""
    return _get_current_scope() is not _process_scope


def freeze_heap() -> None:
    """Call `gc.freeze`. A Python call undoes that at its end, unless its caller had frozen too."""
    exit_stack = _get_current_scope().exit_stack
    # Counting visits every frozen object, so it is not done at the start of each call.
    if exit_stack is not None and not gc.get_freeze_count():
        exit_stack.callback(gc.unfreeze)
    gc.freeze()


def _enter_scope(stack: ExitStack, blocking: bool) -> bool:
    """Lock the thread's scope and open one inside it, until `stack` closes.

    Return False if the scope is already locked and `blocking` is false.

    A thread that starts during a call belongs to that call's scope. So a job can wait for threads
    that fit a `BioClassifier`, and they run one at a time while other threads wait for the job.
    """
    while True:
        scope = _get_current_scope()
        if not scope.lock.acquire(blocking):
            return False
        if not scope.has_ended:
            break
        scope.lock.release()
    stack.callback(scope.lock.release)
    inner_scope = _Scope(scope, stack)
    stack.callback(setattr, inner_scope, "has_ended", True)
    _scope_by_thread[threading.current_thread()] = inner_scope
    if scope is _process_scope:
        stack.enter_context(_propagate_scope_to_new_threads())
    return True


def _get_current_scope() -> _Scope:
    scope = _scope_by_thread.get(threading.current_thread(), _process_scope)
    while scope.has_ended and scope.parent:
        scope = scope.parent
    return scope


@contextmanager
def _propagate_scope_to_new_threads() -> Iterator[None]:
    """Wrap `Thread.start`, since a thread does not know its creator.

    It inherits context variables only if Python was started with `-X thread_inherit_context`.
    """
    original_start = threading.Thread.start

    def start_in_scope(thread: threading.Thread) -> None:
        _scope_by_thread[thread] = _get_current_scope()
        original_start(thread)

    threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        if threading.Thread.start is start_in_scope:  # else another library has wrapped it since
            threading.Thread.start = original_start  # type: ignore[method-assign]


def _reset_scopes() -> None:
    """Release all locks in a forked process, which lacks the threads that hold them."""
    _process_scope.lock = threading.Lock()
    _scope_by_thread.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_scopes)


def _preserve_interpreter_state(stack: ExitStack) -> None:
    """Restore the state of the standard library's modules when `stack` closes."""
    stack.enter_context(warnings.catch_warnings())
    stack.callback(_restore_environment, dict(os.environ))
    stack.callback(random.setstate, random.getstate())
    for logger in map(logging.getLogger, _LOGGER_NAMES):
        stack.callback(_restore_log_level, logger, logger.level, logger.name in sys.modules)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _raise_interrupted)
        stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)


def _preserve_numerical_state(stack: ExitStack) -> None:
    """Set torch's default modes, and restore NumPy's and torch's state when `stack` closes."""
    import numpy as np
    import torch

    stack.callback(np.random.set_state, np.random.get_state())
    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    stack.enter_context(torch.random.fork_rng(range(gpu_count)))
    if gpu_count:
        stack.callback(torch.cuda.set_device, torch.cuda.current_device())
    stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()

    @stack.callback
    def restore_determinism() -> None:  # setting it imports torch's compiler
        if torch.are_deterministic_algorithms_enabled() != is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)

    torch.set_default_dtype(torch.float32)
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())


def _restore_log_level(logger: logging.Logger, level: int, was_imported: bool) -> None:
    """Set `logger` to its former `level`, or to INFO if the block first imported its library."""
    if level == logging.NOTSET and not was_imported and logger.name in sys.modules:
        level = logging.INFO
    logger.setLevel(level)


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    for name, value in variables.items():
        if os.environ.get(name) != value:
            os.environ[name] = value


def _raise_interrupted(*_: object) -> NoReturn:
    raise _Interrupted
