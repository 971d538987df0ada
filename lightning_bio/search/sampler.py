"""The glia paper's genetic algorithm as an Optuna sampler.

A *gene* is one Optuna parameter, or one integer of `suggest_counts`. A *genome* is all of a
trial's genes. Numeric genes are crossed as real numbers, in log space if their range is.
"""

import math
import secrets
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from optuna import Study
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import BaseTrial, FrozenTrial, Trial, TrialState

from lightning_bio.errors import InputError, check_range

# The prefix of the user attributes in which a trial stores lists of counts.
_COUNTS_PREFIX = "counts:"

Scaling = Literal["rank", "none"]
NumericDistribution = FloatDistribution | IntDistribution
Genome = dict[str, Any]
"""A trial's genes by name. The type of each value depends on its distribution."""


@dataclass(frozen=True)
class _MatingPool:
    """The genomes that may be parents of one generation, and their selection probabilities."""

    genomes: list[Genome]
    probabilities: NDArray[np.float64]


class GeneticSampler(BaseSampler):
    """Roulette-wheel selection, simulated binary crossover, and mutation that resamples a gene.

    Trial n has the index n % population_size in generation n // population_size, even if it was
    enqueued, fails or is pruned. Its random draws depend only on the seed, the generation and that
    index, so restarts and parallel workers never repeat a trial. A gene that only one parent has,
    such as the width of a deeper layer, is inherited from that parent. Trials that violate a
    constraint rank below all others, in order of their total violation.

    The paper's settings are `crossover_prob=0.5, mutation_prob=0.01, elites=0,
    scaling="none"`.

    Args:
        population_size: The number of trials in a generation.
        seed: The seed of all random draws.
        crossover_prob: The probability that two parents are crossed rather than copied.
        mutation_prob: The probability that a gene is resampled; by default 0.5 / the number of
            genes.
        eta: The crossover's distribution index. A larger one keeps children closer to their
            parents.
        elites: How many of the best earlier trials may be parents in addition to the last
            generation, without being evaluated again; by default `population_size`.
        scaling: "rank" makes selection probabilities proportional to the squared rank, and "none"
            to the raw values.
    """

    def __init__(
        self,
        population_size: int = 20,
        seed: int | None = None,
        *,
        crossover_prob: float = 1.0,
        mutation_prob: float | None = None,
        eta: float = 2.0,
        elites: int | None = None,
        scaling: Scaling = "rank",
    ) -> None:
        check_range("population_size", population_size, 2)
        check_range("seed", seed or 0, 0)
        check_range("crossover_prob", crossover_prob, 0, 1)
        check_range("mutation_prob", mutation_prob or 0, 0, 1)
        check_range("eta", eta, 0)
        check_range("elites", elites or 0, 0)
        if scaling not in get_args(Scaling):
            raise InputError(f"scaling must be 'rank' or 'none', not {scaling!r}")
        self.population_size = population_size
        self.seed = secrets.randbits(64) if seed is None else seed
        self.crossover_prob = crossover_prob
        self.mutation_prob = mutation_prob
        self.eta = eta
        self.elites = population_size if elites is None else elites
        self.scaling = scaling
        self._settled: tuple[Study, int, _MatingPool] | None = None
        """A cache of one study, generation and pool, set once all earlier trials have finished."""
        self._pools: dict[int, _MatingPool] = {}
        """The mating pool of each running trial, by trial number."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_settled": None, "_pools": {}}

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return an empty space: each gene is sampled on request, so each `trial` may differ."""
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, object]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> object:
        return self.sample_genes(study, trial.number, [param_name], param_distribution)[0]

    def after_trial(self, study: Study, trial: FrozenTrial, *_: object, **__: object) -> None:
        self._pools.pop(trial.number, None)

    def sample_genes(
        self, study: Study, trial_number: int, names: Sequence[str], distribution: BaseDistribution
    ) -> list[Any]:
        """Return a value from `distribution` for each gene in `names` of trial `trial_number`.

        Every call for one trial selects the same two parents.
        """
        generation, index = divmod(trial_number, self.population_size)
        # A trial keeps its pool, even if other workers finish earlier trials meanwhile.
        if trial_number not in self._pools:
            self._pools[trial_number] = self._get_mating_pool(study, generation)
        trial_seed = [self.seed, generation, index]
        trial_rng = np.random.default_rng(trial_seed)
        parents = _select_parents(self._pools[trial_number], trial_rng)
        has_crossover = trial_rng.random() < self.crossover_prob
        mutation_prob = self.mutation_prob
        if mutation_prob is None:
            mutation_prob = 0.5 / max([2, *map(len, parents)])
        values = []
        for name in names:
            gene_rng = np.random.default_rng([*trial_seed, 1, zlib.crc32(name.encode())])
            # A range may depend on other parameters, and so exclude a parent's value.
            parent_values = [
                parent[name]
                for parent in parents
                if name in parent and _is_in_distribution(parent[name], distribution)
            ]
            if not parent_values or gene_rng.random() < mutation_prob:
                values.append(_sample_uniformly(distribution, gene_rng))
            else:
                first = parent_values[0]
                second = parent_values[-1] if has_crossover else first
                values.append(self._cross_genes(first, second, distribution, gene_rng))
        return values

    def _cross_genes(
        self, first: Any, second: Any, distribution: BaseDistribution, rng: np.random.Generator
    ) -> object:
        """Return one child of the values `first` and `second`; of a categorical gene, either."""
        if rng.random() < 0.5:
            first, second = second, first
        if not isinstance(distribution, NumericDistribution):
            return first
        if first == second and distribution.step is None:
            return first
        child = apply_sbx_crossover(
            _encode_gene(first, distribution),
            _encode_gene(second, distribution),
            self.eta,
            rng.random(),
        )
        return _decode_gene(child, distribution)

    def _get_mating_pool(self, study: Study, generation: int) -> _MatingPool:
        """Return the possible parents of `generation`, from the cache if they cannot change."""
        if len(study.directions) > 1:
            raise InputError(
                f"GeneticSampler needs a study with one objective, not {len(study.directions)}"
            )
        if self._settled:
            cached_study, cached_generation, cached_pool = self._settled
            if cached_study is study and cached_generation == generation:
                return cached_pool
        # Hyperband passes a subclass of Study whose `get_trials` returns only one bracket.
        all_trials = Study.get_trials(study, deepcopy=False)
        earlier_trials = all_trials[: generation * self.population_size]
        pool = self._build_mating_pool(earlier_trials, study.direction == StudyDirection.MAXIMIZE)
        if all(trial.state.is_finished() for trial in earlier_trials):
            self._settled = (study, generation, pool)
        return pool

    def _build_mating_pool(self, trials: Sequence[FrozenTrial], maximize: bool) -> _MatingPool:
        """Return the pool of the elites and the last generation among the complete `trials`."""
        size = self.population_size
        sign = -1 if maximize else 1
        ranked_trials = [
            trial
            for trial in trials
            if trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0])
        ]
        ranked_trials.sort(key=lambda trial: (_sum_violations(trial), sign * trial.values[0]))
        # If a whole generation has failed or is still running, this is the one before it.
        last_generation = max((trial.number // size for trial in ranked_trials), default=0)
        candidates = [
            trial
            for rank, trial in enumerate(ranked_trials)
            if rank < self.elites or trial.number // size == last_generation
        ]
        candidates = candidates[: max(size, self.elites)]
        if any(map(_sum_violations, candidates)):  # their values are not comparable
            ranks = np.arange(len(candidates), dtype=np.float64)
            probabilities = compute_selection_probabilities(ranks, maximize=False, scaling="rank")
        else:
            values = np.array([trial.values[0] for trial in candidates], dtype=np.float64)
            probabilities = compute_selection_probabilities(values, maximize, self.scaling)
        return _MatingPool(list(map(_read_genome, candidates)), probabilities)


def suggest_counts(trial: BaseTrial, name: str, length: int, low: int, high: int) -> list[int]:
    """Suggest `length` integers in [`low`, `high`], such as a glia count for each neuron.

    They are stored as the user attribute "counts:<name>", since each Optuna parameter costs a
    database write. `GeneticSampler` treats each count as a gene. Any other sampler chooses their
    mean, as the parameter "<name>.mean", and the counts are drawn binomially around it.
    """
    attribute_name = _COUNTS_PREFIX + name
    stored_counts = trial.user_attrs.get(attribute_name)
    if stored_counts is not None:
        return stored_counts
    if not isinstance(trial, Trial):
        raise InputError(f"the trial has no counts named {name!r}")
    sampler = trial.study.sampler
    if isinstance(sampler, GeneticSampler):
        names = [f"{attribute_name}[{index}]" for index in range(length)]
        counts = sampler.sample_genes(trial.study, trial.number, names, IntDistribution(low, high))
    else:
        mean = trial.suggest_float(f"{name}.mean", low, high)
        probability = (mean - low) / max(high - low, 1)
        rng = np.random.default_rng([trial.number, zlib.crc32(name.encode())])
        counts = (low + rng.binomial(high - low, probability, length)).tolist()
    trial.set_user_attr(attribute_name, counts)
    return counts


def compute_selection_probabilities(
    values: NDArray[np.float64], maximize: bool, scaling: Scaling
) -> NDArray[np.float64]:
    """Return the roulette-wheel probabilities of individuals with the objective `values`.

    Args:
        values: (individuals,).
        maximize: Whether higher values are better.
        scaling: With "none", as in the paper, a probability is proportional to the value or, when
            minimizing, to its reciprocal. That barely favours 0.93 over 0.91, and is undefined
            unless all values are positive. Otherwise it is proportional to the squared rank, where
            the worst individual has rank 1.
    """
    if scaling == "none" and (values > 0).all():
        fitness = values if maximize else 1 / values
    else:
        scores = values if maximize else -values
        ranks = np.searchsorted(np.sort(scores), scores, side="right")
        fitness = ranks.astype(np.float64) ** 2
    return fitness / fitness.sum()


def apply_sbx_crossover(first: float, second: float, eta: float, uniform: float) -> float:
    """Return the child nearer to `first` by simulated binary crossover (Deb and Agrawal).

        spread = (2u) ** (1 / (eta + 1))               if u <= 1/2
                 (2 (1 - u)) ** (-1 / (eta + 1))       otherwise
        child  = (first + second) / 2 + spread * (first - second) / 2

    Here u is `uniform`, a random number in [0, 1). The two children of one u have their parents'
    mean. A large `eta` keeps them close to their parents.
    """
    base = 2 * uniform if uniform <= 0.5 else 1 / (2 * (1 - uniform))
    return (first + second) / 2 + base ** (1 / (eta + 1)) * (first - second) / 2


def _select_parents(pool: _MatingPool, rng: np.random.Generator) -> list[Genome]:
    """Draw two distinct genomes from `pool`, or return all if it has fewer."""
    if len(pool.genomes) < 2:
        return pool.genomes
    indices = rng.choice(len(pool.genomes), 2, replace=False, p=pool.probabilities)
    return [pool.genomes[index] for index in indices]


def _sum_violations(trial: FrozenTrial) -> float:
    """Return the total by which `trial` violates its constraints; 0 if it is feasible."""
    return sum(max(value, 0) for value in trial.constraints.values())


def _read_genome(trial: FrozenTrial) -> Genome:
    """Return the parameters of `trial`, and each of its counts as "counts:<name>[<index>]"."""
    genome = dict(trial.params)
    for name, counts in trial.user_attrs.items():
        if name.startswith(_COUNTS_PREFIX):
            genome |= {f"{name}[{index}]": count for index, count in enumerate(counts)}
    return genome


def _encode_gene(value: float, distribution: NumericDistribution) -> float:
    """Map `value` to the scale on which `distribution` is uniform."""
    return math.log(value) if distribution.log else value


def _decode_gene(gene: float, distribution: NumericDistribution) -> float:
    """Invert `_encode_gene`, and return the value of `distribution` that is nearest to `gene`."""
    low = distribution.low
    high = distribution.high
    step = distribution.step
    value = math.exp(min(gene, math.log(high))) if distribution.log else gene
    if step is not None:
        value = low + round((value - low) / step) * step
    return min(max(value, low), high)


def _sample_uniformly(distribution: BaseDistribution, rng: np.random.Generator) -> object:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[rng.integers(len(distribution.choices))]
    assert isinstance(distribution, NumericDistribution)
    margin = (distribution.step or 0) / 2  # or rounding would halve the probability of each bound
    low = _encode_gene(distribution.low - margin, distribution)
    high = _encode_gene(distribution.high + margin, distribution)
    return _decode_gene(rng.uniform(low, high), distribution)


def _is_in_distribution(value: object, distribution: BaseDistribution) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, NumericDistribution)
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high
