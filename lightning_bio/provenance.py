"""Digests of the files, source code and objects on which a result depends.

Only what a config declares is covered. Whatever else a user's code reads is unknown, which is why
a finished job that ran such code is reused only on request. This module imports no torch.
"""

import ast
import copyreg
import dis
import hashlib
import importlib.metadata
import importlib.resources
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_128

from lightning_bio.tracking.run_log import compute_digest

# Runs and checkpoints store these strings.
PACKAGE_KEY = "lightning-bio"
MODULE_PREFIX = "the module "
CLASS_PREFIX = "the class "
UNKNOWN = "unknown"
CHANGED = "changed while in use"
# Checkpoints also hold digests of classes without this prefix, which cannot be recomputed.
_SOURCE_DIGEST_PREFIX = "source:"

PACKAGE_DIRECTORY = Path(str(importlib.resources.files("lightning_bio")))
DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)+")
MAIN_MODULE = "__main__"
NUMERICAL_LIBRARIES = {
    **{name: name for name in ("torch", "torchvision", "torchmetrics", "lightning", "optuna")},
    **{name: name for name in ("numba", "numpy", "pandas", "pyarrow", "scipy")},
    "PIL": "pillow",
    "sklearn": "scikit-learn",
}
"""The distributions whose versions can change a result, by import name."""

_STDLIB_DIRECTORY = Path(sysconfig.get_path("stdlib"))
_SCALAR_TYPES = (type(None), type(...), bool, int, float, complex, str)
# Python adds these to a class by itself, some of them only on first use.
_IMPLICIT_ATTRIBUTES = ("_abc_impl", "__annotate_func__", "__dict__", "__weakref__")
_END_OF_CHILDREN = object()

_input_digests: dict[str, str] = {}
function_sources: dict[CodeType, str] = {}
"""The sources read so far. A worker gets a copy, since it cannot read a notebook's cells."""

_get_installed_version = cache(importlib.metadata.version)


# Data files


def reset_inputs() -> None:
    """Clear the cached digests for a new command: an edit may keep a file's size and timestamps."""
    _input_digests.clear()
    _hash_file_contents.cache_clear()
    _hash_module.cache_clear()


def record_input(path: str | os.PathLike[str]) -> str:
    """Declare that the command reads `path`, and return its digest."""
    name = shorten_path(path)
    digest = hash_path(Path(path))
    if _input_digests.setdefault(name, digest) != digest:
        _input_digests[name] = CHANGED
    return digest


def get_input_digest(path: str | os.PathLike[str]) -> str | None:
    """Return the digest that `path` had when the command read it."""
    return _input_digests.get(shorten_path(path))


def get_input_digests() -> dict[str, str]:
    return dict(_input_digests)


def shorten_path(path: str | os.PathLike[str]) -> str:
    """Return `path` relative to the working directory, which may be moved, if it lies inside."""
    return os.path.abspath(path).removeprefix(os.path.join(Path.cwd(), ""))  # noqa: PTH100, PTH118


def hash_path(path: Path) -> str:
    """Hash the file `path`, or the names and contents of a directory's non-hidden files."""
    if not path.is_dir():
        return _hash_file(path)
    digest = xxh3_128()
    visited = set()
    for directory, subdirectories, file_names in os.walk(path, followlinks=True):
        visited.add(Path(directory).resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and Path(directory, name).resolve() not in visited
        )
        for name in sorted(file_names):
            if not name.startswith("."):
                file = Path(directory, name)
                digest.update(os.fsencode(f"{file.relative_to(path)} {_hash_file(file)}"))
    return digest.hexdigest()


def hash_data_source(config: Mapping[str, Any]) -> str:
    """Return a digest that ignores how the samples of `config` are split, prepared or weighted."""
    spec = config.get("data") or {"class_path": ""}
    options = spec.get("init_args", {})
    path = options.get("path")
    contents_digest = hash_path(Path(path).expanduser()) if isinstance(path, str) else None
    selectors = [options.get(name) for name in ("sheet", "target", "file")]
    return compute_digest([spec["class_path"], contents_digest, *selectors])


