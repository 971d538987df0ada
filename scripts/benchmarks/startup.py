"""Small commands as whole processes, in a new directory, against the import of Lightning."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from sklearn.datasets import load_breast_cancer
from tabulate import tabulate

_PROGRAM = "-m lightning_bio"
_TABLE = "--data Table --data.path=tumours.csv --data.target=target"
_REFERENCE = "import lightning"
_COMMANDS = {
    _REFERENCE: ["-c", _REFERENCE],
    "--help": f"{_PROGRAM} --help".split(),
    "compare": f"{_PROGRAM} compare {_TABLE} --compare.models=[MLP,GliaMLP,DENN,DNM]".split(),
    "fit": f"{_PROGRAM} fit --model GliaMLP {_TABLE}".split(),
    "sweep": f"{_PROGRAM} sweep --model GliaMLP {_TABLE} --sweep.seeds=6 --sweep.name=six".split(),
}
# These read the store that the sweep created.
_READING_COMMANDS = {
    "runs": f"{_PROGRAM} runs".split(),
    "report": f"{_PROGRAM} report six".split(),
}


def run_suite(repeat_count: int) -> None:
    repeats = [_measure_commands() for _ in range(repeat_count)]
    reference_seconds = statistics.median(measurements[_REFERENCE][0] for measurements in repeats)
    rows = []
    for name, (_, megabytes) in repeats[0].items():
        seconds = statistics.median(measurements[name][0] for measurements in repeats)
        rows.append([name, seconds, seconds / reference_seconds, megabytes])
    print(tabulate(rows, ["", "seconds", "times the import", "MB stored"], floatfmt=".2f"))
    compile_seconds = statistics.median(_time_compilation() for _ in repeats)
    print(f"\nA first search compiles kernels for {compile_seconds:.1f} s")


def _measure_commands() -> dict[str, tuple[float, float | None]]:
    """Return each command's seconds, and the megabytes that it stored."""
    table = load_breast_cancer(as_frame=True).frame
    measurements: dict[str, tuple[float, float | None]] = {}
    for name, args in _COMMANDS.items():
        with tempfile.TemporaryDirectory() as directory:
            table_path = Path(directory, "tumours.csv")
            table.to_csv(table_path, index=False)
            seconds = _time_process(args, directory)
            files = (path for path in Path(directory).rglob("*") if path != table_path)
            byte_count = sum(path.stat().st_size for path in files if path.is_file())
            measurements[name] = (seconds, byte_count / 1e6)
            if name == "sweep":
                for reader, reader_args in _READING_COMMANDS.items():
                    measurements[reader] = (_time_process(reader_args, directory), None)
    return measurements


def _time_compilation() -> float:
    """Time the README's search with an empty kernel cache, less the same with a full one."""
    args = f"{_PROGRAM} search --config configs/glia/search_digits.yaml".split()
    durations = []
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for _ in range(2):
            with tempfile.TemporaryDirectory() as directory:
                durations.append(_time_process(args, directory))
    return durations[0] - durations[1]


def _time_process(args: list[str], directory: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *args], cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start
