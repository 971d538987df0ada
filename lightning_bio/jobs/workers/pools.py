"""Dispatching groups to local processes, or to a Ray cluster."""

import contextlib
import logging
import multiprocessing
import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import loky
import numpy as np
import torch

from lightning_bio.config.builders import silence_libraries
from lightning_bio.errors import InputError
from lightning_bio.hardware import configure_allocator
from lightning_bio.jobs.training import GroupSpec, TrainingResult, train_group
from lightning_bio.jobs.workers.startup import initialize_process
from lightning_bio.jobs.workers.user_code import UserCode, UserCodeError
from lightning_bio.kernels.launch import compile_notice
from lightning_bio.notices import print_notice
from lightning_bio.slurm import block_time_limit_signal
from lightning_bio.tracking.run_log import History, RunLog

_MAX_ATTEMPTS = 3
_PROGRESS_INTERVAL_SECONDS = 0.5
_THREAD_COUNT_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"


@dataclass(frozen=True)
class Assignment:
    """A group for a worker to train.

    Attributes:
        runs: Each member's run id and directory.
        user_code: None if the worker has all the code already.
    """

    group: GroupSpec
    runs: Sequence[tuple[str, Path]]
    working_directory: Path
    user_code: UserCode | None = None


@dataclass(frozen=True)
class WorkerResult:
    """One member's result. It has `files` only if the worker could not see the run's directory."""

    result: TrainingResult
    history: History
    files: dict[str, bytes]


def prepare_worker(thread_count: int, reports_compilation: bool) -> None:
    """Give a local worker `thread_count` threads.

    A spawned worker imports the libraries when it unpickles this function, so it has started once
    this returns. Only a worker that `reports_compilation` prints the notice about kernels.
    """
    torch.set_num_threads(thread_count)
    if not reports_compilation:
        compile_notice.is_pending = False


def run_assignment(assignment: Assignment, progress_file: Path | None = None) -> list[WorkerResult]:
    """Train the group of `assignment` in this process, and return each member's result.

    `progress_file` receives one float64: how many of the group's networks are done.
    """
    silence_libraries()
    configure_allocator()
    # Relative paths, and the user's modules, are found from there.
    if assignment.working_directory.is_dir():
        os.chdir(assignment.working_directory)
        if str(assignment.working_directory) not in sys.path:
            sys.path.append(str(assignment.working_directory))
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.redirect_stdout(sys.stderr),
    ):
        if assignment.user_code:
            assignment.user_code.install()
        fallback_directories = [
            Path(temporary_directory, str(index)) for index in range(len(assignment.runs))
        ]
        logs = [
            RunLog(run_id, directory if directory.is_dir() else fallback)
            for (run_id, directory), fallback in zip(
                assignment.runs, fallback_directories, strict=True
            )
        ]
        on_progress = np.memmap(progress_file, np.float64).fill if progress_file else None
        results = train_group(assignment.group, logs, on_progress)
        return [
            WorkerResult(result, log.history, _read_files(fallback))
            for result, log, fallback in zip(results, logs, fallback_directories, strict=True)
        ]


def _read_files(directory: Path) -> dict[str, bytes]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


class WorkerPool(Protocol):
    """Trains up to `size` assignments at a time in other processes."""

    size: int

    def submit(self, assignment: Assignment) -> "Future[list[WorkerResult]]":
        """Queue `assignment`. The future can be cancelled until its worker has started."""

    def is_worker_crash(self, error: BaseException) -> bool:
        """Return whether `error` means that a worker died, rather than that its task raised."""

    def has_started(self) -> bool:
        """Return whether any worker has finished starting."""

    def count_finished_networks(self) -> float:
        """Return the progress of the groups now in training, in networks, if that is known."""

    def close(self) -> None: ...


class _WorkerTask[Label](NamedTuple):
    label: Label
    assignment: Assignment
    attempt: int = 1


