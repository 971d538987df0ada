"""An untrusted config imports and unpickles nothing, however it spells a name."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_bio
from lightning_bio.config import objects
from lightning_bio.config.imports import ImportPolicy, enforce_policy
from lightning_bio.config.resolving import clear_class_caches, instantiate_section, resolve_config
from lightning_bio.errors import InputError
from lightning_bio.plain_config import dump_config, load_stored_config

MARKER_SOURCE = """
from pathlib import Path
from lightning_bio.models import MLP
Path("imported").touch()
class Network(MLP):
    pass
"""
MARKER_SPEC = {"class_path": "marker_module.Network"}


@pytest.fixture(scope="module")
def checkpoint_path(shared_cli):
    (run,) = shared_cli.run("fit --model MLP --data XOR --trainer.max_epochs=1")
    return shared_cli.get_artifact_path(run)


def write_untrusted_checkpoint(source_path, edit_config):
    """Copy the checkpoint `source_path` to untrusted.ckpt, with `edit_config` applied."""
    checkpoint = torch.load(source_path, weights_only=True)
    edit_config(checkpoint["lightning_bio"]["config"])
    torch.save(checkpoint, "untrusted.ckpt")


def add_top_level_class_path(config):
    config["class_path"] = "lightning_bio.data.Table"
    config["model"].update(MARKER_SPEC)


def add_nested_start_from(config):
    config["model"]["init_args"]["target_summary"] = {"model": 1, "start_from": MARKER_SPEC}


def add_escaped_yaml(config):
    config["trainer"]["callbacks"] = '[{"\\x63lass_path": "marker_module\\x2eNetwork"}]'


def add_config_file(config):
    Path("model.yaml").write_text(json.dumps(MARKER_SPEC))
    config["model"] = "model.yaml"


@pytest.mark.parametrize(
    "edit_config",
    [add_top_level_class_path, add_nested_start_from, add_escaped_yaml, add_config_file],
)
def test_untrusted_checkpoint_imports_no_module(cli, checkpoint_path, write_module, edit_config):
    write_module("marker_module", MARKER_SOURCE)
    write_untrusted_checkpoint(checkpoint_path, edit_config)
    with pytest.raises(InputError, match=r"marker_module\.Network.*trust=True"):
        lightning_bio.load("untrusted.ckpt")
    for command in ("predict", "export", "validate", "fit"):
        assert "--trust" in cli.expect_error(command, "--ckpt_path untrusted.ckpt")
    assert not Path("imported").exists()


def test_class_in_users_config_file_is_trusted(cli, checkpoint_path, write_module):
    write_module("marker_module", MARKER_SOURCE)
    write_untrusted_checkpoint(checkpoint_path, lambda config: config["model"].update(MARKER_SPEC))
    Path("user.yaml").write_text("model:\n  class_path: marker_module.Network\n")
    assert cli.invoke("predict --config user.yaml --ckpt_path untrusted.ckpt").exit_code == 0


def test_trusted_config_allows_only_its_own_pickle():
    trusted_spec = objects.store_object(objects.StoredNetwork, nn.Linear(2, 2))
    other_spec = objects.store_object(objects.StoredNetwork, nn.Linear(2, 3))
    policy = ImportPolicy.from_trusted(trusted_spec, "refused {name}")

    def build_classifier(network):
        spec = {"class_path": "lightning_bio.models.Classifier", "init_args": {"network": network}}
        with enforce_policy(policy):
            return instantiate_section(resolve_config({"model": spec}), "model")

    assert build_classifier(trusted_spec).network.out_features == 2
    with pytest.raises(InputError, match="refused the pickle"):
        build_classifier(other_spec)


def test_module_typed_option_is_checked(write_module):
    write_module("marker_module", MARKER_SOURCE)
    source = """
    from types import ModuleType
    from lightning import LightningModule
    class Model(LightningModule):
        def __init__(self, backend: ModuleType):
            super().__init__()
    """
    write_module("user_model", source)
    spec = {"class_path": "user_model.Model", "init_args": {"backend": "marker_module"}}
    policy = ImportPolicy.from_trusted("user_model.Model", "refused {name}")
    with pytest.raises(InputError, match="refused marker_module"), enforce_policy(policy):
        instantiate_section({"model": spec}, "model")
    assert not Path("imported").exists()


@pytest.mark.parametrize("model", [MARKER_SPEC, "marker_module.Network"])
def test_stored_config_resolves_only_modules_that_are_imported(write_module, model):
    write_module("marker_module", MARKER_SOURCE)
    clear_class_caches()
    stored_config = {**load_stored_config(dump_config({"model": model})), "seed_everything": 0}
    with pytest.raises(InputError, match=r"marker_module\.Network"):
        resolve_config(stored_config)
    assert not Path("imported").exists()
    expected = resolve_config({"model": {"class_path": "marker_module.Network", "init_args": {}}})
    assert resolve_config(stored_config)["model"] == expected["model"]


def test_sweep_imports_no_module_of_another_stored_job(cli, write_module, monkeypatch):
    write_module("marker_module", MARKER_SOURCE)
    options = "--data XOR --trainer.max_epochs=1 --workers=1"
    cli.run("sweep --model marker_module.Network", options)
    Path("imported").unlink()
    del sys.modules["marker_module"]
    monkeypatch.setattr("lightning_bio.provenance._hash_package", lambda path: "later")
    cli.run("sweep --model DENN --resume", options)
    assert not Path("imported").exists()
