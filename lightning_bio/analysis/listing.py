"""Past jobs and their networks as a table, with filters and sorting."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from typing import Self

import pandas as pd

from lightning_bio.errors import InputError, check_range
from lightning_bio.metrics import get_direction, has_direction
from lightning_bio.tracking.database import get_database_path
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import PRUNED_METRIC, Outcome
from lightning_bio.tracking.store import Store

_DESCRIPTION_COLUMNS = ("name", "kind", "outcome", "started", "model", "data")
_CONDITION_PATTERN = re.compile(r"\s*([^<>=!~]+?)\s*(<=|>=|!=|==?|<|>|~)\s*(.*?)\s*")
_ORDER_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_UNLISTED_METRIC_PREFIXES = ("best/", "constant/", "last_value/", "fitness/", "epoch", "step")
_PARENT_TAG = "mlflow.parentRunId"
_JOB_KINDS = ("sweep", "search", "compare")


@dataclass(frozen=True)
class _ListingRow:
    """The cells of one run, in the three groups of columns."""

    description: Mapping[str, object]
    settings: Mapping[str, object]
    scores: Mapping[str, float]

    @property
    def cells(self) -> dict[str, object]:
        return {**self.settings, **self.description, **self.scores}


@dataclass(frozen=True)
class _FilterCondition:
    """A filter such as "val/loss<0.1"."""

    column: str
    operator: str
    operand: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _CONDITION_PATTERN.fullmatch(text)):
            raise InputError(
                f"--where needs a condition such as model=DENN or val/loss<0.1, not {text!r}"
            )
        return cls(*match.groups())

    def compute_mask(self, table: pd.DataFrame) -> pd.Series:
        """Return whether each row of `table` meets the condition."""
        column = _get_column(table, self.column)
        if self.operator == "~":
            fragment = self.operand.casefold()
            return column.map(lambda value: fragment in str(value).casefold()).astype(bool)
        if self.operator not in _ORDER_OPERATORS:
            accepted = (_parse_value(self.operand), self.operand)
            is_equal = column.map(lambda value: value in accepted).astype(bool)
            return column.notna() & ~is_equal if self.operator == "!=" else is_equal
        compare = _ORDER_OPERATORS[self.operator]
        try:
            if self.column == "started":
                return compare(column, pd.Timestamp(self.operand))
            numbers = column.map(lambda value: value if isinstance(value, int | float) else None)
            return compare(numbers.astype(float), float(self.operand))
        except ValueError:
            raise InputError(
                f"{self.column} {self.operator} needs a number or a date, not {self.operand!r}"
            ) from None


def list_runs(
    job: str | None, where: Sequence[str], networks: bool, sort: str | None, limit: int | None
) -> pd.DataFrame:
    """Return a table of stored runs, indexed by run id, with the latest first.

    Args:
        job: The name or run id of a job whose networks to list. By default the jobs are listed.
        where: Conditions such as "val/loss<0.1", which each row must meet.
        networks: List the networks of all jobs.
        sort: The column to sort by.
        limit: The maximum number of rows.

    Returns:
        The table. Its `attrs` name its columns of "settings" and of "scores".
    """
    if limit is not None:
        check_range("limit", limit, 1)
    conditions = list(map(_FilterCondition.parse, where))
    runs = _read_runs(job, networks, None if where or sort else limit)
    rows = {run.id: _build_listing_row(run) for run in reversed(runs)}
    run_ids = list(rows)
    if rows and (conditions or sort):
        table = pd.DataFrame([row.cells for row in rows.values()], run_ids)
        for condition in conditions:
            table = table[condition.compute_mask(table)]
        run_ids = list(_sort_index(table, sort) if sort else table.index)
    return _tabulate_rows({run_id: rows[run_id] for run_id in run_ids[:limit]})


def tabulate_results(results: Sequence[RunResult]) -> pd.DataFrame:
    """Return a table like that of `list_runs` for `results` that are in memory."""
    rows = {}
    for result in results:
        description = {
            "name": result.title,
            "outcome": _format_outcome(result.outcome, result.metrics),
            "model": result.tags.get("model"),
        }
        rows[result.run_id] = _ListingRow(
            description, result.params, _select_scores(result.metrics)
        )
    return _tabulate_rows(rows)


def list_matching_jobs(store: Store, name: str | None) -> list[Run]:
    """Return the sweeps, searches and comparisons with the title or id `name`; by default all."""
    jobs = [run for kind in _JOB_KINDS for run in store.list_runs_with_tag("kind", kind)]
    return [job for job in jobs if name is None or _has_name(job, name)]


def _has_name(job: Run, name: str) -> bool:
    """Return whether `name` is the title, id or id prefix of `job`, or a short form of its title.

    The short forms are "sweep 3", a study's name, and the title without a version suffix.
    """
    if name in (job.id, job.id[:8], job.title):
        return True
    if job.tags["kind"] == "search":
        return name == job.title.removeprefix("search ")
    return name == re.sub(r"^((?:sweep|compare) \d+) .*|@\d+$", r"\1", job.title)


def _read_runs(job: str | None, networks: bool, latest_job_count: int | None) -> list[Run]:
    """Return the runs that `list_runs` shows for `job` and `networks`, the oldest first.

    If jobs are listed, only the last `latest_job_count` are read. No store is created.
    """
    database = get_database_path()
    store = None if database and not database.exists() else Store()
    if job:
        matches = list_matching_jobs(store, job) if store else []
        if not store or not matches:
            raise InputError(f"there is no sweep, search or comparison {job!r}")
        return store.list_children(max(matches, key=lambda run: run.start_time))
    if not store:
        return []
    if not networks:
        return store.list_jobs(latest_job_count)
    runs = store.list_runs()
    parent_ids = {run.tags.get(_PARENT_TAG) for run in runs}
    return [run for run in runs if run.id not in parent_ids]


def _build_listing_row(run: Run) -> _ListingRow:
    """Return the description, the parsed parameters and the scores of `run`."""
    is_nested = _PARENT_TAG in run.tags
    metrics = run.latest_metrics
    description = {
        "name": run.title,
        "kind": run.tags.get("kind", "network" if is_nested else "fit"),
        "outcome": _format_outcome(run.outcome, metrics),
        "started": datetime.fromtimestamp(run.start_time // 1000),
        "model": run.tags.get("model"),
        "data": run.tags.get("data"),
    }
    if is_nested:
        description["job"] = run.tags.get("job")
    settings = {name: _parse_value(text) for name, text in run.params.items()}
    return _ListingRow(description, settings, _select_scores(metrics))


def _format_outcome(outcome: Outcome, metrics: Mapping[str, float]) -> str:
    """Return the name of `outcome`, or "pruned" if `metrics` show that the run was pruned.

    An earlier release stored a pruned trial as finished, with `PRUNED_METRIC`.
    """
    is_pruned = outcome is Outcome.FINISHED and PRUNED_METRIC in metrics
    return (Outcome.PRUNED if is_pruned else outcome).value


def _select_scores(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the `metrics` to list. A search's are those of its winner."""
    scores = {name.removeprefix("winner/"): value for name, value in metrics.items()}
    names = (name for name in sorted(scores) if not name.startswith(_UNLISTED_METRIC_PREFIXES))
    return {name: scores[name] for name in names}


