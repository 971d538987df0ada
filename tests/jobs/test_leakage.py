"""Recognising a network's training samples among new ones."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_bio.data import ImageFolder, Table
from lightning_bio.data.fingerprints import match_fingerprints
from lightning_bio.jobs.leakage import select_new_samples
from tests.support import write_images


def select_test_rows(data, training_data):
    """Return the rows of `data` that `test` would score after training on `training_data`."""
    record = training_data.sample_record
    data.load_state_dict(training_data.state_dict())
    select_new_samples(data, record, training_data.input_shape)
    return data.samples["test"].rows.tolist()


def write_integer_table(path, row_count, seed):
    """Write `row_count` rows drawn from `seed` to `path`, with so few values that most repeat."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)).round()).add_prefix("f")
    table.assign(y=rng.choice(["a", "b"], row_count)).to_csv(path, index=False)
    return path


def test_rows_that_equal_training_rows_by_chance_are_scored():
    training_data = Table(write_integer_table("train.csv", 300, seed=0), "y")
    data = Table(write_integer_table("new.csv", 80, seed=1), "y")
    assert select_test_rows(data, training_data) == list(range(80))


def test_training_images_are_recognized_under_other_file_names(capsys):
    write_images(Path("train"), 7)
    training_data = ImageFolder("train", size=4, test_size=4)
    shutil.copytree("train", "copy")
    for path in list(Path("copy").rglob("*.png")):
        path.rename(path.with_stem(f"renamed_{path.stem}"))
    assert len(select_test_rows(ImageFolder("copy"), training_data)) == 4
    assert "4 of the 14" in capsys.readouterr().out


@pytest.mark.slow
@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_match_fingerprints_marks_the_multiset_intersection(candidates, expected):
    fingerprints = np.array(candidates, np.uint64)
    is_matched = match_fingerprints(fingerprints, np.array(expected, np.uint64))
    matches = fingerprints[is_matched].tolist()
    for value in range(6):
        assert matches.count(value) == min(candidates.count(value), expected.count(value))
