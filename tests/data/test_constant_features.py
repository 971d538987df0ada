"""Scaling of features that are constant, exactly or up to rounding error."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_bio.data import Arrays, Table
from tests.data.table_support import encode_source


def scale_inputs(data, source):
    data.setup("fit")
    return data.scaler(encode_source(data, source))


def make_table(context):
    signal = np.random.default_rng(0).normal(size=100)
    return Table(pd.DataFrame({"signal": signal, "context": context, "y": signal > 0}), "y")


@pytest.mark.slow
@pytest.mark.parametrize("data_class", [Table, Arrays])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rounding_error_is_not_scaled_up(data_class, dtype):
    fractions = np.random.default_rng(0).dirichlet([1, 1, 1], 300).astype(dtype)
    x = np.c_[fractions, fractions.sum(1)]
    y = np.arange(300) % 2
    assert np.ptp(x[:, 3]) > 0
    source = (x, y) if data_class is Arrays else (pd.DataFrame(x).assign(y=y), "y")
    data = data_class(*source, scaling="feature")
    scaled = scale_inputs(data, np.array([[0.333, 0.333, 0.333, 0.999]]))
    assert scaled[0, 3] == pytest.approx(0, abs=1e-9)


def test_small_variation_of_large_values_is_standardised():
    x = 1.7e9 + np.random.default_rng(0).normal(0, 0.01, (300, 2))
    train = Arrays(x, np.arange(300) % 2, scaling="feature").samples["train"]
    assert train.x[train.rows].std(0).tolist() == pytest.approx([1, 1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("context", "expected"), [(7.0, [0, 1]), (3.0, [0, 0])])
def test_fine_tuning_scales_a_constant_that_differs_between_the_data_sets(context, expected):
    pretraining_data = make_table(3.0)
    pretraining_data.setup("fit")
    data = make_table(context)
    data.prepare_fine_tuning(pretraining_data.state_dict(), None)
    scaled = scale_inputs(data, pd.DataFrame({"signal": 0.1, "context": [3.0, 7.0]}))
    assert scaled[:, 1].tolist() == pytest.approx(expected, abs=1e-9)
    assert torch.equal(data.scaler.mean[:1], pretraining_data.scaler.mean[:1])
