"""The content of a comparison's report: verdicts by data set, across them, and along curves."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from lightning_bio.analysis import figures
from lightning_bio.analysis.formatting import (
    choose_decimals,
    format_interval,
    format_mean_and_deviation,
    format_number,
    format_option,
    format_option_value,
    format_p_value,
)
from lightning_bio.analysis.page import PageSection
from lightning_bio.analysis.statistics import (
    BASELINE_RESULT,
    SIGNIFICANCE_LEVEL,
    VERDICT_RULE,
    Pair,
    PairResult,
    SplitDesign,
    compare_pairs,
    compute_default_margin,
)
from lightning_bio.analysis.table import (
    CONDITION_LABELS,
    CONSTANT_PREDICTION,
    LAST_VALUE_PREDICTION,
    DataSetInfo,
    ModelScores,
    ResultRow,
    ResultsTable,
    compute_mean_and_deviation,
)

_TRIVIAL_COLUMNS = {
    CONSTANT_PREDICTION: "constant_score",
    LAST_VALUE_PREDICTION: "last_value_score",
}
# With more data sets than this, the conclusion covers only those with a "better" or a "worse".
_MAX_DETAILED_DATA_SETS = 3
_VERDICT_MARKS = {"better": " (+)", "worse": " (−)", "equivalent": " (=)"}
_SCORE_CAPTION = "The score is the mean ± standard deviation over the test folds."
_DIFFERENCE_CAPTION = (
    "The difference is the model's score minus the baseline's. Its 95% interval is not corrected"
    " for multiple comparisons, but p is."
)
_FOLD_CAPTION = "All models have the same test folds, which are not used for tuning or stopping."


class DataSetScores:
    """The scores of all models on `data_set`, from its `rows`, and their verdicts.

    For a curve, `rows` are those of all its levels, which are then averaged on each test set.
    """

    def __init__(
        self, data_set: DataSetInfo, rows: Sequence[ResultRow], margin: float | None
    ) -> None:
        self.data_set = data_set
        self.metric_name = data_set.metric.rpartition("/")[2]
        self.metric_label = self.metric_name.replace("_", " ")
        rows_by_model: dict[tuple[str, bool], list[ResultRow]] = {}
        for row in rows:
            rows_by_model.setdefault((row.model, row.is_trivial), []).append(row)
        self.models: dict[str, ModelScores] = {}
        self.trivial_predictions: dict[str, ModelScores] = {}
        for (name, is_trivial), model_rows in rows_by_model.items():
            group = self.trivial_predictions if is_trivial else self.models
            group[name] = ModelScores(name, data_set.metric, model_rows)
        self.baseline, *self.candidates = self.models.values()
        self.statistics = {
            model: compute_mean_and_deviation(model.average_by_test_set())
            for model in (*self.models.values(), *self.trivial_predictions.values())
        }
        self.decimals = choose_decimals(map(self.get_mean, self.models.values()))
        default_margin = compute_default_margin(self.get_mean(self.baseline), data_set.direction)
        self.margin = default_margin if margin is None else margin
        self.results = {self.baseline: BASELINE_RESULT}
        """Each model's result against the baseline; `compare_with_baselines` adds them."""

    def get_mean(self, model: ModelScores) -> float:
        return self.statistics[model][0]

    def build_pair(self, model: ModelScores, reference: ModelScores) -> Pair:
        """Return `model` minus `reference`, either of which may be a trivial prediction."""
        data_set = self.data_set
        evidence = data_set.evidence
        has_new_folds = not data_set.is_series and evidence.unit_count > data_set.fold_count
        is_fraction = data_set.direction == "maximize"
        design = SplitDesign(
            row_count=evidence.row_count,
            fold_count=data_set.fold_count,
            splits_per_repeat=data_set.fold_count if has_new_folds else 0,
            repeat_name="repeat",
            unit_count=evidence.count_units(self.metric_name),
            resolution=evidence.compute_resolution(self.metric_name) if is_fraction else 0,
        )
        differences = np.array(list(model.subtract(reference, skip_undefined=False).values()))
        blocker = reference.find_blocker() or model.find_blocker()
        blockers = (blocker,) if blocker else ()
        return Pair(differences, data_set.direction, self.margin, design, blockers=blockers)

    def list_verdict_rows(self) -> list[dict[str, object]]:
        """Return a row of `verdicts.csv` for each model, the baseline first."""
        trivial_scores = {
            _TRIVIAL_COLUMNS[name]: self.get_mean(prediction)
            for name, prediction in self.trivial_predictions.items()
        }
        return [
            {
                "data": self.data_set.name,
                "model": model.name,
                "metric": self.metric_name,
                "score": self.get_mean(model),
                "deviation": self.statistics[model][1],
                "difference": result.difference,
                "low": result.low,
                "high": result.high,
                "p": result.p,
                "verdict": result.verdict,
                "needs": result.requirement,
                "margin": self.margin,
                **trivial_scores,
            }
            for model, result in self.results.items()
        ]

    def iterate_sentences(self, is_brief: bool) -> Iterator[str]:
        """Yield the conclusion; if `is_brief`, only significant differences and warnings."""
        unbeaten_predictions = [
            prediction
            for prediction in self.trivial_predictions.values()
            if not self._is_outperformed(prediction)
        ]
        significant_results = self._select_results("better", "worse")
        if is_brief and not unbeaten_predictions and not significant_results:
            return
        subject = f"On {self.data_set.name}, the baseline {self.baseline.name}"
        baseline_score = self.get_mean(self.baseline)
        if math.isnan(baseline_score):
            yield f"{subject} has no {self.metric_label} on some folds."
        else:
            yield f"{subject} has a mean {self.metric_label} of {baseline_score:.{self.decimals}f}."
        for prediction in unbeaten_predictions:
            score = format_number(self.get_mean(prediction), self.decimals)
            yield f"No model is significantly better than the {prediction.name} ({score})."
        for model, result in significant_results.items():
            text = (
                f"{model.name} is {result.verdict}, by {abs(result.difference):.{self.decimals}f}"
            )
            control = self.data_set.controls.get(model.name)
            if control and result.verdict == "better":
                (control_result,) = compare_pairs([self.build_pair(model, self.models[control])])
                if control_result.verdict != "better":
                    text += f", but not significantly better than its control, {control}"
            yield f"{text}."
        if is_brief:
            return
        if equivalent := self._select_results("equivalent"):
            names = "; ".join(model.name for model in equivalent)
            yield f"Within {self.margin:.{self.decimals}f} of it, and so equivalent: {names}."
        if inconclusive := self._select_results("inconclusive"):
            requirements = (
                f"{model.name} ({result.requirement})" for model, result in inconclusive.items()
            )
            yield f"Inconclusive, with what a verdict would need: {'; '.join(requirements)}."

    def iterate_sections(self, suffix: str) -> Iterator[PageSection]:
        """Yield the table of verdicts and its figure, whose names end in `suffix`."""
        better = "lower" if self.data_set.direction == "minimize" else "higher"
        title = f"{self.data_set.name} ({self.metric_label}; {better} is better)"
        caption = f"{_SCORE_CAPTION} {_DIFFERENCE_CAPTION}"
        if self.margin > 0:
            caption += (
                f" The margin of equivalence is ±{format_number(self.margin, self.decimals)}."
            )
        yield PageSection(f"table{suffix}", title, caption, self._tabulate_verdicts())
        figure = figures.plot_differences(
            [self.results[model] for model in self.candidates],
            [model.name for model in self.candidates],
            f"{self.metric_label}: model − {self.baseline.name}",
        )
        title = f"Differences from {self.baseline.name}"
        yield PageSection(f"differences{suffix}", title, f"{_FOLD_CAPTION} {VERDICT_RULE}", figure)

    def _select_results(self, *verdicts: str) -> dict[ModelScores, PairResult]:
        return {
            model: result for model, result in self.results.items() if result.verdict in verdicts
        }

    def _is_outperformed(self, prediction: ModelScores) -> bool:
        """Return whether a model beats the trivial `prediction`, even if it has not converged."""
        pairs = [
            replace(self.build_pair(model, prediction), blockers=())
            for model in self.models.values()
            if model.is_complete
        ]
        return any(result.verdict == "better" for result in compare_pairs(pairs))

    def _tabulate_verdicts(self) -> pd.DataFrame:
        """Return a row per model and trivial prediction, compared with the baseline."""
        # The trivial predictions are a separate Holm family, so the models' tests lose no power.
        predictions = list(self.trivial_predictions.values())
        pairs = [self.build_pair(prediction, self.baseline) for prediction in predictions]
        results = self.results | dict(zip(predictions, compare_pairs(pairs), strict=True))
        weight_counts = self.data_set.weight_counts
        rows = []
        for model, result in results.items():
            row = {
                "model": model.name,
                "verdict": result.verdict,
                self.metric_label: format_mean_and_deviation(
                    *self.statistics[model], self.decimals
                ),
                "difference": format_number(result.difference, self.decimals, "+"),
                "interval": format_interval(result.low, result.high, self.decimals),
                "p": format_p_value(result.p),
            }
            if weight_counts:
                weight_count = weight_counts.get(model.name)
                row["weights"] = "" if weight_count is None else f"{weight_count:,}"
            rows.append(row)
        return pd.DataFrame(rows)


