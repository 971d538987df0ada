"""Training and evaluation steps and their metrics, shared by single networks and populations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from lightning_bio.batches import Batches
from lightning_bio.declarations import find_unplanned_override
from lightning_bio.train.tasks import Classification, Details, Task

Batch = Sequence[Tensor]

MONITORS_WITHOUT_DETAILS = frozenset({"val/loss", "val/accuracy", "train/loss"})
"""The metrics that can be monitored without keeping an epoch's predictions."""
# These limits are low, because long-lived small tensors fragment the heap.
_MAX_PENDING_BATCHES = 8
_MAX_PENDING_OUTPUTS = 200_000


def gather_from_ranks[Item](items: list[Item], loader: object) -> list[Item]:
    """Return the `items` of all ranks, where each rank computed its own from `loader`.

    If `loader` is not sharded, this rank has seen all samples, and `items` is returned as it is.
    """
    sampler = getattr(loader, "sampler", None)
    is_sharded = (isinstance(loader, Batches) and loader.ranks > 1) or (
        isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
    )
    if not is_sharded:
        return items
    items_by_rank: list[list[Item]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(items_by_rank, items)
    return [item for rank_items in items_by_rank for item in rank_items]


class Scores(nn.Module):
    """Accumulates the totals of `task` over an epoch, for each of `member_count` members.

    Attributes:
        totals: (members, total_count). It is not a buffer, since DDP would broadcast a buffer and
            `half` would round it.
        predictions: If it is a list, the outputs and targets of every batch are appended to it.
    """

    is_empty = True

    def __init__(self, task: Task, member_count: int) -> None:
        super().__init__()
        self.task = task
        with torch.inference_mode(False):  # a later `fit` cannot modify an inference tensor
            self.totals = torch.zeros(member_count, task.total_count, dtype=torch.float64)
        self.predictions: list[tuple[Tensor, Tensor]] | None = None
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        """The outputs, targets and losses of the batches that are not yet in `totals`."""

    def add(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> None:
        """Queue a batch's `outputs`, `targets` and `losses`, in the shapes of `Task`.

        Totals are computed for several batches at once, which reduces the overhead.
        """
        self._waiting.append((outputs, targets, losses))
        if self.predictions is not None:
            self.predictions.append((outputs, targets))
        batch_limit = min(_MAX_PENDING_BATCHES, _MAX_PENDING_OUTPUTS / max(outputs.numel(), 1))
        if len(self._waiting) >= batch_limit:
            self.flush()

    def flush(self) -> None:
        """Add the queued batches to `totals`."""
        if not self._waiting:
            return
        if len(self._waiting) == 1:
            totals = self.task.compute_totals(*self._waiting[0])
        else:
            outputs, targets, losses = zip(*self._waiting, strict=True)
            totals = self.task.compute_totals(
                torch.cat(outputs, 2), torch.cat(targets, 1), torch.cat(losses, 1)
            )
        self.update(totals)
        self._waiting.clear()

    def update(self, totals: Tensor) -> None:
        """Add `totals`, (members, total_count), to the accumulated ones."""
        self.move_totals(totals.device)
        self.totals.add_(totals)
        self.is_empty = False

    def move_totals(self, device: torch.device) -> None:
        if self.totals.device != device:
            with torch.inference_mode(False):
                self.totals = self.totals.to(device)

    def compute(self) -> dict[str, Tensor]:
        """Return each metric as a (members,) tensor in float32."""
        self.flush()
        metrics = self.task.compute_metrics(self.totals)
        return {name: values.float() for name, values in metrics.items()}

    def reset(self) -> None:
        self.totals.zero_()
        self.is_empty = True


class TaskSteps(LightningModule, ABC):
    """Minimises each member's loss, and logs the metrics of `task` once per epoch."""

    task: Task = Classification()
    stopping: EarlyStopping | None = None
    """The early stopping rule that is applied to each member of a population."""
    details: dict[str, list[Details]]
    """For "val" and "test", each member's details from the latest pass, if it computed them."""

    def reset_scores(self, member_count: int) -> None:
        """Create empty accumulators of the current task for `member_count` members."""
        self.train_scores = Scores(self.task, member_count)
        self.val_scores = Scores(self.task, member_count)
        self.test_scores = Scores(self.task, member_count)
        self.details = {}

    @abstractmethod
    def compute_outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the outputs for `batch` and their targets, in the shapes that `Task` documents."""

    @abstractmethod
    def log_epoch_metrics(self, metrics: dict[str, Tensor]) -> None:
        """Log an epoch's `metrics`, each a (members,) tensor."""

    @property
    def attached_trainer(self) -> Trainer | None:
        with suppress(RuntimeError):
            return self.trainer
        return None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of `batch`, and add its scores to `train_scores`."""
        return self.compute_training_loss(batch, self.train_scores)

    def compute_training_loss(self, batch: Batch, scores: Scores) -> Tensor:
        """Return the sum of the members' mean losses on `batch`, and add the batch to `scores`.

        The sum gives each member the gradient that it would have alone.
        """
        losses, targets = self.score_batch(batch, scores)
        divisors = self.task.compute_loss_divisor(targets)
        trainer = self.attached_trainer
        world_size = trainer.world_size if trainer else 1
        if trainer and world_size > 1:
            # DDP averages the ranks' gradients, but their shards of a batch may differ in size.
            divisors = trainer.strategy.reduce(divisors, reduce_op="sum")
        mean_losses = losses.sum(1) / divisors.where(divisors > 0, 1)
        return mean_losses.sum() if world_size == 1 else mean_losses.sum() * world_size

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Add `batch` to `val_scores`, with its predictions only if details are needed."""
        if batch_idx == 0:
            self.val_scores.predictions = [] if self._needs_details() else None
        self.score_batch(batch, self.val_scores)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Add the scores and predictions of `batch` to `test_scores`."""
        if batch_idx == 0:
            self.test_scores.predictions = []
        self.score_batch(batch, self.test_scores)

    def on_train_epoch_end(self) -> None:
        """Log the epoch's training metrics."""
        self._finish_epoch("train", self.train_scores)

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's validation metrics."""
        self._finish_epoch("val", self.val_scores)

    def on_test_epoch_end(self) -> None:
        """Log the test metrics."""
        self._finish_epoch("test", self.test_scores)

    def score_batch(self, batch: Batch, scores: Scores) -> tuple[Tensor, Tensor]:
        """Add `batch` to `scores`, and return its (members, predictions) losses and its targets."""
        outputs, targets = self.compute_outputs_and_targets(batch)
        losses = self.task.compute_losses(outputs, targets)
        if scores.predictions is not None and not self.task.list_detail_metrics(outputs.shape[1]):
            scores.predictions = None
        scores.add(outputs.detach(), targets, losses.detach())
        return losses, targets

    def _finish_epoch(self, stage: str, scores: Scores) -> None:
        """Log the metrics in `scores` with the prefix `stage`, and reset `scores`."""
        scores.flush()
        if not (scores.is_empty or self.trainer.sanity_checking):
            if self.trainer.world_size > 1:
                scores.totals.copy_(self.trainer.strategy.reduce(scores.totals, reduce_op="sum"))
            metrics = scores.compute() | self._compute_details(stage, scores.predictions)
            self.log_epoch_metrics({f"{stage}/{name}": value for name, value in metrics.items()})
        scores.predictions = None
        scores.reset()

    def _needs_details(self) -> bool:
        """Return whether anything may read this validation's details.

        They cost as much as a small training epoch, so they are skipped where possible.
        """
        trainer = self.attached_trainer
        if not trainer or trainer.state.fn != "fit":
            return True
        if trainer.current_epoch + 1 == trainer.max_epochs:
            return True
        callbacks = getattr(trainer, "callbacks", [])
        for consumer in (self.stopping, *callbacks, *trainer.lr_scheduler_configs):
            monitor = getattr(consumer, "monitor", None)
            if monitor is not None and str(monitor) not in MONITORS_WITHOUT_DETAILS:
                return True
        return any(
            type(callback) is not EarlyStopping
            and find_unplanned_override(callback, Callback, ["state_key"])
            for callback in callbacks
        )

    def _compute_details(
        self, stage: str, predictions: list[tuple[Tensor, Tensor]] | None
    ) -> dict[str, Tensor]:
        """Set `details[stage]` from the batches in `predictions`, and return their metrics."""
        self.details.pop(stage, None)
        if not predictions:
            return {}
        loader = getattr(self.trainer, f"{stage}_dataloaders")
        batches = gather_from_ranks([(x.cpu(), y.cpu()) for x, y in predictions], loader)
        output_batches, target_batches = zip(*batches, strict=True)
        outputs = torch.cat(output_batches, 2)
        targets = torch.cat(target_batches, 1)
        member_details = [
            self.task.compute_details(outputs[member], targets[member % len(targets)], member)
            for member in range(len(outputs))
        ]
        self.details[stage] = member_details
        return {
            name: torch.tensor([details.metrics[name] for details in member_details])
            for name in member_details[0].metrics
        }
