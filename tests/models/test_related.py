"""Variants of the glia rule, the sparse network DANN, Maxout and the dendritic convolution."""

import copy
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import lightning_bio
from lightning_bio.batches import Batches, Samples
from lightning_bio.data import Digits
from lightning_bio.models import DANN, Classifier, GliaMLP, Maxout, Population
from lightning_bio.nn import DendriticConv2d, Glia, SparseLinear, add_glia
from lightning_bio.train.engines.selection import EngineKind
from tests.support import create_quiet_trainer
from tests.train.loops import fit_in_loop

SIZES = {"input_shape": (1, 4, 5), "num_classes": 3}
MODEL_OPTIONS = {
    "DANN": "--model.sampling=local",
    "Maxout": "",
    "DendriticCNN": "--model.channels=[8] --model.hidden=[16]",
    "GliaMLP": "--model.coupling=gain --model.glia=3 --model.spread=0.3 --model.learn=true",
}
# An ONNX export has a fixed cost of seconds, so the four networks are exported as one.
ENSEMBLE_SOURCE = """
from torch import nn
from lightning_bio.models import DANN, DendriticCNN, GliaMLP, Maxout

class Ensemble(nn.Module):
    def __init__(self, input_shape: list[int], num_classes: int):
        super().__init__()
        sizes = {"input_shape": input_shape, "num_classes": num_classes}
        models = [
            DANN([16], sampling="local", **sizes),
            Maxout([16], **sizes),
            DendriticCNN([8], [16], **sizes),
            GliaMLP([16], glia=3, coupling="gain", spread=0.3, learn=True, **sizes),
        ]
        self.networks = nn.ModuleList(model.network for model in models)

    def forward(self, x):
        return sum(network(x) for network in self.networks)
"""


def test_gain_coupling_matches_its_formula():
    layer = Glia(1, "relu", alpha=0.5, count=4, gamma=0.5, theta=0.6, coupling="gain")
    z = torch.tensor([[1.0], [0.5]], requires_grad=True)
    assert layer(z).flatten().tolist() == [3, 0.5]
    output = layer(z)  # the level is now 0.5
    assert output.flatten().tolist() == [3, 0.5 * (1 + 2 * 0.25)]
    (gradient,) = torch.autograd.grad(output.sum(), z)
    assert gradient.flatten().tolist() == [3, 1.5]


def test_spread_thresholds_equal_separate_cells():
    counts = [0, 1, 2, 7]
    layer = Glia(4, nn.Identity(), alpha=0.3, gamma=0.4, theta=0.5, count=counts, spread=0.3)
    layer.level.fill_(0.5)
    y = torch.rand(200, 4)
    output = layer(y)
    assert torch.equal(output[:, 0], y[:, 0])
    for neuron, count in enumerate(counts[1:], 1):
        thresholds = torch.tensor([0.2 + 0.6 * (cell + 0.5) / count for cell in range(count)])
        activity = torch.where(y[:, neuron, None] > thresholds, 1, 0.2)
        assert_close(output[:, neuron], y[:, neuron] + 0.3 * activity.sum(1))
        assert_close(layer.level[neuron], activity.mean())


def test_learned_glia_start_at_the_fixed_values():
    y = torch.rand(500, 1)
    assert_close(Glia(1, nn.Identity(), learn=True)(y), Glia(1, nn.Identity())(y))


def test_learned_glia_with_alpha_0_are_the_identity():
    y = torch.rand(500, 1)
    assert torch.equal(Glia(1, nn.Identity(), alpha=0, count=13, learn=True)(y), y)


