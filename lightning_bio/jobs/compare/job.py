"""`compare`: training each model on each split as one job that resumes, and its results table."""

import json
import math
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from lightning_bio.analysis.page import check_report_directory
from lightning_bio.analysis.reports import report_comparison
from lightning_bio.analysis.table import (
    CONDITION_LABELS,
    DataSetInfo,
    Flaw,
    ResultRow,
    ResultsTable,
    build_row,
)
from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.resolving import resolve_config
from lightning_bio.data import SupervisedData
from lightning_bio.hardware import use_single_thread_clock
from lightning_bio.jobs.compare.candidates import Candidate, Compare, TrialOverrides
from lightning_bio.jobs.compare.plan import (
    LARGE_ROW_COUNT,
    ComparisonPlan,
    SplitIndex,
    build_plans,
    load_data,
)
from lightning_bio.jobs.compare.trials import (
    SELECTION_METRIC,
    TRIAL_TAG,
    TrialRuns,
    write_trial_table,
)
from lightning_bio.jobs.reuse import print_reuse_notice
from lightning_bio.jobs.runner import JobContext, JobResult, ParentJob, close_parent_run
from lightning_bio.jobs.runs import close_on_error, end_run, record_config
from lightning_bio.jobs.scheduling import JobProgressBar, Scheduler, format_duration
from lightning_bio.jobs.training import record_failure
from lightning_bio.jobs.versions import JobVersion, compute_version, select_settings
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config
from lightning_bio.provenance import hash_data_source
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import Outcome, compute_digest

# Changing these options only reinterprets or extends the results, so the job is reused.
_EXTENSIBLE_OPTIONS = ("repeats", "metric", "margin", *CONDITION_LABELS)
_DATA_SECTIONS = ("seed_everything", "data", "start_from")

# For the time estimate: a network's typical number of epochs, and its fixed overheads.
_EPOCHS_ON_SMALL_DATA = 80
_EPOCHS_ON_LARGE_DATA = 15
_SECONDS_PER_EPOCH = 0.0007
_SECONDS_PER_NETWORK = 0.04
_PROBE_ROW_COUNT = 256


