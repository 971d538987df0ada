"""The built-in image data sets that are downloaded: MNIST, Fashion-MNIST and CIFAR."""

import gzip
import math
import struct
import tempfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.download import (
    create_corrupt_file_error,
    download_files,
    has_checksum,
    import_torchvision_dataset,
    resolve_data_root,
)
from lightning_bio.data.preprocessing import BYTE_LEVELS
from lightning_bio.errors import InputError

if TYPE_CHECKING:
    from torchvision.datasets import VisionDataset

# The IDX format's magic number for unsigned bytes, to which the number of dimensions is added.
_IDX_UINT8_MAGIC = 0x800
# The two data sets use the same file names, so the CRC-32 of the test labels tells them apart.
_NAME_BY_LABEL_CHECKSUM = {0xEE8604D9: "MNIST", 0x242BC73F: "FashionMNIST"}


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read a uint8 tensor with `dimensions` axes from the IDX file `path`, which may be gzipped.

    torchvision reads only decompressed files, and so would need a writable directory.
    """
    try:
        contents = path.read_bytes()
        if path.suffix == ".gz":
            contents = gzip.decompress(contents)
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", contents)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise create_corrupt_file_error(path, str(error)) from None
    if magic != _IDX_UINT8_MAGIC + dimensions or not all(shape):
        raise create_corrupt_file_error(path, "its header is wrong")
    header_size = 4 * (dimensions + 1)
    data_size = len(contents) - header_size
    if data_size != math.prod(shape):
        cause = f"it holds {data_size:,} of {math.prod(shape):,} bytes"
        raise create_corrupt_file_error(path, cause)
    return torch.frombuffer(bytearray(contents), dtype=torch.uint8, offset=header_size).view(shape)


class _IdxImages(SupervisedData):
    """70,000 grey images of 28 × 28 pixels in 10 classes, scaled to [0, 1].

    Args:
        root: The directory of data sets; by default LIGHTNING_BIO_DATA, else the user's cache.
        val_size: Training samples held out for validation: a count, or a fraction below 1.
    """

    torchvision_name: ClassVar[str]
    pixel_levels = BYTE_LEVELS

    def __init__(
        self, root: str | Path | None = None, *, val_size: int | float = 5000, **kwargs: Any
    ) -> None:
        super().__init__(val_size=val_size, **kwargs)
        self.root = resolve_data_root(root)

    def prepare_data(self) -> None:
        """Download the IDX files unless they are present."""
        self._find_or_download()

    @property
    def torchvision_class(self) -> "type[VisionDataset]":
        return import_torchvision_dataset(self.torchvision_name)

    def load(self) -> Splits:
        """Read the IDX files, and raise InputError if they hold another known data set."""
        files = self._find_or_download()
        splits = _read_idx_splits(files, tuple(file.stat().st_mtime_ns for file in files))
        expected_name = self.torchvision_name
        checksum = zlib.crc32(splits.test_y.byte().numpy().tobytes())
        actual_name = _NAME_BY_LABEL_CHECKSUM.get(checksum, expected_name)
        if actual_name != expected_name:
            raise InputError(f"{files[0].parent} holds {actual_name}, not {expected_name}")
        return splits

    def _find_or_download(self) -> tuple[Path, ...]:
        """Return the files of training images and labels, then those of test images and labels."""
        checksums = dict(self.torchvision_class.resources)
        raw_directory = self.root / self.torchvision_name / "raw"
        for directory in (raw_directory, raw_directory.parent, self.root):
            candidates = (_find_idx_file(directory, name) for name in checksums)
            files = tuple(file for file in candidates if file)
            if len(files) == len(checksums):
                return files
        missing = {
            name: checksum
            for name, checksum in checksums.items()
            if not _find_idx_file(raw_directory, name)
        }
        download_files(missing, self.torchvision_class.mirrors, raw_directory)
        return self._find_or_download()


class MNIST(_IdxImages):
    """Handwritten digits (LeCun, Cortes and Burges)."""

    torchvision_name = "MNIST"


class FashionMNIST(_IdxImages):
    """Images of clothes (Xiao, Rasul and Vollgraf)."""

    torchvision_name = "FashionMNIST"


def _find_idx_file(directory: Path, archive_name: str) -> Path | None:
    """Return the decompressed form of `archive_name` in `directory`, or else the archive itself."""
    candidates = (directory / archive_name.removesuffix(".gz"), directory / archive_name)
    return next((path for path in candidates if path.is_file()), None)


@lru_cache(maxsize=2)
def _read_idx_splits(files: tuple[Path, ...], modification_times: tuple[int, ...]) -> Splits:
    """Read the four IDX `files`. `modification_times` is only part of the cache's key.

    The cache lets a sweep over batch sizes or seeds hold one copy of the images.
    """
    train_x, train_y = _read_labelled_images(*files[:2])
    test_x, test_y = _read_labelled_images(*files[2:])
    return Splits(train_x, train_y, test_x, test_y, num_classes=10)


def _read_labelled_images(image_file: Path, label_file: Path) -> tuple[Tensor, Tensor]:
    """Return `image_file` as (images, 1, height, width) in [0, 1], and `label_file` as int64."""
    images = read_idx(image_file, 3)
    labels = read_idx(label_file, 1)
    if len(labels) != len(images):
        cause = f"{len(labels):,} labels for {len(images):,} images"
        raise create_corrupt_file_error(label_file, cause)
    if labels.max() > 9:
        raise create_corrupt_file_error(label_file, "a label is above 9")
    return images.unsqueeze(1).float().div_(255), labels.long()


class _Cifar(SupervisedData):
    """60,000 colour images of 32 × 32 pixels, scaled to [0, 1].

    Args:
        root: The directory of data sets; by default LIGHTNING_BIO_DATA, else the user's cache.
        val_size: Training samples held out for validation: a count, or a fraction below 1.
    """

    torchvision_name: ClassVar[str]
    pixel_levels = BYTE_LEVELS

    def __init__(
        self, root: str | Path | None = None, *, val_size: int | float = 5000, **kwargs: Any
    ) -> None:
        super().__init__(val_size=val_size, **kwargs)
        self.root = resolve_data_root(root)

    @property
    def torchvision_class(self) -> "type[VisionDataset]":
        return import_torchvision_dataset(self.torchvision_name)

    def load(self) -> Splits:
        """Read the extracted files, or else the archive, which is downloaded if missing."""
        from torchvision.datasets.utils import extract_archive  # slow to import

        dataset_class = self.torchvision_class
        if (self.root / dataset_class.base_folder).is_dir():
            return self._read_splits(self.root)
        archive = self.root / dataset_class.filename
        if not archive.exists():
            mirror = dataset_class.url.removesuffix(archive.name)
            download_files({archive.name: dataset_class.tgz_md5}, [mirror], self.root)
        if not has_checksum(archive, dataset_class.tgz_md5):
            raise create_corrupt_file_error(archive, "its checksum is wrong")
        with tempfile.TemporaryDirectory() as directory:  # the root may be read-only
            extract_archive(archive, directory)
            return self._read_splits(Path(directory))

    def _read_splits(self, root: Path) -> Splits:
        """Read the extracted files in `root`, which torchvision verifies before unpickling them."""
        dataset_class = self.torchvision_class
        try:
            train = dataset_class(root, train=True)
            test = dataset_class(root, train=False)
        except RuntimeError as error:
            path = root / dataset_class.base_folder
            raise create_corrupt_file_error(path, "a file is missing or altered") from error
        train_x, train_y = _convert_to_tensors(train)
        test_x, test_y = _convert_to_tensors(test)
        return Splits(train_x, train_y, test_x, test_y, len(train.classes), train.classes)


class CIFAR10(_Cifar):
    """Photographs in 10 classes (Krizhevsky)."""

    torchvision_name = "CIFAR10"


class CIFAR100(_Cifar):
    """Photographs in 100 classes (Krizhevsky)."""

    torchvision_name = "CIFAR100"


def _convert_to_tensors(dataset: "VisionDataset") -> tuple[Tensor, Tensor]:
    """Return the images of `dataset` as (images, 3, height, width) in [0, 1], and its labels."""
    images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous()
    return images.float().div_(255), torch.tensor(dataset.targets)
