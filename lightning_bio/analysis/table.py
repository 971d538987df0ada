"""The results table, with a row for each run, and the pairing of its rows by test set.

A comparison stores its table as a `ResultsTable`. That of a sweep or a search is built from the
job's runs, as a `StoredJob`.
"""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightning_bio.analysis.statistics import Flaw, VerdictBlocker
from lightning_bio.errors import InputError
from lightning_bio.metrics import Direction, Evidence, get_direction
from lightning_bio.plain_config import Config, Overrides, list_varied_options
from lightning_bio.tracking.results import (
    CLASS_WEIGHTS_TAG,
    IMPROVING_TAG,
    MEMBER_TAG,
    SAMPLES_TAG_PREFIX,
    SPANS_VERSIONS_TAG,
    RunResult,
)
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import CONFIG_FILE, History, Outcome, is_test_metric
from lightning_bio.tracking.store import Store

CONSTANT_PREDICTION = "constant prediction"
LAST_VALUE_PREDICTION = "last value"
CONDITION_LABELS = {"noise": "input noise", "train_size": "training samples", "weights": "weights"}
"""The conditions that a comparison can vary, with the label of each one's axis."""
REPEAT_OPTIONS = ("seed_everything", "data.fold")
"""The options that distinguish the runs of one setting."""

# A validation loss above this multiple of a constant prediction's has exploded.
_EXPLOSION_FACTOR = 100
_JSON_FORMAT_VERSION = 1
_DEFAULT_METRICS = ("val/accuracy", "val/rmse", "val/loss", "train/loss")


@dataclass(frozen=True)
class ResultRow:
    """The result of one model on one split.

    Attributes:
        data: The name of the data set.
        model: The name of a comparison's model, or of a sweep's setting.
        repeat: A comparison's repeat, or a sweep's seed.
        fold: The index of the fold, if the data has folds.
        test_set_id: Equal for rows that were scored on the same samples; "" if that is unknown.
        metrics: The final metrics, by their logged names.
        settings: Options by name: those that tuning selected, or else all of the run's.
        outcome: How the run ended.
        flaw: The reason why the row's scores are unreliable, or None.
        run_id: The MLflow run, if there is one.
        is_trivial: Whether the row is a prediction that needs no model.
    """

    data: str
    model: str
    repeat: int | None
    fold: int | None
    test_set_id: int | str
    metrics: Mapping[str, float] = field(default_factory=dict)
    settings: Overrides = field(default_factory=dict)
    outcome: Outcome = Outcome.FINISHED
    flaw: Flaw | None = None
    run_id: str = ""
    is_trivial: bool = False

    @property
    def split(self) -> tuple[int | None, int | None]:
        """The repeat and the fold that identify this row's data split."""
        return self.repeat, self.fold

    def get_score(self, metric: str) -> float:
        """Return `metric`, or NaN if the run lacks it or did not train to its end."""
        if self.outcome is not Outcome.FINISHED:
            return math.nan
        return self.metrics.get(metric, math.nan)


def build_row(
    result: RunResult,
    *,
    data: str,
    model: str,
    repeat: int | None,
    fold: int | None,
    test_set_id: int | str,
    settings: Overrides,
) -> ResultRow:
    """Return the row of the run `result`, with its flaw if it has one."""
    return ResultRow(
        data,
        model,
        repeat,
        fold,
        test_set_id,
        metrics=result.metrics,
        settings=settings,
        outcome=Outcome.PRUNED if result.is_pruned else result.outcome,
        flaw=_find_flaw(result),
        run_id=result.run_id,
    )


def _find_flaw(result: RunResult) -> Flaw | None:
    if result.outcome is not Outcome.FINISHED:
        return Flaw.NOT_FINISHED
    constant_loss = result.metrics.get("constant/val/loss", math.inf)
    if result.metrics.get("val/loss", 0) > _EXPLOSION_FACTOR * constant_loss > 0:
        return Flaw.EXPLODED
    return Flaw.STILL_IMPROVING if result.tags.get(IMPROVING_TAG) else None


@dataclass(frozen=True)
class CurveLevel:
    """One point of a curve: the data set `data`, with `condition` set to `value`.

    `condition` is a key of `CONDITION_LABELS`.
    """

    data: str
    condition: str
    value: float

    @property
    def curve_name(self) -> str:
        return f"{self.data}, averaged over {CONDITION_LABELS[self.condition]}"

    @property
    def name(self) -> str:
        return f"{self.data}, {self.condition}={self.value:g}"


