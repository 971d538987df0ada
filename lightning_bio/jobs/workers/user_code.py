"""Running a user's code in a worker: whether it survives a fork, and what a new process needs."""

import dis
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Self

import cloudpickle
from torch import nn

from lightning_bio.isolation import is_called_from_python
from lightning_bio.plain_config import OBJECTS_MODULE, Config
from lightning_bio.provenance import (
    MAIN_MODULE,
    encode_object,
    function_sources,
    get_main_definitions,
    is_user_module,
    list_definitions,
    list_import_paths,
    walk_object,
)
from lightning_bio.train.stacking.chain import FORMS

_STORED_OBJECT_PREFIX = f"{OBJECTS_MODULE}."
_FORK_SAFE_PREFIXES = (
    "lightning_bio.",
    "lightning.pytorch.callbacks.",
    "optuna.pruners.",
    "torch.nn.",
    "torch.optim.",
)
# A forked worker limits torch to one thread, and none of the others has threads.
_FORK_SAFE_PACKAGES = frozenset(
    {
        *("lightning", "lightning_bio", "torch"),
        *("abc", "builtins", "collections", "copyreg", "functools", "itertools", "math", "typing"),
    }
)
# These run code that no global name refers to.
_DYNAMIC_NAMES = frozenset({"__import__", "compile", "cpp_extension", "eval", "exec", "ops"})


class UserCodeError(Exception):
    """A worker cannot run the code that the command's own process has in memory."""


@dataclass(frozen=True)
class UserCode:
    """What a new process needs, besides the modules that it can import, to build some specs.

    Attributes:
        definitions: A pickle of the classes and functions from `__main__` by name, the stacking
            forms that were registered for them, and their source.
        snapshots: The state in memory of what is used from the user's modules, by import path.
    """

    definitions: bytes
    snapshots: bytes

    @classmethod
    def capture(cls, specs: object, verify: bool) -> Self:
        """Pickle the definitions of the script or notebook that the resolved `specs` name.

        With `verify`, `install` also compares the modules that it imports with this process's,
        which may have been patched, or imported before their files were edited.

        Raises:
            UserCodeError: If a definition cannot be pickled.
        """
        definitions = get_main_definitions(list_definitions(specs))
        forms = {layer: form for layer, form in FORMS.items() if layer.__module__ == MAIN_MODULE}
        try:
            pickled_definitions = cloudpickle.dumps((definitions, forms, function_sources))
        except Exception as error:
            raise UserCodeError(f"{', '.join(definitions)} cannot be pickled: {error}") from error
        names = _list_imported_names(specs) if verify and is_called_from_python() else []
        snapshots = {name: _take_snapshot(name) for name in names}
        return cls(pickled_definitions, cloudpickle.dumps(snapshots))

    def install(self) -> None:
        """Define the captured names in this process's `__main__`.

        Raises:
            UserCodeError: If the code in this process differs from the captured code.
        """
        if cause := _install_once(self):
            raise UserCodeError(cause)


def is_fork_safe(specs: object) -> bool:
    """Return whether the resolved `specs` name only built-in code and networks in plain torch.

    A fork lacks the threads of libraries such as OpenMP and Numba, so a call to one may hang.
    """
    return all(map(_is_fork_safe_definition, list_definitions(specs)))


def _is_fork_safe_definition(name: str) -> bool:
    """Return whether the import path `name` is known safe, or a module class that is fork-safe."""
    if name.startswith(_FORK_SAFE_PREFIXES):
        return not name.startswith(_STORED_OBJECT_PREFIX)
    definition = resolve_name(name)
    if not (isinstance(definition, type) and issubclass(definition, nn.Module)):
        return False
    try:
        return all(map(_is_fork_safe_object, walk_object(definition, enter_user_modules=True)))
    except Exception:  # it refers to an unpicklable object, such as a connection
        return False


def _is_fork_safe_object(value: object) -> bool:
    """Return whether `value` has no import, dynamic lookup or package that is unsafe to fork."""
    if isinstance(value, CodeType):
        has_import = any(
            instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(value)
        )
        return not has_import and _DYNAMIC_NAMES.isdisjoint(value.co_names)
    if isinstance(value, ModuleType):
        module_name = value.__name__
    elif callable(value):
        module_name = getattr(value, "__module__", None) or type(value).__module__
    else:
        return True
    if isinstance(value, ModuleType | type | FunctionType) and is_user_module(module_name):
        return True  # the walk enters it next, which it cannot do for compiled code
    return module_name.partition(".")[0] in _FORK_SAFE_PACKAGES


@cache
def _install_once(code: UserCode) -> str:
    """Install `code`, and return why it is unusable, or "".

    The result is cached, since training may change what a later snapshot would contain.
    """
    try:
        definitions, forms, sources = cloudpickle.loads(code.definitions)
    except Exception as error:
        return f"a new process cannot load the script's definitions: {error}"
    FORMS.update(forms)
    function_sources.update(sources)
    vars(sys.modules[MAIN_MODULE]).update(definitions)
    for name, expected in cloudpickle.loads(code.snapshots).items():
        if expected and _take_snapshot(name) != expected:
            return f"{name} in memory differs from what a new process imports"
    return ""


def _take_snapshot(name: str) -> list[bytes | CodeType]:
    """Return the code and values behind the import path `name`, or [] if they cannot be listed."""
    with suppress(Exception):
        objects = walk_object(resolve_name(name), enter_user_modules=True)
        return [item if isinstance(item, CodeType) else encode_object(item) for item in objects]
    return []


def _list_imported_names(specs: object) -> list[str]:
    """Return what `specs` take from the user's modules, also through a script or a pickle."""
    names = set(list_definitions(specs))
    values = list(get_main_definitions(names).values())
    object_specs = {json.dumps(spec): spec for spec in _find_object_specs(specs)}.values()
    values += [resolve_name(spec["class_path"])(**spec["init_args"]) for spec in object_specs]
    for value in values:
        with suppress(Exception):  # it refers to an unpicklable object, such as a connection
            names.update(list_import_paths(walk_object(value)))
    user_names: set[str] = set()
    for name in names:
        module_name, _, attribute = name.rpartition(".")
        if module_name == MAIN_MODULE or not is_user_module(module_name):
            continue
        if attribute == "__name__":  # it refers to the module as a whole
            attributes = (key for key in vars(sys.modules[module_name]) if not key.startswith("__"))
            user_names.update(f"{module_name}.{key}" for key in attributes)
        else:
            user_names.add(name)
    return sorted(user_names)


def _find_object_specs(specs: object) -> Iterator[Config]:
    """Yield the specs, nested in `specs`, of the objects that were passed from Python."""
    if isinstance(specs, dict) and specs.get("class_path", "").startswith(_STORED_OBJECT_PREFIX):
        yield specs
    elif isinstance(specs, dict | list):
        for value in specs.values() if isinstance(specs, dict) else specs:
            yield from _find_object_specs(value)
