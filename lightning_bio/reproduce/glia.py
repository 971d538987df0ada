"""The glia paper: its experiments, with the controls that it lacks, and claims G1 to G5."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

from lightning_bio.analysis.statistics import compute_default_margin
from lightning_bio.nn.glia import Coupling
from lightning_bio.reproduce.protocol import (
    CONSTANT_ACCURACY,
    GLIA_PERCENTAGE,
    ClaimCheck,
    ExperimentPart,
    FigurePanel,
    Paper,
    PaperClaim,
    PaperExperiment,
    PartsByName,
    Scale,
    ScoresByX,
    load_packaged_config,
)

_Options = dict[str, object]

_MLP_CONFIGS = {"MNIST": "figure7a_mlp_mnist", "IMDB": "figure7b_mlp_imdb"}
_ARCHITECTURE_CONFIGS = {
    "CNN on Fashion-MNIST": "figure7c_conv_fashion",
    "ResNet on Fashion-MNIST": "figure7c_conv_fashion",
    "RNN on dinosaur names": "figure7d_rnn_dinosaurs",
    "LSTM on MNIST": "figure7e_lstm_mnist",
    "LSTM on IMDB": "figure7f_lstm_imdb",
}
_COUPLINGS: tuple[str, ...] = get_args(Coupling)
# For each network of figure 9: its deeper counterpart, and one with as many neurons but wider.
_LARGER_NETWORKS = {"10": ("10-10", "20"), "30-15": ("30-30-15-15", "60-30")}
_THRESHOLD_SPREADS = {"unequal": 0.25, "equal": 0.0}
_SGD_EXPERIMENT = "SGD on MNIST"
_LOW_RATE = 0.03
_PAPER_GA = "the paper's GA"
_OUR_GA = "our GA"
_RANDOM_SEARCH = "random search"

_PLAIN: _Options = {"model.glia": 0}
_GLIA_VARIANTS = {f"glia, {name}": {"model.glia": 1, "model.coupling": name} for name in _COUPLINGS}
_VARIANTS: dict[str, _Options] = {
    "plain": _PLAIN,
    **_GLIA_VARIANTS,
    "gain": {"model": "MLP", "model.gain": 4},
}
_TUNING_METRIC = "val/accuracy"
_METRIC = "test/accuracy"
_AXIS_LABEL = "test accuracy, %"
_PAPER_GLIA_COUNTS = {"MNIST": 10, "IMDB": 1}
# A count that is drawn uniformly from 0 to 15 is above 0 this often.
_CHANCE_PERCENTAGE = 100 * 15 / 16


def _build_conv_overrides(channel_count: int, epoch_count: int) -> _Options:
    return {
        "model.channels": [channel_count],
        "model.hidden": [64],
        "trainer.max_epochs": epoch_count,
    }


_PARTIAL_EPOCH: _Options = {"trainer.max_epochs": 1, "trainer.limit_train_batches": 100}
# In the order of `_ARCHITECTURE_CONFIGS`.
_ARCHITECTURE_OVERRIDES: dict[Scale, list[_Options]] = {
    "quick": [
        _build_conv_overrides(8, 1) | _PARTIAL_EPOCH,
        _build_conv_overrides(8, 1) | _PARTIAL_EPOCH,
        {"trainer.max_epochs": 10},
        {"model.hidden": 32, "trainer.max_epochs": 1},
        {"data.max_length": 100} | _PARTIAL_EPOCH,
    ],
    "hour": [
        _build_conv_overrides(16, 4),
        _build_conv_overrides(8, 4),
        {},
        {"model.hidden": 64},
        {"trainer.max_epochs": 3},
    ],
    "paper": [{}] * len(_ARCHITECTURE_CONFIGS),
}
_SEARCH_BUDGETS: dict[Scale, _Options] = {
    "quick": {"search.population": 10, "search.generations": 3, "trainer.max_epochs": 1},
    "hour": {"search.generations": 10},
    "paper": {},
}
# Draws of alpha, gamma and theta: for an MLP under each coupling, and for another network in all.
_MLP_CANDIDATE_COUNTS = {"quick": 2, "hour": 12, "paper": 32}
_ARCHITECTURE_CANDIDATE_COUNTS = {"quick": 1, "hour": 6, "paper": 24}


def iterate_experiments(scale: Scale) -> Iterator[PaperExperiment]:
    """Yield the paper's experiments, and our controls, at `scale`."""
    scale = "hour" if scale == "long" else scale
    for data_name in _MLP_CONFIGS:
        yield from _iterate_mlp_experiments(scale, data_name)
    yield _build_sgd_experiment(scale)
    for name, overrides in zip(_ARCHITECTURE_CONFIGS, _ARCHITECTURE_OVERRIDES[scale], strict=True):
        yield _build_architecture_experiment(scale, name, overrides)
    yield _build_search_experiment("evolution on MNIST", "glia/search_mnist", scale)
    if scale == "paper":
        name = "evolution on Fashion-MNIST"
        yield _build_search_experiment(name, "glia/search_conv_fashion", scale)


