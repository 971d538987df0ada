"""A comparison's options, and the candidate models: those that the user names, or the defaults.

A module instance may have been trained on the test folds, so it gets new weights for each split.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pkgutil import resolve_name
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_bio import models
from lightning_bio.analysis.statistics import MIN_PAIRS
from lightning_bio.config import objects
from lightning_bio.config.objects import StoredEstimator
from lightning_bio.data import Arrays, SupervisedData, Table
from lightning_bio.data.forecasting import Forecasting
from lightning_bio.errors import InputError, check_range
from lightning_bio.nn.glia import ALPHA
from lightning_bio.plain_config import OBJECTS_MODULE, get_class_name

MAX_SPLITS = 10_000
MAX_TRIALS = 1000


@dataclass
class Compare:
    """Compare models by nested cross-validation, with the same tuning budget for each.

    Args:
        models: Classes, by name or with their options; the first is the baseline. A mapping gives
            them short names. By default those that suit the data.
        data: Several data sets in place of `--data`, as a list or by name.
        metric: Such as accuracy, auc or rmse. By default the one that a search would choose.
        margin: Two models are equivalent if their difference is confidently below this.
            By default 0.01, or for an error metric 2% of the baseline's.
        folds: The number of cross-validation folds.
        repeats: Runs of the whole cross-validation. By default 2, or 1 above 20,000 samples.
        space: Further hyperparameters to tune, each a list of choices or `{low, high, log}`.
        trials: The settings that each model tries on each fold. By default 3, or 8 with a space.
        noise: Compare at each of these standard deviations of input noise, for a curve.
        train_size: Likewise, with each of these numbers of training samples.
        weights: Likewise, with the networks' widths scaled to each of these numbers of weights.
        name: The name of the MLflow run under which the others are nested.
    """

    models: list[Any] | dict[str, Any] | None = None
    data: list[Any] | dict[str, Any] | None = None
    metric: str | None = None
    margin: float | None = None
    folds: int = 5
    repeats: int | None = None
    space: dict[str, Any] = field(default_factory=dict)
    trials: int | None = None
    name: str | None = None
    noise: list[float] = field(default_factory=list)
    train_size: list[int] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_range("compare.folds", self.folds, 2, MAX_SPLITS)
        if self.repeats is not None:
            check_range("compare.folds × repeats", self.folds * self.repeats, MIN_PAIRS, MAX_SPLITS)
        check_range("compare.trials", 1 if self.trials is None else self.trials, 1, MAX_TRIALS)
        check_range("compare.margin", self.margin or 0, 0)
        check_range("compare.weights", min(self.weights, default=1), 1)
        check_range("compare.train_size", min(self.train_size, default=2), 2)
        if self.models is not None and len(self.models) < 2:
            raise InputError("compare.models needs a baseline and at least one more model")
        if self.metric:
            self.metric = self.metric.removeprefix("test/")
            if "/" in self.metric:
                raise InputError(
                    f"compare.metric={self.metric} names a stage, but models are compared on the"
                    " test folds; remove the prefix"
                )


_STORED_MODULES = {
    f"{objects.__name__}.{stored_class.__name__}": stored_class
    for stored_class in (objects.StoredNetwork, objects.StoredModel)
}


def replace_module_instances(spec: Any) -> Any:
    """Return `spec` with each stored module instance replaced by one that gets new weights."""
    if isinstance(spec, list):
        return [replace_module_instances(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    stored_class = _STORED_MODULES.get(spec.get("class_path", ""))
    if stored_class is None:
        return {key: replace_module_instances(value) for key, value in spec.items()}
    replacement = objects.store_object(
        stored_class, _Reinitialized(stored_class(**spec["init_args"]))
    )
    replacement["init_args"]["name"] = spec["init_args"]["name"]
    return replacement


class _Reinitialized:
    """A wrapper that unpickles as `module`, with newly initialized weights each time.

    The class's name is that of the stored file, and so part of the config that identifies a run.

    Raises:
        InputError: If no `reset_parameters` sets one of the trained parameters of `module`.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.module.zero_grad()
        originals = {
            name: parameter.detach().clone()
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad and not is_lazy(parameter)
        }
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for name in originals:
                self.module.get_parameter(name).fill_(torch.nan)
            torch.default_generator.manual_seed(0)  # so that equal architectures pickle equally
            reinitialize_parameters(self.module)
            for name, original in originals.items():
                parameter = self.module.get_parameter(name)
                if not parameter.isnan().any():
                    continue
                if not _is_constant(original):
                    raise InputError(
                        f"compare reinitializes the weights for each split, but no"
                        f" reset_parameters() sets {name} of this {type(module).__name__}; pass its"
                        " class, or a partial"
                    )
                parameter.copy_(original)

    def __reduce__(self) -> tuple[Callable[[nn.Module], nn.Module], tuple[nn.Module]]:
        return reinitialize_parameters, (self.module,)


