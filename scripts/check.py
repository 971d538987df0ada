"""Run the linters and the tests, installing what they need. Arguments go to pytest."""

import subprocess
import sys

from environment import BIN_DIRECTORY, ROOT, install_package

CHECKS = [
    ["ruff", "check"],
    ["ruff", "format", "--check"],
    ["mypy"],
    ["lint-imports"],
    # The tests of a file share expensive fixtures, so one process runs them all.
    ["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", *sys.argv[1:]],
]

if __name__ == "__main__":
    install_package("dev")
    statuses = [subprocess.call([BIN_DIRECTORY / name, *args], cwd=ROOT) for name, *args in CHECKS]
    sys.exit(int(any(statuses)))
