"""Running an experiment as ordinary sweeps and searches: tuning it, and estimating its duration."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_bio.api import calls
from lightning_bio.api.results import JobFailedError, Results
from lightning_bio.config.builders import build_data
from lightning_bio.config.resolving import complete_config, resolve_config
from lightning_bio.hardware import select_gpus, use_single_thread_clock
from lightning_bio.jobs.members import (
    Member,
    compute_member_key,
    format_overrides,
    group_members,
    plan_member,
)
from lightning_bio.jobs.training import GroupSpec, train_group
from lightning_bio.jobs.versions import select_settings
from lightning_bio.metrics import get_direction
from lightning_bio.outputs import OutputDirectory
from lightning_bio.plain_config import Config, Overrides, dump_config, flatten_config
from lightning_bio.reproduce.protocol import (
    CONSTANT_ACCURACY,
    GLIA_PERCENTAGE,
    NO_SAMPLE,
    TUNING_SCORE,
    ExperimentPart,
    PaperExperiment,
    apply_overrides,
)
from lightning_bio.search.space import SearchSpace
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run_log import Outcome, RunLog, compute_digest

PARTS_DIRECTORY = "parts"
LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0)

_RECORDED_METRICS = ("train/loss", "train/accuracy", "test/accuracy", CONSTANT_ACCURACY)
_FIRST_TUNING_SEED = 1000
# The mean number of learning rates that a setting tries until its best one is a local optimum.
_TYPICAL_RATE_COUNT = 4
_TIMED_STEP_COUNT = 20
# Seeds that share their data train as one model, so timing one alone would overestimate.
_TIMED_SEED_COUNT = 10
# The time to build a network, score it and store its run.
_OVERHEAD_SECONDS_PER_NETWORK = 0.06

ResultsBySeed = dict[int, RunResult]


class TunedSetting(NamedTuple):
    """The `overrides` that tuning selected for a setting, and their mean `score`."""

    overrides: Overrides
    score: float


class _TuningTrial(NamedTuple):
    candidate_index: int
    rate: float


@dataclass(frozen=True)
class ExperimentRunner:
    """Runs parts through `lightning_bio.sweep` and `lightning_bio.search`.

    Attributes:
        prefix: The start of each job's name.
        directory: Receives the config of each job, and the table of each part.
        job_options: Keywords for every job, such as `workers` or `fresh`.
        results: The runs of all jobs so far.
    """

    prefix: str
    directory: Path
    job_options: Mapping[str, object] = field(default_factory=dict)
    results: list[RunResult] = field(default_factory=list)

    @property
    def _parts_directory(self) -> OutputDirectory:
        return OutputDirectory(self.directory / PARTS_DIRECTORY, "reproduction")

    @property
    def _configs_directory(self) -> OutputDirectory:
        return OutputDirectory(self.directory / "configs", "reproduction")

    def check_outputs(self, part: ExperimentPart) -> None:
        """Raise `InputError` if running `part` could overwrite a user's file."""
        self._parts_directory.check_writable([part.file_name])
        # The number of tuning rounds, each of which has a config, is not known yet.
        paths = self._configs_directory.path.glob(f"{_build_stem(part.title)}*.yaml")
        self._configs_directory.check_writable(path.name for path in paths)

    def run_part(self, part: ExperimentPart) -> None:
        """Tune and train the experiment of `part`, then fill in its table and write that."""
        experiment = part.experiment
        tuned_settings = self._tune_settings(part)
        if experiment.is_search:
            seeds = range(experiment.seed_count)
            results = [
                {seed: self._run_search(part, setting, seed) for seed in seeds}
                for setting in experiment.settings
            ]
        else:
            points = [
                {**overrides, **tuned_settings[name].overrides}
                if name in tuned_settings
                else overrides
                for name, overrides in experiment.settings.items()
            ]
            name = self.format_last_job_name(part)
            results = self._run_sweep(
                name, experiment, points, range(experiment.seed_count), test=True
            )
        table = pd.DataFrame(
            {"setting": name, "seed": seed, "sample": part.sample_digest or NO_SAMPLE}
            | _build_row(experiment, result, tuned_settings.get(name))
            for name, results_by_seed in zip(experiment.settings, results, strict=True)
            for seed, result in results_by_seed.items()
        )
        text = table.dropna(axis=1, how="all").to_csv(index=False, float_format="%.6g")
        self._parts_directory.write_files({part.file_name: text.encode()})
        # Read it back, so that the verdicts are computed from the rounded values in the file.
        part.load_table(self._parts_directory.path)

    def format_last_job_name(self, part: ExperimentPart) -> str:
        """Return the name of the job with which `part` ends."""
        experiment = part.experiment
        if not experiment.is_search:
            return f"{self.prefix}: {part.title}"
        return self._format_study_name(part, [*experiment.settings][-1], experiment.seed_count - 1)

    def _format_study_name(self, part: ExperimentPart, setting: str, seed: int) -> str:
        title = part.title
        if part.sample_digest:  # an existing study rejects other data
            settings = select_settings(resolve_config(part.experiment.fit_config))
            title += f" {compute_digest(settings)[:6]}"
        return f"{self.prefix}: {title}, {setting}, seed {seed}"

    def _tune_settings(self, part: ExperimentPart) -> dict[str, TunedSetting]:
        """Tune the learning rate and candidate of each setting of `part`, on separate seeds.

        A setting tries adjacent rates until its best has a worse one on both sides. At that rate
        it tries each candidate, and with the best of them it tries adjacent rates again.
        """
        experiment = part.experiment
        metric = experiment.tuning_metric
        if not metric:
            return {}
        sign = 1 if get_direction(metric) == "minimize" else -1
        costs: dict[str, dict[_TuningTrial, float]] = {
            name: {} for name in experiment.tuned_settings
        }
        candidates = {name: [{}, *experiment.candidates.get(name, ())] for name in costs}
        seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + experiment.tuning_seed_count)

        def compute_cost(result: RunResult) -> float:
            return sign * result.metrics[metric] if result.outcome is Outcome.FINISHED else math.inf

        def build_overrides(name: str, trial: _TuningTrial) -> Overrides:
            return {
                **candidates[name][trial.candidate_index],
                experiment.learning_rate_option: trial.rate,
            }

        pending = [
            (name, _TuningTrial(0, rate))
            for name in costs
            for rate in experiment.initial_learning_rates
        ]
        round_number = 0
        while pending:
            round_number += 1
            job_name = f"{self.format_last_job_name(part)}, tuning {round_number}"
            points = [
                {**experiment.settings[name], **build_overrides(name, trial)}
                for name, trial in pending
            ]
            results = self._run_sweep(job_name, experiment, points, seeds, test=False)
            for (name, trial), results_by_seed in zip(pending, results, strict=True):
                costs[name][trial] = fmean(map(compute_cost, results_by_seed.values()))
            pending = [
                (name, trial)
                for name in costs
                for trial in _list_next_trials(costs[name], len(candidates[name]))
            ]
        best_trials = {name: min(costs[name], key=costs[name].__getitem__) for name in costs}
        return {
            name: TunedSetting(build_overrides(name, trial), sign * costs[name][trial])
            for name, trial in best_trials.items()
        }

    def _run_sweep(
        self,
        name: str,
        experiment: PaperExperiment,
        points: Sequence[Overrides],
        seeds: range,
        *,
        test: bool,
    ) -> list[ResultsBySeed]:
        """Train each of `points` with each of `seeds`, and return the results of each point."""
        config = experiment.fit_config
        section = {
            "grid": [{option: [value] for option, value in point.items()} for point in points],
            "seeds": list(seeds),
            "name": name,
            "test": test,
            "vary_data": experiment.vary_data,
        }
        results = self._run_job(calls.sweep, name, {**config, "sweep": section})
        # Two points may be the same network, which the sweep trains once.
        results_by_key = {compute_member_key(result.config): result for result in results}

        def find_result(point: Overrides, seed: int) -> RunResult:
            overrides = {**point, **experiment.build_seed_overrides(seed)}
            return results_by_key[compute_member_key(resolve_config(config, overrides))]

        return [{seed: find_result(point, seed) for seed in seeds} for point in points]

    def _run_search(self, part: ExperimentPart, setting: str, seed: int) -> RunResult:
        """Run the search of `setting` with `seed`, and return its winner."""
        experiment = part.experiment
        name = self._format_study_name(part, setting, seed)
        overrides = {**experiment.settings[setting], **experiment.build_seed_overrides(seed)}
        config = apply_overrides(experiment.config, {**overrides, "search.name": name})
        return self._run_job(calls.search, name, config)[0]

    def _run_job(
        self, command: Callable[..., Results], name: str, config: Config
    ) -> list[RunResult]:
        """Write `config` to a file that `command` can also run by itself, and run it."""
        config = json.loads(json.dumps(config))  # so that the YAML has no aliases
        file_name = f"{_build_stem(name.removeprefix(self.prefix))}.yaml"
        self._configs_directory.write_files({file_name: dump_config(config).encode()})
        try:
            results = command(config=config, **self.job_options).results
        except JobFailedError as error:  # the other networks still count
            results = error.results
        self.results.extend(results)
        return results


