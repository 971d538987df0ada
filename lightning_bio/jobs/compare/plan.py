"""Planning a comparison: each data set's models, trials and splits, checked before training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lightning_bio.analysis.statistics import MIN_PAIRS
from lightning_bio.analysis.table import (
    CONDITION_LABELS,
    CONSTANT_PREDICTION,
    LAST_VALUE_PREDICTION,
    CurveLevel,
)
from lightning_bio.batches import Samples
from lightning_bio.config.builders import build_data
from lightning_bio.config.resolving import resolve_config
from lightning_bio.data import SupervisedData
from lightning_bio.data.base import compute_evidence
from lightning_bio.data.forecasting import Forecasting
from lightning_bio.errors import InputError, check_range
from lightning_bio.jobs.compare.candidates import (
    Candidate,
    ClassSpec,
    Compare,
    index_specs_by_name,
    list_default_candidates,
    parse_candidates,
    parse_spec,
)
from lightning_bio.jobs.compare.trials import TrialSelection
from lightning_bio.jobs.compare.tuning import (
    add_network_trials,
    remove_learning_rate,
    resize_candidates,
)
from lightning_bio.jobs.members import (
    MAX_NETWORKS,
    Member,
    Replicate,
    compute_member_key,
    plan_member,
)
from lightning_bio.metrics import ROW_METRICS, Evidence
from lightning_bio.plain_config import Config, flatten_config, get_class_name
from lightning_bio.tracking.results import SETTING_TAG
from lightning_bio.train.tasks import NO_LABEL, Classification, NextToken, Task, create_task

LARGE_ROW_COUNT = 20_000

_DEFAULT_TRIAL_COUNT = 3
_DEFAULT_TRIAL_COUNT_WITH_SPACE = 8
_DATA_OPTIONS_BY_CONDITION = {"noise": "data.input_noise", "train_size": "data.train_size"}


class SplitIndex(NamedTuple):
    """The position of a split in a repeated cross-validation."""

    repeat: int
    fold: int


@dataclass(frozen=True)
class ComparisonPlan:
    """The comparison on one data set, at one level of a curve if it has any.

    Attributes:
        name: The name of the data set, including the level.
        config: The config without a model, whose data has the last fold as its test set.
        metric: The metric that decides the verdicts, without a stage prefix.
        trial_count: The maximum number of trials of a candidate.
        selections: For each network's name and split, its trials.
        test_set_ids: For each split, an id that is equal for splits with the same test rows.
        trivial_scores: For each split, the score of each prediction that needs no model.
    """

    name: str
    config: Config
    metric: str
    task: Task
    evidence: Evidence
    is_series: bool
    fold_count: int
    repeat_count: int
    trial_count: int
    candidates: list[Candidate]
    level: CurveLevel | None = None
    selections: dict[tuple[str, SplitIndex], TrialSelection] = field(default_factory=dict)
    test_set_ids: dict[SplitIndex, int] = field(default_factory=dict)
    trivial_scores: dict[SplitIndex, dict[str, float]] = field(default_factory=dict)

    @property
    def splits(self) -> list[SplitIndex]:
        indices = product(range(self.repeat_count), range(self.fold_count))
        return [SplitIndex(repeat, fold) for repeat, fold in indices]

    def get_replicate(self, split: SplitIndex) -> Replicate:
        """Return the seeds and test fold of `split`.

        Each repeat has its own folds and order of batches, and each split its own initial weights.
        """
        seed = self.config["seed_everything"] + split.repeat * self.fold_count + split.fold
        return Replicate(seed, {"test_fold": split.fold}, data_seed_offset=split.repeat)

    def resolve_split(self, split: SplitIndex) -> Config:
        """Return the config of `split`, without a model."""
        return self.get_replicate(split).resolve(self.config)

    def format_run_title(self, candidate: Candidate, split: SplitIndex) -> str:
        return f"{candidate.name} on {self.name} repeat={split.repeat} fold={split.fold}"

    def build_run_tags(self, candidate: Candidate, split: SplitIndex) -> dict[str, str]:
        return {
            SETTING_TAG: f"{candidate.name} on {self.name}",
            "compare.data": self.name,
            "compare.model": candidate.name,
            "compare.repeat": str(split.repeat),
            "compare.fold": str(split.fold),
        }


def build_plans(config: Config, compare: Compare) -> list[ComparisonPlan]:
    """Return a plan for each data set and level of `compare`, for the fixed seed of `config`."""
    plans = []
    model_count = 0
    for name, data_spec in _index_data_specs_by_name(config, compare).items():
        levels: list[CurveLevel | None] = list(_iterate_levels(name, compare))
        for level in levels or [None]:
            plan = _build_plan(name, {**config, "data": data_spec}, compare, level)
            trial_count = sum(len(candidate.trials) for candidate in plan.candidates)
            model_count += plan.repeat_count * plan.fold_count * trial_count
            if model_count > MAX_NETWORKS:
                raise InputError(
                    f"a comparison trains at most {MAX_NETWORKS:,} models over all its data sets"
                    " and levels; lower compare.repeats or compare.trials"
                )
            plans.append(plan)
    tuned_names = {
        name for plan in plans for candidate in plan.candidates for name in candidate.space_names
    }
    for name in compare.space:
        if name not in tuned_names:
            raise InputError(f"compare.space names {name}, but no model has that option unset")
    for plan in plans:
        _expand_splits(plan)
    return plans


def load_data(config: Config) -> SupervisedData:
    """Return the built-in DataModule of `config`, set up."""
    data = build_data(config)
    assert isinstance(data, SupervisedData)
    return data


def _index_data_specs_by_name(config: Config, compare: Compare) -> dict[str, ClassSpec]:
    """Return the specs of `compare.data`, or else of the data of `config`, by short name."""
    if isinstance(compare.data, dict):
        return index_specs_by_name(compare.data)
    if compare.data is not None:
        specs = list(map(parse_spec, compare.data))
    elif "data" in config:
        specs = [config["data"]]
    else:
        raise InputError(
            "name the data, such as --data Table --data.path=my.csv --data.target=kind"
        )
    specs_by_name = {_get_data_name(spec): spec for spec in specs}
    return specs_by_name if len(specs_by_name) == len(specs) else index_specs_by_name(specs)


def _get_data_name(spec: ClassSpec) -> str:
    """Return the stem of the file that `spec` reads, or else the name of its class."""
    config = resolve_config({"data": spec})
    path = config["data"].get("init_args", {}).get("path")
    return Path(path).stem if path else get_class_name(config, "data")


def _iterate_levels(data_name: str, compare: Compare) -> Iterator[CurveLevel]:
    for condition in CONDITION_LABELS:
        for value in sorted(set(getattr(compare, condition))):
            yield CurveLevel(data_name, condition, value)


def _build_plan(
    data_name: str, config: Config, compare: Compare, level: CurveLevel | None
) -> ComparisonPlan:
    """Return the plan for the data of `config` at `level`, with its splits not yet expanded.

    The time that this takes does not depend on the number of splits.
    """
    config = {**config, "data": _split_data(config["data"], compare.folds, level)}
    data = load_data(config)
    task = NextToken() if data.input_kind == "lines" else create_task(data.target_summary)
    evidence = compute_evidence(data)
    metric = compare.metric or task.default_metric
    metric_names = [*task.metric_names, *task.list_detail_metrics(data.num_classes)]
    if metric not in metric_names:
        raise InputError(f"compare.metric must be one of {', '.join(metric_names)}, not {metric}")
    is_series = isinstance(data, Forecasting)
    if is_series:  # its folds are the same in every repeat
        check_range("compare.folds for a series", compare.folds, MIN_PAIRS)
    default_repeat_count = 2 if evidence.row_count <= LARGE_ROW_COUNT else 1
    repeat_count = compare.repeats or max(
        default_repeat_count, math.ceil(MIN_PAIRS / compare.folds)
    )
    default_trial_count = _DEFAULT_TRIAL_COUNT_WITH_SPACE if compare.space else _DEFAULT_TRIAL_COUNT
    trial_count = compare.trials or default_trial_count
    candidates = _select_candidates(config, compare, data, trial_count)
    if level and level.condition == "weights":
        candidates = resize_candidates(candidates, config, level.value)
    return ComparisonPlan(
        name=level.name if level else data_name,
        config=config,
        metric=metric,
        task=task,
        evidence=evidence,
        is_series=is_series,
        fold_count=compare.folds,
        repeat_count=repeat_count,
        trial_count=trial_count,
        candidates=candidates,
        level=level,
    )


def _split_data(spec: ClassSpec, fold_count: int, level: CurveLevel | None) -> ClassSpec:
    """Return `spec` resolved, at `level`, with the last of `fold_count` folds as its test set."""
    options = flatten_config(resolve_config({"data": spec}))
    if "data.test_folds" not in options:
        raise InputError(
            "compare cannot split your own DataModule; save its data for Table or Arrays"
        )
    if options.get("data.folds") or options["data.test_folds"] or not options["data.val_size"]:
        raise InputError(
            "compare creates its own folds, and needs validation rows; unset data.folds and"
            " data.test_folds, and keep data.val_size above 0"
        )
    overrides: dict[str, float | None] = {
        "data.test_folds": fold_count,
        "data.test_fold": fold_count - 1,
    }
    if "data.test_size" in options:
        overrides["data.test_size"] = 0
    if level and level.condition in _DATA_OPTIONS_BY_CONDITION:
        overrides[_DATA_OPTIONS_BY_CONDITION[level.condition]] = level.value or None
    return resolve_config({"data": spec}, overrides)["data"]


def _select_candidates(
    config: Config, compare: Compare, data: SupervisedData, trial_count: int
) -> list[Candidate]:
    """Return the models of `compare`, or the defaults for `data`, with their trials."""
    if compare.models:
        candidates = parse_candidates(compare.models)
    elif "model" in config:
        raise InputError(
            "compare takes its models from --compare.models, such as '[MLP, DENN]'; or leave out"
            " --model, and it chooses them"
        )
    else:
        candidates = list_default_candidates(data)
    tuned_candidates = []
    for candidate in candidates:
        if candidate.is_estimator:
            from lightning_bio.jobs.compare import estimators  # it imports scikit-learn

            inspected = estimators.inspect_estimator(candidate, data)
            tuned = estimators.add_estimator_trials(inspected, config, compare.space, trial_count)
        else:
            tuned = add_network_trials(candidate, config, compare.space, trial_count)
        if compare.metric == "loss" and tuned.has_own_loss:
            raise InputError(
                f"compare.metric=loss is not comparable between {tuned.name} and the other"
                " models; choose another metric"
            )
        tuned_candidates.append(tuned)
    return tuned_candidates


def _expand_splits(plan: ComparisonPlan) -> None:
    """Fill in the selections, test set ids and trivial scores of `plan`, split by split."""
    ids_by_digest: dict[int, int] = {}
    needs_classes = isinstance(plan.task, Classification) and plan.metric not in ROW_METRICS
    for split in plan.splits:
        data = load_data(plan.resolve_split(split))
        test = data.samples["test"]
        if needs_classes and len(test.y[test.rows].unique()) < 2:
            raise InputError(
                f"a test fold would hold only one class, and so have no {plan.metric}; lower"
                " --compare.folds"
            )
        rows_digest = xxh3_64_intdigest(test.rows.numpy().tobytes())
        plan.test_set_ids[split] = ids_by_digest.setdefault(rows_digest, len(ids_by_digest))
        plan.trivial_scores[split] = _compute_trivial_scores(data, plan.metric)
        for candidate in plan.candidates:
            if not candidate.is_estimator:
                plan.selections[candidate.name, split] = _plan_selection(plan, candidate, split)


def _plan_selection(
    plan: ComparisonPlan, candidate: Candidate, split: SplitIndex
) -> TrialSelection:
    """Plan the trials of a network on `split`.

    The first split builds every trial, which checks its options. On the others, trials that differ
    only in their learning rate share one build.
    """
    title = plan.format_run_title(candidate, split)
    replicate = plan.get_replicate(split)
    members_by_structure: dict[str, Member] = {}
    members = []
    for trial in candidate.trials:
        config = replicate.resolve(plan.config, {"model": candidate.spec, **trial})
        key = compute_member_key(config)
        structure = repr(remove_learning_rate(trial))
        sibling = members_by_structure.get(structure)
        if sibling and split != SplitIndex(0, 0) and not sibling.grouping_info.swarm_size:
            config["trainer"] = sibling.config["trainer"]
            members.append(replace(sibling, config=config, key=key))
        else:
            members.append(plan_member(config, title, key=key))
            members_by_structure[structure] = members[-1]
    return TrialSelection.from_members(
        members, candidate.trials, title, plan.build_run_tags(candidate, split)
    )


def _compute_trivial_scores(data: SupervisedData, metric: str) -> dict[str, float]:
    """Return `metric` on the test rows of `data` for each trivial prediction, by name."""
    if data.input_kind == "lines":
        return {CONSTANT_PREDICTION: _score_token_frequencies(data)[metric]}
    train = data.samples["train"]
    test = data.samples["test"]
    train_targets = train.y[train.rows]
    test_targets = test.y[test.rows]
    summary = data.target_summary
    if metric != "loss":  # class weights would change the prediction from the majority class
        summary = {**summary, "weights": None}
    task = create_task(summary)
    constant = task.compute_constant_prediction(train_targets, data.num_classes)
    if metric == "mae":
        constant = train_targets.median(0).values
    assert constant is not None
    scores = {CONSTANT_PREDICTION: _score_constant(task, constant, test_targets)[metric]}
    if isinstance(data, Forecasting):
        scores[LAST_VALUE_PREDICTION] = task.compute_all_metrics(
            data.predict_last_value(test).t(), test_targets
        )[metric]
    return scores


def _score_constant(task: Task, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Return the metrics of predicting `outputs`, with shape (outputs,), for all `targets`."""
    return task.compute_all_metrics(outputs[:, None].expand(-1, len(targets)), targets)


def _score_token_frequencies(data: SupervisedData) -> dict[str, float]:
    """Return the test metrics of predicting tokens by their training frequencies in `data`."""
    task = NextToken()
    train_tokens = _get_next_tokens(task, data.samples["train"])
    test_tokens = _get_next_tokens(task, data.samples["test"])
    token_count = int(torch.cat([train_tokens, test_tokens]).max()) + 1
    counts = train_tokens.bincount(minlength=token_count) + 1  # Laplace smoothing
    return _score_constant(task, counts.log(), test_tokens)


def _get_next_tokens(task: NextToken, samples: Samples) -> Tensor:
    """Return the tokens that are predicted in `samples`, without padding."""
    _, tokens = task.split_batch([samples.x.index_select(0, samples.rows)])
    return tokens[tokens != NO_LABEL]
