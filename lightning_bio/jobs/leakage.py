"""Keeping a network's training samples out of its scores, and checking its data for changes."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.batches import Samples
from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.resolving import complete_config, resolve_config
from lightning_bio.config.trainers import build_trainer
from lightning_bio.data import SupervisedData
from lightning_bio.data.fingerprints import (
    Fingerprints,
    SampleRecord,
    collect_used_fingerprints,
    convert_mask_to_rows,
    count_overlap,
    create_sample_record,
    get_fingerprints,
    hash_loaders,
    hash_samples,
    hash_splits,
    mark_new_groups,
    mark_new_samples,
    match_fingerprints,
    record_samples,
)
from lightning_bio.data.preprocessing import add_noise_and_scale
from lightning_bio.declarations import planned_for
from lightning_bio.errors import InputError
from lightning_bio.migrations import METADATA_KEY, PlainDict
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, remove_hardware_options
from lightning_bio.provenance import hash_path
from lightning_bio.tracking.checkpoints import Checkpoint, get_validation_score
from lightning_bio.train.base_population import MemberData

RecordGetter = Callable[[], SampleRecord | None]
"""Returns the fingerprints of a network's training samples, which may require loading them."""
UNKNOWN_SAMPLES_NOTICE = "This network's training samples are unknown, so no sample is excluded."
DATA_CHANGED = "the data have changed since this checkpoint was trained"
_LOSS_TOLERANCE = 2e-4
_HALF_PRECISION_LOSS_TOLERANCE = 4e-3


class LeakError(InputError):
    """The samples cannot be scored without some that the network was trained or selected on."""


@planned_for
class LoaderCheck(Callback):
    """Checks a user's loaders when scoring starts, since their `setup` may draw a new split.

    Attributes:
        is_held_out: Whether the scored samples may be those that training held out.
    """

    def __init__(self, get_training_record: RecordGetter) -> None:
        self._get_training_record = get_training_record
        self.is_held_out = True

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the test loaders for samples that were already used."""
        self._check_stage(trainer, pl_module, "test")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the validation loaders for training samples, only in `Trainer.validate`."""
        if trainer.state.fn == "validate":
            self._check_stage(trainer, pl_module, "val")

    def _check_stage(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, SupervisedData | MemberData):
            self.is_held_out = check_loaders(data or model, self._get_training_record(), stage)


def select_new_samples(
    data: SupervisedData, training_record: SampleRecord | None, input_shape: list[int]
) -> None:
    """Make each stage of `data` score all samples at `data.path` that training has not used."""
    x, labels = data.read_test_samples()
    is_new = np.ones(len(labels), bool)
    if training_record:
        is_new = mark_new_samples(hash_samples(data, x, labels), training_record)
        is_new = data.mark_scorable_samples(x, is_new)
        is_new = _exclude_used_groups(is_new, data.read_test_groups(), training_record)
    else:
        print_notice(UNKNOWN_SAMPLES_NOTICE)
    samples = _encode_samples(data, x, labels, _select_rows(is_new, _get_path(data).name))
    shape = samples.x.index_select(0, samples.rows[:1]).shape[1:]
    if data.input_kind == "values" and list(shape) != list(input_shape):
        raise InputError(
            f"the model takes samples of shape {tuple(input_shape)}, not {tuple(shape)}"
        )
    data.samples = dict.fromkeys(("train", "val", "test"), samples)


def select_held_out_samples(
    data: SupervisedData, training_record: SampleRecord, stage: str, has_new_split: bool
) -> bool:
    """Prepare `data`, which the network was trained on but which may have changed, for `stage`.

    Args:
        has_new_split: Whether the options that split `data` differ from those of training.

    Returns:
        Whether the samples are those that training held out for `stage`.
    """
    is_unchanged = data.sample_record["digests"][stage] == training_record["digests"][stage]
    if stage == "test" and data.has_own_test_part:
        exclude_used_test_samples(data, training_record)
        return is_unchanged
    if is_unchanged:
        return True
    if not getattr(data, "path", None):  # generated data, or another published data set
        _check_no_overlap(hash_splits(data)[stage], training_record, stage)
        return False
    name = _get_path(data).name
    if has_new_split:
        raise InputError(
            f"these data options would split {name} anew, and score samples that were trained on;"
            " remove them"
        )
    if stage == "test":
        x, labels = data.read_test_samples()
        fingerprints = hash_samples(data, x, labels)
        expected = get_fingerprints(training_record, "test")
        is_held_out = match_fingerprints(fingerprints, expected)
        if is_held_out.sum() == len(expected):
            if data.earlier:
                is_held_out &= mark_new_samples(fingerprints, training_record)
            count = is_held_out.sum()
            print_notice(
                f"{name} has changed. Scoring the {count:,} samples that training held out."
            )
            samples = _encode_samples(data, x, labels, convert_mask_to_rows(is_held_out))
            data.samples = {**data.samples, "test": samples}
            return True
    raise InputError(
        f"{name} has changed since training, and no longer holds the same {stage} samples;"
        " restore it, or name another file of new samples with --data.path"
    )


