"""A checkpoint's network with its preprocessing and class labels, and its predictions as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import pandas as pd
import pyarrow.csv
import torch
from torch import Tensor, nn

from lightning_bio.batches import IndexableInputs
from lightning_bio.config.builders import build_model
from lightning_bio.config.imports import enforce_policy
from lightning_bio.config.resolving import complete_config, instantiate_section, resolve_config
from lightning_bio.config.trust import open_checkpoint
from lightning_bio.data import ImageFolder, SupervisedData
from lightning_bio.data.preprocessing import UNIT_LEVELS
from lightning_bio.data.sources import read_scaled_inputs
from lightning_bio.data.targets import convert_labels
from lightning_bio.errors import InputError
from lightning_bio.outputs import OutputDirectory, escape_csv_formula
from lightning_bio.plain_config import Config
from lightning_bio.provenance import list_edited_code
from lightning_bio.tracking.checkpoints import Checkpoint
from lightning_bio.train.supervised import METADATA_KEY
from lightning_bio.train.tasks import Classification

# Batches are small, since a convolution's outputs are many times its inputs and should stay in the
# CPU's cache.
_MAX_BATCH_SIZE = 4096
_MAX_VALUES_PER_BATCH = 1 << 18
_VALUES_PER_TOKEN = 32


class Predictor(nn.Module):
    """A trained model that scales a batch as in training, and returns logits or numeric targets.

    The softmax of the logits gives the probabilities. With class weights, the predicted class need
    not be the most probable one. `model` is the LightningModule.
    """

    def __init__(self, checkpoint: Checkpoint, config: Config | None = None) -> None:
        """Build the model of `checkpoint`, from `config` if that is given, or else from its own."""
        super().__init__()
        metadata = checkpoint[METADATA_KEY]
        config = complete_config(resolve_config(config or metadata["config"]))
        sizes = SimpleNamespace(**metadata["sizes"])
        self.config = config
        self.run_id: str | None = metadata.get("run_id")
        self._label_type = metadata.get("label_type", "int")
        self.sizes = sizes
        """What the model knows of its training data, such as `input_shape` and `num_classes`."""
        if sizes.input_shape is None:
            raise InputError("the checkpoint does not record the shape of the model's inputs")
        with torch.random.fork_rng([]):  # loading must not advance the caller's generator
            self.model = build_model(config, sizes, checkpoint).float()
        self.edited = list_edited_code(metadata.get("code", {}), config["model"])
        """The user's classes and modules whose source has changed since training."""
        data = instantiate_section(config, "data") if "data" in config else None
        self.data = data if isinstance(data, SupervisedData) else None
        if self.data and type(data).__qualname__ in checkpoint:
            self.data.load_state_dict(checkpoint[type(data).__qualname__])
        self.scaler = self.data.scaler if self.data else nn.Identity()
        levels = UNIT_LEVELS
        if isinstance(data, ImageFolder) and data.encoding:
            levels = data.array_levels
        self.float_levels = None if levels.are_whole or levels == UNIT_LEVELS else levels
        """The pixel range of float images. A float does not show whether it has been scaled, so
        `encode` returns these images unscaled and `forward` scales them."""
        self.eval()
        if sizes.num_classes is None:  # a user's model that takes no `num_classes`
            sizes.num_classes = self._run_model(torch.zeros(2, *sizes.input_shape)).shape[1]
        self._class_count = len(self.classes)

    @classmethod
    def load(cls, path_or_run_id: str, trust: bool = False) -> Self:
        """Open `path_or_run_id`. With `trust`, its config may import any name."""
        checkpoint = open_checkpoint(path_or_run_id, trust, "trust=True")
        with enforce_policy(checkpoint.import_policy):
            return cls(checkpoint.contents)

    @property
    def classes(self) -> list[Any]:
        """The class labels, in the order of the outputs and with their type in training."""
        if self.targets:
            return []
        if self.sizes.input_kind == "lines":  # the model predicts a line's next character
            return self.sizes.vocabulary
        if self.data and self.data.class_names:
            return convert_labels(self.data.class_names, self.data.label_type)
        return convert_labels(list(map(str, range(self.sizes.num_classes))), self._label_type)

    @property
    def targets(self) -> list[str]:
        """The names of numeric targets, in the order of the outputs; none for a classifier."""
        if (getattr(self.sizes, "target_summary", None) or {}).get("kind") != "regression":
            return []
        if self.data and self.data.class_names:
            return self.data.class_names
        return [f"y{index}" for index in range(self.sizes.num_classes)]

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (batch, *input_shape), to logits or numeric targets, (batch, outputs)."""
        outputs = self._run_model(self._scale_pixels(x))
        return outputs if self.targets else self._split_outputs(outputs)[0]

    def classify(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the batch `x`, and its predicted classes as indices in `classes`."""
        return self._split_outputs(self._run_model(self._scale_pixels(x)))

    def _scale_pixels(self, x: Tensor) -> Tensor:
        return self.float_levels.scale_pixels(x) if self.float_levels else x

    def _run_model(self, x: Tensor) -> Tensor:
        """Return the outputs for the batch `x`: for lines of text, those at the last character."""
        outputs = self.model(self.scaler(x))
        if self.sizes.input_kind != "lines":
            return outputs
        last_indices = (x != 0).sum(1).view(-1, 1, 1) - 1
        return outputs.gather(1, last_indices.expand(-1, 1, outputs.shape[2])).squeeze(1)

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the class-weighted decisions, from a classifier's `outputs`."""
        class_count = self._class_count
        outputs = outputs[:, :class_count]  # `model.num_classes` may exceed the data's class count
        class_indices = outputs.max(1).indices
        task = getattr(self.model, "task", None)
        offsets = task.get_logit_offsets(outputs) if isinstance(task, Classification) else None
        if offsets is None:
            return outputs, class_indices
        return outputs - offsets[:class_count], class_indices

    def encode(self, source: object) -> Tensor:
        """Convert `source`, as for `predict`, to the batch that `forward` and ONNX take."""
        inputs, names = self._read_inputs(source)
        x = inputs.index_select(0, torch.arange(len(names)))
        return self.float_levels.unscale_pixels(x) if self.float_levels else x

    def predict(self, source: object) -> pd.DataFrame:
        """Predict for `source`: a file, a directory, a DataFrame or an array.

        The result has the columns `label` and `p(class)`, or for numeric targets `prediction`.
        """
        return self.predict_inputs(*self._read_inputs(source))

    @torch.no_grad()
    def predict_inputs(self, inputs: IndexableInputs, names: Sequence[object]) -> pd.DataFrame:
        """Return the table of `predict` for encoded `inputs`, with `names` as its index."""
        classes = self.classes
        targets = self.targets
        batches = list(self._iterate_outputs(inputs, len(names)))
        outputs = torch.cat(batches) if batches else torch.empty(0, len(targets or classes))
        if not targets:
            logits, class_indices = self._split_outputs(outputs)
            outputs = logits.softmax(1)
        if not outputs.isfinite().all():
            raise InputError(
                "the model's outputs are NaN: it diverged, or the inputs are far too large"
            )
        index = pd.Index(names, name="sample", tupleize_cols=False)
        if len(targets) == 1:
            return pd.DataFrame(outputs.numpy(), index, ["prediction"])
        if targets:
            return pd.DataFrame(outputs.numpy(), index, [f"prediction({name})" for name in targets])
        class_names = classes
        if self.sizes.input_kind != "lines" and self.data and self.data.class_names:
            class_names = self.data.class_names  # as the training data spell them
        table = pd.DataFrame(outputs.numpy(), index, [f"p({name})" for name in class_names])
        table.insert(0, "label", pd.Index(classes).take(class_indices.numpy()).array)
        return table

    def _iterate_outputs(self, inputs: IndexableInputs, sample_count: int) -> Iterator[Tensor]:
        """Yield the model's outputs for `inputs` on the CPU, one batch at a time."""
        device = next(self.parameters()).device
        values_per_sample = math.prod(self.sizes.input_shape)
        if self.sizes.input_kind != "values":
            values_per_sample *= _VALUES_PER_TOKEN
        batch_size = min(max(_MAX_VALUES_PER_BATCH // values_per_sample, 1), _MAX_BATCH_SIZE)
        for rows in torch.arange(sample_count).split(batch_size):
            if len(rows):
                yield self._run_model(inputs.index_select(0, rows).to(device)).cpu()

    def _read_inputs(self, source: object) -> tuple[IndexableInputs, Sequence[object]]:
        """Return the encoded samples of `source`, and their names, such as row numbers."""
        if self.data is None:
            return read_scaled_inputs(source, self.sizes.input_shape)
        raw_inputs, names = self.data.read_inputs(source, self.sizes.input_shape)
        return self.data.encode(raw_inputs), names


def check_predictions_path(path: Path, input_path: str | None) -> None:
    """Raise `InputError` unless `path` is new, or holds unmodified predictions and is no input."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise InputError(f"--output must end in .csv or .tsv, not {path.name}")
    if input_path and Path(input_path).expanduser().resolve() == path.resolve():
        raise InputError(f"--output {path} is the input file; choose another --output")
    OutputDirectory(path.parent, "predictions").check_writable([path.name])


def write_predictions(predictions: pd.DataFrame, path: Path) -> None:
    text = format_csv(predictions, "\t" if path.suffix.lower() == ".tsv" else ",")
    OutputDirectory(path.parent, "predictions").write_files({path.name: text.encode()})


def format_csv(predictions: pd.DataFrame, separator: str = ",") -> str:
    """Return `predictions` as CSV that is safe to open in a spreadsheet.

    Arrow formats only the numbers: it is ten times as fast as pandas, but quotes all text.
    """

    @cache
    def format_cell(value: object) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=separator).writerow([escape_csv_formula(value)])
        return line.getvalue().removesuffix("\r\n")

    has_integer_index = predictions.index.dtype.kind in "iu"
    sample_names = predictions.index.map(str if has_integer_index else format_cell)
    columns: list[Iterable[str]] = [sample_names.tolist()]
    numeric_columns = predictions.to_dict("series")
    if "label" in numeric_columns:
        columns.append(map(format_cell, numeric_columns.pop("label").tolist()))
    buffer = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    pyarrow.csv.write_csv(pyarrow.table(numeric_columns), buffer, options)
    columns.append(buffer.getvalue().decode().splitlines())
    header = map(format_cell, ["sample", *predictions.columns])
    return "\n".join(map(separator.join, [header, *zip(*columns, strict=True)])) + "\n"
