"""A command's process: fast imports, stopping on signals, and a fast exit."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from threading import Event
from types import ModuleType
from typing import Any, NoReturn

from lightning_bio.files import ensure_user_name, redirect_unwritable_caches
from lightning_bio.slurm import install_time_limit_handler

# What torchmetrics imports for its audio, image and text metrics. With all that these import in
# turn, they take a third of the time of `import lightning`.
_DEFERRED_NAMES = {
    "scipy.signal": ("hamming",),
    "torchvision": ("transforms",),
    "torchvision.models": ("resnet50", "vgg16", "VGG16_Weights"),
    "transformers": ("AutoModel", "AutoTokenizer"),
}
_has_prepared_imports = Event()


class StopSignal(BaseException):
    """Raised on a signal. Lightning would turn a KeyboardInterrupt into an exit of its own."""


def stop_on_signals() -> None:
    """Raise `StopSignal` on SIGINT, SIGTERM and SLURM's warning, so that the job can be resumed."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _raise_stopped)
    install_time_limit_handler()


@contextmanager
def prepare_imports(uses_lightning: bool = True) -> Iterator[None]:
    """Speed up the imports of a process's first command, which the block contains.

    Imports create a million permanent objects, which the garbage collector would traverse
    repeatedly, for a quarter of a second each time. If `uses_lightning`, the libraries that only
    unused metrics need are deferred too.
    """
    if _has_prepared_imports.is_set():  # a later command in the same process
        yield
        return
    _has_prepared_imports.set()
    ensure_user_name()
    redirect_unwritable_caches()
    gc.disable()
    try:
        if uses_lightning:
            # If this version of torchmetrics needs more, Lightning imports it in the usual way.
            with suppress(ImportError), _defer_imports(_DEFERRED_NAMES):
                import_module("torchmetrics")
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings list what is frozen as leaked


def register_quick_exit() -> Callable[[int], NoReturn]:
    """Return a `sys.exit` that skips finalizing the libraries' modules, which takes half a second.

    Call this before importing them, so that their exit handlers come first. Once a user's code has
    run, the exit is the usual one, which closes any file that it left open.
    """
    statuses: list[int] = []

    def exit_immediately() -> None:
        if statuses and not _has_imported_user_code():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(statuses[0])

    def exit_with_status(status: int) -> NoReturn:
        statuses.append(status)
        sys.exit(status)

    atexit.register(exit_immediately)
    return exit_with_status


def _raise_stopped(signal_number: int, _: object) -> NoReturn:
    signal.signal(signal_number, signal.SIG_DFL)  # a second one ends the program at once
    raise StopSignal(signal_number)


class _DeferredName:
    """A proxy for `from module_name import name`, which imports it when it is called or read."""

    def __init__(self, module_name: str, name: str) -> None:
        self._module_name = module_name
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._import_value()(*args, **kwargs)

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):  # as `inspect`, `copy` and `pickle` ask of any object
            raise AttributeError(attribute)
        return getattr(self._import_value(), attribute)

    def _import_value(self) -> Any:
        return getattr(import_module(self._module_name), self._name)


@contextmanager
def _defer_imports(names_by_module: dict[str, tuple[str, ...]]) -> Iterator[None]:
    """Make the imports in `names_by_module` return proxies during the block.

    Any other name imports the real module.
    """
    placeholders = {name: ModuleType(name) for name in names_by_module if name not in sys.modules}

    def remove_placeholders() -> None:
        for module_name, placeholder in placeholders.items():
            if sys.modules.get(module_name) is placeholder:
                del sys.modules[module_name]

    for module_name, placeholder in placeholders.items():

        def get_real_attribute(attribute: str, module_name: str = module_name) -> object:
            if attribute.startswith("__"):  # as `inspect` asks of every module
                raise AttributeError(attribute)
            remove_placeholders()
            return getattr(import_module(module_name), attribute)

        proxies = {name: _DeferredName(module_name, name) for name in names_by_module[module_name]}
        vars(placeholder).update(proxies, __getattr__=get_real_attribute)
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        remove_placeholders()


def _has_imported_user_code() -> bool:
    library_directories = str(Path(__file__).parents[1]), str(Path(os.__file__).parent)
    modules = (module for name, module in list(sys.modules.items()) if "main__" not in name)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return any(
        "-packages" not in file
        and not file.startswith(library_directories)
        and Path(file).is_absolute()
        for file in files
        if isinstance(file, str)
    )
