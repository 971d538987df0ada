"""Saving a `TrainingLoop` as a Lightning checkpoint, and resuming it from one."""

import lightning
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device

from lightning_bio.errors import InputError
from lightning_bio.migrations import PlainDict
from lightning_bio.train.base_population import MemberData
from lightning_bio.train.loop import TrainingLoop
from lightning_bio.train.loop_state import LoopCounters
from lightning_bio.train.supervised import LAYER_STATE

_TRAINING_KEYS = ("epoch", "global_step", "loops", "optimizer_states", "lr_schedulers")


def build_checkpoint(loop: TrainingLoop) -> PlainDict:
    """Return the checkpoint from which `load_checkpoint` resumes `loop` after this epoch.

    For a population of one, it is that member's own checkpoint.
    """
    population = loop.population
    entries = loop.counters.get_checkpoint_entries(loop.scheduler_interval, is_final=False)
    if len(population.members) == 1:
        entries |= population.get_optimizer_entries(0, loop.optimizer, loop.schedulers)
        return _build_member_checkpoint(loop, 0, entries)
    checkpoint = {
        **entries,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": population.state_dict(),
        "optimizer_states": [loop.optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict() for scheduler in loop.schedulers],
        **_get_data_entries(loop.data),
    }
    population.on_save_checkpoint(checkpoint)
    return checkpoint


def build_final_checkpoint(loop: TrainingLoop, member: int) -> PlainDict:
    """Return the checkpoint that a Trainer would save after training `member` alone."""
    ended = loop.population.ended_members[member]
    entries: PlainDict = {"lr_schedulers": []}
    entries |= {key: ended[key] for key in _TRAINING_KEYS if key in ended}
    checkpoint = _build_member_checkpoint(loop, member, entries)
    if loop.options.device.type != "cpu":
        return move_data_to_device(checkpoint, "cpu")
    return checkpoint


def load_checkpoint(loop: TrainingLoop, checkpoint: PlainDict) -> None:
    """Restore `loop` from a checkpoint of `build_checkpoint`, or of a Trainer."""
    if "optimizer_states" not in checkpoint:
        raise InputError("the checkpoint holds only weights; fine-tune it with --start_from")
    population = loop.population
    if len(population.members) == 1:
        # The weights are loaded again, since the model now has the dtype of `trainer.precision`.
        model = population.members[0]
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
        population.stoppings[0].load_callback_states(checkpoint.get("callbacks", {}))
    else:
        if data_state := checkpoint.get(type(loop.data).__qualname__):
            loop.data.load_state_dict(data_state)
        population.on_load_checkpoint(checkpoint)
        population.load_state_dict(checkpoint["state_dict"])
        loop.configure_optimizer()  # for the rows that the population has now
    loop.optimizer.load_state_dict(checkpoint["optimizer_states"][0])
    for scheduler, state in zip(loop.schedulers, checkpoint["lr_schedulers"], strict=False):
        scheduler.load_state_dict(state)
    loop.counters = LoopCounters.from_checkpoint(checkpoint)


def _build_member_checkpoint(
    loop: TrainingLoop, member: int, training_entries: PlainDict
) -> PlainDict:
    """Return a Lightning checkpoint of `member` alone, including `training_entries`."""
    model = loop.population.members[member]
    data = loop.data.sets[member] if isinstance(loop.data, MemberData) else loop.data
    callback_states = loop.population.stoppings[member].get_callback_states()
    if loop.options.max_seconds != float("inf"):
        callback_states |= loop.counters.get_timer_state()
    return {
        **training_entries,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": model.state_dict(),
        "callbacks": callback_states,
        model.CHECKPOINT_HYPER_PARAMS_NAME: "kwargs",
        model.CHECKPOINT_HYPER_PARAMS_KEY: dict(model.hparams),
        **_get_data_entries(data),
        LAYER_STATE: model.get_changed_layer_state(),
    }


def _get_data_entries(data: LightningDataModule) -> PlainDict:
    entries: PlainDict = {}
    if data.hparams:
        entries[data.CHECKPOINT_HYPER_PARAMS_NAME] = "kwargs"
        entries[data.CHECKPOINT_HYPER_PARAMS_KEY] = dict(data.hparams)
    if state := data.state_dict():
        entries[type(data).__qualname__] = state
    return entries
