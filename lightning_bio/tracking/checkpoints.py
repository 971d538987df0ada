"""Checkpoint files, and the metrics and generator states that a run needs to resume from one."""

import io
import math
import pickle
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule

from lightning_bio.errors import InputError
from lightning_bio.files import open_atomically
from lightning_bio.migrations import (
    FORMAT_KEY,
    FORMAT_VERSION,
    METADATA_KEY,
    check_format,
    migrate_checkpoint,
)
from lightning_bio.plain_config import Config
from lightning_bio.redaction import make_serializable, redact_secrets
from lightning_bio.tracking.run_log import LAST_CHECKPOINT, RunLog

Checkpoint = dict[str, Any]

# An epoch's checkpoint is skipped if saving would take more than this fraction of the time.
_MAX_SAVING_TIME_FRACTION = 0.02


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path` atomically, with an fsync."""
    with open_atomically(path, durable=True) as file:
        file.write(serialize_checkpoint(checkpoint))


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Return the contents of a file for `checkpoint`.

    If torch wrote the file itself, it would hide a full disk's `OSError` behind its own error.
    """
    contents = io.BytesIO()
    torch.save(checkpoint, contents)
    return contents.getvalue()


def read_checkpoint(path: Path) -> Checkpoint:
    """Load the checkpoint at `path` without running code, and migrate its config."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise InputError(f"there is no checkpoint at {path}") from None
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise InputError(f"{path} is damaged, or is not a checkpoint that loads safely") from error
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise InputError(f"{path} is not a lightning-bio checkpoint")
    check_format(checkpoint[METADATA_KEY][FORMAT_KEY], str(path))
    migrate_checkpoint(checkpoint)
    return checkpoint


def get_validation_score(checkpoint: Checkpoint, metric: str = "val/loss") -> float | None:
    """Return `metric` for the weights in `checkpoint`, or None if it is unknown or not finite."""
    metadata = checkpoint[METADATA_KEY]
    scores = metadata.get("histories", [{}])[0].get(metric)
    if not scores or metadata["validated_step"] != checkpoint["global_step"]:
        return None
    score = scores[max(scores)]
    return score if math.isfinite(score) else None


def load_weights(model: LightningModule, checkpoint: Checkpoint) -> None:
    """Load the state dict of `checkpoint` into `model`, after calling its `on_load_checkpoint`."""
    model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise InputError(f"the checkpoint does not fit this model and data: {cause}") from error


def list_loader_generators(loaders: object) -> list[torch.Generator]:
    """Return the generators that DataLoaders in `loaders`, or their samplers, were given."""
    if isinstance(loaders, dict | list | tuple):
        children = loaders.values() if isinstance(loaders, dict) else loaders
        return [generator for child in children for generator in list_loader_generators(child)]
    owners = loaders, getattr(loaders, "sampler", None)
    generators = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in generators if isinstance(generator, torch.Generator)]


def get_rng_states(
    device: torch.device, generators: Sequence[torch.Generator] = ()
) -> dict[str, Any]:
    """Return the states of torch for `device`, of NumPy, of Python and of `generators`."""
    algorithm, key, *numpy_counters = np.random.get_state()
    version, python_state, next_gaussian = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "loaders": [generator.get_state() for generator in generators],
        "numpy": [algorithm, torch.tensor(np.asarray(key, np.int64)), *numpy_counters],
        "python": [version, torch.tensor(python_state), next_gaussian],
    }


def set_rng_states(states: Any, generators: Sequence[torch.Generator] = ()) -> None:
    """Restore `states`, the result of `get_rng_states`, to the global and other `generators`."""
    torch.set_rng_state(states["torch"].cpu())
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"].cpu())
    for generator, state in zip(generators, states.get("loaders", ()), strict=False):
        generator.set_state(state.cpu())
    algorithm, key, *numpy_counters = states["numpy"]
    np.random.set_state((algorithm, key.tolist(), *numpy_counters))
    version, python_state, next_gaussian = states["python"]
    random.setstate((version, tuple(python_state.tolist()), next_gaussian))


@dataclass
class ResumeState:
    """The part of a checkpoint's metadata that changes during training.

    Args:
        streams: The result of `get_rng_states`.
        stopped: Whether early stopping, pruning or a time limit has ended training.
        validated_step: The step of the last validation, or None if the weights have changed since.
        validated_weights: The digest of the weights at that validation, if code may change them.
        plateaus: The score that each `ReduceLROnPlateau` has yet to be given, by its index.
    """

    streams: dict[str, Any]
    stopped: bool
    validated_step: int | None
    validated_weights: str | None = None
    plateaus: dict[int, float] = field(default_factory=dict)


class RunCheckpoints:
    """Writes the checkpoints of the members of one group.

    During training, the whole group is saved as `group_name` in its first member's run. At the
    end, each member gets its own `last.ckpt`. For a group of one, the two are the same file.

    Args:
        metadata: For each member, the entries of its metadata that training does not change.
    """

    def __init__(
        self,
        run_logs: Sequence[RunLog],
        configs: Sequence[Config],
        metadata: Sequence[dict[str, Any]],
        group_name: str,
        is_enabled: bool,
    ) -> None:
        self.run_logs = run_logs
        self.is_enabled = is_enabled
        self.samples: list[dict[str, Any] | None] = [None] * len(run_logs)
        """The fingerprints of each member's samples."""
        self._configs = configs
        self._metadata = metadata
        self._group_name = group_name
        self._next_save_time = 0.0

    def is_save_due(self) -> bool:
        return self.is_enabled and time.monotonic() >= self._next_save_time

    def postpone_saving(self, seconds: float) -> None:
        self._next_save_time = time.monotonic() + seconds

    def skip_epoch(self, epoch: int) -> None:
        """Keep the metrics from `epoch` on out of the store, until a checkpoint holds them."""
        if self.is_enabled:
            for run_log in self.run_logs:
                run_log.first_unsaved_step = min(run_log.first_unsaved_step, epoch)

    def save_group(self, build_checkpoint: Callable[[], Checkpoint]) -> None:
        """Write the result of `build_checkpoint`, from which the whole group resumes."""
        start_time = time.monotonic()
        write_checkpoint(build_checkpoint(), self.run_logs[0].directory / self._group_name)
        for run_log in self.run_logs:
            run_log.first_unsaved_step = math.inf
        self.postpone_saving((time.monotonic() - start_time) / _MAX_SAVING_TIME_FRACTION)

    def save_member(self, member: int, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` as the `last.ckpt` of `member`."""
        run_log = self.run_logs[member]
        write_checkpoint(checkpoint, run_log.directory / LAST_CHECKPOINT)
        run_log.first_unsaved_step = math.inf

    def add_metadata(
        self, checkpoint: Checkpoint, members: Sequence[int], state: ResumeState
    ) -> Checkpoint:
        """Add the metadata of `members` to `checkpoint`, and make it load with `weights_only`."""
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            options = redact_secrets(make_serializable(checkpoint[key])).items()
            checkpoint[key] = {name: value for name, value in options if _can_load_safely(value)}
        first = members[0]
        checkpoint[METADATA_KEY] = {
            "format": FORMAT_VERSION,
            "config": redact_secrets(self._configs[first]),
            **self._metadata[first],
            "samples": self.samples[first],
            "run_id": self.run_logs[first].id,
            "histories": [self.run_logs[member].history for member in members],
            **vars(state),
        }
        return checkpoint

    def restore(self, checkpoint: Checkpoint, keeps_validation: bool) -> ResumeState | None:
        """Log the metrics in `checkpoint` again, and return its state.

        Args:
            keeps_validation: False if training will not validate any more. The last validation
                scores would then be taken for those of later weights.

        Returns:
            None if a user's own Trainer saved `checkpoint`.
        """
        metadata = checkpoint[METADATA_KEY]
        if "histories" not in metadata:
            return None
        for run_log, history in zip(self.run_logs, metadata["histories"], strict=True):
            names = (name for name in history if keeps_validation or not name.startswith("val"))
            run_log.log_history({name: history[name] for name in names})
        directory = self.run_logs[0].directory / "checkpoints"
        _relocate_model_checkpoints(checkpoint.get("callbacks", {}), directory)
        return ResumeState(
            metadata["streams"],
            metadata["stopped"] and metadata["config"] == redact_secrets(self._configs[0]),
            metadata["validated_step"],
            metadata.get("validated_weights"),
            metadata.get("plateaus", {}),
        )


def _relocate_model_checkpoints(callback_states: dict[str, Any], directory: Path) -> None:
    """Point each `ModelCheckpoint` at `directory`, if its best files were copied there."""
    for state in callback_states.values():
        best_path = state.get("best_model_path") if isinstance(state, dict) else None
        if not (best_path and (directory / Path(best_path).name).exists()):
            continue
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            if state[key]:
                state[key] = str(directory / Path(state[key]).name)
        state["best_k_models"] = {
            str(directory / Path(path).name): score
            for path, score in state["best_k_models"].items()
        }
        state["dirpath"] = str(directory)


def _can_load_safely(value: object) -> bool:
    """Return whether `value` loads with `weights_only`. The config describes any other value."""
    if isinstance(value, str | int | float | None):
        return True
    if isinstance(value, list):
        return all(map(_can_load_safely, value))
    if type(value) is dict:
        return all(map(_can_load_safely, [*value, *value.values()]))
    if isinstance(value, torch.nn.Module):
        return False
    file = io.BytesIO()
    try:
        torch.save(value, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True
