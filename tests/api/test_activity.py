"""`lightning_bio.activity`: how often glia fire and branches win, by class."""

from contextlib import chdir

import pytest
import torch
from sklearn.datasets import load_iris
from torch import nn

import lightning_bio
from lightning_bio.data import Table
from lightning_bio.nn import DendriticLinear, Glia, GliaRNNLayer

INPUTS = torch.tensor([[1.0, 0], [0.2, 0], [0, 3], [0, 2], [4, 0]])
LABELS = ["a", "a", "b", "b", "b"]


@pytest.fixture
def network():
    """One neuron, whose output is the larger of its two inputs."""
    dendrites = DendriticLinear(2, 1, 2, bias=False, seed=0)
    dendrites.weight.data.fill_(1)
    return nn.Sequential(dendrites, Glia(1, "relu", theta=0.5)).train()


def test_firing_rate_is_counted_by_class(network):
    glia = lightning_bio.activity(network, INPUTS, LABELS).glia
    assert glia.set_index("class")["rate"].to_dict() == {"a": 0.5, "b": 1}


def test_branch_share_is_counted_by_class(network):
    branches = lightning_bio.activity(network, INPUTS, LABELS).branches
    first_input_branch = network[0].dense_weight()[0, :, 0].argmax().item()
    shares = branches.loc[branches["branch"] == first_input_branch, "share"]
    assert shares.tolist() == pytest.approx([1, 1 / 3])


def test_network_keeps_its_mode_and_state(network):
    lightning_bio.activity(network, INPUTS, LABELS)
    assert network.training
    assert not network[1].level.any()


@pytest.mark.slow
def test_each_layer_has_a_figure(network):
    assert list(lightning_bio.activity(network, INPUTS, LABELS).figures) == ["1 glia", "0 branches"]


def test_recurrent_firing_rate_reflects_the_refractory_period():
    layer = GliaRNNLayer(1, 1, nonlinearity="relu", batch_first=True, bias=False, tau=2)
    layer.weight_ih_l0.data.fill_(1)
    layer.weight_hh_l0.data.zero_()
    assert lightning_bio.activity(layer, torch.ones(1, 8, 1)).glia["rate"].tolist() == [3 / 8]


@pytest.fixture(scope="module")
def iris():
    iris = load_iris(as_frame=True)
    return iris.data.assign(kind=iris.target_names[iris.target])


@pytest.fixture(scope="module", params=["GliaMLP", "DNM"])
def trained_model(request, shared_cli, iris):
    with chdir(shared_cli.directory):
        return lightning_bio.fit(
            request.param, Table(iris, "kind"), trainer={"max_epochs": 1}
        ).model


def test_trained_model_defaults_to_its_validation_samples(trained_model):
    sample_counts = lightning_bio.activity(trained_model).samples
    assert sample_counts.to_dict() == {"setosa": 8, "versicolor": 8, "virginica": 8}


def test_labels_may_name_a_column(trained_model, iris):
    assert lightning_bio.activity(trained_model, iris, "kind").samples.sum() == 150


def test_figure_renders_in_a_notebook(trained_model):
    _, figure = lightning_bio.activity(trained_model).figures.popitem()
    assert figure._repr_png_().startswith(b"\x89PNG")
