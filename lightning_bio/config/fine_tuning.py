"""Starting from a checkpoint's weights, with other settings or on other data."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_bio.config.imports import ImportPolicy, enforce_policy
from lightning_bio.config.resolving import instantiate_section, resolve_config
from lightning_bio.data import SupervisedData
from lightning_bio.data.fingerprints import (
    SampleRecord,
    create_pretraining_record,
    create_sample_record,
    hash_splits,
)
from lightning_bio.errors import InputError
from lightning_bio.migrations import METADATA_KEY
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, flatten_config, get_class_name
from lightning_bio.provenance import record_input
from lightning_bio.tracking.checkpoints import Checkpoint, load_weights, read_checkpoint
from lightning_bio.tracking.store import resolve_checkpoint_path
from lightning_bio.train.supervised import LAYER_STATE


class StartingWeights:
    """A checkpoint to fine-tune. Of the classes that it names, only built-in ones are run."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint[METADATA_KEY]["config"]
        self._data_name = get_class_name(self._config, "data")
        data_state = checkpoint.get(self._data_name, {})
        self._data_state = data_state if "scaler" in data_state else {}
        record = checkpoint[METADATA_KEY].get("samples")
        if not (record and "fingerprints" in record):
            record = self._recompute_sample_record()
        self._seen_samples: SampleRecord | None = record and create_pretraining_record(record)

    def prepare_data(self, data: Any) -> None:
        """Give `data`, before its setup, the checkpoint's encoding and the samples it has seen."""
        if not self._seen_samples:
            print_notice("The training samples of the starting weights are unknown.")
        if not isinstance(data, SupervisedData):
            data.earlier = self._seen_samples
            return
        scaling = flatten_config(self._config).get("data.scaling", data.scaler.kind)
        if self._data_state and scaling != data.scaler.kind:
            raise InputError(
                f"the starting weights were trained with --data.scaling={scaling}; use the same"
            )
        state = dict(self._data_state)
        if self._data_name != type(data).__name__:
            state.pop("encoding", None)
        data.prepare_fine_tuning(state, self._seen_samples)

    def load_into(self, model: LightningModule, data: LightningDataModule | None) -> None:
        """Load the weights into `model`, without the last layer if `data` has other outputs."""
        if getattr(model, "swarm_size", 0):
            raise InputError("a swarm draws its own particles, and so cannot be fine-tuned")
        initial_state = model.state_dict()
        trained_state = self._checkpoint["state_dict"]
        # A layer without tensors, such as dropout, renumbers those after it.
        if _list_attribute_names(initial_state) == _list_attribute_names(trained_state):
            trained_state = dict(zip(initial_state, trained_state.values(), strict=True))
        has_new_outputs = bool(
            isinstance(data, SupervisedData) and self._data_state and not data.keeps_outputs
        )
        mismatched_names = {
            name
            for name in initial_state
            if _get_shape(trained_state.get(name)) != _get_shape(initial_state[name])
        }
        output_names = set()
        if has_new_outputs or mismatched_names:
            output_names = _find_output_tensors(model, data)
            has_new_outputs = has_new_outputs or mismatched_names <= output_names
        if has_new_outputs:
            if not output_names or output_names >= dict(model.named_parameters()).keys():
                raise InputError(
                    "the checkpoint has other classes or targets, and the network has no separate"
                    " output layer to reinitialize"
                )
            trained_state = {
                **trained_state,
                **{name: initial_state[name] for name in output_names},
            }
        load_weights(
            model, {"state_dict": trained_state, LAYER_STATE: self._checkpoint.get(LAYER_STATE)}
        )
        if has_new_outputs:
            print_notice(
                "The checkpoint has other classes or targets, so the last layer is reinitialized."
            )

    def _recompute_sample_record(self) -> SampleRecord | None:
        """Hash the samples of a published data set, which a checkpoint does not list."""
        spec = self._config.get("data", {})
        is_built_in = spec.get("class_path", "").startswith("lightning_bio.data.")
        if not (is_built_in and self._data_state) or spec["init_args"].get("path"):
            return None
        policy = ImportPolicy("the data section of the start_from checkpoint would run {name}")
        with enforce_policy(policy):
            data = instantiate_section(resolve_config({"data": spec}), "data")
        data.load_state_dict(self._data_state)
        return create_sample_record(hash_splits(data))


def load_starting_weights(config: Config) -> StartingWeights | None:
    """Return the checkpoint that `start_from` names, if `config` has that option."""
    if not (path_or_run_id := config.get("start_from")):
        return None
    path = resolve_checkpoint_path(path_or_run_id)
    return _read_starting_weights(path, record_input(path))


@lru_cache(maxsize=4)
def _read_starting_weights(path: Path, digest: str) -> StartingWeights:
    """Read the checkpoint at `path`. `digest` only keys the cache, since the file may change."""
    return StartingWeights(read_checkpoint(path))


def _find_output_tensors(model: LightningModule, data: LightningDataModule | None) -> set[str]:
    """Return the names of the output layer's tensors, by running `model` on a batch of `data`.

    They belong to the last module called that has a weight matrix, and to those called after it.
    """
    called_modules: list[tuple[str, nn.Module]] = []
    probe = copy.deepcopy(model).eval()
    for named_module in probe.named_modules():
        named_module[1].register_forward_hook(
            lambda *_, entry=named_module: called_modules.append(entry)
        )
    with suppress(Exception), isolate_rng(), torch.no_grad():  # a user's model may lack `forward`
        if isinstance(data, SupervisedData):
            train = data.samples["train"]
            probe(train.x.index_select(0, train.rows[:2]))
        elif data is not None:
            data.prepare_data()
            data.setup("fit")
            probe(next(iter(data.train_dataloader()))[0])
    paths = set()
    for path, module in reversed(called_modules):
        paths.add(path)
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            return {name for name in model.state_dict() if name.rpartition(".")[0] in paths}
    return set()


def _list_attribute_names(tensor_names: Iterable[str]) -> list[str]:
    """Return `tensor_names` without their modules' paths: "weight" for "network.1.weight"."""
    return [name.rpartition(".")[2] for name in tensor_names]


def _get_shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(tensor.shape)