def _iterate_mlp_experiments(scale: Scale, data_name: str) -> Iterator[PaperExperiment]:
    """Yield the experiments of figures 7, 9 and 10 on `data_name`."""
    overrides = {}
    if scale == "quick":
        overrides["trainer.max_epochs"] = 3 if data_name == "MNIST" else 1
    seed_count, tuning_seed_count = {"quick": (5, 1), "hour": (10, 2), "paper": (20, 3)}[scale]
    candidates = _draw_candidates(_MLP_CANDIDATE_COUNTS[scale])

    def build_experiment(
        topic: str, config_name: str, settings: dict[str, _Options]
    ) -> PaperExperiment:
        return PaperExperiment(
            f"{topic} on {data_name}",
            config_name,
            overrides,
            settings,
            seed_count,
            _TUNING_METRIC,
            tuning_seed_count,
            candidates={name: candidates for name in settings if "glia," in name},
        )

    config_name = f"glia/{_MLP_CONFIGS[data_name]}"
    settings = {
        f"{_format_widths(widths)} {variant}": options | {"model.hidden": widths}
        for widths in load_packaged_config(config_name)["sweep"]["grid"]["model.hidden"]
        for variant, options in _VARIANTS.items()
    }
    yield build_experiment("MLP", config_name, settings)

    networks = [(shape, variant) for shape in _LARGER_NETWORKS for variant in _GLIA_VARIANTS]
    for shape, larger_shapes in _LARGER_NETWORKS.items():
        networks += [(name, "plain") for name in (shape, *larger_shapes)]
    settings = {
        f"{shape} {variant}": {
            "model.hidden": list(map(int, shape.split("-"))),
            **_VARIANTS[variant],
        }
        for shape, variant in networks
    }
    yield build_experiment("more neurons", f"glia/figure9_{data_name.lower()}", settings)

    config_name = f"glia/figure10_{data_name.lower()}"
    settings = {
        f"{count} {thresholds}": {"model.glia": count, "model.spread": spread}
        for thresholds, spread in _THRESHOLD_SPREADS.items()
        for count in load_packaged_config(config_name)["sweep"]["grid"]["model.glia"]
        if count
    }
    yield build_experiment("ratio", config_name, {"plain": _PLAIN, **settings})


def _build_sgd_experiment(scale: Scale) -> PaperExperiment:
    """Return the control with plain SGD at `scale`.

    The paper names only gradient descent, and no learning rate.
    """
    low_rate_variants = {
        f"{name}, low rate": options | {"optimizer.lr": _LOW_RATE}
        for name, options in _VARIANTS.items()
    }
    return PaperExperiment(
        _SGD_EXPERIMENT,
        "glia/sweep_sgd_mnist",
        {},
        _VARIANTS | low_rate_variants,
        seed_count=5 if scale == "quick" else 10,
        tuning_metric=_TUNING_METRIC,
        tuning_seed_count=2,
        initial_learning_rates=(0.1, 0.3, 1.0),
        learning_rate_option="optimizer.lr",
    )


def _build_architecture_experiment(scale: Scale, name: str, overrides: _Options) -> PaperExperiment:
    """Return the experiment `name` of figure 7c to 7f: one network with and without glia."""
    config_name = _ARCHITECTURE_CONFIGS[name]
    candidates = _draw_candidates(_ARCHITECTURE_CANDIDATE_COUNTS[scale])
    if "conv" in config_name:  # the paper specifies the coupling only for recurrent networks
        for index, candidate in enumerate(candidates):
            candidate["model.coupling"] = _COUPLINGS[index % len(_COUPLINGS)]
    is_rnn = "RNN" in name
    return PaperExperiment(
        name,
        f"glia/{config_name}",
        {"model": f"Glia{name.split()[0]}", **overrides},
        {"plain": _PLAIN, "glia": {"model.glia": 1}},
        seed_count=10 if scale == "paper" or (scale == "hour" and is_rnn) else 5,
        tuning_metric="train/loss" if is_rnn else _TUNING_METRIC,
        candidates={"glia": candidates},
    )


