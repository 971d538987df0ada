"""The models as scikit-learn estimators, which log nothing to MLflow and write no files."""

import copy
import inspect
import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from lightning_bio import models
from lightning_bio.config.trainers import KeepSignalHandlers, add_default_stopping
from lightning_bio.data import Splits, SupervisedData
from lightning_bio.errors import InputError, check_range
from lightning_bio.isolation import preserve_global_state
from lightning_bio.models.branched import Branched
from lightning_bio.train.base_population import SingleNetwork
from lightning_bio.train.eligibility import find_user_code
from lightning_bio.train.loop import LoopOptions, TrainingLoop
from lightning_bio.train.stopping import BestWeights, BestWeightsCallback

# With fewer, early stopping would trigger by chance, so it monitors the training loss instead.
_MIN_VALIDATION_SIZE = 10
_PREDICTION_BATCH_SIZE = 4096
_MODEL_OPTIONS = ("hidden", "lr", "dropout", "weight_decay", "activation", "branches", "glia")
_OPTIMIZER_OPTIONS = ("lr", "weight_decay")
_FLOAT_DTYPES = (np.float32, np.float64)


class _BioEstimator(BaseEstimator):
    """Options that are None take the model's defaults.

    Args:
        model: A built-in model's name or class; or an `nn.Module`, which is copied, or its class.
        hidden: The width of each hidden layer.
        lr: Adam's learning rate.
        dropout: The dropout probability after each hidden layer.
        weight_decay: Decoupled, as in AdamW.
        activation: The hidden layers' activation, for an `MLP` or a `GliaMLP`.
        branches: Branches per neuron, for a `DENN`, `DNM` or `SingleBranch`.
        glia: Glial cells per neuron.
        options: The model's other options, such as `{"alpha": 0.5}`.
        max_epochs: Train for this many epochs, on all samples. By default, train until the
            validation loss stops improving, and keep the best weights.
        batch_size: Samples in a step: by default 32, or for over 6,400 samples up to 256.
        validation_fraction: The fraction held out for early stopping, if there is no `max_epochs`.
        scale: Standardise each feature by the training samples.
        random_state: Seeds the initial weights, the split and the order of batches.

    Attributes:
        model_: The trained LightningModule, which takes scaled samples.
        n_iter_: The number of epochs trained.
    """

    def __init__(
        self,
        model: str | Callable[..., nn.Module] = "DENN",
        *,
        hidden: int | Sequence[int] | None = None,
        lr: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        activation: str | None = None,
        branches: int | None = None,
        glia: int | Sequence[int | Sequence[int]] | None = None,
        options: Mapping[str, object] | None = None,
        max_epochs: int | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.2,
        scale: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.model = model
        self.options = options
        self.hidden = hidden
        self.lr = lr
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.activation = activation
        self.branches = branches
        self.glia = glia
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.scale = scale
        self.random_state = random_state

    def _fit_model(
        self, x: NDArray[np.floating], y: Tensor, output_count: int, **data_options: Any
    ) -> None:
        """Set `scaler_`, `model_` and `n_iter_`.

        Args:
            x: The unscaled features, (samples, features).
            y: Class indices, (samples,), or scaled targets, (samples, `output_count`).
            output_count: The number of classes or targets.
            data_options: Further options of `SupervisedData`.
        """
        if self.max_epochs is not None:
            check_range("max_epochs", self.max_epochs, 1)
        check_range("validation_fraction", self.validation_fraction, 0, 0.99)
        seed = int(check_random_state(self.random_state).randint(2**31))
        self.scaler_ = StandardScaler(with_mean=self.scale, with_std=self.scale).fit(x)
        validation_size = round(self.validation_fraction * len(x))
        if self.max_epochs is not None or validation_size < _MIN_VALIDATION_SIZE:
            validation_size = 0
        with preserve_global_state():
            warnings.filterwarnings("ignore", module="lightning")
            logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
            torch.manual_seed(seed)
            data = _PreloadedData(
                batch_size=self.batch_size or min(max(len(x) // 200, 32), 256),
                val_size=validation_size,
                val_split="stratified",
                seed=seed,
                **data_options,
            )
            inputs = self._scale_features(x).float()
            data.preloaded_splits = Splits(inputs, y, inputs[:0], y[:0], output_count)
            model = self._build_model(data)
            trainer_options = {"max_epochs": self.max_epochs} if self.max_epochs else {}
            trainer_config = add_default_stopping({"trainer": trainer_options}, model, data)[
                "trainer"
            ]
            stopping = None
            if callback_specs := trainer_config.get("callbacks"):
                stopping = EarlyStopping(**callback_specs[0]["init_args"])
            self.n_iter_ = _train_model(model, data, trainer_config["max_epochs"], stopping)
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise ValueError("training diverged; lower `lr`")
        self.model_ = model.double()  # so that no prediction depends on the size of its batch

    def _build_model(self, data: SupervisedData) -> models.Supervised:
        """Return an untrained model with the estimator's options, sized for `data`."""
        options = {
            name: getattr(self, name) for name in _MODEL_OPTIONS if getattr(self, name) is not None
        }
        options = copy.deepcopy(options | dict(self.options or {}))
        if isinstance(options.get("hidden"), int | np.integer):
            options["hidden"] = [options["hidden"]]
        source = getattr(models, self.model, None) if isinstance(self.model, str) else self.model
        try:
            if isinstance(source, type) and issubclass(source, models.Supervised):
                model = source(**options)
            elif isinstance(source, models.Supervised) and not options:
                model = copy.deepcopy(source)
            else:
                optimizer_options = {
                    name: options.pop(name) for name in _OPTIMIZER_OPTIONS if name in options
                }
                model = models.Classifier(
                    _build_network(source, data, options), **optimizer_options
                )
        except TypeError as error:
            raise InputError(
                f"model {self.model!r} does not take these options: {error}"
            ) from error
        model.adapt_to(data)
        return model

    def _scale_features(self, x: NDArray[np.floating]) -> Tensor:
        """Return `x`, standardised if `scale` is set, as a float64 tensor in memory of its own."""
        if not self.scale:
            return torch.from_numpy(np.array(x, np.float64, order="C"))
        scaled = (x - self.scaler_.mean_) / self.scaler_.scale_
        return torch.from_numpy(np.asarray(scaled, np.float64, order="C"))

    @torch.no_grad()
    def _compute_outputs(self, x: ArrayLike) -> Tensor:
        """Return the model's outputs, (samples, outputs), for the unscaled features `x`."""
        check_is_fitted(self, "model_")
        inputs = self._scale_features(validate_data(self, x, dtype=_FLOAT_DTYPES, reset=False))
        return torch.cat([self.model_(batch) for batch in inputs.split(_PREDICTION_BATCH_SIZE)])


def _train_model(
    model: models.Supervised, data: SupervisedData, max_epochs: int, stopping: EarlyStopping | None
) -> int:
    """Train `model` and return its epoch count. With `stopping` it ends with its best weights."""
    if find_user_code(model):
        return _train_in_trainer(model, data, max_epochs, stopping)
    if isinstance(model, Branched) and model.uses_swarm:
        model.reject_unused_options()
    population = (
        models.Swarms([model], stopping) if model.swarm_size else SingleNetwork(model, stopping)
    )
    model.train()
    loop = TrainingLoop(population, data, LoopOptions(max_epochs=max_epochs))
    loop.fit()
    model.eval()
    return loop.counters.epoch_count


def _train_in_trainer(
    model: models.Supervised, data: SupervisedData, max_epochs: int, stopping: EarlyStopping | None
) -> int:
    """Do what `_train_model` does with a Lightning Trainer, which runs the hooks of `model`."""
    callbacks: list[Callback] = [KeepSignalHandlers()]
    if stopping:
        callbacks += [stopping, BestWeightsCallback(BestWeights(stopping.monitor, stopping.mode))]
    # Under SLURM, a Trainer would load any checkpoint that it finds in its root directory.
    with tempfile.TemporaryDirectory() as root_directory:
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=max_epochs,
            callbacks=callbacks,
            default_root_dir=root_directory,
            logger=False,
            enable_checkpointing=bool(stopping),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(model, datamodule=data)
    model.eval()
    model.trainer = None
    return trainer.current_epoch


class BioClassifier(ClassifierMixin, _BioEstimator):
    __doc__ = f"A classifier. {_BioEstimator.__doc__}"

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:  # noqa: N803
        x, labels = validate_data(self, X, y, dtype=_FLOAT_DTYPES)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class; a classifier needs at least two")
        self._fit_model(
            x, torch.from_numpy(class_indices), len(self.classes_), class_weights="none"
        )
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:  # noqa: N803
        return self._compute_outputs(X).softmax(1).numpy()

    def predict(self, X: ArrayLike) -> NDArray[np.generic]:  # noqa: N803
        class_indices = self._compute_outputs(X).argmax(1).numpy()
        return self.classes_[class_indices]


class BioRegressor(RegressorMixin, _BioEstimator):
    __doc__ = f"A regressor, of one target or several. {_BioEstimator.__doc__}"

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:  # noqa: N803
        """Train on `X` and the standardised targets `y`, and return this estimator."""
        x, targets = validate_data(
            self, X, y, dtype=_FLOAT_DTYPES, multi_output=True, y_numeric=True
        )
        # Scaled in float64, since float32 would lose the differences between large, close values.
        self.target_scaler_ = StandardScaler()
        self.is_flat_ = targets.ndim == 1
        targets = targets.reshape(len(targets), -1).astype(float)
        scaled = np.asarray(self.target_scaler_.fit_transform(targets))
        self._fit_model(x, torch.tensor(scaled, dtype=torch.float32), scaled.shape[1])
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:  # noqa: N803
        outputs = self._compute_outputs(X).numpy()
        values = outputs * self.target_scaler_.scale_ + self.target_scaler_.mean_
        return values[:, 0] if self.is_flat_ else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _PreloadedData(SupervisedData):
    """A DataModule whose `preloaded_splits` are assigned after construction."""

    preloaded_splits: Splits

    def load(self) -> Splits:
        return self.preloaded_splits


def _build_network(source: object, data: SupervisedData, options: dict[str, object]) -> nn.Module:
    """Copy the module `source`, or call the class `source` with `options`.

    As in a command, a class that takes `input_shape` or `num_classes` gets those of `data`.
    """
    if isinstance(source, nn.Module) and not isinstance(source, LightningModule) and not options:
        return copy.deepcopy(source).float()
    if isinstance(source, nn.Module) or not callable(source):
        raise TypeError("expected a built-in model, an nn.Module class, or a module and no options")
    sizes = {"input_shape": list(data.input_shape), "num_classes": data.num_classes}
    parameters = inspect.signature(source).parameters
    size_options = {name: size for name, size in sizes.items() if name in parameters}
    return source(**(size_options | options))
