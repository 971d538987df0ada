"""The check at the point where a config's value is imported or unpickled.

The parser finds import paths in nested YAML, in files and in options of any type, so a config is
never searched for them. Code that uses an untrusted config runs inside `enforce_policy`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import Self

import torch
from lightning.pytorch import Callback, LightningDataModule, plugins
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy
from torch.optim.lr_scheduler import LRScheduler

from lightning_bio.errors import InputError
from lightning_bio.plain_config import OBJECTS_MODULE
from lightning_bio.provenance import DOTTED_NAME, iterate_strings

_BUILT_IN_PACKAGES = ("lightning_bio", "lightning", "torch", "torchmetrics", "torchvision")
_COMPONENT_TYPES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    LRScheduler,
    LightningDataModule,
    Accelerator,
    Callback,
    ClusterEnvironment,
    Logger,
    Profiler,
    Strategy,
    plugins.CheckpointIO,
    plugins.LayerSync,
    plugins.Precision,
)


@dataclass(frozen=True)
class ImportPolicy:
    """What an untrusted config may name, in addition to the built-in components.

    Args:
        message: The error for any other name, with the placeholder `{name}`.
        trusted_names: Import paths, and paths of pickle files.
        allow_imported: Also allow attributes of modules that are already imported. This is safe
            only for a config that is parsed and not instantiated.
    """

    message: str
    trusted_names: frozenset[str] = frozenset()
    allow_imported: bool = False

    @classmethod
    def from_trusted(cls, trusted_values: object, message: str) -> Self:
        """Allow every name that occurs in the strings of `trusted_values`, such as a config."""
        texts = set(iterate_strings(trusted_values))
        import_paths = {name for text in texts for name in DOTTED_NAME.findall(text)}
        return cls(message, frozenset(texts | import_paths))


class _ImportRefused(BaseException):
    """Not an `Exception`, which the parser would catch in order to try another type."""


_active_policies: ContextVar[tuple[ImportPolicy, ...]] = ContextVar("import_policies", default=())


@contextmanager
def enforce_policy(policy: ImportPolicy | None) -> Iterator[None]:
    """Raise `InputError` if the block imports or unpickles a config value that `policy` forbids.

    `None` adds no restriction. The policies of enclosing blocks stay in force.
    """
    if policy is None:
        yield
        return
    token = _active_policies.set((*_active_policies.get(), policy))
    try:
        yield
    except _ImportRefused as refusal:
        raise InputError(str(refusal)) from None
    finally:
        _active_policies.reset(token)


def check_import(import_path: str) -> None:
    """Raise if an active policy forbids `import_path`. Call this before importing it."""
    for policy in _active_policies.get():
        if import_path in policy.trusted_names or _is_built_in(import_path):
            continue
        if not (policy.allow_imported and _is_imported(import_path)):
            raise _ImportRefused(policy.message.format(name=import_path))


def check_pickle(path: str) -> None:
    """Raise if an active policy forbids the pickle `path`. Call this before loading it."""
    for policy in _active_policies.get():
        if path not in policy.trusted_names:
            raise _ImportRefused(policy.message.format(name=f"the pickle {path}"))


def _is_built_in(import_path: str) -> bool:
    """Return whether `import_path` names a component of one of `_BUILT_IN_PACKAGES`.

    The object is tested as well as its path, since `torch.os.system` is a valid import path.
    """
    parts = import_path.split(".")
    if parts[0] not in _BUILT_IN_PACKAGES or any(part.startswith("__") for part in parts):
        return False
    try:
        value = resolve_name(import_path)
    except (ImportError, AttributeError, ValueError):
        return False
    module_name = str(getattr(value, "__module__", ""))
    if module_name == OBJECTS_MODULE:
        return False
    package = module_name.partition(".")[0]
    if inspect.isclass(value):
        return package in _BUILT_IN_PACKAGES and issubclass(value, _COMPONENT_TYPES)
    is_activation = package == "torch" and hasattr(torch.nn.functional, parts[-1])
    return is_activation or isinstance(value, torch.dtype)


def _is_imported(import_path: str) -> bool:
    module_name, _, attribute = import_path.rpartition(".")
    return attribute in getattr(sys.modules.get(module_name), "__dict__", ())


def _add_import_check(
    function: Callable[..., object], accepts_module: bool
) -> Callable[..., object]:
    """Wrap `function` to check its import path, which needs no dot if it `accepts_module`."""

    @wraps(function)
    def call_checked(import_path: object, *args: object, **kwargs: object) -> object:
        if isinstance(import_path, str) and ("." in import_path or accepts_module):
            check_import(import_path)
        return function(import_path, *args, **kwargs)

    return call_checked


def _install_parser_checks() -> None:
    """Wrap the functions through which jsonargparse imports an object or accepts a module.

    Its public allowlist is global, cannot be reset, and matches prefixes only.
    """
    namespace = vars(import_module("jsonargparse._typehints"))
    for name, accepts_module in (("import_object", False), ("check_import_path", True)):
        namespace[name] = _add_import_check(namespace[name], accepts_module)


_install_parser_checks()
