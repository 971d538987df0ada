"""`Table`, the DataModule for a user's tabular file or DataFrame."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from hashlib import file_digest
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128

from lightning_bio.batches import Feature
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.copies import find_copies
from lightning_bio.data.in_memory import (
    FRAME_PLACEHOLDER,
    PathOrFrame,
    resolve_column_names,
    serialize_frame,
    serialize_sheet,
)
from lightning_bio.data.preprocessing import Scaling
from lightning_bio.data.splitting import ValSplit, hash_group_names, merge_groups, split_test_rows
from lightning_bio.data.tables.cells import category_key, class_key
from lightning_bio.data.tables.columns import (
    ColumnKind,
    NaValues,
    Rows,
    check_no_dates,
    find_columns,
    get_omitted_kind,
    infer_column_kind,
    is_empty_column,
    mask_missing_values,
)
from lightning_bio.data.tables.features import (
    build_feature_frame,
    describe_features,
    encode_features,
    learn_column_encoding,
    list_feature_names,
)
from lightning_bio.data.tables.formats import read_parquet
from lightning_bio.data.tables.identifiers import check_no_identifiers
from lightning_bio.data.tables.matching import (
    TableEncoding,
    get_feature_columns,
    get_target_columns,
    learn_position_hints,
    learn_traits,
    read_matched_sheet,
)
from lightning_bio.data.tables.reading import read_sheet
from lightning_bio.data.tables.sheet import Dialect, OmittedColumn, ReadHints, transpose_frame
from lightning_bio.data.tables.targets import (
    Targets,
    check_no_misspelt_label,
    check_no_summary_rows,
    read_targets,
    warn_of_singleton_classes,
)
from lightning_bio.errors import InputError
from lightning_bio.notices import warn_once


class Table(SupervisedData):
    """A text, Excel, Parquet, Stata, ARFF, LIBSVM or MATLAB file, compressed or not.

    Args:
        path: The file, or from Python a DataFrame.
        target: The column to predict: its name, or its position from 0; -1 is the last. Regression
            may have several.
        group: A column, such as a patient id. Rows with the same value stay on one side of every
            split.
        ignore: Columns to exclude. A job does not store those of a DataFrame.
        categorical: Numeric columns to treat as categories. Text categories are detected.
        keep: Columns to use as they are, although they look like identifiers or dates or, for
            the target, have a label that looks misspelt.
        na_values: Additional codes for a missing value, such as -200: one code, a list, or a
            mapping from column names to either.
        transpose: Whether each sample is a column, and each feature a row.
        test_size: Rows held out for testing, stratified by class: a count, or a fraction below 1.
        header: Whether the first row has the column names. Like `separator` and `decimal`, it is
            detected unless the file is ambiguous.
        separator: A text file's delimiter. A space stands for any run of whitespace.
        decimal: A text file's decimal mark.
        encoding: A text file's encoding.
        sheet: An Excel file's sheet, by name or position.
        batch_size: The training batch size, per device.
        val_size: Training samples held out for validation: a count, or a fraction below 1.
        val_split: How validation samples are chosen.
        scaling: By default each feature is standardised with the training rows' statistics.
    """

    _reads_durations = True
    """Whether a column of distinct times, such as 1:23:45, is a numeric feature."""

    def __init__(
        self,
        path: PathOrFrame,
        target: int | str | list[int | str],
        *,
        group: int | str | None = None,
        ignore: int | str | list[int | str] | None = None,
        categorical: int | str | list[int | str] | None = None,
        keep: int | str | list[int | str] | None = None,
        na_values: NaValues | None = None,
        transpose: bool | None = None,
        test_size: int | float = 0.2,
        header: bool | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str = "utf-8-sig",
        sheet: int | str = 0,
        batch_size: int = 32,
        val_size: int | float = 0.2,
        val_split: ValSplit = "stratified",
        scaling: Scaling = "feature",
        **kwargs: Any,
    ) -> None:
        frame_bytes = None
        resolved_options = {}
        if isinstance(path, pd.DataFrame):
            frame = transpose_frame(path) if transpose else path
            if group is None:
                _check_unique_row_labels(frame)
            selectors = resolve_column_names(frame, [target, group, ignore, categorical, keep])
            target, group, ignore, categorical, keep = selectors
            option_names = "target", "group", "ignore", "categorical", "keep"
            resolved_options = dict(zip(option_names, selectors, strict=True))
            frame_bytes = serialize_frame(frame)
            path = FRAME_PLACEHOLDER
        super().__init__(
            batch_size=batch_size, val_size=val_size, val_split=val_split, scaling=scaling, **kwargs
        )
        self.path = Path(path).expanduser().absolute()
        self.test_size = test_size
        self._frame_bytes = frame_bytes
        self.na_values = na_values
        # `hparams` has the arguments of a subclass's constructor, whose `path` may be the frame.
        self.hparams.update(resolved_options, path=str(path))
        self.targets = as_list(target)
        self.group = as_list(group)
        if not self.targets:
            raise InputError("data.target is empty; name a target column")
        self.ignore = as_list(ignore)
        self.categorical = as_list(categorical)
        self.keep = as_list(keep)
        if separator == "\\t":
            separator = "\t"
        if separator is not None and len(separator) != 1:
            raise InputError(f"separator must be one character, not {separator!r}")
        self.dialect = Dialect(header, separator, decimal, encoding, sheet, bool(transpose))

    @property
    def parquet(self) -> bytes | None:
        """The DataFrame as a job stores it, without the columns that are ignored or name rows."""
        if self._frame_bytes is None:
            return None
        table = self._read_table()
        ignored = self._resolve_columns(table, self.ignore)
        # An ignored column is still required if it is also a target, a group or a series' time.
        required = Counter(self._get_excluded_columns(table)) - Counter(ignored)
        required.update(self._resolve_columns(table, self.targets))
        unused = [name for name in ignored if name not in required]
        kinds = self._get_column_kinds(table)
        row_names = [name for name, kind in kinds.items() if kind == "names"]
        if row_names and self.encoding is None:
            # They may show that the rows are visits of subjects, or several series, so the checks
            # of training must run while they have their values.
            self.learn_encoding(self.split_rows()[0])
        traits = learn_traits(table, unused, row_names)
        omitted = {
            name: OmittedColumn(index, name in row_names, traits.get(name, []))
            for index, name in enumerate(table.column_names)
            if name in unused or name in row_names
        }
        if not (omitted or self.dialect.transpose):
            return self._frame_bytes
        return serialize_sheet(self._in_memory.sheet, omitted)

    def __getstate__(self) -> dict[str, object]:
        """Omit the same columns as `parquet`, since a job stores a subclass as a pickle."""
        state = vars(self).copy()
        if self._frame_bytes is not None:
            state["_frame_bytes"] = self.parquet
            state.pop("_in_memory", None)
            state.pop("splits", None)
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        if "parquet" in state:  # an earlier release's pickle, whose sheets must be read again
            state["_frame_bytes"] = state.pop("parquet")
            state["na_values"] = None
            state.pop("_in_memory", None)
            state.pop("splits", None)
        vars(self).update(state)

    @property
    def feature_names(self) -> list[str]:
        return list_feature_names(self.encoding["columns"])

    @property
    def described_features(self) -> list[Feature]:
        return describe_features(self.encoding["columns"])

    def load(self) -> Splits:
        """Read the labelled rows, and split off test rows with groups and duplicates intact."""
        table = self._read_table()
        targets = self._resolve_columns(table, self.targets)
        if not self.encoding:  # a checkpoint's split depends on the rows, so it must keep them all
            check = partial(_check_no_summary_rows, table, targets)
            table.get_cached(("", ("totals", *targets)), check)
        indices, y, class_names, label_type = self._get_targets(table)
        if len(y.unique()) < 2:
            noun = "values" if y.is_floating_point() else "classes"
            raise InputError(f"the target {targets[0]!r} must have at least 2 {noun}")
        labelled = replace(table, rows=indices)
        duplicate_ids = self._get_duplicates(labelled)
        groups = self._read_groups(labelled)
        test, train = split_test_rows(
            y, self.test_size, self.seed, merge_groups(groups, duplicate_ids), self.split_version
        )
        test = test.sort().values
        train = train.sort().values
        return Splits(
            train_x=replace(table, rows=indices[train.numpy()]),
            train_y=y[train],
            test_x=replace(table, rows=indices[test.numpy()]),
            test_y=y[test],
            num_classes=len(class_names),
            class_names=class_names,
            label_type=label_type,
            copies=None if duplicate_ids is None else duplicate_ids[train],
            groups=None if groups is None else groups[train],
            test_groups=None if groups is None else groups[test],
        )

    def learn_encoding(self, train_rows: Tensor) -> TableEncoding:
        rows = self.splits.train_x
        cache_key = self._make_cache_key(f"checked {self.declared_task}")
        rows.get_cached(cache_key, partial(self._check_trainable, rows))
        return self._build_encoding(replace(rows, rows=rows.rows[train_rows.numpy()]))

    def inherit_encoding(self, current: TableEncoding, pretrained: TableEncoding) -> TableEncoding:
        """Return the `current` encoding with the feature order and statistics of `pretrained`."""
        names = get_feature_columns(current)
        keys = [class_key(name) for name in names]
        pretrained_keys = [class_key(name) for name in get_feature_columns(pretrained)]
        if mismatched := sorted(set(keys) ^ set(pretrained_keys)):
            determiner = "no" if mismatched[0] in pretrained_keys else "the additional"
            raise InputError(
                f"{self.path.name} has {determiner} feature {mismatched[0]!r}, unlike the table of"
                " the starting weights"
            )
        name_by_key = dict(zip(keys, names, strict=True))
        columns = [
            {**column, "name": name_by_key[key]}
            for column, key in zip(pretrained["columns"], pretrained_keys, strict=True)
        ]
        return {**current, "columns": columns}

    def encode(self, x: Rows) -> Tensor:
        return encode_features(x, self.encoding["columns"])

    def get_feature_frame(self, stage: str) -> pd.DataFrame:
        """Return the unscaled feature columns of `samples[stage]`, under their original names.

        Args:
            stage: "train", "val" or "test". The rows are in the order of `samples[stage].rows`.
        """
        indices = self.samples[stage].rows.numpy()
        is_held_out = stage == "test" and not self.test_folds
        source = self.splits.test_x if is_held_out else self.splits.train_x
        rows = replace(source, rows=source.rows[indices])
        return build_feature_frame(rows, self.encoding["columns"])

    def read_inputs(self, source: object, input_shape: Sequence[int]) -> tuple[Rows, list[Any]]:
        """Return the rows of `source`, and their index labels or their numbers in the file.

        Columns are matched by name or, if `source` has no names, by their order in training.
        """
        is_regression = self.declared_task == "regression"
        class_names = [] if is_regression else self.class_names or []
        sheet = read_matched_sheet(source, self._effective_dialect, self.encoding, class_names)
        if self.na_values is not None:
            sheet = mask_missing_values(sheet, self.na_values, self.encoding["names"])
        return Rows.from_sheet(sheet), sheet.frame.index.tolist()

    def read_test_samples(self) -> tuple[Rows, Tensor]:
        """Return every labelled row of `path`, and its target with the trained class indices."""
        table = self.read_inputs(self.path, ())[0]
        targets = find_columns(table.column_names, get_target_columns(self.encoding), class_key)
        _check_no_summary_rows(table, targets)
        indices, y, class_names, _ = read_targets(
            table.sheet, targets, self.declared_task, self._labels_by_spelling, self.class_names
        )
        return Rows(table.sheet, indices), self.align_targets(y, class_names)

    def read_test_groups(self) -> Tensor | None:
        trained_group = self.encoding.get("group") if self.group else None
        if not trained_group:
            return None
        rows = self.read_test_samples()[0]
        if class_key(trained_group[0]) not in map(class_key, rows.column_names):
            return None
        return self._read_groups(rows, trained_group)

    @property
    def _effective_dialect(self) -> Dialect:
        """`dialect`, with the parsing rules of the release that wrote any loaded checkpoint."""
        encoding = self.encoding or {}
        return replace(
            self.dialect,
            detects_format=self.split_version > 1,
            detects_index=encoding.get("detects_index", True),
            fills_merged_cells=encoding.get("fills_merged_cells", True),
        )

    @property
    def _labels_by_spelling(self) -> bool:
        """Whether labels are compared as case-insensitive text, as a format 1 checkpoint needs."""
        return (self.encoding or {}).get("labels_by_spelling", False)

    @property
    def _trained_row_names(self) -> list[str]:
        """The columns that the encoding, once there is one, drops as row names."""
        return (self.encoding or {}).get("row_names", [])

    @cached_property
    def _in_memory(self) -> Rows:
        """All rows of the DataFrame that was passed instead of a path."""
        dialect = replace(self._effective_dialect, transpose=False)  # the constructor transposed it
        sheet = read_parquet(io.BytesIO(self._frame_bytes or b""), dialect, ReadHints())
        return Rows.from_sheet(sheet.normalize_frame())

    def _read_table(self) -> Rows:
        """Return all rows of the file or DataFrame, with `na_values` masked."""
        if self._frame_bytes:
            table = self._in_memory
        else:
            hints = ReadHints(
                names=tuple(name for name in self.targets if isinstance(name, str)),
                text_columns=(*self.targets, *self.categorical, *self.group),
            )
            digest = _compute_digest(self.path)
            table = _read_file_cached(self.path, self._effective_dialect, hints, digest)
        if self.na_values is None:
            return table
        mask = partial(mask_missing_values, table.sheet, self.na_values, table.column_names)
        cache_key = "", ("masked", repr(self.na_values))
        return table.get_cached(cache_key, lambda: Rows(mask(), table.rows))

    def _make_cache_key(self, name: str) -> tuple[str, object]:
        """Return the key in `Rows.converted` of a result `name` that depends on column options."""
        options = self.targets, self.ignore, self.group, self.categorical, self.keep
        row_names = tuple(self._trained_row_names)
        return "", (name, self._reads_durations, row_names, *map(tuple, options))

    def _resolve_columns(self, rows: Rows, selectors: Sequence[str | int]) -> list[str]:
        """Return the distinct column names that `selectors`, an option's value, refer to."""
        return list(dict.fromkeys(find_columns(rows.column_names, selectors)))

    def _get_excluded_columns(self, rows: Rows) -> list[str]:
        """Return the columns of `rows` that options exclude, once for each option that does."""
        return [*self._resolve_columns(rows, self.ignore), *self._resolve_columns(rows, self.group)]

    def _get_column_kinds(self, rows: Rows) -> dict[str, ColumnKind]:
        """Return the kind of each candidate feature column of `rows`, whatever the split."""

        def infer_kinds() -> dict[str, ColumnKind]:
            """Return the kind of each column that is neither a target nor excluded."""
            names = rows.column_names
            skipped = {*self._resolve_columns(rows, self.targets)}
            skipped.update(self._get_excluded_columns(rows))
            categorical = set(find_columns(names, self.categorical))
            keep = set(find_columns(names, self.keep))
            kinds: dict[str, ColumnKind] = {}
            for name in names:
                if name in skipped:
                    continue
                if name in rows.sheet.omitted:
                    kinds[name] = get_omitted_kind(rows, name, name in categorical or name in keep)
                elif is_empty_column(rows, name):
                    kinds[name] = "empty"
                elif name in categorical:
                    kinds[name] = "categories"
                else:
                    # A checkpoint's split depends on its features, so it must not gain one.
                    is_kind_fixed = name in keep or name in self._trained_row_names
                    may_be_durations = self._reads_durations and not is_kind_fixed
                    kinds[name] = infer_column_kind(rows, name, name not in keep, may_be_durations)
            return kinds

        return rows.get_cached(self._make_cache_key("kinds"), infer_kinds)

    def _get_targets(self, table: Rows) -> Targets:
        names = self._resolve_columns(table, self.targets)
        task = self.declared_task
        return table.get_cached(
            ("", (*names, task, self._labels_by_spelling)),
            lambda: read_targets(table.sheet, names, task, self._labels_by_spelling),
        )

    def _get_duplicates(self, labelled: Rows) -> Tensor | None:
        cache_key = self._make_cache_key(f"copies {self.split_version}")
        return labelled.get_cached(cache_key, lambda: self._find_duplicates(labelled))

    def _find_duplicates(self, rows: Rows) -> Tensor | None:
        """Return an id for each of `rows` that is equal for duplicates. Row names may differ."""
        is_whole_sheet = len(rows.rows) == len(rows.sheet.frame)
        selection = slice(None) if is_whole_sheet else rows.rows
        columns: list[NDArray[np.float64 | np.intp]] = []
        for name, kind in self._get_column_kinds(rows).items():
            if kind == "numbers":
                columns.append(rows.get_numbers(name)[selection])
            elif kind == "categories":
                columns.append(rows.get_factorized(name)[0][selection])
        if not columns:
            return None
        y = self._get_targets(self._read_table()).y
        return find_copies(columns, self.path.name, version=self.split_version, targets=y)

    def _read_groups(self, rows: Rows, selectors: Sequence[str] = ()) -> Tensor | None:
        """Return the group id of each of `rows`, from the column in `selectors` or in `group`."""
        if not self.group:
            return None
        (name,) = self._resolve_columns(rows, selectors or self.group)
        categories = rows.get_categories(name, category_key)
        codes = categories.codes[rows.rows]
        if "" in categories.names:
            is_missing = codes == categories.names.index("")
            if is_missing.any():
                row = rows.sheet.frame.index[rows.rows[is_missing.argmax()]]
                raise InputError(f"row {row} has no {name!r}, so its group is unknown")
        return hash_group_names(list(map(category_key, categories.names)))[codes]

    def _check_trainable(self, table: Rows) -> None:
        """Raise InputError if a label or a column of `table` would silently invalidate the scores.

        All rows are examined, so that every split has the same outcome. A checkpoint has its own
        encoding, and so is not checked again.
        """
        indices, y, class_names, _ = self._get_targets(table)
        labelled = replace(table, rows=indices)
        declared = self._resolve_columns(table, [*self.keep, *self.categorical])
        if not y.is_floating_point():
            (target,) = self._resolve_columns(table, self.targets)
            counts = y.bincount().tolist()
            if target not in self._resolve_columns(table, self.keep):
                check_no_misspelt_label(target, class_names, counts)
            warn_of_singleton_classes(target, class_names, counts)
        kinds = self._get_column_kinds(labelled)
        targets = y.numpy()
        if (duplicate_ids := self._get_duplicates(labelled)) is not None:
            first_occurrences = np.sort(np.unique(duplicate_ids.numpy(), return_index=True)[1])
            labelled = replace(table, rows=indices[first_occurrences])
            targets = targets[first_occurrences]
        check_no_identifiers(labelled, kinds, targets, declared, has_groups=bool(self.group))

    def _build_encoding(self, rows: Rows) -> TableEncoding:
        """Learn the encoding of each feature column from the training `rows`."""
        sheet = rows.sheet
        targets = self._resolve_columns(rows, self.targets)
        columns = []
        row_names = []
        declared = self._resolve_columns(rows, [*self.keep, *self.categorical])
        for name, kind in self._get_column_kinds(rows).items():
            if kind == "categories" and name not in declared:
                check_no_dates(rows, name)
            if kind == "names":
                row_names.append(name)
                if name not in sheet.omitted:  # otherwise it was reported when it was stored
                    self._warn_of_row_names(rows, name)
            elif kind == "empty":
                if name in sheet.blank:
                    raise InputError(
                        f"column {name!r} has no values; name it in --data.ignore or, if it holds"
                        " formulas, save the file from a spreadsheet program to calculate them"
                    )
                warn_once(
                    f"column {name!r} of {self.path.name} has no values, so it is not a feature"
                )
            else:
                columns.append(learn_column_encoding(rows, name, kind == "categories"))
        if not columns:
            raise InputError(f"{self.path.name} has no column left for features")
        keep = set(self._resolve_columns(rows, self.keep))
        excluded = self._get_excluded_columns(rows)
        return {
            "columns": columns,
            "names": rows.column_names,
            "target": targets if len(targets) > 1 else targets[0],
            "has_header": sheet.has_header,
            "row_names": row_names,
            **learn_position_hints(rows, columns[0], excluded, row_names, keep),
            "spellings": dict(sheet.spellings),
            "decimal": sheet.decimal,
            "group": self._resolve_columns(rows, self.group),
        }

    def _warn_of_row_names(self, rows: Rows, name: str) -> None:
        message = (
            f"column {name!r} of {self.path.name} only identifies the rows, so it is not a feature"
        )
        if "numbers" in learn_traits(rows, [], [name]).get(name, ()):
            message += "; --data.keep would make it one"
        warn_once(message)


