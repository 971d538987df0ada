"""An MLflow export holds what its model needs and nothing else, and runs its own code."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from mlflow.exceptions import MlflowException
from torch import nn

import lightning_bio
from lightning_bio.data import XOR
from tests.inference.export_support import fork_load_check, preserve_import_state

FIT = "fit --data XOR --trainer.max_epochs=1 --model Classifier --model.network"
EXPORT = "export --format=mlflow --ckpt_path"
INPUTS = np.array([[0, 1], [1, 1]], dtype=np.float32)
NETWORK_SOURCE = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 4), nn.ACTIVATION(), nn.Linear(4, 2))
"""
PACKAGE_NETWORK_SOURCE = """
import importlib, pathlib, extra_layers
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        width = int(pathlib.Path(__file__).with_name("width.txt").read_text())
        block = importlib.import_module("study.blocks").Block
        super().__init__(block(2, width), extra_layers.ReLU(), block(width, 2))
"""
LAZY_IMPORT_SOURCE = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        from exported_parts.blocks import Block
        super().__init__(Block(2, 2))
"""


@pytest.fixture(autouse=True)
def isolated_exports(tmp_path, forked_python):
    with preserve_import_state(tmp_path), fork_load_check(forked_python):
        yield


@pytest.fixture
def skip_load_check(monkeypatch):
    """For tests of loading, which the check would only repeat in another process."""
    target = "lightning_bio.inference.export._check_loads_in_isolation"
    monkeypatch.setattr(target, lambda path: None)


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def list_user_files():
    code_directory = Path("export/mlflow_model/code")
    paths = (path for path in code_directory.rglob("*") if path.is_file())
    names = (path.relative_to(code_directory).as_posix() for path in paths)
    return {name for name in names if not name.startswith("lightning_bio/")}


@pytest.fixture
def package_run(cli):
    """A run of a network in a user's package, which reads a file and imports a library."""
    metadata_directory = "site-packages/extra_layers-1.0.dist-info"
    write_files(
        {
            "study/__init__.py": "",
            "study/nets.py": PACKAGE_NETWORK_SOURCE,
            "study/blocks.py": "from torch.nn import Linear as Block",
            "study/width.txt": "4",
            "study/unused.py": "",
            "study/.env": "SETTING=placeholder",
            "study/data/patients.csv": "a,b",
            "site-packages/extra_layers.py": "from torch.nn import ReLU",
            f"{metadata_directory}/METADATA": "Name: Extra_Layers\nVersion: 1.0\n",
            f"{metadata_directory}/top_level.txt": "extra_layers",
        }
    )
    sys.path += [str(Path.cwd()), str(Path("site-packages").absolute())]
    return cli.run(FIT, "study.nets.Net")[0]


def test_export_that_lacks_a_file_is_not_written(cli, package_run):
    assert "width.txt" in cli.expect_error(EXPORT, package_run["run_id"])
    assert not Path("export").exists()


def test_export_holds_only_imported_modules_and_included_files(cli, package_run):
    cli.run(EXPORT, package_run["run_id"], "--include=[study/width.txt]")
    expected = {"study/__init__.py", "study/nets.py", "study/blocks.py", "study/width.txt"}
    assert list_user_files() == expected


@pytest.mark.usefixtures("skip_load_check")
def test_requirements_pin_each_imported_library_once(cli, package_run):
    cli.run(EXPORT, package_run["run_id"])
    requirements = Path("export/mlflow_model/requirements.txt").read_text().split()
    assert "extra-layers==1.0" in requirements
    assert len([line for line in requirements if line.startswith("torch==")]) == 1


@pytest.mark.usefixtures("skip_load_check")
def test_export_loads_without_the_modules_that_a_constructor_imports(cli, forked_python):
    write_files(
        {
            "source/exported_parts/blocks.py": "from torch.nn import Linear as Block",
            "source/exported_net.py": LAZY_IMPORT_SOURCE,
        }
    )
    sys.path.insert(0, str(Path("source").absolute()))
    (run,) = cli.run(FIT, "exported_net.Net")
    cli.run(EXPORT, run["run_id"])
    shutil.rmtree("source")
    code = "import mlflow; mlflow.pyfunc.load_model('export/mlflow_model')"
    subprocess.run([*forked_python, "-c", code], check=True)


@pytest.mark.usefixtures("skip_load_check")
def test_export_holds_a_pickled_network_and_its_modules(cli, write_module):
    write_module("user_block", NETWORK_SOURCE.replace("ACTIVATION", "Tanh"))
    network = nn.Sequential(importlib.import_module("user_block").Net())
    result = lightning_bio.fit(network, XOR(), trainer={"max_epochs": 1})
    cli.run(EXPORT, result.run_id)
    assert {Path(name).name for name in list_user_files()} == {"Sequential.pkl", "user_block.py"}
    export_path = Path("export/mlflow_model").absolute()
    Path("user_block.py").unlink()
    del sys.modules["user_block"]
    os.chdir("export")
    predictions = mlflow.pyfunc.load_model(str(export_path)).predict(INPUTS)
    assert predictions.equals(result.model.predict(INPUTS).reset_index(drop=True))


@pytest.mark.usefixtures("skip_load_check")
def test_second_export_with_another_version_of_a_module_is_rejected(cli, write_module):
    for activation in ("Sigmoid", "ReLU"):
        write_module("user_net", NETWORK_SOURCE.replace("ACTIVATION", activation))
        (run,) = cli.run(FIT, "user_net.Net")
        cli.run(EXPORT, run["run_id"], f"--output={activation}")
    with pytest.raises(MlflowException, match="user_net"):
        mlflow.pyfunc.load_model("Sigmoid/mlflow_model")
    del sys.modules["user_net"]
    for _ in range(2):
        mlflow.pyfunc.load_model("Sigmoid/mlflow_model")
    assert isinstance(sys.modules["user_net"].Net()[1], nn.Sigmoid)
    with pytest.raises(MlflowException, match="user_net"):
        mlflow.pyfunc.load_model("ReLU/mlflow_model")


def test_export_omits_a_datamodule_that_prediction_does_not_use(cli, write_module):
    source = """
    import lightning, torch
    from torch.utils.data import DataLoader, TensorDataset
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(torch.eye(2), torch.arange(2)), batch_size=2)
        def state_dict(self):
            return {"rows": "PRIVATE_ROWS"}
    """
    write_module("user_data", source)
    data = importlib.import_module("user_data").Data()
    result = lightning_bio.fit("MLP", data, optimizer="SGD", trainer={"max_epochs": 1})
    cli.run(EXPORT, result.run_id)
    assert list_user_files() == set()
    checkpoint_path = Path("export/mlflow_model/data/model.ckpt")
    assert b"PRIVATE_ROWS" not in checkpoint_path.read_bytes()
    assert set(torch.load(checkpoint_path)["lightning_bio"]["config"]) == {
        "seed_everything",
        "model",
    }
    predictions = mlflow.pyfunc.load_model("export/mlflow_model").predict(INPUTS)
    assert predictions.equals(result.model.predict(INPUTS).reset_index(drop=True))


def test_pickled_training_data_is_not_exported(cli, write_module):
    write_module("user_xor", "from lightning_bio.data import XOR\nclass Data(XOR): pass")
    data = importlib.import_module("user_xor").Data()
    result = lightning_bio.fit("MLP", data, trainer={"max_epochs": 1})
    assert "functools.partial(Data" in cli.expect_error(EXPORT, result.run_id)
