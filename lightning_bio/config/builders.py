"""Building a config's model and data, and the state that lasts for one command."""

import json
import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningDataModule, LightningModule, seed_everything

from lightning_bio.config.fine_tuning import StartingWeights, load_starting_weights
from lightning_bio.config.resolving import clear_class_caches, import_class, instantiate_section
from lightning_bio.config.trainers import replace_optimizer
from lightning_bio.data import SupervisedData
from lightning_bio.data.download import resolve_data_root
from lightning_bio.data.fingerprints import extract_pretraining_record
from lightning_bio.errors import InputError
from lightning_bio.migrations import METADATA_KEY
from lightning_bio.models import Supervised
from lightning_bio.notices import command_is_running, printed_notices
from lightning_bio.plain_config import Config
from lightning_bio.provenance import get_file_signature, record_input, reset_inputs
from lightning_bio.redaction import make_serializable
from lightning_bio.tracking.checkpoints import Checkpoint, load_weights
from lightning_bio.train.supervised import DATA_ARGUMENTS

MIN_CACHED_DATA_SETS = 4
_DATA_CACHE_BYTES = 200_000_000
_OVERHEAD_BYTES_PER_DATA_SET = 500_000
_IGNORED_WARNINGS = (
    r"(?s).*Unable to serialize instance",
    r"Checkpoint directory .* exists and is not empty",
    # A resumed run that is given a limit no longer stops by the default rule.
    r"""Be aware that .* callbacks: \["EarlyStopping[^"]*"\]""",
    r".*isinstance\(treespec, LeafSpec\)",
    r"`training_step` returned `None`",  # as it does for a particle swarm
    r"Total length of `Batches` across ranks is zero",
)

_data_cache: dict[tuple[str, object], LightningDataModule] = {}
"""Keyed by the `data` section's JSON and the state of its files; least recently used first."""


@contextmanager
def command_scope() -> Iterator[None]:
    """Run one command. Files and classes may have changed since the last, so caches are cleared.

    A command that another one calls shares its scope.
    """
    if command_is_running.is_set():
        yield
        return
    _get_files_state.cache_clear()
    clear_class_caches()
    reset_inputs()
    printed_notices.clear()
    command_is_running.set()
    try:
        yield
    finally:
        command_is_running.clear()


def silence_libraries() -> None:
    """Keep libraries' advice, and their warnings about each other, out of a command's output."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    # Lightning's hints about worker processes and logging intervals do not apply to `Batches`.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"lightning|torch|mlflow")
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message=message)


def silence_optuna() -> None:
    """Keep Optuna's progress lines and experimental-feature warnings out of a search's output."""
    import optuna  # slow to import, and only a search needs it

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def build_model_and_data(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[LightningModule, LightningDataModule | None]:
    """Build the data, then the model from the config's seed. `checkpoint` supplies their state."""
    data = build_data(config, checkpoint)
    sizes = data if isinstance(data, SupervisedData) else get_data_sizes(config)
    _set_seed(config["seed_everything"])
    model = build_model(config, sizes, checkpoint)
    if not checkpoint and (starting_weights := load_starting_weights(config)):
        starting_weights.load_into(model, data)
    return model, data


def build_model(config: Config, sizes: object, checkpoint: Checkpoint | None) -> LightningModule:
    """Build the model for `sizes`, an object with the attributes in `DATA_ARGUMENTS`."""
    model = instantiate_section({"model": fill_sizes(config["model"], sizes)}, "model")
    if isinstance(model, Supervised):
        model.adapt_to(sizes)
    if "optimizer" in config or "lr_scheduler" in config:
        replace_optimizer(model, config)
    if checkpoint:
        load_weights(model, checkpoint)
    return model


def build_data(config: Config, checkpoint: Checkpoint | None = None) -> LightningDataModule | None:
    """Return the DataModule. A built-in one is set up and, without `checkpoint`, shared."""
    if "data" not in config:
        return None
    starting_weights = None if checkpoint else load_starting_weights(config)
    data = None if checkpoint else get_shared_data(config["data"], starting_weights)
    if not isinstance(data, SupervisedData):
        # Another DataModule may draw on the global seed and keep state, so each run has its own.
        _set_seed(config["seed_everything"])
        data = create_data(config["data"], starting_weights)
        if checkpoint and (
            earlier := extract_pretraining_record(checkpoint[METADATA_KEY].get("samples"))
        ):
            data.earlier = earlier
        if checkpoint and type(data).__qualname__ in checkpoint:
            data.load_state_dict(checkpoint[type(data).__qualname__])
    if isinstance(data, SupervisedData):
        data.setup("fit")
    return data


def create_data(spec: Config, starting_weights: StartingWeights | None = None) -> Any:
    """Return a new DataModule for `spec`, not set up, and record its file as a job's input."""
    data = instantiate_section({"data": spec}, "data")
    if isinstance(data, SupervisedData) and (path := getattr(data, "path", None)):
        record_input(path)
    if starting_weights:
        starting_weights.prepare_data(data)
    return data


