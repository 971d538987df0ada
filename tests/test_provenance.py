"""Digests of a user's modules, of a notebook's classes and of objects."""

import importlib
import linecache
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from lightning_bio.jobs.versions import compute_version
from lightning_bio.provenance import hash_code, hash_object, list_edited_code, reset_inputs

SOURCE = """
SCALE = 1
def activate(x):
    return x.relu()
class Net:
    def forward(self, x):
        return activate(x) * SCALE
"""


@pytest.fixture
def run_cell(monkeypatch):
    """Return a function that runs source in an empty `__main__`, as a notebook runs a cell."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)

    def run_source(source, file_name=None):
        file_name = file_name or f"<cell {len(linecache.cache)}>"
        if not Path(file_name).exists():
            entry = (len(source), None, source.splitlines(keepends=True), file_name)
            monkeypatch.setitem(linecache.cache, file_name, entry)
        exec(compile(source, file_name, "exec"), vars(main))
        return main

    return run_source


def hash_module_in_new_command():
    reset_inputs()
    return hash_code("nets.Net")["the module nets"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE = 1", "\n\nUNUSED = 2\nSCALE = 1", []),
        ("SCALE = 1", "SCALE = 2", ["the class Net"]),
        ("relu", "tanh", ["the class Net"]),
        ("* SCALE", "+ SCALE", ["the class Net"]),
    ],
)
def test_notebook_class_digest_covers_only_the_globals_that_it_uses(run_cell, old, new, expected):
    run_cell(SOURCE)
    stored_code = hash_code("__main__.Net")
    run_cell(SOURCE.replace(old, new))
    assert list_edited_code(stored_code, "__main__.Net") == expected


def test_legacy_class_digest_is_not_reported_as_an_edit(run_cell):
    run_cell(SOURCE)
    assert list_edited_code({"the class Net": "0123456789abcdef"}, "__main__.Net") == []


@pytest.mark.parametrize("is_hashed_before_edit", [False, True])
def test_module_edited_since_its_import_matches_neither_version(
    write_module, is_hashed_before_edit
):
    edited_source = SOURCE.replace("relu", "tanh")
    digests = set()
    for source in (edited_source, SOURCE):
        write_module("nets", source)
        importlib.import_module("nets")
        digests.add(hash_module_in_new_command())
    if not is_hashed_before_edit:
        importlib.reload(sys.modules["nets"])
    Path("nets.py").write_text(edited_source)
    assert hash_module_in_new_command() not in digests
    importlib.reload(sys.modules["nets"])
    assert hash_module_in_new_command() in digests


def test_lambdas_on_one_line_have_different_digests(run_cell):
    first, second = run_cell("functions = [lambda x: x + 1, lambda x: x - 1]\n").functions
    assert hash_object(first) != hash_object(second)


def test_object_digest_follows_the_running_code_of_an_edited_script(run_cell):
    edited_source = SOURCE.replace("relu", "sign")
    Path("script.py").write_text(edited_source)
    running_digest = hash_object(run_cell(SOURCE.replace("relu", "exp"), "script.py").Net())
    assert hash_object(run_cell(edited_source, "script.py").Net()) != running_digest


def test_equal_objects_have_one_digest():
    def build_layer(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 2)

    layers = [build_layer(0), build_layer(0), build_layer(1)]
    first, same, other = map(hash_object, layers)
    assert first == same != other


def test_array_digest_equals_that_in_stored_settings():
    assert hash_object({"x": np.eye(2), "y": np.arange(2)}) == "2a30c2431ea88394"


@pytest.mark.parametrize(
    ("class_path", "expected"),
    [
        ("torch.nn.ReLU", False),
        ("lightning_bio.config.objects.StoredNetwork", True),
        ("nets.Net", True),
        ("pytest.Item", True),
    ],
)
def test_user_code_is_all_but_this_package_and_numerical_libraries(
    write_module, class_path, expected
):
    write_module("nets", SOURCE)
    importlib.import_module(class_path.rpartition(".")[0])
    assert compute_version([], extra_specs=class_path).has_user_code is expected
