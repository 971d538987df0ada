"""`sweep`: a grid of settings times seeds and folds."""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any

from lightning_bio.analysis.reports import report_job
from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError, check_range
from lightning_bio.jobs.evaluation import check_testable
from lightning_bio.jobs.members import (
    MAX_NETWORKS,
    Member,
    Replicate,
    compute_member_key,
    format_overrides,
    plan_member,
)
from lightning_bio.jobs.reuse import print_reuse_notice
from lightning_bio.jobs.runner import JobContext, JobResult, ParentJob, close_parent_run
from lightning_bio.jobs.runs import ChildRuns
from lightning_bio.jobs.scheduling import JobProgressBar, Scheduler
from lightning_bio.jobs.versions import JobVersion, compute_version, select_settings
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.plain_config import Config, Overrides, get_class_name, list_varied_options
from lightning_bio.tracking.results import SETTING_TAG, SPANS_VERSIONS_TAG, RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import CONFIG_FILE

Grid = dict[str, list[Any]]

_DATA_SEED_OPTIONS = {"data.seed", "data.init_args.seed"}
_MAX_CLASSES_IN_NAME = 3


@dataclass
class Sweep:
    """Train every combination of some settings, with several seeds.

    Args:
        grid: The values of each `fit` option to vary; or a list of such grids, to train them all.
        seeds: How many seeds, counting up from seed_everything; or a list of seeds.
        folds: Cross-validate: train each network once for each of this many folds of the data.
        name: The name of the MLflow run under which the networks' runs are nested.
        test: Also score every network on the test data.
        vary_data: Whether each seed has its own split and order of batches. By default it has, and
            data.seed counts up with the seeds; with true, data.seed is the seed itself.
    """

    grid: Grid | list[Grid] = field(default_factory=dict)
    seeds: int | list[int] = 1
    folds: int | None = None
    name: str | None = None
    test: bool = False
    vary_data: bool | None = None


class SweepJob(ParentJob):
    """Runs a sweep. Repeating the command trains only what is missing, such as more seeds."""

    kind = "sweep"

    def __init__(self, config: Config, placement: Placement) -> None:
        self._sweep = Sweep(**config["sweep"])
        super().__init__({**config, "sweep": asdict(self._sweep)}, placement)

    @staticmethod
    def select_settings(config: Config) -> Config:
        section = {**asdict(Sweep(**config["sweep"])), "seeds": None}
        return select_settings({**resolve_config(config), "sweep": section})

    def plan_members(self, seed: int) -> None:
        config = {**self.config, "seed_everything": seed}
        self._members = plan_sweep(config, self._sweep)
        self._resolved_config = {**resolve_config(config), "sweep": config["sweep"]}
        if self._sweep.test:
            check_testable(self._members[0].config)

    def compute_version(self) -> JobVersion:
        return compute_version([member.config for member in self._members], self._sweep.test)

    def open_run(self, context: JobContext, earlier_run: Run | None) -> Run:
        """Open the sweep's parent run, named after its classes, or reuse `earlier_run`."""
        configs = [member.config for member in self._members]
        return self.open_named_run(
            context,
            earlier_run,
            description=_describe_classes(configs),
            config=self._resolved_config,
            member_configs=configs,
        )

    def count_networks(self) -> int:
        return len(self._members)

    def train_members(
        self, context: JobContext, run: Run, progress: JobProgressBar
    ) -> list[RunResult]:
        """Train the members that `run` lacks, close `run`, and return every member's result."""
        child_runs = ChildRuns(context.store, run, list_varied_options(self.config))
        stored_keys = child_runs.map_current_to_stored_keys()
        members = [
            replace(member, key=stored_keys.get(member.key, member.key)) for member in self._members
        ]
        for member in members:
            child_runs.drop_run_without_checkpoint(member.key, member.config)
        print_reuse_notice(sum(map(child_runs.is_trained, members)), len(members), run)
        test = self._sweep.test
        Scheduler(child_runs, self.placement, context.version, progress, test).train_members(
            members
        )
        results = [child_runs.pop_result(member.key, member.config) for member in members]
        close_parent_run(run, results)
        self._child_runs = child_runs
        return results

    def build_result(self, run: Run, results: list[RunResult]) -> JobResult:
        """Report `results`, and the children of `run` whose seeds this command did not name."""
        other_runs = [] if SPANS_VERSIONS_TAG in run.tags else list(self._child_runs.runs.values())
        other_results = [
            RunResult.from_run(child) for child in other_runs if child.has_file(CONFIG_FILE)
        ]
        curves = self._child_runs.histories
        report = report_job(run, [*other_results, *results], self._resolved_config, curves)
        return JobResult(self.kind, results, run, report)