def dispatch_assignments[Label](
    workers: WorkerPool,
    assignments: Iterator[tuple[Label, Assignment]],
    on_progress: Callable[[float], None] = lambda _: None,
    caller_can_train: bool = False,
    idle_tasks: Iterable[Callable[[], None]] = (),
) -> Iterator[tuple[Label, list[WorkerResult] | BaseException | None]]:
    """Train `assignments` on `workers`, and yield each one's label and reply as it completes.

    A reply is the members' results, or an error if the group's workers keep crashing or cannot
    load the user's code, or None if the caller must train the group itself.

    Args:
        assignments: Pairs of an arbitrary label and an assignment, consumed as workers become free.
        on_progress: Receives the progress of the groups in training, in networks.
        caller_can_train: Whether a reply may be None. The caller then substitutes for one worker
            until any has started, so that a job never waits for their imports.
        idle_tasks: Work for this process while a worker is idle. Some may be left undone.
    """
    running_tasks: dict[Future[list[WorkerResult]], _WorkerTask[Label]] = {}
    remaining_idle_tasks = iter(idle_tasks)
    replies: list[tuple[Label, list[WorkerResult]]] = []
    while True:
        local_item = None
        if caller_can_train and not workers.has_started():
            local_item = next(assignments, None)
        capacity = workers.size - 1 if local_item else workers.size
        while len(running_tasks) < capacity and (item := next(assignments, None)):
            running_tasks[workers.submit(item[1])] = _WorkerTask(*item)
        # Yield after submitting, so that no worker is idle while the caller stores results.
        yield from replies
        replies.clear()
        if local_item:
            yield local_item[0], None
        elif not running_tasks:
            return
        elif (
            caller_can_train
            and len(running_tasks) < capacity
            and (task := _cancel_unstarted_task(running_tasks))
        ):
            yield task.label, None
        else:
            on_progress(workers.count_finished_networks())
            timeout = _PROGRESS_INTERVAL_SECONDS
            if len(running_tasks) < capacity and (
                run_idle_task := next(remaining_idle_tasks, None)
            ):
                run_idle_task()
                timeout = 0
            for future in wait(running_tasks, timeout, FIRST_COMPLETED).done:
                task = running_tasks.pop(future)
                error = future.exception()
                if caller_can_train and isinstance(error, UserCodeError):
                    print_notice(f"Training in this process, since {error}.")
                    yield task.label, None
                elif isinstance(error, UserCodeError):
                    yield task.label, error
                elif error is None:
                    replies.append((task.label, future.result()))
                elif not workers.is_worker_crash(error):
                    yield from replies
                    raise error
                elif task.attempt < _MAX_ATTEMPTS:
                    retry = task._replace(attempt=task.attempt + 1)
                    running_tasks[workers.submit(task.assignment)] = retry
                else:
                    yield task.label, error


def _cancel_unstarted_task[Label](
    running_tasks: "dict[Future[list[WorkerResult]], _WorkerTask[Label]]",
) -> _WorkerTask[Label] | None:
    """Cancel and remove one of `running_tasks` whose worker is still starting, if any.

    A task that has crashed a worker is skipped, since it could crash the caller too.
    """
    for future, task in reversed(running_tasks.items()):
        if task.attempt == 1 and future.cancel():
            return running_tasks.pop(future)
    return None


class Worker(ABC):
    """One process with a separate executor, so that its crash fails no other worker's task."""

    def __init__(self, executor: Executor, index: int, thread_count: int) -> None:
        self._executor = executor
        # All workers compile concurrently, so only the first prints the notice.
        self.startup = executor.submit(prepare_worker, thread_count, index == 0)
        self.task: Future[list[WorkerResult]] | None = None
        # A task waits here for the startup, since an executor's own queue cannot be cancelled.
        self._dispatcher = ThreadPoolExecutor(1)
        self._dispatcher.submit(self.startup.exception)

    @property
    def is_busy(self) -> bool:
        return self.task is not None and not self.task.done()

    @property
    def is_broken(self) -> bool:
        if self.task is None or self.is_busy or self.task.cancelled():
            return False
        return isinstance(self.task.exception(), BrokenProcessPool)

    def submit(self, assignment: Assignment, progress_file: Path) -> "Future[list[WorkerResult]]":
        self.task = self._dispatcher.submit(self._run_assignment, assignment, progress_file)
        return self.task

    def close(self) -> None:
        """Kill the process. That is safe, since checkpoints are replaced atomically."""
        self._dispatcher.shutdown(wait=False, cancel_futures=True)
        self._kill_process()

    def _run_assignment(self, assignment: Assignment, progress_file: Path) -> list[WorkerResult]:
        self.startup.result()
        return self._executor.submit(run_assignment, assignment, progress_file).result()

    @abstractmethod
    def _kill_process(self) -> None: ...


