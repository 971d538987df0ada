"""Planning a job's networks: their seeds and folds, validation before any run, and grouping."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn.parameter import is_lazy

from lightning_bio.config.builders import build_model_and_data, get_data_sizes
from lightning_bio.config.resolving import MAX_SEED, complete_config, resolve_config
from lightning_bio.config.trainers import (
    add_default_stopping,
    check_training_options,
    get_reference_trainer,
)
from lightning_bio.data import SupervisedData
from lightning_bio.errors import InputError
from lightning_bio.jobs.drivers import TrialPruner
from lightning_bio.jobs.leakage import check_new_validation, record_loader_samples
from lightning_bio.jobs.versions import select_settings
from lightning_bio.metrics import check_callback_mode, has_direction
from lightning_bio.models import Supervised
from lightning_bio.plain_config import Config, Overrides, get_spec_name
from lightning_bio.tracking.checkpoints import Checkpoint
from lightning_bio.tracking.run_log import compute_digest
from lightning_bio.train.eligibility import find_user_code
from lightning_bio.train.grouping import (
    GroupAssignment,
    GroupingInfo,
    compute_grouping_info,
    form_groups,
)
from lightning_bio.train.supervised import collect_data_sizes

MAX_NETWORKS = 100_000
_MAX_DESCRIPTION_LENGTH = 200


@dataclass(frozen=True)
class Member:
    """One network to train.

    Attributes:
        config: Its resolved `fit` config.
        title: The name of its run.
        key: Identifies it within its job, so that a later command finds its run.
        data_sizes: The sizes that its model takes from the data, such as `input_shape`.
        data_bytes: The size of its data in memory; None for a user's loaders.
    """

    config: Config
    title: str
    key: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    data_sizes: dict[str, Any] = field(default_factory=dict)
    grouping_info: GroupingInfo = field(default_factory=GroupingInfo)
    weight_count: int = 0
    data_bytes: int | None = None
    pruner: TrialPruner | None = None


@dataclass(frozen=True)
class Replicate:
    """One seed and fold on which a setting is trained.

    Attributes:
        seed: The value of `seed_everything`.
        data_options: Integer options of the data, such as `fold` or `seed`, by name.
        data_seed_offset: What is added to the data's own `seed`, if it has one.
    """

    seed: int
    data_options: Mapping[str, int] = field(default_factory=dict)
    data_seed_offset: int = 0

    def resolve(self, config: Config, overrides: Overrides | None = None) -> Config:
        """Return `config` with `overrides`, resolved for this seed and fold."""
        # Parsing takes longer than a small network's fold. With placeholders for the numbers, all
        # replicates of a setting share one cached parse.
        placeholders = {f"data.{name}": 0 for name in self.data_options}
        resolved = resolve_config(config, {**(overrides or {}), **placeholders})
        resolved["seed_everything"] = self.seed
        data_spec = resolved.get("data", {})
        init_args = data_spec.get("init_args", {})
        for name, value in self.data_options.items():
            options = init_args if name in init_args else data_spec["dict_kwargs"]
            options[name] = value
        if self.data_seed_offset and type(init_args.get("seed")) is int:
            init_args["seed"] = (init_args["seed"] + self.data_seed_offset) % (MAX_SEED + 1)
        return resolved


def plan_member(
    config: Config,
    title: str,
    tags: dict[str, str] | None = None,
    key: str = "",
    is_whole_job: bool = False,
    is_resumed: bool = False,
    checkpoint: Checkpoint | None = None,
) -> Member:
    """Return the member for a resolved `config`, which is built once to detect invalid input.

    Args:
        is_whole_job: Whether the network is a whole job, which may take several devices.
        is_resumed: Whether it continues a run.
        checkpoint: Supplies the state of a resumed run's model and data.
    """
    config = complete_config(config)
    if not is_whole_job:  # the devices are the whole job's, and its Placement gives each group one
        config["trainer"] = {
            name: value for name, value in config["trainer"].items() if name != "devices"
        }
    model, data = build_model_and_data(config, checkpoint)
    check_training_options(model, config, is_resumed)
    if "start_from" in config and not isinstance(data, SupervisedData):
        _check_validation_is_unseen(data)
    trainer_config = add_default_stopping(config, model, data)
    trainer = get_reference_trainer(trainer_config)
    if not is_resumed:
        _check_monitors(trainer, model)
    if trainer.world_size > 1:
        if not is_whole_job:
            raise InputError("a sweep or search cannot use trainer.num_nodes; use --ray instead")
        if getattr(model, "swarm_size", 0):
            raise InputError("a swarm trains on one device; set --trainer.devices=1")
    return Member(
        config,
        title,
        key,
        tags or {},
        collect_data_sizes(data if isinstance(data, SupervisedData) else get_data_sizes(config)),
        weight_count=sum(weights.numel() for weights in model.parameters() if not is_lazy(weights)),
        data_bytes=data.nbytes if isinstance(data, SupervisedData) else None,
        grouping_info=GroupingInfo()
        if is_whole_job
        else compute_grouping_info(model, data, trainer, trainer_config),
    )


def compute_member_key(config: Config) -> str:
    """Return a digest of the settings in a resolved `config`."""
    return compute_digest(select_settings(complete_config(config)))


def group_members(members: Sequence[Member]) -> list[GroupAssignment]:
    """Partition `members` into groups that can train as one model."""

    def build_model(index: int) -> Supervised:
        return cast(Supervised, build_model_and_data(members[index].config)[0])

    return form_groups([member.grouping_info for member in members], build_model)


def list_logged_metrics(model: LightningModule) -> list[str]:
    """Return the metrics that `model` logs in `fit`, or [] if a user's code may log others."""
    if not isinstance(model, Supervised) or find_user_code(model):
        return []
    task = model.task
    detail_names = task.list_detail_metrics(model.hparams.get("num_classes") or 2)
    return [
        *(f"val/{name}" for name in (*task.metric_names, *detail_names)),
        *(f"train/{name}" for name in task.metric_names),
    ]


