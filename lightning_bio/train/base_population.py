"""The members of a model in training: which are active, when each stops, and its final weights.

The training loop calls the public methods of `BasePopulation`. Under a Trainer, its hooks call the
same methods.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities.types import EVAL_DATALOADERS, TRAIN_DATALOADERS
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_bio.batches import Batches, Samples, compute_permutation
from lightning_bio.declarations import find_unplanned_override, planned_for
from lightning_bio.errors import InputError
from lightning_bio.metrics import check_callback_mode
from lightning_bio.migrations import PlainDict
from lightning_bio.train.steps import Batch, TaskSteps
from lightning_bio.train.stopping import MemberStopping, Snapshot, take_snapshot
from lightning_bio.train.supervised import Supervised


class MemberBatch(NamedTuple):
    """A batch in which each member has its own samples. Both tensors are (members, batch, ...)."""

    x: Tensor
    y: Tensor


class MemberBatches(Batches):
    """Iterates over `loaders`, one per member, in lockstep. Equal loaders form one feed."""

    def __init__(self, loaders: Sequence[Batches]) -> None:
        first_loader = loaders[0]
        if any(loader.sizes != first_loader.sizes for loader in loaders):
            raise InputError("the members' data must have equal sample counts and batch sizes")
        super().__init__(first_loader.samples, 1)
        self.sizes = first_loader.sizes
        self._member_loaders = loaders
        self.select_members(range(len(loaders)))

    def select_members(self, members: Sequence[int]) -> None:
        """Serve only `members`, in that order, from the next epoch on."""
        loaders = [self._member_loaders[member] for member in members]
        self._feed_loaders = list(dict.fromkeys(loaders))
        indices_by_loader = {loader: index for index, loader in enumerate(self._feed_loaders)}
        self._feed_indices = [indices_by_loader[loader] for loader in loaders]
        device = self.samples.y.device
        self._feed_index_tensor = torch.tensor(self._feed_indices, device=device)
        self._rows = torch.stack([feed.rows for feed in self.feeds]).to(device)
        self._labels = torch.stack([feed.y[feed.rows.to(device)] for feed in self.feeds])

    @property
    def feeds(self) -> list[Samples]:
        return [loader.samples for loader in self._feed_loaders]

    def get_feed_index(self, member: int) -> int:
        return self._feed_indices[member]

    def draw_epoch_order(self) -> tuple[Tensor, Tensor]:
        seeds = [loader.sampler.seed for loader in self._feed_loaders]
        epoch = self.sampler.epoch
        self.sampler.epoch += 1
        orders = {seed: compute_permutation(len(self.samples), seed, epoch) for seed in set(seeds)}
        order = torch.stack([orders[seed] for seed in seeds]).to(self._rows.device)
        feed_indices = torch.arange(len(order), device=order.device)[:, None]
        return self._rows.gather(1, order), self._labels[feed_indices, order]

    def gather_batch(self, rows: Tensor, labels: Tensor) -> MemberBatch:
        feed_inputs = [
            feed.x.index_select(0, feed_rows)
            for feed, feed_rows in zip(self.feeds, rows.unbind(), strict=True)
        ]
        inputs = torch.stack([feed_inputs[index] for index in self._feed_indices])
        return MemberBatch(inputs, labels[self._feed_index_tensor])


@planned_for
class MemberData(LightningDataModule):
    """Gives each member of a `Population` its own data, such as a fold.

    Args:
        sets: One built-in DataModule per member. Several members may share an instance.
    """

    def __init__(self, sets: Sequence[Any]) -> None:
        super().__init__()
        for data in dict.fromkeys(sets):
            if name := find_unplanned_override(data, LightningDataModule, ["prepare_data"]):
                raise InputError(f"MemberData would skip the {name} of {type(data).__name__}")
        self.sets = sets
        self._active = list(range(len(sets)))
        self._loaders: dict[str, MemberBatches] = {}

    def prepare_data(self) -> None:
        """Call `prepare_data` once for each distinct DataModule."""
        for data in dict.fromkeys(self.sets):
            data.prepare_data()

    def setup(self, stage: str) -> None:
        """Set up each distinct DataModule for `stage`, with this one's trainer."""
        for data in dict.fromkeys(self.sets):
            data.trainer = self.trainer
            data.setup(stage)

    def select_members(self, members: Sequence[int]) -> None:
        """Make all existing and future loaders serve only `members`."""
        self._active = list(members)
        for loader in self._loaders.values():
            loader.select_members(members)

    def train_dataloader(self) -> MemberBatches:
        return self._build_member_batches("train")

    def val_dataloader(self) -> MemberBatches:
        return self._build_member_batches("val")

    def test_dataloader(self) -> MemberBatches:
        return self._build_member_batches("test")

    def _build_member_batches(self, stage: str) -> MemberBatches:
        loaders_by_data = {
            data: getattr(data, f"{stage}_dataloader")() for data in dict.fromkeys(self.sets)
        }
        loader = MemberBatches([loaders_by_data[data] for data in self.sets])
        loader.select_members(self._active)
        self._loaders[stage] = loader
        return loader


