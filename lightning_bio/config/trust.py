"""Opening a checkpoint. Its config names code to run, so an untrusted one is restricted."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lightning_bio.config.imports import ImportPolicy, enforce_policy
from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import StorageError
from lightning_bio.plain_config import Config, remove_hardware_options
from lightning_bio.tracking.checkpoints import Checkpoint, read_checkpoint
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.store import read_run, resolve_checkpoint_path
from lightning_bio.train.supervised import METADATA_KEY


class OpenedCheckpoint(NamedTuple):
    path: Path
    contents: Checkpoint
    import_policy: ImportPolicy | None
    """The policy to enforce wherever the checkpoint's config is used; None if it is trusted."""


def open_checkpoint(
    path_or_run_id: str, trust: bool, trust_option: str, user_options: Sequence[str] = ()
) -> OpenedCheckpoint:
    """Read a checkpoint, and decide which names its config may import.

    Args:
        path_or_run_id: A run id selects a run of the user's store, which is trusted.
        trust: Allow every name.
        trust_option: How the user sets `trust`, for the error message.
        user_options: The text of the user's own options. The names in it are allowed.
    """
    path = resolve_checkpoint_path(path_or_run_id)
    contents = read_checkpoint(path)
    if trust or path != Path(path_or_run_id).expanduser():
        return OpenedCheckpoint(path, contents, None)
    policy = ImportPolicy.from_trusted(
        [user_options, _read_run_config(contents[METADATA_KEY].get("run_id"))],
        "the checkpoint is not from one of your runs, and would run {name}."
        f" If you trust it, add {trust_option}",
    )
    with enforce_policy(policy):  # fail before any work starts
        resolve_config(remove_hardware_options(contents[METADATA_KEY]["config"]))
    return OpenedCheckpoint(path, contents, policy)


def _read_run_config(run_id: object) -> Config | None:
    with suppress(StorageError, OSError):
        if isinstance(run_id, str) and (run := read_run(run_id)):
            return RunResult.from_run(run).config
    return None
