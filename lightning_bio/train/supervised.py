"""`Supervised`, the base class of the built-in models, with its calibration and checkpoint data."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.types import (
    EVAL_DATALOADERS,
    TRAIN_DATALOADERS,
    OptimizerLRScheduler,
)
from torch import Tensor, nn
from torch.optim import AdamW

from lightning_bio.batches import Batches
from lightning_bio.errors import InputError, check_range
from lightning_bio.migrations import FORMAT_VERSION, METADATA_KEY, PlainDict
from lightning_bio.redaction import make_serializable
from lightning_bio.train.optimizer_config import OptimizerConfig
from lightning_bio.train.stacking.layer import collect_attributes, resolve_attribute_path
from lightning_bio.train.steps import Batch, TaskSteps, gather_from_ranks
from lightning_bio.train.tasks import (
    LOGIT_OFFSETS,
    NO_LABEL,
    Classification,
    Regression,
    TargetSummary,
    create_task,
)

DEFAULT_LEARNING_RATE = 1e-3
"""The `lr` of a model whose class declares none, such as `Classifier`."""
DATA_ARGUMENTS = frozenset({"input_shape", "num_classes", "vocabulary", "target_summary"})
"""The constructor arguments of any model or network that are filled in from the data."""

LayerState = dict[str, object]
"""The attributes of a user's layers that a `state_dict` omits, such as a step count, by path."""
LAYER_STATE = "layer_state"
"""The key of a `LayerState` in a checkpoint."""
_LIBRARY_PREFIXES = ("torch.", "lightning_bio.")

_MIN_TEMPERATURE = 1e-4
_MAX_TEMPERATURE = 1e4
_BISECTION_STEPS = 24
# The precision of a Gaussian prior on each bias, which bounds the bias of a class with no samples.
_PRIOR_PRECISION = 0.25
_BIAS_ITERATIONS = 40


def collect_layer_state(network: nn.Module) -> LayerState:
    """Return copies of the plain attributes of the user-defined modules in `network`.

    An attribute is plain if `torch.load` accepts it with `weights_only=True`.
    """
    user_module_paths = {
        path
        for path, module in network.named_modules()
        if not type(module).__module__.startswith(_LIBRARY_PREFIXES)
    }
    if not user_module_paths:
        return {}
    state_dict_paths = network.state_dict().keys()
    state: LayerState = {}
    for path, value in collect_attributes(network).items():
        is_of_user_module = path.rpartition(".")[0] in user_module_paths
        if not is_of_user_module or path in state_dict_paths or not _is_plain(value):
            continue
        state[path] = value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
    return state


def diff_layer_state(before: LayerState, after: LayerState) -> LayerState:
    """Return the entries of `after` that `before` lacks, or has with another value."""
    return {
        path: value
        for path, value in after.items()
        if path not in before or not _is_equal(before[path], value)
    }


def load_layer_state(network: nn.Module, state: LayerState) -> None:
    """Set the attributes of the modules in `network` to copies of the values in `state`."""
    for path, value in copy.deepcopy(state).items():
        owner, name = resolve_attribute_path(network, path)
        current = getattr(owner, name, None)
        has_same_type = type(current) is type(value)
        # A container is updated in place, since other layers may hold a reference to it.
        if has_same_type and isinstance(current, dict) and isinstance(value, dict):
            current.clear()
            current.update(value)
        elif has_same_type and isinstance(current, list) and isinstance(value, list):
            current[:] = value
        elif isinstance(current, Tensor) and isinstance(value, Tensor):
            setattr(owner, name, value.to(current.device))
        else:
            setattr(owner, name, value)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is Tensor:
        return not value.requires_grad
    return value is None or type(value) in (bool, int, float, str)


