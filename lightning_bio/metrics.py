"""The built-in metrics: whether higher is better, and how precisely a data set can measure each.

This module imports no torch, so that reports and listings can interpret stored runs without it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal, Self

from lightning_bio.errors import InputError

Direction = Literal["minimize", "maximize"]

DIRECTIONS: Mapping[str, Direction] = {
    "accuracy": "maximize",
    "auc": "maximize",
    "balanced_accuracy": "maximize",
    "f1": "maximize",
    "sensitivity": "maximize",
    "specificity": "maximize",
    "r2": "maximize",
    "loss": "minimize",
    "perplexity": "minimize",
    "rmse": "minimize",
    "mae": "minimize",
}
"""The metrics of all tasks. A new `Task` must add its metrics here."""

_DIRECTIONS_BY_LOGGED_NAME = {
    f"{prefix}{stage}/{name}": direction
    for prefix in ("", "best/", "mean/")
    for stage in ("train", "val", "test")
    for name, direction in DIRECTIONS.items()
}

EVIDENCE_TAG = "evidence"
"""The tag of a run that holds its data's `Evidence` as JSON."""

# Every row has the same weight in these. The other classification metrics weigh classes equally.
ROW_METRICS = ("accuracy", "loss", "perplexity")
# An event that occurs in none of n samples has a rate below 3 / n, with 95% confidence.
_RULE_OF_THREE = 3


def select_directions(*names: str) -> dict[str, Direction]:
    """Return the entries of `DIRECTIONS` for `names`, in that order."""
    return {name: DIRECTIONS[name] for name in names}


def has_direction(metric: str | None) -> bool:
    """Return whether `metric`, such as "val/accuracy", is logged by a built-in task."""
    return metric in _DIRECTIONS_BY_LOGGED_NAME


def get_direction(metric: str, option: str = "its direction") -> Direction:
    """Return the direction of `metric`, or raise `InputError` that asks for it in `option`."""
    if not has_direction(metric):
        raise InputError(
            f"the direction of {metric} is unknown; set {option} to maximize or minimize"
        )
    return _DIRECTIONS_BY_LOGGED_NAME[metric]


def format_direction(metric: str, direction: Direction) -> str:
    """Return a label for `metric` and `direction`, such as "val/loss (lower is better)"."""
    return f"{metric} ({'lower' if direction == 'minimize' else 'higher'} is better)"


def check_callback_mode(metric: str | None, mode: str, callback: str = "EarlyStopping") -> None:
    """Raise `InputError` if `mode`, which Lightning defaults to "min", is wrong for `metric`."""
    if not (metric and has_direction(metric)):
        return
    direction = get_direction(metric)
    if not direction.startswith(mode):
        raise InputError(
            f"{callback} with mode={mode} would keep the worst {metric};"
            f" set its mode to {direction[:3]}"
        )


@dataclass(frozen=True)
class Evidence:
    """Counts of independent units. A unit is a row, a row with its duplicates, or a group.

    Attributes:
        row_count: The rows that the other counts describe.
        unit_count: The units among these rows.
        rarest_class_unit_count: The units that contain the rarest class; `unit_count` if the
            target is numeric.
        class_count: The classes that occur; 1 if the target is numeric.
    """

    row_count: int
    unit_count: int
    rarest_class_unit_count: int
    class_count: int = 1

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def count_units(self, metric: str) -> int:
        """Return the number of units on which the precision of `metric` depends."""
        if metric in ROW_METRICS:
            return self.unit_count
        return self.rarest_class_unit_count

    def compute_resolution(self, metric: str) -> float:
        """Return the largest change in `metric`, a fraction, that unobserved cases could cause."""
        resolution = _RULE_OF_THREE / self.count_units(metric)
        is_mean_over_classes = metric == "balanced_accuracy" or self.class_count > 2
        if is_mean_over_classes and metric not in ROW_METRICS:
            return resolution / self.class_count
        return resolution
