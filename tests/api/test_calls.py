"""The Python API: jobs with data, models and options that are given as objects."""

import importlib
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import lightning_bio
from lightning_bio.api.results import JobFailedError
from lightning_bio.data import Arrays, Series, Table
from lightning_bio.errors import InputError
from lightning_bio.models import MLP, GliaMLP
from lightning_bio.nn import add_glia
from lightning_bio.tracking.run_log import Outcome
from tests.support import create_quiet_trainer

TWO_EPOCHS = {"trainer": {"max_epochs": 2}}
GLOBAL_STATE_SCRIPT = """
import gc, logging, os, random, signal, sys, warnings
import lightning, mlflow, numba, numpy, optuna, torch

def get_state():
    logger_names = ("", "lightning.pytorch", "optuna", "mlflow")
    return {
        "log levels": [logging.getLogger(name).level for name in logger_names],
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch flags": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "signal handlers": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "process": (dict(os.environ), os.getcwd(), sys.path[:]),
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "warning filters": warnings.filters[:],
    }

def assert_unchanged():
    changed = [name for name, value in get_state().items() if value != initial_state[name]]
    assert not changed, changed

optuna.logging.set_verbosity(optuna.logging.DEBUG)
initial_state = get_state()
from lightning_bio import compare, fit, load, runs, search, sweep
assert_unchanged()
limit = {"trainer": {"max_steps": 1, "deterministic": True}}
with torch.no_grad():
    load(fit("MLP", "XOR", **limit).run_id)
sweep("GliaCNN", "Digits", seeds=2, **limit)
search("MLP", "XOR", {"model.lr": [0.1, 0.2]}, population=2, generations=1, **limit)
assert len(runs()) == 3
assert_unchanged()
"""
SCALED_NETWORK_SOURCE = """
import torch, constants

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x) * constants.SCALE
"""


def create_iris_table():
    iris = load_iris(as_frame=True)
    return iris.data.assign(kind=iris.target_names[iris.target])


@pytest.fixture
def iris():
    return create_iris_table()


@pytest.fixture
def shared_store(shared_cli, monkeypatch):
    """Make the test's calls use the store of `shared_cli`."""
    monkeypatch.chdir(shared_cli.directory)


@pytest.mark.usefixtures("shared_store")
class TestSweepAndFitInOneStore:
    @pytest.fixture(scope="class")
    def fit_run(self, shared_cli):
        return shared_cli.run("fit --model DENN --data Digits --trainer.max_epochs=1")[0]

    @pytest.fixture(scope="class", autouse=True)
    def sweep_runs(self, shared_cli, fit_run):
        return shared_cli.run(
            "sweep --model GliaMLP --model.hidden=[5] --data Digits --trainer.max_epochs=2",
            sweep={"grid": {"model.lr": [0.0, 0.002, 0.01]}, "seeds": 2},
        )

    def test_call_reuses_the_job_of_the_equal_command(self, sweep_runs):
        grid = {"model.lr": np.array([0.0, 0.002, 0.01])}
        table = lightning_bio.sweep(GliaMLP(hidden=[5]), "Digits", grid, seeds=2, **TWO_EPOCHS).runs
        assert table.index.tolist() == [run["run_id"] for run in sweep_runs]
        assert table["val/loss"].tolist() == [run["metrics"]["val/loss"] for run in sweep_runs]
        assert table.attrs["settings"] == ["seed_everything", "model.lr", "data.seed"]

    def test_member_is_loaded_by_its_run_id(self, sweep_runs):
        assert lightning_bio.load(sweep_runs[0]["run_id"]).classes == list(range(10))

    def test_report_defaults_to_the_last_job(self, shared_cli, sweep_runs):
        report = lightning_bio.report(metric="val/loss", output="copy")
        assert report.run_id == shared_cli.get_run(sweep_runs[0]).data.tags["mlflow.parentRunId"]
        assert "val/loss" in Path("copy/index.html").read_text(encoding="utf-8")

    def test_runs_lists_the_latest_job_first(self):
        assert lightning_bio.runs()["kind"].tolist() == ["sweep", "fit"]

    def test_runs_filters_and_sorts_the_networks_of_a_job(self, sweep_runs):
        conditions = ["model.lr>0", "seed_everything=0"]
        table = lightning_bio.runs("sweep 1", where=conditions, sort="val/accuracy")
        assert table.index.tolist() == [sweep_runs[2]["run_id"], sweep_runs[1]["run_id"]]
        assert table.attrs["settings"] == ["model.lr"]

    def test_runs_takes_a_single_condition(self, fit_run):
        table = lightning_bio.runs(networks=True, where="model=DENN")
        assert table.index.tolist() == [fit_run["run_id"]]

    def test_runs_command_filters_the_networks_of_all_jobs(self, shared_cli, fit_run):
        runs = shared_cli.run("runs --networks --where model=DENN")
        assert [run["run_id"] for run in runs] == [fit_run["run_id"]]

    def test_runs_command_prints_scores(self, shared_cli, fit_run):
        assert f"{fit_run['metrics']['val/accuracy']:.3f}" in shared_cli.invoke("runs").stdout

    def test_runs_command_suggests_a_column_for_a_misspelt_one(self, shared_cli):
        assert "val/accuracy" in shared_cli.expect_error("runs --where val/acuracy>0.5")


