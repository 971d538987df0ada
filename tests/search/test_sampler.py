"""`GeneticSampler`, its operators, and `suggest_counts`."""

import pickle
from functools import partial
from statistics import median

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_bio.search import GeneticSampler, suggest_counts
from lightning_bio.search.sampler import apply_sbx_crossover, compute_selection_probabilities

optuna.logging.set_verbosity(optuna.logging.ERROR)


def compute_mixed_objective(trial, sign=1):
    """Return `sign` times a loss with minimum 0, over every kind of distribution."""
    return sign * (
        (trial.suggest_float("x", -5, 5) - 1) ** 2
        + abs(np.log10(trial.suggest_float("rate", 1e-6, 1, log=True)) + 4)
        + abs(trial.suggest_int("n", 0, 100, step=5) - 35) / 10
        + abs(trial.suggest_int("k", 1, 1000, log=True) - 10) / 100
        + abs(trial.suggest_float("s", 0, 1, step=0.1) - 0.3)
        + (trial.suggest_categorical("c", ["a", None, 3]) is not None)
    )


def run_study(sampler, objective, trial_count, **study_options):
    study = optuna.create_study(sampler=sampler, **study_options)
    study.optimize(objective, trial_count)
    return study


def create_cloning_sampler(population_size):
    """Return a sampler whose children are copies of parents from the last generation.

    Each generation has `population_size` trials.
    """
    return GeneticSampler(population_size, 0, crossover_prob=0, mutation_prob=0, elites=0)


def compute_median_loss(sampler_class, direction="minimize", sign=1):
    """Return the median, over seeds, of the lowest loss that `sampler_class` finds."""
    objective = partial(compute_mixed_objective, sign=sign)
    studies = [
        run_study(sampler_class(seed=seed), objective, 200, direction=direction)
        for seed in range(3)
    ]
    return median(sign * study.best_value for study in studies)


@pytest.fixture(scope="module")
def random_search_loss():
    return compute_median_loss(optuna.samplers.RandomSampler)


@pytest.mark.slow
@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_beats_random_search(random_search_loss, direction, sign):
    assert compute_median_loss(GeneticSampler, direction, sign) < random_search_loss / 2


@pytest.mark.parametrize(
    ("values", "maximize", "scaling", "expected"),
    [
        ([0.2, 0.6, 0.2], True, "none", [0.2, 0.6, 0.2]),
        ([0.2, 0.6, 0.2], False, "none", [3 / 7, 1 / 7, 3 / 7]),
        ([0.91, 0.93, 0.92], True, "rank", [1 / 14, 9 / 14, 4 / 14]),
    ],
)
def test_selection_probabilities(values, maximize, scaling, expected):
    probabilities = compute_selection_probabilities(np.array(values), maximize, scaling)
    assert probabilities == pytest.approx(expected)


@given(st.floats(-9, 9), st.floats(-9, 9), st.floats(0, 0.999))
def test_sbx_children_have_the_mean_of_their_parents(first, second, uniform):
    first_child = apply_sbx_crossover(first, second, 2, uniform)
    second_child = apply_sbx_crossover(second, first, 2, uniform)
    assert first_child + second_child == pytest.approx(first + second, abs=1e-9)


@pytest.mark.parametrize(("uniform", "expected"), [(0.125, 2.5), (0.875, 4)])
def test_sbx_known_values(uniform, expected):
    assert apply_sbx_crossover(3, 1, 1, uniform) == pytest.approx(expected)


def test_enqueued_trial_is_a_parent_and_failures_do_not_shift_generations():
    def compute_objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.number in (1, 2, 3):
            raise ArithmeticError
        return x

    study = optuna.create_study(sampler=create_cloning_sampler(4))
    study.enqueue_trial({"x": 0.123})
    study.optimize(compute_objective, 8, catch=(ArithmeticError,))
    values = [trial.params["x"] for trial in study.trials]
    assert len(set(values[:4])) == 4
    assert values[4:] == [0.123] * 4


def test_gene_that_some_parents_lack_is_inherited():
    def compute_objective(trial):
        depth = trial.suggest_int("depth", 1, 3)
        return sum(trial.suggest_float(f"width{layer}", 0, 1) for layer in range(depth))

    study = run_study(create_cloning_sampler(12), compute_objective, 24, direction="maximize")
    widths = [trial.params.get("width2") for trial in study.trials]
    parent_widths = set(widths[:12])
    child_widths = set(widths[12:]) - {None}
    assert None in parent_widths
    assert child_widths
    assert child_widths <= parent_widths


@pytest.mark.slow
def test_restarted_study_equals_an_uninterrupted_one():
    expected = run_study(GeneticSampler(5, 3), compute_mixed_objective, 17)
    storage = optuna.storages.InMemoryStorage()
    options = {"storage": storage, "study_name": "study", "load_if_exists": True}
    for trial_count in (3, 1, 9, 4):
        sampler = pickle.loads(pickle.dumps(GeneticSampler(5, 3)))
        study = run_study(sampler, compute_mixed_objective, trial_count, **options)
    assert [trial.params for trial in study.trials] == [trial.params for trial in expected.trials]


@pytest.mark.slow
def test_dependent_ranges_are_respected_in_threads():
    def compute_objective(trial):
        low = trial.suggest_int("low", 0, 50)
        return trial.suggest_int("x", low, low + 3) - low

    study = optuna.create_study(sampler=GeneticSampler(6))
    study.optimize(compute_objective, 60, n_jobs=3)
    assert {trial.value for trial in study.trials} <= {0, 1, 2, 3}


@pytest.mark.slow
def test_counts_are_optimized_and_stored_as_one_attribute():
    def compute_objective(trial):
        return np.abs(suggest_counts(trial, "glia", 16, 0, 15) - np.arange(16)).mean()

    study = run_study(GeneticSampler(seed=0), compute_objective, 400)
    assert study.best_value < 1.5  # uniform counts give 5.3
    assert study.best_params == {}
    assert len(study.best_trial.user_attrs["counts:glia"]) == 16


@pytest.mark.slow
def test_other_sampler_optimizes_the_mean_of_the_counts():
    def compute_objective(trial):
        return abs(np.mean(suggest_counts(trial, "glia", 500, 0, 15)) - 12)

    study = run_study(optuna.samplers.TPESampler(seed=0), compute_objective, 40)
    assert study.best_params == {"glia.mean": pytest.approx(12, abs=0.5)}


@pytest.mark.slow
class TestConstrainedStudy:
    @staticmethod
    def run_with_pruner(pruner):
        def compute_objective(trial):
            trial.report(0, 1)
            trial.should_prune()  # Hyperband creates its brackets at the first call
            x = trial.suggest_float("x", 0, 1)
            trial.set_constraint("x >= 0.5", 0.5 - x)
            return x + sum(suggest_counts(trial, "n", 2, 0, 3))

        return run_study(GeneticSampler(10, 0), compute_objective, 80, pruner=pruner)

    @pytest.fixture(scope="class")
    def study(self):
        return self.run_with_pruner(optuna.pruners.NopPruner())

    def test_last_generation_is_near_the_constraint(self, study):
        values = sorted(trial.params["x"] for trial in study.trials[-10:])
        assert 0.5 <= values[5] < 0.7

    def test_hyperband_brackets_change_no_trial(self, study):
        trials = self.run_with_pruner(optuna.pruners.HyperbandPruner(1, 9)).trials
        assert [trial.params for trial in trials] == [trial.params for trial in study.trials]

    def test_frozen_trial_returns_its_stored_counts(self, study):
        assert sum(suggest_counts(study.best_trial, "n", 2, 0, 3)) == int(study.best_value)
