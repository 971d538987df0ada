"""What earlier releases stored still opens. Never regenerate a sample: add one for each format.

Each holds an MLflow store with a checkpoint of each kind of network, a study, an ONNX export, their
inputs, and the probabilities that the release which wrote them predicted.
"""

import html
import json
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import optuna
import pandas as pd
import pytest

import lightning_bio
from lightning_bio.tracking.results import SPANS_VERSIONS_TAG
from tests.commands import CommandLine

SAMPLE_DIRECTORY = Path(__file__).parent
FORMATS = sorted(int(path.parent.name) for path in SAMPLE_DIRECTORY.glob("*/store.tar.xz"))


def read_schema_version(database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        return connection.execute("SELECT version_num FROM alembic_version").fetchone()


def read_json(name):
    return json.loads(Path(name).read_text())


def run_onnx(path, output_names, inputs):
    return onnxruntime.InferenceSession(path).run(output_names, {"inputs": inputs.numpy()})


def predict_probabilities(run_id, source):
    """Return the probabilities of the first three samples of `source`."""
    return lightning_bio.load(run_id).predict(source).iloc[:3, 1:].to_numpy()


@pytest.fixture
def open_sample(tmp_path, monkeypatch, empty_database, forked_python):
    """A function that unpacks a sample in the working directory, and returns its command line."""

    def unpack_sample(version, name="store"):
        with tarfile.open(SAMPLE_DIRECTORY / str(version) / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
        if read_schema_version("mlflow.db") != read_schema_version(empty_database):
            command = [*forked_python, "-m", "mlflow", "db", "upgrade", "sqlite:///mlflow.db"]
            subprocess.run(command, check=True, capture_output=True)
        return CommandLine(tmp_path)

    monkeypatch.setattr("lightning_bio.provenance._hash_package", lambda path: "a later release")
    return unpack_sample


@pytest.mark.parametrize("version", FORMATS)
class TestEveryFormat:
    """The first run in `expected.json` is the winner of the search named "sample"."""

    @pytest.fixture(autouse=True)
    def cli(self, open_sample, version):
        return open_sample(version)

    def test_networks_predict_the_stored_probabilities(self):
        for run in read_json("expected.json"):
            probabilities = predict_probabilities(run["run_id"], run["input"])
            assert probabilities == pytest.approx(np.array(run["probabilities"]), abs=1e-5)

    def test_onnx_export_takes_the_current_encoding(self):
        winner = read_json("expected.json")[0]
        inputs = lightning_bio.load(winner["run_id"]).encode(winner["input"])[:3]
        (probabilities,) = run_onnx("export/model.onnx", ["probabilities"], inputs)
        assert probabilities == pytest.approx(np.array(winner["probabilities"]), abs=1e-5)

    def test_test_scores_are_added_to_the_stored_run(self, cli):
        run_id = read_json("expected.json")[0]["run_id"]
        assert cli.run("test --ckpt_path", run_id)[0]["run_id"] == run_id

    def test_fits_resume_in_their_runs(self, cli):
        for run in read_json("expected.json")[1:]:
            (resumed,) = cli.run("fit --trainer.max_epochs=2 --ckpt_path", run["run_id"])
            assert resumed["run_id"] == run["run_id"]
            assert [step for step, _ in cli.get_history(run, "train/loss")] == [0, 1]

    def test_search_resumes_with_its_genomes_and_reports_the_version_change(self, cli):
        winner = read_json("expected.json")[0]
        result = cli.invoke("search --config search.yaml --search.generations=2 --resume --json")
        assert len(result.runs) == 4
        assert winner["run_id"] in [run["run_id"] for run in result.runs]
        parent_id = cli.get_run(winner).data.tags["mlflow.parentRunId"]
        changes = cli.client.get_run(parent_id).data.tags[SPANS_VERSIONS_TAG]
        assert changes in result.stderr
        (page_path,) = cli.get_artifact_path({"run_id": parent_id}, "").rglob("index.html")
        assert changes in html.unescape(page_path.read_text(encoding="utf-8"))
        for trial in optuna.load_study(study_name="sample", storage="sqlite:///optuna.db").trials:
            assert len(trial.user_attrs["counts:model.glia.0"]) == trial.params["model.hidden.0"]


def test_report_of_the_oldest_search_is_rebuilt(open_sample):
    open_sample(FORMATS[0])
    run_ids = [result.run_id for result in lightning_bio.report("sample").results]
    assert read_json("expected.json")[0]["run_id"] in run_ids


@pytest.mark.parametrize("version", [FORMATS[0], FORMATS[-1]])
def test_new_search_reuses_no_run_of_an_earlier_release(open_sample, version):
    runs = open_sample(version).run("search --config search.yaml --search.name=new")
    assert read_json("expected.json")[0]["run_id"] not in [run["run_id"] for run in runs]


def test_format_3_checkpoint_is_scored_with_its_best_weights(open_sample, monkeypatch):
    cli = open_sample(3)
    monkeypatch.syspath_prepend(Path.cwd())
    (run,) = cli.run("validate --ckpt_path stopped.ckpt --trust")
    assert run["metrics"]["val/loss"] == pytest.approx(read_json("stopped.json")["best"], abs=1e-5)


def test_format_3_checkpoint_resumes_with_a_layers_plain_state(open_sample, monkeypatch):
    cli = open_sample(3)
    monkeypatch.syspath_prepend(Path.cwd())
    (run,) = cli.run(
        "fit --ckpt_path stopped.ckpt --trust --trainer.max_epochs=8 --trainer.callbacks=[]"
    )
    expected = read_json("stopped.json")["after 8 epochs"]
    assert run["metrics"]["train/loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("version", "source"), [(4, "wave.csv"), (5, "shops.csv")])
def test_forecaster_predicts_the_stored_values(open_sample, version, source):
    open_sample(version)
    stored = read_json("forecast.json")
    predictions = lightning_bio.load(stored["run_id"]).predict(source).iloc[-3:].to_numpy()
    assert predictions == pytest.approx(np.array(stored["predictions"]), abs=1e-4)


@pytest.mark.parametrize("version", [4, 5])
def test_forecaster_has_the_stored_validation_error(open_sample, version):
    cli = open_sample(version)
    stored = read_json("forecast.json")
    (run,) = cli.run("validate --ckpt_path", stored["run_id"])
    assert run["metrics"]["val/rmse"] == pytest.approx(stored["rmse"], rel=1e-4)


def test_format_4_onnx_forecaster_takes_the_current_encoding(open_sample):
    open_sample(4)
    stored = read_json("forecast.json")
    inputs = lightning_bio.load(stored["run_id"]).encode("wave.csv")[-3:]
    (predictions,) = run_onnx("forecast/model.onnx", ["predictions"], inputs)
    assert predictions == pytest.approx(np.array(stored["predictions"]), abs=1e-4)


def test_format_5_classifier_keeps_its_logit_offsets_and_grouped_split(open_sample):
    cli = open_sample(5)
    stored = read_json("weighted.json")
    (run,) = cli.run("validate --ckpt_path", stored["run_id"])
    assert run["metrics"]["val/loss"] == pytest.approx(stored["loss"], rel=1e-4)


def test_format_5_onnx_classifier_gives_the_stored_predictions(open_sample):
    open_sample(5)
    expected = pd.read_csv("weighted/predictions.csv")
    model = lightning_bio.load(read_json("weighted.json")["run_id"])
    output_names = ["probabilities", "class_index"]
    probabilities, class_indices = run_onnx(
        "weighted/model.onnx", output_names, model.encode("rare.csv")
    )
    assert probabilities == pytest.approx(expected.iloc[:, 2:].to_numpy(), abs=1e-5)
    assert [model.classes[index] for index in class_indices] == expected["label"].tolist()


def test_format_5_manifest_lets_predictions_be_replaced(open_sample):
    cli = open_sample(5)
    run_id = read_json("weighted.json")["run_id"]
    result = cli.invoke(
        "predict --input=rare.csv --output=weighted/predictions.csv --ckpt_path", run_id
    )
    assert result.exit_code == 0, result.stderr


def test_pickled_networks_that_name_moved_modules_predict(open_sample):
    open_sample(5, "objects")
    for network in read_json("objects.json")["networks"]:
        probabilities = predict_probabilities(network["run_id"], "signs.csv")
        assert probabilities == pytest.approx(np.array(network["probabilities"]), abs=1e-5)


def test_comparison_with_a_run_per_trial_resumes_without_training(open_sample):
    open_sample(5, "objects")
    stored = read_json("objects.json")
    resumed = lightning_bio.compare(
        data={"class_path": "Table", "init_args": {"path": "signs.csv", "target": "y"}},
        models=[{"class_path": name, "init_args": {"hidden": [2]}} for name in ("MLP", "GliaMLP")],
        repeats=1,
        trials=2,
        name="pair",
        trainer={"max_epochs": 2},
        resume=True,
    )
    assert set(resumed.runs.index) <= set(stored["run_ids"])
    for verdicts in (resumed.verdicts, lightning_bio.report("pair").verdicts):
        assert verdicts["score"].tolist() == pytest.approx(stored["scores"])


def test_format_6_results_table_gives_the_stored_verdicts(open_sample):
    open_sample(6)
    expected = read_json("comparison.json")
    verdicts = lightning_bio.report("pair").verdicts
    assert verdicts["model"].tolist() == expected["model"]
    assert verdicts["verdict"].tolist() == expected["verdict"]
    assert verdicts["score"].tolist() == pytest.approx(expected["score"])
