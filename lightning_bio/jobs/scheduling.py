"""Training a job's members in groups, in this process or on workers."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from lightning_bio.errors import InputError, StorageError
from lightning_bio.jobs.members import Member, group_members
from lightning_bio.jobs.runs import ChildRuns, close_on_error
from lightning_bio.jobs.training import (
    GroupSpec,
    TrainingResult,
    print_plan,
    record_failure,
    train_group,
)
from lightning_bio.jobs.versions import JobVersion
from lightning_bio.jobs.workers.placement import Placement, use_one_thread
from lightning_bio.jobs.workers.pools import (
    Assignment,
    ForkedWorker,
    WorkerPool,
    WorkerResult,
    dispatch_assignments,
)
from lightning_bio.jobs.workers.user_code import UserCode, UserCodeError, is_fork_safe
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config
from lightning_bio.tracking.run_log import RunLog, compute_digest
from lightning_bio.train.grouping import GroupAssignment, split_groups_across_cores

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}"
_ONE_STEP_OPTIONS = {
    "limit_train_batches": 1,
    "limit_val_batches": 1,
    "val_check_interval": None,
    "max_steps": 1,
    "min_epochs": None,
}


class JobProgressBar:
    """A whole job's progress in networks, shown only on a terminal.

    A network in training counts as the fraction of its steps that is done.
    """

    def __init__(self, label: str, network_count: int, config: Config) -> None:
        is_enabled = config.get("trainer", {}).get("enable_progress_bar") is not False
        self._bar = tqdm(
            desc=label,
            total=network_count,
            bar_format=_BAR_FORMAT,
            disable=None if is_enabled else True,
            leave=False,
            smoothing=0,
            miniters=0,
            dynamic_ncols=True,
        )
        self._completed_count = 0

    def add_completed(self, network_count: int) -> None:
        """Count `network_count` more networks as done."""
        self._completed_count += network_count
        self.set_in_progress(0)

    def set_in_progress(self, in_progress_count: float) -> None:
        """Show the completed networks plus `in_progress_count`, which may be fractional."""
        self._bar.update(self._completed_count + in_progress_count - self._bar.n)

    def set_postfix(self, text: str) -> None:
        """Show `text` after the bar."""
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()


def format_duration(seconds: float) -> str:
    """Format an estimate of `seconds` as a phrase, such as "about 3 hours"."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"about {seconds / unit_seconds:.0f} {unit}"
    return "under 2 minutes"


@dataclass(frozen=True)
class _Schedule:
    """The groups of some members, and which of them train on workers.

    Attributes:
        worker_keys: The keys of the members whose groups go to `workers`.
        trains_during_startup: Whether this process trains those too, until a worker has started.
    """

    groupings: Sequence[GroupAssignment]
    workers: WorkerPool | None = None
    worker_keys: Set[str] = frozenset()
    user_code: UserCode | None = None
    trains_during_startup: bool = False


@dataclass(frozen=True)
class _OpenGroup:
    """A group whose logs are open."""

    members: Sequence[Member]
    group: GroupSpec
    logs: Sequence[RunLog]


