"""Every architecture's ONNX and MLflow exports predict as the original does."""

import errno
import json
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import lightning_bio
from lightning_bio.data import Digits
from lightning_bio.inference import Predictor
from lightning_bio.outputs import MANIFEST_NAME
from tests.inference.export_support import fork_load_check, preserve_import_state
from tests.support import create_fruit_table, write_imdb

TABLE = "--data Table --data.path=fruit.csv --data.target=kind"
ROWS = create_fruit_table(seed=1)
INTEGER_ROW = ROWS.round().dropna().astype({"width": int}).head(1)
TEXTS = pd.DataFrame({"text": ["a fine film, yes yes yes", "xy", "dull", "never seen", "a"]})
# The options of `fit`, and the raw inputs to predict for. None stands for some test digits.
CASES = {
    "GliaMLP": (f"GliaMLP {TABLE}", ROWS),
    "MLP-batch-norm": (f"MLP --model.norm=batch {TABLE}", INTEGER_ROW),
    "SingleBranch": (f"SingleBranch --model.iterations=5 {TABLE}", ROWS),
    "DNM": (f"DNM {TABLE}", ROWS),
    "DENN": ("DENN --model.hidden=[70,3] --model.glia=2 --model.branches=70 --data Digits --data.scaling=sample", None),
    "GliaCNN": ("GliaCNN --model.channels=[2] --model.coupling=input --data Digits", None),
    "GliaResNet": ("GliaResNet --model.channels=[4,4] --data Digits", None),
    "GliaLSTM-images": ("GliaLSTM --model.theta=0.02 --data Digits", None),
    "GliaLSTM-tokens": ("GliaLSTM --model.theta=0.01 --data IMDB --data.root=. --data.representation=tokens", TEXTS),
    "MLP-bag-of-words": ("MLP --data IMDB --data.root=.", TEXTS),
    "GliaRNN": ("GliaRNN --data Dinosaurs --data.path=lines.txt", TEXTS),
    "Classifier": ("Classifier --model.network exported_network.Network --data Digits", None),
}  # fmt: skip
NETWORK_SOURCE = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self, num_classes: int):
        super().__init__(nn.Flatten(), nn.Linear(64, 4), nn.Tanh(), nn.Linear(4, num_classes))
"""
# Discards the forked process's copy of the package, as if it were not installed.
MLFLOW_SCRIPT = """
import sys, mlflow.pyfunc, pandas
for name in [name for name in sys.modules if name.partition(".")[0] == "lightning_bio"]:
    del sys.modules[name]
model = mlflow.pyfunc.load_model(sys.argv[1])
model.predict(pandas.read_parquet("inputs.parquet")).to_parquet("predictions.parquet")
print(sys.modules["lightning_bio"].__file__)
"""
ONNX_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save("probabilities.npy", session.run(["probabilities"], {"inputs": numpy.load("inputs.npy")})[0])
assert "torch" not in sys.modules
"""


@dataclass
class Export:
    """An export, with the original model's `expected` predictions for `source`."""

    directory: Path
    run_id: str
    original: Predictor
    source: object
    expected: pd.DataFrame


@pytest.fixture(scope="module")
def get_export(shared_cli, forked_python):
    """A function that trains and exports one of `CASES`, once."""
    create_fruit_table().to_csv(shared_cli.directory / "fruit.csv", index=False)
    write_imdb(shared_cli.directory / "aclImdb_v1.tar.gz")
    (shared_cli.directory / "exported_network.py").write_text(NETWORK_SOURCE)
    lines = (f"xyz a{number}" for number in range(30))
    (shared_cli.directory / "lines.txt").write_text("\n".join(lines))

    @cache
    def export_case(name):
        options, source = CASES[name]
        if source is None:
            source = Digits().splits.test_x[:9]
        (run,) = shared_cli.run("fit --trainer.max_steps=3 --model", options)
        shared_cli.run(f"export --output {name} --ckpt_path", run["run_id"])
        with chdir(shared_cli.directory):
            original = lightning_bio.load(run["run_id"])
        expected = original.predict(source).reset_index(drop=True)
        return Export(shared_cli.directory / name, run["run_id"], original, source, expected)

    with pytest.MonkeyPatch.context() as monkeypatch, fork_load_check(forked_python):
        monkeypatch.syspath_prepend(shared_cli.directory)
        yield export_case


