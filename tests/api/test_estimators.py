"""The scikit-learn estimators."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_wine, make_moons
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from torch import nn
from torch.testing import assert_close

from lightning_bio.estimators import BioClassifier, BioRegressor
from lightning_bio.models import GliaMLP

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [BioClassifier(), BioRegressor()], ids=repr)
def test_check_estimator_passes_and_writes_no_file(estimator):
    check_estimator(estimator)
    assert not list(Path().iterdir())


def test_grid_search_over_a_pipeline_selects_the_nonzero_learning_rate():
    x, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(), BioClassifier(max_epochs=20, random_state=0))
    grid = {"bioclassifier__model": ["GliaMLP", "DENN"], "bioclassifier__lr": [0.0, 0.01]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(x, y.map({0: "a", 1: "b", 2: "c"}))
    assert search.best_params_["bioclassifier__lr"] == 0.01
    assert search.best_score_ > 0.85
    assert set(search.predict(x)) == {"a", "b", "c"}


def test_regressor_fits_targets_with_a_large_offset():
    x, y = load_diabetes(return_X_y=True)
    assert cross_val_score(BioRegressor(random_state=0), x, y + 1e10, cv=3).mean() > 0.35


@pytest.mark.parametrize(
    "options",
    [
        {"model": "DNM"},
        {"model": "SingleBranch", "options": {"iterations": 30, "particles": 20}},
        {"model": nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)), "lr": 0.03},
    ],
)
def test_other_model_learns_and_preserves_the_global_generator(options):
    x, y = make_moons(200, noise=0.1, random_state=0)
    generator_state = torch.get_rng_state()
    assert BioClassifier(**options, random_state=0).fit(x, y).score(x, y) > 0.8
    assert torch.equal(generator_state, torch.get_rng_state())


def test_option_that_the_model_lacks_is_rejected():
    with pytest.raises(ValueError, match="branches"):
        BioClassifier("MLP", branches=3).fit(np.eye(4), [0, 1, 0, 1])


def test_model_with_hooks_runs_them_and_ends_with_its_best_weights():
    losses = []
    states = []

    class RecordingMLP(GliaMLP):
        def on_validation_end(self):
            losses.append(float(self.trainer.callback_metrics["val/loss"]))
            states.append(copy.deepcopy(self.state_dict()))

    x, y = load_wine(return_X_y=True)
    estimator = BioClassifier(RecordingMLP, lr=0.3, options={"patience": 2}, random_state=0).fit(
        x, y
    )
    assert estimator.n_iter_ == len(losses)
    assert_close(estimator.model_.state_dict(), states[np.argmin(losses)], check_dtype=False)
