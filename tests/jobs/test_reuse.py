"""When a job reuses earlier runs, and when it trains again."""

import os
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from PIL import Image

from lightning_bio import provenance
from lightning_bio.config.builders import command_scope, get_shared_data
from lightning_bio.config.resolving import resolve_config
from lightning_bio.train.steps import TaskSteps
from tests.jobs.support import (
    XOR_FIT,
    XOR_SEARCH,
    XOR_SWEEP,
    get_parent_run,
    get_tags,
    interrupt_command,
    list_run_ids,
)
from tests.support import create_fruit_table

TABLE_OPTIONS = "--model MLP --data Table --data.path=fruit.csv --data.target=kind"
TABLE_SWEEP = f"sweep {TABLE_OPTIONS} --trainer.max_epochs=1"
USER_NETWORK_SWEEP = (
    "sweep --model Classifier --model.network nets.Net --data XOR --trainer.max_epochs=2"
)
USER_DATA_SWEEP = "sweep --model MLP --data custom.Data --trainer.max_epochs=1"
NETWORK_TEMPLATE = """
import json, pathlib
from torch import nn

class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        {statement}
        return super().forward(x) * {scale}
"""
PARQUET_DATAMODULE_SOURCE = """
import lightning, pyarrow.parquet, torch

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        y = torch.tensor(pyarrow.parquet.read_table("y" + ".parquet")["y"].to_pylist())
        return torch.utils.data.DataLoader(list(zip(torch.eye(len(y)), y)), 2, shuffle=True)
"""
GENERATOR_DATAMODULE_SOURCE = """
import lightning, torch

class Data(lightning.LightningDataModule):
    input_shape = (2,)
    num_classes = 2

    def train_dataloader(self):
        return ((torch.ones(2, 2), torch.arange(2)) for _ in range(9))
"""
FILE_EDITING_CALLBACK_SOURCE = """
import lightning, shutil

class Hook(lightning.Callback):
    def on_train_start(self, trainer, model):
        shutil.copyfile("edited.csv", "fruit.csv")
"""
# The cross-entropy of two equal logits.
ZERO_OUTPUT_LOSS = pytest.approx(np.log(2))


def assert_disjoint_runs(first_runs, second_runs):
    assert set(list_run_ids(first_runs)).isdisjoint(list_run_ids(second_runs))


def simulate_upgrade(monkeypatch):
    monkeypatch.setattr(provenance, "_hash_package", lambda path: "another release")


def write_fruit_table(seed, path="fruit.csv"):
    create_fruit_table(seed).to_csv(path, index=False)


def write_names(path, prefix):
    Path(path).write_text("\n".join(f"{prefix}{index}" for index in range(30)))


@pytest.fixture
def constant_ctime(monkeypatch):
    """Make `st_ctime` constant, as on Windows, where it is the time of creation."""
    real_stat = os.stat

    def stat_with_constant_ctime(path, **options):
        values, fields = real_stat(path, **options).__reduce__()[1]
        return os.stat_result(values, {**fields, "st_ctime": 1.0, "st_ctime_ns": 10**9})

    monkeypatch.setattr(os, "stat", stat_with_constant_ctime)


class TestUnchangedJob:
    def test_more_seeds_extend_a_sweep_with_a_drawn_seed(self, cli):
        command = f"{XOR_SWEEP} --seed_everything=true"
        first_runs = cli.run(command, "--sweep.seeds=2")
        result = cli.invoke(command, "--sweep.seeds=3 --json")
        assert result.runs[:2] == first_runs
        assert len(cli.list_runs()) == 4
        assert "2 of 3" in result.stderr

    def test_finished_sweep_is_reused_on_any_devices(self, cli, monkeypatch):
        command = f"{XOR_SWEEP} --seed_everything=true --sweep.seeds=2"
        runs = cli.run(command)
        monkeypatch.delattr(TaskSteps, "score_batch")  # so that any training would fail
        assert cli.run(command, "--trainer.devices=2") == runs

    def test_fresh_starts_a_job_that_later_commands_reuse(self, cli, monkeypatch):
        first_runs = cli.run(XOR_SWEEP)
        fresh_runs = cli.run(XOR_SWEEP, "--fresh")
        assert_disjoint_runs(fresh_runs, first_runs)
        assert cli.run(XOR_SWEEP) == fresh_runs
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        assert cli.run(XOR_SWEEP, "--fresh") == fresh_runs

    def test_fresh_with_resume_is_rejected(self, cli):
        assert "--fresh and --resume" in cli.expect_error(XOR_SWEEP, "--fresh --resume")