def exclude_used_test_samples(data: SupervisedData, training_record: SampleRecord) -> None:
    """Remove the samples of `training_record` from a predefined test split of `data`."""
    # A split that the DataModule drew contains no training samples.
    if not data.has_own_test_part:
        return
    is_new = mark_new_samples(get_fingerprints(data.sample_record, "test"), training_record)
    is_new = _exclude_used_groups(is_new, data.splits.test_groups, training_record)
    rows = _select_rows(is_new, f"the test split of {_get_path(data).name}")
    samples = data.samples["test"]
    data.samples = {**data.samples, "test": Samples(samples.x, samples.y, rows)}


def check_new_validation(record: SampleRecord, pretraining_record: SampleRecord) -> None:
    """Raise if the validation samples of `record` overlap the training ones of pretraining.

    Only a user's loaders need this check, since `SupervisedData` excludes such samples.
    """
    _check_no_overlap(get_fingerprints(record, "val"), pretraining_record, "val")


def check_loaders(source: object, training_record: SampleRecord | None, stage: str) -> bool:
    """Raise if the `stage` loaders of `source`, a DataModule or a model, hold training samples.

    Returns:
        Whether the samples may be those that training held out for `stage`.
    """
    hashes = hash_loaders(source, stage) if training_record else None
    if not (training_record and hashes):
        print_notice(UNKNOWN_SAMPLES_NOTICE)
        return True
    if hashes.digest == training_record["digests"].get(stage):
        return True
    _check_no_overlap(hashes.fingerprints, training_record, stage)
    if training_record.get("is_augmented") or hashes.is_augmented:
        print_notice(
            "These samples are augmented, so it cannot be checked that none was trained on."
        )
    return stage == "test"


def _check_no_overlap(
    fingerprints: Fingerprints, training_record: SampleRecord, stage: str
) -> None:
    """Raise `LeakError` if `fingerprints` include samples that `stage` must not be scored on."""
    used_stages = ("train", "val") if stage == "test" else ("train",)
    count = count_overlap(fingerprints, collect_used_fingerprints(training_record, used_stages))
    if count:
        raise LeakError(
            f"the network was trained or selected on {count:,} of the {len(fingerprints):,}"
            f" {stage} samples, so their score would be too optimistic"
        )


def _exclude_used_groups(
    is_new: NDArray[np.bool_], groups: Tensor | None, training_record: SampleRecord
) -> NDArray[np.bool_]:
    """Return `is_new` without the samples whose `groups` are in `training_record`."""
    if not is_new.any():
        return is_new
    is_new = is_new & mark_new_groups(groups, training_record)
    if not is_new.any():
        raise LeakError(
            "the network was trained or selected on the groups of all these samples; if they are"
            " other groups with the same names, rename them"
        )
    return is_new


def _select_rows(is_new: NDArray[np.bool_], source_name: str) -> Tensor:
    """Return the indices that `is_new` marks, with a notice if it excludes any samples."""
    if not is_new.any():
        raise LeakError(
            f"{source_name} has no sample that the network was not trained or selected on"
        )
    if not is_new.all():
        print_notice(
            f"Scoring {is_new.sum():,} of the {len(is_new):,} samples of {source_name};"
            " the network was trained or selected on the others, or on their groups."
        )
    return convert_mask_to_rows(is_new)


def _encode_samples(data: SupervisedData, x: object, labels: Tensor, rows: Tensor) -> Samples:
    """Preprocess the raw inputs `x` as `data` do their test inputs, and select `rows`."""
    inputs = data.encode(x)
    if data.input_noise:
        (inputs,) = add_noise_and_scale(
            [(inputs, len(labels))], data.input_noise, data.seed, data.scaler
        )
        return Samples(inputs, labels, rows)
    return Samples(data.scaler.transform_inputs(inputs, in_place=False), labels, rows)


def _get_path(data: Any) -> Path:
    """Return `data.path`, which only the subclasses that read files declare."""
    return data.path


