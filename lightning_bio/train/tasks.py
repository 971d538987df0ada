"""Tasks: the loss, the metrics and the output transform of classification and of regression."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.functional import mean_absolute_error, mean_squared_error, r2_score
from torchmetrics.functional.classification import multiclass_confusion_matrix

from lightning_bio.kernels import training
from lightning_bio.metrics import Direction, select_directions

TargetSummary = Mapping[str, Any]
"""A description of a network's targets as plain data: their `kind`, and that task's constants."""

NO_LABEL = -100
"""The label of a position that is not scored. Removing such positions would synchronize a GPU."""
PADDING = 0
"""The padding token."""
LOGIT_OFFSETS = "logit_offsets"
"""The key of the logit offsets in a `TargetSummary`."""

_VALUES_PER_CHUNK = 1 << 19
_MAX_CLASSES_WITH_DETAILS = 1000
_MAX_TARGETS_WITH_SEPARATE_METRICS = 10
_CLASSIFICATION_DETAILS = ("auc", "balanced_accuracy", "f1")
_BINARY_DETAILS = ("sensitivity", "specificity")
_REGRESSION_DETAILS = ("rmse", "mae", "r2")


def compute_chunk_size(row_length: int) -> int:
    """Return how many rows of `row_length` values to process at once, to bound temporary memory."""
    return max(_VALUES_PER_CHUNK // max(row_length, 1), 1)


class Details(Protocol):
    """One network's predictions for a whole split, and the metrics that need all of them."""

    @property
    def metrics(self) -> dict[str, float]: ...


