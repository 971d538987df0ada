"""A misspelt label is an error, and a rare class is not."""

import numpy as np
import pandas as pd
import pytest

from lightning_bio.data import Table
from lightning_bio.errors import InputError


def get_class_names(labels, **options):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=len(labels)), "y": labels})
    data = Table(frame, "y", **options)
    data.setup("fit")
    return data.class_names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typos", "intended"),
    [
        (["ill."], "ill"),
        (["ill."] * 10, "ill"),
        (["illl"], "ill"),
        (["helthy"], "healthy"),
        (["haelthy"], "healthy"),
        (["Healthi"], "healthy"),
    ],
)
def test_misspelt_label_is_an_error_unless_the_target_is_kept(typos, intended):
    labels = ["healthy", "ill"] * 30 + typos
    with pytest.raises(InputError, match=rf"'{typos[0]}'.*'{intended}'.*data\.keep"):
        get_class_names(labels)
    assert set(get_class_names(labels, keep="y")) == set(labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("common", "rare"),
    [
        (["healthy", "ill"], "deceased"),
        (["stage I", "stage II"], "stage III"),
        (["im", "imU"], "imL"),
        (["A", "A-"], "A+"),
        (["class 1", "class 2"], "class 12"),
        (["normal", "suspect"], "abnormal"),
    ],
)
def test_rare_class_loads_with_a_warning(common, rare, caplog):
    assert set(get_class_names([*common * 30, rare])) == {*common, rare}
    assert repr(rare) in caplog.text
