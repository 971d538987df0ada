"""The hyperparameter settings that each model of a comparison tries."""

from itertools import product

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

from lightning_bio.api.specs import convert_to_plain
from lightning_bio.estimators import BioClassifier
from lightning_bio.jobs.compare.candidates import parse_candidates
from lightning_bio.jobs.compare.estimators import add_estimator_trials
from lightning_bio.jobs.compare.tuning import add_network_trials

NETWORK_SOURCE = """
from torch import nn
class Network(nn.Sequential):
    def __init__(self, dropout: float = 0.0):
        super().__init__(nn.Flatten(), nn.Dropout(dropout), nn.Linear(64, 10))
"""


def list_trials(model, space=None, trial_count=3):
    (candidate,) = parse_candidates([convert_to_plain(model)])
    config = {"data": {"class_path": "Digits"}}
    add_trials = add_estimator_trials if candidate.is_estimator else add_network_trials
    return add_trials(candidate, config, space or {}, trial_count).trials


def list_values(trials, option):
    return [trial[option] for trial in trials]


@pytest.mark.parametrize(
    "model", ["MLP", "GliaCNN", "networks.Network", nn.Linear(64, 10)], ids=str
)
def test_networks_without_declared_rate_try_default_rates(write_module, model):
    write_module("networks", NETWORK_SOURCE)
    assert list_values(list_trials(model), "model.lr") == [0.00095, 0.003, 0.0095]


def test_declared_rate_is_middle_of_range():
    model = {"class_path": "GliaCNN", "init_args": {"lr": 0.001}}
    assert list_values(list_trials(model), "model.lr") == [0.00032, 0.001, 0.0032]


@pytest.mark.parametrize("dropout", [[0.1, 0.2, 0.3, 0.4], {"low": 0.1, "high": 0.4}])
def test_shared_options_get_same_values_in_all_models(write_module, dropout):
    write_module("networks", NETWORK_SOURCE)
    rates = {"low": 0.001, "high": 0.03, "log": True}
    space = {"model.branches": [2, 4], "model.lr": rates, "model.dropout": dropout}
    plain, dendritic, custom = (
        list_trials(model, space) for model in ("MLP", "DENN", "networks.Network")
    )
    assert len(set(list_values(plain, "model.dropout"))) == 3
    assert list_values(dendritic, "model.dropout") == list_values(plain, "model.dropout")
    assert list_values(custom, "model.network.dropout") == list_values(plain, "model.dropout")
    assert list_values(dendritic, "model.lr") == list_values(plain, "model.lr")
    assert np.histogram(list_values(plain, "model.lr"), np.geomspace(0.001, 0.03, 4))[0].all()
    assert list_values(custom, "model.lr") == list_values(plain, "model.lr")


@pytest.mark.parametrize(
    ("model", "prefix"), [(SVC(), ""), (make_pipeline(StandardScaler(), SVC()), "svc__")]
)
def test_enough_trials_cover_all_combinations(model, prefix):
    space = {"estimator.C": [0.1, 1, 10], "estimator.gamma": [0.01, 0.1, 1]}
    trials = list_trials(model, space, trial_count=9)
    pairs = [(trial[f"estimator.{prefix}C"], trial[f"estimator.{prefix}gamma"]) for trial in trials]
    assert sorted(pairs) == list(product(*space.values()))


@pytest.mark.parametrize(
    ("model", "option", "expected"),
    [
        (LogisticRegression(), "alpha", [0.1, 1, 10]),
        (make_pipeline(StandardScaler(), SVC()), "svc__C", [0.1, 1, 10]),
        (RandomForestClassifier(5), "min_samples_leaf", [1, 3, 9]),
        (BioClassifier("MLP"), "lr", [0.00095, 0.003, 0.0095]),
    ],
)
def test_estimator_tunes_main_hyperparameter(model, option, expected):
    assert list_values(list_trials(model), f"estimator.{option}") == expected


@pytest.mark.parametrize("model", [SVC(C=5), LogisticRegression(C=5)])
def test_explicit_hyperparameter_is_not_tuned(model):
    assert list_trials(model, {"estimator.C": [1, 2]}) == [{}]
