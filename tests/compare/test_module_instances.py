"""A comparison reinitializes a module instance, which may have been trained on its test folds."""

import pytest
import torch
from sklearn.naive_bayes import GaussianNB
from torch import nn

import lightning_bio
from lightning_bio.api.specs import convert_to_plain
from lightning_bio.config.objects import StoredNetwork
from lightning_bio.data import Table
from lightning_bio.errors import InputError
from lightning_bio.jobs.compare.candidates import replace_module_instances
from tests.compare.support import create_noise_frame


def load_reinitialized_copy(module):
    return StoredNetwork(**replace_module_instances(convert_to_plain(module))["init_args"])


@pytest.mark.usefixtures("cli")
def test_network_that_memorized_table_scores_at_chance():
    frame = create_noise_frame(150, 20)
    inputs = torch.tensor(frame.drop(columns="y").to_numpy(), dtype=torch.float32)
    labels = torch.tensor(frame["y"].to_numpy()).long()
    network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    assert (network(inputs).argmax(1) == labels).all()
    options = {"repeats": 1, "trials": 1, "workers": 1, "trainer": {"max_epochs": 2}}
    verdicts = lightning_bio.compare(Table(frame, "y"), [GaussianNB(), network], **options).verdicts
    assert verdicts["model"][1] == "Sequential"
    assert verdicts["score"][1] < 0.65


def test_each_copy_has_new_weights():
    network = nn.Sequential(nn.Linear(4, 2))
    first = load_reinitialized_copy(network)
    second = load_reinitialized_copy(network)
    assert not torch.equal(first[0].weight, second[0].weight)


def test_frozen_and_constant_parameters_are_kept():
    network = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    network.gain = nn.Parameter(torch.full((2,), 3.0))
    copy = load_reinitialized_copy(network)
    assert torch.equal(copy[0].weight, network[0].weight)
    assert torch.equal(copy.gain, network.gain)


def test_parameter_without_reset_is_rejected():
    network = nn.Sequential(nn.Linear(4, 2))
    network.prototypes = nn.Parameter(torch.randn(2, 4))
    with pytest.raises(InputError, match="prototypes"):
        load_reinitialized_copy(network)
