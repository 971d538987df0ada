"""A search's generations: asking Optuna for one, training it, and reporting its scores."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from statistics import fmean

from optuna import Study, Trial
from optuna.pruners import BasePruner, NopPruner
from optuna.trial import FrozenTrial, TrialState

from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.imports import ImportPolicy, enforce_policy
from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError, StorageError
from lightning_bio.hardware import raise_if_hardware_fault
from lightning_bio.internals import get_rdb_storage, get_trial_id
from lightning_bio.jobs.evaluation import can_score, evaluate
from lightning_bio.jobs.leakage import LeakError
from lightning_bio.jobs.members import Member, Replicate, plan_member
from lightning_bio.jobs.reuse import print_reuse_notice
from lightning_bio.jobs.runs import close_on_error, end_run
from lightning_bio.jobs.scheduling import Scheduler
from lightning_bio.jobs.training import record_failure
from lightning_bio.models import Supervised
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, Overrides, dump_config
from lightning_bio.redaction import redact_secrets
from lightning_bio.search.builders import SamplerFactory
from lightning_bio.search.pruning import (
    OptunaTrialPruner,
    get_reported_scores,
    select_reference_trials,
)
from lightning_bio.search.settings import Search
from lightning_bio.search.space import SearchSpace
from lightning_bio.search.storage import use_one_transaction
from lightning_bio.tracking.checkpoints import read_checkpoint, serialize_checkpoint
from lightning_bio.tracking.results import SAME_AS_TAG, RunResult
from lightning_bio.tracking.run import format_param, sanitize_name
from lightning_bio.tracking.run_log import (
    CONFIG_FILE,
    LAST_CHECKPOINT,
    Outcome,
    compute_digest,
    is_test_metric,
)
from lightning_bio.train.supervised import METADATA_KEY

_STATE_RANKS = {TrialState.COMPLETE: 0, TrialState.PRUNED: 1}
_SCORED_OUTCOMES = (Outcome.FINISHED, Outcome.PRUNED)
# The tag with the digest of a run's config.
_CONFIG_DIGEST_TAG = "resume.genome"
_UNCOPIED_TAGS = re.compile(r"mlflow\.|resume\.|outcome$")
# In the parent run these would sort before the winner's scores, and be mistaken for them.
_TRIVIAL_PREFIXES = ("constant/", "last_value/")


class GenerationRunner:
    """Trains the trials of `study` over `config`, whose seed is fixed, a generation at a time."""

    def __init__(
        self,
        config: Config,
        search: Search,
        samplers: SamplerFactory,
        pruner: BasePruner,
        study: Study,
        scheduler: Scheduler,
    ) -> None:
        self._config = config
        self._search = search
        self._samplers = samplers
        self._pruner = pruner
        self._study = study
        self._scheduler = scheduler
        self._child_runs = scheduler.child_runs
        self._store = scheduler.child_runs.store
        self._parent = scheduler.child_runs.parent
        self._space = SearchSpace(config, search.space)
        self._trainer = _DeduplicatingTrainer(scheduler)
        self._results_by_key: dict[str, RunResult] = {}
        self._is_sampler_exhausted = False

    def train_generations(self) -> None:
        """Train the trials that the study has not finished."""
        search = self._search
        trials = self._study.get_trials(deepcopy=False)
        finished_numbers = {trial.number for trial in trials if trial.state.is_finished()}
        interrupted_ids = {
            trial.number: get_trial_id(trial)
            for trial in trials
            if trial.state == TrialState.RUNNING
        }
        self._scheduler.progress.add_completed(len(finished_numbers) * search.replicate_count)
        print_reuse_notice(
            len(finished_numbers), max(search.trial_count, len(finished_numbers)), self._parent
        )
        for generation in range(search.generations):
            start = generation * search.population
            numbers = [
                number
                for number in range(start, start + search.population)
                if number not in finished_numbers
            ]
            if numbers and not self._is_sampler_exhausted:
                with use_one_transaction(self._study):
                    overrides = dict(
                        self._sample_trial(number, interrupted_ids.get(number))
                        for number in numbers
                    )
                self._train_generation(generation, overrides)

    def rank_results(self) -> list[RunResult]:
        """Test the winner and no other network, copy it to the parent run, and rank all results."""
        search = self._search
        trials = self._study.get_trials(deepcopy=False)
        results = {key: RunResult.from_run(run) for key, run in self._child_runs.runs.items()}
        results |= self._results_by_key
        for generation, members in groupby(trials, lambda trial: trial.number // search.population):
            self._log_fitness(generation, list(map(_get_final_value, members)))
        sign = -1 if search.direction == "maximize" else 1
        best_trial, *other_trials = sorted(
            trials, key=lambda trial: (_STATE_RANKS.get(trial.state, 2), sign * (trial.value or 0))
        )
        if best_trial.state != TrialState.COMPLETE:
            cause = best_trial.user_attrs.get("failure", "none finished")
            raise InputError(f"no trial produced {search.metric}: {cause}")
        winner, path = self._fetch_winner(best_trial, results.get(str(best_trial.number)))
        if not any(map(is_test_metric, winner.metrics)):
            winner = self._test_winner(winner, path)
        self._record_winner(winner, path, trials[-1].number // search.population)
        other_keys = [str(trial.number) for trial in other_trials]
        other_keys += [key for key in results if not key.isdecimal()]  # further seeds and folds
        return [winner, *(results[key] for key in other_keys if key in results)]

    def _sample_trial(self, number: int, interrupted_id: int | None) -> tuple[Trial, Overrides]:
        """Start trial `number`, or reopen it by `interrupted_id`, and sample its overrides."""
        self._study.sampler = self._samplers.get_sampler(number)
        trial = self._study.ask() if interrupted_id is None else Trial(self._study, interrupted_id)
        return trial, self._space.suggest_overrides(trial)

    def _train_generation(self, generation: int, overrides: dict[Trial, Overrides]) -> None:
        """Train a trial for each of `overrides`, finish it in the study, and log the fitness."""
        pruners = self._build_pruners(generation, list(overrides))
        members: dict[Trial, list[Member]] = {}
        results: dict[Trial, RunResult] = {}
        for trial, trial_overrides in overrides.items():
            try:
                planned = self._plan_trial(trial.number, trial_overrides)
            except Exception as error:  # each value was checked, but not each combination
                raise_if_hardware_fault(error)
                results[trial] = self._record_invalid_trial(trial.number, trial_overrides, error)
            else:
                members[trial] = [replace(member, pruner=pruners.get(trial)) for member in planned]
        all_members = [member for trial_members in members.values() for member in trial_members]
        self._results_by_key |= self._trainer.train_members(all_members)
        for trial, trial_members in members.items():
            results[trial] = self._combine_results(trial_members)
        finished = [trial for trial in members if results[trial].outcome in _SCORED_OUTCOMES]
        metric = self._search.metric
        if finished and not any(metric in results[trial].metrics for trial in finished):
            logged_metrics = ", ".join(results[finished[0]].metrics) or "nothing"
            raise InputError(f"search.metric is {metric}, but the model logs {logged_metrics}")
        # Optuna never retries a failed trial, so a fault of the machine must not count as one.
        if any(results[trial].outcome is Outcome.FAILED for trial in members):
            self._check_machine(members[finished[0]][0] if finished else None)
        with use_one_transaction(self._study):
            scores = [
                self._finish_trial(trial, results[trial], pruners.get(trial)) for trial in overrides
            ]
        self._log_fitness(generation, scores)

    def _plan_trial(self, number: int, overrides: Overrides) -> list[Member]:
        """Return the members of trial `number`, of which the first represents it."""
        search = self._search
        seed_count = search.seeds or 1
        first_seed = resolve_config(self._config, overrides)["seed_everything"]
        seeds = range(first_seed, first_seed + seed_count)
        folds = reversed(range(search.folds or 1))
        members = []
        for repeat, (seed, fold) in enumerate(product(seeds, folds)):
            title = f"trial {number}"
            data_options = {}
            if seed_count > 1:
                title += f" seed={seed}"
            if search.folds:
                title += f" fold={fold}"
                data_options = {"folds": search.folds, "fold": fold}
            tags = self._get_trial_tags(number)
            if search.replicate_count > 1:
                tags["repeat"] = str(repeat)
            key = f"{number}.{repeat}" if repeat else str(number)
            config = Replicate(seed, data_options).resolve(self._config, overrides)
            members.append(plan_member(config, title, tags, key))
        return members

    def _get_trial_tags(self, number: int) -> dict[str, str]:
        return {"generation": str(number // self._search.population), "trial": str(number)}

    def _record_invalid_trial(
        self, number: int, overrides: Overrides, error: Exception
    ) -> RunResult:
        """Store a failed run for trial `number`, whose `overrides` raised `error` in planning."""
        config = self._config
        with suppress(InputError):
            config = resolve_config(config, overrides)
        member = Member(config, f"trial {number}", str(number), self._get_trial_tags(number))
        run = self._child_runs.open_run(member, {})
        end_run(run, record_failure(run, error))
        self._results_by_key[member.key] = self._child_runs.pop_result(member.key, config)
        return self._results_by_key[member.key]

    def _combine_results(self, members: Sequence[Member]) -> RunResult:
        """Return the first result of a trial's `members`, with their mean metrics added.

        If any did not finish, return the first such result instead.
        """
        results = [self._results_by_key[member.key] for member in members]
        for result in results:
            if result.outcome is not Outcome.FINISHED:
                return result
        if len(results) == 1:
            return results[0]
        means = {
            f"mean/{name}": fmean(result.metrics.get(name, math.nan) for result in results)
            for name in results[0].metrics
            if name.startswith("val/") or name == self._search.metric
        }
        self._results_by_key[members[0].key] = self._add_metrics(results[0], means)
        return self._results_by_key[members[0].key]

    def _add_metrics(self, result: RunResult, metrics: dict[str, float]) -> RunResult:
        run = self._store.find_run(result.run_id)
        assert run
        run.log_metrics(metrics)
        run.close()
        return replace(result, metrics=result.metrics | metrics)

    def _build_pruners(
        self, generation: int, trials: Sequence[Trial]
    ) -> dict[Trial, OptunaTrialPruner]:
        """Return a pruner for each of `trials`, based on the trials before `generation`."""
        if isinstance(self._pruner, NopPruner):
            return {}
        search = self._search
        earlier_trials = self._study.get_trials(deepcopy=False)[: generation * search.population]
        references = select_reference_trials(earlier_trials, search)
        name = self._study.study_name
        return {
            trial: OptunaTrialPruner(self._pruner, search, name, references, trial.number)
            for trial in trials
        }

    def _check_machine(self, finished_member: Member | None) -> None:
        """Check that `finished_member`, or else the last complete trial, can still train."""
        if finished_member:
            self._scheduler.check_machine(finished_member)
        elif trials := self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            self._scheduler.check_machine(self._plan_stored_trial(trials[-1]))

    def _plan_stored_trial(self, trial: FrozenTrial) -> Member:
        overrides = self._space.suggest_overrides(trial)  # type: ignore[arg-type]
        return self._plan_trial(trial.number, overrides)[0]

    def _finish_trial(
        self, trial: Trial, result: RunResult, pruner: OptunaTrialPruner | None
    ) -> float | None:
        """Tell the study about `result`, and return the trial's value if it is complete."""
        trial.set_user_attr("run_id", result.run_id)
        score = result.metrics.get(self._search.objective_metric, math.nan)
        state = TrialState.FAIL
        if result.outcome not in _SCORED_OUTCOMES:
            trial.set_user_attr("failure", result.error or result.outcome.value)
        elif not math.isfinite(score):
            cause = "the metric is undefined, as when the validation samples lack a class"
            trial.set_user_attr("failure", cause)
        else:
            state = TrialState.PRUNED if result.is_pruned else TrialState.COMPLETE
            if pruner and SAME_AS_TAG not in result.tags:  # a copy is no further evidence
                self._report_scores(trial, result, pruner)
        value = score if state == TrialState.COMPLETE else None
        try:
            self._study.tell(trial, value, state)
        except RuntimeError as error:
            # A sampler that has tried everything calls `stop`, which works only in `optimize`.
            if "Study.stop" not in str(error):
                raise
            self._is_sampler_exhausted = True
        return value

    def _report_scores(self, trial: Trial, result: RunResult, pruner: OptunaTrialPruner) -> None:
        """Store the scores that `pruner` saw, against which it judges later generations."""
        names = {pruner.monitor, "epoch"} & result.metrics.keys()
        history = self._child_runs.histories.get(result.run_id)
        if history is None:
            run = self._store.find_run(result.run_id)
            assert run
            history = {name: run.read_history(name) for name in names}
        history = {name: history.get(name, {}) for name in names}
        history[pruner.monitor] = result.drop_repeated_best(history.get(pruner.monitor, {}))
        scores = get_reported_scores(history, pruner.monitor)
        for step, score in scores.items():
            trial.report(score, step)
        _, system_attributes = pruner.replay_scores(scores)
        for name, value in system_attributes.items():
            get_rdb_storage(self._study).set_trial_system_attr(get_trial_id(trial), name, value)

    def _log_fitness(self, generation: int, scores: Sequence[float | None]) -> None:
        """Log the best and the mean of `scores` to the parent run, once `generation` is whole."""
        if len(scores) < self._search.population and not self._is_sampler_exhausted:
            return  # the rest of a resumed generation; `rank_results` logs the whole
        values = [score for score in scores if score is not None]
        if not values:
            return
        best = max(values) if self._search.direction == "maximize" else min(values)
        fitness = {"fitness/best": best, "fitness/mean": sum(values) / len(values)}
        self._parent.log_metrics(fitness, generation)
        self._scheduler.progress.set_postfix(
            f"generation {generation}: {self._search.metric} {best:.4f}"
        )

    def _fetch_winner(self, trial: FrozenTrial, result: RunResult | None) -> tuple[RunResult, Path]:
        """Return the result and checkpoint of `trial`, training it again if either was deleted."""
        run = self._store.find_run(result.run_id) if result else None
        if result and run and run.is_complete and run.has_file(LAST_CHECKPOINT):
            return result, run.fetch_file(LAST_CHECKPOINT)
        print_notice(
            f"Retraining the winner, trial {trial.number}, since its checkpoint is missing."
        )
        member = self._plan_stored_trial(trial)
        self._child_runs.drop_run_without_checkpoint(member.key, member.config)
        self._scheduler.train_members([member])
        run = self._child_runs.runs[member.key]
        result = self._child_runs.pop_result(member.key, member.config)
        if result.outcome is not Outcome.FINISHED:
            raise StorageError("retraining the winner", result.error or result.outcome)
        if self._search.replicate_count > 1:
            result = self._add_metrics(result, {self._search.objective_metric: trial.values[0]})
        return result, run.fetch_file(LAST_CHECKPOINT)

    def _test_winner(self, winner: RunResult, path: Path) -> RunResult:
        """Return `winner` with its test scores. Its config may come from someone else's store."""
        probes = [
            resolve_config(self._config, overrides)
            for overrides in self._space.iterate_boundary_overrides()
        ]
        message = "the stored winner names {name}, which is not in this search; use --fresh"
        with enforce_policy(ImportPolicy.from_trusted([probes, self._search.space], message)):
            model, data = build_model_and_data(winner.config)
            if not can_score(model, data, "test"):
                if isinstance(model, Supervised) and can_score(model, data, "validate"):
                    # For its charts and rules, which training leaves out.
                    evaluate(winner.config, path, read_checkpoint(path), "validate")
                return winner
            try:
                tested = evaluate(winner.config, path, read_checkpoint(path), "test") or winner
            except LeakError as leak:
                print_notice(f"The winner is not tested: {leak}.")
                return winner
        if tested.run_id != winner.run_id:
            print_notice(f"The winner's test scores are in a separate run, {tested.run_id}.")
            return winner
        return tested

    def _record_winner(self, winner: RunResult, checkpoint_path: Path, generation: int) -> None:
        """Copy the config, checkpoint and metrics of `winner` to the parent run.

        Its settings become tags, not immutable parameters, since a later generation may replace it.
        """
        parent = self._parent
        parent.write_file(f"winner/{CONFIG_FILE}", dump_config(winner.config))
        parent.write_file("winner/last.ckpt", checkpoint_path.read_bytes())
        for run_id in dict.fromkeys([parent.tags.get("winner", winner.run_id), winner.run_id]):
            if run := self._store.find_run(run_id):
                run.mark_winner(run_id == winner.run_id)
        params = winner.params
        parent.set_tags({"winner": winner.run_id, "winner.trial": winner.tags["trial"]})
        for name in self._child_runs.varied_options:
            parent.set_tags({sanitize_name(f"winner.{name}"): format_param(params.get(name))})
        metrics = {
            f"winner/{name}": value
            for name, value in winner.metrics.items()
            if not name.startswith(_TRIVIAL_PREFIXES)
        }
        parent.log_metrics(metrics, generation)


