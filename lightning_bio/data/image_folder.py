"""The DataModule for a user's directory of images."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_bio.batches import IndexableInputs
from lightning_bio.data.array_files import is_hidden
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.copies import find_copies
from lightning_bio.data.images import (
    ImageDecoder,
    Pictures,
    count_channels,
    is_image,
    is_single_8bit_page,
)
from lightning_bio.data.preprocessing import BYTE_LEVELS, Levels
from lightning_bio.data.sources import read_scaled_inputs
from lightning_bio.data.splitting import (
    ValSplit,
    hash_group_names,
    index_groups,
    merge_groups,
    pad_groups,
    split_test_rows,
)
from lightning_bio.data.targets import MAX_CLASSES
from lightning_bio.declarations import planned_for
from lightning_bio.errors import InputError, check_range
from lightning_bio.migrations import PlainDict, migrate_data_state
from lightning_bio.notices import warn_once

_STAGE_PATTERN = re.compile(
    r"(?i)(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
    r"(?:set|data)?(?![a-z])"
)
_MAX_SIDE = 4096

LabelledPaths = list[tuple[str, int]]
"""The path and the class index of each image."""


class ImageFolder(SupervisedData):
    """One directory for each class, either directly in `path` or under train/, val/ and test/.

    Args:
        path: The root directory.
        size: Images are resized to a square of this side, or to [height, width].
        grey: Whether to convert them to greyscale.
        group: A regular expression, such as `patient[0-9]+`. Images in whose paths it matches the
            same text stay in one split.
        test_size: If there is no test/, the images to hold out: a count, or a fraction below 1.
        memory_gb: A data set that fits in this many GB is decoded once; a larger one is read batch
            by batch.
        batch_size: The training batch size, per device.
        val_split: How validation samples are chosen.
    """

    image_decoder: ImageDecoder = "all_pages"

    def __init__(
        self,
        path: str | Path,
        *,
        size: int | list[int] = 32,
        grey: bool = False,
        group: str | None = None,
        test_size: int | float = 0.2,
        memory_gb: float = 2.0,
        batch_size: int = 32,
        val_split: ValSplit = "stratified",
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, val_split=val_split, **kwargs)
        sides = [size, size] if isinstance(size, int) else size
        check_range("the number of sides in size", len(sides), 2, 2)
        for side in sides:
            check_range("size", side, 1, _MAX_SIDE)
        self.path = Path(path).expanduser().absolute()
        self.shape = (1 if grey else 3, *sides)
        self.test_size = test_size
        self.memory_gb = memory_gb
        try:
            self.group = re.compile(group) if group else None
        except re.error as error:
            raise InputError(f"group={group!r} is not a regular expression: {error}") from error

    def load(self) -> Splits:
        """Read the images, and split off test images unless there is a test directory."""
        directories = _find_stage_directories(self.path)
        class_names, images = self._list_stage_images(directories)
        train = images["train"]
        val = images.get("val", [])
        test = images.get("test")

        # Before split version 2, predefined validation images had no groups and no duplicates.
        compared = train if self.split_version < 2 else train + val
        duplicate_ids = pad_groups(self._find_duplicates(compared), len(train) + len(val))
        groups = pad_groups(self._match_groups(compared), len(train) + len(val))
        if test is None:
            labels = torch.tensor([label for _, label in train])
            train_slice = slice(len(train))
            units = merge_groups(
                index_groups(duplicate_ids, train_slice), index_groups(groups, train_slice)
            )
            test_rows, train_rows = split_test_rows(
                labels, self.test_size, self.seed, units, self.split_version
            )
            remaining_rows = torch.cat([train_rows, len(train) + torch.arange(len(val))])
            duplicate_ids = index_groups(duplicate_ids, remaining_rows)
            groups = index_groups(groups, remaining_rows)
            test = [train[row] for row in sorted(test_rows.tolist())]
            train = [train[row] for row in train_rows.tolist()]

        (train_x, train_y), (test_x, test_y) = self._read_images(train + val, test)
        return Splits(
            train_x,
            train_y,
            test_x,
            test_y,
            num_classes=len(class_names),
            class_names=class_names,
            val_rows=torch.arange(len(train), len(train) + len(val)) if val else None,
            has_own_test_part="test" in directories,
            copies=duplicate_ids,
            groups=groups,
            test_groups=self._match_groups(test),
        )

    def learn_encoding(self, train_rows: Tensor) -> PlainDict:
        pictures = self.splits.train_x
        levels = pictures.compute_levels(train_rows)
        return {
            "shape": list(pictures.shape),
            "levels": {kind: list(values) for kind, values in levels.items()},
        }

    def encode(self, x: Pictures | Tensor) -> IndexableInputs:
        return x.apply_levels(self._levels) if isinstance(x, Pictures) else x

    def read_inputs(
        self, source: object, input_shape: Sequence[int]
    ) -> tuple[Pictures | Tensor, list[object]]:
        return read_scaled_inputs(source, input_shape, (), self.array_levels, self.image_decoder)

    def read_test_samples(self) -> tuple[Pictures, Tensor]:
        """Return the images of test/, or else all images, with the class indices of training."""
        stages = _find_stage_directories(self.path)
        directories = [stages["test"]] if "test" in stages else list(stages.values())
        class_names = sorted({name for path in directories for name in _list_subdirectories(path)})
        images = [image for path in directories for image in self._list_images(path, class_names)]
        if not images:
            raise InputError(f"{directories[0]} has no class directories with images")
        ((pictures, labels),) = self._read_images(images)
        return pictures, self.align_targets(labels, class_names)

    def read_test_groups(self) -> Tensor | None:
        if not self.group:
            return None
        pictures, _ = self.read_test_samples()
        return self._match_groups([(path, 0) for path in pictures.paths])

    @planned_for
    def state_dict(self) -> PlainDict:
        return {**super().state_dict(), "image_decoder": self.image_decoder}

    @planned_for
    def load_state_dict(self, state_dict: PlainDict) -> None:
        state_dict = migrate_data_state(state_dict)
        self.image_decoder = state_dict.get("image_decoder", "all_pages")
        # An empty encoding, unlike None, is not fitted again.
        super().load_state_dict({**state_dict, "encoding": state_dict["encoding"] or {}})

    @property
    def array_levels(self) -> Levels:
        """The levels for pixels that come as an array, and so have no file type."""
        return next(iter(self._levels.values()))

    @property
    def _levels(self) -> dict[str, Levels]:
        """The levels of each kind of image in the training samples."""
        stored_levels = self.encoding.get("levels", {"bytes": BYTE_LEVELS})
        return {kind: Levels(*values) for kind, values in stored_levels.items()}

    def _list_stage_images(
        self, directories: dict[str, Path]
    ) -> tuple[list[str], dict[str, LabelledPaths]]:
        """Return the training classes, and the images in each stage's entry of `directories`."""
        if "train" not in directories:
            raise InputError(f"{self.path} has no train directory")
        train_directory = directories["train"]
        class_names = _list_subdirectories(train_directory)
        description = f"the number of class directories in {train_directory}"
        check_range(description, len(class_names), 2, MAX_CLASSES)
        images = {
            stage: self._list_images(directory, class_names)
            for stage, directory in directories.items()
        }
        empty_classes = set(range(len(class_names))) - {label for _, label in images["train"]}
        if empty_classes:
            raise InputError(f"{train_directory / class_names[min(empty_classes)]} has no images")
        return class_names, images

    def _list_images(self, directory: Path, class_names: list[str]) -> LabelledPaths:
        """Return the images under `directory`, each with its index in `class_names`."""
        from torchvision.datasets.folder import make_dataset  # slow to import

        if unknown := set(_list_subdirectories(directory)) - set(class_names):
            raise InputError(f"the class {min(unknown)!r} of {directory} has no training images")
        indices = {name: index for index, name in enumerate(class_names)}
        is_valid_file = partial(is_image, root=directory)
        images = make_dataset(directory, indices, is_valid_file=is_valid_file, allow_empty=True)
        if self.split_version == 0:
            return [(path, label) for path, label in images if not path.lower().endswith(".gif")]
        return images

    def _read_images(self, *parts: LabelledPaths) -> list[tuple[Pictures, Tensor]]:
        """Return the inputs and labels of each of `parts`, decoded now if they fit `memory_gb`."""
        first_path, _ = parts[0][0]
        shape = self.shape
        if self.encoding:
            shape = self.encoding["shape"]
        elif self.image_decoder == "all_pages":
            shape = (count_channels(first_path, is_grey=shape[0] == 1), *shape[1:])
        # Pixels of over 8 bits are held twice as float32: raw and scaled.
        bytes_per_value = 1 if is_single_8bit_page(first_path) else 8
        byte_count = sum(map(len, parts)) * math.prod(shape) * bytes_per_value
        fits_in_memory = byte_count <= self.memory_gb * 1e9

        results = []
        for images in parts:
            pictures = Pictures([path for path, _ in images], shape, self.image_decoder)
            pictures = pictures.load_pixels() if fits_in_memory else pictures.scan_depths()
            labels = torch.tensor([label for _, label in images], dtype=torch.long)
            results.append((pictures, labels))
        return results

    def _find_duplicates(self, images: LabelledPaths) -> Tensor | None:
        """Return the result of `find_copies` for the contents of the files of `images`."""
        digests = [xxh3_64_intdigest(Path(path).read_bytes()) for path, _ in images]
        return find_copies(
            [np.array(digests, np.uint64)],
            self.path.name,
            are_digests=True,
            version=self.split_version,
        )

    def _match_groups(self, images: LabelledPaths) -> Tensor | None:
        """Return a hash of the text that `group` matches in the path of each of `images`."""
        if not self.group:
            return None
        names = []
        for path, _ in images:
            match = self.group.search(Path(path).relative_to(self.path).as_posix())
            if not match:
                raise InputError(f"group={self.group.pattern!r} matches nothing in {path}")
            names.append(match[0])
        return hash_group_names(names)


