"""Numeric columns that are unusable as they are: serial numbers, and values with a large offset."""

import numpy as np

MIN_IDENTIFIER_ROWS = 8
"""The minimum number of rows, or of distinct values, to detect an identifier by its values."""
FLOAT32_TOLERANCE = 4 * 2**-23
"""The relative difference up to which two float32 values are equal but for rounding error."""
_FLOAT64_TOLERANCE = 1e-13  # spreadsheets and R write 15 digits
# These first rows rule out nearly every column, which saves a pass over the rest.
_PREVIEW_ROWS = 1000
_LONG_RUN_LENGTH = 32  # more than the hours of a day and the days of a month
_MIN_MONOTONIC_ROWS = 20


def are_serial_numbers(values: np.ndarray, is_suspected: bool = False) -> bool:
    """Return whether `values` number the rows, which leaks the class if a file is sorted by it.

    Measurements that are as dense as serial numbers would often repeat, and serial numbers do not.

    Args:
        values: One column, of shape (rows,).
        is_suspected: Whether there is other evidence, such as the column's name. Integers that
            seldom repeat are then enough.
    """
    if _has_consecutive_runs(values[:_PREVIEW_ROWS]) and _has_consecutive_runs(values):
        return True
    for part in (values[:_PREVIEW_ROWS], values):
        finite = part[np.isfinite(part)]
        if len(finite) < max(MIN_IDENTIFIER_ROWS, len(part) / 2):
            return False
        if (finite != finite.round()).any():
            return False
        steps = np.diff(np.sort(finite).astype(np.float64))
        repeat_count = np.count_nonzero(steps == 0)
        steps = steps[steps > 0]
        if repeat_count > len(finite) / 10:
            return False
    if is_suspected or (not repeat_count and steps.min() == steps.max()):
        return True

    resolution = np.gcd.reduce(steps[:_PREVIEW_ROWS].clip(max=2**53).astype(np.int64))
    expected_repeats = len(steps) * resolution / np.median(steps) / 3
    is_monotonic = len(finite) >= _MIN_MONOTONIC_ROWS and (
        (finite[1:] > finite[:-1]).all() or (finite[1:] < finite[:-1]).all()
    )
    threshold = 1 if is_monotonic else 10 + 5 * repeat_count
    return bool(expected_repeats >= threshold)


def _has_consecutive_runs(values: np.ndarray) -> bool:
    """Return whether most `values` lie in long runs that count up by 1, as in joined tables."""
    starts = np.flatnonzero(np.diff(values.astype(np.float64), prepend=np.nan) != 1)
    lengths = np.diff(starts, append=len(values))
    is_long = lengths >= np.clip(len(values) / 4, MIN_IDENTIFIER_ROWS, _LONG_RUN_LENGTH)
    first_values = values[starts[is_long]]
    # Runs that all begin at one number other than 0 or 1 are measurements, like a panel's years.
    is_cyclic = (
        len(first_values) > 1
        and first_values[0] not in (0, 1)
        and (first_values == first_values[0]).all()
    )
    has_fractions = (first_values % 1).any()
    return bool(lengths[is_long].sum() > len(values) / 2 and not (is_cyclic or has_fractions))


def compute_offset(values: np.ndarray) -> float:
    """Return the offset to subtract from `values` so that float32 can tell them apart.

    It is their minimum if their range is tiny beside their magnitude, as for timestamps, else 0.
    """
    for part in (values[:_PREVIEW_ROWS], values):
        finite = part[np.isfinite(part)]
        low = float(finite.min()) if len(finite) else 0.0
        high = float(finite.max()) if len(finite) else 0.0
        if (high - low) * 2**14 > abs(low):
            return 0.0
    is_float32 = np.array_equal(finite, finite.astype(np.float32))
    tolerance = FLOAT32_TOLERANCE if is_float32 else _FLOAT64_TOLERANCE
    # Subtracting `low` would turn the rounding error of a constant column into a feature.
    return low if high - low > tolerance * abs(low) else 0.0
