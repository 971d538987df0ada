"""The training loop's counters, and their form in a Lightning checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lightning_bio.migrations import PlainDict

_STAGES = ("ready", "completed", "started", "processed")
_TIMER_KEY = "Timer"


@dataclass
class LoopCounters:
    """The progress of training. The fields named `epoch_…_count` count within the latest epoch.

    Attributes:
        epoch_count: The epochs that have begun.
        validation_batch_count: The batches of the latest validation.
        seconds: The training time, including that before a resumption.
    """

    epoch_count: int = 0
    step_count: int = 0
    batch_count: int = 0
    epoch_step_count: int = 0
    epoch_batch_count: int = 0
    epoch_validation_batch_count: int = 0
    validation_batch_count: int = 0
    is_epoch_complete: bool = True
    seconds: float = 0.0

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Read the counters from the loop and timer states of a Lightning `checkpoint`."""
        state = checkpoint["loops"]["fit_loop"]
        batches = state["epoch_loop.batch_progress"]
        steps = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        validation_batches = state["epoch_loop.val_loop.batch_progress"]
        timer = checkpoint.get("callbacks", {}).get(_TIMER_KEY, {})
        return cls(
            epoch_count=state["epoch_progress"]["current"]["started"],
            step_count=checkpoint["global_step"],
            batch_count=batches["total"]["processed"],
            epoch_step_count=steps["current"]["completed"],
            epoch_batch_count=batches["current"]["processed"],
            epoch_validation_batch_count=validation_batches["total"]["completed"],
            validation_batch_count=validation_batches["current"]["completed"],
            is_epoch_complete=batches["is_last_batch"] or not checkpoint["global_step"],
            seconds=timer.get("time_elapsed", {}).get("train", 0.0),
        )

    def begin_epoch(self, epoch_length: int) -> None:
        """Begin the next epoch, or continue one that ended before its `epoch_length` batches."""
        if self.is_epoch_complete or self.epoch_batch_count >= epoch_length:
            self.epoch_count += 1
            self.epoch_step_count = 0
            self.epoch_batch_count = 0
            self.epoch_validation_batch_count = 0
        self.is_epoch_complete = False

    def add_steps(self, step_count: int, batch_count: int, completes_epoch: bool) -> None:
        self.step_count += step_count
        self.epoch_step_count += step_count
        self.batch_count += batch_count
        self.epoch_batch_count += batch_count
        self.is_epoch_complete = completes_epoch

    def add_validation(self, batch_count: int) -> None:
        self.validation_batch_count = batch_count
        self.epoch_validation_batch_count += batch_count

    def get_timer_state(self) -> PlainDict:
        """Return the entry of Lightning's `Timer` in a checkpoint's `callbacks`."""
        return {_TIMER_KEY: {"time_elapsed": {"train": self.seconds}}}

    def get_checkpoint_entries(
        self, scheduler_interval: str | None, is_final: bool = True
    ) -> PlainDict:
        """Return a checkpoint's `epoch`, `global_step` and `loops`.

        Args:
            scheduler_interval: "step", "epoch", or None if there is no scheduler.
            is_final: Whether training has ended. Before that, a Trainer's checkpoint at the end of
                an epoch does not count that epoch as completed.
        """
        completed_epochs = self.epoch_count if is_final else self.epoch_count - 1
        epochs = _format_progress(self.epoch_count, self.epoch_count)
        for counts in epochs.values():
            counts["completed"] = completed_epochs
        scheduler_steps = (0, 0)
        if scheduler_interval == "step":
            scheduler_steps = (self.step_count, self.epoch_step_count)
        elif scheduler_interval == "epoch" and self.step_count:
            is_complete = int(self.is_epoch_complete)
            scheduler_steps = (self.epoch_count - 1 + is_complete, is_complete)
        optimizer_steps = {
            "step": _format_progress(self.step_count, self.epoch_step_count, 2),
            "zero_grad": _format_progress(self.step_count, self.epoch_step_count, 3),
        }
        fit_loop = {
            "state_dict": {},
            "epoch_loop.state_dict": {"_batches_that_stepped": self.step_count},
            "epoch_loop.batch_progress": {
                **_format_progress(self.batch_count, self.epoch_batch_count),
                "is_last_batch": self.is_epoch_complete and self.step_count > 0,
            },
            "epoch_loop.scheduler_progress": _format_progress(*scheduler_steps, 2),
            "epoch_loop.automatic_optimization.state_dict": {},
            "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer_steps},
            "epoch_loop.manual_optimization.state_dict": {},
            "epoch_loop.manual_optimization.optim_step_progress": _format_progress(0, 0, 2),
            "epoch_loop.val_loop.state_dict": {},
            "epoch_loop.val_loop.batch_progress": {
                **_format_progress(self.epoch_validation_batch_count, self.validation_batch_count),
                "is_last_batch": self.validation_batch_count > 0,
            },
            "epoch_progress": epochs,
        }
        unused = _format_progress(0, 0)
        evaluation_loop = {"state_dict": {}, "batch_progress": {**unused, "is_last_batch": False}}
        loops = {
            "fit_loop": fit_loop,
            "validate_loop": evaluation_loop,
            "test_loop": evaluation_loop,
            "predict_loop": {"state_dict": {}, "batch_progress": unused},
        }
        return {"epoch": completed_epochs, "global_step": self.step_count, "loops": loops}


def _format_progress(total: int, current: int, stage_count: int = 4) -> dict[str, dict[str, int]]:
    """Return one of Lightning's progress records, with the first `stage_count` of its stages."""
    stages = _STAGES[:stage_count]
    return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}
