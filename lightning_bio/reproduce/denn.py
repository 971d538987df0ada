"""The dendritic network's paper: its grid of widths and branches, and claims D1 to D5.

The *lead* is a baseline's final training loss minus that of the DENN with 16 branches.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lightning_bio.analysis.statistics import compute_default_margin
from lightning_bio.plain_config import Overrides
from lightning_bio.reproduce.protocol import (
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

_LOSS = "train/loss"
# The data sets, with the suffix of each one's packaged config.
_IMAGES = {"CIFAR-10": "cifar10", "CIFAR-100": "cifar100", "Fashion-MNIST": "fashion"}
_SHUFFLED = {"shuffled CIFAR-10": "cifar10_random", "shuffled CIFAR-100": "cifar100_random"}
_NOISE = "noise"
# A control that the paper lacks: images of the noise's size and number, with no more to learn.
_NOISE_CONTROL = "shuffled Fashion-MNIST"
_DATA_SETS = _IMAGES | _SHUFFLED | {_NOISE: "noise", _NOISE_CONTROL: "fashion"}

_BASELINE_NORMS = {"BN-ReLU": "batch", "LN-ReLU": "layer"}
_TUNED_BASELINE = "BN-ReLU at its best rate"
_MAXOUT = "maxout"
# The middle of the paper's 2, 4, … 128 branches, fixed beforehand, and the ends of that range.
_MIDDLE_BRANCH_COUNT = 16
_EXTREME_BRANCH_COUNTS = (2, 128)
_DENN = f"d={_MIDDLE_BRANCH_COUNT}"
_PAPER_EPOCH_COUNT = 100
_PAPER_RATE = 0.01
_WIDTHS: dict[Scale, tuple[int, ...]] = {
    "quick": (64, 128),
    "hour": (64,),
    "long": (64, 256),
    "paper": (64, 128, 256, 512),
}


def iterate_experiments(scale: Scale) -> Iterator[PaperExperiment]:
    """Yield an experiment for each width and data set of `scale`."""
    for width in _WIDTHS[scale]:
        is_narrowest = width == _WIDTHS[scale][0]
        # A wide network costs four narrow ones, so `long` has only those that D1, D3 and D4 need.
        is_minimal = scale == "long" and not is_narrowest
        for name in _IMAGES | _SHUFFLED if is_minimal else _DATA_SETS:
            config_name = f"denn/sweep_{_DATA_SETS[name]}"
            branch_counts = sorted((_MIDDLE_BRANCH_COUNT, *_EXTREME_BRANCH_COUNTS))
            if scale == "paper":
                grid = load_packaged_config(config_name)["sweep"]["grid"][0]
                branch_counts = grid["model.branches"]
            elif is_minimal:
                branch_counts = [_MIDDLE_BRANCH_COUNT]
            yield PaperExperiment(
                f"{name}, width {width}",
                config_name,
                _build_overrides(name, scale),
                _build_settings(width, branch_counts, is_narrowest or scale == "paper"),
                seed_count=5,
                tuning_metric=_LOSS,
                initial_learning_rates=(0.003, _PAPER_RATE, 0.03),
            )


def _build_settings(
    width: int, branch_counts: Sequence[int], has_tuned_baseline: bool
) -> dict[str, dict[str, object]]:
    """Return a DENN for each of `branch_counts`, and the baselines, all with `width` units."""
    shared: dict[str, object] = {"model.hidden": [width, width], "model.lr": _PAPER_RATE}
    settings: dict[str, dict[str, object]] = {
        f"d={count}": shared | {"model.branches": count} for count in branch_counts
    }
    for name, norm in _BASELINE_NORMS.items():
        settings[name] = {"model": "MLP", **shared, "model.activation": "relu", "model.norm": norm}
    # Two pieces of half the units have as many weights as the first layer.
    settings[_MAXOUT] = {"model": "Maxout", **shared, "model.hidden": [width // 2] * 2}
    if has_tuned_baseline:
        settings[_TUNED_BASELINE] = dict(settings["BN-ReLU"])
        del settings[_TUNED_BASELINE]["model.lr"]
    return settings


def _build_overrides(data_name: str, scale: Scale) -> Overrides:
    """Return the overrides for the data set `data_name` at `scale`.

    The paper is about capacity, so samples are held out only to make a scale smaller.
    """
    overrides: dict[str, object] = {"data.val_size": 0, "trainer.limit_val_batches": 0}
    if data_name == _NOISE_CONTROL:
        overrides["data.random_labels"] = True
    if scale == "quick":
        overrides |= {"data.val_size": 0.9, "trainer.max_epochs": 10}
    elif scale != "paper" and data_name != "Fashion-MNIST":  # a fifth of the samples
        overrides["data.train_size"] = 10_000 if "CIFAR" in data_name else 12_000
    return overrides


def iterate_claims(parts: PartsByName) -> Iterator[PaperClaim]:
    """Yield the claims D1 to D5, with their checks on the results in `parts`."""
    images = _select_parts(parts, _IMAGES)
    statement = "DENNs fit images better than BN-ReLU and LN-ReLU"
    yield PaperClaim("D1", statement, "2.1", _list_lead_checks(images))

    checks = [
        _build_lead_check(part, f"d={count}")
        for part in images
        for count in _EXTREME_BRANCH_COUNTS
        if f"d={count}" in part.experiment.settings
    ]
    yield PaperClaim("D2", "Fit is best at a middle number of branches", "2.1", checks)

    checks = []
    for name in (*_IMAGES, *_SHUFFLED):
        narrowest, *wider = _select_parts(parts, [name])
        if wider:
            checks += [_subtract_leads(narrowest, wider[-1], norm) for norm in _BASELINE_NORMS]
    yield PaperClaim("D3", "The lead is larger in narrow networks", "abstract, 2.2", checks)

    checks = _list_lead_checks(_select_parts(parts, _SHUFFLED))
    controls = _list_lead_checks(_select_parts(parts, [_NOISE_CONTROL]))
    checks += [replace(check, is_control=True) for check in controls]
    yield PaperClaim("D4", "The lead holds on random labels", "2.2", checks)

    # The paper finds that wide networks fit everything, so the narrowest show the difference.
    noise = _select_parts(parts, [_NOISE])[0]
    checks = [
        replace(
            _subtract_leads(_select_parts(parts, [name])[0], noise, baseline),
            is_control=name == _NOISE_CONTROL,
        )
        for name in (*_IMAGES, *_SHUFFLED, _NOISE_CONTROL)
        for baseline in _BASELINE_NORMS
    ]
    yield PaperClaim("D5", "The lead is smaller on Gaussian noise than on images", "2.3", checks)


def iterate_panels(parts: PartsByName) -> Iterator[FigurePanel]:
    """Yield a panel of the training loss against the number of branches for each of `parts`."""
    for part in parts.values():
        losses_by_branch_count: ScoresByX = {
            setting["model.branches"]: part.get_scores(name, _LOSS)
            for name, setting in part.experiment.settings.items()
            if "model.branches" in setting
        }
        series = {"DENN": losses_by_branch_count}
        for name in (*_BASELINE_NORMS, _MAXOUT):
            series[name] = {None: part.get_scores(name, _LOSS)}
        yield FigurePanel(part.title, "branches", "training loss", series)


def _select_parts(parts: PartsByName, data_names: Iterable[str]) -> list[ExperimentPart]:
    """Return the parts on each of `data_names`, the narrowest first."""
    return [
        part
        for data_name in data_names
        for name, part in parts.items()
        if name.partition(",")[0] == data_name
    ]


def _list_lead_checks(parts: Sequence[ExperimentPart]) -> list[ClaimCheck]:
    """Return the DENN's lead over each baseline in each of `parts`, followed by the controls."""
    checks = [_build_lead_check(part, name) for part in parts for name in _BASELINE_NORMS]
    for part in parts:
        checks += [
            replace(_build_lead_check(part, name), is_control=True)
            for name in (_TUNED_BASELINE, _MAXOUT)
            if name in part.experiment.settings
        ]
        metrics = {"training": "train/accuracy"}
        if "shuffled" not in part.title:
            metrics["test"] = "test/accuracy"
        checks += [
            ClaimCheck(
                f"{part.title}, {stage} accuracy: {_DENN} − BN-ReLU",
                [part],
                part.get_scores(_DENN, metric) - part.get_scores("BN-ReLU", metric),
                "accuracy, in points",
                is_control=True,
                has_converged=_has_converged(part),
            )
            for stage, metric in metrics.items()
        ]
    return checks