class BasePopulation(TaskSteps):
    """A model that trains several `members` at once, and ends each of them separately.

    After training, the members hold their final weights, and `metrics` has each one's last metrics.
    If a Trainer has one logger per member, each member logs to its own.

    Args:
        stopping: Each member stops by its own copy of this, and ends with its best weights.
    """

    row_members: list[int]
    """The index of the member in each row of the model's outputs."""
    ended_members: dict[int, PlainDict]
    """For each member that has ended, its checkpoint's entries at that time. A member that is in
    `row_members` too is masked: its row is computed, and ignored."""

    def __init__(self, members: Sequence[Supervised], stopping: EarlyStopping | None) -> None:
        super().__init__()
        if stopping:
            check_callback_mode(stopping.monitor, stopping.mode)
        self.members = tuple(members)  # not submodules: a subclass holds the weights that train
        self.stopping = stopping
        self.metrics: list[dict[str, float]] = [{} for _ in members]
        self._member_data: MemberData | None = None

    @property
    def active_members(self) -> list[int]:
        """The members that have not ended."""
        return [member for member in self.row_members if member not in self.ended_members]

    @abstractmethod
    def build_optimizer(self, step_count: float) -> PlainDict:
        """Return the result of `configure_optimizers`, for training of `step_count` steps."""

    @abstractmethod
    def prepare_members(self, optimizer: Optimizer, batches: TRAIN_DATALOADERS) -> None:
        """Call each active member's `prepare_training` on its part of the training `batches`."""

    @abstractmethod
    def get_optimizer_entries(
        self, member: int, optimizer: Optimizer, schedulers: Sequence[LRScheduler]
    ) -> PlainDict:
        """Return `optimizer_states` and `lr_schedulers` for the checkpoint of `member`."""

    def remove_ended_members(self, optimizer: Optimizer) -> None:
        """Drop the rows of ended members from the model and `optimizer`. Some member is active."""
        raise NotImplementedError

    def should_remove_ended_members(self, epoch_count: int, sample_count: int) -> bool:
        """Return whether to remove the ended members after `epoch_count` epochs, or mask them.

        Args:
            sample_count: The number of training samples in an epoch.
        """
        return len(self.active_members) < len(self.row_members)

    def verify_members(self, epoch_count: int | None) -> None:
        """Raise if the members no longer train as they would alone.

        Args:
            epoch_count: The number of epochs so far, or None at the end of training.
        """

    def get_rng_states(self, member: int) -> dict[str, Tensor] | None:
        """Return the generator states of `member` by device type, if it has its own."""
        return None

    def clip_member_gradients(self, max_norm: float) -> None:
        """Clip the norm of each member's gradient to `max_norm`, separately."""
        nn.utils.clip_grad_norm_(self.parameters(), max_norm)

    def attach_data(self, data: object) -> None:
        """Adapt the members' tasks to `data`, a DataModule or None."""
        self._member_data = data if isinstance(data, MemberData) else None
        data_sets = self._member_data.sets if self._member_data else [data] * len(self.members)
        if len(data_sets) != len(self.members):
            raise InputError(f"there are {len(self.members)} models, but data for {len(data_sets)}")
        for member, member_data in zip(self.members, data_sets, strict=True):
            member.adapt_task_to(member_data)
        other_stage_details = self.details
        self._set_row_members(self.row_members)
        self.details = other_stage_details

    def update_stopping(self, epoch: int, is_validated: bool) -> list[int]:
        """Apply early stopping to the metrics of `epoch`, and return the members that stop."""
        if not self.stopping:
            return []
        monitor = self.stopping.monitor
        has_score = is_validated or not monitor.startswith("val")
        for member in self.active_members:
            score = self.metrics[member][monitor] if has_score else None
            self.stoppings[member].update(score, epoch, partial(self._take_snapshot, member))
        return [member for member in self.active_members if self.stoppings[member].should_stop]

    def end_member(self, member: int, entries: Mapping[str, object]) -> None:
        """End the training of `member`. `entries` has at least its number of epochs, `epoch`."""
        self.ended_members[member] = dict(entries)

    def finalize_members(
        self, validation_batches: EVAL_DATALOADERS | None, training_batches: TRAIN_DATALOADERS
    ) -> None:
        """Load each member's best weights, calibrate it, and restore all rows for evaluation.

        Calibration uses `validation_batches` or, if there are none, `training_batches`.
        """
        for index, member in enumerate(self.members):
            self.stoppings[index].best_weights.end_training(member)
            member_validation = validation_batches
            member_training = training_batches
            if self._member_data and validation_batches:
                member_validation = self._member_data.sets[index].val_dataloader()
            elif self._member_data:
                member_training = self._member_data.sets[index].train_dataloader()
            member.finalize_training(member_validation)
            member.fit_logit_offsets(member_validation, member_training)
        self._load_final_members()

    def get_masked_rows(self) -> set[int]:
        return {row for row, member in enumerate(self.row_members) if member in self.ended_members}

    def get_epoch_count(self, member: int) -> int:
        """Return the number of epochs for which `member` has trained."""
        if member in self.ended_members:
            return self.ended_members[member]["epoch"]
        return self.current_epoch

    def _take_snapshot(self, member: int) -> Snapshot:
        return take_snapshot(self.members[member])

    def _load_final_members(self) -> None:
        """Make the model compute all members, with the weights that they hold now."""
        self._set_row_members(range(len(self.members)))

    def _reset_members(self) -> None:
        self.stoppings = [MemberStopping(self.stopping) for _ in self.members]
        self.ended_members = {}
        self._is_validated = False
        self._set_row_members(range(len(self.members)))

    def _set_row_members(self, members: Sequence[int]) -> None:
        self.row_members = list(members)
        tasks = [self.members[member].task for member in members]
        self.task = type(tasks[0]).merge_tasks(tasks) if len(tasks) > 1 else tasks[0]
        self.reset_scores(len(members))
        if self._member_data:
            self._member_data.select_members(members)

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        """Attach the trainer's data, after resetting the members if `stage` is "fit"."""
        if stage == "fit":  # the members may have been changed, or trained, since
            self._reset_members()
        self.attach_data(getattr(self.trainer, "datamodule", None))

    def teardown(self, stage: str) -> None:
        """Release the members' data."""
        self._member_data = None

    def on_train_start(self) -> None:
        """Call `prepare_members` with the trainer's optimizer and training loader."""
        self.prepare_members(self.trainer.optimizers[0], self.trainer.train_dataloader)

    def on_validation_epoch_end(self) -> None:
        """Log the validation metrics, and mark the epoch as validated unless sanity checking."""
        super().on_validation_epoch_end()
        self._is_validated = not self.trainer.sanity_checking

    def on_train_epoch_end(self) -> None:
        """Log the metrics, and end the members that stop early, or the fit if all do."""
        super().on_train_epoch_end()
        epoch_count = self.current_epoch + 1
        self.verify_members(epoch_count)
        stopped = self.update_stopping(self.current_epoch, self._is_validated)
        self._is_validated = False
        if stopped == self.active_members:
            self.trainer.should_stop = True
        elif stopped and epoch_count >= (self.trainer.min_epochs or 0):
            for member in stopped:
                self.end_member(member, {"epoch": epoch_count})
            self.remove_ended_members(self.trainer.optimizers[0])

    def on_fit_end(self) -> None:
        """End the members that are still active, and finalize all members."""
        self.verify_members(None)
        for member in self.active_members:
            self.end_member(member, {"epoch": self.current_epoch})
        self.finalize_members(self.trainer.val_dataloaders, self.trainer.train_dataloader)

    def on_save_checkpoint(self, checkpoint: PlainDict) -> None:
        """Add the row order, the ended members and the stopping states to `checkpoint`."""
        checkpoint["population"] = {
            "row_members": self.row_members,
            "ended": {
                member: {**entries, "state_dict": self.members[member].state_dict()}
                for member, entries in self.ended_members.items()
            },
            "stoppings": [stopping.state_dict() for stopping in self.stoppings],
        }

    def on_load_checkpoint(self, checkpoint: PlainDict) -> None:
        """Restore the stopping states, ended members and row order from `checkpoint`."""
        if not (state := checkpoint.get("population")):
            return
        for stopping, stopping_state in zip(self.stoppings, state["stoppings"], strict=False):
            stopping.load_state_dict(stopping_state)
        self.ended_members = {member: dict(entries) for member, entries in state["ended"].items()}
        for member, entries in self.ended_members.items():
            self.members[member].to(self.dtype).load_state_dict(entries.pop("state_dict"))
        all_members = range(len(self.members))
        active_members = [member for member in all_members if member not in self.ended_members]
        self._set_row_members(state.get("row_members", active_members or all_members))

    def log_epoch_metrics(self, metrics: dict[str, Tensor]) -> None:
        """Store each member's value of `metrics`, and log it to its own logger or by prefix."""
        columns = {name: values.tolist() for name, values in metrics.items()}
        for member, *values in zip(self.row_members, *columns.values(), strict=True):
            member_metrics = dict(zip(columns, values, strict=True))
            self.metrics[member].update(member_metrics)
            if len(self.loggers) == len(self.members):
                self.loggers[member].log_metrics(member_metrics, step=self.get_epoch_count(member))
            else:
                self.log_dict({f"{member}/{name}": value for name, value in member_metrics.items()})


class SingleNetwork(BasePopulation):
    """A population of one, which trains `model` in place and so needs no stackable network."""

    def __init__(self, model: Supervised, stopping: EarlyStopping | None = None) -> None:
        super().__init__([model], stopping)
        self.model = model
        self._reset_members()

    def compute_outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.model.compute_outputs_and_targets(batch)

    def build_optimizer(self, step_count: float) -> PlainDict:
        config = self.model.get_optimizer_config()
        return config.build_optimizer(self.model.get_trained_parameters(), step_count)

    def prepare_members(self, optimizer: Optimizer, batches: TRAIN_DATALOADERS) -> None:
        self.model.prepare_training(batches)
        self._set_row_members([0])  # `prepare_training` may replace the task

    def get_optimizer_entries(
        self, member: int, optimizer: Optimizer, schedulers: Sequence[LRScheduler]
    ) -> PlainDict:
        return {
            "optimizer_states": [optimizer.state_dict()],
            "lr_schedulers": [scheduler.state_dict() for scheduler in schedulers],
        }
