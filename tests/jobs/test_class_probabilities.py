"""Class weights change the predicted class, and leave the mean probabilities at the prevalences."""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch.testing import assert_close

import lightning_bio
from lightning_bio.train.supervised import fit_logit_biases
from lightning_bio.train.tasks import Classification
from tests.inference.prediction_support import get_probabilities

CLASS_NAMES = np.array(["p", "q", "r"])
TWO_CLASSES = (0.97, 0.03)
THREE_CLASSES = (0.9, 0.06, 0.04)
TABLE = "--data Table --data.path=train.csv --data.target=y"
MLP = "MLP --model.hidden=[8] --model.lr=0.01 --trainer.max_epochs=4"
MLP_WITHOUT_VALIDATION = f"{MLP} --data.val_size=0"
DNM = "DNM --trainer.max_epochs=8"
SWARM = "SingleBranch --model.particles=20 --model.iterations=20 --trainer.max_epochs=1"


class Case(NamedTuple):
    model: str
    class_weights: str
    prevalences: tuple[float, ...]
    signal: float = 1.5


CASES = {
    "mlp_auto_no_signal": Case(MLP, "auto", TWO_CLASSES, signal=0),
    "mlp_balanced": Case(MLP, "balanced", TWO_CLASSES),
    "mlp_named_weight": Case(MLP, '{"q":20}', THREE_CLASSES),
    "mlp_without_validation": Case(MLP_WITHOUT_VALIDATION, "balanced", TWO_CLASSES),
    "dnm_auto": Case(DNM, "auto", TWO_CLASSES),
    "dnm_balanced": Case(DNM, "balanced", THREE_CLASSES),
    "swarm_auto_no_signal": Case(SWARM, "auto", TWO_CLASSES, signal=0),
    "swarm_balanced": Case(SWARM, "balanced", THREE_CLASSES),
}


def create_table(prevalences, *, signal=1.5, seed=0):
    """Return 3,000 rows in which class k shifts the mean of feature k by `signal`."""
    rng = np.random.default_rng(seed)
    counts = np.round(np.array(prevalences) * 3000).astype(int)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    features = rng.normal(size=(len(labels), 3)) + signal * np.eye(3)[labels]
    return pd.DataFrame(features.round(3), columns=list("abc")).assign(y=CLASS_NAMES[labels])


def predict_with_run(cli, run, inputs):
    return lightning_bio.load(cli.get_artifact_path(run)).predict(inputs)


@pytest.fixture(scope="module")
def train_case(shared_cli):
    """A function that trains a case once, and returns its metrics, predictions and test labels."""

    @cache
    def train_and_predict(name):
        case = CASES[name]
        arrays = {}
        for seed, stage in enumerate(("train", "test")):
            table = create_table(case.prevalences, signal=case.signal, seed=seed)
            arrays[f"x_{stage}"] = table.drop(columns="y").to_numpy()
            arrays[f"y_{stage}"] = table.y.to_numpy(str)
        np.savez(shared_cli.directory / f"{name}.npz", **arrays)
        (run,) = shared_cli.run(
            f"sweep --sweep.test=true --data Arrays --data.path={name}.npz",
            "--data.batch_size=32 --data.val_size=0.2 --data.scaling=feature",
            f"--data.class_weights={case.class_weights} --model {case.model}",
        )
        predictions = predict_with_run(shared_cli, run, arrays["x_test"])
        return run["metrics"], predictions, arrays["y_test"]

    return train_and_predict


@pytest.fixture(scope="module")
def mlp_run(shared_cli):
    """An MLP that was trained on `create_table(TWO_CLASSES)` with the default class weights."""
    create_table(TWO_CLASSES).to_csv(shared_cli.directory / "train.csv", index=False)
    (run,) = shared_cli.run("fit --model", MLP, TABLE)
    return run


@pytest.fixture
def predictor(shared_cli, mlp_run):
    return lightning_bio.load(shared_cli.get_artifact_path(mlp_run))


@pytest.fixture
def checkpoint_without_offsets(shared_cli, mlp_run, tmp_path):
    checkpoint = torch.load(shared_cli.get_artifact_path(mlp_run), weights_only=True)
    del checkpoint["hyper_parameters"]["target_summary"]["logit_offsets"]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    return tmp_path / "old.ckpt"


@pytest.mark.parametrize("name", CASES)
def test_mean_probabilities_match_prevalences(train_case, name):
    _, predictions, _ = train_case(name)
    mean_probabilities = get_probabilities(predictions).mean(0)
    assert mean_probabilities == pytest.approx(CASES[name].prevalences, rel=0.25)


