"""The default stopping rule, the final weights, the metrics and the class weights of a run."""

import json
import re
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import confusion_matrix, log_loss

import lightning_bio
from tests.support import ROOT, build_spec
from tests.train.sweeps import SMALL_DIGITS, train_network, train_sweep

pytestmark = pytest.mark.slow

TABLE = "--data Table --data.path=t.csv --data.target=y"
MODEL_CHECKPOINT = "lightning.pytorch.callbacks.ModelCheckpoint"


def create_patient_table(row_count, prevalence=0.5, seed=0):
    """Return `row_count` rows of four features and a label `y`, drawn from `seed`.

    The positive label has the probability `prevalence`, and needs escaping in XML.
    """
    rng = np.random.default_rng(seed)
    is_ill = rng.random(row_count) < prevalence
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)).round(3), columns=list("abcd"))
    return frame.assign(a=frame.a + 1.5 * is_ill, y=np.where(is_ill, "<ill>", "healthy"))


def write_table(frame, directory="."):
    """Write `frame` as the file that `TABLE` names, and return the equivalent options."""
    path = Path(directory, "t.csv").resolve()
    frame.to_csv(path, index=False)
    return {"data": "Table", "data.path": str(path), "data.target": "y"}


def extract_rules(network):
    model, data = network.load_model_and_data()
    return model.build_artifacts(data)["rules.txt"]


# Stopping and best weights


@pytest.fixture(scope="module")
def converged_run(shared_cli):
    """A run with no limit, and its validation and training losses. Tests must not continue it."""
    (run,) = shared_cli.run("fit --model MLP --data Digits")
    validation_losses = dict(shared_cli.get_history(run, "val/loss"))
    return run, validation_losses, dict(shared_cli.get_history(run, "train/loss"))


def test_run_with_no_limit_converges(shared_cli, converged_run):
    run, validation_losses, _ = converged_run
    assert run["metrics"]["val/accuracy"] > 0.95
    assert 10 < len(validation_losses) < 400
    assert "still_improving" not in shared_cli.get_run(run).data.tags


def test_final_scores_are_those_of_the_best_epoch(converged_run):
    run, validation_losses, training_losses = converged_run
    best_epoch = int(run["metrics"]["best/epoch"])
    assert validation_losses[best_epoch] == min(validation_losses.values())
    assert run["metrics"]["val/loss"] == pytest.approx(validation_losses[best_epoch])
    assert run["metrics"]["train/loss"] == training_losses[best_epoch]


def test_validating_the_best_weights_reuses_their_run(shared_cli, converged_run):
    run, _, _ = converged_run
    (validated,) = shared_cli.run("validate --ckpt_path", run["run_id"])
    assert validated["run_id"] == run["run_id"]


def test_further_epochs_without_stopping_go_to_a_new_run(shared_cli, converged_run):
    run, _, training_losses = converged_run
    checkpoint = shared_cli.get_artifact_path(run).read_bytes()
    epoch_count = len(training_losses) + 40  # more than the default patience
    (longer,) = shared_cli.run(f"fit --trainer.max_epochs={epoch_count} --ckpt_path", run["run_id"])
    assert max(dict(shared_cli.get_history(longer, "train/loss"))) == epoch_count - 1
    assert longer["run_id"] != run["run_id"]
    assert shared_cli.get_artifact_path(run).read_bytes() == checkpoint


def test_default_stopping_gives_members_the_metrics_of_single_networks():
    options = {"model": "GliaMLP", **write_table(create_patient_table(300))}
    for seed, member in enumerate(train_sweep(options, seeds=2, test=True)):
        seeds = {"seed_everything": seed, "data.seed": seed}
        (single,) = train_sweep(options | seeds, test=True)
        assert member.plan.member_count == 2
        assert member.metrics == pytest.approx(single.metrics, abs=0.02)
        assert {"val/auc", "test/sensitivity", "constant/test/f1"} <= member.metrics.keys()


