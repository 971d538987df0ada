"""A search's report, and its runs in MLflow."""

import json

import pandas as pd
import pytest
from playwright.sync_api import expect

import lightning_bio
from lightning_bio.analysis.search import SearchAnalysis, list_glia_counts
from tests.reports.mlflow_server import run_mlflow_server
from tests.reports.support import get_report_path, read_job

DESCRIPTION_TAG = "mlflow.note.content"


@pytest.fixture(scope="module")
def winner(shared_cli):
    """The best of ten trials, which is the fewest for which importances are estimated."""
    space = {
        "model.hidden": {"low": 5, "high": 32, "layers": {"low": 1, "high": 3}},
        "model.glia": {"low": 0, "high": 15},
    }
    return shared_cli.run(
        "search --model GliaMLP --data Digits --model.lr=0.01 --trainer.max_epochs=2 --workers=1",
        search={"space": space, "population": 5, "generations": 2, "name": "study"},
    )[0]


def test_report_command_saves_all_figures_and_lists_winner_first(shared_cli, winner, tmp_path):
    assert len(shared_cli.run("report study --output", tmp_path)) == 10
    section_names = {path.stem.split("_")[0] for path in tmp_path.glob("*.png")}
    assert section_names == {"fitness", "curves", "settings", "importance", "glia"}
    first_trial = pd.read_csv(tmp_path / "comparison.csv")["trial"][0]
    assert str(first_trial) == shared_cli.get_run(winner).data.tags["trial"]


@pytest.mark.usefixtures("winner")
def test_conclusion_names_metric_and_direction(shared_cli):
    assert "val/accuracy (higher is better)" in get_report_path(shared_cli).read_text()


def test_other_metric_keeps_ranking(shared_cli, winner):
    analysis = SearchAnalysis(read_job(shared_cli, metric="train/loss"))
    table = next(analysis.iterate_sections()).content
    assert table["train/loss"][0] == pytest.approx(winner["metrics"]["train/loss"])
    assert table["val/accuracy"].is_monotonic_decreasing


@pytest.mark.usefixtures("winner")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        pytest.param("other", "search study", id="unknown job"),
        pytest.param("--metric val/unknown", "val/accuracy", id="unknown metric"),
        pytest.param("--metric test/accuracy", "only 1 of 10", id="test metric"),
    ],
)
def test_invalid_report_arguments_are_rejected(shared_cli, arguments, expected):
    assert expected in shared_cli.expect_error("report", arguments)


@pytest.fixture(scope="module")
def ui_url(shared_cli, winner):
    with run_mlflow_server(shared_cli.directory) as url:
        yield url


def test_ui_compares_trials_and_links_to_winner_and_report(shared_cli, winner, ui_url, page):
    """This is one test because loading MLflow's UI in a new page takes many seconds."""
    tags = shared_cli.get_run(winner).data.tags
    other_trial = "trial 1" if tags["trial"] == "0" else "trial 0"
    page.goto(f"{ui_url}/#/experiments/1/runs?workflowType=machine_learning")
    rows = page.get_by_role("row")
    rows.filter(has_text="study").get_by_role("button").first.click()
    for name in ("(winner)", other_trial):
        rows.filter(has_text=name).get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare", exact=True).click()
    for text in ("Comparing 2 Runs", "model.glia", "val/accuracy"):
        expect(page.get_by_text(text).first).to_be_attached(timeout=60_000)

    page.goto(f"{ui_url}/#/experiments/1/runs/{tags['mlflow.parentRunId']}")
    assert winner["run_id"] in page.get_by_role("link", name="winner's run").get_attribute("href")
    page.goto(f"{ui_url}/{page.get_by_role('link', name='The report').get_attribute('href')}")
    expect(page.frame_locator("iframe").locator("#answer")).to_be_visible(timeout=60_000)


def test_extended_search_updates_winner_and_keeps_users_description(cli):
    command = "search --model MLP --data Digits --trainer.max_epochs=1 --workers=1"
    search = {"space": {"model.hidden": {"low": 2, "high": 32}}, "population": 2}
    first_winner = cli.run(command, search={**search, "generations": 1})[0]
    parent = cli.list_runs()[0]
    assert "model.hidden" not in parent.data.params
    description = parent.data.tags[DESCRIPTION_TAG] + "For the thesis"
    cli.client.set_tag(parent.info.run_id, DESCRIPTION_TAG, description)

    winner = cli.run(command, search={**search, "generations": 4})[0]
    assert winner["run_id"] != first_winner["run_id"]
    parent, *trials = cli.list_runs()
    assert [run.info.run_id for run in trials if "winner" in run.info.run_name] == [
        winner["run_id"]
    ]
    assert json.loads(parent.data.tags["winner.model.hidden"]) == winner["params"]["model.hidden"]
    description = parent.data.tags[DESCRIPTION_TAG]
    assert description.count("index.html") == 1
    assert description.endswith("For the thesis")


def test_search_ranks_custom_metric_by_given_direction(cli, write_module):
    source = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self, offset: float = 0.0):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(1))
                self.offset = offset

            def training_step(self, batch):
                return self.weight.sum()

            def validation_step(self, batch):
                self.log("val/lossless", self.offset, batch_size=1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)
    """
    write_module("custom", source)
    command = "search --model custom.Model --data XOR --trainer.max_epochs=1 --workers=1"
    space = {"model.offset": {"low": 0.0, "high": 1.0}}
    search = {"space": space, "population": 3, "generations": 1, "metric": "val/lossless"}
    assert "--search.direction" in cli.expect_error(command, search=search)
    runs = cli.run(command, search={**search, "direction": "maximize"})
    scores = [run["metrics"]["val/lossless"] for run in runs]
    assert scores[0] == max(scores)
    assert "val/lossless (higher is better)" in get_report_path(cli).read_text()


def test_page_counts_pruned_trials_separately(cli):
    search = {
        "space": {"model.lr": {"low": 1e-6, "high": 0.03, "log": True}},
        "population": 6,
        "generations": 1,
        "sampler": "RandomSampler",
        "pruner": {"class_path": "optuna.pruners.ThresholdPruner", "init_args": {"lower": 0.3}},
    }
    cli.run("search --model MLP --data Digits --trainer.max_epochs=6 --workers=1", search=search)
    counts = lightning_bio.runs(networks=True)["outcome"].value_counts()
    assert set(counts.index) == {"finished", "pruned"}
    page = get_report_path(cli).read_text()
    assert f"{counts['pruned']} trials were pruned" in page
    assert f"{counts['finished']} of 6 trials finished; {counts['pruned']} pruned" in page


@pytest.mark.parametrize(
    ("glia", "expected"),
    [
        (2, [[2, 2], [2]]),
        ([1, 3], [[1, 1], [3]]),
        ([[0, 1], 3], [[0, 1], [3]]),
        ([4, 5, 6], [[4, 5], [6]]),
    ],
)
def test_glia_counts_are_expanded_to_neurons(glia, expected):
    assert list_glia_counts({"model.hidden": [2, 1], "model.glia": glia}) == expected
