"""The settings that each model of a comparison tries, and scaling a network to a weight count."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from lightning_bio.config.builders import build_model_and_data, silence_optuna
from lightning_bio.config.resolving import import_class, resolve_config
from lightning_bio.errors import InputError
from lightning_bio.jobs.compare.candidates import ESTIMATOR_PREFIX, Candidate, TrialOverrides
from lightning_bio.models import Supervised
from lightning_bio.models.mlp import DEFAULT_LR
from lightning_bio.plain_config import Config, flatten_config
from lightning_bio.train.supervised import DEFAULT_LEARNING_RATE

LEARNING_RATE_FACTOR = 10**0.5

# The option names that Lightning's tuner recognizes as the learning rate.
_LEARNING_RATE_OPTIONS = ("model.lr", "model.learning_rate")
_WIDTH_OPTIONS = ("model.channels", "model.hidden", "model.network.width", "model.network.hidden")
_WIDTH_IN_NAME = re.compile(r"\b(hidden|channels|width)=")
# The largest accepted ratio between a resized network's weight count and the requested one.
_MAX_WEIGHT_RATIO = 1.25
_BISECTION_STEPS = 10

type _Width = int | list[_Width]


def add_network_trials(
    candidate: Candidate, config: Config, space: Mapping[str, object], trial_count: int
) -> Candidate:
    """Return the network `candidate` with up to `trial_count` distinct trials."""
    config = resolve_config(config, {"model": candidate.spec})
    options = _match_network_options(candidate, config, space)
    default_trials = _build_learning_rate_range(candidate, config, trial_count)
    return add_trials(candidate, config, space, options, default_trials)


def add_trials(
    candidate: Candidate,
    config: Config,
    space: Mapping[str, object],
    options: Mapping[str, str],
    default_trials: Sequence[TrialOverrides],
) -> Candidate:
    """Return `candidate` with each of `default_trials` combined with one sample of `space`.

    Args:
        options: Maps the names in `space` that apply to `candidate` to the options that they set.
    """
    samples = _sample_space(config, space, options, len(default_trials))
    trials = (default | sample for default, sample in zip(default_trials, samples, strict=True))
    distinct_trials = {json.dumps(trial, sort_keys=True): trial for trial in trials}
    return replace(candidate, trials=list(distinct_trials.values()), space_names=set(options))


def remove_learning_rate(trial: TrialOverrides) -> TrialOverrides:
    """Return the overrides of `trial` that may change a network's structure or its data."""
    return {
        name: value for name, value in trial.items() if name not in ("model.lr", "optimizer.lr")
    }


def resize_candidates(
    candidates: Sequence[Candidate], config: Config, weight_count: float
) -> list[Candidate]:
    """Return those `candidates` that have widths, scaled to about `weight_count` weights.

    Raises:
        InputError: If that leaves out the baseline, or leaves nothing to compare with it.
    """
    networks = []
    for candidate in candidates:
        if candidate.is_estimator:
            continue
        if network := _resize_candidate(candidate, config, weight_count):
            networks.append(network)
    if len(networks) < 2 or networks[0].name != candidates[0].name:
        options = " or ".join(_WIDTH_OPTIONS)
        raise InputError(f"with compare.weights, the first model and another must have {options}")
    new_names = {}
    for network in networks:
        suffix = ", resized" if _WIDTH_IN_NAME.search(network.name) else ""
        new_names[network.name] = network.name + suffix
    return [
        replace(network, name=new_names[network.name], control=new_names.get(network.control or ""))
        for network in networks
    ]


def build_log_range(middle: float, factor: float, count: int) -> list[float]:
    """Return `count` values from `middle / factor` to `middle * factor`, to two digits."""
    if count == 1:
        return [middle]
    return [float(f"{middle * factor**power:.2g}") for power in np.linspace(-1, 1, count)]


def get_choices(spec: object) -> list[object] | None:
    """Return the choices in `spec`, an entry of a search space, or None if it is a range."""
    if isinstance(spec, dict) and spec.keys() == {"choices"}:
        spec = spec["choices"]
    return spec if isinstance(spec, list) else None


def _match_network_options(
    candidate: Candidate, config: Config, space: Mapping[str, object]
) -> dict[str, str]:
    """Map each name in `space` that applies to a network to the option of `config` that it sets."""
    available = flatten_config(config)
    fixed = flatten_config({"model": candidate.spec})
    options = {}
    for name in space:
        if name.startswith(ESTIMATOR_PREFIX):
            continue
        option = name.replace(".init_args.", ".")
        if option.startswith("model.") and option not in available:
            option = option.replace("model.", "model.network.", 1)
            if option not in available:
                continue
        if option not in fixed:
            options[name] = option
    return options


def _build_learning_rate_range(
    candidate: Candidate, config: Config, trial_count: int
) -> list[TrialOverrides]:
    """Return `trial_count` trials that vary the learning rate of `candidate`.

    They are empty for a swarm, or for a model that has no such option.
    """
    options = flatten_config(config)
    names = ("optimizer.lr",) if "optimizer" in config else _LEARNING_RATE_OPTIONS
    name = next((name for name in names if isinstance(options.get(name), int | float)), None)
    is_swarm = "model.particles" in options and options.get("model.method", "swarm") == "swarm"
    if name is None or is_swarm:
        return [{} for _ in range(trial_count)]
    middle = options[name]
    if middle == 0:
        raise InputError(f"{candidate.name} cannot learn, since its {name} is 0")
    is_declared = name != "model.lr" or "lr" in candidate.spec["init_args"]
    is_supervised = issubclass(import_class(config["model"]), Supervised)
    if is_supervised and not is_declared and middle == DEFAULT_LEARNING_RATE:
        middle = DEFAULT_LR  # so that a user's network tries the rates that the built-in ones try
    return [{name: rate} for rate in build_log_range(middle, LEARNING_RATE_FACTOR, trial_count)]


