"""A config's Trainer, default stopping rule, optimizer and schedule.

Unless the config sets a limit, training ends once the validation score stops improving. The Trainer
is customized through its public API only.
"""

import json
import math
import signal
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_bio import slurm
from lightning_bio.config.resolving import (
    DEFAULT_EPOCHS,
    TRAINER_LIMITS,
    import_class,
    instantiate_section,
    list_callbacks,
)
from lightning_bio.data import SupervisedData
from lightning_bio.declarations import is_planned_for, planned_for
from lightning_bio.errors import InputError
from lightning_bio.hardware import select_gpus
from lightning_bio.metrics import get_direction, has_direction
from lightning_bio.models import Supervised
from lightning_bio.models.branched import Branched
from lightning_bio.plain_config import Config, get_class_name
from lightning_bio.tracking.run_log import RunLog
from lightning_bio.train.optimizer_config import (
    ADAM_OPTIONS,
    OptimizerConfig,
    reject_changed_options,
)
from lightning_bio.train.tasks import Classification, Regression

MAX_DEFAULT_EPOCHS = 500
# The default patience lasts about this many steps, since a small table's epoch has only a few.
_PATIENCE_STEPS = 600
_MIN_PATIENCE = 5
_MAX_PATIENCE = 50
_LOADER_PATIENCE = 10
_MIN_DELTA = 2e-3
# A squared error can fall by powers of ten and still matter.
_MIN_SQUARED_ERROR_DELTA = 1e-4

_DISTRIBUTED_OPTIONS = frozenset({"devices", "num_nodes", "strategy", "plugins"})
# A Trainer with one of these has state of its own, or sets global state as it is built.
_UNSHAREABLE_OPTIONS = _DISTRIBUTED_OPTIONS | {"logger", "profiler", "benchmark", "deterministic"}
_EARLY_STOPPING_PATHS = (
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.early_stopping.EarlyStopping",
)


def add_default_stopping(
    config: Config, model: LightningModule, data: LightningDataModule | None
) -> Config:
    """Return `config` with the epoch limit and the `EarlyStopping` that it implies.

    The result is not stored, so that a limit which is given later, as to a resumed run, replaces
    these defaults.
    """
    options = dict(config["trainer"])
    patience = model.patience if isinstance(model, Supervised) else None
    has_limit = bool(TRAINER_LIMITS & options.keys())
    has_early_stopping = bool(list_callbacks(config, EarlyStopping))
    if patience and has_early_stopping:
        raise InputError("model.patience and an EarlyStopping callback are mutually exclusive")
    if has_limit and not patience:
        return config
    if not has_limit:
        if isinstance(model, Supervised) and model.lr_decay != 1:
            raise InputError("model.lr_decay needs the total step count; set --trainer.max_epochs")
        options["max_epochs"] = max(MAX_DEFAULT_EPOCHS, options.get("min_epochs") or 0)
    if isinstance(model, Supervised) and not has_early_stopping:
        if init_args := _build_stopping_options(config, model, data):
            spec = {
                "class_path": "lightning.pytorch.callbacks.EarlyStopping",
                "init_args": init_args,
            }
            options["callbacks"] = [*list_callbacks(config), spec]
        elif not has_limit:
            options["max_epochs"] = DEFAULT_EPOCHS
    return {**config, "trainer": options}


def _build_stopping_options(
    config: Config, model: Supervised, data: LightningDataModule | None
) -> Config | None:
    """Return the arguments of the default `EarlyStopping` for `model` on `data`.

    Return None if `model` overrides the step that would log the monitored metric.
    """
    if isinstance(data, SupervisedData):
        has_validation = len(data.samples["val"]) > 0
    else:
        has_validation = is_overridden("val_dataloader", data or model)
    stage = "val" if has_validation and config["trainer"].get("limit_val_batches") != 0 else "train"
    step_name = "validation_step" if stage == "val" else "training_step"
    step = getattr(type(model), step_name)
    if step is not getattr(Supervised, step_name) and not is_planned_for(step):
        return None
    monitor = f"{stage}/loss"
    if model.swarm_size and isinstance(model.task, Classification):  # its outputs are not logits
        monitor = "val/balanced_accuracy" if stage == "val" else "train/accuracy"
    monitors = (
        spec["init_args"].get("monitor") for spec in list_callbacks(config, ModelCheckpoint)
    )
    monitor = next(filter(has_direction, monitors), monitor)
    patience = _compute_patience_epochs(model, data)
    if stage == "val":  # `EarlyStopping` counts validations
        interval = config["trainer"].get("val_check_interval")
        epoch_fraction = interval if isinstance(interval, float) else 1
        epochs_per_check = config["trainer"].get("check_val_every_n_epoch") or 1
        patience = math.ceil(patience / epochs_per_check / epoch_fraction)
    return {
        "monitor": monitor,
        "mode": get_direction(monitor)[:3],
        "patience": model.patience or patience,
        "min_delta": _MIN_SQUARED_ERROR_DELTA if isinstance(model.task, Regression) else _MIN_DELTA,
    }


