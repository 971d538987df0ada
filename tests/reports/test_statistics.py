"""The paired tests, against SciPy's and against simulations."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from lightning_bio.analysis.statistics import (
    Flaw,
    Pair,
    SplitDesign,
    VerdictBlocker,
    compare_pairs,
    run_binomial_test,
    run_signed_rank_test,
)


def compare_settings(settings, baseline, direction="maximize", fold_count=np.inf):
    design = SplitDesign(fold_count=fold_count, splits_per_repeat=0)
    return compare_pairs([Pair(scores - baseline, direction, 0, design) for scores in settings])


def simulate_scores(rng, effects, seed_count=8):
    """Return the scores of settings with `effects`, and those of the baseline.

    Seeds differ far more than settings do, as in real runs, so only a paired test finds an effect.
    """
    seed_noise = rng.normal(0.9, 0.05, seed_count)
    baseline, *settings = (
        seed_noise + effect + rng.normal(0, 0.002, seed_count) for effect in (0, *effects)
    )
    return settings, baseline


@pytest.mark.parametrize(
    ("direction", "expected"),
    [
        ("maximize", ["better", "worse", "inconclusive"]),
        ("minimize", ["worse", "better", "inconclusive"]),
    ],
)
def test_verdict_follows_effect_and_direction(direction, expected):
    settings, baseline = simulate_scores(np.random.default_rng(0), [0.01, -0.01])
    settings.append(baseline + np.resize([0.002, -0.002], 8))
    results = compare_settings(settings, baseline, direction)
    assert [result.verdict for result in results] == expected


def test_interval_and_corrected_p_equal_scipy():
    settings, baseline = simulate_scores(np.random.default_rng(0), [0.01, -0.01, 0])
    results = compare_settings(settings, baseline)
    references = [stats.ttest_rel(scores, baseline) for scores in settings]
    assert (results[0].low, results[0].high) == pytest.approx(references[0].confidence_interval())
    expected_p = 3 * min(reference.pvalue for reference in references)
    assert min(result.p for result in results) == pytest.approx(expected_p)


@pytest.mark.slow
def test_family_wise_error_rate_is_near_significance_level():
    rng = np.random.default_rng(1)
    tables = [compare_settings(*simulate_scores(rng, [0] * 6)) for _ in range(300)]
    has_verdict = [any(result.verdict != "inconclusive" for result in table) for table in tables]
    assert np.mean(has_verdict) < 0.07


def test_overlapping_training_sets_widen_interval():
    settings, baseline = simulate_scores(np.random.default_rng(0), [0.004])
    (fixed,) = compare_settings(settings, baseline)
    (folded,) = compare_settings(settings, baseline, fold_count=5)
    assert folded.high - folded.low == pytest.approx((fixed.high - fixed.low) * 3**0.5)


def test_four_pairs_are_inconclusive():
    settings, baseline = simulate_scores(np.random.default_rng(0), [0.1], seed_count=4)
    assert compare_settings(settings, baseline)[0].verdict == "inconclusive"


def test_blocked_pair_is_untested_and_outside_holm_family():
    differences = np.array([1.0, 2, 3, 2, 1.5])
    blockers = (VerdictBlocker(Flaw.EXPLODED, "MLP"),)
    tested, blocked = compare_pairs([Pair(differences), Pair(differences, blockers=blockers)])
    assert tested.p == pytest.approx(stats.ttest_1samp(differences, 0).pvalue)
    assert (blocked.verdict, blocked.flaws) == ("inconclusive", (Flaw.EXPLODED,))
    assert blocked.difference == pytest.approx(1.9)
    assert np.isnan(blocked.p)


@pytest.mark.parametrize("success_count", [0, 3, 6, 11, 12])
def test_binomial_test_equals_scipy(success_count):
    result = run_binomial_test(np.arange(12) < success_count)
    expected = stats.binomtest(success_count, 12)
    assert result.p == pytest.approx(expected.pvalue)
    assert (result.low + 0.5, result.high + 0.5) == pytest.approx(expected.proportion_ci())


@pytest.mark.parametrize("seed", range(5))
def test_signed_rank_test_is_exact_with_ties_and_zeros(seed):
    differences = np.random.default_rng(seed).integers(-2, 4, 16).astype(float)
    nonzero = differences[differences != 0]
    signs = np.array(list(product((0, 1), repeat=len(nonzero))))
    ranks = stats.rankdata(abs(nonzero))
    distances = abs(signs @ ranks - ranks.sum() / 2)
    observed = ranks[nonzero > 0].sum() - ranks.sum() / 2
    result = run_signed_rank_test(differences)
    assert result.p == pytest.approx(np.mean(distances >= abs(observed)))
    assert np.sign(result.difference) == np.sign(observed)
