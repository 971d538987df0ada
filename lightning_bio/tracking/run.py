"""One MLflow run: buffered writes, names within MLflow's limits, and files on a server."""

import filecmp
import json
import math
import posixpath
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlparse
from urllib.request import url2pathname

from lightning_bio.errors import StorageError
from lightning_bio.files import PARTIAL_FILE_PATTERN, open_atomically
from lightning_bio.tracking.backends import (
    DESCRIPTION_TAG,
    MAX_NAME_LENGTH,
    MAX_PARAM_LENGTH,
    RUN_NAME_TAG,
    ClientBackend,
    MetricValue,
    RunRecord,
    convert_store_errors,
    get_timestamp,
)
from lightning_bio.tracking.run_log import PRUNED_METRIC, History, Outcome, RunLog, compute_digest

if TYPE_CHECKING:
    from lightning_bio.tracking.run_log import FileContent

UI_QUERY = "workflowType=machine_learning"
"""Without this query parameter, the MLflow UI opens its pages for traces, which show no runs."""

# Numeric parameters are repeated as metrics with this prefix, since parameters sort as text.
_SETTING_PREFIX = "setting/"
# A pruned trial's metrics are stored with this prefix, so that the UI's charts and group means do
# not mix its scores after a few epochs with the final scores of other trials.
_PRUNED_PREFIX = "pruned/"
_MAX_SORTABLE_LIST_LENGTH = 8  # enough for a value per layer, but not per neuron
# A write costs as much as several training steps, so values are buffered for this long.
_FLUSH_INTERVAL_SECONDS = 30
# A store that hangs gets at most this fraction of the wall time.
_MAX_BLOCKED_FRACTION = 0.1
_WINNER_SUFFIX = " (winner)"
_PRUNED_SUFFIX = " (pruned)"
_DESCRIPTION_SEPARATOR = "\n\n---\n"
_MAX_DESCRIPTION_LENGTH = 4000
_STATUSES = {
    Outcome.FINISHED: "FINISHED",
    Outcome.PRUNED: "KILLED",
    Outcome.INTERRUPTED: "KILLED",
    Outcome.DIVERGED: "FAILED",
    Outcome.FAILED: "FAILED",
}
# The id of the staging directory that last trained the run. Files in any other one are stale.
_STAGED_IN_TAG = "resume.staged_in"
_STAGING_DIRECTORY = Path("mlruns", "staging")


