"""The genetic sampler against random search, TPE and NSGA-II, at equal budget over 10 seeds."""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import optuna
from benchmarks.harness import run_command
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu
from tabulate import tabulate

from lightning_bio.search import GeneticSampler

SEEDS = range(10)
POPULATION_SIZE = 20
TRIAL_COUNT = 400
BUDGETS = (100, TRIAL_COUNT)
SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "GeneticSampler": partial(GeneticSampler, POPULATION_SIZE),
    "RandomSampler": optuna.samplers.RandomSampler,
    "TPESampler": optuna.samplers.TPESampler,
    "NSGAIISampler": partial(optuna.samplers.NSGAIISampler, population_size=POPULATION_SIZE),
}
# Each is minimised over [-5, 5] in 6 dimensions, with its minimum, 0, shifted off the centre.
FUNCTIONS: dict[str, Callable[[NDArray[np.float64]], float]] = {
    "sphere": lambda x: (x**2).sum(),
    "Rastrigin": lambda x: (x**2 - 10 * np.cos(2 * np.pi * x) + 10).sum(),
    "Rosenbrock": lambda x: (100 * (x[1:] + 1 - (x[:-1] + 1) ** 2) ** 2 + x[:-1] ** 2).sum(),
    "Ackley": lambda x: (
        20
        + np.e
        - 20 * np.exp(-0.2 * np.sqrt((x**2).mean()))
        - np.exp(np.cos(2 * np.pi * x).mean())
    ),
}


def minimize_function(function_name: str, sampler_name: str, seed: int) -> list[float]:
    """Return the lowest value of `function_name` that a sampler finds within each of `BUDGETS`."""

    def compute_objective(trial: optuna.Trial) -> float:
        x = np.array([trial.suggest_float(f"x{index}", -5, 5) for index in range(6)])
        return FUNCTIONS[function_name](x - 1.3)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=SAMPLERS[sampler_name](seed=seed))
    study.optimize(compute_objective, TRIAL_COUNT)
    return _find_minima(study)


def search_glia_networks(sampler_name: str, seed: int) -> list[float]:
    """Return the lowest validation loss that `sampler_name` finds in the README's search."""
    args = [
        "search",
        "--config=configs/glia/search_digits.yaml",
        "--search.metric=val/loss",
        "--search.pruner=NopPruner",  # so that all samplers have the same training budget
        f"--search.sampler={sampler_name}",
        f"--search.generations={TRIAL_COUNT // POPULATION_SIZE}",
        "--search.name=study",
        f"--seed_everything={seed}",
    ]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_command(args)
        study = optuna.load_study(study_name="study", storage=f"sqlite:///{directory}/optuna.db")
        return _find_minima(study)


def _find_minima(study: optuna.Study) -> list[float]:
    """Return the lowest value among the first trials of `study`, for each of `BUDGETS`."""
    values = [trial.value for trial in study.trials]
    return [min(value for value in values[:budget] if value is not None) for budget in BUDGETS]


def iterate_rows(problem: str, pool: ProcessPoolExecutor) -> Iterator[list[str]]:
    """Yield a table row for each budget of `problem`.

    A cell is a sampler's median, with the two-sided Mann-Whitney p against the genetic sampler.
    """
    minimize = search_glia_networks if problem == "glia" else partial(minimize_function, problem)
    # Shape: (samplers, seeds, budgets).
    minima = np.array([list(pool.map(partial(minimize, name), SEEDS)) for name in SAMPLERS])
    for budget_index, budget in enumerate(BUDGETS):
        genetic_minima, *rival_minima = minima[:, :, budget_index]
        row = [problem, str(budget), f"{np.median(genetic_minima):.3g}"]
        for values in rival_minima:
            p_value = mannwhitneyu(genetic_minima, values).pvalue
            row.append(f"{np.median(values):.3g} (p = {p_value:.2g})")
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=[*FUNCTIONS, "glia"])
    problems = parser.parse_args().problems
    os.environ["OMP_NUM_THREADS"] = "1"  # one search per core
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = [row for problem in problems for row in iterate_rows(problem, pool)]
    print(tabulate(rows, ["best value", "trials", *SAMPLERS], "github", disable_numparse=True))