def plan_sweep(config: Config, sweep: Sweep) -> list[Member]:
    """Return the distinct members of `sweep` over `config`, whose seed is fixed."""
    grids = sweep.grid if isinstance(sweep.grid, list) else [sweep.grid]
    first_seed = config["seed_everything"]
    if isinstance(sweep.seeds, list):
        seeds: list[int] | range = sweep.seeds
    else:
        seeds = range(first_seed, first_seed + sweep.seeds)
    _check_sweep(sweep, grids, len(seeds))
    folds: list[int | None] = list(range(sweep.folds)) if sweep.folds else [None]
    networks = [
        (seed, fold, dict(zip(grid, values, strict=True)))
        for grid in grids
        for fold, values, seed in product(folds, product(*grid.values()), seeds)
    ]
    if sweep.vary_data is not False:  # so that each seed's data are prepared once
        networks.sort(key=lambda network: network[0])
    members: dict[str, Member] = {}
    for seed, fold, point in networks:
        if "seed_everything" in point:
            seed = resolve_config(config, point)["seed_everything"]
        replicate = _build_replicate(sweep, point, seed, first_seed, fold)
        member_config = replicate.resolve(config, point)
        key = compute_member_key(member_config)
        if key in members:
            continue
        setting = format_overrides(
            {option: value for option, value in point.items() if option != "seed_everything"}
        )
        title = f"{setting} seed={seed}".strip()
        if fold is not None:
            title += f" fold={fold}"
        tags = {SETTING_TAG: setting, "place": str(len(members))}
        members[key] = plan_member(member_config, title, tags, key)
    return list(members.values())


def _check_sweep(sweep: Sweep, grids: list[Grid], seed_count: int) -> None:
    """Raise InputError for an empty option in `grids`, conflicting seeds or an invalid count."""
    check_range("sweep.seeds", seed_count, 1, MAX_NETWORKS)
    for option, values in (item for grid in grids for item in grid.items()):
        if not values:
            raise InputError(f"sweep.grid has no values for {option}")
        if option == "seed_everything" and sweep.seeds != 1:
            raise InputError("give seeds in sweep.seeds or in sweep.grid, not in both")
        if option in ("seed_everything", "data.seed") and sweep.vary_data:
            raise InputError(f"with sweep.vary_data, give seeds in sweep.seeds and not as {option}")
    if sweep.folds is not None:
        check_range("sweep.folds", sweep.folds, 2, MAX_NETWORKS)
    point_count = sum(math.prod(map(len, grid.values())) for grid in grids)
    network_count = point_count * seed_count * (sweep.folds or 1)
    check_range("the number of networks in a sweep", network_count, 1, MAX_NETWORKS)


def _build_replicate(
    sweep: Sweep, point: Overrides, seed: int, first_seed: int, fold: int | None
) -> Replicate:
    """Return the replicate of `point` for `seed` and `fold`, following `sweep.vary_data`."""
    data_options = {}
    if sweep.folds and fold is not None:
        data_options = {"folds": sweep.folds, "fold": fold}
    if sweep.vary_data:
        return Replicate(seed, {**data_options, "seed": seed})
    if sweep.vary_data is False or _DATA_SEED_OPTIONS & point.keys():
        return Replicate(seed, data_options)
    # The first seed keeps the config's data, and so trains what `fit` would.
    return Replicate(seed, data_options, data_seed_offset=seed - first_seed)


def _describe_classes(configs: list[Config]) -> str:
    """Name the model and data classes in `configs`, as in "MLP, DENN on Digits"."""
    parts = []
    for section in ("model", "data"):
        names = list(dict.fromkeys(get_class_name(config, section) for config in configs))
        if len(names) > _MAX_CLASSES_IN_NAME:
            names[_MAX_CLASSES_IN_NAME:] = ["…"]
        parts.append(", ".join(names))
    return " on ".join(filter(None, parts))
