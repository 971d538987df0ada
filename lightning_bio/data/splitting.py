"""Selecting the validation and test rows. A group, such as a patient's rows, stays in one split.

Throughout, `labels` is (rows,) of class indices or (rows, targets) of floats, `groups` is (rows,)
of integers that are equal within a group, and `version` is a value of `SPLIT_VERSION`.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_bio.errors import InputError, check_range

ValSplit = Literal["random", "stratified", "last"]

SPLIT_VERSION = 2
"""The version of the rules that assign rows to splits. A checkpoint keeps the one it trained with.

Version 1 stratifies groups by their first rows, finds duplicates with `_find_duplicates_v1`, and
takes the non-empty rows of a `Series` for consecutive time steps. Version 0 also finds no
duplicates, and takes no GIF files from an `ImageFolder`.
"""

_REGRESSION_STRATA = 10
# Assigning a group greedily takes a Python iteration, so only this many groups get one.
_MAX_GREEDY_GROUPS = 1000
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def split_test_rows(
    labels: Tensor, size: float, seed: int, groups: Tensor | None, version: int = SPLIT_VERSION
) -> tuple[Tensor, Tensor]:
    """Return the test rows, stratified by `labels`, and the remaining rows in ascending order.

    `size` is the option `test_size`: a count, or a fraction below 1.
    """
    fraction = resolve_split_size("test_size", size, len(labels)) / len(labels)

    def select_rows(candidate_labels: Tensor) -> Tensor:
        order = shuffle_stratified(candidate_labels, seed)
        return order[: round(fraction * len(candidate_labels))]

    if groups is not None and version > 1:
        test_rows = _hold_out_groups(labels, groups, fraction, seed)
    else:
        test_rows = _select_by_first_rows(select_rows, labels, groups)
    _check_group_split("test_size", fraction, test_rows, groups)
    return test_rows, select_remaining_rows(test_rows, len(labels))


def select_validation_rows(
    labels: Tensor,
    size: float,
    method: ValSplit,
    seed: int,
    groups: Tensor | None,
    version: int = SPLIT_VERSION,
) -> Tensor:
    """Return the validation rows. `size` and `method` are the options `val_size`, `val_split`."""
    row_count = len(labels)
    val_count = resolve_split_size("val_size", size, row_count)

    def select_rows(candidate_labels: Tensor) -> Tensor:
        if method == "stratified":
            order = shuffle_stratified(candidate_labels, seed)
        else:
            order = torch.from_numpy(np.random.default_rng(seed).permutation(len(candidate_labels)))
        return order[: round(val_count * len(candidate_labels) / row_count)]

    if method == "last":
        rows = torch.arange(row_count - val_count, row_count)
        if groups is not None:
            rows = torch.isin(groups, groups[rows]).nonzero().flatten()
    elif method == "stratified" and groups is not None and version > 1:
        rows = _hold_out_groups(labels, groups, val_count / row_count, seed)
    else:
        rows = _select_by_first_rows(select_rows, labels, groups)
    _check_group_split("val_size", val_count, rows, groups)
    return rows


def exclude_straddling_copies(rows: Tensor, copies: Tensor) -> Tensor:
    """Return the validation `rows` that have no duplicate outside `rows`."""
    train_rows = select_remaining_rows(rows, len(copies))
    remaining = rows[~torch.isin(copies[rows], copies[train_rows])]
    if len(rows) and not len(remaining):
        raise InputError(
            f"the last {len(rows):,} training rows are all duplicates of earlier rows; set"
            " --data.val_split=stratified"
        )
    return remaining


def select_fold_rows(
    labels: Tensor,
    folds: int,
    fold: int,
    seed: int,
    groups: Tensor | None,
    version: int = SPLIT_VERSION,
) -> Tensor:
    """Return the rows of number `fold`, from 0, of `folds` folds that `labels` stratify."""
    check_range("folds", folds, 2, len(labels if groups is None else groups.unique()))
    if groups is not None and version > 1:
        assignment = _assign_groups(labels, groups, np.full(folds, 1 / folds), seed)
        return torch.from_numpy(np.flatnonzero(assignment == fold))

    def select_rows(candidate_labels: Tensor) -> Tensor:
        return shuffle_stratified(candidate_labels, seed).tensor_split(folds)[fold]

    return _select_by_first_rows(select_rows, labels, groups)


def subsample_rows(labels: Tensor, count: int, seed: int) -> Tensor:
    """Return `count` sorted rows, stratified by `labels`, with at least one of each class."""
    order = shuffle_stratified(labels, seed)
    if not labels.is_floating_point():
        first_indices = torch.from_numpy(np.unique(labels[order].numpy(), return_index=True)[1])
        check_range("train_size", count, len(first_indices))
        order = order[torch.cat([first_indices, select_remaining_rows(first_indices, len(order))])]
    return order[:count].sort().values


def select_remaining_rows(rows: Tensor, row_count: int) -> Tensor:
    """Return the indices below `row_count` that are not in `rows`, in ascending order."""
    return torch.ones(row_count, dtype=torch.bool).index_fill_(0, rows, False).nonzero().flatten()


def hash_group_names(names: Sequence[str]) -> Tensor:
    """Return a non-negative hash of each of `names`, which identifies its group across files."""
    return torch.tensor([xxh3_64_intdigest(name.encode()) >> 1 for name in names], dtype=torch.long)


def pad_groups(groups: Tensor | None, row_count: int) -> Tensor | None:
    """Extend `groups` to `row_count` rows, each new one in a group of its own."""
    if groups is None:
        return None
    return torch.cat([groups, -1 - torch.arange(row_count - len(groups))])


def index_groups(groups: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    """Return `groups[rows]`, or None if there are no groups."""
    return None if groups is None else groups[rows]


def merge_groups(groups: Tensor | None, copies: Tensor | None) -> Tensor | None:
    """Return the connected components of the rows that are equal in `groups` or in `copies`."""
    if groups is None:
        return copies
    if copies is None:
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    # A bipartite graph, in which each row is an edge from its group to its set of duplicates.
    row_count = len(groups)
    group_nodes = groups.unique(return_inverse=True)[1].numpy()
    duplicate_nodes = copies.unique(return_inverse=True)[1].numpy() + row_count
    graph = coo_array((np.ones(row_count), (group_nodes, duplicate_nodes)), (2 * row_count,) * 2)
    _, components = csgraph.connected_components(graph, directed=False)
    return torch.from_numpy(components[group_nodes]).long()


def shuffle_stratified(labels: Tensor, seed: int) -> Tensor:
    """Return a permutation of the rows in which any slice has about the class mix of `labels`."""
    strata = _compute_strata(labels).numpy()
    permutation = np.random.default_rng([seed, 0, 3]).permutation(len(strata))
    rows_by_class = permutation[np.argsort(strata[permutation].astype(np.uint16), kind="stable")]
    class_sizes = np.bincount(strata)
    ranks = np.arange(len(strata)) - np.repeat(class_sizes.cumsum() - class_sizes, class_sizes)
    # Spread each class evenly over [0, 1], so that a rare class's only row is not held out first.
    positions = (ranks + 0.5) / np.repeat(class_sizes, class_sizes)
    return torch.from_numpy(rows_by_class[np.argsort(positions, kind="stable")])


def resolve_split_size(option: str, size: float, row_count: int) -> int:
    """Return how many of `row_count` samples to hold out.

    Args:
        option: The option's name, for error messages.
        size: Its value: a count, or a fraction below 1.
        row_count: The number of samples to split.
    """
    if size < 0 or not np.isfinite(size) or (size >= 1 and not isinstance(size, int)):
        raise InputError(f"{option} must be a count, or a fraction below 1, not {size}")
    count = int(size) if size >= 1 else round(size * row_count)
    if count >= row_count:
        raise InputError(f"{option}={size} leaves none of {row_count:,} samples to train on")
    return count


def _compute_strata(labels: Tensor) -> Tensor:
    """Return class `labels` unchanged, or the decile of each row's first numeric target."""
    if not labels.is_floating_point():
        return labels
    ranks = labels[:, 0].argsort(stable=True).argsort()
    return ranks * _REGRESSION_STRATA // len(ranks)


