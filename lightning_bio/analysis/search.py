"""The content of a search's report: its winner, its progress, and the options' importance."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_bio.analysis import figures
from lightning_bio.analysis.formatting import (
    OptionValue,
    format_number,
    format_option,
    format_option_value,
    is_number,
)
from lightning_bio.analysis.page import PageSection
from lightning_bio.analysis.table import ResultRow, StoredJob
from lightning_bio.metrics import format_direction
from lightning_bio.plain_config import Overrides, get_class_name
from lightning_bio.tracking.results import SAME_AS_TAG
from lightning_bio.tracking.run_log import Outcome, is_test_metric

_MAX_LISTED_TRIALS = 10
_MAX_PLOTTED_TRIALS = 3
# An option with more distinct lists than this is summarized by numbers.
_MAX_CATEGORIES = 6
_MIN_TRIALS_FOR_IMPORTANCE = 10
_TREE_COUNT = 30

OptionColumn = Sequence[OptionValue | None]
"""An option's value in each scored trial: a number, a label, or None if the trial lacks it."""


class SearchAnalysis:
    """The trials of the search `job`, ranked by its own metric even if another is reported."""

    def __init__(self, job: StoredJob) -> None:
        self.job = job
        self._search = job.config["search"]
        self._selection_metric = self._search["metric"]
        sign = 1 if self._search["direction"] == "minimize" else -1
        self.ranked_rows = sorted(
            (row for row in job.scored_rows if self._selection_metric in row.metrics),
            key=lambda row: (
                row.run_id != job.parent.tags.get("winner"),
                sign * row.metrics[self._selection_metric],
                self._get_trial_number(row),
            ),
        )

    def iterate_sentences(self) -> Iterator[str]:
        """Yield the sentences of the report's conclusion."""
        job = self.job
        winner = self.ranked_rows[0]
        metric = format_direction(self._selection_metric, self._search["direction"])
        yield (
            f"The winner of {len(job.rows)} trials is trial {self._get_trial_number(winner)}, with"
            f" {metric} {format_number(winner.metrics[self._selection_metric])}."
            " That score is optimistic, since it was used for selection."
        )
        if count := sum(SAME_AS_TAG in job.get_tags(row) for row in job.rows):
            yield f"{count} trials repeated an earlier one's settings, and were not trained again."
        if count := sum(row.outcome is Outcome.PRUNED for row in job.rows):
            yield f"{count} trials were pruned (stopped early), and are omitted here."
        settings = (
            f"{format_option(option)}={format_option_value(winner.settings[option])}"
            for option in job.varied_options
            if option in winner.settings
        )
        yield f"The winner's settings are {', '.join(settings)}."
        test_metrics = [name for name in winner.metrics if name.startswith("test")]
        test_metrics = list(filter(is_test_metric, test_metrics))
        counterpart = self._selection_metric.removeprefix("mean/").replace("val/", "test/")
        if counterpart in test_metrics:
            test_metrics = [counterpart]
        if test_metrics:
            scores = (f"{name} {format_number(winner.metrics[name])}" for name in test_metrics)
            yield f"On the held-out test set it has {', '.join(scores)}."
        yield "To test whether the model beats a baseline, run `lightning-bio compare`"

    def iterate_sections(self) -> Iterator[PageSection]:
        """Yield the report's table and figures."""
        job = self.job
        columns = self._build_columns()
        generations: dict[int, list[ResultRow]] = {}
        for row in job.scored_rows:
            generations.setdefault(int(job.get_tags(row)["generation"]), []).append(row)
        generations = dict(sorted(generations.items()))

        caption = "A trial is one choice of settings. The winner comes first."
        yield PageSection(
            "comparison", "The best trials", caption, self._tabulate_best_trials(columns)
        )
        caption = "A generation's trials are chosen together, from the scores of the earlier ones."
        yield PageSection(
            "fitness", "Scores by generation", caption, self._plot_scores(generations)
        )
        plots = [self._plot_curves(metric) for metric in job.curve_metrics]
        yield PageSection("curves", "Learning curves", "The best trials are shown.", plots)
        if columns:
            caption = (
                "Each point is a trial. The other options vary too, so a trend need not be causal."
            )
            plots = [self._plot_option(option, column) for option, column in columns.items()]
            yield PageSection("settings", f"{job.metric} against each setting", caption, plots)
        if len(columns) > 1 and len(job.scored_rows) >= _MIN_TRIALS_FOR_IMPORTANCE:
            caption = "Estimated by a random forest, and valid only in the region that was sampled."
            importances = self._compute_importances(columns)
            figure = figures.plot_bars(importances, "fraction of the explained variance")
            yield PageSection("importance", "Hyperparameter importance", caption, figure)
        if "model.glia" in job.varied_options and list_glia_counts(self.ranked_rows[0].settings):
            caption = (
                "With equal thresholds, counts act only through their product with alpha. They"
                " drift even where they have no effect; generation 0 is the random initialization."
            )
            yield PageSection(
                "glia", "Distribution of the glia", caption, self._plot_glia(generations)
            )

    def _get_trial_number(self, row: ResultRow) -> int:
        return int(self.job.get_tags(row)["trial"])

    def _get_option_value(self, row: ResultRow, option: str) -> object:
        """Return the value of `option` in the trial `row`; for "model", its class name."""
        if option == "model":
            return get_class_name(self.job.results[row.run_id].config, option)
        return row.settings.get(option)

    def _build_columns(self) -> dict[str, OptionColumn]:
        """Return the options that vary among the scored trials, as numbers or labels."""
        columns: dict[str, OptionColumn] = {}
        for option in self.job.varied_options:
            values = [self._get_option_value(row, option) for row in self.job.scored_rows]
            present_values = [value for value in values if value is not None]
            is_list = all(isinstance(value, list) for value in present_values)
            if all(map(is_number, present_values)):
                columns[option] = [value if is_number(value) else None for value in values]
            elif is_list and len(set(map(json.dumps, present_values))) > _MAX_CATEGORIES:
                columns |= _summarize_lists(option, values)
            else:
                columns[option] = [
                    value if value is None or isinstance(value, str) else json.dumps(value)
                    for value in values
                ]
        return {name: column for name, column in columns.items() if len({*column} - {None}) > 1}

    def _tabulate_best_trials(self, columns: Mapping[str, OptionColumn]) -> pd.DataFrame:
        """Return the top trials' numbers and scores, with their options from `columns`."""
        rows = self.ranked_rows[:_MAX_LISTED_TRIALS]
        index_by_id = {row.run_id: index for index, row in enumerate(self.job.scored_rows)}
        table: dict[str, OptionColumn] = {"trial": list(map(self._get_trial_number, rows))}
        for metric in (self._selection_metric, self.job.metric):
            table[metric] = [row.metrics[metric] for row in rows]
        for option, column in columns.items():
            table[format_option(option)] = [column[index_by_id[row.run_id]] for row in rows]
        return pd.DataFrame(table)

    def _plot_scores(self, generations: Mapping[int, Sequence[ResultRow]]) -> Figure:
        """Plot the trials' scores in each of `generations`, with the best score so far."""
        metric = self.job.metric
        scores = {
            generation: [row.metrics[metric] for row in rows]
            for generation, rows in generations.items()
        }
        select_best = np.minimum if self.job.direction == "minimize" else np.maximum
        best_so_far = select_best.accumulate(list(map(select_best.reduce, scores.values())))
        return figures.plot_generations(scores, metric, best_so_far.tolist())

    def _plot_curves(self, metric: str) -> Figure:
        curves = {
            f"trial {self._get_trial_number(row)}": [self.job.read_curve(row, metric)]
            for row in self.ranked_rows[:_MAX_PLOTTED_TRIALS]
        }
        return figures.plot_curves(curves, metric)

    def _plot_option(self, option: str, column: OptionColumn) -> Figure:
        """Plot each trial's score against its value of `option`, which `column` holds."""
        space = self._search["space"]
        specs_by_option = {name.replace(".init_args.", "."): spec for name, spec in space.items()}
        spec = specs_by_option.get(option)
        is_log: bool | None = False
        if isinstance(spec, dict) and "low" in spec:
            is_log = bool(spec.get("log"))
        elif spec:  # a list of choices, whose spacing determines the scale
            is_log = None
        points = [
            (value, row.metrics[self.job.metric])
            for value, row in zip(column, self.job.scored_rows, strict=True)
            if value is not None
        ]
        return figures.plot_scatter(points, format_option(option), self.job.metric, is_log)

    def _plot_glia(self, generations: Mapping[int, Sequence[ResultRow]]) -> list[Figure]:
        """Plot the mean glia count in each of `generations`, and the winner's counts by neuron."""
        mean_counts = {
            generation: [
                float(np.hstack(counts).mean())
                for row in rows
                if (counts := list_glia_counts(row.settings))
            ]
            for generation, rows in generations.items()
        }
        plots = [figures.plot_generations(mean_counts, "mean glia per neuron")]
        winner_counts = list_glia_counts(self.ranked_rows[0].settings)
        if np.ptp(np.hstack(winner_counts)):
            plots.append(figures.plot_by_neuron(winner_counts, "the winner's neurons", "glia"))
        return plots

    def _compute_importances(self, columns: Mapping[str, OptionColumn]) -> dict[str, float]:
        """Return the fraction of the explained variance for each of `columns`, largest first."""
        from sklearn.ensemble import RandomForestRegressor  # slow to import

        ranks = pd.DataFrame(columns).rank(method="dense").fillna(0)
        forest = RandomForestRegressor(_TREE_COUNT, min_samples_leaf=3, random_state=0)
        forest.fit(ranks, [row.metrics[self.job.metric] for row in self.job.scored_rows])
        importances = zip(map(format_option, columns), forest.feature_importances_, strict=True)
        return dict(sorted(importances, key=lambda item: -item[1]))


