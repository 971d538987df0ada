"""`fit`: training one network from its start, continuing it, or fine-tuning it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from lightning_bio.config.resolving import list_changed_options, resolve_config
from lightning_bio.config.trainers import build_trainer, may_use_several_processes
from lightning_bio.errors import InputError
from lightning_bio.hardware import broadcast_from_rank_zero, connect_ranks
from lightning_bio.jobs.leakage import check_same_data
from lightning_bio.jobs.members import plan_member
from lightning_bio.jobs.reuse import ReusePolicy, format_mixed_versions_notice, get_slurm_tags
from lightning_bio.jobs.runner import Job, JobContext, JobResult, run_job
from lightning_bio.jobs.runs import end_run, record_config, resume_run, set_result_tags, start_run
from lightning_bio.jobs.scheduling import JobProgressBar
from lightning_bio.jobs.training import GroupSpec, TrainingResult, print_plan, train_group
from lightning_bio.jobs.versions import (
    JobVersion,
    compute_version,
    mark_mixed_versions,
    select_settings,
)
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, format_job_title
from lightning_bio.provenance import hash_code, hash_path, list_changed_keys
from lightning_bio.tracking.checkpoints import Checkpoint, read_checkpoint, serialize_checkpoint
from lightning_bio.tracking.results import (
    MEMBER_TAG,
    SELECTED_ON_TAG,
    SPANS_VERSIONS_TAG,
    RunResult,
)
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import (
    LAST_CHECKPOINT,
    Outcome,
    RunLog,
    compute_digest,
    is_test_metric,
)
from lightning_bio.train.supervised import METADATA_KEY

# From a fit's start until its result is reported, this tag has the digest of its command.
_COMMAND_TAG = "resume.command"


@contextmanager
def run_fit(
    config: Config, checkpoint_path: Path | None, checkpoint: Checkpoint, reuse: ReusePolicy
) -> Iterator[JobResult]:
    """Train on all ranks, and yield the result for the block to report.

    Args:
        checkpoint: The contents of `checkpoint_path`. They are cleared to free their memory,
            since training reads its own copy.
    """
    job = FitJob(config, checkpoint_path, checkpoint)
    checkpoint.clear()
    if job.join_ranks():
        with run_job(job, reuse) as result:
            yield result
    else:
        job.train_as_nonzero_rank()
        yield JobResult("fit", [])


class FitJob(Job):
    """Runs a fit. Repeating the command continues one whose result has not been reported."""

    def __init__(
        self, config: Config, checkpoint_path: Path | None, checkpoint: Checkpoint
    ) -> None:
        config = resolve_config(config)
        changes = (
            list_changed_options(checkpoint[METADATA_KEY]["config"], config) if checkpoint else []
        )
        if checkpoint_path and changes:
            config = {**config, "start_from": str(checkpoint_path.absolute())}
            checkpoint_path = None
            checkpoint.clear()
        super().__init__(config)
        self._user_config = config
        self._checkpoint_path = checkpoint_path
        self._checkpoint_metadata: dict[str, Any] = checkpoint.get(METADATA_KEY, {})
        # Every rank plans, since it must know the Trainer before it can learn its rank.
        self._member = plan_member(
            config,
            format_job_title(config),
            is_whole_job=True,
            is_resumed=bool(self._checkpoint_metadata),
            checkpoint=checkpoint or None,
        )
        if changes:
            print_notice(f"Fine-tuning in a new run, from its first epoch, since {changes[0]}.")
        if checkpoint:
            _check_can_continue(self._member.config, checkpoint)
        self._has_other_ranks = False
        self._start_lock = ExitStack()
        # The run whose final weights are trained further. It changes only if that succeeds.
        self._finished_run: Run | None = None

    def join_ranks(self) -> bool:
        """Start or join the other processes, if any, and return whether this is rank 0."""
        if not may_use_several_processes(self._member.config):
            return True
        trainer = build_trainer(self._member.config)
        connect_ranks(trainer)
        self._has_other_ranks = trainer.world_size > 1
        return trainer.is_global_zero

    def train_as_nonzero_rank(self) -> None:
        """Train with the config and checkpoint that rank 0 sends, since only it has the store."""
        config, checkpoint, test = broadcast_from_rank_zero(None)
        with tempfile.TemporaryDirectory() as directory:
            log = RunLog("", Path(directory))
            if checkpoint:
                log.write_file(LAST_CHECKPOINT, checkpoint)
            (result,) = train_group(
                GroupSpec([config], [self._member.data_sizes], test=test), [log]
            )
        if result.error:
            raise SystemExit(result.error)

    def plan_members(self, seed: int) -> None:
        self._seeded_config = {**self._member.config, "seed_everything": seed}

    def compute_version(self) -> JobVersion:
        return compute_version([self._seeded_config])

    def lock_and_find_run(self, context: JobContext) -> Run | None:
        """Return an interrupted run, locked until `context` exits, if there is one.

        Equal fits may run concurrently, so only finding or starting a run is exclusive.
        """
        context.exit_stack.enter_context(self._start_lock)
        self._start_lock.enter_context(context.store.get_lock("starting a fit"))
        checkpoint_digest = self._checkpoint_path and hash_path(self._checkpoint_path)
        devices = self._member.config["trainer"].get("devices")  # they share each batch
        settings = select_settings(self._user_config)
        self._command_digest = compute_digest([settings, devices, checkpoint_digest])
        origin = self._find_checkpoint_run(context)
        if origin and _try_lock(context, origin):
            if not origin.is_complete:
                return origin
            self._finished_run = origin
        unreported_runs = self._list_unreported_runs(context)
        return next((run for run in unreported_runs if _try_lock(context, run)), None)

    def open_run(self, context: JobContext, earlier_run: Run | None) -> Run:
        """Resume `earlier_run` or start a new run, and lock it until the job ends."""
        config = self._seeded_config
        tags = {_COMMAND_TAG: self._command_digest}
        if earlier_run:
            run = earlier_run
            print_notice(f"Resuming the interrupted run {run.id}.")
            resume_run(run, config, tags)
        else:
            tags |= {"seed": str(config["seed_everything"])}
            tags |= context.version.tags | get_slurm_tags()
            if origin_id := self._checkpoint_metadata.get("run_id"):
                tags["checkpoint_of"] = origin_id
            run = start_run(context.store, config, self._member.title, tags)
            context.exit_stack.enter_context(context.store.get_lock(run.id))
        context.version.save_to_run(run)
        self._start_lock.close()
        self._result_run = run
        context.exit_stack.enter_context(self._mark_reported_on_exit())
        return run

    def count_networks(self) -> int:
        return 1

    def train_members(
        self, context: JobContext, run: Run, progress: JobProgressBar
    ) -> list[RunResult]:
        """Train the single network in `run`, and end `run` or merge it into the finished run."""
        config = self._seeded_config
        finished_run = self._finished_run
        if self._checkpoint_metadata:
            _mark_code_changes(run, self._checkpoint_metadata, config)
        if finished_run and not run.has_file(LAST_CHECKPOINT):
            # So that a ModelCheckpoint keeps its best files.
            for name in set(finished_run.list_files("checkpoints")) - {LAST_CHECKPOINT}:
                run.write_file(name, finished_run.fetch_file(name).read_bytes())
        start_path = self._checkpoint_path
        if run.was_resumed and run.has_file(LAST_CHECKPOINT):
            start_path = run.fetch_file(LAST_CHECKPOINT)
        # Otherwise the run would show the test scores of weights that it no longer holds.
        test = any(map(is_test_metric, (finished_run or run).latest_metrics))
        if self._has_other_ranks:
            broadcast_from_rank_zero(
                (config, start_path.read_bytes() if start_path else None, test)
            )
        group = GroupSpec(
            [config], [self._member.data_sizes], test=test, start_from=start_path, with_charts=True
        )
        (result,) = train_group(group, [run], progress.set_in_progress, print_plan)
        context.version.verify_sources(run, result.sources)
        if finished_run and _can_extend(finished_run, run, result):
            _extend_run(finished_run, run, config, result)
            self._result_run = finished_run
        else:
            end_run(run, result)
        return [RunResult.from_run(self._result_run, config)]

    def build_result(self, run: Run, results: list[RunResult]) -> JobResult:
        return JobResult("fit", results)

    def _find_checkpoint_run(self, context: JobContext) -> Run | None:
        """Return the fit in `context.store` whose last checkpoint this one resumes from.

        A member of another job is never returned, since that job's results must not change.
        """
        run_id = self._checkpoint_metadata.get("run_id")
        if context.reuse.fresh or not (run_id and self._checkpoint_path):
            return None
        run = context.store.find_run(run_id)
        if run is None or MEMBER_TAG in run.tags:
            return None
        return run if run.has_identical_file(LAST_CHECKPOINT, self._checkpoint_path) else None

    def _list_unreported_runs(self, context: JobContext) -> list[Run]:
        """Return this command's runs that have the version in `context`, the latest first."""
        runs = reversed(context.store.list_runs_with_tag(_COMMAND_TAG, self._command_digest))
        changes = {
            run: context.version.list_changes(run) for run in runs if context.reuse.allows_run(run)
        }
        if changes and all(changes.values()):
            run, causes = next(iter(changes.items()))
            cause_list = ", ".join(causes[:3])
            print_notice(f"Training from scratch; since run {run.id}, these changed: {cause_list}.")
        return [run for run, causes in changes.items() if not causes]

    @contextmanager
    def _mark_reported_on_exit(self) -> Iterator[None]:
        yield
        run = self._result_run
        if run.is_complete and _COMMAND_TAG in run.tags:
            run.set_tags({_COMMAND_TAG: "reported"})
            run.flush()


