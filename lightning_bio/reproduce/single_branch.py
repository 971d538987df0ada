"""The single-branch neuron's paper: XOR and the spirals, and claims S1 and S2."""

from collections.abc import Iterator

from lightning_bio.plain_config import Overrides
from lightning_bio.reproduce.protocol import (
    ClaimCheck,
    FigurePanel,
    Paper,
    PaperClaim,
    PaperExperiment,
    PartsByName,
    Scale,
    ScoresByX,
    load_packaged_config,
)

_ACCURACY = "train/accuracy"
_REPORTED_ACCURACY = 96
_OUR_SWARM = "our swarm"
_TEXTBOOK_SWARM = "textbook swarm"
# Three single branches have 24 parameters, and so have six classical ones; this MLP has 22.
_DNM = {"model": "DNM", "model.branches": 6}
_GRADIENT_CONTROLS: dict[str, Overrides] = {
    "DNM, Adam": _DNM,
    "MLP, Adam": {"model": "MLP", "model.hidden": [4], "model.activation": "tanh"},
}
_SWARM_CONTROLS = {"DNM, swarm": _DNM | {"model.method": "swarm"}}


def iterate_experiments(scale: Scale) -> Iterator[PaperExperiment]:
    """Yield the experiments on XOR and on the spirals, with the seeds of `scale`."""
    seed_count = 10 if scale == "quick" else 30
    config_name = "single_branch/sweep_spirals"
    textbook = load_packaged_config(f"{config_name}_paper")["model"]["init_args"]
    swarms = {
        _OUR_SWARM: {},
        _TEXTBOOK_SWARM: {f"model.{name}": value for name, value in textbook.items()},
    }
    # A swarm sees all of the points at once, and they are fixed.
    yield PaperExperiment("XOR", "single_branch/sweep_xor", {}, swarms, 30, vary_data=False)
    yield PaperExperiment(
        "spirals", config_name, {}, swarms | _SWARM_CONTROLS, seed_count, vary_data=False
    )
    # With so few points an epoch is two steps.
    overrides = {"model": "MLP", "trainer.max_epochs": 500, "trainer.limit_val_batches": 0}
    yield PaperExperiment(
        "spirals by gradient", config_name, overrides, _GRADIENT_CONTROLS, 10, _ACCURACY
    )


def iterate_claims(parts: PartsByName) -> Iterator[PaperClaim]:
    """Yield the claims S1 and S2, with their checks on the results in `parts`."""
    xor, spirals, by_gradient = parts.values()
    checks = [
        ClaimCheck(
            f"XOR, {name}: seeds that solve it − half",
            [xor],
            xor.get_scores(name, _ACCURACY) == 100,
            "share of the seeds",
            is_control=name != _TEXTBOOK_SWARM,
            expectation="most seeds",
        )
        for name in xor.experiment.settings
    ]
    yield PaperClaim("S1", "XOR is solved with 2 branches", "4", checks)
    unit = "training accuracy, in points"
    checks = [
        ClaimCheck(
            f"Spirals, {name}: accuracy − {_REPORTED_ACCURACY}%",
            [spirals],
            spirals.get_scores(name, _ACCURACY) - _REPORTED_ACCURACY,
            unit,
            is_control=name != _OUR_SWARM,
        )
        for name in (_OUR_SWARM, _TEXTBOOK_SWARM)
    ]
    swarm_scores = spirals.get_scores(_OUR_SWARM, _ACCURACY)
    for part, names in ((spirals, _SWARM_CONTROLS), (by_gradient, _GRADIENT_CONTROLS)):
        for name in names:
            control_scores = part.get_scores(name, _ACCURACY)
            differences = (swarm_scores - control_scores).loc[control_scores.index]
            label = f"Equal parameter count: {_OUR_SWARM} − {name}"
            checks.append(ClaimCheck(label, [spirals, part], differences, unit, is_control=True))
    assumptions = "our spiral, loss and swarm"  # the paper's are unknown
    yield PaperClaim("S2", "Two spirals reach 0.96 with 3 branches", "4", checks, assumptions)


def iterate_panels(parts: PartsByName) -> Iterator[FigurePanel]:
    """Yield a panel of the training accuracies in `parts` for XOR, and one for the spirals."""
    xor, *spirals = parts.values()
    for title, group in {"XOR": [xor], "Spirals": spirals}.items():
        scores: ScoresByX = {
            name: part.get_scores(name, _ACCURACY)
            for part in group
            for name in part.experiment.settings
        }
        yield FigurePanel(title, "network", "training accuracy, %", {"": scores})


_QUICK_PROTOCOL = "The full protocol; 10 seeds, and 30 on XOR."
_FULL_PROTOCOL = "The full protocol; 30 seeds, and 10 for the controls that Adam trains."
PAPER = Paper(
    "The single-branch neuron",
    {
        "quick": _QUICK_PROTOCOL,
        "hour": _FULL_PROTOCOL,
        "long": _FULL_PROTOCOL,
        "paper": _FULL_PROTOCOL,
    },
    iterate_experiments,
    iterate_claims,
    iterate_panels,
)
