"""Running as a SLURM job: its tasks and memory, and requeueing before its time limit."""

import atexit
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from lightning_bio.errors import InputError

# With these job names, Lightning ignores SLURM's tasks and starts any other ranks itself.
_INTERACTIVE_JOB_NAMES = ("interactive", "bash")
_RANK_VARIABLES = ("SLURM_PROCID", "RANK", "LOCAL_RANK")


def get_task_count() -> int:
    """Return the number of processes in which SLURM started this command.

    A batch script or the shell of `salloc` is one process, although its environment variables
    describe the whole job.
    """
    is_interactive = os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE_JOB_NAMES
    if is_interactive or "SLURM_PROCID" not in os.environ:
        return 1
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH"
    default_count = 1 if is_batch_script else _read_integer("SLURM_NTASKS", 1)
    return _read_integer("SLURM_STEP_NUM_TASKS", default_count)


def get_job_id() -> str:
    """Return this SLURM job's cluster name and id, which a requeue preserves, or "" if none."""
    variables = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID")
    return " ".join(os.environ[variable] for variable in variables if variable in os.environ)


def was_requeued() -> bool:
    return _read_integer("SLURM_RESTART_COUNT", 0) > 0


def get_memory_allocation() -> int | None:
    """Return the bytes that `--mem` or `--mem-per-cpu` gave the job on this node, if any."""
    mebibytes_per_cpu = _read_integer("SLURM_MEM_PER_CPU", 0)
    cpu_count = _read_integer("SLURM_CPUS_ON_NODE", 1)
    mebibytes = _read_integer("SLURM_MEM_PER_NODE", 0) or mebibytes_per_cpu * cpu_count
    return mebibytes * 2**20 if mebibytes else None


def check_single_task(command: str) -> None:
    """Raise `InputError` if SLURM started several tasks of `command`, which has no ranks."""
    task_count = get_task_count()
    if task_count > 1:
        raise InputError(
            f"SLURM started {task_count} tasks of `{command}`, which must run as one process;"
            " use srun --ntasks=1, and request cores with --cpus-per-task"
        )


def check_ranks(device_count: int, node_count: int) -> None:
    """Raise `InputError` unless SLURM's tasks are `device_count` on each of `node_count` nodes.

    Each task must be the rank of one device, or the tasks would duplicate the work or deadlock.
    """
    task_count = get_task_count()
    if task_count == 1:
        return
    slurm_node_count = _get_node_count()
    # Such as "4", "2(x3)" or, if the nodes differ, "3,1".
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if "," in layout or task_count % slurm_node_count:
        raise InputError("SLURM gave the nodes unequal numbers of tasks; set --ntasks-per-node")
    tasks_per_node = task_count // slurm_node_count
    if (device_count, node_count) != (tasks_per_node, slurm_node_count):
        raise InputError(
            f"SLURM started {task_count} tasks, and each needs a device; set"
            f" --trainer.devices={tasks_per_node} --trainer.num_nodes={slurm_node_count},"
            " or use srun --ntasks=1"
        )


def set_variables_for_lightning() -> None:
    """Set the environment variables from which Lightning infers the job's tasks.

    Lightning rejects `--ntasks` without `--ntasks-per-node`, and treats every process of a job
    as a task of `srun`, even a batch script.
    """
    if "SLURM_NTASKS" not in os.environ:
        return
    task_count = get_task_count()
    os.environ["SLURM_NTASKS_PER_NODE"] = str(max(task_count // _get_node_count(), 1))
    if task_count == 1:
        os.environ["SLURM_JOB_NAME"] = _INTERACTIVE_JOB_NAMES[0]


def install_time_limit_handler(signal_number: int | None = None, requeue: bool = True) -> None:
    """In a SLURM job, handle the signal of `sbatch --signal` by stopping as on SIGTERM.

    Args:
        signal_number: The signal that precedes the time limit; by default SIGUSR1.
        requeue: Whether to run `scontrol requeue` on exit.
    """
    if "SLURM_JOB_ID" in os.environ:
        signal.signal(signal_number or signal.SIGUSR1, partial(_handle_time_limit, requeue))


@contextmanager
def block_time_limit_signal() -> Iterator[None]:
    """Block SIGUSR1, so that processes which start inside the block inherit the signal mask.

    SLURM sends the signal to every process of a task, and it would terminate a worker.
    """
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _handle_time_limit(requeue: bool, signal_number: int, _frame: FrameType | None) -> None:
    """Terminate this process at SLURM's time limit; if `requeue`, rank 0 requeues the job."""
    import multiprocessing  # a top-level import would slow down `--help`

    signal.signal(signal_number, signal.SIG_IGN)
    if multiprocessing.parent_process():  # a worker exits with its parent
        return
    # Other ranks continue until SLURM terminates them, or rank 0 could block waiting for them.
    is_rank_zero = not any(_read_integer(variable, 0) for variable in _RANK_VARIABLES)
    if requeue and is_rank_zero:
        atexit.register(_requeue_job)  # SLURM kills a requeued job, so the runs are closed first
    if is_rank_zero or not requeue:
        signal.raise_signal(signal.SIGTERM)


def _requeue_job() -> None:
    import subprocess

    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job_id = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    print(f"Requeueing SLURM job {job_id}.", file=sys.stderr, flush=True)
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: the job was not requeued, so submit it again: {error}", file=sys.stderr)


def _get_node_count() -> int:
    return _read_integer("SLURM_STEP_NUM_NODES", _read_integer("SLURM_NNODES", 1))


def _read_integer(variable: str, default: int) -> int:
    """Return the environment variable `variable` as an integer, or `default` if it is empty."""
    return int(os.environ.get(variable) or default)