def get_shared_data(
    spec: Config, starting_weights: StartingWeights | None = None
) -> LightningDataModule:
    """Return one DataModule for all of a command's members with the options `spec`.

    A built-in one also serves later commands in this process, while its files are unchanged.
    """
    if spec["class_path"].startswith("lightning_bio.data."):
        options = spec.get("init_args", {})
        root = resolve_data_root(options["root"]) if "root" in options else None
        files_state = _get_files_state(True, options.get("path"), root)
    else:
        files_state = _get_files_state(False, None, None)
    key = json.dumps(spec), (files_state, starting_weights)
    data = _data_cache.pop(key, None)
    if data is None:
        data = create_data(spec, starting_weights)
        _trim_data_cache()
    _data_cache[key] = data
    return data


def get_data_sizes(config: Config) -> Any:
    """Return an object with the sizes of the data in `config`, such as its `input_shape`.

    A user's DataModule is measured once per job.
    """
    is_supervised = issubclass(import_class(config["model"]), Supervised)
    if "data" not in config:
        if is_supervised:
            raise InputError("--data is required, such as --data Digits")
        return None
    data = get_shared_data(config["data"])
    if isinstance(data, SupervisedData):
        return build_data(config)
    return _measure_sizes_cached(data, is_supervised or _needs_sizes(config["model"]))


def measure_sizes(data: object, with_classes: bool = True) -> object:
    """Return `data` if it states `input_shape` and `num_classes`, else those of its batches.

    The shape takes one batch, and `with_classes` takes a pass over the training data.
    """
    if not isinstance(data, LightningDataModule) or _has_sizes(data):
        return data
    data.prepare_data()
    data.setup("fit")
    if _has_sizes(data):
        return data
    input_shape = None
    class_count = getattr(data, "num_classes", None)
    max_label = 0
    for batch in data.train_dataloader():
        is_pair = (
            isinstance(batch, list | tuple) and len(batch) == 2 and all(map(torch.is_tensor, batch))
        )
        if not is_pair or batch[1].is_floating_point():
            if not with_classes:  # a user's own model may take any batches
                break
            raise InputError(f"{type(data).__name__} must yield batches of (inputs, class indices)")
        input_shape = tuple(batch[0].shape[1:])
        max_label = max(max_label, int(batch[1].max()))
        if class_count or not with_classes:
            break
    if with_classes and not class_count:
        class_count = max_label + 1
    return SimpleNamespace(input_shape=input_shape, num_classes=class_count or None)


def fill_sizes(spec: object, sizes: object) -> object:
    """Return `spec` with each unset option that `DATA_ARGUMENTS` names taken from `sizes`."""
    if isinstance(spec, list) and any(isinstance(item, dict) for item in spec):
        return [fill_sizes(item, sizes) for item in spec]
    if not isinstance(spec, dict) or "init_args" not in spec:
        return spec
    options = {}
    for name, value in spec["init_args"].items():
        if name in DATA_ARGUMENTS and value is None:
            options[name] = make_serializable(getattr(sizes, name, None))
        else:
            options[name] = fill_sizes(value, sizes)
    return {**spec, "init_args": options}


_measure_sizes_cached = lru_cache(maxsize=4)(measure_sizes)


def _set_seed(seed: int) -> None:
    """Do what `seed_everything` does with `seed`, but faster on a CPU.

    It formats a stack trace for each kind of accelerator that is not in use, which takes a third of
    the time of building a small model.
    """
    if torch.accelerator.is_available():
        seed_everything(seed, workers=True, verbose=False)
        return
    os.environ["PL_GLOBAL_SEED"] = str(seed)
    os.environ["PL_SEED_WORKERS"] = "1"
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _needs_sizes(spec: Config) -> bool:
    """Return whether `spec` has an unset option that `fill_sizes` would set."""
    placeholders = SimpleNamespace(**dict.fromkeys(DATA_ARGUMENTS, "placeholder"))
    return fill_sizes(spec, placeholders) != spec


def _has_sizes(data: LightningDataModule) -> bool:
    return all(getattr(data, name, None) is not None for name in ("input_shape", "num_classes"))


@cache
def _get_files_state(is_built_in: bool, path: str | None, root: Path | None) -> object:
    """Return a cache key that changes with the file `path`, or else the files under `root`.

    Unless `is_built_in`, the data's files are unknown, so the key is unique.
    """
    if not is_built_in:
        return object()
    if path:
        file = Path(path).expanduser().absolute()
        return file, record_input(file)
    files = (file for depth in ("*", "*/*", "*/raw/*") for file in root.glob(depth)) if root else ()
    return tuple((file, get_file_signature(file)) for file in files if file.is_file())


def _trim_data_cache() -> None:
    """Keep the last few DataModules, and as many more as are small, such as a table's folds."""
    total_bytes = 0
    for count, (key, data) in enumerate(reversed(list(_data_cache.items())), 1):
        if isinstance(data, SupervisedData):
            total_bytes += _OVERHEAD_BYTES_PER_DATA_SET + data.nbytes
        else:
            total_bytes += _DATA_CACHE_BYTES
        if count >= MIN_CACHED_DATA_SETS and total_bytes >= _DATA_CACHE_BYTES:
            del _data_cache[key]