def _build_search_experiment(name: str, config_name: str, scale: Scale) -> PaperExperiment:
    """Return the experiment that compares four searches, all based on `config_name`.

    Every search trains equally many networks in full, and finds its own learning rate.
    """
    space = load_packaged_config(config_name)["search"]["space"]
    space["model.lr"] = {"low": 0.0003, "high": 0.1, "log": True}
    glia_options = ("model.alpha", "model.gamma", "model.theta", "model.glia")
    plain_space = {option: spec for option, spec in space.items() if option not in glia_options}
    sampler = load_packaged_config("glia/search_mnist_paper")["search"]["sampler"]
    sampler["class_path"] = "lightning_bio.search.GeneticSampler"
    settings: dict[str, _Options] = {
        _PAPER_GA: {"search.sampler": sampler},
        "plain": {"search.sampler": sampler, "model.glia": 0, "search.space": plain_space},
        _RANDOM_SEARCH: {"search.sampler": {"class_path": "optuna.samplers.RandomSampler"}},
        _OUR_GA: {},
    }
    overrides = {"search.space": space, "search.pruner": {"class_path": "optuna.pruners.NopPruner"}}
    return PaperExperiment(
        name, config_name, overrides | _SEARCH_BUDGETS[scale], settings, seed_count=5
    )


def _draw_candidates(count: int) -> list[_Options]:
    """Return `count` points that cover the paper's ranges of alpha, gamma and theta evenly."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Halton(3, scramble=False).random(count + 1)[1:].round(3).tolist()
    options = ("model.alpha", "model.gamma", "model.theta")
    return [dict(zip(options, point, strict=True)) for point in points]


def _format_widths(widths: list[int]) -> str:
    return "-".join(map(str, widths))


def iterate_claims(parts: PartsByName) -> Iterator[PaperClaim]:
    """Yield the claims G1 to G5, with their checks on the results in `parts`."""
    mlps = [parts[f"MLP on {name}"] for name in _MLP_CONFIGS]
    checks = [_build_glia_check(part, shape) for part in mlps for shape in _list_shapes(part)]
    checks += [_build_architecture_check(parts[name]) for name in _ARCHITECTURE_CONFIGS]
    checks += [check for part in mlps for check in _iterate_mean_width_controls(part)]
    checks += _iterate_sgd_controls(parts[_SGD_EXPERIMENT])
    statement = "Glia raise test accuracy in every architecture, and lower the RNN's training loss"
    yield PaperClaim("G1", statement, "2.1", checks)

    checks = list(map(_build_size_check, mlps))
    yield PaperClaim("G2", "The gain is larger in smaller networks", "2.1", checks)

    checks = [
        check
        for name in _MLP_CONFIGS
        for check in _iterate_neuron_checks(parts[f"more neurons on {name}"])
    ]
    yield PaperClaim("G3", "Adding neurons has another effect than adding glia", "2.2", checks)

    checks = list(_iterate_ratio_checks({name: parts[f"ratio on {name}"] for name in _MLP_CONFIGS}))
    yield PaperClaim("G4", "The best number of glia per neuron depends on the task", "2.3", checks)

    checks = [check for part in _list_searches(parts) for check in _iterate_search_checks(part)]
    statement = "Evolution gives most neurons glia, and beats the plain network"
    yield PaperClaim("G5", statement, "2.4, 3", checks)


def _build_check(
    part: ExperimentPart, setting: str, reference: str, is_control: bool = False
) -> ClaimCheck:
    """Return the test accuracy of `setting` minus that of `reference`."""
    scores = part.get_scores(setting, _METRIC)
    reference_scores = part.get_scores(reference, _METRIC)
    label = f"{part.title}: {setting} − {reference}"
    unit = "test accuracy, in points"
    check = ClaimCheck(label, [part], scores - reference_scores, unit, is_control=is_control)
    # If neither network beats a constant prediction, their equality is no evidence about glia.
    constant_score = part.get_scores(setting, CONSTANT_ACCURACY).mean()
    is_trivial = max(scores.mean(), reference_scores.mean()) <= constant_score + check.margin
    return replace(check, has_converged=not is_trivial)


def _build_glia_check(
    part: ExperimentPart, shape: str, plain_shape: str | None = None
) -> ClaimCheck:
    """Return the best coupling at `shape` minus the plain network of `plain_shape`, or `shape`."""
    best_setting = part.select_best_setting([f"{shape} {variant}" for variant in _GLIA_VARIANTS])
    return _build_check(part, best_setting, f"{plain_shape or shape} plain")


def _build_architecture_check(part: ExperimentPart) -> ClaimCheck:
    """Return the gain from glia in `part`: in test accuracy, or for the RNN in training loss."""
    if part.experiment.tuning_metric != "train/loss":
        return _build_check(part, "glia", "plain")
    plain_losses = part.get_scores("plain", "train/loss")
    differences = plain_losses - part.get_scores("glia", "train/loss")
    margin = compute_default_margin(plain_losses.mean(), "minimize")
    label = f"{part.title}: plain − glia"
    return ClaimCheck(label, [part], differences, "training loss, in nats", margin)


def _iterate_mean_width_controls(part: ExperimentPart) -> Iterator[ClaimCheck]:
    """Yield each variant's gain in `part`, averaged for each seed over the widths."""
    for variant in (*_GLIA_VARIANTS, "gain"):
        gains = [
            _build_check(part, f"{shape} {variant}", f"{shape} plain", is_control=True)
            for shape in _list_shapes(part)
        ]
        label = f"{part.title}, mean of the widths: {variant} − plain"
        mean = sum(gain.differences for gain in gains) / len(gains)
        yield replace(gains[-1], label=label, differences=mean)


