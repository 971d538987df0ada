"""Locating and downloading the files of the built-in data sets."""

import contextlib
import hashlib
import io
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from lightning_bio.errors import InputError
from lightning_bio.files import get_fallback_cache_directory, is_writable_directory

if TYPE_CHECKING:
    from torchvision.datasets import VisionDataset

_TIMEOUT_SECONDS = 30
_MD5_HEX_LENGTH = 32


def get_cache_directory() -> Path:
    """Return the user's cache directory, or a fallback if it cannot be made, as in a container."""
    directory = user_cache_path("lightning-bio")
    if directory.is_dir() or is_writable_directory(directory):
        return directory
    return get_fallback_cache_directory() / "data"


def resolve_data_root(root: str | Path | None) -> Path:
    """Return the absolute path of `root`, else of `LIGHTNING_BIO_DATA`, else of the cache."""
    directory = root or os.environ.get("LIGHTNING_BIO_DATA") or get_cache_directory()
    return Path(directory).expanduser().absolute()


def download_files(checksums: dict[str, str], mirrors: Sequence[str], directory: Path) -> None:
    """Download files into `directory`, each from the first of `mirrors` that has it.

    Args:
        checksums: The checksum of each file, by name.
        mirrors: URL prefixes, to which a file's name is appended.
        directory: The destination. It is created if necessary.
    """
    for name, checksum in checksums.items():
        for mirror in mirrors:
            try:
                _download_file(mirror + name, checksum, directory / name)
                break
            except (OSError, RuntimeError, HTTPException) as error:
                cause = error
        else:
            missing = [name for name in checksums if not (directory / name).exists()]
            raise InputError(
                f"could not download {name} ({cause}).\n"
                f"Get {', '.join(missing)} from {mirrors[0]} and put them in {directory}"
            )


def has_checksum(path: Path, checksum: str) -> bool:
    """Return whether the file `path` has `checksum`: MD5 for torchvision's sets, else SHA-256."""
    algorithm = "md5" if len(checksum) == _MD5_HEX_LENGTH else "sha256"
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == checksum


def create_corrupt_file_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is corrupt ({cause}); replace it, or delete it to download it again")


def import_torchvision_dataset(name: str) -> "type[VisionDataset]":
    """Return the class `name` of `torchvision.datasets`, which has its URLs and checksums."""
    from torchvision import datasets  # slow to import

    return getattr(datasets, name)


def _download_file(url: str, checksum: str, destination: Path) -> None:
    """Download `url` to `destination` atomically, so that a failed download is tried again."""
    from torchvision.datasets.utils import download_url  # slow to import

    destination.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=destination.parent) as temporary_directory,
        _set_timeout_and_hide_progress(),
    ):
        download_url(url, temporary_directory, destination.name)
        temporary_path = Path(temporary_directory, destination.name)
        if not has_checksum(temporary_path, checksum):
            raise RuntimeError("its checksum is wrong")
        temporary_path.replace(destination)


@contextlib.contextmanager
def _set_timeout_and_hide_progress() -> Iterator[None]:
    """Set a socket timeout, which torchvision lacks, and keep its progress bar out of pipes."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        with contextlib.redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            yield
    finally:
        socket.setdefaulttimeout(previous_timeout)
