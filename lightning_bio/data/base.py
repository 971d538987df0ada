"""The base class of the DataModules, which splits, encodes, scales and batches their samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.batches import Batches, IndexableInputs, Samples
from lightning_bio.data import splitting, targets
from lightning_bio.data.copies import count_copies
from lightning_bio.data.fingerprints import (
    SampleRecord,
    create_sample_record,
    exclude_pretraining_rows,
    hash_samples,
    hash_splits,
)
from lightning_bio.data.preprocessing import (
    Augmented,
    Levels,
    Scaler,
    Scaling,
    add_noise_and_scale,
    build_transforms,
)
from lightning_bio.data.sources import read_scaled_inputs
from lightning_bio.data.splitting import ValSplit, index_groups, merge_groups
from lightning_bio.data.targets import ClassWeights, Label, LabelType, TaskName, remap_classes
from lightning_bio.declarations import planned_for
from lightning_bio.errors import InputError, check_range
from lightning_bio.metrics import Evidence
from lightning_bio.migrations import FORMAT_KEY, FORMAT_VERSION, PlainDict, migrate_data_state
from lightning_bio.notices import warn_once
from lightning_bio.redaction import make_serializable

# Scores do not depend on the batch size, so evaluation uses batches that are large enough to be
# fast, up to these numbers of samples and of input values.
_MAX_EVALUATION_ROWS = 1000
_MAX_EVALUATION_VALUES = 1_000_000
_TRANSFORM_PROBE_ROWS = 64
_DEFAULT_TARGET_SUMMARY = {"kind": "classification"}


@dataclass(frozen=True)
class Splits:
    """What `load` returns: inputs in the form that `encode` takes, and labels from 0.

    For regression the labels are (samples, targets) of float32, and the classes are the targets.
    """

    train_x: Any
    train_y: Tensor
    test_x: Any
    test_y: Tensor
    num_classes: int
    class_names: list[str] | None = None
    val_rows: Tensor | None = None
    """The rows of the training tensors that form a predefined validation split."""
    has_own_test_part: bool = False
    """Whether a user's source has a predefined test split, so that none had to be held out."""
    label_type: LabelType = "str"
    """The type that the labels had before they were converted to `class_names`."""
    copies: Tensor | None = None
    """An integer for each training row, equal for the duplicates of one sample."""
    groups: Tensor | None = None
    """An integer for each training row, equal within a group, such as a patient's rows."""
    test_groups: Tensor | None = None
    """The same for the test rows."""


