"""The `search` section of a config."""

from dataclasses import dataclass, field
from typing import Any

from lightning_bio.errors import InputError, check_range
from lightning_bio.metrics import Direction
from lightning_bio.tracking.run_log import is_test_metric

MAX_POPULATION = 10_000
MAX_TRIALS = 1_000_000


@dataclass
class Search:
    """Search `fit` options with an Optuna study, training a generation at a time.

    Args:
        space: For each option, `{low, high}` or a list of choices.
        population: The number of trials in a generation.
        generations: The total number of generations. A higher number extends an existing study.
        metric: The metric to optimize, which cannot be a test metric. By default val/accuracy;
            with class weights, val/balanced_accuracy; and for a numeric target, val/rmse.
        direction: Whether to minimize or maximize; required for a metric that is not built in.
        seeds: Score each trial by its mean over this many seeds of the initial weights.
        folds: Score each trial by its mean over this many folds of the training data.
        name: The study's name. By default it is derived from the settings.
        storage: The URL of Optuna's database.
    """

    space: dict[str, Any] = field(default_factory=dict)
    population: int = 20
    generations: int = 20
    metric: str = ""
    direction: Direction | None = None
    seeds: int | None = None
    folds: int | None = None
    name: str | None = None
    storage: str = "sqlite:///optuna.db"

    def __post_init__(self) -> None:
        check_range("search.population", self.population, 1, MAX_POPULATION)
        check_range("search.generations", self.generations, 1, MAX_TRIALS // self.population)
        check_range("search.seeds", 1 if self.seeds is None else self.seeds, 1)
        check_range("search.folds", 2 if self.folds is None else self.folds, 2)
        check_range(
            "the number of networks in a generation",
            self.population * self.replicate_count,
            1,
            MAX_POPULATION,
        )
        if is_test_metric(self.metric):
            raise InputError(f"search.metric={self.metric} is a test metric; use a val/ metric")

    @property
    def trial_count(self) -> int:
        return self.population * self.generations

    @property
    def replicate_count(self) -> int:
        """The number of networks in one trial: one for each seed and fold."""
        return (self.seeds or 1) * (self.folds or 1)

    @property
    def objective_metric(self) -> str:
        """The metric, in a trial's first run, that holds the trial's objective value."""
        return f"mean/{self.metric}" if self.replicate_count > 1 else self.metric
