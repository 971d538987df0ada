"""Detect feature columns through which a model can memorise the target.

Measurements and categories generalise to new rows. A subject id and a serial number do not, but
they raise the score whenever a split puts related rows on both sides.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_bio.data.numbering import MIN_IDENTIFIER_ROWS
from lightning_bio.data.tables.cells import category_key
from lightning_bio.data.tables.columns import ColumnKind, Rows
from lightning_bio.errors import InputError

Indices = NDArray[np.intp]

_SUBJECT_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|(subj|subject|patient|participant)[ _.-]?(id|no\.?|number|code|#)?)"
    r"|.*[a-z]I[dD]"
)
_SUBJECT_AND_VISIT = r"^(.*\d)[_. -][A-Za-z]*\d+(?:\.\w+)?$"
_MIN_SUBJECT_COUNT = 16
_MIN_EXPLAINED_VARIANCE = 1 / 3
_MAX_SPAN_PER_ROW = 10
_MAX_UNSORTED_FRACTION = 0.05
_SIGNIFICANCE_LEVEL = 1e-3
_PERMUTATION_COUNT = 50
_COMPARED_CLASS_COUNT = 16
_PREVIEW_ROWS = 1000


@dataclass(frozen=True)
class _IdCandidate:
    """A column of text or integers, paired with one target, in the rows where it has a value.

    Attributes:
        span: The maximum minus the minimum, plus 1. None for text.
        codes: The rank of each row's value among the distinct values.
        counts: The row count of each distinct value.
        target: Each row's class or, for regression, the rank of its target.
    """

    name: str
    span: float | None
    codes: Indices
    counts: Indices
    target: Indices
    is_regression: bool


def check_no_identifiers(
    rows: Rows,
    kinds: Mapping[str, ColumnKind],
    targets: NDArray[np.int64 | np.float32],
    declared: Collection[str],
    has_groups: bool,
) -> None:
    """Raise InputError if a column is a subject id, or numbers rows that were sorted by target.

    Args:
        rows: The labelled rows, without duplicates, which stay in one split anyway.
        kinds: The kind of each column that is neither ignored nor a target.
        targets: The class of each row, or floats of shape (rows, targets).
        declared: The columns that the user has declared to be features.
        has_groups: Whether the option `group` already identifies the subjects.
    """
    if not has_groups:
        _check_row_names(rows, kinds, targets)
    subject_counts = {}
    serial_names = []
    for candidate in _iterate_candidates(rows, kinds, targets):
        if not has_groups and _is_subject_id(candidate, len(kinds)):
            subject_counts[candidate.name] = len(candidate.counts)
        is_measurement = kinds[candidate.name] == "numbers" and candidate.name not in declared
        if is_measurement and _is_assigned_number(candidate) and _is_target_sorted(candidate):
            serial_names.append(candidate.name)
    # A subject's attributes, such as the year of birth, may qualify too, but have fewer values.
    name = max(subject_counts, key=subject_counts.__getitem__, default=None)
    if name is not None and name not in declared:
        raise InputError(
            f"column {name!r} seems to identify {subject_counts[name]:,} subjects with several rows"
            " each, which a model would memorise; name it in --data.group to keep each subject in"
            " one split, in --data.ignore to drop it, or in --data.keep if it is a feature"
        )
    if serial_names:
        raise InputError(
            f"column {serial_names[0]!r} looks like a serial number, and its order reveals the"
            " target; name it in --data.group if it identifies subjects, in --data.ignore to drop"
            " it, or in --data.keep if it is a measurement"
        )


def _check_row_names(
    rows: Rows, kinds: Mapping[str, ColumnKind], targets: NDArray[np.int64 | np.float32]
) -> None:
    """Raise InputError if the names of `rows`, such as S01_3, are a subject id and a visit."""
    target = pd.factorize(targets.reshape(len(targets), -1)[:, 0], sort=True)[0]
    for name, kind in kinds.items():
        column = rows.sheet.frame[name]
        if kind != "names" or column.dtype.kind in "iuf" or name in rows.sheet.omitted:
            continue
        prefixes = column.iloc[rows.rows].astype(str).str.extract(_SUBJECT_AND_VISIT, expand=False)
        codes = pd.factorize(prefixes)[0]
        if codes.min() < 0 or codes.max() + 1 < MIN_IDENTIFIER_ROWS:
            continue
        counts = np.bincount(codes)
        candidate = _IdCandidate("", None, codes, counts, target, targets.dtype.kind == "f")
        if _is_subject_id(candidate, len(kinds)):
            raise InputError(
                f"the names in column {name!r} seem to begin with the id of one of {len(counts):,}"
                f" subjects, such as {prefixes.iloc[0]!r}; put that in a column and name it in"
                f" --data.group or, if the rows are independent, name {name!r} in --data.ignore"
            )


def _iterate_candidates(
    rows: Rows, kinds: Mapping[str, ColumnKind], targets: NDArray[np.int64 | np.float32]
) -> Iterator[_IdCandidate]:
    """Yield each column in `kinds` that has many values and no fractions, once per target."""
    is_regression = targets.dtype.kind == "f"
    dtypes = rows.sheet.frame.dtypes.to_dict()
    ranks = [pd.factorize(target, sort=True)[0] for target in targets.reshape(len(targets), -1).T]
    for name, kind in kinds.items():
        is_numeric = kind == "numbers" or dtypes[name].kind in "iuf"
        if is_numeric:
            values = rows.get_numbers(name)
        elif kind == "categories":
            categories = rows.get_categories(name, category_key)
            is_missing = np.array([not label for label in categories.names])
            values = np.where(is_missing[categories.codes], np.nan, categories.codes)
        else:
            continue
        if (values[:_PREVIEW_ROWS] % 1 > 0).any():
            continue
        codes, distinct = pd.factorize(values[rows.rows], sort=True)
        has_value = codes >= 0
        codes = codes[has_value]
        counts = np.bincount(codes)
        if len(counts) >= MIN_IDENTIFIER_ROWS:
            span = distinct[-1] - distinct[0] + 1 if is_numeric else None
            for target in ranks:
                yield _IdCandidate(name, span, codes, counts, target[has_value], is_regression)


def _is_subject_id(candidate: _IdCandidate, column_count: int) -> bool:
    """Return whether the values of `candidate` repeat, and show two of three signs of an id.

    The signs are its name, more values than rows per value, and that it predicts the target.
    """
    counts = candidate.counts
    row_count = len(candidate.codes)
    if counts[counts > 1].sum() <= row_count / 2:
        return False
    has_id_name = bool(_SUBJECT_NAME.fullmatch(candidate.name))
    # The inverse of the probability that two rows share a value, in which rare values count little.
    value_count = row_count * (row_count - 1) / (counts @ (counts - 1))
    has_many_values = value_count >= max(_MIN_SUBJECT_COUNT, math.sqrt(row_count))
    if has_id_name == has_many_values:
        return has_id_name
    if has_id_name or candidate.span is None:
        return _is_predictive(candidate, column_count, is_ordered=False)
    # Measurements tie by chance: they lie close together, and some values occur once or never.
    if counts.min() == 1 and len(counts) < candidate.span < _MAX_SPAN_PER_ROW * row_count:
        return False
    return _is_predictive(candidate, column_count, is_ordered=True)


def _is_predictive(candidate: _IdCandidate, column_count: int, *, is_ordered: bool) -> bool:
    """Return whether `candidate` explains much of the target's variance, by a permutation test.

    The test is corrected for `column_count` comparisons. `is_ordered` is true for numbers.
    """
    target = candidate.target
    target_counts = np.bincount(target)
    if len(target) - target_counts.max() < MIN_IDENTIFIER_ROWS:
        return False
    if candidate.is_regression:
        targets = target[None].astype(float)
    else:
        classes = np.argsort(-target_counts, kind="stable")[:_COMPARED_CLASS_COUNT]
        targets = (target == classes[:, None]).astype(float)
    targets -= targets.mean(1, keepdims=True)
    explained = _compute_explained_variance(candidate.codes, targets, is_ordered)
    if explained < _MIN_EXPLAINED_VARIANCE:
        return False
    rng = np.random.default_rng(0)
    null_distribution = [
        _compute_explained_variance(rng.permutation(candidate.codes), targets, is_ordered)
        for _ in range(_PERMUTATION_COUNT)
    ]
    critical_z = math.sqrt(2 * math.log(column_count / _SIGNIFICANCE_LEVEL))  # Bonferroni
    return bool(explained > critical_z * np.std(null_distribution))


def _compute_explained_variance(
    codes: Indices, targets: NDArray[np.float64], is_ordered: bool
) -> float:
    """Return the intraclass correlation of centred `targets`, of shape (outputs, rows).

    If `is_ordered`, only the variance between nearby codes counts: close values of a measurement
    have similar targets, and close ids do not.
    """
    counts = np.bincount(codes)
    row_count = len(codes)
    means = np.stack([np.bincount(codes, target) for target in targets]) / counts
    total_squares = (targets**2).sum()
    between_squares = (counts * means**2).sum()
    within_variance = (total_squares - between_squares) / (row_count - len(counts))
    explained = 1 - within_variance * (row_count - 1) / total_squares
    if is_ordered:
        for lag in (1, 2):
            weights = 1 / (1 / counts[lag:] + 1 / counts[:-lag])
            squares = (weights * (means[:, lag:] - means[:, :-lag]) ** 2).sum()
            local_variance = (squares - len(weights) * within_variance) / (2 * weights.sum())
            explained = min(explained, local_variance * row_count / total_squares)
    return float(explained)


def _is_assigned_number(candidate: _IdCandidate) -> bool:
    """Return whether `candidate` follows the row order, or repeats unlike a measurement."""
    if candidate.counts.min() == 1:
        steps = np.diff(candidate.codes)
        return bool(max((steps > 0).mean(), (steps < 0).mean()) >= 1 - _MAX_UNSORTED_FRACTION)
    from scipy.special import chdtr  # slow to import, and seldom needed

    # The counts of consecutive values of a measurement are Poisson with about one mean.
    pairs = candidate.counts[: len(candidate.counts) // 2 * 2].reshape(-1, 2)
    probability = chdtr(len(pairs), ((pairs[:, 0] - pairs[:, 1]) ** 2 / pairs.sum(1)).sum())
    return bool(min(probability, 1 - probability) < _SIGNIFICANCE_LEVEL)


def _is_target_sorted(candidate: _IdCandidate) -> bool:
    """Return whether sorting by `candidate` leaves hardly any target out of order."""
    target = candidate.target
    steps = np.diff(target[np.argsort(candidate.codes, kind="stable")])
    frequencies = np.bincount(target) / len(target)
    expected_count = len(target) * (1 - frequencies @ frequencies)
    if candidate.is_regression:
        unsorted_count = 2 * min(np.count_nonzero(steps < 0), np.count_nonzero(steps > 0))
    else:
        unsorted_count = np.count_nonzero(steps) - (np.count_nonzero(frequencies) - 1)
    return bool(
        expected_count >= MIN_IDENTIFIER_ROWS
        and unsorted_count <= _MAX_UNSORTED_FRACTION * expected_count
    )