class Run(RunLog):
    """Buffers what is logged, and stores each value once, however often training is resumed.

    If the store fails, training continues, and the values remain in memory and in the checkpoint.

    Attributes:
        title: The run's name, without the suffix that marks a winner or a pruned trial.
        ui_link: The run's page, as a link within the MLflow UI.
        start_time: Milliseconds since the epoch.
    """

    def __init__(self, backend: ClientBackend, record: RunRecord) -> None:
        self._backend = backend
        self.title = record.name.removesuffix(_WINNER_SUFFIX).removesuffix(_PRUNED_SUFFIX)
        self.ui_link = f"#/experiments/{record.experiment_id}/runs/{record.id}?{UI_QUERY}"
        self.tags = dict(record.tags)
        self.start_time = record.start_time
        self.is_open = record.status == "RUNNING"
        self.was_resumed = False
        self._stored_params = dict(record.params)
        self._stored_metrics = dict(record.metrics)
        self._stored_history: History = {}
        self._pending_metrics: dict[tuple[str, int], MetricValue] = {}
        self._pending_params: dict[str, str] = {}
        self._pending_tags: dict[str, str] = {}
        self._last_timestamp = 0
        self._last_flush_time = time.monotonic()
        self._remote: _RemoteFiles | None = None
        directory = parse_local_path(record.artifact_uri)
        if directory is None:
            staging_id = None if self.is_complete else self.tags.get(_STAGED_IN_TAG, "")
            self._remote = _RemoteFiles(backend, record.id, staging_id)
            directory = self._remote.directory
        super().__init__(record.id, directory)

    @property
    def outcome(self) -> Outcome:
        if self.is_open:
            return Outcome.RUNNING
        return Outcome(self.tags.get("outcome", Outcome.INTERRUPTED))

    @property
    def is_complete(self) -> bool:
        """Whether training the run again would only repeat its result."""
        return self.outcome in (Outcome.FINISHED, Outcome.PRUNED, Outcome.DIVERGED)

    @property
    def is_local(self) -> bool:
        """Whether the run's files are stored in `directory`, and not on a server."""
        return self._remote is None

    @property
    def params(self) -> dict[str, str]:
        """The stored parameters, each with the value from the latest resumption."""
        versions = []
        for key, text in self._stored_params.items():
            if match := re.fullmatch(r"resumed\.(\d+)\.(.*)", key):
                versions.append((int(match[1]), match[2], text))
            else:
                versions.append((0, key, text))
        versions.sort(key=lambda version: version[0])
        return {name: text for _, name, text in versions}

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The latest value of each metric, whether stored or logged by this process."""
        logged = super().latest_metrics
        logged_keys = set(map(sanitize_name, logged))
        stored = dict(self._stored_metrics)
        if self.outcome is Outcome.PRUNED:
            for key in self._stored_metrics:
                if key.startswith(_PRUNED_PREFIX):
                    stored[key.removeprefix(_PRUNED_PREFIX)] = stored.pop(key)
        stored = {
            key: value
            for key, value in stored.items()
            if key not in logged_keys and not key.startswith(_SETTING_PREFIX)
        }
        return stored | logged

    def log_history(self, history: History) -> None:
        """Queue the values of `history` that are new or changed, and flush if due."""
        # Of several values at one step, MLflow shows the one with the latest timestamp.
        timestamp = max(get_timestamp(), self._last_timestamp + 1)
        for name, values in history.items():
            key = sanitize_name(name)
            logged = self.history.setdefault(name, {})
            for step, number in values.items():
                value = float(number)
                if step not in logged or not _is_same_value(logged[step], value):
                    self._pending_metrics[key, step] = MetricValue(key, value, timestamp, step)
                logged[step] = value
        self._flush_if_due()

    def log_params(self, params: Mapping[str, object], sortable: bool = False) -> None:
        """Log `params` and, if `sortable`, repeat the numeric ones as metrics.

        MLflow never changes a parameter, so a new value is stored as `resumed.<count>.<name>`.
        """
        for name, value in params.items():
            key = sanitize_name(name)
            text = format_param(value)
            resume_count = 0
            while self._stored_params.get(key, text) != text:
                resume_count += 1
                key = sanitize_name(f"resumed.{resume_count}.{name}")
            self._pending_params[key] = text
        if sortable:
            for name, number in _iterate_numbers(params):
                key = sanitize_name(_SETTING_PREFIX + name)
                if self._stored_metrics.get(key) != number:
                    self._pending_metrics[key, 0] = MetricValue(key, number, get_timestamp(), 0)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self.tags.update(tags)
        self._pending_tags.update(tags)

    def set_title(self, title: str) -> None:
        self.title = title
        self.set_tags({RUN_NAME_TAG: title})

    def set_description(self, paragraphs: Sequence[str], links: str) -> None:
        """Set the Markdown description, and keep what the user wrote below its separator."""
        description = self.tags.get(DESCRIPTION_TAG, "")
        user_text = description.split(_DESCRIPTION_SEPARATOR, maxsplit=1)[-1]
        text = "\n\n".join([links, *paragraphs])[:_MAX_DESCRIPTION_LENGTH]
        self.set_tags({DESCRIPTION_TAG: text + _DESCRIPTION_SEPARATOR + user_text})

    def mark_winner(self, is_winner: bool) -> None:
        """Add or remove the mark in the run's name, the one column that the UI always shows."""
        self.set_tags({RUN_NAME_TAG: self.title + _WINNER_SUFFIX if is_winner else self.title})
        self.flush()

    def read_history(self, name: str) -> dict[int, float]:
        """Return the stored values of the metric `name` by step."""
        key = sanitize_name(name)
        if self.tags.get("outcome") == Outcome.PRUNED and name != PRUNED_METRIC:
            key = sanitize_name(_PRUNED_PREFIX + key)
        return self._backend.read_history(self.id, key)

    def write_file(self, name: str, content: "FileContent", durable: bool = False) -> None:
        super().write_file(name, content, durable)
        if self._remote:
            self._remote.written_paths.add(self.directory / name)

    def upload_file(self, name: str) -> None:
        """Send the file `name` to the server, if there is one, without waiting for `close`."""
        if self._remote:
            self._remote.upload(self.directory / name)

    def fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, after downloading it if necessary."""
        return self._remote.fetch(name) if self._remote else self.directory / name

    def has_file(self, name: str) -> bool:
        return self._remote.has_file(name) if self._remote else (self.directory / name).exists()

    def format_file_link(self, name: str) -> str:
        """Return the link to the file `name` within the MLflow UI."""
        return self.ui_link.replace("?", f"/artifacts/{quote(name)}?")

    def has_identical_file(self, name: str, path: Path) -> bool:
        """Return whether the run's file `name` has the same contents as `path`."""
        stored_path = self.fetch_file(name)
        return stored_path.exists() and filecmp.cmp(stored_path, path, shallow=False)

    def list_files(self, subdirectory: str) -> list[str]:
        """Return the relative paths of the files in `subdirectory` of a closed run."""
        if self._remote:
            return self._remote.list_uploaded(subdirectory)
        paths = (self.directory / subdirectory).glob("*")
        return [f"{subdirectory}/{path.name}" for path in paths if path.is_file()]

    def stage_files(self) -> None:
        """Make this command the one that trains the run, so that its files survive a kill."""
        if self._remote:
            self.set_tags({_STAGED_IN_TAG: self._remote.stage()})
            self.directory = self._remote.directory
            self.flush()

    def reopen(self) -> None:
        """Set the run's status to RUNNING, to resume its training."""
        self.stage_files()
        self._backend.set_status(self.id, "RUNNING")
        self.is_open = True
        self.was_resumed = True
        self.set_tags({"outcome": Outcome.RUNNING.value})
        if "error" in self.tags:
            self.set_tags({"error": ""})

    def flush(self) -> None:
        """Store the buffered values, except for metrics from `first_unsaved_step` onwards.

        A resumed run repeats those steps, perhaps with other options and other results.
        """
        deferred = {}
        new_metrics = []
        for index, metric in self._pending_metrics.items():
            if metric.step >= self.first_unsaved_step:
                deferred[index] = metric
            elif not self._is_stored(metric):
                new_metrics.append(metric)
        if new_metrics or self._pending_params or self._pending_tags:
            self._backend.log(self.id, new_metrics, self._pending_params, self._pending_tags)
        for metric in new_metrics:
            self._last_timestamp = max(self._last_timestamp, metric.timestamp)
            if metric.key in self._stored_history:
                self._stored_history[metric.key][metric.step] = metric.value
        self._stored_params |= self._pending_params
        self._pending_metrics = deferred
        self._pending_params = {}
        self._pending_tags = {}
        self._last_flush_time = time.monotonic()

    def close(self, outcome: Outcome | None = None, scratch: str | None = None) -> None:
        """Store all remaining values and files, and then end the run with `outcome`, if given.

        Files and directories that match the glob pattern `scratch` are not uploaded, and are
        deleted once the status is stored.
        """
        if outcome:
            self.set_tags({"outcome": outcome.value})
        if outcome is Outcome.PRUNED:
            self.set_tags({RUN_NAME_TAG: self.title + _PRUNED_SUFFIX})
            self._prefix_pruned_metrics()
        if outcome is not Outcome.INTERRUPTED:
            self.first_unsaved_step = math.inf
        if outcome:
            for path in self.directory.rglob(PARTIAL_FILE_PATTERN):
                path.unlink()
        scratch_paths = set(self.directory.glob(scratch)) if scratch else set()
        with self._backend.batch_writes():  # each commit waits for the disk
            self.flush()
            if self._remote:
                self._remote.upload_all(excluded_paths=scratch_paths)
            if outcome:
                self._backend.set_status(self.id, _STATUSES[outcome])
        if outcome:
            self.is_open = False
        for path in sorted(scratch_paths, reverse=True):  # a directory's entries come first
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if self._remote and outcome is not Outcome.INTERRUPTED:
            self._remote.unstage()
            self.directory = self._remote.directory

    def delete(self) -> None:
        """Delete the run and its local files."""
        self._backend.set_status(self.id, "FINISHED")
        self._backend.delete_run(self.id)
        self.is_open = False
        shutil.rmtree(self.directory, ignore_errors=True)

    def _prefix_pruned_metrics(self) -> None:
        """Buffer all logged metrics under `_PRUNED_PREFIX`, in place of their own names."""
        timestamp = max(get_timestamp(), self._last_timestamp + 1)
        for name, values in self.history.items():
            if name == PRUNED_METRIC or not values:
                continue
            key = sanitize_name(name)
            pruned_key = sanitize_name(_PRUNED_PREFIX + key)
            is_partly_stored = key in self._stored_metrics
            for step, value in values.items():
                if self._pending_metrics.pop((key, step), None) is None:
                    is_partly_stored = True
                metric = MetricValue(pruned_key, value, timestamp, step)
                self._pending_metrics[pruned_key, step] = metric
            if is_partly_stored:  # MLflow cannot delete values, but its charts omit a final NaN
                end_step = max(values) + 1
                metric = MetricValue(key, math.nan, timestamp, end_step)
                self._pending_metrics[key, end_step] = metric

    def _flush_if_due(self) -> None:
        """Flush if the interval has passed, and back off after a StorageError."""
        start_time = time.monotonic()
        is_due = start_time - self._last_flush_time > _FLUSH_INTERVAL_SECONDS
        if not is_due or start_time < self._backend.next_flush_time:
            return
        try:
            self.flush()
        except StorageError:  # the values stay in the buffer
            end_time = time.monotonic()
            blocked_seconds = max(end_time - start_time - 1, 0)
            delay = _FLUSH_INTERVAL_SECONDS + blocked_seconds / _MAX_BLOCKED_FRACTION
            self._backend.next_flush_time = end_time + delay

    def _is_stored(self, metric: MetricValue) -> bool:
        """Return whether an earlier command has stored `metric`."""
        if metric.key not in self._stored_metrics or metric.key.startswith(_SETTING_PREFIX):
            return False
        if metric.key not in self._stored_history:
            self._stored_history[metric.key] = self._backend.read_history(self.id, metric.key)
        values = self._stored_history[metric.key]
        return metric.step in values and _is_same_value(values[metric.step], metric.value)


