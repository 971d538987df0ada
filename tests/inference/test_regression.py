"""Regression and forecasting through `fit`, `test`, `predict`, `export` and `search`."""

import json
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

from lightning_bio.data import Table
from lightning_bio.models import MLP
from tests.data.table_support import write_csv
from tests.inference.prediction_support import export_model, load_model
from tests.support import create_quiet_trainer

HOUSE_OPTIONS = "--data Table --data.path=houses.csv"
SERIES_OPTIONS = "--data Series --data.path=wave.csv --data.target=y --data.window=6"
SWARM_OPTIONS = "--model.particles=20 --model.iterations=30"
# The model's arguments, and the targets.
REGRESSORS = {
    "MLP": ("MLP", ["price"]),
    "GliaMLP": ("GliaMLP", ["price", "rate"]),
    "DNM": ("DNM", ["price", "rate"]),
    "DNM by swarm": (f"DNM --model.method=swarm {SWARM_OPTIONS}", ["price"]),
    "SingleBranch": (f"SingleBranch {SWARM_OPTIONS}", ["price"]),
}


def create_houses(seed=0):
    """Return a table drawn from `seed`, whose targets `price` and `rate` differ by 10^7 in scale."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"area": rng.uniform(30, 200, 300), "town": rng.choice(["a", "b"], 300)})
    town_premium = np.where(frame.town == "b", 50_000, 0)
    frame["price"] = 2000 * frame.area + town_premium + rng.normal(0, 5000, 300)
    frame["rate"] = 1e-4 * frame.area + rng.normal(0, 2e-4, 300)
    return frame


NEW_HOUSES = create_houses(seed=1)


@dataclass
class TrainedRegressor:
    targets: list[str]
    run: dict
    predictions: np.ndarray
    """(rows, targets) for `NEW_HOUSES`, from the `predict` command."""


@pytest.fixture(scope="module")
def train_regressor(shared_cli):
    """A function that trains one of `REGRESSORS`, once for the whole module."""
    write_csv(create_houses(), shared_cli.directory / "houses.csv")
    write_csv(NEW_HOUSES, shared_cli.directory / "new.csv")
    regressors = {}

    def train_once(name):
        if name not in regressors:
            arguments, targets = REGRESSORS[name]
            target = f"[{','.join(targets)}]" if len(targets) > 1 else targets[0]
            (run,) = shared_cli.run(
                "fit --model", arguments, HOUSE_OPTIONS, "--data.target", target
            )
            output_path = shared_cli.directory / f"{run['run_id']}.csv"
            shared_cli.run(
                "predict --input new.csv --ckpt_path", run["run_id"], "--output", output_path
            )
            predictions = pd.read_csv(output_path, index_col="sample").to_numpy()
            regressors[name] = TrainedRegressor(targets, run, predictions)
        return regressors[name]

    return train_once


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressor_beats_the_constant_baseline(train_regressor, name):
    metrics = train_regressor(name).run["metrics"]
    assert metrics["val/r2"] > 0.9
    assert metrics["constant/val/r2"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", REGRESSORS)
def test_run_has_a_plot_of_predicted_against_true_values(shared_cli, train_regressor, name):
    path = shared_cli.get_artifact_path(train_regressor(name).run, "val/predicted_vs_true.svg")
    assert ElementTree.parse(path).getroot().tag.endswith("svg")


@pytest.mark.parametrize("name", REGRESSORS)
def test_score_and_predictions_are_in_the_targets_units(shared_cli, train_regressor, name):
    regressor = train_regressor(name)
    (run,) = shared_cli.run("test --data.path=new.csv --ckpt_path", regressor.run["run_id"])
    expected = root_mean_squared_error(NEW_HOUSES[regressor.targets], regressor.predictions)
    assert run["metrics"]["test/rmse"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["MLP", "DNM"])
def test_onnx_model_names_its_targets_and_predicts_in_their_units(
    shared_cli, train_regressor, name
):
    regressor = train_regressor(name)
    model = load_model(shared_cli, regressor.run)
    session = onnxruntime.InferenceSession(export_model(shared_cli, model, "onnx") / "model.onnx")
    (actual,) = session.run(["predictions"], {"inputs": model.encode(NEW_HOUSES).numpy()})
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["lightning_bio"])

    assert actual == pytest.approx(regressor.predictions, rel=1e-4)
    assert metadata["targets"] == regressor.targets


@pytest.mark.parametrize("name", ["MLP", "DNM"])
def test_mlflow_model_predicts_in_the_targets_units(shared_cli, train_regressor, name):
    from mlflow import pyfunc

    regressor = train_regressor(name)
    export_directory = export_model(shared_cli, load_model(shared_cli, regressor.run))
    actual = pyfunc.load_model(export_directory / "mlflow_model").predict(NEW_HOUSES)
    assert actual.to_numpy() == pytest.approx(regressor.predictions, rel=1e-5)


def test_search_and_report_minimize_rmse(cli):
    write_csv(create_houses(), "houses.csv")
    search = {
        "space": {"model.lr": {"low": 1e-6, "high": 0.03, "log": True}},
        "population": 10,
        "generations": 1,
    }
    best, *_, worst = cli.run(
        f"search --model DENN {HOUSE_OPTIONS} --data.target=price --trainer.max_epochs=5",
        search=search,
    )
    assert best["metrics"]["val/rmse"] < worst["metrics"]["val/rmse"] / 2
    assert "val/rmse (lower is better)" in cli.invoke("report").stdout


@pytest.mark.slow
def test_lightning_trainer_scales_a_test_table_as_the_training_table():
    houses = create_houses()
    model = MLP()
    trainer = create_quiet_trainer(max_epochs=30)
    trainer.fit(model, Table(write_csv(houses, "houses.csv"), "price"))

    large_houses = Table(write_csv(houses.query("area > 150"), "large.csv"), "price")
    (scores,) = trainer.test(model, large_houses, verbose=False)
    assert scores["test/rmse"] < 10_000


@pytest.mark.parametrize("name", ["MLP", "GliaLSTM", "GliaRNN", "DNM"], scope="class")
class TestSineForecast:
    """Forecasts at horizon 2, from a file of 400 steps whose latest row is first."""

    WAVE = 100 + 10 * np.sin(np.arange(402) / 3)

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, shared_cli, name):
        dates = pd.date_range("2020-01-01", periods=400)
        frame = pd.DataFrame({"date": dates, "y": cls.WAVE[:400]})
        write_csv(frame[::-1], shared_cli.directory / "wave.csv")
        options = "--data.horizon=2 --model.lr=0.01 --trainer.max_epochs=30"
        return shared_cli.run("fit --model", name, SERIES_OPTIONS, options)[0]

    def test_model_beats_the_last_value(self, run):
        # Two steps change the wave by 20 sin(1/3) cos(phase).
        expected_rmse = 20 * np.sin(1 / 3) / 2**0.5
        assert run["metrics"]["last_value/val/rmse"] == pytest.approx(expected_rmse, rel=0.05)
        assert run["metrics"]["val/rmse"] < 1.5

    def test_last_forecast_is_beyond_the_end_of_the_file(self, shared_cli, run):
        forecasts = load_model(shared_cli, run).predict(shared_cli.directory / "wave.csv")

        assert len(forecasts) == 395
        assert forecasts.index[-1] == 2  # the line after the header
        assert forecasts["prediction"].iloc[-1] == pytest.approx(self.WAVE[401], abs=2.5)


class TestExtendedSeries:
    """A model of 300 steps at horizon 20, and a file with 20 more steps."""

    @pytest.fixture(scope="class")
    @classmethod
    def run_id(cls, shared_cli):
        frame = pd.DataFrame({"t": np.arange(320), "y": np.random.default_rng(0).normal(size=320)})
        write_csv(frame[:300], shared_cli.directory / "short.csv")
        write_csv(frame, shared_cli.directory / "longer.csv")
        options = "--data.path=short.csv --data.horizon=20 --trainer.max_epochs=1"
        return shared_cli.run("fit --model MLP", SERIES_OPTIONS, options)[0]["run_id"]

    def test_test_command_prints_the_last_value_baseline(self, shared_cli, run_id):
        assert "last value" in shared_cli.invoke("test --ckpt_path", run_id).stdout

    def test_only_forecasts_after_all_training_targets_are_scored(self, shared_cli, run_id):
        result = shared_cli.invoke("test --data.path=longer.csv --ckpt_path", run_id)
        assert " 80 of " in result.stdout

    def test_another_window_is_an_error(self, shared_cli, run_id):
        command = "test --data.path=longer.csv --data.window=3 --ckpt_path"
        assert "data.window=6" in shared_cli.expect_error(command, run_id)
