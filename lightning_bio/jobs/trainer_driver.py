"""Training one network under a Trainer, for code or options that need Lightning's hooks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import CombinedLoader

from lightning_bio.config.trainers import RunLogger, build_trainer
from lightning_bio.data.fingerprints import record_samples, trains_on_all_batches
from lightning_bio.declarations import planned_for
from lightning_bio.jobs.drivers import BuiltGroup, Driver, FinalState, StageScores
from lightning_bio.jobs.leakage import LoaderCheck
from lightning_bio.models import Supervised
from lightning_bio.tracking.checkpoints import (
    Checkpoint,
    ResumeState,
    get_rng_states,
    get_validation_score,
    list_loader_generators,
    set_rng_states,
)
from lightning_bio.tracking.run_log import RunLog
from lightning_bio.train.eligibility import find_user_callback, find_user_code
from lightning_bio.train.engines.selection import EngineKind, TrainingPlan, plan_swarm
from lightning_bio.train.steps import TaskSteps
from lightning_bio.train.stopping import (
    BEST_WEIGHTS_KEY,
    BestWeights,
    BestWeightsCallback,
    LastValidation,
    find_monitoring_callback,
    hash_weights,
)
from lightning_bio.train.tasks import Details


class TrainerDriver(Driver):
    """Trains a group of one network by `Trainer.fit`. `obstacle` is why `TrainingLoop` cannot."""

    def __init__(self, group: BuiltGroup, obstacle: str) -> None:
        self._group = group
        self._obstacle = obstacle
        self._model = group.models[0]
        self._saving_callback = _SavingCallback(group)
        self._reporting_callback = _ReportingCallback(group, self._report_plan)
        loader_check = LoaderCheck(lambda: group.checkpoints.samples[0])
        callbacks = [self._reporting_callback, self._saving_callback, loader_check]
        trainer: Any = build_trainer(group.config, group.run_logs, callbacks)
        trainer.callbacks.insert(0, _PendingSaveCallback(self._saving_callback))
        self._trainer = trainer
        self._best_weights = self._add_best_weights()
        self._validation: StageScores | None = None
        self._initial_rng_states = get_rng_states(torch.device("cpu"))
        self.is_global_zero = self._trainer.is_global_zero

    def fit(self) -> list[FinalState]:
        """Run `Trainer.fit`, save the final weights, and return the network's final state."""
        trainer = self._trainer
        path = self._group.checkpoint_path
        trainer.fit(
            self._model, datamodule=self._group.datamodules[0], ckpt_path=path, weights_only=True
        )
        self._is_validated = self._saving_callback.save_final_weights(trainer, self._model)
        if self._best_weights and self._best_weights.is_overruled:
            self.monitor = None
        has_stopped = any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)
        pruned_epoch = self._reporting_callback.pruned_after_epoch
        return [FinalState(trainer.current_epoch, self._is_validated, has_stopped, pruned_epoch)]

    def save_final_checkpoint(self, member: int) -> None:
        """Do nothing: `fit` has saved `member`, since scoring changes the Trainer's state."""

    def validate(self, member: int, with_details: bool) -> StageScores:
        if not self._trainer.enable_validation:
            return StageScores()
        if self._is_validated and not self._is_missing_details():
            return StageScores(details=self._get_details("val"))
        if not self._validation:
            self._validation = self._run_stage("val", self._trainer.validate)
        return self._validation

    def test(self, member: int) -> StageScores:
        return self._run_stage("test", self._trainer.test)

    def close(self, status: str) -> None:
        """Do nothing: the Trainer passes its loggers a `status` after each stage."""

    def _add_best_weights(self) -> BestWeightsCallback | None:
        """Make training end with the best weights, if a callback monitors a metric."""
        callbacks = self._trainer.callbacks
        checkpoint = self._group.checkpoint
        index = [isinstance(callback, CheckpointCallback) for callback in callbacks].index(True)
        best_weights = BestWeights()
        if monitoring := find_monitoring_callback(self._trainer):
            self.monitor = monitoring.monitor or "", monitoring.mode
            best_weights = BestWeights(*self.monitor)
            best_weights.score = (
                get_validation_score(checkpoint, self.monitor[0]) if checkpoint else None
            )
        elif not (checkpoint and BEST_WEIGHTS_KEY in checkpoint.get("callbacks", ())):
            return None
        callback = BestWeightsCallback(best_weights)
        callbacks.insert(index, callback)
        if monitoring:
            callbacks.insert(index, LastValidation())
        return callback

    def _report_plan(self) -> None:
        if getattr(self._model, "swarm_models", None):
            self.plan = plan_swarm(self._model)
        elif self._trainer.world_size > 1:
            self.plan = TrainingPlan(EngineKind.LIGHTNING, device_count=self._trainer.world_size)
        else:
            self.plan = TrainingPlan(EngineKind.LIGHTNING, self._obstacle)
        self._group.on_plan(self.plan)

    def _run_stage(self, stage: str, run: Callable[..., object]) -> StageScores:
        """Call `run`, the Trainer's method for `stage`, and return what it logs."""
        # Each stage sets the data up again, and a user's DataModule may draw its split then.
        set_rng_states(self._initial_rng_states)
        run_log = RunLog(self._group.run_logs[0].id, self._group.run_logs[0].directory)
        self._trainer.loggers = [RunLogger(run_log), *self._trainer.loggers[1:]]
        run(self._model, datamodule=self._group.datamodules[0], verbose=False)
        return StageScores(run_log.history, self._get_details(stage))

    def _get_details(self, stage: str) -> Details | None:
        details = self._model.details.get(stage) if isinstance(self._model, TaskSteps) else None
        return details[0] if details else None

    def _is_missing_details(self) -> bool:
        """Return whether another validation would add metrics to those of the last."""
        model = self._model
        return (
            isinstance(model, TaskSteps)
            and type(model).validation_step is TaskSteps.validation_step
            and bool(model.task.list_detail_metrics(2))
            and "val" not in model.details
        )


