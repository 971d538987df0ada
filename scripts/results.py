"""Copy the tables of a reproduction to docs/results, and evaluate the papers' claims on them.

    lightning-bio reproduce denn --scale long --part "width 256"
    python scripts/results.py reproduction

It rewrites the derived tables, including the marked ones in the README and the results page.
"""

import argparse
import re
import shutil
from collections import Counter
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from lightning_bio.analysis.figures import save_figure, use_style
from lightning_bio.reproduce.protocol import ExperimentPart, Scale, evaluate_claim
from lightning_bio.reproduce.reproduction import (
    PAPERS,
    plot_panels,
    tabulate_checks,
    tabulate_claims,
    tabulate_settings,
)
from lightning_bio.reproduce.runner import PARTS_DIRECTORY

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = ROOT / "docs" / "results"


def load_published_parts(paper: str) -> dict[str, ExperimentPart]:
    """Return the parts of `paper` at the scale `long` if all of them exist, and else at `hour`."""
    scales: tuple[Scale, ...] = ("long", "hour")
    for scale in scales:
        experiments = PAPERS[paper].iterate_experiments(scale)
        parts = {item.name: ExperimentPart(item, item.data_name) for item in experiments}
        for part in parts.values():
            part.load_table(RESULTS_DIRECTORY / paper / PARTS_DIRECTORY)
        if not any(part.table.empty for part in parts.values()):
            break
    return parts


def build_texts() -> dict[Path, str]:
    """Return the expected text of each file that is derived from the parts' tables."""
    files = {}
    blocks = {}
    tally = []
    for name, paper in PAPERS.items():
        parts = load_published_parts(name)
        results = list(map(evaluate_claim, paper.iterate_claims(parts)))
        claims = tabulate_claims(results)
        tables = {
            "claims": claims,
            "checks": tabulate_checks(results),
            "settings": tabulate_settings(parts.values()),
        }
        for kind, table in tables.items():
            files[RESULTS_DIRECTORY / name / f"{kind}.csv"] = table.to_csv(
                index=False, float_format="%.4g"
            )
        blocks[name] = _format_markdown(claims[["claim", "section", "verdict", "checks"]])
        counts = Counter(claims["verdict"]).items()
        tally.append([paper.title, ", ".join(f"{verdict}: {count}" for verdict, count in counts)])
    blocks["tally"] = _format_markdown(pd.DataFrame(tally, columns=["paper", "its claims"]))
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        files[page] = re.sub(
            r"(?s)<!-- ([\w-]+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->",
            page.read_text(encoding="utf-8"),
        )
    return files


def _format_markdown(table: pd.DataFrame) -> str:
    headers = [name.capitalize() for name in table]
    return tabulate(table.to_numpy(), headers, "github", disable_numparse=True)


def _copy_parts(reproduction_directory: Path, paper: str) -> None:
    for scale in ("hour", "long"):
        for path in (reproduction_directory / f"{paper}-{scale}" / PARTS_DIRECTORY).glob("*.csv"):
            shutil.copy(path, RESULTS_DIRECTORY / paper / PARTS_DIRECTORY)


def main(reproduction_directory: Path | None) -> None:
    for name, paper in PAPERS.items():
        (RESULTS_DIRECTORY / name / PARTS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        if reproduction_directory:
            _copy_parts(reproduction_directory, name)
        with use_style():
            if figure := plot_panels(paper.iterate_panels(load_published_parts(name))):
                (RESULTS_DIRECTORY / name / "figures.png").write_bytes(save_figure(figure, "png"))
    for path, text in build_texts().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("reproduction", type=Path, nargs="?", help="the --output of reproduce")
    main(parser.parse_args().reproduction)
