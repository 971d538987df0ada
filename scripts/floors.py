"""Run the tests with every dependency at exactly the oldest version that `pyproject.toml` allows.

    python scripts/floors.py DIRECTORY [pytest's arguments]

DIRECTORY receives a virtual environment of several GB, which later calls reuse.
"""

import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

from environment import BIN_DIRECTORY, ROOT, create_venv


def list_pinned_requirements() -> list[str]:
    """Return the requirements of the package and its extras, with each lower bound as a pin."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [
        re.sub(r">=([\d.]+)[^;]*", r"==\1", requirement)
        for requirement in chain(
            project["dependencies"], *project["optional-dependencies"].values()
        )
        if not requirement.startswith(project["name"])
    ]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    directory = Path(sys.argv[1]).resolve()
    python = str(directory / BIN_DIRECTORY.name / "python")
    create_venv(directory)
    pip_install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip_install, *list_pinned_requirements()], check=True)
    subprocess.run([*pip_install, "--no-deps", "--editable", str(ROOT)], check=True)
    sys.exit(subprocess.call([python, "-m", "pytest", *sys.argv[2:]], cwd=ROOT))
