"""Helpers for the tests of `Table` and `Series`."""

from pathlib import Path

from torch.testing import assert_close

from lightning_bio.data import Table


def load_unsplit_table(source, target=-1, **options):
    """Return a prepared, unscaled `Table` in which all rows are training samples.

    `source` is the file or frame, `target` is the target column, and `options` are passed to
    `Table`.
    """
    data = Table(source, target, scaling="none", test_size=0, val_size=0, **options)
    data.setup("fit")
    return data


def get_features(data):
    """Return the features of the unsplit table `data`, as nested lists."""
    return data.samples["train"].x.tolist()


def get_labels(data):
    """Return the class name of each row of the unsplit table `data`."""
    return [data.class_names[index] for index in data.samples["train"].y]


def encode_source(data, source):
    """Return the unscaled inputs that the prepared `data` makes of the new samples in `source`."""
    return data.encode(data.read_inputs(source, data.input_shape)[0])


def get_stage_tensors(data):
    """Return the inputs and the targets of each stage of `data`."""
    return {
        stage: (samples.x[samples.rows], samples.y[samples.rows])
        for stage, samples in data.samples.items()
    }


def assert_same_samples(actual, expected):
    assert_close(get_stage_tensors(actual), get_stage_tensors(expected))


def assert_same_table(actual, expected):
    assert_same_samples(actual, expected)
    assert actual.feature_names == expected.feature_names
    assert actual.class_names == expected.class_names


def write_text(text, name="table.csv", encoding="utf-8"):
    """Write `text` to the file `name` without translating its newlines, and return `name`."""
    Path(name).write_bytes(text.encode(encoding))
    return name


def write_csv(frame, name="table.csv", **options):
    """Write `frame` without its index to the file `name`, and return `name`."""
    frame.to_csv(name, index=False, **options)
    return name
