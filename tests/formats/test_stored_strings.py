"""Strings that stored data depends on. Changing one needs a migration, not an edit of this file."""

import json
import pickle
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import optuna
import pandas as pd
import pyarrow.parquet
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

import lightning_bio
from lightning_bio.data import XOR, Table
from lightning_bio.migrations import load_pickle, migrate_config
from lightning_bio.models import MLP, GliaMLP, Population

MODELS = (
    "DANN DENN DNM MLP Classifier DendriticCNN GliaCNN GliaLSTM GliaMLP GliaRNN GliaResNet Maxout"
    " SingleBranch"
)
DATA_MODULES = (
    "CIFAR10 CIFAR100 IMDB MNIST XOR Arrays Digits Dinosaurs FashionMNIST GaussianNoise ImageFolder"
    " MackeyGlass Series Spirals Table"
)
# A user's own Trainer stores the defining module of a class, and so does a pickle.
DEFINING_PATHS = """
models.dann.DANN models.denn.DENN models.branched.DNM models.mlp.MLP models.classifier.Classifier
models.dendritic_cnn.DendriticCNN models.convolutional.GliaCNN models.lstm.GliaLSTM
models.mlp.GliaMLP models.rnn.GliaRNN models.convolutional.GliaResNet models.maxout.Maxout
models.branched.SingleBranch train.supervised.Supervised data.cifar.CIFAR10 data.cifar.CIFAR100
data.imdb.IMDB data.mnist.MNIST data.shapes.XOR data.arrays.Arrays data.digits.Digits
data.lines.Dinosaurs data.mnist.FashionMNIST data.noise.GaussianNoise data.image_folder.ImageFolder
data.mackey_glass.MackeyGlass data.series.Series data.shapes.Spirals data.base.SupervisedData
data.table.Table nn.neurons.ClassicalNeuron nn.dendritic_conv.DendriticConv2d
nn.dendritic.DendriticLinear nn.glia.Glia nn.recurrent.GliaLSTMLayer nn.recurrent.GliaRNNLayer
nn.neurons.SingleBranchNeuron nn.sparse.SparseLinear
"""
OTHER_PATHS = """
search.GeneticSampler search.LeadersPruner config.objects.StoredNetwork config.objects.StoredModel
config.objects.StoredData config.objects.StoredEstimator train.stacking.register
train.stacking.Stacked train.stacking.Unitwise comparisons.initialization.reinitialize_parameters
"""
CLASS_PATHS = [
    *(f"models.{name}" for name in MODELS.split()),
    *(f"data.{name}" for name in DATA_MODULES.split()),
    *DEFINING_PATHS.split(),
    *OTHER_PATHS.split(),
]
NETWORK_SOURCE = """
from torch import nn
class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))
"""


def create_frame():
    rng = np.random.default_rng(0)
    columns = {"dose": rng.normal(size=200), "site": rng.choice(["a", "b"], 200)}
    return pd.DataFrame({**columns, "y": np.where(rng.random(200) < 0.15, "ill", "well")})


def unpickle_global(module_name, name):
    return load_pickle(pickle.GLOBAL + f"{module_name}\n{name}\n".encode() + pickle.STOP)


@pytest.mark.parametrize("path", CLASS_PATHS)
def test_stored_path_is_found_by_configs_and_pickles(path):
    module_name, _, name = f"lightning_bio.{path}".rpartition(".")
    config = migrate_config({"model": {"class_path": f"lightning_bio.{path}"}})
    definition = resolve_name(config["model"]["class_path"])
    assert unpickle_global(module_name, name) is definition
    if path.startswith(("models.", "data.")):  # a checkpoint keeps a DataModule's state by name
        assert definition.__qualname__ == name


def test_exported_model_finds_its_loader():
    assert callable(resolve_name("lightning_bio.inference.serving._load_pyfunc"))


def test_checkpoint_has_the_pinned_keys(cli):
    create_frame().to_csv("t.csv", index=False)
    (run,) = cli.run(
        "fit --model GliaMLP --model.hidden=[3] --model.patience=1 --trainer.max_epochs=2",
        "--data Table --data.path=t.csv --data.target=y --data.class_weights=balanced",
    )
    checkpoint = torch.load(cli.get_artifact_path(run), weights_only=True)
    metadata = checkpoint["lightning_bio"]
    assert metadata.keys() >= {"format", "config", "sizes", "samples", "run_id", "code"}
    assert metadata["config"]["model"]["class_path"] == "lightning_bio.models.GliaMLP"
    assert metadata["config"]["data"]["class_path"] == "lightning_bio.data.Table"
    assert "BestWeights" in checkpoint["callbacks"]
    assert list(checkpoint["state_dict"]) == [
        "network.1.weight",
        "network.1.bias",
        "network.2.level",
        "network.3.weight",
        "network.3.bias",
    ]
    assert len(checkpoint["hyper_parameters"]["target_summary"]["logit_offsets"]) == 2

    state = checkpoint["Table"]
    assert state.keys() >= {"encoding", "class_names", "label_type", "scaler", "target_summary"}
    assert state["split_version"] == 2
    assert state["encoding"].keys() >= {"columns", "names", "has_header"}
    assert [sorted(column) for column in state["encoding"]["columns"]] == [
        ["has_gaps", "mean", "name", "offset"],
        ["categories", "name", "shares", "untrained"],
    ]


