"""Tuning and scoring scikit-learn estimators on the same splits as the networks."""

import inspect
import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import seed_everything
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from torch import Tensor

from lightning_bio.config.builders import build_data
from lightning_bio.config.resolving import resolve_config
from lightning_bio.data import SupervisedData, Table
from lightning_bio.data.forecasting import Forecasting
from lightning_bio.data.splitting import subsample_rows
from lightning_bio.data.targets import convert_labels
from lightning_bio.errors import InputError, summarize_error
from lightning_bio.jobs.compare.candidates import (
    ESTIMATOR_PREFIX,
    Candidate,
    ClassSpec,
    InputFormat,
    TrialOverrides,
)
from lightning_bio.jobs.compare.tuning import (
    LEARNING_RATE_FACTOR,
    add_trials,
    build_log_range,
    get_choices,
)
from lightning_bio.models.mlp import DEFAULT_LR
from lightning_bio.plain_config import Config
from lightning_bio.train.tasks import Classification, create_task

_MIN_PROBABILITY = 1e-7
_PROBE_ROW_COUNT = 200
# Two sizes, since the time grows as n log n for a forest and as n² for a kernel machine.
_TIMING_ROW_COUNTS = (1000, 4000)
_MIN_TIME_EXPONENT = 1.15
_MAX_TIME_EXPONENT = 2.0
_RANKING_METRICS = ("loss", "auc")
# A scikit-learn estimator tunes the first of these that it has. Each has the middle of its range,
# or None for the estimator's default, and the factor between the middle and either end.
_ESTIMATOR_RANGES: dict[str, tuple[float | None, float]] = {
    "learning_rate_init": (DEFAULT_LR, LEARNING_RATE_FACTOR),
    "learning_rate": (None, LEARNING_RATE_FACTOR),
    "min_samples_leaf": (3, 3),
    "n_neighbors": (9, 3),
    "alpha": (None, 10),
    "C": (None, 10),
}

type _Features = NDArray[np.float32] | pd.DataFrame


@dataclass(frozen=True)
class TuningResult:
    """An estimator's trials on one split.

    Attributes:
        selected_index: The index of the trial with the best validation score.
        metrics: That trial's scores, under `val/` and `test/`.
        validation_metrics: For each trial, its scores under `val/`, or None if it raised.
    """

    selected_index: int
    metrics: dict[str, float]
    validation_metrics: list[dict[str, float] | None]


def add_estimator_trials(
    candidate: Candidate, config: Config, space: Mapping[str, object], trial_count: int
) -> Candidate:
    """Return the estimator `candidate` with up to `trial_count` distinct trials."""
    estimator = _build_estimator(candidate.spec)
    options = _match_estimator_options(estimator, space)
    default_trials = _build_default_trials(estimator, set(options.values()), trial_count)
    return add_trials(candidate, config, space, options, default_trials)


def inspect_estimator(candidate: Candidate, data: SupervisedData) -> Candidate:
    """Return `candidate` with its `input_format` for `data`, and its `has_own_loss`."""
    estimator = _build_estimator(candidate.spec)
    lacks_probabilities = is_classifier(estimator) and not hasattr(estimator, "predict_proba")
    input_format = candidate.input_format or _select_input_format(candidate, data)
    return replace(candidate, input_format=input_format, has_own_loss=lacks_probabilities)


def estimate_fit_seconds(candidate: Candidate, data: SupervisedData) -> float:
    """Extrapolate the duration of one fit on `data`; 0 if it has too few rows to matter."""
    small_count, large_count = _TIMING_ROW_COUNTS
    row_count = len(data.samples["train"])
    if row_count < 2 * large_count:
        return 0
    assert candidate.input_format
    small_seconds = _fit_on_subset(candidate, data, candidate.input_format, small_count)
    large_seconds = _fit_on_subset(candidate, data, candidate.input_format, large_count)
    exponent = math.log(large_seconds / small_seconds, large_count / small_count)
    exponent = min(max(exponent, _MIN_TIME_EXPONENT), _MAX_TIME_EXPONENT)
    return large_seconds * (row_count / large_count) ** exponent


