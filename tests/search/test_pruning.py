"""Pruning stops unpromising trials, and changes nothing about the others."""

from dataclasses import dataclass

import optuna
import pytest
import yaml
from optuna.trial import TrialState

import lightning_bio
from lightning_bio.search import LeadersPruner
from lightning_bio.search.pruning import OptunaTrialPruner, get_reported_scores
from lightning_bio.search.settings import Search
from tests.jobs.support import (
    assert_equal_weights,
    get_parent_run,
    index_by_trial,
    interrupt_command,
    load_study,
)

MAX_EPOCHS = 5
SEARCH = (
    "search --model GliaMLP --model.hidden=[8] --data XOR --data.points=25 --data.noise=0.3"
    f" --data.batch_size=10 --trainer.max_epochs={MAX_EPOCHS}"
    " --search.population=9 --search.generations=2 --search.sampler=RandomSampler"
    ' --search.space={"model.lr":{"low":0.0001,"high":0.1,"log":true}}'
)
PRUNED_METRIC = "pruned_after_epochs"


@dataclass
class FinishedSearch:
    """A search's runs, in ranked order and by trial number, and its Optuna study."""

    ranked_runs: list
    runs: dict
    study: optuna.Study

    @property
    def pruned_numbers(self):
        return {trial.number for trial in self.study.get_trials(states=[TrialState.PRUNED])}


def run_search(cli, name, *args):
    runs = cli.run(*args, f"--search.name={name}")
    return FinishedSearch(runs, index_by_trial(cli, runs), load_study(cli, name))


def assert_only_pruned_trials_differ(cli, search, unpruned_search):
    """Assert that each trial of `search` is a prefix of that trial in `unpruned_search`."""
    assert not any(PRUNED_METRIC in run["metrics"] for run in unpruned_search.ranked_runs)
    pruned_numbers = search.pruned_numbers
    for number, run in search.runs.items():
        unpruned_run = unpruned_search.runs[number]
        is_pruned = number in pruned_numbers
        assert (PRUNED_METRIC in run["metrics"]) is is_pruned
        epoch_count = int(run["metrics"].get(PRUNED_METRIC, MAX_EPOCHS))
        history = cli.get_history(run, "pruned/train/loss" if is_pruned else "train/loss")
        losses = [loss for _, loss in history]
        expected = [loss for _, loss in cli.get_history(unpruned_run, "train/loss")]
        assert losses[:epoch_count] == pytest.approx(expected[:epoch_count], rel=1e-3)
        if is_pruned:
            assert epoch_count in (1, 2, 4)
            assert max(step for step, _ in history) <= epoch_count
        else:
            assert run["metrics"]["val/auc"] == pytest.approx(unpruned_run["metrics"]["val/auc"])


@pytest.fixture(scope="module")
def search(shared_cli):
    """A search with the default pruner."""
    return run_search(shared_cli, "default", SEARCH)


@pytest.fixture(scope="module")
def legacy_search(shared_cli, search):
    """The same search from its stored config, edited to be that of a release without pruners."""
    parent = get_parent_run(shared_cli, search.ranked_runs[0])
    config = yaml.safe_load(shared_cli.get_artifact_path(parent, "config.yaml").read_text())
    assert config["search"].pop("pruner")["class_path"].endswith("LeadersPruner")
    del config["format"]
    path = shared_cli.directory / "legacy.yaml"
    path.write_text(yaml.safe_dump(config))
    return run_search(shared_cli, "legacy", "search --config", path)


def test_only_trials_after_the_first_generation_are_pruned(search):
    assert len(search.pruned_numbers) > 3
    assert min(search.pruned_numbers) >= 9


def test_pruned_trials_rank_last(search):
    pruned_count = len(search.pruned_numbers)
    assert all(PRUNED_METRIC in run["metrics"] for run in search.ranked_runs[-pruned_count:])
    assert search.ranked_runs[0]["run_id"] == search.study.best_trial.user_attrs["run_id"]


def test_pruned_runs_are_labelled(shared_cli, search, monkeypatch):
    for number in search.pruned_numbers:
        record = shared_cli.get_run(search.runs[number])
        assert record.info.run_name == f"trial {number} (pruned)"
        assert record.data.tags["outcome"] == "pruned"
    monkeypatch.chdir(shared_cli.directory)
    assert len(lightning_bio.runs("default", where="outcome=pruned")) == len(search.pruned_numbers)