def _iterate_sgd_controls(part: ExperimentPart) -> Iterator[ClaimCheck]:
    """Yield each variant's gain in `part`, at the low and at the tuned learning rates."""
    for suffix, rates in {", low rate": f"a rate of {_LOW_RATE}", "": "tuned rates"}.items():
        for variant in (*_GLIA_VARIANTS, "gain"):
            check = _build_check(part, f"{variant}{suffix}", f"plain{suffix}", is_control=True)
            yield replace(check, label=f"{part.title}, {rates}: {variant} − plain")


def _build_size_check(part: ExperimentPart) -> ClaimCheck:
    """Return the gain from glia in the narrowest network of `part`, minus that in the widest."""
    narrowest, *_, widest = _list_shapes(part)
    narrow_gain = _build_glia_check(part, narrowest)
    wide_gain = _build_glia_check(part, widest)
    label = f"{part.title}: gain at width {narrowest} − gain at {widest}"
    differences = narrow_gain.differences - wide_gain.differences
    return replace(wide_gain, label=label, differences=differences)


def _iterate_neuron_checks(part: ExperimentPart) -> Iterator[ClaimCheck]:
    """Yield the checks of the glia networks in `part` against deeper, wider and equal ones."""
    for shape, (deeper_shape, wider_shape) in _LARGER_NETWORKS.items():
        yield replace(_build_glia_check(part, shape, deeper_shape), expectation="not 0")
        yield replace(_build_glia_check(part, shape, wider_shape), is_control=True)
        yield replace(_build_glia_check(part, shape), is_control=True)


def _iterate_ratio_checks(tasks: Mapping[str, ExperimentPart]) -> Iterator[ClaimCheck]:
    """Yield the checks that each of the two `tasks` prefers its best glia count to the other's."""
    other_names = dict(zip(tasks, reversed(list(tasks)), strict=True))
    for thresholds in _THRESHOLD_SPREADS:
        best_settings = {
            name: part.select_best_setting(
                [f"{count} {thresholds}" for count in _list_glia_counts(part)]
            )
            for name, part in tasks.items()
        }
        for name, other_name in other_names.items():
            setting = best_settings[name]
            reference = best_settings[other_name]
            check = _build_check(tasks[name], setting, reference, is_control=thresholds == "equal")
            counts = f"its best, {setting.split()[0]} − {other_name}'s, {reference.split()[0]}"
            label = f"{tasks[name].title}, {thresholds} thresholds: {counts}"
            yield replace(check, label=label, sources=list(tasks.values()))
    for name, other_name in other_names.items():
        setting = f"{_PAPER_GLIA_COUNTS[name]} unequal"
        reference = f"{_PAPER_GLIA_COUNTS[other_name]} unequal"
        yield _build_check(tasks[name], setting, reference, is_control=True)


