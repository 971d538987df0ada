"""Run `lightning-bio` from a checkout, installing it first if necessary."""

import os
import subprocess
import sys

from environment import BIN_DIRECTORY, install_package

if __name__ == "__main__":
    install_package()
    command = [str(BIN_DIRECTORY / "python"), "-m", "lightning_bio", *sys.argv[1:]]
    if os.name == "posix":
        os.execv(command[0], command)  # so that signals reach the program itself
    sys.exit(subprocess.call(command))
