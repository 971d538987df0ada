"""Obstacles: the reasons why a model cannot use the training loop, a population or a kernel.

Each `find_` function returns the first obstacle, or None. Anything that is not known to be safe is
an obstacle. The text of an obstacle becomes part of a run's tag `plan`.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch import Tensor, nn
from torch.optim import lr_scheduler

from lightning_bio.batches import Samples
from lightning_bio.declarations import find_unplanned_override, is_planned_for
from lightning_bio.internals import find_hook, has_global_optimizer_hook
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.nn import GliaLSTMLayer, GliaRNNLayer, SingleBranchNeuron
from lightning_bio.nn.dispatch import describe_attached_code
from lightning_bio.optim.stepping import ELEMENTWISE_OPTIMIZERS
from lightning_bio.train.supervised import Supervised
from lightning_bio.train.tasks import TASKS, Regression

# Every training path calls these methods for each network, so an override of one is no obstacle.
_PER_NETWORK_METHODS = (
    *("make_network", "build", "adapt_to", "adapt_task_to", "apply_target_summary"),
    *("prepare_data", "prepare_training", "finalize_training", "build_artifacts"),
    *("is_calibrated_after_training", "fit_logit_offsets"),
)
# The Trainer options that `TrainingLoop` implements, or that do not affect training.
_LOOP_OPTIONS = {
    *("accelerator", "devices", "benchmark", "deterministic", "default_root_dir", "callbacks"),
    *("enable_checkpointing", "enable_progress_bar", "log_every_n_steps", "logger", "precision"),
    *("accumulate_grad_batches", "gradient_clip_algorithm", "gradient_clip_val"),
    *("limit_test_batches", "limit_train_batches", "limit_val_batches"),
    *("max_epochs", "max_steps", "max_time", "min_epochs", "min_steps"),
    *("check_val_every_n_epoch", "num_sanity_val_steps", "val_check_interval"),
}
_LOOP_PRECISIONS = ("32-true", "64-true", "bf16-mixed")
# The members of a population would share one time limit, and a logger would mix their metrics.
_UNSTACKABLE_OPTIONS = ("max_time", "logger")
# On two cores, a grouped convolution took 2.7 times as long as the members' separate ones.
_COMPUTE_BOUND_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, GliaLSTMLayer, GliaRNNLayer)


class InMemoryData(Protocol):
    """The attributes of a `SupervisedData` that planning reads."""

    samples: Mapping[str, Samples]
    input_shape: tuple[int, ...]
    batch_size: int
    evaluation_batch_size: int
    augment: list[object]


def is_in_memory(data: object) -> TypeGuard[InMemoryData]:
    """Return whether `data` holds its samples as tensors, as opposed to a user's data loaders."""
    return hasattr(data, "samples")


def find_user_code(model: LightningModule) -> str | None:
    """Describe any code of `model` that only a Trainer is sure to run."""
    if not isinstance(model, Supervised):
        return f"{type(model).__name__} has its own training step"
    if name := find_unplanned_override(model, Supervised, _PER_NETWORK_METHODS):
        return f"{type(model).__name__} has its own {name}"
    if not model.automatic_optimization:
        return "manual optimisation"
    return _find_attached_code(model) or _find_optimizer_obstacle(model)


def find_user_data_code(data: object) -> str | None:
    """Describe an overridden hook of `data`, a DataModule, that only a Trainer would call."""
    if not isinstance(data, LightningDataModule):
        return None
    if name := find_unplanned_override(data, LightningDataModule, _PER_NETWORK_METHODS):
        return f"{type(data).__name__} has its own {name}"
    return None


def find_user_callback(trainer: Trainer) -> str | None:
    """Describe a callback of `trainer` whose hooks the training loop would skip."""
    for callback in _get_callbacks(trainer):
        # The loop implements these two, which inspect no single step and change no weight.
        if type(callback) in (EarlyStopping, Timer):
            continue
        if find_unplanned_override(callback, Callback, ("state_key",)):
            return f"the callback {type(callback).__name__}"
    return None


def find_loop_obstacle(
    model: LightningModule, data: object, trainer: Trainer, options: Mapping[str, Any]
) -> str | None:
    """Return why `model` needs a Trainer, or None if `TrainingLoop` can train it on `data`.

    Args:
        options: The options of `trainer` that are not its defaults.
    """
    if obstacle := find_user_code(model):
        return obstacle
    assert isinstance(model, Supervised)
    if not is_in_memory(data):
        return "its data come from loaders"
    if obstacle := find_user_data_code(data) or find_user_callback(trainer):
        return obstacle
    if has_global_optimizer_hook():
        return "a global hook on the optimizer"
    if obstacle := _find_option_obstacle(trainer, options):
        return obstacle
    return _find_stopping_obstacle(model, data, trainer, options)


def find_stacking_obstacle(
    model: LightningModule, data: object, trainer: Trainer, options: Mapping[str, object]
) -> str | None:
    """Return why `model` must train alone, apart from what `check_stacking` finds in its layers."""
    if obstacle := find_loop_obstacle(model, data, trainer, options):
        return obstacle
    assert isinstance(model, Supervised)
    assert is_in_memory(data)
    for name in _UNSTACKABLE_OPTIONS:
        if options.get(name):
            return f"trainer.{name}"
    if _has_random_inputs(data):
        return "its data change at random"
    if has_convolution_or_recurrence(model):
        return "convolutional and recurrent networks are no faster in a population"
    return find_unstackable_state(model)