class _DeduplicatingTrainer:
    """Trains each config once. A later member with that config gets a copy of the first's run."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._child_runs = scheduler.child_runs
        self._run_ids_by_digest = {
            run.tags[_CONFIG_DIGEST_TAG]: run.id
            for run in reversed(self._child_runs.runs.values())
            if run.is_complete and _CONFIG_DIGEST_TAG in run.tags
        }

    def train_members(self, members: Sequence[Member]) -> dict[str, RunResult]:
        """Return the result of each of `members` by its key."""
        seen_digests = set(self._run_ids_by_digest)
        originals = []
        duplicates = []
        for planned in members:
            digest = compute_digest(planned.config)
            member = replace(planned, tags=planned.tags | {_CONFIG_DIGEST_TAG: digest})
            # One that an earlier command began to train stays in its group.
            if digest not in seen_digests or self._child_runs.get_group_position(member):
                originals.append(member)
            else:
                duplicates.append(member)
            seen_digests.add(digest)
        results = self._train_without_copying(originals)
        uncopied = []
        for member in duplicates:
            if not self._child_runs.is_trained(member):
                self._copy_run(self._run_ids_by_digest[member.tags[_CONFIG_DIGEST_TAG]], member)
            if self._child_runs.is_trained(member):
                results[member.key] = self._child_runs.pop_result(member.key, member.config)
                self._scheduler.progress.add_completed(1)
            else:
                uncopied.append(member)
        return results | self._train_without_copying(uncopied)

    def _train_without_copying(self, members: Sequence[Member]) -> dict[str, RunResult]:
        self._scheduler.train_members(members)
        results = {
            member.key: self._child_runs.pop_result(member.key, member.config) for member in members
        }
        for member in reversed(members):
            self._run_ids_by_digest[member.tags[_CONFIG_DIGEST_TAG]] = results[member.key].run_id
        return results

    def _copy_run(self, run_id: str, member: Member) -> None:
        """Give `member` the curves and weights of the run `run_id`, if it still has them."""
        source = self._child_runs.store.find_run(run_id)
        if not (source and source.is_complete and source.has_file(LAST_CHECKPOINT)):
            return
        checkpoint = read_checkpoint(source.fetch_file(LAST_CHECKPOINT))
        if checkpoint[METADATA_KEY]["config"] != redact_secrets(
            member.config
        ):  # `fit` has trained it further
            return
        tags = {name: text for name, text in source.tags.items() if not _UNCOPIED_TAGS.match(name)}
        tags |= member.tags | {SAME_AS_TAG: tags.get(SAME_AS_TAG, source.id)}
        with close_on_error(lambda: self._child_runs.get_runs([member])):
            run = self._child_runs.open_run(member, tags)
            checkpoint[METADATA_KEY]["run_id"] = run.id
            run.write_file(LAST_CHECKPOINT, serialize_checkpoint(checkpoint), durable=True)
            (curves,) = checkpoint[METADATA_KEY]["histories"]
            run.log_history(curves)
            final_metrics = source.latest_metrics.items() - run.latest_metrics.items()
            last_step = max(map(max, curves.values()), default=0)
            run.log_metrics(
                {name: value for name, value in final_metrics if not is_test_metric(name)},
                last_step,
            )
            run.close(source.outcome)


def _get_final_value(trial: FrozenTrial) -> float | None:
    """Return the value of `trial` if it is complete. A pruned one's is of too few epochs."""
    return trial.value if trial.state == TrialState.COMPLETE else None