def test_run_that_max_epochs_ends_early_is_marked_as_still_improving(cli):
    result = cli.invoke("fit --model MLP --data XOR --trainer.max_epochs=3")
    (run,) = cli.list_runs()
    assert len(cli.get_history({"run_id": run.info.run_id}, "val/loss")) == 3
    assert run.data.tags["still_improving"] == "true"
    assert "improving" in result.stdout


def test_lr_decay_needs_a_limit(cli):
    message = cli.expect_error("fit --model MLP --data Digits --model.lr_decay=0.1")
    assert "trainer.max_epochs" in message


def test_without_validation_data_the_training_loss_is_monitored():
    network = train_network({"model": "MLP", "data": "Digits", "data.val_size": 0})
    assert network.result.tags["selected_on"] == "train/loss"
    assert network.metrics["train/accuracy"] == 1


def test_without_validation_data_the_final_loss_is_that_of_the_best_epoch():
    network = train_network({"model": "MLP", "model.lr": 0.3, "data": "Digits", "data.val_size": 0})
    losses = network.get_history("train/loss")
    assert network.metrics["best/epoch"] < max(losses) - 1
    assert network.metrics["train/loss"] == min(losses.values())


def test_best_scores_are_of_the_final_weights_with_several_validations_per_epoch():
    options = {"model": "MLP", "model.lr": 0.1, "model.patience": 4, **SMALL_DIGITS}
    metrics = train_network(options | {"trainer.val_check_interval": 1}).metrics
    for name in ("val/loss", "val/accuracy"):
        assert metrics[f"best/{name}"] == pytest.approx(metrics[name])


def test_monitored_checkpoint_selects_the_final_weights():
    frame = create_patient_table(200)
    callback = build_spec(MODEL_CHECKPOINT, monitor="val/auc", mode="max")
    options = {"model": "MLP", "model.lr": 0.03, **write_table(frame)}
    network = train_network(options | {"trainer.max_epochs": 8, "trainer.callbacks": [callback]})
    areas = network.get_history("val/auc")
    assert network.metrics["val/auc"] == max(areas.values()) > areas[7]
    (best_path,) = network.checkpoint_path.parent.glob("epoch*.ckpt")
    expected = lightning_bio.load(best_path).predict(frame)
    pd.testing.assert_frame_equal(
        lightning_bio.load(network.checkpoint_path).predict(frame), expected
    )


def test_checkpoint_that_would_keep_the_worst_weights_is_rejected(cli):
    trainer = {"callbacks": [build_spec(MODEL_CHECKPOINT, monitor="val/auc", mode="min")]}
    message = cli.expect_error("fit --model MLP --data XOR", trainer=trainer)
    assert "ModelCheckpoint" in message
    assert "mode=min" in message


def test_config_of_format_3_keeps_its_defaults(cli):
    write_table(create_patient_table(400, prevalence=0.05))
    with tarfile.open(ROOT / "tests/formats/3/store.tar.xz") as archive:
        entries = [entry for entry in archive if entry.name.endswith("/config.yaml")]
        configs = [yaml.safe_load(archive.extractfile(entry)) for entry in entries]

    def find_section(name, class_name):
        sections = (config[name] for config in configs)
        return next(section for section in sections if section["class_path"].endswith(class_name))

    config = {"model": find_section("model", "MLP"), "data": find_section("data", "Table")}
    config["data"]["init_args"] |= {"path": "t.csv", "target": "y"}
    Path("old.yaml").write_text(json.dumps(config))
    (run,) = cli.run("fit --config old.yaml")
    assert len(cli.get_history(run, "train/loss")) == 10
    assert run["params"]["data.class_weights"] == "none"
    assert run["params"]["model.activation"] == "sigmoid"


# Rare classes, calibration and rules


@pytest.mark.parametrize(
    "model_options",
    [
        {"model": "MLP"},
        {"model": "DNM"},
        {"model": "SingleBranch", "model.particles": 20, "model.iterations": 20},
    ],
    ids=lambda options: options["model"],
)
def test_default_class_weights_detect_a_rare_class(model_options):
    network = train_network(model_options | write_table(create_patient_table(2000, 0.05)))
    patients = create_patient_table(2000, 0.05, seed=1)
    labels = lightning_bio.load(network.checkpoint_path).predict(patients).label
    assert (labels[patients.y == "<ill>"] == "<ill>").mean() > 0.3


