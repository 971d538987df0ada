"""Stored data of an earlier format is upgraded where it is read, and keeps its meaning."""

import pickle
import sys
import tarfile
from functools import cache
from pathlib import Path
from types import ModuleType

import cloudpickle
import pytest
import torch
import yaml

import lightning_bio
from lightning_bio import migrations
from lightning_bio.errors import InputError
from lightning_bio.migrations import (
    FORMAT_VERSION,
    load_pickle,
    migrate_config,
    migrate_study_settings,
)
from lightning_bio.nn import Glia
from lightning_bio.plain_config import dump_config, flatten_config, load_stored_config

FIT = "fit --model MLP --data XOR --trainer.max_epochs=1"
FORMAT_4_SWEEP = {"grid": {}, "seeds": 2, "folds": None, "name": None, "test": False}


@cache
def read_config_files(version):
    with tarfile.open(Path(__file__).parent / str(version) / "store.tar.xz") as archive:
        entries = (entry for entry in archive if entry.name.endswith("/config.yaml"))
        return [archive.extractfile(entry).read() for entry in entries]


def read_stored_configs(version):
    return [yaml.load(text, yaml.CSafeLoader) for text in read_config_files(version)]


def read_search_config(version):
    return next(config for config in read_stored_configs(version) if "search" in config)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_config_before_format_4_keeps_its_epochs_and_class_weights(version):
    for config in read_stored_configs(version):
        options = flatten_config(migrate_config({**config, "trainer": {}}))
        assert options["trainer.max_epochs"] == 10
        if options["data"] != "Dinosaurs":
            assert (options["data.class_weights"], options["data.positive"]) == ("none", None)
        assert options.get("model.calibrate", False) is False
        assert ("model.calibrate" in options) == (options["model"] in ("DNM", "SingleBranch"))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_search_before_format_5_does_not_prune_and_migrates_once(version):
    migrated = migrate_config(read_search_config(version))
    assert migrated["search"]["pruner"] == {"class_path": "optuna.pruners.NopPruner"}
    assert migrate_config({**migrated, "format": version}) == migrated


def test_config_of_format_5_is_unchanged():
    for config in read_stored_configs(5):
        assert migrate_config(config, is_stored=True) == config


def test_users_config_is_unchanged():
    paths = sorted(Path(__file__).parents[2].glob("configs/**/*.yaml"))
    options = {"lr": 0.001, "lr_decay": 0.9, "weight_decay": 0.0}
    config = {
        "seed_everything": 0,
        "model": {"class_path": "lightning_bio.models.DNM", "init_args": options},
        "data": {"class_path": "lightning_bio.data.XOR"},
        "sweep": FORMAT_4_SWEEP,
    }
    for expected in (config, *(yaml.safe_load(path.read_text()) for path in paths)):
        assert migrate_config(expected) == expected


def test_grid_of_format_3_gives_other_models_their_former_defaults():
    config = read_search_config(3)
    del config["search"]
    config["sweep"] = {**FORMAT_4_SWEEP, "grid": {"model": ["MLP", "DENN", "DNM"]}}
    sweep = migrate_config(config)["sweep"]
    assert sweep["vary_data"] is False
    assert sweep["grid"]["model"] == [
        "MLP",
        {"class_path": "DENN", "init_args": {"branches": 8}},
        {"class_path": "DNM", "init_args": {"calibrate": False}},
    ]


def test_space_of_format_3_gives_other_models_their_former_defaults():
    config = read_search_config(3)
    config["search"]["space"] = {"model": {"choices": ["MLP", "DENN"]}}
    assert migrate_config(config)["search"]["space"]["model"]["choices"] == [
        "MLP",
        {"class_path": "DENN", "init_args": {"branches": 8}},
    ]


def test_format_number_overrides_the_keys():
    config = read_search_config(3)
    assert migrate_config({**config, "format": FORMAT_VERSION}) == config
    assert load_stored_config(dump_config(config)) == config


@pytest.fixture(scope="module")
def trained_run(shared_cli):
    return shared_cli.run(FIT)[0]


def test_format_number_is_in_the_stored_config_and_not_in_the_params(shared_cli, trained_run):
    path = shared_cli.get_artifact_path(trained_run, "config.yaml")
    assert yaml.safe_load(path.read_text())["format"] == FORMAT_VERSION
    assert "format" not in trained_run["params"]


def test_stored_config_repeats_the_run(shared_cli, trained_run):
    path = shared_cli.get_artifact_path(trained_run, "config.yaml")
    assert shared_cli.run("fit --fresh --config", path)[0]["params"] == trained_run["params"]


def test_config_of_a_later_format_is_rejected(shared_cli):
    later_version = FORMAT_VERSION + 1
    assert f"format {later_version}" in shared_cli.expect_error(FIT, format=later_version)


def test_format_option_of_export_is_not_a_format_number():
    assert migrate_config({"format": "onnx"}) == {"format": "onnx"}


def test_format_number_0_is_rejected():
    with pytest.raises(InputError, match=r"format.*not 0"):
        migrate_config({"format": 0})


def test_study_settings_lose_checksums_and_gain_a_pruner():
    stored = {"model": "MLP", "the contents of data.path": "97e5f995"}
    expected = {"model": "MLP", "search.pruner": "optuna.pruners.NopPruner"}
    assert migrate_study_settings(stored) == expected
    assert migrate_study_settings({"search.pruner": "X"}) == {"search.pruner": "X"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lightning_bio.models.former", "lightning_bio.models"),
        ("lightning_bio.models.former:MLP", "lightning_bio.models:MLP"),
    ],
)
def test_checkpoint_that_names_a_moved_class_loads(shared_cli, trained_run, monkeypatch, old, new):
    checkpoint_path = shared_cli.get_artifact_path(trained_run)
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    checkpoint["lightning_bio"]["config"]["model"]["class_path"] = "lightning_bio.models.former.MLP"
    monkeypatch.chdir(shared_cli.directory)
    torch.save(checkpoint, "moved.ckpt")
    monkeypatch.setitem(migrations.MOVED_MODULES, old, new)
    expected = lightning_bio.load(trained_run["run_id"]).predict([[0.0, 1.0]])
    assert lightning_bio.load("moved.ckpt").predict([[0.0, 1.0]]).equals(expected)


def test_pickle_that_names_a_moved_module_loads(monkeypatch):
    module = ModuleType("lightning_bio.former")
    module.__file__ = "former.py"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        module_pickle = cloudpickle.dumps(module)
    class_pickle = pickle.GLOBAL + b"lightning_bio.former\nGlia\n" + pickle.STOP
    monkeypatch.setitem(migrations.MOVED_MODULES, "lightning_bio.former", "lightning_bio.nn")
    assert load_pickle(class_pickle) is Glia
    assert load_pickle(module_pickle) is sys.modules["lightning_bio.nn"]