def estimate_seconds(experiment: PaperExperiment) -> float:
    """Estimate how long `experiment` takes, by timing a few of its steps on this machine."""
    config = experiment.fit_config
    points = list(experiment.settings.values())
    network_count = len(points) * experiment.seed_count + _estimate_tuning_network_count(experiment)
    if search := experiment.config.get("search"):
        network_count *= search["population"] * search["generations"]
        points = list(SearchSpace(config, search["space"]).iterate_boundary_overrides())
    trainer_options = complete_config(resolve_config(config))["trainer"]
    timing_overrides = {
        "trainer.max_epochs": 2,
        "trainer.limit_train_batches": _TIMED_STEP_COUNT,
        "trainer.limit_val_batches": 0,
        "trainer.enable_checkpointing": False,
    }
    seed_count = 1 if experiment.vary_data else min(experiment.seed_count, _TIMED_SEED_COUNT)
    overrides = [
        {**point, **timing_overrides, **experiment.build_seed_overrides(seed)}
        for point in points
        for seed in range(seed_count)
    ]
    members = [plan_member(resolve_config(config, changes), "") for changes in overrides]
    epoch_seconds = 0.0
    for grouping in group_members(members):
        group = [members[index] for index in grouping.members]
        batch_count = 1
        if not _is_swarm_trained(flatten_config(group[0].config)):  # a swarm's batch is all samples
            data = build_data(group[0].config)
            assert data is not None
            batch_count = len(data.train_dataloader())
        step_seconds = _measure_epoch_seconds(group) / min(batch_count, _TIMED_STEP_COUNT)
        step_count = min(batch_count, trainer_options.get("limit_train_batches", batch_count))
        epoch_seconds += step_seconds * step_count
    training_seconds = epoch_seconds * trainer_options["max_epochs"] / len(members)
    return network_count * (training_seconds + _OVERHEAD_SECONDS_PER_NETWORK)


