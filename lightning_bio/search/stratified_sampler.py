"""The Optuna sampler with which a comparison draws its trials from ranges."""

from collections.abc import Callable

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial


class StratifiedSampler(RandomSampler):
    """Draws values that depend only on the parameter's name and the trial's number.

    Args:
        trial_count: A continuous range is divided into this many strata, one for each trial.
        compute_seed: Returns the seed for a name.
    """

    def __init__(self, trial_count: int, compute_seed: Callable[[str], int]) -> None:
        super().__init__()
        self._trial_count = trial_count
        self._compute_seed = compute_seed

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> object:
        """Draw `param_name` at random, within the stratum of `trial` if it is continuous."""
        if isinstance(param_distribution, FloatDistribution) and param_distribution.step is None:
            param_distribution = self._select_stratum(param_distribution, param_name, trial.number)
        sampler = RandomSampler(seed=self._compute_seed(f"{param_name} {trial.number}"))
        return sampler.sample_independent(study, trial, param_name, param_distribution)

    def _select_stratum(
        self, distribution: FloatDistribution, param_name: str, trial_number: int
    ) -> FloatDistribution:
        """Return the part of `distribution` from which trial `trial_number` draws `param_name`."""
        compute_edges = np.geomspace if distribution.log else np.linspace
        edges = compute_edges(distribution.low, distribution.high, self._trial_count + 1)
        rng = np.random.default_rng(self._compute_seed(param_name))
        index = rng.permutation(self._trial_count)[trial_number]
        return FloatDistribution(edges[index], edges[index + 1], log=distribution.log)