class SpawnedWorker(Worker):
    """A new interpreter, which may run any code. loky does not run the user's script again."""

    _executor: loky.ProcessPoolExecutor

    def __init__(self, index: int, thread_count: int, gpu: str) -> None:
        environment = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
        environment["CUDA_VISIBLE_DEVICES"] = gpu
        # loky would mistake the data that a later group loads for a leak, and restart the process.
        environment["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(sys.maxsize)
        self._pipe = multiprocessing.Pipe(duplex=False)
        executor = loky.ProcessPoolExecutor(
            1, initializer=initialize_process, initargs=(self._pipe[0],), env=environment
        )
        super().__init__(executor, index, thread_count)

    def _kill_process(self) -> None:
        self._executor.shutdown(kill_workers=True)
        for connection in self._pipe:
            connection.close()


class ForkedWorker(Worker):
    """A copy of this process, which starts at once and shares its data. See `is_fork_safe`."""

    _executor: ProcessPoolExecutor

    def __init__(self, index: int, thread_count: int, gpu: str) -> None:
        assert (thread_count, gpu) == (1, ""), "neither OpenMP's threads nor CUDA survive a fork"
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initialize_process)
        super().__init__(executor, index, thread_count)

    def _kill_process(self) -> None:
        self._executor.kill_workers()


class LocalWorkerPool:
    """Up to `size` processes, each started when there is an assignment for it.

    `gpus` are assigned in turn, each as its name in `CUDA_VISIBLE_DEVICES`.
    """

    def __init__(
        self,
        size: int,
        thread_count: int,
        start_worker: Callable[[int, int, str], Worker],
        gpus: Sequence[str] = (),
    ) -> None:
        self.size = size
        self.start_worker = start_worker
        self.gpus = [gpus[index % len(gpus)] if gpus else "" for index in range(size)]
        self._thread_count = thread_count
        self._workers: dict[int, Worker] = {}
        self._directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    @block_time_limit_signal()
    def submit(self, assignment: Assignment) -> "Future[list[WorkerResult]]":
        """Send `assignment` to a worker, which is started first if absent or broken."""
        index = self._select_index()
        if index in self._workers and self._workers[index].is_broken:
            self._workers.pop(index).close()
        if index not in self._workers:
            self._workers[index] = self.start_worker(index, self._thread_count, self.gpus[index])
        progress_file = self._get_progress_file(index)
        progress_file.touch()
        with progress_file.open("r+b") as file:  # Windows cannot truncate a file that is mapped
            np.zeros(1).tofile(file)
        return self._workers[index].submit(assignment, progress_file)

    def is_worker_crash(self, error: BaseException) -> bool:
        return isinstance(error, BrokenProcessPool)

    def has_started(self) -> bool:
        return any(worker.startup.done() for worker in self._workers.values())

    def count_finished_networks(self) -> float:
        busy_indices = (index for index, worker in self._workers.items() if worker.is_busy)
        return sum(np.fromfile(self._get_progress_file(index)).item() for index in busy_indices)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()
        self._directory.cleanup()

    def _select_index(self) -> int:
        """Return the index of an idle worker, preferably one that has started, or of a new one."""
        idle_indices = [index for index, worker in self._workers.items() if not worker.is_busy]
        return max(
            idle_indices,
            key=lambda index: self._workers[index].startup.done(),
            default=len(self._workers),
        )

    def _get_progress_file(self, index: int) -> Path:
        return Path(self._directory.name, str(index))


class RayWorkerPool:
    """Runs each assignment on the cluster at `address`: on one GPU if it has any, else one CPU."""

    def __init__(self, address: str, may_use_gpu: bool) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs the `ray` extra of lightning-bio") from None
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster: {error}") from error
        resources = ray.cluster_resources()
        gpu_count = int(resources.get("GPU", 0)) if may_use_gpu else 0
        self.size = 2 * max(gpu_count or int(resources.get("CPU", 0)), 1)
        self._ray = ray
        self._remote = ray.remote(num_gpus=min(gpu_count, 1), max_retries=0)(run_assignment)

    def submit(self, assignment: Assignment) -> "Future[list[WorkerResult]]":
        return self._remote.remote(assignment).future()

    def is_worker_crash(self, error: BaseException) -> bool:
        errors = self._ray.exceptions
        return isinstance(error, errors.RayError) and not isinstance(error, errors.RayTaskError)

    def has_started(self) -> bool:
        return True

    def count_finished_networks(self) -> float:
        return 0

    def close(self) -> None:
        self._ray.shutdown()
