"""Encoding labels and numeric targets, inferring the task, and weighting the classes."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.data.tables.cells import KeyFunction, class_key, match_cells
from lightning_bio.errors import InputError

LabelType = Literal["str", "int", "float", "bool"]
TaskName = Literal["classification", "regression"]
ClassWeights = Literal["auto", "balanced", "none"] | dict[str | int, float]
Label = str | int | float | bool

MAX_CLASSES = 10_000

# Thresholds of `infer_task`.
_MAX_OBVIOUS_CLASSES = 4
_MAX_CLASS_CODES = 20
_MIN_ROWS_PER_CLASS = 5

# The minimum total weight of a class, as a fraction of the most frequent class's.
_MIN_CLASS_SHARES = {"auto": 1 / 4, "balanced": 1, "none": 0}
_NEGATIVE_LABEL = re.compile(
    r"(?i)0|false|n|none|ok|ham|normal|healthy|control|benign|not? .*|not?[_-].*|non.+|no"
    r"|(.*[ _-])?(neg|negative|absent)|.*-"
)
_POSITIVE_LABEL = re.compile(r"(?i)1|true|yes|y|(.*[ _-])?(pos|positive|present)|.*\+")
# Numbers without leading or trailing zeros, whose text can be restored from their value.
_CANONICAL_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})(\.\d*[1-9])?")


def infer_label_type(names: list[str]) -> LabelType:
    """Infer the labels' type from the class `names`. Codes such as 007 and 1.10 remain strings."""
    if {name.lower() for name in names} <= {"true", "false"}:
        return "bool"
    values = {float(name) for name in names if _CANONICAL_NUMBER.fullmatch(name)}
    if len(values) < len(names):
        return "str"
    return "float" if "." in "".join(names) else "int"


def has_fixed_number_format(cells: list[str], decimal: str) -> bool:
    """Return whether all `cells` are numbers with equally many decimals, as %.3f and %.18e write.

    Trailing zeros are then formatting, whereas in codes such as 1.1 and 1.10 they are significant.
    """
    pattern = re.compile(rf"[-+]?(?:0|[1-9]\d{{0,14}})\{decimal}(\d+)([eEdD][-+]\d+)?")
    matches = [pattern.fullmatch(cell.strip()) for cell in cells]
    return all(matches) and len({len(match[1]) for match in matches if match}) == 1


def get_label_type(labels: NDArray[Any]) -> LabelType:
    types: dict[str, LabelType] = {"b": "bool", "i": "int", "u": "int", "f": "float"}
    return types.get(labels.dtype.kind, "str")


def convert_labels(names: list[str], label_type: LabelType) -> list[Any]:
    """Convert the class `names` back to labels of `label_type`."""
    if label_type == "bool":
        return [name.lower() == "true" for name in names]
    return list(map({"str": str, "int": int, "float": float}[label_type], names))


def encode_labels(
    labels: NDArray[Any], description: str, min_classes: int = 2
) -> tuple[Tensor, list[str]]:
    """Return the class index of each of `labels`, and the class names in sorted order.

    Args:
        labels: (samples,) integers, booleans or strings, or floats with integer values.
        description: What error messages call the labels.
        min_classes: The minimum number of classes.
    """
    if labels.dtype.kind == "f":
        if (labels != labels.round()).any() or not np.isfinite(labels).all():
            raise InputError(
                f"{description} has missing or fractional values, which cannot be class labels"
            )
        labels = labels.astype(np.int64)
    names, classes = np.unique(labels, return_inverse=True)
    if not min_classes <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{description} must have from {min_classes} to {MAX_CLASSES:,} classes, not"
            f" {len(names):,}"
        )
    return torch.from_numpy(classes), names.astype(str).tolist()


def remap_classes(
    classes: Tensor, names: list[str], trained_names: list[str], key: KeyFunction = class_key
) -> Tensor:
    """Convert `classes` from indices into `names` to indices into `trained_names`."""
    if names == trained_names:
        return classes
    indices = match_cells(names, trained_names, key)
    if None in indices:
        raise InputError(f"the model was not trained on the class {names[indices.index(None)]!r}")
    return torch.tensor(indices)[classes]