def read_sample_record(checkpoint: Checkpoint) -> SampleRecord | None:
    """Return the fingerprints that `checkpoint` stores, or recompute them from unchanged data."""
    metadata = checkpoint[METADATA_KEY]
    record = metadata.get("samples")
    if record and "fingerprints" in record:
        return record
    if not (record or metadata.get("recomputes_samples")):
        return None
    config = _resolve_training_config(checkpoint)
    with isolate_rng():
        try:
            model, data = build_model_and_data(config, checkpoint)
        except InputError:
            return None
        if not isinstance(data, SupervisedData):
            return record_loader_samples(data or model, with_test=False)
        current = create_sample_record(hash_splits(data))
        if record:
            return current if current["digests"] == record["digests"] else None
        is_published = not getattr(data, "path", None)
        if is_published or _reproduces_validation_loss(config, model, data, checkpoint):
            return current
        return None


def record_loader_samples(source: Any, with_test: bool) -> SampleRecord | None:
    """Hash the samples of the loaders of `source`, or return None if they need a Trainer.

    Call this just after `source` was built, so that it draws the split that a Trainer would get.
    """
    try:
        source.prepare_data()
        with isolate_rng():
            source.setup("fit")
        record = record_samples(source)
        if with_test:
            source.setup("test")
    except Exception:
        return None
    return record


def follow_moved_data(config: Config, metadata: PlainDict) -> None:
    """Put the `data.path` of `config` into `metadata` if it has the contents trained on."""
    path = config.get("data", {}).get("init_args", {}).get("path")
    if path and metadata.get("data_digest") == hash_path(Path(path).expanduser()):
        metadata["config"]["data"]["init_args"]["path"] = path


def check_same_data(config: Config, checkpoint: Checkpoint) -> None:
    """Raise `InputError` if `config` gives another split than `checkpoint` was trained on.

    Resuming would then mix trained and held-out samples.
    """
    record = checkpoint[METADATA_KEY].get("samples")
    model, data = build_model_and_data(config, checkpoint)
    if not isinstance(data, SupervisedData):
        current = record and record_loader_samples(data or model, with_test=False)
        is_same = not current or _have_same_split(record, current)
    elif record:
        is_same = _have_same_split(record, data.sample_record)
    else:
        is_same = may_be_unchanged(checkpoint)
    if not is_same:
        raise InputError(f"{DATA_CHANGED}; restore them, or fine-tune it with --start_from")


def has_same_split(checkpoint: Checkpoint, data: object) -> bool:
    """Return whether `data` have the training and validation samples that `checkpoint` records.

    A population's checkpoint does not restore its members' DataModules, so these may be split by
    later rules than it was trained with.
    """
    record = checkpoint[METADATA_KEY].get("samples")
    if not (record and isinstance(data, SupervisedData)):
        return True
    return _have_same_split(record, data.sample_record)


def are_samples_unrecognizable(checkpoint: Checkpoint) -> bool:
    """Return whether a user's DataModule lacks most of the samples of `checkpoint`.

    One more row changes every value that it standardizes, and may move its split.
    """
    record = checkpoint[METADATA_KEY].get("samples")
    if not record:
        return False
    config = _resolve_training_config(checkpoint)
    with isolate_rng():
        model, data = build_model_and_data(config, checkpoint)
        current = record_loader_samples(data or model, with_test=False)
        if not current:
            return False
        is_present = np.isin(collect_used_fingerprints(record), collect_used_fingerprints(current))
        if is_present.mean() > 0.5:
            return False
        # Another machine may only have rounded them differently.
        model, data = build_model_and_data(config, checkpoint)
        return not _reproduces_validation_loss(config, model, data, checkpoint)


def may_be_unchanged(checkpoint: Checkpoint) -> bool:
    """Return False only if the data are known to differ from those of `checkpoint`."""
    return get_validation_score(checkpoint) is None or read_sample_record(checkpoint) is not None


def _resolve_training_config(checkpoint: Checkpoint) -> Config:
    return complete_config(
        resolve_config(remove_hardware_options(checkpoint[METADATA_KEY]["config"]))
    )


def _have_same_split(first: SampleRecord, second: SampleRecord) -> bool:
    return all(first["digests"][stage] == second["digests"][stage] for stage in ("train", "val"))


def _reproduces_validation_loss(
    config: Config, model: LightningModule, data: LightningDataModule | None, checkpoint: Checkpoint
) -> bool:
    """Return whether `model` has on `data` the validation loss that `checkpoint` records.

    This detects changed samples where hashes cannot.
    """
    expected = get_validation_score(checkpoint)
    if expected is None:
        return False
    (scores,) = build_trainer(config).validate(model, datamodule=data, verbose=False)
    is_half_precision = "16" in str(config["trainer"].get("precision"))
    tolerance = _HALF_PRECISION_LOSS_TOLERANCE if is_half_precision else _LOSS_TOLERANCE
    return math.isclose(scores.get("val/loss", math.nan), expected, rel_tol=tolerance, abs_tol=1e-7)