def compare_with_baselines(data_sets: Sequence[DataSetScores]) -> None:
    """Fill in the `results` of all `data_sets`, which are one family for Holm's correction."""
    family = [(scores, model) for scores in data_sets for model in scores.candidates]
    pairs = [scores.build_pair(model, scores.baseline) for scores, model in family]
    for (scores, model), result in zip(family, compare_pairs(pairs), strict=True):
        scores.results[model] = result


@dataclass(frozen=True)
class _CurveScores:
    """The scores at each of the `levels` of one condition, and their `mean` over the levels."""

    condition: str
    data: str
    levels: dict[float, DataSetScores]
    mean: DataSetScores

    def iterate_sections(self, number: int) -> Iterator[PageSection]:
        """Yield the curve's figure and its table of levels, whose names end in `number`."""
        axis = CONDITION_LABELS[self.condition]
        title = f"{self.data}, against {axis}"
        lines: dict[str, list[figures.ScorePoint]] = {}
        cells: dict[str, dict[str, str]] = {}
        levels = self.levels.values()
        decimals = choose_decimals(
            scores.get_mean(model) for scores in levels for model in scores.results
        )
        for value, scores in self.levels.items():
            for model, result in scores.results.items():
                lines.setdefault(model.name, []).append((value, *scores.statistics[model]))
                cell = format_number(scores.get_mean(model), decimals)
                cell += _VERDICT_MARKS.get(result.verdict, "")
                cells.setdefault(model.name, {"model": model.name})[f"{value:g}"] = cell
        metric = self.mean.metric_label
        figure = figures.plot_means(lines, axis, metric)
        yield PageSection(f"curve_{number}", title, _SCORE_CAPTION, figure)
        caption = "At each level: (+) better than the baseline, (−) worse, (=) equivalent."
        table = pd.DataFrame(list(cells.values()))
        yield PageSection(f"levels_{number}", f"{title}: {metric}", caption, table)


