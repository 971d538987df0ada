"""Calls in threads give the results of calls in sequence, and restore the global state."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV, cross_val_predict

import lightning_bio
from lightning_bio.estimators import BioClassifier
from lightning_bio.isolation import preserve_global_state

FEATURES = np.random.default_rng(0).normal(size=(120, 4))
LABELS = (FEATURES[:, 0] > 0).astype(int)
TIMEOUT_SECONDS = 200


def call_with_timeout(function):
    """Call `function` in a daemon thread, so that a deadlock fails the test and does not hang."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    assert results, "the function raised or deadlocked"
    return results[0]


def predict_in_threads(thread_count):
    estimator = BioClassifier("MLP", dropout=0.2, max_epochs=3, random_state=0)
    with joblib.parallel_config("threading"):
        return cross_val_predict(
            estimator, FEATURES, LABELS, cv=4, n_jobs=thread_count, method="predict_proba"
        )


def test_fits_in_threads_equal_fits_in_sequence(client):
    def get_loss(seed):
        options = {"seed_everything": seed, "trainer": {"max_epochs": 2}, "model.dropout": 0.2}
        return lightning_bio.fit("MLP", (FEATURES, LABELS), **options).runs["val/loss"].item()

    expected = [get_loss(seed) for seed in range(2)]
    environment = dict(os.environ)
    generator_state = torch.get_rng_state()
    start_thread = threading.Thread.start
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(get_loss, range(2))) == expected
    assert dict(os.environ) == environment
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert threading.Thread.start is start_thread


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
def test_estimator_under_joblibs_threads_gives_the_same_probabilities(is_nested):
    def predict_inside_call():
        with preserve_global_state():
            return predict_in_threads(2)

    actual = call_with_timeout(predict_inside_call) if is_nested else predict_in_threads(2)
    np.testing.assert_array_equal(actual, predict_in_threads(1))


def test_comparison_may_fit_an_estimator_in_threads(client):
    def compare():
        estimator = BioClassifier("MLP", max_epochs=1)
        models = ["MLP", GridSearchCV(estimator, {"hidden": [2, 3]}, cv=2, n_jobs=2)]
        options = {"repeats": 1, "trials": 1, "trainer": {"max_epochs": 1}}
        with joblib.parallel_config("threading"):
            return lightning_bio.compare((FEATURES, LABELS), models, **options)

    assert set(call_with_timeout(compare).runs["outcome"]) == {"finished"}


def test_runs_does_not_wait_for_a_job_in_another_thread(client):
    has_entered = threading.Event()
    may_exit = threading.Event()

    def hold_lock():
        with preserve_global_state():
            has_entered.set()
            return may_exit.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as executor:
        job = executor.submit(hold_lock)
        has_entered.wait()
        assert lightning_bio.runs().empty
        may_exit.set()
        assert job.result()
