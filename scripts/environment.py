"""The project's virtual environment, created on first use. This needs only the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def create_venv(directory: Path) -> None:
    """Create an environment in `directory` with the Python of `.python-version`, if it has none."""
    config_path = directory / "pyvenv.cfg"
    if config_path.exists():
        if f"version = {PYTHON_VERSION}." in config_path.read_text():
            return
        sys.exit(f"{directory} does not use Python {PYTHON_VERSION}; remove it, and run this again")
    is_right_version = sys.version.startswith(f"{PYTHON_VERSION}.")
    python = sys.executable if is_right_version else shutil.which(f"python{PYTHON_VERSION}")
    if not python:
        sys.exit(f"lightning-bio needs Python {PYTHON_VERSION}; install it, and run this with it")
    subprocess.run([python, "-m", "venv", directory], check=True, cwd=ROOT)


def install_package(extras: str = "") -> None:
    """Install the package with `extras`, unless that was done since `pyproject.toml` changed."""
    requirements = (ROOT / "pyproject.toml").read_bytes() + PYTHON_VERSION.encode()
    digest = hashlib.sha256(requirements).hexdigest()
    marker_path = VENV_DIRECTORY / f"installed-{extras or 'base'}"
    if marker_path.exists() and marker_path.read_text() == digest:
        return
    print(f"Installing into {VENV_DIRECTORY}, which takes some minutes.", file=sys.stderr)
    create_venv(VENV_DIRECTORY)
    target = f".[{extras}]" if extras else "."
    command = [str(BIN_DIRECTORY / "python"), "-m", "pip", "install", "--editable", target]
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if process.returncode:
        sys.exit(process.stdout.decode(errors="replace")[-3000:])
    marker_path.write_text(digest)
    (VENV_DIRECTORY / "installed-base").write_text(digest)
