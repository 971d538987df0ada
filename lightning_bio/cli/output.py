"""Results as short tables, or as JSON. This module imports no torch."""

import json
import math
import re
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from tabulate import tabulate

from lightning_bio.metrics import format_direction
from lightning_bio.provenance import shorten_path
from lightning_bio.tracking.results import (
    CLASS_WEIGHTS_TAG,
    IMPROVING_TAG,
    POSITIVE_CLASS_TAG,
    SELECTED_ON_TAG,
    RunResult,
)
from lightning_bio.tracking.run_log import CONFIG_FILE, LAST_CHECKPOINT, Outcome

if TYPE_CHECKING:
    from lightning_bio.analysis.reports import JobReport
    from lightning_bio.search.settings import Search

_MAX_ROWS = 50
_STAGES = ("train", "val", "test")
# The titles of the predictors that need no model, by the prefix of their metrics.
_TRIVIAL_PREDICTOR_TITLES = {"constant": "constant guess", "last_value": "last value"}


def format_json(results: Sequence[RunResult], verdicts: pd.DataFrame | None = None) -> str:
    """Serialize `results`. JSON has no NaN, so a value that is not finite is null."""
    runs = [
        {
            "run_id": result.run_id,
            "params": result.params,
            "metrics": {
                name: value if math.isfinite(value) else None
                for name, value in result.metrics.items()
            },
        }
        for result in results
    ]
    document: dict[str, object] = {"runs": runs}
    if verdicts is not None:
        document["verdicts"] = json.loads(verdicts.to_json(orient="records", double_precision=15))
    elif note := _format_improving_note(results):
        document["notes"] = [note]
    return json.dumps(document)


def list_notes(results: Sequence[RunResult]) -> list[str]:
    """Return what a reader must know to interpret the scores of `results`."""
    first = results[0]
    notes = []
    metric = first.tags.get(SELECTED_ON_TAG)
    if metric and "best/epoch" in first.metrics:
        epoch = f"epoch {first.metrics['best/epoch']:.0f}" if len(results) == 1 else "the epoch"
        notes.append(f"Scores are those of {epoch} with the best {metric}.")
        if metric.startswith("val"):
            notes[-1] += " So val/ is slightly optimistic, but test/ is not."
    positive_classes = {result.tags.get(POSITIVE_CLASS_TAG) or None for result in results} - {None}
    if len(positive_classes) == 1:
        notes.append(f"The positive class is {positive_classes.pop()}; --data.positive chooses it.")
    if class_weights := first.tags.get(CLASS_WEIGHTS_TAG):
        notes.append(
            f"The loss weighs some classes more ({textwrap.shorten(class_weights, 120)}), which"
            " moves the decision but not the probabilities; --data.class_weights sets that."
        )
    if note := _format_improving_note(results):
        notes.append(note)
    return notes


def format_conclusion(sentences: Sequence[str], page: Path | None, run_id: str) -> str:
    """Wrap `sentences`, and name the report. A final command gets its own line, to be copied."""
    lines = []
    for sentence in sentences:
        text, *commands = re.split(r" `([^`]*)`$", sentence)[:2]
        lines.append(textwrap.fill(text, 100))
        lines += [f"    {command}" for command in commands]
    location = shorten_path(page) if page else f"in the run {run_id}"
    return "\n".join([*lines, f"The report is {location}"])


def format_run(result: RunResult) -> str:
    """Return the scores and files of `result`, after any generated text or extracted rules."""
    paths = (result.directory / name for name in ("samples.txt", "rules.txt"))
    texts = [path.read_text(encoding="utf-8").strip() for path in paths if path.exists()]
    return "\n\n".join([*texts, _format_scores(result, result.title), _format_files(result)])


def format_simulation(result: RunResult) -> str:
    rows = [[name, f"{value:.4g}"] for name, value in result.metrics.items()]
    return f"{format_table(rows, ['', result.title])}\n\n{_format_files(result)}"


def format_sweep(results: Sequence[RunResult]) -> str:
    """Tabulate `results` by setting, with the mean and standard deviation over seeds and folds."""
    names = _list_main_metrics(results)
    results_by_setting: dict[str, list[RunResult]] = {}
    for result in results:
        results_by_setting.setdefault(result.setting, []).append(result)
    rows = []
    trivial_rows = []
    for setting, group in list(results_by_setting.items())[:_MAX_ROWS]:
        finished = [result for result in group if result.outcome is Outcome.FINISHED]
        count = str(len(group)) if finished == group else f"{len(finished)} of {len(group)}"
        cells = [
            _format_mean_and_std(_list_finite_values(finished, name), len(finished))
            for name in names
        ]
        rows.append([setting, count, *cells])
        trivial_rows.append(_list_trivial_rows(finished, names))
    if len({repr(block) for block in trivial_rows if block}) > 1:  # the settings' samples differ
        blocks = zip(rows, trivial_rows, strict=True)
        rows = [line for row, block in blocks for line in (row, *block)]
    else:
        rows += max(trivial_rows)
    text = format_table(rows, ["setting", "runs", *names])
    if len(results_by_setting) > _MAX_ROWS:
        text += f"\n… and {len(results_by_setting) - _MAX_ROWS} more"
    return f"{text}\n\nSee all {len(results)} runs with: lightning-bio ui"