def tune_estimator(candidate: Candidate, config: Config, metric: str) -> TuningResult:
    """Fit each trial of `candidate` on the split of `config`, and test the best one.

    Trials are ranked by validation loss, or by `metric` if the estimator has no loss. A trial that
    raises or has no finite score is skipped, like a network that diverges. If all trials raise,
    so does this function.
    """
    assert candidate.input_format
    best_cost = math.inf
    best: tuple[int, _EstimatorTrial] | None = None
    validation_metrics: list[dict[str, float] | None] = []
    errors = []
    inputs = None
    for index, trial in enumerate(candidate.trials):
        parameters, data_overrides = split_trial(trial)
        data = build_data(resolve_config(config, data_overrides) if data_overrides else config)
        assert isinstance(data, SupervisedData)
        if inputs is None or inputs.data is not data:
            inputs = _EstimatorInputs(data, candidate.input_format)
        try:
            fitted = _EstimatorTrial(_build_estimator(candidate.spec, **parameters), inputs)
            fitted.fit(config["seed_everything"])
            scores = fitted.compute_scores("val")
        except Exception as error:
            errors.append(error)
            validation_metrics.append(None)
            continue
        validation_metrics.append({f"val/{name}": value for name, value in scores.items()})
        criterion = "loss" if "loss" in scores else metric
        cost = scores[criterion]
        if fitted.task.directions[criterion] == "maximize":
            cost = -cost
        if best is None or cost < best_cost:
            best = (index, fitted)
            best_cost = math.inf if math.isnan(cost) else cost
    if best is None:
        raise errors[0]
    index, fitted = best
    test_metrics = {f"test/{name}": value for name, value in fitted.compute_scores("test").items()}
    return TuningResult(index, (validation_metrics[index] or {}) | test_metrics, validation_metrics)


def split_trial(trial: TrialOverrides) -> tuple[TrialOverrides, TrialOverrides]:
    """Return the estimator's parameters in `trial`, and its overrides of the data."""
    parameters = {}
    data_overrides = {}
    for name, value in trial.items():
        if name.startswith(ESTIMATOR_PREFIX):
            parameters[name.removeprefix(ESTIMATOR_PREFIX)] = value
        else:
            data_overrides[name] = value
    return parameters, data_overrides


def _build_estimator(spec: ClassSpec, **parameters: object) -> BaseEstimator:
    """Return a new, unfitted estimator of `spec`, with `parameters` set."""
    try:
        return resolve_name(spec["class_path"])(**spec["init_args"]).set_params(**parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"compare.models: {error}") from error


def _match_estimator_options(
    estimator: BaseEstimator, space: Mapping[str, object]
) -> dict[str, str]:
    """Map each name in `space` that applies to `estimator` to the option that it sets."""
    final_step, step_prefix = _get_final_step(estimator)
    options = {}
    for name in space:
        if name.startswith("data."):
            options[name] = name
        if not name.startswith(ESTIMATOR_PREFIX):
            continue
        if get_choices(space[name]) is None:
            raise InputError(f"compare.space needs a list of choices for {name}")
        parameter = name.removeprefix(ESTIMATOR_PREFIX)
        if "__" in parameter and parameter in estimator.get_params():
            options[name] = name
        elif _has_default_value(final_step, parameter):
            options[name] = ESTIMATOR_PREFIX + step_prefix + parameter
    return options


def _get_final_step(estimator: BaseEstimator) -> tuple[BaseEstimator, str]:
    """Return the last step of `estimator`, through any pipelines, and its parameters' prefix."""
    prefix = ""
    while isinstance(estimator, Pipeline):
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return estimator, prefix


def _has_default_value(estimator: BaseEstimator, parameter: str) -> bool:
    """Return whether `estimator` has `parameter`, and the user has not set it."""
    values = estimator.get_params(deep=False)
    if parameter not in values:
        return False
    declared = inspect.signature(type(estimator)).parameters.get(parameter)
    default = declared.default if declared else None  # XGBoost passes most on as keywords
    return repr(values[parameter]) == repr(default)