class Task(ABC):
    """The loss and the metrics of one network, or of all members of a population at once.

    Unless a method says otherwise, `outputs` is (members, outputs, predictions) and `targets` is
    (members, predictions, ...), with a first axis of 1 if all members have the same targets.

    Args:
        summaries: The `TargetSummary` of each member.
    """

    directions: ClassVar[Mapping[str, Direction]]
    """The direction of each of the task's metrics."""
    total_count: ClassVar[int]
    """The number of sums per member that `compute_totals` returns."""
    changes_outputs = False
    """False if `transform_outputs` is the identity."""

    def __init__(self, *summaries: TargetSummary) -> None:
        self.summaries = summaries or ({},)
        self._columns: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}
        """The cache of `get_summary_tensor`."""

    @classmethod
    def merge_tasks(cls, tasks: Sequence[Self]) -> Self:
        """Return the task of a population whose members have `tasks`."""
        return cls(*(summary for task in tasks for summary in task.summaries))

    @property
    def default_metric(self) -> str:
        """The metric by which networks are compared, unless the user names another."""
        return next(iter(self.directions))

    def split_batch(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the network's inputs in `batch`, and the targets of its predictions."""
        return batch[0], batch[1]

    def transform_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the network's `outputs` to the model's outputs, which have the same shape."""
        return outputs

    @abstractmethod
    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the (members, predictions) losses of `outputs`; 0 where a target is ignored."""

    @abstractmethod
    def compute_loss_divisor(self, targets: Tensor) -> Tensor:
        """Return the (members or 1,) divisors that turn summed losses on `targets` into means."""

    @abstractmethod
    def compute_totals(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
        """Return (members, total_count) sums over `outputs`, additive over batches and ranks."""

    @abstractmethod
    def compute_metrics(self, totals: Tensor) -> dict[str, Tensor]:
        """Return each metric that follows from `totals`, as a (members,) tensor."""

    @property
    def metric_names(self) -> list[str]:
        """The keys of `compute_metrics`. These metrics are logged at every epoch."""
        return list(self.compute_metrics(torch.ones(1, self.total_count)))

    def list_detail_metrics(self, output_count: int) -> tuple[str, ...]:
        """Return the metrics of `compute_details` for a network with `output_count` outputs."""
        return ()

    def compute_details(self, outputs: Tensor, targets: Tensor, member: int = 0) -> Details:
        """Return the details of `member` from its `outputs`, (outputs, predictions).

        A task needs this method only if `list_detail_metrics` is not empty.
        """
        raise NotImplementedError

    def compute_all_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Return every metric of one member's `outputs`, (outputs, predictions)."""
        detail_metrics = {}
        if self.list_detail_metrics(len(outputs)):
            detail_metrics = self.compute_details(outputs, targets).metrics
        return self.compute_epoch_metrics(outputs, targets) | detail_metrics

    def compute_epoch_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Return the `metric_names` of one member's `outputs`, (outputs, predictions)."""
        if targets.is_floating_point():
            targets = targets.double()
        totals = torch.zeros(1, self.total_count, dtype=torch.float64, device=outputs.device)
        chunk_size = compute_chunk_size(len(outputs))
        for start in range(0, len(targets), chunk_size):
            x = outputs[None, :, start : start + chunk_size].double()
            y = targets[None, start : start + chunk_size]
            totals += self.compute_totals(x, y, self.compute_losses(x, y))
        return {name: float(value) for name, value in self.compute_metrics(totals).items()}

    def compute_constant_prediction(self, targets: Tensor, output_count: int) -> Tensor | None:
        """Return the (output_count,) constant with the least loss on one member's `targets`."""
        return None

    def select_kernel_loss(self, targets: Tensor, output_count: int) -> int | None:
        """Return the kernel operation that computes this task's totals on `targets`, if any."""
        return None

    def get_kernel_constants(self, member: int) -> list[Tensor]:
        """Return the buffers that the kernel's loss operation needs for `member`."""
        return []

    def get_summary_tensor(self, name: str, like: Tensor, default: object = None) -> Tensor:
        """Return the entry `name` of all summaries, (members, ...), on the device of `like`.

        The tensor is cached, so that no training step waits for a copy to the device.
        """
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        key = (name, like.device, dtype)
        if (cached := self._columns.get(key)) is not None:
            return cached
        values = [summary.get(name) or default for summary in self.summaries]
        with torch.inference_mode(False):
            tensor = torch.tensor(values, dtype=dtype, device=like.device)
        if not torch.compiler.is_compiling():  # an exporter's tensors have no values
            self._columns[key] = tensor
        return tensor

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_columns": {}}


class Classification(Task):
    """Classification by cross-entropy. A summary may have these entries:

    - `weights`: the class weights, as `torch.nn.CrossEntropyLoss` takes them;
    - `positive`: the index of the positive class, if there are two classes;
    - `temperature`: a divisor of the network's outputs;
    - `logit_offsets`: by default the logarithms of `weights`.

    A network that minimises the weighted loss learns `outputs = logits + logit_offsets`. The
    largest output is the predicted class, and `softmax(logits)` gives the probabilities.
    """

    directions = select_directions("accuracy", "loss", *_CLASSIFICATION_DETAILS, *_BINARY_DETAILS)
    total_count = 4

    def __init__(self, *summaries: TargetSummary) -> None:
        super().__init__(*map(_add_default_offsets, summaries))
        offsets = filter(None, (summary.get(LOGIT_OFFSETS) for summary in self.summaries))
        self._zero_offsets = [0.0] * len(next(offsets, ()))
        """The offsets of a member that has none. Empty if no member has any."""
        weights = [summary["weights"] for summary in self.summaries if summary.get("weights")]
        self._even = [1.0] * len(weights[0]) if weights else None
        """The class weights of a member that has none. None if no member has any."""
        self.changes_outputs = any(summary.get("temperature") for summary in self.summaries)

    @property
    def has_class_weights(self) -> bool:
        return bool(self._even)

    @property
    def default_metric(self) -> str:
        # Class weights imply a rare class, and accuracy would favour a network that ignores it.
        return "balanced_accuracy" if self.has_class_weights else "accuracy"

    def transform_outputs(self, outputs: Tensor) -> Tensor:
        if not self.changes_outputs:
            return outputs
        return outputs / self.get_summary_tensor("temperature", outputs, 1.0)[:, None, None]

    def get_logit_offsets(self, like: Tensor, member: int = 0) -> Tensor | None:
        """Return the (classes,) offsets of `member` on the device of `like`, if there are any."""
        if not self._zero_offsets:
            return None
        return self.get_summary_tensor(LOGIT_OFFSETS, like, self._zero_offsets)[member]

    def convert_log_probabilities(self, log_probabilities: Tensor) -> Tensor:
        """Return outputs for `compute_all_metrics` that give the class-weighted decision.

        Args:
            log_probabilities: Unweighted log probabilities or logits, (classes, samples).
        """
        offsets = self.get_logit_offsets(log_probabilities)
        if offsets is None:
            return log_probabilities
        return log_probabilities + offsets[:, None]

    def compute_sample_weights(self, targets: Tensor) -> Tensor:
        """Return the (members or 1, predictions) weights of `targets`, with 0 for `NO_LABEL`."""
        if not self.has_class_weights:
            return targets != NO_LABEL
        class_weights = self.get_summary_tensor("weights", targets, self._even)
        class_indices = targets.clamp(min=0).expand(len(class_weights), -1)
        return class_weights.gather(1, class_indices) * (targets >= 0)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = cross_entropy(outputs, targets.expand(len(outputs), -1), reduction="none")
        return losses * self.compute_sample_weights(targets) if self.has_class_weights else losses

    def compute_loss_divisor(self, targets: Tensor) -> Tensor:
        return self.compute_sample_weights(targets).sum(1)

    def compute_totals(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
        """Return each member's loss sum, correct count, sample count and weight sum."""
        # `max` finds the index 20 times faster than `argmax`. It selects a NaN, which must count
        # as a wrong prediction.
        top_outputs, predicted = outputs.max(1)
        correct_count = predicted.masked_fill_(top_outputs.isnan(), -1).eq_(targets).sum(1)
        sample_count = (targets != NO_LABEL).sum(1).expand_as(correct_count)
        weight_sum = self.compute_loss_divisor(targets) if self.has_class_weights else sample_count
        loss_sum = losses.sum(1, dtype=torch.float64)
        return torch.stack([loss_sum, correct_count, sample_count, weight_sum], 1)

    def compute_metrics(self, totals: Tensor) -> dict[str, Tensor]:
        loss_sum, correct_count, sample_count, weight_sum = totals.unbind(1)
        return {"loss": loss_sum / weight_sum, "accuracy": correct_count / sample_count}

    def list_detail_metrics(self, output_count: int) -> tuple[str, ...]:
        if output_count > _MAX_CLASSES_WITH_DETAILS:
            return ()
        if output_count == 2:
            return (*_CLASSIFICATION_DETAILS, *_BINARY_DETAILS)
        return _CLASSIFICATION_DETAILS

    def compute_details(self, outputs: Tensor, targets: Tensor, member: int = 0) -> "ClassDetails":
        is_labelled = targets != NO_LABEL
        if not is_labelled.all():
            outputs = outputs[:, is_labelled]
            targets = targets[is_labelled]
        summary = self.summaries[member]
        offsets = summary.get(LOGIT_OFFSETS) or [0.0] * len(outputs)
        return ClassDetails(outputs, targets, summary.get("positive", 1), offsets)

    def compute_constant_prediction(self, targets: Tensor, output_count: int) -> Tensor | None:
        sample_weights = self.compute_sample_weights(targets[None])[0].float()
        return targets.bincount(sample_weights, output_count).clamp(min=1e-9).log()

    def select_kernel_loss(self, targets: Tensor, output_count: int) -> int | None:
        if targets.dtype != torch.long or targets.ndim != 1:
            return None
        if targets.min() < 0 or targets.max() >= output_count:
            return None
        if self.changes_outputs or (self._even and len(self._even) != output_count):
            return None
        return training.CROSS_ENTROPY

    def get_kernel_constants(self, member: int) -> list[Tensor]:
        weights = self.summaries[member].get("weights")
        return [torch.tensor(weights, dtype=torch.float32)] if weights else []


def _add_default_offsets(summary: TargetSummary) -> TargetSummary:
    if not summary.get("weights") or summary.get(LOGIT_OFFSETS):
        return summary
    return {**summary, LOGIT_OFFSETS: [math.log(weight) for weight in summary["weights"]]}


@dataclass(frozen=True)
class ClassDetails:
    """A classifier's predictions for a split. Means over classes omit those that do not occur.

    Attributes:
        outputs: (classes, samples).
        labels: The true class indices, (samples,).
        positive: The index of the positive class, if there are two classes.
    """

    outputs: Tensor
    labels: Tensor
    positive: int
    logit_offsets: Sequence[float]

    @cached_property
    def confusion(self) -> Tensor:
        """The confusion matrix, with a row per true class and a column per predicted class."""
        predicted = self.outputs.max(0).indices
        class_count = len(self.outputs)
        return multiclass_confusion_matrix(predicted, self.labels, class_count, validate_args=False)

    def iterate_curves(self) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
        """Yield each class index with its one-vs-rest false and true positive rates."""
        class_sizes = self.confusion.sum(1).tolist()
        labels = self.labels.numpy()
        for class_index, log_odds in self._iterate_log_odds():
            if 0 < class_sizes[class_index] < len(labels):
                # In float64, rounding errors would separate scores that are tied.
                scores = log_odds.float().numpy()
                yield class_index, _compute_roc_curve(scores, labels == class_index)

    def _iterate_log_odds(self) -> Iterator[tuple[int, Tensor]]:
        """Yield class indices with their (samples,) log-odds, computed in chunks to bound memory.

        Log-odds keep the order of confident predictions, whose probabilities all round to 1.
        """
        class_count, sample_count = self.outputs.shape
        if class_count == 2:  # an offset shifts all log-odds equally, which leaves the curve as is
            margins = self.outputs[self.positive].double() - self.outputs[1 - self.positive]
            yield self.positive, margins
            return
        offsets = torch.tensor(self.logit_offsets, dtype=torch.float64)[:, None]
        top_logits = torch.empty(sample_count, dtype=torch.float64)
        top_indices = torch.empty(sample_count, dtype=torch.long)
        other_logits = torch.empty_like(top_logits)  # the logsumexp of all but the top logit
        chunk_size = compute_chunk_size(class_count)
        for start in range(0, sample_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = self.outputs[:, chunk] - offsets
            top_logits[chunk], top_indices[chunk] = logits.max(0)
            logits.scatter_(0, top_indices[None, chunk], -math.inf)
            other_logits[chunk] = logits.logsumexp(0)
        normalisers = torch.logaddexp(top_logits, other_logits)
        for indices in torch.arange(class_count).split(compute_chunk_size(sample_count)):
            log_probabilities = self.outputs[indices] - offsets[indices] - normalisers
            log_odds = log_probabilities - (-log_probabilities.exp()).log1p()
            log_odds = log_odds.where(top_indices != indices[:, None], top_logits - other_logits)
            yield from zip(indices.tolist(), log_odds, strict=True)

    @cached_property
    def areas(self) -> dict[int, float]:
        """The area under each curve of `iterate_curves`, by class index."""
        return {index: float(torch.trapezoid(y, x)) for index, (x, y) in self.iterate_curves()}

    @cached_property
    def metrics(self) -> dict[str, float]:
        """AUC, balanced accuracy and F1, plus sensitivity and specificity for two classes."""
        counts = self.confusion.double()
        areas = self.areas
        is_binary = len(counts) == 2
        true_positives = counts.diag()
        true_counts = counts.sum(1)
        predicted_counts = counts.sum(0)
        recall = true_positives / true_counts
        f1 = 2 * true_positives / (true_counts + predicted_counts)
        metrics = {
            "auc": sum(areas.values()) / len(areas) if areas else math.nan,
            "balanced_accuracy": float(recall.nanmean()),
            "f1": float(f1[self.positive] if is_binary else f1.nanmean()),
        }
        if is_binary:
            metrics["sensitivity"] = float(recall[self.positive])
            metrics["specificity"] = float(recall[1 - self.positive])
        return dict.fromkeys(metrics, math.nan) if self.outputs.isnan().any() else metrics


def _compute_roc_curve(
    scores: NDArray[np.float32], is_positive: NDArray[np.bool_]
) -> tuple[Tensor, Tensor]:
    """Return the false and true positive rates at each distinct value of `scores`.

    This uses NumPy's sort, since torchmetrics' curves take longer than a small network's training.
    """
    thresholds = np.unique(scores)[::-1]

    def compute_rates(class_scores: NDArray[np.float32]) -> Tensor:
        fraction_below = np.sort(class_scores).searchsorted(thresholds) / len(class_scores)
        return torch.from_numpy(np.append(0, 1 - fraction_below))

    return compute_rates(scores[~is_positive]), compute_rates(scores[is_positive])


class NextToken(Classification):
    """Language modelling: the target at each position of a sequence is the following token."""

    directions = select_directions("accuracy", "loss", "perplexity")

    def split_batch(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        next_tokens = batch[0][..., 1:].flatten(-2)
        return batch[0][..., :-1], next_tokens.masked_fill(next_tokens == PADDING, NO_LABEL)

    def compute_metrics(self, totals: Tensor) -> dict[str, Tensor]:
        metrics = super().compute_metrics(totals)
        return {**metrics, "perplexity": metrics["loss"].exp()}

    def list_detail_metrics(self, output_count: int) -> tuple[str, ...]:
        return ()

    def compute_constant_prediction(self, targets: Tensor, output_count: int) -> None:
        return None

    def select_kernel_loss(self, targets: Tensor, output_count: int) -> None:
        return None


class Regression(Task):
    """Regression by the mean squared error of the standardised targets.

    `targets` is (members or 1, predictions, outputs), and a summary has the `mean` and `deviation`
    of each target. The network learns standardised values, and the model returns original units.
    """

    directions = select_directions("rmse", "loss", "mae", "r2")
    total_count = 2
    changes_outputs = True

    def transform_outputs(self, outputs: Tensor) -> Tensor:
        mean = self.get_summary_tensor("mean", outputs)[..., None]
        deviation = self.get_summary_tensor("deviation", outputs)[..., None]
        return outputs * deviation + mean

    def standardize_targets(self, targets: Tensor) -> Tensor:
        """Return `targets` as the network should output them, (members, outputs, predictions)."""
        mean = self.get_summary_tensor("mean", targets)[..., None]
        deviation = self.get_summary_tensor("deviation", targets)[..., None]
        return (targets.mT - mean) / deviation

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = (outputs - targets.mT) / self.get_summary_tensor("deviation", outputs)[..., None]
        return errors.square().mean(1)

    def compute_loss_divisor(self, targets: Tensor) -> Tensor:
        return targets.new_full(targets.shape[:1], targets.shape[1], dtype=torch.long)

    def compute_totals(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
        loss_sum = losses.sum(1, dtype=torch.float64)
        return torch.stack([loss_sum, self.compute_loss_divisor(targets).expand_as(loss_sum)], 1)

    def compute_metrics(self, totals: Tensor) -> dict[str, Tensor]:
        return {"loss": totals[:, 0] / totals[:, 1]}

    def list_detail_metrics(self, output_count: int) -> tuple[str, ...]:
        return _REGRESSION_DETAILS

    def compute_details(self, outputs: Tensor, targets: Tensor, member: int = 0) -> "ValueDetails":
        return ValueDetails(outputs.t().double().contiguous(), targets.double().contiguous())

    def compute_constant_prediction(self, targets: Tensor, output_count: int) -> Tensor:
        return targets.double().mean(0)

    def select_kernel_loss(self, targets: Tensor, output_count: int) -> int | None:
        is_supported = targets.dtype == torch.float32 and targets.shape[1:] == (output_count,)
        return training.SQUARED_ERROR if is_supported else None

    def get_kernel_constants(self, member: int) -> list[Tensor]:
        summary = self.summaries[member]
        return [torch.tensor(summary[name], dtype=torch.float32) for name in ("mean", "deviation")]


@dataclass(frozen=True)
class ValueDetails:
    """A regressor's predictions for a split. Both are (samples, targets), in original units."""

    predicted: Tensor
    true: Tensor

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The means over the targets and, for a few targets, also `rmse_1`, `rmse_2` and so on."""
        target_count = self.true.shape[1]
        per_target = {
            "rmse": mean_squared_error(
                self.predicted, self.true, squared=False, num_outputs=target_count
            ),
            "mae": mean_absolute_error(self.predicted, self.true, num_outputs=target_count),
            "r2": self._compute_r2(),
        }
        metrics = {name: float(values.mean()) for name, values in per_target.items()}
        if 1 < target_count <= _MAX_TARGETS_WITH_SEPARATE_METRICS:
            for name, values in per_target.items():
                for number, value in enumerate(values.tolist(), 1):
                    metrics[f"{name}_{number}"] = value
        return metrics

    def _compute_r2(self) -> Tensor:
        """Return the (targets,) coefficients of determination, which are NaN for one sample."""
        mean = self.true.mean(0)
        if len(self.true) <= 1:
            return torch.full_like(mean, math.nan)
        # R² is scale-invariant, but torchmetrics treats any small sum of squares as 0.
        deviation = self.true.std(0, correction=0)
        predicted = (self.predicted - mean) / deviation
        return r2_score(predicted, (self.true - mean) / deviation, multioutput="raw_values")


TASKS: tuple[type[Task], ...] = (Classification, NextToken, Regression)
"""The tasks that populations and the training kernel support."""


def create_task(summary: TargetSummary) -> Task:
    """Return the task that the entry `kind` of `summary` names."""
    return Regression(summary) if summary["kind"] == "regression" else Classification(summary)
