"""Which contrasts of a sweep get a verdict, and how its runs are stored."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_bio.analysis.statistics import Flaw
from lightning_bio.analysis.sweep import SweepAnalysis
from tests.commands import CommandLine
from tests.reports.support import read_job

SWEEP = "sweep --model GliaMLP --data Digits --model.hidden=[8] --model.patience=2 --workers=1"
RATE_GRID = {"model.lr": [0.0, 0.03]}


def get_results_by_setting(job):
    return {contrast.setting.name: result for contrast, result in SweepAnalysis(job).comparisons}


def assert_blocked(result, flaw):
    assert flaw in result.flaws
    assert result.verdict == "inconclusive"
    assert np.isnan(result.p)


class TestLearningRateSweep:
    """One sweep, whose rates diverge, do not learn, learn, and explode."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def stdout(cls, shared_cli):
        grid = {"model.lr": [1e30, 0.0, 0.03, 1e6]}
        return shared_cli.invoke(SWEEP, sweep={"grid": grid, "seeds": 6, "test": True}).stdout

    def test_output_names_the_divergence(self, stdout):
        assert "diverged" in stdout

    def test_diverged_setting_is_not_reference(self, shared_cli):
        row = SweepAnalysis(read_job(shared_cli)).verdicts.set_index("setting").loc["lr=0.03"]
        assert row["against"] == "lr=0.0"
        assert row["verdict"] == "better"

    @pytest.mark.parametrize(
        ("setting", "flaw"), [("lr=1e+30", Flaw.NOT_FINISHED), ("lr=1000000.0", Flaw.EXPLODED)]
    )
    def test_failed_training_blocks_verdict(self, shared_cli, stdout, setting, flaw):
        result = get_results_by_setting(read_job(shared_cli))[setting]
        assert_blocked(result, flaw)
        assert result.requirement in " ".join(stdout.split())

    def test_fixed_test_set_blocks_verdict(self, shared_cli):
        job = read_job(shared_cli, metric="test/accuracy")
        assert_blocked(get_results_by_setting(job)["lr=0.03"], Flaw.SHARED_SPLITS)

    def test_three_seeds_block_verdict(self, shared_cli):
        job = read_job(shared_cli, include=lambda result: result.params["data.seed"] < 3)
        assert_blocked(get_results_by_setting(job)["lr=0.03"], Flaw.FEW_SPLITS)


@pytest.mark.parametrize(
    ("options", "grid", "flaw"),
    [
        pytest.param(
            "--sweep.seeds=5 --sweep.vary_data=false --trainer.max_epochs=1",
            RATE_GRID,
            Flaw.SHARED_SPLITS,
            id="same data seed",
        ),
        pytest.param(
            "--sweep.seeds=5 --trainer.max_epochs=3",
            RATE_GRID,
            Flaw.STILL_IMPROVING,
            id="few epochs",
        ),
        pytest.param(
            "--sweep.seeds=5 --model.lr=1e-6",
            {"model.glia": [0, 10]},
            Flaw.STILL_IMPROVING,
            id="low learning rate",
        ),
        pytest.param(
            "--trainer.max_epochs=1",
            [{"model.lr": [0.0], "model.glia": [1]}, {"model.lr": [0.03], "model.glia": [0]}],
            Flaw.SEVERAL_OPTIONS,
            id="two options differ",
        ),
    ],
)
def test_blocked_verdict_is_printed_with_follow_up_command(cli, options, grid, flaw):
    stdout = cli.invoke(SWEEP, options, sweep={"grid": grid}).stdout
    (result,) = get_results_by_setting(read_job(cli)).values()
    assert_blocked(result, flaw)
    assert result.requirement in " ".join(stdout.split())
    assert "lightning-bio compare --config" in stdout