def has_convolution_or_recurrence(model: nn.Module) -> bool:
    return any(isinstance(module, _COMPUTE_BOUND_TYPES) for module in model.modules())


def find_unstackable_state(model: Supervised) -> str | None:
    """Describe what a stack would omit: state outside the network of `model`, or a custom task."""
    if len(model.state_dict()) != len(model.network.state_dict()):
        return "the model has state outside its network"
    if type(model.task) not in TASKS:
        return f"its own task, {type(model.task).__name__}"
    return None


def find_swarm_obstacle(model: Any, x: Tensor) -> str | None:
    """Return why the swarm kernel cannot compute the errors of `model`, a `Branched`, on `x`."""
    is_single_branch = type(model.network.neuron) is SingleBranchNeuron
    if not (is_single_branch and is_planned_for(model.compute_errors)):
        return f"the kernel does not know the errors of {type(model).__name__}"
    if isinstance(model.task, Regression):
        return "the kernel knows no numeric targets of a swarm"
    return None if can_use_kernels(x) else "the kernel needs float32 on a CPU"


def _get_callbacks(trainer: Trainer) -> list[Callback]:
    return getattr(trainer, "callbacks", [])  # a public attribute that `Trainer` does not declare


def _find_attached_code(model: Supervised) -> str | None:
    """Describe a hook or a replaced `forward` on any module or parameter of `model`."""
    for path, module in model.named_modules():
        parameter_hooks = filter(None, map(find_hook, module.parameters(recurse=False)))
        code = describe_attached_code(module) or next(parameter_hooks, None)
        if not code:
            continue
        if "global" in code:
            return code
        if not path:
            return f"{code} on the model"
        if path == "network":
            return f"{code} on the network"
        return f"{code} on {path.replace('network.', 'layer ', 1)}"
    return None


def _find_optimizer_obstacle(model: Supervised) -> str | None:
    """Return the optimizer or schedule of `model` that is unsupported, or None."""
    config = model.get_optimizer_config()
    if not model.swarm_size and config.optimizer not in ELEMENTWISE_OPTIMIZERS:
        return f"the optimizer {config.optimizer.__name__}"
    if not config.schedule:
        return None
    is_torch_scheduler = config.schedule in vars(lr_scheduler).values()
    if not is_torch_scheduler or config.schedule is lr_scheduler.ReduceLROnPlateau:
        return f"the schedule {config.schedule.__name__}"
    return None


def _find_option_obstacle(trainer: Trainer, options: Mapping[str, object]) -> str | None:
    """Name an option of `trainer` that the training loop does not implement at its value."""
    for name, value in options.items():
        if name not in _LOOP_OPTIONS and value is not False:
            return f"trainer.{name}"
    if trainer.world_size > 1:
        return "trainer.devices"
    if trainer.precision not in _LOOP_PRECISIONS:
        return "trainer.precision"
    if trainer.check_val_every_n_epoch is None:
        return "trainer.check_val_every_n_epoch"
    is_time_interval = not isinstance(options.get("val_check_interval"), int | float | None)
    is_accumulating = trainer.accumulate_grad_batches > 1
    if is_time_interval or (is_accumulating and not _has_one_validation_per_epoch(trainer)):
        return "trainer.val_check_interval"
    timer_count = sum(isinstance(callback, Timer) for callback in _get_callbacks(trainer))
    implicit_timer_count = 1 if "max_time" in options else 0
    if timer_count > implicit_timer_count:
        return "the callback Timer"
    return None


def _find_stopping_obstacle(
    model: Supervised, data: InMemoryData, trainer: Trainer, options: Mapping[str, Any]
) -> str | None:
    """Return an obstacle unless the loop can apply the early stopping of `trainer`.

    The loop supports one `EarlyStopping` that checks a built-in metric between epochs.
    """
    callbacks = trainer.early_stopping_callbacks
    if not callbacks:
        return None
    specs = options.get("callbacks") or []
    # `EarlyStopping` has no public attribute for this option.
    has_custom_check_time = any(
        spec.get("init_args", {}).get("check_on_train_epoch_end") is not None
        for spec in (specs if isinstance(specs, list) else [specs])
    )
    stage, _, metric = callbacks[0].monitor.partition("/")
    if stage == "val":
        is_logged = bool(trainer.limit_val_batches and len(data.samples["val"]))
    else:
        is_logged = stage == "train" and trainer.check_val_every_n_epoch == 1
    is_supported = (
        len(callbacks) == 1
        and is_logged
        and metric in model.task.directions
        and _has_one_validation_per_epoch(trainer)
        and not (has_custom_check_time or trainer.min_steps)
    )
    return None if is_supported else "this early stopping cannot be applied to each member"


def _has_one_validation_per_epoch(trainer: Trainer) -> bool:
    return isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1


def _has_random_inputs(data: InMemoryData) -> bool:
    """Return whether reading a batch of `data` draws random numbers, which members would share."""
    samples = data.samples["train"]
    if data.augment:
        return True
    if isinstance(samples.x, Tensor):
        return False
    with torch.random.fork_rng([]):
        initial_state = torch.get_rng_state()
        first_batch = samples.x.index_select(0, samples.rows[:8])
        second_batch = samples.x.index_select(0, samples.rows[:8])
        is_state_unchanged = torch.equal(initial_state, torch.get_rng_state())
        return not (is_state_unchanged and torch.equal(first_batch, second_batch))
