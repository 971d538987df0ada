"""The MNIST search over five seeds, with and without pruning; and the overhead of a long search."""

import time
from functools import partial

from tabulate import tabulate

from benchmarks.harness import WARM_UP_OPTIONS, Timing, run_command, run_isolated, time_command

POPULATION_SIZE = 20
_PRUNER_OPTIONS = {"pruned": [], "in full": ["--search.pruner=NopPruner"]}


def run_suite(repeat_count: int) -> None:
    _compare_pruners()
    _measure_trial_overhead()


def _compare_pruners() -> None:
    rows = []
    for name, options in _PRUNER_OPTIONS.items():
        for seed in range(5):
            timing = run_isolated(partial(_time_search, [*options, f"--seed_everything={seed}"]))
            rows.append([name, seed, timing.seconds, 100 * timing.score, timing.peak_gb])
    headers = ["20 x 20 on MNIST", "seed", "seconds", "winner's test accuracy, %", "peak GB"]
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")


def _measure_trial_overhead() -> None:
    """Print the time per trial of searches that train so little that the overhead dominates."""
    search = ["search", "--config", "configs/glia/search_digits.yaml", "--trainer.max_epochs=1"]
    warm_up_options = ["--search.generations=1", "--search.name=warm"]
    rows = []
    for trial_count in (400, 4000):
        args = [*search, f"--search.generations={trial_count // POPULATION_SIZE}"]
        timing = run_isolated(partial(time_command, args, "val/loss", warm_up_options))
        rows.append([trial_count, 1000 * timing.seconds / trial_count, timing.peak_gb])
    print(tabulate(rows, ["trials", "ms a trial", "peak GB"], floatfmt=".2f"))


def _time_search(options: list[str]) -> Timing:
    args = ["search", "--config", "configs/glia/search_mnist.yaml", *options]
    run_command([*args, "--search.generations=1", *WARM_UP_OPTIONS])
    start_time = time.perf_counter()
    winner, *_ = run_command(args)
    return Timing(time.perf_counter() - start_time, winner["metrics"]["test/accuracy"])