def infer_task(values: NDArray[np.float64], description: str) -> TaskName:
    """Infer whether the numeric targets `values` are class labels or regression targets.

    Raises:
        InputError: If they could be either. The message calls them `description`.
    """
    distinct, counts = np.unique(values, return_counts=True)
    distinct_count = len(distinct)
    are_integers = bool((distinct % 1 == 0).all())
    if distinct_count <= _MAX_OBVIOUS_CLASSES and (are_integers or distinct_count < len(values)):
        return "classification"
    has_many_values = distinct_count > _MAX_CLASS_CODES
    if are_integers and distinct[0] in (0, 1):  # where class codes start
        is_contiguous = distinct[-1] - distinct[0] < distinct_count
        is_balanced = counts.min() >= max(counts.max() / 10, 2)
        is_dense = distinct[-1] < 2 * distinct_count and counts.mean() >= 2
        if (is_contiguous and is_balanced) or (is_dense and not has_many_values):
            return "classification"
    if counts.mean() < (_MIN_ROWS_PER_CLASS if has_many_values else 1.5):
        return "regression"
    if has_many_values and (not are_integers or _is_bell_shaped(counts)):
        return "regression"
    raise InputError(
        f"{description} has {distinct_count:,} distinct numbers from {distinct[0]:g} to"
        f" {distinct[-1]:g}, which may be class labels or measurements; set --data.task to"
        " classification or regression"
    )


def _is_bell_shaped(counts: NDArray[np.intp]) -> bool:
    """Return whether the histogram `counts` has low tails and one peak, unlike that of codes."""
    peak = counts.max()
    total_variation = np.abs(np.diff(counts, prepend=0, append=0)).sum()
    return bool(max(counts[0], counts[-1]) < peak / 4 and total_variation < 4 * peak)


def to_regression_targets(values: NDArray[Any], description: str) -> Tensor:
    """Convert `values` to float32 of shape (samples, targets).

    Raises:
        InputError: If a value is not finite, or rounding to float32 would hide the variation. The
            message calls the values `description`.
    """
    y = torch.from_numpy(values.reshape(len(values), -1).astype(np.float64))
    if not y.float().isfinite().all():
        raise InputError(f"{description} has values that are missing or infinite")
    is_imprecise = (y.float() - y).abs().amax(0) > y.std(0, correction=0) / 100
    if (is_imprecise & (y.amax(0) > y.amin(0))).any():
        raise InputError(
            f"{description} varies too little for float32 at its magnitude; subtract a constant"
            " from it"
        )
    return y.float()


def summarize_regression_targets(y: Tensor) -> dict[str, Any]:
    """Return the target summary of `y`, (samples, targets): its mean and standard deviation."""
    deviation, mean = torch.std_mean(y.double(), 0, correction=0)
    deviation = deviation.where(deviation > 0, 1)
    return {"kind": "regression", "mean": mean.tolist(), "deviation": deviation.tolist()}


def compute_class_weights(
    class_weights: ClassWeights, counts: Sequence[int], names: list[str]
) -> list[float] | None:
    """Return the loss weight of each class, or None if all are equal.

    Args:
        class_weights: The value of the option of that name.
        counts: The number of training samples of each class.
        names: The class names.
    """
    if isinstance(class_weights, Mapping):
        weights = [1.0] * len(names)
        for label, weight in class_weights.items():
            if not 0 < weight < math.inf:
                raise InputError(f"the weight of class {label!r} must be above 0, not {weight}")
            weights[_find_class_index(label, names, "class_weights")] = float(weight)
    elif class_weights in ("auto", "balanced", "none"):
        min_total_weight = max(counts) * _MIN_CLASS_SHARES[class_weights]
        weights = [max(min_total_weight / count, 1.0) if count else 1.0 for count in counts]
    else:
        raise InputError(
            f"class_weights must be auto, balanced, none or a mapping, not {class_weights!r}"
        )
    return weights if len(set(weights)) > 1 else None


def select_positive_class(positive: Label | None, counts: Sequence[int], names: list[str]) -> int:
    """Return the index of the positive class of a binary task, or 1 for any other task.

    Args:
        positive: The value of the option of that name.
        counts: The size of each class among all samples, so that every split has the same result.
        names: The class names.
    """
    if positive not in ("auto", None) and len(names) != 2:
        raise InputError(f"data.positive needs two classes, but there are {len(names)}")
    if positive is None or len(names) != 2:
        return 1
    if positive != "auto":
        return _find_class_index(positive, names, "positive")
    with suppress(ValueError):
        return int(float(names[1]) > float(names[0]))
    polarities = [_get_polarity(name) for name in names]
    if polarities[0] != polarities[1]:
        return int(polarities[1] > polarities[0])
    return int(counts[1] <= counts[0])


def _get_polarity(name: str) -> int:
    """Return 1 for a class `name` like "yes", -1 for one like "healthy", and otherwise 0."""
    return bool(_POSITIVE_LABEL.fullmatch(name)) - bool(_NEGATIVE_LABEL.fullmatch(name))


def _find_class_index(label: Label, names: list[str], option: str) -> int:
    """Return the index in `names` of the `label` that the user passed in `option`."""
    spellings = [str(label)]
    if isinstance(label, bool):  # YAML parses these words as booleans
        spellings += ["yes", "on"] if label else ["no", "off"]
    for index in match_cells(spellings, names, class_key):
        if index is not None:
            return index
    listing = ", ".join(map(repr, names[:12]))
    raise InputError(f"data.{option} names the class {label!r}, but the classes are {listing}")