@torch.no_grad()
def reinitialize_parameters(module: nn.Module) -> nn.Module:
    """Call `reset_parameters` throughout `module`, and return it. Frozen parameters are kept.

    Stored pickles name this function, so moving it needs an entry in `migrations.MOVED_MODULES`.
    """
    frozen = {
        parameter: parameter.clone()
        for parameter in module.parameters()
        if not parameter.requires_grad
    }
    # A parent comes after its children, since it may override their initialization.
    for layer in reversed(list(module.modules())):
        parameters = list(layer.parameters())
        is_frozen = bool(parameters) and not any(
            parameter.requires_grad for parameter in parameters
        )
        if hasattr(layer, "reset_parameters") and not is_frozen:
            layer.reset_parameters()  # type: ignore[operator]
    for parameter, values in frozen.items():
        parameter.copy_(values)
    return module


def _is_constant(values: torch.Tensor) -> bool:
    """Return whether all `values` are equal, which means that a gain or a bias is untrained."""
    return len(values.unique()) <= 1


ClassSpec = dict[str, Any]
"""A class and its arguments, under the keys "class_path" and "init_args"."""
TrialOverrides = dict[str, Any]
"""Overrides of a config. An estimator's parameters have the prefix `ESTIMATOR_PREFIX`."""

ESTIMATOR_PREFIX = "estimator."

# A DNM multiplies one synapse per input, so with more inputs than this it hardly learns.
_MAX_DNM_INPUTS = 40
_DNM_BRANCH_COUNT = 3


class InputFormat(Enum):
    """How the samples are passed to an estimator."""

    ORIGINAL = auto()
    """A table's feature columns as a DataFrame, or any other data as an unscaled matrix."""
    ENCODED = auto()
    """The networks' inputs as a matrix: imputed, one-hot encoded and scaled."""
    ENCODED_FRAME = auto()
    """The same as a DataFrame, whose numeric columns have their names."""
    ENCODED_LABELS = auto()
    """The networks' inputs as a matrix, with class indices in place of the labels."""


@dataclass(frozen=True)
class Candidate:
    """One model of a comparison.

    Attributes:
        name: Its name in the report.
        spec: Its class and arguments.
        is_estimator: Whether it is a scikit-learn estimator, and not a network.
        control: The name of the candidate that has all its advantages but the biological one.
        has_own_loss: Whether its loss is not comparable with the others'.
        trials: The hyperparameter settings that it tries on each split.
        space_names: The entries of `compare.space` that its `trials` vary.
        input_format: How an estimator gets the samples.
    """

    name: str
    spec: ClassSpec
    is_estimator: bool = False
    control: str | None = None
    has_own_loss: bool = False
    trials: list[TrialOverrides] = field(default_factory=list)
    space_names: set[str] = field(default_factory=set)
    input_format: InputFormat | None = None


def index_specs_by_name(entries: Sequence[object] | Mapping[str, object]) -> dict[str, ClassSpec]:
    """Return the specs of `entries` by short name.

    In a list, entries of the same class are named with the options in which they differ.
    """
    if isinstance(entries, Mapping):
        return {str(name): parse_spec(entry) for name, entry in entries.items()}
    specs = list(map(parse_spec, entries))
    class_names = [get_class_name({"model": spec}, "model") for spec in specs]
    specs_by_name: dict[str, ClassSpec] = {}
    for class_name, spec in zip(class_names, specs, strict=True):
        siblings = [
            other for name, other in zip(class_names, specs, strict=True) if name == class_name
        ]
        if len(siblings) > 1 and OBJECTS_MODULE in str(spec):  # an object has no options
            suffixes = [str(len(specs_by_name) + 1)]
        else:
            suffixes = [
                f"{option}={value}"
                for option, value in spec["init_args"].items()
                if any(sibling["init_args"].get(option) != value for sibling in siblings)
            ]
        specs_by_name[" ".join([class_name, *suffixes])] = spec
    if len(specs_by_name) < len(specs):
        raise InputError(
            "two entries of compare.models or compare.data have the same name; pass a mapping"
            " from names to entries"
        )
    return specs_by_name


