"""Measuring the activity of a model's glia and dendritic branches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_bio.analysis.figures import plot_fractions_by_neuron, use_style
from lightning_bio.data import Table
from lightning_bio.errors import InputError
from lightning_bio.inference import Predictor
from lightning_bio.nn.recording import ActivityRecorder

_ALL_CLASSES = "all"
_MAX_CLASSES = 1000
_BATCH_SIZE = 64
_MAX_FIGURES_SHOWN = 12


@dataclass(frozen=True)
class Activity:
    """The result of `activity`. A notebook displays it as its figures.

    Attributes:
        glia: For each layer, neuron and class, the `rate` at which the neuron's cells fire.
        branches: For each layer, neuron, branch and class, the `share` of maxima that it supplies.
        samples: The number of samples in each class.
    """

    glia: pd.DataFrame
    branches: pd.DataFrame
    samples: pd.Series

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """A figure for each layer. Those of branches pool all classes."""
        with use_style():
            return dict(self._iterate_figures())

    def _iterate_figures(self) -> Iterator[tuple[str, Figure]]:
        """Yield a name and a figure for each layer's firing rates or branch wins."""
        for layer, rows in self.glia.groupby("layer", sort=False):
            table = rows.pivot_table("rate", "class", "neuron", sort=False)
            figure = plot_fractions_by_neuron(table, "firing rate", f"Glia of {layer}")
            yield f"{layer} glia", figure
        for layer, rows in self.branches.groupby("layer", sort=False):
            class_fractions = rows["class"].map(self.samples / self.samples.sum())
            weighted_rows = rows.assign(share=rows["share"] * class_fractions)
            table = weighted_rows.pivot_table("share", "branch", "neuron", "sum")
            figure = plot_fractions_by_neuron(table, "share of wins", f"Branches of {layer}")
            yield f"{layer} branches", figure

    def _repr_html_(self) -> str:
        figures = list(self.figures.values())[:_MAX_FIGURES_SHOWN]
        return "".join(figure._repr_html_() or "" for figure in figures)


def record_activity(model: nn.Module, inputs: object, labels: object) -> Activity:
    """Run `model` on `inputs`, and count its activity for each class in `labels`.

    The classes run one at a time, so no layer's batch dimension needs to be known.
    """
    if isinstance(labels, str):
        inputs, labels = _split_label_column(model, inputs, labels)
    run_rows, rows, default_labels = _prepare_inputs(model, inputs)
    if labels is None:
        labels = default_labels
    if isinstance(labels, Tensor):
        labels = labels.cpu()
    row_labels = pd.Series(np.asarray(labels).ravel())
    if len(row_labels) != len(rows) or row_labels.nunique() > _MAX_CLASSES:
        raise InputError(
            f"labels must hold one class for each of {len(rows):,} samples,"
            f" and at most {_MAX_CLASSES:,} distinct classes"
        )
    glia_tables = []
    branch_tables = []
    sample_counts = {}
    for label, indices in row_labels.groupby(row_labels).indices.items():
        recorder = ActivityRecorder()
        sample_counts[label] = len(indices)
        with recorder.attach_to(model.model if isinstance(model, Predictor) else model):
            for batch_rows in rows[indices].split(_BATCH_SIZE):
                run_rows(batch_rows)
        for layer, counts in recorder.glia.items():
            glia_tables.append(_tabulate_firing_rates(layer, label, counts))
        for layer, counts in recorder.branches.items():
            branch_tables.append(_tabulate_branch_shares(layer, label, counts))
    if not (glia_tables or branch_tables):
        raise InputError("the model has no glia and no branches")
    return Activity(
        _concatenate_tables(glia_tables, ["layer", "neuron", "class", "rate"]),
        _concatenate_tables(branch_tables, ["layer", "neuron", "branch", "class", "share"]),
        pd.Series(sample_counts),
    )


def _split_label_column(
    model: nn.Module, inputs: object, column: str
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the inputs for `model` in the DataFrame `inputs`, and the labels in its `column`."""
    if not (isinstance(inputs, pd.DataFrame) and column in inputs):
        raise InputError(f"the inputs have no column {column!r}")
    if isinstance(getattr(model, "data", None), Table):  # it selects its columns by name
        return inputs, inputs[column]
    return inputs.drop(columns=column), inputs[column]


def _prepare_inputs(
    model: nn.Module, inputs: object
) -> tuple[Callable[[Tensor], object], Tensor, Sequence[object]]:
    """Return a function that runs `model` on row indices, all those indices, and their labels.

    Without `inputs`, the rows are a `Predictor`'s validation samples. Only those have known labels.
    """
    parameter = next(model.parameters(), torch.empty(0))
    device = parameter.device
    if inputs is None:
        if not isinstance(model, Predictor):
            raise InputError("inputs is required, except for a model from `load` or a job")
        return _prepare_validation_inputs(model, device)
    if isinstance(model, Predictor):
        x = model.encode(inputs)
    else:
        x = inputs if isinstance(inputs, Tensor) else torch.tensor(np.asarray(inputs))
        if x.is_floating_point():
            x = x.to(parameter.dtype)
    return lambda rows: model(x[rows].to(device)), torch.arange(len(x)), [_ALL_CLASSES] * len(x)


def _prepare_validation_inputs(
    predictor: Predictor, device: torch.device
) -> tuple[Callable[[Tensor], object], Tensor, Sequence[object]]:
    """Return a function that runs `predictor` on rows, the validation rows, and their labels."""
    if not (predictor.data and len(predictor.data.samples["val"])):
        raise InputError("the model has no validation samples; pass inputs")
    samples = predictor.data.samples["val"]
    classes = predictor.classes
    labels = [_ALL_CLASSES] * len(samples)
    if classes and predictor.sizes.input_kind != "lines":
        labels = [classes[index] for index in samples.y[samples.rows]]

    def run_rows(rows: Tensor) -> object:
        return predictor.model(samples.x.index_select(0, rows).to(device))

    return run_rows, samples.rows, labels


def _tabulate_firing_rates(layer: str, label: object, counts: Tensor) -> pd.DataFrame:
    """Return a row for each neuron. `counts` is (neurons, 2): silent and firing."""
    rates = _normalize_counts(counts)[:, 1]
    return pd.DataFrame(
        {"layer": layer, "neuron": range(len(counts)), "class": label, "rate": rates}
    )


def _tabulate_branch_shares(layer: str, label: object, counts: Tensor) -> pd.DataFrame:
    """Return a row for each element of `counts`, (neurons, branches)."""
    neurons, branches = np.indices(tuple(counts.shape)).reshape(2, -1)
    shares = _normalize_counts(counts).ravel()
    return pd.DataFrame(
        {"layer": layer, "neuron": neurons, "branch": branches, "class": label, "share": shares}
    )


def _normalize_counts(counts: Tensor) -> NDArray[np.float64]:
    return (counts.double() / counts.sum(1, keepdim=True)).numpy()


def _concatenate_tables(tables: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