def get_file_signature(path: Path) -> tuple[int, ...]:
    """Return the inode, size and timestamps of `path`. On Windows, ctime is the creation time."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_file(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():  # reading a pipe would consume it
            return _hash_file_contents(path.absolute(), get_file_signature(path))
    return "missing"


@lru_cache(maxsize=1 << 18)
def _hash_file_contents(path: Path, signature: tuple[int, ...]) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


# Source code


def hash_code(config: object) -> dict[str, str]:
    """Return a version or digest for this package, each library, and the code `config` names."""
    digests = {PACKAGE_KEY: _hash_package(PACKAGE_DIRECTORY)}
    digests |= {name: _get_installed_version(name) for name in NUMERICAL_LIBRARIES.values()}
    names = list_definitions(config)
    for name, definition in get_main_definitions(names).items():
        try:
            objects = list(walk_object(definition))
        except Exception:  # it refers to an unpicklable object, such as a connection
            digests[CLASS_PREFIX + name] = UNKNOWN
        else:
            digests[CLASS_PREFIX + name] = _SOURCE_DIGEST_PREFIX + _hash_objects(objects)
            names += list_import_paths(objects)
    for name, path in find_modules(names).items():
        if path is None:
            digests[MODULE_PREFIX + name] = UNKNOWN
        elif not is_library(path):
            digests[MODULE_PREFIX + name] = _hash_module(name, path)
        elif name not in NUMERICAL_LIBRARIES:
            digests[name] = _hash_package(path.parent if path.stem == "__init__" else path)
    return digests


def hash_code_per_config(configs: Sequence[object]) -> list[dict[str, str]]:
    """Return `hash_code` of each of `configs`, computed once for those with the same strings."""
    string_sets = [frozenset(iterate_strings(config)) for config in configs]
    digests = {strings: hash_code(list(strings)) for strings in set(string_sets)}
    return [digests[strings] for strings in string_sets]


def collect_sources(codes: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the digests of the code in `codes` that this process ran, and of its input files."""
    digests = {}
    for code in codes:
        for key, digest in code.items():
            is_module = key.startswith(MODULE_PREFIX)
            if key == PACKAGE_KEY or (is_module and key.removeprefix(MODULE_PREFIX) in sys.modules):
                digests[key] = digest
    return digests | _input_digests


def list_edited_code(stored_code: Mapping[str, str], config: object) -> list[str]:
    """Return the user's modules and classes in `config` that differ from `stored_code`."""
    edited_keys = []
    for key, digest in hash_code(config).items():
        stored_digest = stored_code.get(key, digest)
        is_comparable = key.startswith(MODULE_PREFIX) or (
            key.startswith(CLASS_PREFIX) and stored_digest.startswith(_SOURCE_DIGEST_PREFIX)
        )
        if is_comparable and digest != stored_digest:
            edited_keys.append(key)
    return edited_keys


def list_changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def iterate_strings(value: object) -> Iterator[str]:
    """Yield the strings nested in `value`, which is a config or a part of one."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, int | float):
                yield from iterate_strings(item)


def list_definitions(config: object) -> list[str]:
    """Return the import paths of the classes and functions in `config`; parsing imported them."""
    names = []
    for text in sorted(filter(DOTTED_NAME.fullmatch, set(iterate_strings(config)))):
        module_name, _, attribute = text.rpartition(".")
        if module_name in sys.modules and hasattr(sys.modules[module_name], attribute):
            names.append(text)
    return names


def get_main_definitions(names: Iterable[str]) -> dict[str, object]:
    """Return those of `names` that the running script or notebook defines, by attribute name."""
    prefix = f"{MAIN_MODULE}."
    attributes = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return {attribute: getattr(sys.modules[MAIN_MODULE], attribute) for attribute in attributes}


def is_library(path: Path) -> bool:
    """Return whether `path` belongs to an installed package or the standard library."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or _STDLIB_DIRECTORY in path.parents