class CompareJob(ParentJob):
    """A comparison. Running it again trains only what is missing, such as further repeats.

    Args:
        config: The job's config, with a `compare` section.
        placement: The devices and workers on which to train.
        output_directory: A directory for a copy of the report.
    """

    kind = "compare"

    def __init__(
        self, config: Config, placement: Placement, output_directory: Path | None = None
    ) -> None:
        self._compare = Compare(**config["compare"])
        super().__init__({**config, "compare": asdict(self._compare)}, placement)
        check_report_directory(output_directory)
        self._output_directory = output_directory

    @staticmethod
    def select_settings(config: Config) -> Config:
        options = asdict(Compare(**config["compare"]))
        section = {name: options[name] for name in options if name not in _EXTENSIBLE_OPTIONS}
        return {**select_settings(resolve_config(config)), "compare": compute_digest(section)}

    def plan_members(self, seed: int) -> None:
        """Build the plans, and their distinct selections and members, from `seed`."""
        self._seeded_config = {**self.config, "seed_everything": seed}
        fit_config = {
            name: section for name, section in self._seeded_config.items() if name != self.kind
        }
        self._plans = build_plans(fit_config, self._compare)
        selections = (selection for plan in self._plans for selection in plan.selections.values())
        # Two levels, or two models, may have the same networks.
        self._selections = list({selection.key: selection for selection in selections}.values())
        self._members = [member for selection in self._selections for member in selection.members]

    def compute_version(self) -> JobVersion:
        """Return the job's version, which also covers its test samples and estimators."""
        configs = self._list_configs([SplitIndex(0, 0)])
        specs = [
            candidate.spec
            for plan in self._plans
            for candidate in plan.candidates
            if candidate.is_estimator
        ]
        return compute_version(configs, include_test_samples=True, extra_specs=specs)

    def open_run(self, context: JobContext, earlier_run: Run | None) -> Run:
        """Open the comparison's parent run, named after its data sets, or reuse `earlier_run`."""
        names = dict.fromkeys(plan.level.data if plan.level else plan.name for plan in self._plans)
        return self.open_named_run(
            context,
            earlier_run,
            description=f"on {', '.join(names)}",
            config=self._seeded_config,
            member_configs=self._list_configs([SplitIndex(0, 0), SplitIndex(0, 1)]),
            params=self._get_resolved_options(),
        )

    def count_networks(self) -> int:
        return len(self._members)

    def train_members(
        self, context: JobContext, run: Run, progress: JobProgressBar
    ) -> list[RunResult]:
        """Run the fits that `run` lacks, build the results table, and close `run`."""
        trial_runs = TrialRuns(context.store, run, self._selections)
        _reuse_fits_of_other_metrics(self._plans, trial_runs)
        reused_count = sum(map(trial_runs.is_trained, self._members))
        print_reuse_notice(reused_count, len(self._members), run)
        _print_workload(self._plans, trial_runs, len(self._members) - reused_count)
        trial_runs.end_decided_selections()
        scheduler = Scheduler(trial_runs, self.placement, context.version, progress, test=True)
        estimator_fits = _iterate_estimator_fits(self._plans, trial_runs)
        scheduler.train_members(self._members, idle_tasks=estimator_fits)
        for fit_estimator in estimator_fits:
            fit_estimator()
        results: dict[str, RunResult] = {}
        rows = []
        for plan, candidate, split in _iterate_fits(self._plans):
            key = _get_run_key(plan, candidate, split)
            if key not in results:
                results[key] = trial_runs.pop_result(key, trial_runs.selected_configs.get(key))
            rows.append(_build_result_row(plan, candidate, split, results[key]))
        _log_mean_scores(run, self._plans, rows)
        rows += [row for plan in self._plans for row in _iterate_trivial_rows(plan)]
        data_sets = list(map(_describe_data_set, self._plans))
        self._table = ResultsTable(data_sets, rows, margin=self._compare.margin)
        close_parent_run(run, list(results.values()))
        return list(results.values())

    def build_result(self, run: Run, results: list[RunResult]) -> JobResult:
        report = report_comparison(run, self._table, self._seeded_config, self._output_directory)
        return JobResult(self.kind, results, run, report)

    def _list_configs(self, splits: Sequence[SplitIndex]) -> list[Config]:
        """Return the configs of the networks on `splits`, and those of the data sets."""
        configs = [
            member.config
            for plan in self._plans
            for (_, split), selection in plan.selections.items()
            if split in splits
            for member in selection.members
        ]
        return [*configs, *(plan.config for plan in self._plans)]

    def _get_resolved_options(self) -> dict[str, object]:
        """Return the resolved values of the options whose defaults depend on the data."""
        plans = self._plans
        values: dict[str, list[object]] = {
            "metric": [plan.metric for plan in plans],
            "repeats": [plan.repeat_count for plan in plans],
            "trials": [plan.trial_count for plan in plans],
        }
        options = {
            f"compare.{name}": plan_values[0]
            for name, plan_values in values.items()
            if len(set(plan_values)) == 1
        }
        names = dict.fromkeys(candidate.name for plan in plans for candidate in plan.candidates)
        return {**options, "compare.models": list(names)}


def _iterate_fits(
    plans: Sequence[ComparisonPlan],
) -> Iterator[tuple[ComparisonPlan, Candidate, SplitIndex]]:
    """Yield each combination of one of `plans` with one of its candidates and splits."""
    for plan in plans:
        for candidate in plan.candidates:
            for split in plan.splits:
                yield plan, candidate, split


def _iterate_estimator_fits(
    plans: Sequence[ComparisonPlan], trial_runs: TrialRuns
) -> Iterator[Callable[[], None]]:
    """Yield a function that fits each estimator and split of `plans` that has no complete run."""
    seen_keys = set()
    for plan, candidate, split in _iterate_fits(plans):
        key = _get_run_key(plan, candidate, split)
        if candidate.is_estimator and key not in seen_keys and not trial_runs.has_complete_run(key):
            seen_keys.add(key)
            yield partial(_fit_estimator, plan, candidate, split, trial_runs)


def _get_run_key(plan: ComparisonPlan, candidate: Candidate, split: SplitIndex) -> str:
    """Return the key that identifies the stored run of `candidate` on `split`."""
    if not candidate.is_estimator:
        return plan.selections[candidate.name, split].key
    config = _build_estimator_config(plan, split)
    return _compute_estimator_key(config, candidate, plan.metric)


def _compute_estimator_key(config: Config, candidate: Candidate, metric: str) -> str:
    """Return the key of the run of the estimator `candidate` on the split of `config`.

    It includes `metric`, by which an estimator without a loss selects its trial.
    """
    return compute_digest([config, candidate.spec, candidate.trials, metric])


