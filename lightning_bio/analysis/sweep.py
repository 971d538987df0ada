"""The content of a sweep's report: verdicts, scores, curves, and a config for `compare`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import pandas as pd
from matplotlib.figure import Figure

from lightning_bio.analysis import figures
from lightning_bio.analysis.designs import (
    Contrast,
    SweepSetting,
    build_pair,
    find_baseline,
    group_along_option,
    group_by_data,
    list_contrasts,
    list_options,
    list_settings,
)
from lightning_bio.analysis.formatting import (
    choose_decimals,
    format_interval,
    format_mean_and_deviation,
    format_number,
    format_option,
    format_p_value,
)
from lightning_bio.analysis.page import PageSection
from lightning_bio.analysis.statistics import (
    BASELINE_RESULT,
    VERDICT_RULE,
    PairResult,
    compare_pairs,
)
from lightning_bio.analysis.table import StoredJob
from lightning_bio.metrics import format_direction
from lightning_bio.plain_config import Config, get_class_name
from lightning_bio.provenance import hash_data_source

INHERITED_LEARNING_RATE = 1e-3
"""The `lr` of a model that wraps a user's network and sets none."""

_MAX_SENTENCES = 3
_MAX_PLOTTED_CONTRASTS = 24
_MAX_PLOTTED_DATA_SETS = 4
_MAX_PLOTTED_RUNS = 5
_VERDICT_CAPTION = (
    "Each row changes one option, and keeps the others fixed. The difference is the score after"
    " the change minus that before, on the same splits. Its 95% interval is not corrected for"
    " multiple comparisons, but p is (by Holm's method), so an interval can exclude 0 while p is"
    " above 0.05."
)


