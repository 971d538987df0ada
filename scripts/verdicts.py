"""Measure the false-positive rate and the power of the verdicts, on synthetic tables.

A coin-flip table has 60 to 300 rows, 2 to 12 features, and labels that are independent of them.
A planted table has 1,000 rows with noisy labels. A flag reverses the rule in some of them, which an
MLP can learn and a linear model cannot, and which is worth 5 points of accuracy.
"""

import argparse
import contextlib
import io
import json
import logging
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from lightning_bio.cli.main import run_cli

_LABEL_NOISE = 0.15
_EFFECT = 0.05
_DATA = ["--data=Table", "--data.path=table.csv", "--data.target=y"]
_LINEAR_AND_MLP = "--compare.models=[sklearn.linear_model.LogisticRegression, MLP]"


def build_coin_flip_table(rng: np.random.Generator) -> pd.DataFrame:
    x = rng.normal(size=(rng.integers(60, 301), rng.integers(2, 13)))
    return pd.DataFrame(x).add_prefix("x").assign(y=rng.integers(2, size=len(x)))


def build_planted_table(rng: np.random.Generator) -> pd.DataFrame:
    side = rng.random(1000) < 0.5
    flag = rng.random(1000) < _EFFECT / (1 - 2 * _LABEL_NOISE)
    table = pd.DataFrame({"side": side + rng.normal(0, 0.1, 1000), "flag": flag.astype(int)})
    return table.assign(
        other=rng.normal(size=1000), y=side ^ flag ^ (rng.random(1000) < _LABEL_NOISE)
    )


def run_compare(*options: str) -> pd.DataFrame:
    return pd.DataFrame(
        json.loads(_capture_output("compare", *_DATA, *options, "--json"))["verdicts"]
    )


def run_sweep(grid: dict[str, object], seed_count: int) -> pd.DataFrame:
    options = ["--model=GliaMLP", f"--sweep.grid={json.dumps(grid)}", f"--sweep.seeds={seed_count}"]
    _capture_output("sweep", *_DATA, *options)
    return pd.DataFrame(json.loads(_capture_output("report", "--json"))["verdicts"])


def _capture_output(*command: str) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        if run_cli(command):
            raise RuntimeError(stderr.getvalue())
    return stdout.getvalue()


def _iterate_tables(
    build_table: Callable[[np.random.Generator], pd.DataFrame], seeds: range
) -> Iterator[int]:
    """Yield each of `seeds` from a new working directory that holds its table.csv."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            rng = np.random.default_rng([build_table is build_planted_table, seed])
            build_table(rng).to_csv("table.csv", index=False)
            yield seed


def main(command: str, coin_flip_seeds: range, planted_seeds: range) -> None:
    is_sweep = command == "sweep"
    effects = []
    detected_count = 0
    false_count = 0
    for count, _ in enumerate(_iterate_tables(build_planted_table, planted_seeds), 1):
        grid: dict[str, object] = {"model.hidden": [[], [64]], "model.glia": [0]}
        row = (run_sweep(grid, 10) if is_sweep else run_compare(_LINEAR_AND_MLP)).iloc[1]
        detected_count += row["verdict"] == "better"
        effects.append(row["difference"])
        mean = np.mean(effects)
        print(f"planted: {detected_count} of {count} found; mean effect {mean:.3f}", flush=True)
    for count, seed in enumerate(_iterate_tables(build_coin_flip_table, coin_flip_seeds), 1):
        grid = {"model.glia": [0, 1, 10]}
        seed_count = 10 if seed % 2 else 5
        table = run_sweep(grid, seed_count) if is_sweep else run_compare()
        false_count += table["verdict"].isin(["better", "worse"]).any()
        print(f"coin flips: {false_count} of {count} tables have a better or a worse", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("compare", "sweep"))
    parser.add_argument("--coin-flips", type=int, default=200, help="tables; default: %(default)s")
    parser.add_argument("--planted", type=int, default=40, help="tables; default: %(default)s")
    parser.add_argument("--first", type=int, default=0, help="the first table, to share the work")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    coin_flip_seeds = range(args.first, args.first + args.coin_flips)
    planted_seeds = range(args.first, args.first + args.planted)
    main(args.command, coin_flip_seeds, planted_seeds)