def _reuse_fits_of_other_metrics(plans: Sequence[ComparisonPlan], trial_runs: TrialRuns) -> None:
    """Let `plans` reuse the estimator runs in `trial_runs` that were made for another metric.

    A run is reusable if its trial was selected by validation loss. It gets this metric's key.
    """
    runs = trial_runs.runs
    for plan, candidate, split in _iterate_fits(plans):
        if not (runs and candidate.is_estimator):
            continue
        config = _build_estimator_config(plan, split)
        for metric in plan.task.directions:
            key = _compute_estimator_key(config, candidate, metric)
            if trial_runs.has_complete_run(key) and SELECTION_METRIC in runs[key].latest_metrics:
                runs[_compute_estimator_key(config, candidate, plan.metric)] = runs.pop(key)
                break


def _build_estimator_config(plan: ComparisonPlan, split: SplitIndex) -> Config:
    """Return the sections that determine the rows of `split`."""
    config = plan.resolve_split(split)
    return {section: config[section] for section in _DATA_SECTIONS if section in config}


def _fit_estimator(
    plan: ComparisonPlan, candidate: Candidate, split: SplitIndex, trial_runs: TrialRuns
) -> None:
    """Tune and test the estimator `candidate` on `split`, and store that as one run."""
    from lightning_bio.jobs.compare import estimators  # it imports scikit-learn

    config = _build_estimator_config(plan, split)
    outcome: estimators.TuningResult | Exception
    try:
        outcome = estimators.tune_estimator(candidate, config, plan.metric)
        trial = candidate.trials[outcome.selected_index]
    except Exception as error:
        outcome = error
        trial = {}
    parameters, data_overrides = estimators.split_trial(trial)
    spec = {**candidate.spec, "init_args": candidate.spec["init_args"] | parameters}
    config = {"model": spec, **resolve_config(config, data_overrides)}
    key = _get_run_key(plan, candidate, split)
    title = plan.format_run_title(candidate, split)
    trial_runs.selected_configs[key] = config
    with trial_runs.store.batch_writes():
        run = trial_runs.start_run(key, config, title, plan.build_run_tags(candidate, split))
        with close_on_error(lambda: [run]):
            record_config(run, config)
            if isinstance(outcome, Exception):
                end_run(run, record_failure(run, outcome))
                return
            run.log_metrics(outcome.metrics)
            run.set_tags({TRIAL_TAG: str(outcome.selected_index)})
            scores = outcome.validation_metrics
            outcomes = [
                Outcome.FAILED if trial_scores is None else Outcome.FINISHED
                for trial_scores in scores
            ]
            metrics = [trial_scores or {} for trial_scores in scores]
            write_trial_table(run, candidate.trials, outcomes, metrics, outcome.selected_index)
            run.close(Outcome.FINISHED)


def _build_result_row(
    plan: ComparisonPlan, candidate: Candidate, split: SplitIndex, result: RunResult
) -> ResultRow:
    """Return the results table's row for `result`, the run of `candidate` on `split`."""
    identifiers = (plan.name, candidate.name, split.repeat, split.fold, plan.test_set_ids[split])
    if result.outcome is not Outcome.FINISHED:
        return ResultRow(*identifiers, flaw=Flaw.NOT_FINISHED)
    has_loss = math.isfinite(result.metrics.get(SELECTION_METRIC, math.nan))
    if len(candidate.trials) > 1 and not candidate.is_estimator and not has_loss:
        return ResultRow(*identifiers, flaw=Flaw.NO_SELECTION_METRIC)
    settings: TrialOverrides = {}
    if TRIAL_TAG in result.tags:
        settings = redact_secrets(candidate.trials[int(result.tags[TRIAL_TAG])])
    return build_row(
        result,
        data=plan.name,
        model=candidate.name,
        repeat=split.repeat,
        fold=split.fold,
        test_set_id=plan.test_set_ids[split],
        settings=settings,
    )


def _iterate_trivial_rows(plan: ComparisonPlan) -> Iterator[ResultRow]:
    """Yield a row for each split of `plan` and each prediction that needs no model."""
    for split, scores in plan.trivial_scores.items():
        for name, score in scores.items():
            identifiers = (plan.name, name, split.repeat, split.fold, plan.test_set_ids[split])
            yield ResultRow(*identifiers, metrics={f"test/{plan.metric}": score}, is_trivial=True)


