"""A search trains each config once, and copies its run for later trials with that config."""

import pytest

import lightning_bio
from lightning_bio.jobs import scheduling
from tests.jobs.support import assert_equal_weights, get_tags, index_by_trial, load_study

SEARCH = "search --model GliaMLP --data XOR --trainer.max_epochs=2 --search.name=study"


@pytest.fixture(scope="module")
def search_results(shared_cli):
    """The runs by trial number, and the trained configs, of 6 trials over 2 configs."""
    trained_configs = []
    train_group = scheduling.train_group

    def record_and_train(group, *args):
        trained_configs.extend(group.configs)
        return train_group(group, *args)

    search = {"space": {"model.glia": [0, 1]}, "population": 3, "metric": "val/loss"}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(scheduling, "train_group", record_and_train)
        shared_cli.run(SEARCH, search=search | {"generations": 1})
        runs = shared_cli.run(SEARCH, search=search | {"generations": 2})
    return index_by_trial(shared_cli, runs), trained_configs


@pytest.fixture(scope="module")
def duplicates(search_results):
    """The trial number, run and original run of each trial that repeats an earlier config."""
    runs, _ = search_results
    originals = {}
    duplicates = []
    for number, run in sorted(runs.items()):
        original = originals.setdefault(run["params"]["model.glia"], run)
        if original is not run:
            duplicates.append((number, run, original))
    assert len(duplicates) >= 4
    return duplicates


def test_each_config_is_trained_once(search_results, duplicates):
    runs, trained_configs = search_results
    assert len(runs) == 6
    assert len(trained_configs) == len(runs) - len(duplicates)


def test_duplicate_has_the_history_and_weights_of_the_original(shared_cli, duplicates):
    for _, run, original in duplicates:
        assert get_tags(shared_cli, run)["same_as"] == original["run_id"]
        expected_history = shared_cli.get_history(original, "train/loss")
        assert shared_cli.get_history(run, "train/loss") == expected_history
        assert_equal_weights(shared_cli, [run], [original])
        assert "test/accuracy" not in run["metrics"]


def test_duplicate_trial_has_a_value_but_no_intermediate_values(shared_cli, duplicates):
    trials = load_study(shared_cli, "study").trials
    for number, _, original in duplicates:
        assert trials[number].value == pytest.approx(original["metrics"]["val/loss"])
        assert not trials[number].intermediate_values


def test_duplicate_loads_under_its_run_id(shared_cli, duplicates, monkeypatch):
    monkeypatch.chdir(shared_cli.directory)
    _, run, _ = duplicates[-1]
    assert lightning_bio.load(run["run_id"]).run_id == run["run_id"]


def test_run_that_was_trained_further_is_not_copied(cli):
    search = {"space": {"model.glia": [1]}, "population": 2}
    original, duplicate = cli.run(SEARCH, search=search | {"generations": 1})
    cli.run("fit --trainer.max_epochs=4 --ckpt_path", original["run_id"])
    runs = index_by_trial(cli, cli.run(SEARCH, search=search | {"generations": 2}))
    expected_loss = duplicate["metrics"]["val/loss"]
    assert runs[3]["metrics"]["val/loss"] == pytest.approx(expected_loss, rel=1e-4)