@lru_cache(maxsize=1)
def _read_file_cached(path: Path, dialect: Dialect, hints: ReadHints, digest: str | None) -> Rows:
    """Read `path` once for each `digest` of its contents, so that a sweep's folds share it."""
    return Rows.from_sheet(read_sheet(path, dialect, hints).trim_empty_columns())


def _compute_digest(path: Path) -> str | None:
    """Return the digest of the file at `path`, or None on an error, which `read_sheet` reports."""
    try:
        with path.open("rb") as file:
            return file_digest(file, xxh3_128).hexdigest()
    except OSError:
        return None


def _check_no_summary_rows(table: Rows, target_names: list[str]) -> None:
    for name in target_names:
        check_no_summary_rows(table, name)


def _check_unique_row_labels(frame: pd.DataFrame) -> None:
    """Raise InputError if an unnamed text index of `frame` repeats, rather than drop it."""
    index = frame.index
    if index.names == [None] and index.inferred_type == "string" and index.has_duplicates:
        raise InputError(
            f"the DataFrame's index repeats {index[index.duplicated()][0]!r}, as a subject's id"
            " would; pass frame.rename_axis('subject') with `group`, `ignore` or `keep` set to"
            " 'subject'"
        )


def as_list(selectors: str | int | list[str | int] | None) -> list[str | int]:
    """Return `selectors`, the value of an option that takes one or several columns, as a list."""
    if selectors is None:
        return []
    return selectors if isinstance(selectors, list) else [selectors]