class SupervisedData(LightningDataModule, ABC):
    """A labelled data set that is held in memory. A subclass implements `load`.

    Everything that is fitted to the training samples, such as a vocabulary or a scale, is the
    DataModule's state. A checkpoint stores it, so new inputs are preprocessed as in training.

    Args:
        batch_size: The training batch size, per device.
        val_size: Training samples held out for validation: a count, or a fraction below 1.
        val_split: How validation samples are chosen: at random, stratified by class, or the last.
        folds: For cross-validation, the number of stratified folds of the training samples.
        fold: The fold, counted from 0, that is the validation set. It replaces `val_size`.
        test_folds: For nested cross-validation, the number of outer folds. The data set's own test
            samples are then not used.
        test_fold: The outer fold, counted from 0, that is the test set.
        scaling: "sample" standardises each sample by its own mean and standard deviation;
            "feature" standardises each input by those of the training samples.
        random_labels: Shuffle the labels of all training samples, or of this fraction of them.
        seed: Fixes the validation split, the order of the batches and any random labels.
        task: Classification or regression. By default it is inferred from the target; an ambiguous
            target is an error.
        class_weights: "auto" gives each class at least a quarter of the total weight of the most
            frequent one, and "balanced" the same total. Or "none", or the weights of some classes
            by name. They change the predicted class, not the probabilities.
        positive: With two classes, the positive one, for sensitivity, F1 and rules. "auto" takes
            the larger number, or a word such as "yes", or else the rarer; null takes the last.
        augment: Transforms of training samples, each a name in `torchvision.transforms.v2` or
            `{name: options}`.
        input_noise: The standard deviation of Gaussian noise that is added once to every split's
            inputs.
        train_size: Train on only this many samples, and validate on at most as many.
    """

    input_kind: Literal["values", "tokens", "lines"] = "values"
    split_version = splitting.SPLIT_VERSION
    pixel_levels: Levels | None = None
    """The raw range that `load` scales to [0, 1]. If None, uint8 inputs are divided by 255."""

    def __init__(
        self,
        *,
        batch_size: int = 128,
        val_size: int | float = 0.1,
        val_split: ValSplit = "random",
        folds: int | None = None,
        fold: int = 0,
        test_folds: int | None = None,
        test_fold: int | None = None,
        scaling: Scaling = "none",
        random_labels: bool | float = False,
        seed: int = 0,
        task: TaskName | None = None,
        class_weights: ClassWeights = "auto",
        positive: Label | None = "auto",
        augment: list | None = None,  # type: ignore[type-arg]
        input_noise: float | None = None,
        train_size: int | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        stored_augment = augment
        if augment:
            stored_augment = [repr(spec) if callable(spec) else spec for spec in augment]
        self.hparams.update(make_serializable({**self.hparams, "augment": stored_augment}))

        if task not in (None, *get_args(TaskName)):
            raise InputError(f"task must be classification or regression, not {task!r}")
        check_range("input_noise", input_noise or 0, 0)
        if train_size is not None:
            check_range("train_size", train_size, 2)
        if input_noise and augment:
            raise InputError(
                f"data.input_noise={input_noise} and data.augment={stored_augment} are mutually"
                " exclusive"
            )
        check_range("batch_size", batch_size, 1)
        if folds is not None:
            check_range("folds", folds, 2)
        check_range("fold", fold, 0, (folds or 1) - 1)
        if test_folds is not None:
            check_range("test_folds", test_folds, 2)
        check_range("test_fold", test_fold or 0, 0, (test_folds or 1) - 1)
        check_range("random_labels", random_labels, 0, 1)
        check_range("data.seed", seed, 0)

        self.task = task
        self.class_weights = class_weights
        self.positive = positive
        self.augment = augment or []
        self.input_noise = input_noise
        self.few = train_size
        """The option `train_size`."""
        self.folds = folds
        self.fold = fold
        self.test_folds = test_folds
        self.test_fold = test_fold or 0
        self.batch_size = batch_size
        self.seed = seed
        self.val_size = val_size
        self.val_split = val_split
        self.scaler = Scaler(scaling)
        self.random_labels = float(random_labels)
        self.encoding: Any = None
        """The result of `learn_encoding`, or the one that a checkpoint has supplied."""
        self.class_names: list[str] | None = None
        self.label_type: LabelType = "str"
        self.earlier: SampleRecord | None = None
        """In fine-tuning, the samples that the weights were pretrained on."""
        self.keeps_outputs = False
        """In fine-tuning, whether the pretrained outputs stand for the same classes or targets."""
        self._inherited: PlainDict = {}
        """In fine-tuning, the `state_dict` of the pretraining data."""
        self._summary: PlainDict | None = None
        self._on_device: dict[tuple[int, torch.device], Any] = {}
        """The copies of inputs and labels on each device, by the `id` of the original."""

    @abstractmethod
    def load(self) -> Splits:
        """Read the data set as `Splits`, downloading it first if necessary."""

    def learn_encoding(self, train_rows: Tensor) -> object:
        """Return the plain data that `encode` needs, fitted to `train_rows` of `splits.train_x`."""
        return None

    def inherit_encoding(self, current: Any, pretrained: Any) -> object:
        """Return the encoding for fine-tuning, from the `current` one and the `pretrained` one."""
        return pretrained or current

    def encode(self, x: Any) -> IndexableInputs:
        """Convert `x`, in the form that `load` returns, to a network's inputs with `encoding`."""
        return x

    def read_inputs(self, source: Any, input_shape: Sequence[int]) -> tuple[Any, list[Any]]:
        """Return the new samples in `source` in the form that `encode` takes, and their names."""
        feature_names = getattr(self, "feature_names", ())
        return read_scaled_inputs(source, input_shape, feature_names, self.pixel_levels)

    def align_targets(self, y: Tensor, names: list[str]) -> Tensor:
        """Convert the labels `y`, which index `names`, to the class indices of training.

        Numeric targets are returned unchanged, if there are as many as in training.
        """
        training_names = self.class_names or names
        if not y.is_floating_point():
            return remap_classes(y, names, training_names)
        if y.shape[1] != len(training_names):
            raise InputError(f"the model has {self.num_classes} targets, not {y.shape[1]}")
        return y

    def read_test_samples(self) -> tuple[Any, Tensor]:
        """Return the inputs and labels of the test split at `path`, or all if it defines none."""
        return self.splits.test_x, self.samples["test"].y

    def mark_scorable_samples(self, x: Any, is_new: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of the samples `x` of `read_test_samples` that may be scored.

        `is_new` marks those that the network was neither trained nor selected on.
        """
        return is_new

    def read_test_groups(self) -> Tensor | None:
        """Return the group of each sample of `read_test_samples`, if they have groups."""
        return None

    @cached_property
    def splits(self) -> Splits:
        return self.load()

    @property
    def input_shape(self) -> tuple[int, ...]:
        train = self.samples["train"]
        return tuple(train.x.index_select(0, train.rows[:1]).shape[1:])

    @property
    def num_classes(self) -> int:
        return len(self.class_names) if self.class_names else self.splits.num_classes

    @property
    def has_own_test_part(self) -> bool:
        """Whether the test samples are a user's predefined split."""
        return self.splits.has_own_test_part and not self.test_folds

    @property
    def target_summary(self) -> PlainDict:
        """The kind of target, with its scale or its class weights, for a model's task."""
        if self._summary is None:
            _ = self.samples  # computes the summary
        assert self._summary
        return self._summary

    @property
    def declared_task(self) -> TaskName | None:
        """The task that is known before the targets are read: a checkpoint's, or the option."""
        return self._summary["kind"] if self._summary else self.task

    def split_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the training, validation and test-fold rows of `splits.train_x`, each sorted."""
        labels = self.splits.train_y
        groups = merge_groups(self.splits.groups, self.splits.copies)
        test_rows = torch.arange(0)
        if self.test_folds:
            test_rows = splitting.select_fold_rows(
                labels, self.test_folds, self.test_fold, self.seed, groups, self.split_version
            )
        rows = splitting.select_remaining_rows(test_rows, len(labels))
        val_indices = self._select_validation_rows(labels[rows], index_groups(groups, rows))
        train_indices = splitting.select_remaining_rows(val_indices, len(rows))
        return rows[train_indices], rows[val_indices.sort().values], test_rows.sort().values

    def _select_validation_rows(self, labels: Tensor, groups: Tensor | None) -> Tensor:
        """Return the indices in `labels` to validate on. `groups` includes duplicates."""
        version = self.split_version
        if self.folds:
            return splitting.select_fold_rows(
                labels, self.folds, self.fold, self.seed, groups, version
            )
        if self.splits.val_rows is not None and not self.test_folds:
            return self.splits.val_rows
        if self.val_split == "last" and self.splits.groups is None:
            rows = splitting.select_validation_rows(labels, self.val_size, "last", self.seed, None)
            if groups is not None and version > 1:
                return splitting.exclude_straddling_copies(rows, groups)
            return rows
        return splitting.select_validation_rows(
            labels, self.val_size, self.val_split, self.seed, groups, version
        )

    @cached_property
    def samples(self) -> dict[str, Samples]:
        """The encoded and scaled samples of the stages "train", "val" and "test"."""
        splits = self.splits
        train_rows, val_rows, test_fold_rows = self.split_rows()
        if self.few:
            check_range("train_size", self.few, 2, len(train_rows))
            train_rows = self._subsample_rows(train_rows, self.few)
            val_rows = self._subsample_rows(val_rows, self.few)

        names = splits.class_names or [str(index) for index in range(splits.num_classes)]
        if not self.class_names:
            self.class_names = names
            self.label_type = splits.label_type if splits.class_names else "int"
            self._inherit_outputs()
        x, test_x = self._preprocess_inputs(train_rows)
        y = self.align_targets(splits.train_y, names)
        test_y = self.align_targets(splits.test_y, names)
        if not self._summary:
            self._summary = self._summarize_targets(y[train_rows], torch.cat([y, test_y]))

        test = Samples(test_x, test_y, torch.arange(len(test_y)))
        if self.test_folds:
            test = Samples(x, y, test_fold_rows)
        if self.earlier:
            fingerprints = hash_samples(self, splits.train_x, y)
            val_rows = exclude_pretraining_rows(
                self.earlier, fingerprints, splits.groups, val_rows, "val"
            )
            test = self._exclude_pretraining_samples(test, self.earlier)
        y = self._shuffle_labels(y, train_rows)
        return {"train": Samples(x, y, train_rows), "val": Samples(x, y, val_rows), "test": test}

    def _subsample_rows(self, rows: Tensor, count: int) -> Tensor:
        return rows[splitting.subsample_rows(self.splits.train_y[rows], count, self.seed)]

    def _preprocess_inputs(self, train_rows: Tensor) -> list[IndexableInputs]:
        """Fit the encoding and the scaler to `train_rows`, and apply them to both input tensors."""
        splits = self.splits
        if self.encoding is None:
            self.encoding = self.learn_encoding(train_rows)
            if "encoding" in self._inherited:
                self.encoding = self.inherit_encoding(self.encoding, self._inherited["encoding"])
        x = self.encode(splits.train_x)
        self.scaler.fit(x, train_rows, self._inherited.get("scaler"))
        test_x = self.encode(splits.test_x)
        if self.input_noise:
            parts = [(x, len(splits.train_y)), (test_x, len(splits.test_y))]
            return add_noise_and_scale(parts, self.input_noise, self.seed, self.scaler)
        is_copy = x is not splits.train_x
        return [self.scaler.transform_inputs(part, in_place=is_copy) for part in (x, test_x)]

    def _exclude_pretraining_samples(self, test: Samples, record: SampleRecord) -> Samples:
        """Return `test` without the samples and groups that are in the pretraining `record`."""
        splits = self.splits
        raw_inputs = splits.train_x if self.test_folds else splits.test_x
        groups = splits.groups if self.test_folds else splits.test_groups
        fingerprints = hash_samples(self, raw_inputs, test.y)
        rows = exclude_pretraining_rows(record, fingerprints, groups, test.rows, "test")
        return Samples(test.x, test.y, rows)

    def _shuffle_labels(self, labels: Tensor, train_rows: Tensor) -> Tensor:
        """Apply `random_labels` to `labels` at `train_rows` only, so that scores stay valid."""
        rng = np.random.default_rng([self.seed, 0, 1])
        shuffled_count = round(self.random_labels * len(train_rows))
        rows = rng.permutation(train_rows.numpy())[:shuffled_count]
        shuffled = labels.clone()
        shuffled[rows] = labels[rng.permutation(rows)]
        return shuffled

    def prepare_fine_tuning(
        self, state: PlainDict, pretraining_record: SampleRecord | None
    ) -> None:
        """Make these data suit pretrained weights. Call it before `samples` is first read.

        Args:
            state: The `state_dict` of the pretraining data, whose preprocessing is inherited.
            pretraining_record: Their samples, which are excluded from validation and testing.
        """
        self._inherited = migrate_data_state(state) if state else {}
        self.earlier = pretraining_record

    def _inherit_outputs(self) -> None:
        """Set `keeps_outputs`, and adopt the pretraining classes if they include all of ours."""
        pretrained_names = self._inherited.get("class_names") or []
        pretrained_task = (self._inherited.get("target_summary") or _DEFAULT_TARGET_SUMMARY)["kind"]
        if self.splits.train_y.is_floating_point():
            has_same_targets = pretrained_names == self.class_names
            self.keeps_outputs = pretrained_task == "regression" and has_same_targets
            return
        is_subset = set(self.class_names or ()) <= set(pretrained_names)
        if pretrained_task == "classification" and is_subset:
            self.keeps_outputs = True
            self.class_names = pretrained_names

    def _summarize_targets(self, train_y: Tensor, all_y: Tensor) -> PlainDict:
        """Compute `target_summary` from the training targets `train_y` and all targets `all_y`."""
        task = "regression" if train_y.is_floating_point() else "classification"
        if self.task not in (None, task):
            raise InputError(f"{type(self).__name__} is for {task}, not {self.task}")
        pretrained_summary = self._inherited.get("target_summary") if self.keeps_outputs else None
        if task == "regression":
            if self.class_weights not in ("auto", "none") or self.positive not in ("auto", None):
                raise InputError("a numeric target has no class_weights and no positive class")
            return pretrained_summary or targets.summarize_regression_targets(train_y)
        if self.input_kind == "lines":
            return {"kind": task}

        names = self.class_names or []
        train_counts = _count_classes(train_y, len(names))
        all_counts = _count_classes(all_y, len(names))
        for name, count in zip(names, all_counts, strict=True):
            if self.folds and 0 < count < self.folds:
                warn_once(
                    f"class {name!r} has fewer samples than there are folds, so some folds lack it"
                )
                break
        positive = targets.select_positive_class(self.positive, all_counts, names)
        if pretrained_summary and self.positive == "auto":
            positive = pretrained_summary.get("positive", 1)
        weights = targets.compute_class_weights(self.class_weights, train_counts, names)
        return {"kind": task, "weights": weights, "positive": positive}

    @cached_property
    def _training_samples(self) -> Samples:
        """`samples["train"]`, with any augmentation applied before scaling."""
        train = self.samples["train"]
        if not self.augment:
            return train
        unscaled = self.encode(self.splits.train_x)
        probe_batch = unscaled.index_select(0, train.rows[:_TRANSFORM_PROBE_ROWS])
        transforms = build_transforms(self.augment, probe_batch)
        return Samples(Augmented(unscaled, transforms, self.scaler), train.y, train.rows)

    @property
    def nbytes(self) -> int:
        """The size of the preprocessed inputs, or 0 if `samples` has not been computed yet."""
        samples = vars(self).get("samples")
        if not samples:
            return 0
        # Validation shares the training tensor.
        return sum(getattr(samples[stage].x, "nbytes", 0) for stage in ("train", "test"))

    @cached_property
    def sample_record(self) -> SampleRecord:
        """The hashes of each stage's samples.

        A built-in data set without a `path` can be loaded again, so only its digests are kept.
        """
        record = create_sample_record(hash_splits(self))
        record["copies"] = count_copies(self.splits.copies)
        groups = self.splits.groups
        if groups is not None:
            pretraining_groups = (self.earlier or {}).get("groups", {})
            record["groups"] = {}
            for stage in ("train", "val"):
                parts = groups[self.samples[stage].rows], pretraining_groups.get(stage, groups[:0])
                record["groups"][stage] = torch.cat(parts).unique()
        is_built_in = type(self).__module__.startswith("lightning_bio.")
        if is_built_in and not getattr(self, "path", None):
            return {"digests": record["digests"]}
        return record

    @planned_for
    def state_dict(self) -> PlainDict:
        """Return what a checkpoint needs to split, encode and scale the data in the same way."""
        return {
            FORMAT_KEY: FORMAT_VERSION,
            "encoding": self.encoding,
            "class_names": self.class_names,
            "label_type": self.label_type,
            "split_version": self.split_version,
            "scaler": [self.scaler.mean, self.scaler.deviation],
            "target_summary": self._summary,
            "earlier": self.earlier,
        }

    @planned_for
    def load_state_dict(self, state_dict: PlainDict) -> None:
        """Restore the preprocessing from `state_dict`, and drop the cached samples."""
        state_dict = migrate_data_state(state_dict)
        previous_rules = self.declared_task, self.split_version
        self.encoding = state_dict["encoding"]
        self.class_names = state_dict["class_names"]
        self.label_type = state_dict["label_type"]
        self.split_version = state_dict["split_version"]
        self._summary = state_dict["target_summary"] or _DEFAULT_TARGET_SUMMARY
        self.earlier = state_dict["earlier"]
        mean, deviation = state_dict["scaler"]
        self.scaler.mean = mean.cpu()
        self.scaler.deviation = deviation.cpu()

        if previous_rules != (self.declared_task, self.split_version):
            vars(self).pop("splits", None)
        for cached_name in ("samples", "sample_record", "_training_samples"):
            vars(self).pop(cached_name, None)
        self._on_device.clear()

    @planned_for
    def setup(self, stage: str) -> None:
        """Load and preprocess the training samples, whatever the `stage`."""
        _ = self._training_samples

    @planned_for
    def train_dataloader(self) -> Batches:
        return self._create_batches("train", self.batch_size, self.seed)

    @planned_for
    def val_dataloader(self) -> Batches:
        return self._create_batches("val", self.evaluation_batch_size, None)

    @planned_for
    def test_dataloader(self) -> Batches:
        return self._create_batches("test", self.evaluation_batch_size, None)

    @property
    def evaluation_batch_size(self) -> int:
        """The batch size of validation and testing, which is at least `batch_size`."""
        held_out_count = max(len(self.samples[stage]) for stage in ("val", "test"))
        max_rows = min(_MAX_EVALUATION_ROWS, _MAX_EVALUATION_VALUES // math.prod(self.input_shape))
        return max(self.batch_size, min(max_rows, held_out_count))

    def _create_batches(self, stage: str, batch_size: int, seed: int | None) -> Batches:
        """Return this rank's loader for `stage`, which shuffles unless `seed` is None.

        The samples are moved to the Trainer's device once, and stay there between epochs.
        """
        samples = self._training_samples if stage == "train" else self.samples[stage]
        if self.trainer is None:
            return Batches(samples, batch_size, seed)
        device = self.trainer.strategy.root_device
        for tensor in (samples.x, samples.y):
            if (id(tensor), device) not in self._on_device:
                self._on_device[id(tensor), device] = tensor.to(device)
        x = self._on_device[id(samples.x), device]
        y = self._on_device[id(samples.y), device]
        samples = Samples(x, y, samples.rows)
        return Batches(samples, batch_size, seed, self.trainer.global_rank, self.trainer.world_size)


def _count_classes(labels: Tensor, class_count: int) -> list[int]:
    """Return the count of each class in `labels`, ignoring indices outside [0, `class_count`)."""
    is_valid = (labels >= 0) & (labels < class_count)
    return labels[is_valid].bincount(minlength=class_count).tolist()


def compute_evidence(data: SupervisedData) -> Evidence:
    """Count the independent units among the rows of `data` that are divided into folds.

    A unit is a group, a set of duplicates or a single row. Their number limits what scores show.
    """
    labels = data.splits.train_y
    units = merge_groups(data.splits.groups, data.splits.copies)
    unit_count = len(labels) if units is None else len(units.unique())
    if labels.is_floating_point():
        return Evidence(len(labels), unit_count, unit_count)
    unit_labels = labels
    if units is not None:
        unit_labels = torch.stack([labels, units]).unique(dim=1)[0]
    class_counts = unit_labels.unique(return_counts=True)[1]
    return Evidence(len(labels), unit_count, int(class_counts.min()), len(class_counts))