def _find_stage_directories(root: Path) -> dict[str, Path]:
    """Return each stage's directory of classes in `root`. With none, `root` is that of "train".

    A directory that is named like a stage but has no subdirectories is a class.
    """
    names = _list_subdirectories(root)
    stages: dict[str, Path] = {}
    for name in names:
        match = _STAGE_PATTERN.search(name)
        if match and _list_subdirectories(root / name):
            stage = str(match.lastgroup)
            if stage in stages:
                raise InputError(f"{root} has both {stages[stage].name} and {name}; keep one")
            stages[stage] = root / name
    if not stages:
        return {"train": root}

    other_names = [name for name in names if root / name not in stages.values()]
    possible_classes = [name for name in other_names if not _STAGE_PATTERN.search(name)]
    if len(stages) == 1 and possible_classes:
        (directory,) = stages.values()
        raise InputError(
            f"{directory} may be a class beside {possible_classes[0]}, or hold the classes; set"
            " --data.path to it if it holds them, and otherwise rename it"
        )
    for name in other_names:
        warn_once(f"{root / name} is not a train, val or test directory of classes, and is ignored")
    return stages


def _list_subdirectories(parent: Path) -> list[str]:
    """Return the sorted names of the directories in `parent` that are not hidden."""
    if not parent.is_dir():
        raise InputError(f"{parent} is not a directory")
    return sorted(
        path.name for path in parent.iterdir() if path.is_dir() and not is_hidden([path.name])
    )
