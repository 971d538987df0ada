"""Early stopping and the selection of the best weights, for every way of training."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from torch import Tensor

from lightning_bio.declarations import planned_for
from lightning_bio.migrations import PlainDict
from lightning_bio.train.supervised import (
    LAYER_STATE,
    Supervised,
    collect_layer_state,
    load_layer_state,
)

Snapshot = PlainDict
"""A checkpoint's `state_dict` and, for a `Supervised` model, the plain state of its layers."""
BEST_WEIGHTS_KEY = "BestWeights"
"""The key of a `BestWeights` state in a checkpoint's `callbacks`."""


def take_snapshot(model: LightningModule) -> Snapshot:
    """Return a copy of the weights and layer state of `model`."""
    layer_state = collect_layer_state(model.network) if isinstance(model, Supervised) else {}
    state_dict = {
        name: value.clone() if type(value) is Tensor else copy.deepcopy(value)
        for name, value in model.state_dict().items()
    }
    return {"state_dict": state_dict, LAYER_STATE: layer_state}


def _load_snapshot(model: LightningModule, snapshot: Snapshot) -> None:
    model.load_state_dict({**model.state_dict(), **snapshot["state_dict"]})
    if snapshot[LAYER_STATE]:
        load_layer_state(model.get_submodule("network"), snapshot[LAYER_STATE])


def hash_weights(model: LightningModule) -> str:
    """Return a digest of the tensors in the `state_dict` of `model`."""
    from xxhash import xxh3_64  # scripts/gpu.py trains without it

    digest = xxh3_64()
    for value in model.state_dict().values():
        if torch.is_tensor(value) and value.numel():
            raw_bytes = value.to_dense().flatten().contiguous().view(torch.uint8)
            digest.update(raw_bytes.numpy(force=True).data)
    return digest.hexdigest()


class BestWeights:
    """Tracks the weights with the best finite value of `monitor`; the first of equal values wins.

    When training ends, the model gets the best weights and this keeps the last ones, so that
    resumed training continues from the last weights.

    Args:
        monitor: The metric, or "" to only restore the last weights of a checkpoint.
        mode: "min" or "max".
    """

    def __init__(self, monitor: str = "", mode: str = "min") -> None:
        self.monitor = monitor
        self.mode = mode
        self.score: float | None = None
        self.best: Snapshot | None = None
        """None while the model holds the best weights."""
        self.last: Snapshot | None = None
        self.is_current = True
        """Whether the best weights are the latest."""

    def begin_training(self, model: LightningModule) -> None:
        """Undo `end_training` on a `model` that was loaded from a final checkpoint."""
        if self.best is None and self.score is not None:
            self.best = take_snapshot(model)
        if self.last:
            _load_snapshot(model, self.last)
            self.last = None
            self.is_current = False

    def update(self, score: float, get_snapshot: Callable[[], Snapshot]) -> None:
        """Keep the result of `get_snapshot` if `score` is the best so far."""
        if not math.isfinite(score):
            return
        if self.score is None or (score > self.score if self.mode == "max" else score < self.score):
            self.score = score
            self.best = get_snapshot()
            self.is_current = True

    def end_training(self, model: LightningModule) -> None:
        """Load the best weights into `model`."""
        if self.best and not self.is_current:
            self.last = take_snapshot(model)
            _load_snapshot(model, self.best)
        self.best = None
        self.is_current = True

    def state_dict(self) -> PlainDict:
        return {
            "monitor": self.monitor,
            "best": self.best,
            "last": self.last,
            "is_current": self.is_current,
            "score": self.score,
        }

    def load_state_dict(self, state_dict: PlainDict) -> None:
        self.last = state_dict["last"]
        if state_dict["monitor"] == self.monitor:
            self.best = state_dict["best"]
            self.score = state_dict["score"]
            self.is_current = state_dict["is_current"]


