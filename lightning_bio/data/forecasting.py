"""The base class of data sets of windows over a time series, and the Mackey-Glass series."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_bio.batches import Samples
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.preprocessing import UNIT_LEVELS, Scaling
from lightning_bio.data.splitting import ValSplit, resolve_split_size
from lightning_bio.errors import InputError, check_range

MAX_STEPS = 100_000
"""The upper limit of `window` and `horizon`."""
MAX_MACKEY_GLASS_LENGTH = 1_000_000
_STEPS_PER_TIME_UNIT = 10
_TRANSIENT_LENGTH = 500
_INITIAL_VALUE = 1.2


class Forecasting(SupervisedData):
    """Windows over a time series, split in time so that no split trains on a later one's future.

    A sample has the shape (window, features), earliest step first. Its outputs are the targets at
    each horizon.
    """

    window: int
    horizons: list[int]
    test_size: int | float

    @abstractmethod
    def extract_targets(self, features: Tensor) -> Tensor:
        """Return (samples, targets) in original units, from one time step's unscaled `features`."""

    def set_window(self, window: int, horizon: int | Sequence[int]) -> None:
        """Store `window` and `horizon`, and reject the options that do not suit a series."""
        self.window = window
        self.horizons = [horizon] if isinstance(horizon, int) else list(dict.fromkeys(horizon))
        check_range("window", window, 1, MAX_STEPS)
        for steps in self.horizons or [0]:
            check_range("horizon", steps, 1, MAX_STEPS)
        if self.val_split != "last":
            raise InputError(f"a series needs data.val_split=last, not {self.val_split}")
        if self.scaler.kind == "sample":
            raise InputError("a series needs data.scaling=feature or none, not sample")

    def get_output_names(self, targets: Sequence[str]) -> list[str]:
        """Return the names `targets` or, for several horizons, such names as `y+1` and `y+2`."""
        if len(self.horizons) == 1:
            return list(targets)
        return [f"{name}+{steps}" for steps in self.horizons for name in targets]

    def build_window_targets(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Find the windows over `values`, (time steps, targets), of which no target is NaN.

        Returns:
            The index of each window's last row, and its targets: (windows, horizons × targets).
        """
        start = self.window - 1
        stop = len(values) - max(self.horizons)
        ends = torch.arange(start, max(start, stop))
        y = torch.cat([values[ends + steps] for steps in self.horizons], 1)
        has_targets = ~y.isnan().any(1)
        if not has_targets.any():
            raise InputError(
                f"{len(values):,} rows give no sample with data.window={self.window} and"
                f" data.horizon={max(self.horizons)}"
            )
        return ends[has_targets], y[has_targets]

    def get_spans(self, ends: Tensor, steps: Tensor) -> Tensor:
        """Return (windows, 2): the time steps of each window's last row and of its last target.

        Args:
            ends: The index of each window's last row.
            steps: The time step of each row. Several series share these.
        """
        return torch.stack([steps[ends], steps[ends + max(self.horizons)]], 1)

    def split_test_windows(self, ends: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of the windows before the test windows, and of the test windows.

        The arguments are as in `get_spans`. All splits go by the targets' time steps, by which
        `ends` must be sorted. This stores the number of time steps before the test set as
        `_length`, and the spans of their windows as `_spans`, for `split_rows`.
        """
        length = int(steps.max()) + 1
        spans = self.get_spans(ends, steps)
        self._length = length - resolve_split_size("test_size", self.test_size, length)
        earlier, test = _split_spans(spans, self._length, length)
        self._spans = spans[earlier]
        return earlier, test

    def split_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices of the training, validation and test-fold windows, split by time."""
        _ = self.splits  # loading sets `_spans` and `_length`
        spans = self._spans
        length = self._length
        test = torch.arange(0)
        if self.test_folds:
            start, stop = _compute_fold_range(length, self.test_folds, self.test_fold)
            earlier, test = _split_spans(spans, start, stop)
            spans = spans[earlier]
            length = start
        if self.folds:
            start, stop = _compute_fold_range(length, self.folds, self.fold)
        else:
            start = length - resolve_split_size("val_size", self.val_size, length)
            stop = length
        train, val = _split_spans(spans, start, stop)
        return train, val, test

    def predict_last_value(self, samples: Samples) -> Tensor:
        """Return the naive forecast for `samples`, their last values: (samples, outputs)."""
        last_step = samples.x.index_select(0, samples.rows)[:, -1].double()
        if self.scaler.kind == "feature":
            last_step = last_step * self.scaler.deviation[-1] + self.scaler.mean[-1]
        return self.extract_targets(last_step).repeat(1, len(self.horizons))


def _split_spans(spans: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the earlier `spans`, and of those with targets in [`start`, `stop`).

    The earlier windows' targets are all observed by the time of the first later forecast.
    """
    origins, targets = spans.unbind(1)
    later = ((start <= targets) & (targets < stop)).nonzero().flatten()
    cutoff = origins[later].min() if len(later) else start - 1
    earlier = (targets <= cutoff).nonzero().flatten()
    if not len(earlier) or (start < stop and not len(later)):
        raise InputError(
            "the series is too short to split with this window and horizon, or has too many gaps"
        )
    return earlier, later


def _compute_fold_range(length: int, folds: int, fold: int) -> tuple[int, int]:
    """Return the start and stop of block `fold` + 1 when `length` steps form `folds` + 1 blocks.

    Block 0 is only trained on.
    """
    check_range("folds", folds, 2, length - 1)
    return length * (fold + 1) // (folds + 1), length * (fold + 2) // (folds + 1)


def gather_windows(features: Tensor, ends: Tensor, window: int) -> Tensor:
    """Return (windows, `window`, features): the rows of `features` up to each index in `ends`."""
    return features[ends[:, None] + torch.arange(1 - window, 1)]


class MackeyGlass(Forecasting):
    """The chaotic Mackey-Glass series, sampled at integer times. It needs no files.

        dx/dt = 0.2 x(t − tau) / (1 + x(t − tau)^10) − 0.1 x(t)

    Args:
        window: The number of past values that a forecast is made from.
        horizon: How many steps past the end of the window to forecast. A list gives one output per
            horizon.
        length: The number of values in the series.
        tau: The delay. From 17 on, the series is chaotic.
        test_size: The last values, held out for testing: a count, or a fraction below 1.
        batch_size: The training batch size, per device.
        val_size: The last training values, held out for validation.
        val_split: A series is validated on its last training windows.
        scaling: By default the inputs are standardised with the training windows' statistics.
    """

    pixel_levels = UNIT_LEVELS

    def __init__(
        self,
        window: int = 20,
        horizon: int | list[int] = 6,
        *,
        length: int = 2000,
        tau: int = 17,
        test_size: int | float = 0.2,
        batch_size: int = 32,
        val_size: int | float = 0.2,
        val_split: ValSplit = "last",
        scaling: Scaling = "feature",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            batch_size=batch_size, val_size=val_size, val_split=val_split, scaling=scaling, **kwargs
        )
        self.set_window(window, horizon)
        check_range("length", length, 2, MAX_MACKEY_GLASS_LENGTH)
        check_range("window × length", window * length, 1, 1000 * MAX_MACKEY_GLASS_LENGTH)
        check_range("tau", tau, 1, 1000)
        self.length = length
        self.tau = tau
        self.test_size = test_size

    def load(self) -> Splits:
        """Integrate the Mackey-Glass equation, and split its windows by time."""
        values = integrate_mackey_glass(self.length, self.tau).float()[:, None]
        ends, y = self.build_window_targets(values)
        train, test = self.split_test_windows(ends, torch.arange(self.length))
        x = gather_windows(values, ends, self.window)
        names = self.get_output_names(["x"])
        return Splits(x[train], y[train], x[test], y[test], y.shape[1], names)

    def extract_targets(self, features: Tensor) -> Tensor:
        return features


@lru_cache(maxsize=2)
def integrate_mackey_glass(length: int, tau: int) -> Tensor:
    """Return `length` values of the Mackey-Glass series with the delay `tau`, by Heun's method.

    The history before the start is constant, and the transient that depends on it is dropped.
    """
    delay_steps = tau * _STEPS_PER_TIME_UNIT
    dt = 1 / _STEPS_PER_TIME_UNIT
    x = [_INITIAL_VALUE] * (delay_steps + 1)

    def compute_slope(current: float, delayed: float) -> float:
        return 0.2 * delayed / (1 + delayed**10) - 0.1 * current

    for delayed_index in range((_TRANSIENT_LENGTH + length - 1) * _STEPS_PER_TIME_UNIT):
        start_slope = compute_slope(x[-1], x[delayed_index])
        end_slope = compute_slope(x[-1] + dt * start_slope, x[delayed_index + 1])
        x.append(x[-1] + dt / 2 * (start_slope + end_slope))
    start = delay_steps + _TRANSIENT_LENGTH * _STEPS_PER_TIME_UNIT
    return torch.tensor(x[start::_STEPS_PER_TIME_UNIT], dtype=torch.float64)