def _compute_patience_epochs(model: Supervised, data: LightningDataModule | None) -> int:
    if model.swarm_size:
        return _MIN_PATIENCE
    if not isinstance(data, SupervisedData):
        return _LOADER_PATIENCE
    epoch_steps = math.ceil(len(data.samples["train"]) / data.batch_size)
    return min(max(_PATIENCE_STEPS // epoch_steps, _MIN_PATIENCE), _MAX_PATIENCE)


def check_training_options(model: LightningModule, config: Config, is_resumed: bool) -> None:
    """Raise `InputError` for options in `config` that the training of `model` would ignore.

    If `is_resumed`, the model's own options are accepted, since they can no longer be changed.
    Building a model does not check this, so that any stored run can still be opened.
    """
    if isinstance(model, Branched) and not is_resumed:
        model.reject_unused_options()
    if "optimizer" not in config or not isinstance(model, Supervised):
        return
    option = f"--optimizer {get_class_name(config, 'optimizer')}"
    if isinstance(model, Branched) and model.uses_swarm:
        raise InputError(f"a swarm trains this {type(model).__name__}, so it takes no {option}")
    values = config["model"].get("init_args", {})
    reject_changed_options(type(model), values, ADAM_OPTIONS, f"with {option}")


def replace_optimizer(model: LightningModule, config: Config) -> None:
    """Give `model` the `optimizer` and `lr_scheduler` of `config`, in place of its own."""
    if "optimizer" not in config:
        raise InputError("--lr_scheduler needs --optimizer")

    schedule = config.get("lr_scheduler")
    optimizer_config = OptimizerConfig(
        import_class(config["optimizer"]),
        _merge_init_arguments(config["optimizer"]),
        schedule=schedule and import_class(schedule),
        schedule_options=_merge_init_arguments(schedule or {}),
    )
    try:
        optimizer_config.build_optimizer(model.parameters())
    except (ValueError, TypeError) as error:
        raise InputError(f"optimizer: {error}") from error
    if isinstance(model, Supervised):
        model.chosen_recipe = optimizer_config
    if type(model).configure_optimizers is not Supervised.configure_optimizers and not (
        is_planned_for(model.configure_optimizers)
    ):
        vars(model)["configure_optimizers"] = lambda: optimizer_config.build_optimizer(
            model.parameters()
        )


def _merge_init_arguments(spec: Config) -> Config:
    return {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}


class RunLogger(Logger):
    """The Lightning logger that writes to `run_log`."""

    def __init__(self, run_log: RunLog) -> None:
        super().__init__()
        self.run_log = run_log

    # Lightning's callbacks write to save_dir/name/version, which is thus the run's directory.
    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.run_log.directory)

    def log_hyperparams(self, params: object, *args: object, **kwargs: object) -> None:
        """Do nothing: the whole config is recorded, under the names of its options."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.run_log.log_metrics(metrics, step)


@planned_for
class KeepSignalHandlers(Callback):
    """Restores the signal handlers that a Trainer replaces: on SIGTERM it would exit 0, unsaved."""

    def setup(self, *_: object, **__: object) -> None:
        """Record the current handler of every signal."""
        self._handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}

    def restore_handlers(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._handlers.items():
                is_replaced = type(signal.getsignal(number)).__module__.startswith("lightning.")
                if is_replaced and handler is not None:
                    signal.signal(number, handler)
        self._handlers = {}

    # Whichever of these comes first follows the replacement.
    on_sanity_check_start = on_train_start = restore_handlers
    on_validation_start = on_test_start = restore_handlers


class _UnpaddedTrainer(Trainer):
    """Gives each rank all evaluation samples: padding equal shares would change the scores."""

    @property
    def distributed_sampler_kwargs(self) -> Config | None:
        options = super().distributed_sampler_kwargs
        if options is None or self.training:
            return options
        return {**options, "num_replicas": 1, "rank": 0}


def build_trainer(
    config: Config, run_logs: Sequence[RunLog] = (), callbacks: Sequence[Callback] = ()
) -> Trainer:
    """Return a new Trainer that logs to `run_logs`, with `callbacks` after those of `config`."""
    slurm.set_variables_for_lightning()
    options = vars(instantiate_section({"trainer": config["trainer"]}, "trainer")).copy()
    if options["barebones"]:
        raise InputError("trainer.barebones turns off the metrics and checkpoints that a run needs")
    user_callbacks = _list_components(options["callbacks"])
    user_loggers = _list_components(options["logger"])
    options["callbacks"] = [KeepSignalHandlers(), *user_callbacks, *callbacks]
    options["logger"] = False
    options["enable_progress_bar"] = any(
        isinstance(callback, ProgressBar) for callback in user_callbacks
    )
    options["enable_checkpointing"] = any(
        isinstance(callback, Checkpoint) for callback in options["callbacks"]
    )
    options["default_root_dir"] = _avoid_slurm_checkpoints(options["default_root_dir"])
    options |= _select_hardware(options)
    try:
        trainer = _UnpaddedTrainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error
    for plugin in _list_components(options["plugins"]):
        if isinstance(plugin, SLURMEnvironment):
            slurm.install_time_limit_handler(plugin.requeue_signal, plugin.auto_requeue)
    # These are set afterwards, or `fast_dev_run` would drop them.
    trainer.loggers = [*map(RunLogger, run_logs), *user_loggers]
    return trainer


def get_reference_trainer(config: Config) -> Trainer:
    """Return a Trainer that has validated the options of `config`, only to read them from.

    It may be shared between callers, so it must never run or be modified.
    """
    options = config["trainer"]
    has_only_early_stopping = all(
        spec["class_path"] in _EARLY_STOPPING_PATHS for spec in list_callbacks(config)
    )
    if options.keys() & _UNSHAREABLE_OPTIONS or not has_only_early_stopping:
        return build_trainer(config)
    gpus = select_gpus(options.get("accelerator", "auto"), 1)
    return _build_shared_trainer(json.dumps(options, sort_keys=True), *gpus)


def may_use_several_processes(config: Config) -> bool:
    """Return False if it is certain, without building a Trainer, that `config` has one rank."""
    return bool(config["trainer"].keys() & _DISTRIBUTED_OPTIONS) or slurm.get_task_count() > 1


@lru_cache(maxsize=64)
def _build_shared_trainer(section: str, *gpus: int) -> Trainer:
    """Build a Trainer from the JSON `section`. `gpus` keys the cache, as the GPU can change."""
    return build_trainer({"trainer": json.loads(section)})


def _avoid_slurm_checkpoints(directory: str | Path | None) -> str | Path | None:
    """Return `directory`, or a subdirectory if it holds one of Lightning's SLURM checkpoints.

    Under SLURM, a Trainer would load any `hpc_ckpt_*` in its root directory, even to evaluate.
    """
    root = Path(directory or ".").expanduser().absolute()
    if SLURMEnvironment.detect() and any(root.glob("*hpc_ckpt_*")):
        return root / "lightning_logs"
    return directory


def _select_hardware(options: Config) -> Config:
    """Return the `accelerator` and `devices` to use in place of those in a Trainer's `options`.

    Lightning would choose MPS on a Mac, and any GPU that is present, usable or not.
    """
    accelerator = options["accelerator"]
    strategy = options["strategy"]
    if accelerator == "mps" or isinstance(accelerator, MPSAccelerator):
        raise InputError(
            "torch computes some gradients wrongly on MPS; set --trainer.accelerator=cpu"
        )
    if gpus := select_gpus(accelerator, options["devices"]):
        hardware_options = {"accelerator": "cuda", "devices": gpus}
    else:
        hardware_options = {"accelerator": "cpu" if accelerator == "auto" else accelerator}
    if getattr(strategy, "accelerator", None) or getattr(strategy, "parallel_devices", None):
        return {}  # the user's strategy has chosen its hardware
    return hardware_options


def _list_components(value: object) -> list[Any]:
    """Return `value`, a Trainer's `callbacks`, `logger` or `plugins`, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