def _is_equal(first: object, second: object) -> bool:
    """Return whether the plain values `first` and `second` have equal types and contents."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.equal(first.to(second), second)
    if isinstance(first, dict) and isinstance(second, dict):
        return _is_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return first == second


def fit_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """Return the divisor of `logits` that minimises the cross-entropy. It changes no prediction.

    As in Platt scaling, the labels are smoothed by one pseudo-sample per class. Otherwise a network
    that makes no error would get probabilities of 0 and 1.

    Args:
        logits: (samples, classes).
        labels: The class indices, (samples,).
        weights: The weight of each sample in the loss, (samples,).
    """
    logits = logits.double()
    sample_count, class_count = logits.shape
    smoothing = 1 / (sample_count + class_count)
    smoothed_labels = torch.full_like(logits, smoothing)
    smoothed_labels.scatter_(1, labels[:, None], 1 - (class_count - 1) * smoothing)
    low = math.log(_MIN_TEMPERATURE)
    high = math.log(_MAX_TEMPERATURE)
    for _ in range(_BISECTION_STEPS):  # the loss is convex in the inverse temperature
        middle = (low + high) / 2
        probabilities = (logits / math.exp(middle)).softmax(1)
        gradient = ((probabilities - smoothed_labels) * logits).sum(1) @ weights.double()
        if gradient > 0:  # the probabilities are overconfident
            low = middle
        else:
            high = middle
    return math.exp((low + high) / 2)


def fit_logit_biases(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Return the (classes,) biases that minimise the cross-entropy when added to the logits.

    With these biases, each class's mean probability matches its frequency in `labels`.

    Args:
        probabilities: The uncorrected probabilities, (samples, classes).
        labels: The class indices, (samples,).
    """
    observed_counts = labels.bincount(minlength=probabilities.shape[1]).to(probabilities)
    biases = torch.zeros_like(observed_counts)
    for _ in range(_BIAS_ITERATIONS):
        factors = biases.exp()
        expected_counts = factors * ((probabilities @ factors).reciprocal() @ probabilities)
        gradient = expected_counts - observed_counts + _PRIOR_PRECISION * biases
        # The divisor is an upper bound on the curvature, so no step overshoots.
        biases -= gradient / (expected_counts.maximum(observed_counts) + _PRIOR_PRECISION)
    return biases


def add_metadata(
    checkpoint: PlainDict, model: LightningModule, data: LightningDataModule | None
) -> None:
    """Add the format version and the config that rebuilds `model` and `data` to `checkpoint`.

    With this entry, a checkpoint can be opened with no other options. An existing one is kept.
    """
    config = {"model": _build_class_spec(model)}
    if data is not None and data.hparams:
        config["data"] = _build_class_spec(data)
    metadata = {
        "format": FORMAT_VERSION,
        "config": config,
        "sizes": collect_data_sizes(data, SimpleNamespace(**model.hparams)),
        "samples": getattr(data, "sample_record", None),
    }
    checkpoint.setdefault(METADATA_KEY, metadata)


def collect_data_sizes(*sources: object) -> PlainDict:
    """Return `DATA_ARGUMENTS` and `input_kind`, each from the first of `sources` that has it.

    These values suffice to build a model without its data.
    """
    sizes = {}
    for name in (*DATA_ARGUMENTS, "input_kind"):
        values = (getattr(source, name, None) for source in sources)
        sizes[name] = next((value for value in values if value is not None), None)
    sizes["input_kind"] = sizes["input_kind"] or "values"
    if sizes["input_kind"] == "values":
        sizes["vocabulary"] = None
    return make_serializable(sizes)


def _build_class_spec(instance: LightningModule | LightningDataModule) -> PlainDict:
    """Return the `class_path` and `init_args` of `instance`, without `DATA_ARGUMENTS`."""
    init_args = {
        name: make_serializable(value)
        for name, value in instance.hparams.items()
        if name not in DATA_ARGUMENTS
    }
    class_path = f"{type(instance).__module__}.{type(instance).__name__}"
    return {"class_path": class_path, "init_args": init_args}