def _build_default_trials(
    estimator: BaseEstimator, space_options: set[str], trial_count: int
) -> list[TrialOverrides]:
    """Return `trial_count` trials that vary the main hyperparameter of `estimator`.

    They are empty if it has none, or if the user has set it or named it in `space_options`.
    """
    untuned: list[TrialOverrides] = [{} for _ in range(trial_count)]
    final_step, step_prefix = _get_final_step(estimator)
    prefix = ESTIMATOR_PREFIX + step_prefix
    values = final_step.get_params(deep=False)
    module_name = type(final_step).__module__
    if module_name == "lightning_bio.estimators":
        network_name = getattr(final_step.model, "__name__", final_step.model)
        if values["lr"] is None and network_name in ("DNM", "SingleBranch"):
            return untuned
        rates = build_log_range(values["lr"] or DEFAULT_LR, LEARNING_RATE_FACTOR, trial_count)
        return [{prefix + "lr": rate} for rate in rates]
    # Another library may mean something else by these names.
    if trial_count == 1 or not module_name.startswith("sklearn."):
        return untuned
    numeric = (name for name in _ESTIMATOR_RANGES if isinstance(values.get(name), int | float))
    parameter = next(numeric, None)
    if parameter is None:
        return untuned
    equivalent_names = {"alpha", "C"} if parameter == "alpha" else {parameter}  # C is 1 / alpha
    for name in equivalent_names & values.keys():
        if prefix + name in space_options or not _has_default_value(final_step, name):
            return untuned
    middle, factor = _ESTIMATOR_RANGES[parameter]
    candidates = build_log_range(middle or values[parameter], factor, trial_count)
    if isinstance(middle, int):
        return [{prefix + parameter: round(value)} for value in candidates]
    return [{prefix + parameter: value} for value in candidates]


def _select_input_format(candidate: Candidate, data: SupervisedData) -> InputFormat:
    """Return the first input format in which `candidate` can be fitted on `data`.

    Raises:
        InputError: If the estimator does not suit `data`, or accepts no format.
    """
    estimator = _build_estimator(candidate.spec)
    kind = data.target_summary["kind"]
    if data.input_kind != "values":
        raise InputError(
            f"{candidate.name} needs numeric inputs, but the data are {data.input_kind}"
        )
    if is_classifier(estimator) != (kind == "classification"):
        raise InputError(f"compare.models: {candidate.name} does not support {kind}")
    if any(isinstance(component, FrozenEstimator) for component in _list_components(estimator)):
        raise InputError(
            f"{candidate.name} has a FrozenEstimator, which may have been fitted on the test folds;"
            " pass the estimator that it wraps"
        )
    formats = _list_input_formats(estimator, data)
    errors: list[Exception] = []
    # An estimator may need more rows than the probe has, as for its neighbours or inner folds.
    for row_count in (_PROBE_ROW_COUNT, len(data.samples["train"])):
        errors.clear()
        for input_format in formats:
            try:
                _fit_on_subset(candidate, data, input_format, row_count)
            except Exception as error:
                errors.append(error)
            else:
                return input_format
    cause = summarize_error(errors[0])
    raise InputError(f"{candidate.name} cannot be fitted on these data: {cause}") from errors[0]


def _list_input_formats(estimator: BaseEstimator, data: SupervisedData) -> list[InputFormat]:
    """Return the formats that `estimator` may get, in order of preference."""
    parameters = estimator.get_params()
    has_pipeline = any(
        isinstance(component, Pipeline) for component in (estimator, *parameters.values())
    )
    # Outside a pipeline, a scikit-learn estimator has no preprocessing, so it gets the networks'.
    if type(estimator).__module__.startswith("sklearn.") and not has_pipeline:
        formats = [InputFormat.ENCODED, InputFormat.ORIGINAL, InputFormat.ENCODED_FRAME]
    else:
        formats = [InputFormat.ORIGINAL, InputFormat.ENCODED, InputFormat.ENCODED_FRAME]
    if data.input_noise:  # it is added to the encoded inputs
        formats.remove(InputFormat.ORIGINAL)
    if not _is_table(data):
        formats.remove(InputFormat.ENCODED_FRAME)
    # XGBoost takes only class indices. The keys of a dict, such as `class_weight`, mean labels.
    if not any(isinstance(value, dict) for value in parameters.values()):
        formats.append(InputFormat.ENCODED_LABELS)
    return formats