class TestUserCode:
    def test_finished_job_is_reused_only_with_resume(self, cli, write_module):
        scale = "json.loads(pathlib.Path('scale.json').read_text())"
        write_module("nets", NETWORK_TEMPLATE.format(statement="", scale=scale))
        Path("scale.json").write_text("1")
        (first_run,) = cli.run(USER_NETWORK_SWEEP)
        assert cli.run(USER_NETWORK_SWEEP, "--sweep.seeds=2 --resume")[0] == first_run
        assert "spans_versions" not in get_tags(cli, get_parent_run(cli, first_run))

        Path("scale.json").write_text("0")
        result = cli.invoke(USER_NETWORK_SWEEP, "--json")
        assert result.runs[0]["metrics"]["val/loss"] == ZERO_OUTPUT_LOSS
        assert "--resume" in result.stderr

    @pytest.mark.parametrize(("is_edited", "run_count"), [(False, 2), (True, 4)])
    def test_interrupted_job_continues_unless_an_imported_module_changed(
        self, cli, write_module, is_edited, run_count
    ):
        source = NETWORK_TEMPLATE.format(statement="from helper import SCALE", scale="SCALE")
        write_module("nets", source)
        write_module("helper", "SCALE = 1")
        interrupt_command(cli, USER_NETWORK_SWEEP, save_index=0)
        write_module("helper", "SCALE = 0" if is_edited else "SCALE = 1")
        result = cli.invoke(USER_NETWORK_SWEEP, "--json")
        assert len(cli.list_runs()) == run_count
        assert ("the module helper" in result.stderr) is is_edited

    def test_edited_callback_starts_a_new_version(self, cli, write_module):
        for value in (1, 0):
            write_module("hooks", f"import lightning\nclass Hook(lightning.Callback): x = {value}")
            result = cli.invoke(XOR_SWEEP, "--trainer.callbacks+=hooks.Hook --json")
        assert "the module hooks" in result.stderr
        assert len(cli.list_runs()) == 4

    def test_edited_class_in_the_search_space_starts_a_new_study(self, cli, write_module):
        command = "search --model Classifier --model.network torch.nn.Identity --data XOR"
        space = {"model.network": ["nets.Net"]}
        search = {"space": space, "population": 2, "generations": 1, "name": "study"}
        for scale in (1, 0):
            write_module("nets", NETWORK_TEMPLATE.format(statement="", scale=scale))
            winner, _ = cli.run(command, "--trainer.max_epochs=1", search=search)
        assert winner["metrics"]["val/loss"] == ZERO_OUTPUT_LOSS
        assert optuna.get_all_study_names("sqlite:///optuna.db") == ["study", "study@2"]


