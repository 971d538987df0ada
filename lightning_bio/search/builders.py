"""Building a search's sampler and pruner from their specs in a config."""

import copy
import inspect

import numpy as np
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GridSampler, QMCSampler

from lightning_bio.config.parser import ConfigParser
from lightning_bio.config.resolving import import_class
from lightning_bio.errors import InputError
from lightning_bio.plain_config import Config
from lightning_bio.search.sampler import GeneticSampler

# These derive a trial's values from its number. Other samplers draw from one random stream, which
# every restart would repeat, so they are rebuilt with a new seed for each trial.
_RESTARTABLE_SAMPLERS = (GeneticSampler, GridSampler, QMCSampler)


class SamplerFactory:
    """Provides the sampler for each trial of a search.

    Args:
        spec: The sampler's `class_path` and `init_args`.
        population_size: `search.population`, which is passed to a sampler that takes one.
        seed: The sampler's seed, unless `spec` has one.
    """

    def __init__(self, spec: Config, population_size: int, seed: int) -> None:
        self._sampler_class = import_class(spec)
        self._init_args = _parse_init_args(spec, BaseSampler)
        parameters = inspect.signature(self._sampler_class).parameters
        if "seed" in parameters and self._init_args.get("seed") is None:
            self._init_args["seed"] = seed
        if "population_size" in parameters:
            spec_size = self._init_args["population_size"]
            if spec_size not in (parameters["population_size"].default, population_size):
                raise InputError(
                    f"the sampler's population_size={spec_size} differs from"
                    f" search.population={population_size}; set only search.population"
                )
            self._init_args["population_size"] = population_size
        try:
            self._base_sampler: BaseSampler = self._sampler_class(**self._init_args)
        except (ValueError, ImportError) as error:
            raise InputError(f"search.sampler: {error}") from error

    def get_sampler(self, trial_number: int) -> BaseSampler:
        """Return a sampler whose draws for `trial_number` are the same after a restart."""
        if isinstance(self._base_sampler, _RESTARTABLE_SAMPLERS) or "seed" not in self._init_args:
            return self._base_sampler
        rng = np.random.default_rng([self._init_args["seed"], trial_number])
        return self._sampler_class(**{**self._init_args, "seed": int(rng.integers(2**31))})


def build_pruner(spec: Config) -> BasePruner:
    """Instantiate the Optuna pruner with the `class_path` and `init_args` in `spec`."""
    try:
        return import_class(spec)(**_parse_init_args(spec, BasePruner))
    except (ValueError, TypeError) as error:
        raise InputError(f"{spec['class_path']}: {error}") from error


def _parse_init_args(spec: Config, base_class: type) -> Config:
    """Return the arguments of `spec`, with defaults, if its class derives from `base_class`."""
    parser = ConfigParser()
    parser.add_subclass_arguments(base_class, "chosen", instantiate=False)
    parsed = parser.instantiate(parser.parse_object({"chosen": copy.deepcopy(spec)}))
    return dict(parsed.chosen.get("init_args", {}))