def _sample_space(
    config: Config, space: Mapping[str, object], options: Mapping[str, str], trial_count: int
) -> list[TrialOverrides]:
    """Return each trial's values of `options`, which maps names in `space` to those of `config`.

    An option's values depend on its name alone, so all models that have it try the same ones.
    """
    choices = {}
    ranges = {}
    for name, option in options.items():
        if (values := get_choices(space[name])) is None:
            ranges[option] = space[name]
        else:
            choices[name] = values
    combinations = _sample_choices(choices, trial_count)
    samples = [
        {options[name]: value for name, value in combination.items()}
        for combination in combinations
    ]
    if ranges:
        # Importing Optuna takes longer than most of a small comparison's planning.
        import optuna

        from lightning_bio.search.space import SearchSpace
        from lightning_bio.search.stratified_sampler import StratifiedSampler

        silence_optuna()
        study = optuna.create_study(sampler=StratifiedSampler(trial_count, _hash_name))
        for sample in samples:
            overrides = {
                option: value
                for option, value in sample.items()
                if not option.startswith(ESTIMATOR_PREFIX)
            }
            sample |= SearchSpace(resolve_config(config, overrides), ranges).suggest_overrides(
                study.ask()
            )
    return samples


def _sample_choices(choices: Mapping[str, list[object]], trial_count: int) -> list[TrialOverrides]:
    """Return `trial_count` combinations of `choices`.

    If they are enough, they cover the grid. Otherwise each choice occurs about equally often.
    """
    for name, values in choices.items():
        if not values:
            raise InputError(f"compare.space has no choices for {name}")
    if math.prod(map(len, choices.values())) <= trial_count:
        grid = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
        return [grid[index % len(grid)] for index in range(trial_count)]
    samples: list[TrialOverrides] = [{} for _ in range(trial_count)]
    for name, values in choices.items():
        order = np.random.default_rng(_hash_name(name)).permutation(max(trial_count, len(values)))
        for sample, index in zip(samples, order, strict=False):
            sample[name] = values[index % len(values)]
    return samples


def _hash_name(name: str) -> int:
    """Return a seed for the option `name`, equal for a built-in model and a user's network."""
    return zlib.crc32(name.replace("model.network.", "model.", 1).encode())


def _resize_candidate(
    candidate: Candidate, config: Config, weight_count: float
) -> Candidate | None:
    """Scale `candidate` to about `weight_count` weights, or return None if it has no widths.

    Each trial is scaled separately, since other options in the space may change its size.
    """
    widths_by_structure: dict[str, TrialOverrides] = {}
    trials = []
    for trial in candidate.trials:
        structure = repr(remove_learning_rate(trial))
        if structure not in widths_by_structure:
            trial_config = resolve_config(config, {"model": candidate.spec, **trial})
            widths_by_structure[structure] = _fit_widths(candidate.name, trial_config, weight_count)
        trials.append(trial | widths_by_structure[structure])
    return replace(candidate, trials=trials) if all(widths_by_structure.values()) else None


def _fit_widths(name: str, config: Config, weight_count: float) -> TrialOverrides:
    """Return the widths of `config`, scaled by one factor to give about `weight_count` weights."""
    widths = {
        option: value
        for option, value in flatten_config(config).items()
        if option in _WIDTH_OPTIONS and value
    }
    if not widths:
        return {}
    counts_by_widths: dict[str, int] = {}

    def scale_widths(factor: float) -> TrialOverrides:
        return {option: _scale_width(width, factor) for option, width in widths.items()}

    def count_weights(factor: float) -> int:
        overrides = scale_widths(factor)
        key = repr(overrides)
        if key not in counts_by_widths:
            model, _ = build_model_and_data(resolve_config(config, overrides))
            counts_by_widths[key] = sum(parameter.numel() for parameter in model.parameters())
        return counts_by_widths[key]

    factor = _find_scale_factor(count_weights, weight_count)
    nearest_count = count_weights(factor)
    if not 1 / _MAX_WEIGHT_RATIO <= nearest_count / weight_count <= _MAX_WEIGHT_RATIO:
        raise InputError(
            f"{name} cannot be scaled to {weight_count:,} weights (the nearest is"
            f" {nearest_count:,}); choose other levels of compare.weights"
        )
    return scale_widths(factor)


def _scale_width(width: _Width, factor: float) -> _Width:
    """Multiply `width`, or each width in a list, by `factor`, and round it to at least 1."""
    if isinstance(width, list):
        return [_scale_width(item, factor) for item in width]
    return max(round(width * factor), 1)


def _find_scale_factor(count_weights: Callable[[float], int], target_count: float) -> float:
    """Return the factor at which `count_weights` is nearest to `target_count`, by bisection.

    The bounds assume that the count grows with the factor's first to about its second power.
    """
    ratio = target_count / count_weights(1)
    low = min(ratio, ratio ** (1 / 3)) / 1.5
    high = max(ratio, ratio ** (1 / 3)) * 1.5
    for _ in range(_BISECTION_STEPS):
        middle = math.sqrt(low * high)
        if count_weights(middle) < target_count:
            low = middle
        else:
            high = middle
    return min(low, high, key=lambda factor: abs(math.log(count_weights(factor) / target_count)))