@pytest.mark.parametrize("name", CASES)
def test_balanced_accuracy_matches_the_predicted_labels(train_case, name):
    metrics, predictions, labels = train_case(name)
    expected = balanced_accuracy_score(labels, predictions.label)
    assert metrics["test/balanced_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.signal])
class TestWithSignal:
    def test_auc_matches_the_probabilities(self, train_case, name):
        metrics, predictions, labels = train_case(name)
        expected = roc_auc_score(pd.get_dummies(labels), get_probabilities(predictions))
        assert metrics["test/auc"] == pytest.approx(expected, abs=1e-4)

    def test_weighted_decision_beats_the_most_probable_class(self, train_case, name):
        metrics, predictions, labels = train_case(name)
        most_probable = CLASS_NAMES[get_probabilities(predictions).argmax(1)]
        assert metrics["test/balanced_accuracy"] > balanced_accuracy_score(labels, most_probable)


def test_metrics_of_the_test_command_match_predictions(shared_cli, mlp_run, predictor):
    table = create_table(TWO_CLASSES, seed=1)
    table.to_csv(shared_cli.directory / "new.csv", index=False)
    (run,) = shared_cli.run("test --data.path=new.csv --ckpt_path", mlp_run["run_id"])
    predictions = predictor.predict(table)
    expected_accuracy = balanced_accuracy_score(table.y, predictions.label)
    assert run["metrics"]["test/balanced_accuracy"] == pytest.approx(expected_accuracy)
    expected_auc = roc_auc_score(table.y, predictions["p(q)"])
    assert run["metrics"]["test/auc"] == pytest.approx(expected_auc, abs=1e-4)


@pytest.mark.parametrize(
    "model", [MLP, MLP_WITHOUT_VALIDATION, SWARM], ids=["mlp", "mlp_without_validation", "swarm"]
)
def test_population_member_equals_a_single_run(cli, model):
    table = create_table(THREE_CLASSES)
    table.to_csv("train.csv", index=False)
    options = f"{TABLE} --model {model}"
    member, _ = cli.run("sweep --sweep.seeds=2 --sweep.vary_data=false", options)
    (single_run,) = cli.run("fit", options)
    assert "population" in cli.get_run(member).data.tags["plan"]
    # Only `fit` extracts a neuron's rules.
    metrics = single_run["metrics"]
    expected = {name: metrics[name] for name in metrics if not name.startswith("rules/")}
    assert member["metrics"] == pytest.approx(expected, abs=1e-3)
    pd.testing.assert_frame_equal(
        predict_with_run(cli, member, table), predict_with_run(cli, single_run, table), atol=1e-3
    )


def test_logits_and_class_indices_match_predict(predictor):
    table = create_table(TWO_CLASSES)
    predictions = predictor.predict(table)
    inputs = predictor.encode(table)
    with torch.no_grad():
        probabilities = predictor(inputs).softmax(1).numpy()
        _, class_indices = predictor.classify(inputs)
    assert probabilities == pytest.approx(get_probabilities(predictions), abs=1e-5)
    assert CLASS_NAMES[class_indices].tolist() == predictions.label.tolist()


def test_onnx_export_matches_predict(shared_cli, mlp_run, predictor):
    table = create_table(TWO_CLASSES)
    predictions = predictor.predict(table)
    result = shared_cli.invoke("export --format=onnx --ckpt_path", mlp_run["run_id"])
    assert result.exit_code == 0
    session = onnxruntime.InferenceSession(shared_cli.directory / "export/model.onnx")
    probabilities, class_indices = session.run(
        ["probabilities", "class_index"], {"inputs": predictor.encode(table).numpy()}
    )
    assert probabilities == pytest.approx(get_probabilities(predictions), abs=1e-5)
    assert CLASS_NAMES[class_indices].tolist() == predictions.label.tolist()


def test_checkpoint_without_offsets_keeps_its_labels(predictor, checkpoint_without_offsets):
    table = create_table(TWO_CLASSES)
    predictions = lightning_bio.load(checkpoint_without_offsets).predict(table)
    assert predictions.label.equals(predictor.predict(table).label)
    assert (predictions["p(q)"] > 0.5).equals(predictions.label == "q")


def test_resuming_calibrates_a_checkpoint_without_offsets(cli, checkpoint_without_offsets):
    create_table(TWO_CLASSES).to_csv("train.csv", index=False)
    (run,) = cli.run("fit --trainer.max_epochs=5 --ckpt_path", checkpoint_without_offsets)
    predictions = predict_with_run(cli, run, create_table(TWO_CLASSES))
    assert predictions["p(q)"].mean() == pytest.approx(0.03, rel=0.25)


def test_outputs_beyond_the_class_count_are_omitted_from_predictions(cli):
    table = create_table(TWO_CLASSES)
    table.to_csv("train.csv", index=False)
    (run,) = cli.run("fit --model", MLP, TABLE, "--model.num_classes=10")
    predictions = predict_with_run(cli, run, table)
    assert predictions.columns.tolist() == ["label", "p(p)", "p(q)"]
    assert get_probabilities(predictions).mean(0) == pytest.approx(TWO_CLASSES, rel=0.25)


def test_logit_biases_recover_known_intercepts():
    logits = torch.randn(50_000, 3)
    intercepts = torch.tensor([0.0, -4.0, -2.0])
    labels = torch.multinomial((logits + intercepts).softmax(1), 1)[:, 0]
    biases = fit_logit_biases(logits.softmax(1), labels)
    assert (biases - biases[0]).tolist() == pytest.approx(intercepts.tolist(), abs=0.1)
    frequencies = labels.bincount() / len(labels)
    assert_close((logits + biases).softmax(1).mean(0), frequencies, atol=1e-4, rtol=0)


def test_class_without_samples_gets_a_small_bias():
    probabilities = torch.tensor([0.99, 0.01]).expand(30, -1)
    biases = fit_logit_biases(probabilities, torch.zeros(30, dtype=torch.long))
    assert -1 < biases[1] - biases[0] < 0


def test_converted_log_probabilities_are_scored_by_the_weighted_decision():
    probabilities = torch.randn(3, 500).softmax(0)
    labels = torch.multinomial(probabilities.t(), 1)[:, 0]
    weights = [1.0, 6.0, 2.5]
    task = Classification({"weights": weights})
    scores = task.compute_all_metrics(task.convert_log_probabilities(probabilities.log()), labels)
    decisions = (probabilities.t() * torch.tensor(weights)).argmax(1)
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, decisions))
    expected_auc = roc_auc_score(labels, probabilities.t(), multi_class="ovr")
    assert scores["auc"] == pytest.approx(expected_auc, abs=1e-5)
