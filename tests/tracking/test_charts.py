import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from lightning_bio import charts

NAMES = ["_a <b> & $x_{1$", "猫\x00", "c" * 60]
LABELS = ["_a <b> & $x_{1$", "猫", f"{'c' * 19}…{'c' * 20}"]
NEURON_OPTIONS = "--model DNM --data Spirals --trainer.max_epochs=2"
BASIC_FILES = {"config.yaml", "checkpoints/last.ckpt", "val/confusion_matrix.csv"}
CHART_FILES = {"val/confusion_matrix.svg", "val/roc_curve.svg", "rules.txt", "regions.png"}

pytestmark = pytest.mark.slow


def read_texts(svg):
    elements = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [element.text for element in elements]


@pytest.mark.filterwarnings("error")
def test_confusion_matrix_shows_counts_and_escaped_class_names():
    counts = np.array([[11, 12, 0], [0, 0, 0], [17, 18, 19]])
    texts = read_texts(charts.draw_confusion_matrix(counts, NAMES))
    assert texts[-9:] == [str(count) for count in counts.flat]
    assert [texts.count(label) for label in LABELS] == [2, 2, 2]


def test_equal_charts_give_identical_files():
    counts = np.eye(2, dtype=int)
    assert charts.draw_confusion_matrix(counts, "ab") == charts.draw_confusion_matrix(counts, "ab")


@pytest.mark.filterwarnings("error")
def test_each_roc_curve_is_labelled_with_its_area():
    rates = np.array([0, 0.5, 1])
    texts = read_texts(charts.draw_roc_curves([(name, 0.5, rates, rates) for name in NAMES]))
    assert texts[-3:] == [f"{label} (AUC 0.500)" for label in LABELS]


@pytest.mark.filterwarnings("error")
def test_constant_and_non_finite_predictions_are_drawn():
    true = np.ones((5, 3))
    predicted = true * [1, np.nan, np.inf]
    texts = read_texts(charts.draw_predicted_against_true(true, predicted, NAMES))
    assert set(LABELS) <= set(texts)


def test_region_is_drawn_at_its_coordinates():
    lower_right = np.array([[False, True], [False, False]])
    bounds = (np.zeros(2), np.ones(2))
    png = charts.draw_regions({"": lower_right}, bounds, np.zeros((1, 2)), np.zeros(1), "xy", "a")
    image = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
    is_white = (image[np.ix_([100, 330], [170, 400])] == 255).all(2)
    assert is_white.tolist() == [[True, True], [True, False]]


def list_files(cli, run):
    directory = cli.get_artifact_path(run, "")
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths}


def test_fit_draws_charts_and_extracts_rules(cli):
    (run,) = cli.run("fit", NEURON_OPTIONS)
    assert list_files(cli, run) >= CHART_FILES


@pytest.fixture(scope="module")
def sweep_runs(shared_cli):
    return shared_cli.run("sweep --sweep.seeds=2", NEURON_OPTIONS)


def test_sweep_member_has_scores_but_no_charts(shared_cli, sweep_runs):
    assert list_files(shared_cli, sweep_runs[0]) == BASIC_FILES
    assert "constant/val/accuracy" in sweep_runs[0]["metrics"]


def test_validate_adds_charts_and_rules_to_a_sweep_member(shared_cli, sweep_runs):
    run = sweep_runs[1]
    result = shared_cli.invoke("validate --ckpt_path", run["run_id"])
    assert list_files(shared_cli, run) == BASIC_FILES | CHART_FILES
    rules = shared_cli.get_artifact_path(run, "rules.txt").read_text()
    assert rules.splitlines()[0] in result.stdout
    assert "agree" in rules


def test_search_draws_charts_only_for_its_winner(cli):
    space = {"model.lr": {"low": 0.01, "high": 0.5}}
    winner, other = cli.run(
        "search --model MLP --data XOR --trainer.max_epochs=1",
        search={"space": space, "population": 2, "generations": 1},
    )
    assert "test/roc_curve.svg" in list_files(cli, winner)
    assert not [name for name in list_files(cli, other) if name.endswith(".svg")]
