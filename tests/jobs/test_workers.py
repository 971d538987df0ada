"""Jobs on local workers and on Ray give the results of a single process.

A spawned worker or a Ray worker takes many seconds to import the libraries, so one test of each
kind trains in one. Their crashes are tested with tasks that import nothing.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch

import lightning_bio
from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError
from lightning_bio.jobs.members import plan_member
from lightning_bio.jobs.scheduling import JobProgressBar
from lightning_bio.jobs.training import GroupSpec
from lightning_bio.jobs.workers import placement, pools
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.jobs.workers.pools import Assignment, LocalWorkerPool, run_assignment
from tests.jobs.support import XOR_SEARCH, assert_equal_weights, get_tags
from tests.support import ROOT

requires_default_workers = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="no CPU workers by default"
)

# Two populations, and two networks that crash their process unless the file "died" exists.
CRASHING_SWEEP = (
    "sweep --model MLP --data XOR --data.points=20 --trainer.max_epochs=3 --sweep.seeds=2"
    ' --sweep.grid=[{"data.batch_size":[16,32]},{"model":["tests.support.CrashOnceMLP"]}]'
)
RAY_SCRIPT = """
import json, os, pathlib, sys
from functools import partial
from unittest.mock import patch

assert "ray" not in sys.modules, "it must read the variables that keep it on loopback"
import ray
from ray.cluster_utils import Cluster
from lightning_bio.cli.main import run_cli
from lightning_bio.jobs.workers import pools

def crash_once(path):
    if not os.path.exists(path):
        pathlib.Path(path).touch()
        os._exit(1)
    return "retried"

node = {"node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
head = {**node, "num_cpus": 0, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
try:
    cluster.add_node(**node, num_cpus=1)
    # All commands share one connection, since Ray starts new workers for each.
    ray.init = partial(ray.init, ignore_reinit_error=True)
    with patch.object(pools, "run_assignment", crash_once):
        pool = pools.RayWorkerPool(cluster.address, False)
    assignments = iter([("reply", os.path.abspath("crashed"))])
    print(json.dumps(dict(pools.dispatch_assignments(pool, assignments))))
    options = ["--json", "--ray", cluster.address]
    with patch.object(ray, "shutdown"):
        assert run_cli([*sys.argv[1].split(), *options]) == 0
    assert run_cli([*sys.argv[2].split(), *options]) == 0
    assert not ray.is_initialized()
finally:
    cluster.shutdown()
"""
# It has no `__main__` guard. Its first network waits until a worker has started the second.
THREADED_LIBRARIES_SCRIPT = """
import json, multiprocessing, os, pathlib, sys, time
import lightning, torch
from sklearn.cluster import KMeans
from torch.utils.data import DataLoader, TensorDataset
import lightning_bio, parallel_code

COMMAND_PID = os.getpid()
DEADLINE = time.monotonic() + 300
os.lightning_bio_test_marker = True  # only a fork inherits this
multiprocessing.set_start_method("fork", force=True)  # for the DataLoader

class Clusters(lightning.LightningDataModule):
    def setup(self, stage):
        features = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
        features = features / float(parallel_code.count_in_parallel(2))
        labels = KMeans(3, random_state=0).fit_predict(features.numpy())
        self.samples = TensorDataset(features, torch.from_numpy(labels).long())

    def train_dataloader(self):
        return DataLoader(self.samples, 100, shuffle=True, num_workers=1)

class WaitForWorker(lightning.Callback):
    def on_train_start(self, trainer, model):
        path = pathlib.Path("start_method.txt")
        if os.getpid() != COMMAND_PID:
            path.write_text("fork" if hasattr(os, "lightning_bio_test_marker") else "spawn")
        while not path.exists() and time.monotonic() < DEADLINE:
            time.sleep(0.05)

options = dict(seeds=2, trainer={"max_epochs": 1, "callbacks": [WaitForWorker]}, fresh=True)
torch.set_num_threads(2)
results = [lightning_bio.sweep("MLP", Clusters, **options)]
torch.set_num_threads(1)
results.append(lightning_bio.sweep("MLP", Clusters, workers=1, **options))
losses = [result.runs["train/loss"].tolist() for result in results]
pathlib.Path("losses.json").write_text(json.dumps(losses))
"""
PARALLEL_CODE_SOURCE = """
import numba

@numba.njit(parallel=True, cache=True)
def _count(size):
    total = 0
    for _ in numba.prange(size):
        total += 1
    return total

def count_in_parallel(size):
    return _count(size)
"""
USER_LAYER_SOURCE = """
import torch
from torch import nn

class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return torch.tanh(self.gain * x)

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, 16), Gain(), nn.Linear(16, 10))
"""
ORPHAN_SCRIPT = """
import multiprocessing, os, loky
from lightning_bio.jobs.workers.startup import initialize_process

