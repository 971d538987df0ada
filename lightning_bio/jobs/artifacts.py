"""What a run stores besides its metrics: charts, the scores of trivial predictions, and tags."""

import csv
import io
import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor

from lightning_bio import charts
from lightning_bio.data import SupervisedData
from lightning_bio.data.base import compute_evidence
from lightning_bio.data.fingerprints import SampleRecord, get_fingerprints
from lightning_bio.data.forecasting import Forecasting
from lightning_bio.metrics import EVIDENCE_TAG, Evidence
from lightning_bio.models import Supervised
from lightning_bio.models.branched import Branched
from lightning_bio.outputs import escape_csv_formula
from lightning_bio.tracking.results import (
    CLASS_WEIGHTS_TAG,
    IMPROVING_TAG,
    POSITIVE_CLASS_TAG,
    SAMPLES_TAG_PREFIX,
)
from lightning_bio.tracking.run_log import RunLog
from lightning_bio.train.steps import TaskSteps
from lightning_bio.train.tasks import ClassDetails, Details, Task, ValueDetails

# A loss is still improving if the last fifth of the epochs lowered its minimum by _MIN_GAIN of that
# minimum or, where learning is slow, by _MIN_PROGRESS of its whole decrease so far.
_RECENT_EPOCHS_DIVISOR = 5
_MIN_GAIN = 0.01
_MIN_PROGRESS = 0.05
_MIN_PROGRESS_AFTER_STOPPING = 0.1

# The members of a sweep share their DataModule, and therefore these values.
_trivial_scores_by_data: WeakKeyDictionary[object, dict[tuple[str, bytes], dict[str, float]]] = (
    WeakKeyDictionary()
)
_evidence_by_data: WeakKeyDictionary[SupervisedData, Evidence] = WeakKeyDictionary()


def get_details(model: LightningModule, member: int = 0) -> dict[str, Details]:
    """Return the outputs and targets from the latest evaluation of each stage, for `member`."""
    if not isinstance(model, TaskSteps):
        return {}
    return {
        stage: members[member] for stage, members in model.details.items() if member < len(members)
    }


def record_evaluation(
    run_log: RunLog,
    details: Mapping[str, Details],
    model: LightningModule,
    data: LightningDataModule | None,
    step: int,
    with_charts: bool,
) -> None:
    """Call `save_artifacts` and `record_scores` for a `model` that has finished training."""
    save_artifacts(run_log, model, data, step, with_charts)
    record_scores(run_log, details, model, data, step, with_charts)


def save_artifacts(
    run_log: RunLog, model: LightningModule, data: Any, step: int, with_charts: bool
) -> None:
    """Write the files and metrics that `model` provides about itself to `run_log`.

    Extracting a neuron's rules is as slow as drawing a chart, so it needs `with_charts`.
    """
    if not isinstance(model, Supervised) or (isinstance(model, Branched) and not with_charts):
        return
    data.trainer = None  # so that its loaders yield all samples, not one rank's
    for name, content in model.build_artifacts(data).items():
        if isinstance(content, float):
            run_log.log_metrics({name: content}, step)
        else:
            run_log.write_file(name, content)


def record_scores(
    run_log: RunLog,
    details: Mapping[str, Details],
    model: LightningModule,
    data: LightningDataModule | None,
    step: int,
    with_charts: bool,
) -> None:
    """Store each stage's trivial scores and confusion matrix and, if `with_charts`, its charts."""
    for stage, stage_details in details.items():
        assert isinstance(model, Supervised)
        if isinstance(stage_details, ClassDetails):
            targets = stage_details.labels
            names = _list_output_names(data, len(stage_details.outputs))
            table = _format_confusion_matrix(stage_details, names)
            run_log.write_file(f"{stage}/confusion_matrix.csv", table)
        elif isinstance(stage_details, ValueDetails):
            targets = stage_details.true
            names = _list_output_names(data, targets.shape[1])
        else:
            continue
        if with_charts:
            for name, content in _draw_charts(stage_details, names).items():
                run_log.write_file(f"{stage}/{name}", content)
        cache = _trivial_scores_by_data.setdefault(data or model, {})
        key = (stage, targets.numpy().tobytes())
        if key not in cache:
            cache[key] = _compute_trivial_scores(model.task, targets, len(names), data, stage)
        run_log.log_metrics(cache[key], step)


def compute_training_tags(
    run_log: RunLog, model: LightningModule, data: LightningDataModule | None, has_stopped: bool
) -> dict[str, str]:
    """Return the tags that qualify the scores in `run_log`. An empty tag does not apply.

    `has_stopped` is whether early stopping, rather than a limit, ended the training.
    """
    tags = {IMPROVING_TAG: "true" if _is_improving(run_log, model, has_stopped) else ""}
    if not isinstance(model, Supervised):
        return tags
    output_count = model.hparams.get("num_classes") or 0
    if detail_names := model.task.list_detail_metrics(output_count):
        summary = model.task.summaries[0]
        names = _list_output_names(data, output_count)
        if "sensitivity" in detail_names:
            tags[POSITIVE_CLASS_TAG] = names[summary.get("positive", 1)]
        weights = zip(names, summary.get("weights") or (), strict=False)
        tags[CLASS_WEIGHTS_TAG] = ", ".join(
            f"{name}: {weight:.3g}" for name, weight in weights if weight != 1
        )
    return tags