def _iterate_search_checks(part: ExperimentPart) -> Iterator[ClaimCheck]:
    """Yield the checks of G5 on the winners of the searches in `part`."""
    percentages = part.get_scores(_PAPER_GA, GLIA_PERCENTAGE)
    label = f"{part.title}: the winner's neurons with glia"
    unit = "points of the neurons"
    yield ClaimCheck(f"{label} − half", [part], percentages - 50, unit)
    yield _build_check(part, _PAPER_GA, "plain")
    above_chance = percentages - _CHANCE_PERCENTAGE
    yield ClaimCheck(
        f"{label} − the 15 in 16 of chance", [part], above_chance, unit, is_control=True
    )
    for search in (_PAPER_GA, _OUR_GA):
        yield _build_check(part, search, _RANDOM_SEARCH, is_control=True)


def iterate_panels(parts: PartsByName) -> Iterator[FigurePanel]:
    """Yield the panels of figures 7, 9 and 10, and those of the SGD and search `parts`."""
    for letter, name in zip("ab", _MLP_CONFIGS, strict=True):
        part = parts[f"MLP on {name}"]
        shapes = _list_shapes(part)
        series: dict[str, ScoresByX] = {
            variant: {
                int(shape): part.get_scores(f"{shape} {variant}", _METRIC) for shape in shapes
            }
            for variant in _VARIANTS
        }
        yield FigurePanel(f"7{letter}: {part.title}", "hidden units", _AXIS_LABEL, series)
    for letter, name in zip("ccdef", _ARCHITECTURE_CONFIGS, strict=True):
        metric = "train/loss" if letter == "d" else _METRIC
        yield _build_settings_panel(f"7{letter}: ", parts[name], "network", metric)
    for name in _MLP_CONFIGS:
        yield _build_settings_panel("9: ", parts[f"more neurons on {name}"], "hidden layers")
    for name in _MLP_CONFIGS:
        part = parts[f"ratio on {name}"]
        curves: dict[str, ScoresByX] = {
            f"{thresholds} thresholds": {
                count: part.get_scores(f"{count} {thresholds}", _METRIC)
                for count in _list_glia_counts(part)
            }
            for thresholds in _THRESHOLD_SPREADS
        }
        plain: dict[str, ScoresByX] = {"plain": {None: part.get_scores("plain", _METRIC)}}
        yield FigurePanel(f"10: {part.title}", "glia per neuron", _AXIS_LABEL, {**curves, **plain})
    yield _build_settings_panel("", parts[_SGD_EXPERIMENT], "network")
    for part in _list_searches(parts):
        yield _build_settings_panel("Winners of ", part, "search")


def _build_settings_panel(
    prefix: str, part: ExperimentPart, x_label: str, metric: str = _METRIC
) -> FigurePanel:
    scores: ScoresByX = {name: part.get_scores(name, metric) for name in part.experiment.settings}
    y_label = _AXIS_LABEL if metric == _METRIC else "training loss"
    return FigurePanel(f"{prefix}{part.title}", x_label, y_label, {"": scores})


def _list_shapes(part: ExperimentPart) -> list[str]:
    """Return the distinct hidden widths of the settings of `part`, such as "30-15"."""
    settings = part.experiment.settings.values()
    return list(dict.fromkeys(_format_widths(setting["model.hidden"]) for setting in settings))


def _list_glia_counts(part: ExperimentPart) -> list[int]:
    return sorted({setting["model.glia"] for setting in part.experiment.settings.values()} - {0})


def _list_searches(parts: PartsByName) -> list[ExperimentPart]:
    return [part for name, part in parts.items() if name.startswith("evolution")]


_REDUCED_PROTOCOL = (
    "The MLPs and the RNN train in full, with 10 seeds. The rest have 5: a CNN of 16 and a ResNet"
    " of 8 channels for 4 epochs, an LSTM of 64 units for 5 on MNIST and one of 32 for 3 on IMDB,"
    " and searches of 10 generations."
)
PAPER = Paper(
    "Glia-coupled networks",
    {
        "quick": "MLPs for 3 epochs on MNIST and 1 on IMDB; other networks narrowed, and for one"
        " epoch or less; searches of 10 × 3 for 1 epoch; 5 seeds.",
        "hour": _REDUCED_PROTOCOL,
        "long": _REDUCED_PROTOCOL,
        "paper": "The packaged configs in full: MLPs with 20 seeds and other networks with 10;"
        " searches of 20 × 20, the convolutional one too, with 5.",
    },
    iterate_experiments,
    iterate_claims,
    iterate_panels,
)