def is_user_module(name: str) -> bool:
    """Return whether the imported module `name` is neither a library nor part of this package."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if name == MAIN_MODULE or not file:
        return name == MAIN_MODULE
    return not is_library(Path(file)) and PACKAGE_DIRECTORY not in Path(file).parents


def find_modules(config: object) -> dict[str, Path | None]:
    """Return the files of the modules that `config` names, and of those that the user's import.

    A library is represented by its top-level package. A module with no file maps to None.
    """
    pending = [name.rpartition(".")[0] for name in list_definitions(config)]
    excluded_packages = {PACKAGE_DIRECTORY.name, MAIN_MODULE, *sys.stdlib_module_names}
    paths: dict[str, Path | None] = {}
    visited = set()
    while pending:
        name = pending.pop()
        if name in visited or name.partition(".")[0] in excluded_packages:
            continue
        visited.add(name)
        parent_name = name.rpartition(".")[0]
        if parent_name:
            pending.append(parent_name)
        spec = _find_module_spec(name)
        if spec and spec.has_location and spec.origin:
            path = Path(spec.origin)
            if not is_library(path):
                paths[name] = path
                pending += _list_imports(path, spec.parent)
            elif not getattr(_find_module_spec(parent_name), "has_location", False):
                paths[name] = path
        elif not spec and not parent_name and name in sys.modules:
            path = Path(getattr(sys.modules[name], "__file__", None) or "")
            paths[name] = path if path.is_file() else None
            pending += _list_imports(path, "")
    return dict(sorted(paths.items()))


def hash_source_file(path: Path) -> str:
    return xxh3_64_hexdigest(path.read_bytes()) if path.is_file() else UNKNOWN


def hash_imported_module(name: str) -> str:
    """Return the digest of the source that importing `name` gives in this process.

    An edit changes nothing until the module is reloaded, which replaces its `__spec__`.
    """
    module = sys.modules.get(name)
    if module is None:
        return hash_source_file(Path(getattr(_find_module_spec(name), "origin", None) or ""))
    state = vars(module.__spec__) if module.__spec__ else {}
    if "source_digest" not in state:
        path = Path(getattr(module, "__file__", None) or "")
        is_current = all(map(_matches_file, _list_module_code(module, path)))
        state["source_digest"] = hash_source_file(path) if is_current else UNKNOWN
    return state["source_digest"]


@cache
def _hash_module(name: str, path: Path) -> str:
    """Return the digest of `path`, and that of the imported module `name` if it differs.

    After an edit, either version may run: autoreload patches a module without reloading it.
    """
    file_digest = hash_source_file(path)
    imported_digest = hash_imported_module(name)
    if imported_digest == file_digest:
        return file_digest
    return f"{file_digest}, imported as {imported_digest}"


@cache
def _hash_package(path: Path) -> str:
    """Hash the source under `path`, since an edit need not change a package's version number."""
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return xxh3_64_hexdigest("".join(map(hash_source_file, files)).encode())


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Find `name` without running any module, so that imports inside functions count too."""
    parent_name, _, basename = name.rpartition(".")
    if not parent_name:
        with suppress(ValueError):  # a script or a notebook has no spec
            return find_spec(name)
        return None
    directories = getattr(_find_module_spec(parent_name), "submodule_search_locations", None)
    # Under its full name, a directory with no __init__.py would need its parent imported.
    spec = PathFinder.find_spec(basename, list(directories)) if directories else None
    if spec:
        spec.name = name
    return spec


def _list_imports(path: Path, package: str | None) -> list[str]:
    is_source = path.suffix == ".py" and path.exists()
    return _parse_imports(path.read_bytes(), package) if is_source else []


@lru_cache(maxsize=256)
def _parse_imports(source: bytes, package: str | None) -> list[str]:
    """Return the absolute names that `source` imports, resolving relative ones in `package`."""
    names: list[str] = []
    with suppress(SyntaxError):  # then it cannot run either
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module_name = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{module_name}.{alias.name}" for alias in node.names]
    return names


def _list_module_code(module: ModuleType, path: Path) -> list[CodeType]:
    """Return the code of the functions and methods of `module` that were defined in `path`."""
    values = list(vars(module).values())
    values += [item for value in values if isinstance(value, type) for item in vars(value).values()]
    codes = [value.__code__ for value in values if isinstance(value, FunctionType)]
    return [code for code in codes if code.co_filename == str(path)]


def _matches_file(code: CodeType) -> bool:
    """Return False if the file of `code` has been edited since Python compiled it."""
    path = Path(code.co_filename)
    return not path.is_file() or code in _compile_source(path.read_bytes())


@lru_cache(maxsize=16)
def _compile_source(source: bytes) -> set[CodeType]:
    with suppress(SyntaxError):
        return set(_walk_code(compile(source, "", "exec", dont_inherit=True)))
    return set()


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


# Objects in memory


def hash_object(value: object) -> str:
    """Return a digest of the state of `value` and of the source of the user's code in it.

    Unlike a digest of its pickle, this is the same in every process.
    """
    try:
        objects = list(walk_object(value))
    except TypeError:  # its code uses a global such as a lock, which its pickle need not hold
        return _hash_pickle(value)
    codes = [item for item in objects if isinstance(item, CodeType)]
    if not all(_read_source(code) and _matches_file(code) for code in codes):
        return _hash_pickle(value)
    code = hash_code(list_import_paths(objects))
    modules = {key: digest for key, digest in code.items() if key.startswith(MODULE_PREFIX)}
    return compute_digest([_hash_objects(objects), modules])


def walk_object(root: object, *, enter_user_modules: bool = False) -> Iterator[object]:
    """Yield `root` and all that it refers to, depth first; a repeated object as its index.

    Classes and functions that can be imported are not entered, unless they are the user's and
    `enter_user_modules` is set.
    """
    visited: dict[int, tuple[int, object]] = {}  # holds each object, so that its id stays unique

    def visit_object(value: object) -> Iterator[object]:
        """Yield `value` and its descendants, or its visit index if it was seen before."""
        if type(value) in (*_SCALAR_TYPES, bytes, bytearray):
            yield value
        elif type(value) is not tuple and id(value) in visited:
            yield visited[id(value)][0]
        else:
            visited.setdefault(id(value), (len(visited), value))
            yield value
            for child in _list_children(value, enter_user_modules):
                yield from visit_object(child)
            yield _END_OF_CHILDREN

    return visit_object(root)


def encode_object(value: object) -> bytes:
    """Return the bytes that represent `value`, an item of `walk_object`, without its children."""
    if value is _END_OF_CHILDREN:
        return b")"
    if type(value) in _SCALAR_TYPES:
        return ascii(value).encode() + b";"
    if type(value) is bytes or type(value) is bytearray:
        return b"%d:" % len(value) + value
    return f"({type(value).__name__}".encode()


def list_import_paths(objects: Iterable[object]) -> list[str]:
    """Return a name in the module of each class, function and module among `objects`."""
    names = set()
    for value in objects:
        if isinstance(value, ModuleType):
            names.add(f"{value.__name__}.__name__")
        elif isinstance(value, type | FunctionType) and _is_importable(value):
            names.add(f"{value.__module__}.{value.__qualname__.partition('.')[0]}")
    return sorted(names)


def _hash_objects(objects: Iterable[object]) -> str:
    digest = xxh3_64()
    for value in objects:
        digest.update(encode_object(value))
        if isinstance(value, CodeType):
            digest.update(_read_source(value).encode())
    return digest.hexdigest()


def _hash_pickle(value: object) -> str:
    return xxh3_64_hexdigest(cloudpickle.dumps(value))


def _read_source(code: CodeType) -> str:
    """Return the source of `code`, or "" if it was generated, as a dataclass's methods are."""
    if code not in function_sources:
        try:
            source = inspect.getsource(code)
        except OSError:
            return ""
        if code.co_name == "<lambda>":  # its line may hold others
            source += str([column for *_, column in code.co_positions()])
        function_sources[code] = source if _matches_file(code) else f"edited to {source}"
    return function_sources[code]


