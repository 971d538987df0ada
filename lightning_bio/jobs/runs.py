"""Starting, resuming and ending the runs of a job's networks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import StorageError
from lightning_bio.jobs.members import Member, compute_member_key
from lightning_bio.jobs.reuse import get_job_name
from lightning_bio.jobs.training import TrainingResult, record_failure
from lightning_bio.plain_config import Config, dump_config, flatten_config, get_class_name
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import (
    GROUP_TAG,
    JOB_TAG,
    MEMBER_TAG,
    SETTING_TAG,
    SPANS_VERSIONS_TAG,
    RunResult,
)
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import CONFIG_FILE, LAST_CHECKPOINT, History, Outcome, RunLog
from lightning_bio.tracking.store import Store

ERROR_FILE = "error.txt"
GROUP_CHECKPOINT_PATTERN = "checkpoints/group-*.ckpt"
# A report reads the curves of any further runs from the store.
_MAX_HISTORIES_IN_MEMORY = 500


class ChildRuns:
    """The runs that are nested under `parent`, one for each member.

    Args:
        varied_options: The options by which the runs can be sorted in MLflow.

    Attributes:
        runs: By member key, the runs of earlier commands and those that are now training.
        histories: By run id, the curves of runs that this command trained.
    """

    def __init__(self, store: Store, parent: Run, varied_options: Sequence[str] = ()) -> None:
        self.store = store
        self.parent = parent
        self.varied_options = varied_options
        # A member that was trained again has several runs, of which the last counts.
        children = store.list_children(parent)
        self.runs = {run.tags[MEMBER_TAG]: run for run in children if MEMBER_TAG in run.tags}
        self.histories: dict[str, History] = {}

    def has_complete_run(self, key: str) -> bool:
        return key in self.runs and self.runs[key].is_complete

    def is_trained(self, member: Member) -> bool:
        return self.has_complete_run(member.key)

    def drop_run_without_checkpoint(self, key: str, config: Config) -> None:
        """Remove the complete run of `key` if its checkpoint was deleted, so that it retrains."""
        has_checkpointing = config["trainer"].get("enable_checkpointing") is not False
        if (
            has_checkpointing
            and self.has_complete_run(key)
            and not self.runs[key].has_file(LAST_CHECKPOINT)
        ):
            del self.runs[key]

    def map_current_to_stored_keys(self) -> dict[str, str]:
        """Return the stored member keys by those that this release computes from their configs."""
        if SPANS_VERSIONS_TAG not in self.parent.tags:
            return {}
        stored_keys = {}
        for key, run in self.runs.items():
            config = RunResult.from_run(run).config if run.has_file(CONFIG_FILE) else {}
            if "trainer" in config:  # an estimator's has none
                stored_keys[compute_member_key(resolve_config(config))] = key
        return stored_keys

    def get_group_position(self, member: Member) -> str | None:
        """Return "<group key> <index in the group>" if an earlier command started `member`."""
        run = self.runs.get(member.key)
        return run.tags.get(GROUP_TAG) if run else None

    def get_runs(self, members: Sequence[Member]) -> list[Run]:
        return [self.runs[member.key] for member in members if member.key in self.runs]

    def open_logs(
        self, members: Sequence[Member], group_key: str, checkpoint_name: str
    ) -> Sequence[RunLog]:
        """Return a log for each of a group's `members`, the first with the group's checkpoint."""
        with self.store.batch_writes():
            runs = [
                self.open_run(member, {GROUP_TAG: f"{group_key} {index}"})
                for index, member in enumerate(members)
            ]
        if runs[0].was_resumed:
            runs[0].fetch_file(checkpoint_name)
        return runs

    def get_selection_keys(self, members: Sequence[Member]) -> list[str]:
        """Return `GroupSpec.selection_keys` for `members`. Only a comparison has any."""
        return []

    def get_best_losses(self, members: Sequence[Member]) -> dict[str, float]:
        """Return `GroupSpec.best_losses` for `members`. Only a comparison has any."""
        return {}

    def close_logs(self, members: Sequence[Member], results: Sequence[TrainingResult]) -> None:
        """Store the `results` of a group's `members`."""
        first, *others = zip(members, results, strict=True)
        # The first run holds the group's checkpoint, which is needed until all others have ended.
        for batch in (others, [first]):
            with self.store.batch_writes():
                for member, result in batch:
                    if not self.is_trained(member):
                        end_run(self.runs[member.key], result)

    def open_run(self, member: Member, tags: Mapping[str, str]) -> Run:
        """Start or resume the run of `member` with `tags`, unless it is complete."""
        run = self.runs.get(member.key)
        if run and run.is_complete:
            return run
        if run:
            resume_run(run, member.config, tags)
        else:
            run = self.start_run(member.key, member.config, member.title, {**member.tags, **tags})
            record_config(run, member.config)
        if self.varied_options:
            params = flatten_config(redact_secrets(member.config))
            varied = {name: params[name] for name in self.varied_options if name in params}
            run.log_params(varied, sortable=True)
        return run

    def start_run(self, key: str, config: Config, title: str, tags: Mapping[str, str]) -> Run:
        """Start the run of the member `key`, without recording `config` yet."""
        job_name = get_job_name(self.parent)
        tags = {**_get_class_tags(config), **tags, MEMBER_TAG: key, JOB_TAG: job_name}
        if SETTING_TAG in tags:  # so that grouping by it never merges the runs of two jobs
            tags[SETTING_TAG] = f"{tags[SETTING_TAG]} ({job_name})".strip()
        self.runs[key] = self.store.start_run(
            redact_secrets(title), redact_secrets(tags), self.parent
        )
        return self.runs[key]

    def pop_result(self, key: str, config: Config | None = None) -> RunResult:
        """Return the result of the member `key`, and release its run's memory."""
        run = self.runs.pop(key)
        if run.history and not run.was_resumed and len(self.histories) < _MAX_HISTORIES_IN_MEMORY:
            self.histories[run.id] = run.history
        return RunResult.from_run(run, config)