def compute_sample_tags(
    data: LightningDataModule | None, record: SampleRecord | None
) -> dict[str, str]:
    """Return each stage's sample count and checksum in `record`, and the evidence in `data`.

    A report uses these tags to find the runs that were scored on the same samples.
    """
    if not record:
        return {}
    samples = data.samples if isinstance(data, SupervisedData) else record["fingerprints"]
    tags = {}
    for stage, digest in record["digests"].items():
        if sample_count := len(samples.get(stage, ())):
            checksum = digest
            if stage in record.get("fingerprints", ()):
                # A sum does not depend on the order in which a user's loader gives the samples.
                checksum = f"{get_fingerprints(record, stage).sum():016x}"
            tags[SAMPLES_TAG_PREFIX + stage] = f"{sample_count} {checksum}"
    if isinstance(data, SupervisedData):
        if data not in _evidence_by_data:
            _evidence_by_data[data] = compute_evidence(data)
        tags[EVIDENCE_TAG] = _evidence_by_data[data].to_json()
    return tags


def _is_improving(run_log: RunLog, model: LightningModule, has_stopped: bool) -> bool:
    """Return whether the loss in `run_log` was still decreasing when training ended.

    At too low a learning rate, early stopping (`has_stopped`) occurs despite a steady decrease.
    """
    if getattr(model, "swarm_size", 0):  # a swarm does not minimize this loss
        return False
    curve = run_log.history.get("val/loss") or run_log.history.get("train/loss") or {}
    last_step = max(curve, default=0)
    if isinstance(model, Supervised):  # its final weights may be validated after the last epoch
        last_step = max(run_log.history.get("train/loss", curve), default=0)
    losses = [loss for step, loss in sorted(curve.items()) if step <= last_step]
    if not losses:
        return False
    recent_count = math.ceil(len(losses) / _RECENT_EPOCHS_DIVISOR)
    earlier_minimum = min(losses[:-recent_count], default=math.inf)
    gain = earlier_minimum - min(losses[-recent_count:])
    progress = losses[0] - earlier_minimum
    if has_stopped:
        is_steady = losses[-1] == min(losses) < losses[0]
        return is_steady and gain > _MIN_PROGRESS_AFTER_STOPPING * progress
    min_gain = min(_MIN_GAIN * abs(earlier_minimum), _MIN_PROGRESS * progress)
    return len(losses) == 1 or gain > min_gain


def _list_output_names(data: LightningDataModule | None, output_count: int) -> list[str]:
    """Return `output_count` class or target names of `data`, using the index for a missing one."""
    names = [str(name) for name in getattr(data, "class_names", None) or ()][:output_count]
    return names + [str(index) for index in range(len(names), output_count)]


def _format_confusion_matrix(details: ClassDetails, class_names: list[str]) -> str:
    names = [escape_csv_formula(name) for name in class_names]
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["true \\ predicted", *names])
    for name, counts in zip(names, details.confusion.tolist(), strict=True):
        writer.writerow([name, *counts])
    return table.getvalue()


def _draw_charts(details: ClassDetails | ValueDetails, names: list[str]) -> dict[str, bytes]:
    """Return the charts of `details` by file name."""
    if isinstance(details, ValueDetails):
        chart = charts.draw_predicted_against_true(
            details.true.numpy(), details.predicted.numpy(), names
        )
        return {"predicted_vs_true.svg": chart}
    files = {}
    if len(names) <= charts.MAX_CLASSES:
        counts = details.confusion.numpy()
        files["confusion_matrix.svg"] = charts.draw_confusion_matrix(counts, names)
    if 0 < len(details.areas) <= charts.MAX_CLASSES:
        curves = [
            (names[index], details.areas[index], false_rates.numpy(), true_rates.numpy())
            for index, (false_rates, true_rates) in details.iterate_curves()
        ]
        files["roc_curve.svg"] = charts.draw_roc_curves(curves)
    return files


def _compute_trivial_scores(
    task: Task, targets: Tensor, output_count: int, data: LightningDataModule | None, stage: str
) -> dict[str, float]:
    """Return the scores on `targets` of the best constant and, for a series, of its last value."""
    predictions = {}
    # Class weights only apply to training: the prediction to beat is the most frequent class.
    unweighted_task = type(task)({**task.summaries[0], "weights": None})
    constant = unweighted_task.compute_constant_prediction(targets, output_count)
    if constant is not None:
        predictions["constant"] = (constant[:, None].expand(-1, len(targets)), targets)
    if isinstance(data, Forecasting) and len(samples := data.samples[stage]) == len(targets):
        predictions["last_value"] = (data.predict_last_value(samples).t(), samples.y[samples.rows])
    scores = {
        f"{predictor}/{stage}/{name}": value
        for predictor, (outputs, expected) in predictions.items()
        for name, value in task.compute_all_metrics(outputs, expected).items()
    }
    if task.summaries[0].get("weights"):  # another constant minimizes the weighted loss
        weighted_constant = task.compute_constant_prediction(targets, output_count)
        if weighted_constant is not None:
            outputs = weighted_constant[:, None].expand(-1, len(targets))
            scores[f"constant/{stage}/loss"] = task.compute_epoch_metrics(outputs, targets)["loss"]
    return scores