def _is_table(data: SupervisedData) -> bool:
    """Return whether each sample of `data` is one row of a table."""
    return isinstance(data, Table) and not isinstance(data, Forecasting)


def _fit_on_subset(
    candidate: Candidate, data: SupervisedData, input_format: InputFormat, row_count: int
) -> float:
    """Fit on about `row_count` stratified training rows, and return the seconds that it took."""
    train = data.samples["train"]
    indices = subsample_rows(train.y[train.rows], max(row_count, data.num_classes), seed=0).numpy()
    inputs = _EstimatorInputs(data, input_format)
    features = inputs.get_features("train")
    targets = inputs.get_targets("train")
    if isinstance(features, pd.DataFrame):
        # Other folds train on the other stages' rows, so include a missing value of each column.
        stages = ("train", "val", "test")
        features = pd.concat([inputs.get_features(stage) for stage in stages])
        targets = np.concatenate([inputs.get_targets(stage) for stage in stages])
        is_missing = features.isna().to_numpy()
        indices = np.union1d(indices, is_missing.argmax(0)[is_missing.any(0)])
        features = features.iloc[indices].reset_index(drop=True)
    else:
        features = features[indices]
    estimator = _build_estimator(candidate.spec)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(features, targets[indices])
    return time.perf_counter() - start


def _list_components(estimator: BaseEstimator) -> list[object]:
    """Return `estimator` and the values of its parameters, which include nested estimators."""
    return [estimator, *estimator.get_params().values()]


class _EstimatorInputs:
    """The features and targets of `data`, which has `test_folds`, in one `input_format`."""

    def __init__(self, data: SupervisedData, input_format: InputFormat) -> None:
        self.data = data
        self._input_format = input_format
        self._features: dict[str, _Features] = {}

    def get_features(self, stage: str) -> _Features:
        """Return the (samples, features) matrix or DataFrame of `stage`."""
        if stage not in self._features:
            self._features[stage] = self._build_features(stage)
        return self._features[stage].copy()  # an estimator may modify it

    def get_targets(self, stage: str) -> NDArray[np.generic]:
        """Return the labels or numeric targets of `stage`, shaped as scikit-learn expects."""
        samples = self.data.samples[stage]
        targets = samples.y[samples.rows]
        if targets.is_floating_point():
            return targets.squeeze(1).double().numpy()
        return self.get_class_labels()[targets.numpy()]

    def get_class_labels(self) -> NDArray[np.generic]:
        """Return the label of each class index."""
        names = self.data.class_names or []
        if self._input_format is InputFormat.ENCODED_LABELS:
            return np.arange(len(names))
        labels = np.array(convert_labels(names, self.data.label_type))
        if labels.dtype.kind == "f" and (labels % 1).any():  # scikit-learn would infer regression
            return np.array(names)
        return labels

    def _build_features(self, stage: str) -> _Features:
        """Return the inputs of `stage` as the matrix or DataFrame that the estimator takes."""
        data = self.data
        samples = data.samples[stage]
        inputs = samples.x
        if self._input_format is InputFormat.ORIGINAL:
            if isinstance(data, Table) and _is_table(data):
                return data.get_feature_frame(stage)
            if data.scaler.kind != "none":
                inputs = data.encode(data.splits.train_x)
        matrix = inputs.index_select(0, samples.rows).flatten(1).numpy()
        if isinstance(data, Table) and self._input_format is InputFormat.ENCODED_FRAME:
            return pd.DataFrame(matrix, columns=data.feature_names)
        return matrix