def _measure_epoch_seconds(members: Sequence[Member]) -> float:
    """Train `members` for two epochs, and return the duration of the second in seconds.

    The first epoch loads the kernels. If training fails, the result is 0, and the real run reports
    the error.
    """
    group = GroupSpec(
        [member.config for member in members], [member.data_sizes for member in members]
    )
    is_on_cpu = not select_gpus("auto", "auto")
    times: dict[float, float] = {}
    with tempfile.TemporaryDirectory() as directory, use_single_thread_clock(is_on_cpu) as clock:

        def record_time(done_count: float) -> None:
            times.setdefault(done_count / len(members), clock())

        train_group(group, [RunLog("", Path(directory)) for _ in members], record_time)
    first_epoch_times = [time for fraction, time in times.items() if fraction <= 0.5]
    return max(times.values()) - max(first_epoch_times) if first_epoch_times else 0


def _estimate_tuning_network_count(experiment: PaperExperiment) -> int:
    """Estimate how many networks the tuning of `experiment` trains."""
    trial_count = 0
    for name in experiment.tuned_settings:
        trial_count += _TYPICAL_RATE_COUNT
        if candidates := experiment.candidates.get(name):
            trial_count += len(candidates) + 2  # and the rates next to the best candidate's
    return experiment.tuning_seed_count * trial_count


def _list_next_trials(
    costs: Mapping[_TuningTrial, float], candidate_count: int
) -> list[_TuningTrial]:
    """Return the next trials of a setting, given the `costs` of those that it has tried.

    They are the untried rates next to the best trial's, or else the untried candidates at its rate.
    """
    best = min(costs, key=costs.__getitem__)
    index = LEARNING_RATES.index(best.rate)
    adjacent_rates = LEARNING_RATES[max(index - 1, 0) : index + 2]
    adjacent_trials = [_TuningTrial(best.candidate_index, rate) for rate in adjacent_rates]
    if untried := [trial for trial in adjacent_trials if trial not in costs]:
        return untried
    tried_indices = {trial.candidate_index for trial in costs}
    return [
        _TuningTrial(index, best.rate)
        for index in range(candidate_count)
        if index not in tried_indices
    ]


def _build_stem(name: str) -> str:
    """Return `name` as the stem of a file name."""
    return re.sub(r"\W+", "_", name).strip("_")


def _is_swarm_trained(params: Overrides) -> bool:
    return "model.particles" in params and params.get("model.method") != "gradient"


def _build_row(
    experiment: PaperExperiment, result: RunResult, tuned: TunedSetting | None
) -> dict[str, object]:
    """Return the columns of a part's table for `result`, whose setting may have been `tuned`."""
    params = result.params
    row = {
        "epochs": params.get("trainer.max_epochs"),
        "learning rate": None
        if _is_swarm_trained(params)
        else params.get(experiment.learning_rate_option),
    }
    if tuned:
        candidate = dict(tuned.overrides)
        del candidate[experiment.learning_rate_option]
        row["tuned"] = format_overrides(candidate) or None
        row[TUNING_SCORE] = tuned.score
    if experiment.is_search and "model.glia" in params:
        counts = params["model.glia"]
        counts = np.hstack(counts) if isinstance(counts, list) else counts
        row[GLIA_PERCENTAGE] = 100 * np.mean(counts > 0)
    is_finished = result.outcome is Outcome.FINISHED
    for metric in _RECORDED_METRICS:
        row[metric] = result.metrics.get(metric) if is_finished else None
    return row