class SweepAnalysis:
    """The settings of the sweep `job`, and the verdict on each contrast between them.

    `baseline_name` selects the setting whose values the others are compared with.
    """

    def __init__(self, job: StoredJob, baseline_name: str | None = None) -> None:
        self.job = job
        self.settings = list_settings(job)
        baseline = None if baseline_name is None else find_baseline(self.settings, baseline_name)
        contrasts = list_contrasts(self.settings, baseline)
        results = compare_pairs([build_pair(job, contrast) for contrast in contrasts])
        self.comparisons = list(zip(contrasts, results, strict=True))
        self._decimals = choose_decimals(setting.mean for setting in self.settings)

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each contrast, after one for each setting that is only a reference."""
        compared = {contrast.setting for contrast, _ in self.comparisons}
        rows = [
            _build_verdict_row(Contrast(setting, setting, []), BASELINE_RESULT)
            for setting in self.settings
            if setting not in compared
        ]
        rows += [_build_verdict_row(contrast, result) for contrast, result in self.comparisons]
        return pd.DataFrame(rows)

    @property
    def supports_follow_up(self) -> bool:
        """Whether `compare` can split the sweep's data into folds."""
        return all("data.val_size" in setting.rows[0].settings for setting in self.settings)

    def iterate_sentences(self, follow_up_path: str) -> Iterator[str]:
        """Yield the conclusion. `follow_up_path` is where the config for `compare` will be."""
        results = [result for _, result in self.comparisons]
        if len(self.settings) == 1:
            yield "No verdict: the sweep has only one setting."
        elif not results:
            yield "No verdict: no two settings were scored on the same data."
        elif not all(result.flaws for result in results):
            counts = Counter(result.verdict for result in results).most_common()
            summary = ", ".join(f"{count} {verdict}" for verdict, count in counts)
            metric = format_direction(self.job.metric, self.job.direction)
            yield f"Verdicts on {metric}, changing one option at a time: {summary}."
        significant = [
            (contrast, result)
            for contrast, result in self.comparisons
            if result.verdict in ("better", "worse")
        ]
        for contrast, result in significant[:_MAX_SENTENCES]:
            size = format_number(abs(result.difference), self._decimals)
            text = f"{contrast.format_change()} is {result.verdict} by {size}"
            fixed_options = contrast.format_fixed_options()
            yield f"{text}, with {fixed_options}." if fixed_options else f"{text}."
        requirements = Counter(result.requirement for result in results if result.flaws)
        for requirement, count in requirements.most_common(_MAX_SENTENCES):
            scope = (
                f" for {count} of the {len(results)} comparisons" if count < len(results) else ""
            )
            yield f"No verdict{scope}: that would need {requirement}."
        if self.supports_follow_up:
            yield (
                "To tune each model, train it fully and score it on held-out test folds, run"
                f" `lightning-bio compare --config {follow_up_path}`"
            )
        else:
            yield "To tune each model with lightning-bio compare, load the data as Table or Arrays."

    def iterate_sections(self) -> Iterator[PageSection]:
        """Yield the report's tables and figures."""
        metric = self.job.metric
        if self.comparisons:
            yield self._build_verdict_section()
        plotted = [
            (contrast, result)
            for contrast, result in self.comparisons
            if not math.isnan(result.low)
        ]
        if 0 < len(plotted) <= _MAX_PLOTTED_CONTRASTS:
            names = [_format_contrast(contrast) for contrast, _ in plotted]
            results = [result for _, result in plotted]
            figure = figures.plot_differences(results, names, f"change in {metric}")
            yield PageSection("differences", "Differences", VERDICT_RULE, figure)
        yield self._build_score_section()
        groups = group_by_data([setting for setting in self.settings if setting.scored_rows])
        panels = [
            (group, _format_shared_options(group, self.settings) if len(groups) > 1 else "")
            for group in groups[:_MAX_PLOTTED_DATA_SETS]
        ]
        if plots := [plot for panel in panels for plot in self._plot_options(*panel)]:
            caption = "The mean and standard deviation. Along a line, all other options are equal."
            yield PageSection("settings", f"{metric} against each option", caption, plots)
        plots = [plot for panel in panels for plot in self._plot_curves(*panel)]
        caption = (
            "Each line is a run. If there are many settings, the first and the best are shown."
        )
        yield PageSection("curves", "Learning curves", caption, plots)

    def build_follow_up_config(self) -> Config:
        """Return a config for `compare`: each model at its best rate, and each data set once."""
        sign = 1 if self.job.direction == "minimize" else -1
        best_first = sorted(
            self.settings,
            key=lambda setting: sign * setting.mean if setting.scored_rows else math.inf,
        )
        best_by_model: dict[str, SweepSetting] = {}
        data_by_source: dict[str, Config] = {}
        for setting in best_first:
            config = self._get_config(setting)
            best_by_model.setdefault(self._format_model_name(setting), setting)
            data = _replace_options(config["data"], folds=None, fold=0)
            data_by_source.setdefault(hash_data_source(config), data)
        names = dict.fromkeys(map(self._format_model_name, self.settings))
        models = {name: self._build_model_spec(best_by_model[name]) for name in names}
        if len(models) == 1:  # it needs a baseline
            models = {"default MLP": {"class_path": "MLP"}} | models
        best_config = self._get_config(best_first[0])
        sections = {
            name: best_config[name] for name in ("optimizer", "start_from") if name in best_config
        }
        return sections | {"compare": {"models": models, "data": list(data_by_source.values())}}

    def _get_config(self, setting: SweepSetting) -> Config:
        return self.job.results[setting.rows[0].run_id].config

    def _format_model_name(self, setting: SweepSetting) -> str:
        """Return the name of the model of `setting`, which ignores the learning rate."""
        options = [
            name for name in setting.values if name.startswith("model") and name != "model.lr"
        ]
        name = setting.format_options(options).removeprefix("model=")
        return name or get_class_name(self._get_config(setting), "model")

    def _build_model_spec(self, setting: SweepSetting) -> Config:
        """Return the model of `setting`. If its `lr` is only inherited, `compare` chooses it."""
        spec = _replace_options(self._get_config(setting)["model"], lr_decay=1.0)
        options = spec["init_args"]
        is_inherited = "network" in options and options.get("lr") == INHERITED_LEARNING_RATE
        if is_inherited and "model.lr" not in self.job.varied_options:
            del options["lr"]
        return spec

    def _build_verdict_section(self) -> PageSection:
        """Return the page section that tabulates `comparisons`, without empty columns."""
        decimals = self._decimals
        margins = [_format_margin(result.margin, decimals) for _, result in self.comparisons]
        distinct_margins = set(margins) - {""}
        if not distinct_margins:
            margin_note = "This metric has no margin of equivalence."
        elif len(distinct_margins) == 1:
            margin_note = f"The margin of equivalence is {min(distinct_margins)}."
        else:
            margin_note = "The margin of equivalence is 2% of the score before the change."
        rows = [
            {
                "change": contrast.format_change(),
                "verdict": result.verdict,
                "with": contrast.format_fixed_options(),
                "difference": format_number(result.difference, decimals, "+"),
                "interval": format_interval(result.low, result.high, decimals),
                "p": format_p_value(result.p),
                "margin": margin if len(distinct_margins) > 1 else "",
                "would need": "" if result.flaws else result.requirement,
            }
            for (contrast, result), margin in zip(self.comparisons, margins, strict=True)
        ]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        table = pd.DataFrame(rows, columns=columns)
        return PageSection("verdicts", "Verdicts", f"{_VERDICT_CAPTION} {margin_note}", table)

    def _build_score_section(self) -> PageSection:
        """Return the page section with each setting's mean score and run count."""
        rows = []
        for setting in self.settings:
            run_count = str(len(setting.scored_rows))
            if not setting.is_complete:
                run_count += f" of {len(setting.rows)}"
            score = format_mean_and_deviation(*setting.statistics, self._decimals)
            rows.append({"setting": setting.name, self.job.metric: score, "runs": run_count})
        metric = format_direction(self.job.metric, self.job.direction)
        caption = f"{metric}: the mean ± standard deviation over the runs that finished."
        return PageSection("scores", "Scores", caption, pd.DataFrame(rows))

    def _select_plotted_items[Item](
        self, items: Sequence[Item], scores: Sequence[float]
    ) -> list[Item]:
        """Return the first of `items`, and as many with the best `scores` as there are colours."""
        is_descending = self.job.direction == "maximize"
        ranking = sorted(range(1, len(items)), key=scores.__getitem__, reverse=is_descending)
        return [items[index] for index in sorted([0, *ranking[: figures.MAX_LINES - 1]])]

    def _plot_options(self, settings: Sequence[SweepSetting], title: str) -> Iterator[Figure]:
        """Yield a figure of the score against each option that varies among `settings`."""
        for option in list_options(settings):
            lines = [
                part
                for line in group_along_option(option, settings)
                for part in _split_repeated_values(line, option)
            ]
            if not lines:
                continue
            means = [math.fsum(setting.mean for setting in line) / len(line) for line in lines]
            points = {
                _format_shared_options(line, settings, option): [
                    (setting.values[option], *setting.statistics) for setting in line
                ]
                for line in self._select_plotted_items(lines, means)
            }
            yield figures.plot_means(points, format_option(option), self.job.metric, title)

    def _plot_curves(self, settings: Sequence[SweepSetting], title: str) -> Iterator[Figure]:
        """Yield a figure of the learning curves of `settings` for each curve metric."""
        plotted = self._select_plotted_items(settings, [setting.mean for setting in settings])
        for metric in self.job.curve_metrics:
            curves = {
                setting.name: [
                    self.job.read_curve(row, metric)
                    for row in setting.scored_rows[:_MAX_PLOTTED_RUNS]
                ]
                for setting in plotted
            }
            yield figures.plot_curves(curves, metric, title)


