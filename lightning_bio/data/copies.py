"""Finding duplicates of a sample, as after oversampling or a join, to keep them in one split."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.data.splitting import SPLIT_VERSION
from lightning_bio.notices import warn_once

Columns = Sequence[np.ndarray]
Indices = NDArray[np.intp]

_SIGNIFICANCE_LEVEL = 0.05
_MAX_CLASS_RATIO = 2
_PREVIEW_ROWS = 500
_PREVIEW_COLUMNS = 32


def find_copies(
    columns: Columns,
    source: str,
    are_digests: bool = False,
    version: int = SPLIT_VERSION,
    targets: Tensor | None = None,
) -> Tensor | None:
    """Return the index of each row's original, or None if no row is a duplicate.

    Equal rows are duplicates unless chance explains them. If chance gives `expected` rows with
    their values, `expected ** repeats` bounds the probability of that many repeats, and they are
    duplicates if it is below the significance level. Equal digests need no test, and blank rows
    are never duplicates.

    Args:
        columns: Numbers, or signed integer category codes in which -1 is a missing value.
        source: The name of the data, for the warning.
        are_digests: Whether the only column holds hashes of the samples.
        version: See `SPLIT_VERSION`.
        targets: Each row's label or numeric targets, which tell replicates from duplicates.
    """
    if version == 0:
        return None
    originals = _find_first_equal_rows(columns)
    rows = np.arange(len(originals))
    distinct = np.flatnonzero(originals == rows)
    if len(distinct) == len(rows):
        return None
    repeats = np.bincount(originals)[distinct] - 1
    if version == 1:
        has_duplicates = _find_duplicates_v1(columns, distinct, repeats, are_digests)
    elif targets is not None and _are_replicates(targets, originals, len(distinct)):
        return None
    elif are_digests:
        has_duplicates = repeats > 0
    else:
        has_duplicates = _test_repeats(columns, distinct, repeats)
        if not has_duplicates[repeats > 0].all():
            has_duplicates |= _find_resampled_rows(columns, originals, targets)[distinct]
        has_duplicates &= ~np.isin(distinct, _select_blank_rows(columns, distinct[has_duplicates]))
    if not has_duplicates.any():
        return None
    warn_once(
        f"{repeats[has_duplicates].sum():,} samples of {source} are duplicates of others, and"
        " stay in one split with them"
    )
    return torch.from_numpy(np.where(np.isin(originals, distinct[has_duplicates]), originals, rows))


def count_copies(originals: Tensor | None) -> int:
    """Return the number of rows that have a duplicate, given `originals` from `find_copies`."""
    if originals is None:
        return 0
    counts = originals.unique(return_counts=True)[1]
    return int(counts[counts > 1].sum())


def _are_replicates(targets: Tensor, originals: Indices, distinct_count: int) -> bool:
    """Return whether the rows are repeated measurements at a few levels of a factor, such as dose.

    There are then fewer levels than rows of each, and `targets` vary within most levels.
    """
    if distinct_count**2 >= len(originals):
        return False
    differs = (targets != targets[originals]).reshape(len(targets), -1).any(1).numpy()
    return 2 * len(np.unique(originals[differs])) > distinct_count


def _find_first_equal_rows(columns: Columns) -> Indices:
    """Return, for each row, the index of the first row with the same values in `columns`."""
    originals = np.arange(len(columns[0]))
    rows = originals.copy()
    codes = np.zeros_like(rows)
    # Columns of high cardinality eliminate nearly all rows at once.
    previewed = columns[:: max(len(columns) // _PREVIEW_COLUMNS, 1)]
    by_cardinality = sorted(previewed, key=lambda column: -len(pd.unique(column[:_PREVIEW_ROWS])))
    for column in (*by_cardinality, *columns):
        codes = _refine_codes(codes, column[rows])
        is_repeated = np.bincount(codes)[codes] > 1
        rows = rows[is_repeated]
        codes = codes[is_repeated]
        if not len(rows):
            return originals
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    originals[rows] = rows[first][inverse]
    return originals


def _refine_codes(codes: Indices, column: np.ndarray) -> Indices:
    """Return codes that are equal where both `codes` and `column` are."""
    column_codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.factorize(codes * len(values) + column_codes)[0]


def _test_repeats(columns: Columns, distinct: Indices, repeats: Indices) -> NDArray[np.bool_]:
    """Return whether each row of `distinct` has more `repeats` than chance explains."""
    log_expected = np.full(len(distinct), np.log(len(columns[0])))
    has_duplicates = np.zeros(len(distinct), bool)
    for frequencies in _iterate_block_frequencies(columns, distinct):
        log_expected += np.log(frequencies)
        has_duplicates = repeats * log_expected < np.log(_SIGNIFICANCE_LEVEL)
        if has_duplicates[repeats > 0].all():
            break
    return has_duplicates


def _find_resampled_rows(
    columns: Columns, originals: Indices, targets: Tensor | None
) -> NDArray[np.bool_]:
    """Return a mask of the `originals` of a resampled class, where others coincide by chance.

    Dependent columns make counts uneven in every class, and oversampling only in some.
    """
    is_resampled = np.zeros(len(originals), bool)
    if targets is None or targets.is_floating_point():
        return is_resampled
    class_rows = pd.Series(originals).groupby(targets.numpy()).indices.values()
    excess_rows = [_find_overdispersed_rows(columns, originals, rows) for rows in class_rows]
    tested = zip(class_rows, excess_rows, strict=True)
    even_count = max((len(rows) for rows, excess in tested if not len(excess)), default=0)
    for rows, excess in zip(class_rows, excess_rows, strict=True):
        # In a much smaller class, the same dependence could go undetected.
        if len(rows) <= _MAX_CLASS_RATIO * even_count:
            is_resampled[excess] = True
    return is_resampled


def _find_overdispersed_rows(columns: Columns, originals: Indices, rows: Indices) -> Indices:
    """Return the originals that repeat among `rows`, if any of them repeats significantly often.

    The null hypothesis is a Poisson count, at the rate that independent columns would give.
    """
    from scipy.special import pdtrc  # slow to import, and seldom needed

    distinct, first, counts = np.unique(originals[rows], return_index=True, return_counts=True)
    expected = np.full(len(distinct), float(len(rows)))
    for column in columns:
        codes = pd.factorize(column[rows], use_na_sentinel=False)[0]
        expected *= np.bincount(codes)[codes[first]] / len(rows)
    is_repeated = counts > 1
    # Good and Turing's estimate of a typical row's repeats also holds for dependent columns.
    single_count = int(np.count_nonzero(counts == 1))
    typical = 2 * int(np.count_nonzero(counts == 2)) / max(single_count, 1)
    p_values = pdtrc(counts[is_repeated] - 2, np.maximum(expected[is_repeated], min(typical, 1)))
    is_significant = (p_values < _SIGNIFICANCE_LEVEL / len(distinct)).any()
    return distinct[is_repeated & is_significant]


def _iterate_block_frequencies(columns: Columns, rows: Indices) -> Iterator[NDArray[np.float64]]:
    """Yield, for each block of columns, the fraction of `rows` that equal each row in that block.

    Only the blocks are assumed independent, since one-hot or correlated columns are not. A block
    ends once most rows are unique in it; from there on, no joint frequency can be measured.
    """
    codes = np.zeros_like(rows)
    for number, column in enumerate(columns, 1):
        codes = _refine_codes(codes, column[rows])
        counts = np.bincount(codes)[codes]
        if (counts == 1).mean() > 0.5 or number == len(columns):
            yield counts / len(rows)
            codes = np.zeros_like(rows)


def _select_blank_rows(columns: Columns, rows: Indices) -> Indices:
    """Return those of `rows` that are missing, zero or at the minimum in every column.

    Different samples in which nothing was measured coincide there, however the columns are scaled.
    """
    for column in columns:
        values = column[rows]
        if column.dtype.kind == "i":
            rows = rows[values == -1]
        else:
            rows = rows[np.isnan(values) | (values == 0) | (values == np.fmin.reduce(column))]
        if not len(rows):
            break
    return rows


def _find_duplicates_v1(
    columns: Columns, distinct: Indices, repeats: Indices, are_digests: bool
) -> NDArray[np.bool_]:
    """Return whether each row of `distinct` has duplicates, by the rule of split version 1."""
    row_count = len(columns[0])
    counts = repeats + 1
    has_duplicates = (repeats > 0) & (counts <= max(0.05 * row_count, 2))
    if not are_digests:
        log_probability = np.zeros(len(distinct))
        for column in columns:
            codes = pd.factorize(column[distinct], use_na_sentinel=False)[0]
            log_probability += np.log((np.bincount(codes)[codes] - 1 + 0.01) / len(distinct))
        has_duplicates &= log_probability < np.log(1e-3 / row_count)
    if (
        counts[repeats > 0].sum() <= max(0.04 * row_count, 2)
        or repeats[has_duplicates].sum() <= 0.02 * row_count
        or len(distinct) < 20
    ):
        has_duplicates[:] = False
    return has_duplicates
