"""Whole comparisons: their models, their tuning, their scores and their reports."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, RadiusNeighborsRegressor

import lightning_bio
from lightning_bio.analysis.comparison import ComparisonAnalysis
from lightning_bio.analysis.statistics import Flaw
from lightning_bio.analysis.table import ResultsTable
from lightning_bio.data import Table
from tests.compare.support import create_noise_frame, create_product_frame
from tests.support import build_spec

COMPARE = "compare --compare.repeats=1 --workers=1"
DATA = "--data Table --data.path=signs.csv --data.target=y"


def run_comparison(cli, *args, **sections):
    """Run a comparison of one repeat, and return its verdicts by model and its runs.

    The extra arguments `args` and the config `sections` are passed to `cli.invoke`.
    """
    create_product_frame().to_csv(cli.directory / "signs.csv", index=False)
    result = cli.invoke(COMPARE, "--json", *args, **sections)
    assert result.exit_code == 0, result.stderr
    return pd.DataFrame(json.loads(result.stdout)["verdicts"]).set_index("model"), result.runs


def read_results_table(cli):
    """Return the table that the latest comparison in the store of `cli` saved."""
    *_, parent = (run for run in cli.list_runs() if "kind" in run.data.tags)
    path = cli.get_artifact_path({"run_id": parent.info.run_id}, "results.json")
    return ResultsTable.from_json(path.read_text())


def get_flaws(table, model):
    """Return the reason codes that block the verdict on `model` in the results `table`."""
    (scores,) = ComparisonAnalysis(table).data_sets
    result = scores.results[scores.models[model]]
    assert result.verdict == "inconclusive"
    return result.flaws


class TestDefaultModels:
    @pytest.fixture(scope="class")
    @classmethod
    def verdicts(cls, shared_cli):
        return run_comparison(shared_cli, DATA, "--compare.trials=1 --output=default")[0]

    def test_table_gets_networks_controls_and_estimators(self, verdicts):
        assert list(verdicts.index) == [
            "MLP",
            "GliaMLP",
            "DENN",
            "MLP with gain",
            "DNM",
            "MLP of DNM's size",
            "linear model",
            "random forest",
        ]

    def test_linear_model_is_worse_on_nonlinear_task(self, verdicts):
        assert verdicts["score"]["MLP"] > 0.9
        assert verdicts["verdict"]["MLP"] == "baseline"
        assert verdicts["verdict"]["linear model"] == "worse"

    @pytest.mark.usefixtures("verdicts")
    def test_output_directory_has_latex_table(self, shared_cli):
        assert r"$\pm$" in (shared_cli.directory / "default/table.tex").read_text()

    @pytest.mark.usefixtures("verdicts")
    def test_repeated_command_reuses_all_runs(self, shared_cli):
        run_count = len(shared_cli.list_runs())
        stdout = shared_cli.invoke(COMPARE, DATA, "--compare.trials=1").stdout
        assert len(shared_cli.list_runs()) == run_count
        assert "30 of 30" in stdout
        assert "linear model is worse" in stdout


class TestTunedModels:
    """A custom network, which trains for too few epochs, and an estimator."""

    @pytest.fixture(scope="class")
    @classmethod
    def comparison(cls, shared_cli):
        models = {
            "network": build_spec("tests.support.CustomNetwork", width=8),
            "nearest": "sklearn.neighbors.KNeighborsClassifier",
        }
        options = "--trainer.max_epochs=4 --output=tuned"
        return run_comparison(
            shared_cli, DATA, options, compare={"models": models, "name": "tuned"}
        )

    @pytest.fixture
    def verdicts(self, comparison):
        return comparison[0]

    @pytest.fixture
    def network_runs(self, comparison):
        return [run for run in comparison[1] if run["params"]["model"] == "Classifier"]

    def test_each_fold_stores_trial_with_lowest_validation_loss(self, shared_cli, network_runs):
        assert [run["params"]["data.test_fold"] for run in network_runs] == list(range(5))
        for run in network_runs:
            trials = pd.read_csv(shared_cli.get_artifact_path(run, "trials.csv"))
            assert trials["model.lr"].tolist() == [0.00095, 0.003, 0.0095]
            best = trials.loc[trials["val/loss"].idxmin()]
            assert trials.index[trials["selected"]].tolist() == [best.name]
            assert float(shared_cli.get_run(run).data.params["model.lr"]) == best["model.lr"]
            assert run["metrics"]["val/loss"] == pytest.approx(best["val/loss"])

    def test_network_score_is_mean_over_folds(self, verdicts, network_runs):
        expected = np.mean([run["metrics"]["test/accuracy"] for run in network_runs])
        assert verdicts["score"]["network"] == pytest.approx(expected)

    def test_estimator_score_equals_nested_cross_validation(self, shared_cli, verdicts):
        scores = []
        for fold in range(5):
            path = shared_cli.directory / "signs.csv"
            stages = Table(path, "y", test_size=0, test_folds=5, test_fold=fold).samples.values()
            train, val, test = ((stage.x[stage.rows], stage.y[stage.rows]) for stage in stages)
            trials = [KNeighborsClassifier(count).fit(*train) for count in (3, 9, 27)]
            losses = [
                log_loss(val[1], trial.predict_proba(val[0]).clip(1e-7, 1 - 1e-7))
                for trial in trials
            ]
            scores.append(trials[np.argmin(losses)].score(*test))
        assert verdicts["score"]["nearest"] == pytest.approx(np.mean(scores))

    @pytest.mark.usefixtures("comparison")
    def test_unconverged_baseline_blocks_verdict(self, shared_cli):
        assert get_flaws(read_results_table(shared_cli), "nearest") == (Flaw.STILL_IMPROVING,)

    def test_report_counts_selected_learning_rates(self, shared_cli, network_runs):
        settings = pd.read_csv(shared_cli.directory / "tuned/settings.csv").set_index("model")
        assert settings["option"].to_dict() == {"network": "lr", "nearest": "n_neighbors"}
        rates = [run["params"]["model.lr"] for run in network_runs]
        expected = {f"{rate:.3g} ({rates.count(rate)})" for rate in rates}
        assert set(settings["values"]["network"].split(", ")) == expected

    @pytest.mark.usefixtures("comparison")
    def test_rebuilt_report_equals_original(self, shared_cli, tmp_path):
        assert len(shared_cli.run("report tuned --output", tmp_path)) == 10
        for name in ("verdicts.csv", "settings.csv", "table.tex"):
            expected = (shared_cli.directory / "tuned" / name).read_text()
            assert (tmp_path / name).read_text() == expected

    @pytest.mark.usefixtures("comparison")
    def test_report_rejects_other_metric(self, shared_cli):
        assert "--compare.metric" in shared_cli.expect_error("report tuned --metric test/loss")


class TestTimeSeries:
    PRICES = 100 + np.random.default_rng(0).normal(0.3, 1, 300).cumsum()

    @pytest.fixture(scope="class")
    @classmethod
    def verdicts(cls, shared_cli):
        pd.DataFrame({"price": cls.PRICES}).to_csv(shared_cli.directory / "prices.csv", index=False)
        data = "--data Series --data.path=prices.csv --data.target=price --data.window=4"
        models = ["sklearn.dummy.DummyRegressor", "sklearn.linear_model.LinearRegression"]
        options = "--compare.repeats=2 --output=series"
        return run_comparison(shared_cli, data, options, compare={"models": models})[0]

    @pytest.mark.usefixtures("verdicts")
    def test_report_lists_trivial_predictions(self, shared_cli):
        table = pd.read_csv(shared_cli.directory / "series/table.csv")
        assert table["model"].tolist()[2:] == ["constant prediction", "last value"]

    def test_last_value_score_is_rmse_of_differences(self, verdicts):
        fold_errors = np.diff(self.PRICES)[49:].reshape(5, 50)
        expected = np.sqrt(np.square(fold_errors).mean(axis=1)).mean()
        assert verdicts["last_value_score"].iloc[0] == pytest.approx(expected, rel=1e-4)

    def test_constant_score_equals_dummy_regressor(self, verdicts):
        row = verdicts.loc["DummyRegressor"]
        assert row["constant_score"] == pytest.approx(row["score"], rel=1e-4)

    def test_second_repeat_adds_no_evidence(self, shared_cli, verdicts):
        table = read_results_table(shared_cli)
        assert {row.repeat for row in table.rows} == {0, 1}
        first_repeat = replace(table, rows=[row for row in table.rows if row.repeat == 0])
        expected = ComparisonAnalysis(first_repeat).verdicts.iloc[1]
        for name in ("p", "low", "high"):
            assert verdicts[name].iloc[1] == pytest.approx(expected[name])


def test_each_data_set_has_its_own_baseline_and_metric(cli):
    create_product_frame(is_regression=True).to_csv("products.csv", index=False)
    data = [
        {"class_path": "Table", "init_args": {"path": path, "target": "y"}}
        for path in ("signs.csv", "products.csv")
    ]
    models = [
        {"class_path": "MLP", "init_args": {"hidden": hidden, "patience": 5}}
        for hidden in ([], [32])
    ]
    options = "--compare.trials=1 --output=out"
    verdicts, _ = run_comparison(cli, options, compare={"data": data, "models": models})
    assert verdicts[["data", "metric", "verdict"]].to_numpy().tolist() == [
        ["signs", "accuracy", "baseline"],
        ["signs", "accuracy", "better"],
        ["products", "rmse", "baseline"],
        ["products", "rmse", "better"],
    ]
    assert list(pd.read_csv("out/scores.csv")) == ["model", "signs (accuracy)", "products (rmse)"]


def test_lines_of_text_get_recurrent_models(cli):
    Path("names.txt").write_text("\n".join(f"name{number}" for number in range(60)))
    options = "--data Dinosaurs --data.path=names.txt --trainer.max_epochs=1 --compare.trials=1"
    verdicts, runs = run_comparison(cli, options)
    assert list(verdicts.index) == ["RNN", "GliaRNN"]
    assert {run["params"]["data.test_fold"] for run in runs} == set(range(5))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--data=Spirals --compare.models=[MLP]", "compare.models"),
        ("--data=Spirals --compare.metric=rmse", "compare.metric"),
        ("--data=Spirals --model=DENN", "--compare.models"),
        ("--data=tests.support.CustomDataModule", "cannot split"),
    ],
)
def test_invalid_input_is_rejected_before_any_run(cli, options, expected):
    assert expected in cli.expect_error("compare", options)


def test_comparison_with_random_seed_is_reused(cli):
    options = f"{DATA} --seed_everything=true --trainer.max_epochs=1"
    section = {"models": ["sklearn.naive_bayes.GaussianNB", "MLP"], "trials": 1}
    _, first_runs = run_comparison(cli, options, compare=section)
    _, second_runs = run_comparison(cli, options, compare=section)
    assert [run["run_id"] for run in second_runs] == [run["run_id"] for run in first_runs]


@pytest.mark.usefixtures("cli")
def test_other_metric_refits_only_estimator_without_probabilities():
    def list_run_ids(metric):
        models = ["sklearn.linear_model.LogisticRegression", "sklearn.svm.LinearSVC"]
        data = Table(create_noise_frame(), "y")
        results = lightning_bio.compare(data, models, repeats=1, trials=1, metric=metric).results
        return [result.run_id for result in results]

    first_ids = list_run_ids("accuracy")
    second_ids = list_run_ids("balanced_accuracy")
    assert second_ids[:5] == first_ids[:5]
    assert set(second_ids[5:]).isdisjoint(first_ids)


@pytest.mark.usefixtures("cli")
@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
def test_undefined_score_on_one_fold_is_inconclusive():
    frame = create_noise_frame(200, 1)
    frame.loc[0, "x0"] = 20  # an outlier, which has no neighbours
    frame["y"] = np.sin(3 * frame["x0"])
    models = ["sklearn.dummy.DummyRegressor", RadiusNeighborsRegressor(radius=0.3)]
    row = lightning_bio.compare(Table(frame, "y"), models, repeats=1).verdicts.iloc[1]
    assert row["verdict"] == "inconclusive"
    assert np.isnan(row["score"])


def test_model_without_validation_loss_has_no_selected_trial(cli, write_module):
    source = """
        import torch
        from lightning import LightningModule

        class Model(LightningModule):
            def __init__(self, learning_rate: float = 0.01):
                super().__init__()
                self.layer = torch.nn.Linear(3, 2)
                self.learning_rate = learning_rate

            def training_step(self, batch):
                return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

            def test_step(self, batch):
                self.log("test/accuracy", 1.0)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.learning_rate)
    """
    write_module("custom", source)
    options = {"repeats": 1, "trials": 2, "workers": 1, "trainer": {"max_epochs": 1}}
    data = Table(create_noise_frame(), "y")
    results = lightning_bio.compare(data, [GaussianNB(), "custom.Model"], **options).results
    trials = pd.read_csv(results[-1].directory / "trials.csv")
    assert trials["model.learning_rate"].tolist() == [0.0032, 0.032]
    assert get_flaws(read_results_table(cli), "Model") == (Flaw.NO_SELECTION_METRIC,)