def format_overrides(overrides: Overrides) -> str:
    """Format `overrides` as "hidden=[5,5] glia=1", without the prefix of model options."""
    text = " ".join(
        f"{name.removeprefix('model.').removeprefix('init_args.')}={_format_value(value)}"
        for name, value in overrides.items()
    )
    if len(text) <= _MAX_DESCRIPTION_LENGTH:
        return text
    return f"{text[: _MAX_DESCRIPTION_LENGTH - 20]}… {compute_digest(text)}"


def _format_value(value: object) -> str:
    """Format `value` compactly: a class spec as a call, and a `Classifier` as its network."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if not (isinstance(value, dict) and "class_path" in value):
        return json.dumps(value, separators=(",", ":"))
    options = {**(value.get("init_args") or {}), **(value.get("dict_kwargs") or {})}
    name = get_spec_name(value)
    if name == options.get("name") and "file" in options:  # a stored object
        return f"{name} {Path(options['file']).parent.name[:4]}"
    if name == "Classifier" and "network" in options:
        name = _format_value(options.pop("network"))
    arguments = ",".join(f"{option}={_format_value(item)}" for option, item in options.items())
    return f"{name}({arguments})" if arguments else name


def _check_validation_is_unseen(data: object) -> None:
    """Raise if `data`, a user's DataModule, validates on samples that `start_from` trained on."""
    earlier_samples = getattr(data, "earlier", None)
    if earlier_samples and (samples := record_loader_samples(data, with_test=False)):
        check_new_validation(samples, earlier_samples)


def _check_monitors(trainer: Any, model: LightningModule) -> None:
    """Raise `InputError` if a callback of `trainer` has a metric or mode unfit for `model`."""
    for callback in trainer.callbacks:
        if not isinstance(callback, EarlyStopping | ModelCheckpoint):
            continue
        name = type(callback).__name__
        metric = callback.monitor
        check_callback_mode(metric, callback.mode, name)
        logged_metrics = list_logged_metrics(model) if has_direction(metric) else []
        if logged_metrics and metric not in logged_metrics:
            choices = ", ".join(logged_metrics)
            raise InputError(f"{name} can monitor one of {choices}, but not {metric}")
