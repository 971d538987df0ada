"""A comparison's verdicts, from synthetic tables of results."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_bio.analysis.comparison import ComparisonAnalysis
from lightning_bio.analysis.statistics import Flaw
from lightning_bio.analysis.table import CurveLevel, DataSetInfo, ResultRow, ResultsTable
from lightning_bio.metrics import Evidence

NOISE = np.tile([-1.0, 1.0], 5)
FOLD_SCORES = np.linspace(0.7, 0.9, 10)


def build_table(scores, name="data", metric="accuracy", row_count=1000, flaws=(), **fields):
    """Return a results table of one data set.

    Args:
        scores: Each model's score on each test set. The first model is the baseline.
        flaws: The flaw of all rows of a model, by name.
        fields: Further fields of the `DataSetInfo`.
    """
    metric = f"test/{metric}"
    defaults = {"direction": "maximize", "evidence": Evidence(row_count, row_count, row_count)}
    data_set = DataSetInfo(name, metric, fold_count=5, **(defaults | fields))
    rows = [
        ResultRow(
            name, model, *divmod(index, 5), index, {metric: score}, flaw=dict(flaws).get(model)
        )
        for model, values in scores.items()
        for index, score in enumerate(map(float, values))
    ]
    return ResultsTable([data_set], rows)


def build_scores(**offsets):
    """Return the scores of a baseline, and of models that differ from it by `offsets`."""
    return {"plain": FOLD_SCORES} | {name: FOLD_SCORES + offset for name, offset in offsets.items()}


def analyse_tables(*tables):
    data_sets = [data_set for table in tables for data_set in table.data_sets]
    return ComparisonAnalysis(
        ResultsTable(data_sets, [row for table in tables for row in table.rows])
    )


def compute_verdicts(scores, **options):
    return analyse_tables(build_table(scores, **options)).verdicts


MIXED_SCORES = build_scores(
    higher=0.05 + NOISE / 100,
    lower=-0.05 + NOISE / 100,
    close=NOISE / 500,
    noisy=0.02 + NOISE / 20,
    identical=0,
)


@pytest.mark.parametrize(
    ("direction", "higher", "lower"),
    [("maximize", "better", "worse"), ("minimize", "worse", "better")],
)
def test_verdicts_follow_differences_and_direction(direction, higher, lower):
    verdicts = compute_verdicts(MIXED_SCORES, direction=direction).verdict.tolist()
    assert verdicts == ["baseline", higher, lower, "equivalent", "inconclusive", "equivalent"]


def test_interval_and_p_have_nadeau_bengio_correction():
    row = compute_verdicts(MIXED_SCORES).iloc[1]
    error = np.std(NOISE / 100, ddof=1) * (1 / 10 + 1 / 4) ** 0.5
    assert (row.low, row.high) == pytest.approx(stats.t.interval(0.95, 9, 0.05, error))
    assert row.p == pytest.approx(5 * 2 * stats.t.sf(0.05 / error, 9))  # Holm's factor is 5


def compute_noisy_verdict(noise_scale, repeat_count=2):
    """Return the verdict row of a model that is better by 0.03, with noise of `noise_scale`."""
    split_count = 5 * repeat_count
    scores = 0.03 + np.resize(NOISE, split_count) * noise_scale
    return compute_verdicts({"plain": np.zeros(split_count), "bio": scores}).iloc[1]


def parse_count(requirement, unit):
    return int(re.search(rf"(\d+) (more )?{unit}", requirement.replace(",", ""))[1])


def test_estimated_repeat_count_suffices():
    extra_count = parse_count(compute_noisy_verdict(0.0225).needs, "repeat")
    repeat_count = 2 + extra_count + extra_count % 2  # the noise cancels only if this is even
    assert compute_noisy_verdict(0.0225, repeat_count).verdict == "better"


def test_estimated_row_count_suffices():
    row_count = parse_count(compute_noisy_verdict(0.06).needs, "rows")
    noise_scale = 0.06 * (1000 / row_count / 1.05) ** 0.5
    assert compute_noisy_verdict(noise_scale).verdict == "better"


def test_few_rows_cannot_show_equivalence():
    assert compute_verdicts(build_scores(identical=0), row_count=40).verdict[1] == "inconclusive"


def test_flawed_baseline_blocks_verdict_and_is_named():
    table = build_table(build_scores(up=0.05 + NOISE / 100), flaws={"plain": Flaw.STILL_IMPROVING})
    (data_set,) = analyse_tables(table).data_sets
    result = data_set.results[data_set.models["up"]]
    assert result.verdict == "inconclusive"
    assert result.flaws == (Flaw.STILL_IMPROVING,)
    assert "plain" in result.requirement


def test_undefined_fold_score_blocks_verdict():
    scores = build_scores(up=0.05 + NOISE / 100)
    scores["up"][3] = np.nan
    (data_set,) = analyse_tables(build_table(scores)).data_sets
    result = data_set.results[data_set.models["up"]]
    assert (result.verdict, result.flaws) == ("inconclusive", (Flaw.UNDEFINED_METRIC,))


def test_repeats_of_one_test_set_count_once():
    table = build_table(build_scores(up=0.05 + NOISE / 100))
    rows = [replace(row, test_set_id=row.fold) for row in table.rows]
    (data_set,) = analyse_tables(replace(table, rows=rows)).data_sets
    assert data_set.results[data_set.models["up"]].pair_count == 5


def test_curve_verdict_uses_mean_over_levels():
    levels = [CurveLevel("data", "noise", value) for value in (0, 0.5)]
    tables = [
        build_table(build_scores(bio=offset + NOISE / 100), level.name, level=level)
        for level, offset in zip(levels, (-0.05, 0.15), strict=True)
    ]
    rows = analyse_tables(*tables).verdicts.query("model == 'bio'")
    assert rows.verdict.tolist() == ["better", "worse", "better"]
    assert rows.difference.tolist() == pytest.approx([0.05, -0.05, 0.15])
    assert rows.level.tolist() == pytest.approx([np.nan, 0, 0.5], nan_ok=True)


def test_json_round_trip_preserves_verdicts():
    scores = build_scores(up=0.05 + NOISE / 100, broken=np.nan)
    table = build_table(scores, level=CurveLevel("data", "noise", 1), flaws={"up": Flaw.EXPLODED})
    restored = ResultsTable.from_json(table.to_json())
    pd.testing.assert_frame_equal(analyse_tables(restored).verdicts, analyse_tables(table).verdicts)


@pytest.mark.parametrize(
    ("count", "first_flaw", "expected"),
    [(5, None, "inconclusive"), (6, None, "better"), (6, Flaw.STILL_IMPROVING, "inconclusive")],
)
def test_overall_verdict_needs_six_valid_improvements_in_any_direction(count, first_flaw, expected):
    tables = [
        build_table(
            build_scores(bio=(-1) ** index * (index + 1) / 100 + NOISE / 10),
            str(index),
            direction="minimize" if index % 2 else "maximize",
            flaws={"bio": first_flaw if index == 0 else None},
        )
        for index in range(count)
    ]
    assert analyse_tables(*tables).across_data_sets.verdict.item() == expected


def test_data_sets_with_same_source_count_once():
    tables = [
        build_table(build_scores(bio=(index + 1) / 100 + NOISE / 10), str(index), source="one file")
        for index in range(8)
    ]
    row = analyse_tables(*tables).across_data_sets.iloc[0]
    assert (row.sets, row.verdict) == (1, "inconclusive")


def test_float32_rounding_is_neither_difference_nor_variance():
    plain = np.array([28, 27, 29, 26, 25])
    correct_counts = {"plain": plain, "same_mean": [29, 29, 27, 27, 23], "one_more": plain + 1}
    scores = {name: np.float32(counts) / np.float32(30) for name, counts in correct_counts.items()}
    analysis = analyse_tables(build_table(scores, row_count=150))
    assert analysis.verdicts.difference[1] != 0
    assert (
        analysis.verdicts.verdict[2] == "inconclusive"
    )  # the sign test of five pairs has p > 0.05
    counts = analysis.across_data_sets[["ahead on", "behind on"]]
    assert counts.to_numpy().tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_small_variance_is_not_treated_as_rounding(scale):
    offset = scale * (0.8 + NOISE / (10_000 if scale == 1 else 10))
    table = compute_verdicts(
        {"plain": offset, "bio": 0 * offset}, metric="rmse", direction="minimize"
    )
    assert table.high[1] < 0


def test_ties_do_not_count_as_improvements_across_data_sets():
    offsets = [0] * 7 + [-0.1 - index / 100 for index in range(6)]
    tables = [
        build_table(build_scores(bio=offset), str(index)) for index, offset in enumerate(offsets)
    ]
    row = analyse_tables(*tables).across_data_sets.iloc[0]
    assert (row.verdict, row.p) == ("worse", pytest.approx(2 / 2**6))


@pytest.mark.parametrize(
    ("metric", "evidence", "offset", "expected"),
    [
        ("balanced_accuracy", Evidence(4000, 4000, 2000, 2), 0, "equivalent"),
        ("balanced_accuracy", Evidence(4000, 4000, 10, 2), 0, "inconclusive"),
        ("balanced_accuracy", Evidence(4000, 4000, 10, 2), NOISE / 1000, "inconclusive"),
        ("auc", Evidence(4000, 4000, 200, 2), NOISE / 1000, "inconclusive"),
        ("accuracy", Evidence(4000, 4000, 10, 2), 0, "equivalent"),
        ("accuracy", Evidence(4000, 20, 10, 2), 0, "inconclusive"),
        ("balanced_accuracy", Evidence(4000, 4000, 2000, 2), NOISE / 1000 - 0.03, "worse"),
        ("balanced_accuracy", Evidence(4000, 4000, 6, 2), NOISE / 1000 - 0.03, "inconclusive"),
        ("balanced_accuracy", Evidence(4000, 4000, 1, 2), NOISE / 1000 - 0.03, "inconclusive"),
    ],
)
def test_verdict_is_limited_by_groups_and_rarest_class(metric, evidence, offset, expected):
    table = compute_verdicts(build_scores(bio=offset), metric=metric, evidence=evidence)
    assert table.verdict[1] == expected