def _tabulate_rows(rows: Mapping[str, _ListingRow]) -> pd.DataFrame:
    """Tabulate `rows` by run id, with a column only for those settings whose values differ."""
    values_by_option: dict[str, set[str]] = {}
    for row in rows.values():
        for option, value in row.settings.items():
            values_by_option.setdefault(option, set()).add(repr(value))
    options = [
        option
        for option, values in values_by_option.items()
        if len(values) > 1 and option not in _DESCRIPTION_COLUMNS
    ]
    descriptions = dict.fromkeys(name for row in rows.values() for name in row.description)
    scores = dict.fromkeys(name for row in rows.values() for name in row.scores)
    records = [row.cells for row in rows.values()]
    index = pd.Index(list(rows), name="run_id")
    table = pd.DataFrame(records, index, columns=[*descriptions, *options, *scores])
    table.attrs = {"settings": options, "scores": list(scores)}
    return table


def _sort_index(table: pd.DataFrame, name: str) -> pd.Index:
    """Sort by the column `name`: a metric has its best value first, and any other its lowest."""
    keys = _get_column(table, name)
    if keys.dtype == object:
        keys = keys.map(str, na_action="ignore")
    is_descending = has_direction(name) and get_direction(name) == "maximize"
    return keys.sort_values(ascending=not is_descending, kind="stable").index


def _get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` of `table`, or raise an `InputError` that suggests similar names."""
    if name in table:
        return table[name]
    message = f"no run has {name}"
    if similar_names := get_close_matches(name, list(table), cutoff=0.4):
        message += f"; similar columns are {', '.join(similar_names)}"
    raise InputError(message)


def _parse_value(text: str) -> object:
    """Return `text` parsed as JSON, or unchanged if it is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text