def format_search(study_name: str, search: "Search", results: Sequence[RunResult]) -> str:
    """Return the settings and scores of the winner, which is the first of `results`."""
    assert search.direction
    winner = results[0]
    params = winner.params
    settings = [
        [name, _format_setting(params.get(name.replace("init_args.", "")))] for name in search.space
    ]
    metric = format_direction(search.objective_metric, search.direction)
    trial_count = len({result.tags["trial"] for result in results})
    parts = [
        f"Study {study_name}: {trial_count} trials, selected on {metric}",
        format_table(settings, ["winner", winner.title]),
        _format_scores(winner, "", search.objective_metric),
        _format_files(winner),
    ]
    return "\n\n".join(parts)


def format_comparison(report: "JobReport") -> str:
    """Return the first two tables of `report`, or all of them if it has curves."""
    has_curves = report.verdicts is not None and "level" in report.verdicts
    tables = report.tables if has_curves else report.tables[:2]
    return "\n\n".join(
        f"{title}\n{format_table(rows, header)}"
        for title, (header, *rows) in zip(report.table_titles, tables, strict=False)
    )


def format_table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def _format_improving_note(results: Sequence[RunResult]) -> str | None:
    count = sum(bool(result.tags.get(IMPROVING_TAG)) for result in results)
    if not count:
        return None
    subject = "The run" if len(results) == 1 else f"{count} of the {len(results)} runs"
    return f"{subject} ended while still improving; more epochs or a higher learning rate may help."


def _format_files(result: RunResult) -> str:
    """Return a table of the run id and the local files of `result`."""
    directory = result.directory
    files = []
    if result.is_local:  # or the paths would be those of temporary copies
        files = [("checkpoint", directory / LAST_CHECKPOINT), ("config", directory / CONFIG_FILE)]
        figure_paths = [*directory.glob("*.png"), *sorted(directory.glob("*/*.svg"))]
        files += [("figure", path) for path in figure_paths]
    rows = [[kind, shorten_path(path)] for kind, path in files if path.exists()]
    return tabulate([["run", result.run_id], *rows], tablefmt="plain", disable_numparse=True)


def _format_scores(result: RunResult, title: str, *extra_names: str) -> str:
    """Tabulate `result`, with a row for each metric and a column for each trivial predictor."""
    trivial_titles = _select_trivial_titles([result])
    prefixes = ["", *(f"{prefix}/" for prefix in trivial_titles)]
    rows = []
    for name in dict.fromkeys([*_list_metrics([result]), *extra_names]):
        values = (result.metrics.get(prefix + name) for prefix in prefixes)
        rows.append([name, *("" if value is None else _format_number(value) for value in values)])
    return format_table(rows, [title, "score", *trivial_titles.values()])


def _list_metrics(results: Iterable[RunResult]) -> list[str]:
    """Return the names of the metrics of `results` to show, ordered by stage."""
    logged = {name for result in results for name in result.metrics} - {"epoch"}
    logged = {name for name in logged if name.partition("/")[0] not in _TRIVIAL_PREDICTOR_TITLES}
    names = {name for name in logged if name.startswith(_STAGES)}
    if not any(name.startswith(("train", "val")) for name in names):  # a user's own names
        names = logged
    return sorted(names, key=lambda name: (_get_stage_index(name), name))


def _get_stage_index(name: str) -> int:
    return next((index for index, stage in enumerate(_STAGES) if name.startswith(stage)), -1)


def _list_main_metrics(results: Sequence[RunResult]) -> list[str]:
    """Return the metrics of `results` that fit in a table of settings. The runs store all."""
    names = _list_metrics(results)
    if not any(name.startswith("constant/") for name in results[0].metrics):
        return names
    omitted = ["f1", "mae", "specificity", r"(rmse|mae|r2)_\d+"]
    if not any(result.tags.get(CLASS_WEIGHTS_TAG) for result in results):
        omitted += ["balanced_accuracy", "sensitivity"]
    return [name for name in names if not re.fullmatch(rf"\w+/({'|'.join(omitted)})", name)]


def _select_trivial_titles(results: Sequence[RunResult]) -> dict[str, str]:
    prefixes = {name.partition("/")[0] for result in results for name in result.metrics}
    return {
        prefix: title for prefix, title in _TRIVIAL_PREDICTOR_TITLES.items() if prefix in prefixes
    }


def _list_trivial_rows(results: Sequence[RunResult], names: Sequence[str]) -> list[list[str]]:
    rows = []
    for prefix, title in _select_trivial_titles(results).items():
        columns = (_list_finite_values(results, f"{prefix}/{name}") for name in names)
        cells = [_format_number(statistics.fmean(values)) if values else "" for values in columns]
        rows.append([title, "", *cells])
    return rows


def _list_finite_values(results: Sequence[RunResult], metric: str) -> list[float]:
    return list(filter(math.isfinite, (result.metrics.get(metric, math.nan) for result in results)))


def _format_number(value: float, reference: float | None = None) -> str:
    """Use an exponent if `reference`, or else `value`, is tiny, as an RMSE may be."""
    magnitude = abs(value if reference is None else reference)
    return f"{value:.2e}" if 1e-9 < magnitude < 0.001 else f"{value:.4f}"


def _format_mean_and_std(values: Sequence[float], run_count: int) -> str:
    """Format `values` as "mean ± standard deviation", with their count if below `run_count`."""
    if not values:
        return "-"
    mean = statistics.fmean(values)
    text = _format_number(mean)
    if len(values) > 1:
        text += f" ± {_format_number(statistics.stdev(values), mean)}"
    if len(values) < run_count:
        text += f" (of {len(values)})"
    return text


def _format_setting(value: object) -> str:
    if isinstance(value, list) and value and all(isinstance(layer, list) for layer in value):
        counts = [count for layer in value for count in layer]
        if all(isinstance(count, int) for count in counts):
            return f"{min(counts)} to {max(counts)} by neuron, mean {statistics.fmean(counts):.1f}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