@planned_for
class _ReportingCallback(Callback):
    """Reports the plan and the progress, and asks the pruner after each epoch but the last."""

    def __init__(self, group: BuiltGroup, report_plan: Callable[[], None]) -> None:
        self._group = group
        self._report_plan = report_plan
        self.monitor = group.pruners[0].monitor if group.pruners else None
        """`TaskSteps` computes the metrics that callbacks monitor at every validation."""
        self.pruned_after_epoch: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the epoch after which an earlier attempt was pruned, if any."""
        self.pruned_after_epoch = self._group.read_pruned_epoch(0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the training plan to the group."""
        self._report_plan()

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        """Report the completed fraction of the training steps."""
        self._group.on_progress(
            min(trainer.global_step / max(trainer.estimated_stepping_batches, 1), 1)
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop `trainer` if the trial should be pruned and has trained for its minimum."""
        epoch_count = trainer.current_epoch + 1
        is_last = epoch_count == trainer.max_epochs or trainer.global_step == trainer.max_steps
        may_stop = epoch_count >= (trainer.min_epochs or 0)
        may_stop &= trainer.global_step >= (trainer.min_steps or 0)
        if may_stop and not is_last and self._group.should_prune(0, epoch_count):
            self.pruned_after_epoch = epoch_count
            trainer.should_stop = True


class _CapturingCheckpointIO(TorchCheckpointIO):
    """Keeps a checkpoint in memory. Only the first rank gets one."""

    checkpoint: Checkpoint | None = None

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: object, storage_options: object = None
    ) -> None:
        self.checkpoint = checkpoint


def _capture_checkpoint(trainer: Trainer) -> Checkpoint | None:
    """Return the checkpoint of `trainer` on the first rank. All ranks must call this."""
    previous_io = trainer.strategy.checkpoint_io
    trainer.strategy.checkpoint_io = capturing_io = _CapturingCheckpointIO()
    try:
        trainer.save_checkpoint("last.ckpt", weights_only=False)
    finally:
        trainer.strategy.checkpoint_io = previous_io
    return capturing_io.checkpoint


@planned_for
class _SavingCallback(CheckpointCallback):
    """Saves `last.ckpt` after epochs, and adds the run's metadata to a user's checkpoints too."""

    def __init__(self, group: BuiltGroup) -> None:
        self._checkpoints = group.checkpoints
        self._validated_step: int | None = None
        self._validated_weights: str | None = None
        self._plateau_scores: dict[int, float] = {}
        self._pending_checkpoint: Checkpoint | None = None
        self._resumed_rng_states: dict[str, Any] | None = None
        self._training_loader: CombinedLoader | None = None
        self._intercepted_source: Any = None
        self._runs_user_code = True

    def write_pending_checkpoint(self) -> None:
        """Write the checkpoint of the last epoch, whose `histories` now have its metrics."""
        if checkpoint := self._pending_checkpoint:
            self._pending_checkpoint = None
            self._checkpoints.save_group(lambda: checkpoint)

    def save_final_weights(self, trainer: Trainer, model: LightningModule) -> bool:
        """Save the final weights of `model`, and return whether they were the last validated."""
        is_calibrated = isinstance(model, Supervised) and model.is_calibrated_after_training
        if is_calibrated or self._hash_weights(trainer, model) != self._validated_weights:
            self._validated_step = None
        if self._checkpoints.is_enabled and (checkpoint := _capture_checkpoint(trainer)):
            self._checkpoints.save_member(0, checkpoint)
        return self._validated_step == trainer.global_step

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the training samples, and whether the user's code runs in training."""
        source = getattr(trainer, "datamodule", None) or pl_module
        was_intercepted = self._remove_interception()  # only Lightning's call may be intercepted
        self._checkpoints.samples = [record_samples(source, trains_on_all_batches(trainer))]
        self._runs_user_code = bool(find_user_code(pl_module) or find_user_callback(trainer))
        if was_intercepted:
            self._intercept_training_loader(source)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop intercepting the creation of the training loader."""
        self._remove_interception()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Step the plateau schedulers with the scores that were pending in the checkpoint."""
        for index, score in self._plateau_scores.items():
            trainer.lr_scheduler_configs[index].scheduler.step(score)  # type: ignore[arg-type]
        self._plateau_scores = {}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """In the first resumed epoch, restore the RNG states and restart the training loader."""
        # An uninterrupted run would start its loaders now, and a DataLoader draws a seed as it
        # starts. A loader of unknown length cannot restart: Lightning has fetched its first batch.
        if self._resumed_rng_states and math.isfinite(trainer.num_training_batches):
            set_rng_states(
                self._resumed_rng_states, list_loader_generators(trainer.train_dataloader)
            )
            if self._training_loader is not None:
                iter(self._training_loader)
        self._resumed_rng_states = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the step and the hash of the weights that were validated."""
        if not trainer.sanity_checking:
            self._validated_step = trainer.global_step
            self._validated_weights = self._hash_weights(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Capture a checkpoint if one is due, for `write_pending_checkpoint` to write."""
        # A user's hook could read the file, or fail before the final save; and ranks must agree.
        saves_every_epoch = self._runs_user_code or trainer.world_size > 1
        is_last = trainer.current_epoch + 1 == trainer.max_epochs
        if self._checkpoints.is_enabled and (
            saves_every_epoch or (self._checkpoints.is_save_due() and not is_last)
        ):
            self._plateau_scores = _get_pending_plateau_scores(trainer)
            self._pending_checkpoint = _capture_checkpoint(trainer)
            self._plateau_scores = {}
        else:
            self._checkpoints.skip_epoch(trainer.current_epoch)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        """Add the run's metadata and the `ResumeState` to `checkpoint`."""
        state = ResumeState(
            get_rng_states(
                trainer.strategy.root_device, list_loader_generators(trainer.train_dataloader)
            ),
            trainer.should_stop and trainer.global_step != trainer.max_steps,
            self._validated_step,
            self._validated_weights,
            self._plateau_scores,
        )
        self._checkpoints.add_metadata(checkpoint, [0], state)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        """Restore the `ResumeState` of `checkpoint`, if it has one."""
        if not (state := self._checkpoints.restore(checkpoint, bool(trainer.limit_val_batches))):
            return
        trainer.should_stop = state.stopped
        self._validated_step = state.validated_step
        self._validated_weights = state.validated_weights
        self._plateau_scores = state.plateaus
        self._resumed_rng_states = state.streams
        self._intercept_training_loader(getattr(trainer, "datamodule", None) or pl_module)

    def _intercept_training_loader(self, source: Any) -> None:
        """Keep the loader that `source` gives Lightning, so that it can be restarted."""
        build_loaders = source.train_dataloader

        def train_dataloader() -> CombinedLoader:
            self._remove_interception()
            loaders = build_loaders()
            if not isinstance(loaders, CombinedLoader):
                loaders = CombinedLoader(loaders, "max_size_cycle")  # as Lightning would
            set_rng_states(self._resumed_rng_states, list_loader_generators(loaders.iterables))
            self._training_loader = loaders
            return loaders

        self._intercepted_source = source
        vars(source)["train_dataloader"] = train_dataloader

    def _remove_interception(self) -> bool:
        """Restore the source's `train_dataloader`, and return whether it was intercepted."""
        source = self._intercepted_source
        self._intercepted_source = None
        return source is not None and bool(vars(source).pop("train_dataloader"))

    def _hash_weights(self, trainer: Trainer, model: LightningModule) -> str | None:
        """Return a digest of `model`, or None if nothing can modify it after a validation."""
        may_change = self._runs_user_code or trainer.early_stopping_callbacks
        return hash_weights(model) if may_change else None


@planned_for
class _PendingSaveCallback(Callback):
    """Writes an epoch's checkpoint before any other callback runs again.

    Lightning logs an epoch's metrics only after `on_train_epoch_end`, where that is captured.
    """

    def __init__(self, saving_callback: _SavingCallback) -> None:
        self._saving_callback = saving_callback

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the checkpoint that the previous epoch captured, if any."""
        self._saving_callback.write_pending_checkpoint()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the checkpoint that the last epoch captured, if any."""
        self._saving_callback.write_pending_checkpoint()


def _get_pending_plateau_scores(trainer: Trainer) -> dict[int, float]:
    """Return the score with which `trainer` will next step each `ReduceLROnPlateau`, by index.

    Lightning steps them only after an epoch's checkpoint, and omits that step on resuming.
    """
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and config.monitor in trainer.callback_metrics
        and (trainer.current_epoch + 1) % config.frequency == 0
        and trainer.lightning_module.automatic_optimization
        and trainer.is_last_batch
    }
