"""A user's layer gives the result that it would give alone, whether or not it can be stacked."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_bio.data import Digits
from lightning_bio.errors import InputError
from lightning_bio.models import Classifier, Population
from lightning_bio.train.engines.selection import EngineKind
from lightning_bio.train.stacking import Unitwise, chain, register
from tests import user_layers
from tests.support import create_quiet_trainer
from tests.train.sweeps import SMALL_DIGITS, build_early_stopping, train_sweep

ALPHA_GRID = {"model.network.alpha": [0.2, 0.7]}


def build_options(layer=None, network="Net"):
    """Return the options of 12 training steps of `network`, with `layer` if that is a `Net`."""
    options = {
        "model": "Classifier",
        "model.network": f"tests.user_layers.{network}",
        "model.lr": 0.01,
        "trainer.max_epochs": 2,
        **SMALL_DIGITS,
    }
    if layer:
        options["model.network.layer"] = layer
    return options


def register_unitwise(monkeypatch, layer_type):
    monkeypatch.setitem(chain.FORMS, layer_type, None)  # so that the entry is removed afterwards
    register(layer_type, Unitwise)


def create_linear_members():
    return [Classifier([nn.Flatten(), nn.Linear(64, 10)], input_shape=[64]) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        "Gated",
        "BufferReplacing",
        "LateralInhibition",
        "StepCounting",
        "TorchNoise",
        "GliaSubclass",
        "SurrogateGradient",
        "GradientBlocking",
        "HebbianLinear",
        "create_frozen_linear",
        "create_weight_norm_linear",
    ],
)
def test_layer_stacks_between_kernel_operations(compare_with_lightning, layer):
    options = build_options(layer) | {"model.network.dropout": 0.2}
    for network in compare_with_lightning(options, grid=ALPHA_GRID):
        assert network.plan.member_count == 2
        assert network.plan.engine is EngineKind.KERNEL
        assert network.plan.torch_layers[0].startswith("layer 2")


@pytest.mark.slow
@pytest.mark.parametrize("network", ["UserLayersAtBothEnds", "TiedResidual", "SharedDictionary"])
@pytest.mark.parametrize(
    ("precision", "grid"),
    [
        ("32-true", ALPHA_GRID),
        ("32-true", [{"model.network.alpha": [0.2]}, {"data.seed": [1]}]),
        ("64-true", ALPHA_GRID),
    ],
    ids=["shared rows", "separate rows", "float64"],
)
def test_network_with_any_structure_stacks(compare_with_lightning, network, precision, grid):
    options = build_options(network=network) | {"trainer.precision": precision}
    networks = compare_with_lightning(options, grid=grid)
    assert [network.plan.member_count for network in networks] == [2, 2]


@pytest.mark.slow
def test_python_floats_divide_the_population_by_value(compare_with_lightning):
    networks = compare_with_lightning(build_options("PythonFloat"), grid=ALPHA_GRID, seeds=2)
    assert [network.group_index for network in networks] == [0, 1, 0, 1]
    assert {network.plan.member_count for network in networks} == {2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("ValueBranching", "layer 2 (ValueBranching) cannot be stacked"),
        ("LateItemCall", "RuntimeError"),
        ("TensorAdding", "layer 2 (TensorAdding)"),
        ("NumpyNoise", "layer 2 (NumpyNoise) draws random numbers outside torch"),
        ("SelfClosure", "layer 2 (SelfClosure) holds a SelfClosure in `activation`"),
        ("HookRegistering", "layer 2 (HookRegistering) uses `requires_grad`"),
        ("LateFreezing", "layer 2 (LateFreezing) uses `requires_grad`"),
        ("GradientReading", "layer 2 (GradientReading) uses `grad`"),
        ("ModuleAdding", "layer 2 (ModuleAdding) gained a module"),
        ("ErrorCatching", "layer 2 (ErrorCatching) gives other results"),
        ("Aliasing", "layer 2 (Aliasing) has `gate` and `alias` in the same memory"),
    ],
)
def test_unstackable_layer_trains_alone_with_a_reason(compare_with_lightning, layer, reason):
    for network in compare_with_lightning(build_options(layer), seeds=2):
        assert network.plan.member_count == 1
        assert reason in network.plan.grouping_reason


@pytest.mark.slow
def test_unitwise_form_stacks_different_widths(compare_with_lightning, monkeypatch):
    register_unitwise(monkeypatch, user_layers.Gated)
    grid = [{"model.network.width": [3]}, {"model.network.alpha": [0.9]}]
    networks = compare_with_lightning(build_options("Gated"), grid=grid)
    assert [network.plan.member_count for network in networks] == [2, 2]


@pytest.mark.slow
def test_wrongly_registered_form_is_not_used(compare_with_lightning, monkeypatch):
    register_unitwise(monkeypatch, user_layers.Centering)
    for network in compare_with_lightning(build_options("Centering"), seeds=2):
        assert network.plan.member_count == 1
        assert "layer 2 (Centering) gives other results" in network.plan.grouping_reason


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "lr"), [("StepCounting", 0.3), ("BufferReplacing", 0.1)])
def test_best_weights_include_the_layer_state(compare_with_lightning, layer, lr):
    options = build_options(layer) | {
        "model.lr": lr,
        "data.random_labels": 1.0,
        "trainer.max_epochs": 5,
        "trainer.callbacks": [build_early_stopping(patience=1)],
    }
    networks = compare_with_lightning(options, atol=1e-3, seeds=2, test=True)
    assert any(
        network.load_checkpoint()["callbacks"]["BestWeights"]["last"] for network in networks
    )
    for network in networks:
        metrics = network.metrics
        best_loss = min(network.get_history("val/loss").values())
        restored_loss = network.score_checkpoint("test")["test/loss"]
        assert network.plan.member_count == 2
        assert metrics["val/loss"] == pytest.approx(best_loss, abs=1e-4)
        assert restored_loss == pytest.approx(metrics["test/loss"], abs=1e-5)


@pytest.mark.slow
def test_resumed_population_restores_the_layer_state(expect_interruption):
    options = build_options("StepCounting")
    expected = [network.load_weights() for network in train_sweep(options, grid=ALPHA_GRID)]
    with expect_interruption(epoch_count=1):
        train_sweep(options, "interrupted", grid=ALPHA_GRID)
    resumed = train_sweep(options, "interrupted", grid=ALPHA_GRID)
    assert_close([network.load_weights() for network in resumed], expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("gradient_clip_val", [None, 1])
def test_member_rate_does_not_scale_an_update_in_forward(compare_with_lightning, gradient_clip_val):
    options = build_options("HebbianLinear") | {"trainer.gradient_clip_val": gradient_clip_val}
    networks = compare_with_lightning(options, grid={"model.lr": [0.001, 0.01]})
    assert [network.plan.member_count for network in networks] == [2, 2]


@pytest.mark.slow
def test_members_get_back_the_attributes_that_forward_changed():
    alphas = (0.1, 0.2)
    networks = [user_layers.Net("StepCounting", alpha) for alpha in alphas]
    population = Population([Classifier(network, input_shape=[64]) for network in networks])
    create_quiet_trainer(max_epochs=1).fit(population, Digits(train_size=160))
    assert [network[2].step_count for network in networks] == [5, 5]
    expected_scales = [alpha * 1.01**5 for alpha in alphas]
    assert_close([network[2].scale for network in networks], expected_scales, atol=1e-5, rtol=0)


def test_population_rejects_an_unstackable_layer():
    members = [Classifier(user_layers.Net("ValueBranching"), input_shape=[64]) for _ in range(2)]
    with pytest.raises(InputError, match=r"layer 2 \(ValueBranching\)"):
        Population(members)


def test_population_needs_the_input_shape_of_an_undeclared_network():
    with pytest.raises(InputError, match="input_shape"):
        Population([Classifier(user_layers.TiedResidual())])


def test_population_infers_the_input_shape_from_a_linear_layer():
    population = Population([Classifier([nn.Linear(3, 2)])])
    assert population.stack(torch.ones(5, 3)).shape == (1, 2, 5)


@pytest.mark.slow
def test_population_reads_its_members_again_at_each_fit():
    members = create_linear_members()
    population = Population(members)
    for member in members:
        member.network[1].bias.requires_grad_(False).fill_(7)
    data = Digits(train_size=64)
    for method in ("fit", "validate", "fit"):
        getattr(create_quiet_trainer(max_epochs=1), method)(population, data)
    assert members[1].network[1].bias.tolist() == [7] * 10


def test_fit_rejects_a_hook_that_was_added_after_the_population_was_built():
    members = create_linear_members()
    population = Population(members)
    members[0].network[1].register_forward_hook(print)
    with pytest.raises(InputError, match="hook on layer 1"):
        create_quiet_trainer(max_epochs=1).fit(population, Digits())
