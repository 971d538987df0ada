"""Jobs with a user's network, LightningModule or DataModule."""

from pathlib import Path

import pytest

import lightning_bio
from lightning_bio.config.resolving import resolve_config
from lightning_bio.jobs.members import group_members
from lightning_bio.jobs.sweep import Sweep, plan_sweep
from tests.support import THIRD_PARTY_MODEL, build_spec

NETWORK = "--model Classifier --model.network tests.support.CustomNetwork --model.lr=0.05"
USER_DATA = "tests.support.CustomDataModule"
ONE_STEP = "--trainer.max_steps=1 --trainer.limit_val_batches=1 --trainer.limit_test_batches=1"
SEARCH = {"population": 2, "generations": 1, "metric": "val/loss"}
BATCH_SIZE_SEARCH = {**SEARCH, "space": {"data.batch_size": [16, 64]}}


@pytest.mark.parametrize("data", ["Digits", USER_DATA])
def test_user_network_gets_its_sizes_from_the_data_and_learns(cli, data):
    (run,) = cli.run("fit --trainer.max_epochs=3", NETWORK, "--data", data)
    assert run["metrics"]["val/accuracy"] > 0.7


@pytest.mark.parametrize("data", ["XOR", USER_DATA])
def test_sweep_varies_an_option_of_a_user_network(cli, data):
    sweep = {"grid": {"model.network.width": [3, 4]}}
    runs = cli.run("sweep", NETWORK, ONE_STEP, "--data", data, sweep=sweep)
    assert [run["params"]["model.network.width"] for run in runs] == [3, 4]


@pytest.mark.parametrize(("data", "has_test_data"), [("Spirals", True), (USER_DATA, False)])
def test_search_over_a_user_network_tests_its_winner_if_possible(cli, data, has_test_data):
    search = {**SEARCH, "space": {"model.network.width": {"low": 2, "high": 9}}}
    winner = cli.run("search", NETWORK, ONE_STEP, "--data", data, search=search)[0]
    assert ("test/loss" in winner["metrics"]) == has_test_data


@pytest.mark.slow
def test_user_sequential_trains_as_one_population():
    model = build_spec("lightning_bio.models.Classifier", network="tests.support.CustomNetwork")
    config = resolve_config({"model": model, "data": "XOR", "seed_everything": 0})
    members = plan_sweep(config, Sweep({"model.network.width": [3, 9]}, seeds=2))
    assert len(group_members(members)) == 1


def test_user_lightning_module_is_swept(cli):
    assert (
        len(cli.run("sweep --sweep.seeds=2 --data Digits", ONE_STEP, model=THIRD_PARTY_MODEL)) == 2
    )


def test_user_lightning_module_is_searched_and_tested(cli):
    runs = cli.run(
        "search --data Digits", ONE_STEP, model=THIRD_PARTY_MODEL, search=BATCH_SIZE_SEARCH
    )
    assert "test/loss" in runs[0]["metrics"]


def test_search_on_a_metric_that_is_not_logged_lists_the_logged_ones(cli):
    search = {**BATCH_SIZE_SEARCH, "metric": "val/accuracy"}
    result = cli.invoke("search --data Digits", ONE_STEP, model=THIRD_PARTY_MODEL, search=search)
    assert result.exit_code != 0
    assert "val/accuracy" in result.stderr
    assert "val/loss" in result.stderr


@pytest.mark.parametrize("model", ["GliaMLP", "SingleBranch --model.iterations=5"])
def test_built_in_model_trained_on_a_user_datamodule_predicts(cli, model):
    (run,) = cli.run(f"fit --data {USER_DATA} --trainer.max_epochs=1 --model", model)
    Path("new.csv").write_text("1.5,2.5\n-3.5,0.5\n")
    result = cli.invoke("predict --input new.csv --ckpt_path", run["run_id"])
    assert len(result.stdout.splitlines()) == 3


def test_user_module_trained_on_a_user_datamodule_predicts(cli):
    head = build_spec("Linear", in_features=2, out_features=3)
    model = build_spec("tests.support.ThirdPartyModel", head=head)
    (run,) = cli.run(f"fit --data {USER_DATA} --trainer.max_epochs=1", model=model)
    assert lightning_bio.load(run["run_id"]).predict([[0.5, 1.0]]).shape == (1, 4)


def test_plain_network_as_the_model_is_rejected_with_the_option_to_use(cli):
    message = cli.expect_error("fit --data XOR", model=build_spec("tests.support.CustomNetwork"))
    assert "--model Classifier" in message