def _try_lock(context: JobContext, run: Run) -> bool:
    """Lock `run` until the job ends, and return False if a live process has it."""
    try:
        context.exit_stack.enter_context(context.store.get_lock(run.id).acquire(blocking=False))
    except Timeout:
        return False
    return True


def _check_can_continue(config: Config, checkpoint: Checkpoint) -> None:
    """Raise `InputError` if `checkpoint` is past the limits of `config`, or has other data."""
    for option, counter in (("max_epochs", "epoch"), ("max_steps", "global_step")):
        limit = config["trainer"].get(option)
        if limit is not None and 0 <= limit < checkpoint[counter]:
            raise InputError(
                f"trainer.{option} is {limit}, but the checkpoint is already at"
                f" {checkpoint[counter]}"
            )
    check_same_data(config, checkpoint)


def _mark_code_changes(run: Run, metadata: dict[str, Any], config: Config) -> None:
    """Tag `run` if the checkpoint with `metadata` was written by other code."""
    if "code" in metadata:
        changes = list_changed_keys(metadata["code"], hash_code(config))
    else:
        changes = ["the release of lightning-bio"] if metadata["format"] == 1 else []
    if changes:
        mark_mixed_versions(run, changes, is_resumable=True)
    if SPANS_VERSIONS_TAG in run.tags:
        print_notice(format_mixed_versions_notice(run))


