"""Where a job's groups train: in this process, or on which workers."""

import gc
import json
import multiprocessing
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits

from lightning_bio.config.builders import MIN_CACHED_DATA_SETS
from lightning_bio.errors import InputError, check_range
from lightning_bio.hardware import (
    ALL_DEVICES_VALUES,
    GPU_ACCELERATOR_VALUES,
    get_memory_limit,
    get_visible_device_ids,
    select_gpus,
)
from lightning_bio.isolation import freeze_heap
from lightning_bio.jobs.members import Member
from lightning_bio.jobs.workers.pools import (
    ForkedWorker,
    LocalWorkerPool,
    RayWorkerPool,
    SpawnedWorker,
    WorkerPool,
)
from lightning_bio.kernels.launch import initialize_numba
from lightning_bio.plain_config import Config
from lightning_bio.train.engines.program import load_dense_operations

# An estimate of a worker's memory: its activations, and four copies of its weights.
_BYTES_PER_WORKER = 1 << 30
_BYTES_PER_WEIGHT = 16
_MAX_WORKERS = 1024


class Placement:
    """Owns a job's worker pools. By default each GPU, or each CPU core, gets one worker.

    Args:
        config: The job's config before resolving, which drops `trainer.devices=1`; without that
            option the job takes all GPUs. Each group trains on one of the job's devices.
        workers: The value of `--workers`: the number of local processes.
        ray: The value of `--ray`: the address of a Ray cluster.
    """

    def __init__(self, config: Config, workers: int | None = None, ray: str | None = None) -> None:
        check_range("workers", 1 if workers is None else workers, 1, _MAX_WORKERS)
        trainer = config.get("trainer", {})
        accelerator = trainer.get("accelerator", "auto")
        devices = trainer.get("devices", "auto")
        self.workers: WorkerPool | None = None
        """The pool that trains every group, or None to decide by `get_core_workers`."""
        if ray:
            if devices not in (1, *ALL_DEVICES_VALUES):
                raise InputError("with --ray the cluster assigns devices; omit trainer.devices")
            self.workers = RayWorkerPool(ray, accelerator in GPU_ACCELERATOR_VALUES)
        else:
            gpus = select_gpus(accelerator, devices)
            device_count = len(gpus) or _parse_process_count(devices)
            worker_count = workers or device_count
            if worker_count > 1 and _can_start_processes():
                thread_count = max(torch.get_num_threads() // worker_count, 1)
                self.workers = LocalWorkerPool(
                    worker_count, thread_count, SpawnedWorker, get_visible_device_ids(gpus)
                )
            elif worker_count > 1 and (workers or not gpus):
                raise InputError(
                    "a daemon process, such as a multiprocessing.Pool's, cannot start"
                    f" {worker_count} workers; set workers=1"
                )
            elif gpus:
                torch.cuda.set_device(gpus[0])
        # The threads of an accelerator, and those of macOS itself, do not survive a fork.
        self._is_automatic = not (
            workers or ray or sys.platform != "linux" or torch.accelerator.is_available()
        )
        self._core_workers: LocalWorkerPool | None = None

    @property
    def core_count(self) -> int:
        return torch.get_num_threads()

    def get_core_workers(
        self, groups: Sequence[Sequence[Member]], is_fork_safe: bool
    ) -> LocalWorkerPool | None:
        """Return single-threaded workers for `groups`, if they would keep most cores busy.

        A daemon process gets a pool of size 0, so that it trains the same groups by itself.
        """
        if len(groups) < 2 or not self._is_automatic:
            return None
        data_specs = {json.dumps(member.config.get("data")) for group in groups for member in group}
        worker_bytes = max(
            _estimate_memory(group, len(data_specs), is_fork_safe) for group in groups
        )
        size = min(self.core_count, get_memory_limit() // 2 // worker_bytes)
        if 2 * min(size, len(groups)) <= max(self.core_count, 2):
            return None
        if not _can_start_processes():
            size = 0
        start_worker: type[ForkedWorker | SpawnedWorker] = SpawnedWorker
        # A fork from another thread would copy the locks that the main thread holds.
        if size and is_fork_safe and threading.current_thread() is threading.main_thread():
            # Load the kernels once here, or each job's workers would load them again.
            if any(member.grouping_info.chain for group in groups for member in group):
                load_dense_operations()
            _prepare_for_fork()
            start_worker = ForkedWorker
        workers = self._core_workers
        if workers and (workers.size, workers.start_worker) != (size, start_worker):
            self.close()
        self._core_workers = self._core_workers or LocalWorkerPool(size, 1, start_worker)
        return self._core_workers

    def close(self) -> None:
        for pool in (self.workers, self._core_workers):
            if pool:
                pool.close()
        self._core_workers = None


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread, as in a worker, since the count affects rounding."""
    thread_count = torch.get_num_threads()
    try:
        with threadpool_limits(1):
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_num_threads(thread_count)


def _can_start_processes() -> bool:
    return not multiprocessing.current_process().daemon


@cache
def _prepare_for_fork() -> None:
    """Initialize Numba for all children, and freeze the heap so that its pages stay shared."""
    initialize_numba()
    gc.collect(1)
    freeze_heap()


def _estimate_memory(group: Sequence[Member], data_set_count: int, shares_data: bool) -> int:
    """Return the bytes that a worker needs to train `group`.

    Args:
        data_set_count: The number of distinct data specs in the job.
        shares_data: Whether the worker is forked, and so shares this process's data.
    """
    byte_count = _BYTES_PER_WORKER + _BYTES_PER_WEIGHT * sum(
        member.weight_count for member in group
    )
    if group[0].data_bytes is None or not shares_data:
        return byte_count + _get_peak_memory()  # it loads the data, as this process has
    if data_set_count == 1:
        return byte_count
    # It may have to prepare its data set again, and caches the last few.
    return byte_count + min(data_set_count, MIN_CACHED_DATA_SETS) * group[0].data_bytes


def _parse_process_count(devices: int | str | list[int]) -> int:
    """Return the number of CPU processes that `devices`, from `trainer.devices`, requests."""
    if devices in ALL_DEVICES_VALUES:
        return 1
    if not str(devices).isdecimal():
        raise InputError(f"on a CPU, trainer.devices is a number of processes, not {devices}")
    process_count = int(str(devices))
    check_range("trainer.devices", process_count, 1, _MAX_WORKERS)
    return process_count


def _get_peak_memory() -> int:
    import resource  # not on Windows, where this function is never called

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
