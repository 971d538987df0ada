"""The commands that only read the store, `runs` and `report`. They import no torch or Lightning."""

import argparse
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import get_args

import pandas as pd
from tabulate import tabulate

from lightning_bio.analysis.formatting import choose_decimals, format_number
from lightning_bio.analysis.listing import list_runs
from lightning_bio.cli.output import format_conclusion, format_json
from lightning_bio.metrics import Direction

_DEFAULT_ROW_COUNT = 30
_MAX_REPORT_ROWS = 50
_MAX_SETTING_COLUMNS = 6
_MAX_CELL_LENGTH = 40
_MAIN_METRIC_PATTERN = re.compile(r"(mean/)?(val|test)/(accuracy|rmse)|val/loss")


def run_listing(description: str, args: list[str]) -> int:
    """Run `lightning-bio runs` with the arguments `args`, and return its exit status."""
    parser = argparse.ArgumentParser("lightning-bio runs", description=description)
    add_argument = parser.add_argument
    add_argument("job", nargs="?", help="a job's name or run id, to list its networks")
    add_argument(
        "--where",
        action="append",
        default=[],
        help="a condition, such as model=DENN or 'val/accuracy>0.9'",
    )
    add_argument("--networks", action="store_true", help="list the networks of all jobs")
    add_argument("--sort", help="the column to sort by; for a metric, the best value comes first")
    add_argument(
        "--limit",
        type=int,
        help=f"the maximum number of rows; {_DEFAULT_ROW_COUNT} are shown by default",
    )
    add_argument("--json", action="store_true", help="print every row and column, as JSON")
    options = parser.parse_args(args)
    table = list_runs(options.job, options.where, options.networks, options.sort, options.limit)
    if options.json:
        rows = table.reset_index().to_json(orient="records", date_format="iso", double_precision=15)
        print(json.dumps({"runs": json.loads(rows)}))
    elif len(table):
        columns = [options.sort, *(re.split(r"\s*[<>=!~]", text)[0] for text in options.where)]
        print(_format_listing(table, options.limit or _DEFAULT_ROW_COUNT, columns))
    else:
        print("No runs.")
    return 0


def run_report(description: str, args: list[str]) -> int:
    """Run `lightning-bio report` with the arguments `args`, and return its exit status."""
    from lightning_bio.analysis.reports import build_report  # `runs` needs no Matplotlib or SciPy

    parser = argparse.ArgumentParser("lightning-bio report", description=description)
    add_argument = parser.add_argument
    add_argument("job", nargs="?", help="the job's name or run id; default: the job that ran last")
    add_argument("--metric", help="the metric to report; default: the one that a search selects on")
    add_argument("--direction", choices=get_args(Direction), help="required for a custom metric")
    add_argument(
        "--baseline", help="the sweep's setting to compare with, such as glia=0; default: the first"
    )
    add_argument("--output", type=Path, help="a directory for a copy of the files")
    add_argument("--json", action="store_true", help="print only the results, as JSON")
    options = parser.parse_args(args)
    report = build_report(
        options.job, options.metric, options.direction, options.baseline, options.output
    )
    if options.json:
        print(format_json(report.results, report.verdicts))
    else:
        header, *rows = report.tables[0]
        print(tabulate(rows[:_MAX_REPORT_ROWS], header, disable_numparse=True), end="\n\n")
        print(format_conclusion(report.sentences, report.page, report.run_id))
    return 0


def _format_listing(table: pd.DataFrame, row_count: int, required_columns: Collection[str]) -> str:
    """Format the first `row_count` rows of `table`, with its main and `required_columns`."""
    settings = table.attrs["settings"]
    scores = table.attrs["scores"]
    descriptions = [
        name for name in table if name not in (*settings, *scores) and table[name].nunique() > 1
    ]
    main_scores = list(filter(_MAIN_METRIC_PATTERN.fullmatch, scores)) or scores[:3]
    selected = {"name", *descriptions, *settings[:_MAX_SETTING_COLUMNS], *main_scores}
    selected.update(required_columns)
    columns = {"run": list(table.index[:row_count])}
    for name, values in table.iloc[:row_count].items():
        if name not in selected:
            continue
        if name in scores:
            decimals = choose_decimals(table[name])
            columns[name] = [format_number(value, decimals) for value in values]
        else:
            columns[name] = list(map(_format_cell, values))
    text = tabulate(columns, "keys", disable_numparse=True)
    omitted_counts = {
        "rows": len(table) - row_count,
        "settings that differ": len(set(settings) - selected),
    }
    if omitted := [f"{count} more {noun}" for noun, count in omitted_counts.items() if count > 0]:
        text += f"\n… {' and '.join(omitted)}; --json prints all"
    return text


def _format_cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 1]}…"
