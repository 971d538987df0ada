"""SLURM's environment variables and signals, simulated without SLURM."""

import os
import signal
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only

from lightning_bio import slurm
from lightning_bio.cli.main import COMMANDS
from lightning_bio.cli.startup import stop_on_signals
from lightning_bio.config.resolving import resolve_config
from lightning_bio.config.trainers import build_trainer
from lightning_bio.jobs.workers.pools import LocalWorkerPool
from lightning_bio.models import MLP
from tests.jobs.support import XOR_FIT, XOR_SWEEP
from tests.support import build_spec

pytestmark = pytest.mark.skipif(os.name == "nt", reason="SLURM uses POSIX signals")

# Variables, without the prefix "SLURM_", of `sbatch --ntasks=4` and of an `srun` in its script.
SBATCH_VARIABLES = {"JOB_ID": 77, "JOB_NAME": "job.sh", "NTASKS": 4, "NNODES": 1, "PROCID": 0}
SRUN_VARIABLES = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4, "LOCALID": 0, "NODEID": 0}
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


@pytest.fixture
def enter_slurm_job(monkeypatch):
    """A function that sets `SBATCH_VARIABLES` and its keyword arguments in the environment."""
    monkeypatch.setattr(os, "environ", {**os.environ, "ENVIRONMENT": "BATCH"})
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    original_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def set_variables(**variables):
        for name, value in (SBATCH_VARIABLES | variables).items():
            os.environ[f"SLURM_{name}"] = str(value)

    yield set_variables
    for number, handler in original_handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def run_exit_handlers(monkeypatch):
    """A function that calls the `slurm` module's exit handlers, and returns their commands."""
    handlers = []
    monkeypatch.setattr(slurm, "atexit", SimpleNamespace(register=handlers.append))

    def run_handlers():
        commands = []
        monkeypatch.setattr(subprocess, "run", lambda args, **_: commands.append(" ".join(args)))
        for handler in handlers:
            handler()
        return commands

    return run_handlers


def fit_until_signal(cli, signal_number, **sections):
    """Run a fit that receives `signal_number` as its second epoch starts."""

    def raise_signal(model):
        if model.current_epoch == 1:
            signal.raise_signal(signal_number)

    stop_on_signals()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(MLP, "on_train_epoch_start", raise_signal)
        return cli.invoke(XOR_FIT, **sections)


def build_cpu_trainer(**options):
    return build_trainer(resolve_config({"trainer": {"accelerator": "cpu", **options}}))


def test_time_limit_signal_requeues_a_job_that_then_resumes(
    cli, enter_slurm_job, run_exit_handlers
):
    enter_slurm_job(ARRAY_JOB_ID=70, ARRAY_TASK_ID=3)
    assert fit_until_signal(cli, signal.SIGUSR1).exit_code == SIGTERM_EXIT_CODE
    (record,) = cli.list_runs()
    assert record.info.status == "KILLED"
    assert run_exit_handlers() == ["scontrol requeue 70_3"]

    (run,) = cli.run(XOR_FIT)
    assert run["run_id"] == record.info.run_id
    assert [step for step, _ in cli.get_history(run, "train/loss")] == [0, 1]


@pytest.mark.parametrize(
    ("auto_requeue", "expected_commands"), [(True, ["scontrol requeue 77"]), (False, [])]
)
def test_slurm_environment_plugin_sets_the_signal_and_requeueing(
    cli, enter_slurm_job, run_exit_handlers, auto_requeue, expected_commands
):
    enter_slurm_job()
    plugin = build_spec(
        "lightning.pytorch.plugins.environments.SLURMEnvironment",
        auto_requeue=auto_requeue,
        requeue_signal="SIGUSR2",
    )
    result = fit_until_signal(cli, signal.SIGUSR2, trainer={"plugins": [plugin]})
    assert result.exit_code == SIGTERM_EXIT_CODE
    assert run_exit_handlers() == expected_commands


def test_only_rank_zero_requeues(enter_slurm_job, run_exit_handlers):
    enter_slurm_job(**SRUN_VARIABLES, PROCID=2)
    stop_on_signals()
    signal.raise_signal(signal.SIGUSR1)
    assert run_exit_handlers() == []


def test_workers_start_with_the_time_limit_signal_blocked(enter_slurm_job):
    masks = []

    def get_signal_mask():
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    def start_worker(*_):
        masks.append(get_signal_mask())
        return Mock()

    enter_slurm_job()
    with closing(LocalWorkerPool(1, 1, start_worker)) as pool:
        pool.submit(None)
    assert signal.SIGUSR1 in masks[0] - get_signal_mask()


def test_batch_script_runs_a_sweep_as_one_process(cli, enter_slurm_job):
    enter_slurm_job()
    assert len(cli.run(XOR_SWEEP, "--sweep.seeds=2")) == 2


def test_batch_script_starts_its_ranks_itself(enter_slurm_job):
    enter_slurm_job()
    trainer = build_cpu_trainer(devices=2)
    assert trainer.world_size == 2
    assert not trainer.strategy.cluster_environment.creates_processes_externally


def test_srun_tasks_are_the_ranks(enter_slurm_job):
    layout = {"STEP_TASKS_PER_NODE": "2(x2)", "LOCALID": 1, "NNODES": 2, "PROCID": 3}
    enter_slurm_job(**SRUN_VARIABLES | layout)
    trainer = build_cpu_trainer(devices=2, num_nodes=2)
    slurm.check_ranks(2, 2)
    trainer.strategy.cluster_environment.validate_settings(2, 2)
    assert (trainer.world_size, trainer.global_rank, trainer.local_rank) == (4, 3, 1)


def test_srun_task_ignores_an_unrelated_hpc_checkpoint(enter_slurm_job):
    enter_slurm_job(**SRUN_VARIABLES)
    Path("hpc_ckpt_1.ckpt").touch()
    connector = build_cpu_trainer(devices=4)._checkpoint_connector
    assert connector._select_ckpt_path(TrainerFn.FITTING, None, True, True) is None


def test_more_tasks_than_devices_are_rejected(cli, enter_slurm_job):
    (run,) = cli.run(XOR_FIT)
    enter_slurm_job(**SRUN_VARIABLES)
    for command in (XOR_FIT, f"test --ckpt_path {run['run_id']}"):
        assert "--trainer.devices=4 --trainer.num_nodes=1" in cli.expect_error(command)


def test_commands_without_ranks_reject_several_tasks(cli, enter_slurm_job):
    enter_slurm_job(**SRUN_VARIABLES)
    for command in COMMANDS.keys() - {"fit", "validate", "test"}:
        assert f"4 tasks of `{command}`" in cli.expect_error(command)


def test_unequal_task_counts_per_node_are_rejected(cli, enter_slurm_job):
    enter_slurm_job(**SRUN_VARIABLES | {"STEP_TASKS_PER_NODE": "3,1"}, NNODES=2)
    assert "--ntasks-per-node" in cli.expect_error(XOR_FIT)
