"""The papers' experiments, their tuning, and the tables that store their results."""

from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.resolving import complete_config, resolve_config
from lightning_bio.errors import InputError
from lightning_bio.reproduce.protocol import NO_SAMPLE, ExperimentPart, PaperExperiment
from lightning_bio.reproduce.reproduction import PAPERS
from lightning_bio.reproduce.runner import LEARNING_RATES, ExperimentRunner

FIXED_RATE = 1e-4
EXPERIMENT = PaperExperiment(
    name="digits",
    config_name="glia/sweep_digits",
    overrides={"trainer.max_epochs": 2, "model.activation": "sigmoid", "model.hidden": [2]},
    settings={"tuned": {"model.glia": 0}, "fixed": {"model.lr": FIXED_RATE}},
    seed_count=2,
    tuning_metric="val/accuracy",
    candidates={"tuned": [{"model.hidden": [1]}, {"model.hidden": [30]}]},
)
VALID_TABLE = pd.DataFrame(
    {"setting": ["tuned"] * 2 + ["fixed"] * 2, "seed": [0, 1] * 2, "sample": NO_SAMPLE, "epochs": 2}
)


@pytest.mark.slow
@pytest.mark.parametrize("paper", PAPERS)
@pytest.mark.parametrize("scale", ["long", "paper"])
def test_large_scales_have_valid_configs_and_five_seeds(paper, scale):
    for experiment in PAPERS[paper].iterate_experiments(scale):
        assert experiment.seed_count >= 5
        *_, last_overrides = experiment.settings.values()
        assert resolve_config(experiment.fit_config, last_overrides)["model"]


@pytest.mark.slow
def test_single_branch_controls_have_similar_parameter_counts():
    _, *spiral_experiments = PAPERS["single-branch"].iterate_experiments("quick")
    parameter_counts = []
    for experiment in spiral_experiments:
        for overrides in experiment.settings.values():
            config = complete_config(resolve_config(experiment.config, overrides))
            model, _ = build_model_and_data(config)
            parameter_counts.append(sum(parameter.numel() for parameter in model.parameters()))
    assert parameter_counts == [24, 24, 24, 24, 22]


def test_valid_table_is_loaded():
    VALID_TABLE.to_csv("digits.csv", index=False)
    part = ExperimentPart(EXPERIMENT, "Digits")
    part.load_table(Path())
    assert part.table.equals(VALID_TABLE)


@pytest.mark.parametrize(
    "table",
    [
        pytest.param(pd.concat([VALID_TABLE, VALID_TABLE]), id="duplicate rows"),
        pytest.param(VALID_TABLE[1:], id="missing row"),
        pytest.param(VALID_TABLE.assign(epochs=7), id="other epochs"),
        pytest.param(VALID_TABLE[["seed"]], id="missing columns"),
    ],
)
def test_invalid_table_is_rejected(table):
    table.to_csv("digits.csv", index=False)
    with pytest.raises(InputError, match=r"digits\.csv"):
        ExperimentPart(EXPERIMENT, "Digits").load_table(Path())


class TestTuning:
    @pytest.fixture(scope="class")
    @classmethod
    def runner(cls, shared_cli):
        return ExperimentRunner("paper", shared_cli.directory, {"workers": 1})

    @pytest.fixture(scope="class")
    @classmethod
    def table(cls, runner):
        part = ExperimentPart(EXPERIMENT, "Digits")
        with chdir(runner.directory):
            runner.run_part(part)
        return part.table

    @pytest.fixture
    def tuned_row(self, table):
        return table[table["setting"] == "tuned"].iloc[0]

    @pytest.fixture
    def scores_by_rate(self, runner, table):
        """The scores of the best candidate on the tuning seed."""
        return {
            result.params["model.lr"]: result.metrics["val/accuracy"]
            for result in runner.results
            if result.params["seed_everything"] >= EXPERIMENT.seed_count
            and result.params["model.hidden"] == [30]
        }

    def test_best_candidate_is_selected(self, tuned_row):
        assert tuned_row["tuned"] == "hidden=[30]"

    def test_best_rate_is_selected(self, tuned_row, scores_by_rate):
        score = scores_by_rate[tuned_row["learning rate"]]
        assert score == max(scores_by_rate.values())
        assert tuned_row["tuning score"] == pytest.approx(score, abs=1e-5)

    def test_range_grows_until_both_adjacent_rates_are_tried(self, tuned_row, scores_by_rate):
        rate = tuned_row["learning rate"]
        assert rate > max(EXPERIMENT.initial_learning_rates)
        index = LEARNING_RATES.index(rate)
        assert set(LEARNING_RATES[index - 1 : index + 2]) <= scores_by_rate.keys()

    def test_explicit_rate_is_not_tuned(self, table):
        assert set(table["learning rate"][table["setting"] == "fixed"]) == {FIXED_RATE}

    def test_table_equals_its_file(self, runner, table):
        path = runner.directory / "parts/digits.csv"
        assert table.equals(pd.read_csv(path, dtype={"sample": str}))

    @pytest.mark.usefixtures("table")
    def test_each_seed_has_its_own_data_seed(self, runner):
        for result in runner.results:
            assert result.params["data.seed"] == result.params["seed_everything"]
