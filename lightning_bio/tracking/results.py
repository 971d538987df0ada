"""The result of one run, and the names of the tags and metrics that jobs store in it."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from lightning_bio.metrics import get_direction
from lightning_bio.plain_config import Config, flatten_config, load_stored_config
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import CONFIG_FILE, PRUNED_METRIC, History, Outcome, RunLog

JOB_TAG = "job"
"""The name of the parent run."""
SETTING_TAG = "setting"
"""The run's point of a grid, followed by the job's name in parentheses."""
SAME_AS_TAG = "same_as"
"""For a trial that was not trained, the id of the run that has its settings."""
SAMPLES_TAG_PREFIX = "samples."
"""Followed by a stage: the count and the digest of that stage's samples."""
IMPROVING_TAG = "still_improving"
SELECTED_ON_TAG = "selected_on"
"""The metric that selected the final weights."""
POSITIVE_CLASS_TAG = "positive_class"
CLASS_WEIGHTS_TAG = "class_weights"
MEMBER_TAG = "resume.member"
"""The key by which a later command finds the run within its job."""
GROUP_TAG = "resume.group"
"""The key of the group in which the run trains, and its index in that group."""
VERSION_TAG = "resume.version"
LAST_USED_TAG = "resume.used"
ORIGINAL_TITLE_TAG = "resume.title"
SPANS_VERSIONS_TAG = "spans_versions"
"""What changed between the commands that trained the run."""

_MAX_LISTED_FAILURES = 5
_DEFAULT_BEST_METRICS = ("val/accuracy", "val/loss", "train/loss")


class HistoryReader(Protocol):
    """A source of metric values by step, such as a `Store`."""

    def read_history(self, run_id: str, name: str, /) -> dict[int, float]: ...


@dataclass(frozen=True)
class RunResult:
    """A run's config, final metrics and outcome.

    Attributes:
        is_local: Whether `directory` holds the run's files, and not temporary copies of some.
    """

    run_id: str
    title: str
    config: Config
    metrics: dict[str, float]
    outcome: Outcome
    directory: Path
    error: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    is_local: bool = True

    @classmethod
    def from_run(cls, run: Run, config: Config | None = None) -> Self:
        """Create the result of `run`. Its stored config is read only if `config` is None."""
        return cls(
            run_id=run.id,
            title=run.title,
            config=config
            or load_stored_config(run.fetch_file(CONFIG_FILE).read_text(encoding="utf-8")),
            metrics=run.latest_metrics,
            outcome=run.outcome,
            directory=run.directory,
            error=run.tags.get("error", ""),
            tags=run.tags,
            is_local=run.is_local,
        )

    @property
    def setting(self) -> str:
        """The run's point of a sweep's grid."""
        return self.tags.get(SETTING_TAG, "").removesuffix(f"({self.tags.get(JOB_TAG)})").strip()

    @property
    def params(self) -> dict[str, Any]:
        """The config by option name, with secrets masked."""
        return flatten_config(redact_secrets(self.config))

    @property
    def is_pruned(self) -> bool:
        """Whether a search stopped this trial early."""
        return self.outcome is Outcome.PRUNED or PRUNED_METRIC in self.metrics

    def drop_repeated_best(self, values: dict[int, float]) -> dict[int, float]:
        """Return `values` without the last one, if it repeats that of the restored best epoch."""
        if not self.tags.get(SELECTED_ON_TAG) or "best/epoch" not in self.metrics:
            return values
        best_epoch = int(self.metrics["best/epoch"])
        last_epoch = max(values, default=0)
        if (
            best_epoch in values
            and best_epoch < last_epoch
            and math.isclose(values[last_epoch], values[best_epoch], rel_tol=1e-5)
        ):
            return {epoch: value for epoch, value in values.items() if epoch < last_epoch}
        return values

    def read_epoch_curves(self, store: HistoryReader, names: Iterable[str]) -> History:
        """Return the values of the metrics `names` by epoch, with the last value of each epoch.

        Our models log by epoch. A user's `self.log` may log by training step, and Lightning then
        logs the metric `epoch` at the same step. A metric with any other index is left out.
        """
        epoch_by_step = store.read_history(self.run_id, "epoch")
        # `log_best_epoch` uses the epoch count as its step.
        epoch_count = max(
            store.read_history(self.run_id, "best/epoch"),
            default=max(epoch_by_step.values(), default=math.inf) + 1,
        )
        curves: History = {}
        for name in names:
            values = store.read_history(self.run_id, name)
            last_index = max(values, default=0)
            is_by_step = values.keys() <= epoch_by_step.keys() and (
                last_index > epoch_count or last_index == max(epoch_by_step, default=0)
            )
            if is_by_step:
                values = {int(epoch_by_step[step]): values[step] for step in sorted(values)}
            elif last_index > epoch_count:
                continue
            # The final weights may be validated once more after the last epoch.
            curve = {epoch: value for epoch, value in values.items() if epoch < epoch_count}
            if curve:
                curves[name] = curve
        return curves