def test_runs_command_accepts_an_empty_store(cli):
    assert cli.invoke("runs").stdout == "No runs.\n"


def test_dataframe_trains_as_its_csv_file(client, iris):
    iris["mixed"] = ["b", "a", None] * 50
    iris.to_csv("iris.csv", index=False)
    expected = lightning_bio.fit(MLP, Table("iris.csv", "kind"), **TWO_EPOCHS)
    result = lightning_bio.fit(MLP, Table(iris, "kind"), **TWO_EPOCHS)
    pd.testing.assert_frame_equal(result.history, expected.history)
    pd.testing.assert_frame_equal(result.model.predict(iris), expected.model.predict(iris))


def test_sweep_is_reused_until_its_dataframe_is_edited(client, iris):
    def run_sweep():
        return lightning_bio.sweep("MLP", Table(iris, "kind"), **TWO_EPOCHS).run_id

    run_id = run_sweep()
    assert run_sweep() == run_id
    iris.iloc[0, 0] += 1
    assert run_sweep() != run_id


def create_in_memory_data(kind):
    iris = create_iris_table()
    features = iris.iloc[:, :4]
    labels = iris["kind"]
    if kind == "table":
        return Table(iris, "kind")
    if kind == "arrays":
        return Arrays(features.to_numpy(), labels)
    if kind == "split arrays":
        x = features.to_numpy()
        return Arrays(x_train=torch.tensor(x), y_train=labels, x_test=x[:9], y_test=labels[:9])
    dates = pd.date_range("2020-01-01", periods=150)
    return Series(features.set_axis(dates)[::-1], 0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "arrays", "split arrays", "series"])
def test_in_memory_data_are_not_saved_by_a_users_trainer(kind):
    data = create_in_memory_data(kind)
    create_quiet_trainer(max_epochs=1).fit(MLP(), data)
    assert len(json.dumps(dict(data.hparams))) < 1000
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("kind", "expected"), [("table", 30), ("arrays", 30), ("split arrays", 9)])
def test_in_memory_data_have_a_test_split(kind, expected):
    data = create_in_memory_data(kind)
    data.setup("test")
    assert len(data.samples["test"]) == expected


def test_series_in_a_dataframe_is_sorted_by_its_index(iris):
    assert create_in_memory_data("series").splits.test_y[-1] == pytest.approx(iris.iloc[-1, 0])


