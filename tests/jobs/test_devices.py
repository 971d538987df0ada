"""Two CPU ranks on Gloo against one process with the same global batch."""

import json
import os
import re
import subprocess

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import lightning_bio
from tests.processes import find_free_port
from tests.support import ROOT, write_imdb

TIMEOUT_SECONDS = 300
TWO_EPOCHS_IN_FLOAT64 = "--trainer.max_epochs=2 --trainer.precision=64"
# 1,153 training samples leave a last batch of 129, and the 285 for validation split unevenly.
DIGITS = "--data Digits --data.val_size=285"
MODEL_OPTIONS = {
    "GliaMLP": f"--model.glia=3 --model.theta=0.5 {DIGITS}",
    "DENN": f"--model.glia=1 --model.hidden=[9] {DIGITS}",
    "GliaCNN": "--model.channels=[3] --model.hidden=[5] --data Digits --data.val_size=1",
    "GliaLSTM": (
        "--model.hidden=5 --data IMDB --data.root=. --data.representation=tokens --data.val_size=1"
    ),
    "GliaRNN": "--model.hidden=5 --data Dinosaurs --data.path=lines.txt",
    "DNM": "--data Spirals",
}
# c10d warns if the host name does not resolve, and older versions of Gloo list their peers.
HARMLESS_STDERR = re.compile(r"c10d|Gloo|peer")
RUN_COMMANDS = """
import sys
from lightning_bio.cli.main import run_cli
sys.exit(any(run_cli(command.split()) for command in sys.argv[1:]))
"""


def start_process(command, directory, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=directory, env=environment, text=True, **pipes)


def wait_for_success(processes):
    """Return the (stdout, stderr) of each of `processes`, which must exit with code 0."""
    try:
        outputs = [process.communicate(timeout=TIMEOUT_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), outputs
    return outputs


def run_on_two_devices(python, cli, command, launches_itself=False):
    """Run `command` on two ranks, which must print no warning, and return its run.

    If `launches_itself`, rank 0 starts rank 1, which is slow because that is a new interpreter.
    """
    options = ["--config", "configs/devices/two_cpus.yaml", "--json"]
    args = [*python, "-m", "lightning_bio", *command.split(), *options]
    if launches_itself:
        processes = [start_process(args, cli.directory)]
    else:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        processes = [
            start_process(args, cli.directory, LOCAL_RANK=rank, **address) for rank in "01"
        ]
    outputs = wait_for_success(processes)
    stderr_lines = [line for _, stderr in outputs for line in stderr.splitlines() if line]
    assert [line for line in stderr_lines if not HARMLESS_STDERR.search(line)] == []
    (run,) = json.loads("".join(stdout for stdout, _ in outputs))["runs"]
    return run


def assert_runs_match(cli, run, expected_run):
    def get_metrics(run):
        return {name: value for name, value in run["metrics"].items() if value is not None}

    assert get_metrics(run) == pytest.approx(get_metrics(expected_run), rel=1e-5)
    assert_close(cli.load_weights(run), cli.load_weights(expected_run), atol=1e-7, rtol=0)


def format_fit_command(model):
    return f"fit --model {model} {MODEL_OPTIONS[model]} {TWO_EPOCHS_IN_FLOAT64}"


@pytest.fixture(scope="module")
def torchrun_outputs(shared_cli, forked_python):
    """The standard output of two torchrun nodes that fit each model in turn."""
    directory = shared_cli.directory
    write_imdb(directory / "aclImdb_v1.tar.gz")
    (directory / "lines.txt").write_text("\n".join("ab" * (n % 7) + str(n) for n in range(31)))
    (directory / "run_commands.py").write_text(RUN_COMMANDS)
    options = "--data.batch_size=64 --trainer.num_nodes=2 --trainer.strategy=ddp --json"
    commands = [f"{format_fit_command(model)} {options}" for model in MODEL_OPTIONS]
    torchrun = [*forked_python, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    worker = [*forked_python, "run_commands.py", *commands]
    nodes = [
        start_process([*torchrun, *address, f"--node-rank={rank}", *worker], directory)
        for rank in (0, 1)
    ]
    return [stdout for stdout, _ in wait_for_success(nodes)]


@pytest.fixture(scope="module")
def torchrun_runs(torchrun_outputs):
    runs = [json.loads(line)["runs"][0] for line in torchrun_outputs[0].splitlines()]
    return dict(zip(MODEL_OPTIONS, runs, strict=True))


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_two_torchrun_nodes_match_one_process(shared_cli, torchrun_runs, model):
    (expected_run,) = shared_cli.run(format_fit_command(model), "--data.batch_size=128")
    assert_runs_match(shared_cli, torchrun_runs[model], expected_run)


def test_only_rank_zero_prints(torchrun_outputs):
    assert torchrun_outputs[1] == ""


def test_only_rank_zero_creates_a_run(shared_cli, torchrun_runs):
    distributed_run_ids = [
        run.info.run_id
        for run in shared_cli.list_runs()
        if run.data.params["data.batch_size"] == "64"
    ]
    assert distributed_run_ids == [run["run_id"] for run in torchrun_runs.values()]


def test_two_devices_resume_the_same_run_and_match_one_process(cli, forked_python):
    fit = f"fit --model GliaMLP {DIGITS} {TWO_EPOCHS_IN_FLOAT64}"
    (expected_run,) = cli.run(fit, "--data.batch_size=128 --trainer.max_epochs=3")
    first_fit = f"{fit} --data.batch_size=64"
    run_id = run_on_two_devices(forked_python, cli, first_fit, launches_itself=True)["run_id"]
    resume = f"fit --trainer.max_epochs=3 --ckpt_path {run_id}"
    resumed_run = run_on_two_devices(forked_python, cli, resume)
    assert resumed_run["run_id"] == run_id
    assert len(cli.list_runs()) == 2
    assert_runs_match(cli, resumed_run, expected_run)


def test_two_devices_validate_five_samples_without_padding(cli, forked_python):
    data = "--data tests.support.CustomDataModule"
    (run,) = cli.run("fit --model GliaMLP --trainer.max_epochs=1", data)
    validation = run_on_two_devices(forked_python, cli, f"validate --ckpt_path {run['run_id']}")
    assert validation["metrics"] == pytest.approx(run["metrics"])


def test_two_devices_calibrate_after_batch_norm_with_three_leftover_rows(cli, forked_python):
    frame = pd.DataFrame(torch.randn(319, 3).numpy(), columns=list("abc"))
    frame["y"] = frame.index % 10 == 0
    frame.to_csv("table.csv", index=False)
    # 259 training rows leave 3 after one batch of 128 on each device.
    fit = (
        "fit --model MLP --model.norm=batch --trainer.max_epochs=2 --data Table"
        " --data.path=table.csv --data.target=y --data.batch_size=128"
        " --data.val_size=60 --data.test_size=0"
    )
    run = run_on_two_devices(forked_python, cli, fit)
    probabilities = lightning_bio.load(run["run_id"]).predict(frame).iloc[:, -1]
    assert probabilities.mean() == pytest.approx(0.1, abs=0.03)


def test_sweep_on_several_nodes_is_rejected_in_favor_of_ray(cli):
    assert "--ray" in cli.expect_error("sweep --model MLP --data Digits --trainer.num_nodes=2")


def test_swarm_on_two_devices_is_rejected(cli):
    message = cli.expect_error("fit --model SingleBranch --data XOR --trainer.devices=2")
    assert "--trainer.devices=1" in message
