"""Data and plans for the tests of `compare`."""

import numpy as np
import pandas as pd

from lightning_bio.api.specs import convert_to_plain
from lightning_bio.jobs.compare.candidates import Compare
from lightning_bio.jobs.compare.plan import build_plans


def create_product_frame(*, is_regression=False):
    """Return a table whose `y` is the product of two features if `is_regression`, else its sign."""
    features = np.random.default_rng(0).normal(size=(150, 2))
    product = features[:, 0] * features[:, 1]
    targets = product if is_regression else product > 0
    return pd.DataFrame({"a": features[:, 0], "b": features[:, 1], "y": targets})


def create_noise_frame(row_count=100, column_count=3):
    """Return `row_count` rows of `column_count` features and an independent binary `y`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return frame.assign(y=rng.random(row_count) < 0.5)


def build_plan(data, models=None, **options):
    """Plan a comparison of `models` on the DataModule `data`; by default of one repeat and trial."""
    specs = [convert_to_plain(model) for model in models] if models else None
    compare = Compare(specs, **{"repeats": 1, "trials": 1, **options})
    (plan,) = build_plans({"seed_everything": 0, "data": convert_to_plain(data)}, compare)
    return plan
