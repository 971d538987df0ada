"""The forked processes of `forked_python` behave as a new interpreter's do."""

import os
import signal
import subprocess

import pytest

WAITING_PROGRAM = "import time; print('started', flush=True); time.sleep(600)"


def test_process_has_the_callers_directory_environment_and_streams(forked_python, tmp_path):
    code = "import os, sys; print(os.getcwd(), os.environ['NAME'], sys.argv[1], input())"
    output = subprocess.check_output(
        [*forked_python, "-c", code, "argument"],
        env={**os.environ, "NAME": "value"},
        input="line",
        text=True,
    )
    assert output.split() == [str(tmp_path), "value", "argument", "line"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("pass", 0),
        ("raise SystemExit(3)", 3),
        ("raise ValueError", 1),
        ("import os; os.kill(os.getpid(), 9)", -9),
    ],
)
def test_exit_code_reaches_the_caller(forked_python, code, expected):
    assert subprocess.run([*forked_python, "-c", code], capture_output=True).returncode == expected


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_ends_the_process(forked_python, signal_number):
    command = [*forked_python, "-c", WAITING_PROGRAM]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        process.communicate(timeout=60)  # returns once the process has closed the pipe
    assert process.returncode == -signal_number