class _RemoteFiles:
    """The local copies of the files of a run whose artifacts are on a server.

    The command that trains the run writes to a staging directory, which survives a kill. Any other
    command writes to a temporary directory, and uploads only `written_paths`.

    Args:
        staging_id: The run's tag `_STAGED_IN_TAG`; empty if it has none, and None if the run is
            complete.
    """

    def __init__(self, backend: ClientBackend, run_id: str, staging_id: str | None) -> None:
        self._backend = backend
        self._run_id = run_id
        self._staging_directory = _STAGING_DIRECTORY.absolute() / run_id
        self._is_staging_current = staging_id in ("", _read_staging_id())
        self.written_paths: set[Path] = set()
        self.directory = _make_temporary_path()

    def stage(self) -> str:
        """Switch to the staging directory, and return its id."""
        if not self._is_staging_current:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
        if not _read_staging_id():
            # The id is random, since directories on two machines can have the same path.
            with open_atomically(_STAGING_DIRECTORY / "id") as file:
                file.write(uuid.uuid4().hex.encode())
        self.directory = self._staging_directory
        self._is_staging_current = True
        return _read_staging_id()

    def unstage(self) -> None:
        """Delete the staging directory, after its files have been uploaded."""
        if self.directory == self._staging_directory:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            self.directory = _make_temporary_path()
            self._is_staging_current = False

    def has_file(self, name: str) -> bool:
        return self._find_local_copy(name) is not None or self._is_uploaded(name)

    def fetch(self, name: str) -> Path:
        """Return the local path of the file `name`, downloading it if necessary."""
        if path := self._find_local_copy(name):
            return path
        if self._is_uploaded(name):
            with convert_store_errors(), tempfile.TemporaryDirectory() as directory:
                download = self._backend.client.download_artifacts(self._run_id, name, directory)
                with open_atomically(self.directory / name) as file:
                    file.write(Path(download).read_bytes())
        return self.directory / name

    @convert_store_errors()
    def upload(self, path: Path) -> None:
        subdirectory = posixpath.dirname(path.relative_to(self.directory).as_posix())
        self._backend.client.log_artifact(self._run_id, str(path), subdirectory or None)

    def upload_all(self, excluded_paths: Set[Path]) -> None:
        paths = self.written_paths
        if self.directory == self._staging_directory:
            paths = set(self.directory.rglob("*"))
        for path in sorted(paths):
            if path.is_file() and excluded_paths.isdisjoint([path, *path.parents]):
                self.upload(path)
        self.written_paths.clear()

    @convert_store_errors()
    def list_uploaded(self, subdirectory: str) -> list[str]:
        entries = self._backend.client.list_artifacts(self._run_id, subdirectory or None)
        return [entry.path for entry in entries if not entry.is_dir]

    def _is_uploaded(self, name: str) -> bool:
        return name in self.list_uploaded(posixpath.dirname(name))

    def _find_local_copy(self, name: str) -> Path | None:
        paths = [self.directory / name]
        if self._is_staging_current:
            paths.append(self._staging_directory / name)
        return next((path for path in paths if path.exists()), None)


