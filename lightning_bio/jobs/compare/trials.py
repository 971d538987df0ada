"""Storing a network's trials on one split as one run: that of the trial with the lowest loss.

While they train, the trials keep their files under `trials/<index>/` of that run. Once all have
ended, the selected trial's files and curves become the run's own, and `trials.csv` lists them all.
"""

import csv
import io
import json
import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

from lightning_bio.jobs.compare.candidates import TrialOverrides
from lightning_bio.jobs.members import Member
from lightning_bio.jobs.runs import (
    ERROR_FILE,
    GROUP_CHECKPOINT_PATTERN,
    ChildRuns,
    end_run,
    record_config,
)
from lightning_bio.jobs.training import TrainingResult
from lightning_bio.outputs import escape_csv_formula
from lightning_bio.plain_config import Config, dump_config
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import GROUP_TAG
from lightning_bio.tracking.run import Run, format_param
from lightning_bio.tracking.run_log import (
    CONFIG_FILE,
    LAST_CHECKPOINT,
    History,
    Outcome,
    RunLog,
    compute_digest,
    is_test_metric,
)
from lightning_bio.tracking.store import Store

SELECTION_METRIC = "val/loss"
TRIAL_TAG = "compare.trial"
"""The index of the selected trial."""

_TRIAL_TABLE_FILE = "trials.csv"
_TRIALS_DIRECTORY = "trials"
_RECORD_FILE = "result.json"


@dataclass(frozen=True)
class TrialSelection:
    """The trials of one network on one split, which share a run.

    Attributes:
        key: The run's member key.
        members: One for each trial. Their keys are `key`, a slash and the trial's index.
        config_keys: For each trial, the digest of its config.
    """

    key: str
    title: str
    tags: dict[str, str]
    trials: Sequence[TrialOverrides]
    members: Sequence[Member]
    config_keys: Sequence[str]

    @classmethod
    def from_members(
        cls,
        members: Sequence[Member],
        trials: Sequence[TrialOverrides],
        title: str,
        tags: dict[str, str],
    ) -> Self:
        """Create the selection among `members`, whose keys are the digests of their configs."""
        config_keys = [member.key for member in members]
        key = compute_digest(config_keys)
        members = [replace(member, key=f"{key}/{index}") for index, member in enumerate(members)]
        return cls(key, title, tags, trials, members, config_keys)