def _can_extend(finished_run: Run, run: Run, result: TrainingResult) -> bool:
    """Return whether `run` replaces the weights and all the scores of `finished_run`.

    Weights that were selected as the best are never replaced by weights that were not.
    """
    if finished_run.tags.get(SELECTED_ON_TAG) and not result.tags.get(SELECTED_ON_TAG):
        return False
    return (
        result.outcome is Outcome.FINISHED
        and run.has_file(LAST_CHECKPOINT)
        and finished_run.latest_metrics.keys() <= run.latest_metrics.keys()
    )


def _extend_run(finished_run: Run, run: Run, config: Config, result: TrainingResult) -> None:
    """Move the further training in `run` into `finished_run`, and delete `run`."""
    finished_run.log_history(run.history)
    record_config(finished_run, config)
    if SPANS_VERSIONS_TAG in run.tags:
        finished_run.set_tags({SPANS_VERSIONS_TAG: run.tags[SPANS_VERSIONS_TAG]})
    set_result_tags(finished_run, result)
    finished_run.flush()
    for path in run.directory.rglob("*"):
        name = path.relative_to(run.directory).as_posix()
        if path.is_file() and name != LAST_CHECKPOINT:
            finished_run.write_file(name, path.read_bytes())
    for name in finished_run.list_files("checkpoints"):
        if not run.has_file(name):  # a better one has replaced it
            (finished_run.directory / name).unlink(missing_ok=True)
    checkpoint = read_checkpoint(run.directory / LAST_CHECKPOINT)
    checkpoint[METADATA_KEY]["run_id"] = finished_run.id
    finished_run.write_file(LAST_CHECKPOINT, serialize_checkpoint(checkpoint), durable=True)
    finished_run.close(Outcome.FINISHED)
    run.delete()