@pytest.fixture(scope="module")
def rare_class_run(shared_cli):
    write_table(create_patient_table(600, prevalence=0.1), shared_cli.directory)
    (run,) = shared_cli.run(f"fit --model DNM {TABLE}")
    return run


def test_scores_and_confusion_matrix_match_the_predictions(shared_cli, rare_class_run):
    patients = create_patient_table(600, prevalence=0.1, seed=1)
    patients.to_csv(shared_cli.directory / "new.csv", index=False)
    (tested,) = shared_cli.run("test --data.path=new.csv --ckpt_path", rare_class_run["run_id"])
    predictor = lightning_bio.load(shared_cli.get_artifact_path(rare_class_run))
    counts = confusion_matrix(patients.y, predictor.predict(patients).label)
    stored_path = shared_cli.get_artifact_path(tested, "test/confusion_matrix.csv")
    majority_fraction = (patients.y == "healthy").mean()
    assert counts.min() > 0
    assert pd.read_csv(stored_path, index_col=0).to_numpy().tolist() == counts.tolist()
    assert tested["metrics"]["test/sensitivity"] == pytest.approx(counts[0, 0] / counts[0].sum())
    assert tested["metrics"]["constant/test/accuracy"] == pytest.approx(majority_fraction)


@pytest.mark.parametrize("chart", ["confusion_matrix", "roc_curve"])
def test_chart_shows_the_class_name(shared_cli, rare_class_run, chart):
    path = shared_cli.get_artifact_path(rare_class_run, f"val/{chart}.svg")
    assert "<ill>" in "".join(ElementTree.parse(path).getroot().itertext())


def test_run_of_a_branched_neuron_stores_its_rules(shared_cli, rare_class_run):
    assert "<ill>" in shared_cli.get_artifact_path(rare_class_run, "rules.txt").read_text()


def test_validation_accepts_another_positive_class(shared_cli, rare_class_run):
    run_id = rare_class_run["run_id"]
    (validated,) = shared_cli.run("validate --data.positive=healthy --ckpt_path", run_id)
    assert validated["metrics"]["val/sensitivity"] == rare_class_run["metrics"]["val/specificity"]


def test_testing_rejects_other_class_weights(shared_cli, rare_class_run):
    command = "test --data.class_weights=balanced --ckpt_path"
    assert "class_weights" in shared_cli.expect_error(command, rare_class_run["run_id"])


def test_calibration_lowers_the_log_loss_and_changes_no_label():
    options = {"model": "SingleBranch", "model.iterations": 100, "trainer.max_epochs": 1}
    options |= write_table(create_patient_table(1000))
    patients = create_patient_table(3000, seed=1)
    networks = train_sweep(options, grid={"model.calibrate": [True, False]})
    calibrated, uncalibrated = (
        lightning_bio.load(network.checkpoint_path).predict(patients) for network in networks
    )
    assert calibrated.label.equals(uncalibrated.label)
    uncalibrated_loss = log_loss(patients.y, uncalibrated.iloc[:, 1:])
    assert log_loss(patients.y, calibrated.iloc[:, 1:]) < uncalibrated_loss


def test_validating_calibrated_weights_reuses_their_run(shared_cli, rare_class_run):
    (validated,) = shared_cli.run("validate --ckpt_path", rare_class_run["run_id"])
    assert validated["run_id"] == rare_class_run["run_id"]


