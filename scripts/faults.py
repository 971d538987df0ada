"""Kill each kind of job at random times, run it again, and compare what is stored.

After the same command has finished the job, the store must hold exactly what an uninterrupted run
leaves: the same runs, metrics by epoch, weights, trials and winner. Commands are forked from this
process, so the signals arrive during their work and not during their imports.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch

import lightning_bio.cli.commands  # noqa: F401
from lightning_bio.cli.main import main

COMMANDS = {
    "fit": "fit --model GliaMLP --data Digits --model.lr_decay=0.1 --trainer.max_epochs=25",
    "sweep": "sweep --model GliaMLP --data Digits --trainer.max_epochs=8 --sweep.seeds=3"
    ' --sweep.test=true --sweep.grid={"model.hidden":[[5],[9,4]],"data.batch_size":[32,64]}',
    "search": "search --config configs/glia/search_digits.yaml --trainer.max_epochs=3"
    " --search.population=5 --search.generations=4",
    "compare": "compare --data Digits --compare.models=[MLP,DENN] --compare.folds=5"
    " --compare.repeats=1 --compare.trials=2 --trainer.max_epochs=6",
}
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
STDOUT_FILE = "stdout.txt"
STDERR_FILE = "stderr.txt"


def run_command(
    command: str, directory: Path, timeout: float | None = None, signal_number: int = signal.SIGKILL
) -> int | None:
    """Run `command`, send it `signal_number` after `timeout` seconds, and return its status."""
    process = multiprocessing.get_context("fork").Process(
        target=_run_main, args=(command, directory)
    )
    process.start()
    process.join(timeout)
    if process.pid and process.is_alive():
        os.kill(process.pid, signal_number)
    process.join()
    return process.exitcode


def _run_main(command: str, directory: Path) -> None:
    os.chdir(directory)
    torch.set_num_threads(1)
    sys.argv[1:] = command.split()
    with Path(STDOUT_FILE).open("w") as sys.stdout, Path(STDERR_FILE).open("w") as sys.stderr:
        main()


def read_results(directory: Path) -> Counter[tuple[object, ...]]:
    """Count the records in the databases and files of `directory`, without their ids and times."""
    records: Counter[tuple[object, ...]] = Counter()
    with closing(sqlite3.connect(directory / "mlflow.db")) as connection:
        rows = connection.execute("SELECT run_uuid, name, status, artifact_uri FROM runs")
        for run_id, name, status, artifact_uri in rows.fetchall():
            where = "WHERE run_uuid = ?"
            metrics = connection.execute(f"SELECT key, step, value FROM metrics {where}", [run_id])
            params = connection.execute(f"SELECT key, value FROM params {where}", [run_id])
            weights = [
                (path.relative_to(artifact_uri).as_posix(), _hash_weights(path))
                for path in Path(artifact_uri).rglob("last.ckpt")
            ]
            records.update((name, record) for record in (status, *metrics, *params, *weights))
    if (directory / "optuna.db").exists():
        with closing(sqlite3.connect(directory / "optuna.db")) as connection:
            trials = connection.execute(
                "SELECT number, state, value, param_name, param_value FROM trials"
                " LEFT JOIN trial_values USING (trial_id) LEFT JOIN trial_params USING (trial_id)"
            )
            records.update(trials)
    return records


def _hash_weights(path: Path) -> str:
    digest = hashlib.sha256()
    for tensor in torch.load(path, weights_only=True)["state_dict"].values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def count_faults(kill_count: int, seed: int, names: list[str]) -> int:
    """Kill jobs `kill_count` times, and return how often a result was lost, doubled or changed."""
    generator = random.Random(seed)
    fault_count = 0
    completed_count = 0
    with tempfile.TemporaryDirectory() as root:
        durations = {}
        expected_results = {}
        for name in names:
            directory = Path(tempfile.mkdtemp(dir=root))
            start_time = time.monotonic()
            if run_command(COMMANDS[name], directory):
                sys.exit((directory / STDERR_FILE).read_text())
            durations[name] = time.monotonic() - start_time
            expected_results[name] = read_results(directory)
        while completed_count < kill_count:
            name = names[completed_count % len(names)]
            directory = Path(tempfile.mkdtemp(dir=root))
            timeout = generator.uniform(0, durations[name])
            signal_number = generator.choice(SIGNALS)
            first_status = run_command(COMMANDS[name], directory, timeout, signal_number)
            output_path = directory / STDOUT_FILE
            if output_path.exists() and output_path.read_text():
                continue  # it had printed its results before the signal arrived
            second_status = run_command(COMMANDS[name], directory)
            fault = ""
            if first_status == 0 or second_status != 0:
                errors = (directory / STDERR_FILE).read_text()
                fault = f"exit statuses {first_status} and {second_status}: {errors}"
            elif (results := read_results(directory)) != expected_results[name]:
                missing = list(expected_results[name] - results)[:3]
                unexpected = list(results - expected_results[name])[:3]
                fault = f"missing {missing}, unexpected {unexpected}"
            completed_count += 1
            fault_count += bool(fault)
            verdict = f"FAULT: {fault}" if fault else "intact"
            timing = f"at {timeout:4.2f} of {durations[name]:4.2f} s"
            print(f"{name:<7} {signal_number.name:<7} {timing}: {verdict}", flush=True)
    print(f"{kill_count} kills, {fault_count} faults")
    return fault_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    arguments = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    sys.exit(bool(count_faults(arguments.kills, arguments.seed, arguments.commands)))
