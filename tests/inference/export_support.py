"""Helpers for the tests that write and load MLflow exports."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from lightning_bio.inference import export, serving


@contextmanager
def fork_load_check(forked_python):
    """Make an export's load check use `forked_python` in place of a new interpreter."""

    def run_forked(command, **options):
        code, path = command[-2:]
        code = f"import sys; sys.dont_write_bytecode = True; {code}"
        return subprocess.run([*forked_python, "-c", code, path], **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        substitute = SimpleNamespace(run=run_forked, DEVNULL=subprocess.DEVNULL)
        monkeypatch.setattr(export, "subprocess", substitute)
        yield


@contextmanager
def preserve_import_state(directory):
    """Undo what loading an export does to the process, and unload the modules in `directory`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(serving, "_exported_digests", {})
        yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(directory)):
            del sys.modules[name]
