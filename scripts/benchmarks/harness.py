"""Timing functions and commands, each in a new process and working directory."""

import contextlib
import io
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import TypedDict

# The activation and learning rate that the rivals' glia MLPs use.
GLIA_MLP_OPTIONS = "--model=GliaMLP --model.activation=sigmoid --model.lr=0.001"
WARM_UP_OPTIONS = ("--trainer.max_steps=3",)


@dataclass(frozen=True)
class Timing:
    """One measurement. `score` is the accuracy or loss that the timed work reached."""

    seconds: float
    score: float = float("nan")
    peak_gb: float = float("nan")


class PrintedRun(TypedDict):
    """The fields of a run in a command's JSON output that the benchmarks read."""

    run_id: str
    metrics: dict[str, float]
    params: dict[str, object]


type Benchmark = Callable[[], Timing]


def time_benchmarks(benchmarks: Mapping[str, Benchmark], repeat_count: int) -> dict[str, Timing]:
    """Return the median timing of each of `benchmarks`, over `repeat_count` new processes.

    The benchmarks alternate, so a change in the machine's load affects all of them.
    """
    timings: dict[str, list[Timing]] = {name: [] for name in benchmarks}
    for _ in range(repeat_count):
        for name, benchmark in benchmarks.items():
            timings[name].append(run_isolated(benchmark))
    return {
        name: sorted(repeats, key=lambda timing: timing.seconds)[repeat_count // 2]
        for name, repeats in timings.items()
    }


def time_interleaved(
    functions: Sequence[Callable[[], object]], repeat_count: int = 25
) -> list[float]:
    """Return the median seconds of each of `functions`, which alternate in this process.

    Each timed call follows an untimed call of the same function, which warms the caches.
    """
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count):
        for function, function_durations in zip(functions, durations, strict=True):
            function()
            function_durations.append(timeit.timeit(function, number=1))
    return [statistics.median(function_durations) for function_durations in durations]


def time_call[**P](function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> float:
    """Return the seconds that one call of `function` takes."""
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0))


def create_executor(directory: str) -> ProcessPoolExecutor:
    """Create one new process whose working directory, and so its MLflow store, is `directory`."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _enter_directory, (directory,))


def run_isolated(benchmark: Benchmark) -> Timing:
    """Run `benchmark` in a new process and directory, and add its peak memory to the timing."""
    with tempfile.TemporaryDirectory() as directory, create_executor(directory) as executor:
        return executor.submit(_add_peak_memory, benchmark).result()


def run_command(args: Sequence[str]) -> list[PrintedRun]:
    """Run the `lightning-bio` command `args` in this process, and return its runs."""
    from lightning_bio.cli.main import run_cli

    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        if run_cli([*args, "--json"]):
            raise RuntimeError(f"lightning-bio {' '.join(args)} failed")
    return json.loads(stdout.getvalue())["runs"]


def time_command(
    args: Sequence[str], metric: str, warm_up_options: Sequence[str] = WARM_UP_OPTIONS
) -> Timing:
    """Time a whole `lightning-bio` command, from parsing to printing, with tracking on.

    Args:
        args: The command line.
        metric: The metric whose mean over the runs is the timing's score.
        warm_up_options: Options that leave almost no training. An untimed run with them pays for
            the imports, for reading the files and for creating the database.
    """
    run_command([*args, *warm_up_options])
    start_time = time.perf_counter()
    scores = [run["metrics"][metric] for run in run_command(args)]
    return Timing(time.perf_counter() - start_time, statistics.fmean(scores))


def _enter_directory(directory: str) -> None:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.chdir(directory)


def _add_peak_memory(benchmark: Benchmark) -> Timing:
    timing = benchmark()
    return replace(timing, peak_gb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