def _hold_out_groups(labels: Tensor, groups: Tensor, fraction: float, seed: int) -> Tensor:
    """Return the rows of whole groups that hold about `fraction` of the rows of each class."""
    if not fraction:
        return torch.arange(0)
    fractions = np.array([fraction, 1 - fraction])
    # Without the limit, classes of one or two groups would each be rounded into the larger part.
    assignment = _assign_groups(labels, groups, fractions, seed, limit_sizes=True)
    return torch.from_numpy(np.flatnonzero(assignment == 0))


def _assign_groups(
    labels: Tensor,
    groups: Tensor,
    fractions: NDArray[np.float64],
    seed: int,
    limit_sizes: bool = False,
) -> NDArray[np.intp]:
    """Return each row's part, such that part `i` has about `fractions[i]` of every class.

    As in scikit-learn's `StratifiedGroupKFold`, groups are assigned in descending order of weight,
    each to the part that minimises the squared error of the class shares. A group's weight is the
    largest share that it holds of any class. With `limit_sizes`, a full part takes no more groups.
    """
    rng = np.random.default_rng([seed, 0, 4])
    strata = _compute_strata(labels).numpy()
    row_groups = np.unique(groups.numpy(), return_inverse=True)[1]
    stratum_sizes = np.bincount(strata)
    stratum_count = len(stratum_sizes)
    group_count = row_groups.max() + 1

    # The nonzero entries of the (groups, strata) matrix of class shares.
    entries, row_counts = np.unique(row_groups * stratum_count + strata, return_counts=True)
    entry_groups, entry_strata = np.divmod(entries, stratum_count)
    entry_shares = row_counts / stratum_sizes[entry_strata]
    last_entries = np.bincount(entry_groups).cumsum() - 1
    largest_entries = np.lexsort((entry_shares, entry_groups))[last_entries]
    # Without the random factor, groups of distinct weights would give one split for all seeds.
    weights = entry_shares[largest_entries] * rng.uniform(0.25, 1, group_count)
    order = np.argsort(-weights)
    heavy, light = np.split(order, [max(_MAX_GREEDY_GROUPS, len(fractions))])

    # A low-discrepancy sequence spreads the light groups of each class evenly over the parts.
    light = light[np.argsort(entry_strata[largest_entries][light], kind="stable")]
    sequence = (rng.random() + _GOLDEN_RATIO * np.arange(len(light))) % 1
    group_parts = np.full(group_count, -1)
    group_parts[light] = np.searchsorted(fractions.cumsum()[:-1], sequence)

    def sum_shares(bins: NDArray[np.intp], bin_count: int) -> NDArray[np.float64]:
        """Return (bins, strata + 1) shares, the last of all rows. `bins` is -1 to omit a group."""
        shares = np.zeros((bin_count + 1, stratum_count + 1))
        np.add.at(shares, (bins[entry_groups], entry_strata), entry_shares)
        np.add.at(shares[:, -1], bins[entry_groups], row_counts / len(strata))
        return shares[:-1]

    part_shares = sum_shares(group_parts, len(fractions))
    heavy_indices = np.full(group_count, -1)
    heavy_indices[heavy] = np.arange(len(heavy))
    for group, shares in zip(heavy, sum_shares(heavy_indices, len(heavy)), strict=True):
        costs = (part_shares @ shares + shares @ shares / 2) / fractions
        is_full = part_shares[:, -1] + shares[-1] / 2 > fractions
        if limit_sizes and not is_full.all():
            costs[is_full] = np.inf
        group_parts[group] = costs.argmin()
        part_shares[group_parts[group]] += shares
    return group_parts[row_groups]


def _select_by_first_rows(
    select_rows: Callable[[Tensor], Tensor], labels: Tensor, groups: Tensor | None
) -> Tensor:
    """Apply `select_rows` to the label of each group's first row, and return those groups' rows."""
    if groups is None:
        return select_rows(labels)
    _, first_rows, row_groups = np.unique(groups.numpy(), return_index=True, return_inverse=True)
    selected_groups = select_rows(labels[first_rows]).numpy()
    return torch.from_numpy(np.flatnonzero(np.isin(row_groups, selected_groups)))


def _check_group_split(option: str, size: float, rows: Tensor, groups: Tensor | None) -> None:
    """Raise if a nonzero `size` has held out, as `rows`, either none or all of `groups`."""
    if groups is not None and size and len(rows) in (0, len(groups)):
        raise InputError(
            f"{option} would hold out none or all of the {len(groups.unique())} groups; change it"
        )