@pytest.mark.parametrize(
    ("positive", "condition", "support"), [("ill", "cp is not 4", 224), ("well", "cp is 4", 32)]
)
def test_rules_describe_the_positive_class(positive, condition, support):
    categories = np.arange(400) % 8
    frame = pd.DataFrame({"cp": categories, "y": np.where(categories == 4, "well", "ill")})
    options = {"model": "DNM", "model.branches": 1, **write_table(frame)}
    network = train_network(options | {"data.categorical": "cp", "data.positive": positive})
    rule, training_statistics, *_ = extract_rules(network).splitlines()
    assert rule == f"if {condition}: class {positive}"
    assert re.findall(r"\d+", training_statistics) == [str(support), "256", "100"]


def test_rule_states_that_it_holds_for_a_missing_value():
    dose = np.where(np.arange(400) % 4, np.arange(400) % 101, np.nan)
    frame = pd.DataFrame({"dose": dose, "site": "a", "y": ~(dose < 30)})
    options = {"model": "DNM", "model.branches": 1, **write_table(frame), "data.keep": "dose"}
    rules = extract_rules(train_network(options))
    assert re.match(r"if \(dose > (29|30)[.\d]* or missing\)", rules)


# Augmentation


@pytest.fixture(scope="module")
def augmentation_options():
    return {
        "model": "MLP",
        "model.dropout": 0.1,
        "model.lr": 0.02,
        "trainer.max_epochs": 3,
        "data": "Digits",
        "data.train_size": 100,
        "data.augment": [{"RandomRotation": {"degrees": 30}}],
    }


@pytest.fixture(scope="module")
def augmented_network(augmentation_options, tmp_path_factory):
    """The first network of a sweep with augmentation."""
    return train_sweep(augmentation_options, tmp_path_factory.mktemp("augmented"), seeds=2)[0]


def test_augmented_network_trains_alone(augmented_network):
    assert augmented_network.plan.member_count == 1
    assert "at random" in augmented_network.plan.grouping_reason


def test_augmentation_is_reproducible(augmentation_options, augmented_network):
    expected = train_network(augmentation_options).metrics
    assert augmented_network.metrics == pytest.approx(expected, abs=1e-4)


def test_augmentation_raises_the_training_loss(augmentation_options, augmented_network):
    plain = train_network(augmentation_options | {"data.augment": None})
    assert augmented_network.metrics["train/loss"] > plain.metrics["train/loss"] + 0.1


# A search over folds and seeds


@pytest.fixture(scope="module")
def run_search(shared_cli):
    """A function that runs a search of 3 trials, each on 2 folds with 2 seeds."""
    create_patient_table(200).to_csv(shared_cli.directory / "search.csv", index=False)
    search = {
        "name": "folds",
        "space": {"model.lr": {"low": 0.001, "high": 0.1}},
        "metric": "val/auc",
        "population": 3,
        "generations": 1,
        "folds": 2,
        "seeds": 2,
    }
    command = "search --model MLP --data Table --data.path=search.csv --data.target=y"
    return lambda: shared_cli.run(command, "--trainer.max_epochs=3 --workers=1", search=search)


@pytest.fixture(scope="module")
def search_runs(run_search):
    runs = run_search()
    return pd.DataFrame(
        {"run_id": run["run_id"], **run["params"], **run["metrics"]} for run in runs
    )


def test_search_trains_each_trial_on_each_fold_and_seed(search_runs):
    distinct_runs = search_runs.drop_duplicates(["model.lr", "data.fold", "seed_everything"])
    assert len(distinct_runs) == len(search_runs) == 12


def test_search_ranks_trials_by_their_mean_score(search_runs):
    means = search_runs.groupby("model.lr")["val/auc"].mean().sort_values(ascending=False)
    assert search_runs["mean/val/auc"][:3].tolist() == pytest.approx(means.tolist())


def test_search_tests_only_the_winner(search_runs):
    assert search_runs["test/auc"].notna().tolist() == [True] + [False] * 11


def test_repeated_search_reuses_all_runs(run_search, search_runs):
    assert {run["run_id"] for run in run_search()} == set(search_runs["run_id"])


@pytest.mark.usefixtures("search_runs")
def test_search_report_shows_the_mean_score(shared_cli):
    assert "mean/val/auc" in shared_cli.invoke("report folds").stdout
