"""The DataModule for a user's arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bio.batches import IndexableInputs
from lightning_bio.data.array_files import convert_to_samples, read_arrays
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.copies import find_copies
from lightning_bio.data.images import Pictures
from lightning_bio.data.in_memory import accept_array_arguments
from lightning_bio.data.numbering import are_serial_numbers, compute_offset
from lightning_bio.data.preprocessing import (
    BYTE_LEVELS,
    MAX_SCALED_PIXEL,
    UNIT_LEVELS,
    scale_by_dtype,
)
from lightning_bio.data.sources import read_raw_inputs
from lightning_bio.data.splitting import (
    ValSplit,
    hash_group_names,
    index_groups,
    merge_groups,
    pad_groups,
    split_test_rows,
)
from lightning_bio.data.tables.cells import normalize_text
from lightning_bio.data.targets import (
    LabelType,
    encode_labels,
    get_label_type,
    infer_task,
    to_regression_targets,
)
from lightning_bio.declarations import planned_for
from lightning_bio.errors import InputError
from lightning_bio.migrations import PlainDict
from lightning_bio.notices import warn_once

_TRAIN_GROUP_ARRAYS = ("groups", "groups_train", "group")
_NO_GROUP = -(2**62)

type _StageArrays = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each stage, its inputs (samples, ...) and its targets (samples, columns)."""


