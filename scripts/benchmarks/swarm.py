"""Ten seeds of the single-branch neuron on the spirals: 60 particles, 1,000 iterations.

The rival is pyswarms (the `benchmark` extra) with a vectorised NumPy objective.
"""

import statistics
import time
from functools import partial

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from benchmarks.harness import Timing, time_benchmarks, time_command

type Array = NDArray[np.float64]

BRANCH_COUNT = 3
STEEPNESS = 5
PARTICLE_COUNT = 60
ITERATION_COUNT = 1000
SEED_COUNT = 10


def run_suite(repeat_count: int) -> None:
    args = ["sweep", "--config", "configs/single_branch/sweep_spirals_paper.yaml"]
    time_sweep = partial(time_command, args, "train/accuracy", ["--trainer.max_steps=1"])
    timings = time_benchmarks(
        {"lightning-bio sweep": time_sweep, "pyswarms": _time_pyswarms}, repeat_count
    )
    evaluation_count = PARTICLE_COUNT * ITERATION_COUNT * SEED_COUNT
    rows = []
    for name, timing in timings.items():
        throughput = int(evaluation_count / timing.seconds)
        ratio = timing.seconds / timings["lightning-bio sweep"].seconds
        rows.append([name, timing.seconds, throughput, ratio, timing.score])
    headers = ["", "seconds", "evaluations a second", "ratio", "mean accuracy"]
    print(tabulate(rows, headers, floatfmt=".2f"))


def _compute_errors(positions: Array, x: Array, y: Array) -> Array:
    """Return the error rate of each particle in `positions`, on `x` shaped (2, samples)."""
    weight, threshold = positions.reshape(-1, 2, BRANCH_COUNT, 2, 2, 1).swapaxes(0, 1)
    with np.errstate(over="ignore"):
        synapses = 1 / (1 + np.exp(-STEEPNESS * (weight * x[:, None] - threshold)))
    is_firing = (synapses.prod((2, 3)) > 0.5**4).any(1)
    return ((is_firing - y) ** 2).mean(1)


def _time_pyswarms() -> Timing:
    from pyswarms.single import GlobalBestPSO

    turns = np.linspace(0, 1, 100)
    angles = 2 * np.pi * turns
    spiral = (0.1 + 0.9 * turns) * np.stack([np.cos(angles), np.sin(angles)])
    x = (np.hstack([spiral, -spiral]) + 1) / 2
    y = np.repeat([0.0, 1.0], 100)
    bound = np.full(8 * BRANCH_COUNT, 6.0)
    options = {"w": 0.7298, "c1": 1.496, "c2": 1.496}
    accuracies = []
    start_time = time.perf_counter()
    for seed in range(SEED_COUNT):
        np.random.seed(seed)
        optimizer = GlobalBestPSO(
            PARTICLE_COUNT, len(bound), options, (-bound, bound), bh_strategy="nearest"
        )
        error, _ = optimizer.optimize(_compute_errors, ITERATION_COUNT, verbose=False, x=x, y=y)
        accuracies.append(1 - error)
    return Timing(time.perf_counter() - start_time, statistics.fmean(accuracies))