def test_same_samples_in_another_order_are_one_split(cli, write_module):
    source = """
        import lightning, torch
        from torch.utils.data import DataLoader, TensorDataset

        class Data(lightning.LightningDataModule):
            def __init__(self, seed: int = 0):
                super().__init__()
                self.x = torch.arange(40.0)[:, None]
                self.order = torch.randperm(20, generator=torch.Generator().manual_seed(seed))

            def build_loader(self, rows):
                return DataLoader(TensorDataset(self.x[rows], rows % 2), 20)

            def train_dataloader(self):
                return self.build_loader(self.order)

            def val_dataloader(self):
                return self.build_loader(self.order + 20)
    """
    write_module("custom", source)
    command = "sweep --model MLP --data custom.Data --trainer.max_epochs=1 --workers=1"
    stdout = cli.invoke(command, sweep={"grid": RATE_GRID, "seeds": 2}).stdout
    (result,) = get_results_by_setting(read_job(cli)).values()
    assert_blocked(result, Flaw.SHARED_SPLITS)
    assert "compare.yaml" not in stdout  # compare cannot split a custom DataModule


def test_contrasts_change_one_option_within_one_data_set(cli):
    grid = {"data": ["XOR", "Spirals"], "model.glia": [0, 1], "model.alpha": [0.1, 0.2]}
    cli.run(SWEEP, "--trainer.max_epochs=1", sweep={"grid": grid})
    job = read_job(cli)
    contrasts = SweepAnalysis(job).verdicts.query("verdict != 'baseline'")
    assert set(contrasts["change"]) == {"glia 0 → 1", "alpha 0.1 → 0.2"}
    assert len(contrasts) == 8
    for row in contrasts.itertuples():
        (assignment,) = set(row.setting.split()) - set(row.against.split())
        assert assignment.split("=")[0] == row.change.split()[0]
    assert "glia 1 → 0" in set(SweepAnalysis(job, "glia=1").verdicts["change"])


def test_seeds_vary_data_seed_unless_disabled(cli):
    options = "--model MLP --data Spirals --data.seed=3 --seed_everything=7 --trainer.max_epochs=1"
    sweep = f"sweep --sweep.seeds=3 --workers=1 {options}"
    runs = cli.run(sweep)
    assert [run["params"]["data.seed"] for run in runs] == [3, 4, 5]
    assert runs[0]["params"] == cli.run("fit", options)[0]["params"]
    shared_data_runs = cli.run(sweep, "--sweep.vary_data=false")
    assert [run["params"]["data.seed"] for run in shared_data_runs] == [3, 3, 3]
    assert cli.run(sweep, "--resume") == runs


class TestTwoSweeps:
    """Two sweeps of the same grid, which differ in a fixed option."""

    @pytest.fixture(scope="class")
    @classmethod
    def cli(cls, tmp_path_factory, empty_database):
        directory = tmp_path_factory.mktemp("sweeps")
        shutil.copy(empty_database, directory / "mlflow.db")
        cli = CommandLine(directory, changes_directory=True)
        for width in (4, 5):
            options = f"--model.hidden=[{width}] --trainer.max_epochs=1"
            cli.run(SWEEP, options, sweep={"grid": {"model.glia": [0, 2]}, "folds": 2})
        return cli

    @pytest.fixture
    def parents(self, cli):
        return [run for run in cli.list_runs() if "kind" in run.data.tags]

    @pytest.fixture
    def members(self, cli):
        return [run for run in cli.list_runs() if "kind" not in run.data.tags]

    def test_jobs_are_numbered(self, parents):
        names = [parent.info.run_name for parent in parents]
        assert names == ["sweep 1 GliaMLP on Digits", "sweep 2 GliaMLP on Digits"]

    def test_setting_tags_are_distinct_across_jobs(self, members):
        assert len({member.data.tags["setting"] for member in members}) == 4

    def test_parent_logs_only_fixed_options(self, parents):
        params = parents[0].data.params
        assert params["model.hidden"] == "[4]"
        assert params.keys().isdisjoint({"model.glia", "data.fold", "data.folds"})

    def test_member_logs_only_varied_options_as_metrics(self, members):
        names = [name for name in members[0].data.metrics if "setting" in name]
        assert names == ["setting/model.glia"]

    def test_report_finds_job_by_number(self, cli):
        assert cli.run("report", Path("sweep 1"))[0]["params"]["model.hidden"] == [4]