class TestNetworkInstance:
    @pytest.fixture(scope="class")
    def directory(self, tmp_path_factory, empty_database):
        directory = tmp_path_factory.mktemp("instance")
        shutil.copy(empty_database, directory / "mlflow.db")
        return directory

    @pytest.fixture(scope="class")
    def network(self):
        torch.manual_seed(0)
        return add_glia(nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))).eval()

    @pytest.fixture(scope="class")
    def initial_weight(self, network):
        return network[0].weight.detach().clone()

    @pytest.fixture(scope="class")
    def result(self, directory, network, initial_weight):
        iris = create_iris_table()
        with chdir(directory):
            data = (iris.iloc[:, :4], iris["kind"])
            return lightning_bio.fit(network, data, **TWO_EPOCHS, **{"model.lr": 1e-6})

    def test_run_is_named_after_its_class(self, result):
        assert result.runs["model"].tolist() == ["Sequential"]

    def test_copy_is_trained_from_its_weights(self, result, network, initial_weight):
        assert torch.equal(network[0].weight, initial_weight)
        assert 0 < (result.model.model.network[0].weight - initial_weight).abs().max() < 1e-4

    def test_copy_is_put_in_training_mode(self, result):
        assert result.model.model.network[1].level.any()

    def test_pair_with_a_dataframe_is_matched_by_column_name(self, result, iris):
        expected = result.model.predict(iris)
        pd.testing.assert_frame_equal(result.model.predict(iris.iloc[:, ::-1]), expected)

    @pytest.mark.usefixtures("result", "client")
    def test_checkpoint_needs_trust_in_another_store(self, directory):
        (checkpoint_path,) = directory.rglob("last.ckpt")
        with pytest.raises(InputError, match="StoredNetwork"):
            lightning_bio.load(checkpoint_path)


def test_compare_takes_estimators_and_several_data_sets(client, iris):
    pipeline = make_pipeline(StandardScaler(), SVC())
    models = [partial(MLP, hidden=[4]), pipeline, DecisionTreeClassifier(max_depth=1)]
    data = {"all": Table(iris, "kind"), "two": Table(iris[:100], "kind")}
    table = lightning_bio.compare(data, models, repeats=1, trials=1, **TWO_EPOCHS).verdicts
    assert table["model"].tolist() == ["MLP", "Pipeline", "DecisionTreeClassifier"] * 2
    assert table["score"][1] > 0.9
    assert table["score"][2] == pytest.approx(2 / 3, abs=0.02)  # a stump predicts two classes


def test_callback_instance_is_rejected_in_favour_of_partial(client):
    with pytest.raises(InputError, match=r"partial\(EarlyStopping"):
        lightning_bio.fit("MLP", "XOR", trainer={"callbacks": [EarlyStopping("val/loss")]})


def test_built_in_model_with_weights_is_rejected(client):
    with pytest.raises(InputError, match="start_from"):
        lightning_bio.fit(MLP(input_shape=[2], num_classes=2), "XOR")


def test_unknown_keyword_is_rejected(client):
    with pytest.raises(InputError, match="epochs"):
        lightning_bio.sweep("MLP", "XOR", epochs=3)


def test_diverged_fit_raises(client, iris):
    with pytest.raises(JobFailedError) as error_info:
        lightning_bio.fit(MLP(lr=1e30), Table(iris, "kind"), **TWO_EPOCHS)
    assert [result.outcome for result in error_info.value.results] == [Outcome.DIVERGED]


def test_import_and_calls_preserve_the_global_state(client):
    command = [sys.executable, "-c", GLOBAL_STATE_SCRIPT]  # importing the package is under test
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.fixture
def user_module(client, write_module):
    write_module("constants", "SCALE = 1.0")
    write_module("user_net", SCALED_NETWORK_SOURCE)
    return importlib.import_module("user_net")


def test_sweep_is_resumed_until_an_imported_constant_changes(user_module, iris):
    def run_sweep(**options):
        return lightning_bio.sweep(user_module.Net, Table(iris, "kind"), **options, **TWO_EPOCHS)

    assert run_sweep(resume=True).run_id == run_sweep(resume=True).run_id
    user_module.constants.SCALE = 0.0
    assert run_sweep().runs["val/loss"].item() == pytest.approx(np.log(3))


def test_load_warns_of_an_edited_module(user_module, write_module, iris):
    run_id = lightning_bio.fit(user_module.Net, Table(iris, "kind"), **TWO_EPOCHS).run_id
    write_module("user_net", SCALED_NETWORK_SOURCE.replace("constants.SCALE", "-1"))
    importlib.import_module("user_net")
    with pytest.warns(UserWarning, match="the module user_net"):
        lightning_bio.load(run_id)
