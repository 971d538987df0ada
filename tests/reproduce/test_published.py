"""The README and the results page agree with the published tables in docs/results."""

import re
import runpy

import numpy as np
import pandas as pd
import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_generated_files_are_up_to_date():
    expected_texts = runpy.run_path(ROOT / "scripts/results.py")["build_texts"]()
    assert "<!-- tally -->" in expected_texts[ROOT / "README.md"]
    for path, expected_text in expected_texts.items():
        assert path.read_text() == expected_text, f"{path.name} is stale; run scripts/results.py"


def test_quoted_intervals_occur_in_published_checks():
    checks = pd.concat(map(pd.read_csv, ROOT.glob("docs/results/*/checks.csv")))
    published_intervals = checks[["difference", "low", "high"]].to_numpy()
    page = (ROOT / "docs/results.md").read_text().partition("## Related models")[0]
    number = r"([+−]?\d+\.\d+)"
    quoted_intervals = re.findall(rf"{number}\s+\({number}\s+to\s+{number}\)", page)
    assert len(quoted_intervals) > 5
    for interval in quoted_intervals:
        decimals = len(interval[0].partition(".")[2])
        values = [float(text.replace("−", "-")) for text in interval]
        is_close = np.abs(published_intervals - values) <= 0.55 * 10.0**-decimals
        assert is_close.all(axis=1).any(), interval


def test_quoted_win_counts_equal_published_table():
    table = pd.read_csv(ROOT / "docs/results/tables.csv").query("model != 'MLP'")
    improvements = table["difference"] * np.where(table["metric"] == "rmse", -1, 1)
    page = (ROOT / "docs/results.md").read_text()
    for model, values in improvements.groupby(table["model"]):
        counts = f"{(values > 0).sum()} | {(values == 0).sum()} | {(values < 0).sum()}"
        assert f"| {model} | {counts} |" in page