def parse_spec(entry: object) -> ClassSpec:
    """Return the spec of `entry`, which is a class's name or a spec."""
    if isinstance(entry, str):
        return _make_spec(entry)
    if not (isinstance(entry, Mapping) and "class_path" in entry):
        raise InputError(f"compare needs a class's name, or its class_path and init_args: {entry}")
    return _make_spec(entry["class_path"], **entry.get("init_args") or {})


def parse_candidates(entries: Sequence[object] | Mapping[str, object]) -> list[Candidate]:
    """Return a candidate for each of `entries`, the value of `compare.models`."""
    return [_parse_candidate(name, spec) for name, spec in index_specs_by_name(entries).items()]


def list_default_candidates(data: SupervisedData) -> list[Candidate]:
    """Return the default models for `data`.

    They are a baseline, the biological networks, their controls and, for a table, two estimators.
    """
    if data.input_kind != "values":
        name = "GliaLSTM" if data.input_kind == "tokens" else "GliaRNN"
        baseline = Candidate(name.removeprefix("Glia"), _make_spec(name, glia=0))
        return [baseline, Candidate(name, _make_spec(name))]
    # GliaMLP and DENN have the baseline's number of weights.
    candidates = [
        Candidate("MLP", _make_spec("MLP")),
        Candidate("GliaMLP", _make_spec("GliaMLP"), control="MLP with gain"),
        Candidate("DENN", _make_spec("DENN")),
        Candidate("MLP with gain", _make_spec("MLP", gain=1 + ALPHA)),
    ]
    has_flat_arrays = isinstance(data, Arrays) and len(data.input_shape) == 1
    if not (isinstance(data, Table | Forecasting) or has_flat_arrays):
        return candidates
    is_regression = data.target_summary["kind"] == "regression"
    input_count = math.prod(data.input_shape)
    if input_count <= _MAX_DNM_INPUTS:
        candidates += _list_dnm_candidates(input_count, data.num_classes, is_regression)
    return candidates + _list_estimator_candidates(is_regression)


def _list_dnm_candidates(
    input_count: int, output_count: int, is_regression: bool
) -> list[Candidate]:
    """Return a DNM with `input_count` inputs, and an MLP with about as many weights."""
    neuron_count = output_count if is_regression or output_count > 2 else 1
    weight_count = 2 * _DNM_BRANCH_COUNT * input_count * neuron_count
    width = max(round((weight_count - output_count) / (input_count + 1 + output_count)), 1)
    control = Candidate("MLP of DNM's size", _make_spec("MLP", hidden=[width], lr=0.01))
    dnm = Candidate("DNM", _make_spec("DNM", branches=_DNM_BRANCH_COUNT), control=control.name)
    return [dnm, control]


def _list_estimator_candidates(is_regression: bool) -> list[Candidate]:
    """Return scikit-learn's linear model and random forest for the task."""
    if is_regression:
        linear = _make_spec("sklearn.linear_model.Ridge")
        forest_class = "sklearn.ensemble.RandomForestRegressor"
        forest = _make_spec(forest_class, n_estimators=50, max_features=0.33)
    else:
        linear = _make_spec("sklearn.linear_model.LogisticRegression", max_iter=1000)
        forest_class = "sklearn.ensemble.RandomForestClassifier"
        forest = _make_spec(forest_class, n_estimators=50, max_features="sqrt")
    return [
        Candidate(name, spec, is_estimator=True, input_format=InputFormat.ENCODED)
        for name, spec in (("linear model", linear), ("random forest", forest))
    ]


def _make_spec(class_path: str, /, **init_args: object) -> ClassSpec:
    return {"class_path": class_path, "init_args": init_args}


def _parse_candidate(name: str, spec: ClassSpec) -> Candidate:
    """Return the candidate for `spec`, which names a model, a network or an estimator."""
    path = spec["class_path"]
    try:
        model_class = resolve_name(path) if "." in path else getattr(models, path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"compare.models: there is no model {path} ({error})") from error
    if isinstance(model_class, type):
        if issubclass(model_class, LightningModule):
            has_own_loss = not issubclass(model_class, models.Supervised)
            return Candidate(name, replace_module_instances(spec), has_own_loss=has_own_loss)
        if issubclass(model_class, nn.Module):
            return Candidate(name, _make_spec("Classifier", network=replace_module_instances(spec)))
        has_estimator_methods = hasattr(model_class, "fit") and hasattr(model_class, "get_params")
        if has_estimator_methods or model_class is StoredEstimator:
            return Candidate(name, spec, is_estimator=True)
    raise InputError(f"compare.models: {path} is neither a network nor a scikit-learn estimator")
