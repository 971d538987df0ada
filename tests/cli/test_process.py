"""The command line as a process: what it imports, what it prints, and its wheel."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
import zipfile
from pathlib import Path

import pytest

from lightning_bio import __version__
from lightning_bio.files import list_packaged_configs
from tests.support import ROOT, strip_compile_notice

pytestmark = pytest.mark.slow

FIT = ["-m", "lightning_bio", "fit", "--model=MLP", "--data=XOR", "--trainer.max_epochs=2"]

# A new interpreter takes many seconds to import torch, so this one serves all tests that need that.
WHEEL_SCRIPT = """
import json, pathlib, sys
from lightning_bio.cli import main

def run_and_record_imports(args):
    import lightning_bio.nn
    report = {"modules_after_nn": list(sys.modules)}
    exit_code = run_cli(args)
    report.update(main_path=main.__file__, modules=list(sys.modules))
    dists = sys.modules["torchmetrics.functional.image.dists"]
    arniqa = sys.modules["torchmetrics.functional.image.arniqa"]
    deferred_weights = dists.VGG16_Weights.DEFAULT
    import torchvision
    report["is_real_class"] = deferred_weights is torchvision.models.VGG16_Weights.DEFAULT
    report["normalize_std"] = arniqa.transforms.Normalize(0, 2).std
    pathlib.Path("imports.json").write_text(json.dumps(report))
    return exit_code

run_cli = main.run_cli
main.run_cli = run_and_record_imports
main.main()
"""


@pytest.fixture(scope="module")
def wheel_directory(shared_cli):
    """The directory with a store, in whose `site` the package's wheel is unpacked."""
    directory = shared_cli.directory
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory / "site")
    return directory


@pytest.fixture(scope="module")
def wheel_process(wheel_directory):
    """A sweep that a new interpreter ran from the wheel, with its output piped."""
    # In float64 no kernel is used, which this copy of the package would have to compile.
    args = "sweep --json --config configs/glia/sweep_digits.yaml --trainer.max_steps=1 --trainer.precision=64 --sweep.seeds=1 --workers=1"
    return subprocess.run(
        [sys.executable, "-c", WHEEL_SCRIPT, *args.split()],
        cwd=wheel_directory,
        env={**os.environ, "PYTHONPATH": str(wheel_directory / "site")},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def import_report(wheel_directory, wheel_process):
    assert wheel_process.returncode == 0, wheel_process.stderr
    return json.loads((wheel_directory / "imports.json").read_text())


def test_wheel_holds_every_module_and_config(wheel_directory):
    package_directory = wheel_directory / "site/lightning_bio"
    source_directory = ROOT / "lightning_bio"
    modules = [path.relative_to(source_directory) for path in source_directory.rglob("*.py")]
    for name in (*modules, *list_packaged_configs()):
        assert (package_directory / name).is_file()


def test_wheel_runs_a_packaged_config_in_another_directory(wheel_process, import_report):
    assert "/site/" in import_report["main_path"]
    assert len(json.loads(wheel_process.stdout)["runs"]) == 9


def test_command_does_not_import_the_libraries_of_unused_metrics(import_report):
    assert not {"scipy.signal", "torchvision", "transformers"} & set(import_report["modules"])


def test_deferred_imports_resolve_on_first_use(import_report):
    assert import_report["is_real_class"]
    assert import_report["normalize_std"] == 2


def test_layers_do_not_import_lightning(import_report):
    assert "lightning_bio.nn" in import_report["modules_after_nn"]
    assert "lightning" not in import_report["modules_after_nn"]


def test_imports_print_nothing(wheel_process):
    (engine_notice,) = wheel_process.stderr.splitlines()
    assert "float32" in engine_notice


def test_piped_command_prints_only_json(cli, forked_python):
    process = subprocess.run([*forked_python, *FIT, "--json"], capture_output=True, text=True)
    assert process.returncode == 0
    assert strip_compile_notice(process.stderr) == ""
    (run,) = json.loads(process.stdout)["runs"]
    assert run.keys() == {"run_id", "params", "metrics"}


@pytest.mark.parametrize(
    "args",
    [
        ["-m", "lightning_bio", "--help"],
        ["-m", "lightning_bio", "--version"],
        ["-c", "import lightning_bio.search"],
    ],
    ids=["help", "version", "search"],
)
def test_entry_point_does_not_import_torch(args):
    command = [sys.executable, "-X", "importtime", *args]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "lightning_bio" in imported
    assert "torch" not in imported


def test_terminal_shows_a_progress_bar_with_the_remaining_time(cli, forked_python):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*forked_python, *FIT]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    output = os.read(controller, 10_000).decode(errors="replace")
    os.close(controller)
    os.close(terminal)
    assert re.search(r"\d%\|.*\| \d\d:\d\d \w+, (\d\d:\d\d|\?)", output)


def test_console_script_prints_the_version():
    command = [Path(sys.executable).with_name("lightning-bio"), "--version"]
    assert __version__ in subprocess.check_output(command, text=True)
