"""Which earlier job a command continues, after a requeue, a renaming or an upgrade."""

from pathlib import Path

import pytest
import yaml

from lightning_bio.config.resolving import resolve_config
from tests.jobs.support import (
    XOR_FIT,
    XOR_SEARCH,
    XOR_SWEEP,
    get_parent_run,
    get_tags,
    interrupt_command,
    list_run_ids,
)

COMPARE = (
    "compare --data Digits --compare.models=[MLP,sklearn.dummy.DummyClassifier]"
    " --compare.repeats=1 --compare.trials=1 --trainer.max_epochs=1"
)
# All the options that a sweep had before `vary_data`.
LEGACY_SWEEP_SECTION = {"grid": {}, "seeds": 2, "folds": None, "name": None, "test": False}
SEEDED_DATAMODULE_SOURCE = """
from lightning import LightningDataModule
from torch.utils.data import DataLoader
import torch

class Data(LightningDataModule):
    def __init__(self, seed: int = 0):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(list(zip(torch.eye(2), range(2))), 2)
"""


def list_data_seeds(runs):
    return [run["params"]["data.seed"] for run in runs]


def rename_parent_run(cli, run):
    cli.client.update_run(get_parent_run(cli, run)["run_id"], name="baseline")


@pytest.mark.parametrize("command", [XOR_SWEEP, XOR_SEARCH], ids=["sweep", "search"])
def test_requeued_fresh_job_continues_only_its_slurm_job(cli, monkeypatch, command):
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    other_job_ids = list_run_ids(cli.run(command))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run_ids = list_run_ids(cli.run(command, "--fresh"))
    assert set(run_ids).isdisjoint(other_job_ids)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert list_run_ids(cli.run(command, "--fresh")) == run_ids


@pytest.mark.parametrize(("requeued_job_id", "is_resumed"), [("6", True), ("7", False)])
def test_requeued_fresh_fit_continues_only_its_slurm_job(
    cli, monkeypatch, requeued_job_id, is_resumed
):
    monkeypatch.setenv("SLURM_JOB_ID", "6")
    interrupt_command(cli, XOR_FIT, "--fresh", save_index=1)
    (interrupted,) = cli.list_runs()
    monkeypatch.setenv("SLURM_JOB_ID", requeued_job_id)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    (run,) = cli.run(XOR_FIT, "--fresh")
    assert (run["run_id"] == interrupted.info.run_id) is is_resumed


@pytest.mark.parametrize(
    "command",
    [XOR_SWEEP, XOR_SEARCH, f"{XOR_SEARCH} --search.name=study", COMPARE],
    ids=["sweep", "search", "named search", "compare"],
)
def test_job_renamed_in_mlflow_is_reused(cli, command):
    runs = cli.run(command)
    rename_parent_run(cli, runs[0])
    # Earlier releases did not store this tag.
    cli.client.delete_tag(get_parent_run(cli, runs[0])["run_id"], "resume.title")
    assert list_run_ids(cli.run(command)) == list_run_ids(runs)


def test_setting_tag_of_a_renamed_sweep_stays_unique(cli):
    (run,) = cli.run(XOR_SWEEP)
    rename_parent_run(cli, run)
    runs = [*cli.run(XOR_SWEEP, "--sweep.seeds=2"), *cli.run(XOR_SWEEP, "--model.lr=0.5")]
    first_seed, second_seed, other_job = (get_tags(cli, run)["setting"] for run in runs)
    assert first_seed == second_seed != other_job


def test_legacy_sweep_section_from_a_user_varies_the_data(cli):
    runs = cli.run(XOR_SWEEP, "--data.seed=3", sweep=LEGACY_SWEEP_SECTION)
    assert list_data_seeds(runs) == [3, 4]


def test_copy_of_a_legacy_stored_config_has_one_split(cli):
    config = resolve_config({"model": "MLP", "data": "Digits", "trainer": {"max_epochs": 1}})
    del config["model"]["init_args"]["patience"]
    assert list_data_seeds(cli.run("sweep", **config, sweep=LEGACY_SWEEP_SECTION)) == [0, 0]


def test_legacy_config_in_an_artifact_directory_has_one_split(cli, write_module):
    write_module("custom", SEEDED_DATAMODULE_SOURCE)
    config = {"model": "MLP", "data": "custom.Data", "sweep": LEGACY_SWEEP_SECTION}
    Path("artifacts").mkdir()
    Path("artifacts/config.yaml").write_text(yaml.dump(config))
    runs = cli.run("sweep --config artifacts/config.yaml --trainer.max_epochs=1")
    assert list_data_seeds(runs) == [0, 0]