def _is_importable(definition: type | FunctionType) -> bool:
    return definition.__module__ != MAIN_MODULE and "<" not in definition.__qualname__


def _list_children(value: Any, enter_user_modules: bool) -> Iterable[object]:
    """Return the objects that determine the content of `value`, for a recursive walk."""
    if type(value) in (list, tuple):
        return value
    if type(value) in (dict, MappingProxyType):
        return value.items()
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    if isinstance(value, type | FunctionType):
        return _list_definition_children(value, enter_user_modules)
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return []
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
        return []
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, cached_property):
        return [value.func]
    if hasattr(type(value), "__numba__"):  # a Numba function's pickle holds a random id
        return [value.py_func]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, xxh3_64_hexdigest(np.ravel(value).view(np.uint8))]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        contents = value.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8)
        contents_digest = xxh3_64_hexdigest(contents.numpy())
        return [str(value.dtype), value.requires_grad, tuple(value.shape), contents_digest]
    reducer = copyreg.dispatch_table.get(type(value))  # as pickle does, for a ufunc or a regex
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _list_definition_children(value: type | FunctionType, enter_user_modules: bool) -> list[object]:
    """Return the import path of `value`, with its code and references if those must be walked."""
    import_path = f"{value.__module__}.{value.__qualname__}"
    if _is_importable(value) and not (enter_user_modules and is_user_module(value.__module__)):
        return [import_path]
    if isinstance(value, type):
        attributes = [
            (name, attribute)
            for name, attribute in vars(value).items()
            if name not in _IMPLICIT_ATTRIBUTES and (callable(attribute) or name[:2] != "__")
        ]
        return [import_path, value.__bases__, attributes]
    code = value.__code__
    global_values = {
        instruction.argval: value.__globals__[instruction.argval]
        for inner_code in _walk_code(code)
        for instruction in dis.get_instructions(inner_code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        and instruction.argval in value.__globals__
    }
    module_attributes = [
        vars(module)[name]
        for module in global_values.values()
        if enter_user_modules and isinstance(module, ModuleType) and is_user_module(module.__name__)
        for name in code.co_names
        if name in vars(module)
    ]
    defaults = [value.__defaults__, value.__kwdefaults__]
    return [import_path, code, defaults, value.__closure__, global_values, module_attributes]