@pytest.mark.parametrize("name", CASES)
def test_onnx_export_predicts_as_the_original_for_any_batch_size(get_export, name):
    export = get_export(name)
    session = onnxruntime.InferenceSession(export.directory / "model.onnx")
    inputs = export.original.encode(export.source).numpy()
    expected = export.expected.iloc[:, 1:].to_numpy()
    for batch_size in (1, len(inputs)):
        (probabilities,) = session.run(["probabilities"], {"inputs": inputs[:batch_size]})
        assert probabilities == pytest.approx(expected[:batch_size], abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_mlflow_export_predicts_as_the_original(get_export, name):
    export = get_export(name)
    with preserve_import_state(export.directory):
        model = mlflow.pyfunc.load_model(str(export.directory / "mlflow_model"))
    assert model.metadata.signature.inputs
    assert model.metadata.signature.outputs
    inputs = export.source
    if not isinstance(inputs, pd.DataFrame):
        inputs = export.original.encode(inputs).numpy()
    pd.testing.assert_frame_equal(model.predict(inputs), export.expected)


def test_onnx_export_runs_without_torch(get_export):
    export = get_export("GliaMLP")
    np.save("inputs.npy", export.original.encode(export.source))
    subprocess.run([sys.executable, "-c", ONNX_SCRIPT, export.directory / "model.onnx"], check=True)
    expected = export.expected.iloc[:, 1:].to_numpy()
    assert np.load("probabilities.npy") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["MLP-batch-norm", "GliaMLP"])
def test_mlflow_export_runs_its_own_copy_of_the_package(get_export, forked_python, name):
    export = get_export(name)
    export.source.to_parquet("inputs.parquet")
    model_directory = export.directory / "mlflow_model"
    command = [*forked_python, "-c", MLFLOW_SCRIPT, model_directory]
    package_path = subprocess.check_output(command, text=True).strip()
    assert Path(package_path).is_relative_to(model_directory)
    pd.testing.assert_frame_equal(pd.read_parquet("predictions.parquet"), export.expected)


def test_onnx_metadata_names_the_classes_and_features(get_export):
    model = onnx.load(get_export("GliaMLP").directory / "model.onnx")
    properties = {entry.key: entry.value for entry in model.metadata_props}
    metadata = json.loads(properties["lightning_bio"])
    assert metadata["classes"] == ["apple", "pear", "plum"]
    assert metadata["features"][:2] == ["grams", "width"]


def test_onnx_export_holds_no_source_paths(get_export):
    assert b".py" not in (get_export("GliaMLP").directory / "model.onnx").read_bytes()


def test_modified_onnx_export_is_not_replaced(shared_cli, get_export):
    export = get_export("GliaMLP")
    output_directory = shutil.copytree(export.directory, Path("copy").absolute())
    (output_directory / "model.onnx").write_text("edited")
    message = shared_cli.expect_error(
        "export --output", output_directory, "--ckpt_path", export.run_id
    )
    assert "model.onnx" in message


@pytest.mark.parametrize("is_existing_directory", [False, True])
def test_full_disk_leaves_no_files_and_the_export_can_be_repeated(
    shared_cli, get_export, monkeypatch, is_existing_directory
):
    parent = Path("out").absolute()
    output_directory = parent / "export"
    (output_directory if is_existing_directory else parent).mkdir(parents=True)
    args = (
        "export --output",
        output_directory,
        "--ckpt_path",
        get_export("MLP-bag-of-words").run_id,
    )
    paths_before = list(parent.rglob("*"))
    copy_file = shutil.copyfile

    def copy_until_full(source, target, **options):
        if "kernels" in str(target):
            raise OSError(errno.ENOSPC, "No space left on device")
        return copy_file(source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_until_full)
        result = shared_cli.invoke(*args)
    assert result.exit_code == 1
    assert f"{output_directory} failed: [Errno 28] No space left on device\n" in result.stderr
    assert list(parent.rglob("*")) == paths_before
    shared_cli.run(*args)
    names = {path.name for path in output_directory.iterdir()}
    assert names == {MANIFEST_NAME, "mlflow_model", "model.onnx"}