class _EstimatorTrial:
    """One trial of an estimator on one split."""

    def __init__(self, estimator: BaseEstimator, inputs: _EstimatorInputs) -> None:
        self.estimator = estimator
        self.inputs = inputs
        self.data = inputs.data
        self.task = create_task(self.data.target_summary)
        self.class_weights = self._get_class_weights()

    def fit(self, seed: int) -> None:
        """Fit on the training rows, with `seed` for every step that has none."""
        parameters = self.estimator.get_params()
        changes: dict[str, object] = dict.fromkeys(
            _find_unset_parameters(parameters, "random_state"), seed
        )
        # Probabilities are weighted in `compute_scores`, which is not possible for margins.
        if self.class_weights and not hasattr(self.estimator, "predict_proba"):
            labels = self.inputs.get_class_labels().tolist()
            weights = dict(zip(labels, self.class_weights, strict=True))
            changes |= dict.fromkeys(_find_unset_parameters(parameters, "class_weight"), weights)
        self.estimator.set_params(**changes)
        seed_everything(seed, verbose=False)  # for components such as a KFold
        features = self.inputs.get_features("train")
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.estimator.fit(features, self.inputs.get_targets("train"))

    def compute_scores(self, stage: str) -> dict[str, float]:
        """Return the task's metrics on `stage`; no loss if a classifier has no probabilities."""
        features = self.inputs.get_features(stage)
        samples = self.data.samples[stage]
        targets = samples.y[samples.rows]
        if not isinstance(self.task, Classification):
            predictions = np.asarray(self.estimator.predict(features), float)
            return self.task.compute_all_metrics(
                torch.tensor(predictions.reshape(len(targets), -1).T), targets
            )
        has_probabilities = hasattr(self.estimator, "predict_proba")
        if has_probabilities:
            probabilities = np.asarray(self.estimator.predict_proba(features))
            outputs = self._order_by_class(np.log(probabilities.clip(_MIN_PROBABILITY)))
            ranking_scores = self.task.compute_all_metrics(
                self.task.convert_log_probabilities(outputs), targets
            )
            if self.class_weights:
                return ranking_scores
        # The estimator's own decision may differ from its most probable class.
        unweighted_task = create_task({**self.data.target_summary, "weights": None})
        labels = np.ravel(self.estimator.predict(features))
        decisions = self._order_by_class(labels[:, None] == self.estimator.classes_)
        scores = unweighted_task.compute_all_metrics(decisions, targets)
        if has_probabilities:
            return scores | {
                name: value for name, value in ranking_scores.items() if name in _RANKING_METRICS
            }
        del scores["loss"]
        if "auc" in scores and hasattr(self.estimator, "decision_function"):
            margins = self.estimator.decision_function(features)
            if margins.ndim == 1:
                margins = np.stack([np.zeros_like(margins), margins], 1)
            scores["auc"] = unweighted_task.compute_all_metrics(
                self._order_by_class(margins), targets
            )["auc"]
        return scores

    def _get_class_weights(self) -> list[float] | None:
        """Return the data's class weights, unless the estimator sets its own decision rule."""
        thresholds = FixedThresholdClassifier | TunedThresholdClassifierCV
        if any(isinstance(component, thresholds) for component in _list_components(self.estimator)):
            return None
        for name, value in self.estimator.get_params().items():
            if name.rpartition("__")[2] == "class_weight" and value is not None:
                return None
        return self.data.target_summary.get("weights")

    def _order_by_class(self, values: NDArray[np.floating | np.bool_]) -> Tensor:
        """Convert `values` from (samples, the estimator's classes) to (all classes, samples).

        A class that is absent from the training rows gets a value below all others.
        """
        labels = pd.Index(self.inputs.get_class_labels())
        lowest = min(float(values.min()) - 1, math.log(_MIN_PROBABILITY))
        outputs = np.full((len(labels), len(values)), lowest)
        outputs[labels.get_indexer(self.estimator.classes_)] = values.T
        return torch.from_numpy(outputs)


def _find_unset_parameters(parameters: Mapping[str, object], name: str) -> list[str]:
    """Return the keys in `parameters` that set `name`, in any nested step, and are None."""
    return [
        key
        for key, value in parameters.items()
        if key.rpartition("__")[2] == name and value is None
    ]
