"""The paired comparison behind every verdict: tests, intervals, correction and equivalence.

`compare_pairs` is the only function that assigns verdicts. Sweeps, comparisons and reproductions
differ only in the `Pair`s that they pass to it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special  # scipy.stats takes several times as long to import

from lightning_bio.metrics import Direction

MIN_PAIRS = 5
SIGNIFICANCE_LEVEL = 0.05
VERDICT_RULE = (
    f"A verdict is better or worse if a paired t-test has p < {SIGNIFICANCE_LEVEL}, after Nadeau"
    " and Bengio's correction for splits that share training rows and Holm's for the whole table."
    " It is equivalent if the 90% interval of the difference lies within the margin. Otherwise it"
    " is inconclusive, which is no evidence that the two are equal."
)

_FRACTION_MARGIN = 0.01
_RELATIVE_ERROR_MARGIN = 0.02
# Accuracies are float32, so differences that are equal in theory deviate by up to this much.
_ROUNDING_ERROR = 2e-7
# An estimate of the required rows or repeats is unreliable beyond these multiples of their number.
_MAX_ROW_FACTOR = 100
_MAX_EXTRA_REPEAT_FACTOR = 9

Verdict = Literal["better", "worse", "equivalent", "inconclusive", "baseline"]
PairedTestMethod = Literal["t-test", "binomial", "signed-rank"]


class Flaw(StrEnum):
    """The reason codes for which scores cannot support any verdict."""

    NOT_FINISHED = "not_finished"
    NO_SELECTION_METRIC = "no_selection_metric"
    MISSING_METRIC = "missing_metric"
    UNDEFINED_METRIC = "undefined_metric"
    EXPLODED = "exploded"
    STILL_IMPROVING = "still_improving"
    TRAINING_METRIC = "training_metric"
    UNEQUAL_CLASS_WEIGHTS = "unequal_class_weights"
    SEVERAL_OPTIONS = "several_options"
    UNRECORDED_SPLITS = "unrecorded_splits"
    SHARED_SPLITS = "shared_splits"
    FEW_SPLITS = "few_splits"


_REQUIREMENTS = {
    Flaw.NOT_FINISHED: "settings that train, but runs of {name} {detail}",
    Flaw.NO_SELECTION_METRIC: "{name} to log val/loss, by which its trials are selected",
    Flaw.MISSING_METRIC: "{name} to log {detail}",
    Flaw.UNDEFINED_METRIC: "a finite {detail} from {name} on every fold",
    Flaw.EXPLODED: "settings that train, but the loss of {name} exploded",
    Flaw.STILL_IMPROVING: "more epochs or a higher learning rate, since {name} was still improving",
    Flaw.TRAINING_METRIC: "a score on samples that were not trained on",
    Flaw.UNEQUAL_CLASS_WEIGHTS: (
        "another metric, since losses with different class weights are not comparable"
    ),
    Flaw.SEVERAL_OPTIONS: "settings that differ in exactly one option",
    Flaw.UNRECORDED_SPLITS: "a record of which samples scored each run, which these runs lack",
    Flaw.SHARED_SPLITS: f"{MIN_PAIRS} or more {{name}} splits, but {{detail}}",
    Flaw.FEW_SPLITS: f"{MIN_PAIRS} or more seeds or folds",
}


@dataclass(frozen=True)
class VerdictBlocker:
    """A problem that prevents a verdict.

    Attributes:
        flaw: Its reason code.
        name: The model, setting or stage that has it.
        detail: Any further text that the message of `flaw` needs.
    """

    flaw: Flaw
    name: str = ""
    detail: str = ""

    def format_requirement(self) -> str:
        """Return a phrase that completes "A verdict would need"."""
        return _REQUIREMENTS[self.flaw].format(name=self.name, detail=self.detail)


@dataclass(frozen=True)
class SplitDesign:
    """How rows were split to produce paired scores. The defaults describe a fixed test set.

    Attributes:
        row_count: The size of the data set, from which a sufficient size is estimated.
        fold_count: The number of training and scored rows, divided by that of the scored rows.
        splits_per_repeat: The number of new test sets that a further repeat would add.
        repeat_name: The word for a repeat in messages: "seed" or "repeat".
        unit_count: The number of independent units that were scored; for a class-sensitive metric,
            those of the rarest class.
        resolution: The smallest difference that `unit_count` units can detect or rule out.
    """

    row_count: int = 1000
    fold_count: float = math.inf
    splits_per_repeat: int = 1
    repeat_name: str = "seed"
    unit_count: float = math.inf
    resolution: float = 0


@dataclass(frozen=True)
class Pair:
    """A candidate and a reference, as the paired differences of their scores.

    Attributes:
        differences: Candidate minus reference, with shape (distinct test sets,). For "binomial",
            whether each trial succeeded.
        direction: Whether a higher or a lower score is better.
        margin: The largest difference that is negligible. 0 rules out "equivalent".
        design: The splits that produced the scores, for "t-test".
        method: "binomial" tests whether most trials succeed, and "signed-rank" compares across
            data sets. Neither can show equivalence.
        blockers: If there are any, the pair is not tested.
    """

    differences: NDArray[np.float64]
    direction: Direction = "maximize"
    margin: float = 0
    design: SplitDesign = SplitDesign()
    method: PairedTestMethod = "t-test"
    blockers: tuple[VerdictBlocker, ...] = ()


@dataclass(frozen=True)
class PairResult:
    """The statistics and the verdict of a `Pair`.

    Attributes:
        pair_count: The number of differences.
        difference: The mean difference. For "binomial", the success rate minus 0.5; for
            "signed-rank", the mean signed rank.
        low: The lower bound of the 95% interval, which is not corrected for multiple comparisons.
        high: The upper bound of that interval.
        effect: `difference` in standard deviations of the differences; for "binomial", Cohen's h.
        p: The two-sided p-value, after Holm's correction.
        margin: The pair's margin of equivalence.
        verdict: The verdict by `VERDICT_RULE`.
        requirement: If the verdict is inconclusive, what a conclusive one would need.
        flaws: The reason codes of the pair's blockers.
    """

    pair_count: int
    difference: float = math.nan
    low: float = math.nan
    high: float = math.nan
    effect: float = math.nan
    p: float = math.nan
    margin: float = math.nan
    verdict: Verdict = "inconclusive"
    requirement: str = ""
    flaws: tuple[Flaw, ...] = ()


BASELINE_RESULT = PairResult(0, verdict="baseline")


def compute_default_margin(baseline_score: float, direction: Direction) -> float:
    """Return the default margin of equivalence for a metric with `direction`.

    It is absolute for a fraction such as accuracy, and relative to `baseline_score` for an error.
    """
    if direction == "minimize":
        return _RELATIVE_ERROR_MARGIN * abs(baseline_score)
    return _FRACTION_MARGIN


def compare_pairs(pairs: Sequence[Pair]) -> list[PairResult]:
    """Test `pairs` as one family of Holm's correction, and return a result for each.

    A pair with blockers is not part of the family, and gets only its mean difference.
    """
    results = [_run_test(pair) for pair in pairs]
    tested_indices = [
        index
        for index, pair in enumerate(pairs)
        if not pair.blockers and len(pair.differences) >= MIN_PAIRS
    ]
    corrected_p = apply_holm_correction([results[index].p for index in tested_indices])
    for index, p in zip(tested_indices, corrected_p, strict=True):
        results[index] = replace(results[index], p=p)
    family_size = sum(not pair.blockers for pair in pairs)
    return [
        _add_verdict(pair, result, family_size) for pair, result in zip(pairs, results, strict=True)
    ]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values`, in their order, adjusted to control the family-wise error rate."""
    corrected = list(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(p_values[index] * (len(p_values) - rank), 1))
        corrected[index] = running_max
    return corrected