class Supervised(TaskSteps):
    """One network, trained by Adam on its task's loss. A subclass implements `make_network`.

    Args:
        lr: Adam's learning rate.
        lr_decay: The learning rate decays exponentially, per step, to this fraction of `lr`.
        weight_decay: Decoupled weight decay, as in AdamW.
        patience: The commands stop training after this many validations without improvement. By
            default it depends on the data; with a limit such as `max_epochs`, they do not stop
            early.
        input_shape: The shape of one sample. Like the next three, it comes from the DataModule.
        num_classes: The number of classes, or of numeric targets.
        vocabulary: The tokens, if the inputs are token indices.
        target_summary: The kind of target, and its scale or its class weights.
    """

    network: nn.Module
    input_kinds: tuple[str, ...] = ("values",)
    """The values of a DataModule's `input_kind` that the model accepts."""
    input_shape: tuple[int, ...] | None = None
    chosen_recipe: OptimizerConfig | None = None
    """The optimizer that `--optimizer` selects instead of Adam."""
    as_built: LayerState
    """The layer state of `network` before any training."""
    _prepared_by: tuple[type, PlainDict] | None = None
    """The type and the `state_dict` of the DataModule of the latest `fit`."""
    swarm_size = 0
    """The number of values in the model's particle swarm, or 0 if it trains by gradients."""

    def __init__(
        self,
        *,
        lr: float = DEFAULT_LEARNING_RATE,
        lr_decay: float = 1.0,
        weight_decay: float = 0.0,
        patience: int | None = None,
        input_shape: Sequence[int] | None = None,
        num_classes: int | None = None,
        vocabulary: Sequence[str] | None = None,
        target_summary: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.reset_scores(1)
        check_range("lr", lr, 0)
        check_range("lr_decay", lr_decay, 0, 1)
        check_range("weight_decay", weight_decay, 0)
        if patience is not None:
            check_range("patience", patience, 1)
        self.patience = patience
        self.lr = lr
        self.lr_decay = lr_decay
        self.weight_decay = weight_decay
        self.save_hyperparameters(ignore="network", logger=False)
        # A checkpoint with a `torch.Size` or a NumPy integer would not load with `weights_only`.
        self.hparams.update(make_serializable(self.hparams))
        if target_summary:
            self.apply_target_summary(target_summary)
        if input_shape is not None and num_classes is not None:
            self.build(input_shape, num_classes)

    @property
    def is_calibrated_after_training(self) -> bool:
        """Whether calibration after the last training step can change a metric."""
        # Of the metrics, only the AUC of more than two classes depends on the logit offsets.
        return len(self._get_class_weights()) > 2

    @abstractmethod
    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Create the network from `self.hparams`. It maps a batch to (batch, `num_classes`)."""

    def build(self, input_shape: Sequence[int], num_classes: int) -> None:
        """Create `self.network` for `input_shape`. A Trainer with a DataModule does this itself."""
        self.network = self.make_network(input_shape, num_classes)
        self.input_shape = tuple(input_shape)
        self.as_built = collect_layer_state(self.network)
        self.hparams.update(input_shape=list(input_shape), num_classes=num_classes)

    def apply_target_summary(self, summary: TargetSummary) -> None:
        """Switch to the task that `summary` describes, unless the model has a custom task."""
        if type(self.task) in (Classification, Regression):
            self._set_task(summary)
            self.reset_scores(1)

    def _set_task(self, summary: TargetSummary) -> None:
        self.task = create_task(summary)
        self.hparams["target_summary"] = dict(self.task.summaries[0])

    def _get_class_weights(self) -> list[float]:
        if type(self.task) is not Classification:
            return []
        return self.task.summaries[0].get("weights") or []

    def adapt_task_to(self, data: object) -> None:
        """Apply the `target_summary` of `data`, if the model has none yet.

        A model keeps the summary that it has, since its weights were trained for that one.
        """
        model_summary = self.hparams.get("target_summary")
        data_summary = getattr(data, "target_summary", None)
        if not data_summary:
            return
        if model_summary:
            if model_summary["kind"] != data_summary["kind"]:
                raise InputError(
                    f"the model is for {model_summary['kind']},"
                    f" but the data are for {data_summary['kind']}"
                )
            return
        summary = dict(data_summary)
        if weights := summary.get("weights"):
            unused_output_count = (self.hparams.get("num_classes") or 0) - len(weights)
            summary["weights"] = weights + [1.0] * unused_output_count
        self.apply_target_summary(summary)

    def adapt_to(self, data: Any) -> None:
        """Check that the model accepts `data`, a DataModule, and build the network if necessary."""
        input_kind = getattr(data, "input_kind", None)
        if input_kind and input_kind not in self.input_kinds:
            raise InputError(
                f"{type(self).__name__} takes {' or '.join(self.input_kinds)},"
                f" but the inputs of this {type(data).__name__} are {input_kind}"
            )
        self.adapt_task_to(data)
        if hasattr(self, "network"):
            return
        input_shape = getattr(data, "input_shape", None)
        data_class_count = getattr(data, "num_classes", None)
        if input_shape is None or data_class_count is None:
            raise InputError(
                f"{type(self).__name__} needs `input_shape` and `num_classes`:"
                " as its arguments, or as attributes of the DataModule"
            )
        num_classes = self.hparams.get("num_classes") or data_class_count
        must_match = isinstance(self.task, Regression)
        if num_classes < data_class_count or (must_match and num_classes != data_class_count):
            raise InputError(f"num_classes is {num_classes}, but the data have {data_class_count}")
        if input_kind in ("tokens", "lines"):
            self.hparams["vocabulary"] = data.vocabulary
        self.build(input_shape, num_classes)

    def setup(self, stage: str) -> None:
        """Adapt to the trainer's data, and give later data the training data's preprocessing."""
        data: Any = getattr(self.trainer, "datamodule", None)
        self.adapt_to(data)
        if not hasattr(type(data), "sample_record"):  # it is not a `SupervisedData`
            return
        if stage == "fit":
            self._prepared_by = (type(data), data.state_dict())
        elif self._prepared_by:
            # Another instance must preprocess as the training data did, as with a checkpoint.
            training_type, training_state = self._prepared_by
            is_same_type = type(data) is training_type
            if (
                is_same_type
                and data.state_dict()["class_names"] is not training_state["class_names"]
            ):
                data.load_state_dict(training_state)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of `x` plus the logit offsets, or numeric targets in their units."""
        outputs = self.network(x)
        if self.task.changes_outputs:
            return self.task.transform_outputs(outputs.t()[None])[0].t()
        return outputs

    def compute_outputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, targets = self.task.split_batch(batch)
        if targets.is_floating_point() and isinstance(self.task, Classification):
            raise InputError(
                f"class labels must be integers, not {targets.dtype};"
                " for regression, use a DataModule from lightning_bio.data"
            )
        return self(inputs).flatten(0, -2).t().unsqueeze(0), targets.unsqueeze(0)

    def prepare_training(self, batches: TRAIN_DATALOADERS) -> None:
        """Fit any state that has no gradient to the training `batches`, before the first step."""

    def finalize_training(self, batches: EVAL_DATALOADERS | None) -> None:
        """Calibrate the model on the validation `batches`, if any, after the last step."""

    def fit_logit_offsets(self, validation_batches: object, training_batches: object) -> None:
        """Fit the offsets that remove the class weights' effect from the probabilities.

        The default offsets are exact only at the minimum of the expected weighted loss. They are
        corrected on `validation_batches` or, if those are empty, on `training_batches`.
        """
        batches = validation_batches or training_batches
        class_weights = self._get_class_weights()
        if not (class_weights and isinstance(batches, Batches)):
            return
        offsets = torch.tensor(class_weights, dtype=torch.float64).log().float()
        probabilities, labels = self._predict_probabilities(batches, offsets)
        if probabilities.sum().isfinite():  # training may have diverged
            offsets -= fit_logit_biases(probabilities, labels)
        self._set_task({**self.task.summaries[0], LOGIT_OFFSETS: offsets.tolist()})

    @torch.no_grad()
    def _predict_probabilities(self, batches: Batches, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (samples, classes) probabilities and labels of `batches`, from all ranks."""
        parameter = next(self.parameters())
        training_modes = {module: module.training for module in self.modules()}
        results = []
        with isolate_rng(include_cuda=parameter.is_cuda):
            self.eval()
            for inputs, labels in batches:
                dtype = parameter.dtype if inputs.is_floating_point() else inputs.dtype
                logits = self(inputs.to(parameter.device, dtype)).float().cpu() - offsets
                is_labelled = labels.cpu() != NO_LABEL
                results.append((logits.softmax(1)[is_labelled], labels.cpu()[is_labelled]))
        for module, is_training in training_modes.items():
            module.training = is_training
        probabilities, all_labels = zip(*gather_from_ranks(results, batches), strict=True)
        return torch.cat(probabilities), torch.cat(all_labels)

    def on_train_start(self) -> None:
        """Call `prepare_training` with the trainer's training loader."""
        self.prepare_training(self.trainer.train_dataloader)

    def on_fit_end(self) -> None:
        """Call `finalize_training`, then fit the logit offsets if classes are weighted."""
        self.finalize_training(self.trainer.val_dataloaders)
        if self._get_class_weights():
            self.to(self.trainer.strategy.root_device)  # Lightning has moved the model to the CPU
            self.fit_logit_offsets(self.trainer.val_dataloaders, self.trainer.train_dataloader)
            self.cpu()

    def build_artifacts(self, data: Any) -> dict[str, Any]:
        """Describe the model trained on `data`: text and figures by file name, and metrics."""
        return {}

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Remove `step` from the trainer's callback metrics."""
        # A ModelCheckpoint would name its files by the `step` that `log_epoch_metrics` logs. That
        # value is the epoch, so the files of one epoch would overwrite each other.
        self.trainer.callback_metrics.pop("step", None)

    def log_epoch_metrics(self, metrics: dict[str, Tensor]) -> None:
        self.log_dict({name: values[0] for name, values in metrics.items()}, prog_bar=True)
        self.log("step", float(self.current_epoch))  # Lightning's way to plot against the epoch

    def get_optimizer_config(self) -> OptimizerConfig:
        """Return the optimizer that `--optimizer` selected, or else AdamW with `lr`."""
        options = {"lr": self.lr, "weight_decay": self.weight_decay, "fused": True}
        return self.chosen_recipe or OptimizerConfig(AdamW, options, self.lr_decay)

    def get_trained_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters() if self.chosen_recipe else self.network.parameters()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return the optimizer and schedule that `get_optimizer_config` describes."""
        config = self.get_optimizer_config()
        step_count, allows_fused = config.read_trainer(self.attached_trainer)
        return config.build_optimizer(self.get_trained_parameters(), step_count, allows_fused)

    def get_changed_layer_state(self) -> LayerState:
        """Return the layer attributes that have changed since the network was built.

        A checkpoint omits the others, so that loading it does not overwrite a new option value.
        """
        return diff_layer_state(getattr(self, "as_built", {}), collect_layer_state(self.network))

    def on_load_checkpoint(self, checkpoint: PlainDict) -> None:
        """Restore the target summary and the layer state from `checkpoint`."""
        if summary := checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("target_summary"):
            if summary.get("weights") and LOGIT_OFFSETS not in summary:
                # Up to format 4, the probabilities included the effect of the class weights.
                summary = {**summary, LOGIT_OFFSETS: [0.0] * len(summary["weights"])}
            self.apply_target_summary(summary)
        if layer_state := checkpoint.get(LAYER_STATE):
            load_layer_state(self.network, layer_state)

    def on_save_checkpoint(self, checkpoint: PlainDict) -> None:
        """Add the changed layer state and this library's metadata to `checkpoint`."""
        checkpoint[LAYER_STATE] = self.get_changed_layer_state()
        add_metadata(checkpoint, self, getattr(self.attached_trainer, "datamodule", None))
