"""Fixtures and settings for all tests.

Large libraries are imported inside functions: xdist's controller loads this file, and runs no test.
"""

import atexit
import gc
import importlib
import os
import shutil
import socket
import sys
import textwrap
import threading
from contextlib import ExitStack
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hypothesis
import pytest

import lightning_bio.tracking  # noqa: F401  (turns MLflow's telemetry off before its import)
from tests.processes import get_forked_python_command, run_fork_server

pytest.register_assert_rewrite("tests.commands")

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1", None)
# A test that uses one of these, even through another fixture, is marked `slow`.
SLOW_FIXTURES = {"empty_database", "forked_python"}

hypothesis.settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
# Test processes share the cores, and spinning threads would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers share the controller's server
        stack = ExitStack()
        stack.enter_context(run_fork_server())
        config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from traversing the million objects that imports create."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings list what is frozen as leaked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """Restrict the network to loopback, and hide the developer's store and caches."""
    import torch

    from lightning_bio.kernels.launch import compile_notice

    torch.set_num_threads(1)
    compile_notice.is_pending = False  # or a test's output would depend on which ran first
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host in LOOPBACK_HOSTS, f"a test tried to reach {host}"
        return getaddrinfo(host, *args, **kwargs)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Matplotlib would index the fonts again in each subprocess's empty cache.
        monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.mktemp("matplotlib")))
        monkeypatch.chdir(tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_entry_points():
    """Keep each new Trainer from scanning all installed packages for callbacks again."""
    from lightning.fabric.utilities import registry

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(registry, "entry_points", cache(registry.entry_points))
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_onnx_registry(request):
    """Keep torch from rebuilding its constant table of ONNX operators for each export."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        # The import takes seconds, and only slow tests export.
        if any(item.get_closest_marker("slow") for item in request.session.items):
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            create_registry = staticmethod(cache(ONNXRegistry.from_torchlib))
            monkeypatch.setattr(ONNXRegistry, "from_torchlib", create_registry)
        yield


@pytest.fixture(autouse=True)
def isolated_test(tmp_path, monkeypatch):
    """Give each test its own working directory, download cache and seed."""
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def find_real_data():
    """A function that returns the path of a real data set, or skips the test if it is absent."""

    def find_path(name):
        path = Path(os.environ.get("LIGHTNING_BIO_DATA", "/nonexistent"), name)
        if not path.exists():
            pytest.skip(f"LIGHTNING_BIO_DATA does not hold {name}")
        return path

    return find_path


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An MLflow database without runs. Copying it is quicker than creating the tables."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def cli(tmp_path, empty_database):
    """The command line, with an empty store in the test's working directory."""
    from tests.commands import CommandLine

    shutil.copy(empty_database, tmp_path / "mlflow.db")
    return CommandLine(tmp_path)


@pytest.fixture(scope="module")
def shared_cli(tmp_path_factory, empty_database):
    """The command line with one store for a whole module, for a job that several tests examine."""
    from tests.commands import CommandLine

    directory = tmp_path_factory.mktemp("shared")
    shutil.copy(empty_database, directory / "mlflow.db")
    return CommandLine(directory, changes_directory=True)


@pytest.fixture
def client(cli):
    """MLflow's client for the test's store."""
    return cli.client


@pytest.fixture(scope="session")
def forked_python():
    """A quick substitute for `[sys.executable]`; see `tests/processes.py`."""
    return get_forked_python_command()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes a user's module, and unloads all of theirs as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module_names = set()

    def unload_modules():
        for name in module_names:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def write_source(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        module_names.add(name)
        unload_modules()

    yield write_source
    unload_modules()


@pytest.fixture
def file_server(tmp_path):
    """A directory, and the loopback URL at which it is served."""

    class SilentHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SilentHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