class ComparisonAnalysis:
    """The verdicts that follow from a comparison's `table`.

    Attributes:
        data_sets: The scores on each data set. If conditions vary, the mean of each curve.
    """

    def __init__(self, table: ResultsTable) -> None:
        rows_by_data: dict[str, list[ResultRow]] = {}
        for row in table.rows:
            rows_by_data.setdefault(row.data, []).append(row)
        self.data_sets = [
            DataSetScores(data_set, rows_by_data[data_set.name], table.margin)
            for data_set in table.data_sets
        ]
        compare_with_baselines(self.data_sets)
        self._curves: dict[str, _CurveScores] = {}
        for scores in self.data_sets:
            level = scores.data_set.level
            if level is None:
                continue
            if level.curve_name not in self._curves:
                names = [
                    other.name
                    for other in table.data_sets
                    if other.level and other.level.curve_name == level.curve_name
                ]
                rows = [row for name in names for row in rows_by_data[name]]
                data_set = replace(scores.data_set, name=level.curve_name, weight_counts={})
                mean = DataSetScores(data_set, rows, table.margin)
                self._curves[level.curve_name] = _CurveScores(level.condition, level.data, {}, mean)
            self._curves[level.curve_name].levels[level.value] = scores
        if self._curves:
            self.data_sets = [curve.mean for curve in self._curves.values()]
            compare_with_baselines(self.data_sets)

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each data set and model. The rows of whole curves precede those of levels."""
        if not self._curves:
            return pd.DataFrame(
                [row for scores in self.data_sets for row in scores.list_verdict_rows()]
            )
        curves = self._curves.values()
        rows = [
            row | {"condition": curve.condition}
            for curve in curves
            for row in curve.mean.list_verdict_rows()
        ]
        rows += [
            row | {"condition": curve.condition, "level": value}
            for curve in curves
            for value, scores in curve.levels.items()
            for row in scores.list_verdict_rows()
        ]
        return pd.DataFrame(rows)

    @cached_property
    def across_data_sets(self) -> pd.DataFrame:
        """Wilcoxon's test of each model's improvements on the baselines, in units of the margin."""
        improvements_by_model: dict[str, dict[str, list[float]]] = {}
        for scores in self.data_sets:
            data_set = scores.data_set
            for model in scores.candidates:
                result = scores.results[model]
                if result.flaws or math.isnan(result.difference):
                    continue
                improvement = (
                    result.difference if data_set.direction == "maximize" else -result.difference
                )
                # If the folds' differences cancel, float32's rounding error remains. That is a tie.
                if abs(improvement) < 1e-6 * abs(scores.get_mean(model)):
                    improvement = 0
                by_source = improvements_by_model.setdefault(model.name, {})
                improvements = by_source.setdefault(data_set.source or data_set.name, [])
                improvements.append(
                    improvement / scores.margin if scores.margin > 0 else improvement
                )
        pairs = {
            name: Pair(np.array(list(map(np.mean, by_source.values()))), method="signed-rank")
            for name, by_source in improvements_by_model.items()
        }
        results = compare_pairs(list(pairs.values()))
        rows = []
        for (name, pair), result in zip(pairs.items(), results, strict=True):
            ahead_count = (pair.differences > 0).sum()
            behind_count = (pair.differences < 0).sum()
            rows.append(
                [name, result.pair_count, ahead_count, behind_count, result.p, result.verdict]
            )
        return pd.DataFrame(
            rows, columns=["model", "sets", "ahead on", "behind on", "p", "verdict"]
        )

    @property
    def _has_several_data_sets(self) -> bool:
        return len(self.data_sets) > 1 and not self._curves

    def iterate_sentences(self) -> Iterator[str]:
        """Yield the sentences of the report's conclusion."""
        if self._has_several_data_sets:
            yield self._format_overall_conclusion()
        is_brief = len(self.data_sets) > _MAX_DETAILED_DATA_SETS
        if is_brief:
            counts = Counter(
                scores.results[model].verdict
                for scores in self.data_sets
                for model in scores.candidates
            )
            summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
            yield f"All verdicts: {summary}. verdicts.csv gives what each inconclusive one needs."
        for scores in self.data_sets:
            yield from scores.iterate_sentences(is_brief)
        untuned = dict.fromkeys(
            name for scores in self.data_sets for name in scores.data_set.untuned_models
        )
        if untuned:
            yield f"Not tuned, unless compare.space names their options: {'; '.join(untuned)}."

    def iterate_sections(self) -> Iterator[PageSection]:
        """Yield the report's tables and figures."""
        if self._has_several_data_sets:
            yield PageSection("scores", "Every data set", _SCORE_CAPTION, self._tabulate_scores())
            table = self.across_data_sets.assign(p=self.across_data_sets["p"].map(format_p_value))
            caption = "Wilcoxon's test of each model against the baselines, with Holm's correction."
            yield PageSection("across_sets", "Across the data sets", caption, table)
        for number, scores in enumerate(self.data_sets, 1):
            yield from scores.iterate_sections(f"_{number}" if len(self.data_sets) > 1 else "")
        for number, curve in enumerate(self._curves.values(), 1):
            yield from curve.iterate_sections(number)
        if rows := self._list_selected_settings():
            caption = (
                "On each fold, the trial with the lowest validation loss is tested. These are its"
                " settings, with the number of folds that selected each value."
            )
            yield PageSection("settings", "Selected settings", caption, pd.DataFrame(rows))

    def _format_overall_conclusion(self) -> str:
        """Return a sentence on which models differ consistently across the data sets."""
        table = self.across_data_sets
        decided = table[table["verdict"] != "inconclusive"]
        findings = ", and ".join(f"{row.model} is {row.verdict}" for row in decided.itertuples())
        min_count = math.ceil(math.log2(2 * max(len(table), 1) / SIGNIFICANCE_LEVEL))
        if not findings and not (table["sets"] >= min_count).any():
            return f"A verdict across data sets would need {min_count} or more with valid scores."
        sources = {scores.data_set.source or scores.data_set.name for scores in self.data_sets}
        return (
            f"Across the {len(sources)} data sets, {findings or 'no model differs consistently'}."
        )

    def _tabulate_scores(self) -> pd.DataFrame:
        """Return a row for each model, then each trivial prediction, and a column per data set."""
        entries = [(scores, model) for scores in self.data_sets for model in scores.statistics]
        entries.sort(key=lambda entry: entry[1].rows[0].is_trivial)
        rows: dict[str, dict[str, str]] = {}
        for scores, model in entries:
            row = rows.setdefault(model.name, {"model": model.name})
            column = f"{scores.data_set.name} ({scores.metric_label})"
            row[column] = format_mean_and_deviation(*scores.statistics[model], scores.decimals)
        return pd.DataFrame(list(rows.values()))

    def _list_selected_settings(self) -> list[dict[str, str]]:
        """Return a row for each model and tuned option, with how often each value was selected."""
        rows = []
        for scores in self.data_sets:
            data = {"data": scores.data_set.name} if len(self.data_sets) > 1 else {}
            for model in scores.models.values():
                counts: dict[str, Counter[str]] = {}
                for row in model.rows:
                    for option, value in row.settings.items():
                        counts.setdefault(option, Counter())[format_option_value(value)] += 1
                for option, value_counts in counts.items():
                    values = (f"{value} ({count})" for value, count in value_counts.most_common())
                    name = format_option(option).removeprefix("estimator.")
                    rows.append(
                        {"model": model.name, **data, "option": name, "values": ", ".join(values)}
                    )
        return rows