class MemberStopping:
    """One member's early stopping and best weights.

    Args:
        callback: Supplies the options. Its own hooks would stop the Trainer, and thus all members.
            With None, the member never stops early.
    """

    def __init__(self, callback: EarlyStopping | None) -> None:
        self.callback = callback
        self.best_weights = (
            BestWeights(callback.monitor, callback.mode) if callback else BestWeights()
        )
        self.should_stop = False
        self._wait_count = 0
        self._stopped_epoch = 0
        self._best_score = -math.inf if callback and callback.mode == "max" else math.inf

    def update(self, score: float | None, epoch: int, get_snapshot: Callable[[], Snapshot]) -> None:
        """Record the end of `epoch`. `score` is None if the monitored metric was not computed."""
        self.best_weights.is_current = False
        if score is None:
            return
        self.best_weights.update(score, get_snapshot)
        if self._apply_criteria(score):
            self.should_stop = True
            self._stopped_epoch = epoch

    def _apply_criteria(self, score: float) -> bool:
        """Return whether `EarlyStopping` would stop at `score`."""
        callback = self.callback
        assert callback
        sign = 1 if callback.mode == "max" else -1
        if callback.check_finite and not math.isfinite(score):
            return True
        threshold = callback.stopping_threshold
        if threshold is not None and sign * np.float32(score) > sign * threshold:
            return True
        threshold = callback.divergence_threshold
        if threshold is not None and sign * np.float32(score) < sign * threshold:
            return True
        # `min_delta` already has the sign of an improvement, and Lightning subtracts in float32.
        if sign * (np.float32(score) - callback.min_delta) > sign * self._best_score:
            self._best_score = score
            self._wait_count = 0
            return False
        self._wait_count += 1
        return self._wait_count >= callback.patience

    def get_callback_states(self) -> PlainDict:
        """Return the `callbacks` entry of the member's own checkpoint."""
        if not self.callback:
            if not self.best_weights.last:
                return {}
            return {BEST_WEIGHTS_KEY: self.best_weights.state_dict()}
        counters = {
            "wait_count": self._wait_count,
            "stopped_epoch": self._stopped_epoch,
            "best_score": torch.tensor(self._best_score),
        }
        return {
            self.callback.state_key: self.callback.state_dict() | counters,
            BEST_WEIGHTS_KEY: self.best_weights.state_dict(),
        }

    def load_callback_states(self, states: PlainDict) -> None:
        """Load `states`, a checkpoint's `callbacks`, but not their options, such as `patience`."""
        if BEST_WEIGHTS_KEY in states:
            self.best_weights.load_state_dict(states[BEST_WEIGHTS_KEY])
        if self.callback and (counters := states.get(self.callback.state_key)):
            self._wait_count = counters["wait_count"]
            self._stopped_epoch = counters["stopped_epoch"]
            self._best_score = float(counters["best_score"])

    def state_dict(self) -> PlainDict:
        return {"wants_to_stop": self.should_stop, **self.get_callback_states()}

    def load_state_dict(self, state_dict: PlainDict) -> None:
        self.should_stop = state_dict["wants_to_stop"]
        self.load_callback_states(state_dict)


def find_monitoring_callback(trainer: Trainer) -> EarlyStopping | ModelCheckpoint | None:
    """Return the callback of `trainer` whose `monitor` selects the final weights."""
    for callback in trainer.checkpoint_callbacks:
        # Monitoring a counter only keeps the latest checkpoints.
        counters = (None, "step", "epoch", "global_step")
        if isinstance(callback, ModelCheckpoint) and callback.monitor not in counters:
            return callback
    return trainer.early_stopping_callback


@planned_for
class BestWeightsCallback(Checkpoint):
    """Applies `best_weights` under a Trainer. As a `Checkpoint`, it sees an epoch's metrics."""

    def __init__(self, best_weights: BestWeights) -> None:
        self.best_weights = best_weights
        self.is_overruled = False
        """Whether another callback has set the final weights, as weight averaging does."""
        self._weights_digest: str | None = None

    @property
    def state_key(self) -> str:
        return BEST_WEIGHTS_KEY

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Record each early-stopping callback's `patience` before a checkpoint overwrites it."""
        self._patiences = {
            callback: callback.patience for callback in trainer.early_stopping_callbacks
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the configured `patience` values, and start tracking the best weights."""
        for callback, patience in self._patiences.items():
            callback.patience = patience  # Lightning has restored the checkpoint's
        self.best_weights.begin_training(pl_module)

    def on_train_batch_end(self, *_: object) -> None:
        """Mark the current weights as no longer the best ones."""
        self.best_weights.is_current = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Snapshot `pl_module` if the first rank's monitored score is the best so far."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        score = trainer.callback_metrics.get(self.best_weights.monitor)
        if score is not None:
            first_rank_score = trainer.strategy.broadcast(float(score))
            self.best_weights.update(first_rank_score, lambda: take_snapshot(pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Update the best weights, and hash the current ones to detect a later change."""
        self.on_validation_end(trainer, pl_module)
        self._weights_digest = hash_weights(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Load the best weights, unless other code changed `pl_module` after the last epoch."""
        if self._weights_digest in (None, hash_weights(pl_module)):
            self.best_weights.end_training(pl_module)
        else:
            self.is_overruled = True
            self.best_weights.best = None
            self.best_weights.score = None

    def state_dict(self) -> PlainDict:
        return self.best_weights.state_dict()

    def load_state_dict(self, state_dict: PlainDict) -> None:
        self.best_weights.load_state_dict(state_dict)


@planned_for
class LastValidation(Callback):
    """Makes a Trainer validate the last weights, so that they can be selected as the best."""

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        """Make `trainer` validate after its last step or epoch, even if that is off schedule."""
        is_last_step = trainer.global_step == trainer.max_steps
        if is_last_step and not trainer.is_last_batch:
            trainer.should_stop = True  # Lightning validates before such a stop
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.check_val_every_n_epoch and (is_last_epoch or is_last_step):
            trainer.check_val_every_n_epoch = 1