def run_t_test(differences: NDArray[np.float64], design: SplitDesign) -> PairResult:
    """Run a t-test on the paired `differences`, with Nadeau and Bengio's correction for `design`.

    Returns:
        The statistics, with an uncorrected p-value and no verdict. There is no p with fewer than
        `MIN_PAIRS` differences, and no interval if they are all equal.
    """
    pair_count = len(differences)
    mean = _compute_mean(differences)
    if pair_count < MIN_PAIRS:
        return PairResult(pair_count, mean)
    # More splits than independent units add no evidence.
    independent_count = min(pair_count, design.unit_count)
    if independent_count < 2:
        return PairResult(pair_count, mean, p=1.0)
    degrees_of_freedom = independent_count - 1
    deviation = float(differences.std(ddof=1))
    error = deviation * math.sqrt(1 / independent_count + 1 / (design.fold_count - 1))
    error = max(
        error, design.resolution / special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL)
    )
    p = float(2 * special.stdtr(degrees_of_freedom, -abs(mean) / error)) if error else 0.0
    # Equal differences, as on a tiny validation set, give no estimate of the variance. The
    # threshold is also relative, since an error metric may itself be tiny.
    if deviation < 1e-12 or deviation < min(_ROUNDING_ERROR, abs(mean) / 1000):
        sign_test_p = 2 * 0.5**independent_count if mean else 1.0
        return PairResult(pair_count, mean, p=max(p, sign_test_p))
    half_width = float(special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2) * error)
    return PairResult(pair_count, mean, mean - half_width, mean + half_width, mean / deviation, p)