def _build_verdict_row(contrast: Contrast, result: PairResult) -> dict[str, object]:
    """Return the statistics of the setting of `contrast`, with its test `result`."""
    setting = contrast.setting
    mean, deviation = setting.statistics
    return {
        "setting": setting.name,
        "verdict": result.verdict,
        "against": "" if contrast.reference is setting else contrast.reference.name,
        "change": contrast.format_change(),
        "held": contrast.format_fixed_options(),
        "runs": len(setting.scored_rows),
        "unfinished": len(setting.rows) - len(setting.scored_rows),
        "mean": mean,
        "deviation": deviation,
        "difference": result.difference,
        "low": result.low,
        "high": result.high,
        "effect": result.effect,
        "p": result.p,
        "margin": result.margin,
        "needs": result.requirement,
    }


def _format_margin(margin: float, decimals: int) -> str:
    return f"±{format_number(margin, decimals)}" if margin > 0 else ""


def _format_contrast(contrast: Contrast) -> str:
    change = contrast.format_change()
    fixed_options = contrast.format_fixed_options()
    return f"{change} ({fixed_options})" if fixed_options else change


def _format_shared_options(
    group: Sequence[SweepSetting], settings: Sequence[SweepSetting], excluded_option: str = ""
) -> str:
    """Label `group` by the options that are constant in it, but not in all `settings`."""
    options = [
        option
        for option, value in group[0].values.items()
        if option != excluded_option
        and all(setting.values.get(option) == value for setting in group)
        and any(setting.values.get(option) != value for setting in settings)
    ]
    return group[0].format_options(options)


def _split_repeated_values(line: list[SweepSetting], option: str) -> list[list[SweepSetting]]:
    """Split `line` so that no value of `option` occurs twice in a part.

    A class occurs several times if options that only it has are varied too.
    """
    if len({setting.values[option] for setting in line}) == len(line):
        return [line]
    parts: dict[str, list[SweepSetting]] = {}
    for setting in line:
        label = setting.format_options([name for name in setting.values if name != option])
        parts.setdefault(label, []).append(setting)
    return list(parts.values())


def _replace_options(spec: Config, **options: object) -> Config:
    """Return a copy of `spec` in which those `options` that its class has are replaced."""
    init_args = spec.get("init_args", {})
    replacements = {name: value for name, value in options.items() if name in init_args}
    return {**spec, "init_args": init_args | replacements}
