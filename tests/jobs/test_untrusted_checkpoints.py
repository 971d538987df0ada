"""A checkpoint from another store imports third-party classes only with `--trust`."""

from pathlib import Path

import pytest
import torch

import lightning_bio
from lightning_bio.errors import InputError
from tests.jobs.support import load_checkpoint
from tests.support import build_spec

FIT = "fit --model Classifier --data XOR --trainer.max_epochs=1"
THIRD_PARTY_SOURCE = """
import pathlib, torch

pathlib.Path("imported").touch()

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
"""


@pytest.fixture(scope="module")
def built_in_run(shared_cli):
    network = [build_spec("Linear", in_features=2, out_features=2)]
    (run,) = shared_cli.run(FIT, model={"init_args": {"network": network}})
    return run


@pytest.fixture
def third_party_checkpoint(cli, write_module):
    """The path of a checkpoint in the test's store, whose network is in a user's module."""
    write_module("third_party", THIRD_PARTY_SOURCE)
    (run,) = cli.run(FIT, "--model.network third_party.Net")
    return cli.get_artifact_path(run)


@pytest.fixture
def external_checkpoint(third_party_checkpoint, write_module, monkeypatch, tmp_path_factory):
    """The same path, seen from a directory with no store, before the module is imported."""
    monkeypatch.chdir(tmp_path_factory.mktemp("external"))
    write_module("third_party", THIRD_PARTY_SOURCE)
    return third_party_checkpoint


def test_checkpoint_in_the_current_store_needs_no_trust(cli, third_party_checkpoint):
    assert cli.invoke("predict --ckpt_path", third_party_checkpoint).exit_code == 0


def test_external_checkpoint_is_rejected_before_any_import(cli, external_checkpoint):
    assert "third_party.Net" in cli.expect_error("predict --ckpt_path", external_checkpoint)
    with pytest.raises(InputError, match="trust=True"):
        lightning_bio.load(external_checkpoint)
    assert not Path("imported").exists()


def test_external_checkpoint_loads_with_trust(cli, external_checkpoint):
    assert list(lightning_bio.load(external_checkpoint, trust=True).classes) == [0, 1]
    assert cli.invoke("predict --trust --ckpt_path", external_checkpoint).exit_code == 0


def test_external_checkpoint_of_built_in_classes_needs_no_trust(shared_cli, built_in_run):
    assert list(lightning_bio.load(shared_cli.get_artifact_path(built_in_run)).classes) == [0, 1]


@pytest.mark.parametrize(
    "network",
    [
        "subprocess.Popen",
        build_spec("torch.os.system"),
        build_spec("torch.utils.collect_env.run"),
        "{class_path: this.s}",
    ],
)
def test_untrusted_import_path_is_rejected_in_every_form(shared_cli, built_in_run, network):
    checkpoint = load_checkpoint(shared_cli, built_in_run)
    model = build_spec("lightning_bio.models.Classifier", network=network)
    checkpoint["lightning_bio"]["config"]["model"] = model
    path = Path("external.ckpt").absolute()
    torch.save(checkpoint, path)
    assert "--trust" in shared_cli.expect_error("predict --ckpt_path", path)
