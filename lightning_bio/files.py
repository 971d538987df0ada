"""Atomic writes, cache directories, and the configs that come with the package."""

import atexit
import getpass
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

PARTIAL_FILE_PATTERN = ".*.partial"
"""Matches the temporary files that a killed process leaves."""

_PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has configs/ inside the package, and a checkout has it beside the package.
_RESOURCE_ROOT = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "configs").is_dir() else _PACKAGE_DIRECTORY.parent
)


@contextmanager
def open_atomically(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` when the block ends without an exception.

    If `durable`, the contents are synced to the disk first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@cache
def get_fallback_cache_directory() -> Path:
    """Return a directory for caches, in case the installation and the home are read-only.

    It is in the temporary directory, and later commands reuse it. Caches hold code, so if another
    user could have written to it, a new directory is returned, which is deleted at exit.
    """
    if hasattr(os, "getuid"):
        user_id = os.getuid()
        persistent_directory = Path(tempfile.gettempdir(), f"lightning-bio-cache-{user_id}")
        with suppress(OSError):
            persistent_directory.mkdir(0o700, exist_ok=True)
            status = persistent_directory.lstat()
            is_private_directory = status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700
            if status.st_uid == user_id and is_private_directory:
                return persistent_directory
    temporary_directory = tempfile.mkdtemp(prefix="lightning-bio-cache-")
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    return Path(temporary_directory)


def redirect_unwritable_caches() -> None:
    """Point Triton and Matplotlib at the fallback cache directory if their own are read-only.

    Otherwise Triton would fail, and Matplotlib would warn and index all fonts at each start.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (`Path.home` raises if there is none)
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    default_directories = {
        "MPLCONFIGDIR": [config_home / "matplotlib", cache_home / "matplotlib"],
        "TRITON_HOME": [home / ".triton"],
    }
    for variable, directories in default_directories.items():
        if not os.environ.get(variable) and not all(map(is_writable_directory, directories)):
            os.environ[variable] = str(get_fallback_cache_directory())


def ensure_user_name() -> None:
    """Set `USER` to the user id if the user has no name, as in some containers.

    Libraries name their caches and locks after the user.
    """
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = str(os.getuid())


def is_writable_directory(directory: Path) -> bool:
    """Return whether `directory` is absolute, and is writable or can be created."""
    nearest_existing = next(
        path for path in (directory, *directory.parents) if os.access(path, os.F_OK)
    )
    return (
        directory.is_absolute()
        and nearest_existing.is_dir()
        and os.access(nearest_existing, os.W_OK)
    )


def list_packaged_configs() -> list[str]:
    """Return the names of the packaged configs, such as "configs/glia/search_mnist.yaml"."""
    paths = _RESOURCE_ROOT.glob("configs/**/*.yaml")
    return sorted(path.relative_to(_RESOURCE_ROOT).as_posix() for path in paths)


def get_packaged_path(name: str) -> Path:
    """Return the location of the packaged file `name`, which begins with "configs/"."""
    return _RESOURCE_ROOT / name


def resolve_config_path(config: str) -> str:
    """Return the path of the packaged config that `config` names, or else `config` itself.

    A file of that name in the working directory takes precedence over the packaged one.
    """
    name = config.removeprefix("./")
    if name in list_packaged_configs() and not Path(config).exists():
        return str(get_packaged_path(name))
    return config
