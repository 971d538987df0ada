"""Objects from Python are stored under a digest of their values."""

from importlib import import_module

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from lightning_bio.config.objects import StoredEstimator, store_object


def store_pipeline(function):
    pipeline = make_pipeline(FunctionTransformer(function), LogisticRegression())
    return store_object(StoredEstimator, pipeline)["init_args"]


@pytest.mark.parametrize("function", [np.arcsinh, np.sort, np.add.accumulate, abs])
def test_pipeline_with_a_compiled_function_is_stored(function):
    options = store_pipeline(function)
    assert options == store_pipeline(function)
    assert options != store_pipeline(np.log1p)
    assert StoredEstimator(**options)[0].func == function


def test_estimator_whose_module_holds_a_lock_is_stored(write_module):
    source = """
    import threading
    LOCK = threading.Lock()
    def transform(x):
        with LOCK:
            return x
    """
    write_module("locked", source)
    function = import_module("locked").transform
    assert StoredEstimator(**store_pipeline(function))[0].func is function
