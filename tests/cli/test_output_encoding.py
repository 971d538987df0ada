"""Output on a stream that is not UTF-8, as a pipe or a redirect is on Windows."""

import io
import os
import subprocess
import sys

import pytest

from lightning_bio.notices import print_notice
from tests.support import ROOT

TEXT = "−0.5 ≥ α 猫"
SCRIPT = f"""
import sys
from lightning_bio.cli import main

def print_to_both_streams(args):
    print({TEXT!a})
    print({TEXT!a}, file=sys.stderr)
    return 0

main.run_cli = print_to_both_streams
main.main()
"""


@pytest.mark.slow
def test_command_line_prints_utf_8():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    assert process.stdout.strip() == TEXT
    assert process.stderr.strip() == TEXT


def test_notice_escapes_characters_that_the_stream_cannot_encode():
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    print_notice("é α", stream)
    stream.seek(0)
    assert stream.read() == "é \\u03b1\n"