def _build_lead_check(part: ExperimentPart, reference: str) -> ClaimCheck:
    """Return the training loss of the setting `reference` minus that of the DENN."""
    losses = part.get_scores(reference, _LOSS)
    return ClaimCheck(
        f"{part.title}: {reference} − {_DENN}",
        [part],
        losses - part.get_scores(_DENN, _LOSS),
        "training loss, in nats",
        compute_default_margin(losses.mean(), "minimize"),
        has_converged=_has_converged(part),
    )


def _subtract_leads(first: ExperimentPart, second: ExperimentPart, baseline: str) -> ClaimCheck:
    """Return the DENN's lead over `baseline` in the part `first`, minus that in `second`."""
    first_lead = _build_lead_check(first, baseline)
    second_lead = _build_lead_check(second, baseline)
    return replace(
        first_lead,
        label=f"Lead over {baseline}: {first.title} − {second.title}",
        sources=[first, second],
        differences=first_lead.differences - second_lead.differences,
        has_converged=first_lead.has_converged and second_lead.has_converged,
    )


def _has_converged(part: ExperimentPart) -> bool:
    """Return whether `part` trained for the paper's epochs.

    The curves cannot tell: a decaying rate flattens any run's loss, and the loss still falls when
    every sample is classified correctly.
    """
    epoch_counts = (part.get_scores(name, "epochs") for name in _BASELINE_NORMS)
    return all((counts >= _PAPER_EPOCH_COUNT).all() for counts in epoch_counts)


_REDUCED_PROTOCOL = (
    "2, 16 and 128 branches, 5 seeds, and a fifth of the samples of CIFAR and of the noise."
)
PAPER = Paper(
    "Dendritic networks",
    {
        "quick": "10 epochs on a tenth of the samples, which is too short for any verdict.",
        "hour": f"100 epochs at width 64, with {_REDUCED_PROTOCOL}",
        "long": f"100 epochs at width 64, with {_REDUCED_PROTOCOL} The paper's image sets also at"
        " width 256, with 16 branches.",
        "paper": "100 epochs at widths 64 to 512, with 2 to 128 branches and 5 seeds.",
    },
    iterate_experiments,
    iterate_claims,
    iterate_panels,
)
