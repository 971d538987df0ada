"""The metrics and files of one network, collected with or without a store."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_bio.files import open_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    type FileContent = str | bytes | Figure

History = dict[str, dict[int, float]]
"""Values by metric name and step."""

CONFIG_FILE = "config.yaml"
LAST_CHECKPOINT = "checkpoints/last.ckpt"
PRUNED_METRIC = "pruned_after_epochs"
"""The number of epochs after which a search stopped the trial."""


class Outcome(StrEnum):
    """The state of a run, as stored in its tag `outcome`."""

    RUNNING = "running"
    FINISHED = "finished"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class RunLog:
    """A run's metrics, held in memory, and the directory of its files.

    Attributes:
        first_unsaved_step: The first step that no checkpoint holds, or infinity if there is none.
    """

    def __init__(self, run_id: str, directory: Path) -> None:
        self.id = run_id
        self.directory = directory
        self.history: History = {}
        self.first_unsaved_step = math.inf

    @property
    def latest_metrics(self) -> dict[str, float]:
        """The value of each metric at its highest step."""
        return {name: values[max(values)] for name, values in self.history.items() if values}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log `metrics` at `step`, replacing any earlier values at that step."""
        self.log_history({name: {step or 0: value} for name, value in metrics.items()})

    def log_history(self, history: History) -> None:
        """Log all values of `history`, replacing any earlier values at the same steps."""
        for name, values in history.items():
            for step, value in values.items():
                self.history.setdefault(name, {})[step] = float(value)

    def write_file(self, name: str, content: "FileContent", durable: bool = False) -> None:
        """Write `content` atomically to the relative path `name`; if `durable`, with an fsync."""
        with open_atomically(self.directory / name, durable) as file:
            if isinstance(content, str):
                file.write(content.encode())
            elif isinstance(content, bytes):
                file.write(content)
            else:
                content.savefig(file, format=name.rpartition(".")[2])


def is_test_metric(name: str) -> bool:
    """Return whether the metric `name` is computed on the test split."""
    return bool(re.search(r"(?<![a-z])test", name.lower()))


def prefix_test_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the `metrics` of a test stage, with `test/` before each name that lacks "test".

    A `test_step` that calls `validation_step` logs under the validation's names.
    """
    return {
        name if is_test_metric(name) else f"test/{name}": value
        for name, value in metrics.items()
        if name not in ("epoch", "step")
    }


def compute_digest(value: object) -> str:
    """Return 16 hexadecimal digits that identify the JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
