"""The rule that judges a claim, and the papers' checks on synthetic results with known effects."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_bio.reproduce.protocol import (
    CONSTANT_ACCURACY,
    GLIA_PERCENTAGE,
    TUNING_SCORE,
    ClaimCheck,
    ExperimentPart,
    PaperClaim,
    evaluate_claim,
)
from lightning_bio.reproduce.reproduction import PAPERS, plot_panels

NOISE = np.array([0.1, -0.1, 0.2, -0.2, 0.0])
SMALL_DIFFERENCES = np.array([1.0, 2, 3, 2, 1.5])
LARGE_DIFFERENCES = np.array([9.0, 8, 9, 9.5, 9])
NOT_TESTED_AT_SCALE = "not tested at this scale"


def evaluate_checks(*differences, controls=()):
    """Evaluate a claim with a check for each of `differences`, and then for each of `controls`."""
    checks = [
        ClaimCheck(str(index), [], pd.Series(values), "", is_control=index >= len(differences))
        for index, values in enumerate([*differences, *controls])
    ]
    return evaluate_claim(PaperClaim("X", "", "", checks))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (NOISE + 5, NOISE - 5, "mixed"),
        (NOISE + 5, NOISE, "mixed"),
        (NOISE, NOISE - 5, "fails"),
        (NOISE + 5, NOISE * 50, "inconclusive"),
    ],
)
def test_verdict_of_disagreeing_checks(first, second, expected):
    assert evaluate_checks(first, second).verdict == expected


def test_diverged_run_makes_claim_inconclusive():
    assert evaluate_checks([*NOISE + 5, np.nan]).verdict == "inconclusive"


def test_four_seeds_are_inconclusive():
    assert evaluate_checks(LARGE_DIFFERENCES[:4]).verdict == "inconclusive"


def test_controls_do_not_change_verdict():
    result = evaluate_checks(SMALL_DIFFERENCES, LARGE_DIFFERENCES, controls=[-LARGE_DIFFERENCES])
    assert result.verdict == "holds"
    assert result.format_side_counts(controls=True) == "1 against"


def test_controls_are_separate_holm_family():
    result = evaluate_checks(SMALL_DIFFERENCES, LARGE_DIFFERENCES, controls=[-LARGE_DIFFERENCES])
    _, check, control = result.check_results
    uncorrected_p = stats.ttest_1samp(LARGE_DIFFERENCES, 0).pvalue
    assert check.statistics.p == pytest.approx(2 * uncorrected_p)
    assert control.statistics.p == pytest.approx(uncorrected_p)


def test_interval_and_effect_size_equal_reference_values():
    statistics = evaluate_checks(LARGE_DIFFERENCES).check_results[0].statistics
    expected_interval = stats.ttest_1samp(LARGE_DIFFERENCES, 0).confidence_interval()
    assert (statistics.low, statistics.high) == pytest.approx(expected_interval)
    expected_effect = LARGE_DIFFERENCES.mean() / LARGE_DIFFERENCES.std(ddof=1)
    assert statistics.effect == pytest.approx(expected_effect)


@cache
def list_experiments(paper, scale):
    return list(PAPERS[paper].iterate_experiments(scale))


def simulate_table(experiment, compute_effect, rng, seed_noise, constant_accuracy):
    """Return a part's table, in which a setting's effect lowers its loss and raises its accuracy.

    `seed_noise` is shared by all settings, and is far larger than the noise of a single run.
    """
    settings = list(experiment.settings)
    seed_count = experiment.seed_count
    effects = np.array([compute_effect(experiment.name, setting) for setting in settings])
    # The first column is the tuning seed's.
    noisy_effects = effects[:, None] + rng.normal(0, 1e-4, (len(settings), 1 + seed_count))
    scores = (noisy_effects[:, 1:] + seed_noise[:seed_count]).ravel()
    accuracies = np.minimum(0.96 + scores, 1)
    return pd.DataFrame(
        {
            "setting": np.repeat(settings, seed_count),
            "seed": np.tile(range(seed_count), len(settings)),
            "epochs": experiment.config.get("trainer", {}).get("max_epochs"),
            "train/loss": 1 - scores,
            "train/accuracy": accuracies,
            "test/accuracy": accuracies - 0.1,
            TUNING_SCORE: noisy_effects[:, 0].repeat(seed_count),
            CONSTANT_ACCURACY: constant_accuracy,
            GLIA_PERCENTAGE: 50 + 1000 * noisy_effects[:, 1:].ravel(),
        }
    )


def simulate_parts(
    paper, compute_effect, *, seed=0, scale="long", missing_data=(), constant_accuracy=0.1
):
    """Return the parts of `paper`, given `compute_effect(experiment_name, setting)`."""
    rng = np.random.default_rng(seed)
    seed_noise = rng.normal(0, 0.01, 30)
    if paper == "single-branch":  # its checks compare with constants, so no pairing removes noise
        seed_noise[:] = 0
    parts = {}
    for experiment in list_experiments(paper, scale):
        part = ExperimentPart(experiment, experiment.data_name)
        part.is_data_missing = part.data_name in missing_data
        if not part.is_data_missing:
            part.table = simulate_table(
                experiment, compute_effect, rng, seed_noise, constant_accuracy
            )
        parts[experiment.name] = part
    return parts


def evaluate_paper(paper, compute_effect, **options):
    """Return the result of each claim of `paper`, by code.

    `compute_effect` and `options` are passed to `simulate_parts`.
    """
    parts = simulate_parts(paper, compute_effect, **options)
    return {claim.code: evaluate_claim(claim) for claim in PAPERS[paper].iterate_claims(parts)}


def collect_verdicts(results):
    return {code: result.verdict for code, result in results.items()}


def compute_denn_effect(experiment_name, setting):
    data_name, width = experiment_name.split(", width ")
    effect = {"d=2": 0.5, "d=16": 1, "d=128": 0.2}.get(setting, 0) * 0.64 / int(width)
    return effect / 10 if data_name == "noise" else effect


def compute_glia_effect(experiment_name, setting):
    if experiment_name.startswith("ratio"):
        best_count = "10" if "MNIST" in experiment_name else "1"
        return 0.003 if setting.split()[0] == best_count else 0
    if "glia" not in setting and "GA" not in setting:
        return 0
    is_narrowest = setting.startswith("5 ")
    return 0.006 if is_narrowest else 0.003


def compute_single_branch_effect(experiment_name, setting):
    return 0.05 if experiment_name == "XOR" else 0.01


CLAIMED_EFFECTS = {
    "denn": compute_denn_effect,
    "glia": compute_glia_effect,
    "single-branch": compute_single_branch_effect,
}


@pytest.mark.slow
@pytest.mark.parametrize("paper", CLAIMED_EFFECTS)
def test_claims_hold_with_claimed_effect(paper):
    for code, result in evaluate_paper(paper, CLAIMED_EFFECTS[paper]).items():
        expected = "attainable" if code == "S2" else "holds"  # S2 needs assumptions of ours
        assert result.verdict == expected, code


@pytest.mark.slow
@pytest.mark.parametrize("paper", CLAIMED_EFFECTS)
def test_claims_fail_with_opposite_effect(paper):
    results = evaluate_paper(paper, lambda *args: -CLAIMED_EFFECTS[paper](*args))
    for code, result in results.items():
        expected = "holds" if code == "G3" else "fails"  # G3 claims a difference of either sign
        assert result.verdict == expected, code


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["denn", "glia"])
def test_claims_fail_by_equivalence_without_effect(paper):
    results = []
    for seed in range(6):
        results += evaluate_paper(paper, lambda *_: 0, seed=seed).values()
    assert sum(result.verdict == "fails" for result in results) >= 0.85 * len(results)
    sides = [check.side for result in results for check in result.check_results]
    assert sides.count("equivalent") + sides.count("against") >= 0.95 * len(sides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "compute_effect", [compute_denn_effect, lambda *_: 0.5], ids=["claimed", "perfect fit"]
)
def test_capacity_claims_are_untested_after_few_epochs(compute_effect):
    results = evaluate_paper("denn", compute_effect, scale="quick")
    assert set(collect_verdicts(results).values()) == {NOT_TESTED_AT_SCALE}


@pytest.mark.slow
def test_only_width_claim_is_untested_with_one_width():
    verdicts = collect_verdicts(evaluate_paper("denn", compute_denn_effect, scale="hour"))
    assert verdicts.pop("D3") == NOT_TESTED_AT_SCALE
    assert set(verdicts.values()) == {"holds"}


@pytest.mark.slow
def test_glia_claims_are_untested_at_constant_prediction_accuracy():
    results = evaluate_paper("glia", lambda *_: 0, constant_accuracy=0.86)
    assert set(collect_verdicts(results).values()) == {NOT_TESTED_AT_SCALE}


@pytest.mark.slow
def test_checks_on_missing_data_are_untested_and_named():
    results = evaluate_paper("denn", compute_denn_effect, missing_data=("CIFAR10", "CIFAR100"))
    assert results["D4"].verdict == "not tested"
    assert results["D1"].verdict == "holds"
    assert results["D1"].caveat == "no CIFAR10 or CIFAR100"
    assert results["D1"].format_side_counts(controls=False) == "4 for, 8 not tested"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paper", "missing_data", "expected_count"),
    [("denn", ("CIFAR10", "CIFAR100"), 4), ("glia", (), 13), ("single-branch", (), 2)],
)
def test_figure_has_each_panel_with_data(paper, missing_data, expected_count):
    parts = simulate_parts(paper, CLAIMED_EFFECTS[paper], missing_data=missing_data)
    assert len(plot_panels(PAPERS[paper].iterate_panels(parts)).axes) == expected_count
