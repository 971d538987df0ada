"""The shell commands of docs/tutorial.md run, one process each."""

import re
import shlex
import subprocess

import pandas as pd
import pytest

from lightning_bio.outputs import MANIFEST_NAME
from tests.support import ROOT, strip_compile_notice

# The comparison is shortened, since no later step uses its results.
COMPARE_LIMITS = "--compare.trials=1 --trainer.max_epochs=2"


@pytest.fixture(scope="module")
def tutorial_process(shared_cli, forked_python):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    script = f"""
        python() {{ {shlex.join(forked_python)} "$@"; }}
        lightning-bio() {{ python -m lightning_bio "$@"; }}
    """
    script += "".join(blocks).replace(
        "lightning-bio compare", f"lightning-bio compare {COMPARE_LIMITS}"
    )
    process = subprocess.run(
        ["bash", "-ec", script], cwd=shared_cli.directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


def test_tutorial_prints_no_warning(tutorial_process):
    assert strip_compile_notice(tutorial_process.stderr) == ""


def test_tutorial_writes_a_comparison_report(shared_cli, tutorial_process):
    assert "comparison/index.html" in tutorial_process.stdout
    assert "GliaMLP" in (shared_cli.directory / "comparison/index.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("tutorial_process")
def test_tutorial_predicts_accurately(shared_cli):
    predicted = pd.read_csv(shared_cli.directory / "labels.csv")["label"]
    expected = pd.read_csv(shared_cli.directory / "wine.csv")["target"]
    assert (predicted == expected).mean() > 0.95


@pytest.mark.usefixtures("tutorial_process")
def test_tutorial_exports_both_formats(shared_cli):
    names = {path.name for path in (shared_cli.directory / "wine_model").iterdir()}
    assert names == {"model.onnx", "mlflow_model", MANIFEST_NAME}