def get_last_use_time(parent: Run) -> int:
    """Return when a command last used the job `parent`, in milliseconds since the epoch."""
    return int(parent.tags.get(LAST_USED_TAG, parent.start_time))


def format_failures(results: Sequence[RunResult]) -> Iterator[str]:
    """Yield a line for each of the first few `results` that neither finished nor were pruned."""
    failures = [
        result for result in results if result.outcome not in (Outcome.FINISHED, Outcome.PRUNED)
    ]
    for result in failures[:_MAX_LISTED_FAILURES]:
        line = f"{result.title} {result.outcome}"
        if result.error:
            line += f": {result.error} (see {_locate_traceback(result)})"
        yield line
    if len(failures) > _MAX_LISTED_FAILURES:
        unlisted_count = len(failures) - _MAX_LISTED_FAILURES
        yield f"… and {unlisted_count} more; the tag `outcome` marks them in MLflow"


def log_best_epoch(
    run_log: RunLog,
    step: int,
    monitor: tuple[str, str] | None = None,
    final_only_metrics: Collection[str] = (),
) -> None:
    """Log `best/epoch` and that epoch's scores, since MLflow compares runs by their last values.

    Args:
        step: The epoch count. If the best weights were restored, their scores are at this step.
        monitor: The metric that selected the final weights and its mode, "min" or "max", if any.
        final_only_metrics: Metrics that are not computed at every epoch, and get no best value.
    """
    candidates = [(name, get_direction(name)[:3]) for name in _DEFAULT_BEST_METRICS]
    if monitor:
        candidates.insert(0, monitor)
    available = [(name, mode) for name, mode in candidates if _get_finite_values(run_log, name)]
    if not available:
        return
    metric, mode = available[0]
    scores = _get_finite_values(run_log, metric)
    is_restored = monitor is not None and len(scores) > 1 and max(scores) == step
    select = min if mode == "min" else max
    # An epoch logs only its last validation, and the restored weights may be from an earlier one.
    scored_step = select(scores, key=scores.__getitem__)
    if is_restored:
        del scores[step]
    best_step = select(scores, key=scores.__getitem__)
    if monitor and metric.startswith("train/"):  # nothing is validated after restoring
        is_restored = best_step != max(scores)
    stage_prefix = metric.partition("/")[0] + "/"
    # A user's model logs by training step, and Lightning adds the metric `epoch`.
    best_epoch = int(run_log.history.get("epoch", {}).get(best_step, best_step))
    # A validation after training is logged at `step`, and scores the last epoch's weights.
    best_metrics: dict[str, float] = {"best/epoch": min(best_epoch, max(step - 1, 0))}
    for name, values in run_log.history.items():
        if best_step not in values:
            continue
        if name.startswith(stage_prefix) and (name == metric or name not in final_only_metrics):
            best_metrics[f"best/{name}"] = values.get(scored_step, values[best_step])
        if is_restored and name.startswith("train/"):  # all last values describe the final weights
            best_metrics[name] = values[best_step]
    run_log.log_metrics(best_metrics, step)


def _get_finite_values(run_log: RunLog, name: str) -> dict[int, float]:
    values = run_log.history.get(name, {})
    return {step: value for step, value in values.items() if math.isfinite(value)}


def _locate_traceback(result: RunResult) -> str:
    path = result.directory / "error.txt"
    if not path.exists():
        return f"error.txt in run {result.run_id}"
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