@dataclass(frozen=True)
class DataSetInfo:
    """The metadata of one data set in a comparison's results.

    Attributes:
        name: The `data` of its rows.
        metric: The logged name of the metric that decides, such as "test/accuracy".
        direction: Whether a higher or a lower `metric` is better.
        evidence: The independent units among its samples.
        fold_count: The test folds of one repeat.
        is_series: Whether it is a time series, whose folds are the same in every repeat.
        source: A digest of its file and target. Data sets with the same digest count once.
        level: Its point on a curve, if the comparison varies a condition.
        controls: For each biological model that has one, the name of its control.
        untuned_models: The models that had one trial, where the others had several.
        weight_counts: The number of weights of each network, by name.
    """

    name: str
    metric: str
    direction: Direction
    evidence: Evidence
    fold_count: int
    is_series: bool = False
    source: str = ""
    level: CurveLevel | None = None
    controls: Mapping[str, str] = field(default_factory=dict)
    untuned_models: Sequence[str] = ()
    weight_counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ResultsTable:
    """A comparison's `rows`. On each of the `data_sets`, the first model is the baseline.

    `margin` is the largest negligible difference; by default it depends on the metric.
    """

    data_sets: Sequence[DataSetInfo]
    rows: Sequence[ResultRow]
    margin: float | None = None

    def to_json(self) -> str:
        """Serialize the table. An undefined metric is null, since JSON has no NaN."""
        rows = []
        for row in self.rows:
            metrics = {
                name: value if math.isfinite(value) else None for name, value in row.metrics.items()
            }
            rows.append({**vars(row), "metrics": metrics})
        data_sets = [asdict(data_set) for data_set in self.data_sets]
        return json.dumps(
            {
                "format": _JSON_FORMAT_VERSION,
                "margin": self.margin,
                "data_sets": data_sets,
                "rows": rows,
            }
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse `text`, which `to_json` returned."""
        stored = json.loads(text)
        for fields in stored["data_sets"]:
            fields["evidence"] = Evidence(**fields["evidence"])
            if fields["level"]:
                fields["level"] = CurveLevel(**fields["level"])
        for fields in stored["rows"]:
            fields["outcome"] = Outcome(fields["outcome"])
            if fields["flaw"]:
                fields["flaw"] = Flaw(fields["flaw"])
            fields["metrics"] = {
                name: math.nan if value is None else value
                for name, value in fields["metrics"].items()
            }
        data_sets = [DataSetInfo(**fields) for fields in stored["data_sets"]]
        return cls(data_sets, [ResultRow(**fields) for fields in stored["rows"]], stored["margin"])


@dataclass(eq=False)
class ModelScores:
    """The result `rows` of the model or setting `name`, whose score is `metric`."""

    name: str
    metric: str
    rows: list[ResultRow]

    @cached_property
    def scored_rows(self) -> list[ResultRow]:
        """The rows that have a finite score."""
        return [row for row in self.rows if math.isfinite(row.get_score(self.metric))]

    @property
    def is_complete(self) -> bool:
        return len(self.scored_rows) == len(self.rows)

    def has_flaw(self, flaw: Flaw) -> bool:
        return any(row.flaw is flaw for row in self.rows)

    def average_by_test_set(self) -> NDArray[np.float64]:
        """Return one mean for each distinct test set; NaN where any of its rows has no score."""
        scores = [(row.test_set_id, row.get_score(self.metric)) for row in self.rows]
        return np.array(list(_average_by_key(scores).values()))

    def subtract(self, reference: "ModelScores", *, skip_undefined: bool) -> dict[Hashable, float]:
        """Return the mean difference from `reference` on each test set, pairing rows by split.

        Runs that were scored on the same samples are not independent, so they are averaged.
        With `skip_undefined`, a split on which either side has no score is left out.
        """
        rows = self.scored_rows if skip_undefined else self.rows
        reference_rows = reference.scored_rows if skip_undefined else reference.rows
        reference_scores = {
            (row.data, row.split): row.get_score(self.metric) for row in reference_rows
        }
        differences = [
            (row.test_set_id, row.get_score(self.metric) - reference_scores[row.data, row.split])
            for row in rows
            if (row.data, row.split) in reference_scores
        ]
        return _average_by_key(differences)

    def find_blocker(self, *, allow_undefined: bool = False) -> VerdictBlocker | None:
        """Return the most serious reason why these rows cannot support a verdict, if any.

        With `allow_undefined`, a finished run may have a score of NaN.
        """
        if self.has_flaw(Flaw.NOT_FINISHED):
            outcomes = sorted({row.outcome for row in self.rows} - {Outcome.FINISHED})
            detail = " or ".join(outcomes or [Outcome.DIVERGED, Outcome.FAILED])
            return VerdictBlocker(Flaw.NOT_FINISHED, self.name, detail)
        if self.has_flaw(Flaw.NO_SELECTION_METRIC):
            return VerdictBlocker(Flaw.NO_SELECTION_METRIC, self.name)
        if any(self.metric not in row.metrics for row in self.rows):
            return VerdictBlocker(Flaw.MISSING_METRIC, self.name, self.metric)
        if not (allow_undefined or self.is_complete):
            return VerdictBlocker(Flaw.UNDEFINED_METRIC, self.name, self.metric)
        if self.has_flaw(Flaw.EXPLODED):
            return VerdictBlocker(Flaw.EXPLODED, self.name)
        improving_fractions = _average_by_key(
            [(row.data, row.flaw is Flaw.STILL_IMPROVING) for row in self.scored_rows]
        )
        if any(fraction > 0.5 for fraction in improving_fractions.values()):
            return VerdictBlocker(Flaw.STILL_IMPROVING, self.name)
        return None


def compute_mean_and_deviation(
    scores: Sequence[float] | NDArray[np.float64],
) -> tuple[float, float]:
    """Return the mean and the sample standard deviation of `scores`; NaN if there are too few."""
    mean = float(np.mean(scores)) if len(scores) else math.nan
    deviation = float(np.std(scores, ddof=1)) if len(scores) > 1 else math.nan
    return mean, deviation


def _average_by_key(items: Sequence[tuple[Hashable, float]]) -> dict[Hashable, float]:
    """Return the mean value for each distinct key among the (key, value) `items`."""
    groups: dict[Hashable, list[float]] = {}
    for key, value in items:
        groups.setdefault(key, []).append(value)
    return {key: sum(values) / len(values) for key, values in groups.items()}


@dataclass(frozen=True)
class StoredJob:
    """The results of a sweep or a search, with the metric to report.

    Attributes:
        parent: The job's own run.
        config: The job's config.
        metric: The logged name of the metric to report.
        direction: Whether a higher or a lower `metric` is better.
        rows: A row for each of a sweep's runs, or for each of a search's trials.
        results: The run of each row, by id.
        histories: The metrics by step of those runs that are still in memory, by id.
    """

    parent: Run
    config: Config
    metric: str
    direction: Direction
    rows: Sequence[ResultRow]
    results: Mapping[str, RunResult]
    histories: Mapping[str, History]

    @cached_property
    def scored_rows(self) -> list[ResultRow]:
        return [row for row in self.rows if math.isfinite(row.get_score(self.metric))]

    @cached_property
    def varied_options(self) -> list[str]:
        """The options that the job varies, other than the seed and the fold."""
        return [name for name in list_varied_options(self.config) if name not in REPEAT_OPTIONS]

    @cached_property
    def curve_metrics(self) -> list[str]:
        """The metrics to plot by epoch: the counterpart of `metric`, and the training loss."""
        metric = self.metric.removeprefix("best/").removeprefix("mean/").replace("test/", "val/")
        first_row = self.scored_rows[0]
        if "val/loss" in first_row.metrics and len(self.read_curve(first_row, metric)) < 2:
            metric = "val/loss"
        names = [
            name for name in dict.fromkeys((metric, "train/loss")) if name in first_row.metrics
        ]
        return names or [self.metric]

    @cached_property
    def _store(self) -> Store:
        return Store()

    def get_tags(self, row: ResultRow) -> Mapping[str, str]:
        return self.results[row.run_id].tags

    def read_history(self, run_id: str, metric: str) -> dict[int, float]:
        """Return `metric` by step, from memory if the run is there and otherwise from the store."""
        if run_id in self.histories:
            return self.histories[run_id].get(metric, {})
        return self._store.read_history(run_id, metric)

    def read_curve(self, row: ResultRow, metric: str) -> dict[int, float]:
        """Return `metric` by epoch for the run of `row`."""
        result = self.results[row.run_id]
        if "epoch" in result.metrics:  # a user's model may log by training step
            return result.read_epoch_curves(self, [metric]).get(metric, {})
        return result.drop_repeated_best(self.read_history(row.run_id, metric))


def read_member_results(store: Store, parent: Run) -> list[RunResult]:
    """Read the results of the members of the job `parent`. A retrained member counts once.

    Raises:
        InputError: If the job is a search, and its winner's run was deleted.
    """
    children = [
        run
        for run in store.list_children(parent)
        if MEMBER_TAG in run.tags and run.has_file(CONFIG_FILE)
    ]
    latest_runs = {
        (run.tags.get("trial", run.title), run.tags.get("repeat")): run for run in children
    }
    if len({run.tags[MEMBER_TAG] for run in children}) > len(latest_runs):
        # An earlier release stored several versions of a member under one job.
        parent.tags.setdefault(SPANS_VERSIONS_TAG, "files or classes that the grid names")
    if parent.tags.get("winner") not in (None, *(run.id for run in latest_runs.values())):
        raise InputError("the winner's run was deleted; run the search again to restore it")
    return [RunResult.from_run(run) for run in latest_runs.values()]


def build_stored_job(
    parent: Run,
    config: Config,
    results: Sequence[RunResult],
    *,
    metric: str | None = None,
    direction: Direction | None = None,
    histories: Mapping[str, History] | None = None,
) -> StoredJob:
    """Tabulate `results` by `metric`, which defaults to the one that a search would select on.

    Raises:
        InputError: If not all finished runs have `metric`, or its direction is unknown.
    """
    # A trial of several seeds or folds has their means in its first run.
    results = [result for result in results if result.tags.get("repeat", "0") == "0"]
    results.sort(key=lambda result: int(result.tags.get("place", 0)))
    if any("repeat" in result.tags for result in results):
        search = config["search"]
        config = {**config, "search": {**search, "metric": f"mean/{search['metric']}"}}
        if metric and metric.startswith("val/"):
            metric = f"mean/{metric}"
    search = config.get("search", {})
    metric = _select_metric(parent, results, metric or search.get("metric"), bool(search))
    if metric == search.get("metric"):
        direction = direction or search["direction"]
    job = StoredJob(
        parent,
        config,
        metric,
        direction or get_direction(metric, "--direction"),
        rows=[_build_member_row(result, metric) for result in results],
        results={result.run_id: result for result in results},
        histories=histories or {},
    )
    if not job.scored_rows:
        raise InputError(f"{metric} is not defined for any run of {parent.title}")
    return job


def get_stage(metric: str) -> str:
    """Return the stage on whose samples `metric` is measured."""
    if is_test_metric(metric):
        return "test"
    return "train" if "train" in metric else "val"


def _select_metric(
    parent: Run, results: Sequence[RunResult], metric: str | None, is_search: bool
) -> str:
    """Return `metric`, or the default if it is None, after checking that all `results` have it."""
    finished = [result for result in results if result.outcome is Outcome.FINISHED]
    logged_metrics = dict.fromkeys(name for result in finished for name in result.metrics)
    if metric is None and finished:
        metric = _find_default_metric(finished)
    if metric is None or metric not in logged_metrics:
        raise InputError(
            f"no finished run of {parent.title} has {metric or 'a default metric'};"
            f" choose --metric among those that they have: {', '.join(logged_metrics) or 'none'}"
        )
    run_count = sum(metric in result.metrics for result in finished)
    message = f"only {run_count} of {len(finished)} networks have {metric}"
    if is_search and is_test_metric(metric):
        raise InputError(f"{message}; a search tests only its winner")
    if run_count < len(finished):
        if is_test_metric(metric):
            message += "; --sweep.test=true starts a sweep that tests all"
        raise InputError(message)
    return metric


def _find_default_metric(results: Sequence[RunResult]) -> str | None:
    """Return the first default metric that all `results` have, if there is one."""
    candidates = list(_DEFAULT_METRICS)
    if any(result.tags.get(CLASS_WEIGHTS_TAG) for result in results):
        candidates.insert(0, "val/balanced_accuracy")
    for name in candidates:
        if all(name in result.metrics for result in results):
            return name
    return None


def _build_member_row(result: RunResult, metric: str) -> ResultRow:
    """Return the row of `result`, whose test set is that on which `metric` is measured.

    Settings are paired if they share `test_set_id`, so the row needs no name for its data.
    """
    params = result.params
    return build_row(
        result,
        data="",
        model=result.setting or "all seeds",
        repeat=params.get("seed_everything"),
        fold=params.get("data.fold"),
        test_set_id=result.tags.get(SAMPLES_TAG_PREFIX + get_stage(metric), ""),
        settings=params,
    )
