"""Validation of `search.space`, and the samplers that draw from it."""

import optuna
import pytest

from lightning_bio.errors import InputError
from lightning_bio.search.builders import SamplerFactory
from lightning_bio.search.space import SearchSpace

CONFIG = {"model": "lightning_bio.models.GliaMLP", "data": "lightning_bio.data.XOR"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"low": 1, "high": 0}, r"model\.theta.*low \(1\).*high \(0\)"),
        ({"low": 0, "high": 1, "log": True}, r"model\.theta.*log"),
        ({"low": 0, "hihg": 1}, r"model\.theta.*`high`"),
        ([], r"choices.*model\.theta"),
    ],
)
def test_malformed_entry_is_rejected(spec, expected):
    with pytest.raises(InputError, match=expected):
        SearchSpace(CONFIG, {"model.theta": spec})


@pytest.mark.slow
@pytest.mark.parametrize(
    "class_path",
    [
        "lightning_bio.search.GeneticSampler",
        "optuna.samplers.TPESampler",
        "optuna.samplers.RandomSampler",
        "optuna.samplers.NSGAIISampler",
    ],
)
def test_restarted_sampler_repeats_no_trial(class_path):
    study = optuna.create_study()
    for trial_numbers in (range(4), range(4, 8)):
        factory = SamplerFactory({"class_path": class_path}, 4, seed=0)
        for number in trial_numbers:
            study.sampler = factory.get_sampler(number)
            trial = study.ask()
            study.tell(trial, sum(trial.suggest_float(name, 0, 1) for name in "abcdefgh"))
    assert len({str(trial.params) for trial in study.trials}) == 8