reader, writer = multiprocessing.Pipe(duplex=False)
executor = loky.ProcessPoolExecutor(1, initializer=initialize_process, initargs=(reader,))
print(executor.submit(os.getpid).result(), flush=True)
os._exit(0)
"""


def run_script(python_command, source, *args, **variables):
    """Run `source` with `args` and further environment `variables`, and require success."""
    Path("script.py").write_text(source)
    process = subprocess.run(
        [*python_command, "script.py", *args],
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert process.returncode == 0, process.stderr
    return process


def assert_equal_results(cli, actual_runs, expected_runs):
    assert [run["metrics"] for run in actual_runs] == [run["metrics"] for run in expected_runs]
    assert_equal_weights(cli, actual_runs, expected_runs)


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(Placement, "core_count", 2)


@requires_default_workers
def test_workers_option_selects_spawned_workers():
    with closing(Placement({}, workers=2)) as job_placement:
        assert job_placement.workers.size == 2
        assert job_placement.workers.start_worker is pools.SpawnedWorker


@requires_default_workers
def test_worker_crash_changes_no_result(cli, monkeypatch):
    Path("died").touch()
    expected_runs = cli.run(CRASHING_SWEEP, "--workers=1")
    Path("died").unlink()
    monkeypatch.setattr(placement, "SpawnedWorker", pools.ForkedWorker)
    assert_equal_results(cli, cli.run(CRASHING_SWEEP, "--workers=2 --fresh"), expected_runs)
    assert Path("died").exists()


@pytest.mark.slow
def test_crashed_spawned_worker_is_replaced(monkeypatch):
    def crash_once(path, _progress_file):
        if not path.exists():
            path.touch()
            os._exit(1)
        return "retried"

    monkeypatch.setattr(pools, "prepare_worker", lambda *_: None)
    monkeypatch.setattr(pools, "run_assignment", crash_once)
    path = Path("crashed").absolute()
    with closing(LocalWorkerPool(1, 1, pools.SpawnedWorker)) as pool:
        replies = dict(pools.dispatch_assignments(pool, iter([("reply", path)])))
    assert replies == {"reply": "retried"}
    assert path.exists()


@pytest.mark.slow
def test_spawned_worker_exits_with_its_parent():
    # `run_script` times out unless every process that inherited the script's stdout exits.
    assert run_script([sys.executable], ORPHAN_SCRIPT).stdout.strip().isdecimal()


@requires_default_workers
def test_script_with_openmp_and_numba_trains_on_a_spawned_worker(cli, forked_python):
    Path("parallel_code.py").write_text(PARALLEL_CODE_SOURCE)
    process = run_script(forked_python, THREADED_LIBRARIES_SCRIPT, OMP_WAIT_POLICY="passive")
    assert Path("start_method.txt").read_text() == "spawn"
    worker_losses, single_process_losses = json.loads(Path("losses.json").read_text())
    assert worker_losses == single_process_losses
    assert "leaked" not in process.stderr


def test_ray_retries_a_crash_and_gives_the_results_of_one_process(cli, forked_python):
    Path("died").touch()
    search = f"{XOR_SEARCH} --search.generations=2"
    expected_sweep_runs = cli.run(CRASHING_SWEEP, "--sweep.name=local")
    expected_search_runs = cli.run(search, "--search.name=local")
    # Without this file, Ray's head node queries the cloud providers' metadata addresses.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with tempfile.TemporaryDirectory() as socket_directory:  # a socket's path must be short
        process = run_script(
            forked_python,
            RAY_SCRIPT,
            CRASHING_SWEEP,
            search,
            HOME=str(Path.cwd()),
            RAY_TMPDIR=socket_directory,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps it on loopback
        )
    # Ray itself prints a line about the crashed worker.
    json_lines = [line for line in process.stdout.splitlines() if line.startswith("{")]
    crash_replies, sweep_output, search_output = map(json.loads, json_lines)
    assert crash_replies == {"reply": "retried"}
    assert Path("crashed").exists()
    assert_equal_results(cli, sweep_output["runs"], expected_sweep_runs)
    assert_equal_results(cli, search_output["runs"], expected_search_runs)


@pytest.mark.slow
def test_worker_without_the_run_directory_returns_its_files():
    config = {"model": "MLP", "data": "Digits", "trainer": {"max_epochs": 1}}
    member = plan_member(resolve_config(config), "")
    group = GroupSpec([member.config], [member.data_sizes])
    (result,) = run_assignment(Assignment(group, [("id", Path("missing"))], Path("also missing")))
    assert {"checkpoints/last.ckpt", "val/confusion_matrix.csv"} <= result.files.keys()
    assert not list(Path().iterdir())


@requires_default_workers
def test_only_unstackable_networks_go_to_default_workers(cli, monkeypatch, two_cores):
    command = (
        "sweep --data Digits --trainer.max_epochs=1 --trainer.limit_train_batches=4"
        ' --sweep.seeds=3 --sweep.vary_data=false --sweep.grid={"model":["GliaCNN","GliaMLP"]}'
    )
    expected_runs = cli.run(command, "--workers=1")
    submitted_classes = []
    submit = LocalWorkerPool.submit

    def record_and_submit(pool, assignment):
        (config,) = assignment.group.configs
        submitted_classes.append(config["model"]["class_path"].rpartition(".")[2])
        return submit(pool, assignment)

    monkeypatch.setattr(LocalWorkerPool, "submit", record_and_submit)
    assert_equal_results(cli, cli.run(command, "--fresh"), expected_runs)
    assert submitted_classes == ["GliaCNN"] * 3


@requires_default_workers
@pytest.mark.parametrize(
    "options",
    [
        "--model=Classifier --model.network=layers.Net",
        "--model=MLP --sweep.vary_data=true",
    ],
    ids=["user layer", "several splits"],
)
def test_population_with_python_overhead_is_split_across_cores(
    cli, monkeypatch, write_module, two_cores, options
):
    write_module("layers", USER_LAYER_SOURCE)
    command = f"sweep --data Digits --trainer.max_epochs=10 --sweep.seeds=6 {options}"
    expected_runs = cli.run(command, "--workers=1")
    progress_values = []
    monkeypatch.setattr(pools, "_PROGRESS_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(
        JobProgressBar, "set_in_progress", lambda _, value: progress_values.append(value)
    )
    runs = cli.run(command, "--fresh")
    assert_equal_weights(cli, runs, expected_runs, tolerance=1e-4)
    group_sizes = Counter(get_tags(cli, run)["resume.group"].split()[0] for run in runs)
    assert list(group_sizes.values()) == [3, 3]
    # The workers report progress within a group, and not only as it ends.
    assert any(0 < value < 6 and value % 3 for value in progress_values)


@requires_default_workers
class TestDaemonProcess:
    @staticmethod
    def become_daemon(monkeypatch):
        monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)

    def test_results_equal_those_with_workers(self, client, monkeypatch, two_cores):
        def compute_losses():
            options = {"seeds": 4, "trainer": {"max_epochs": 2}, "fresh": True}
            return lightning_bio.sweep("MLP", "Digits", **options).runs["val/loss"].tolist()

        expected = compute_losses()
        self.become_daemon(monkeypatch)
        assert compute_losses() == expected

    def test_explicit_workers_are_rejected(self, client, monkeypatch):
        self.become_daemon(monkeypatch)
        with pytest.raises(InputError, match="workers=1"):
            lightning_bio.sweep("MLP", "Digits", workers=2)
