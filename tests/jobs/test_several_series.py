"""Every command on a table of several series."""

import numpy as np
import pandas as pd
import pytest

import lightning_bio
from lightning_bio.data import Series
from lightning_bio.errors import InputError
from tests.data.table_support import write_csv
from tests.inference.prediction_support import export_model, load_model

DATA = "--data Series --data.path=sales.csv --data.target=y --data.window=3 --data.series_id=store"
OPTIONS = f"{DATA} --trainer.max_epochs=1"


def create_sales(step_count=60):
    """Return 3 interleaved series of `step_count` steps each.

    Their slopes are 1, 2 and 3, so the mean error of the last-value baseline is 2.
    """
    steps, indices = np.divmod(np.arange(3 * step_count), 3)
    stores = indices + 1
    return pd.DataFrame({"store": stores, "t": steps, "y": stores * (steps + 100.25)})


@pytest.fixture(scope="module")
def sales_cli(shared_cli):
    write_csv(create_sales(), shared_cli.directory / "sales.csv")
    return shared_cli


@pytest.fixture(scope="module")
def run(sales_cli):
    return sales_cli.run("fit --model MLP", OPTIONS)[0]


@pytest.fixture(scope="module")
def model(sales_cli, run):
    return load_model(sales_cli, run)


def test_last_value_baseline_uses_the_same_series(run):
    assert run["metrics"]["last_value/val/mae"] == pytest.approx(2, abs=1e-3)


def test_test_command_continues_the_run(sales_cli, run):
    assert sales_cli.run("test --ckpt_path", run["run_id"])[0]["run_id"] == run["run_id"]


def test_longer_table_is_scored_after_the_trained_steps_of_each_series(sales_cli, run):
    write_csv(create_sales(70), sales_cli.directory / "longer.csv")
    result = sales_cli.invoke("test --data.path=longer.csv --ckpt_path", run["run_id"])
    assert f" {3 * (70 - 48)} of " in result.stdout


def test_each_series_is_forecast_as_if_alone(model):
    sales = create_sales(5)
    expected = pd.concat(model.predict(rows) for _, rows in sales.groupby("store"))

    pd.testing.assert_frame_equal(model.predict(sales), expected)
    assert expected.index.tolist() == [6, 9, 12, 7, 10, 13, 8, 11, 14]


def test_windows_across_a_gap_get_no_forecast(model):
    assert model.predict(create_sales(5).drop(3)).index.tolist() == [12, 7, 10, 13, 8, 11, 14]


def test_prediction_requires_the_series_id(model):
    with pytest.raises(InputError, match="no column 'store'"):
        model.predict(create_sales(5).drop(columns="store"))


def assert_export_forecasts_alike(cli, model, sales):
    from mlflow import pyfunc

    actual = pyfunc.load_model(export_model(cli, model) / "mlflow_model").predict(sales)
    pd.testing.assert_frame_equal(actual.set_index("sample"), model.predict(sales))


def test_export_forecasts_each_series(sales_cli, model):
    assert_export_forecasts_alike(sales_cli, model, create_sales())


def test_export_of_a_frame_without_times_forecasts_each_series(cli):
    sales = create_sales().drop(columns="t")
    data = Series(sales, "y", 3, series_id="store")
    model = lightning_bio.fit("MLP", data, trainer={"max_epochs": 1}).model
    assert_export_forecasts_alike(cli, model, sales)


def test_sweep_scores_the_baseline_in_each_fold(sales_cli):
    runs = sales_cli.run("sweep --model MLP --sweep.folds=2 --sweep.test=true", OPTIONS)
    scores = [run["metrics"]["last_value/test/mae"] for run in runs]
    assert scores == pytest.approx([2, 2], abs=1e-3)


def test_compare_accepts_a_network_and_an_estimator(sales_cli):
    compare = {"models": ["MLP", "sklearn.linear_model.Ridge"], "trials": 1, "repeats": 1}
    assert sales_cli.run("compare", OPTIONS, compare=compare)