class Arrays(SupervisedData):
    """An .npz or .mat file with `x_train` and `y_train`, or just `x` and `y`, in any letter case.

    `x_test`, `y_test`, `x_val` and `y_val` are optional. Labels are integers or text, and a sample
    may have several numeric targets. Samples with equal `groups` stay in one split. Bytes are
    treated as pixels and scaled to [0, 1], and channels-last images become channels-first.

    Args:
        path: The file. From Python, `x, y` or keywords such as `x_test` may replace it.
        keep: Columns of x, counted from 0, that are features although they look like row numbers.
        grouped: Whether to keep samples with the same entry in an array `groups` in one split.
        test_size: If the file has no test arrays, the samples to hold out: a count or a fraction.
        val_split: How validation samples are chosen.
    """

    arrays: dict[str, np.ndarray] | None
    """The arrays that were passed from Python, if there is no file."""

    @accept_array_arguments
    def __init__(
        self,
        path: str | Path,
        *,
        keep: list[int] | None = None,
        grouped: bool = True,
        test_size: int | float = 0.2,
        val_split: ValSplit = "stratified",
        **kwargs: Any,
    ) -> None:
        super().__init__(val_split=val_split, **kwargs)
        self.path = Path(path).expanduser().absolute()
        self.test_size = test_size
        self.keep = keep or []
        self.grouped = grouped
        # `load` sets these for the encoding, since they need the file's layout and order of rows.
        self._stored_shape: list[int] = []
        self._row_names: list[int] = []
        """The columns of x that hold row numbers."""

    def load(self) -> Splits:
        """Read the arrays, and split off test rows unless there are test arrays."""
        arrays = self._read_arrays()
        stage_arrays = self._select_stages(arrays, ("train", "val", "test"))
        x, raw_targets = self._concatenate_stages(stage_arrays)
        y, class_names, label_type = self._encode_targets(raw_targets)
        self._stored_shape = list(stage_arrays["train"][0].shape[1:])
        self._row_names = self._find_row_number_columns(x)
        train_count = len(stage_arrays["train"][1])
        val_count = len(stage_arrays["val"][1]) if "val" in stage_arrays else 0
        test_start = train_count + val_count

        # Before split version 2, predefined validation rows had no groups and no duplicates.
        compared_count = train_count if self.split_version < 2 else test_start
        groups = self._read_groups(arrays, train_count)
        if compared_count > train_count:
            val_groups = self._read_groups(arrays, val_count, ["groups_val"])
            if groups is not None and val_groups is not None:
                groups = torch.cat([groups, val_groups])
        groups = pad_groups(groups, test_start)
        duplicate_ids = pad_groups(
            self._find_duplicates(x[:compared_count], y[:compared_count]), test_start
        )
        test_groups = self._read_groups(arrays, len(y) - test_start, ["groups_test"])

        if "test" not in stage_arrays:
            train = slice(train_count)
            units = merge_groups(index_groups(duplicate_ids, train), index_groups(groups, train))
            test_rows, train_rows = split_test_rows(
                y[train], self.test_size, self.seed, units, self.split_version
            )
            remaining_rows = torch.cat([train_rows, torch.arange(train_count, test_start)])
            order = torch.cat([remaining_rows, test_rows])
            x = x[order]
            y = y[order]
            test_groups = index_groups(groups, test_rows)
            groups = index_groups(groups, remaining_rows)
            duplicate_ids = index_groups(duplicate_ids, remaining_rows)
            test_start = len(remaining_rows)

        return Splits(
            train_x=x[:test_start],
            train_y=y[:test_start],
            test_x=x[test_start:],
            test_y=y[test_start:],
            num_classes=len(class_names),
            class_names=class_names,
            val_rows=torch.arange(test_start - val_count, test_start) if val_count else None,
            has_own_test_part="test" in stage_arrays,
            label_type=label_type,
            copies=duplicate_ids,
            groups=groups,
            test_groups=test_groups,
        )

    def learn_encoding(self, train_rows: Tensor) -> PlainDict:
        """Return the shape, pixel scale, offsets and row-number columns from `train_rows`."""
        x = self.splits.train_x
        offsets = []
        if x.dtype == torch.float64:
            offsets = [compute_offset(column[train_rows.numpy()]) for column in x.numpy().T]
        for column in self._row_names:
            warn_once(
                f"column {column} of x of {self.path.name} looks like row numbers, so it is not a"
                " feature; list it in --data.keep to use it"
            )
        return {
            "shape": list(x.shape[1:]),
            "stored_shape": self._stored_shape,
            "are_bytes": x.dtype == torch.uint8,
            "are_scaled": float(x.flatten(1).amax(1)[train_rows].max()) <= MAX_SCALED_PIXEL,
            "offsets": offsets if any(offsets) else None,
            "row_names": self._row_names,
        }

    def encode(self, x: Tensor | Pictures) -> IndexableInputs:
        """Return `x` with the offsets, column selection and pixel scale of `encoding` applied."""
        encoding = self.encoding
        if not encoding:
            return scale_by_dtype(x) if isinstance(x, Tensor) else x
        if isinstance(x, Pictures):
            if encoding["are_bytes"] or encoding["are_scaled"]:
                return x
            # The model was trained on raw pixel values, so image files must keep theirs.
            return x.apply_levels(dict.fromkeys(("bytes", "whole", "real"), UNIT_LEVELS))
        if encoding["offsets"]:
            x = x.double() - torch.tensor(encoding["offsets"], dtype=torch.float64)
        if encoding["row_names"]:
            x = x[:, [index for index in range(x.shape[1]) if index not in encoding["row_names"]]]
        if encoding["are_bytes"]:
            return BYTE_LEVELS.scale_if_raw(x, ones_are_white=False)
        return x.float()

    def read_inputs(
        self, source: object, input_shape: Sequence[int]
    ) -> tuple[Tensor | Pictures, list[object]]:
        encoding = self.encoding
        if not encoding:
            return read_raw_inputs(source, input_shape)
        return read_raw_inputs(source, encoding["shape"], stored_shape=encoding["stored_shape"])

    def read_test_samples(self) -> tuple[Tensor | Pictures, Tensor]:
        """Return the test arrays, or else all samples, with the class indices of training."""
        arrays = self._read_arrays()
        stages = ("test",) if arrays.keys() & {"x_test", "y_test"} else ("train", "val")
        x, raw_targets = self._concatenate_stages(self._select_stages(arrays, stages))
        inputs = self.read_inputs(x, ())[0] if self.encoding else x
        y, class_names, _ = self._encode_targets(raw_targets, min_classes=1)
        return inputs, self.align_targets(y, class_names)

    def read_test_groups(self) -> Tensor | None:
        arrays = self._read_arrays()
        if "y_test" in arrays:
            return self._read_groups(arrays, len(arrays["y_test"]), ["groups_test"])
        stage_arrays = self._select_stages(arrays, ("train", "val"))
        groups = self._read_groups(arrays, len(stage_arrays["train"][1]))
        if groups is None:
            return None
        val_count = len(stage_arrays["val"][1]) if "val" in stage_arrays else 0
        return torch.cat([groups, torch.full((val_count,), _NO_GROUP)])

    @planned_for
    def load_state_dict(self, state_dict: PlainDict) -> None:
        # An empty encoding, unlike None, is not fitted again.
        super().load_state_dict({**state_dict, "encoding": state_dict["encoding"] or {}})

    def _read_arrays(self) -> dict[str, np.ndarray]:
        return self.arrays or read_arrays(self.path)

    def _encode_targets(
        self, y: np.ndarray, min_classes: int = 2
    ) -> tuple[Tensor, list[str], LabelType]:
        """Convert `y` (samples, columns) to class indices or numeric targets, inferring the task.

        Returns:
            The tensor, the names of its classes or targets, and the type of the labels.
        """
        name = f"y of {self.path.name}"
        task = self.declared_task
        column_count = y.shape[1]
        is_numeric = y.dtype.kind in "iuf"
        if column_count > 1 and not task and np.isin(y, (0, 1)).all():
            raise InputError(
                f"{name} has {column_count} columns of zeros and ones; give one label for each"
                " sample, or set --data.task=regression"
            )
        if not task and is_numeric:
            task = "regression"
            if column_count == 1 and np.isfinite(y).all():
                task = infer_task(y.ravel().astype(np.float64), name)

        if task == "regression":
            if not is_numeric and y.dtype != bool:
                raise InputError(f"{name} must hold numbers for regression")
            names = ["y"] if column_count == 1 else [f"y{index}" for index in range(column_count)]
            return to_regression_targets(y, name), names, "str"
        if column_count > 1:
            raise InputError(f"{name} must hold one label for each sample, not {column_count}")
        labels, class_names = encode_labels(y.ravel(), name, min_classes)
        return labels, class_names, get_label_type(y)

    def _read_groups(
        self,
        arrays: dict[str, np.ndarray],
        sample_count: int,
        names: Sequence[str] = _TRAIN_GROUP_ARRAYS,
    ) -> Tensor | None:
        """Return the group hashes of `sample_count` samples, from the first of `names` present."""
        groups = next((arrays[name] for name in names if name in arrays), None)
        if groups is None or not self.grouped:
            return None
        if groups.size != sample_count:
            raise InputError(
                f"groups of {self.path.name} must have {sample_count:,} entries, as x has"
            )
        distinct, indices = np.unique(groups.ravel(), return_inverse=True)
        return hash_group_names([normalize_text(value) for value in distinct.tolist()])[indices]

    def _find_duplicates(self, x: Tensor, y: Tensor) -> Tensor | None:
        """Return the result of `find_copies` for `x` without its columns of row numbers."""
        columns = enumerate(x.flatten(1).numpy().T)
        features = [column for index, column in columns if index not in self._row_names]
        return find_copies(features, self.path.name, version=self.split_version, targets=y)

    def _find_row_number_columns(self, x: Tensor) -> list[int]:
        """Return the columns of `x` that number the rows and are not in `keep`, unless all do."""
        if x.ndim != 2 or x.dtype == torch.uint8:
            return []
        indices = [index for index, column in enumerate(x.numpy().T) if are_serial_numbers(column)]
        if len(indices) == x.shape[1]:
            return []
        return [index for index in indices if index not in self.keep]

    def _select_stages(self, arrays: dict[str, np.ndarray], stages: Sequence[str]) -> _StageArrays:
        """Return the inputs and targets of `stages` in `arrays`. Only the first is required."""
        stage_arrays = {}
        for stage in stages:
            suffix = "" if stage == "train" and "x_train" not in arrays else f"_{stage}"
            if stage == stages[0] or f"x{suffix}" in arrays or f"y{suffix}" in arrays:
                stage_arrays[stage] = self._get_inputs_and_targets(arrays, suffix)
        return stage_arrays

    def _get_inputs_and_targets(
        self, arrays: dict[str, np.ndarray], suffix: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the arrays x and y whose names end in `suffix`, with y as (samples, columns)."""
        for name in (f"x{suffix}", f"y{suffix}"):
            if name not in arrays:
                raise InputError(
                    f"{self.path.name} has no array {name}; it has {', '.join(arrays)}"
                )
        x = arrays[f"x{suffix}"]
        y = arrays[f"y{suffix}"]
        if not x.ndim or not x.size or y.ndim not in (1, 2) or len(y) != len(x) or not y.size:
            raise InputError(
                f"y{suffix} of {self.path.name} must hold one label for each sample of x{suffix},"
                f" but their shapes are {y.shape} and {x.shape}"
            )
        return x, y.reshape(len(y), -1)

    def _concatenate_stages(self, stage_arrays: _StageArrays) -> tuple[Tensor, np.ndarray]:
        """Return all inputs of `stage_arrays` as one tensor, and all targets as one array."""
        inputs, targets = zip(*stage_arrays.values(), strict=True)
        if len({(x.shape[1:], y.shape[1]) for x, y in stage_arrays.values()}) > 1:
            raise InputError(f"the splits of {self.path.name} have samples of different shapes")
        if len({x.dtype == np.uint8 for x in inputs}) > 1:
            raise InputError(
                f"only some splits of {self.path.name} are bytes (uint8), which are scaled; give"
                " all the same dtype"
            )
        return convert_to_samples(np.concatenate(inputs), self.path.name), np.concatenate(targets)