def parse_local_path(artifact_uri: str) -> Path | None:
    """Return the path in `artifact_uri` as MLflow reads it, or None if the URI is remote."""
    parts = urlparse(artifact_uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    if len(parts.scheme) <= 1:  # no scheme, or a Windows drive
        return Path(url2pathname(artifact_uri.replace("?", "%3F").replace("#", "%23")))
    return None


@lru_cache(maxsize=4096)
def sanitize_name(name: str) -> str:
    """Return `name` if MLflow accepts it, or else a valid name that ends in a digest of `name`."""
    valid_name = re.sub(r"[^\w/. -]", "_", name)
    if posixpath.normpath(valid_name) != valid_name or valid_name.startswith(("/", ".")):
        valid_name = re.sub(r"[/.]", "_", valid_name)
    if valid_name == name and len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = f"-{compute_digest(name)[:8]}"
    return valid_name[: MAX_NAME_LENGTH - len(suffix)] + suffix


def format_param(value: object) -> str:
    """Return `value` as a parameter's text, or a reference to the config if it is too long."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_PARAM_LENGTH:
        return f"in config.yaml ({compute_digest(text)})"
    return text


def escape_markdown(text: str) -> str:
    """Replace the characters of `text` that could be markup by character references."""
    return re.sub(r"[^\w\s,.;%=/'-]|[_\n]", lambda match: f"&#{ord(match[0])};", text)


def _iterate_numbers(params: Mapping[str, object]) -> Iterator[tuple[str, float]]:
    for name, value in params.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield name, float(value)
        elif isinstance(value, list) and len(value) <= _MAX_SORTABLE_LIST_LENGTH:
            items = {f"{name}.{index}": item for index, item in enumerate(value)}
            yield from _iterate_numbers(items)


def _is_same_value(stored_value: float, value: float) -> bool:
    if math.isnan(stored_value):
        return math.isnan(value)
    # MLflow stores an infinity as the largest finite number.
    return stored_value == value or (math.isinf(value) and stored_value * 2 == value)


def _read_staging_id() -> str:
    path = _STAGING_DIRECTORY / "id"
    return path.read_text() if path.exists() else ""


def _make_temporary_path() -> Path:
    return Path(_get_temporary_directory().name, uuid.uuid4().hex)


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lightning-bio-", ignore_cleanup_errors=True)
