"""A sweep's report: its page in a browser, its files, and the options of `report`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from playwright.sync_api import expect

import lightning_bio
from lightning_bio.analysis.page import write_report_files
from lightning_bio.analysis.sweep import INHERITED_LEARNING_RATE
from lightning_bio.tracking.store import Store
from lightning_bio.train.supervised import DEFAULT_LEARNING_RATE
from tests.reports.support import get_report_path

HOSTILE_NAME = "<script>alert(1)</script>"
PHONE_WIDTH = 390


@pytest.fixture(scope="module")
def runs(shared_cli):
    """The runs of a sweep in which one setting learns and the other does not."""
    return shared_cli.run(
        "sweep --model GliaMLP --data Digits --model.hidden=[8] --model.patience=2 --workers=1",
        sweep={"grid": {"model.lr": [0.0, 0.03]}, "seeds": 6, "name": HOSTILE_NAME},
    )


@pytest.fixture
def report_url(shared_cli, runs):
    return get_report_path(shared_cli).as_uri()


def test_page_shows_job_name_as_text(page, report_url):
    page.goto(report_url)
    assert page.inner_text("h1") == HOSTILE_NAME


def test_page_embeds_its_figures(page, report_url):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(report_url)
    image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) == 4
    assert min(image_widths) > 400
    assert [url for url in requested_urls if not url.startswith("data:")] == [report_url]


@pytest.mark.parametrize("width", [PHONE_WIDTH, 750])
def test_conclusion_is_visible_without_scrolling(page, report_url, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(report_url)
    sentence = page.locator("#answer p", has_text="lr 0.0 → 0.03")
    expect(sentence).to_contain_text("better")
    expect(sentence).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_table_cells_fit_phone_screen(page, report_url):
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 640})
    page.goto(report_url)
    script = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert 0 < max(page.locator("td").evaluate_all(script)) <= PHONE_WIDTH


def test_verdict_caption_names_correction_and_margin(page, report_url):
    page.goto(report_url)
    caption = page.locator("section p").first.inner_text()
    assert "Holm" in caption
    assert "not corrected" in caption
    assert "±0.010" in caption


def test_report_command_prints_verdicts_and_writes_files(shared_cli, runs, tmp_path):
    assert "better" in shared_cli.invoke("report --output", tmp_path).stdout
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert table["verdict"].tolist() == ["baseline", "better"]
    scores = [run["metrics"]["val/accuracy"] for run in runs if run["params"]["model.lr"] > 0]
    assert table["mean"][1] == pytest.approx(np.mean(scores))
    assert r"\begin{tabular}" in (tmp_path / "verdicts.tex").read_text()
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("runs")
def test_other_metric_and_baseline_give_separate_report(shared_cli):
    default_page = get_report_path(shared_cli).read_bytes()
    result = shared_cli.invoke("report --json --metric val/loss --baseline lr=0.03")
    assert [row["verdict"] for row in json.loads(result.stdout)["verdicts"]] == [
        "baseline",
        "worse",
    ]
    assert get_report_path(shared_cli).read_bytes() == default_page


@pytest.mark.usefixtures("runs")
def test_other_metric_leaves_the_stored_report_unchanged(shared_cli):
    default_page = get_report_path(shared_cli).read_bytes()
    assert shared_cli.invoke("report --metric val/loss").exit_code == 0
    assert get_report_path(shared_cli).read_bytes() == default_page


def test_report_without_any_job_is_rejected(cli):
    assert "no sweep" in cli.expect_error("report")


def test_report_of_custom_metric_needs_direction(cli, write_module):
    source = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self, offset: float = 0.0):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.rand(1) / 100)
                self.offset = offset

            def training_step(self, batch):
                return self.weight.sum()

            def validation_step(self, batch):
                self.log("val/lossless", self.offset + self.weight[0], batch_size=1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)
    """
    write_module("custom", source)
    cli.run(
        "sweep --model custom.Model --data Digits --data.train_size=32 --data.val_size=300",
        "--data.batch_size=512 --trainer.max_epochs=1 --workers=1",
        sweep={"grid": {"model.offset": [1.0, 0.0]}, "seeds": 6},
    )
    assert "--direction" in cli.expect_error("report --metric val/lossless")
    cli.run("report --metric val/lossless --direction minimize --output out")
    assert pd.read_csv("out/comparison.csv")["verdict"].tolist() == ["baseline", "better"]


@pytest.mark.usefixtures("cli")
def test_curves_in_memory_are_not_read_from_store(monkeypatch):
    monkeypatch.setattr(Store, "read_history", lambda *_: pytest.fail("read from the store"))
    results = lightning_bio.sweep("MLP", "Spirals", seeds=2, trainer={"max_epochs": 3}, workers=1)
    (line,) = results.figures["curves"].axes[0].lines
    assert pd.Series(line.get_xdata()).dropna().tolist() == [0, 1, 2] * 2


def test_report_covers_seeds_of_earlier_commands(cli):
    command = "sweep --model MLP --data Spirals --trainer.max_epochs=1 --workers=1"
    cli.run(command, "--sweep.seeds=2")
    cli.run(command, "--sweep.seeds=[5]")
    assert "3 of 3 networks" in get_report_path(cli).read_text()


def test_output_directory_loses_only_stale_report_files(cli):
    stale_file = Path("out/verdicts.tex")
    user_file = Path("out/notes.txt")
    write_report_files({stale_file.name: b"an earlier report"}, Path("out"))
    user_file.write_text("notes")
    cli.run("sweep --model MLP --data Spirals --trainer.max_epochs=1 --workers=1")
    cli.run("report --output out")
    assert not stale_file.exists()
    assert user_file.exists()


def test_follow_up_config_has_best_rate_and_each_data_set_once(cli):
    grid = {"model.lr": [1e-6, 0.02], "data.batch_size": [64, 128]}
    cli.run(
        "sweep --model GliaMLP --data Digits --trainer.max_epochs=2 --workers=1",
        sweep={"grid": grid},
    )
    section = yaml.safe_load(get_report_path(cli, "compare.yaml").read_text())["compare"]
    assert list(section["models"]) == ["default MLP", "GliaMLP"]
    assert section["models"]["GliaMLP"]["init_args"]["lr"] == 0.02
    assert len(section["data"]) == 1


def test_follow_up_command_compares_custom_network_by_name(cli, write_module):
    source = """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self, bias: bool = True):
                super().__init__(2, 2, bias)
    """
    write_module("custom", source)
    model = {"class_path": "Classifier", "init_args": {"network": {"class_path": "custom.Net"}}}
    options = "--trainer.max_epochs=1 --workers=1"
    result = cli.invoke("sweep --data Spirals", options, sweep={"grid": {"model": ["MLP", model]}})
    assert cli.list_runs()[0].info.run_name == "sweep 1 MLP, Net on Spirals"
    assert "Classifier" not in result.stdout
    (command,) = (line for line in result.stdout.splitlines() if "compare --config" in line)
    arguments = shlex.split(command)[1:]
    result = cli.invoke(*arguments, options, "--compare.trials=1 --compare.repeats=1 --json")
    assert [row["model"] for row in json.loads(result.stdout)["verdicts"]] == ["MLP", "custom.Net"]


def test_inherited_learning_rate_equals_model_default():
    assert INHERITED_LEARNING_RATE == DEFAULT_LEARNING_RATE
