"""The example notebook in an IPython kernel, followed by cells that edit, repeat and interrupt."""

import json

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, strip_compile_notice

# Limits the training in the notebook's jobs, and leaves its cells as they are.
SETUP_CELL = """
import functools, lightning_bio
from lightning_bio.api import calls

limit = {"trainer": {"max_epochs": 2}}
lightning_bio.compare = functools.partial(calls.compare, trials=1, **limit)
for name in ("fit", "sweep", "search"):
    setattr(lightning_bio, name, functools.partial(getattr(calls, name), **limit))
"""
REPEAT_CELL = """
repeated = lightning_bio.sweep(partial(Net, width=8), data, grid, seeds=5, resume=RESUME)
print(repeated.run_id == swept.run_id)
"""
INTERRUPT_CELL = """
import os, signal

class Interrupting(nn.Linear):
    def __init__(self):
        super().__init__(13, 3)

    def forward(self, x):
        if self.training:
            with open("steps", "a") as file:
                file.write(".")
            if os.path.getsize("steps") == 40:
                os.kill(os.getpid(), signal.SIGINT)
        return super().forward(x)

try:
    lightning_bio.fit(Interrupting, data, trainer={"max_epochs": 15})
except KeyboardInterrupt:
    print(lightning_bio.runs().index[0])
"""
RESUME_CELL = """
resumed = lightning_bio.fit(Interrupting, data, trainer={"max_epochs": 15})
print(resumed.run_id, len(resumed.history))
"""
WORKERS_CELL = """
print(len(lightning_bio.sweep(Net, data, {"model.network.width": [2, 3]}, workers=2).runs))
"""


def install_kernel(directory, python_command):
    """Write the spec of a kernel named "forked" under the Jupyter data directory `directory`."""
    argv = [*python_command, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    path = directory / "kernels/forked/kernel.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"argv": argv, "display_name": "forked", "language": "python"}))


@pytest.fixture(scope="module")
def outputs(shared_cli, forked_python):
    """The outputs of each added cell by its name, and all of the example's under "example"."""
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    example_cells = list(notebook.cells)
    layer_source = next(cell.source for cell in example_cells if "class Net" in cell.source)
    sources = {
        "redefine": f"# the same class, on other lines\n{layer_source}",
        "repeat": REPEAT_CELL.replace("RESUME", "True"),
        "edit": layer_source.replace("z - self.fatigue", "z - 2 * self.fatigue"),
        "repeat_edited": REPEAT_CELL.replace("RESUME", "False"),
        "interrupt": INTERRUPT_CELL,
        "resume": RESUME_CELL,
        "workers": WORKERS_CELL,
    }
    added_cells = {name: nbformat.v4.new_code_cell(source) for name, source in sources.items()}
    notebook.cells = [nbformat.v4.new_code_cell(SETUP_CELL), *example_cells, *added_cells.values()]
    directory = shared_cli.directory
    install_kernel(directory, forked_python)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("JUPYTER_PATH", str(directory))
        resources = {"metadata": {"path": directory}}
        NotebookClient(notebook, kernel_name="forked", timeout=300, resources=resources).execute()
    example_outputs = [output for cell in example_cells for output in cell.get("outputs", ())]
    return {"example": example_outputs} | {name: cell.outputs for name, cell in added_cells.items()}


def join_text(cell_outputs):
    return "".join(output.get("text", "") for output in cell_outputs)


def test_example_displays_its_figures_and_report(outputs):
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs["example"])
    assert html.count("<img src=") == 4
    assert html.count("<iframe") == 1


def test_example_prints_no_warning(outputs):
    for output in outputs["example"]:
        if output.get("name") == "stderr" and "IProgress not found" not in output.text:
            assert strip_compile_notice(output.text) == ""


def test_redefined_class_with_the_same_source_resumes_the_sweep(outputs):
    assert join_text(outputs["repeat"]).split()[-1] == "True"


def test_edited_class_is_named_and_starts_a_new_sweep(outputs):
    text = join_text(outputs["repeat_edited"])
    assert text.split()[-1] == "False"
    assert "the class Net" in text


def test_interrupted_fit_resumes_in_the_same_run(outputs):
    interrupted_run_id = join_text(outputs["interrupt"]).split()[-1]
    assert join_text(outputs["resume"]).split()[-2:] == [interrupted_run_id, "15"]


def test_workers_train_a_class_from_a_cell(outputs):
    assert join_text(outputs["workers"]).split()[-1] == "2"
