"""`runs` and `report` start quickly, since they import neither torch nor Lightning."""

import subprocess
import sys

SCRIPT = """
import sys

import lightning_bio
from lightning_bio.cli.main import run_cli

assert run_cli(["runs"]) == 0
assert "matplotlib" not in sys.modules
jobs = lightning_bio.runs()
assert list(jobs.kind) == ["compare", "search", "sweep"]
for run_id in jobs.index:
    assert run_cli(["runs", run_id]) == 0
for run_id in jobs.index[1:]:
    assert run_cli(["report", run_id]) == 0
assert lightning_bio.report().page.is_file()  # that of the comparison, which ran last
assert not {"torch", "lightning"} & sys.modules.keys()
"""


def test_runs_and_report_import_neither_torch_nor_lightning(cli):
    options = "--data Spirals --trainer.max_epochs=1 --workers=1"
    cli.run("sweep --model GliaMLP", options, sweep={"grid": {"model.glia": [0, 1]}})
    search = {"space": {"model.glia": [0, 1, 2]}, "population": 3, "generations": 1}
    cli.run("search --model GliaMLP", options, search=search)
    cli.run("compare", options, compare={"models": ["MLP", "GliaMLP"], "repeats": 1, "trials": 1})
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=False)
    assert process.returncode == 0, process.stderr.decode()
