"""The default pruner, and applying any Optuna pruner to a trial without its study's database.

A trial is compared only with earlier generations, which are sent with it to its worker. So the
decision depends neither on workers, nor on the training order, nor on interruptions.
"""

import copy
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import optuna
from optuna import Study
from optuna.pruners import BasePruner
from optuna.samplers import RandomSampler
from optuna.storages import InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from lightning_bio.errors import check_range
from lightning_bio.search.settings import Search
from lightning_bio.tracking.run_log import History

# Limits on the reference trials, so that the cost of a generation does not grow with the study.
_MAX_LATEST_TRIALS = 500
_MAX_BEST_TRIALS = 50


class LeadersPruner(BasePruner):
    """Prunes a trial whose best score so far is worse than every leader's at the same step.

    The leaders are the complete trials with the best final values. If trials that improve slowly
    end best, as with a low learning rate, the leaders were slow too, so slow trials are not pruned.

    Args:
        leaders: The number of leaders. Nothing is pruned until three times as many trials are
            complete.
        warmup: Nothing is pruned before this fraction of the leaders' last reported step.
    """

    def __init__(self, leaders: int = 3, warmup: float = 0.25) -> None:
        check_range("leaders", leaders, 1)
        check_range("warmup", warmup, 0, 1)
        self.leaders = leaders
        self.warmup = warmup

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        """Return whether `trial` is behind all of the best `leaders` trials at its last step."""
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        complete_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        step = trial.last_step
        if step is None or len(complete_trials) < 3 * self.leaders:
            return False
        ranked_trials = sorted(complete_trials, key=lambda other: -sign * other.values[0])
        leaders = ranked_trials[: self.leaders]
        if step < self.warmup * max(leader.last_step or 0 for leader in leaders):
            return False
        threshold = min(_compute_best_score(leader, step, sign) for leader in leaders)
        return _compute_best_score(trial, step, sign) < threshold


def _compute_best_score(trial: FrozenTrial, last_step: int, sign: int) -> float:
    """Return the highest finite `sign` * value that `trial` reported up to `last_step`."""
    values = trial.intermediate_values
    scores = (sign * value for step, value in values.items() if step <= last_step)
    return max(filter(math.isfinite, scores), default=-math.inf)


def get_reported_scores(history: History, metric: str) -> dict[int, float]:
    """Return the values of `metric` in `history` after 1, 2, 4, 8, … epochs, by epoch count.

    Only these are reported to the study, since each costs a database write.
    """
    return _select_powers_of_two(_get_scores_by_epoch_count(history, metric))


def _select_powers_of_two(scores: Mapping[int, float]) -> dict[int, float]:
    """Return the first of `scores` in each range of epoch counts [1, 2), [2, 4), [4, 8), …"""
    first_counts: dict[int, int] = {}
    for epoch_count in sorted(scores):
        first_counts.setdefault(epoch_count.bit_length(), epoch_count)
    return {epoch_count: scores[epoch_count] for epoch_count in first_counts.values()}


def _get_scores_by_epoch_count(history: History, metric: str) -> dict[int, float]:
    """Return the values of `metric` in `history` by the number of epochs that preceded them.

    A built-in model logs by epoch. A user's model logs by training step, and Lightning adds the
    metric "epoch". That is one too high for a value logged as an epoch ends, so the value's index
    is an upper bound.
    """
    epochs_by_step = history.get("epoch", {})
    scores = {}
    for index, (step, score) in enumerate(sorted(history.get(metric, {}).items())):
        epoch = min(epochs_by_step[step], index) if step in epochs_by_step else step
        scores[int(epoch) + 1] = score
    return scores


@dataclass(frozen=True)
class OptunaTrialPruner:
    """Applies `pruner` to trial `trial_number`, given `reference_trials` of earlier generations."""

    pruner: BasePruner
    search: Search
    study_name: str
    reference_trials: Sequence[FrozenTrial]
    trial_number: int

    @property
    def monitor(self) -> str:
        return self.search.metric

    def __call__(self, history: History) -> bool:
        """Return whether to prune now. `history` has the trial's metrics so far."""
        all_scores = _get_scores_by_epoch_count(history, self.monitor)
        reported_scores = _select_powers_of_two(all_scores)
        if max(all_scores, default=0) not in reported_scores:
            return False
        should_prune, _ = self.replay_scores(reported_scores)
        return should_prune

    def replay_scores(self, scores: Mapping[int, float]) -> tuple[bool, dict[str, object]]:
        """Return whether to prune after `scores`, and the system attributes that the pruner set."""
        trial = optuna.create_trial(state=TrialState.RUNNING)
        trial.number = self.trial_number
        storage = _ReferenceStorage(self.reference_trials, trial.system_attrs)
        pruner = copy.deepcopy(self.pruner)  # some cache values from their first call
        study = optuna.create_study(
            storage=storage,
            sampler=RandomSampler(0),
            pruner=pruner,
            study_name=self.study_name,
            direction=self.search.direction,
        )
        should_prune = False
        for step, score in scores.items():
            trial.intermediate_values[step] = score
            should_prune = pruner.prune(study, trial)
        return bool(should_prune), trial.system_attrs


def select_reference_trials(trials: Sequence[FrozenTrial], search: Search) -> list[FrozenTrial]:
    """Return copies of the latest and the best `trials` that reported a score.

    The copies have no user attributes, since per-neuron counts are large.
    """
    sign = -1 if search.direction == "maximize" else 1
    trials = [trial for trial in trials if trial.intermediate_values]
    complete_trials = (trial for trial in trials if trial.state == TrialState.COMPLETE)
    ranked_trials = sorted(complete_trials, key=lambda trial: sign * trial.values[0])
    selected_trials = [*ranked_trials[:_MAX_BEST_TRIALS], *trials[-_MAX_LATEST_TRIALS:]]
    copies = {trial.number: copy.copy(trial) for trial in selected_trials}
    for trial in copies.values():
        trial.user_attrs = {}
    return [copies[number] for number in sorted(copies)]


class _ReferenceStorage(InMemoryStorage):
    """Serves `trials` with their original numbers, from which Hyperband derives their brackets."""

    def __init__(self, trials: Sequence[FrozenTrial], system_attributes: dict[str, object]) -> None:
        super().__init__()
        self._trials = trials
        self._system_attributes = system_attributes

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return [trial for trial in self._trials if states is None or trial.state in states]

    def set_trial_system_attr(self, trial_id: int, key: str, value: object) -> None:
        self._system_attributes[key] = value
