"""Parsing `search.space`, and sampling overrides of `fit` options from it."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from optuna import Trial

from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError, check_range
from lightning_bio.models.mlp import MAX_DEPTH, WIDTH_OPTIONS, list_layer_widths
from lightning_bio.plain_config import Config, flatten_config
from lightning_bio.search.sampler import suggest_counts

_RANGE_KEYS = {"low", "high", "log", "step", "layers", "per_neuron"}
_SHAPE_OPTIONS = ("model", *WIDTH_OPTIONS)


@dataclass(frozen=True)
class _ChoiceDimension:
    """An option that takes one of `values`."""

    values: list[object]

    def suggest_value(self, trial: Trial, option: str) -> object:
        # Optuna stores only scalars, so a list or a class spec is labelled by its JSON.
        labels = [
            value if isinstance(value, str | int | float | None) else json.dumps(value)
            for value in self.values
        ]
        return self.values[labels.index(trial.suggest_categorical(option, labels))]

    def list_boundary_values(self) -> list[object]:
        return self.values


@dataclass(frozen=True)
class _RangeDimension:
    """An option that takes numbers from `low` to `high`, which are integers if `low` is one.

    Attributes:
        layer_counts: If set, the value is a list with one number per layer, and this is the
            lowest and the highest number of layers.
        is_per_neuron: Whether the value is a list for each layer, with one integer per neuron.
    """

    low: float
    high: float
    is_log: bool = False
    step: float | None = None
    layer_counts: "_RangeDimension | None" = None
    is_per_neuron: bool = False

    def suggest_value(self, trial: Trial, option: str) -> object:
        if self.layer_counts is None:
            return self.suggest_number(trial, option)
        depth = int(self.layer_counts.suggest_number(trial, f"{option}.layers"))
        return [self.suggest_number(trial, f"{option}.{layer}") for layer in range(depth)]

    def list_boundary_values(self) -> list[object]:
        if self.layer_counts is None:
            return [self.low, self.high]
        min_depth = max(int(self.layer_counts.low), 1)
        max_depth = int(self.layer_counts.high)
        return [[self.low] * min_depth, [self.high] * max_depth]

    def suggest_number(self, trial: Trial, name: str) -> float:
        if isinstance(self.low, int):
            step = int(self.step or 1)
            return trial.suggest_int(name, self.low, int(self.high), step=step, log=self.is_log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.is_log)


class SearchSpace:
    """The options that a search varies, validated against the config that they override.

    Args:
        config: A `fit` config.
        space: For each option's dotted name, a range `{low, high, …}` or a list of choices.

    Raises:
        InputError: If `space` is empty, or an entry is malformed or names an unknown option.
    """

    def __init__(self, config: Config, space: Mapping[str, object]) -> None:
        space = {option.replace(".init_args.", "."): spec for option, spec in space.items()}
        if not space:
            raise InputError("search.space is empty; give it an option such as model.alpha")
        if "data.target" in space:
            raise InputError(
                "search.space cannot vary data.target, since scores of different targets are not"
                " comparable; run one search per target"
            )
        self._config = config
        choices = {}
        for option, spec in space.items():
            if dimension := _parse_choices(option, spec):
                choices[option] = dimension
        self._first_choices = {option: choice.values[0] for option, choice in choices.items()}
        self._dimensions = {
            option: choices.get(option) or self._resolve_range(option, spec)
            for option, spec in space.items()
        }

    def suggest_overrides(self, trial: Trial) -> Config:
        """Return the value that `trial` samples for each option, by dotted name."""
        overrides = {}
        per_neuron_ranges = {}
        for option, dimension in self._dimensions.items():
            if isinstance(dimension, _RangeDimension) and dimension.is_per_neuron:
                per_neuron_ranges[option] = dimension
            else:
                overrides[option] = dimension.suggest_value(trial, option)
        # With only these overrides, all trials of one shape share a cached parse.
        shape_overrides = self._first_choices | {
            option: value for option, value in overrides.items() if option in _SHAPE_OPTIONS
        }
        for option, bounds in per_neuron_ranges.items():
            widths = list_layer_widths(self._resolve_options(shape_overrides))
            overrides[option] = [
                suggest_counts(trial, f"{option}.{layer}", width, int(bounds.low), int(bounds.high))
                for layer, width in enumerate(widths)
            ]
        return overrides

    def iterate_boundary_overrides(self) -> Iterator[Config]:
        """Yield overrides that together cover each choice and both bounds of each range."""
        boundary_values = {
            option: dimension.list_boundary_values()
            for option, dimension in self._dimensions.items()
        }
        first_values = {option: values[0] for option, values in boundary_values.items()}
        yield first_values
        for option, values in boundary_values.items():
            for value in values[1:]:
                yield {**first_values, option: value}

    def _resolve_range(self, option: str, spec: object) -> _RangeDimension:
        """Parse the range `spec`, and adapt it to the type that `option` has in the config."""
        dimension = _parse_range(option, spec)
        assert isinstance(spec, dict)
        options = self._resolve_options(self._first_choices)
        current_value = options.get(option)
        is_width_list = option in WIDTH_OPTIONS and isinstance(current_value, list)
        if is_width_list and dimension.layer_counts is None:  # it keeps the config's depth
            dimension = _parse_range(option, {**spec, "layers": len(options[option])})
        if dimension.is_per_neuron and not list_layer_widths(options):
            raise InputError(
                f"search.space: {option} is per_neuron, but the model has no layer widths"
            )
        # `{low: 0, high: 1}` must not restrict a float option to the integers 0 and 1.
        low_overrides = {**self._first_choices, option: dimension.list_boundary_values()[0]}
        if isinstance(self._resolve_options(low_overrides).get(option), float):
            return replace(dimension, low=float(dimension.low), high=float(dimension.high))
        return dimension

    def _resolve_options(self, overrides: Config) -> dict[str, Any]:
        """Return all options of the config with `overrides`, by dotted name."""
        return flatten_config(resolve_config(self._config, overrides))


def _parse_choices(option: str, spec: object) -> _ChoiceDimension | None:
    """Return the choices of `option`, or None if `spec` is neither a list nor `{choices: […]}`."""
    values = spec["choices"] if isinstance(spec, dict) and spec.keys() == {"choices"} else spec
    if not isinstance(values, list):
        return None
    if not values:
        raise InputError(f"search.space has no choices for {option}")
    return _ChoiceDimension(values)


def _parse_range(option: str, spec: object) -> _RangeDimension:
    """Return the range of `option` that `spec` describes, or raise `InputError`."""
    prefix = f"search.space: {option}"
    if not isinstance(spec, dict) or not {"low", "high"} <= spec.keys():
        raise InputError(f"{prefix} needs `low` and `high`, or a list of choices")
    if unknown_keys := spec.keys() - _RANGE_KEYS:
        raise InputError(f"{prefix} has the unknown key {min(unknown_keys)!r}")
    low = spec["low"]
    high = spec["high"]
    step = spec.get("step", 1)
    numbers = (low, high, step)
    is_log = bool(spec.get("log"))
    is_per_neuron = bool(spec.get("per_neuron"))
    if not all(type(number) in (int, float) and math.isfinite(number) for number in numbers):
        raise InputError(f"{prefix} needs finite numbers for `low`, `high` and `step`")
    if low > high:
        raise InputError(f"{prefix} is empty: low ({low}) is above high ({high})")
    check_range(f"search.space: the step of {option}", step, 1e-300)
    if is_log and (low <= 0 or "step" in spec):
        raise InputError(f"{prefix} is on a log scale, so it needs `low` above 0 and no `step`")
    if any(isinstance(number, float) for number in numbers):
        low = float(low)
        high = float(high)
    if is_per_neuron and (isinstance(low, float) or spec.keys() & {"log", "step", "layers"}):
        raise InputError(f"{prefix} is per_neuron, so it takes only integer `low` and `high`")
    layer_counts = None
    if spec.get("layers") is not None:
        layer_counts = _parse_layer_counts(option, spec["layers"])
    return _RangeDimension(low, high, is_log, spec.get("step"), layer_counts, is_per_neuron)


def _parse_layer_counts(option: str, spec: object) -> _RangeDimension:
    """Return the depths that `spec`, the `layers` of `option`, allows: a count or a range."""
    range_spec = spec if isinstance(spec, dict) else {"low": spec, "high": spec}
    counts = _parse_range(f"{option}.layers", range_spec)
    if not (isinstance(counts.low, int) and 0 <= counts.low <= counts.high <= MAX_DEPTH):
        raise InputError(f"search.space: {option} needs integer `layers` from 0 to {MAX_DEPTH}")
    return counts