def list_glia_counts(settings: Overrides) -> list[list[int]]:
    """Return the glia of each neuron by layer, from a trained model's flat `settings`.

    `model.glia` is one count, or a list with an entry for each layer or for each neuron. The result
    is empty if the model has no glia.
    """
    widths = [
        int(width)
        for option in ("model.channels", "model.hidden")
        for width in np.atleast_1d(settings.get(option, []))
    ]
    glia = settings.get("model.glia")
    if glia is None or not widths:
        return []
    if isinstance(glia, int):
        glia = [glia] * len(widths)
    if len(glia) != len(widths):
        return [glia[start:end] for start, end in pairwise([0, *accumulate(widths)])]
    return [
        counts if isinstance(counts, list) else [counts] * width
        for counts, width in zip(glia, widths, strict=True)
    ]


def _summarize_lists(option: str, values: Sequence[object]) -> dict[str, OptionColumn]:
    """Summarize the lists in `values` by numbers: glia counts by mean, widths by length and sum."""
    arrays = [np.hstack([[], *value]) if isinstance(value, list) else None for value in values]
    if option.endswith("glia"):
        means = [
            None if array is None or not len(array) else float(array.mean()) for array in arrays
        ]
        return {f"{option}, mean": means}
    return {
        f"{option}, layers": [None if array is None else len(array) for array in arrays],
        f"{option}, total": [None if array is None else round(array.sum()) for array in arrays],
    }