@dataclass(frozen=True)
class Scheduler:
    """Trains members into `child_runs`, continuing wherever an earlier command stopped.

    Attributes:
        test: Whether to score the members on the test data too.
        pruner_spec: A search's pruner, whose code runs wherever a group trains.
    """

    child_runs: ChildRuns
    placement: Placement
    version: JobVersion
    progress: JobProgressBar
    test: bool = False
    pruner_spec: Config | None = None

    def train_members(
        self, members: Sequence[Member], idle_tasks: Iterable[Callable[[], None]] = ()
    ) -> None:
        """Train those of `members` that have no result. One that fails does not stop the rest.

        Args:
            idle_tasks: Work for this process while a worker is idle. Some may be left undone.
        """
        if all(map(self.child_runs.is_trained, members)):
            self.progress.add_completed(len(members))
            return
        schedule = self._build_schedule(members)
        reasons = {
            members[grouping.members[0]].key: grouping.reason
            for grouping in schedule.groupings
            if len(grouping.members) == 1
        }
        groups = self._list_untrained_groups(members, schedule.groupings)
        self.progress.add_completed(len(members) - sum(map(len, groups)))
        with close_on_error(lambda: self.child_runs.get_runs(members)):
            worker_groups = []
            for group in groups:
                if group[0].key in schedule.worker_keys:
                    worker_groups.append(group)
                else:
                    self._train_in_process(self._open_group(group, reasons))
            if worker_groups:
                open_groups = (self._open_group(group, reasons) for group in worker_groups)
                self._train_on_workers(open_groups, schedule, idle_tasks)

    def check_machine(self, member: Member) -> None:
        """Raise `StorageError` if `member`, which has trained before, cannot take one step now."""
        config = {**member.config, "trainer": member.config["trainer"] | _ONE_STEP_OPTIONS}
        group = GroupSpec([config], [member.data_sizes])
        with tempfile.TemporaryDirectory() as directory:
            log = RunLog("check", Path(directory))
            if workers := self.placement.workers:
                user_code = UserCode.capture(member.config, verify=False)
                assignment = Assignment(group, [(log.id, log.directory)], Path.cwd(), user_code)
                ((_, reply),) = dispatch_assignments(workers, iter([(None, assignment)]))
                error = reply[0].result.error if isinstance(reply, list) else repr(reply)
            else:
                error = train_group(group, [log])[0].error
        if error:
            raise StorageError("the machine", f"a network that trained before now raises {error}")

    def _build_schedule(self, members: Sequence[Member]) -> _Schedule:
        """Group `members` and assign them to this process or to workers.

        This depends on all members and never on timing, since thread counts affect rounding.
        """
        groupings = group_members(members)
        specs = [self.pruner_spec, *(member.config for member in members)]
        if workers := self.placement.workers:
            try:
                user_code = UserCode.capture(specs, verify=False)
            except UserCodeError as error:
                raise InputError(f"{error}; move it to a module, or set workers=1") from error
            return _Schedule(groupings, workers, {member.key for member in members}, user_code)
        can_fork = is_fork_safe(specs)
        # Splitting a population multiplies its Python overhead, which is a gain only if all parts
        # start immediately.
        part_count = self.placement.core_count if can_fork else 1
        split_groupings = split_groups_across_cores(
            groupings, [member.grouping_info for member in members], part_count
        )
        single_core_groups = [
            [members[index] for index in grouping.members]
            for grouping in split_groupings
            if grouping.is_single_core
        ]
        core_workers = self.placement.get_core_workers(single_core_groups, can_fork)
        if not core_workers:
            return _Schedule(groupings)
        keys = {member.key for group in single_core_groups for member in group}
        if core_workers.start_worker is ForkedWorker:
            return _Schedule(split_groupings, core_workers, keys)
        try:
            user_code = UserCode.capture(specs, verify=True)
        except UserCodeError as error:
            print_notice(f"Training in this process, since {error}.")
            return _Schedule(groupings)
        return _Schedule(split_groupings, core_workers, keys, user_code, trains_during_startup=True)

    def _list_untrained_groups(
        self, members: Sequence[Member], groupings: Sequence[GroupAssignment]
    ) -> list[list[Member]]:
        """Return the groups of `members` that still need training.

        An interrupted group keeps its members, whatever `groupings` say, so that its results equal
        those of an uninterrupted job.
        """
        is_trained = self.child_runs.is_trained
        stored_groups: dict[str, dict[int, Member]] = {}
        for member in members:
            if position := self.child_runs.get_group_position(member):
                group_key, index = position.split()
                stored_groups.setdefault(group_key, {})[int(index)] = member
        groups = []
        for group_key, members_by_index in stored_groups.items():
            group = [members_by_index[index] for index in sorted(members_by_index)]
            if _compute_group_key(group) == group_key:
                groups.append(group)
        grouped_keys = {member.key for group in groups for member in group}
        for grouping in groupings:
            planned = (members[index] for index in grouping.members)
            ungrouped = (member for member in planned if member.key not in grouped_keys)
            groups.append([member for member in ungrouped if not is_trained(member)])
        return [group for group in groups if not all(map(is_trained, group))]

    def _open_group(self, members: Sequence[Member], reasons: dict[str, str]) -> _OpenGroup:
        """Return `members` as one group to train, with a log opened for each."""
        group = GroupSpec(
            configs=[member.config for member in members],
            data_sizes=[member.data_sizes for member in members],
            key=_compute_group_key(members),
            test=self.test,
            reason=reasons.get(members[0].key, ""),
            pruners=[member.pruner for member in members if member.pruner],
            selection_keys=self.child_runs.get_selection_keys(members),
            best_losses=self.child_runs.get_best_losses(members),
        )
        logs = self.child_runs.open_logs(members, group.key, group.checkpoint_name)
        return _OpenGroup(members, group, logs)

    def _train_in_process(self, open_group: _OpenGroup) -> None:
        results = train_group(
            open_group.group, open_group.logs, self.progress.set_in_progress, print_plan
        )
        self._close_group(open_group, results)

    def _train_on_workers(
        self,
        open_groups: Iterator[_OpenGroup],
        schedule: _Schedule,
        idle_tasks: Iterable[Callable[[], None]],
    ) -> None:
        """Dispatch `open_groups` to the workers, and train here any that gets no reply."""

        def build_assignment(open_group: _OpenGroup) -> Assignment:
            directories = [(log.id, log.directory) for log in open_group.logs]
            return Assignment(open_group.group, directories, Path.cwd(), schedule.user_code)

        assert schedule.workers
        assignments = ((open_group, build_assignment(open_group)) for open_group in open_groups)
        for open_group, reply in dispatch_assignments(
            schedule.workers,
            assignments,
            self.progress.set_in_progress,
            schedule.trains_during_startup,
            idle_tasks,
        ):
            if reply is None:
                with use_one_thread():
                    self._train_in_process(open_group)
            else:
                self._close_group(open_group, _receive_results(open_group.logs, reply))

    def _close_group(self, open_group: _OpenGroup, results: Sequence[TrainingResult]) -> None:
        self.version.verify_sources(self.child_runs.parent, results[0].sources)
        for result in results:
            print_plan(result.plan)  # a worker does not print it
        self.child_runs.close_logs(open_group.members, results)
        self.progress.add_completed(len(results))


def _receive_results(
    logs: Sequence[RunLog], reply: list[WorkerResult] | BaseException
) -> list[TrainingResult]:
    """Write a worker's `reply` to `logs`, and return the members' results."""
    if isinstance(reply, BaseException):
        return [record_failure(log, reply) for log in logs]
    for log, worker_result in zip(logs, reply, strict=True):
        log.log_history(worker_result.history)
        for name, content in worker_result.files.items():
            log.write_file(name, content)
    return [worker_result.result for worker_result in reply]


def _compute_group_key(members: Sequence[Member]) -> str:
    return compute_digest([member.key for member in members])