def _describe_data_set(plan: ComparisonPlan) -> DataSetInfo:
    """Return what the analysis needs to know of the data set and the models of `plan`."""
    candidates = plan.candidates
    return DataSetInfo(
        name=plan.name,
        metric=f"test/{plan.metric}",
        direction=plan.task.directions[plan.metric],
        evidence=plan.evidence,
        fold_count=plan.fold_count,
        is_series=plan.is_series,
        source=hash_data_source(plan.config),
        level=plan.level,
        controls={
            candidate.name: candidate.control for candidate in candidates if candidate.control
        },
        untuned_models=[
            candidate.name
            for candidate in candidates
            if len(candidate.trials) == 1 and plan.trial_count > 1
        ],
        weight_counts={
            name: selection.members[0].weight_count
            for (name, _), selection in plan.selections.items()
        },
    )


def _log_mean_scores(
    parent: Run, plans: Sequence[ComparisonPlan], rows: Sequence[ResultRow]
) -> None:
    """Log each model's mean score over `rows` to `parent`.

    The name is `test/<metric>/<model>`, or with several `plans` `test/<metric>/<data>/<model>`.
    """
    metrics_by_data = {plan.name: f"test/{plan.metric}" for plan in plans}
    scores: dict[str, list[float]] = {}
    for row in rows:
        metric = metrics_by_data[row.data]
        name = f"{metric}/{row.data}/{row.model}" if len(plans) > 1 else f"{metric}/{row.model}"
        scores.setdefault(name, []).append(row.metrics.get(metric, math.nan))
    parent.log_metrics({name: fmean(values) for name, values in scores.items()})


def _print_workload(
    plans: Sequence[ComparisonPlan], trial_runs: TrialRuns, network_count: int
) -> None:
    """Print what is left to train, including `network_count` networks, and a time estimate."""
    estimator_count = 0
    total_seconds = 0.0
    seconds_per_row: dict[str, float] = {}
    for plan in plans:
        for candidate in plan.candidates:
            keys = (_get_run_key(plan, candidate, split) for split in plan.splits)
            split_count = sum(not trial_runs.has_complete_run(key) for key in keys)
            fit_count = split_count * len(candidate.trials)
            if fit_count and candidate.is_estimator:
                from lightning_bio.jobs.compare import estimators  # it imports scikit-learn

                estimator_count += fit_count
                fit_seconds = estimators.estimate_fit_seconds(candidate, load_data(plan.config))
                total_seconds += fit_count * fit_seconds
            elif fit_count:
                total_seconds += fit_count * _estimate_trial_seconds(
                    plan, candidate, seconds_per_row
                )
    counts = {"networks": network_count, "scikit-learn models": estimator_count}
    workloads = " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)
    if workloads:
        print_notice(f"Training {workloads}, which will take {format_duration(total_seconds)}.")


def _estimate_trial_seconds(
    plan: ComparisonPlan, candidate: Candidate, seconds_per_row: dict[str, float]
) -> float:
    """Return a rough training time for one trial of a network, from its forward pass.

    Args:
        seconds_per_row: A cache of measurements, which the levels of a curve share.
    """
    member = plan.selections[candidate.name, SplitIndex(0, 0)].members[0]
    key = json.dumps([member.config["model"], member.weight_count, plan.evidence.row_count])
    if key not in seconds_per_row:
        seconds_per_row[key] = _measure_seconds_per_row(member.config)
    row_count = plan.config["data"]["init_args"].get("train_size") or plan.evidence.row_count
    epoch_count = _EPOCHS_ON_LARGE_DATA if row_count > LARGE_ROW_COUNT else _EPOCHS_ON_SMALL_DATA
    # A backward pass costs as much as two forward passes.
    epoch_seconds = 3 * seconds_per_row[key] * row_count + _SECONDS_PER_EPOCH
    return epoch_count * epoch_seconds + _SECONDS_PER_NETWORK


@torch.no_grad()
def _measure_seconds_per_row(config: Config) -> float:
    """Time the forward pass of the model of `config` per sample; return 0 if it raises."""
    model, data = build_model_and_data(config)
    assert isinstance(data, SupervisedData)
    train = data.samples["train"]
    inputs = train.x.index_select(0, train.rows[:_PROBE_ROW_COUNT])
    try:
        model.eval()(inputs)
    except Exception:  # a user's model may have no `forward`
        return 0
    with use_single_thread_clock() as clock:
        seconds = min(timeit.repeat(lambda: model(inputs), timer=clock, number=1, repeat=5))
    return seconds / len(inputs)
