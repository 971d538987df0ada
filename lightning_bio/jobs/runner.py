"""The life cycle that `fit`, `sweep`, `search` and `compare` share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from lightning_bio.analysis.reports import JobReport
from lightning_bio.config.resolving import add_seed
from lightning_bio.jobs.reuse import (
    JobQuery,
    ReusePolicy,
    choose_job_name,
    find_job,
    get_job_name,
    open_parent_run,
)
from lightning_bio.jobs.runs import close_on_error
from lightning_bio.jobs.scheduling import JobProgressBar
from lightning_bio.jobs.versions import JobVersion
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.plain_config import Config
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import Outcome
from lightning_bio.tracking.store import Store

if TYPE_CHECKING:  # it imports Optuna
    from lightning_bio.search.settings import Search


@dataclass(frozen=True)
class JobResult:
    """The result of one job.

    Attributes:
        results: One for each network, and none on a rank other than 0. A search has its
            winner first, then the other trials from best to worst, the pruned ones, the failed
            ones, and last the trials' further seeds and folds.
        parent: The run under which those of a sweep, search or comparison are nested.
        search: A search's options, with its metric and direction filled in.
    """

    command: str
    results: list[RunResult]
    parent: Run | None = None
    report: JobReport | None = None
    search: "Search | None" = None

    @property
    def has_failed(self) -> bool:
        """Whether no network finished, or one failed outside a search. Divergence is a result."""
        outcomes = {result.outcome for result in self.results}
        if Outcome.FAILED in outcomes and not self.search:
            return True
        return bool(outcomes) and Outcome.FINISHED not in outcomes


@dataclass(frozen=True)
class JobContext:
    """What `run_job` provides to a job.

    Attributes:
        exit_stack: Holds locks until the job's result has been reported.
    """

    store: Store
    version: JobVersion
    reuse: ReusePolicy
    exit_stack: ExitStack


class Job(ABC):
    """One command's part in `run_job`, which calls these methods in their order here.

    Attributes:
        config: The options that were given, with `seed_everything` a bool if it is to be drawn.
    """

    def __init__(self, config: Config) -> None:
        self.config = {"seed_everything": 0, **config}

    @abstractmethod
    def plan_members(self, seed: int) -> None:
        """Determine the members for `seed`, and raise `InputError` for any bad input."""

    @abstractmethod
    def compute_version(self) -> JobVersion:
        """Return the digests of the code and data that the planned members use."""

    @abstractmethod
    def lock_and_find_run(self, context: JobContext) -> Run | None:
        """Lock the job until `context` exits, and return its earlier run, if it has one."""

    @abstractmethod
    def open_run(self, context: JobContext, earlier_run: Run | None) -> Run:
        """Reopen `earlier_run`, or start the job's run."""

    @abstractmethod
    def count_networks(self) -> int:
        """Return the number of networks in the whole job, for its progress bar."""

    @abstractmethod
    def train_members(
        self, context: JobContext, run: Run, progress: JobProgressBar
    ) -> list[RunResult]:
        """Train the members that have no result yet, close `run`, and return all results."""

    @abstractmethod
    def build_result(self, run: Run, results: list[RunResult]) -> JobResult:
        """Return the job's result for `run` and its members' `results`, with any report."""


@contextmanager
def run_job(job: Job, reuse: ReusePolicy) -> Iterator[JobResult]:
    """Run `job`, continuing an earlier run of it, and yield its result for the block to report."""
    seed = add_seed(job.config)["seed_everything"]
    job.plan_members(seed)
    version = job.compute_version()
    with ExitStack() as exit_stack:
        context = JobContext(Store(), version, reuse, exit_stack)
        earlier_run = job.lock_and_find_run(context)
        stored_seed = int(earlier_run.tags.get("seed") or seed) if earlier_run else seed
        if stored_seed != seed:  # it was drawn
            job.plan_members(stored_seed)
        run = job.open_run(context, earlier_run)
        with (
            close_on_error(lambda: [run]),
            closing(JobProgressBar(run.title, job.count_networks(), job.config)) as progress,
        ):
            results = job.train_members(context, run, progress)
        yield job.build_result(run, results)


class ParentJob(Job):
    """A job whose networks' runs are nested under its own, and which is found by its settings.

    Attributes:
        kind: The command, and the name of its section in `config`.
    """

    kind: ClassVar[str]

    def __init__(self, config: Config, placement: Placement) -> None:
        super().__init__(config)
        self.placement = placement

    @staticmethod
    @abstractmethod
    def select_settings(config: Config) -> Config:
        """Return the settings in a given or stored `config` that identify the job."""

    def lock_and_find_run(self, context: JobContext) -> Run | None:
        query = self.build_query(context)
        context.exit_stack.enter_context(context.store.get_lock(query.compute_digest()))
        return find_job(context.store, query, context.reuse)

    def build_query(self, context: JobContext) -> JobQuery:
        return JobQuery(self.kind, self.config, self.select_settings, context.version)

    def open_named_run(
        self,
        context: JobContext,
        earlier_run: Run | None,
        *,
        description: str,
        config: Config,
        member_configs: Sequence[Config],
        params: Config | None = None,
    ) -> Run:
        """Open the job's run under the name that was given, or else a number and `description`."""
        if earlier_run:
            name = get_job_name(earlier_run)
        else:
            name = choose_job_name(context.store, self.kind, config[self.kind]["name"], description)
        return open_parent_run(
            context.store,
            self.build_query(context),
            earlier_run,
            name=name,
            title=name,
            config=config,
            member_configs=member_configs,
            tags={},
            params=params or {},
        )


def close_parent_run(parent: Run, results: Sequence[RunResult]) -> None:
    """End `parent` as failed if any of `results` has failed."""
    has_failure = any(result.outcome is Outcome.FAILED for result in results)
    parent.close(Outcome.FAILED if has_failure else Outcome.FINISHED)