@pytest.mark.slow
def test_learned_glia_recover_a_teachers_parameters():
    y = torch.rand(500, 1)
    target = Glia(1, nn.Identity(), alpha=0.8, theta=0.3, gamma=0)(y)
    layer = Glia(1, nn.Identity(), learn=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        (layer(y) - target).square().mean().backward()
        optimizer.step()
    assert layer.logits.sigmoid()[0].tolist() == pytest.approx([0.8, 0, 0.3], abs=0.06)


def compute_gradients(output, inputs):
    return torch.autograd.grad(output.sin().sum(), inputs)


@pytest.mark.parametrize("sampling", ["random", "local"])
def test_sparse_layer_equals_the_masked_product(sampling):
    layer = SparseLinear((2, 9, 9), 30, 9, sampling)
    x = torch.randn(5, 162, requires_grad=True)
    dense_weight = torch.zeros(30, 162).scatter(1, layer.sources.long(), layer.weight)
    expected = x @ dense_weight.t() + layer.bias
    output = layer(x)
    assert_close(output, expected)
    inputs = [x, layer.weight]
    assert_close(compute_gradients(output, inputs), compute_gradients(expected, inputs))


@pytest.mark.parametrize("sampling", ["random", "local"])
def test_sparse_unit_reads_distinct_inputs(sampling):
    for sources in SparseLinear((2, 9, 9), 30, 9, sampling).sources.tolist():
        assert len(set(sources)) == len(sources)


@pytest.mark.parametrize("sampling", ["random", "local"])
def test_state_dict_restores_a_sparse_layers_sources(sampling):
    layer = SparseLinear((2, 9, 9), 30, 9, sampling)
    restored = SparseLinear((2, 9, 9), 30, 9, sampling)
    restored.load_state_dict(layer.state_dict())
    x = torch.randn(5, 162)
    assert torch.equal(restored(x), layer(x))


def test_local_sampling_reads_the_same_square_in_each_channel():
    first_channel, second_channel = SparseLinear((2, 9, 9), 30, 9, "local").sources.chunk(2, 1)
    assert torch.equal(first_channel + 81, second_channel)
    for coordinates in (first_channel // 9, first_channel % 9):
        # The square is 3 × 3, except at an edge.
        assert (coordinates.amax(1) - coordinates.amin(1)).median() == 2


def test_sparse_layers_sources_are_fixed_by_the_seed():
    # SplitMix64's published outputs for this seed begin 6457…, 3203…, 9817…, 4593…, 16408….
    assert SparseLinear(5, 1, 3, seed=1234567).sources.tolist() == [[0, 1, 3]]


def test_maxout_outputs_the_maximum_of_its_pieces():
    network = Maxout([4], pieces=3, **SIZES).network
    x = torch.randn(6, 20)
    pieces = [network[1](x)[:, index::3] for index in range(3)]
    assert_close(network[:3](x), torch.stack(pieces).amax(0))


@pytest.mark.slow
@given(
    in_channels=st.integers(1, 5),
    out_channels=st.integers(1, 7),
    branches=st.integers(2, 12),
    batch_size=st.integers(1, 70),
    is_channels_last=st.booleans(),
)
def test_dendritic_convolution_equals_masked_convolutions(
    in_channels, out_channels, branches, batch_size, is_channels_last
):
    torch.manual_seed(batch_size)
    options = {
        "stride": (1 + batch_size % 2, 1),
        "padding": batch_size % 3,
        "dilation": (1, 1 + out_channels % 2),
    }
    layer = DendriticConv2d(in_channels, out_channels, (3, 2), branches, **options)
    x = torch.randn(batch_size, in_channels, 6, 5)
    if is_channels_last:
        x = x.to(memory_format=torch.channels_last)
    x.requires_grad_()

    weight_branches = torch.bucketize(layer.order.argsort(1), layer.starts[1:], right=True)
    branch_sums = []
    for branch in range(branches):
        mask = (weight_branches == branch).view_as(layer.weight)
        branch_sums.append(nn.functional.conv2d(x, layer.weight * mask, layer.bias, **options))
    expected = torch.stack(branch_sums).max(0).values
    output = layer(x)
    assert_close(output, expected, atol=1e-3, rtol=1e-3)

    inputs = [x, layer.weight, layer.bias]
    output_gradient = torch.randn(expected.shape)
    gradients = torch.autograd.grad(output, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, inputs, output_gradient)
    assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-3)


def create_dann(size):
    return DANN([size, 3], dendrites=size - 2, synapses=6, sampling="local", **SIZES)


def create_maxout(size):
    return Maxout([4], lr=size / 1000, **SIZES)


def create_learned_glia_mlp(size):
    return GliaMLP([size], glia=3, spread=size / 20, coupling="gain", learn=True, **SIZES)


def create_network_with_added_glia(size):
    network = nn.Sequential(nn.Linear(20, 7), nn.ReLU(), nn.Linear(7, 3))
    return Classifier(add_glia(network, theta=size / 20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_model", "torch_layer_names"),
    [
        (create_dann, []),
        (create_maxout, ["Largest"]),
        (create_learned_glia_mlp, ["Glia"]),
        (create_network_with_added_glia, []),
    ],
)
def test_population_in_the_kernel_equals_plain_lightning(create_model, torch_layer_names):
    members = [create_model(size) for size in (4, 5)]
    references = copy.deepcopy(members)
    x = torch.randn(150, *(members[0].input_shape or [20]))
    batches = Batches(Samples(x, torch.randint(3, (150,)), torch.arange(150)), 14, seed=0)

    plan = fit_in_loop(Population(members), batches, max_epochs=2).plan
    assert plan.engine is EngineKind.KERNEL
    for description, name in zip(plan.torch_layers, torch_layer_names, strict=True):
        assert name in description
    for member, reference in zip(members, references, strict=True):
        create_quiet_trainer(max_epochs=2).fit(reference, batches)
        expected = reference.network.state_dict()
        assert_close(member.network.state_dict(), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_loaded_model_classifies_digits(cli, model):
    options = f"--model {model} {MODEL_OPTIONS[model]} --model.lr=0.01"
    (run,) = cli.run("sweep --data Digits --trainer.max_epochs=4", options)
    assert run["metrics"]["val/accuracy"] > 0.85
    splits = Digits().splits
    predictions = lightning_bio.load(run["run_id"]).predict(splits.test_x)
    assert (predictions.label == splits.test_y.numpy()).mean() > 0.85


def test_onnx_export_of_all_networks_matches_predict(cli, write_module):
    write_module("ensemble", ENSEMBLE_SOURCE)
    options = "--model.network ensemble.Ensemble --data Digits --trainer.max_steps=5"
    (run,) = cli.run("sweep --model Classifier", options)
    assert cli.invoke("export --format=onnx --ckpt_path", run["run_id"]).exit_code == 0
    predictor = lightning_bio.load(run["run_id"])
    x = np.random.default_rng(0).random((40, 1, 8, 8))
    session = onnxruntime.InferenceSession("export/model.onnx")
    (probabilities,) = session.run(["probabilities"], {"inputs": predictor.encode(x).numpy()})
    expected = predictor.predict(x).drop(columns="label").to_numpy()
    assert probabilities == pytest.approx(expected, abs=1e-4)


def test_search_varies_the_glia_rule(cli):
    space = {
        "model.coupling": ["output", "gain"],
        "model.spread": {"low": 0, "high": 0.5},
        "model.learn": [False, True],
    }
    runs = cli.run(
        "search --model GliaMLP --model.hidden=[8] --data XOR --trainer.max_epochs=1",
        search={"space": space, "population": 4, "generations": 2},
    )
    variants = {(run["params"]["model.coupling"], run["params"]["model.learn"]) for run in runs}
    assert len(variants) > 2
    assert all(run["metrics"]["val/loss"] > 0 for run in runs)


class TestComparisonConditions:
    @pytest.fixture(scope="class")
    def result(self, shared_cli):
        section = {
            "models": ["MLP", "DANN"],
            "noise": [0, 1],
            "train_size": [30],
            "weights": [900, 3000],
            "space": {"model.dendrites": [2]},
            "repeats": 1,
            "trials": 1,
        }
        command = "compare --data Digits --trainer.max_epochs=3 --output out --json"
        return shared_cli.invoke(command, compare=section)

    @pytest.fixture
    def verdicts(self, result):
        """The table of verdicts. A row without a level summarises its condition."""
        return pd.DataFrame(json.loads(result.stdout)["verdicts"])

    def test_each_condition_has_a_summary_row_per_model(self, verdicts):
        assert verdicts["level"].isna().sum() == 6

    def test_noise_lowers_the_score(self, verdicts):
        rows = verdicts.query("condition == 'noise' and model == 'MLP'")
        scores = rows.set_index("level")["score"]
        assert scores[0] > scores[1] + 0.2

    def test_summary_score_is_the_mean_over_levels(self, verdicts):
        rows = verdicts.query("condition == 'noise' and model == 'MLP'")
        scores = rows.set_index("level")["score"]
        assert scores[np.nan] == pytest.approx((scores[0] + scores[1]) / 2)

    def test_curve_table_has_a_column_per_level(self, shared_cli, result):
        curves = pd.read_csv(shared_cli.directory / "out/levels_3.csv")
        assert curves.columns.tolist() == ["model", "900", "3000"]

    def test_widths_are_scaled_to_the_weight_count(self, shared_cli, result):
        dann_runs = [run for run in result.runs if run["params"]["model"] == "DANN"]
        smallest = min(dann_runs, key=lambda run: run["params"]["model.hidden"])
        weights = shared_cli.load_weights(smallest).values()
        assert sum(tensor.numel() for tensor in weights) == pytest.approx(900, rel=0.15)