@dataclass(frozen=True)
class _TrialRecord:
    """The result of a trial that has ended, which is kept until its selection's run ends."""

    outcome: Outcome
    error: str
    tags: dict[str, str]
    is_rejected: bool
    loss: float
    """The final value of `SELECTION_METRIC`; infinite if that is missing or not finite."""
    history: History
    file_names: list[str]

    @classmethod
    def from_result(cls, result: TrainingResult, log: RunLog) -> Self:
        """Return the record of a trial's `result`, with the history and file names of `log`."""
        tags = {**result.tags, "plan": str(result.plan) if result.plan else ""}
        loss = result.validation_loss
        if loss is None or not math.isfinite(loss):
            loss = math.inf
        file_names = [
            path.relative_to(log.directory).as_posix()
            for path in log.directory.rglob("*")
            if path.is_file() and not path.match(GROUP_CHECKPOINT_PATTERN)
        ]
        return cls(
            result.outcome, result.error, tags, result.is_rejected, loss, log.history, file_names
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        fields["outcome"] = Outcome(fields["outcome"])
        fields["history"] = {
            name: {int(step): value for step, value in values.items()}
            for name, values in fields["history"].items()
        }
        return cls(**fields)


class TrialRuns(ChildRuns):
    """The runs of a comparison, one for each of `selections`.

    Attributes:
        selected_configs: By key, the configs of the runs that this command has ended.
    """

    def __init__(self, store: Store, parent: Run, selections: Iterable[TrialSelection]) -> None:
        super().__init__(store, parent)
        self._selections = {selection.key: selection for selection in selections}
        self._records: dict[str, _TrialRecord] = {}
        self._logs: dict[str, RunLog] = {}
        self._opened_keys: set[str] = set()
        self.selected_configs: dict[str, Config] = {}
        stored_keys = self.map_current_to_stored_keys()
        for selection in self._selections.values():
            if selection.key not in self.runs:
                self._adopt_stored_run(selection, stored_keys)
            run = self.runs.get(selection.key)
            # A run without test metrics never had a checkpoint.
            if run and any(map(is_test_metric, run.latest_metrics)):
                self.drop_run_without_checkpoint(selection.key, selection.members[0].config)
            self._read_records(selection)

    def is_trained(self, member: Member) -> bool:
        return self.has_complete_run(_get_selection_key(member)) or member.key in self._records

    def get_group_position(self, member: Member) -> str | None:
        run = self.runs.get(_get_selection_key(member))
        return run.tags.get(f"{GROUP_TAG}.{_get_trial_index(member)}") if run else None

    def get_runs(self, members: Sequence[Member]) -> list[Run]:
        keys = dict.fromkeys(_get_selection_key(member) for member in members)
        return [self.runs[key] for key in keys if key in self.runs]

    def open_logs(
        self, members: Sequence[Member], group_key: str, checkpoint_name: str
    ) -> Sequence[RunLog]:
        """Return a log for each of `members`, in a trial directory of its selection's run."""
        with self.store.batch_writes():
            for index, member in enumerate(members):
                run = self._open_selection(self._selections[_get_selection_key(member)])
                run.set_tags({f"{GROUP_TAG}.{_get_trial_index(member)}": f"{group_key} {index}"})
                directory = run.directory / _get_trial_directory(member)
                directory.mkdir(parents=True, exist_ok=True)
                self._logs[member.key] = RunLog(run.id, directory)
            runs = self.get_runs(members)
            for run in runs:
                run.flush()
        if runs[0].was_resumed:
            runs[0].fetch_file(f"{_get_trial_directory(members[0])}/{checkpoint_name}")
        return [self._logs[member.key] for member in members]

    def get_selection_keys(self, members: Sequence[Member]) -> list[str]:
        """Return the key of the selection of each of `members`, or "" if it has only one trial.

        A single trial is tested whatever its loss.
        """
        keys = map(_get_selection_key, members)
        return [key if len(self._selections[key].trials) > 1 else "" for key in keys]

    def get_best_losses(self, members: Sequence[Member]) -> dict[str, float]:
        """Return the lowest loss so far in each selection of `members`, by key.

        Only earlier trials count, so that a tie is decided by index and not by timing.
        """
        losses = {}
        for key in {_get_selection_key(member) for member in members}:
            first_index = min(
                _get_trial_index(member) for member in members if _get_selection_key(member) == key
            )
            earlier_members = self._selections[key].members[:first_index]
            records = filter(None, (self._records.get(member.key) for member in earlier_members))
            finished = (record for record in records if record.outcome is Outcome.FINISHED)
            loss = min((record.loss for record in finished), default=math.inf)
            if loss < math.inf:
                losses[key] = loss
        return losses

    def close_logs(self, members: Sequence[Member], results: Sequence[TrainingResult]) -> None:
        """Record the `results` of `members`, and store their selections in their runs."""
        for member, result in zip(members, results, strict=True):
            log = self._logs.pop(member.key)
            if not self.is_trained(member):
                self._records[member.key] = _TrialRecord.from_result(result, log)
        first_key, *other_keys = dict.fromkeys(_get_selection_key(member) for member in members)
        # The first run holds the group's checkpoint, which is needed until all others are stored.
        for keys in (other_keys, [first_key]):
            with self.store.batch_writes():
                for key in keys:
                    self._store_selection(self._selections[key])
            for key in keys:
                if self.has_complete_run(key):
                    shutil.rmtree(self.runs[key].directory / _TRIALS_DIRECTORY, ignore_errors=True)

    def end_decided_selections(self) -> None:
        """End the runs whose last trial an earlier command recorded just before it was killed."""
        for selection in self._selections.values():
            if all(member.key in self._records for member in selection.members):
                run = self._open_selection(selection)
                self._store_selection(selection)
                shutil.rmtree(run.directory / _TRIALS_DIRECTORY, ignore_errors=True)

    def _adopt_stored_run(self, selection: TrialSelection, stored_keys: Mapping[str, str]) -> None:
        """Find the run of `selection` by its config, in a job that another release began.

        Such a job may have a run for every trial.
        """
        keys = (stored_keys.get(key, "") for key in selection.config_keys)
        runs = [self.runs[key] for key in keys if self.has_complete_run(key)]
        if len(runs) == len(selection.trials) or any(TRIAL_TAG in run.tags for run in runs):
            self.runs[selection.key] = min(runs, key=_get_final_loss)

    def _read_records(self, selection: TrialSelection) -> None:
        """Load the records that an earlier command stored for the trials of `selection`."""
        run = self.runs.get(selection.key)
        if run is None or run.is_complete:
            return
        for member in selection.members:
            path = run.fetch_file(f"{_get_trial_directory(member)}/{_RECORD_FILE}")
            if path.exists():
                self._records[member.key] = _TrialRecord.from_json(path.read_text(encoding="utf-8"))

    def _write_records(self, run: Run, members: Sequence[Member]) -> None:
        """Store the records of `members` in `run`, except failed ones, which will be retrained."""
        for member in members:
            record = self._records[member.key]
            if record.outcome is not Outcome.FAILED:
                path = f"{_get_trial_directory(member)}/{_RECORD_FILE}"
                run.write_file(path, json.dumps(asdict(record)))

    def _open_selection(self, selection: TrialSelection) -> Run:
        """Return the run of `selection`, after starting or reopening it if necessary."""
        key = selection.key
        if key not in self.runs:
            self.start_run(key, selection.members[0].config, selection.title, selection.tags)
        elif key not in self._opened_keys and not self.runs[key].is_complete:
            self.runs[key].reopen()
        self._opened_keys.add(key)
        return self.runs[key]

    def _store_selection(self, selection: TrialSelection) -> None:
        """End the run of `selection` if all its trials have ended, or else save those that have."""
        run = self.runs[selection.key]
        if run.is_complete:
            return
        members = [member for member in selection.members if member.key in self._records]
        failed = [
            member for member in members if self._records[member.key].outcome is Outcome.FAILED
        ]
        has_pending_trials = len(members) < len(selection.members)
        if failed or has_pending_trials:
            self._write_records(run, members)
        if has_pending_trials:
            return
        records = [self._records[member.key] for member in members]
        if failed:
            index = _get_trial_index(failed[0])
            # No parameters, since MLflow could not replace them by those of the selected trial.
            run.write_file(CONFIG_FILE, dump_config(members[index].config))
            file_names = [ERROR_FILE]
        else:
            index = _select_trial(records)
            record_config(run, members[index].config)
            run.set_tags({TRIAL_TAG: str(index)})
            run.log_history(records[index].history)
            file_names = records[index].file_names
        self.selected_configs[selection.key] = members[index].config
        for name in file_names:
            _copy_file(run, f"{_get_trial_directory(members[index])}/{name}", name)
        outcomes = [record.outcome for record in records]
        metrics = [_get_validation_metrics(record.history) for record in records]
        write_trial_table(run, selection.trials, outcomes, metrics, None if failed else index)
        record = records[index]
        result = TrainingResult(record.outcome, record.error, tags=record.tags)
        end_run(run, result, GROUP_CHECKPOINT_PATTERN if failed else f"{_TRIALS_DIRECTORY}/**/*")
        for member in members:
            del self._records[member.key]


def write_trial_table(
    run: Run,
    trials: Sequence[TrialOverrides],
    outcomes: Sequence[Outcome],
    validation_metrics: Sequence[Mapping[str, float]],
    selected_index: int | None,
) -> None:
    """Write `trials.csv` to `run`, with a row for each of `trials`, if there are several."""
    if len(trials) < 2:
        return
    rows = [
        {
            "trial": index,
            "selected": index == selected_index,
            "outcome": outcomes[index].value,
            **{name: _format_setting(value) for name, value in redact_secrets(trial).items()},
            **validation_metrics[index],
        }
        for index, trial in enumerate(trials)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    run.write_file(_TRIAL_TABLE_FILE, text.getvalue())


def _format_setting(value: object) -> object:
    return value if isinstance(value, int | float) else escape_csv_formula(format_param(value))


def _select_trial(records: Sequence[_TrialRecord]) -> int:
    """Return the index of the best of `records`: the first finished one with the lowest loss."""
    ranks = [
        (record.is_rejected, record.outcome is not Outcome.FINISHED, record.loss)
        for record in records
    ]
    return ranks.index(min(ranks))


def _get_final_loss(run: Run) -> float:
    loss = run.latest_metrics.get(SELECTION_METRIC, math.inf)
    return loss if run.outcome is Outcome.FINISHED and math.isfinite(loss) else math.inf


def _get_validation_metrics(history: History) -> dict[str, float]:
    """Return the last value in `history` of each validation metric, and the best epoch."""
    return {
        name: values[max(values)]
        for name, values in sorted(history.items())
        if name.startswith("val/") or name == "best/epoch"
    }


def _get_selection_key(member: Member) -> str:
    return member.key.partition("/")[0]


def _get_trial_index(member: Member) -> int:
    return int(member.key.rpartition("/")[2])


def _get_trial_directory(member: Member) -> str:
    return f"{_TRIALS_DIRECTORY}/{_get_trial_index(member)}"


def _copy_file(run: Run, source_name: str, target_name: str) -> None:
    """Copy a file within `run`. The source stays, in case this process dies before the run ends."""
    content = run.fetch_file(source_name).read_bytes()
    run.write_file(target_name, content, durable=target_name == LAST_CHECKPOINT)