def start_run(store: Store, config: Config, title: str, tags: Mapping[str, str]) -> Run:
    """Start a run that has no parent, and record `config` in it."""
    run = store.start_run(
        redact_secrets(title), redact_secrets({**_get_class_tags(config), **tags})
    )
    record_config(run, config)
    return run


def resume_run(run: Run, config: Config, tags: Mapping[str, str]) -> None:
    run.reopen()
    run.set_tags(tags)
    record_config(run, config)
    run.flush()


def record_config(run: Run, config: Config) -> None:
    run.log_params(flatten_config(redact_secrets(config)))
    run.write_file(CONFIG_FILE, dump_config(config))


def set_result_tags(run: Run, result: TrainingResult) -> None:
    """Set the tags of `result`. An empty one only clears what an earlier result set."""
    run.set_tags({name: text for name, text in result.tags.items() if text or name in run.tags})


def end_run(
    run: Run, result: TrainingResult, temporary_pattern: str = GROUP_CHECKPOINT_PATTERN
) -> None:
    """Store `result` and close `run`, deleting the files that match `temporary_pattern`."""
    if result.plan:
        run.set_tags({"plan": str(result.plan)})
    set_result_tags(run, result)
    if result.error:
        run.set_tags({"error": result.error})
    else:
        (run.directory / ERROR_FILE).unlink(missing_ok=True)
    is_pruned = result.pruned_after_epoch is not None and result.outcome is Outcome.FINISHED
    run.close(Outcome.PRUNED if is_pruned else result.outcome, temporary_pattern)


@contextmanager
def close_on_error(get_runs: Callable[[], Sequence[Run]]) -> Iterator[None]:
    """If the block raises, close the open runs that `get_runs` returns, if the store responds."""
    try:
        yield
    except BaseException as error:
        is_failure = isinstance(error, Exception) and not isinstance(error, StorageError | OSError)
        with suppress(StorageError, OSError):
            for run in get_runs():
                if run.is_open and is_failure:
                    end_run(run, record_failure(run, error))
                elif run.is_open:
                    run.close(Outcome.INTERRUPTED)
        raise


def _get_class_tags(config: Config) -> dict[str, str]:
    return {section: get_class_name(config, section) for section in ("model", "data")}