def run_binomial_test(successes: NDArray[np.float64]) -> PairResult:
    """Test whether the rate of `successes` is 0.5, with Clopper and Pearson's exact interval."""
    trial_count = len(successes)
    if trial_count < MIN_PAIRS:
        return PairResult(trial_count)
    success_count = int(successes.sum())
    failure_count = trial_count - success_count
    tail = SIGNIFICANCE_LEVEL / 2
    low = special.betaincinv(success_count, failure_count + 1, tail) if success_count else 0
    high = special.betaincinv(success_count + 1, failure_count, 1 - tail) if failure_count else 1
    rate = success_count / trial_count
    effect = 2 * math.asin(math.sqrt(rate)) - math.pi / 2
    p = min(2 * special.bdtr(min(success_count, failure_count), trial_count, 0.5), 1)
    return PairResult(trial_count, rate - 0.5, low - 0.5, high - 0.5, effect, float(p))


def run_signed_rank_test(differences: NDArray[np.float64]) -> PairResult:
    """Run Wilcoxon's exact two-sided test on `differences`, ignoring those that are zero.

    The result's `difference` is the mean signed rank, whose sign is the direction that is tested.
    SciPy is not used, since it is only approximate if over 13 differences include a tie.
    """
    nonzero = differences[differences != 0]
    # Doubled, so that the mean rank of tied differences is an integer.
    ranks = (2 * pd.Series(np.abs(nonzero)).rank().to_numpy()).astype(int)
    probabilities = np.ones(1)  # of each sum of positive ranks, under the null hypothesis
    for rank in ranks:
        probabilities = (np.pad(probabilities, (0, rank)) + np.pad(probabilities, (rank, 0))) / 2
    positive_sum = ranks[nonzero > 0].sum()
    negative_sum = ranks[nonzero < 0].sum()
    p = min(2 * probabilities[: min(positive_sum, negative_sum) + 1].sum(), 1)
    mean_rank = (positive_sum - negative_sum) / 2 / len(differences)
    return PairResult(len(differences), float(mean_rank), p=float(p))


def _compute_mean(values: NDArray[np.float64]) -> float:
    return float(values.mean()) if len(values) else math.nan


def _run_test(pair: Pair) -> PairResult:
    """Return the statistics of `pair`, with an uncorrected p-value and no verdict."""
    if pair.blockers:
        return PairResult(len(pair.differences), _compute_mean(pair.differences))
    match pair.method:
        case "t-test":
            return run_t_test(pair.differences, pair.design)
        case "binomial":
            return run_binomial_test(pair.differences)
        case "signed-rank":
            return run_signed_rank_test(pair.differences)