def test_legacy_config_without_a_pruner_prunes_nothing(legacy_search):
    assert not legacy_search.pruned_numbers


def test_pruning_changes_no_other_trial(shared_cli, search, legacy_search):
    assert_only_pruned_trials_differ(shared_cli, search, legacy_search)


@pytest.mark.parametrize(
    "options", ["--model.patience=2 --search.metric=val/auc", "--trainer.accumulate_grad_batches=2"]
)
def test_pruning_changes_no_other_trial_with_training_options(cli, options):
    command = f"{SEARCH} {options} --search.population=3"
    pruner_options = "--search.pruner=LeadersPruner --search.pruner.leaders=1"
    search = run_search(cli, "pruned", command, pruner_options)
    unpruned_search = run_search(cli, "unpruned", command, "--search.pruner=NopPruner")
    assert search.pruned_numbers
    assert_only_pruned_trials_differ(cli, search, unpruned_search)


def test_interruptions_change_no_decision_and_no_weight(shared_cli, search):
    # Both occur in the second generation, one epoch apart.
    for save_index in (14, 1):
        interrupt_command(shared_cli, SEARCH, "--search.name=resumed", save_index=save_index)
    resumed = run_search(shared_cli, "resumed", SEARCH)
    for number, run in resumed.runs.items():
        expected_run = search.runs[number]
        assert run["metrics"].get(PRUNED_METRIC) == expected_run["metrics"].get(PRUNED_METRIC)
        assert_equal_weights(shared_cli, [run], [expected_run])
    expected_states = [trial.state for trial in search.study.trials]
    assert [trial.state for trial in resumed.study.trials] == expected_states


@pytest.mark.slow
@pytest.mark.parametrize(
    "pruner",
    [
        LeadersPruner(),
        optuna.pruners.MedianPruner(),
        optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
        optuna.pruners.HyperbandPruner(max_resource=8),
    ],
    ids=lambda pruner: type(pruner).__name__,
)
def test_replayed_decisions_equal_those_in_a_study(pruner):
    study = optuna.create_study(study_name="study", direction="maximize", pruner=pruner)
    options = Search(direction="maximize")
    decisions = set()
    for number in range(40):
        trial_pruner = OptunaTrialPruner(pruner, options, "study", study.trials, number)
        trial = study.ask()
        scores = {}
        for step in (1, 2, 4, 8):
            scores[step] = step + number * 7 % 11
            trial.report(scores[step], step)
            should_prune = trial.should_prune()
            assert trial_pruner.replay_scores(scores)[0] == should_prune
            decisions.add(should_prune)
            if should_prune:
                study.tell(trial, state=TrialState.PRUNED)
                break
        else:
            study.tell(trial, scores[8])
    assert decisions == {True, False}


@pytest.mark.parametrize(("first_score", "should_prune"), [(0.1, False), (0.05, True)])
def test_slow_trial_is_pruned_only_if_worse_than_slow_leaders(first_score, should_prune):
    study = optuna.create_study(direction="maximize", pruner=LeadersPruner())
    fast_curve = {1: 0.6, 2: 0.7, 4: 0.7}
    slow_curve = {1: 0.1, 2: 0.5, 4: 0.9}
    for curve in [fast_curve, fast_curve, slow_curve] * 3:
        study.add_trial(optuna.create_trial(value=curve[4], intermediate_values=curve))
    trial = study.ask()
    trial.report(first_score, 1)
    assert trial.should_prune() == should_prune


def test_scores_are_reported_at_powers_of_two():
    history = {"score": dict.fromkeys(range(20), 0.0)}
    assert list(get_reported_scores(history, "score")) == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    "history",
    [
        {"score": {9: 0.1, 19: 0.2, 29: 0.3}, "epoch": {9: 0, 19: 1, 29: 2}},
        {"score": {1: 0.1, 2: 0.2, 3: 0.3}, "epoch": {0: 0, 1: 1, 2: 2, 3: 2}},
    ],
    ids=["logged by step", "logged under the next epoch"],
)
def test_scores_of_a_user_model_are_reported_by_epoch_count(history):
    assert get_reported_scores(history, "score") == {1: 0.1, 2: 0.2}