class TestChangedData:
    def test_each_version_of_a_table_has_its_job_and_report(self, cli):
        runs_by_command = []
        for seed in (0, 1, 0):
            write_fruit_table(seed)
            runs_by_command.append(cli.run(TABLE_SWEEP))
        original, edited, restored = runs_by_command
        assert edited[0]["metrics"] != original[0]["metrics"]
        assert restored == original
        assert len(cli.list_runs()) == 4
        assert cli.run("report") == original

    def test_resume_rejects_an_edited_table(self, cli):
        write_fruit_table(0)
        cli.run(TABLE_SWEEP)
        write_fruit_table(1)
        error = cli.expect_error(TABLE_SWEEP, "--resume")
        assert "--resume" in error
        assert "fruit.csv" in error

    def test_edit_that_keeps_size_and_timestamps_retrains(self, cli, constant_ctime):
        def run_sweep(label_period):
            features = np.random.default_rng(0).normal(size=(40, 2))
            np.savez("rows.npz", x=features, y=np.arange(40) // label_period % 2)
            os.utime("rows.npz", (1, 1))
            command = "sweep --model MLP --trainer.max_epochs=1 --data Arrays --data.path=rows.npz"
            return cli.run(command)

        first_runs = run_sweep(1)
        assert run_sweep(2)[0]["metrics"] != first_runs[0]["metrics"]
        assert run_sweep(1) == first_runs

    def test_edit_in_the_data_root_invalidates_cached_data(self, constant_ctime):
        def load_data(prefix, modification_time):
            write_names("dinos.txt", prefix)
            os.utime("dinos.txt", (modification_time, modification_time))
            with command_scope():
                config = resolve_config(
                    {"data": "lightning_bio.data.Dinosaurs"}, {"data.root": "."}
                )
                return get_shared_data(config["data"])

        assert load_data("a", 1) is load_data("a", 1)
        assert load_data("a", 1) is not load_data("b", 2)

    def test_resume_rejects_changed_samples_of_a_user_datamodule(self, cli, write_module):
        write_module("custom", PARQUET_DATAMODULE_SOURCE)
        pd.DataFrame({"y": [0, 1, 1]}).to_parquet("y.parquet")
        assert cli.run(USER_DATA_SWEEP) == cli.run(USER_DATA_SWEEP, "--resume")
        pd.DataFrame({"y": [0, 1, 0]}).to_parquet("y.parquet")
        assert "the samples of" in cli.expect_error(USER_DATA_SWEEP, "--resume")

    def test_job_with_unlistable_samples_resumes_but_is_not_reused(self, cli, write_module):
        write_module("custom", GENERATOR_DATAMODULE_SOURCE)
        interrupt_command(cli, USER_DATA_SWEEP, save_index=0)
        resumed_runs = cli.run(USER_DATA_SWEEP)
        assert len(cli.list_runs()) == 2
        assert_disjoint_runs(cli.run(USER_DATA_SWEEP), resumed_runs)

    def test_edited_image_in_a_linked_directory_retrains(self, cli):
        def run_sweep(second_colour):
            for class_name, colour in {"a": "red", "b": second_colour}.items():
                directory = Path("targets", class_name)
                directory.mkdir(parents=True, exist_ok=True)
                for index in range(10):
                    Image.new("RGB", (4, 4 + index), colour).save(directory / f"{index}.bmp")
            command = "sweep --model MLP --data ImageFolder --data.path=links"
            return cli.run(command, "--trainer.max_epochs=1")

        Path("links").mkdir()
        for class_name in "ab":
            Path("links", class_name).symlink_to(f"../targets/{class_name}")
        assert run_sweep("red") == run_sweep("red") != run_sweep("blue")

    def test_edit_in_any_data_root_of_a_grid_retrains(self, cli):
        for root in "ab":
            Path(root).mkdir()
            write_names(f"{root}/dinos.txt", root)
        command = (
            "sweep --model GliaRNN --model.hidden=2 --data Dinosaurs --trainer.max_steps=1"
            ' --trainer.precision=64-true --sweep.grid={"data.root":["a","b"]}'
        )
        first_runs = cli.run(command)
        write_names("b/dinos.txt", "c")
        assert len(set(list_run_ids([*first_runs, *cli.run(command)]))) == 4

    def test_file_edited_during_a_job_stops_it_and_prevents_reuse(self, cli, write_module):
        write_module("hooks", FILE_EDITING_CALLBACK_SOURCE)
        write_fruit_table(0)
        write_fruit_table(1, "edited.csv")
        command = f"search {TABLE_OPTIONS} --trainer.max_epochs=1 --trainer.callbacks+=hooks.Hook"
        space = {"data.batch_size": {"low": 20, "high": 60}}  # so that each trial reads the file
        search = {"space": space, "population": 2, "generations": 2, "sampler": "RandomSampler"}
        result = cli.invoke(command, "--workers=1", search=search)
        assert result.exit_code == 1
        assert "fruit.csv changed" in result.stderr
        earlier_ids = {record.info.run_id for record in cli.list_runs()}
        assert earlier_ids.isdisjoint(list_run_ids(cli.run(command, "--workers=1", search=search)))


class TestMixedVersions:
    def test_resume_after_an_upgrade_labels_the_job(self, cli, monkeypatch):
        (first_run,) = cli.run(XOR_SWEEP)
        simulate_upgrade(monkeypatch)
        result = cli.invoke(XOR_SWEEP, "--sweep.seeds=2 --resume --json")
        assert result.runs[0]["run_id"] == first_run["run_id"]
        assert get_tags(cli, get_parent_run(cli, first_run))["spans_versions"] == "lightning-bio"
        assert "span versions" in result.stderr
        assert "version" in cli.invoke("report").stdout

    def test_labelled_job_is_not_reused_without_resume(self, cli, monkeypatch):
        cli.run(XOR_SWEEP)
        simulate_upgrade(monkeypatch)
        resumed_runs = cli.run(XOR_SWEEP, "--resume")
        assert_disjoint_runs(cli.run(XOR_SWEEP), resumed_runs)
        assert "versions" not in cli.invoke("report").stdout

    def test_interrupted_fit_is_not_resumed_after_an_upgrade(self, cli, monkeypatch):
        interrupt_command(cli, XOR_FIT, save_index=1)
        simulate_upgrade(monkeypatch)
        (run,) = cli.run(XOR_FIT)
        assert run["run_id"] != cli.list_runs()[0].info.run_id

    def test_report_labels_a_sweep_with_two_runs_of_one_member(self, cli):
        first_run, second_run = cli.run(XOR_SWEEP, "--sweep.seeds=2")
        cli.client.update_run(second_run["run_id"], name=cli.get_run(first_run).info.run_name)
        assert "version" in cli.invoke("report").stdout


class TestDeletedResults:
    @pytest.mark.parametrize("deleted", ["run", "checkpoint"])
    def test_search_retrains_its_winner(self, cli, deleted):
        winner, _ = cli.run(XOR_SEARCH)
        if deleted == "run":
            cli.client.delete_run(winner["run_id"])
            assert "search" in cli.expect_error("report")
        else:
            cli.get_artifact_path(winner).unlink()

        retrained, _ = cli.run(XOR_SEARCH)
        assert retrained["params"] == winner["params"]
        assert retrained["metrics"] == pytest.approx(winner["metrics"], rel=1e-4)
        assert cli.load_weights(retrained)
        assert len(cli.run("report")) == 2
        assert cli.run(XOR_SEARCH)[0]["run_id"] == retrained["run_id"]

    def test_sweep_retrains_only_the_member_without_a_checkpoint(self, cli):
        first_runs = cli.run(XOR_SWEEP, "--sweep.seeds=2")
        expected_names = cli.load_weights(first_runs[1]).keys()
        cli.get_artifact_path(first_runs[1]).unlink()
        runs = cli.run(XOR_SWEEP, "--sweep.seeds=2")
        assert runs[0] == first_runs[0]
        assert cli.load_weights(runs[1]).keys() == expected_names
        assert list_run_ids(cli.run("report")) == list_run_ids(runs)