@pytest.mark.slow
def test_checkpoint_that_names_defining_modules_loads():
    data = XOR()
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(MLP(hidden=[2]), data)
    trainer.save_checkpoint("user.ckpt")
    checkpoint = torch.load("user.ckpt", weights_only=True)
    config = checkpoint["lightning_bio"]["config"]
    config["model"]["class_path"] = "lightning_bio.models.mlp.MLP"
    config["data"]["class_path"] = "lightning_bio.data.shapes.XOR"
    torch.save(checkpoint, "user.ckpt")
    assert type(lightning_bio.load("user.ckpt").model) is MLP


def test_sweep_has_the_pinned_tags_and_version_keys(cli, write_module, monkeypatch):
    write_module("user_network", NETWORK_SOURCE)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    options = "--data XOR --trainer.max_epochs=1 --workers=1 --sweep.name=pinned"
    (run,) = cli.run("sweep --model Classifier --model.network user_network.Network", options)
    tags = cli.get_run(run).data.tags
    parent = {"run_id": tags["mlflow.parentRunId"]}
    parent_tags = cli.get_run(parent).data.tags
    assert tags.keys() >= {"resume.member", "resume.group"}
    assert parent_tags.keys() >= {"resume.settings", "resume.used", "resume.version"}
    assert (parent_tags["resume.title"], parent_tags["resume.slurm_job"]) == ("pinned", "42")
    parts = json.loads(cli.get_artifact_path(parent, "version.json").read_text())["parts"]
    assert parts.keys() >= {"lightning-bio", "the module user_network"}


def test_class_from_a_script_has_the_pinned_version_keys(cli, monkeypatch):
    class Data(XOR):
        __module__ = "__main__"
        __qualname__ = "Data"

    monkeypatch.setattr("__main__.Data", Data, raising=False)
    lightning_bio.sweep("MLP", Data, trainer={"max_epochs": 1}, workers=1)
    (path,) = Path("mlruns").rglob("version.json")
    parts = json.loads(path.read_text())["parts"]
    for prefix in ("the class ", "the samples of "):
        assert any(name.startswith(prefix) for name in parts)


def test_search_has_the_pinned_tags_and_study_attribute(cli):
    search = {"space": {"model.lr": [0.1, 0.2]}, "population": 2, "generations": 1, "name": "s"}
    run, _ = cli.run("search --model MLP --data XOR --trainer.max_epochs=1", search=search)
    tags = cli.get_run(run).data.tags
    parent_tags = cli.client.get_run(tags["mlflow.parentRunId"]).data.tags
    study = optuna.load_study(study_name="s", storage="sqlite:///optuna.db")
    assert "resume.genome" in tags
    assert study.user_attrs["lightning_bio"].keys() >= {"format", "settings", "seed", "id"}
    assert parent_tags["resume.study"] == study.user_attrs["lightning_bio"]["id"]


def test_objects_from_python_have_the_pinned_paths_and_tags(cli):
    data = Table(create_frame(), target="y", ignore="site")
    lightning_bio.fit(nn.Sequential(nn.Linear(1, 2)), data, trainer={"max_epochs": 1})
    (run,) = cli.list_runs()
    assert "evidence" in run.data.tags
    (table_path,) = Path("mlruns/inputs").glob("*/table.parquet")
    assert b"lightning_bio.omitted_columns" in pyarrow.parquet.read_schema(table_path).metadata
    (network_path,) = Path("mlruns/inputs").glob("*/Sequential.pkl")
    checkpoint = torch.load(cli.get_artifact_path({"run_id": run.info.run_id}), weights_only=True)
    assert checkpoint["lightning_bio"]["config"]["model"]["init_args"]["network"] == {
        "class_path": "lightning_bio.config.objects.StoredNetwork",
        "init_args": {"name": "Sequential", "file": network_path.as_posix()},
    }


def test_population_has_the_pinned_state_dict_keys():
    members = [GliaMLP([3], input_shape=(4,), num_classes=2) for _ in range(2)]
    assert list(Population(members).state_dict()) == [
        "stack.layers.0.weight",
        "stack.layers.0.bias",
        "stack.layers.1.wide.level",
        "stack.layers.2.weight",
        "stack.layers.2.bias",
    ]