def _add_verdict(pair: Pair, result: PairResult, family_size: int) -> PairResult:
    """Return `result` with the margin, verdict and reason codes of `pair`."""
    flaws = tuple(blocker.flaw for blocker in pair.blockers)
    verdict, requirement = _decide_verdict(pair, result, family_size)
    return replace(
        result, margin=pair.margin, verdict=verdict, requirement=requirement, flaws=flaws
    )


def _decide_verdict(pair: Pair, result: PairResult, family_size: int) -> tuple[Verdict, str]:
    """Return the verdict on `pair` and, if it is inconclusive, what a conclusive one would need.

    Args:
        result: The statistics of `pair`, with the corrected p.
        family_size: The number of pairs in Holm's correction.
    """
    if pair.blockers:
        return "inconclusive", "; and ".join(map(VerdictBlocker.format_requirement, pair.blockers))
    if result.pair_count < MIN_PAIRS:
        return "inconclusive", f"{MIN_PAIRS} or more distinct splits on which the metric is defined"
    if result.p < SIGNIFICANCE_LEVEL:
        is_better = (result.difference < 0) == (pair.direction == "minimize")
        return "better" if is_better else "worse", ""
    if pair.method != "t-test":
        return "inconclusive", ""
    design = pair.design
    magnitude = abs(result.difference)
    if design.unit_count < 2:
        return "inconclusive", "more groups, or more samples of the rarest class"
    if math.isnan(result.low):  # the difference is the same on every split
        if magnitude or not pair.margin:
            return "inconclusive", f"more {design.repeat_name}s"
        if design.resolution <= pair.margin:
            return "equivalent", ""
        row_count = math.ceil(design.row_count * design.resolution / pair.margin)
        return "inconclusive", f"about {row_count:,} rows"
    degrees_of_freedom = min(result.pair_count, design.unit_count) - 1
    half_width = result.high - result.difference
    error = half_width / special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)
    if error < (pair.margin - magnitude) / special.stdtrit(
        degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL
    ):
        return "equivalent", ""
    return "inconclusive", _estimate_required_evidence(pair, magnitude, error, family_size)


def _estimate_required_evidence(
    pair: Pair, magnitude: float, error: float, family_size: int
) -> str:
    """Describe how many repeats or rows would give `pair` a conclusive verdict.

    Repeats reduce only the part of the variance that does not come from the sample of rows.

    Args:
        magnitude: The absolute mean difference, which is assumed to stay the same.
        error: Its standard error.
        family_size: The number of pairs in Holm's correction.
    """
    design = pair.design
    pair_count = len(pair.differences)
    max_extra_repeats = 0
    if design.splits_per_repeat:
        max_extra_repeats = _MAX_EXTRA_REPEAT_FACTOR * pair_count // design.splits_per_repeat
    extra_repeats = np.arange(max_extra_repeats + 1)
    split_counts = pair_count + extra_repeats * design.splits_per_repeat
    split_counts = np.minimum(split_counts, design.unit_count)
    variance_factors = 1 / split_counts + 1 / (design.fold_count - 1)
    one_sided_t = special.stdtrit(split_counts - 1, 1 - SIGNIFICANCE_LEVEL)
    corrected_t = special.stdtrit(split_counts - 1, 1 - SIGNIFICANCE_LEVEL / 2 / family_size)
    errors = error * np.sqrt(variance_factors / variance_factors[0])
    errors = np.maximum(errors, design.resolution / one_sided_t)
    # The standard errors at which the pair would differ significantly, or be equivalent.
    required_errors = np.maximum(magnitude / corrected_t, (pair.margin - magnitude) / one_sided_t)
    sufficient_repeats = extra_repeats[1:][errors[1:] < required_errors[1:]]
    if len(sufficient_repeats):
        plural = "s" if sufficient_repeats[0] > 1 else ""
        return f"about {sufficient_repeats[0]} more {design.repeat_name}{plural}"
    if error > required_errors[0] * math.sqrt(_MAX_ROW_FACTOR):
        return f"over {_MAX_ROW_FACTOR} times the rows"
    row_count = design.row_count * (error / required_errors[0]) ** 2
    return f"about {int(np.round(row_count, 1 - int(math.log10(row_count)))):,} rows"
